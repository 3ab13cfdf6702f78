"""Reads a JSON body as it arrives, so that neither its text nor its values as Python objects are ever held whole.

As text a float32 takes up to 20 bytes, and as a Python object 32. So in a long body, each run of items in a tensor's
list is parsed as soon as it is here, and kept as a `values.Block` of packed bytes. What remains is an `Outline`: the
text around those runs. It is parsed like any short body, and has the blocks in the place of their items.

- A run is packed only if it is valid JSON and regular. Any other stays in the text, so an error is found and worded by
  the same code, whatever the length of the body.
- A tensor's type may be named after its values. So a block holds them in the smallest type that loses nothing, and
  `JsonBody.join` converts them at the end. For float16 that would be four times the tensor, so fractions that may be
  for float16 are held in the widest type that they can still turn out to have.
- A long string in a tensor is taken out of the text too, as a `values.LongString`.
- `pack_piece` keeps no state, so the offload process never waits for a slow caller.
"""

import asyncio
import binascii
import re
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec

from agent.errors import InvalidInput, TooLarge
from agent.frontends import effort, values
from agent.frontends.gateway import Gateway, Share
from agent.frontends.json_strings import StringReader
from agent.frontends.values import Block, LongString, Part, Rows
from agent.host import usage
from agent.ipc.tensor_buffer import TensorBuffer
from agent.media import base64
from model_contracts.tensors import ITEM_SIZES, MAX_RANK, STRING, Buffer, Signature, Tensor, TensorSpec

# A body of up to this many bytes is parsed whole, and a longer one in pieces of about this size.
PIECE = 1 << 17
# A shorter run takes less memory as text.
_LEAST_RUN = 256
# Enough for the most tensors that a request may have. A piece that takes more steps is not made of tensors.
_MOST_STEPS = 20_000
# Below this, a run of the greatest rank is still within the limit on depth.
_DEEPEST_RUN = values.MAX_JSON_DEPTH - MAX_RANK - 2
_TRIM_BYTES = 1 << 20
# A longer outline takes too long to be loaded again for each piece.
_SHORT_OUTLINE = 1 << 14
_ONE_BRACKET = bytes.maketrans(b"{}]", b"[[[")
_COMMA = re.compile(rb"[ \t\r\n]*,")

# The lists and objects that are open at some point in the text: None for a list, and for an object its current key.
Place = tuple[str | None, ...]


class PackedRun(NamedTuple):
    # Where it was in the outline's text, and how long.
    at: int
    length: int
    items: Block | Rows | LongString


class Outline(NamedTuple):
    text: memoryview
    runs: list[PackedRun] = []  # noqa: RUF012

    def load(self) -> dict[str, Any]:
        if not self.runs:
            return values.load_object(self.text)
        # The caller cannot guess it, and so cannot write a run of its own.
        key = secrets.token_hex(8)
        text = bytearray()
        # Where each run's stand-in ends in `text`, and how many bytes have been left out by then.
        shifts = [(0, 0)]
        start = 0
        for number, run in enumerate(self.runs):
            stand_in = b'{"%b":%d}' % (key.encode(), number)
            text += self.text[start : run.at]
            text += stand_in
            shifts.append((len(text), shifts[-1][1] + run.length - len(stand_in)))
            start = run.at
        text += self.text[start:]
        return values.load_object(text, lambda found: self.runs[found[key]].items if key in found else found, shifts)

    def flatten(self, name: str, nested: Any) -> tuple[tuple[int, ...], list[Any]]:
        return values.flatten(name, nested, has_blocks=bool(self.runs))

    def to_parts(self, name: str, dtype: str, flat: list[Any]) -> list[Part]:
        return values.to_parts(name, dtype, flat) if self.runs else [values.from_json(name, dtype, flat)]


class TensorParts(NamedTuple):
    """A tensor, some of whose values may still be in a body's blocks."""

    dtype: str
    shape: tuple[int, ...]
    parts: list[Part]


class PackedPiece(msgspec.Struct):
    # How much of the text is dealt with.
    used: int
    # At the end of that. None if the text is not worth following any further.
    place: Place | None
    text: bytearray = msgspec.field(default_factory=bytearray)
    runs: list[PackedRun] = []
    blocks: list[bytes] = []
    # What follows is the opening quote of a long string in a tensor.
    at_string: bool = False


