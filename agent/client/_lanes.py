"""Lanes lead straight to a worker, and carry large tensors in shared memory. Any call can do without one."""

import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from agent.client._buffers import BufferPlaces, SharedBuffer
from agent.client._predictions import IdSource, LaneKey, PredictCall, Prediction, to_arrays
from agent.errors import FieldmodelError, ProtocolError, from_code
from agent.host import transport
from agent.host.spinning import SPIN_SECONDS, Spinner
from agent.ipc.frames import MAX_BODY, Frame, Reply, Request, size_of
from agent.ipc.lane import FORMAT, IDLE_SECONDS, LaneEnd, Places, are_plain
from model_contracts.predictions import Issuer, ScoredOutput, is_scorable
from model_contracts.tensors import STRING, Buffer, Tensor

if TYPE_CHECKING:
    from model_contracts.tensors import Array

# After the daemon has refused a lane, it is not asked again for this long.
_REFUSAL_SECONDS = 0.5
_MAX_MODELS = 256
# For one model. Those that a burst of calls opened beyond this are closed after it.
_MAX_LANES = 32


class _Grant(msgspec.Struct):
    lane: int
    max_request: int
    # A daemon from before ids sends neither.
    issuer: Issuer | None = None
    # Each request's is one more than the last one's.
    serial: int = 0
    # How many it may share on the lane.
    buffers: int = 0


class Lane:
    def __init__(self, descriptor: int, version: int, grant: _Grant) -> None:
        self.version = version
        self.ticket = grant.lane
        self.max_request = grant.max_request
        self._issuer = grant.issuer
        self._serial = grant.serial
        # Of the latest request's signature: its scored output, that without its values, and where those lie.
        self._scored: ScoredOutput | None = None
        self._empty: Tensor | None = None
        self._values: Buffer = b""
        self.end = LaneEnd(descriptor, Reply, MAX_BODY)
        # Blocks for up to so many seconds, and says whether the answer has come.
        self.wait = Spinner(self.end.socket.wait, SPIN_SECONDS).wait
        self.used_at = 0.0
        # The number of each buffer that the worker has, the least recently used first, and the numbers that are left.
        self._shared: dict[SharedBuffer, int] = {}
        self._spare_numbers = list(range(grant.buffers))
        # The latest reply, if it held only numbers, and views of where they lie.
        self._frame: Frame[Reply] | None = None
        self._views: dict[str, Array] = {}

    def send(self, call: PredictCall) -> bool:
        """False if the worker has not seen the request: the lane is closed, or does not suit it."""
        try:
            for buffer in self._shared:
                if buffer.is_freed:
                    self._take_back_freed()
                    break
            if call.layout is not None and call.layout == self.end.sent_layout:
                self.end.send_again(call.arrays.values())
                return True
            request, tensors = call.message()
            if request.version not in (None, self.version) or size_of(tensors) > self.max_request:
                return False
            scored = self._issuer.scored.get(request.signature or "") if self._issuer else None
            if scored is not self._scored:
                self._forget_reply()
                self._scored = scored
            layout = call.layout if call.layout and are_plain(call.arrays) else None
            places = self._share(call.places) if call.places else None
            self.end.send(Request("predict", signature=request.signature), tensors, layout, places)
        except OSError:
            return False
        return True

    def receive(self) -> "dict[str, Array] | FieldmodelError":
        """Copied out of the lane's memory. Raises OSError or ProtocolError if it has no answer."""
        frame = self.end.receive()
        self._serial += 1
        # The same frame object means the same layout, so the new values lie where the views point.
        if frame is self._frame:
            outputs = {}
            for name, view in self._views.items():
                outputs[name] = view.copy()
            return outputs
        self._forget_reply()
        reply, tensors = frame
        if reply.error and reply.error.code == ProtocolError.code:
            # Such as a worker with no descriptor left for our memory. The supervisor can still answer.
            raise ProtocolError(reply.error.message)
        if reply.error:
            return from_code(reply.error.code, reply.error.message)
        if self._scored and (output := tensors.get(self._scored.output)) and is_scorable(self._scored, output):
            self._empty = Tensor(output.dtype, output.shape, b"")
            self._values = output.data
        if frame is self.end.cached_frame and all(tensor.dtype != STRING for tensor in tensors.values()):
            self._views = {name: tensor.to_array() for name, tensor in tensors.items()}
            self._frame = frame
        return to_arrays(tensors)

    def id_source(self) -> IdSource:
        """Of the answer that was just received. Its values are copied, since a caller may change its own."""
        if self._issuer is None:
            return "", None
        source = self._issuer, self._serial, self._scored, self._empty, bytes(self._values)
        if self._frame is None:
            # They may lie in a region that serves only one message.
            self._forget_reply()
        return source

    def close(self) -> None:
        self.end.close()
        self._forget_reply()

    def _share(self, wanted: BufferPlaces) -> Places:
        """See that the worker has these buffers. The inputs that it has no room for are left out, and so are copied."""
        places = {}
        room = len(self._shared) + len(self._spare_numbers)
        for name, (buffer, offset) in list(wanted.items())[:room]:
            number = self._shared.pop(buffer, None)
            if number is None:
                number = (
                    self._spare_numbers.pop() if self._spare_numbers else self._shared.pop(next(iter(self._shared)))
                )
                self.end.share(number, buffer.descriptor)
            self._shared[buffer] = number
            places[name] = number, offset
        return places

    def _take_back_freed(self) -> None:
        """Or the worker would keep their memory."""
        for buffer in [each for each in self._shared if each.is_freed]:
            number = self._shared.pop(buffer)
            self._spare_numbers.append(number)
            self.end.share(number, None)

    def _forget_reply(self) -> None:
        self._frame = None
        self._views = {}
        self._empty = None
        self._values = b""


