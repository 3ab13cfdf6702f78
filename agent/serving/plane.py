"""The data plane: where every request enters, whichever protocol brought it.

A request has one path. A front end decodes it and calls `DataPlane.predict`, which picks the version and counts the
outcome. `ServedVersion.predict` sends it on a lane to the worker, which checks the inputs and has the one queue.
`Client` holds lanes of its own, and so comes to that queue directly.

The version is the model's live one, or the one that the request's lease or stream holds. If it is retired before it
answers, the request starts again from here, and so reaches the version that has taken its place. While a version that
was here before is starting, requests wait for it up to their deadline.

A lane serves only the ordinary case. In any other it closes, and the same request comes to `ServedVersion.run`, which
owes the answer and holds back one that is in doubt. Its `WorkerPool` sends the call to a worker, and again if that
worker dies. So the rules need to be written only once, whoever held the lane.
"""

import asyncio
import random
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from agent.errors import DeadlineExceeded, FieldmodelError, InvalidInput, NotFound, Unavailable
from agent.feedback.ledger import Ledger
from agent.host.transport import Connection
from agent.ipc.frames import Tensors
from agent.ipc.worker_status import RequestCounts
from agent.serving.inputs import find_signature
from agent.serving.leases import GrantedLease, LeasedVersion, Leases
from agent.serving.streams import Stream, Streams, StreamStep
from agent.serving.version import Outputs, Retired, ServedVersion
from model_contracts.errors import suggest
from model_contracts.predictions import Issuer, ScoredOutput

DEFAULT_TIMEOUT = 60.0
_MAX_TIMEOUT = 7 * 24 * 3600


class Answer(NamedTuple):
    version: int
    outputs: Outputs
    # The prediction's, by which a caller gives feedback.
    id: str = ""
    scored: ScoredOutput | None = None


@dataclass
class ModelSlot:
    """Where a model's live version sits."""

    live: ServedVersion | None = None
    # Why there is none. None means that one is on its way, and that requests should wait for it.
    absence: str | None = None
    # Whether callers count on it. Publishing a new model must not make a whole fleet look unready.
    expected: bool = True
    # Of every version, since the daemon started.
    counts: RequestCounts = field(default_factory=RequestCounts)
    leases: Leases = field(default_factory=Leases)
    streams: Streams = field(default_factory=Streams)
    ledger: Ledger | None = None
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    def set(self, live: ServedVersion | None, absence: str | None = None) -> None:
        """From this moment no new request reaches the version that was live, on a lane or otherwise."""
        if self.live and self.live is not live:
            self.live.pool.close_lanes()
        if live:
            live.model_counts = self.counts
            live.ledger = self.ledger
            if self.ledger:
                self.ledger.went_live(live.version, live.release, live.scored_outputs)
            self.expected = True
        self.streams.set_live(live)
        self.live = live
        self.absence = absence
        self._changed.set()
        self._changed = asyncio.Event()

    async def wait_for_live(self) -> ServedVersion:
        while self.live is None:
            if self.absence:
                raise Unavailable(self.absence)
            await self._changed.wait()
        return self.live

    async def wait_for_version_of(self, stream: Stream) -> ServedVersion:
        while (served := self.streams.version_of(stream, self.live)) is None:
            await self.wait_for_live()
        return served


