"""Lanes: sockets straight between a client and a worker. docs/wire-format.md describes them.

The supervisor makes a lane, and passes one end to the worker and the other to the client. They then take turns, one
frame to a message. Tensors that do not fit a message lie in the sender's region of shared memory. A client
may also share buffers, which its caller fills, and then sends only where in them its tensors lie.

Callers repeat themselves: the next message usually differs from the last only in its values. So each end keeps the last
head (prefix and header) that it encoded, and the last frame that it parsed. A message with the same head lands in the
same place, so the same `Frame` object describes it, and whatever the receiver prepared from that frame still holds.
The price is that a received tensor is good only until its receiver next sends.

Neither end trusts the other. A region is mapped only if it cannot shrink, and every offset is checked against it.
Either end may close the lane at any time, and the supervisor's socket can always stand in for it.
"""

from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Any, Generic, TypeVar

import msgspec

from agent.errors import ProtocolError, TooLarge
from agent.host import transport
from agent.ipc import frames
from agent.ipc.frames import Decoder, Frame, Reply, Request, TensorHeader, Tensors, size_of
from model_contracts.tensors import Tensor

FORMAT = 1
MAX_MESSAGE = 1 << 16
# To one worker. Each holds up to three of its 1024 descriptors, and one for each buffer.
MAX_LANES = 256
# On one lane.
MAX_BUFFERS = 16 if transport.LANES_TAKE_BUFFERS else 0
SHARE = "share"
# The worker closes a lane that is unused for this long.
IDLE_SECONDS = 60
# A larger region serves one message, so that one huge request does not hold memory for ever.
MAX_KEPT_REGION = 1 << 25
# Engines can use a tensor in place only if it is aligned, and their kernels read a little past its end.
ALIGNMENT = 64
_MAX_GRANT = 1024
_INPUT = "<"
_OUTPUT = ">"

_H = TypeVar("_H", Request, Reply)
# By tensor name: the number of the buffer that it lies in, and its offset there.
Places = Mapping[str, tuple[int, int]]


class LaneGrant(msgspec.Struct, frozen=True):
    """What the supervisor tells a worker, with the worker's end of a new lane."""

    ticket: int
    max_request: int
    # The supervisor counts the requests on its own lanes.
    is_counted: bool = True


def grant_lane(grants: transport.Connection, grant: LaneGrant) -> transport.Connection:
    """Make a lane, pass one end to the worker behind `grants`, and return the client's. Raises OSError."""
    clients_end, workers_end = transport.lane_pair()
    with workers_end:
        try:
            transport.send_with_descriptors(grants, frames.encode_head(grant), [workers_end.fileno()])
        except BaseException:
            clients_end.close()
            raise
    return clients_end


def receive_grant(grants: transport.Connection) -> tuple[LaneGrant, int] | None:
    """A grant and the lane's descriptor, or None if we had no room for that. Raises ConnectionError at the end."""
    data, passed = transport.receive_with_descriptors(grants, _MAX_GRANT)
    if not data:
        raise ConnectionResetError
    if not passed:
        return None
    grant, _ = Decoder(LaneGrant).split_message(memoryview(data))
    return grant, passed[0]


