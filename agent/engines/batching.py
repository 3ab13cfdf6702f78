"""Lets a graph take any number of rows, by splitting, merging and padding.

Only where rows are independent does a run hold rows of several requests, or a share of a request that depends on
timing. Otherwise what the graph is given depends on the request alone: all of it, or, if the graph has a batch size
baked in, its rows in groups of that size. Whether callers may send another number of rows than that is for the
signature to say.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec
import numpy as np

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
# A run is cut to about this long, so that a small request never waits much longer behind a large one.
SLICE_SECONDS = 0.004
# A longer run is worth it only if twice the rows take less than this many times as long.
_WORTHWHILE = 1.5
_TRIES = 3
# Merging is judged by so many of the latest merged runs. While it does not pay, it is tried once in so many chances.
_MERGES_JUDGED = 9
_MERGE_RETRY = 200
_MAX_ROWS = 1024
_MAX_BYTES = 4 << 20
_ACCELERATED_ROWS = 64
_ACCELERATED_BYTES = 64 << 20


class Pace:
    """Learns how many rows one run should take, and whether to merge requests, for one signature and shape of row.

    `rows` settles on a power of two, so large requests seldom change shapes.
    """

    def __init__(self, row_bytes: int, *, accelerated: bool = False, baked: int | None = None) -> None:
        most, room = (_ACCELERATED_ROWS, _ACCELERATED_BYTES) if accelerated else (_MAX_ROWS, _MAX_BYTES)
        fitting = min(most, room // max(row_bytes, 1))
        self._most = 1 << int(math.log2(max(fitting, 1)))
        self._fixed = accelerated or baked is not None
        self.rows = baked or (self._most if accelerated else 1)
        # By rows: the least time that a run took, since a busy spell only ever adds, and how many runs that is of.
        self._best: dict[int, tuple[float, int]] = {}
        # The least time that a run of one row has taken.
        self.one_row = math.inf
        # What each row took in the latest merged runs, with the copies.
        self._merged_row_seconds: deque[float] = deque(maxlen=_MERGES_JUDGED)
        self._merging_pays = True
        self._chances = 0

    def should_merge(self) -> bool:
        """Merging costs copies and a change of shape, and keeps the first caller waiting. For many models it loses."""
        self._chances += 1
        return self._merging_pays or self._chances % _MERGE_RETRY == 0

    def note_merged(self, rows: int, seconds: float) -> None:
        self._merged_row_seconds.append(seconds / rows)
        # An accelerator's or a baked batch's run takes about as long however few its rows, so merging always pays.
        if len(self._merged_row_seconds) == _MERGES_JUDGED and not self._fixed:
            median = sorted(self._merged_row_seconds)[_MERGES_JUDGED // 2]
            self._merging_pays = median < self.one_row

    def note(self, rows: int, seconds: float) -> None:
        if rows != self.rows or self._fixed:
            return
        best, tries = self._best.get(rows, (math.inf, 0))
        if tries > _TRIES and seconds >= best:
            return
        best = min(best, seconds)
        tries += 1
        self._best[rows] = best, tries
        half = self._best.get(rows // 2)
        paid = half is None or best < _WORTHWHILE * half[0]
        if 2 * best <= SLICE_SECONDS:
            doublings_that_fit = int(math.log2(SLICE_SECONDS / max(best, 1e-9)))
            self.rows = min(rows << min(doublings_that_fit, 3), self._most)
            self._best.pop(self.rows, None)
        elif tries < _TRIES:
            return
        elif half and not paid and best > SLICE_SECONDS:
            self.rows = rows // 2
        elif paid and 2 * rows not in self._best:
            self.rows = min(2 * rows, self._most)


class Run(msgspec.Struct, frozen=True):
    """One call of the engine, or a part of one."""

    signature: str
    inputs: Mapping[str, Array]
    # None unless its rows are independent.
    pace: Pace | None = None
    rows: int = 0
    # How many rows the engine is given, with padding.
    padded_rows: int = 0
    # Whether it may be merged with other requests' runs that have the same pace.
    mergeable: bool = False


class _JoinedRows:
    """Outputs go straight to their places, so that a large answer is not held both in pieces and whole."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._filled = 0
        self._whole: Arrays = {}
        # From the first piece on that has not one row, like the earlier ones, for each row of its inputs.
        self._others: list[Arrays] = []

    def add(self, outputs: Arrays, rows: int) -> None:
        whole = self._whole
        if not whole:
            whole |= {name: np.empty((self._rows, *each.shape[1:]), each.dtype) for name, each in outputs.items()}
        are_alike = all(
            each.shape == (rows, *whole[name].shape[1:]) and each.dtype == whole[name].dtype
            for name, each in outputs.items()
        )
        if self._others or not are_alike:
            self._others.append(outputs)
            return
        for name, each in outputs.items():
            whole[name][self._filled : self._filled + rows] = each
        self._filled += rows

    def finish(self) -> Arrays:
        if not self._others:
            return self._whole
        return join_rows([select_rows(self._whole, slice(self._filled)), *self._others])


