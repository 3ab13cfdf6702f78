"""The one framing between our processes: a prefix of 16 bytes, a JSON header, and the bytes of its tensors.

The codec is generic in the header, which is any msgspec struct or tagged union of them. A header with a `tensors` field
describes the body by it; any other has no body. `Request` and `Reply` are the headers of the native wire format, which
clients see and docs/wire-format.md describes. Workers speak it too, with a few more fields.

Frames come from callers and from processes that run a model's code, so a decoder trusts nothing in them. It checks the
sizes before it waits for the bytes, and raises only ProtocolError or TooLarge.
"""

import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from types import UnionType
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from agent.errors import FieldmodelError, ProtocolError, TooLarge, from_code
from agent.host.transport import Connection
from model_contracts.predictions import ScoredOutput
from model_contracts.tensors import Buffer, Tensor

MAGIC = b"FMW"
VERSION = 1
MAX_REQUEST_HEADER = 1 << 20
MAX_HEADER = 1 << 26
MAX_BODY = 1 << 32
# Predictions, in one request.
MAX_FEEDBACK = 1000

_PREFIX = struct.Struct("<3sBIQ")
_JOIN_BELOW = 1 << 16
_READ_BYTES = 1 << 20
# Bound now: in a builder, the model's code may do anything to the modules that it shares with us.
_to_json = msgspec.json.Encoder().encode

Tensors = Mapping[str, Tensor]


class TensorHeader(msgspec.Struct, gc=False, omit_defaults=True):
    """Describes the next `size` bytes of the body."""

    dtype: str
    shape: tuple[int, ...]
    size: int
    # Empty for a model's only input.
    name: str = ""
    # On a lane: the bytes are not in the body, but here in the sender's shared memory.
    offset: int | None = None
    # That memory is not the sender's region, but the buffer that it has shared under this number.
    buffer: int | None = None


class Feedback(msgspec.Struct):
    id: str
    truth: Any


class Request(msgspec.Struct, omit_defaults=True):
    op: str
    model: str = ""
    version: int | None = None
    signature: str | None = None
    timeout: float | None = None
    wait: bool = False
    source: str | None = None
    lease: str | None = None
    # Of `lane`: the lane format that the client speaks.
    format: int | None = None
    # Of `share`, on a lane: the number of the buffer that comes with it.
    buffer: int | None = None
    # Of `predict`: the lane on which this request was sent first, and got no answer.
    lane: int | None = None
    # Of `predict`: its stream, its own number there, and the number of the last call that was answered.
    stream: str | None = None
    step: int | None = None
    after: int = 0
    feedback: list[Feedback] = []
    tensors: list[TensorHeader] = []
    # To workers only. `alone`: do not merge it with others. `bulk`: others go first.
    ticket: int = 0
    alone: bool = False
    bulk: bool = False


class ErrorHeader(msgspec.Struct):
    code: str
    message: str


class Reply(msgspec.Struct, omit_defaults=True):
    error: ErrorHeader | None = None
    model: str = ""
    version: int | None = None
    # Of a prediction: its id, and the output from which one for each row can be made.
    id: str = ""
    scored: ScoredOutput | None = None
    result: Any = None
    tensors: list[TensorHeader] = []
    # From workers only. `seconds`: spent on this request, not on waiting.
    ticket: int = 0
    # Why the model may be at fault. Unlike `error` it repeats nothing of the input, so it may be logged and reported.
    suspect: str = ""
    seconds: float = 0
    # Not an answer, but a copy of a lane's request for this signature. `sampled`: it was drawn by chance,
    # and not only for being slow.
    observed: str | None = None
    sampled: bool = False
    # Of such a copy: its lane's ticket, and how many requests that lane has had.
    lane: int = 0
    count: int = 0

    @classmethod
    def of_error(cls, error: FieldmodelError) -> "Reply":
        return cls(error=ErrorHeader(error.code, str(error).encode(errors="replace").decode()))

    def raise_error(self) -> None:
        if self.error:
            raise from_code(self.error.code, self.error.message)


_H = TypeVar("_H")


class Frame(NamedTuple, Generic[_H]):
    header: _H
    tensors: dict[str, Tensor]


def size_of(tensors: Tensors) -> int:
    return sum([len(tensor.data) for tensor in tensors.values()])


def encode(header: Any, tensors: Tensors | None = None) -> list[Buffer]:
    """The buffers to send, in order. Large tensors are not copied. `header.tensors` is filled in."""
    if not tensors:
        return [encode_head(header)]
    header.tensors = describe(tensors)
    size = size_of(tensors)
    parts = [encode_head(header, size), *[tensor.data for tensor in tensors.values()]]
    return [b"".join(parts)] if size < _JOIN_BELOW else parts


def send(connection: Connection, header: Any, tensors: Tensors | None = None) -> None:
    """Write one frame to a socket that blocks."""
    for part in encode(header, tensors):
        connection.sendall(part)


def describe(tensors: Tensors) -> list[TensorHeader]:
    return [TensorHeader(tensor.dtype, tensor.shape, len(tensor.data), name) for name, tensor in tensors.items()]


