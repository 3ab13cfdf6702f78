"""Variables that a graph updates become state, and give the answers of the model's own stateful run.

tests/system/test_streams.py serves one on LiteRT.
"""

from tests.builder.rig import write
from tests.builder.tiny import ENDS, W, X

STATE = '[inputs.h]\ndtype = "float32"\nshape = [-1, 2]\n[state]\nh = "new"\n'


def run(rig, tmp_path, code):
    rig.python(tmp_path, "from tests.builder.stateful import *\n" + code)


def test_stateful_keras_layers(rig, tmp_path):
    run(rig, tmp_path, "for folder in keras_folders(): assert checked(folder)[0].default.signature.state")


def test_modules_saved_models_and_tf1_graphs(rig, tmp_path):
    run(
        rig,
        tmp_path,
        """
for name, count in {"chain": 2, "saved start": 2, "loop and branch": 1, "ring": 2}.items():
    model, warnings = checked(module(name))
    # Neither the step counter nor the weights are among them.
    assert len(model.default.signature.state) == count, name
    assert len(warnings) == (name == "saved start")

model, warnings = checked(saved_model())
assert list(model.signatures) == ["step"]
assert "reset the state before saving" in warnings[0] and "'look' is left out: it reads" in warnings[2]

for folder in (tf1_graph("references", False, smoothing), tf1_graph("resources", True, smoothing), tf1_source()):
    checked(folder)
assert "no output waits for it" in Read(tf1_graph("apart", False, updated_apart)).context.warnings[0]
assert "two writes to it have no fixed order" in Read(tf1_graph("race", False, racing)).refusal
""",
    )


def test_a_wrong_lifting_would_be_refused(rig, tmp_path):
    run(
        rig,
        tmp_path,
        """
import pytest
from agent.builder.graph import lifting
lifting._PURE["AssignSub"] = "AddV2"
with pytest.raises(Exception, match="its answer to call 3 is not the same"):
    checked(module("chain"))
""",
    )


def test_a_definition_may_take_its_state_and_give_it_back(rig, tiny):
    folder = tiny(toml=ENDS + STATE, x=X, y=2 * (X @ W).cumsum(0))
    source = (folder / "model.py").read_text().replace("(x)", "(x, h)").replace("x @ w", "2 * (x @ w + h), x @ w + h")
    built = rig.on_device(write(folder, {"model.py": source}), exports=())
    (signature,) = built.build.signatures
    assert [spec.name for spec in (*signature.inputs, *signature.outputs)] == ["x", "y"]
    assert [(state.input, state.output) for state in signature.state] == [("h", "new")]
