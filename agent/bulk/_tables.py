"""Reads a CSV file a few rows at a time, however a spreadsheet saved it. `agent.media.columns` matches its columns.

The file is read twice. The first pass counts its rows, which a job must know before it starts, and finds the decimal
mark. The second converts the cells. Rows are numbered in messages as a spreadsheet numbers them.
"""

from __future__ import annotations

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, TextIO

import numpy as np
from msgspec.structs import replace

from agent.bulk._cells import cell_reader, decimal_mark_in, is_number
from agent.bulk._types import Block, Item, window_of
from agent.errors import InvalidInput
from agent.media.columns import Match, has_names, match_columns, match_names, match_unheaded
from model_contracts.tensors import STRING, TensorSpec

if TYPE_CHECKING:
    from agent.bulk._types import Arrays

# Of two that split the rows equally well the earlier wins, since commas may be decimal marks.
_DELIMITERS = "\t;|,"
# The decimal mark of a file in which no number shows it. With another delimiter, "1.234" is refused.
USUAL_MARKS = {",": ".", "\t": "."}
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?\W*', re.IGNORECASE)
# The headings are looked for in so many rows.
_FIRST_ROWS = 50
_WORKBOOKS = (b"PK\3\4", b"\xd0\xcf\x11\xe0")
# What a cell costs while its block is being read.
_CELL_BYTES = 32

# A row's number and its cells.
_Row = tuple[int, list[str]]


class CsvFile:
    """Its rows as text, in whatever encoding and with whatever delimiter it has."""

    def __init__(self, item: Item) -> None:
        self._item = item
        self.delimiter = self._find_delimiter()

    @contextmanager
    def _text(self) -> Iterator[TextIO]:
        with self._item.opened() as file:
            head = file.read(4)
            if head in _WORKBOOKS:
                raise InvalidInput("It is a workbook, and not CSV. Save it as CSV.")
            file.seek(0)
            # Bytes of some other encoding matter only if they are in a cell that the model takes.
            yield io.TextIOWrapper(file, json.detect_encoding(head), errors="replace", newline="")

    def _find_delimiter(self) -> str:
        with self._text() as text:
            lines = list(islice(text, _FIRST_ROWS))
        if any("\0" in line for line in lines):
            raise InvalidInput("It is no CSV, sound or numpy file, and the model takes no images.")
        stated = _SEP_LINE.fullmatch(lines[0]) if lines else None
        if stated:
            return stated[1]
        delimiter = max(_DELIMITERS, key=lambda each: _rows_split_alike(lines, each))
        # One column has no delimiter, and then a comma below its heading is a decimal mark.
        heading = next((line for line in lines if line.strip()), "")
        if delimiter == "," and "," not in heading and all(is_number(line) for line in lines[1:] if line.strip()):
            return "\t"
        return delimiter

    def cells(self, *, with_gaps: bool = False) -> Iterator[_Row]:
        """Without empty cells at their ends. An empty row is given only `with_gaps`, and only if a full one follows."""
        number = 0
        last_full = 0
        with self._text() as text:
            try:
                for number, cells in enumerate(_reader(text, self.delimiter), 1):
                    while cells and not cells[-1].strip():
                        cells.pop()
                    if not cells or (number == 1 and cells[0].lower().startswith("sep=")):
                        continue
                    if with_gaps:
                        yield from ((gap, []) for gap in range(last_full + 1, number))
                    last_full = number
                    yield number, cells
            except csv.Error as error:
                raise InvalidInput(f"Row {number + 1} cannot be read: {error}. Check its quotes.") from None


