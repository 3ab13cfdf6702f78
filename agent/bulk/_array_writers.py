"""Gathers all rows into one array for each output: in a .npy, in a .npz, or in memory."""

from __future__ import annotations

import math
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy

from agent.bulk._outputs import replacing
from agent.bulk._types import Arrays, BulkTask, Span
from agent.errors import FieldmodelError
from model_contracts.detections import NO_CLASS, detections_in
from model_contracts.tensors import STRING, TensorSpec, ends_in_nul

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_BLOCK_BYTES = 4 << 20
_ENTRIES_AT_ONCE = 1 << 18
_LENGTH = struct.Struct("<I")


class _OutputRows:
    """One output's rows. A row that failed keeps its place, and holds NaN, 0 or an empty string."""

    def __init__(self, spec: TensorSpec, store: Callable[[Array], None]) -> None:
        self._name = spec.name
        self._store = store
        self.dtype: np.dtype[Any] = np.dtype(object if spec.dtype == STRING else spec.dtype or "float32")
        self.shape = (0, *(max(size, 0) for size in (spec.shape or ())[1:]))
        # The signature's dtype and shape are a guess until the first answer.
        self._is_known = False
        # Tiling leaves out an output that is not a map of the picture.
        self.is_left_out = False
        # The number of rows in each failed call that has yet to be filled in.
        self._failed_calls: list[int] = []
        # The rows that one call gives, for an output that does not have one for each row of input.
        self._rows_per_call: int | None = None

    def add(self, span: Span) -> None:
        if span.outputs is None:
            self._failed_calls.append(span.rows)
        elif span.rows and self._name not in span.outputs:
            self.is_left_out = True
        elif span.rows:
            given = span.outputs[self._name]
            array = np.atleast_1d(given)
            if given.shape[:1] != (span.rows,):
                self._rows_per_call = len(array)
            if not self._is_known:
                self.dtype = array.dtype
                self.shape = (0, *array.shape[1:])
                self._is_known = True
            if array.shape[1:] != self.shape[1:]:
                raise FieldmodelError(
                    f"Output {self._name!r} is {list(array.shape[1:])} for {span.item.name}, but was "
                    f"{list(self.shape[1:])} before, so they make no one array. Use .jsonl, or a folder of masks."
                )
            self.fill_failed()
            self._put(array)

    def fill_failed(self) -> None:
        blank = {"f": np.nan, "O": b""}.get(self.dtype.kind, 0)
        step = max(_BLOCK_BYTES // max(math.prod(self.shape[1:]) * self.dtype.itemsize, 1), 1)
        missing = (
            sum(self._failed_calls) if self._rows_per_call is None else len(self._failed_calls) * self._rows_per_call
        )
        self._failed_calls = []
        for start in range(0, missing, step):
            self._put(np.broadcast_to(np.array(blank, self.dtype), (min(step, missing - start), *self.shape[1:])))

    def _put(self, array: Array) -> None:
        self.shape = (self.shape[0] + len(array), *self.shape[1:])
        self._store(array)

    def finish(self) -> None:
        self.fill_failed()


class _DetectionRows(_OutputRows):
    """A list for each row. All are padded to the longest of the job, so they wait for its end without padding."""

    def __init__(self, spec: TensorSpec, store: Callable[[Array], None], counts: str, blank: object) -> None:
        super().__init__(spec, store)
        self._counts_name = counts
        self._blank = blank
        self._counts: list[int] = []
        self._entries: list[Array] = []

    def add(self, span: Span) -> None:
        if not span.outputs:
            self._counts += [0] * span.rows
            return
        counts = span.outputs[self._counts_name]
        padded = span.outputs[self._name]
        self._counts += counts.tolist()
        if counts.any():
            self._entries.append(padded[np.arange(padded.shape[1]) < counts[:, None]])

    def finish(self) -> None:
        entry_shape = self.shape[2:]
        entries = np.concatenate([np.empty((0, *entry_shape), self.dtype), *self._entries])
        longest = max(self._counts, default=0)
        self.shape = (0, longest, *entry_shape)
        step = max(_ENTRIES_AT_ONCE // max(longest, 1), 1)
        for start in range(0, len(self._counts), step):
            counts = np.array(self._counts[start : start + step])
            padded = np.full((len(counts), longest, *entry_shape), self._blank, self.dtype)
            padded[np.arange(longest) < counts[:, None]] = entries[: counts.sum()]
            entries = entries[counts.sum() :]
            self._put(padded)


def _rows_of(spec: TensorSpec, task: BulkTask, store: Callable[[Array], None]) -> _OutputRows:
    for names in detections_in(task.signature):
        blanks = {names.boxes: 0, names.scores: 0, names.classes: NO_CLASS, names.labels: b""}
        if spec.name in blanks:
            return _DetectionRows(spec, store, names.counts, blanks[spec.name])
    return _OutputRows(spec, store)


class _NpyWriter:
    """Writes rows as they come, and the header once their number is known."""

    def __init__(self, spec: TensorSpec, task: BulkTask, file: IO[bytes], folder: Path, stack: ExitStack) -> None:
        self.rows = _rows_of(spec, task, self._store)
        self._name = spec.name
        self._file = file
        # Strings are padded to the longest, so they have to wait for it.
        self._strings = stack.enter_context(tempfile.SpooledTemporaryFile(_BLOCK_BYTES, dir=str(folder)))  # noqa: SIM115
        self._longest = 1

    def _store(self, array: Array) -> None:
        if ends_in_nul(array):
            raise FieldmodelError(
                f"Output {self._name!r} has a string that ends in a zero byte, which numpy would drop. Use .jsonl."
            )
        if not self._file.tell():
            self._write_header()
        if array.dtype == object:
            for text in array.flat:
                self._strings.write(_LENGTH.pack(len(text)) + text)
                self._longest = max(self._longest, len(text))
            return
        for block in _blocks(array):
            self._file.write(np.ascontiguousarray(block).data)

    def _write_header(self) -> None:
        """It can be rewritten in place, since numpy pads a header so that the count of rows may grow."""
        dtype = np.dtype(f"S{self._longest}") if self.rows.dtype.hasobject else self.rows.dtype
        self._file.seek(0)
        npy.write_array_header_1_0(self._file, {"descr": dtype.str, "fortran_order": False, "shape": self.rows.shape})

    def finish(self) -> None:
        self.rows.finish()
        self._write_header()
        self._strings.seek(0)
        while length := self._strings.read(_LENGTH.size):
            self._file.write(self._strings.read(_LENGTH.unpack(length)[0]).ljust(self._longest, b"\0"))


def _blocks(array: Array, size: int = _BLOCK_BYTES) -> Iterator[Array]:
    """Its values in order, in parts of about `size` bytes."""
    if array.nbytes <= size:
        yield array
    elif len(array) == 1:
        yield from _blocks(array[0], size)
    else:
        step = max(size // (array.nbytes // len(array)), 1)
        for start in range(0, len(array), step):
            yield from _blocks(array[start : start + step], size)


class _ArraySink:
    def __init__(self, outputs: list[_OutputRows]) -> None:
        self._outputs = outputs

    def add(self, span: Span) -> None:
        for output in self._outputs:
            output.add(span)


@contextmanager
def to_npy(path: Path, task: BulkTask) -> Iterator[_ArraySink]:
    if len(task.signature.outputs) != 1:
        names = ", ".join(spec.name for spec in task.signature.outputs)
        raise FieldmodelError(f"A .npy holds one array, but the model gives {names}. Use .npz.")
    with replacing(path) as file, ExitStack() as stack:
        writer = _NpyWriter(task.signature.outputs[0], task, file, path.parent, stack)
        yield _ArraySink([writer.rows])
        writer.finish()


@contextmanager
def to_npz(path: Path, task: BulkTask) -> Iterator[_ArraySink]:
    with replacing(path) as file, ExitStack() as stack:
        specs = task.signature.outputs
        parts = [stack.enter_context(tempfile.TemporaryFile(dir=path.parent)) for _ in specs]
        writers = [_NpyWriter(spec, task, part, path.parent, stack) for spec, part in zip(specs, parts, strict=True)]
        yield _ArraySink([writer.rows for writer in writers])
        with zipfile.ZipFile(file, "w") as archive:
            for spec, part, writer in zip(specs, parts, writers, strict=True):
                if writer.rows.is_left_out:
                    continue
                writer.finish()
                part.seek(0)
                with part, archive.open(f"{spec.name}.npy", "w", force_zip64=True) as member:
                    shutil.copyfileobj(part, member, _BLOCK_BYTES)


class _MemoryWriter:
    """Grows one array in place, since joining parts at the end would hold everything twice."""

    def __init__(self, spec: TensorSpec, task: BulkTask, expected: int) -> None:
        self.rows = _rows_of(spec, task, self._store)
        self._expected = expected
        self._array: Array | None = None

    def _store(self, array: Array) -> None:
        end = self.rows.shape[0]
        if self._array is None:
            self._array = np.empty((max(self._expected, end), *array.shape[1:]), array.dtype)
        elif end > len(self._array):
            self._array.resize((2 * end, *array.shape[1:]), refcheck=False)
        self._array[end - len(array) : end] = array

    def finish(self) -> Array:
        self.rows.finish()
        return np.empty(self.rows.shape, self.rows.dtype) if self._array is None else self._array[: self.rows.shape[0]]


@contextmanager
def to_memory(outputs: Arrays, task: BulkTask, rows: int) -> Iterator[_ArraySink]:
    growing = {spec.name: _MemoryWriter(spec, task, rows if task.independent else 0) for spec in task.signature.outputs}
    yield _ArraySink([each.rows for each in growing.values()])
    outputs |= {name: each.finish() for name, each in growing.items() if not each.rows.is_left_out}
