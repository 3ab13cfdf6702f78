"""One version being served: its queue, and a worker that is replaced when it dies."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from agent.errors import Busy, FieldmodelError, ModelFailure, ReleaseFault
from agent.serving.link import Worker, WorkerLost
from agent.wire.frames import Frame, Reply, Tensors
from model_contracts.build import Build
from model_contracts.tensors import Tensor

log = logging.getLogger(__name__)

MAX_QUEUE = 1024
_RESTART_TRIES, _RESTART_DELAY = 4, 0.25

Outputs = dict[str, Tensor]


class Retired(Exception):
    """This version stopped serving before it answered. Ask the one that took its place."""


@dataclass(slots=True, eq=False)
class Call:
    signature: str
    tensors: Tensors
    answer: asyncio.Future[Outputs]
    survived: WorkerLost | None = None


class Referee(Protocol):
    """Watches a version on probation."""

    def answered(self, call: Call, seconds: float) -> None: ...

    def died(self, reason: str) -> None:
        """The worker died, and no input explains it."""

    async def blames(self, call: Call, reason: str) -> bool:
        """The version failed on this call. True if that was its own fault, and it is being rolled back."""


class ServedVersion:
    def __init__(
        self, name: str, version: int, build: Build, worker: Worker, restart: Callable[[], Awaitable[Worker]]
    ) -> None:
        """`restart` starts another worker. If it keeps failing, or raises ReleaseFault, `on_broken` is called."""
        self.name, self.version, self.build = name, version, build
        self.referee: Referee | None = None
        self.on_broken: Callable[[str], None] = lambda _: None
        self.restarts = 0
        self._restart = restart
        self._queue: deque[Call] = deque()
        self._open: set[asyncio.Future[Outputs]] = set()
        self._hearings: set[asyncio.Task[None]] = set()
        self._wake = asyncio.Event()
        self._turn = asyncio.Lock()
        self._closed = False
        self._worker: Worker | None = worker
        worker.on_lost = self._wake.set
        self._task = asyncio.create_task(self._dispatch())

    @property
    def pid(self) -> int | None:
        return self._worker.pid if self._worker and not self._worker.lost else None

    @property
    def queued(self) -> int:
        return len(self._queue)

    async def run(self, signature: str, tensors: Tensors) -> Outputs:
        if self._closed:
            raise Retired
        if len(self._queue) >= MAX_QUEUE:
            raise Busy(f"{MAX_QUEUE} requests are already waiting for {self.name!r}. Try again shortly.")
        call = Call(signature, tensors, asyncio.get_running_loop().create_future())
        self._queue.append(call)
        self._open.add(call.answer)
        self._wake.set()
        try:
            return await call.answer
        finally:
            self._open.discard(call.answer)
            # Its inputs must not stay in memory behind a worker that is slow to come back.
            if call.answer.cancelled() and call in self._queue:
                self._queue.remove(call)

    async def drain(self, seconds: float) -> None:
        """Finish what has been asked, then close."""
        try:
            if self._open:
                await asyncio.wait(self._open, timeout=seconds)
        finally:
            await self.close()

    def retire(self) -> None:
        """Give no more answers, from this moment."""
        self._closed = True
        self._task.cancel()
        for answer in self._open:
            _settle(answer, Retired())

    async def close(self) -> None:
        self.retire()
        await asyncio.wait([self._task])
        if self._worker:
            await self._worker.stop()

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Give up the worker's memory for a while. Requests wait."""
        async with self._turn:
            worker, self._worker = self._worker, None
            try:
                if worker:
                    await worker.stop()
                yield
            finally:
                self._wake.set()

    async def time_of(self, call: Call) -> float | None:
        """Run a call again, for its time alone."""
        async with self._turn:
            worker = self._worker or await self._revive()
            started = time.perf_counter()
            try:
                # A worker with a call in flight cannot be handed to the next in turn.
                replay = asyncio.ensure_future(worker.call(call.signature, call.tensors))
                await asyncio.shield(replay)
            except WorkerLost:
                return None
            except asyncio.CancelledError:
                await asyncio.gather(replay, return_exceptions=True)
                raise
            return time.perf_counter() - started

    async def _dispatch(self) -> None:
        while True:
            if not self._queue:
                await self._wake.wait()
            self._wake.clear()
            async with self._turn:
                if self._worker and self._worker.lost:
                    self._note_death(self._worker.lost, explained=False)
                try:
                    worker = self._worker or await self._revive()
                except Retired:
                    return
                if self._queue and ((call := self._queue.popleft()).survived or not call.answer.done()):
                    await self._serve(worker, call)

    async def _serve(self, worker: Worker, call: Call) -> None:
        started = time.perf_counter()
        try:
            frame = await worker.call(call.signature, call.tensors)
        except WorkerLost as lost:
            self._note_death(lost, explained=True)
            if call.survived is None and not lost.spun:
                # It may have died of something else. If the call fails again, the call is the cause.
                call.survived = lost
                self._queue.appendleft(call)
            else:
                self._doubt(call, str(lost), ModelFailure(str(lost)), excused=lost.memory)
            return
        if call.survived and self.referee and not call.survived.memory:
            self.referee.died(str(call.survived))
        outcome = _outcome(frame)
        if frame.header.suspect:
            self._doubt(call, str(outcome) if frame.header.error else "Its answer held NaN or infinity.", outcome)
            return
        _settle(call.answer, outcome)
        if self.referee and not frame.header.error:
            self.referee.answered(call, time.perf_counter() - started)

    def _note_death(self, lost: WorkerLost, *, explained: bool) -> None:
        log.warning("%s version %d: %s Starting another.", self.name, self.version, lost)
        self._worker = None
        self.restarts += 1
        self._wake.set()
        if self.referee and not explained and not lost.memory:
            self.referee.died(str(lost))

    def _doubt(self, call: Call, reason: str, outcome: Outputs | FieldmodelError, *, excused: bool = False) -> None:
        """Give the caller `outcome`, unless the referee finds the version at fault."""

        async def hear(referee: Referee) -> None:
            try:
                if await referee.blames(call, reason):
                    _settle(call.answer, Retired())
            finally:
                _settle(call.answer, outcome)

        if self.referee is None or excused:
            _settle(call.answer, outcome)
        else:
            # A task of its own: other requests go on, and the hearing outlives a caller who gives up.
            hearing = asyncio.create_task(hear(self.referee))
            self._hearings.add(hearing)
            hearing.add_done_callback(self._hearings.discard)

    async def _revive(self) -> Worker:
        for tries_left in reversed(range(_RESTART_TRIES)):
            if self._closed:
                break
            try:
                self._worker = await self._restart()
            except Exception as error:
                if isinstance(error, ReleaseFault) or not tries_left:
                    self.on_broken(str(error))
                    self.retire()
                    break
                await asyncio.sleep(_RESTART_DELAY)
            else:
                if self._closed:
                    await self._worker.stop()
                    break
                self._worker.on_lost = self._wake.set
                return self._worker
        raise Retired


def _outcome(frame: Frame[Reply]) -> Outputs | FieldmodelError:
    try:
        frame.header.raise_error()
    except FieldmodelError as error:
        return error
    return frame.tensors


def _settle(answer: asyncio.Future[Outputs], outcome: Outputs | Exception) -> None:
    if answer.done():
        return
    if isinstance(outcome, Exception):
        answer.set_exception(outcome)
    else:
        answer.set_result(outcome)
