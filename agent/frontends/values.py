"""Tensors to and from lists of Python values, as JSON and protobuf's typed fields hold them. Needs no numpy."""

import heapq
import json
import math
import re
import struct
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby
from typing import Any

import msgspec

from agent.errors import InvalidInput, TooLarge
from agent.media import base64
from model_contracts.tensors import MAX_RANK, STRING, Buffer, Tensor, bytes_of_first, pack_strings, unpack_strings

MAX_JSON_DEPTH = 64
MAX_JSON_VALUES = 16_000_000
# As Python objects, numbers take many times their packed size.
_PIECE = 1 << 16

NOT_UTF8 = "The body is not valid JSON: it is not UTF-8. Put a file in the JSON as base64."

_STRUCT_CODES = {
    "bool": "?", "int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I",
    "int64": "q", "uint64": "Q", "float16": "e", "float32": "f", "float64": "d",
}  # fmt: skip
_TOWARDS = {1: math.inf, 2: -math.inf}
_TYPE_WORDS = {int: "a whole number", float: "a fraction", bool: "true or false", str: "text", type(None): "null"}
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_JSON_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
# As signed bytes, an opening bracket is +1 and a closing one -1, so that their running sum is the depth.
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_NOT_STRUCTURE = _NOT_BRACKETS.replace(b'"', b"")


class Block(msgspec.Struct, frozen=True, tag=True):
    """In a list, it stands for `shape[0]` items, which `json_reader` has packed and holds under `number`."""

    dtype: str
    shape: tuple[int, ...]
    number: int

    @property
    def count(self) -> int:
        return math.prod(self.shape)


class Rows(msgspec.Struct, frozen=True, tag=True):
    """In a list, it stands for `count` objects with the same keys."""

    count: int
    columns: dict[str, Block]


class LongString(msgspec.Struct, frozen=True, tag=True):
    """It stands for one string, which `json_reader` holds under `number`."""

    number: int
    # These two are known once it is a part of a tensor.
    is_base64: bool = False
    index: int = 0


Part = bytes | Block | LongString


def load(text: Buffer) -> Any:
    """As `json.loads`, which is several times slower, and so is asked only about NaN, Infinity and mistakes."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError):
        return json.loads(str(text, "utf-8-sig"))


def load_object(
    body: Buffer, hook: Callable[[dict[str, Any]], Any] | None = None, shifts: Sequence[tuple[int, int]] = ()
) -> dict[str, Any]:
    """A JSON object, in which NaN and Infinity may stand bare.

    `hook` may replace each object. `shifts` pair offsets in `body` with how much of the caller's text is left out by
    then.
    """
    text = bytes(body)
    try:
        document = json.loads(text.decode("utf-8-sig"), object_hook=hook) if hook else load(text)
        too_deep = _is_too_deep(text)
    except RecursionError:
        too_deep = True
    except UnicodeDecodeError:
        raise InvalidInput(NOT_UTF8) from None
    except ValueError as error:
        problem = str(error)[:200]
        if shifts and isinstance(error, json.JSONDecodeError):
            at = len(error.doc[: error.pos].encode())
            _, left_out = max(shift for shift in shifts if shift[0] <= at)
            problem = f"{error.msg}: byte {at + left_out}"
        raise InvalidInput(f"The body is not valid JSON: {problem}.") from None
    if too_deep:
        raise InvalidInput(f"The JSON is nested more than {MAX_JSON_DEPTH} levels deep.")
    if not isinstance(document, dict):
        raise InvalidInput("The body must be a JSON object.")
    return document


def _is_too_deep(text: bytes) -> bool:
    steps = text.translate(_STEPS, _NOT_STRUCTURE)
    if len(steps) <= MAX_JSON_DEPTH:
        return False
    # Most strings hold no bracket and no quote, and this is much the quicker way to be rid of them.
    steps = steps.replace(b'""', b"")
    if b'"' in steps or b"\\" in text:
        steps = _JSON_STRING.sub(b"", text).translate(_STEPS, _NOT_BRACKETS)
    for _ in range(MAX_JSON_DEPTH):
        # Each round takes away the innermost level.
        steps = steps.replace(b"\x01\xff", b"")
    return bool(steps)


def depth_steps(text: bytes) -> Sequence[int]:
    """1 for each opening bracket, and -1 for each closing one."""
    return array("b", text.translate(_STEPS, _NOT_BRACKETS))


def dump(document: Any) -> bytes:
    return _ENCODER.encode(document).encode()


def is_b64(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == ["b64"]


def is_named(value: Any) -> bool:
    """Whether it holds tensors by name."""
    return isinstance(value, dict | Rows) and not is_b64(value)


def flatten(name: str, nested: Any, *, has_blocks: bool = False) -> tuple[tuple[int, ...], list[Any]]:
    """The shape of nested lists, and their values in order. Looking for blocks takes a step for each value."""
    shape: list[int] = []
    level = [nested]
    while True:
        lengths = set(map(_length, level)) if has_blocks else _lengths(level)
        if lengths <= {None}:
            return tuple(shape), level
        length = lengths.pop()
        if lengths or length is None:
            raise InvalidInput(f"Input {name!r} is ragged: along axis {len(shape)} its lists differ in length.")
        if len(shape) == MAX_RANK:
            raise InvalidInput(f"Input {name!r} has more than {MAX_RANK} axes.")
        shape.append(length)
        level = list(chain.from_iterable(map(_items, level) if has_blocks else level))


def _lengths(level: list[Any]) -> set[int | None]:
    """None is among them if any is not a list."""
    kinds = set(map(type, level))
    return set(map(len, level)) if kinds == {list} else {0 if kind is list else None for kind in kinds}


def _length(value: Any) -> int | None:
    if isinstance(value, Block):
        return value.shape[1] if len(value.shape) > 1 else None
    return sum(map(items_in, value)) if isinstance(value, list) else None


def items_in(item: Any) -> int:
    """How many of a list's items this stands for."""
    if isinstance(item, Block):
        return item.shape[0]
    return item.count if isinstance(item, Rows) else 1


