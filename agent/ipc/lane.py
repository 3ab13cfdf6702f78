"""Lanes: sockets straight between a client and a worker. docs/wire-format.md describes them.

The supervisor makes a lane, and passes one end to the worker and the other to the client. They then take turns, one
frame to a message. Tensors that do not fit a message lie in the sender's region of shared memory.

Callers repeat themselves: the next message usually differs from the last only in its values. So each end keeps the last
head (prefix and header) that it encoded, and the last frame that it parsed. A message with the same head lands in the
same place, so the same `Frame` object describes it, and whatever the receiver prepared from that frame still holds.
The price is that a received tensor is good only until its receiver next sends.

Neither end trusts the other. A region is mapped only if it cannot shrink, and every offset is checked against it.
Either end may close the lane at any time, and the supervisor's socket can always stand in for it.
"""

import os
import socket
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

import msgspec

from agent.errors import ProtocolError, TooLarge
from agent.host import transport
from agent.ipc import frames
from agent.ipc.frames import Decoder, Frame, Reply, Request, TensorHeader, Tensors, size_of
from model_contracts.tensors import Tensor

FORMAT = 1
MAX_MESSAGE = 1 << 16
# To one worker. Each holds up to three of its 1024 descriptors.
MAX_LANES = 256
# The worker closes a lane that is unused for this long.
IDLE_SECONDS = 60
# A larger region serves one message, so that one huge request does not hold memory for ever.
MAX_KEPT_REGION = 1 << 25
# Engines can use a tensor in place only if it is aligned, and their kernels read a little past its end.
_ALIGNMENT = 64
_MAX_GRANT = 1024
_INPUT = "<"
_OUTPUT = ">"

_H = TypeVar("_H", Request, Reply)


class LaneGrant(msgspec.Struct, frozen=True):
    """What the supervisor tells a worker, with the worker's end of a new lane."""

    ticket: int
    max_request: int
    # The supervisor counts the requests on its own lanes.
    is_counted: bool = True


def grant_lane(grants: socket.socket, grant: LaneGrant) -> socket.socket:
    """Make a lane, pass one end to the worker behind `grants`, and return the client's. Raises OSError."""
    clients_end, workers_end = transport.message_pair()
    with workers_end:
        try:
            transport.send_with_descriptors(grants, frames.encode_head(grant), [workers_end.fileno()])
        except BaseException:
            clients_end.close()
            raise
    return clients_end


def receive_grant(grants: socket.socket) -> tuple[LaneGrant, int] | None:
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
        # What `receive` returns if the next message is like the last.
        self.cached_frame: Frame[_H] | None = None
        self._cached_size = 0
        self._cached_head = b""
        self._cached_region: memoryview | None = None

    def send(self, header: Request | Reply, tensors: Tensors, layout: object = None) -> None:
        """Raises OSError. `layout` is any value by which the caller will know a message with the same header."""
        self.sent_layout = None
        described = frames.describe(tensors)
        header.tensors = described
        size = size_of(tensors)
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
                os.close(new_descriptor)
        if region is None or region is self._own_region:
            self.sent_layout = layout
        else:
            self._sent_places = None

    def send_again(self, values: Iterable[Any], new_region: int | None = None) -> None:
        """Send the last header with other values, which are contiguous buffers. Raises OSError."""
        if self._sent_places is None:
            self.socket.send([self._sent_head, *values])
            return
        for place, value in zip(self._sent_places, values, strict=True):
            if place:
                place[:] = memoryview(value).cast("B")
        self.socket.send([self._sent_head], new_region)

    def receive(self) -> Frame[_H]:
        """Raises OSError if the lane is closed or has no message, and ProtocolError or TooLarge for a bad one."""
        connection = self.socket
        size = connection.receive()
        frame = self.cached_frame
        if frame is not None and size == self._cached_size and connection.peer_region is self._cached_region:
            head = self._cached_head
            if connection.buffer[: len(head)] == head:
                return frame
        return self._parse(size)

    def close(self) -> None:
        """Let go of both regions now, and not at some later collection."""
        self.socket.close()
        self._own_region = None
        self._sent_places = None
        self.sent_layout = None
        self.cached_frame = None
        self._cached_region = None

    def _place_in_region(self, described: list[TensorHeader]) -> tuple[memoryview, int | None]:
        """Find the tensors room in shared memory. Returns the region, and its descriptor if it is new."""
        spans = []
        end = 0
        for each in described:
            each.offset = end
            spans.append(slice(end, end + each.size))
            end += each.size + _ALIGNMENT + -each.size % _ALIGNMENT
        region = self._own_region
        descriptor = None
        if region is None or len(region) < end:
            # With room to spare, so that sizes that creep up do not each need a new one.
            descriptor, memory = transport.create_region(max(end, min(end * 5 // 4, MAX_KEPT_REGION)))
            region = memoryview(memory)
            self._own_region = region if len(region) <= MAX_KEPT_REGION else None
        self._sent_places = [region[span] for span in spans]
        return region, descriptor

    def _parse(self, size: int) -> Frame[_H]:
        connection = self.socket
        region = connection.peer_region
        if region is not None and len(region) > MAX_KEPT_REGION:
            connection.peer_region = None
        self.cached_frame = None
        self._cached_region = connection.peer_region
        header, body = self._decoder.split_message(memoryview(connection.buffer).toreadonly()[:size])
        is_shared = any(each.offset is not None for each in header.tensors)
        tensors = _split_region(header.tensors, region) if is_shared else frames.split_body(header.tensors, body)
        total = size_of(tensors)
        if total > self._max_bytes:
            raise TooLarge(f"The message holds {total} bytes of tensors; the limit is {self._max_bytes}.")
        frame = Frame(header, tensors)
        if not is_shared or region is connection.peer_region:
            self.cached_frame = frame
            self._cached_size = size
            self._cached_head = connection.buffer[: size - len(body)]
        return frame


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


def _split_region(described: list[TensorHeader], region: memoryview | None) -> dict[str, Tensor]:
    region = region or memoryview(b"")
    tensors = {}
    for each in described:
        start = each.offset
        if start is None or not 0 <= start <= start + each.size <= len(region) or each.name in tensors:
            raise ProtocolError("A tensor lies outside its message or region, or its name is repeated.")
        tensors[each.name] = Tensor(each.dtype, each.shape, region[start : start + each.size])
    return tensors


def join_observed(inputs: Tensors, outputs: Tensors) -> Tensors:
    """A lane's request and its answer as the tensors of one frame, for the supervisor's observers."""
    joined = {_INPUT + name: tensor for name, tensor in inputs.items()}
    return joined | {_OUTPUT + name: tensor for name, tensor in outputs.items()}


def split_observed(tensors: Tensors) -> tuple[Tensors, Tensors]:
    inputs = {name[1:]: tensor for name, tensor in tensors.items() if name.startswith(_INPUT)}
    outputs = {name[1:]: tensor for name, tensor in tensors.items() if name.startswith(_OUTPUT)}
    return inputs, outputs
