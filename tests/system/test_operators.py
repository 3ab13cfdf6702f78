"""Every row of every engine's table against TensorFlow. An upgrade that changes a row fails here."""

import pytest

from tests.operators.running import run_apart

OPTIONAL = ["onnx", "xla"]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("engine", ["litert", *(pytest.param(each, marks=pytest.mark.thorough) for each in OPTIONAL)])
def test_each_row_computes_as_tensorflow_does(engine):
    assert "rows hold" in run_apart(f"from tests.operators.rows import check_table; check_table({engine!r})")


@pytest.mark.parametrize("engine", OPTIONAL)
def test_a_sample_of_the_rows_computes_as_tensorflow_does(engine):
    check = f"from tests.operators.rows import *; verdicts = check_examples({engine!r}, sorted(EXAMPLES)[::8])"
    taken = "sum(not each.refusal for each in verdicts.values())"
    assert int(run_apart(f"{check}; print({taken})").splitlines()[-1]) >= 10


def test_winograd_convolutions_compute_as_tensorflow_does():
    names = ["Conv2D/wide", "Conv2D/wide-relu", "Conv2D/wide-relu6"]
    check = f"from tests.operators.rows import check_examples; verdicts = check_examples('litert+winograd', {names})"
    assert "{None}" in run_apart(f"{check}; print({{each.refusal for each in verdicts.values()}})")
