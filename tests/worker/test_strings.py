"""Many or long strings are unpacked a piece at a time, with the same answers."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.errors import InvalidInput
from agent.host import usage
from agent.host.memory import GrowthLimit
from agent.worker import postprocessing, strings
from agent.worker.model import Model
from model_contracts.build import FORMAT, Build, Findings
from model_contracts.config import Acceptance
from model_contracts.tensors import STRING, Signature, Tensor, TensorSpec, pack_strings
from tests.frontends.test_long_json import peak_of


class Engine:
    def __init__(self, function):
        self.function, self.runs = function, []

    def run(self, signature, inputs):
        self.runs.append(max(len(array) for array in inputs.values() if array.ndim))
        return self.function(**inputs)


def answer(engine, tensors, outputs, independent=True):
    inputs = tuple(TensorSpec(name, tensor.dtype) for name, tensor in tensors.items())
    signature = Signature("s", inputs, tuple(TensorSpec(name, dtype) for name, dtype in outputs.items()))
    build = Build(FORMAT, (signature,), {"s": Findings(rows_independent=independent)}, (), (), Acceptance())
    return Model(build, Path(), engine, lambda: None).answer("s", tensors).tensors()


def in_pieces(size):
    return mock.patch.object(strings, "_LEAST_PIECE", size)


@given(st.lists(st.tuples(st.binary(), st.binary(max_size=2)), min_size=1), st.integers(1, 2000), st.integers(0, 9))
def test_every_row_keeps_its_place(rows, size, many):
    arrays = {"pairs": np.array(rows, object), "n": np.arange(len(rows)), "end": np.array(b"\0", object)}

    def function(pairs, n, end):
        return {"text": pairs + end, "twice": 2 * n}

    tensors = {name: Tensor.from_array(array) for name, array in arrays.items()}
    with in_pieces(size), mock.patch.object(postprocessing, "_MANY_STRINGS", many):
        got = answer(Engine(function), tensors, {"text": STRING, "twice": "int64"})
    assert got == {name: Tensor.from_array(array) for name, array in function(**arrays).items()}


@pytest.mark.parametrize("dtype", [STRING, "int32"])
def test_short_strings_are_never_all_objects(dtype):
    count = 30_000
    text = Tensor(STRING, (count,), pack_strings([b"ab"] * count))
    given = text if dtype == STRING else Tensor.from_array(np.zeros(count, dtype))
    engine = Engine(lambda x: {"y": np.array([bytes(bytearray(b"ab")) for _ in x], object)})
    got = {}
    with in_pieces(1 << 15):
        assert peak_of(lambda: got.update(answer(engine, {"x": given}, {"y": STRING}))) < 2.5 * len(text.data)
    assert got == {"y": text}


def test_long_strings_among_short_ones_are_not_unpacked_together():
    given = Tensor.from_array(np.array([bytes(1 << 20)] * 8 + [b""] * 999, object))
    engine = Engine(lambda x: {"y": np.array([len(each) for each in x])})
    assert peak_of(lambda: answer(engine, {"x": given}, {"y": "int64"})) < 0.8 * len(given.data)


def test_rows_that_depend_on_each_other_stay_together():
    engine = Engine(lambda x: {"y": x[::-1]})
    with in_pieces(1):
        answer(engine, {"x": Tensor.from_array(np.array([b"a"] * 9, object))}, {"y": STRING}, independent=False)
    assert engine.runs == [9]


@pytest.mark.parametrize(
    "data", [pack_strings([b"abcd"] * 10), pack_strings([b"abcd"] * 8), b"\xff" * 99], ids=range(3)
)
def test_bytes_that_do_not_match_the_shape_are_refused(data):
    with in_pieces(1), pytest.raises(InvalidInput, match=r"do not make \[9\] strings"):
        answer(Engine(lambda x: {"y": x}), {"x": Tensor(STRING, (9,), data)}, {"y": STRING})


@pytest.mark.linux
def test_a_string_is_refused_if_the_engines_copy_would_not_fit():
    # Here, memory that earlier tests have freed might have room for it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        fresh.submit(refuse_a_giant_string).result()


def refuse_a_giant_string():
    size = 40 << 20
    giant = Tensor(STRING, (1,), pack_strings([bytes(size)]))
    engine = Engine(lambda x: {"y": np.zeros(1)})
    limit = GrowthLimit(0)
    limit.set_size(usage.own_data() + size * 3 // 2)
    with pytest.raises(MemoryError), limit:
        answer(engine, {"x": giant}, {"y": "float64"})
    assert not engine.runs