class JsonBody:
    """One request's JSON. `tensors_at` are the places at or under which its protocol has tensors.

    `find_float16` is given the document so far. It picks out values, each with what `widest_beside_float16` says of it.
    A protocol may have a `pack` of its own in the place of `pack_piece`, which takes `cost` times as long.
    """

    def __init__(
        self,
        gateway: Gateway,
        share: Share,
        tensors_at: Sequence[Place],
        find_float16: Callable[[dict[str, Any]], Iterable[tuple[Any, str | None]]] | None = None,
        *,
        pack: Callable[[bytearray, Place, list[Place], int], PackedPiece] | None = None,
        cost: int = 1,
    ) -> None:
        self._gateway = gateway
        self._share = share
        self._tensors_at = list(tensors_at)
        self._find_float16 = find_float16
        self._pack_piece = pack or pack_piece
        self._cost = cost
        # Of the text so far.
        self.size = 0
        self._place: Place | None = ()
        self._unread = bytearray()
        self._text = bytearray()
        self._runs: list[PackedRun] = []
        self._blocks: list[bytes] = []
        # By number, the blocks that have been converted to a narrower type: that, and their roundings.
        self._narrowed: dict[int, tuple[str, bytes]] = {}
        # Each long string, in pieces.
        self._strings: list[list[bytes]] = []
        # The one that is arriving.
        self._string: StringReader | None = None
        self._freed = 0

    async def read(self, pieces: AsyncIterator[Buffer]) -> Outline:
        wanted = PIECE
        async for piece in pieces:
            self.size += len(piece)
            effort.check_json_size(self.size)
            self._unread += piece
            if self._string:
                self._read_string()
            elif self._place is not None and len(self._unread) > wanted:
                await self._pack()
                # Doubling keeps what cannot be packed yet from being scanned again for each piece.
                wanted = max(PIECE, 2 * len(self._unread))
        if self._place is not None and self.size > PIECE and not self._string:
            await self._pack()
        if self._string:
            raise InvalidInput("The body is not valid JSON: it ends within a string.")
        self._unread[:0] = self._text
        self._text = bytearray()
        return Outline(memoryview(self._unread), self._runs)

    async def _pack(self) -> None:
        assert self._place is not None
        reading = self._cost * effort.of_json(memoryview(self._unread))
        first_block = len(self._blocks)
        arguments = (self._unread, self._place, self._tensors_at, first_block)
        packed = await self._gateway.convert(reading, self._pack_piece, *arguments)
        # The text has been counted, but numbers of one digit can take more when they are packed.
        self._share.add(max(sum(map(len, packed.blocks)) - packed.used, 0))
        self._runs += [run._replace(at=len(self._text) + run.at) for run in packed.runs]
        self._text += packed.text
        self._blocks += packed.blocks
        self._place = packed.place
        self._unread = self._unread[packed.used + packed.at_string :]
        if packed.at_string:
            self._string = StringReader()
            self._runs.append(PackedRun(len(self._text), 1, LongString(len(self._strings))))
            self._strings.append(self._string.pieces)
            self._read_string()
        elif any(map(_has_fractions, packed.runs)):
            await self._narrow_fractions(first_block)

    def _read_string(self) -> None:
        assert self._string
        used = self._string.feed(self._unread)
        self._unread = self._unread[used:]
        self._runs[-1] = self._runs[-1]._replace(length=self._runs[-1].length + used)
        if self._string.has_ended:
            self._string = None

    async def _narrow_fractions(self, first_block: int) -> None:
        if not self._find_float16 or not self._place or len(self._text) > _SHORT_OUTLINE:
            return
        closed = self._text + b"".join(b"]" if key is None else b"}" for key in reversed(self._place))
        # Any mistake is found again at the end, and explained then.
        with suppress(InvalidInput):
            document = Outline(memoryview(closed), self._runs).load()
            for nested, widest in self._find_float16(document):
                for block in _blocks_in(nested):
                    if widest and block.number >= first_block:
                        await self._narrow(block, widest)

    async def _narrow(self, block: Block, dtype: str) -> None:
        if block.dtype.startswith("float") and block.dtype != dtype:
            held = self._blocks[block.number]
            narrowed, roundings = await self._gateway.convert(block.count, values.narrow, block.dtype, dtype, held)
            self._blocks[block.number] = narrowed
            self._narrowed[block.number] = dtype, roundings

    async def join(self, tensors: dict[str, TensorParts]) -> dict[str, Tensor]:
        if self._blocks:
            # A short text can stand for large tensors.
            size = sum(self._size_of(each.dtype, each.parts) for each in tensors.values())
            limit = self._gateway.max_request
            if size > limit:
                raise TooLarge(f"The tensors pass {limit} bytes. Send fewer rows at once, or raise max_request.")
        joined = {}
        for name, (dtype, shape, parts) in tensors.items():
            if len(parts) == 1 and isinstance(parts[0], bytes):
                joined[name] = Tensor(dtype, shape, parts[0])
            else:
                joined[name] = Tensor(dtype, shape, await self.take(name[:100], dtype, parts))
        self._blocks.clear()
        self._strings.clear()
        return joined

    async def take(self, name: str, dtype: str, parts: list[Part]) -> memoryview:
        """The parts joined, as a tensor of that type holds them."""
        data = TensorBuffer(self._size_of(dtype, parts))
        for part in parts:
            await self._move(name, dtype, part, data)
        return data.finish()

    def _size_of(self, dtype: str, parts: list[Part]) -> int:
        """At most, since base64 is counted as text."""
        size = 0
        for part in parts:
            if isinstance(part, Block):
                size += len(self._blocks[part.number]) if dtype == STRING else part.count * ITEM_SIZES[dtype]
            elif isinstance(part, LongString):
                size += 4 + sum(map(len, self._strings[part.number]))
            else:
                size += len(part)
        return size

    async def _move(self, name: str, dtype: str, part: Part, data: TensorBuffer) -> None:
        """What is held is given up as `data` fills, so that the two are never both whole."""
        if isinstance(part, bytes):
            data.add(part)
        elif isinstance(part, LongString):
            await self._move_string(name, part, data)
        else:
            held = self._blocks[part.number]
            self._blocks[part.number] = b""
            held_as, roundings = self._narrowed.get(part.number, (part.dtype, b""))
            if held_as == dtype:
                data.add(held)
            elif held_as == part.dtype:
                data.add(await self._gateway.convert(part.count, values.repack, name, held_as, dtype, held))
            elif dtype == "float16":
                data.add(await self._gateway.convert(part.count, values.as_float16, name, held, roundings))
            else:
                raise InvalidInput(f"Input {name!r} is {dtype}, but had to be {held_as} when it began to arrive.")
            await self._note_freed(len(held))

    async def _move_string(self, name: str, string: LongString, data: TensorBuffer) -> None:
        held = self._strings[string.number]
        held.reverse()
        text = (held.pop() for _ in range(len(held)))
        start = data.size
        data.add(bytes(4))
        try:
            for piece in base64.decode_pieces(text) if string.is_base64 else text:
                data.add(piece)
                await self._note_freed(len(piece))
        except binascii.Error:
            raise values.not_base64(name, string.index) from None
        data.memory[start : start + 4] = (data.size - start - 4).to_bytes(4, "little")

    async def _note_freed(self, size: int) -> None:
        self._freed += size
        if self._freed > _TRIM_BYTES:
            self._freed = 0
            usage.trim_heap()
            await asyncio.sleep(0)


