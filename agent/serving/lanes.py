"""The supervisor's own lanes, by which a request from a port reaches the worker's queue as one from `Client` does.

A lane is cheaper than the pool's stream: large tensors lie in shared memory, and a request like the last is neither
encoded nor parsed nor prepared again. It serves only the ordinary case. In any other it closes without an answer, and
the version then gives the request to its pool, which has the rules.
"""

import asyncio
import hashlib
import secrets
import time

from agent.errors import FieldmodelError, ProtocolError, from_code
from agent.host import transport
from agent.ipc.frames import MAX_BODY, Reply, Request, Tensors, size_of
from agent.ipc.lane import MAX_BUFFERS, LaneEnd, Places
from agent.ipc.tensor_buffer import SHARED_FROM, descriptor_of
from agent.pool.pool import WorkerPool
from model_contracts.tensors import Tensor

# A quarter of a worker's, so that clients still get theirs. Further requests take the pool's stream.
MAX_LANES = 64
# A lane keeps the shared memory of its largest request and answer. Those that are idle keep this much together.
MAX_IDLE_BYTES = 16 << 20

# Tickets start again with each daemon, and serials must not.
_SALT = secrets.token_bytes(16)

# None: the lane closed without an answer.
LaneOutcome = dict[str, Tensor] | None


def lane_serial(ticket: int, count: int = 0) -> int:
    """A lane's requests have consecutive serials, from a random one."""
    start = hashlib.blake2b(str(ticket).encode(), digest_size=8, key=_SALT).digest()
    return (int.from_bytes(start) + count) % 2**64


class SupervisorLanes:
    """The lanes to one version's worker."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self.open: set[SupervisorLane] = set()
        self.idle: list[SupervisorLane] = []
        self.idle_bytes = 0

    def take(self) -> "SupervisorLane | None":
        """For one request. None if there is no lane to be had now."""
        if self.idle:
            lane = self.idle.pop()
            self.idle_bytes -= lane.held_bytes
            return lane
        opened = self._pool.open_lane(MAX_BODY, is_counted=False) if len(self.open) < MAX_LANES else None
        if opened is None:
            return None
        ticket, connection = opened
        lane = SupervisorLane(self, ticket, connection.detach())
        self.open.add(lane)
        return lane

    def close(self) -> None:
        """No request gets an answer from them after this."""
        for lane in list(self.open):
            lane.close()


class SupervisorLane:
    def __init__(self, lanes: SupervisorLanes, ticket: int, descriptor: int) -> None:
        self.ticket = ticket
        # Of the latest request.
        self.serial = lane_serial(ticket)
        self.held_bytes = 0
        self._lanes = lanes
        self._loop = asyncio.get_running_loop()
        self._end = LaneEnd(descriptor, Reply, MAX_BODY)
        self._outcome: asyncio.Future[LaneOutcome] | None = None
        self._request_bytes = 0
        self._deadline = 0.0
        # It outlasts its request, since setting a timer for each would cost as much as sending it.
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = 0.0
        transport.watch(self._loop, self._end.socket, self._on_message)

    def ask(self, signature: str, tensors: Tensors, deadline: float) -> "asyncio.Future[LaneOutcome]":
        """The future raises the worker's error, or TimeoutError at `deadline`, which is a monotonic time."""
        layout: list[object] = [signature]
        values = []
        size = 0
        for name, tensor in tensors.items():
            data = tensor.data
            layout += name, tensor.dtype, tensor.shape, len(data)
            values.append(data)
            size += len(data)
        outcome = self._outcome = self._loop.create_future()
        try:
            if size >= SHARED_FROM and (places := self._share_buffers(tensors)):
                self._end.send(Request("predict", signature=signature), tensors, None, places)
            elif layout == self._end.sent_layout:
                self._end.send_again(values)
            else:
                self._end.send(Request("predict", signature=signature), tensors, layout)
        except Exception:
            # Not only OSError: nothing has checked the request yet, and it may have a name that is not even text.
            self.close()
            return outcome
        self.serial += 1
        self._request_bytes = size
        self._deadline = deadline
        if self._timer is None or deadline < self._timer_due:
            self._set_timer()
        return outcome

    def close_if_cancelled(self) -> None:
        """That tells the worker that the caller has gone."""
        if self._outcome and self._outcome.cancelled():
            self.close()

    def close(self, outcome: LaneOutcome | Exception = None) -> None:
        lanes = self._lanes
        if self not in lanes.open:
            return
        lanes.open.remove(self)
        if self in lanes.idle:
            lanes.idle.remove(self)
            lanes.idle_bytes -= self.held_bytes
        if self._timer:
            self._timer.cancel()
        transport.unwatch(self._loop, self._end.socket)
        self._end.close()
        waiting = self._outcome
        self._outcome = None
        if waiting is None or waiting.done():
            return
        if isinstance(outcome, Exception):
            waiting.set_exception(outcome)
        else:
            waiting.set_result(outcome)

    def _share_buffers(self, tensors: Tensors) -> Places:
        """Give the worker those that lie in shared memory already."""
        places: dict[str, tuple[int, int]] = {}
        for name, tensor in tensors.items():
            descriptor = descriptor_of(tensor.data)
            if descriptor is not None and len(places) < MAX_BUFFERS:
                self._end.share(len(places), descriptor)
                places[name] = len(places), 0
                # The worker holds them until the lane closes, which it therefore does with its answer.
                self.held_bytes = MAX_IDLE_BYTES + 1
        return places

    def _on_message(self) -> None:
        waiting = self._outcome
        if waiting is None or waiting.done():
            # The worker has closed a lane that was idle, or the caller has gone.
            self.close()
            return
        try:
            frame = self._end.receive()
        except (OSError, FieldmodelError):
            self.close()
            return
        error = frame.header.error
        if error and error.code == ProtocolError.code:
            # Such as a worker with no descriptor left for our memory. The pool's stream needs none.
            self.close()
            return
        lanes = self._lanes
        self.held_bytes = max(self.held_bytes, self._request_bytes + size_of(frame.tensors))
        if lanes.idle_bytes + self.held_bytes > MAX_IDLE_BYTES:
            # Nothing will write over the answer, so it needs no copy.
            self.close(from_code(error.code, error.message) if error else frame.tensors)
            return
        self._outcome = None
        lanes.idle.append(self)
        lanes.idle_bytes += self.held_bytes
        if error:
            waiting.set_exception(from_code(error.code, error.message))
            return
        outputs = {}
        for name, tensor in frame.tensors.items():
            outputs[name] = Tensor(tensor.dtype, tensor.shape, bytes(tensor.data))
        waiting.set_result(outputs)

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_due = self._deadline
        self._timer = self._loop.call_later(self._deadline - time.monotonic(), self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        if self._outcome is None:
            return
        if self._deadline > self._timer_due:
            self._set_timer()
        else:
            self.close(TimeoutError())
