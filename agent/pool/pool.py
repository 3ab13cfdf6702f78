"""The worker pool: it starts, replaces, pauses, drains and stops the workers of one build, and sends them calls.

Every worker that outlives its proof belongs to a pool. The pool is given a function that starts a worker and proves
it, so it never holds one that is not proved. It comes in two kinds:

- An eager pool keeps all its workers running, and sends each call straight to the queue of the least loaded, where it
  may be merged with others. The live version has one of a single worker, and leases have one of several.
- An on-demand pool starts a worker only while a call is waiting, gives each one call at a time, and may stop them when
  idle. Local bulk jobs, shadow trials and probation's previous version have these.

A worker that dies is replaced at once. Only when workers keep dying idle does the pool wait, by `CRASH_LOOP_DELAYS`:
a caller whose input kills workers must not be able to keep others waiting. A start that fails is tried again after each
of `RETRY_DELAYS`, unless the build is at fault. After that the pool has one place fewer, and when it has none it is
broken. Calls wait in the pool while there is no worker for them. `calls` has the rule for a call whose worker died.

A lane is a socket from a client straight to a worker, so the pool never sees its requests. It governs them through
each worker's status page, which is shared memory: the worker reads it before it takes a request and again before it
answers one. So `close_lanes` and `revoke` hold from the moment that they return, with no message to wait for. Whatever
a lane may not answer, its client sends to the supervisor, where it becomes an ordinary call. A new kind of connection
that leads straight to a worker needs only to be handed over as `open_lane` does, and to obey the same page.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from agent.errors import DeviceFault, FieldmodelError, ReleaseFault
from agent.host.transport import Connection
from agent.ipc.frames import Frame, Reply, Request
from agent.ipc.worker_status import CLOSING, IDLE, OPEN, REVOKED, RequestCounts
from agent.ipc.workers import Proof
from agent.pool.calls import CallOutcome, WorkerCall
from agent.pool.drift import DriftRecord
from agent.pool.worker import Outcome, Worker, WorkerLost

log = logging.getLogger(__name__)

# Seconds between tries to start a worker.
RETRY_DELAYS = (0.125, 0.25, 0.5)
# Seconds before a start, by how many workers in a row have died idle. An answer or a calm spell ends the row.
CRASH_LOOP_DELAYS = (0, 0, 0, 0.25, 0.5, 1, 2, 4)
_CALM_SECONDS = 30

# Starts a worker and proves it. It raises ReleaseFault if another try cannot help.
StartWorker = Callable[[], Awaitable[Worker]]


class NoWorker(DeviceFault):
    """The pool cannot start a worker, or has been closed."""


class PoolListener:
    """What a pool tells its owner. By default nobody is listening."""

    def worker_lost(self, lost: WorkerLost) -> None:
        """A worker has died, for whatever reason."""

    def loss_unexplained(self, lost: WorkerLost) -> None:
        """A worker crashed or hung, and no input explains it."""

    def pool_broken(self, reason: str) -> None:
        """No worker is left, and none can be started."""

    def lanes_counted(self, counts: RequestCounts) -> None:
        """Lanes have answered this many more requests."""

    def lane_sampled(self, frame: Frame[Reply]) -> None:
        """A worker has sent a copy of a lane's request, as `set_sampling` asked."""


