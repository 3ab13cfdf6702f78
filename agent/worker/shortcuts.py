"""The short way for a request that is just like its lane's last one, to a worker with nothing else to do.

The engine pushes all else out of the CPU's caches, so each Python call here costs many times what it does in a loop.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from agent.serving.lane import Form, LaneEnd
from agent.wire.frames import Request
from agent.worker.model import Model
from agent.worker.schedule import Job
from model_contracts import acceptance
from model_contracts.tensors import STRING
from model_contracts.views import View

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_FEW_BYTES = 4096
_FLOAT32 = np.dtype("float32")


class Shortcut:
    def __init__(self, model: Model, view: View, end: LaneEnd[Request], asked: Form, answered: Form) -> None:
        self._end, self._asked, self._answered = end, asked, answered
        self._run, self._signature = model.batcher.engine.run, str(view.of)
        to, of = {each.name: each.to for each in view.inputs}, {each.name: str(each.of) for each in view.results}
        only = view.inputs[0].to
        self._inputs = [(to.get(name, only), shape, np.dtype(dtype), at) for name, dtype, shape, at in asked.places]
        self._outputs = [(of[name], shape, np.dtype(dtype)) for name, dtype, shape, _ in answered.places]

    def suits(self, data: bytes) -> bool:
        asked, end = self._asked, self._end
        same = end.received is asked and end.sent is self._answered
        return same and len(data) == asked.size and data.startswith(asked.head)

    def run(self, data: bytes) -> list[Array] | None:
        """None for an error, or for outputs that are not finite or not like the last."""
        source, inputs, outputs = self._asked.region or data, {}, []
        for name, shape, dtype, at in self._inputs:
            inputs[name] = np.ndarray(shape, dtype, source, at)
        try:
            given = self._run(self._signature, inputs)
        except Exception:
            return None
        for name, shape, dtype in self._outputs:
            array = given[name]
            if array.shape != shape or array.dtype != dtype or not array.flags.c_contiguous or not _is_finite(array):
                return None
            outputs.append(array)
        return outputs

    def reply(self, outputs: list[Array]) -> None:
        self._end.send_like(self._answered, outputs)

    def named(self, outputs: list[Array]) -> dict[str, Array]:
        return {name: array for (name, *_), array in zip(self._answered.places, outputs, strict=True)}


def learn(model: Model, job: Job, end: LaneEnd[Request]) -> Shortcut | None:
    """From a job that has just been answered well."""
    asked, answered, view = end.received, end.sent, model.plain_view(job.signature, job.tensors)
    if not (asked and answered and view and asked.places) or any(dtype == STRING for _, dtype, *_ in answered.places):
        return None
    rows = next((tensor.shape[0] for tensor in job.tensors.values() if tensor.shape), 1)
    return Shortcut(model, view, end, asked, answered) if model.batcher.takes_whole(str(view.of), rows) else None


def _is_finite(array: Array) -> bool:
    if array.dtype is _FLOAT32 and array.nbytes <= _FEW_BYTES:
        # Only NaN, infinity and numbers beyond 1e38 have these high bytes. It is several times quicker than numpy.
        high = array.tobytes()[3::4]
        if 0x7F not in high and 0xFF not in high:
            return True
    return acceptance.is_finite(array)