class LaneEnd(Generic[_H]):
    """One end of a lane. It never blocks."""

    def __init__(self, descriptor: int, receives: type[_H], max_bytes: int) -> None:
        self.socket = transport.MessageSocket(descriptor, MAX_MESSAGE)
        self._decoder: Decoder[_H] = Decoder(receives)
        self._max_bytes = max_bytes
        self._own_region: memoryview | None = None
        # What `send` was last given as `layout`, if `send_again` may follow.
        self.sent_layout: object = None
        self._sent_head = b""
        # Where the values of the last message lay in our region. None if they were in its body.
        self._sent_places: list[memoryview] | None = None
        # Which of its values had to be copied. None if all had, since none lay in a buffer.
        self._sent_copies: list[bool] | None = None
        # Those that the other end has shared, by number.
        self._buffers: dict[int, memoryview] = {}
        # What `receive` returns if the next message is like the last.
        self.cached_frame: Frame[_H] | None = None
        self._cached_size = 0
        self._cached_head = b""
        self._cached_region: memoryview | None = None

    def share(self, number: int, descriptor: int | None) -> None:
        """Give the other end a buffer, in place of the one that had this number. None only takes that away."""
        self.sent_layout = None
        self.socket.send([frames.encode_head(Request(SHARE, buffer=number))], descriptor)

    def send(
        self, header: Request | Reply, tensors: Tensors, layout: object = None, places: Places | None = None
    ) -> None:
        """Raises OSError. `layout` is any value by which the caller will know a message with the same header.

        The tensors in `places` already lie in shared buffers.
        """
        self.sent_layout = None
        described = frames.describe(tensors)
        header.tensors = described
        self._sent_copies = None
        if places:
            for each in described:
                each.buffer, each.offset = places.get(each.name, (None, None))
            self._sent_copies = [each.buffer is None for each in described]
            described = list(compress(described, self._sent_copies))
        size = sum([each.size for each in described])
        head = frames.encode_head(header, size, aligned=True)
        region = None
        new_descriptor = None
        try:
            self._sent_places = None
            if len(head) + size > MAX_MESSAGE:
                region, new_descriptor = self._place_in_region(described)
                head = frames.encode_head(header, aligned=True)
            if len(head) > MAX_MESSAGE:
                raise OSError("the header is too long for a lane")
            self._sent_head = head
            self.send_again([tensor.data for tensor in tensors.values()], new_descriptor)
        finally:
            if new_descriptor is not None:
                transport.close(new_descriptor)
        if region is None or region is self._own_region:
            self.sent_layout = layout
        else:
            self._sent_places = None

    def send_again(self, values: Iterable[Any], new_region: int | None = None) -> None:
        """Send the last header with other values, which are contiguous buffers. Raises OSError."""
        if self._sent_copies is not None:
            values = compress(values, self._sent_copies)
        if self._sent_places is None:
            self.socket.send([self._sent_head, *values])
            return
        for place, value in zip(self._sent_places, values, strict=True):
            if place:
                place[:] = memoryview(value).cast("B")
        self.socket.send([self._sent_head], new_region)

    def receive(self) -> Frame[_H]:
        """Raises OSError if the lane is closed or has no message, and ProtocolError or TooLarge for a bad one.

        A `SHARE` has been carried out when it is returned, and wants no answer.
        """
        connection = self.socket
        size = connection.receive()
        frame = self.cached_frame
        if frame is not None and size == self._cached_size and connection.peer_region is self._cached_region:
            head = self._cached_head
            if connection.buffer[: len(head)] == head:
                return frame
        return self._parse(size)

    def close(self) -> None:
        """Let go of all shared memory now, and not at some later collection."""
        self.socket.close()
        self._own_region = None
        self._sent_places = None
        self.sent_layout = None
        self.cached_frame = None
        self._cached_region = None
        self._buffers = {}

    def _place_in_region(self, described: list[TensorHeader]) -> tuple[memoryview, int | None]:
        """Find the tensors room in shared memory. Returns the region, and its descriptor if it is new."""
        spans = []
        end = 0
        for each in described:
            each.offset = end
            spans.append(slice(end, end + each.size))
            end += each.size + ALIGNMENT + -each.size % ALIGNMENT
        region = self._own_region
        descriptor = None
        if region is None or len(region) < end:
            # With room to spare, so that sizes that creep up do not each need a new one.
            descriptor, memory = self.socket.create_region(max(end, min(end * 5 // 4, MAX_KEPT_REGION)))
            region = memoryview(memory)
            self._own_region = region if len(region) <= MAX_KEPT_REGION else None
        self._sent_places = [region[span] for span in spans]
        return region, descriptor

    def _parse(self, size: int) -> Frame[_H]:
        connection = self.socket
        region = connection.peer_region
        earlier_region = self._cached_region
        if region is not None and len(region) > MAX_KEPT_REGION:
            connection.peer_region = None
        self.cached_frame = None
        self._cached_region = connection.peer_region
        header, body = self._decoder.split_message(memoryview(connection.buffer).toreadonly()[:size])
        if isinstance(header, Request) and header.op == SHARE:
            # What came with it is no new region.
            connection.peer_region = self._cached_region = earlier_region
            self._keep_buffer(header.buffer, None if region is earlier_region else region)
            return Frame(header, {})
        tensors = self._split(header.tensors, body, region)
        uses_region = any(each.offset is not None and each.buffer is None for each in header.tensors)
        total = size_of(tensors)
        if total > self._max_bytes:
            raise TooLarge(f"The message holds {total} bytes of tensors; the limit is {self._max_bytes}.")
        frame = Frame(header, tensors)
        if not uses_region or region is connection.peer_region:
            self.cached_frame = frame
            self._cached_size = size
            self._cached_head = connection.buffer[: size - len(body)]
        return frame

    def _keep_buffer(self, number: int | None, memory: memoryview | None) -> None:
        if number is None or not 0 <= number < MAX_BUFFERS:
            raise ProtocolError(f"`{SHARE}` needs a `buffer` from 0 to {MAX_BUFFERS - 1}.")
        if memory is None:
            self._buffers.pop(number, None)
        else:
            self._buffers[number] = memory

    def _split(self, described: list[TensorHeader], body: memoryview, region: memoryview | None) -> dict[str, Tensor]:
        in_body = frames.split_body([each for each in described if each.offset is None], body)
        tensors = {}
        for each in described:
            start = each.offset
            if start is None:
                tensors[each.name] = in_body[each.name]
                continue
            memory = region if each.buffer is None else self._buffers.get(each.buffer)
            if memory is None or not 0 <= start <= start + each.size <= len(memory):
                raise ProtocolError("A tensor lies outside its region or buffer.")
            tensors[each.name] = Tensor(each.dtype, each.shape, memory[start : start + each.size])
        if len(tensors) < len(described):
            raise ProtocolError("A tensor's name is repeated.")
        return tensors


def layout_of(arrays: Mapping[str, Any]) -> list[Any] | None:
    """Equal for two sets of arrays that differ only in their values. None if these are not arrays."""
    layout: list[Any] = []
    try:
        for name, array in arrays.items():
            layout += name, type(array), array.dtype, array.shape, array.flags.c_contiguous
    except AttributeError:
        return None
    return layout


def are_plain(arrays: Mapping[str, Any]) -> bool:
    """Whether their bytes can be sent as they lie, and so can those of any with the same layout."""
    import numpy as np

    return all(
        type(array) is np.ndarray and array.dtype.kind in "fiub" and array.dtype.isnative and array.flags.c_contiguous
        for array in arrays.values()
    )


def join_observed(inputs: Tensors, outputs: Tensors) -> Tensors:
    """A lane's request and its answer as the tensors of one frame, for the supervisor's observers."""
    joined = {_INPUT + name: tensor for name, tensor in inputs.items()}
    return joined | {_OUTPUT + name: tensor for name, tensor in outputs.items()}


def split_observed(tensors: Tensors) -> tuple[Tensors, Tensors]:
    inputs = {name[1:]: tensor for name, tensor in tensors.items() if name.startswith(_INPUT)}
    outputs = {name[1:]: tensor for name, tensor in tensors.items() if name.startswith(_OUTPUT)}
    return inputs, outputs
