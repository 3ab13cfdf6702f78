"""The body of a REST classify or regress call, made into serialized tf.train.Examples.

In a long body, each run of examples is serialized as it arrives. An example that is itself long has its long features
packed as any tensor is, and those are put into protobuf's framing at the end.
"""

from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import msgspec

from agent.errors import InvalidInput, TooLarge
from agent.frontends import effort, json_reader, values
from agent.frontends.gateway import Gateway, Share
from agent.frontends.json_reader import JsonBody, Outline, PackedPiece, Place
from agent.frontends.protobuf import bytes_field
from agent.frontends.tfserving import calls
from agent.frontends.tfserving.examples import check_count
from agent.frontends.values import Block, LongString, Part, Rows
from agent.host import usage
from agent.ipc.tensor_buffer import TensorBuffer
from agent.protos import example_pb2
from model_contracts.tensors import STRING, Buffer, Tensor, pack_strings, unpack_strings

_EXAMPLES = ("examples",)
_TENSORS_AT: list[Place] = [_EXAMPLES, ("context",)]
# Putting a value into an Example takes this many times as long as parsing it.
_COST = 10
# In a Feature, the field that holds each type's list. Every other field on the way to a value is the first.
_LIST_FIELDS = {STRING: 1, "float32": 2, "int64": 3}
_TRIM_BYTES = 1 << 20


class Example(msgspec.Struct, tag=True):
    serialized: bytes
    # Features that are not in that yet: the type and parts of each.
    long: dict[str, tuple[str, list[Part]]]


class Run(msgspec.Struct, tag=True):
    """Consecutive examples, serialized, as a tensor of strings holds them."""

    count: int
    part: bytes | Block


class ExamplesBody(NamedTuple):
    signature_name: str | None
    context: Example
    examples: list[Run | Example]


async def read(gateway: Gateway, share: Share, pieces: AsyncIterator[bytes]) -> tuple[str | None, Tensor]:
    """The signature's name, and the examples, each with the features of the context."""
    body = JsonBody(gateway, share, _TENSORS_AT, pack=pack_examples, cost=_COST)
    outline = await body.read(pieces)
    call = await gateway.convert(_COST * effort.of_json(outline.text), read_outline, outline)
    count = sum(each.count if isinstance(each, Run) else 1 for each in call.examples)
    context = b"".join(await _serialize_long(gateway, body, call.context, gateway.max_request))
    check_count(count, len(context), gateway.max_request)
    data = await _join(gateway, body, context, call.examples)
    if len(data) > _TRIM_BYTES:
        usage.trim_heap()
    return call.signature_name, Tensor(STRING, (count,), data)


async def _join(gateway: Gateway, body: JsonBody, context: bytes, examples: list[Run | Example]) -> memoryview:
    """Joining serialized messages merges them, and the later feature wins."""
    parts: list[Buffer] = []
    room = gateway.max_request
    for each in examples:
        made: list[Buffer]
        if isinstance(each, Run):
            packed = await body.take("examples", STRING, [each.part])
            made = [await gateway.convert(4 * each.count, with_context, packed, context) if context else packed]
        else:
            example = [context, *await _serialize_long(gateway, body, each, room)]
            made = [sum(map(len, example)).to_bytes(4, "little"), *example]
        room = _room_after(room, sum(map(len, made)))
        parts += made
    data = TensorBuffer(gateway.max_request - room)
    for part in parts:
        data.add(part)
    return data.finish()


def _room_after(room: int, size: int) -> int:
    """A short text can stand for large examples."""
    if size > room:
        raise TooLarge("The examples are too large. Send fewer at once, or raise max_request.")
    return room - size


def with_context(examples: memoryview, context: bytes) -> bytes:
    parts = []
    for example in unpack_strings(examples):
        parts += [(len(context) + len(example)).to_bytes(4, "little"), context, example]
    return b"".join(parts)


