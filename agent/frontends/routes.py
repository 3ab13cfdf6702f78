"""What a protocol gives the HTTP and gRPC servers. A protocol needs neither server's library."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from agent.frontends import values
from agent.frontends.gateway import Gateway, Share
from agent.frontends.message_pieces import MessagePieces
from model_contracts.tensors import Buffer

# The version that answered and the prediction's id, as HTTP headers and as gRPC trailing metadata.
VERSION_HEADER = "fieldmodel-version"
ID_HEADER = "fieldmodel-prediction-id"


class HttpBody:
    """A request's, if it is here whole. Its subclasses, in `http.body`, are for those that are still arriving."""

    def __init__(self, held: bytes = b"") -> None:
        self._held = held

    async def peek(self, size: int) -> bytes:
        """The next `size` bytes, or all that are left. They are still to be read."""
        while len(self._held) < size and (piece := await self._next_piece()):
            self._held += piece
        return self._held[:size]

    async def pieces(self, most: int = sys.maxsize) -> AsyncIterator[bytes]:
        """The next `most` bytes, or all that are left."""
        while most and (self._held or await self.peek(1)):
            piece = self._held[:most]
            self._held = self._held[most:]
            most -= len(piece)
            yield piece

    async def read(self) -> memoryview:
        """All that is left."""
        data = self._held
        self._held = b""
        return memoryview(data)

    async def _next_piece(self) -> bytes:
        """Empty at the end."""
        return b""


class HttpRequest(msgspec.Struct):
    # The named groups of the route's pattern.
    path: Mapping[str, Any]
    query: str
    # By name in lower case.
    headers: Mapping[str, str]
    # Decompressed.
    body: HttpBody
    share: Share


class HttpResponse(msgspec.Struct):
    # Text that is yet to be printed comes as an iterator.
    parts: Sequence[Buffer | AsyncIterator[bytes]] = ()
    version: int | None = None
    prediction_id: str = ""
    status: int = 200
    content_type: bytes = b"application/json"
    # Further ones, each line with its end.
    headers: bytes = b""

    @classmethod
    def json(cls, document: Any, version: int | None = None, status: int = 200) -> "HttpResponse":
        return cls([values.dump(document)], version, status=status)


HttpHandler = Callable[[Gateway, HttpRequest], Awaitable[HttpResponse]]


class HttpRoute(NamedTuple):
    method: str
    pattern: str
    handle: HttpHandler


class RpcRequest(NamedTuple):
    # The message, still serialized.
    data: Buffer
    # The seconds until the caller's deadline.
    timeout: float | None
    # Only for an `RpcConverting`. With these, `data` is only the start of the message.
    pieces: MessagePieces | None = None


class LatePart(msgspec.Struct, frozen=True):
    """A part of a reply that is not written until those before it have been sent."""

    size: int
    write: Callable[[], Awaitable[bytes]]

    def __len__(self) -> int:
        return self.size


ReplyPart = Buffer | LatePart


class RpcReply(NamedTuple):
    # They are joined only to be sent.
    parts: Sequence[ReplyPart]
    version: int | None = None
    # One for each task of a MultiInference.
    prediction_ids: Sequence[str] = ()
    # Whether any part is a `LatePart`.
    is_late: bool = False

    @classmethod
    def of_parts(cls, parts: Sequence[ReplyPart], version: int | None, prediction_ids: Sequence[str]) -> "RpcReply":
        return cls(parts, version, prediction_ids, LatePart in map(type, parts))

    @classmethod
    def of(cls, message: Any, version: int | None = None, prediction_ids: Sequence[str] = ()) -> "RpcReply":
        return cls([message.SerializeToString()], version, prediction_ids)


RpcMethod = Callable[[Gateway, RpcRequest], Awaitable[RpcReply]]


class RpcStream(NamedTuple):
    """Answers each message of a stream in turn. A failure becomes a message, and the stream goes on."""

    method: RpcMethod
    # Takes the serialized request, and what went wrong.
    on_failure: Callable[[Buffer, str], RpcReply]


class RpcConverting(NamedTuple):
    """Takes a long message in pieces if its tensors have to be converted, since those need not lie in one buffer."""

    method: RpcMethod | RpcStream
    # Takes the start of the message, and its size.
    needs_converting: Callable[[Buffer, int], bool]


RpcEntry = RpcMethod | RpcStream | RpcConverting
