"""A large request is not copied on its way through the worker's checks."""

import tracemalloc

import numpy as np
import pytest

from agent.engines.guarded import _is_moderate
from model_contracts.tensors import TensorSpec
from tests.support.drift import Rig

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
