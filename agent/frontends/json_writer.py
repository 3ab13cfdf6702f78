"""Prints a long JSON answer piece by piece as it is sent, so that its text is never held whole.

A protocol lays out its answer as a sequence of `Piece`s: punctuation, and slices of tensors that are yet to be printed.
"""

import asyncio
import binascii
import math
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from agent.frontends import effort, json_strings, values
from agent.frontends.gateway import Gateway
from model_contracts.tensors import STRING, Tensor

# An answer of up to this many values is printed whole, and a longer one in pieces of this size.
PIECE = 1 << 15
# So many bytes of a string take as much memory to print as one value.
_BYTES_PER_VALUE = 8
_LONG_TEXT = 1 << 16


class Column(NamedTuple):
    """An output, or some of its rows."""

    name: str
    tensor: Tensor
    # What to do about bytes that are not text. None: they are all written as base64.
    remedy: str | None

    def nested(self) -> Any:
        flat = values.to_json(self.tensor)
        if self.tensor.dtype == STRING:
            flat = [self._string(data) for data in flat]
        return values.nest(flat, self.tensor.shape)

    def _string(self, data: bytes) -> Any:
        if self.remedy is None:
            return {"b64": binascii.b2a_base64(data, newline=False).decode()}
        return values.as_text(self.name, data, self.remedy)


class Slice(NamedTuple):
    """Consecutive items of a list."""

    columns: list[Column]
    # Whether each is an object with a row of every column, or just a row of the only one.
    named: bool

    def items(self) -> list[Any]:
        if not self.named:
            return list(self.columns[0].nested())
        names = [column.name for column in self.columns]
        rows = zip(*(column.nested() for column in self.columns), strict=True)
        return [dict(zip(names, row, strict=True)) for row in rows]


Piece = bytes | Slice


class LongAnswer:
    """`lay_out` gives the pieces, each time that it is called."""

    def __init__(self, gateway: Gateway, lay_out: Callable[[], Iterable[Piece]]) -> None:
        self._gateway = gateway
        self._lay_out = lay_out

    async def check(self, columns: Iterable[Column]) -> None:
        """Raise what printing would, while the caller can still be told."""
        for column in columns:
            values.check_json_count(column.tensor)
            if column.tensor.dtype == STRING and column.remedy is not None:
                async for _ in LongAnswer(self._gateway, partial(list_of, flat(column))).text():
                    pass

    async def length(self) -> int:
        return sum([len(text) async for text in self.text()])

    async def text(self) -> AsyncIterator[bytes]:
        for piece in self._lay_out():
            if isinstance(piece, Slice):
                writing = effort.of_tensors([column.tensor for column in piece.columns])
                yield await self._gateway.convert(writing, write_slice, piece)
            else:
                yield piece
                if len(piece) > _LONG_TEXT:
                    await asyncio.sleep(0)


def size_of(tensors: Collection[Tensor]) -> int:
    """In the unit of `PIECE`."""
    strings = sum(len(tensor.data) for tensor in tensors if tensor.dtype == STRING)
    return effort.of_tensors(tensors) + strings // _BYTES_PER_VALUE


def rows_in_piece(tensors: Sequence[Tensor]) -> int:
    """On average."""
    return PIECE * tensors[0].shape[0] // max(size_of(tensors), 1)


def write_slice(piece: Slice) -> bytes:
    return values.dump(piece.items())[1:-1]


def flat(column: Column) -> Column:
    tensor = column.tensor
    return column._replace(tensor=Tensor(tensor.dtype, (math.prod(tensor.shape),), tensor.data))


def list_of(column: Column) -> Iterator[Piece]:
    """Nested lists, or a scalar's one value."""
    if column.tensor.shape:
        yield from _rows([column], named=False)
    elif column.tensor.dtype == STRING:
        data = memoryview(column.tensor.data)[4:]
        size = PIECE * _BYTES_PER_VALUE
        if column.remedy is None:
            yield from json_strings.as_base64(data, size)
        else:
            yield from json_strings.as_text(column.name, data, column.remedy, size)
    else:
        yield Slice([flat(column)], named=False)


def object_of(columns: list[Column]) -> Iterator[Piece]:
    for index, column in enumerate(columns):
        yield (b"," if index else b"{") + values.dump(column.name) + b":"
        yield from list_of(column)
    yield b"}"


def rows_of(columns: list[Column]) -> Iterator[Piece]:
    """A list with an object for each row."""
    return _rows(columns, named=True)


def _rows(columns: list[Column], *, named: bool) -> Iterator[Piece]:
    yield b"["
    yield from _items(columns, named=named)
    yield b"]"


def _items(columns: list[Column], *, named: bool) -> Iterator[Piece]:
    tensors = [column.tensor for column in columns]
    fitting = rows_in_piece(tensors)
    slices = zip(*(values.split(tensor, max(fitting, 1)) for tensor in tensors), strict=True)
    for index, rows in enumerate(slices):
        some = [column._replace(tensor=tensor) for column, tensor in zip(columns, rows, strict=True)]
        if index:
            yield b","
        if fitting and size_of(rows) > 2 * PIECE:
            # Some strings here are far longer than the average.
            yield from _items(some, named=named)
        elif fitting:
            yield Slice(some, named)
        elif named:
            yield from object_of([_only_row(column) for column in some])
        else:
            yield from list_of(_only_row(some[0]))


def _only_row(column: Column) -> Column:
    tensor = column.tensor
    return column._replace(tensor=Tensor(tensor.dtype, tensor.shape[1:], tensor.data))