def live_signatures(gateway: Gateway, model: str) -> Sequence[Signature]:
    slot = gateway.plane.slots.get(model)
    return slot.live.build.signatures if slot and slot.live else ()


def widest_beside_float16(candidates: Iterable[TensorSpec]) -> str | None:
    """What fractions for one of these inputs can be held as, if that may be a float16 one. None if as they are."""
    dtypes = {spec.dtype or "float32" for spec in candidates}
    if "float16" not in dtypes or "float64" in dtypes:
        return None
    return "float32" if "float32" in dtypes else "float16"


def _has_fractions(run: PackedRun) -> bool:
    return any(block.dtype.startswith("float") for block in _blocks_in(run.items))


def _blocks_in(value: Any) -> Iterator[Block]:
    if isinstance(value, Block):
        yield value
    elif isinstance(value, list | Rows):
        for item in value if isinstance(value, list) else value.columns.values():
            yield from _blocks_in(item)


def pack_piece(text: bytearray, place: Place, tensors_at: list[Place], first_block: int) -> PackedPiece:
    """Pack the runs in `text`, which starts at `place`. Its blocks are numbered from `first_block`."""
    return pack_with(pack_items, text, place, tensors_at, first_block)


def pack_with(
    pack: Callable[[Place, list[Any], int], tuple[Block | Rows, list[bytes]]],
    text: bytearray,
    place: Place,
    tensors_at: list[Place],
    first_block: int,
) -> PackedPiece:
    """`pack` is like `pack_items`."""

    def is_tensor(here: Place) -> bool:
        return len(here) <= _DEEPEST_RUN and any(here[: len(at)] == at for at in tensors_at)

    packed = PackedPiece(0, None)
    try:
        scan = _Scan(text, place)
    except ValueError:
        # It closes more than it opens, or is nested far too deeply.
        return packed
    for _ in range(_MOST_STEPS):
        here = tuple(scan.place)
        if here[-1:] == (None,) and not any(len(here) < len(at) and at[: len(here)] == here for at in tensors_at):
            start, end = scan.skip_items()
            if is_tensor(here) and end - start >= _LEAST_RUN:
                with suppress(InvalidInput, ValueError, RecursionError):
                    if items := values.load(b"[" + text[start:end] + b"]"):
                        run, blocks = pack(here[:-1], items, first_block + len(packed.blocks))
                        packed.blocks += blocks
                        packed.text += text[packed.used : start]
                        packed.runs.append(PackedRun(len(packed.text), end - start, run))
                        packed.used = end
            if scan.should_wait():
                break
        if not scan.pass_bracket():
            break
    else:
        return packed
    string_place = scan.place_of_long_string()
    packed.at_string = string_place is not None and is_tensor(string_place)
    end = scan.end if packed.at_string else scan.at
    packed.text += text[packed.used : end]
    packed.used = end
    packed.place = tuple(scan.place)
    return packed


