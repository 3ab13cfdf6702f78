"""One end of a lane: a socket straight between a client and a worker. See docs/wire-format.md."""

import os
import socket
import struct
from typing import Generic, TypeVar

import msgspec

from agent.errors import ProtocolError, TooLarge
from agent.host import regions
from agent.wire.frames import MAGIC, PREFIX, VERSION, Frame, Reply, Request, Slot, Tensors
from model_contracts.tensors import Buffer, Tensor

FORMAT = 1
MAX_MESSAGE = 1 << 16
# A larger region serves one message, so that one huge request does not hold memory for ever.
MAX_KEPT_REGION = 1 << 25
# Engines can use a tensor in place only if it is aligned, and their kernels read a little past its end.
_ALIGNMENT = 64
_DESCRIPTOR = struct.Struct("i")
_ANCILLARY = socket.CMSG_SPACE(_DESCRIPTOR.size)
_SENDING = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_RECEIVING = int(socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC)
_CUT_SHORT = int(socket.MSG_TRUNC | socket.MSG_CTRUNC)

_H = TypeVar("_H", Request, Reply)


class LaneEnd(Generic[_H]):
    """Never blocks. A tensor that it received is good until it next sends."""

    def __init__(self, connection: socket.socket, receives: type[_H], max_bytes: int) -> None:
        connection.setblocking(False)
        self.socket = connection
        self._json: msgspec.json.Decoder[_H] = msgspec.json.Decoder(receives)
        self._max_bytes = max_bytes
        self._ours: memoryview | None = None
        self._theirs: memoryview | None = None

    def send(self, header: Request | Reply, tensors: Tensors) -> None:
        header.tensors = slots = [Slot(t.dtype, t.shape, len(t.data), name) for name, t in tensors.items()]
        text = msgspec.json.encode(header)
        body: list[Buffer] = [tensor.data for tensor in tensors.values()]
        # JSON may end in spaces, and with them the body is aligned.
        text += b" " * (-len(text) % 16)
        size = sum(map(len, body))
        if PREFIX.size + len(text) + size <= MAX_MESSAGE:
            self.socket.sendmsg([PREFIX.pack(MAGIC, VERSION, len(text), size), text, *body], (), _SENDING)
        else:
            self._send_shared(header, slots, body)

    def _send_shared(self, header: Request | Reply, slots: list[Slot], body: list[Buffer]) -> None:
        end = 0
        for slot in slots:
            slot.offset = end
            end += slot.size + _ALIGNMENT + -slot.size % _ALIGNMENT
        text = msgspec.json.encode(header)
        if PREFIX.size + len(text) > MAX_MESSAGE:
            raise OSError("the header is too long for a lane")
        region, made = self._ours, []
        try:
            if region is None or len(region) < end:
                # With room to spare, so that sizes that creep up do not each need a new one.
                descriptor, memory = regions.create(max(end, min(end * 5 // 4, MAX_KEPT_REGION)))
                made.append(descriptor)
                region = memoryview(memory)
                self._ours = region if len(region) <= MAX_KEPT_REGION else None
            for slot, data in zip(slots, body, strict=True):
                region[slot.offset : (slot.offset or 0) + slot.size] = data
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(each)) for each in made]
            self.socket.sendmsg([PREFIX.pack(MAGIC, VERSION, len(text), 0), text], rights, _SENDING)
        finally:
            for descriptor in made:
                os.close(descriptor)

    def receive(self) -> Frame[_H]:
        """Raises OSError if the lane is closed or has nothing, and ProtocolError or TooLarge if it holds nonsense."""
        data, ancillary, flags, _ = self.socket.recvmsg(MAX_MESSAGE, _ANCILLARY, _RECEIVING)
        if ancillary:
            self._take_region(ancillary)
        if not data:
            raise ConnectionResetError("the lane is closed")
        try:
            magic, version, header_size, body_size = PREFIX.unpack_from(data)
            at = PREFIX.size + header_size
            if flags & _CUT_SHORT or magic != MAGIC or version != VERSION or at + body_size != len(data):
                raise ValueError(f"it must be one whole frame of at most {MAX_MESSAGE} bytes")
            header, view = self._json.decode(data[PREFIX.size : at]), memoryview(data)
        except (struct.error, ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ProtocolError(f"The message is malformed: {error}.") from None
        tensors, total = {}, 0
        for slot in header.tensors:
            if slot.offset is None:
                source, start = view, at
                at += slot.size
            else:
                source, start = self._theirs or view[:0], slot.offset
            if not 0 <= start <= start + slot.size <= len(source) or slot.name in tensors:
                raise ProtocolError("A tensor lies outside its message or region, or its name is repeated.")
            tensors[slot.name] = Tensor(slot.dtype, slot.shape, source[start : start + slot.size])
            total += slot.size
        if self._theirs and len(self._theirs) > MAX_KEPT_REGION:
            self._theirs = None
        if total > self._max_bytes:
            raise TooLarge(f"The message holds {total} bytes of tensors; the limit is {self._max_bytes}.")
        return Frame(header, tensors)

    def _take_region(self, ancillary: list[tuple[int, int, bytes]]) -> None:
        passed = descriptors_in(ancillary)
        try:
            if passed:
                self._theirs = memoryview(regions.attach(passed[0]))
        except OSError as error:
            raise ProtocolError(f"The shared memory cannot be used: {error.strerror or error}.") from None
        finally:
            for descriptor in passed:
                os.close(descriptor)

    def close(self) -> None:
        self.socket.close()
        self._ours = self._theirs = None


def descriptors_in(ancillary: list[tuple[int, int, bytes]]) -> list[int]:
    rights = [data for level, kind, data in ancillary if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS)]
    return [number for data in rights for (number,) in _DESCRIPTOR.iter_unpack(data)]


def receive_with_descriptors(connection: socket.socket, size: int, most: int = 1) -> tuple[bytes, list[int]]:
    """`socket.recv_fds` ignores its flags, and so would leak the descriptors to programs that we start."""
    room = socket.CMSG_SPACE(most * _DESCRIPTOR.size)
    data, ancillary, _, _ = connection.recvmsg(size, room, socket.MSG_CMSG_CLOEXEC)
    return data, descriptors_in(ancillary)
