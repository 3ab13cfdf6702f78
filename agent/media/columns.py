"""Matches a table's columns to a model's inputs, for CSV files and DataFrames alike.

Columns are found by name: the input's `columns`, the input's own name, or that name with a number (`x_0`, `x[1]`).
Others are ignored. Where the model or the table has no names, only order is left. It is used for a model with one
input and a table with exactly that many columns, and the match then comes with a remark that says what went where.
"""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from agent.errors import InvalidInput
from model_contracts.tensors import FREE, TensorSpec

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_SEPARATORS = r"[\s_.\-\[\]]+"
# Headings of columns that say which row this is. Such a column is never taken by its position.
_IDENTIFIER = re.compile(r"(?i:|#|id|index|row|key|unnamed: \d+|.*[\s_.-]id)|.*[a-z]I[Dd]")
_NAMES_SHOWN = 12


class Example(NamedTuple):
    """How lines of values, a table's or a recording's, make one example for an input."""

    # FREE if the input takes any number.
    lines: int
    # With no batch axis.
    shape: tuple[int, ...]
    has_batch_axis: bool = True
    # The input has the lines along its last axis.
    is_transposed: bool = False

    def stack(self, values: Array, count: int) -> Array:
        """From [count * lines, columns] to [count, *shape]."""
        examples = values.reshape(count, -1, values.shape[1])
        return (examples.swapaxes(1, 2) if self.is_transposed else examples).reshape(count, *self.shape)


class Placement(NamedTuple):
    spec: TensorSpec
    # Of its columns in the table, in the order in which it takes them.
    positions: tuple[int, ...]
    example: Example


class Match(NamedTuple):
    placements: list[Placement]
    # Set if the columns were taken by their order.
    remark: str | None = None

    @property
    def lines(self) -> int:
        """How many of the table's lines make one example, or FREE."""
        return self.placements[0].example.lines


def has_names(specs: Sequence[TensorSpec]) -> bool:
    """Whether the model's columns can be found only by name."""
    return len(specs) > 1 or bool(specs[0].columns)


def match_columns(headings: Sequence[str], specs: Sequence[TensorSpec]) -> Match:
    """By name, or failing that by order."""
    spec = specs[0]
    if has_names(specs):
        return match_names(headings, specs)
    with suppress(InvalidInput):
        return match_names(headings, specs)
    positions = [at for at, heading in enumerate(headings) if not _IDENTIFIER.fullmatch(heading.strip())]
    taken = _listed([headings[at].strip() for at in positions])
    placement = _by_order(spec, positions)
    if placement is None:
        raise InvalidInput(
            f"Input {spec.name!r} is {spec}, and the model does not say which columns fill it. "
            f"The table has {_listed(headings)}. Name them, in order, with `columns` in model.toml or with --columns."
        )
    remark = f"The model names no columns, so input {spec.name!r} gets {taken}, in that order."
    return Match([placement], f"{remark} To fix the order, set `columns` in model.toml.")


def match_unheaded(positions: Sequence[int], specs: Sequence[TensorSpec]) -> Match:
    """For a table with no headings, whose values are at these positions."""
    spec = specs[0]
    fits = len(specs) == 1 and len(spec.columns) in (0, len(positions))
    placement = _by_order(spec, positions) if fits else None
    if placement is None:
        names = [name for each in specs for name in each.columns or [each.name]]
        fix = f"Add the headings {_listed(names)}." if len(names) > 1 else f"Input {spec.name!r} is {spec}."
        raise InvalidInput(f"The table has {len(positions)} columns and no headings. {fix}")
    remark = f"The table has no headings, so its columns are taken to be {_listed(spec.columns)}, in that order."
    return Match([placement], remark if len(spec.columns) > 1 else None)


def match_names(headings: Sequence[str], specs: Sequence[TensorSpec]) -> Match:
    """By name alone."""
    placements = []
    for spec in specs:
        positions = _positions_of(spec.columns, headings) if spec.columns else _named_after(spec, headings)
        if not positions:
            raise _no_column(spec.name, headings)
        example = example_of(spec, len(positions))
        # An input that happens to be called x is not to be filled from the first of the columns x, y and z.
        is_chance = example and example.lines != 1 and len(positions) == 1 and not has_names(specs)
        if example is None or is_chance:
            taken = _listed([headings[at] for at in positions])
            raise InvalidInput(f"Input {spec.name!r} is {spec}, which the columns {taken} do not fill.")
        placements.append(Placement(spec, positions, example))
    if len({each.example.lines for each in placements}) > 1:
        shapes = ", ".join(f"{spec.name!r} ({spec})" for spec in specs)
        raise InvalidInput(f"The inputs {shapes} take different numbers of a table's rows. Send arrays, or an .npz.")
    return Match(placements)


