"""The supervisor's end of one worker: it sends calls, matches the replies to them, and says how the worker ended.

A `Worker` has passed its proof, and every call that it is given gets exactly one outcome: a reply, or `WorkerLost`. It
never retries or restarts anything. Those rules are the pool's.

`WorkerLost` carries the facts from which blame is decided. A worker that was killed from outside or ran out of memory
shows a fault of the device. One that crashed or hung by itself shows a fault of the release or of an input, and the
ticket on its status page says whose input was running.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec

from agent.errors import DeadlineExceeded, DeviceFault, ModelFailure, ReleaseFault
from agent.host import usage
from agent.host.children import Child
from agent.host.sockets import attach_protocol
from agent.host.transport import Connection
from agent.ipc.frames import Frame, Reply, Request, Tensors, size_of
from agent.ipc.lane import MAX_LANES, LaneGrant, grant_lane
from agent.ipc.worker_status import IDLE, RequestCounts, WorkerStatus
from agent.ipc.workers import DRIFT_TICKET, LoadResult, Proof
from agent.pool import scratch
from agent.pool.connection import WorkerConnection
from agent.pool.launch import WorkerOptions, launch
from agent.pool.watchdog import Watchdog

_WATCH_SECONDS = 0.5
_STARVED_SECONDS = 2
# After its process ends, a worker's last replies may still be in the socket.
_LAST_REPLIES_SECONDS = 0.01
# Frames with more bytes than this take the wide connection, so that small ones never wait behind them.
WIDE_BYTES = 1 << 18
# Loading may mean importing TensorFlow on a small board.
_LOAD_CPU_SECONDS = 600
# How many calls a worker is given at once on each connection. Further large ones wait in our memory alone.
_NARROW_CALLS = 4096
_WIDE_CALLS = 8
# Each call and each lane has a ticket, which no other worker uses.
_tickets = itertools.count(1)


class WorkerLost(ModelFailure):
    """The worker ended, or was ended, before it answered."""

    def __init__(self, message: str, *, spun: bool = False, killed: bool = False, memory: bool = False) -> None:
        super().__init__(message)
        # `spun`: it computed without end, which only the input can have caused.
        self.spun = spun
        self.killed = killed
        self.memory = memory
        # Whose input it was running.
        self.ticket = IDLE

    @property
    def crashed(self) -> bool:
        """It failed or hung by itself."""
        return not self.killed and not self.memory


class EngineUnusable(DeviceFault):
    """This device cannot run the engine at all."""


class HookFault(ReleaseFault):
    """One of the release's hooks failed, which says nothing against the engine."""


_FAULTS = {"release": ReleaseFault, "hook": HookFault, "device": DeviceFault, "engine": EngineUnusable}


Outcome = Frame[Reply] | WorkerLost


