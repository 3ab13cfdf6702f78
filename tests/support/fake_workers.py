"""Workers that live in the test's own process. The supervisor's side of them is the real `Worker`'s interface."""

import asyncio
import functools
import itertools
from types import SimpleNamespace

from agent.errors import DeadlineExceeded
from agent.ipc.frames import Frame, Reply
from agent.ipc.worker_status import IDLE, WorkerStatus
from agent.pool.pool import WorkerPool
from agent.pool.worker import WorkerLost
from agent.serving.plane import DataPlane, ModelSlot
from agent.serving.version import ServedVersion
from model_contracts.build import FORMAT, Build
from model_contracts.config import Acceptance
from model_contracts.tensors import Signature, Tensor, TensorSpec

SIGNATURE = Signature("serve", (TensorSpec("x", "uint8"),), (TensorSpec("y", "uint8"),))
BUILD = Build(FORMAT, (SIGNATURE,), {}, (), (), Acceptance())
_tickets = itertools.count(1)


def inputs(value=0):
    return {"x": Tensor("uint8", (1,), bytes([value]))}


def value_of(tensors):
    return next(iter(tensors.values())).data[0]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


async def settle():
    """Let everything happen that needs no timer."""
    for _ in range(20):
        await asyncio.sleep(0)


def echo(worker, job):
    worker.answer(job)


def hold(worker, job):
    """The test answers, or kills the worker."""


def crash(worker, job):
    worker.die(job.ticket)


def replying(**fields):
    return lambda worker, job: worker.answer(job, Reply(**fields))


def failing(error, *, suspect=""):
    return replying(error=Reply.of_error(error).error, suspect=suspect)


class FakeWorker:
    """It calls `behave(worker, job)` soon after each call arrives."""

    def __init__(self, behave=echo):
        self.behave = behave
        self.pid = next(_tickets)
        self.proof = SimpleNamespace(memory=1 << 20, accelerated=False)
        self.status = WorkerStatus()
        self.lost = None
        self.stopped = False
        self.lanes = 0
        self.queued = 0
        self.on_lost = lambda: None
        self.on_sample = lambda frame: None
        # Every call that it was sent, and those that it has yet to answer.
        self.received = []
        self.pending = {}
        self._counted = WorkerStatus()

    @property
    def unanswered(self):
        return len(self.pending)

    @property
    def oldest(self):
        return next(iter(self.pending.values()))

    def has_call(self, ticket):
        return ticket in self.pending

    def submit(self, request, tensors, done):
        job = SimpleNamespace(ticket=next(_tickets), request=request, value=value_of(tensors), done=done)
        job.tensors = tensors
        job.cancelled = False
        if self.lost:
            asyncio.get_running_loop().call_soon(done, self.lost)
        else:
            self.received.append(job)
            self.pending[job.ticket] = job
            asyncio.get_running_loop().call_soon(self._run, job)
        return job.ticket

    def cancel(self, ticket):
        if job := self.pending.get(ticket):
            job.cancelled = True

    def leave_idle(self):
        pass

    def open_lane(self, max_request, *, is_counted=True):
        if not is_counted:
            # The supervisor would send on its own lane, and only a real worker answers there.
            return None
        self.lanes += 1
        return next(_tickets), self

    def newly_counted(self):
        earlier = self._counted
        self._counted = WorkerStatus.from_buffer_copy(self.status)
        return self._counted.counted_since(earlier)

    async def finish(self):
        await until(lambda: not self.pending)

    async def stop(self):
        self.on_lost = lambda: None
        self.stopped = True
        if not self.lost:
            self.die(self.status.ticket, killed=True)

    def answer(self, job, reply=None, value=None):
        if job.cancelled:
            reply = Reply.of_error(DeadlineExceeded("The caller has gone."))
        del self.pending[job.ticket]
        self.status.beat()
        outputs = {"y": Tensor("uint8", (1,), bytes([job.value if value is None else value]))}
        reply = reply or Reply()
        job.done(Frame(reply, {} if reply.error else outputs))

    def die(self, ticket=IDLE, **how):
        """`ticket` says whose input was running."""
        self.lost = WorkerLost("The worker crashed.", **how)
        self.lost.ticket = ticket
        self.on_lost()
        pending = self.pending
        self.pending = {}
        for job in pending.values():
            job.done(self.lost)

    def _run(self, job):
        if job.ticket in self.pending:
            self.behave(self, job)


class Starter:
    """A pool's start function. It raises each of `errors` first, and starts nothing while `allowed` is clear."""

    def __init__(self, behave=echo, errors=()):
        self.behave = behave
        self.errors = list(errors)
        self.allowed = asyncio.Event()
        self.allowed.set()
        self.tries = 0
        self.started = []

    @property
    def running(self):
        return [worker for worker in self.started if not worker.lost]

    def make(self):
        self.started.append(FakeWorker(self.behave))
        return self.started[-1]

    async def __call__(self):
        self.tries += 1
        await self.allowed.wait()
        if self.errors:
            raise self.errors.pop(0)
        return self.make()


def serve(starter, version=1, **options):
    """A version whose first worker is running already."""
    return ServedVersion("m", version, BUILD, WorkerPool(starter, first=starter.make()), **options)


def plane_of(served):
    plane = DataPlane()
    plane.slots["m"] = ModelSlot()
    plane.slots["m"].set(served)
    return plane, plane.slots["m"]


def in_event_loop(test):
    """Runs an `async def` test. An error in one of the loop's callbacks or tasks fails it too."""

    @functools.wraps(test)
    def run(**fixtures):
        errors = []

        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
            await asyncio.wait_for(test(**fixtures), 30)

        asyncio.run(main())
        assert errors == []

    return run