def _items(value: list[Any] | Block) -> list[Any]:
    if isinstance(value, list):
        return value
    rows, length, *rest = value.shape
    return [Block(value.dtype, (rows * length, *rest), value.number)]


def is_string(value: Any) -> bool:
    """Whether it is meant as one."""
    return value.dtype == STRING if isinstance(value, Block) else isinstance(value, str | dict | LongString)


def smallest_type(values: list[Any]) -> str:
    """One that holds these JSON values without loss, and keeps whole numbers apart from fractions. If any does."""
    kinds = set(map(type, values))
    if kinds == {bool}:
        return "bool"
    if kinds == {int}:
        extremes = min(values), max(values)
        for dtype in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64"):
            with suppress(InvalidInput):
                pack("", dtype, extremes)
                return dtype
        return "int64"
    if float not in kinds:
        return STRING
    with suppress(TypeError, OverflowError):
        if array("f", values).tolist() == values:
            return "float32"
    return "float64"


def to_parts(name: str, dtype: str, values: list[Any]) -> list[Part]:
    """Like `from_json`, for values among which there may be blocks and long strings."""
    parts: list[Part] = []
    index = 0
    for are_held, group in groupby(values, _is_held):
        some = list(group)
        if not are_held:
            parts.append(from_json(name, dtype, some, index))
            index += len(some)
            continue
        for held in some:
            # One value of its kind is refused as all of them would be.
            if isinstance(held, Block):
                from_json(name, dtype, [example_of(held.dtype)], index)
                parts.append(held)
                index += held.count
            else:
                is_base64 = is_b64(held)
                from_json(name, dtype, [{"b64": ""} if is_base64 else ""], index)
                parts.append(LongString((held["b64"] if is_base64 else held).number, is_base64, index))
                index += 1
    return parts


def _is_held(value: Any) -> bool:
    if type(value) is dict:
        return is_b64(value) and type(value["b64"]) is LongString
    return type(value) is Block or type(value) is LongString


def example_of(dtype: str) -> Any:
    return 0.5 if dtype.startswith("float") else {STRING: "", "bool": True}.get(dtype, 0)


def repack(name: str, held_as: str, dtype: str, data: bytes) -> bytes:
    return pack(name, dtype, unpack(held_as, data))


def narrow(held_as: str, dtype: str, data: bytes) -> tuple[bytes, bytes]:
    """Fractions in a narrower type. For float32, also what `as_float16` needs in order not to round them twice."""
    exact = unpack(held_as, data)
    narrowed = pack("", dtype, exact)
    if dtype == "float16":
        return narrowed, b""
    # Which way each went, where it came to a value that may lie halfway between two of float16. Few do.
    triples = zip(exact, unpack(dtype, narrowed), unpack("uint32", narrowed), strict=True)
    roundings = bytes(0 if bits & 0xFFF else (value > near) + 2 * (value < near) for value, near, bits in triples)
    return narrowed, zlib.compress(roundings, 1)


