"""gRPC on an HTTP/2 stream: its headers, its messages, their deadline, and errors as status codes.

A call reads one message, answers it, sends the reply, and only then looks at the next. Until it does, the stream's
window holds the client back. A message is put together in one buffer, of which its tensors stay views. A long one
whose tensors have to be converted anyway is kept in `MessagePieces` instead, and the buffer has only its start.

A stream may stay open and silent, and a call's message may never come. So calls are counted, and at the limit the one
that has kept us waiting longest makes room.
"""

import asyncio
import re
import struct
import time
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from urllib.parse import quote

from agent.errors import Busy, DeadlineExceeded, FieldmodelError, InvalidInput, ProtocolError, TooLarge, Unavailable
from agent.frontends.gateway import Gateway, Share
from agent.frontends.grpc import connections, nghttp2
from agent.frontends.grpc.connections import WINDOW, Connection
from agent.frontends.grpc.nghttp2 import HeaderArray, Headers, Trailers
from agent.frontends.message_pieces import LONG_MESSAGE, MessagePieces
from agent.frontends.routes import (
    ID_HEADER,
    VERSION_HEADER,
    LatePart,
    RpcConverting,
    RpcEntry,
    RpcMethod,
    RpcReply,
    RpcRequest,
    RpcStream,
)
from model_contracts.tensors import Buffer

MAX_CALLS = 2048

_INTERNAL = 13
_UNIMPLEMENTED = 12
_STATUS = {
    "invalid_input": 3,  # INVALID_ARGUMENT
    # As Triton answers for a sequence that it does not know.
    "state_lost": 3,
    "deadline_exceeded": 4,  # DEADLINE_EXCEEDED
    "not_found": 5,  # NOT_FOUND
    "too_large": 8,  # RESOURCE_EXHAUSTED
    "busy": 14,  # UNAVAILABLE
    "unavailable": 14,
}
# Before each message: whether it is compressed, and its size.
_PREFIX = struct.Struct(">BI")
_CONTENT_TYPE = re.compile(rb"application/grpc(\+proto)?\s*(;.*)?", re.IGNORECASE)
_TIMEOUT = re.compile(rb"(\d{1,10})([HMSmun])")
_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_ENCODINGS = (b"identity", b"deflate", b"gzip")

_GRPC = [(b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b",".join(_ENCODINGS))]
_RESPONSE = HeaderArray([(b":status", b"200"), *_GRPC])
_OK = (b"grpc-status", b"0")
_ID_HEADER = ID_HEADER.encode()
# Clients refuse trailers beyond 8 KiB.
_MAX_TRAILER_BYTES = 7000
# Its name, and what HTTP/2 adds.
_ID_OVERHEAD = 64
_PRINTABLE = bytes(range(0x20, 0x7F)).replace(b"%", b"")
# A reply up to this size is copied into one piece, which saves frames.
_JOINED_BYTES = 1 << 16
_INFLATED_PIECE = 1 << 17
# What is kept of a stream's message, so that a refusal can name it.
_KEPT_BYTES = 1 << 12

# Takes a path, as /SERVICE/METHOD.
FindMethod = Callable[[bytes], RpcEntry | None]


class _NotServed(Exception):
    """The request is not gRPC, or asks for something that is not here."""

    def __init__(self, message: str, http_status: int = 200) -> None:
        super().__init__(message)
        self.http_status = http_status


class Calls:
    """The calls and streams that are open."""

    def __init__(self, gateway: Gateway, find_method: FindMethod) -> None:
        self.gateway = gateway
        self.find_method = find_method
        self.count = 0
        # Those that wait for their caller, the earliest first. It is used as an ordered set.
        self.waiting: dict[Call, None] = {}

    def make_room(self) -> None:
        if not self.waiting:
            raise Busy(f"{MAX_CALLS} calls are under way. Try again shortly.")
        longest = next(iter(self.waiting))
        longest.refuse(Busy(f"This call was the longest idle of {MAX_CALLS}, and made room for another."))
        # Not at once, since the receive buffer is in use.
        longest.connection.loop.call_soon(longest.connection.flush)


