"""An error in a hook, or in what it returns, names the hook and no engine."""

import numpy as np
import pytest

from agent.errors import InvalidInput, Refused
from agent.worker.hooks import hook_behind
from agent.worker.main import _as_failure
from agent.worker.model import Suspect
from model_contracts.errors import ContractError
from tests.frontends.test_results import hooked  # noqa: F401

# ruff: noqa: F811
BEFORE = '[hooks]\npreprocess = "hooks:hook"'
AFTER = '[hooks]\npostprocess = "hooks:hook"\n[results.z]\ndtype = "string"\nshape = [-1]'
SECRET = np.full((1, 2, 2, 3), 4242, np.float32)


@pytest.mark.parametrize(
    ("more", "result", "words"),
    [
        (BEFORE, "1 / 0", r"failed: ZeroDivisionError.*\(hooks.py, line 1\)"),
        (BEFORE, "int('a')", "refused this input: ValueError"),
        (BEFORE, "inputs['x']", "must return a dict of arrays, not ndarray"),
        (BEFORE, "{'image': inputs['x']}", r"must return 'x', but it gave \['image'\]"),
        (BEFORE, "{'x': inputs['x'][0]}", r"must give 'x' as float32 \[-1, -1, -1, 3\], but it gave float32 \[64,"),
        (BEFORE, "{'x': inputs['x'].astype(str)}", "but it gave object"),
        (BEFORE, "{'x': None}", "but it gave object"),
        (BEFORE, "{'x': [[1], [2, 3]]}", "rows that differ in shape"),
        (AFTER, "{}", "must return 'z'"),
        (AFTER, "{'z': [None]}", "gave 'z' a NoneType"),
        (AFTER, "{'z': [1.5]}", "must give 'z' as string"),
        (AFTER, "import_error)\nimport absent\n(0", "cannot be loaded"),
    ],
)
def test_a_broken_hook_fails_the_proof_in_its_own_name(hooked, more, result, words):
    with pytest.raises(ContractError, match=f"The hook hooks:hook .*{words}") as raised:
        hooked(more, f"def hook(inputs, *_): return ({result})")
    assert _as_failure(raised.value).fault == "hook"


@pytest.mark.parametrize(
    ("on_secret", "cause"),
    [
        ("{}[float(x.max())]", "The hook hooks:hook raised KeyError (hooks.py, line 3)."),
        ("{str(x.max()): x}", "The hook hooks:hook gave what the model cannot use."),
    ],
)
def test_the_caller_gets_the_message_and_the_log_only_the_cause(hooked, on_secret, cause):
    mirror = hooked(BEFORE, f"def hook(inputs):\n x = inputs['x']\n return {on_secret} if x.max() > 9 else inputs")
    with pytest.raises(Suspect, match=r"The hook hooks:hook .*4242") as raised:
        mirror.ask(SECRET)
    assert raised.value.cause == cause


def test_an_engine_that_turns_down_a_hooks_arrays_names_the_hook_and_keeps_the_blame(hooked):
    mirror = hooked(BEFORE, "def hook(inputs): return inputs")

    def refuse(kind):
        def run(*_):
            raise kind("The model refused this input: index 4242 is out of range.")

        mirror.run = run
        mirror.ask(SECRET)

    with pytest.raises(Refused, match=r"The hook hooks:hook gave what the model cannot use. The model refused"):
        refuse(Refused)
    with pytest.raises(Suspect) as raised:
        refuse(InvalidInput)
    assert (type(raised.value.error), hook_behind(raised.value)) == (InvalidInput, "hooks:hook")
    assert "4242" not in raised.value.cause
