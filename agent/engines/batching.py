"""Lets a graph take any number of rows, where they are independent, by splitting, merging and padding."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from agent.engines.pacing import Pace
from agent.errors import InvalidInput
from model_contracts.acceptance import is_finite
from model_contracts.build import Findings

if TYPE_CHECKING:
    from agent.engines import Engine
    from model_contracts.tensors import Array

Arrays = dict[str, "Array"]

# For proofs, whose pieces must not depend on timing.
_PIECE_BYTES = 256 * 1024
_PIECE_ROWS = 1024
_MAX_PACES = 256


class Run(NamedTuple):
    """One call of the engine, or a part of one."""

    signature: str
    inputs: Mapping[str, Array]
    # None unless its rows may be run in any company. Runs with the same pace can be merged.
    pace: Pace | None = None
    rows: int = 0


class Batcher:
    def __init__(self, engine: Engine, findings: Mapping[str, Findings]) -> None:
        self.engine, self._findings = engine, findings
        self._accelerated = bool(getattr(engine, "accelerated", False))
        self._fixed_shapes = bool(getattr(engine, "fixed_shapes", False))
        self._paces: dict[Hashable, Pace] = {}
        self._latest: dict[str, Pace] = {}

    def rows_at_once(self, signature: str) -> int:
        """Going by the latest request."""
        return pace.rows if (pace := self._latest.get(signature)) else 1

    def whole(self, signature: str, inputs: Mapping[str, Array]) -> Run:
        """All of these inputs as one run, however long that would be."""
        if not self._findings[signature].rows_independent or (rows := _rows_of(inputs)) is None:
            return Run(signature, inputs)
        pace = self._latest[signature] = self._pace(signature, inputs, rows)
        return Run(signature, inputs, pace, rows)

    def suits_engine(self, run: Run) -> bool:
        """Whether it needs neither cutting nor padding."""
        return run.pace is None or self._size_for(run.signature, run.rows) == run.rows <= run.pace.rows

    def cut(self, signature: str, inputs: Mapping[str, Array]) -> Generator[Run, Arrays, Arrays]:
        """Yields the runs that make up these inputs, is sent their outputs, and returns those joined."""
        _, _, pace, rows = whole = self.whole(signature, inputs)
        if pace is None or rows <= pace.rows:
            return (yield whole)
        pieces, start = [], 0
        while start < rows:
            count = min(pace.rows, rows - start)
            pieces.append((yield Run(signature, _part(inputs, start, count), pace, count)))
            start += count
        return _joined(pieces)

    def run(self, run: Run) -> Arrays:
        signature, inputs, pace, rows = run
        if pace is None:
            return self.engine.run(signature, inputs)
        started = time.perf_counter()
        outputs = self._padded(signature, inputs, rows)
        pace.note(rows, time.perf_counter() - started)
        return outputs

    def run_merged(self, runs: Sequence[Run]) -> list[Arrays]:
        """They have one pace, and no scalar among their inputs. If this raises, run each alone."""
        first, rows = runs[0], sum(run.rows for run in runs)
        outputs = self.run(Run(first.signature, _joined([run.inputs for run in runs]), first.pace, rows))
        if any(array.shape[:1] != (rows,) for array in outputs.values()):
            raise ValueError("the outputs do not have a row for each input row")
        # A step such as subtracting the batch's largest value passes the probes, yet spreads one row's NaN to all.
        if self._findings[first.signature].finite and not all(map(is_finite, outputs.values())):
            raise ValueError("one request may have spoilt the others")
        parts, start = [], 0
        for run in runs:
            parts.append(_part(outputs, start, run.rows))
            start += run.rows
        return parts

    def run_all(self, signature: str, inputs: Mapping[str, Array], on_progress: Callable[[], None]) -> Arrays:
        findings = self._findings[signature]

        def run_piece(piece: Mapping[str, Array]) -> Arrays:
            rows = _rows_of(piece) if findings.rows_independent else None
            outputs = self.engine.run(signature, piece) if rows is None else self._padded(signature, piece, rows)
            on_progress()
            return outputs

        return run_rows(run_piece, inputs, findings)

    def _pace(self, signature: str, inputs: Mapping[str, Array], rows: int) -> Pace:
        key = (signature, *[(name, array.shape[1:]) for name, array in inputs.items()])
        if (pace := self._paces.get(key)) is None:
            if len(self._paces) >= _MAX_PACES:
                self._paces.clear()
            row_bytes = sum(array.nbytes for array in inputs.values()) // max(rows, 1)
            baked = self._findings[signature].baked_batch
            pace = self._paces[key] = Pace(row_bytes, accelerated=self._accelerated, baked=baked)
        return pace

    def _size_for(self, signature: str, rows: int) -> int:
        size = max(rows, 1)
        return self._findings[signature].baked_batch or (1 << (size - 1).bit_length() if self._fixed_shapes else size)

    def _padded(self, signature: str, inputs: Mapping[str, Array], rows: int) -> Arrays:
        if (size := self._size_for(signature, rows)) == rows:
            return self.engine.run(signature, inputs)
        return _part(self.engine.run(signature, _pad(inputs, size)), 0, rows)


def can_merge(run: Run) -> bool:
    # A scalar belongs to the whole of its request, and another's may differ.
    return run.pace is not None and 0 < run.rows < run.pace.rows and all(a.ndim for a in run.inputs.values())


def run_rows(run: Callable[[Mapping[str, Array]], Arrays], inputs: Mapping[str, Array], findings: Findings) -> Arrays:
    if not findings.rows_independent or (rows := _rows_of(inputs)) is None:
        return run(inputs)
    row_bytes = sum(array.nbytes for array in inputs.values()) // max(rows, 1)
    step = findings.baked_batch or max(1, min(rows, _PIECE_ROWS, _PIECE_BYTES // max(row_bytes, 1)))
    if rows == step:
        return run(inputs)
    pieces = []
    for start in range(0, max(rows, 1), step):
        count = min(step, rows - start)
        outputs = run(_pad(_part(inputs, start, count), findings.baked_batch or max(count, 1)))
        pieces.append({name: array[:count] for name, array in outputs.items()})
    return _joined(pieces)


def _rows_of(inputs: Mapping[str, Array]) -> int | None:
    sizes = {len(array) for array in inputs.values() if array.ndim}
    if len(sizes) > 1:
        each = {name: len(array) for name, array in inputs.items() if array.ndim}
        raise InvalidInput(f"All inputs must have the same number of rows, but they have {each}.")
    return sizes.pop() if sizes else None


def _part(arrays: Mapping[str, Array], start: int, count: int) -> Arrays:
    return {name: array[start : start + count] if array.ndim else array for name, array in arrays.items()}


def _joined(pieces: Sequence[Mapping[str, Array]]) -> Arrays:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def _pad(arrays: Mapping[str, Array], size: int) -> Arrays:
    def padded(array: Array) -> Array:
        if not array.ndim or len(array) == size:
            return array
        if not len(array):
            return np.full((size, *array.shape[1:]), b"" if array.dtype == object else 0, array.dtype)
        # A real row is a value that the graph accepts; zeros might not be.
        return np.concatenate([array, np.repeat(array[-1:], size - len(array), axis=0)])

    return {name: padded(array) for name, array in arrays.items()}