class Worker:
    """A proved worker, which queues the calls that it is sent. Only `Worker.start` makes one."""

    proof: Proof

    def __init__(self, child: Child, status: WorkerStatus, grants: Connection, hang_seconds: float) -> None:
        self.pid = child.pid
        self.status = status
        self.lost: WorkerLost | None = None
        self.on_lost: Callable[[], None] = lambda: None
        self.on_sample: Callable[[Frame[Reply]], None] = lambda _: None
        self.on_drift: Callable[[Frame[Reply]], None] = lambda _: None
        self._child = child
        self._grants = grants
        self._loop = asyncio.get_running_loop()
        self._narrow = WorkerConnection(self._on_frame, child.kill, _NARROW_CALLS)
        self._wide = WorkerConnection(self._on_frame, child.kill, _WIDE_CALLS)
        self._loaded: asyncio.Future[Outcome] = self._loop.create_future()
        # By ticket. The result of loading comes unasked, under ticket 0.
        self._pending: dict[int, tuple[WorkerConnection, Callable[[Outcome], None]]] = {
            0: (self._narrow, _setter(self._loaded))
        }
        self._watchdog = Watchdog(child.pid, hang_seconds, max(hang_seconds, _LOAD_CPU_SECONDS))
        self._timer: asyncio.TimerHandle | None = self._loop.call_later(_WATCH_SECONDS, self._watch)
        self._beats = 0
        self._lanes_opened = 0
        # Why we ended it, if we did so for a fault.
        self._ended_for: WorkerLost | None = None
        self._counted = WorkerStatus()
        # While it has idle priority, and is to get the normal one.
        self._starvation: usage.StarvationDetector | None = None
        self._meter = usage.UsageMeter(child.pid)
        child.ended.add_done_callback(self._ended)
        self._disk_watch = asyncio.create_task(scratch.watch(child, self._stop_filling_the_disk))

    @classmethod
    async def start(cls, folder: Path, engine: str, options: WorkerOptions, *, thorough: bool) -> "Worker":
        """Raises ReleaseFault if this engine gets the build wrong, DeviceFault, or with `may_starve` Starved."""
        try:
            child, status, wide, grants = launch(folder, engine, options, thorough=thorough)
        except OSError as error:
            raise DeviceFault(f"Could not start a worker: {error}.") from None
        worker = cls(child, status, grants, options.hang_seconds)
        if options.starts_idle:
            worker._starvation = usage.StarvationDetector(_STARVED_SECONDS)
        async with stopped_on_error(worker):
            await attach_protocol(child.channel, worker._narrow)
            await attach_protocol(wide, worker._wide)
            if options.may_starve:
                await worker._load_unless_starved()
            worker.proof = await worker._wait_for_proof()
        worker._watchdog = Watchdog(child.pid, options.hang_seconds, options.hang_seconds * options.threads)
        return worker

    async def _load_unless_starved(self) -> None:
        starvation = usage.StarvationDetector(_STARVED_SECONDS)
        while not self._loaded.done():
            self._meter.sample()
            if starvation.is_starved(self._meter):
                raise usage.Starved
            await asyncio.wait([self._loaded], timeout=_WATCH_SECONDS)

    async def _wait_for_proof(self) -> Proof:
        outcome = await self._loaded
        if isinstance(outcome, WorkerLost):
            # Before its first beat it has not touched the build.
            if outcome.crashed and self.status.beats:
                raise ReleaseFault(str(outcome))
            raise DeviceFault(str(outcome))
        result = msgspec.convert(outcome.header.result, LoadResult)
        if result.failure:
            raise _FAULTS[result.failure.fault](result.failure.message)
        assert result.proof is not None
        return result.proof

    def leave_idle(self) -> None:
        """If it was started idle. Its pool calls this before the first call, and on a busy device it comes sooner."""
        if self._starvation:
            self._starvation = None
            self._child.leave_idle()

    @property
    def lanes(self) -> int:
        return int(self._lanes_opened - self.status.lanes_closed)

    @property
    def queued(self) -> int:
        return max(int(self.status.queued), 0) + len(self._narrow.waiting) + len(self._wide.waiting)

    @property
    def unanswered(self) -> int:
        return len(self._pending)

    def has_call(self, ticket: int) -> bool:
        return ticket in self._pending

    def submit(self, request: Request, tensors: Tensors, done: Callable[[Outcome], None]) -> int:
        """`done` is called once, later, even after `cancel`. Returns the call's ticket."""
        ticket = next(_tickets)
        request.ticket = ticket
        if self.lost:
            self._loop.call_soon(done, self.lost)
            return ticket
        connection = self._wide if size_of(tensors) > WIDE_BYTES else self._narrow
        self._pending[ticket] = connection, done
        connection.send(request, tensors)
        self._keep_watch()
        return ticket

    def cancel(self, ticket: int) -> None:
        if ticket not in self._pending:
            return
        connection, done = self._pending[ticket]
        if connection.withdraw(ticket):
            del self._pending[ticket]
            self._loop.call_soon(done, Frame(Reply.of_error(DeadlineExceeded("The caller has gone.")), {}))

    async def finish(self) -> None:
        """Wait until it has answered all that it was sent, on lanes too, and has closed those. Or until it dies."""
        drained: asyncio.Future[Outcome] = self._loop.create_future()
        self.submit(Request("drain"), {}, _setter(drained))
        await drained
        # Replies on the wide connection may come after that one.
        while self._pending:
            await asyncio.sleep(_LAST_REPLIES_SECONDS)

    def open_lane(self, max_request: int, *, is_counted: bool = True) -> tuple[int, Connection] | None:
        """Its ticket and the client's end, unless the worker has no room for one."""
        if self.lost or self.lanes >= MAX_LANES:
            return None
        with suppress(OSError):
            ticket = next(_tickets)
            near = grant_lane(self._grants, LaneGrant(ticket, max_request, is_counted))
            self._lanes_opened += 1
            self._keep_watch()
            return ticket, near
        return None

    def newly_counted(self) -> RequestCounts:
        """What its lanes have answered since this was last asked."""
        earlier = self._counted
        self._counted = WorkerStatus.from_buffer_copy(self.status)
        return self._counted.counted_since(earlier)

    async def stop(self) -> None:
        self.on_lost = lambda: None
        await self._child.stop()
        await asyncio.shield(self._disk_watch)

    def _on_frame(self, frame: Frame[Reply]) -> None:
        if frame.header.observed is not None:
            self.on_sample(frame)
        elif frame.header.ticket == DRIFT_TICKET:
            self.on_drift(frame)
        elif pending := self._pending.pop(frame.header.ticket, None):
            _, done = pending
            self._watchdog.moved()
            done(frame)

    def _keep_watch(self) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(_WATCH_SECONDS, self._watch)

    def _watch(self) -> None:
        self._timer = None
        if self.lost or not (self._pending or self.lanes > 0):
            return
        self._keep_watch()
        if self._starvation:
            self._meter.sample()
            if self._starvation.is_starved(self._meter):
                self.leave_idle()
        beats = self.status.beats
        if beats != self._beats:
            self._beats = beats
            self._watchdog.moved()
        elif not self._pending:
            # We cannot see whether a request waits on a lane, so we give it something that it must answer.
            self.submit(Request("ping"), {}, lambda _: None)
        elif how := self._watchdog.check():
            message = f"The worker hung for over {self._watchdog.hang_seconds:g} s (hang_timeout)."
            self._ended_for = WorkerLost(message, spun=how == "spun")
            self._child.kill()

    def _stop_filling_the_disk(self) -> None:
        # On a larger disk it might have done no harm, so this is not held against the release.
        self._ended_for = WorkerLost("The worker was stopped, because its files were filling the disk.", killed=True)
        self._child.kill()

    def _ended(self, _: object) -> None:
        self._grants.close()
        self._loop.call_later(_LAST_REPLIES_SECONDS, self._report_lost)

    def _report_lost(self) -> None:
        child = self._child
        # Once it has had requests, what it printed may hold a caller's input.
        message = f"The worker {child.describe_exit(with_output=not self._loaded.done())}."
        self.lost = self._ended_for or WorkerLost(
            message, killed=child.killed_from_outside, memory=child.ran_out_of_memory
        )
        self.lost.ticket = self.status.ticket
        # The shared page holds a descriptor, which must not wait for a collection.
        self.status = WorkerStatus.from_buffer_copy(self.status)
        self.on_lost()
        pending = self._pending
        self._pending = {}
        for connection, done in pending.values():
            connection.waiting.clear()
            done(self.lost)


@asynccontextmanager
async def stopped_on_error(worker: Worker) -> AsyncIterator[None]:
    """For the steps between a worker's start and its pool, in which nobody else would stop it."""
    try:
        yield
    except BaseException:
        await worker.stop()
        raise


def _setter(answer: asyncio.Future[Outcome]) -> Callable[[Outcome], None]:
    def set_unless_cancelled(outcome: Outcome) -> None:
        if not answer.done():
            answer.set_result(outcome)

    return set_unless_cancelled
