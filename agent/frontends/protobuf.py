"""Reads and writes gRPC messages without holding up the event loop.

Protobuf's runtime parses and serializes every message. Four pieces of the wire format are handled here all the same,
because the runtime has no way to do them cheaply:

- `effort_of` looks at a message's tags and lengths before it is parsed. The runtime can only parse it whole, with no
  bound on time or memory: 16 MiB of empty fields take it 1.4 s and 700 MB. The look gives up on those after 5 ms, and
  takes 2 microseconds for a raw tensor of any size.
- `lift` takes the values of tensors out of a large message before it is parsed. The runtime would copy them in and
  out again, and hold each small whole number in four bytes or more, and each string as an object.
- `take_out` does the same at the top of a message of any size, so that the rest can be known again by its bytes.
- `bytes_field` and `strings_field` append a tensor to a serialized reply with one copy.
  Through the runtime, 6 MB take 11 ms and not 0.2.
"""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TypeVar, cast

from google.protobuf.message import DecodeError

from agent.errors import InvalidInput, TooLarge
from agent.frontends import values
from agent.frontends.gateway import Gateway
from agent.frontends.offload import INLINE_EFFORT
from agent.host import usage
from agent.ipc.tensor_buffer import TensorBuffer
from agent.protos import tfserving_pb2
from model_contracts.tensors import ITEM_SIZES, Buffer, Tensor, unpack_strings

# In one message. A byte can stand for eight, and protobuf's parser dies if memory runs out.
MAX_VARINT_BYTES = 64 << 20
_SMALL_MESSAGE = 1 << 15
_MAX_FIELDS = 2048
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
_VARINT_FIELDS = {"bool": "bool_val", "int64": "int64_val", "uint32": "uint32_val", "uint64": "uint64_val"}
# Protobuf's wire types, and the sizes of those that have a fixed one.
_VARINT = 0
_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}

_Message = TypeVar("_Message")

# The way to a field from the top of a message: the names of fields, each followed by its index or key if it has one.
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

    def add(self, string: Buffer, prefix: Buffer = b"") -> None:
        size = len(prefix) + len(string)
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
    # For each field, the content of each of its occurrences, as views of the message.
    contents: dict[FieldPath, list[memoryview]]
    # The fields that hold a tensor's strings.
    strings: dict[FieldPath, Strings]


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


def bytes_field(number: int, *content: Buffer) -> list[Buffer]:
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


def whole_fields(start: Buffer) -> Buffer:
    """Of a message that may be cut short."""
    size = 0
    with suppress(ValueError):
        for _, _, whole in islice(_fields(memoryview(start)), _MAX_FIELDS):
            size += len(whole)
    return memoryview(start)[:size]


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


async def lift(kind: Any, data: Buffer, names: Collection[str], room: int) -> Lifted | None:
    """Take the fields of these names out of a message. The strings of one tensor may come to `room`.

    Nothing is taken from a message that is small, malformed or made of very many other fields.
    """
    if len(data) > _SMALL_MESSAGE:
        lifter = _Lifter(names, room)
        with suppress(ValueError):
            rest = await lifter.rest_of(kind.DESCRIPTOR, memoryview(data), ())
            if lifter.contents or lifter.strings:
                return Lifted(b"".join(rest), lifter.contents, lifter.strings)
    return None


class _Lifter:
    def __init__(self, names: Collection[str], room: int) -> None:
        self._names = names
        self._room = room
        self._seen = 0
        # How many entries each repeated message has had, and how often each key of a map has come.
        self._counts: dict[FieldPath, int] = {}
        self.contents: dict[FieldPath, list[memoryview]] = {}
        self.strings: dict[FieldPath, Strings] = {}

    async def rest_of(self, descriptor: Any, data: memoryview, path: FieldPath) -> list[Buffer]:
        rest: list[Buffer] = []
        strings = None
        strings_number = None
        for number, content, whole in _fields(data):
            if strings and number == strings_number and content is not None:
                strings.add(content)
                if strings.count % _STRINGS_AT_ONCE == 0:
                    await asyncio.sleep(0)
                continue
            self._seen += 1
            field = descriptor.fields_by_number.get(number)
            is_wanted = field is not None and field.name in self._names
            # Numbers that are not packed may lie between those that are.
            if self._seen > _MAX_FIELDS or (is_wanted and content is None):
                raise ValueError
            if content is None or field is None or not (is_wanted or field.message_type):
                rest.append(whole)
            elif is_wanted and field.name in _STRING_FIELDS:
                if (*path, field.name) in self.strings:
                    raise ValueError
                # A string's tag and length take two bytes or more here, and its length takes four in a tensor.
                strings = self.strings[(*path, field.name)] = Strings(min(2 * len(data), self._room))
                strings_number = number
                strings.add(content)
            elif is_wanted:
                self.contents.setdefault((*path, field.name), []).append(content)
            else:
                inner = await self.rest_of(field.message_type, content, self._into(path, field, content))
                rest += bytes_field(number, *inner)
        return rest

    def _into(self, path: FieldPath, field: Any, content: memoryview) -> FieldPath:
        path = (*path, field.name)
        if field.message_type.GetOptions().map_entry:
            keys = [key for number, key, _ in islice(_fields(content), _MAX_FIELDS) if number == 1]
            if len(keys) != 1 or keys[0] is None:
                raise ValueError
            path = (*path, str(keys[0], "utf-8"))
            if self._count(path):
                raise ValueError
            return path
        return (*path, self._count(path)) if field.is_repeated else path

    def _count(self, path: FieldPath) -> int:
        """How often it has been asked for before."""
        self._counts[path] = self._counts.get(path, -1) + 1
        return self._counts[path]


async def read_values(gateway: Gateway, name: str, dtype: str, contents: Sequence[memoryview], room: int) -> Buffer:
    """A tensor's bytes from a field of numbers that was lifted. They may come to `room`."""
    if dtype in ("float32", "float64"):
        if any(len(content) % ITEM_SIZES[dtype] for content in contents):
            raise InvalidInput(f"The values of input {name!r} are cut short.")
        return contents[0] if len(contents) == 1 else b"".join(contents)
    data = bytearray()
    for content in contents:
        for piece in _whole_varints(content):
            data += await gateway.convert(len(piece) // 4, read_varints, name, dtype, piece)
            if len(data) > room:
                raise TooLarge(
                    f"With input {name!r} the tensors pass the limit. Send fewer rows, or raise max_request."
                )
    return data


def _whole_varints(content: memoryview) -> Iterator[memoryview]:
    while content:
        end = _PIECE
        while end < min(len(content), _PIECE + _LONGEST_VARINT) and content[end - 1] >= 0x80:
            end += 1
        yield content[:end]
        content = content[end:]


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
            f"The typed fields hold more than {MAX_VARINT_BYTES} bytes of whole numbers. "
            "Send them in tensor_content or raw_input_contents."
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
