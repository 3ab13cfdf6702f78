"""Reads feedback from a CSV file: a column of ids, and one or more of truth."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from agent.bulk._cells import canonical, decimal_mark_in, is_number
from agent.bulk._tables import USUAL_MARKS, CsvFile
from agent.bulk._text_writers import as_text
from agent.bulk._types import Item
from agent.errors import InvalidInput
from model_contracts.predictions import parse_id

_ID = re.compile(r"(prediction[\s_-]*)?id", re.IGNORECASE)
_TRUTH = re.compile(r"truth(?![a-z]).*", re.IGNORECASE)
_FIRST_ROWS = 50


class TruthRow(NamedTuple):
    # As a spreadsheet numbers it.
    number: int
    id: str
    # None if its cells are empty.
    truth: Any
    problem: str | None = None


class TruthTable(CsvFile):
    def __init__(self, name: str, data: bytes) -> None:
        super().__init__(Item(name, data=_as_unicode(data)))
        self._heading_row, self._width, self._id_at, self._truth_at = _find_columns(
            list(islice(self.cells(), _FIRST_ROWS))
        )
        shown = (decimal_mark_in(cell) for _, cells in self._data_rows() for cell in self._truth_cells(cells))
        usual = "," if self.delimiter == ";" else USUAL_MARKS.get(self.delimiter)
        # This reads the file to its end, so one that is malformed is refused before any of it is sent.
        marks = [mark for mark in shown if mark]
        self._mark = marks[0] if marks else usual

    def rows(self) -> Iterator[TruthRow]:
        for number, cells in self._data_rows():
            its_id = cells[self._id_at].strip() if self._id_at < len(cells) else ""
            given = self._truth_cells(cells)
            try:
                if len(cells) > self._width:
                    raise ValueError(
                        f"It has more cells than headings. Put quotes around one that holds {self.delimiter!r}."
                    )
                if not all(given) and any(given):
                    raise ValueError("Only some of its truth is filled in.")
                values = [self._value(cell) for cell in given if cell]
            except ValueError as error:
                yield TruthRow(number, its_id, None, str(error))
            else:
                yield TruthRow(number, its_id, values[0] if len(values) == 1 else values or None)

    def _data_rows(self) -> Iterator[tuple[int, list[str]]]:
        return (row for row in self.cells() if row[0] > self._heading_row)

    def _truth_cells(self, cells: list[str]) -> list[str]:
        return [cells[at].strip() if at < len(cells) else "" for at in self._truth_at]

    def _value(self, cell: str) -> Any:
        """Numbers stay text, since only the device knows whether "7" is a label."""
        if cell.startswith("'") and as_text(cell[1:]) == cell:
            return cell[1:]
        if cell.startswith("["):
            with suppress(ValueError, RecursionError):
                return json.loads(cell, parse_constant=str, parse_int=str, parse_float=str)
        if not is_number(cell) or cell.isdecimal():
            return cell
        try:
            return canonical(cell, self._mark)
        except ValueError as error:
            raise ValueError(f"{cell[:60]!r} {error}") from None


def _as_unicode(data: bytes) -> bytes:
    """Excel's plain "CSV" is in the system's code page, and a label may have accents."""
    if json.detect_encoding(data) != "utf-8" or data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        return data
    try:
        data.decode()
    except UnicodeDecodeError:
        return codecs.BOM_UTF8 + data.decode("cp1252", "replace").encode()
    return data


def _find_columns(rows: list[tuple[int, list[str]]]) -> tuple[int, int, int, list[int]]:
    """The number of the row above the data, the table's width, and the places of the id and the truth."""
    for number, cells in rows:
        titles = [cell.strip() for cell in cells]
        ids = [at for at, title in enumerate(titles) if _ID.fullmatch(title)]
        if ids:
            # Beside "prediction_id", a plain "id" is the table's own.
            id_at = max(ids, key=lambda at: len(titles[at]))
            others = [at for at, title in enumerate(titles) if title and at != id_at]
            truths = [at for at in others if _TRUTH.fullmatch(titles[at])]
            if not truths and len(others) != 1:
                raise InvalidInput(f"Row {number} has the heading 'id', but none named 'truth'. Add that column.")
            return number, len(titles), id_at, truths or others
        if parse_id(titles[0]):
            width = max(max(len(cells) for _, cells in rows), 2)
            return number - 1, width, 0, list(range(1, width))
    raise InvalidInput("It has no column headed 'id'. Give it the headings id and truth." if rows else "It is empty.")
