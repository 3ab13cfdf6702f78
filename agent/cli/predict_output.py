"""The text that `predict` prints for people: labels, detections, short outputs, failures and a progress bar."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from agent.bulk._job import Failure
from agent.bulk._outputs import OutputPath
from agent.bulk._text_writers import best_labels, builtin
from agent.bulk._types import BulkTask, Span
from agent.cli.terminal import complain, say
from model_contracts.detections import Detection, detections_in

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_VALUES_SHOWN = 10
_LETTERS_SHOWN = 1000


@dataclass
class _Summary:
    """The type, shape and range of an output that is too large to print."""

    dtype: str
    shape: list[int]
    extremes: tuple[Any, Any] | None = None

    def add(self, array: Array) -> None:
        if self.shape:
            self.shape[0] += len(array)
        if array.size and array.dtype != object:
            low, high = self.extremes or (array.flat[0], array.flat[0])
            self.extremes = np.minimum(low, array.min()), np.maximum(high, array.max())

    def __str__(self) -> str:
        extremes = ", from {:.4g} to {:.4g}".format(*map(float, self.extremes)) if self.extremes else ""
        return f"{self.dtype} {self.shape}{extremes}"


class TextSink:
    """Prints a line for each row of each short output, and a summary of the others at the end of each file."""

    def __init__(self, task: BulkTask, top: int) -> None:
        self._task = task
        self._top = top
        self._summaries: dict[str, _Summary] = {}

    def add(self, span: Span) -> None:
        lines = list(self._lines(span))
        if span.ends_item:
            for name, summary in self._summaries.items():
                lines.append(f"{span.item.name}: {name} is {summary}; --output saves it")
            if span.item.rows == 0:
                lines.append(f"{span.item.name}: no rows")
            self._summaries = {}
        if lines:
            say("\n".join(line.replace("\n", r"\n") + f"  (version {self._task.version})" for line in lines))

    def _lines(self, span: Span) -> Iterator[str]:
        outputs = span.outputs or {}
        for names in detections_in(self._task.signature) if outputs else ():
            for index, found in enumerate(names.listed(outputs)):
                where = span.item.name if span.item.rows == 1 else f"{span.item.name}[{span.start + index}]"
                yield from (f"{where}: {text}" for text in list(map(_placed, found)) or ["nothing found"])
            outputs = {name: array for name, array in outputs.items() if name not in names}
        best = best_labels(outputs, self._task, self._top)
        shown = [name for name, array in outputs.items() if name in best or _is_short(array)]
        for name, array in outputs.items():
            if name not in shown:
                shape = [0, *array.shape[1:]] if array.ndim else []
                self._summaries.setdefault(name, _Summary(str(array.dtype), shape)).add(array)
        for index in range(max((len(outputs[name]) for name in shown), default=0)):
            for name in shown:
                if index >= len(outputs[name]):
                    continue
                is_only_row = span.item.rows == len(outputs[name]) == 1
                where = span.item.name if is_only_row else f"{span.item.name}[{span.start + index}]"
                if name in best:
                    yield f"{where}: " + (", ".join(_scored(**each) for each in best[name][index]) or "nothing found")
                else:
                    values = builtin(outputs[name][index, ...].reshape(-1))
                    yield f"{where}: {name} = " + ", ".join(map(_value, values))


def _value(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _scored(label: str, score: float | None) -> str:
    return label if score is None else f"{label} {score:.3f}"


def _placed(found: Detection) -> str:
    left, top, right, bottom = map(round, found.box)
    return f"{_scored(found.label, found.score)} from ({left}, {top}) to ({right}, {bottom})"


def _is_short(array: Array) -> bool:
    if not array.ndim or not array.size or array[0, ...].size > _VALUES_SHOWN:
        return False
    if array.dtype != object:
        return True
    return all(len(text) <= _LETTERS_SHOWN and not text.startswith(b"\x89PNG") for text in array.flat)


def report_failure(failure: Failure, span: Span, target: OutputPath | None) -> None:
    rows = "" if span.rows == (span.item.rows or 0) else f"[{_range(span.start, span.rows)}]"
    in_array = target and target.kind in (".npy", ".npz")
    place = f" Its place in the output, {_range(failure.rows.start, span.rows)}, is left blank." if in_array else ""
    complain(f"Error: {failure.file}{rows}: {failure.error}{place}")


def _range(start: int, count: int) -> str:
    return str(start) if count == 1 else f"{start}:{start + count}"


@contextmanager
def progress_bar(rows: int) -> Iterator[Callable[[float], None]]:
    """On a terminal only."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task("", total=rows)
        yield lambda done: bar.update(task, completed=done)