class Call:
    _method: RpcMethod
    # Only a stream has it.
    _on_failure: Callable[[Buffer, str], RpcReply] | None = None
    _needs_converting: Callable[[Buffer, int], bool] | None = None
    _deadline: float | None = None
    _encoding = b"identity"
    _is_open = False
    _is_reading = False
    _has_request_ended = False
    _has_replied = False
    _task: asyncio.Task[None] | None = None
    # Of the message that is being read or answered.
    _share: Share | None = None
    # Of the message that is being read, and how many of its bytes have left the buffer for them.
    _pieces: MessagePieces | None = None
    _moved = 0
    # Set while a reply waits for some of its parts to be sent.
    _parts_sent: asyncio.Event | None = None
    # What is still to come of a message that has been refused.
    _to_skip = 0
    # How far a transfer had come at a sweep, and when it first had.
    _progress: tuple[int, int | None] | None = None
    _progressed_at = 0.0

    def __init__(self, calls: Calls, connection: Connection, stream: int, headers: dict[bytes, bytes] | None) -> None:
        self._calls = calls
        self.connection = connection
        self._stream = stream
        self._buffer = bytearray()
        try:
            self._read_headers(headers)
            if calls.count >= MAX_CALLS:
                calls.make_room()
        except Exception as failure:
            self.refuse(failure)
            return
        calls.count += 1
        calls.waiting[self] = None
        self._is_open = True
        self._is_reading = True

    def data_received(self, data: memoryview) -> None:
        if self._to_skip and self._is_open:
            skipped = min(self._to_skip, len(data))
            self._to_skip -= skipped
            self.connection.session.consume(self._stream, skipped)
            data = data[skipped:]
        if self._is_reading:
            self._buffer += data
            self._read()
        elif self._on_failure and self._is_open:
            self._buffer += data

    def request_ended(self) -> None:
        self._has_request_ended = True
        if self._is_reading:
            self._read()

    def body_sent(self) -> None:
        if self._parts_sent:
            self._parts_sent.set()
        elif self._is_open:
            self._release()
            self._is_reading = True
            self._read()

    def closed(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        self._is_reading = False
        self._calls.count -= 1
        self._calls.waiting.pop(self, None)
        self._buffer.clear()
        self._release()
        if self._task:
            self._task.cancel()
            self._task = None

    def sweep(self, now: float) -> None:
        if not self._is_open:
            return
        if self._deadline is not None and now > self._deadline:
            self.refuse(DeadlineExceeded("The call's deadline has passed."))
        elif self._is_stalled(now):
            self.refuse(DeadlineExceeded(f"No more of the message came for {connections.STALL_SECONDS:g} s."))
        elif self._is_reading and not self._buffer:
            # The connection may be going away.
            self._read()

    def refuse(self, failure: Exception) -> None:
        if isinstance(failure, _NotServed):
            status = _UNIMPLEMENTED if failure.http_status == 200 else _INTERNAL
            self._end(_failed(status, str(failure)), failure.http_status)
        else:
            code, message = self._calls.gateway.explain("grpc", failure)
            self._end(_failed(_STATUS.get(code, _INTERNAL), message))

    def _read_headers(self, headers: dict[bytes, bytes] | None) -> None:
        if headers is None:
            raise TooLarge(f"The call's metadata is more than {nghttp2.MAX_HEADER_BYTES} bytes.")
        content_type = headers.get(b"content-type", b"")
        if content_type != b"application/grpc" and not _CONTENT_TYPE.fullmatch(content_type):
            raise _NotServed("This port speaks only gRPC, whose content-type is application/grpc.", 415)
        if headers[b":method"] != b"POST":
            raise _NotServed("A gRPC call is a POST.", 405)
        method = self._calls.find_method(headers[b":path"])
        if method is None:
            raise _NotServed(f"{_shown(headers[b':path'])} is not served. docs/protocols.md lists what is.")
        if isinstance(method, RpcConverting):
            method, self._needs_converting = method
        if isinstance(method, RpcStream):
            self._method, self._on_failure = method
        else:
            self._method = method
        if b"grpc-timeout" in headers:
            self._deadline = time.monotonic() + _seconds(headers[b"grpc-timeout"])
        if b"grpc-encoding" in headers:
            self._encoding = headers[b"grpc-encoding"]
            if self._encoding not in _ENCODINGS:
                raise _NotServed(f"The compression {_shown(self._encoding)} is not supported. Use gzip or deflate.")

    def _read(self) -> None:
        try:
            if len(self._buffer) >= _PREFIX.size:
                self._read_message()
                if not self._is_reading:
                    return
            if self._has_request_ended:
                if self._buffer or self._to_skip:
                    raise InvalidInput("The call ended in the middle of a message.")
                if not self._on_failure:
                    raise InvalidInput("The call ended without a message.")
                self._end([_OK])
            elif self._on_failure and self.connection.is_going_away and not self._buffer:
                # It might stay open for ever.
                raise Unavailable("The daemon is stopping. Open the stream again.")
        except FieldmodelError as failure:
            self.refuse(failure)

    def _read_message(self) -> None:
        """Account for what has come of it, and answer it if that is all."""
        buffer = self._buffer
        gateway = self._calls.gateway
        is_compressed, size = _PREFIX.unpack_from(buffer)
        if size > gateway.max_request:
            raise _too_large("is", gateway.max_request)
        if is_compressed and (is_compressed > 1 or self._encoding == b"identity"):
            raise ProtocolError("A message is marked as compressed, but grpc-encoding does not say how.")
        end = _PREFIX.size + size - self._moved
        share = self._share = self._share or gateway.budget()
        new = min(len(buffer), end) + self._moved - share.size
        if self._on_failure or _PREFIX.size + size > WINDOW:
            self.connection.session.consume(self._stream, new)
        try:
            share.add(new)
        except Busy as failure:
            self._skip_message(end, failure)
            return
        if size > LONG_MESSAGE and self._needs_converting and not is_compressed:
            if share.size - new < _KEPT_BYTES <= share.size:
                start = buffer[_PREFIX.size : _KEPT_BYTES]
                self._pieces = MessagePieces(start) if self._needs_converting(start, size) else None
            if self._pieces:
                end -= self._move_to(self._pieces, end)
        if len(buffer) < end:
            return
        # If more has come, the shorter of the two is copied.
        if len(buffer) < 2 * end:
            self._buffer = buffer[end:]
            message = memoryview(buffer)[_PREFIX.size : end]
        else:
            message = memoryview(buffer[_PREFIX.size : end])
            del buffer[:end]
        self._is_reading = False
        del self._calls.waiting[self]
        self._task = self.connection.loop.create_task(self._answer(message, is_compressed))

    def _move_to(self, pieces: MessagePieces, end: int) -> int:
        arrived = self._buffer[_KEPT_BYTES:end]
        del self._buffer[_KEPT_BYTES:end]
        pieces.add(arrived)
        self._moved += len(arrived)
        return len(arrived)

    def _skip_message(self, end: int, failure: Busy) -> None:
        if not self._on_failure:
            raise failure
        start = self._buffer[_PREFIX.size : _KEPT_BYTES]
        self._to_skip = max(end - len(self._buffer), 0)
        del self._buffer[:end]
        self._release()
        self._is_reading = False
        self._send(self._on_failure(start, self._calls.gateway.explain("grpc", failure)[1]))

    async def _answer(self, message: memoryview, is_compressed: bool) -> None:
        gateway = self._calls.gateway
        # A timeout of 0 would mean the default one.
        timeout = None if self._deadline is None else max(self._deadline - time.monotonic(), 1e-6)
        start = b""
        try:
            try:
                if is_compressed:
                    assert self._share
                    self._pieces = await _inflate(message, gateway.max_request, self._share)
                    message = self._pieces.peek(_KEPT_BYTES)
                    if len(self._pieces) <= LONG_MESSAGE or not self._needs_converting:
                        message = self._pieces.joined()
                        self._pieces = None
                elif self._pieces:
                    self._pieces.finish()
                if self._on_failure:
                    # The method may let go of the message.
                    start = bytes(message[:_KEPT_BYTES])
                reply = await self._method(gateway, RpcRequest(message, timeout, self._pieces))
            except Exception as failure:
                if not self._on_failure:
                    raise
                reply = self._on_failure(start, gateway.explain("grpc", failure)[1])
            body = await self._send_most(reply) if reply.is_late and self._is_open else None
            self._task = None
            if self._is_open:
                self._send(reply, body)
        except Exception as failure:
            self._task = None
            if self._is_open:
                self.refuse(failure)
        self.connection.flush()

    async def _send_most(self, reply: RpcReply) -> list[Buffer]:
        """Write each late part when all before it has been sent. Returns the end of the body."""
        body: list[Buffer] = [_PREFIX.pack(False, sum(map(len, reply.parts)))]
        for part in reply.parts:
            if isinstance(part, LatePart):
                self.connection.session.send(self._stream, None if self._has_replied else _RESPONSE, body, None)
                self._has_replied = True
                self._progress = None
                self._parts_sent = asyncio.Event()
                self.connection.flush()
                await self._parts_sent.wait()
                self._parts_sent = None
                body = [await part.write()]
            else:
                body.append(part)
        return body

    def _send(self, reply: RpcReply, body: list[Buffer] | None = None) -> None:
        """`body` is what is left to be sent of a reply that has late parts."""
        if body is None:
            size = sum(map(len, reply.parts))
            body = [_PREFIX.pack(False, size), *reply.parts]  # type: ignore[list-item]
            if size <= _JOINED_BYTES:
                body = [b"".join(body)]
        headers = None if self._has_replied else _RESPONSE
        trailers = None if self._on_failure else _succeeded(reply.version, reply.prediction_ids)
        self.connection.session.send(self._stream, headers, body, trailers)
        self._has_replied = True
        self._progress = None
        self._calls.waiting[self] = None
        if trailers and not self._has_request_ended:
            self.connection.stop_request(self._stream)

    def _end(self, trailers: Headers, http_status: int = 200) -> None:
        self.closed()
        session = self.connection.session
        if session.unsent(self._stream) is not None:
            # It is too late for a status.
            session.reset(self._stream, nghttp2.CANCEL)
            return
        if not self._has_replied:
            trailers = [(b":status", b"%d" % http_status), *_GRPC, *trailers]
        session.end(self._stream, HeaderArray(trailers), has_begun=self._has_replied)
        if not self._has_request_ended:
            self.connection.stop_request(self._stream)

    def _release(self) -> None:
        if self._share:
            self._share.__exit__()
            self._share = None
            self._pieces = None
            self._moved = 0

    def _is_stalled(self, now: float) -> bool:
        """Whether a transfer holds memory and does not move. A stream's client may take its time with small replies."""
        unsent = self.connection.session.unsent(self._stream)
        if self._is_reading:
            is_holding = bool(self._buffer)
        else:
            is_holding = unsent is not None and (unsent > WINDOW or not self._on_failure)
        progress = (len(self._buffer) + self._moved, unsent) if is_holding else None
        if progress is None or progress != self._progress:
            self._progress = progress
            self._progressed_at = now
        return now - self._progressed_at > connections.STALL_SECONDS


async def _inflate(packed: memoryview, limit: int, share: Share) -> MessagePieces:
    """A piece at a time, so that others are answered meanwhile, and a small message cannot grow past the limit."""
    # This tells a gzip header from a zlib one.
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    message = MessagePieces()
    while True:
        data: Buffer = inflater.unconsumed_tail
        if not data:
            data = packed[:_INFLATED_PIECE]
            packed = packed[_INFLATED_PIECE:]
        try:
            piece = inflater.decompress(data, _INFLATED_PIECE)
        except zlib.error as error:
            raise InvalidInput(f"The message is not what its grpc-encoding says: {error}.") from None
        if len(message) + len(piece) > limit:
            raise _too_large("decompresses to", limit)
        share.add(len(piece))
        message.add(piece)
        if inflater.eof:
            if packed or inflater.unused_data:
                raise InvalidInput("The compressed message goes on past its end.")
            return message.finish()
        if not data and not piece:
            raise InvalidInput("The compressed message is cut short.")
        await asyncio.sleep(0)


def _too_large(verb: str, limit: int) -> TooLarge:
    return TooLarge(f"The message {verb} more than {limit} bytes. Send fewer rows at once, or raise max_request.")


def _seconds(timeout: bytes) -> float:
    found = _TIMEOUT.fullmatch(timeout)
    if not found:
        raise InvalidInput(f"grpc-timeout must be a number and a unit, such as 500m, not {_shown(timeout)}.")
    return int(found[1]) * _SECONDS[found[2]]


def _shown(value: bytes) -> str:
    return repr(value[:200].decode(errors="replace"))


def _succeeded(version: int | None, prediction_ids: Sequence[str]) -> Trailers:
    if version is not None and len(prediction_ids) == 1:
        return _usual_trailers(version), prediction_ids[0].encode()
    headers = _success_headers(version, prediction_ids)
    return HeaderArray(headers, unique=[_ID_HEADER]), headers[-1][1]


@lru_cache(64)
def _usual_trailers(version: int) -> HeaderArray:
    return HeaderArray(_success_headers(version, [""]), unique=[_ID_HEADER])


def _success_headers(version: int | None, prediction_ids: Sequence[str]) -> Headers:
    """With as many ids as fit."""
    headers = [_OK]
    if version is not None:
        headers.append((VERSION_HEADER.encode(), b"%d" % version))
    size = 0
    for prediction_id in prediction_ids:
        size += len(prediction_id) + _ID_OVERHEAD
        if size > _MAX_TRAILER_BYTES:
            break
        headers.append((_ID_HEADER, prediction_id.encode()))
    return headers


def _failed(status: int, message: str) -> Headers:
    # A character takes up to twelve bytes, and a value may not end in a space.
    while len(text := quote(message.strip(), _PRINTABLE)) > _MAX_TRAILER_BYTES:
        message = message[: min(len(message) * 3 // 4, _MAX_TRAILER_BYTES)]
    return [(b"grpc-status", b"%d" % status), (b"grpc-message", text.encode())]