async def _serialize_long(gateway: Gateway, body: JsonBody, example: Example, room: int) -> list[Buffer]:
    serialized: list[Buffer] = [example.serialized]
    for name, (dtype, parts) in example.long.items():
        listed: list[Buffer] = []
        for part in parts:
            packed = await body.take(name[:100], dtype, [part])
            if isinstance(part, LongString):
                listed += bytes_field(1, packed[4:])
            elif dtype == "float32":
                listed.append(packed)
            else:
                listed.append(await gateway.convert(len(packed) // 4, serialize_values, dtype, packed))
            room = _room_after(room, len(listed[-1]))
        feature = bytes_field(_LIST_FIELDS[dtype], *(listed if dtype == STRING else bytes_field(1, *listed)))
        entry = [*bytes_field(1, name.encode()), *bytes_field(2, *feature)]
        serialized += bytes_field(1, *bytes_field(1, *entry))
    return serialized


def serialize_values(dtype: str, packed: memoryview) -> bytes:
    """Strings as fields. Whole numbers as the content of one, since TensorFlow reads no more than one."""
    items = values.unpack(dtype, packed)
    if dtype == STRING:
        return bytes(example_pb2.BytesList(value=items).SerializeToString())
    field = bytes(example_pb2.Int64List(value=items).SerializeToString())
    end_of_length = next(at for at in range(1, len(field)) if field[at] < 0x80)
    return field[end_of_length + 1 :]


def pack_examples(text: bytearray, place: Place, tensors_at: list[Place], first_block: int) -> PackedPiece:
    return json_reader.pack_with(_pack_items, text, place, tensors_at, first_block)


def _pack_items(place: Place, items: list[Any], number: int) -> tuple[Block | Rows, list[bytes]]:
    if place != _EXAMPLES:
        return json_reader.pack_items(place, items, number)
    return Block(STRING, (len(items),), number), [pack_strings(_read_example(row).serialized for row in items)]


def read_outline(outline: Outline) -> ExamplesBody:
    document = outline.load()
    rows = document.get("examples")
    if not isinstance(rows, list):
        raise InvalidInput('The body must have "examples": a list of objects, each with its features.')
    context = _read_example(document.get("context", {}))
    examples: list[Run | Example] = []
    short: list[bytes] = []
    for row in rows:
        each = Run(row.count, row) if isinstance(row, Block) else _read_example(row)
        if isinstance(each, Example) and not each.long:
            short.append(each.serialized)
        else:
            examples += [Run(len(short), pack_strings(short)), each]
            short = []
    examples.append(Run(len(short), pack_strings(short)))
    return ExamplesBody(calls.signature_name(document), context, examples)


def _read_example(features: Any) -> Example:
    if not isinstance(features, dict):
        raise InvalidInput("Each example, and the context, must be an object of features.")
    example = example_pb2.Example()
    long = {}
    for key, given in features.items():
        name = calls.without_surrogates(key)
        dtype, parts = _read_feature(name[:100], given if isinstance(given, list) else [given])
        if not parts:
            # It has no kind, so it suits a feature of any.
            example.features.feature[name].SetInParent()
        elif len(parts) == 1 and isinstance(parts[0], bytes):
            feature = example.features.feature[name]
            listed = {STRING: feature.bytes_list, "float32": feature.float_list, "int64": feature.int64_list}[dtype]
            listed.value.extend(values.unpack(dtype, parts[0]))
        else:
            long[name] = dtype, parts
    return Example(bytes(example.SerializeToString()), long)


def _read_feature(name: str, items: list[Any]) -> tuple[str, list[Part]]:
    kinds = set(map(type, items))
    if Block in kinds:
        # A block of lists is refused as one list would be.
        items = [[] if isinstance(item, Block) and len(item.shape) > 1 else item for item in items]
        kinds.update(type(values.example_of(item.dtype)) for item in items if isinstance(item, Block))
    if kinds & {str, dict, LongString}:
        dtype = STRING
    elif float in kinds:
        dtype = "float32"
    else:
        dtype = "int64"
        if bool in kinds:
            items = [_as_number(item) for item in items]
    return dtype, values.to_parts(name, dtype, items)


def _as_number(item: Any) -> Any:
    if isinstance(item, Block) and item.dtype == "bool":
        return Block("uint8", item.shape, item.number)
    return int(item) if isinstance(item, bool) else item
