"""State that model.toml pairs, sequences among the samples, and state in a .tflite file's variables."""

import numpy as np
import pytest
from msgspec.structs import replace
from onnx.helper import make_node

from agent.errors import InvalidInput
from agent.ipc.workers import WorkerSpec
from agent.serving.inputs import check_inputs
from agent.worker.model import Model
from agent.worker.proof import prove
from model_contracts.errors import ContractError
from model_contracts.interface import breaking_changes
from model_contracts.state import PREFIX, split_state
from model_contracts.tensors import Tensor
from tests.support.ready_files import Tflite, value, write_onnx
from tests.support.streams import PAIR, write_sums

X = np.random.default_rng(0).random((5, 2), np.float32)


def streamed(served, chunks):
    """The outputs at each step, with the state carried as the daemon carries it."""
    state = {}
    for chunk in chunks:
        inputs = check_inputs(served.signature, {"": Tensor.from_array(chunk)}, in_stream=True)
        outputs, kept = split_state(served.model.answer(served.signature.name, inputs | state).outputs)
        state = {name: Tensor.from_array(array) for name, array in kept.items()}
        yield outputs


def answers(served, chunks, output="y"):
    return np.stack([each[output] for each in streamed(served, chunks)])


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X, X.cumsum(0)),
        (X[:, None], X.cumsum(0)),
        (X[:4].reshape(2, 2, 2), X[:4].reshape(2, 2, 2).cumsum(0)),
        (X, X),
    ],
    ids=["a row is a step", "an axis of steps", "steps of two rows", "all are one step"],
)
@pytest.mark.parametrize("check", [True, False])
def test_the_samples_are_a_sequence(serve, folder, x, y, check):
    write_sums(folder)
    served = serve(PAIR, check=check, x=x, y=y)
    assert "streams" in served.contents.requires
    assert [spec.name for spec in (*served.signature.inputs, *served.signature.outputs)] == ["x", "y"]
    np.testing.assert_allclose(answers(served, X[:, None])[:, 0], X.cumsum(0), rtol=1e-6)


def test_answers_and_accuracy_hold_at_every_step(serve, folder):
    write_sums(folder)
    truth = X.cumsum(0).argmax(1)
    terms = PAIR + "[acceptance]\nmin_accuracy = 1\n"
    assert serve(terms, x=X, truth=truth).proof.accuracy == 1
    with pytest.raises(ContractError, match=r"Accuracy on the samples is 80\.0%"):
        serve(terms, x=X, truth=np.r_[truth[:4], 1 - truth[4]])
    with pytest.raises(ContractError, match="'y' differs from the samples by 1"):
        serve(PAIR, x=X, y=X.cumsum(0) + np.float32([[0], [0], [0], [0], [1]]))
    with pytest.raises(ContractError, match="must be a sequence"):
        serve(PAIR, x=np.ones((4, 1, 3), "f"))


def test_an_engine_whose_error_shows_only_over_several_steps_is_not_proved(serve, folder):
    write_sums(folder)
    served = serve(PAIR)

    class Forgetful:
        def run(self, signature, inputs):
            return served.model.batcher.engine.run(signature, inputs | {"total": inputs["total"].clip(max=2)})

    build = served.out / "build"
    with pytest.raises(ContractError, match="differs from"):
        prove(Model(served.build, build, Forgetful(), lambda: None), Forgetful(), WorkerSpec(str(build), "onnx", 1))


def test_a_state_starts_as_declared_and_can_be_a_result_too(serve, folder):
    write_sums(folder, gain=2)
    served = serve('[state]\ntotal = { output = "new_total", initial = 10 }\n[results]\nsum = "new_total"\ny = "y"')
    (outputs,) = streamed(served, [np.float32([[1, 2]])])
    assert {name: array.tolist() for name, array in outputs.items()} == {"sum": [[11, 12]], "y": [[22, 24]]}


def test_nan_that_a_caller_put_into_the_state_is_not_held_against_the_model(serve, folder):
    write_sums(folder, limit=100)
    served = serve(PAIR)
    for total, is_suspect in ((np.nan, False), (100, True)):
        tensors = {"x": Tensor.from_array(X[:1]), PREFIX + "total": Tensor.from_array(np.full((1, 2), total, "f"))}
        assert served.model.answer(served.signature.name, tensors).suspect == is_suspect