class LanePool:
    """The lanes that no call is using. Threads share it without a lock, so each change is one list operation."""

    def __init__(self) -> None:
        self._idle: dict[LaneKey, list[Lane]] = {}
        self._refused_until: dict[LaneKey, float] = {}
        self._pid = os.getpid()
        self._closed = False

    def take(self, key: LaneKey) -> Lane | None:
        if self._pid != os.getpid():
            # After a fork the parent still uses these, and their memory.
            self.drop()
            self._pid = os.getpid()
        try:
            return self._idle[key].pop()
        except (KeyError, IndexError):
            return None

    def finish(self, lane: Lane, call: PredictCall, sent: bool) -> Prediction | None:
        """Read the answer and keep the lane. None if there is no answer, and the daemon must be asked."""
        key = call.key
        outcome = None
        if sent:
            try:  # noqa: SIM105 (`suppress` costs three calls)
                outcome = lane.receive()
            except (OSError, ProtocolError):
                pass
        if outcome is None:
            call.lane = lane.ticket if sent else None
            lane.close()
            self.drop(key)
            return None
        # Before another thread can take the lane.
        id_source = lane.id_source()
        idle = self._idle.setdefault(key, [])
        if self._closed or len(idle) >= _MAX_LANES:
            lane.close()
        else:
            lane.used_at = call.began
            try:
                # The latest is always taken, so those that a burst left behind would keep their memory for ever.
                if idle and idle[0].used_at < call.began - IDLE_SECONDS:
                    idle.pop(0).close()
            except IndexError:
                pass
            idle.append(lane)
        if isinstance(outcome, dict):
            return Prediction(outcome, lane.version, key[0], id_source)
        raise outcome

    def request(self, key: LaneKey) -> Request | None:
        """What to ask the daemon for a new one, unless it has just refused."""
        if self._closed or time.monotonic() < self._refused_until.get(key, 0):
            return None
        return Request("lane", key[0], lease=key[1], format=FORMAT)

    def accept(self, key: LaneKey, reply: Reply | None, passed: list[int]) -> Lane | None:
        """Takes the descriptor that it uses out of `passed`."""
        if reply and reply.version is not None and reply.result:
            descriptor = transport.claim_lane(reply.result, passed)
            if descriptor is not None:
                return Lane(descriptor, reply.version, msgspec.convert(reply.result, _Grant))
        if len(self._refused_until) > _MAX_MODELS:
            self._refused_until.clear()
        self._refused_until[key] = time.monotonic() + _REFUSAL_SECONDS
        return None

    def drop(self, key: LaneKey | None = None) -> None:
        for each in [key] if key else list(self._idle):
            idle = self._idle.pop(each, [])
            with suppress(IndexError):
                while True:
                    idle.pop().close()

    def close(self) -> None:
        self._closed = True
        self.drop()
