"""What the HTTP and gRPC front ends share: the data plane, in the terms of TensorFlow Serving and Open Inference.

It adds only what those protocols need: version labels, a bound on the memory that their requests hold, and a count of
their errors. Every prediction goes on to `DataPlane.predict`, as one on the native socket does.
"""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec

from agent.errors import Busy, FieldmodelError, InvalidInput, NotFound, TooLarge
from agent.frontends.offload import Offload
from agent.ipc.frames import Tensors
from agent.serving.inputs import find_signature
from agent.serving.plane import Answer, DataPlane
from agent.serving.streams import StreamStep
from agent.serving.version import ServedVersion
from model_contracts.build import Build
from model_contracts.errors import suggest
from model_contracts.tensors import DEFAULT_SIGNATURE, Signature

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 512
MAX_TENSORS = 1024
# A request this small is taken even when large ones have used up the budget.
_SMALL = 1 << 20
# Triton's limit.
_MAX_SEQUENCE_ID = 128

_R = TypeVar("_R")


class Target(NamedTuple):
    """What a request asks for."""

    model: str
    version: int | None = None
    label: str | None = None
    timeout: float | None = None
    step: StreamStep | None = None
    # If `version` has gone, the request starts again, and so has not failed.
    restarts: bool = False


def sequence_step(sequence_id: object, start: object, end: object) -> StreamStep:
    """From Triton's three parameters, of a request that is in a sequence."""
    for name, flag in (("sequence_start", start), ("sequence_end", end)):
        if not isinstance(flag, bool | None):
            raise InvalidInput(f"{name} must be true or false.")
    is_number = type(sequence_id) is int and 0 < sequence_id < 1 << 64
    is_text = isinstance(sequence_id, str) and len(sequence_id) <= _MAX_SEQUENCE_ID
    if not (is_number or is_text):
        raise InvalidInput(f"sequence_id must be a whole number above 0, or up to {_MAX_SEQUENCE_ID} characters.")
    # Apart from the native socket's streams, whose keys are text.
    return StreamStep(("sequence", sequence_id), bool(start), bool(end))


def parse_version(text: str | None) -> int | None:
    if text and not (text.isascii() and text.isdigit() and len(text) < 19):
        raise InvalidInput(f"A version is a whole number, not {text[:40]!r}.")
    return int(text) if text else None


def signature_named(signatures: Sequence[Signature], name: str | None) -> Signature:
    try:
        return find_signature(signatures, name)
    except NotFound as error:
        if name == DEFAULT_SIGNATURE:
            return signatures[0]
        raise InvalidInput(str(error)) from None


def check_outputs(signature: Signature, wanted: Collection[str]) -> None:
    known = [spec.name for spec in signature.outputs]
    if len(wanted) > len(known) or len(set(wanted)) < len(wanted):
        raise InvalidInput(f"Ask for each output at most once. The model gives: {', '.join(known)}.")
    for name in wanted:
        if name not in known:
            raise InvalidInput(f"The model has no output {name[:100]!r}. {suggest(name[:100], known)}")


@dataclass
class MemoryBudget:
    """Bounds the bytes that all requests together hold."""

    limit: int
    held: int = 0


class Share(msgspec.Struct, eq=False):
    """One request's part of the budget."""

    _budget: MemoryBudget
    size: int = 0

    def __enter__(self) -> "Share":
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.held -= self.size

    def add(self, size: int) -> None:
        self.size += size
        self._budget.held += size
        if self._budget.held > self._budget.limit and self.size > _SMALL:
            raise Busy("The daemon holds as many large requests as it may. Try again shortly.")


class Gateway:
    def __init__(self, plane: DataPlane, offload: Offload, labels: Collection[str], max_request: int) -> None:
        self.plane = plane
        self.offload = offload
        self.max_request = max_request
        # Parses or prints a body: here if it is small, and otherwise in the offload process.
        self.convert = offload.run
        # By front end and error code.
        self.errors: Counter[tuple[str, str]] = Counter()
        self._labels = labels
        self._budget = MemoryBudget(4 * max_request + _SMALL)
        self.budget = partial(Share, self._budget)

    async def find(self, target: Target) -> ServedVersion:
        if target.label is not None and target.label not in self._labels:
            raise InvalidInput(
                f"There is no version label {target.label[:100]!r}. The live version goes by "
                f"{', '.join(self._labels)}; the version_label setting names others."
            )
        if target.step and not target.step.start:
            return await self.plane.find_stream_version(target.model, target.step.key, target.version, target.timeout)
        return await self.plane.find_live(target.model, target.version, target.timeout)

    async def on_one_version(self, target: Target, work: Callable[[Target, Build], Awaitable[_R]]) -> _R:
        """For work that must not mix two versions, such as one's scores and another's labels. A swap restarts it."""
        while True:
            model, version, label, timeout, step, _ = target
            live = self.plane.slots[model].live if model in self.plane.slots else None
            # Most requests ask for no more than the live version, and `find` takes three calls to say so.
            if live is None or version is not None or label is not None or step:
                live = await self.find(target)
            restarts = step is None or step.start
            try:
                return await work(Target(model, live.version, label, timeout, step, restarts), live.build)
            except NotFound:
                if not restarts or self.live_version(model) == live.version:
                    raise

    async def predict(self, target: Target, signature: Signature, tensors: Tensors) -> Answer:
        # A small message can stand for large tensors.
        size = 0
        for tensor in tensors.values():
            size += len(tensor.data)
        if size > self.max_request:
            raise TooLarge(f"The tensors pass {self.max_request} bytes. Send fewer rows at once, or raise max_request.")
        with self.budget() as share:
            share.add(size)
            return await self.plane.predict(
                target.model,
                tensors,
                version=target.version,
                signature=signature.name,
                timeout=target.timeout,
                step=target.step,
                restarts=target.restarts,
            )

    def live_version(self, model: str) -> int | None:
        slot = self.plane.slots.get(model)
        return slot.live.version if slot and slot.live else None

    def is_ready(self, model: str, version: int | None = None) -> bool:
        live = self.live_version(model)
        return live is not None and version in (None, live)

    def all_are_ready(self) -> bool:
        expected = [slot for slot in self.plane.slots.values() if slot.expected]
        return bool(expected) and all(slot.live for slot in expected)

    def explain(self, frontend: str, error: Exception) -> tuple[str, str]:
        """Count a failed request, and give its code and message. The error itself would keep the request in memory."""
        if not isinstance(error, FieldmodelError):
            log.error("A request over %s failed", frontend, exc_info=error)
            error = FieldmodelError(f"The daemon failed: {error!r}. Its log has the details.")
        self.errors[frontend, error.code] += 1
        return error.code, str(error).encode(errors="replace").decode()
