"""The worker's connections: two streams from the supervisor, and lanes from clients. All feed the one queue.

Nothing here blocks, so a slow supervisor or client holds up nobody else.

The supervisor does not see a lane's requests, so its rules reach them through the `WorkerStatus` page:

- A lane takes a request only while access is OPEN, and gives no answer once it is REVOKED.
- On probation, an answer that may be the model's fault never leaves on a lane.
- A request is counted before its answer leaves, so a caller who has an answer finds it in the metrics.
- Requests that are sampled, or slow on probation, are copied to the supervisor after they are answered.

Whenever a rule forbids something, the lane is closed. That is always safe: the client then sends the same request to
the supervisor, which decides what to do.

A lane has one request at a time. If the next has the same header, its values lie in the same place, so the lane adds
the same job to the queue again, without parsing, checking or preparing anything.
"""

from collections import deque
from contextlib import suppress
from pathlib import Path
from random import random
from time import perf_counter

from agent.errors import DeadlineExceeded, FieldmodelError, ModelFailure, OutOfMemory, ProtocolError
from agent.host.memory import GrowthLimit
from agent.host.spinning import Spinner
from agent.host.transport import READABLE, WRITABLE, Connection, Poller
from agent.ipc.frames import Decoder, Frame, Reply, Request, Tensors, encode
from agent.ipc.lane import IDLE_SECONDS, SHARE, LaneEnd, LaneGrant, are_plain, join_observed, layout_of, receive_grant
from agent.ipc.worker_status import OPEN, REVOKED, WorkerStatus
from agent.serving.inputs import check_inputs, find_signature
from agent.serving.observers import is_slow
from agent.worker.drift.requests import DriftRequests
from agent.worker.model import Model, ModelAnswer, Suspect, describe_error
from agent.worker.queue import Outcome, QueueJob, RequestQueue
from model_contracts.tensors import Tensor

_READ_BYTES = 1 << 18
_MAX_EVENTS = 64
# After a longer run the worker does not spin, since what that saves is nothing beside the run.
_LONG_RUN_SECONDS = 0.02
# Copies of requests are dropped while this much is waiting for the supervisor to read it.
_MAX_BACKLOG = 16 << 20


class WorkerLoop:
    """Reads what has arrived, gives the queue a turn, and does so again."""

    def __init__(
        self,
        model: Model,
        status: WorkerStatus,
        narrow: Connection,
        wide: Connection,
        grants: Connection,
        limit: GrowthLimit | None = None,
        folder: Path = Path(),
    ) -> None:
        """Large frames take the `wide` stream, so that small ones never wait behind them. `grants` brings lanes.

        `folder` is the build's.
        """
        self.model = model
        self.status = status
        self.queue = RequestQueue(model, status, limit)
        self.poller = Poller()
        # By descriptor.
        self.lanes: dict[int, _WorkerLane] = {}
        self._narrow = _SupervisorStream(self, narrow)
        self._wide = _SupervisorStream(self, wide)
        self._streams = {narrow.fileno(): self._narrow, wide.fileno(): self._wide}
        self.drift = DriftRequests(model, folder, self.queue, self._narrow.send)
        self._grants = grants
        self.poller.register(grants, READABLE)

    def run(self) -> None:
        """Raises ConnectionError when the supervisor has hung up."""
        lanes = self.lanes
        drains = self._narrow.drains
        poll = self.poller.poll
        spinner = Spinner(lambda seconds: poll(seconds, _MAX_EVENTS), _LONG_RUN_SECONDS)
        sweep_at = 0.0
        has_work = False
        while True:
            idle_timeout = IDLE_SECONDS / 2 if lanes else -1
            for descriptor, events in poll(0, _MAX_EVENTS) if has_work else spinner.wait(idle_timeout):
                if descriptor in lanes:
                    lanes[descriptor].on_ready(events)
                elif descriptor in self._streams:
                    self._streams[descriptor].on_ready(events)
                else:
                    self._admit_lane()
            has_work = self.queue.turn()
            if drains:
                self._close_lanes_idle_for(0)
                while drains and not lanes:
                    self._narrow.send(Reply(ticket=drains.pop()))
            elif lanes and perf_counter() > sweep_at:
                sweep_at = perf_counter() + IDLE_SECONDS / 4
                self._close_lanes_idle_for(IDLE_SECONDS)

    def send_observed(self, header: Reply, tensors: Tensors) -> None:
        if self._wide.backlog < _MAX_BACKLOG:
            self._wide.send(header, tensors)

    def _admit_lane(self) -> None:
        granted = receive_grant(self._grants)
        if granted is None:
            self.status.lanes_closed += 1
            return
        grant, descriptor = granted
        self.lanes[descriptor] = _WorkerLane(self, grant, descriptor)
        self.poller.register(descriptor, READABLE)

    def _close_lanes_idle_for(self, seconds: float) -> None:
        since = perf_counter() - seconds
        for lane in list(self.lanes.values()):
            if not lane.is_busy and lane.asked_at <= since:
                lane.close()


