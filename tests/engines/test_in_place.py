"""Large inputs are read where they lie, by real LiteRT. These pin the layouts of its structs."""

import mmap

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from agent.engines import in_place
from agent.engines.layout import Binding, Port, litert_file, write_bindings
from agent.engines.litert import LiteRtEngine
from agent.errors import InvalidInput
from model_contracts.tensors import Signature, Tensor, TensorSpec
from tests.support.ready_files import Tflite

WIDTH = 1 << 14
SIGNATURE = Signature("s", (TensorSpec("x"),), (TensorSpec("y"),))


def one_operator(name="NEG", dtype="float32", result="float32", file=None):
    file = file or Tflite()
    # The input is not the first tensor, so that their size matters too.
    y = file.tensor("y", (-1, WIDTH), result)
    x = file.tensor("x", (-1, WIDTH), dtype)
    file.add(name, [x], [y])
    return file.ends([x], [y])


class Runner:
    def __init__(self, folder, file, delegates=lambda file: [], subgraph=0):
        file.write(folder / litert_file(0))
        self._place = file.graph.inputs[0], subgraph
        self._engine = LiteRtEngine(folder, [SIGNATURE], 1, delegates, lends=True)

    def __call__(self, x):
        """The answer, and whether LiteRT's own view of its input is the caller's array."""
        y = self._engine.run("s", {"x": x})["y"]
        native = self._engine._runners["s"]._interpreter._interpreter
        index, subgraph = self._place
        return y, np.shares_memory(native.tensor(native, index, subgraph), x)


@pytest.fixture
def mapped(tmp_path_factory):
    """Makes arrays as a worker has them, in a mapping that would kill whoever wrote to it."""

    def make(rows, dtype="float32", before=0, after=64):
        values = np.random.default_rng(rows).integers(0, 100, (rows, WIDTH)).astype(dtype)
        path = tmp_path_factory.mktemp("region") / "bytes"
        path.write_bytes(bytes(before) + values.tobytes() + bytes(after))
        with path.open("rb") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return Tensor(dtype, values.shape, memory[before : before + values.nbytes]).to_array()

    return make


def test_the_operators_numbers_are_the_schemas():
    assert {name: getattr(schema.BuiltinOperator, name) for name in in_place._READERS} == in_place._READERS


@pytest.mark.parametrize("delegates", [None, lambda file: []], ids=["built-in kernels", "XNNPACK"])
def test_each_request_is_read_where_it_lies_though_the_last_ones_memory_is_gone(tmp_path, mapped, delegates):
    run = Runner(tmp_path, one_operator(), delegates)
    for rows, before in [(2, 0), (2, 64), (5, 0), (1, 4096), (80, 0), (1, 0)]:
        x = mapped(rows, before=before)
        for _ in range(2):
            y, is_in_place = run(x)
            assert (is_in_place, np.array_equal(y, -x)) == (True, True)


def test_large_and_small_requests_take_turns(tmp_path, mapped):
    run = Runner(tmp_path, one_operator("CAST", "uint8"))
    for rows in (1, 4, 2, 9, 1):
        x = mapped(rows, "uint8")
        y, is_in_place = run(x)
        assert (is_in_place, np.array_equal(y, x)) == (rows >= 4, True)


def test_what_kernels_could_not_safely_read_is_copied(tmp_path, mapped):
    run = Runner(tmp_path, one_operator())
    for x, expected in [
        (mapped(2, before=4), False),
        (mapped(2), True),
        (mapped(2, after=0), False),
        (mapped(4)[::2], False),
        (mapped(4, after=0)[:2], True),
        (mapped(2, before=1), False),
    ]:
        y, is_in_place = run(x)
        assert (is_in_place, np.array_equal(y, -x)) == (expected, True)


def test_another_type_is_refused_and_not_misread(tmp_path, mapped):
    run = Runner(tmp_path, one_operator())
    with pytest.raises(InvalidInput):
        run(mapped(4, "uint8"))
    assert run(mapped(4))[1]


def test_values_that_steer_a_kernel_are_copied_since_the_caller_could_change_them(tmp_path, mapped):
    x = mapped(4)
    y, is_in_place = Runner(tmp_path, one_operator("WHERE", result="int64"))(x)
    assert (is_in_place, np.array_equal(y, np.argwhere(x))) == (False, True)
    x = mapped(4, "int32")
    y, is_in_place = Runner(tmp_path, one_operator("CAST", "int32"))(x)
    assert (is_in_place, np.array_equal(y, x)) == (False, True)


def test_an_input_is_still_there_after_litert_has_planned_its_memory_again_in_mid_run(tmp_path, mapped):
    file = Tflite()
    x, negated, y = (file.tensor(name, (-1, WIDTH)) for name in ("x", "negated", "y"))
    places = file.tensor("places", (-1, 2), "int64")
    last = file.tensor("last", dtype="int64")
    addend = file.tensor("addend")
    file.add("NEG", [x], [negated])
    file.add("WHERE", [negated], [places])
    file.add("REDUCE_MAX", [places, file.tensor("axes", value=np.int32([0, 1]))], [last], "ReducerOptions")
    file.add("CAST", [last], [addend])
    file.add("ADD", [x, addend], [y], "AddOptions")
    run = Runner(tmp_path, file.ends([x], [y]))
    for rows in (1, 7, 3):
        given = mapped(rows)
        got, is_in_place = run(given)
        assert (is_in_place, np.array_equal(got, given + np.argwhere(given).max())) == (True, True)


def test_a_later_subgraph_lends_its_own_input(tmp_path, mapped):
    file = one_operator("ABS")
    file.subgraph()
    write_bindings(tmp_path, {"s": Binding({"x": Port(1)}, {"y": Port(0)}, subgraph=1)})
    x = mapped(2)
    y, is_in_place = Runner(tmp_path, one_operator(file=file), subgraph=1)(x)
    assert (is_in_place, np.array_equal(y, -x)) == (True, True)
