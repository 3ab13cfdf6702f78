"""Lets a graph take any number of rows, where they are independent, by splitting and padding."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from agent.errors import InvalidInput
from model_contracts.build import Findings

if TYPE_CHECKING:
    from model_contracts.tensors import Array

# Small pieces bound the engine's memory, and run faster than large ones on a CPU, since they stay in its cache.
_PIECE_BYTES = 256 * 1024
_PIECE_ROWS = 1024


def run_rows(
    run: Callable[[Mapping[str, Array]], dict[str, Array]], inputs: Mapping[str, Array], findings: Findings
) -> dict[str, Array]:
    if not findings.rows_independent:
        return run(inputs)
    sizes = {name: len(array) for name, array in inputs.items() if array.ndim}
    if len(set(sizes.values())) > 1:
        raise InvalidInput(f"All inputs must have the same number of rows, but they have {sizes}.")
    if not sizes:
        return run(inputs)
    rows = next(iter(sizes.values()))
    row_bytes = sum(array.nbytes for array in inputs.values()) // max(rows, 1)
    step = findings.baked_batch or max(1, min(rows, _PIECE_ROWS, _PIECE_BYTES // max(row_bytes, 1)))
    if rows == step:
        return run(inputs)
    pieces = []
    for start in range(0, max(rows, 1), step):
        count = min(step, rows - start)
        size = findings.baked_batch or max(count, 1)
        outputs = run({name: _pad(a[start : start + count], size) if a.ndim else a for name, a in inputs.items()})
        pieces.append({name: array[:count] for name, array in outputs.items()})
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


def _pad(array: Array, size: int) -> Array:
    if len(array) == size:
        return array
    if not len(array):
        return np.full((size, *array.shape[1:]), b"" if array.dtype == object else 0, array.dtype)
    # A real row is a value that the graph accepts; zeros might not be.
    return np.concatenate([array, np.repeat(array[-1:], size - len(array), axis=0)])
