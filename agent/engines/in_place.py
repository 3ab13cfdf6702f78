"""Lets LiteRT read a large input where it lies, such as in a caller's shared memory.

LiteRT calls this a custom allocation, but its wheel does not export the function that sets one. That function only
stores an address and a kind of storage in the tensor, so we do the same, through the C structs that delegates see.
`compiled/litert.h` declares them too, and LiteRT's version is pinned for both. These hold:

- The memory may be read-only, and its owner may change it in mid-run. So an input is lent only if every operator that
  takes it is known to leave it alone, and to work out no address or size from its values.
- Kernels want aligned memory, and read a little past its end. An array that does not allow both is copied first.
- The address is set before every run, and cleared before every resize. So one that has gone stale is never followed.
"""

from __future__ import annotations

import ctypes
import math
import weakref
from ctypes import POINTER, c_int, c_int32, c_int64, c_void_p
from typing import TYPE_CHECKING, Any

import numpy as np

from model_contracts import tflite

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_ALIGNMENT = 64
_OVERREAD = 64
# The smallest that any system has.
_PAGE = 4096
# Wider integers may be indices or sizes.
_DTYPES = ("float16", "float32", "int8", "uint8")
# By their numbers in LiteRT's schema. Left out are those that sort, count, branch or keep what they are given.
_READERS = {
    "ADD": 0, "AVERAGE_POOL_2D": 1, "CONCATENATION": 2, "CONV_2D": 3, "DEPTHWISE_CONV_2D": 4, "DEQUANTIZE": 6,
    "FULLY_CONNECTED": 9, "LOGISTIC": 14, "MAX_POOL_2D": 17, "MUL": 18, "RELU": 19, "RELU6": 21, "RESHAPE": 22,
    "RESIZE_BILINEAR": 23, "SPACE_TO_DEPTH": 26, "TANH": 28, "PAD": 34, "GATHER": 36, "SPACE_TO_BATCH_ND": 38,
    "TRANSPOSE": 39, "MEAN": 40, "SUB": 41, "DIV": 42, "SQUEEZE": 43, "STRIDED_SLICE": 45, "SPLIT": 49, "CAST": 53,
    "MAXIMUM": 55, "MINIMUM": 57, "LESS": 58, "NEG": 59, "PADV2": 60, "GREATER": 61, "GREATER_EQUAL": 62,
    "LESS_EQUAL": 63, "SLICE": 65, "EXPAND_DIMS": 70, "EQUAL": 71, "NOT_EQUAL": 72, "SUM": 74, "SHAPE": 77,
    "REDUCE_MAX": 82, "PACK": 83, "UNPACK": 88, "REDUCE_MIN": 89, "SQUARE": 92, "RESIZE_NEAREST_NEIGHBOR": 97,
    "SQUARED_DIFFERENCE": 99, "MIRROR_PAD": 100, "ABS": 101, "SPLIT_V": 102, "REVERSE_V2": 105, "QUANTIZE": 114,
    "BATCH_MATMUL": 126, "CONV_3D": 132,
}  # fmt: skip
# Of TfLiteAllocationType.
_ARENA = 2
_CUSTOM = 6
_ALLOWS_DYNAMIC_TENSORS = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("values", c_void_p),
        ("shape", c_void_p),
        ("unused", c_int32 * 2),
        ("storage", c_int),
        ("rest", c_void_p * 9),
    )


class _Context(ctypes.Structure):
    # LiteRT moves its tensors when it adds some, so `tensors` is read afresh each time.
    _fields_ = (("unused", c_void_p * 2), ("tensors", POINTER(_Tensor)))


_Claim = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)


class _Delegate(ctypes.Structure):
    _fields_ = (
        ("state", c_void_p),
        ("claim", _Claim),
        ("unused", c_void_p * 3),
        ("flags", c_int64),
        ("spare", c_void_p * 16),
    )


class ContextFinder:
    """A delegate that takes no operator. It only notes where the subgraphs of its one interpreter are."""

    def __init__(self) -> None:
        # In the order of the subgraphs. LiteRT offers them again whenever it applies its delegates again.
        contexts: dict[int, None] = {}
        self._contexts = contexts

        def claim(context: int, _delegate: int) -> int:
            contexts[context] = None
            return 0

        self._delegate = _Delegate(claim=_Claim(claim), flags=_ALLOWS_DYNAMIC_TENSORS)

    def _get_native_delegate_pointer(self) -> int:
        """`Interpreter` calls this."""
        return ctypes.addressof(self._delegate)

    def lend(self, native: Any, model: bytes, subgraph: int, index: int) -> LentInput | None:
        """None if the tensor with this index may not be lent. Call it before the tensors are allocated."""
        dtype = np.dtype(native.TensorType(index, subgraph))
        # LiteRT may pass over a subgraph, and then their order says nothing.
        if dtype.name not in _DTYPES or len(self._contexts) != native.NumSubgraphs():
            return None
        context = _Context.from_address(list(self._contexts)[subgraph])
        if context.tensors[index].storage != _ARENA:
            return None
        if not tflite.readers(memoryview(model), subgraph, index) <= set(_READERS.values()):
            return None
        return LentInput(context, index, dtype)


class LentInput:
    """One input of one interpreter, which must outlive this."""

    def __init__(self, context: _Context, index: int, dtype: np.dtype[Any]) -> None:
        self._context = context
        self._index = index
        self._dtype = dtype
        self.set_lent(False)

    def set_lent(self, is_lent: bool) -> None:
        """Whether `point_at` gives it its memory, or LiteRT does. Its size must be set after this."""
        tensor = self._context.tensors[self._index]
        tensor.storage = _CUSTOM if is_lent else _ARENA
        tensor.values = None
        # The latest array that could be read in place. A repeated request brings the same one.
        self._known: weakref.ref[Array] | None = None
        self._address = 0
        self._copy: Array | None = None

    def point_at(self, array: Array) -> None:
        """For the next run, during which the array must stay alive. It has the tensor's shape."""
        if self._known is None or self._known() is not array:
            self._take(array)
        self._context.tensors[self._index].values = self._address

    def _take(self, array: Array) -> None:
        if array.dtype == self._dtype and _can_be_read_in_place(array):
            self._known = weakref.ref(array)
            self._address = _address_of(array)
            return
        self._known = None
        if self._copy is None:
            self._copy = lendable(array.shape, self._dtype)
        np.copyto(self._copy, array, casting="no")
        self._address = _address_of(self._copy)


def lendable(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A new array that can be read in place, as one from a lane can."""
    room = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT + _OVERREAD, np.uint8)
    return np.ndarray(shape, dtype, room, -_address_of(room) % _ALIGNMENT)


def _can_be_read_in_place(array: Array) -> bool:
    start = _address_of(array)
    if start % _ALIGNMENT or not array.flags.c_contiguous:
        return False
    end = start + array.nbytes
    return -end % _PAGE >= _OVERREAD or _end_of_memory(array) - end >= _OVERREAD


def _end_of_memory(array: Array) -> int:
    """Where the memory ends of which this is a view, as far as can be told."""
    while isinstance(array.base, np.ndarray) and array.base.flags.c_contiguous:
        array = array.base
    owner: Any = array.base
    if isinstance(owner, memoryview):
        whole = memoryview(owner.obj)
        if whole.c_contiguous:
            array = np.frombuffer(whole, np.uint8)
    return _address_of(array) + array.nbytes


def _address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address