class Batcher:
    def __init__(self, engine: Engine, findings: Mapping[str, Findings]) -> None:
        self.engine = engine
        self._findings = findings
        self._accelerated = bool(getattr(engine, "accelerated", False))
        self._fixed_shapes = bool(getattr(engine, "fixed_shapes", False))
        self._paces: dict[Hashable, Pace] = {}
        self._latest: dict[str, Pace] = {}

    def rows_at_once(self, signature: str) -> int:
        """Going by the latest request."""
        return pace.rows if (pace := self._latest.get(signature)) else 1

    def whole(self, signature: str, inputs: Mapping[str, Array]) -> Run:
        """All of these inputs as one run, however long that would be."""
        findings = self._findings[signature]
        rows = _rows_to_cut(inputs, findings)
        if rows is None:
            return Run(signature, inputs)
        padded_rows = self._size_for(signature, rows)
        if not findings.rows_independent:
            return Run(signature, inputs, None, rows, padded_rows)
        pace = self._pace(signature, inputs, rows)
        self._latest[signature] = pace
        # A scalar belongs to the whole of its request, and another's may differ.
        has_scalar = not all(array.ndim for array in inputs.values())
        return Run(signature, inputs, pace, rows, padded_rows, mergeable=not has_scalar and not findings.probed_only)

    def cut(self, whole: Run) -> Generator[Run, Arrays, Arrays]:
        """Yields the runs that make up `whole`, is sent their outputs, and returns those joined."""
        pace = whole.pace
        if whole.rows <= (pace.rows if pace else whole.padded_rows):
            return (yield whole)
        joined = _JoinedRows(whole.rows)
        start = 0
        while start < whole.rows:
            count = min(pace.rows if pace else whole.padded_rows, whole.rows - start)
            inputs = select_rows(whole.inputs, slice(start, start + count))
            padded_rows = self._size_for(whole.signature, count)
            joined.add((yield Run(whole.signature, inputs, pace, count, padded_rows, whole.mergeable)), count)
            start += count
        return joined.finish()

    def run(self, run: Run) -> Arrays:
        """Every request comes through here, so the usual case calls little but the engine."""
        started = time.perf_counter()
        if run.padded_rows == run.rows:
            outputs = self.engine.run(run.signature, run.inputs)
        else:
            outputs = self._padded(run.signature, run.inputs, run.rows)
        pace = run.pace
        if pace is not None:
            seconds = time.perf_counter() - started
            if run.rows == 1 and seconds < pace.one_row:
                pace.one_row = seconds
            if run.rows == pace.rows:
                pace.note(run.rows, seconds)
        return outputs

    def run_merged(self, runs: Sequence[Run]) -> list[Arrays]:
        """They are mergeable, and have one pace. If this raises, run each alone."""
        started = time.perf_counter()
        first = runs[0]
        rows = sum(run.rows for run in runs)
        inputs = join_rows([run.inputs for run in runs])
        outputs = self.run(Run(first.signature, inputs, first.pace, rows, self._size_for(first.signature, rows)))
        if any(array.shape[:1] != (rows,) for array in outputs.values()):
            raise ValueError("the outputs do not have a row for each input row")
        # Rows are independent in the graph, but an engine's kernel might still spread one row's NaN to the others.
        if self._findings[first.signature].finite and not all(map(is_finite, outputs.values())):
            raise ValueError("one request may have spread NaN to the others")
        parts = []
        start = 0
        for run in runs:
            parts.append(select_rows(outputs, slice(start, start + run.rows)))
            start += run.rows
        if first.pace:
            first.pace.note_merged(rows, time.perf_counter() - started)
        return parts

    def run_all(self, signature: str, inputs: Mapping[str, Array], on_progress: Callable[[], None]) -> Arrays:
        findings = self._findings[signature]

        def run_piece(piece: Mapping[str, Array]) -> Arrays:
            rows = _rows_to_cut(piece, findings)
            outputs = self.engine.run(signature, piece) if rows is None else self._padded(signature, piece, rows)
            on_progress()
            return outputs

        return run_rows(run_piece, inputs, findings)

    def _pace(self, signature: str, inputs: Mapping[str, Array], rows: int) -> Pace:
        key = (signature, *[(name, array.shape[1:]) for name, array in inputs.items()])
        if (pace := self._paces.get(key)) is None:
            if len(self._paces) >= _MAX_PACES:
                self._paces.clear()
            row_bytes = bytes_in(inputs) // max(rows, 1)
            baked = self._findings[signature].baked_batch
            pace = Pace(row_bytes, accelerated=self._accelerated, baked=baked)
            self._paces[key] = pace
        return pace

    def _size_for(self, signature: str, rows: int) -> int:
        """How many rows the engine is given for these."""
        if baked := self._findings[signature].baked_batch:
            return baked
        size = max(rows, 1)
        # An engine that compiles for each shape is given only powers of two.
        return 1 << (size - 1).bit_length() if self._fixed_shapes else size

    def _padded(self, signature: str, inputs: Mapping[str, Array], rows: int) -> Arrays:
        if (size := self._size_for(signature, rows)) == rows:
            return self.engine.run(signature, inputs)
        return _unpadded(self.engine.run(signature, _pad(inputs, size)), size, rows)