class Table(CsvFile):
    def __init__(self, item: Item, specs: Sequence[TensorSpec], window: int | None, *, is_stream: bool) -> None:
        """`window` is the number of lines for an input that takes any. The default is all, or in a stream one."""
        super().__init__(item)
        first_rows = list(islice(self.cells(), _FIRST_ROWS))
        if not first_rows:
            raise InvalidInput("It is empty.")
        self._heading_row, self._headings, self._match = _find_headings(first_rows, specs)
        self._placements = self._match.placements
        self._line_count, self._mark = self._survey()
        lines = self._match.lines
        self._lines = window_of(lines, window, 1 if is_stream else self._line_count)
        self.rows = -(-self._line_count // self._lines)
        self.row_bytes = self._lines * sum(len(each.positions) for each in self._placements) * _CELL_BYTES
        self.is_windowed = lines != 1
        self.unbatched = frozenset(each.spec.name for each in self._placements if not each.example.has_batch_axis)
        self.remark = self._match.remark

    def named_specs(self) -> list[TensorSpec]:
        """The inputs, with the names of any columns that were taken by their order."""
        specs = [each.spec for each in self._placements]
        names = tuple(self._headings[at].strip() for at in self._placements[0].positions)
        is_named_here = self.remark and all(names) and len(set(names)) == len(names)
        return [replace(specs[0], columns=names)] if is_named_here else specs

    def _data_rows(self) -> Iterator[_Row]:
        # In a table of one column, an empty row is a missing value, and the rows after it must keep their places.
        rows = self.cells(with_gaps=len(self._headings) == 1)
        return (row for row in rows if row[0] > self._heading_row)

    def _survey(self) -> tuple[int, str | None]:
        numeric = [at for each in self._placements if each.spec.dtype != STRING for at in each.positions]
        count = 0
        mark = None
        has_comma = False
        for _, cells in self._data_rows():
            count += 1
            if mark is None:
                marked = [cells[at] for at in numeric if at < len(cells) and not cells[at].isdecimal()]
                mark = next(filter(None, map(decimal_mark_in, marked)), None)
                has_comma = has_comma or any("," in cell for cell in marked)
        if mark is None and has_comma:
            # Spreadsheets part cells with semicolons exactly where the comma is the decimal mark.
            return count, "," if self.delimiter == ";" else None
        return count, mark or USUAL_MARKS.get(self.delimiter)

    def blocks(self, most_rows: Callable[[], int]) -> Iterator[Block]:
        readers = [(each.positions, cell_reader(_dtype_of(each.spec), self._mark)) for each in self._placements]
        rows = islice(self._data_rows(), self._line_count)
        held: list[list[list[Any]]] = []
        most = most_rows()
        while lines := list(islice(rows, self._lines)):
            try:
                self._require_full(lines)
                held += [[self._values(line, *each) for each in readers] for line in lines]
            except InvalidInput as error:
                if held:
                    yield self._block(held)
                    held = []
                yield Block(1, error=str(error))
                continue
            # A last window that is shorter than the others cannot share their arrays.
            if len(lines) < self._lines and len(held) > len(lines):
                yield self._block(held[: -len(lines)])
                held = held[-len(lines) :]
            if len(held) >= most * self._lines:
                yield self._block(held)
                held = []
                most = most_rows()
        if held:
            yield self._block(held)

    def _require_full(self, lines: list[_Row]) -> None:
        if len(lines) < self._match.lines:
            raise InvalidInput(
                f"The model takes {self._lines} rows at a time, and from row {lines[0][0]} there are only {len(lines)}."
            )

    def _values(self, row: _Row, positions: Sequence[int], read: Callable[[str], Any]) -> list[Any]:
        number, cells = row
        if len(cells) > len(self._headings):
            raise InvalidInput(
                f"Row {number} has {len(cells)} cells, but the table has {len(self._headings)} columns. "
                f"Put quotes around a cell that holds {self.delimiter!r}."
            )
        values = []
        for at in positions:
            cell = cells[at] if at < len(cells) else ""
            try:
                values.append(read(cell))
            except ValueError as error:
                column = repr(self._headings[at].strip()) if self._headings[at].strip() else at + 1
                shown = repr(cell[:60]) if cell.strip() else "it"
                raise InvalidInput(f"Row {number}, column {column}: {shown} {error}") from None
        return values

    def _block(self, lines: list[list[list[Any]]]) -> Block:
        count = max(len(lines) // self._lines, 1)
        inputs: Arrays = {}
        for index, each in enumerate(self._placements):
            dtype = _dtype_of(each.spec)
            values = np.array([line[index] for line in lines], object if dtype == STRING else dtype)
            inputs[each.spec.name] = each.example.stack(values, count)
        return Block(count, inputs)


def _dtype_of(spec: TensorSpec) -> str:
    """A table for an image input holds pixels, which the worker normalises."""
    return "uint8" if spec.image else spec.dtype or "float32"


def _reader(lines: Any, delimiter: str) -> Iterator[list[str]]:
    # Strict, or a quote that is never closed would swallow the rest of the file.
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _rows_split_alike(lines: list[str], delimiter: str) -> tuple[int, bool]:
    """How many lines it splits into the commonest number of cells. If none splits any, a comma comes first."""
    widths: Counter[int] = Counter()
    with suppress(csv.Error):
        for cells in _reader(lines, delimiter):
            widths[len(cells)] += len(cells) > 1
    most = max(widths.values(), default=0)
    return most, not most and delimiter == ","


def _find_headings(rows: list[_Row], specs: Sequence[TensorSpec]) -> tuple[int, list[str], Match]:
    """The number of the row above the data, the headings (blank if it has none), and what they match."""
    usual_width = Counter(len(cells) for _, cells in rows[::-1]).most_common(1)[0][0]
    # Titles above a table are narrower than it is.
    start = next(at for at, (_, cells) in enumerate(rows) if len(cells) >= usual_width or is_number(cells[0]))
    # A model's own names find the headings below any preamble. An input's mere name might be some cell's text.
    for number, cells in rows if has_names(specs) else rows[start : start + 1]:
        with suppress(InvalidInput):
            return number, cells, match_names(cells, specs)
        if all(map(is_number, cells)):
            break
    number, cells = rows[start]
    below = [cells for _, cells in rows[start + 1 :]]
    if not any(map(is_number, cells)):
        return number, cells, match_columns(cells, specs)
    if _are_column_numbers(cells, below):
        positions = [at for at, cell in enumerate(cells) if cell]
        return number, cells, match_unheaded(positions, specs)
    width = max(usual_width, len(cells))
    filled = {at for row in (cells, *below) for at, cell in enumerate(row[:width]) if cell.strip()}
    return number - 1, [""] * width, match_unheaded(sorted(filled), specs)


def _are_column_numbers(cells: list[str], below: list[list[str]]) -> bool:
    """pandas heads a bare array's columns 0, 1, 2. Above whole numbers, that is as likely to be data."""
    numbers = cells[1:] if cells[0] == "" else cells
    if numbers != [str(at) for at in range(len(numbers))]:
        return False
    are_fractions = bool(below) and not any(cell.lstrip("-").isdecimal() for row in below for cell in row)
    return cells[0] == "" or (len(numbers) > 1 and are_fractions)
