"""One version being served: the calls that it owes, and a worker that is replaced when it dies."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from agent.errors import Busy, FieldmodelError, ModelFailure, ReleaseFault, from_code
from agent.serving.board import CLOSING, IDLE, MERGED, OPEN, REVOKED
from agent.serving.link import Outcome, Worker, WorkerLost
from agent.serving.tally import Tally
from agent.serving.taps import Audience, Referee, Seen, Tap
from agent.wire.frames import Frame, Reply, Request, Tensors
from agent.wire.lines import split_seen
from model_contracts.build import Build
from model_contracts.tensors import Tensor

log = logging.getLogger(__name__)

MAX_QUEUE = 1024
_RESTART_TRIES, _RESTART_DELAY = 4, 0.25
# A call that has seen this many workers die may be the cause in some way that does not show.
_MAX_LOSSES = 8

Outputs = dict[str, Tensor]


class Retired(Exception):
    """This version stopped serving before it answered. Ask the one that took its place."""


@dataclass(slots=True, eq=False)
class _Call:
    signature: str
    tensors: Tensors
    answer: asyncio.Future[Outputs]
    asked_at: float
    bulk: bool
    # The lane that it was sent on first.
    lane: int | None
    # While the worker has it.
    ticket: int | None = None
    alone: bool = False
    losses: int = 0
    # A death while its input was running.
    survived: WorkerLost | None = None


class ServedVersion:
    def __init__(
        self, name: str, version: int, build: Build, worker: Worker, restart: Callable[[], Awaitable[Worker]]
    ) -> None:
        """`restart` starts another worker. If it keeps failing, or raises ReleaseFault, `on_broken` is called."""
        self.name, self.version, self.build = name, version, build
        self.on_broken: Callable[[str], None] = lambda _: None
        # What lanes answer is added to this too.
        self.lane_tally = Tally()
        self.restarts, self.proof = 0, worker.proof
        self.closed = False
        self._restart = restart
        self._audience, self._tally = Audience(), Tally()
        # In the order in which they came.
        self._calls: dict[_Call, None] = {}
        self._held: list[_Call] = []
        self._hearings: set[asyncio.Task[None]] = set()
        self._revival: asyncio.Task[None] | None = None
        self._access, self._paused, self._merged = OPEN, False, 0
        # On probation, after a death that no call may own: no lanes and no merging, so that the next is explained.
        self._cautious = False
        self._last_loss: WorkerLost | None = None
        self._worker: Worker | None = None
        self._adopt(worker)

    @property
    def pid(self) -> int | None:
        return self._worker.pid if self._worker else None

    @property
    def queued(self) -> int:
        return len(self._held) + (max(self._worker.board.queued, 0) if self._worker else 0)

    @property
    def lanes(self) -> int:
        return self._worker.lanes if self._worker else 0

    @property
    def merged(self) -> int:
        """Requests that shared a run of the engine."""
        return self._merged + (self._worker.board.merged if self._worker else 0)

    @property
    def load(self) -> int:
        return len(self._calls) + self.lanes

    @property
    def referee(self) -> Referee | None:
        return self._audience.referee

    @referee.setter
    def referee(self, referee: Referee | None) -> None:
        self._audience.referee, self._cautious = referee, False
        self._post()

    def watch(self, tap: Tap) -> None:
        self._audience.add(tap)
        self._post()

    def unwatch(self, tap: Tap) -> None:
        self._audience.remove(tap)
        self._post()

    def tally(self) -> Tally:
        """Since this version went live."""
        if self._worker:
            counted = self._worker.newly_counted()
            self._tally.add(counted)
            self.lane_tally.add(counted)
        return self._tally

    async def run(
        self,
        signature: str,
        tensors: Tensors,
        *,
        deadline: float | None = None,
        bulk: bool = False,
        lane: int | None = None,
    ) -> Outputs:
        """Raises TimeoutError at `deadline`, a monotonic time."""
        if self.closed:
            raise Retired
        if len(self._calls) >= MAX_QUEUE:
            raise Busy(f"{MAX_QUEUE} requests are already waiting for {self.name!r}. Try again shortly.")
        loop, now = asyncio.get_running_loop(), time.monotonic()
        call = _Call(signature, tensors, loop.create_future(), now, bulk, lane)
        self._calls[call] = None
        if lane and self._last_loss and self._last_loss.ticket == lane:
            self._outlive(call, self._last_loss)
        else:
            self._send(call)
        # Set after sending, so that the worker need not wait for this.
        timer = None if deadline is None else loop.call_later(deadline - now, _settle, call.answer, TimeoutError())
        try:
            return await call.answer
        finally:
            del self._calls[call]
            if timer:
                timer.cancel()
            if (call.ticket or self._held) and not call.survived:
                self._withdraw(call)

    def open_lane(self, max_request: int) -> tuple[int, socket.socket] | None:
        usable = self._access == OPEN and not self._cautious and not self._paused
        return self._worker.open_lane(max_request) if self._worker and usable else None

    def close_lanes(self) -> None:
        """From this moment they take no request."""
        self._access = max(self._access, CLOSING)
        self._post()

    async def finish(self) -> None:
        """Close the lanes, and wait until all that has been asked is answered."""
        self.close_lanes()
        if self._calls:
            await asyncio.wait([call.answer for call in self._calls])
        if self._worker:
            await self._worker.finish()

    async def drain(self, seconds: float) -> None:
        """Finish what has been asked, then close."""
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.finish(), seconds)
        finally:
            await self.close()

    def retire(self) -> None:
        """Give no more answers, from this moment."""
        self.closed, self._access = True, REVOKED
        self._post()
        for call in self._calls:
            _settle(call.answer, Retired())

    async def close(self) -> None:
        self.retire()
        if self._revival:
            self._revival.cancel()
            await asyncio.wait([self._revival])
        await self._dismiss()

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Give up the worker's memory for a while. Requests wait."""
        self._paused = True
        try:
            if self._revival:
                await asyncio.wait([self._revival])
            self._post()
            if self._worker:
                await self._worker.finish()
            await self._dismiss()
            yield
        finally:
            self._paused = False
            self._resume()

    async def time_of(self, signature: str, tensors: Tensors) -> float | None:
        """Run a call again, for its time alone."""
        if self._revival:
            await asyncio.wait([self._revival])
        with suppress(WorkerLost):
            return (await self._worker.call(signature, tensors)).header.seconds if self._worker else None
        return None

    def _adopt(self, worker: Worker) -> None:
        self._worker = worker
        worker.on_lost, worker.on_seen = self._on_lost, self._on_seen
        self._post()
        if worker.lost:
            self._on_lost()

    async def _dismiss(self) -> None:
        if worker := self._let_go():
            await worker.stop()

    def _let_go(self) -> Worker | None:
        self.tally()
        self._merged, worker, self._worker = self.merged, self._worker, None
        return worker

    def _post(self) -> None:
        if self._worker:
            board, referee = self._worker.board, self.referee
            board.access = max(self._access, CLOSING if self._paused else OPEN)
            board.refereed, board.tapped_share = referee is not None, self._audience.share
            board.cleared_pace = referee.cleared_pace if referee else 0

    def _send(self, call: _Call) -> None:
        if call.answer.done() and not call.survived:
            return
        if self._worker is None or self._paused:
            self._held.append(call)
            return
        alone = call.alone or self._cautious
        request = Request("predict", signature=call.signature, alone=alone, bulk=call.bulk)
        call.ticket = self._worker.submit(request, call.tensors, partial(self._on_outcome, call))

    def _withdraw(self, call: _Call) -> None:
        if call.ticket and self._worker:
            self._worker.cancel(call.ticket)
        elif call in self._held:
            # Its inputs must not stay in memory behind a worker that is slow to come back.
            self._held.remove(call)

    def _resume(self) -> None:
        if self.closed or self._paused:
            return
        if self._worker is None:
            if self._revival is None:
                self._revival = asyncio.create_task(self._revive())
            return
        self._post()
        held, self._held = self._held, []
        for call in held:
            self._send(call)

    async def _revive(self) -> None:
        for tries_left in reversed(range(_RESTART_TRIES)):
            try:
                worker = await self._restart()
            except Exception as error:
                if isinstance(error, ReleaseFault) or not tries_left:
                    self.on_broken(str(error))
                    self.retire()
                    return
                await asyncio.sleep(_RESTART_DELAY)
            else:
                self._revival = None
                self._adopt(worker)
                self._resume()
                return

    def _on_outcome(self, call: _Call, outcome: Outcome) -> None:
        ticket, call.ticket = call.ticket, None
        if self.closed:
            return
        if not isinstance(outcome, WorkerLost):
            self._on_reply(call, outcome)
        elif outcome.ticket in (ticket, call.lane):
            self._outlive(call, outcome)
        elif call.losses < _MAX_LOSSES:
            call.losses += 1
            call.alone |= outcome.ticket == MERGED
            self._send(call)
        else:
            self._deliver(call, ModelFailure(str(outcome)))

    def _on_reply(self, call: _Call, frame: Frame[Reply]) -> None:
        reply = frame.header
        if call.survived and self.referee and not call.survived.memory:
            self.referee.died(str(call.survived))
        outcome = from_code(reply.error.code, reply.error.message) if reply.error else frame.tensors
        if reply.suspect:
            self._tally.failures += 1
            self._doubt(call, str(outcome) if reply.error else "Its answer held NaN or infinity.", outcome)
            return
        self._deliver(call, outcome)
        if not reply.error and not call.bulk and self._audience.is_present:
            self._tell(Seen(call.signature, call.tensors, frame.tensors, reply.seconds), self._audience.draw())

    def _on_seen(self, frame: Frame[Reply]) -> None:
        self._tell(Seen(frame.header.seen or "", *split_seen(frame.tensors), frame.header.seconds), frame.header.tapped)

    def _tell(self, seen: Seen, tapped: bool) -> None:
        self._audience.tell(seen, tapped=tapped)
        self._post()

    def _on_lost(self) -> None:
        worker = self._let_go()
        assert worker is not None and worker.lost is not None
        self._last_loss = lost = worker.lost
        if self.closed:
            return
        log.warning("%s version %d: %s Starting another.", self.name, self.version, lost)
        self.restarts += 1
        self._tally.failures += not lost.killed and not lost.memory
        if self.referee and not lost.memory:
            self._cautious |= lost.ticket not in (IDLE, *(call.ticket for call in self._calls))
            if lost.ticket == IDLE or (lost.ticket == MERGED and lost.killed):
                self.referee.died(str(lost))
        self._resume()

    def _outlive(self, call: _Call, lost: WorkerLost) -> None:
        """The worker died while it ran this call."""
        if call.survived is None and not lost.spun:
            # It may have died of something else. If the call fails again, the call is the cause.
            call.survived, call.alone = lost, True
            self._send(call)
        else:
            self._doubt(call, str(lost), ModelFailure(str(lost)), excused=lost.memory)

    def _doubt(self, call: _Call, reason: str, outcome: Outputs | FieldmodelError, *, excused: bool = False) -> None:
        """Give the caller `outcome`, unless the referee finds the version at fault."""

        async def hear(referee: Referee) -> None:
            try:
                if await referee.blames(call.signature, call.tensors, reason):
                    _settle(call.answer, Retired())
            finally:
                self._deliver(call, outcome)

        if self.referee is None or excused:
            self._deliver(call, outcome)
        else:
            # A task of its own: other requests go on, and the hearing outlives a caller who gives up.
            hearing = asyncio.create_task(hear(self.referee))
            self._hearings.add(hearing)
            hearing.add_done_callback(self._hearings.discard)

    def _deliver(self, call: _Call, outcome: Outputs | FieldmodelError) -> None:
        code = outcome.code if isinstance(outcome, FieldmodelError) else "ok"
        self._tally.count("abandoned" if call.answer.done() else code, time.monotonic() - call.asked_at)
        _settle(call.answer, outcome)


def _settle(answer: asyncio.Future[Outputs], outcome: Outputs | Exception) -> None:
    if answer.done():
        return
    if isinstance(outcome, Exception):
        answer.set_exception(outcome)
    else:
        answer.set_result(outcome)
