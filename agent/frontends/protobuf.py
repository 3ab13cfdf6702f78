"""Reads and writes gRPC messages without holding up the event loop.

Protobuf's runtime parses and serializes every message. Four pieces of the wire format are handled here all the same,
because the runtime has no way to do them cheaply:

- `effort_of` looks at a message's tags and lengths before it is parsed. The runtime can only parse it whole, with no
  bound on time or memory: 16 MiB of empty fields take it 1.4 s and 700 MB. The look gives up on those after 5 ms, and
  takes 2 microseconds for a raw tensor of any size.
- `lift` takes the values of tensors out of a large message before it is parsed. The runtime would need the message in
  one buffer, copy them in and out again, and hold each small whole number in four bytes or more, and each string as an
  object.
- `take_out` does the same at the top of a message of any size, so that the rest can be known again by its bytes.
- `bytes_field` and `strings_field` append a tensor to a serialized reply with one copy.
  Through the runtime, 6 MB take 11 ms and not 0.2.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar, cast

from google.protobuf.message import DecodeError

from agent.errors import InvalidInput, TooLarge
from agent.frontends import values
from agent.frontends.gateway import Gateway
from agent.frontends.message_pieces import MessagePieces
from agent.frontends.offload import INLINE_EFFORT
from agent.frontends.routes import LatePart, ReplyPart
from agent.host import usage
from agent.ipc.tensor_buffer import SHARED_FROM, TensorBuffer
from agent.protos import tfserving_pb2
from model_contracts.tensors import ITEM_SIZES, Buffer, Tensor, unpack_strings

# In one message. A byte can stand for eight, and protobuf's parser dies if memory runs out.
MAX_VARINT_BYTES = 64 << 20
_SMALL_MESSAGE = 1 << 15
_MAX_FIELDS = 2048
# `lift` looks at this many fields, and one more for each kilobyte. A run of a tensor's values counts as one.
_MAX_STEPS = 1 << 15
_STEPS_AT_ONCE = 1 << 8
# Values that each have a field of their own are read this many bytes at a time.
_RUN = 1 << 14
# A reply holds at least this much of what it has written, even if that is more than its tensors.
_KEPT_BYTES = 1 << 20
# Memory that is given back takes time to get again, so that is done only for larger messages.
_TRIM_BYTES = 2 << 20
# The most that `take_out` leaves.
_SHORT_REST = 1 << 12
# Others are answered after this many strings, which take a few milliseconds.
_STRINGS_AT_ONCE = 1 << 12
_STRING_FIELDS = ("string_val", "bytes_contents")
# Whole numbers are converted this many bytes at a time.
_PIECE = 1 << 17
_LONGEST_VARINT = 10
_LONGEST_HEAD = 2 * _LONGEST_VARINT
_VARINT_FIELDS = {"bool": "bool_val", "int64": "int64_val", "uint32": "uint32_val", "uint64": "uint64_val"}
# Protobuf's wire types, and the sizes of those that have a fixed one.
_VARINT = 0
_DELIMITED = 2
_FIXED_64 = 1
_FIXED_32 = 5
_FIXED_SIZES = {_FIXED_64: 8, _FIXED_32: 4}

_Message = TypeVar("_Message")
_Part = TypeVar("_Part", bound=ReplyPart)
_Piece = TypeVar("_Piece")

# The way to a field from the top of a message: the names of fields, each followed by its index if it has one.
FieldPath = tuple[str | int, ...]
# A field's number, its content if it is length-delimited, and all of it with its tag.
_Field = tuple[int, memoryview | None, memoryview]


class Strings:
    """A string tensor's bytes, put together one string at a time. They may come to `most`."""

    def __init__(self, most: int = 0) -> None:
        self._most = most
        self.buffer = TensorBuffer(most)
        self.count = 0
        # Where the last string starts, with its length.
        self.last_at = 0

    @classmethod
    def of(cls, given: Sequence[bytes], room: int) -> "Strings":
        strings = cls(min(4 * len(given) + sum(map(len, given)), room))
        for string in given:
            strings.add(string)
        return strings

    def add(self, string: Buffer, prefix: Buffer = b"", more: int = 0) -> None:
        """The caller may go on to put `more` bytes of it into the buffer."""
        size = len(prefix) + len(string) + more
        self.last_at = self.buffer.size
        if self.last_at + 4 + size > self._most:
            raise TooLarge("With its strings the tensors pass the limit. Send fewer at once, or raise max_request.")
        self.buffer.add(size.to_bytes(4, "little"))
        if prefix:
            self.buffer.add(prefix)
        self.buffer.add(string)
        self.count += 1