def test_a_context_goes_before_each_chunk_and_a_cache_may_grow(serve, folder):
    nodes = [make_node("Identity", ["x"], ["y"]), make_node("Concat", ["past", "x"], ["present"], axis=1)]
    nodes.append(make_node("ReduceSum", ["present"], ["sum"], keepdims=0))
    inputs = [value("x", ["n", "t"]), value("past", ["n", "p"])]
    write_onnx(folder / "m.onnx", nodes, inputs, [value("y", ["n", "t"]), value("present", None), value("sum", [])])
    state = '[state]\nx = { context = 3 }\npast = { output = "present", shape = [-1, 0] }\n'
    served = serve("[inputs.x]\nshape = [-1, 2]\n" + state)
    assert served.signature.inputs[0].shape == (-1, 2)
    chunks = np.float32([[[1, 2]], [[3, 4]], [[5, 6]]])
    assert answers(served, chunks)[:, 0].tolist() == [[0, 0, 0, 1, 2], [0, 1, 2, 3, 4], [2, 3, 4, 5, 6]]
    assert answers(served, chunks, "sum").tolist() == [3, 13, 33]
    with pytest.raises(InvalidInput, match="as many rows"):
        answers(served, [X[:1], X[:2]])


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ('totl = "new_total"', "state.totl names no input.*Did you mean 'total'"),
        ('total = "newtotal"', "no output.*Did you mean 'new_total'"),
        ('total = { output = "new_total", shape = [-1, 3] }', r"has the shape \[-1, 3\]"),
        ('total = "new_total"\nx = "y"', "leaves callers nothing to send"),
        ("x = { context = 2 }", "leaves no room"),
        ("x = { context = 1, axis = 2 }", "has 2 axes"),
        ("x = { context = 0 }", "state.x.context must be"),
        ("x = {}", "output or context is needed"),
        ("x = 3", "state.x must be"),
    ],
)
def test_a_wrong_pair_is_explained(serve, folder, state, words):
    write_sums(folder)
    with pytest.raises(ContractError, match=words):
        serve(f"[state]\n{state}")


def test_state_that_is_not_paired_stays_with_callers_and_pairing_it_breaks_them(serve, folder):
    nodes = [make_node("Add", ["x", "state"], ["state_out"]), make_node("ReduceSum", ["state_out"], ["y"], keepdims=0)]
    inputs = [value("x", ["n", 5]), value("state", [2, "n", 5])]
    write_onnx(folder / "m.onnx", nodes, inputs, [value("y", []), value("state_out", [2, "n", 5])])
    plain = serve()
    assert '"state" = "state_out"' in plain.build.warnings[0]
    paired = serve('[state]\nstate = "state_out"')
    assert paired.build.warnings == ()
    stateless = replace(paired.signature, state=())
    assert breaking_changes([stateless], [paired.signature]) == [
        "it now carries state, so callers would have to open a stream"
    ]
    assert breaking_changes([paired.signature], [stateless]) == []


def delay_line(start, dtype):
    """Gives the input of the call before, which it keeps in a variable."""
    file = Tflite()
    quantization = (0.5, -128) if dtype == "int8" else ()

    def handle():
        tensor = file.tensor("handle", dtype="resource")
        file.add("VAR_HANDLE", [], [tensor], "VarHandleOptions", sharedName="last", container="")
        return tensor

    x, y = (file.tensor(name, (1, 2), dtype, *quantization) for name in "xy")
    file.add("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=1)
    variable = handle()
    file.add("READ_VARIABLE", [variable], [y])
    file.add("ASSIGN_VARIABLE", [variable, x], [])
    file.ends([x], [y])
    file.subgraph()
    file.add("ASSIGN_VARIABLE", [handle(), file.tensor("start", value=np.array([start], dtype))], [])
    return file


@pytest.mark.parametrize(
    ("start", "dtype", "first"),
    [([0, 0], "float32", [0, 0]), ([7, 8], "float32", [7, 8]), ([-128, -126], "int8", [0, 1])],
)
def test_a_tflite_files_variables_become_state(serve, folder, start, dtype, first):
    delay_line(start, dtype).write(folder / "m.tflite")
    served = serve("[inputs.sound]\n[outputs.y]")
    for _ in range(2):
        assert answers(served, np.float32([[[1, 2]], [[3, 4]], [[5, 6]]]))[:, 0].tolist() == [first, [1, 2], [3, 4]]


def test_a_regression_has_no_accuracy(serve, folder):
    write_sums(folder)
    assert serve(PAIR, x=X, truth=X.cumsum(0)).proof.accuracy is None
