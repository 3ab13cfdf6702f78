"""Reads and writes gRPC messages without holding up the event loop.

Protobuf's runtime parses and serializes every message. Four pieces of the wire format are handled here all the same,
because the runtime has no way to do them cheaply:

- `effort_of` looks at a message's tags and lengths before it is parsed. The runtime can only parse it whole, with no
  bound on time or memory: 16 MiB of empty fields take it 1.4 s and 700 MB. The look gives up on those after 5 ms, and
  takes 2 microseconds for a raw tensor of any size.
- `lift` takes the values of tensors out of a large message before it is parsed. The runtime would copy them in and
  out again, and hold each small whole number in four bytes or more.
- `take_out` does the same for the top of any short message, so that the rest can be known again by its bytes.
- `bytes_field` appends a tensor to a serialized reply with one copy. Through the runtime, 6 MB take 11 ms and not 0.2.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TypeVar, cast

from google.protobuf.message import DecodeError

from agent.errors import InvalidInput, TooLarge
from agent.frontends import values
from agent.frontends.gateway import Gateway
from agent.frontends.offload import INLINE_EFFORT
from agent.protos import tfserving_pb2
from model_contracts.tensors import ITEM_SIZES, STRING, Buffer

# In one message. A byte can stand for eight, and protobuf's parser dies if memory runs out.
MAX_VARINT_BYTES = 64 << 20
_SMALL_MESSAGE = 1 << 15
_MAX_FIELDS = 2048
# What `take_out` looks at, and what it leaves.
_FEW_FIELDS = 256
_SHORT_REST = 1 << 12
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
# For each field that was lifted, the content of each of its occurrences.
Lifted = dict[FieldPath, list[memoryview]]


class _Field(NamedTuple):
    number: int
    # None unless it is length-delimited.
    content: memoryview | None
    # With its tag.
    whole: memoryview


def parse(kind: type[_Message], data: Buffer) -> _Message:
    generated: Any = kind
    try:
        return cast(_Message, generated.FromString(data))
    except DecodeError:
        raise InvalidInput(f"The message is not a valid {kind.__name__}.") from None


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


def whole_fields(start: Buffer) -> Buffer:
    """Of a message that may be cut short."""
    size = 0
    with suppress(ValueError):
        for field in islice(_fields(memoryview(start)), _MAX_FIELDS):
            size += len(field.whole)
    return memoryview(start)[:size]


def take_out(data: Buffer, taken: Mapping[int, list[memoryview]]) -> bytes | None:
    """The message without the fields of these numbers, whose contents are added to the lists as views.

    None unless what is left is short, and all fields are length-delimited with numbers below 16. Every usual request
    comes through here, so it calls no other function of ours.
    """
    message = memoryview(data)
    total = len(message)
    rest = b""
    end = 0
    for _ in range(_FEW_FIELDS):
        at = end
        if at >= total - 1:
            return rest if at == total else None
        tag = message[at]
        if tag & 0x87 != _DELIMITED:
            return None
        start = at + 2
        byte = message[at + 1]
        size = byte & 0x7F
        shift = 7
        while byte >= 0x80:
            if start == total or shift > 28:
                return None
            byte = message[start]
            size |= (byte & 0x7F) << shift
            start += 1
            shift += 7
        end = start + size
        if tag >> 3 in taken:
            taken[tag >> 3].append(message[start:end])
        elif len(rest) + size > _SHORT_REST:
            return None
        else:
            rest += message[at:end]
    return None


def lift(kind: Any, data: Buffer, names: Collection[str]) -> tuple[Buffer, Lifted]:
    """The message without the fields of these names, and those as views of `data`.

    Nothing is taken from a message that is small, malformed or made of very many fields.
    """
    if len(data) > _SMALL_MESSAGE:
        lifter = _Lifter(names)
        with suppress(ValueError):
            return b"".join(lifter.rest_of(kind.DESCRIPTOR, memoryview(data), ())), lifter.lifted
    return data, {}


class _Lifter:
    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._seen = 0
        # How many entries each repeated message has had, and how often each key of a map has come.
        self._counts: dict[FieldPath, int] = {}
        self.lifted: Lifted = {}

    def rest_of(self, descriptor: Any, data: memoryview, path: FieldPath) -> list[Buffer]:
        rest: list[Buffer] = []
        for number, content, whole in _fields(data):
            self._seen += 1
            field = descriptor.fields_by_number.get(number)
            is_wanted = field is not None and field.name in self._names
            # Numbers that are not packed may lie between those that are.
            if self._seen > _MAX_FIELDS or (is_wanted and content is None):
                raise ValueError
            if content is None or field is None or not (is_wanted or field.message_type):
                rest.append(whole)
            elif is_wanted:
                self.lifted.setdefault((*path, field.name), []).append(content)
            else:
                rest += bytes_field(
                    number, *self.rest_of(field.message_type, content, self._into(path, field, content))
                )
        return rest

    def _into(self, path: FieldPath, field: Any, content: memoryview) -> FieldPath:
        path = (*path, field.name)
        if field.message_type.GetOptions().map_entry:
            keys = [each.content for each in islice(_fields(content), _MAX_FIELDS) if each.number == 1]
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
    """A tensor's bytes from a typed field that was lifted. They may come to `room`."""
    if dtype == STRING:
        return b"".join(part for content in contents for part in (len(content).to_bytes(4, "little"), content))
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
    while message:
        tag, data = _read_varint(message)
        number, wire_type = divmod(tag, 8)
        size = 0
        if wire_type == _DELIMITED:
            size, data = _read_varint(data)
        elif wire_type == _VARINT:
            _, data = _read_varint(data)
        elif wire_type in _FIXED_SIZES:
            size = _FIXED_SIZES[wire_type]
        else:
            raise ValueError
        if size > len(data):
            raise ValueError
        end = len(message) - len(data) + size
        yield _Field(number, data[:size] if wire_type == _DELIMITED else None, message[:end])
        message = message[end:]


def _read_varint(data: memoryview) -> tuple[int, memoryview]:
    """Its value, and what follows it."""
    value = 0
    for at, byte in enumerate(data[:_LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * at
        if byte < 0x80:
            return value, data[at + 1 :]
    raise ValueError


def _write_varint(value: int) -> bytes:
    written = bytearray()
    while value >= 0x80:
        written.append(value & 0x7F | 0x80)
        value >>= 7
    written.append(value)
    return bytes(written)
