"""A request's body: of a stated length or in chunks, and perhaps compressed.

It is received only as its handler asks for it, so that it need not be held whole, and a caller that is refused need not
send it. Its bytes count against the limits as they come.
"""

import ctypes
import zlib

import httptools

from agent.errors import Busy, DeadlineExceeded, InvalidInput, TooLarge
from agent.frontends.gateway import Share
from agent.frontends.http.connections import HttpConnection
from agent.frontends.http.head import MAX_HEAD, Head
from agent.frontends.routes import HttpBody
from agent.host.threads import in_thread

ENCODINGS = ("identity", "gzip", "x-gzip", "deflate")
_INFLATED_PIECE = 1 << 18
# zlib then tells the two apart by their headers.
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_GZIP_MAGIC = b"\x1f\x8b"
# A body that is read whole counts against the budget in steps of this size.
_STEP = 1 << 20
_STALLED = "No more of the body came, for too long."
_MALFORMED = "The body's chunks are malformed."
_CHUNKED_HEAD = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"

# `bytearray(size)` would write zeros first, and so take memory for what a caller has only claimed.
_unfilled_bytearray = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyByteArray_FromStringAndSize", ctypes.pythonapi)
)


def check_size(size: int, limit: int, verb: str = "is") -> None:
    if size > limit:
        raise TooLarge(f"The body {verb} more than {limit} bytes. Send fewer rows at once, or raise max_request.")


class _BodyInPieces(HttpBody):
    async def read(self) -> memoryview:
        data = bytearray()
        async for piece in self.pieces():
            data += piece
        return memoryview(data)


class ArrivingBody(_BodyInPieces):
    """As it is on the wire."""

    def __init__(self, connection: HttpConnection, head: Head, share: Share, limit: int) -> None:
        super().__init__()
        self._connection = connection
        self._share = share
        self._limit = limit
        self._size = 0
        self._awaits_continue = head.expects_continue
        self._has_failed = False
        self.is_received = False

    @property
    def can_be_skipped(self) -> bool:
        """Whether the start of the next request can be found. A caller that was not told to go on may or may not."""
        return self.is_received or not (self._has_failed or self._awaits_continue)

    async def skip(self) -> None:
        while not self.is_received:
            await self._receive()

    async def _next_piece(self) -> bytes:
        piece = await self._receive()
        self._size += len(piece)
        check_size(self._size, self._limit)
        self._share.add(len(piece))
        return piece

    async def _receive(self) -> bytes:
        self._tell_to_continue()
        while not self.is_received:
            try:
                if not self._connection.held:
                    await self._connection.arrival()
            except TimeoutError:
                raise self._stalled() from None
            if piece := self._take():
                return piece
        return b""

    def _take(self) -> bytes:
        """The body's part of what the connection holds."""
        raise NotImplementedError

    def _tell_to_continue(self) -> None:
        if self._awaits_continue:
            self._awaits_continue = False
            self._connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _stalled(self) -> DeadlineExceeded:
        self._has_failed = True
        return DeadlineExceeded(_STALLED)


class SizedBody(ArrivingBody):
    def __init__(self, connection: HttpConnection, head: Head, share: Share, limit: int) -> None:
        super().__init__(connection, head, share, limit)
        self._left = head.length or 0

    async def read(self) -> memoryview:
        """Straight from the socket into one buffer."""
        self._tell_to_continue()
        start = len(self._held)
        try:
            data = memoryview(_unfilled_bytearray(None, start + self._left))
        except MemoryError:
            raise Busy("The device has no memory for the body just now. Try again shortly.") from None
        data[:start] = self._held
        self._held = b""
        for at in range(start, len(data), _STEP):
            step = data[at : at + _STEP]
            try:
                await self._connection.receive_into(step)
            except TimeoutError:
                raise self._stalled() from None
            self._left -= len(step)
            self.is_received = not self._left
            self._share.add(len(step))
        return data

    def _take(self) -> bytes:
        piece = self._connection.take(self._left)
        self._left -= len(piece)
        self.is_received = not self._left
        return piece


class _Chunks:
    """Takes the parser's callbacks. Trailers are ignored."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self.on_body = self.parts.append
        self.have_ended = False

    def on_message_complete(self) -> None:
        self.have_ended = True


class ChunkedBody(ArrivingBody):
    def __init__(self, connection: HttpConnection, head: Head, share: Share, limit: int) -> None:
        super().__init__(connection, head, share, limit)
        self._chunks = _Chunks()
        self._parser = httptools.HttpRequestParser(self._chunks)
        # With the real head, the parser would take the body of a request that has `Upgrade` for another protocol.
        self._parser.feed_data(_CHUNKED_HEAD)
        # Of chunk extensions and trailers, since the last byte of the body.
        self._overhead = 0

    def _take(self) -> bytes:
        held = self._connection.held
        at = 0
        while at < len(held) and not self._chunks.have_ended:
            end = _next_possible_end(held, at)
            self._feed(held[at:end])
            at = end
        self._connection.take(at)
        self.is_received = self._chunks.have_ended
        piece = b"".join(self._chunks.parts)
        self._chunks.parts.clear()
        return piece

    def _feed(self, data: bytes) -> None:
        parts_before = len(self._chunks.parts)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._has_failed = True
            raise InvalidInput(_MALFORMED) from None
        self._overhead = self._overhead + len(data) if len(self._chunks.parts) == parts_before else 0
        if self._overhead > MAX_HEAD:
            self._has_failed = True
            raise InvalidInput(f"The body's trailers or chunk extensions take more than {MAX_HEAD} bytes.")


def _next_possible_end(held: bytes, at: int) -> int:
    """The parser does not say where a body ended, so it is never fed past an empty line at once."""
    if at < 2:
        # The line may have begun in the last read.
        return at + 1
    found = held.find(b"\n\r\n", at - 2)
    return len(held) if found < 0 else found + 3


class InflatedBody(_BodyInPieces):
    """A piece at a time, so that a small body that claims to be huge is stopped at the limit."""

    def __init__(self, packed: ArrivingBody, share: Share, limit: int) -> None:
        super().__init__()
        self._packed = packed
        self._share = share
        self._limit = limit
        self._size = 0
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)

    async def _next_piece(self) -> bytes:
        packed = self._packed
        while not self._inflater.eof or await self._start_next_member():
            inflater = self._inflater
            data = inflater.unconsumed_tail or packed._held or await packed._next_piece()
            try:
                piece = await in_thread(inflater.decompress, data, _INFLATED_PIECE)
            except zlib.error as error:
                raise InvalidInput(f"The body is not what its Content-Encoding says: {error}.") from None
            if not data and not piece and not inflater.eof:
                raise InvalidInput("The compressed body is cut short.")
            packed._held = inflater.unused_data
            self._size += len(piece)
            check_size(self._size, self._limit, "decompresses to")
            self._share.add(len(piece))
            if piece:
                return piece
        return b""

    async def _start_next_member(self) -> bool:
        """Gzip files that are joined end to end are one gzip file. Other bytes after the end are ignored."""
        if await self._packed.peek(len(_GZIP_MAGIC)) != _GZIP_MAGIC:
            return False
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        return True
