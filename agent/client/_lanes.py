"""Lanes lead straight to a worker, and carry large tensors in shared memory. Any call can do without one."""

import os
import select
import socket
import time
from contextlib import suppress

from agent.client._pool import Call
from agent.client._values import Prediction, to_prediction
from agent.errors import ProtocolError
from agent.serving.lane import FORMAT, LaneEnd
from agent.wire.frames import MAX_REPLY_BODY, Reply, Request, size_of

# After the daemon has refused a lane, it is not asked again for this long.
_REFUSAL_SECONDS = 0.5
_MAX_MODELS = 256
# For one model. Those that a burst of calls opened beyond this are closed after it.
_MAX_LANES = 32

# A model, and the lease on it if there is one.
Key = tuple[str, str | None]


class Lane:
    def __init__(self, descriptor: int, version: int, ticket: int, max_request: int) -> None:
        self.version, self.ticket, self.max_request = version, ticket, max_request
        self.end = LaneEnd(socket.socket(fileno=descriptor), Reply, MAX_REPLY_BODY)
        self._poller = select.poll()
        self._poller.register(descriptor, select.POLLIN)

    def send(self, call: Call) -> bool:
        """False if the worker has not seen the request: the lane is closed, or does not suit it."""
        request, tensors = call.request, call.tensors
        if request.version not in (None, self.version) or size_of(tensors) > self.max_request:
            return False
        try:
            self.end.send(Request("predict", signature=request.signature), tensors)
        except OSError:
            return False
        return True

    def wait(self, seconds: float) -> bool:
        return bool(self._poller.poll(seconds * 1000))


class Lanes:
    """Those that no call is using."""

    def __init__(self) -> None:
        self._idle: dict[Key, list[Lane]] = {}
        self._refused_until: dict[Key, float] = {}
        self._pid = os.getpid()
        self._closed = False

    def take(self, key: Key) -> Lane | None:
        if self._pid != os.getpid():
            # After a fork the parent still uses these, and their memory.
            self.drop()
            self._pid = os.getpid()
        try:
            return self._idle[key].pop()
        except (KeyError, IndexError):
            return None

    def finish(self, key: Key, lane: Lane, call: Call, *, sent: bool) -> Prediction | None:
        """Read the answer and keep the lane. None if there is no answer, and the daemon must be asked."""
        frame = None
        if sent:
            with suppress(OSError, ProtocolError):
                frame = lane.end.receive()
        if frame is None:
            call.request.lane = lane.ticket if sent else None
            lane.end.close()
            self.drop(key)
            return None
        try:
            frame.header.raise_error()
            # Copied out of the lane's memory before another thread can use that.
            return to_prediction(key[0], lane.version, frame.tensors)
        finally:
            if self._closed or len(idle := self._idle.setdefault(key, [])) >= _MAX_LANES:
                lane.end.close()
            else:
                idle.append(lane)

    def request(self, key: Key) -> Request | None:
        """What to ask the daemon for a new one, unless it has just refused."""
        if self._closed or time.monotonic() < self._refused_until.get(key, 0):
            return None
        return Request("lane", key[0], lease=key[1], format=FORMAT)

    def accept(self, key: Key, reply: Reply | None, passed: list[int]) -> Lane | None:
        """Takes the descriptor that it uses out of `passed`."""
        if reply and reply.version is not None and reply.result and passed:
            return Lane(passed.pop(), reply.version, reply.result["lane"], reply.result["max_request"])
        if len(self._refused_until) > _MAX_MODELS:
            self._refused_until.clear()
        self._refused_until[key] = time.monotonic() + _REFUSAL_SECONDS
        return None

    def drop(self, key: Key | None = None) -> None:
        for each in [key] if key else list(self._idle):
            idle = self._idle.pop(each, [])
            with suppress(IndexError):
                while True:
                    idle.pop().end.close()

    def close(self) -> None:
        self._closed = True
        self.drop()
