"""Reads a JSON body as it arrives, so that neither its text nor its values as Python objects are ever held whole.

As text a float32 takes up to 20 bytes, and as a Python object 32. So in a long body, each run of items in a tensor's
list is parsed as soon as it is here, and kept as a `values.Block` of packed bytes. What remains is an `Outline`: the
text around those runs. It is parsed like any short body, and has the blocks in the place of their items.

- A run is packed only if it is valid JSON and regular. Any other stays in the text, so an error is found and worded by
  the same code, whatever the length of the body.
- A tensor's type may be named after its values. So a block holds them in the smallest type that loses nothing, and
  `JsonBody.join` converts them at the end.
- `pack_piece` keeps no state, so the offload process never waits for a slow caller.
"""

import json
import re
import secrets
from collections.abc import AsyncIterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec

from agent.errors import InvalidInput, TooLarge
from agent.frontends import effort, values
from agent.frontends.gateway import Gateway, Share
from agent.frontends.values import Block, Part, Rows
from agent.host import usage
from model_contracts.tensors import ITEM_SIZES, MAX_RANK, STRING, Buffer, Tensor

# A body of up to this many bytes is parsed whole, and a longer one in pieces of about this size.
PIECE = 1 << 18
# A shorter run takes less memory as text.
_LEAST_RUN = 256
# Enough for the most tensors that a request may have. A piece that takes more steps is not made of tensors.
_MOST_STEPS = 20_000
# Below this, a run of the greatest rank is still within the limit on depth.
_DEEPEST_RUN = values.MAX_JSON_DEPTH - MAX_RANK - 2
_TRIM_BYTES = 1 << 20
_ONE_BRACKET = bytes.maketrans(b"{}]", b"[[[")
_COMMA = re.compile(rb"[ \t\r\n]*,")

# The lists and objects that are open at some point in the text: None for a list, and for an object its current key.
Place = tuple[str | None, ...]


class PackedRun(NamedTuple):
    # Where it was in the outline's text, and how long.
    at: int
    length: int
    items: Block | Rows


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


class JsonBody:
    """One request's JSON. `tensors_at` are the places at or under which its protocol has tensors."""

    def __init__(self, gateway: Gateway, share: Share, tensors_at: Sequence[Place]) -> None:
        self._gateway = gateway
        self._share = share
        self._tensors_at = list(tensors_at)
        # Of the text so far.
        self.size = 0
        self._place: Place | None = ()
        self._unread = bytearray()
        self._text = bytearray()
        self._runs: list[PackedRun] = []
        self._blocks: list[bytes] = []

    async def read(self, pieces: AsyncIterator[Buffer]) -> Outline:
        wanted = PIECE
        async for piece in pieces:
            self.size += len(piece)
            effort.check_json_size(self.size)
            self._unread += piece
            if self._place is not None and len(self._unread) > wanted:
                await self._pack()
                # A long string must be here whole. Doubling keeps it from being scanned again for each piece.
                wanted = max(PIECE, 2 * len(self._unread))
        if self._place is not None and self.size > PIECE:
            await self._pack()
        self._unread[:0] = self._text
        self._text = bytearray()
        return Outline(memoryview(self._unread), self._runs)

    async def _pack(self) -> None:
        assert self._place is not None
        reading = effort.of_json(memoryview(self._unread))
        arguments = (self._unread, self._place, self._tensors_at, len(self._blocks))
        packed = await self._gateway.convert(reading, pack_piece, *arguments)
        # The text has been counted, but numbers of one digit can take more when they are packed.
        self._share.add(max(sum(map(len, packed.blocks)) - packed.used, 0))
        self._runs += [run._replace(at=len(self._text) + run.at) for run in packed.runs]
        self._text += packed.text
        self._blocks += packed.blocks
        self._place = packed.place
        self._unread = self._unread[packed.used :]

    async def join(self, tensors: dict[str, TensorParts]) -> dict[str, Tensor]:
        if self._blocks:
            # A short text can stand for large tensors.
            size = sum(self._size_of(part, each.dtype) for each in tensors.values() for part in each.parts)
            limit = self._gateway.max_request
            if size > limit:
                raise TooLarge(f"The tensors pass {limit} bytes. Send fewer rows at once, or raise max_request.")
        joined = {}
        for name, (dtype, shape, parts) in tensors.items():
            if len(parts) == 1 and not isinstance(parts[0], Block):
                joined[name] = Tensor(dtype, shape, parts[0])
            else:
                joined[name] = Tensor(dtype, shape, await self._join_parts(name[:100], dtype, parts))
        self._blocks.clear()
        return joined

    def _size_of(self, part: Part, dtype: str) -> int:
        if not isinstance(part, Block):
            return len(part)
        return len(self._blocks[part.number]) if dtype == STRING else part.count * ITEM_SIZES[dtype]

    async def _join_parts(self, name: str, dtype: str, parts: list[Part]) -> bytearray:
        """The blocks are given up as the tensor grows, so that the two are never both whole."""
        data = bytearray()
        freed = 0
        for part in parts:
            if not isinstance(part, Block):
                data += part
                continue
            held = self._blocks[part.number]
            self._blocks[part.number] = b""
            if part.dtype == dtype:
                data += held
            else:
                data += await self._gateway.convert(part.count, values.repack, name, part.dtype, dtype, held)
            freed += len(held)
            if freed > _TRIM_BYTES:
                usage.trim_heap()
                freed = 0
        return data


def pack_piece(text: bytearray, place: Place, tensors_at: list[Place], first_block: int) -> PackedPiece:
    """Pack the runs in `text`, which starts at `place`. Its blocks are numbered from `first_block`."""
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
            is_tensor = len(here) <= _DEEPEST_RUN and any(here[: len(at)] == at for at in tensors_at)
            is_long = end - start >= _LEAST_RUN
            items = _pack_run(text[start:end], packed.blocks, first_block) if is_tensor and is_long else None
            if items:
                packed.text += text[packed.used : start]
                packed.runs.append(PackedRun(len(packed.text), end - start, items))
                packed.used = end
            if scan.should_wait():
                break
        if not scan.pass_bracket():
            break
    else:
        return packed
    packed.text += text[packed.used : scan.at]
    packed.used = scan.at
    packed.place = tuple(scan.place)
    return packed


def _pack_run(text: Buffer, blocks: list[bytes], first_block: int) -> Block | Rows | None:
    """Adds its bytes to `blocks`."""

    def as_block(items: list[Any]) -> Block:
        shape, flat = values.flatten("", items)
        if not flat:
            raise ValueError
        dtype = values.smallest_type(flat)
        made.append(values.from_json("", dtype, flat))
        return Block(dtype, shape, first_block + len(blocks) + len(made) - 1)

    made: list[bytes] = []
    run: Block | Rows
    try:
        items = json.loads(f"[{str(text, 'utf-8')}]")
        if not items or not values.is_named(items[0]):
            run = as_block(items)
        elif all(values.is_named(row) and row.keys() == items[0].keys() for row in items):
            run = Rows(len(items), {key: as_block([row[key] for row in items]) for key in items[0]})
        else:
            return None
    except (InvalidInput, ValueError, RecursionError):
        return None
    blocks += made
    return run


class _Scan:
    """Follows the brackets of a piece of JSON, without a step in Python for each. It checks nothing."""

    def __init__(self, text: bytearray, place: Place) -> None:
        self._text = text
        self.place = list(place)
        self.at = 0
        self._bare = _without_strings(bytes(text))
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
        return not is_at_end and len(self._bare) - self.at - self._bare.count(0, self.at) <= PIECE // 2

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
