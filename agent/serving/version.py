"""One version being served: the answers that it owes, and what becomes of one that is in doubt.

A request is tried on a lane first. If it gets no answer there, it goes to the version's `WorkerPool`, which sends it
again if a worker dies, and comes back with one outcome. A good answer, or an error that is the caller's fault, goes
straight to the caller.

An outcome is in doubt if the worker marks it as suspect (the model raised or gave NaN on a reasonable input), or if the
pool finds that the request kills workers. On probation the caller then waits while the monitor tries the same request
on the previous version. If that does better, this version is rolled back and the caller gets `Retired`, so the data
plane asks the version that takes its place. Otherwise the caller gets the outcome as it was. Outcomes are handled in
callbacks, and not in `run`, because a fault must still be found when its caller has given up.

A rollback holds from the moment that it is decided because `retire` never waits. In one step of the event loop it ends
every request that is owed, and revokes the lanes through the workers' status pages. Later replies are dropped.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property

from agent.errors import Busy, FieldmodelError, ModelFailure, from_code
from agent.feedback.ledger import Ledger
from agent.feedback.outputs import ScoredOutputs
from agent.host.transport import Connection
from agent.ipc.frames import Frame, Reply, Tensors
from agent.ipc.lane import split_observed
from agent.ipc.worker_status import IDLE, RequestCounts
from agent.pool.calls import CallOutcome, WorkerCall
from agent.pool.pool import PoolListener, StartWorker, WorkerPool
from agent.pool.worker import WorkerLost
from agent.serving.inputs import check_inputs
from agent.serving.lanes import SupervisorLanes, lane_serial
from agent.serving.observers import (
    ObservedRequest,
    RequestObserver,
    RequestObservers,
    StreamSample,
    VersionMonitor,
    is_slow,
)
from model_contracts.build import Build
from model_contracts.predictions import Issuer
from model_contracts.state import split_state
from model_contracts.tensors import Signature, Tensor

log = logging.getLogger(__name__)

# For each worker.
MAX_QUEUE = 1024

Outputs = dict[str, Tensor]


class Retired(Exception):
    """This version stopped serving before it answered. Ask the one that took its place."""


class ServedVersion(PoolListener):
    def __init__(
        self,
        name: str,
        version: int,
        build: Build,
        pool: WorkerPool,
        *,
        release: str = "",
        start_spare: StartWorker | None = None,
        keep_build: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`release` is its hash. Inside `keep_build`, the build's folder stays on the disk.

        `start_spare` starts a worker for a lease, which may outlast this. Without it, leases share `pool`.
        """
        self.name = name
        self.version = version
        self.release = release or str(version)
        self.build = build
        self.pool = pool
        self.lanes = SupervisorLanes(pool)
        self.start_spare = start_spare
        self.keep_build = keep_build
        # Told why, when no worker can be started any more. The version then retires.
        self.on_broken: Callable[[str], None] = lambda _: None
        self.retired = False
        # Its model's, once it is live.
        self.ledger: Ledger | None = None
        # What makes its predictions' ids. The data plane sets it.
        self.issuer: Issuer | None = None
        # The data plane counts for the model what passes through it. What lanes answer is added here.
        self.model_counts = RequestCounts()
        self._counts = RequestCounts()
        self._answers: dict[WorkerCall, asyncio.Future[Outputs]] = {}
        self._samples: dict[WorkerCall, StreamSample] = {}
        self._observers = RequestObservers()
        self._monitor: VersionMonitor | None = None
        self._comparisons: set[asyncio.Task[None]] = set()
        pool.listener = self

    @cached_property
    def scored_outputs(self) -> ScoredOutputs:
        return ScoredOutputs(self.build)

    @property
    def has_drifted(self) -> bool:
        return self.pool.drift is not None and self.pool.drift.has_drifted

    @property
    def pid(self) -> int | None:
        return self.pool.worker.pid if self.pool.worker else None

    @property
    def queued(self) -> int:
        """A stalled worker counts nothing, but we know what we have asked of it. Clients' lanes we cannot see."""
        asked = len(self._answers) + len(self.lanes.open) - len(self.lanes.idle)
        running = sum(worker.status.ticket != IDLE for worker in self.pool.workers)
        return max(self.pool.queued, asked - running)

    # Requests

    async def predict(
        self, signature: Signature, tensors: Tensors, deadline: float, lane: int | None
    ) -> tuple[Outputs, int]:
        """The outputs, and the serial for their id. `lane` is a client's, on which the request got no answer."""
        if lane is None and (own := self.lanes.take()):
            started = time.perf_counter()
            serial = own.serial + 1
            try:
                outputs = await own.ask(signature.name, tensors, deadline)
            except BaseException as error:
                own.close_if_cancelled()
                self._counts.count(error.code if isinstance(error, FieldmodelError) else "abandoned", 0)
                raise
            if outputs is not None:
                self._counts.count("ok", time.perf_counter() - started)
                return outputs, serial
            lane = own.ticket
        inputs = check_inputs(signature, tensors)
        serial = random.getrandbits(64)
        return await self.run(signature.name, inputs, deadline=deadline, lane=lane, serial=serial), serial

    async def run(
        self,
        signature: str,
        tensors: Tensors,
        *,
        deadline: float | None = None,
        bulk: bool = False,
        lane: int | None = None,
        sample: StreamSample | None = None,
        serial: int = 0,
    ) -> Outputs:
        """Raises TimeoutError at `deadline`, a monotonic time. A step of a stateful model has a `sample`."""
        if self.retired:
            raise Retired
        if len(self._answers) >= MAX_QUEUE * self.pool.size:
            raise Busy(f"{len(self._answers)} requests are already waiting for {self.name!r}. Try again shortly.")
        loop = asyncio.get_running_loop()
        call = WorkerCall(signature, tensors, bulk=bulk, lane=lane, serial=serial)
        # No local names the future: an error's traceback would lead through it back to the error, and keep the inputs.
        self._answers[call] = loop.create_future()
        if sample:
            self._samples[call] = sample
        self.pool.submit(call, self._on_outcome)
        # Set after sending, so that the worker need not wait for this.
        timer = None if deadline is None else loop.call_later(deadline - time.monotonic(), self._time_out, call)
        try:
            return await self._answers[call]
        except BaseException:
            self.pool.withdraw(call)
            raise
        finally:
            del self._answers[call]
            self._samples.pop(call, None)
            if timer:
                timer.cancel()

    def open_lane(self, max_request: int) -> tuple[int, Connection] | None:
        return self.pool.open_lane(max_request)

    def _on_outcome(self, call: WorkerCall, outcome: CallOutcome) -> None:
        if self.retired:
            return
        if isinstance(outcome, Frame):
            self._on_reply(call, outcome)
        elif isinstance(outcome, WorkerLost) and outcome.crashed:
            self._deliver_doubtful(call, ModelFailure(str(outcome)), str(outcome))
        else:
            self._deliver(call, ModelFailure(str(outcome)))

    def _on_reply(self, call: WorkerCall, frame: Frame[Reply]) -> None:
        reply = frame.header
        result = from_code(reply.error.code, reply.error.message) if reply.error else frame.tensors
        if reply.suspect:
            self._counts.failures += 1
            self._deliver_doubtful(call, result, reply.suspect)
            return
        self._deliver(call, result)
        if (self._observers or self._monitor) and not reply.error and not call.bulk:
            sample = self._samples.get(call)
            request = ObservedRequest(call.signature, call.tensors, frame.tensors, reply.seconds, sample, call.serial)
            self._observe(request, sampled=call in self._answers and self._observers.draw(sample))

    def _deliver_doubtful(self, call: WorkerCall, result: Outputs | FieldmodelError, reason: str) -> None:
        """Give the caller `result`, unless the monitor finds the version at fault."""

        async def compare(monitor: VersionMonitor) -> None:
            try:
                if await monitor.report_failure(call.signature, call.tensors, reason):
                    self._settle(call, Retired())
            finally:
                self._deliver(call, result)

        if self._monitor is None:
            self._deliver(call, result)
            return
        comparison = asyncio.create_task(compare(self._monitor))
        self._comparisons.add(comparison)
        comparison.add_done_callback(self._comparisons.discard)

    def _deliver(self, call: WorkerCall, result: Outputs | FieldmodelError) -> None:
        code = result.code if isinstance(result, FieldmodelError) else "ok"
        delivered = self._settle(call, result)
        self._counts.count(code if delivered else "abandoned", time.perf_counter() - call.submitted_at)

    def _time_out(self, call: WorkerCall) -> None:
        self._settle(call, TimeoutError())

    def _settle(self, call: WorkerCall, result: Outputs | Exception) -> bool:
        """False if its caller has had another result already, or has gone."""
        answer = self._answers.get(call)
        if answer is None or answer.done():
            return False
        if isinstance(result, Exception):
            answer.set_exception(result)
        else:
            answer.set_result(result)
        return True

    # Observing and counting

    def subscribe(self, observer: RequestObserver) -> None:
        self._observers.add(observer)
        self._update_sampling()

    def unsubscribe(self, observer: RequestObserver) -> None:
        self._observers.remove(observer)
        self._update_sampling()

    def set_monitor(self, monitor: VersionMonitor | None) -> None:
        """Begin probation, or with None end it."""
        self._monitor = monitor
        self._update_sampling()

    def counts(self) -> RequestCounts:
        """Since this version went live."""
        self.pool.count_lanes()
        return self._counts

    def _observe(self, request: ObservedRequest, *, sampled: bool) -> None:
        if self._monitor and is_slow(request.inputs, request.seconds, self._monitor.cleared_pace):
            self._monitor.report_slow(request.signature, request.inputs)
        if sampled:
            if request.sample:
                request = replace(
                    request, inputs=split_state(request.inputs)[0], outputs=split_state(request.outputs)[0]
                )
            asyncio.get_running_loop().call_soon(self._observers.notify, request)
        # The monitor may have cleared a slower pace since the workers were last told.
        self._update_sampling()

    def _update_sampling(self) -> None:
        self.pool.set_sampling(self._observers.share, self._monitor.cleared_pace if self._monitor else None)

    # What the pool tells

    def worker_lost(self, lost: WorkerLost) -> None:
        log.warning("%s version %d: %s Starting another.", self.name, self.version, lost)
        self._counts.failures += lost.crashed

    def loss_unexplained(self, lost: WorkerLost) -> None:
        if self._monitor and not self.retired:
            self._monitor.report_death(str(lost))

    def pool_broken(self, reason: str) -> None:
        self.on_broken(reason)
        self.retire()

    def lanes_counted(self, counts: RequestCounts) -> None:
        self._counts.add(counts)
        self.model_counts.add(counts)

    def lane_sampled(self, frame: Frame[Reply]) -> None:
        reply = frame.header
        inputs, outputs = split_observed(frame.tensors)
        serial = lane_serial(reply.lane, reply.count)
        request = ObservedRequest(reply.observed or "", inputs, outputs, reply.seconds, serial=serial)
        self._observe(request, sampled=reply.sampled)

    # Ending

    async def finish(self) -> None:
        """Close the lanes, and wait until all that has been asked is answered."""
        self.pool.close_lanes()
        if self._answers:
            await asyncio.wait(self._answers.values())
        await self.pool.drain()

    async def drain(self, seconds: float) -> None:
        """Finish what has been asked, then close."""
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.finish(), seconds)
        finally:
            await self.close()

    def retire(self) -> None:
        """Give no more answers, from this moment."""
        self.retired = True
        self.pool.revoke()
        self.lanes.close()
        for call in self._answers:
            self._settle(call, Retired())

    async def close(self) -> None:
        self.retire()
        await self.pool.close()