class _SupervisorStream:
    """Requests that the supervisor has checked. Many are under way at once, told apart by their tickets."""

    def __init__(self, loop: WorkerLoop, connection: Connection) -> None:
        connection.setblocking(False)
        self._loop = loop
        self._socket = connection
        self._decoder = Decoder(Request)
        self._jobs: dict[int, QueueJob] = {}
        self._unsent: deque[memoryview] = deque()
        self._events = READABLE
        # The bytes in `_unsent`.
        self.backlog = 0
        # The tickets of requests to answer once every lane is closed.
        self.drains: list[int] = []
        loop.poller.register(connection, self._events)

    def on_ready(self, events: int) -> None:
        if events != WRITABLE:
            data = self._socket.recv(_READ_BYTES)
            if not data:
                raise ConnectionResetError
            for request, tensors in self._decoder.feed(data):
                self._take(request, tensors)
        self._flush()

    def send(self, reply: Reply, tensors: Tensors | None = None) -> None:
        for part in encode(reply, tensors):
            self._unsent.append(memoryview(part))
            self.backlog += len(part)
        self._flush()

    def _take(self, request: Request, tensors: Tensors) -> None:
        ticket = request.ticket
        if request.op == "predict":
            task = self._loop.model.prepare(request.signature or "", tensors)
            job = QueueJob(ticket, task, self._answer, alone=request.alone, bulk=request.bulk)
            self._jobs[ticket] = job
            self._loop.queue.add(job)
        elif request.op == "cancel":
            if unwanted := self._jobs.get(ticket):
                self._loop.queue.cancel(unwanted)
                self._answer(unwanted, DeadlineExceeded("The caller has gone."))
        elif request.op == "drain":
            self.drains.append(ticket)
        elif request.op in DriftRequests.OPS:
            self.send(self._loop.drift.answer(request, tensors))
        else:
            # A ping.
            self.send(Reply(ticket=ticket))

    def _answer(self, job: QueueJob, outcome: Outcome) -> None:
        del self._jobs[job.ticket]
        reply, tensors = _to_reply(outcome)
        reply.ticket = job.ticket
        reply.seconds = job.seconds
        self.send(reply, tensors)

    def _flush(self) -> None:
        unsent = self._unsent
        if unsent:
            with suppress(BlockingIOError):
                while unsent:
                    sent = self._socket.send(unsent[0])
                    self.backlog -= sent
                    if rest := unsent.popleft()[sent:]:
                        unsent.appendleft(rest)
        wanted = READABLE | WRITABLE if unsent else READABLE
        if wanted != self._events:
            self._events = wanted
            self._loop.poller.modify(self._socket, wanted)


