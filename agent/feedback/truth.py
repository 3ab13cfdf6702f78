"""Reads what a caller says was right, and holds an answer against it. It does no I/O.

An output that is not known to be about classes is scored in every way that its truth allows: a truth of 1 for an
answer of 0.8 is both a right class and an error of 0.2. The tally then goes by classes only if every truth was one.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import msgspec

from agent.errors import InvalidInput
from model_contracts.errors import suggest
from model_contracts.predictions import MAX_VALUES, Summary, check_of

# Sums of the squares of errors stay finite below this.
LARGEST = 1e15
_MAX_DEPTH = 8
_MAX_TEXT = 1000
_FLAGS = {"true": 1, "false": 0}

_Value = str | float


class Truth(msgspec.Struct, frozen=True, omit_defaults=True):
    """Of one row."""

    number: Annotated[int, msgspec.Meta(ge=0, le=2**31)] | None = None
    label: str | None = None
    values: tuple[float, ...] = ()


class Mark(NamedTuple):
    """How one row's answer did. Either is None if it cannot be scored in that way."""

    is_right: bool | None
    # The mean absolute difference of its numbers.
    error: float | None


class Labels:
    def __init__(self, labels: Sequence[str] = ()) -> None:
        self.all = labels
        numbered = [(label, number) for number, label in enumerate(labels) if label][::-1]
        self._exact = dict(numbered)
        self._loose = {label.casefold(): number for label, number in numbered}

    def number_of(self, label: str) -> int | None:
        return self._exact.get(label, self._loose.get(label.strip().casefold()))

    def truth_of(self, number: int) -> Truth:
        return Truth(number, self.all[number] or None if number < len(self.all) else None)


def of_scored_output(given: Any, scored: Collection[str]) -> Any:
    """Truth may be given by output, as an answer is. That of the outputs that are not scored is passed over."""
    if not isinstance(given, dict):
        return given
    found = [truth for output, truth in given.items() if output in scored]
    if len(found) != 1:
        names = " or ".join(map(repr, sorted(scored)))
        raise InvalidInput(f"Give the truth by itself, or under the name of the one output that is scored: {names}.")
    return found[0]


def read_truth(given: Any, summary: Summary, labels: Labels) -> dict[int, Truth]:
    """By row, without those that were given as None. Raises InvalidInput."""
    rows = {at: _read_row(row, summary, labels) for at, row in enumerate(_as_rows(given, summary)) if row is not None}
    if not rows:
        raise InvalidInput("The truth is missing. Give a class number, a label or numbers.")
    return rows


def _as_rows(given: Any, summary: Summary) -> list[list[_Value] | None]:
    if given is None:
        return []
    if isinstance(given, list) and len(given) == summary.rows:
        return [None if row is None else list(_flat(row)) for row in given]
    flat = list(_flat(given))
    if len(flat) not in (summary.rows, summary.rows * summary.width):
        rows = "one row" if summary.rows == 1 else f"{summary.rows} rows"
        raise InvalidInput(f"The prediction has {rows}, but the truth has {len(flat)} values. Give one for each row.")
    each = len(flat) // summary.rows
    return [flat[start : start + each] for start in range(0, len(flat), each)]


def _flat(given: Any, depth: int = 0) -> Iterator[_Value]:
    if isinstance(given, list) and depth < _MAX_DEPTH:
        for item in given:
            yield from _flat(item, depth + 1)
    elif isinstance(given, int | float) or (isinstance(given, str) and len(given) <= _MAX_TEXT):
        yield given
    else:
        raise InvalidInput(f"A truth is made of finite numbers, or labels of up to {_MAX_TEXT} characters.")


def _read_row(row: list[_Value], summary: Summary, labels: Labels) -> Truth:
    if len(row) == 1 and isinstance(row[0], str) and (number := labels.number_of(row[0])) is not None:
        return labels.truth_of(number)
    if len(row) == 1 and summary.is_text and not labels.all:
        return Truth(label=str(row[0]))
    values = tuple(_number(value, labels) for value in row)
    number = _class_number(values, summary)
    if len(values) == summary.width and summary.values:
        return Truth(number, values=values)
    if number is not None:
        return labels.truth_of(number)
    wanted = "a class number" + (f" from 0 to {summary.class_count - 1}" if summary.class_count else "")
    if labels.all:
        wanted += " or a label"
    if summary.values:
        wanted = "one number" if summary.width == 1 else f"{summary.width} numbers, or for a classifier {wanted}"
    elif len(values) > MAX_VALUES:
        wanted += f". A regression is scored only up to {MAX_VALUES} numbers in a row"
    shown = f"{values[0]:g}" if len(values) == 1 else f"{len(values)} numbers"
    raise InvalidInput(f"A row's truth is {shown}, but must be {wanted}.")


def _number(value: _Value, labels: Labels) -> float:
    if isinstance(value, str):
        text = value
        value = _FLAGS.get(text.strip().lower(), text)
        with suppress(ValueError):
            value = float(value)
        if isinstance(value, str):
            fix = suggest(text[:100], labels.all) if labels.all else "None are known for that version. Give a number."
            raise InvalidInput(f"The model has no label {text[:100]!r}. {fix}")
    if not abs(value) <= LARGEST:
        raise InvalidInput(f"A truth must be a finite number, of at most {LARGEST:g}.")
    return float(value)


def _class_number(values: tuple[float, ...], summary: Summary) -> int | None:
    if not summary.classes or not values:
        return None
    if len(values) > 1:
        is_one_hot = len(values) == summary.class_count and sum(values) == 1 and set(values) == {0, 1}
        return values.index(1) if is_one_hot else None
    is_class = values[0].is_integer() and 0 <= values[0] < (summary.class_count or 2**31)
    return int(values[0]) if is_class else None


def mark(summary: Summary, truths: dict[int, Truth]) -> dict[int, Mark]:
    """By row, for those of which both the answer and the truth are known."""
    classes = summary.classes_by_row()
    values = summary.values_by_row()
    marks = {}
    for row in truths.keys() & {*classes, *values}:
        truth = truths[row]
        wanted = truth.number
        if summary.is_text:
            wanted = check_of(str(truth.number) if truth.label is None else truth.label)
        is_right = classes[row] == wanted if row in classes and wanted is not None else None
        error = _error(values[row], truth.values) if row in values else None
        if is_right is not None or error is not None:
            marks[row] = Mark(is_right, error)
    return marks


def _error(answer: tuple[float, ...], truth: tuple[float, ...]) -> float | None:
    if len(answer) != len(truth):
        return None
    error = sum(abs(got - wanted) for got, wanted in zip(answer, truth, strict=True)) / len(truth)
    return min(error, LARGEST) if math.isfinite(error) else None
