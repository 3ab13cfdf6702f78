"""Times a call on a device that has other work to do."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from agent.engines.in_place import lendable
from agent.host.usage import CPU_CLOCK_STEP, seconds_waited_for_cpu
from model_contracts.engines import Timing

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_FEWEST = 3
_MOST = 200
_SECONDS = 0.2
_FEWEST_STEPS = 8
# Of the time taken, the share that may be spent waiting for a CPU.
_QUIET = 0.2
_LARGEST_BYTES = 64 << 20


def measure(call: Callable[[], object], threads: int, spells: int = 1) -> Timing:
    """Other programs only ever add time, so the fastest tenth of the calls is what counts."""
    call()
    waited = seconds_waited_for_cpu()
    began = time.perf_counter()
    wall = list[float]()
    cpu = list[float]()
    while len(wall) < _FEWEST or (len(wall) < _MOST * spells and time.perf_counter() - began < _SECONDS * spells):
        cpu_before = time.process_time()
        before = time.perf_counter()
        call()
        wall.append(time.perf_counter() - before)
        cpu.append(time.process_time() - cpu_before)
    disturbed = seconds_waited_for_cpu() - waited > _QUIET * (time.perf_counter() - began)
    fast = sorted(wall)[len(wall) // 10]
    if sum(wall) < _FEWEST_STEPS * CPU_CLOCK_STEP:
        # The clock may not have moved at all, so take every thread to have been busy.
        return Timing(threads, fast, threads * fast, disturbed)
    # The kernel adds up the time of other threads only now and then, so for CPU time only the mean is sound.
    return Timing(threads, fast, sum(cpu) / len(cpu), disturbed)


def as_on_a_lane(array: Array) -> Array:
    """Or one engine might copy a large input and the next read it in place, by the luck of where it lay."""
    if array.dtype.hasobject:
        return array
    aligned = lendable(array.shape, array.dtype)
    aligned[...] = array
    return aligned


def with_rows(inputs: Mapping[str, Array], rows: int) -> dict[str, Array]:
    """The first rows, repeated if there are too few."""
    row_bytes = sum(array[:1].nbytes for array in inputs.values() if array.ndim)
    picks = np.arange(max(min(rows, _LARGEST_BYTES // max(row_bytes, 1)), 1))
    return {name: a.take(picks, axis=0, mode="wrap") if a.ndim and len(a) else a for name, a in inputs.items()}
