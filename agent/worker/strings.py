"""Keeps a request's strings packed, except those that are being run.

Engines take and give strings as Python objects, and make copies of their own. With the 100 bytes that each then takes,
a million short ones would need twenty times their tensor. So where rows are independent they are unpacked a piece at a
time, and the strings that come out are packed again as each piece ends.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from agent.errors import InvalidInput
from agent.host import usage
from agent.ipc.frames import Tensors, size_of
from model_contracts.errors import ContractError
from model_contracts.tensors import STRING, Tensor, bytes_of_first, pack_strings
from model_contracts.views import View

if TYPE_CHECKING:
    from model_contracts.tensors import Array

# What a string takes beyond its text, in Python and in the engine together.
_OVERHEAD = 100
# A piece may take this share of its request's tensors, or this many bytes if that is more.
_PIECE_SHARE = 0.25
_LEAST_PIECE = 1 << 20


def unpacked(name: str, tensor: Tensor, whole: Tensor | None = None) -> Array:
    """`whole` is the request's tensor, if this is a piece of it."""
    try:
        array = tensor.to_array()
    except (ContractError, ValueError):
        shape = list((whole or tensor).shape)
        raise InvalidInput(f"The bytes of input {name!r} do not make {shape} strings.") from None
    if tensor.dtype == STRING and len(tensor.data) > _LEAST_PIECE:
        # TensorFlow crashes if there is no room for its copy. This raises MemoryError instead, and touches no page.
        np.empty(len(tensor.data) + _OVERHEAD * array.size, np.uint8)
    return array


def rows_to_cut(view: View, tensors: Tensors) -> int | None:
    """How many rows the request has, if its strings are too many or too long to be unpacked together."""
    rows = None
    for each in view.inputs:
        for count in tensors[each.name].shape[:1]:
            if count < 2 or rows not in (None, count):
                return None
            rows = count
    return rows if rows and _unpacked_size(view, tensors, rows) > _LEAST_PIECE else None


def _unpacked_size(view: View, tensors: Tensors, rows: int) -> int:
    size = 0
    for tensor in tensors.values():
        if tensor.dtype == STRING:
            size += len(tensor.data) + _OVERHEAD * math.prod(tensor.shape)
    for result in view.results:
        if result.dtype == STRING:
            size += _OVERHEAD * rows * math.prod(max(length, 1) for length in (result.shape or ())[1:])
    return size


def cut(view: View, tensors: Tensors, rows: int) -> Iterator[tuple[slice, Tensors]]:
    """Some rows at a time, as views. A scalar goes with all."""
    most = max(int(_PIECE_SHARE * size_of(tensors)), _LEAST_PIECE)
    usual = max(rows * most // _unpacked_size(view, tensors, rows), 1)
    left = {each.name: tensors[each.name] for each in view.inputs if tensors[each.name].shape}
    start = 0
    while start < rows:
        count = min(usual, rows - start)
        piece = {name: _first_rows(tensor, count) for name, tensor in left.items()}
        # Strings may differ greatly in length.
        while count > 1 and sum(len(each.data) for each in piece.values() if each.dtype == STRING) > most:
            count //= 2
            piece = {name: _first_rows(tensor, count) for name, tensor in left.items()}
        left = {name: _after(tensor, piece[name]) for name, tensor in left.items()}
        yield slice(start, start + count), {**tensors, **piece}
        start += count


def _first_rows(tensor: Tensor, count: int) -> Tensor:
    if count == tensor.shape[0]:
        # With any bytes that are left over, so that those are refused.
        return tensor
    shape = (count, *tensor.shape[1:])
    data = memoryview(tensor.data)
    return Tensor(tensor.dtype, shape, data[: bytes_of_first(tensor.dtype, math.prod(shape), data)])


def _after(tensor: Tensor, first: Tensor) -> Tensor:
    shape = (tensor.shape[0] - first.shape[0], *tensor.shape[1:])
    return Tensor(tensor.dtype, shape, memoryview(tensor.data)[len(first.data) :])


def make_room_for(outputs: Mapping[str, Array | Tensor]) -> None:
    """Before long strings are sent, give back the memory of the copies that the engine and we have made of them."""
    for output in outputs.values():
        if isinstance(output, Tensor) or (
            output.dtype.hasobject and sum(map(sys.getsizeof, output.flat)) > _LEAST_PIECE
        ):
            usage.trim_heap()
            return


class PackedRows:
    """The first rows of a result."""

    def __init__(self) -> None:
        self._count = 0
        # One buffer that grew would leave each of its earlier selves in the heap.
        self._pieces: list[bytes] = []

    def add(self, strings: Array) -> None:
        self._count += len(strings)
        self._pieces.append(pack_strings(strings.flat))

    def followed_by(self, last: Array) -> Tensor:
        self.add(last)
        data = b"".join(self._pieces)
        self._pieces.clear()
        return Tensor(STRING, (self._count, *last.shape[1:]), data)
