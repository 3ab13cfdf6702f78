"""Every row of every engine's table against TensorFlow. An upgrade that changes a row fails here."""

import ast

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


NAMESAKES = """
import numpy as np, tensorflow as tf
from tests.operators.trial import Reference

def sum_at_top(x, y):
    with tf.compat.v1.get_default_graph().name_scope(None):
        return tf.add(x, y, name="sum")

def graph(x):
    start = sum_at_top(x, 5.0)
    return tf.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, tf.abs(sum_at_top(y, 1.0))), (0, start))[1]

reference = Reference(graph, {"x": ("float32", (2,))})
with reference.served("onnx", request := {"x": np.float32([1, 2])}) as ask:
    print(ask(request)["y0"].tolist())
"""


def test_onnx_takes_a_loop_whose_operations_have_the_names_of_others_outside_it():
    assert run_apart(NAMESAKES).splitlines()[-1] == "[9.0, 10.0]"


def test_onnx_takes_nested_loops_and_groups_whose_shape_its_converter_loses():
    code = """
from tests.operators.rows import *
EXAMPLES["ones in groups"] = lambda x: EXAMPLES["Conv2D/grouped"](EXAMPLES["OnesLike"](x))
print([each.refusal for each in check_examples("onnx", ["TensorListStack/nested", "ones in groups"]).values()])
"""
    assert run_apart(code).splitlines()[-1] == "[None, None]"


UNLOADABLE = """
import numpy as np, tensorflow as tf
from tests.operators import trial

def write_with_a_bad_fallback(signatures, export, folder, write=trial.write_export):
    write(signatures, export, folder)
    (folder / "fallback-0/0.onnx").write_bytes(b"not a model")

trial.write_export = write_with_a_bad_fallback
reference = trial.Reference(lambda x: tf.nn.relu(tf.math.log(x)), {"x": ("float32", (1,))})
with reference.served("onnx", {"x": np.float32([2])}) as ask:
    print(type(ask({"x": np.float32([np.nan])})).__name__, ask({"x": np.float32([1])})["y0"])
"""


def test_a_fallback_that_does_not_load_leaves_its_requests_refused_and_the_others_answered():
    assert run_apart(UNLOADABLE).splitlines()[-1] == "Unvouched [0.]"


TF1_ARRAYS = """
import tensorflow as tf
from tests.operators.examples import as_in_tf1, listed
from tests.operators.rows import *

def written(x, i, grows=False):
    steps = tf.clip_by_value(i[0, 0, 0, 0], 1, 3)
    write = lambda n, items: (n + 1, items.write(n, x * tf.cast(n + 1, tf.float32)))
    return tf.while_loop(lambda n, _: n < steps, write, (0, tf.TensorArray(tf.float32, 3, dynamic_size=grows)))[1]

def read(x, i, place):
    "tf2onnx takes a read only of what is also the loop's state."
    def step(n, state, items):
        return n + 1, (state := state * 2), items.write(n, state)
    rounds, state, items = tf.while_loop(lambda n, *_: n < 3, step, (0, x, tf.TensorArray(tf.float32, 3)))
    return items.read(place(rounds)), state

cases = {
    "written at a chosen place": lambda x, i: listed(x, i)[0],
    "read at a chosen place": lambda x, i: read(x, i, lambda _: i[0, 0, 0, 1] % 2),
    "gathered out of order": lambda x, i: written(x, i).gather([2, 0, 1]),
    "cut short": lambda x, i: written(x, i).stack(),
    "growing, and cut short": lambda x, i: written(x, i, grows=True).stack(),
    "the first few": lambda x, i: written(x, i).gather(tf.range(i[0, 0, 0, 1] % 2 + 1)),
    "the last": lambda x, i: read(x, i, lambda rounds: rounds - 1),
}
EXAMPLES |= {name: as_in_tf1(case) for name, case in cases.items()}
verdicts = check_examples("onnx", [*cases, "TensorArrayV3/free", "TensorArraySizeV3"])
print({name: each.refusal for name, each in verdicts.items() if each.refusal})
"""


def test_onnx_is_right_on_the_arrays_of_tf1_loops_or_is_not_given_them():
    assert ast.literal_eval(run_apart(TF1_ARRAYS).splitlines()[-1]) == {
        "written at a chosen place": "ONNX can only append to a list.",
        "read at a chosen place": "ONNX can only read the last element of a list that a loop has written.",
        "gathered out of order": "ONNX can only stack a list in order.",
    }