def example_of(spec: TensorSpec, count: int) -> Example | None:
    """How so many columns fill the input: with one line, or as a time series with several. None if they do not."""
    shape = spec.shape
    if shape is None:
        return Example(1, () if count == 1 else (count,))
    if shape == () or (len(shape) == 1 and count > 1):
        own = (count,) if shape else ()
        return Example(1, own, has_batch_axis=False) if spec.fits(own) and math.prod(own) == count else None
    rest = shape[1:]
    if rest == (FREE,):
        return Example(1, (count,))
    if FREE not in rest and math.prod(rest) == count:
        return Example(1, rest)
    sizes = [size for size in rest if size != 1]
    if count == 1 and len(sizes) == 1:
        return Example(sizes[0], rest)
    if len(sizes) == 2 and count in sizes:
        is_transposed = sizes[1] != count
        return Example(sizes[1] if is_transposed else sizes[0], rest, is_transposed=is_transposed)
    return None


def _by_order(spec: TensorSpec, positions: Sequence[int]) -> Placement | None:
    """With no names to go by, several lines make an example only where the input's last axis is plainly the columns."""
    example = example_of(spec, len(positions)) if positions else None
    if example is None:
        return None
    is_series = not spec.image and example.shape[1:] == (len(positions),)
    return Placement(spec, tuple(positions), example) if example.lines == 1 or is_series else None


def _named_after(spec: TensorSpec, headings: Sequence[str]) -> tuple[int, ...]:
    """The column with the input's name, or those with its name and the numbers from 0 or from 1."""
    name = _key(spec.name)
    keys = [_key(heading) for heading in headings]
    if name in keys:
        return _positions_of([spec.name], headings)
    # "input_12" is not the second column of "input_1".
    pattern = re.compile(re.escape(name) + (r"_(\d+)" if name[-1:].isdigit() else r"(\d+)"))
    numbered = sorted((int(found[1]), at) for at, key in enumerate(keys) if (found := pattern.fullmatch(key)))
    numbers = [number for number, _ in numbered]
    is_whole = numbers in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))
    if not is_whole:
        raise InvalidInput(f"The columns named after input {spec.name!r} skip or repeat a number. Number them in turn.")
    return tuple(at for _, at in numbered)


def _positions_of(names: Sequence[str], headings: Sequence[str]) -> tuple[int, ...]:
    by_key: dict[str, list[int]] = {}
    for at, heading in enumerate(headings):
        by_key.setdefault(_key(heading), []).append(at)
    wanted = set(names)
    positions = []
    for name in names:
        alike = by_key.get(_key(name), [])
        exact = [at for at in alike if headings[at].strip() == name]
        # Where a model has both "T" and "t", neither stands in for the other.
        found = exact or [at for at in alike if headings[at].strip() not in wanted]
        if not found:
            raise _no_column(name, headings)
        if len(found) > 1:
            raise InvalidInput(f"{len(found)} columns are named {name!r}. Rename all but the one that the model takes.")
        positions.append(found[0])
    return tuple(positions)


def _key(heading: str) -> str:
    """Equal for "Sepal Length", "sepal_length" and "SepalLength". numpy writes a # before the first heading."""
    text = unicodedata.normalize("NFKC", heading).casefold().strip().removeprefix("#")
    between_digits = re.sub(rf"(?<=\d){_SEPARATORS}(?=\d)", "\0", text)
    return re.sub(rf"(?!-$){_SEPARATORS}", "", between_digits).replace("\0", "_")


def _no_column(name: str, headings: Sequence[str]) -> InvalidInput:
    is_garbled = any("\ufffd" in heading for heading in headings)
    fix = "Some headings are not UTF-8 text. Save it as CSV UTF-8." if is_garbled else "Add or rename that column."
    return InvalidInput(f"The model needs a column named {name!r}, but the table has {_listed(headings)}. {fix}")


def _listed(names: Sequence[str]) -> str:
    named = [name for name in names if name.strip()]
    shown = ", ".join(repr(name[:60]) for name in named[:_NAMES_SHOWN])
    return f"{shown} and {len(named) - _NAMES_SHOWN} more" if len(named) > _NAMES_SHOWN else shown or "none"
