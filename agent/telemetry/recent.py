"""Holds a model's latest sampled requests in memory, and says which are worth capturing however sure the model was.

A model that has drifted is often sure and wrong, so low confidence alone gathers no evidence of it. A request is due if
its truth comes while it is held, or if the model has drifted. A few others are too, for a change that nothing detects
and truth that takes days.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from agent.feedback.truth import Truth
from agent.ipc.frames import Tensors, size_of
from agent.serving.observers import ObservedRequest
from agent.serving.version import ServedVersion
from model_contracts.tensors import Tensor

_MAX_HELD = 1000
_MAX_HELD_BYTES = 16 << 20
# Requests are copied at no more than this rate, after a burst of `_MAX_HELD`.
_PER_SECOND = 10
_ONE_IN = 20


class Due(NamedTuple):
    request: ObservedRequest
    reason: str
    # Those whose truth is known.
    rows: list[int]


class RecentRequests:
    def __init__(self, served: ServedVersion, share: float, on_due: Callable[[], None]) -> None:
        self.served = served
        self.share = share
        self._wanted_share = share
        self._on_due = on_due
        # By serial, the oldest first.
        self._held: dict[int, ObservedRequest] = {}
        self._bytes = 0
        self._with_truth: dict[int, list[int]] = {}
        self._reasons: dict[int, str] = {}
        self._seen = 0
        self._credit = float(_MAX_HELD)
        self._credited_at = time.monotonic()
        served.subscribe(self)

    def observe(self, request: ObservedRequest) -> None:
        self._spend_credit()
        # One step of a stream means little without its state.
        if request.sample or _size(request) > _MAX_HELD_BYTES:
            return
        self._seen += 1
        self._held[request.serial] = replace(request, inputs=_copied(request.inputs), outputs=_copied(request.outputs))
        self._bytes += _size(request)
        while len(self._held) > _MAX_HELD or self._bytes > _MAX_HELD_BYTES:
            self._release(next(iter(self._held)))
        has_drifted = self.served.has_drifted
        if has_drifted or self._seen % _ONE_IN == 0:
            self._reasons[request.serial] = "drift" if has_drifted else "sample"
            self._on_due()
        # On a lane, the caller has its answer before we have the copy.
        if self.served.ledger and (truths := self.served.ledger.recent_truth(request.serial)):
            self.on_truth(request.serial, truths)

    def on_truth(self, serial: int, truths: dict[int, Truth]) -> None:
        if serial in self._held:
            self._with_truth.setdefault(serial, []).extend(truths)
            self._on_due()

    def take_due(self) -> Due | None:
        """Those with truth first, and the newest of each kind first, since the allowance may not cover all."""
        if self._with_truth:
            serial, rows = self._with_truth.popitem()
            return Due(self._release(serial), "feedback", sorted(set(rows)))
        if self._reasons:
            serial, reason = self._reasons.popitem()
            return Due(self._release(serial), reason, [])
        return None

    def _release(self, serial: int) -> ObservedRequest:
        self._with_truth.pop(serial, None)
        self._reasons.pop(serial, None)
        request = self._held.pop(serial)
        self._bytes -= _size(request)
        return request

    def _spend_credit(self) -> None:
        now = time.monotonic()
        self._credit = min(self._credit + (now - self._credited_at) * _PER_SECOND, _MAX_HELD) - 1
        self._credited_at = now
        if self._credit < 1 and self.share:
            self._set_share(0)
            asyncio.get_running_loop().call_later((1 - self._credit) / _PER_SECOND, self._set_share, self._wanted_share)

    def _set_share(self, share: float) -> None:
        self.share = share
        self.served.subscribe(self)


def _size(request: ObservedRequest) -> int:
    return size_of(request.inputs) + size_of(request.outputs)


def _copied(tensors: Tensors) -> Tensors:
    """A view would keep the whole buffer that it was read into."""
    return {name: Tensor(each.dtype, each.shape, bytes(each.data)) for name, each in tensors.items()}