def can_merge(run: Run) -> bool:
    return run.mergeable and run.pace is not None and 0 < run.rows < run.pace.rows


def run_rows(run: Callable[[Mapping[str, Array]], Arrays], inputs: Mapping[str, Array], findings: Findings) -> Arrays:
    if (rows := _rows_to_cut(inputs, findings)) is None:
        return run(inputs)
    row_bytes = bytes_in(inputs) // max(rows, 1)
    step = findings.baked_batch or max(1, min(rows, _PIECE_ROWS, _PIECE_BYTES // max(row_bytes, 1)))
    if rows == step:
        return run(inputs)
    pieces = []
    for start in range(0, max(rows, 1), step):
        count = min(step, rows - start)
        size = findings.baked_batch or max(count, 1)
        pieces.append(_unpadded(run(_pad(select_rows(inputs, slice(start, start + count)), size)), size, count))
    return join_rows(pieces)


def _rows_to_cut(inputs: Mapping[str, Array], findings: Findings) -> int | None:
    """None if the inputs go to the graph as they are."""
    if not findings.rows_independent and findings.baked_batch is None:
        return None
    sizes = {len(array) for array in inputs.values() if array.ndim}
    if len(sizes) > 1:
        each = {name: len(array) for name, array in inputs.items() if array.ndim}
        raise InvalidInput(f"All inputs must have the same number of rows, but they have {each}.")
    return sizes.pop() if sizes else None


def select_rows(arrays: Mapping[str, Array], rows: slice | Array) -> Arrays:
    """A scalar goes with any rows."""
    return {name: array[rows] if array.ndim else array for name, array in arrays.items()}


def bytes_in(arrays: Mapping[str, Array]) -> int:
    return sum(array.nbytes for array in arrays.values())


def join_rows(pieces: Sequence[Mapping[str, Array]]) -> Arrays:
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


def _unpadded(outputs: Arrays, size: int, rows: int) -> Arrays:
    if size == rows:
        return outputs
    if any(array.shape[:1] != (size,) for array in outputs.values()):
        raise InvalidInput(f"For this input the model does not give a row for each row, so send exactly {size} rows.")
    return select_rows(outputs, slice(rows))