class Lifted(NamedTuple):
    # The message without the fields that were lifted.
    rest: Buffer
    # For each field, the content of each of its occurrences. Numbers that were not packed are so here.
    contents: dict[FieldPath, list[MessagePieces]]
    # The fields that hold a tensor's strings.
    strings: dict[FieldPath, Strings]
    # By a map's path and a key, the index of the entry that counts.
    entries: dict[FieldPath, int]


def parse(kind: type[_Message], data: Buffer) -> _Message:
    generated: Any = kind
    try:
        return cast(_Message, generated.FromString(data))
    except DecodeError:
        raise _malformed(kind) from None


def _malformed(kind: type) -> InvalidInput:
    return InvalidInput(f"The message is not a valid {kind.__name__}.")


def parse_inline(kind: type[_Message], data: Buffer) -> _Message:
    """For a message that has no use for many fields, and so is never offloaded."""
    if effort_of(kind, data) > INLINE_EFFORT:
        raise TooLarge(f"The message has too many fields, or is not a valid {kind.__name__}.")
    return parse(kind, data)


def bytes_field(number: int, *content: _Part) -> list[bytes | _Part]:
    """One length-delimited field, in parts that are to be joined to a serialized message."""
    return [field_start(number, sum(map(len, content))), *content]


def field_start(number: int, size: int) -> bytes:
    return _write_varint(number << 3 | _DELIMITED) + _write_varint(size)


async def strings_field(number: int, packed: Buffer) -> bytearray:
    """A repeated field, from a string tensor's bytes."""
    field = bytearray()
    for count, string in enumerate(unpack_strings(packed), 1):
        field += field_start(number, len(string))
        field += string
        if count % _STRINGS_AT_ONCE == 0:
            await asyncio.sleep(0)
    return field


async def written(
    write: Callable[[_Piece], Awaitable[bytes]], pieces: Iterable[_Piece], tensor_bytes: int
) -> list[ReplyPart]:
    """Parts of a reply, which can be many times the tensors that they are made from.

    A message starts with its size, so all must be written first. Those that do not fit beside the tensors are only
    measured then, and written again when their turn comes.
    """
    parts: list[ReplyPart] = []
    room = max(tensor_bytes, _KEPT_BYTES)
    for piece in pieces:
        part = await write(piece)
        room -= len(part)
        parts.append(part if room >= 0 else LatePart(len(part), partial(write, piece)))
    return parts


def whole_fields(start: Buffer) -> Buffer:
    """Of a message that may be cut short."""
    fields = islice(_whole_fields(memoryview(start)), _MAX_FIELDS)
    return memoryview(start)[: sum(len(whole) for _, _, whole in fields)]


def let_go(message: Buffer, tensors: Iterable[Tensor]) -> None:
    """Free a message now, and not when its call ends, unless the tensors that were read from it are views."""
    if not isinstance(message, memoryview):
        return
    if any(isinstance(tensor.data, memoryview) and tensor.data.obj is message.obj for tensor in tensors):
        return
    size = len(message)
    message.release()
    if size > _TRIM_BYTES:
        usage.trim_heap()


def take_out(data: Buffer, taken: Mapping[int, list[memoryview]]) -> bytes | None:
    """The message without the fields of these numbers, whose contents are added to the lists as views.

    None if what is left is long, or the message is malformed or made of very many fields.
    """
    rest = b""
    try:
        for seen, (number, content, whole) in enumerate(_fields(memoryview(data))):
            if seen > _MAX_FIELDS:
                return None
            if number in taken and content is not None:
                taken[number].append(content)
            elif len(rest) + len(whole) <= _SHORT_REST:
                rest += whole
            else:
                return None
    except ValueError:
        return None
    return rest


