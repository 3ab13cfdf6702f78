"""Converts between Arrow columns and bulk's items and spans, one row of the table to one row of input and answer.

Spark needs the type of the answer column before any row is answered, so `AnswerColumn` works it out from the build.
A cell that cannot be used, or an answer that does not fit that type, puts an error in its own row and ends no job.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from agent.bulk._detections import unpadded
from agent.bulk._readers import MemoryArray, size_of
from agent.bulk._runner import plan_item
from agent.bulk._text_writers import best_labels
from agent.bulk._types import CALL_BYTES, Arrays, BulkTask, Item, Span
from agent.errors import InvalidInput
from model_contracts.build import Build
from model_contracts.detections import detections_in
from model_contracts.tensors import FREE, STRING, TensorSpec, layout_of
from model_contracts.views import Result, View

if TYPE_CHECKING:
    from model_contracts.tensors import Array

# Consecutive rows are stacked into one item, up to this size.
_RUN_BYTES = 16 * CALL_BYTES
# Spark has no unsigned types and no half.
_WIDENED = {
    "uint8": pa.int16(),
    "uint16": pa.int32(),
    "uint32": pa.int64(),
    "uint64": pa.decimal128(20),
    "float16": pa.float32(),
}
_BEST = pa.list_(pa.struct([("label", pa.string()), ("score", pa.float32())]))


def items_of(columns: Sequence[pa.Array], task: BulkTask) -> Iterator[Item]:
    specs = task.signature.inputs
    are_files = len(specs) == 1 and specs[0].image is not None and _is_text(columns[0].type)
    run: list[Arrays] = []
    size = 0
    for index in range(len(columns[0])):
        try:
            row = {spec.name: _cell(column.slice(index, 1), spec) for spec, column in zip(specs, columns, strict=True)}
        except InvalidInput as error:
            yield from _stacked(run, task)
            yield Item("", problem=str(error))
            run = []
            size = 0
            continue
        if are_files:
            data = row[specs[0].name].item()
            yield Item("", size=len(data), data=data)
            continue
        if run and not (task.independent and size < _RUN_BYTES and _batch_key(row, task) == _batch_key(run[0], task)):
            yield from _stacked(run, task)
            run = []
            size = 0
        run.append(row)
        size += sum(map(size_of, row.values()))
    yield from _stacked(run, task)


def _batch_key(row: Arrays, task: BulkTask) -> list[Any]:
    """Rows may share a call if this is the same. A scalar input has one value for the whole call."""
    cells = ((spec, row[spec.name]) for spec in task.signature.inputs)
    return [cell.item() if spec.shape == () == cell.shape else (cell.shape, cell.dtype) for spec, cell in cells]


def _stacked(run: list[Arrays], task: BulkTask) -> Iterator[Item]:
    if not run:
        return
    item = Item("", kind="array")
    item.sources = {
        spec.name: MemoryArray(
            np.stack([row[spec.name] for row in run]) if _has_batch_axis(spec) else run[0][spec.name]
        )
        for spec in task.signature.inputs
    }
    try:
        plan_item(item, task, None, exact=True)
        if item.one_by_one and item.rows != 1:
            raise InvalidInput(f"A cell holds one picture, and not {item.rows}.")
    except InvalidInput as error:
        item.problem = str(error)
    item.rows = len(run)
    yield item


def _has_batch_axis(spec: TensorSpec) -> bool:
    return spec.shape != () and not (spec.image and layout_of(spec).axes == "hwc")


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.string(), pa.large_string())


def _cell(values: pa.Array, spec: TensorSpec) -> Array:
    """One cell as an array. `values` is a slice of one row."""
    shape = []
    while not values.null_count and (pa.types.is_list(values.type) or pa.types.is_large_list(values.type)):
        lengths = np.diff(values.offsets.to_numpy())
        if (lengths != lengths[:1]).any():
            raise InvalidInput(f"The array for input {spec.name!r} is ragged: its lists differ in length.")
        shape.append(int(lengths[0]) if len(lengths) else 0)
        values = values.flatten()
    if values.null_count:
        raise InvalidInput(f"Input {spec.name!r} {'holds a null' if shape else 'is null'}.")
    if _is_text(values.type):
        return np.array(values.cast(pa.large_binary()).to_pylist(), object).reshape(shape)
    values = values.cast(pa.float64()) if pa.types.is_decimal(values.type) else values
    array: Array = values.to_numpy(zero_copy_only=False).reshape(shape)
    if spec.image and array.dtype.kind == "i" and spec.dtype != array.dtype.name:
        # Spark has no unsigned byte.
        if array.size and not 0 <= array.min() <= array.max() <= 255:
            raise InvalidInput(f"Whole numbers for input {spec.name!r} are pixels, and must be from 0 to 255.")
        array = array.astype(np.uint8)
    return _unflattened(array, spec)


def _unflattened(array: Array, spec: TensorSpec) -> Array:
    """Tables often hold an example as one flat list, its only feature as a number, or a gray picture as lines."""
    if spec.shape is None:
        return array
    wanted = spec.shape[1:] if _has_batch_axis(spec) else spec.shape
    if array.ndim <= 1 and array.ndim < len(wanted) and wanted.count(FREE) <= 1:
        with suppress(ValueError):
            return array.reshape(wanted)
    is_gray = spec.image is not None and layout_of(spec).channels == 1
    if is_gray and array.ndim == 2 and array.dtype == np.uint8 and spec.dtype != "uint8":
        return array[..., None]
    if array.ndim + 1 == len(wanted) and wanted[-1] == 1:
        return array[..., None]
    if array.ndim != len(wanted) and not (spec.image and array.ndim == 3):
        raise InvalidInput(f"A cell for input {spec.name!r} must be shaped {list(wanted)}, not {list(array.shape)}.")
    return array


class _OutputField(NamedTuple):
    """One output, as one row of the table holds it."""

    name: str
    leaf: pa.DataType
    rank: int
    # Whether the output has a batch axis. If not, a row holds all that its call gave.
    has_rows: bool

    @property
    def type(self) -> pa.DataType:
        kind = self.leaf
        for _ in range(self.rank):
            kind = pa.list_(kind)
        return kind

    def rows(self, span: Span) -> Array | None:
        """None if the output is not shaped as planned."""
        array = (span.outputs or {})[self.name]
        array = array if self.has_rows else array[None]
        if array.shape[:1] != (span.rows,):
            return None
        if array.ndim == self.rank + 1:
            return array
        return array.reshape(span.rows, -1) if self.rank == 1 else None

    def column(self, array: Array) -> pa.Array:
        flat = array.reshape(-1)
        values = pa.array(flat, pa.binary()) if flat.dtype == object else pa.array(flat)
        values = values.cast(self.leaf, safe=False)
        for axis in range(array.ndim - 1, 0, -1):
            offsets = np.arange(math.prod(array.shape[:axis]) + 1, dtype=np.int32) * array.shape[axis]
            values = pa.ListArray.from_arrays(offsets, values)
        return values


def _plan_field(spec: TensorSpec, task: BulkTask, build: Build) -> _OutputField:
    if spec.shape and any(spec.name in names for names in detections_in(task.signature)):
        leaf = pa.string() if spec.dtype == STRING else pa.from_numpy_dtype(np.dtype(spec.dtype))
        return _OutputField(spec.name, leaf, len(spec.shape) - 1, has_rows=True)
    view = next((view for view in build.views if view.name == task.signature.name), View("", task.signature.name))
    result = next((result for result in view.results if result.name == spec.name), Result(spec.name, of=spec.name))
    # The samples show what a graph's signature leaves open.
    samples = [case.samples for case in build.cases if case.samples.signature == view.of and not view.postprocess]
    seen = [(s.inputs[0].shape, t.shape) for s in samples if s.inputs for t in s.outputs if t.name == result.of]
    shape = spec.shape if spec.shape is not None else seen[0][1] if seen else None
    follows_input = bool(seen) and all(given[:1] == got[:1] != () for given, got in seen)
    starts_with_one = (shape or ())[:1] == (1,)
    looks_batched = spec.name not in task.unbatched and (follows_input or starts_with_one)
    has_rows = task.independent or result.kind != "tensor" or looks_batched
    rank = 1 if shape is None else len(shape) - has_rows
    if task.takes_one_picture and result.kind == "tensor":
        has_rows = True
        rank = 1 if shape is None else len(shape) - starts_with_one
    if spec.dtype == STRING:
        return _OutputField(spec.name, pa.string() if result.kind == "classes" else pa.binary(), rank, has_rows)
    leaf = _WIDENED.get(spec.dtype or "") or pa.from_numpy_dtype(np.dtype(spec.dtype))
    return _OutputField(spec.name, leaf, rank, has_rows)


class AnswerColumn:
    """The struct column that `transform` adds: outputs, top labels, error and version."""

    def __init__(self, task: BulkTask, build: Build, top: int) -> None:
        self._task = task
        self._top = top
        self._fields = [_plan_field(spec, task, build) for spec in task.signature.outputs]
        self._labelled = [f.name for f in self._fields if f.name in task.labels and f.rank <= 1]
        parts = [("outputs", pa.struct([(field.name, field.type) for field in self._fields]))]
        if self._labelled:
            parts.append(("top", pa.struct([(name, _BEST) for name in self._labelled])))
        self.type = pa.struct([*parts, ("error", pa.string()), ("version", pa.int64())])

    def from_spans(self, spans: list[Span]) -> pa.Array:
        return pa.concat_arrays([self._from_span(part) for span in spans for part in unpadded(span, self._task)])

    def _from_span(self, span: Span) -> pa.Array:
        if span.outputs is None:
            return self._failed(span, span.error)
        rows = {}
        for field in self._fields:
            array = field.rows(span)
            if array is None:
                shape = list(span.outputs[field.name].shape)
                return self._failed(span, f"Output {field.name!r} is shaped {shape}, unlike in the model's samples.")
            rows[field.name] = array
        columns = [field.column(rows[field.name]) for field in self._fields]
        parts = [pa.StructArray.from_arrays(columns, [field.name for field in self._fields])]
        if self._labelled:
            best = best_labels(rows, self._task, self._top)
            tops = [pa.array(best.get(name, [None] * span.rows), _BEST) for name in self._labelled]
            parts.append(pa.StructArray.from_arrays(tops, self._labelled))
        parts += pa.nulls(span.rows, pa.string()), pa.array(np.full(span.rows, self._task.version, np.int64))
        return pa.StructArray.from_arrays(parts, fields=list(self.type))

    def _failed(self, span: Span, error: str | None) -> pa.Array:
        return pa.array([{"error": error, "version": self._task.version}] * span.rows, self.type)