class _WorkerLane:
    """Requests straight from one client, which nobody has checked yet."""

    def __init__(self, loop: WorkerLoop, grant: LaneGrant, descriptor: int) -> None:
        self._loop = loop
        self._status = loop.status
        self._counts = loop.status if grant.is_counted else WorkerStatus()
        self._descriptor = descriptor
        self._end = LaneEnd(descriptor, Request, grant.max_request)
        self._ticket = grant.ticket
        # The client counts too, so both know a request's number without sending it.
        self._count = 0
        # The latest request, and the frame that it was made from.
        self._job: QueueJob | None = None
        self._frame: Frame[Request] | None = None
        self.is_busy = False
        self.asked_at = perf_counter()

    def on_ready(self, events: int) -> None:
        # News on a busy lane means that its client has gone, or does not wait for its turn.
        if self.is_busy or events != READABLE or self._status.access != OPEN:
            self.close()
            return
        self.asked_at = perf_counter()
        self._count += 1
        try:
            frame = self._end.receive()
            job = self._job
            if job is None or frame is not self._frame:
                if frame.header.op == SHARE:
                    self._count -= 1
                    self._forget_job()
                    return
                job = self._new_job(frame)
        except FieldmodelError as error:
            self._forget_job()
            self._send(Reply.of_error(error), {})
        except OSError:
            self.close()
        else:
            self.is_busy = True
            self._loop.queue.add(job)

    def close(self) -> None:
        if self.is_busy and self._job:
            self._loop.queue.cancel(self._job)
            self._counts.count("abandoned", 0)
        del self._loop.lanes[self._descriptor]
        self._loop.poller.unregister(self._descriptor)
        self._end.close()
        self._forget_job()
        self._status.lanes_closed += 1

    def _new_job(self, frame: Frame[Request]) -> QueueJob:
        request, tensors = frame
        if request.op != "predict":
            raise ProtocolError("A lane takes only `predict` and `share`.")
        model = self._loop.model
        signature = find_signature(model.signatures, request.signature)
        task = model.prepare(signature.name, check_inputs(signature, tensors))
        self._job = QueueJob(self._ticket, task, self._answer)
        self._frame = frame
        return self._job

    def _forget_job(self) -> None:
        """It holds the client's memory, which must not wait for a collection."""
        self._job = None
        self._frame = None

    def _answer(self, job: QueueJob, outcome: Outcome) -> None:
        self.is_busy = False
        if self._frame is not self._end.cached_frame:
            self._forget_job()
        status = self._status
        if status.access == REVOKED:
            self.close()
        elif not isinstance(outcome, ModelAnswer) or outcome.suspect:
            self._answer_failure(outcome)
        elif status.sample_share and random() < status.sample_share:
            self._answer_observed(job, outcome, sampled=True)
        elif status.on_probation and is_slow(job.task.tensors, job.seconds, status.cleared_pace):
            self._answer_observed(job, outcome, sampled=False)
        else:
            layout = layout_of(outcome.outputs)
            if layout is None or layout != self._end.sent_layout:
                reply, outputs = _to_reply(outcome)
                self._send(reply, outputs, layout if are_plain(outcome.outputs) else None)
                return
            self._counts.count("ok", perf_counter() - self.asked_at)
            try:
                self._end.send_again(outcome.outputs.values())
            except OSError:
                self.close()

    def _answer_failure(self, outcome: Outcome) -> None:
        reply, outputs = _to_reply(outcome)
        if reply.suspect and self._status.on_probation:
            # The supervisor can judge whose fault it is, and get another version's answer.
            self.close()
            return
        self._status.failures += bool(reply.suspect)
        self._send(reply, outputs)

    def _answer_observed(self, job: QueueJob, answer: ModelAnswer, *, sampled: bool) -> None:
        # Copied first: once it has its answer, the client may write over its inputs.
        inputs = {name: Tensor(each.dtype, each.shape, bytes(each.data)) for name, each in job.task.tensors.items()}
        reply, outputs = _to_reply(answer)
        self._send(reply, outputs)
        if not reply.error:
            header = Reply(
                observed=job.task.signature, sampled=sampled, seconds=job.seconds, lane=self._ticket, count=self._count
            )
            self._loop.send_observed(header, join_observed(inputs, outputs))

    def _send(self, reply: Reply, outputs: Tensors, layout: object = None) -> None:
        code = reply.error.code if reply.error else "ok"
        self._counts.count(code, perf_counter() - self.asked_at)
        try:
            self._end.send(reply, outputs, None if reply.error else layout)
        except OSError:
            self.close()


def _to_reply(outcome: Outcome) -> tuple[Reply, Tensors]:
    if isinstance(outcome, ModelAnswer):
        try:
            tensors = outcome.tensors()
            return Reply(suspect="Its answer held NaN or infinity." if outcome.suspect else ""), tensors
        except Exception as error:
            outcome = error
    cause = outcome.error if isinstance(outcome, Suspect) else outcome
    if isinstance(cause, MemoryError):
        cause = OutOfMemory(
            "The request needs more memory than this device can give it. Send smaller pictures, or fewer rows at once."
        )
    reply = Reply.of_error(cause if isinstance(cause, FieldmodelError) else ModelFailure(describe_error(cause)))
    reply.suspect = outcome.cause if isinstance(outcome, Suspect) else ""
    return reply, {}