async def each_string(kind: Any, data: memoryview) -> AsyncIterator[tuple[int, memoryview]]:
    """The number and content of each length-delimited field, in a message that may have millions."""
    try:
        for seen, (number, content, _) in enumerate(_fields(data), 1):
            if content is not None:
                yield number, content
            if seen % _STRINGS_AT_ONCE == 0:
                await asyncio.sleep(0)
    except ValueError:
        raise _malformed(kind) from None


def is_short(data: Buffer) -> bool:
    """Whether it is best parsed whole."""
    return len(data) <= _SMALL_MESSAGE


def needs_converting(kind: Any, start: Buffer, size: int) -> bool:
    """Of a long message that is arriving. False if its tensors can stay where they are, or nearly all of them."""
    descriptor = kind.DESCRIPTOR
    data = memoryview(start)
    with suppress(ValueError):
        for _ in range(_MAX_FIELDS):
            number, _, begin, end = _head(data)
            field = descriptor.fields_by_number.get(number)
            if end <= len(data):
                data = data[end:]
            elif field and field.message_type:
                descriptor = field.message_type
                data = data[begin:]
            else:
                is_as_it_lies = field and field.type in (field.TYPE_BYTES, field.TYPE_FLOAT, field.TYPE_DOUBLE)
                # Raw contents are at the top of their message, and where they are there are no others.
                return not (is_as_it_lies and (descriptor is kind.DESCRIPTOR or end > size * 3 // 4))
    return True


async def lift(kind: Any, data: Buffer | MessagePieces, names: Collection[str], room: int) -> Lifted:
    """Take the fields of these names out of a message, which is looked into through the messages of these names.

    The strings of one tensor may come to `room`.
    """
    lifter = _Lifter(names, room, _MAX_STEPS + len(data) // 1024)
    message = data if isinstance(data, MessagePieces) else MessagePieces(data)
    try:
        rest = await lifter.rest_of(kind.DESCRIPTOR, message, ())
    except TooLarge:
        raise
    except ValueError:
        raise _malformed(kind) from None
    return Lifted(rest, lifter.contents, lifter.strings, lifter.entries)


class _Lifter:
    def __init__(self, names: Collection[str], room: int, steps: int) -> None:
        self._names = names
        self._room = room
        self._steps_left = steps
        # How many entries each repeated message has had.
        self._counts: dict[FieldPath, int] = {}
        # Of the input that is being read.
        self._entry_size = 0
        self.contents: dict[FieldPath, list[MessagePieces]] = {}
        self.strings: dict[FieldPath, Strings] = {}
        self.entries: dict[FieldPath, int] = {}

    async def rest_of(self, descriptor: Any, message: MessagePieces, path: FieldPath) -> bytearray:
        rest = bytearray()
        while message:
            await self._step()
            number, wire_type, start, end = _head(message.peek(_LONGEST_HEAD))
            field = descriptor.fields_by_number.get(number)
            if field is None or field.name not in self._names or wire_type not in _wire_types(field):
                for view in message.take(end).drain():
                    rest += view
                continue
            place = (*path, field.name)
            if field.name in _STRING_FIELDS:
                await self._take_strings(place, message, number, start, end)
            elif wire_type != _DELIMITED:
                await self._take_numbers(place, message, start)
            else:
                message.skip(start)
                content = message.take(end - start)
                if field.message_type:
                    rest += b"".join(bytes_field(number, await self._rest_within(field, content, place)))
                else:
                    self.contents.setdefault(place, []).append(content)
        return rest

    async def _step(self) -> None:
        self._steps_left -= 1
        if not self._steps_left:
            raise TooLarge("The message has too many fields that hold no tensor's values.")
        if self._steps_left % _STEPS_AT_ONCE == 0:
            await asyncio.sleep(0)

    async def _rest_within(self, field: Any, content: MessagePieces, place: FieldPath) -> bytearray:
        if not field.is_repeated:
            return await self.rest_of(field.message_type, content, place)
        self._entry_size = len(content)
        index = self._counts[place] = self._counts.get(place, -1) + 1
        rest = await self.rest_of(field.message_type, content, (*place, index))
        if field.message_type.GetOptions().map_entry:
            keys = [key for number, key, _ in _fields(memoryview(rest)) if number == 1 and key is not None]
            self.entries[(*place, str(keys[-1], "utf-8") if keys else "")] = index
        return rest

    async def _take_strings(self, place: FieldPath, message: MessagePieces, number: int, start: int, end: int) -> None:
        """The one at the front of the message, and if it is short some that follow it."""
        # A string's tag and length take two bytes or more here, and its length takes four in a tensor.
        if place not in self.strings:
            self.strings[place] = Strings(min(2 * self._entry_size, self._room))
        strings = self.strings[place]
        if end > _RUN:
            message.skip(start)
            content = message.take(end - start)
            strings.add(b"", more=len(content))
            for view in content.drain():
                strings.buffer.add(view)
            return
        used = 0
        for each, string, whole in _whole_fields(message.peek(_RUN)):
            if each != number or string is None:
                break
            strings.add(string)
            used += len(whole)
        await _pass(message, used)

    async def _take_numbers(self, place: FieldPath, message: MessagePieces, start: int) -> None:
        """Some that each have a field of their own, as older encoders write them."""
        window = message.peek(_RUN)
        tag = window[:start]
        packed = bytearray()
        used = 0
        for _, _, whole in _whole_fields(window):
            if whole[:start] != tag:
                break
            packed += whole[start:]
            used += len(whole)
        content = MessagePieces()
        content.add(packed)
        self.contents.setdefault(place, []).append(content.finish())
        await _pass(message, used)


def _wire_types(field: Any) -> tuple[int, ...]:
    """With any other, it counts as an unknown field."""
    if field.type in (field.TYPE_MESSAGE, field.TYPE_BYTES):
        return (_DELIMITED,)
    return _DELIMITED, {field.TYPE_FLOAT: _FIXED_32, field.TYPE_DOUBLE: _FIXED_64}.get(field.type, _VARINT)


async def _pass(message: MessagePieces, used: int) -> None:
    """A run of fields that have been read. There is none if the first is cut short."""
    if not used:
        raise ValueError
    message.skip(used)
    if used > _RUN // 64:
        await asyncio.sleep(0)


async def read_values(gateway: Gateway, name: str, dtype: str, contents: Sequence[MessagePieces], room: int) -> Buffer:
    """A tensor's bytes from a field of numbers that was lifted. They may come to `room`."""
    are_floats = dtype in ("float32", "float64")
    if are_floats and any(len(content) % ITEM_SIZES[dtype] for content in contents):
        raise InvalidInput(f"The values of input {name!r} are cut short.")
    if are_floats and len(contents) == 1:
        return contents[0].joined()
    size = sum(map(len, contents))
    most = min(size if are_floats else size * ITEM_SIZES[dtype], room)
    data = TensorBuffer(most)
    for content in contents:
        for piece in content.drain() if are_floats else _whole_varints(content):
            packed = piece if are_floats else await gateway.convert(len(piece) // 4, read_varints, name, dtype, piece)
            if data.size + len(packed) > most:
                raise TooLarge(
                    f"With input {name!r} the tensors pass the limit. Send fewer rows, or raise max_request."
                )
            data.add(packed)
    # A copy gives up the room that was not needed, which may be nine tenths.
    return data.finish() if data.size >= SHARED_FROM else bytes(data.memory[: data.size])


def _whole_varints(content: MessagePieces) -> Iterator[memoryview]:
    while content:
        ahead = content.peek(_PIECE + _LONGEST_VARINT)
        end = min(_PIECE, len(ahead))
        while end < len(ahead) and ahead[end - 1] >= 0x80:
            end += 1
        yield ahead[:end]
        content.skip(end)


def read_varints(name: str, dtype: str, packed: memoryview) -> bytes:
    """Both protocols hold each type in a field of the same kind, so one's message can read the other's."""
    field = _VARINT_FIELDS.get(dtype, "int_val")
    number = tfserving_pb2.TensorProto.DESCRIPTOR.fields_by_name[field].number
    message = parse(tfserving_pb2.TensorProto, b"".join(bytes_field(number, packed)))
    return values.pack(name, dtype, getattr(message, field))


def effort_of(kind: Any, data: Buffer) -> int:
    """What parsing would cost, in the unit of `effort`. Numbers take a step each; bytes are only copied."""
    if len(data) <= _SMALL_MESSAGE:
        return 0
    try:
        floats, varints = _count_packed_bytes(kind.DESCRIPTOR, memoryview(data))
    except ValueError:
        # Too many fields to look at here, or malformed: assume the worst.
        return INLINE_EFFORT + len(data) // 4
    if varints > MAX_VARINT_BYTES:
        raise TooLarge(
            f"Beside its tensors' values, the message holds more than {MAX_VARINT_BYTES} bytes of whole numbers."
        )
    return floats // 16 + varints // 4


def _count_packed_bytes(descriptor: Any, data: memoryview) -> tuple[int, int]:
    """How many bytes hold floats, and how many hold varints."""
    floats = 0
    varints = 0
    seen = 0
    messages = [(descriptor, data)]
    while messages:
        descriptor, data = messages.pop()
        for number, content, _ in _fields(data):
            seen += 1
            if seen > _MAX_FIELDS:
                raise ValueError
            field = descriptor.fields_by_number.get(number)
            if not content or field is None:
                continue
            if field.message_type:
                messages.append((field.message_type, content))
            elif field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
                floats += len(content)
            elif field.type not in (field.TYPE_BYTES, field.TYPE_STRING):
                varints += len(content)
    return floats, varints


def _fields(message: memoryview) -> Iterator[_Field]:
    """Raises ValueError where it is malformed. Most tags and lengths are one byte, and are read without a call."""
    total = len(message)
    end = 0
    while end < total:
        at = end
        tag = message[at]
        tag, start = (tag, at + 1) if tag < 0x80 else _read_varint(message, at)
        wire_type = tag & 7
        if wire_type == _DELIMITED and start < total:
            size = message[start]
            size, start = (size, start + 1) if size < 0x80 else _read_varint(message, start)
            end = start + size
        elif wire_type == _VARINT:
            _, end = _read_varint(message, start)
        elif wire_type in _FIXED_SIZES:
            end = start + _FIXED_SIZES[wire_type]
        else:
            raise ValueError
        if end > total:
            raise ValueError
        yield tag >> 3, message[start:end] if wire_type == _DELIMITED else None, message[at:end]


def _whole_fields(start: memoryview) -> Iterator[_Field]:
    with suppress(ValueError):
        yield from _fields(start)


def _head(data: memoryview) -> tuple[int, int, int, int]:
    """The first field's number and wire type, and where its value starts and ends. That may be beyond `data`."""
    tag, start = _read_varint(data, 0)
    wire_type = tag & 7
    if wire_type == _DELIMITED:
        size, start = _read_varint(data, start)
    elif wire_type == _VARINT:
        size = _read_varint(data, start)[1] - start
    elif wire_type in _FIXED_SIZES:
        size = _FIXED_SIZES[wire_type]
    else:
        raise ValueError
    return tag >> 3, wire_type, start, start + size


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    shift = 0
    for byte in data[at : at + _LONGEST_VARINT]:
        value |= (byte & 0x7F) << shift
        at += 1
        if byte < 0x80:
            return value, at
        shift += 7
    raise ValueError


def _write_varint(value: int) -> bytes:
    written = bytearray()
    while value >= 0x80:
        written.append(value & 0x7F | 0x80)
        value >>= 7
    written.append(value)
    return bytes(written)