class DataPlane:
    def __init__(self, device_id: str = "") -> None:
        self.device_id = device_id
        self.slots: dict[str, ModelSlot] = {}
        # Counted together, so that a caller cannot make up models to be counted.
        self._unknown_models = RequestCounts()

    async def predict(
        self,
        model: str,
        tensors: Tensors,
        *,
        version: int | None = None,
        signature: str | None = None,
        timeout: float | None = None,
        lease: str | None = None,
        lane: int | None = None,
        step: StreamStep | None = None,
        restarts: bool = False,
    ) -> Answer:
        """`lane` is the one on which this request was sent first, and got no answer.

        With `restarts` the front end asks again if `version` has gone, so only that next try is counted.
        """
        # On Windows, the monotonic clock moves in steps of 16 ms.
        started = time.perf_counter()
        code = "abandoned"
        try:
            seconds = DEFAULT_TIMEOUT if timeout is None else _timeout_seconds(timeout)
            deadline = time.monotonic() + seconds
            if step:
                answer = await self._step(model, version, step, signature, tensors, seconds)
                code = "ok"
                return answer
            while True:
                try:
                    served = self._route(model, version, lease)
                    if served is None:
                        async with asyncio.timeout(deadline - time.monotonic()):
                            served = await self._wait_for_live(model, version)
                    chosen = find_signature(served.build.signatures, signature)
                    outputs, serial = await served.predict(chosen, tensors, deadline, lane)
                except Retired:
                    # Lets whoever retired it put another version in its place.
                    await asyncio.sleep(0)
                    if time.monotonic() > deadline:
                        raise _too_late(model, seconds) from None
                except TimeoutError:
                    raise _too_late(model, seconds) from None
                else:
                    code = "ok"
                    return self._answer(served, chosen.name, serial, outputs)
        except FieldmodelError as error:
            code = error.code
            raise
        finally:
            if not (restarts and code == NotFound.code):
                counts = self.slots[model].counts if model in self.slots else self._unknown_models
                counts.count(code, time.perf_counter() - started)

    async def _step(
        self, model: str, version: int | None, step: StreamStep, signature: str | None, tensors: Tensors, seconds: float
    ) -> Answer:
        slot = self._slot(model)
        try:
            async with asyncio.timeout(seconds):
                if step.start:
                    slot.streams.open(step.key, await self._wait_for_live(model, version))
                stream = slot.streams.find(step.key)
                _require_version(model, version, stream)
                async with stream.turn:
                    try:
                        while True:
                            served = await slot.wait_for_version_of(stream)
                            with suppress(Retired):
                                serial = random.getrandbits(64)
                                outputs = await slot.streams.run(stream, step, served, signature, tensors, serial)
                                return self._answer(served, signature, serial, outputs)
                            await asyncio.sleep(0)
                    finally:
                        stream.used_at = time.monotonic()
        except TimeoutError:
            raise _too_late(model, seconds) from None

    def _answer(
        self, served: ServedVersion | LeasedVersion, signature: str | None, serial: int, outputs: Outputs
    ) -> Answer:
        issuer = served.issuer or self._issuer_of(served)
        scored = issuer.scored.get(signature or "")
        prediction_id = issuer.id_of(serial, scored, outputs.get(scored.output) if scored else None)
        return Answer(served.version, outputs, prediction_id, scored)

    def _issuer_of(self, served: ServedVersion | LeasedVersion) -> Issuer:
        live = served.live if isinstance(served, LeasedVersion) else served
        served.issuer = live.scored_outputs.issuer(live.name, live.version, self.device_id, live.release)
        return served.issuer

    def streams_of(self, model: str) -> Streams:
        return self._slot(model).streams

    async def find_stream_version(
        self, model: str, key: Hashable, version: int | None, timeout: float | None
    ) -> ServedVersion:
        """The version that a stream is on, to be described."""
        slot = self._slot(model)
        stream = slot.streams.find(key)
        _require_version(model, version, stream)
        try:
            async with asyncio.timeout(min(timeout or DEFAULT_TIMEOUT, DEFAULT_TIMEOUT)):
                return await slot.wait_for_version_of(stream)
        except TimeoutError:
            raise DeadlineExceeded(f"{model!r} is still starting.") from None

    async def find_live(self, model: str, version: int | None = None, timeout: float | None = None) -> ServedVersion:
        """The live version, to be described. It may be swapped as soon as the caller next waits."""
        live = self._slot(model).live
        if live and version in (None, live.version):
            return live
        try:
            async with asyncio.timeout(min(timeout or DEFAULT_TIMEOUT, DEFAULT_TIMEOUT)):
                return await self._wait_for_live(model, version)
        except TimeoutError:
            raise DeadlineExceeded(f"{model!r} is still starting.") from None

    async def _wait_for_live(self, model: str, version: int | None) -> ServedVersion:
        live = await self._slot(model).wait_for_live()
        if version is not None and version != live.version:
            raise NotFound(f"Version {version} of {model!r} is not being served. The live version is {live.version}.")
        return live

    async def take_lease(self, model: str, version: int | None, timeout: float | None) -> GrantedLease:
        """Hold the live version for a whole job."""
        seconds = _timeout_seconds(timeout)
        try:
            async with asyncio.timeout(seconds):
                while True:
                    live = await self._wait_for_live(model, version)
                    with suppress(Retired):
                        return await self._slot(model).leases.take(live)
                    await asyncio.sleep(0)
        except TimeoutError:
            raise _too_late(model, seconds) from None

    def open_lane(self, model: str, lease: str | None, max_request: int) -> tuple[Issuer, int, Connection] | None:
        """What makes the version's ids, and a lane's ticket and socket, if there is one to be had now."""
        served = self._route(model, None, lease)
        opened = served.open_lane(max_request) if served else None
        if served is None or opened is None:
            return None
        ticket, connection = opened
        return self._issuer_of(served), ticket, connection

    async def finish(self) -> None:
        """Close every lane, and wait until all that has been asked is answered."""
        await asyncio.gather(*(served.finish() for served in self._all_served()))

    def request_counts(self) -> dict[str, RequestCounts]:
        """By model. Requests for unknown ones are under the empty name."""
        for served in self._all_served():
            served.pool.count_lanes()
        return {"": self._unknown_models} | {name: slot.counts for name, slot in self.slots.items()}

    def _route(self, model: str, version: int | None, lease: str | None) -> ServedVersion | LeasedVersion | None:
        """The version that is to answer, unless it is not live now."""
        slot = self._slot(model)
        if lease:
            return slot.leases.find(lease).leased
        if slot.live and version in (None, slot.live.version):
            return slot.live
        return None

    def _all_served(self) -> Iterator[ServedVersion]:
        for slot in self.slots.values():
            if slot.live:
                yield slot.live
            for leased in slot.leases.versions:
                yield leased.served
            yield from slot.streams.old_versions

    def _slot(self, model: str) -> ModelSlot:
        if slot := self.slots.get(model):
            return slot
        if not self.slots:
            raise Unavailable(f"The device has no model {model[:100]!r}, nor any other yet. See `fieldmodel status`.")
        raise NotFound(f"The device has no model {model[:100]!r}. {suggest(model[:100], self.slots)}")


def _require_version(model: str, version: int | None, stream: Stream) -> None:
    if version not in (None, stream.version):
        raise NotFound(f"The stream is on version {stream.version} of {model!r}, and not on version {version}.")


def _timeout_seconds(timeout: float | None) -> float:
    if timeout is None:
        return DEFAULT_TIMEOUT
    if not timeout > 0:
        raise InvalidInput("The timeout must be a positive number of seconds.")
    return min(timeout, _MAX_TIMEOUT)


def _too_late(model: str, seconds: float) -> DeadlineExceeded:
    return DeadlineExceeded(f"{model!r} did not answer within {seconds:g} s.")