def pack_items(place: Place, items: list[Any], number: int) -> tuple[Block | Rows, list[bytes]]:
    """What stands for some items of the list at `place`, and its blocks, from `number` on. Raises if it cannot."""

    def as_block(items: list[Any]) -> Block:
        shape, flat = values.flatten("", items)
        if not flat:
            raise ValueError
        dtype = values.smallest_type(flat)
        blocks.append(values.from_json("", dtype, flat))
        return Block(dtype, shape, number + len(blocks) - 1)

    blocks: list[bytes] = []
    if not values.is_named(items[0]):
        return as_block(items), blocks
    if not all(values.is_named(row) and row.keys() == items[0].keys() for row in items):
        raise ValueError
    return Rows(len(items), {key: as_block([row[key] for row in items]) for key in items[0]}), blocks


class _Scan:
    """Follows the brackets of a piece of JSON, without a step in Python for each. It checks nothing."""

    def __init__(self, text: bytearray, place: Place) -> None:
        self._text = text
        self.place = list(place)
        self.at = 0
        self._bare = _without_strings(bytes(text))
        # Where a string begins that does not end, or else the end of the text.
        self.end = len(self._bare)
        self._ends_in_long_string = len(text) - self.end > PIECE // 2
        # A stretch is what lies between two brackets. We are in the one with this index.
        self._stretch = 0
        self._lengths = list(accumulate(map(len, self._bare.translate(_ONE_BRACKET).split(b"[")), initial=0))
        self._depths = bytes(accumulate(values.depth_steps(self._bare), initial=len(place)))

    def _start_of(self, stretch: int) -> int:
        return self._lengths[stretch] + stretch

    def _end_of(self, stretch: int) -> int:
        return self._lengths[stretch + 1] + stretch

    def skip_items(self) -> tuple[int, int]:
        """Pass all the whole items of the list that we are in, and say where their text starts and ends."""
        comma = _COMMA.match(self._text, self.at)
        start = comma.end() if comma else self.at
        depth = len(self.place)
        outside = self._depths.find(depth - 1, self._stretch)
        if outside >= 0:
            self._stretch = outside - 1
            self.at = self._end_of(self._stretch)
            return start, self.at
        stretch = len(self._depths)
        while (stretch := self._depths.rfind(depth, self._stretch, stretch)) >= 0:
            last_comma = self._bare.rfind(b",", max(start, self._start_of(stretch)), self._end_of(stretch))
            if last_comma >= 0:
                self._stretch = stretch
                self.at = last_comma
                return start, last_comma
        return start, start

    def should_wait(self) -> bool:
        """Whether the list's next item, which is not whole, may be short enough to be taken whole later."""
        is_at_end = self._bare.startswith((b"]", b"}"), self.at)
        is_short = self.end - self.at - self._bare.count(0, self.at) <= PIECE // 2
        return is_short and not is_at_end and not self._ends_in_long_string

    def place_of_long_string(self) -> Place | None:
        """If the text ends within one that is a value, and every bracket before it has been passed."""
        if not self._ends_in_long_string or not self.place:
            return None
        if self.place[-1] is None:
            return tuple(self.place)
        is_value = self._bare[self.at :].rstrip().endswith(b":")
        return (*self.place[:-1], self._key_before(self.end)) if is_value else None

    def pass_bracket(self) -> bool:
        """False if there is none left."""
        if self._stretch + 1 == len(self._depths):
            return False
        bracket = self._end_of(self._stretch)
        if self._bare[bracket] in b"]}":
            self.place.pop()
        else:
            if self.place and self.place[-1] is not None:
                self.place[-1] = self._key_before(bracket)
            self.place.append(None if self._bare[bracket] in b"[" else "")
        self._stretch += 1
        self.at = bracket + 1
        return True

    def _key_before(self, bracket: int) -> str:
        end = self._bare.rfind(b'"', self.at, bracket)
        start = self._bare.rfind(b'"', self.at, max(end, 0)) + 1
        return self._text[start : min(end, start + 100)].decode(errors="replace") if start else ""


def _without_strings(text: bytes) -> bytes:
    """With zeros between each pair of quotes. It ends where a string begins that does not end."""
    parts = text.replace(b"\\\\", b"__").replace(b'\\"', b"__").split(b'"')
    if len(parts) % 2 == 0:
        parts.pop()
    parts[1::2] = map(bytes, map(len, parts[1::2]))
    return b'"'.join(parts)