def encode_head(header: Any, body_size: int = 0, *, aligned: bool = False) -> bytes:
    """The prefix and the header, which are the whole of a frame that has no body."""
    text = _to_json(header)
    if aligned:
        # JSON may end in spaces, and with them the body starts at a multiple of 16 bytes.
        text += b" " * (-len(text) % 16)
    return _PREFIX.pack(MAGIC, VERSION, len(text), body_size) + text


def split_body(described: Sequence[TensorHeader], body: memoryview) -> dict[str, Tensor]:
    """The tensors as views of `body`."""
    tensors = {}
    start = 0
    for each in described:
        if each.size < 0 or each.name in tensors:
            raise ProtocolError("A tensor in the frame has a negative size or a repeated name.")
        tensors[each.name] = Tensor(each.dtype, each.shape, body[start : start + each.size])
        start += each.size
    if start != len(body):
        raise ProtocolError(f"The frame's tensors add up to {start} bytes, but its body has {len(body)}.")
    return tensors


class Decoder(Generic[_H]):
    """Turns bytes into frames. After an error, a stream is of no more use."""

    def __init__(self, kind: type[_H] | UnionType, max_body: int = MAX_BODY) -> None:
        """`kind` is the type of the headers."""
        self._json: msgspec.json.Decoder[_H] = msgspec.json.Decoder(kind)
        self._max_header = MAX_REQUEST_HEADER if kind is Request else MAX_HEADER
        self._max_body = max_body
        self._held = bytearray()

    @property
    def pending(self) -> int:
        return len(self._held)

    def feed(self, data: bytes) -> Iterator[Frame[_H]]:
        """Yield each frame that `data` completes. Only what has arrived is held, whatever size a frame claims."""
        stream: Buffer = data
        if self._held:
            self._held += data
            sizes = self._sizes(self._held)
            if sizes is None or len(self._held) < sizes[1]:
                return
            stream = self._held
            self._held = bytearray()
        view = memoryview(stream)
        while view:
            sizes = self._sizes(view)
            if sizes is None or len(view) < sizes[1]:
                self._held += view
                return
            body_at, end = sizes
            yield self._frame(view[_PREFIX.size : body_at], view[body_at:end])
            view = view[end:]

    async def stream(self, read: Callable[[int], Awaitable[bytes]]) -> AsyncIterator[Frame[_H]]:
        """The frames of a stream, until it ends. `read` is as `asyncio.StreamReader.read`."""
        while data := await read(_READ_BYTES):
            for frame in self.feed(data):
                yield frame

    def read(self, read: Callable[[int], bytes]) -> Frame[_H] | None:
        """Wait for one frame, and take no byte beyond it. None if the stream ends. `read` is as `socket.recv`."""
        sizes = self._sizes(_read_up_to(read, _PREFIX.size))
        if sizes is None:
            return None
        header_size = sizes[0] - _PREFIX.size
        rest_size = sizes[1] - _PREFIX.size
        rest = memoryview(_read_up_to(read, rest_size))
        if len(rest) < rest_size:
            return None
        return self._frame(rest[:header_size], rest[header_size:])

    def split_message(self, message: memoryview) -> tuple[_H, memoryview]:
        """The header and the body of a message that must be exactly one frame."""
        try:
            sizes = self._sizes(message)
        except TooLarge:
            sizes = None
        if sizes is None or sizes[1] != len(message):
            raise ProtocolError("The message is malformed: it must be one whole frame.")
        body_at = sizes[0]
        return self._header(message[_PREFIX.size : body_at]), message[body_at:]

    def _sizes(self, data: Buffer) -> tuple[int, int] | None:
        """Where the first frame's body starts and ends. None until all of its prefix is there."""
        if not MAGIC.startswith(bytes(data[:3])):
            raise ProtocolError("This socket speaks fieldmodel's native wire format, whose frames start with 'FMW'.")
        if len(data) < _PREFIX.size:
            return None
        _, version, header, body = _PREFIX.unpack_from(data)
        if version != VERSION:
            raise ProtocolError(f"The frame has wire version {version}; this side speaks {VERSION}.")
        if header > self._max_header:
            raise TooLarge(f"The frame's header is {header} bytes; the limit is {self._max_header}.")
        if body > self._max_body:
            raise TooLarge(
                f"The frame holds {body} bytes of tensors; the limit is {self._max_body}. "
                "Send fewer rows at once, or raise max_request."
            )
        body_at = _PREFIX.size + header
        return body_at, body_at + body

    def _frame(self, text: memoryview, body: memoryview) -> Frame[_H]:
        header = self._header(text)
        return Frame(header, split_body(getattr(header, "tensors", ()), body))

    def _header(self, text: memoryview) -> _H:
        try:
            return self._json.decode(text)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise ProtocolError(f"The frame's header is malformed: {error}.") from None


def _read_up_to(read: Callable[[int], bytes], size: int) -> bytes:
    """Fewer bytes only if the stream ends."""
    parts = []
    while size and (part := read(size)):
        parts.append(part)
        size -= len(part)
    return b"".join(parts)
