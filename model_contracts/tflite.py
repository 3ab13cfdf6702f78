"""Reads the operators of a .tflite file with no ML runtime.

The file is a FlatBuffer, whose tables keep each field under a number. Those below are from LiteRT's schema.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

_MODEL_CODES = 1
_MODEL_SUBGRAPHS = 2
_MODEL_BUFFERS = 4
_CODE_AS_BYTE = 0
_CODE = 3
_SUBGRAPH_TENSORS = 0
_SUBGRAPH_OUTPUTS = 2
_SUBGRAPH_OPERATORS = 3
_OPERATOR_CODE = 0
_OPERATOR_INPUTS = 1
_OPERATOR_OUTPUTS = 2
_OPERATOR_OPTIONS = 4
_TENSOR_SHAPE = 0
_TENSOR_TYPE = 1
_TENSOR_BUFFER = 2
_TENSOR_SIGNATURE = 7
_BUFFER_DATA = 0
_BUFFER_OFFSET = 1
_BUFFER_SIZE = 2
_DTYPES = {0: "float32", 2: "int32", 4: "int64", 9: "int8"}


class FlatTable(NamedTuple):
    data: memoryview
    at: int

    def number(self, field: int, kind: str) -> int:
        """`kind` is a format of `struct`. A field that is left out is 0."""
        at = self._place(field)
        return self._read(at, kind) if at else 0

    def numbers(self, field: int, kind: str = "i") -> tuple[Any, ...]:
        start, count = self.vector(field)
        return struct.unpack_from(f"<{count}{kind}", self.data, start)

    def text(self, field: int) -> str:
        start, count = self.vector(field)
        return str(self.data[start : start + count], "utf-8")

    def table(self, field: int) -> "FlatTable | None":
        at = self._place(field)
        return FlatTable(self.data, self._follow(at)) if at else None

    def tables(self, field: int) -> list["FlatTable"]:
        start, count = self.vector(field)
        return [FlatTable(self.data, self._follow(start + 4 * index)) for index in range(count)]

    def vector(self, field: int) -> tuple[int, int]:
        """Where its elements start, and how many there are."""
        at = self._place(field)
        if not at:
            return 0, 0
        start = self._follow(at)
        return start + 4, self._read(start, "I")

    def _place(self, field: int) -> int | None:
        vtable = self.at - self._read(self.at, "i")
        slot = 4 + 2 * field
        offset = self._read(vtable + slot, "H") if slot < self._read(vtable, "H") else 0
        return self.at + offset if offset else None

    def _follow(self, at: int) -> int:
        return at + self._read(at, "I")

    def _read(self, at: int, kind: str) -> int:
        return int(struct.unpack_from(f"<{kind}", self.data, at)[0])


class TfliteTensor(NamedTuple):
    # Its subgraph's number, and its own there.
    id: tuple[int, int]
    # With -1 for each size that depends on the request.
    shape: tuple[int, ...]
    # None for the types that nothing here asks about.
    dtype: str | None
    # Empty unless it is a constant.
    value: memoryview


class Operator(NamedTuple):
    subgraph: int
    # One of the schema's `BuiltinOperator`.
    code: int
    inputs: list[TfliteTensor]
    outputs: list[TfliteTensor]
    options: FlatTable | None


def buffers(data: memoryview) -> list[tuple[int, int]]:
    """Where each constant starts, and its size."""
    return [_extent(buffer) for buffer in root(data).tables(_MODEL_BUFFERS)]


def _extent(buffer: FlatTable) -> tuple[int, int]:
    """A large model keeps its constants after the FlatBuffer, which ends at 2 GB."""
    size = buffer.number(_BUFFER_SIZE, "Q")
    return (buffer.number(_BUFFER_OFFSET, "Q"), size) if size else buffer.vector(_BUFFER_DATA)


def operators(data: memoryview) -> Iterator[Operator]:
    """Of every subgraph, so also those in loops and branches."""
    model = root(data)
    codes = _codes(model)
    # Buffer 0 stands for no value, and a file with no constants need not list it.
    values = [data[start : start + size] for start, size in buffers(data) or [(0, 0)]]
    for number, subgraph in enumerate(model.tables(_MODEL_SUBGRAPHS)):
        tensors = [
            _tensor((number, index), tensor, values) for index, tensor in enumerate(subgraph.tables(_SUBGRAPH_TENSORS))
        ]
        for operator in subgraph.tables(_SUBGRAPH_OPERATORS):
            yield Operator(
                number,
                codes[operator.number(_OPERATOR_CODE, "I")],
                # An optional input that is left out is -1.
                [tensors[index] for index in operator.numbers(_OPERATOR_INPUTS) if index >= 0],
                [tensors[index] for index in operator.numbers(_OPERATOR_OUTPUTS)],
                operator.table(_OPERATOR_OPTIONS),
            )


def outputs(data: memoryview) -> list[tuple[int, int]]:
    """The `id` of each tensor that the main graph gives."""
    return [(0, index) for index in root(data).tables(_MODEL_SUBGRAPHS)[0].numbers(_SUBGRAPH_OUTPUTS)]


def readers(data: memoryview, subgraph: int, tensor: int) -> set[int]:
    """The codes of the operators that take this tensor."""
    model = root(data)
    codes = _codes(model)
    return {
        codes[operator.number(_OPERATOR_CODE, "I")]
        for operator in model.tables(_MODEL_SUBGRAPHS)[subgraph].tables(_SUBGRAPH_OPERATORS)
        if tensor in operator.numbers(_OPERATOR_INPUTS)
    }


def _codes(model: FlatTable) -> list[int]:
    # Codes above 127 came later, in a wider field.
    return [max(code.number(_CODE_AS_BYTE, "b"), code.number(_CODE, "i")) for code in model.tables(_MODEL_CODES)]


def root(data: memoryview) -> FlatTable:
    return FlatTable(data, struct.unpack_from("<I", data)[0])


def _tensor(place: tuple[int, int], tensor: FlatTable, values: list[memoryview]) -> TfliteTensor:
    shape = tensor.numbers(_TENSOR_SIGNATURE) or tensor.numbers(_TENSOR_SHAPE)
    dtype = _DTYPES.get(tensor.number(_TENSOR_TYPE, "b"))
    return TfliteTensor(place, shape, dtype, values[tensor.number(_TENSOR_BUFFER, "I")])