class WorkerPool:
    # Of the worker that joined last.
    proof: Proof

    def __init__(
        self,
        start: StartWorker,
        *,
        size: int = 1,
        first: Worker | None = None,
        on_demand: bool = False,
        idle_seconds: float | None = None,
        drift: DriftRecord | None = None,
    ) -> None:
        """`first` is a worker that is running already. An eager pool starts the rest in `fill`.

        With `drift`, which is for a pool of one, its worker watches its traffic.
        """
        self.drift = drift
        self.size = size
        self.workers: list[Worker] = []
        self.listener = PoolListener()
        self.restarts = 0
        # Why the last place was given up.
        self.problem = "The workers have been stopped."
        self._start = start
        self._on_demand = on_demand
        self._idle_seconds = idle_seconds
        self._idle_timer: asyncio.TimerHandle | None = None
        self._starting: set[asyncio.Task[None]] = set()
        self._stopping: set[asyncio.Task[None]] = set()
        self._failed_places = 0
        self._idle_deaths = 0
        self._idle_death_at = 0.0
        self._pauses = 0
        self._waiting: deque[WorkerCall] = deque()
        # For requests that come back from the lanes of these workers.
        self._recent_losses: deque[WorkerLost] = deque(maxlen=size)
        # No lanes and no merging, so that the next death names its call.
        self._isolating = False
        self._access = OPEN
        self._sample_share = 0.0
        self._cleared_pace: float | None = None
        self._merged_earlier = 0
        self._beats: list[int] = []
        if first:
            self._adopt(first)

    # Calls

    def submit(self, call: WorkerCall, on_outcome: Callable[[WorkerCall, CallOutcome], None]) -> None:
        """`on_outcome` is called at most once, and always unless the call is withdrawn."""
        call.on_outcome = on_outcome
        call.submitted_at = time.perf_counter()
        for lost in self._recent_losses if call.lane else ():
            if lost.ticket == call.lane:
                self._retry(call, lost, was_running=True)
                return
        self._send(call)

    def withdraw(self, call: WorkerCall) -> None:
        """Its caller has gone."""
        call.withdrawn = True
        if call.is_wanted:
            return
        if call.worker:
            call.worker.cancel(call.ticket)
        elif call in self._waiting:
            # Its inputs must not stay in memory behind a worker that is slow to come back.
            self._waiting.remove(call)

    async def run(self, call: WorkerCall) -> Frame[Reply]:
        """The reply, which may hold an error. Raises ModelFailure if workers keep dying on it, or NoWorker."""
        outcomes: asyncio.Queue[CallOutcome] = asyncio.Queue()
        self.submit(call, lambda _, outcome: outcomes.put_nowait(outcome))
        try:
            outcome = await outcomes.get()
        except asyncio.CancelledError:
            self.withdraw(call)
            raise
        if isinstance(outcome, FieldmodelError):
            raise outcome
        return outcome

    def _send(self, call: WorkerCall) -> None:
        if worker := self._available_worker():
            self._send_to(worker, call)
        else:
            self._waiting.append(call)
            self._reconcile()

    def _available_worker(self) -> Worker | None:
        if self._pauses or self._access == REVOKED or not self.workers:
            return None
        if self._on_demand:
            return next((worker for worker in self.workers if not worker.unanswered), None)
        if len(self.workers) == 1:
            return self.workers[0]
        return min(self.workers, key=lambda worker: worker.unanswered + worker.lanes)

    def _send_to(self, worker: Worker, call: WorkerCall) -> None:
        request = Request("predict", signature=call.signature, alone=call.alone or self._isolating, bulk=call.bulk)
        call.worker = worker
        call.ticket = worker.submit(request, call.tensors, partial(self._on_outcome, call))

    def _on_outcome(self, call: WorkerCall, outcome: Outcome) -> None:
        call.worker = None
        if isinstance(outcome, WorkerLost):
            # A worker that the pool stopped is not among the losses, and says nothing about its call.
            was_running = outcome in self._recent_losses and outcome.ticket in (call.ticket, call.lane)
            self._retry(call, outcome, was_running=was_running)
        else:
            self._idle_deaths = 0
            if call.suspected_of and call.suspected_of.crashed:
                self.listener.loss_unexplained(call.suspected_of)
            _conclude(call, outcome)
        if self._on_demand:
            self._reconcile()

    def _retry(self, call: WorkerCall, lost: WorkerLost, *, was_running: bool) -> None:
        if error := call.record_loss(lost, was_running=was_running):
            _conclude(call, error)
        elif call.is_wanted:
            self._send(call)

    def _fail_waiting(self) -> None:
        while self._waiting:
            _conclude(self._waiting.popleft(), NoWorker(self.problem))

    # Starting and replacing workers

    async def fill(self) -> None:
        """Start a worker for every place, and wait until each has started or failed. Raises NoWorker if all failed."""
        self._start_up_to(self.size)
        while self._starting:
            await asyncio.wait(self._starting)
        if not self.workers:
            raise NoWorker(self.problem)

    def _reconcile(self) -> None:
        """After any change: give the waiting calls to workers, and start as many as are wanted."""
        if self._access == REVOKED or self._failed_places == self.size:
            self._fail_waiting()
            return
        while self._waiting and (worker := self._available_worker()):
            self._send_to(worker, self._waiting.popleft())
        if self._on_demand:
            self._start_up_to(self._demand)
            self._restart_idle_timer()
        else:
            self._start_up_to(self.size)

    @property
    def _demand(self) -> int:
        return len(self._waiting) + sum(worker.unanswered for worker in self.workers)

    def _start_up_to(self, wanted: int) -> None:
        if self._pauses or self._access == REVOKED:
            return
        places = min(wanted, self.size - self._failed_places)
        for _ in range(places - len(self.workers) - len(self._starting)):
            self._starting.add(asyncio.create_task(self._fill_place()))

    async def _fill_place(self) -> None:
        try:
            worker = await self._start_with_backoff()
        except Exception as error:
            self._give_up_place(str(error))
        else:
            self._adopt(worker)
        self._starting.discard(asyncio.current_task())
        self._reconcile()

    @property
    def restart_delay(self) -> float:
        if time.monotonic() - self._idle_death_at > _CALM_SECONDS:
            return 0
        return CRASH_LOOP_DELAYS[min(self._idle_deaths, len(CRASH_LOOP_DELAYS) - 1)]

    def _count_idle_death(self) -> None:
        now = time.monotonic()
        in_a_row = now - self._idle_death_at <= _CALM_SECONDS
        self._idle_deaths = self._idle_deaths + 1 if in_a_row else 1
        self._idle_death_at = now

    async def _start_with_backoff(self) -> Worker:
        if self.restart_delay:
            await asyncio.sleep(self.restart_delay)
        for delay in RETRY_DELAYS:
            try:
                return await self._start()
            except ReleaseFault:
                raise
            except Exception as error:
                log.warning("A worker did not start. Trying again. %s", error)
                await asyncio.sleep(delay)
        return await self._start()

    def _give_up_place(self, reason: str) -> None:
        self.problem = reason
        self._failed_places += 1
        if self._failed_places < self.size:
            return
        self.listener.pool_broken(reason)
        self._fail_waiting()
        if self._on_demand:
            # Only a call starts a worker, so letting the next one try cannot make a loop.
            self._failed_places = 0

    def _adopt(self, worker: Worker) -> None:
        worker.leave_idle()
        self.workers.append(worker)
        self.proof = worker.proof
        worker.on_lost = partial(self._on_lost, worker)
        worker.on_sample = lambda frame: self.listener.lane_sampled(frame)
        if self.drift:
            self.drift.attach(worker)
        self._write_status()
        if worker.lost:
            asyncio.get_running_loop().call_soon(self._on_lost, worker)

    def _on_lost(self, worker: Worker) -> None:
        """This comes before the outcomes of the calls that it had."""
        lost = worker.lost
        if lost is None or worker not in self.workers:
            return
        self._remove(worker)
        if self._access == REVOKED:
            return
        self.restarts += 1
        self._recent_losses.append(lost)
        if lost.ticket == IDLE:
            self._count_idle_death()
        self.listener.worker_lost(lost)
        if lost.crashed:
            # Nothing says that a lane's client will come back, or that a merged run will fail again in parts.
            may_stay_unexplained = lost.ticket != IDLE and not worker.has_call(lost.ticket)
            self._isolating |= self._on_probation and may_stay_unexplained
            if lost.ticket == IDLE:
                self.listener.loss_unexplained(lost)
        self._reconcile()

    def _remove(self, worker: Worker) -> None:
        self.listener.lanes_counted(worker.newly_counted())
        self._merged_earlier += worker.status.merged
        self.workers.remove(worker)

    # Pausing, draining and stopping

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Give up the workers' memory for a while. They answer what they have, and further calls wait."""
        self._pauses += 1
        try:
            self._write_status()
            await self._finish_workers()
            await self.stop_workers()
            yield
        finally:
            self._pauses -= 1
            self._write_status()
            self._reconcile()

    async def drain(self) -> None:
        """Close the lanes, and wait until the workers have answered all that they were sent."""
        self.close_lanes()
        await self._finish_workers()

    async def stop_workers(self) -> None:
        """Returns when their processes have gone. An on-demand pool starts others for its next call."""
        self._begin_stopping()
        while self._stopping:
            await asyncio.wait(self._stopping)

    def revoke(self) -> None:
        """From this moment no lane gives an answer, no call is sent and no worker is started."""
        self._access = REVOKED
        self._write_status()
        self._fail_waiting()

    async def close(self) -> None:
        self.revoke()
        await self.stop_workers()
        if self.drift:
            await self.drift.close()

    async def _finish_workers(self) -> None:
        await asyncio.gather(*(worker.finish() for worker in self.workers))

    def _begin_stopping(self) -> None:
        self._cancel_idle_timer()
        tasks = self._starting
        self._starting = set()
        for task in tasks:
            task.cancel()
        for worker in list(self.workers):
            self._remove(worker)
            tasks.add(asyncio.create_task(worker.stop()))
        for task in tasks:
            self._stopping.add(task)
            task.add_done_callback(self._stopping.discard)

    def _restart_idle_timer(self) -> None:
        self._cancel_idle_timer()
        if self._idle_seconds is not None and self.workers:
            self._idle_timer = asyncio.get_running_loop().call_later(self._idle_seconds, self._stop_if_idle)

    def _cancel_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None

    def _stop_if_idle(self) -> None:
        # Otherwise the timer starts again with the next outcome.
        if not self._demand:
            self._begin_stopping()

    # Lanes

    def open_lane(self, max_request: int, *, is_counted: bool = True) -> tuple[int, Connection] | None:
        """Its ticket and the client's end, if there is one to be had now."""
        if self._access != OPEN or self._isolating:
            return None
        worker = self._available_worker()
        return worker.open_lane(max_request, is_counted=is_counted) if worker else None

    def close_lanes(self) -> None:
        """From this moment, and for good, they take no request. They answer those that they have taken."""
        self._access = max(self._access, CLOSING)
        self._write_status()

    def set_sampling(self, share: float, cleared_pace: float | None) -> None:
        """Have lanes send copies of this share of their requests.

        On probation there is a `cleared_pace`. Lanes then also send copies of the requests that are slower than that,
        and leave doubtful answers to the supervisor.
        """
        self._sample_share = share
        self._cleared_pace = cleared_pace
        self._isolating &= self._on_probation
        self._write_status()

    def count_lanes(self) -> None:
        """Tell the listener what they have answered since it was last told."""
        for worker in self.workers:
            self.listener.lanes_counted(worker.newly_counted())

    @property
    def _on_probation(self) -> bool:
        return self._cleared_pace is not None

    def _write_status(self) -> None:
        for worker in self.workers:
            status = worker.status
            status.access = max(self._access, CLOSING if self._pauses else OPEN)
            status.on_probation = self._on_probation
            status.cleared_pace = self._cleared_pace or 0
            status.sample_share = self._sample_share

    # Statistics

    @property
    def worker(self) -> Worker | None:
        """Of a pool of one: its worker, unless that is being started."""
        return self.workers[0] if self.workers else None

    @property
    def queued(self) -> int:
        return len(self._waiting) + sum(worker.queued for worker in self.workers)

    @property
    def merged(self) -> int:
        """How many requests have shared a run with others."""
        return self._merged_earlier + sum(worker.status.merged for worker in self.workers)

    def has_worked(self) -> bool:
        """Whether any worker has computed since this was last asked, for a call or for a lane."""
        earlier = self._beats
        self._beats = [worker.status.beats for worker in self.workers]
        return self._beats != earlier or any(worker.status.ticket != IDLE for worker in self.workers)


def _conclude(call: WorkerCall, outcome: CallOutcome) -> None:
    assert call.on_outcome is not None
    call.on_outcome(call, outcome)