def as_float16(name: str, narrowed: bytes, roundings: bytes) -> bytes:
    pairs = zip(unpack("float32", narrowed), zlib.decompress(roundings), strict=True)
    return pack(name, "float16", [math.nextafter(near, _TOWARDS[way]) if way else near for near, way in pairs])


def from_json(name: str, dtype: str, values: list[Any], first_index: int = 0) -> bytes:
    if dtype == STRING:
        return pack_strings(_json_string(name, index, value) for index, value in enumerate(values, first_index))
    suitable = _json_types(dtype)
    wrong = set(map(type, values)) - suitable
    if wrong:
        fix = " Write whole numbers without a decimal point." if wrong == {float} and suitable == {int} else ""
        raise InvalidInput(f"Input {name!r} is {dtype}, but holds {_TYPE_WORDS.get(wrong.pop(), 'an object')}.{fix}")
    return pack(name, dtype, values)


def _json_types(dtype: str) -> set[type]:
    if dtype == "bool":
        return {bool}
    return {int, float} if dtype.startswith("float") else {int}


def _json_string(name: str, index: int, value: Any) -> bytes:
    text = value["b64"] if is_b64(value) else value
    if not isinstance(text, str):
        raise InvalidInput(f'Element {index} of input {name!r} must be a string or {{"b64": "..."}}.')
    data = text.encode(errors="replace")
    if not is_b64(value):
        return data
    decoded = base64.decode(data)
    if decoded is None:
        raise not_base64(name, index)
    return decoded


def not_base64(name: str, index: int) -> InvalidInput:
    return InvalidInput(f"Element {index} of input {name!r} is not valid base64.")


def pack(name: str, dtype: str, values: Sequence[Any]) -> bytes:
    if dtype == STRING:
        return pack_strings(values)
    try:
        pieces = (values[at : at + _PIECE] for at in range(0, len(values), _PIECE))
        return b"".join(struct.pack(f"<{len(piece)}{_STRUCT_CODES[dtype]}", *piece) for piece in pieces)
    except (struct.error, OverflowError):
        raise InvalidInput(f"Input {name!r} holds a number that does not fit in {dtype}.") from None


def unpack(dtype: str, data: Buffer) -> list[Any]:
    if dtype == STRING:
        return list(unpack_strings(data))
    code = _STRUCT_CODES[dtype]
    return list(struct.unpack(f"<{len(data) // struct.calcsize(code)}{code}", data))


def split(tensor: Tensor, rows: int) -> Iterator[Tensor]:
    """Views of so many rows at a time."""
    count, *row = tensor.shape
    rest = memoryview(tensor.data)
    for start in range(0, count, rows):
        shape = (min(rows, count - start), *row)
        size = bytes_of_first(tensor.dtype, math.prod(shape), rest)
        yield Tensor(tensor.dtype, shape, rest[:size])
        rest = rest[size:]


def check_json_count(tensor: Tensor) -> None:
    if math.prod(tensor.shape) > MAX_JSON_VALUES:
        raise TooLarge(f"An output has more than {MAX_JSON_VALUES} values, too many for JSON. Use a binary protocol.")


def to_json(tensor: Tensor) -> list[Any]:
    """Its values, flat. Strings stay bytes, since each protocol writes those in its own way."""
    check_json_count(tensor)
    values = unpack(tensor.dtype, tensor.data)
    return shortened(values) if tensor.dtype in ("float32", "float16") else values


def shortened(values: list[float]) -> list[float]:
    """float32 values with few digits, 0.2 and not 0.20000000298, that still read back exactly."""
    short = [float(f"{value:.6g}") for value in values]
    triples = zip(values, short, array("f", short), strict=True)
    return [brief if read_back == value else float(f"{value:.9g}") for value, brief, read_back in triples]


def nest(values: list[Any], shape: Sequence[int]) -> Any:
    for axis in reversed(range(len(shape))):
        size = shape[axis]
        values = [values[at * size : (at + 1) * size] for at in range(math.prod(shape[:axis]))]
    return values[0]


def best_places(scores: Sequence[float], count: int) -> list[int]:
    """Of equal scores the first wins, and NaN comes last."""
    ranks = [-math.inf if math.isnan(score) else score for score in scores]
    return heapq.nlargest(count, range(len(ranks)), key=ranks.__getitem__)


def as_text(name: str, data: bytes, remedy: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise not_text(name, remedy) from None


def not_text(name: str, remedy: str) -> InvalidInput:
    return InvalidInput(f"Output {name!r} holds bytes that are not text, which JSON cannot. {remedy}")
