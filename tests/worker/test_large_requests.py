"""A large request is not copied on its way through the worker's checks."""

import tracemalloc

import numpy as np
import pytest

from agent.engines.guarded import _is_moderate
from model_contracts.tensors import Tensor, TensorSpec
from tests.frontends.test_long_json import peak_of
from tests.support.drift import Rig
from tests.worker.test_strings import Engine, answer

COUNT = 1 << 20


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "as in a frame's body"])
@pytest.mark.parametrize(("value", "is_moderate"), [(9e17, True), (-2e18, False), (np.nan, False), (-np.inf, False)])
def test_screening_blaming_and_watching_take_no_memory(offset, value, is_moderate):
    verdicts = []

    def fail(x):
        verdicts.append(_is_moderate(x))
        return {"y": np.float32([[np.nan]])}

    rig = Rig([TensorSpec("x", "float32", (-1, COUNT))], [TensorSpec("y", "float32")], fail).watch(None)
    x = np.ndarray((1, COUNT), "float32", bytearray(4 * COUNT + offset), offset)
    x[0, 7:9] = value
    tracemalloc.start()
    try:
        rig.call(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (verdicts, rig.queue.watcher._filled) == ([is_moderate], 1)
    assert peak < x.nbytes / 10


def test_a_large_answer_is_not_held_both_in_pieces_and_whole():
    x = np.arange(20_000, dtype=np.float32)
    engine = Engine(lambda x: {"y": np.repeat(x[:, None], 100, 1)})
    got = {}
    peak = peak_of(lambda: got.update(answer(engine, {"x": Tensor.from_array(x)}, {"y": "float32"})))
    assert np.array_equal(got["y"].to_array()[:, 99], x) and peak < 1.5 * len(got["y"].data)


def test_pieces_that_give_other_numbers_of_rows_are_joined_too():
    x = np.arange(3000, dtype=np.float32)
    got = answer(Engine(lambda x: {"y": x[x != 2000]}), {"x": Tensor.from_array(x)}, {"y": "float32"})
    assert np.array_equal(got["y"].to_array(), x[x != 2000])
