"""Reads a table's cell as a value for one input, in whichever way a spreadsheet spelt it."""

import re
from collections.abc import Callable
from decimal import Decimal

import numpy as np

from model_contracts.tensors import STRING

# By decimal mark. What parts the thousands is the other mark, a space or an apostrophe.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?=[.,]?\d)(?:\d*|[1-9]\d{{0,2}}(?:[{other}\s'\u2019]\d{{3}})+)(?:[{mark}]\d*)?(?:[eE][+-]?\d{{1,4}})?"
    )
    for mark, other in (".,", ",.")
}
_TRUTHS = {"true": "1", "false": "0"}

# Raises ValueError, with the rest of a sentence that begins with the cell.
CellReader = Callable[[str], object]


def decimal_mark_in(cell: str) -> str | None:
    """The mark that this cell shows its file to use. "1.234" shows none, since it may be a thousand and more."""
    marks = _marks_that_fit(_plain(cell))
    return marks[0] if len(marks) == 1 else None


def cell_reader(dtype: str, mark: str | None) -> CellReader:
    """`mark` is the file's decimal mark, if it is known."""
    if dtype == STRING:
        return _text
    if np.dtype(dtype).kind == "f":
        return _float_reader(dtype, mark)
    least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)

    def read(cell: str) -> int:
        value = int(cell) if cell.isdecimal() and len(cell) < 30 else Decimal(canonical(cell, mark))
        if not least <= value <= most or value != int(value):
            raise ValueError(f"is not a whole number from {least} to {most}.")
        return int(value)

    return read


def _float_reader(dtype: str, mark: str | None) -> CellReader:
    largest = float(np.finfo(dtype).max)

    def read(cell: str) -> float:
        try:
            # Most cells need no more. Python would also read "1_0".
            value = float(cell if mark == "." and "_" not in cell else canonical(cell, mark))
        except ValueError:
            value = float(canonical(cell, mark))
        if not abs(value) <= largest:
            raise ValueError(f"is not a finite number that {dtype} can hold.")
        return value

    return read


def _text(cell: str) -> bytes:
    if "\ufffd" in cell:
        raise ValueError("is not UTF-8 text. Save the file as CSV UTF-8.")
    return cell.strip().encode()


def _plain(cell: str) -> str:
    return cell.strip().replace("\u2212", "-")


def _marks_that_fit(text: str) -> list[str]:
    return [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(text)]


def is_number(cell: str) -> bool:
    return bool(_marks_that_fit(_plain(cell)))


def canonical(cell: str, mark: str | None) -> str:
    """The number as Python writes it."""
    text = _plain(cell)
    text = _TRUTHS.get(text.lower(), text)
    if not text:
        raise ValueError("is empty. Fill it in, or delete the row.")
    readings = {each: re.sub(rf"[^\deE+\-{each}]", "", text).replace(",", ".") for each in _marks_that_fit(text)}
    if not readings:
        raise ValueError("is not a number.")
    if mark in readings:
        return readings[mark]
    if len(set(readings.values())) > 1:
        raise ValueError(f"may be {' or '.join(readings.values())}. Save the file without thousands separators.")
    return next(iter(readings.values()))
