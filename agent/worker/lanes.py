"""The worker's end of its lanes. A lane that is closed costs its client nothing but a call through the supervisor."""

import random
import select
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import msgspec

from agent.errors import FieldmodelError, ProtocolError
from agent.serving.board import OPEN, REVOKED, Board
from agent.serving.inputs import check_inputs, find_signature
from agent.serving.lane import LaneEnd, receive_with_descriptors
from agent.serving.taps import is_slow
from agent.wire.frames import Reply, Request, Tensors
from agent.wire.lines import Grant, join_seen
from agent.worker.model import Answer
from agent.worker.replies import reply_to
from agent.worker.schedule import Job, Schedule
from model_contracts.tensors import Signature, Tensor

IDLE_SECONDS = 60


class _Lane:
    def __init__(self, connection: socket.socket, grant: Grant, done: Callable[..., None]) -> None:
        self.end, self.ticket = LaneEnd(connection, Request, grant.max_request), grant.ticket
        self.done = partial(done, self)
        self.job: Job | None = None
        self.asked_at = time.monotonic()


class Lanes:
    def __init__(
        self,
        poller: select.epoll,
        schedule: Schedule,
        board: Board,
        signatures: Sequence[Signature],
        show: Callable[[Reply, Tensors], None],
    ) -> None:
        """`show` sends the supervisor a copy of a request."""
        self._poller, self._schedule, self._board = poller, schedule, board
        self._signatures, self._show = signatures, show
        self.by_descriptor: dict[int, _Lane] = {}

    def admit(self, door: socket.socket) -> None:
        data, passed = receive_with_descriptors(door, 1024)
        if not data:
            raise ConnectionResetError
        if not passed:
            self._board.lanes_closed += 1
            return
        # Naming the family and type spares Python from asking.
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, passed[0])
        self.by_descriptor[passed[0]] = _Lane(connection, msgspec.json.decode(data, type=Grant), self._done)
        self._poller.register(connection, select.EPOLLIN)

    def on_ready(self, lane: _Lane, events: int) -> None:
        # A lane takes one request at a time, so news on a busy one means that its client has gone or is wrong.
        if lane.job or events != select.EPOLLIN or self._board.access != OPEN:
            self._close(lane)
            return
        lane.asked_at = time.monotonic()
        try:
            request, tensors = lane.end.receive()
            if request.op != "predict":
                raise ProtocolError("A lane takes only `predict`.")
            signature = find_signature(self._signatures, request.signature)
            tensors = check_inputs(signature, tensors)
        except FieldmodelError as error:
            self._send(lane, Reply.of_error(error), {})
        except BlockingIOError:
            pass
        except OSError:
            self._close(lane)
        else:
            lane.job = Job(lane.ticket, signature.name, tensors, lane.done)
            self._schedule.add(lane.job)

    def close_idle(self, seconds: float) -> None:
        since = time.monotonic() - seconds
        for lane in [lane for lane in self.by_descriptor.values() if not lane.job and lane.asked_at <= since]:
            self._close(lane)

    def _done(self, lane: _Lane, job: Job, outcome: Answer | Exception) -> None:
        board, lane.job = self._board, None
        reply, outputs = reply_to(outcome)
        if board.access == REVOKED or (reply.suspect and board.refereed):
            # The client will ask the supervisor, which can get another version's answer.
            self._close(lane)
            return
        if reply.suspect:
            board.failures += 1
        elif not reply.error and (board.refereed or board.tapped_share):
            tapped = random.random() < board.tapped_share
            if tapped or (board.refereed and is_slow(job.tensors, job.seconds, board.cleared_pace)):
                # Copied first: once it has its answer, the client may write over its inputs.
                inputs = {name: Tensor(t.dtype, t.shape, bytes(t.data)) for name, t in job.tensors.items()}
                self._send(lane, reply, outputs)
                self._show(Reply(seen=job.signature, tapped=tapped, seconds=job.seconds), join_seen(inputs, outputs))
                return
        self._send(lane, reply, outputs)

    def _send(self, lane: _Lane, reply: Reply, outputs: Tensors) -> None:
        # Counted first, so that a caller who has its answer finds it in the metrics.
        self._board.count(reply.error.code if reply.error else "ok", time.monotonic() - lane.asked_at)
        try:
            lane.end.send(reply, outputs)
        except OSError:
            self._close(lane)

    def _close(self, lane: _Lane) -> None:
        if lane.job:
            self._schedule.cancel(lane.job)
            self._board.count("abandoned", 0)
            self._board.queued = len(self._schedule)
        del self.by_descriptor[lane.end.socket.fileno()]
        with suppress(OSError):
            self._poller.unregister(lane.end.socket)
        lane.end.close()
        self._board.lanes_closed += 1
