"""Runs a job through the daemon, on one version from its first row to its last."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from agent.bulk._job import BulkJob
from agent.bulk._types import CALL_BYTES, Arrays, BulkTask, Identified, Item, Options, Predict, Span
from agent.client import Busy, Client, InvalidInput, NotFound, Prediction
from model_contracts.interface import Description

if TYPE_CHECKING:
    from model_contracts.tensors import Array

# A job within these limits is sent as ordinary requests, since leasing workers would take as long as the job.
_SMALL_ROWS = 64
_SMALL_BYTES = 64 << 20
_SMALL_SECONDS = 1.0
_TINY_BYTES = 256 << 10
_TIMEOUT = 3600.0


class _DaemonPredictor:
    call_bytes = CALL_BYTES

    def __init__(
        self,
        description: dict[str, Any],
        concurrency: int,
        call: Callable[..., Prediction],
        reset: Callable[[], None] | None = None,
    ) -> None:
        """`reset` is given if `call` is a stream's."""
        self.description = msgspec.convert(description, Description)
        self.concurrency = concurrency
        self._call = call
        self._reset = reset

    def predict(self, signature: str, inputs: Mapping[str, Array]) -> Arrays:
        while True:
            with suppress(Busy):
                prediction = self._call(inputs, signature=signature, timeout=_TIMEOUT)
                outputs = Identified(prediction.outputs)
                outputs.id_of = partial(_id_of, prediction)
                return outputs
            time.sleep(0.1)

    def stream(self) -> Predict:
        assert self._reset is not None
        self._reset()
        return self.predict


def _id_of(prediction: Prediction, row: int | None) -> str:
    # An output need not have a row for each of the input's.
    with suppress(InvalidInput):
        return prediction.id if row is None else prediction.id_of_row(row)
    return prediction.id


def start(
    client: Client, model: str, items: Sequence[Item], options: Options, stack: ExitStack
) -> tuple[BulkJob, list[Span] | None]:
    """A small job is done at once, as ordinary requests, and comes with its spans. Others get a lease or a stream."""
    description = client.describe(model)
    if BulkTask.of(model, msgspec.convert(description, Description), options.signature).is_stateful:
        # With a version, it stays on that through a swap and through each reset.
        stream = stack.enter_context(client.stream(model, version=description["version"]))
        predictor = _DaemonPredictor(stream.describe(), 1, stream.predict, stream.reset)
        return BulkJob(model, predictor, items, options), None
    size = sum(item.size for item in items)
    if not options.tile and len(items) <= _SMALL_ROWS and size <= _SMALL_BYTES:
        unplanned = [copy(item) for item in items]
        live = _DaemonPredictor(
            description, 1, lambda inputs, **more: client.predict(model, inputs, version=description["version"], **more)
        )
        job = BulkJob(model, live, items, options)
        if job.rows <= _SMALL_ROWS or size <= _TINY_BYTES:
            spans = _try_without_lease(job)
            if spans is not None:
                return job, spans
        # The lease may be for another version, which must plan the items afresh.
        items = unplanned
    lease = stack.enter_context(client.lease(model))
    return BulkJob(model, _DaemonPredictor(lease.describe(), lease.workers, lease.predict), items, options), None


def _try_without_lease(job: BulkJob) -> list[Span] | None:
    """None if it proves not to be small after all, or its version stops being live."""
    spans = []
    rows = 0
    size = 0
    started = time.monotonic()
    try:
        for span in job.spans(None):
            spans.append(span)
            rows += span.rows
            size += sum(array.nbytes for array in (span.outputs or {}).values())
            is_over_limits = size > _SMALL_BYTES or time.monotonic() - started > _SMALL_SECONDS
            # Past the middle, finishing is quicker than starting again.
            if is_over_limits and 2 * rows < job.rows:
                return None
    except NotFound:
        return None
    return spans
