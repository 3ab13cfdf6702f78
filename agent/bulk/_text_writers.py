"""Writes rows as text: JSON Lines, one JSON document, or CSV. Large outputs are written a part at a time."""

from __future__ import annotations

import base64
import codecs
import csv
import json
import math
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import msgspec
import numpy as np

from agent.bulk._detections import unpadded
from agent.bulk._outputs import replacing
from agent.bulk._types import Arrays, BulkTask, Span
from agent.errors import FieldmodelError
from agent.media.results import label_of
from model_contracts.detections import detections_in
from model_contracts.tensors import FREE, TensorSpec

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_VALUES_AT_ONCE = 1 << 16
_SPOOL_BYTES = 1 << 20
# More class numbers in a row than this are a flattened mask.
_LONGEST_LIST = 4096
# Beside the spools of a file's outputs.
_IDS = ("ids", "")

Best = list[dict[str, Any]]


def best_labels(outputs: Arrays, task: BulkTask, top: int) -> dict[str, list[Best]]:
    """For each output that has labels: each row's best scores, or all its class numbers in order, with no score."""
    specs = {spec.name: spec for spec in task.signature.outputs}
    best: dict[str, list[Best]] = {}
    for name, array in outputs.items():
        labels = task.labels.get(name)
        if not labels:
            continue
        if specs[name].holds_scores:
            if array.shape[1:] == (len(labels),):
                best[name] = [
                    [{"label": labels[index], "score": row[index].item()} for index in order]
                    for row, order in zip(array, (-array.astype(float)).argsort(kind="stable")[:, :top], strict=True)
                ]
        elif _has_short_lists(specs[name], array.ndim):
            best[name] = [[{"label": label_of(each, labels), "score": None} for each in row.flat] for row in array]
    return best


def _has_short_lists(spec: TensorSpec, rank: int) -> bool:
    """Whether each row of an answer of this rank is a list of class numbers, and not a mask."""
    declared = (FREE,) * rank + (spec.shape or ())
    sizes = [size for size in declared[len(declared) - rank :][1:] if size != 1]
    return rank > 0 and len(sizes) <= 1 and max(sizes, default=0) <= _LONGEST_LIST


def builtin(value: Any) -> Any:
    """Strings are text where they can be. Other bytes, such as a PNG file's, are given as TensorFlow Serving does."""
    if isinstance(value, np.ndarray | np.generic):
        return builtin(value.tolist()) if value.dtype == object else value.tolist()
    if isinstance(value, list):
        return [builtin(item) for item in value]
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(value).decode()}


def _dump(value: Any, file: IO[bytes]) -> None:
    """Values go through msgspec, which writes NaN as null. Names go through json, which escapes invalid UTF-8."""
    if isinstance(value, dict):
        file.write(b"{")
        for index, (key, item) in enumerate(value.items()):
            file.write(f"{', ' if index else ''}{json.dumps(key)}: ".encode())
            _dump(item, file)
        file.write(b"}")
    elif isinstance(value, np.ndarray) and value.size > _VALUES_AT_ONCE:
        file.write(b"[")
        _dump_items(value, file)
        file.write(b"]")
    else:
        file.write(json.dumps(value).encode() if isinstance(value, str) else msgspec.json.encode(builtin(value)))


def _dump_items(rows: Any, file: IO[bytes]) -> None:
    """A list without its brackets."""
    step = _VALUES_AT_ONCE
    if isinstance(rows, np.ndarray) and rows.ndim > 1 and len(rows):
        # Zero if even one row is too large to encode at once.
        step //= max(rows[0].size, 1)
    for start in range(0, len(rows), step or 1):
        file.write(b"," if start else b"")
        if step:
            file.write(msgspec.json.encode(builtin(rows[start : start + step]))[1:-1])
        else:
            _dump(rows[start], file)


def rows_of(span: Span, task: BulkTask, top: int) -> Iterator[tuple[int, Arrays | None, dict[str, Any]]]:
    """Each row's number, outputs and best labels. Outputs that are not by row stay together, with the first."""
    if span.outputs is None:
        yield from ((span.start + index, None, {}) for index in range(max(span.rows, 1)))
        return
    best = best_labels(span.outputs, task, top)
    if span.outputs and set(task.rows_in(span).values()) != {True}:
        yield span.start, span.outputs, {}
        return
    for index in range(span.rows):
        outputs = {name: array[index, ...] if array.ndim else array for name, array in span.outputs.items()}
        yield span.start + index, outputs, {name: rows[index] for name, rows in best.items()}


class JsonLinesWriter:
    def __init__(self, file: IO[bytes], task: BulkTask, top: int) -> None:
        self._file = file
        self._task = task
        self._top = top

    def add(self, span: Span) -> None:
        rows = (rows_of(part, self._task, self._top) for part in unpadded(span, self._task))
        for row, outputs, best in chain.from_iterable(rows):
            line: dict[str, Any] = {"file": span.item.name, "row": row}
            if span.error:
                line["error"] = span.error
            else:
                line |= {"version": self._task.version, "outputs": outputs, "top": best}
                if span.id_of:
                    line["id"] = span.id_of(row)
            _dump(line, self._file)
            self._file.write(b"\n")
        self._file.flush()


class _JsonWriter:
    """One result for each file. A file's outputs come row by row but are written one by one, so they are spooled."""

    def __init__(self, file: IO[bytes], task: BulkTask, top: int, stack: ExitStack) -> None:
        self._file = file
        self._task = task
        self._top = top
        self._stack = stack
        self._spools: dict[tuple[str, str], IO[bytes]] = {}
        self._scalars: Arrays = {}
        self._errors: list[dict[str, Any]] = []
        # Those that have yet to be written, as nulls.
        self._failed_rows = 0
        self._results = 0
        self._answered = False

    def add(self, span: Span) -> None:
        for part in unpadded(span, self._task):
            self._add(part)

    def _add(self, span: Span) -> None:
        if span.outputs is None:
            self._errors.append({"row": span.start, "rows": span.rows, "error": span.error})
            self._failed_rows += span.rows
        else:
            outputs = span.outputs or {spec.name: np.empty(0) for spec in self._task.signature.outputs}
            self._scalars = {name: a for name, a in outputs.items() if not a.ndim and span.rows == span.item.rows}
            lists: dict[tuple[str, str], Any]
            lists = {("outputs", name): np.atleast_1d(a) for name, a in outputs.items() if name not in self._scalars}
            lists |= {("top", name): rows for name, rows in best_labels(outputs, self._task, self._top).items()}
            if span.id_of:
                lists[_IDS] = list(map(span.id_of, range(span.start, span.start + span.rows)))
            for key in [key for key in lists if key not in self._spools]:
                self._spools[key] = self._stack.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_BYTES))  # noqa: SIM115
            self._append(lists)
        if span.ends_item:
            self._append({})
            self._write_result(span.item.name)
            self._stack.close()
            self._spools = {}
            self._scalars = {}
            self._errors = []
            self._failed_rows = 0

    def _append(self, lists: dict[tuple[str, str], Any]) -> None:
        for key, spool in self._spools.items():
            for rows in ([None] * self._failed_rows, lists.get(key, [])):
                spool.write(b"," if spool.tell() and len(rows) else b"")
                _dump_items(rows, spool)
        self._failed_rows = 0

    def _opening(self) -> bytes:
        """It waits for the first result, so that a job which is refused prints nothing."""
        return f'{{"model": {json.dumps(self._task.model)}, "results": [\n'.encode()

    def finish(self) -> None:
        self._file.write(b"" if self._results else self._opening())
        self._file.write(f'\n], "version": {self._task.version if self._answered else "null"}}}\n'.encode())
        self._file.flush()

    def _write_result(self, name: str) -> None:
        file = self._file
        file.write(b",\n" if self._results else self._opening())
        self._results += 1
        if not self._spools and not self._scalars:
            _dump({"file": name, "error": self._errors[0]["error"]}, file)
            return
        self._answered = True
        file.write(f'{{"file": {json.dumps(name)}, "version": {self._task.version}'.encode())
        for part in ("outputs", "top"):
            scalars = self._scalars if part == "outputs" else {}
            file.write(f', "{part}": {{'.encode())
            for index, key in enumerate([*(key for of, key in self._spools if of == part), *scalars]):
                file.write(f"{', ' if index else ''}{json.dumps(key)}: ".encode())
                if key in scalars:
                    _dump(scalars[key], file)
                    continue
                spool = self._spools[part, key]
                spool.seek(0)
                file.write(b"[")
                shutil.copyfileobj(spool, file)
                file.write(b"]")
            file.write(b"}")
        if ids := self._spools.get(_IDS):
            ids.seek(0)
            file.write(b', "ids": [')
            shutil.copyfileobj(ids, file)
            file.write(b"]")
        file.write(f', "failed": {json.dumps(self._errors)}}}'.encode() if self._errors else b"}")


@contextmanager
def to_json(file: IO[bytes], task: BulkTask, top: int) -> Iterator[_JsonWriter]:
    with ExitStack() as stack:
        writer = _JsonWriter(file, task, top, stack)
        yield writer
    writer.finish()


@contextmanager
def to_json_file(path: Path, task: BulkTask, top: int) -> Iterator[_JsonWriter]:
    with replacing(path) as file, to_json(file, task, top) as writer:
        yield writer


@contextmanager
def to_json_lines_file(path: Path, task: BulkTask, top: int) -> Iterator[JsonLinesWriter]:
    with replacing(path) as file:
        yield JsonLinesWriter(file, task, top)


# Spreadsheets have no more.
_MAX_COLUMNS = 16_384
_BOX_TITLES = ("count", "label", "score", "class", "left", "top", "right", "bottom")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
# What a spreadsheet would run, or turn into a number, a date or a truth value.
_NOT_TEXT = re.compile(
    rf"\s*[=+\-@\uff1d\uff0b\uff0d\uff20].*|['\t\r\n].*|\s*(?:true|false|#[a-z/0]+[!?]?)\s*"
    rf"|(?=.*\d)(?:[\d\s.,:/%$€£¥()+\-]|(?<=[\d.])[et](?=[\d+\-])|[ap]m|{_MONTH})+",
    re.IGNORECASE | re.DOTALL,
)


def as_text(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would not show as it is. Taking one off gives the text back."""
    readable = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return "'" + readable if _NOT_TEXT.fullmatch(readable) else readable


class _CsvWriter:
    """The first answer decides the columns, so failures that come before it wait for the header.

    A picture has a line for each detection, or one line if it has none.
    """

    def __init__(self, body: IO[str], task: BulkTask, top: int) -> None:
        self._task = task
        self._top = top
        # All text is quoted, or a spreadsheet that splits cells at semicolons would find a formula behind one.
        self._writer = csv.writer(body, quoting=csv.QUOTE_NONNUMERIC)
        self._shapes: dict[str, tuple[int, ...]] | None = None
        self._written: list[str] = []
        self._width = 0
        self._has_ids = False
        self._early_failures: list[list[Any]] = []
        self._detections = detections_in(task.signature)
        self._box_titles = list(_BOX_TITLES) if self._detections else []
        if len(self._detections) > 1:
            self._box_titles.insert(0, "of")
        self.is_ascii = True

    def add(self, span: Span) -> None:
        has_rows = self._task.rows_in(span)
        if span.rows > 1 and len(set(has_rows.values())) > 1:
            raise FieldmodelError(
                f"Output {min(has_rows, key=has_rows.__getitem__)!r} does not have a row for each row of "
                f"{span.item.name}, so it makes no table with the others. Send rows alone with --batch 1, or use .npz."
            )
        for row, outputs, best in rows_of(span, self._task, self._top):
            start = [self._text(span.item.name), row]
            if outputs is None:
                failed = [*start, "", self._text(span.error or "")]
                if self._shapes is None:
                    self._early_failures.append(failed)
                else:
                    self._write_failed(failed)
                continue
            boxes = self._box_cells(outputs)
            outputs = {name: a for name, a in outputs.items() if not any(name in each for each in self._detections)}
            self._has_ids = span.id_of is not None
            self.write_header(outputs, best)
            shapes = {name: array.shape for name, array in outputs.items()}
            if shapes != self._shapes:
                raise FieldmodelError(
                    f"The outputs are shaped {shapes} for {span.item.name}, but were {self._shapes} before, "
                    "so they make no one table. Use .jsonl."
                )
            cells: list[Any] = []
            for each in chain.from_iterable(best.values()):
                cells += self._text(each["label"]), each["score"]
            values = [cell for name in self._written for cell in self._cells(outputs[name])]
            end = [self._task.version, "", *([span.id_of(row)] if span.id_of else [])]
            self._writer.writerows([*start, *box, *cells, *values, *end] for box in boxes)

    def _box_cells(self, row: Arrays) -> list[list[Any]]:
        """Those of each line."""
        lines = []
        for names in self._detections:
            (found,) = names.listed({name: row[name][None] for name in names})
            start = [self._text(names.boxes), len(found)] if len(self._detections) > 1 else [len(found)]
            for each in found:
                corners = [round(value, 2) for value in each.box]
                lines.append([*start, self._text(each.label), round(each.score, 6), each.class_number, *corners])
            if not found:
                lines.append(start + [""] * (len(_BOX_TITLES) - 1))
        return lines or [[]]

    def write_header(self, outputs: Arrays, best: dict[str, Any]) -> None:
        """Only the first call counts. Scores that would not fit are left out, since their best labels are there."""
        if self._shapes is not None:
            return
        self._shapes = {name: array.shape for name, array in outputs.items()}
        titles = ["file", "row", *self._box_titles]
        for name, ranks in best.items():
            prefix = f"{name}_" if len(best) > 1 else ""
            titles += (f"{prefix}{what}_{rank + 1}" for rank in range(len(ranks)) for what in ("label", "score"))
        room = _MAX_COLUMNS - len(titles) - 2 - self._has_ids
        fit_all = sum(array.size for array in outputs.values()) <= room
        self._written = [name for name in outputs if fit_all or name not in best]
        count = sum(outputs[name].size for name in self._written)
        if count > room:
            raise FieldmodelError(f"A row has {count} values, more than a spreadsheet's columns. Use .npy or .jsonl.")
        for name in self._written:
            indices = np.ndindex(self._shapes[name]) if outputs[name].size != 1 else [()]
            titles += (name + "".join(f"[{at}]" for at in index) for index in indices)
        self._width = len(titles)
        self._writer.writerow([*map(self._text, titles), "version", "error", *["id"] * self._has_ids])
        for failed in self._early_failures:
            self._write_failed(failed)

    def _write_failed(self, cells: list[Any]) -> None:
        self._writer.writerow([*cells[:2], *[""] * (self._width - 2), *cells[2:], *[""] * self._has_ids])

    def _cells(self, array: Array) -> list[Any]:
        values = builtin(array.reshape(-1))
        if array.dtype == object:
            return [self._text(value["b64"] if isinstance(value, dict) else value) for value in values]
        # A spreadsheet would take -inf for a formula.
        return values if np.isfinite(array).all() else [value if math.isfinite(value) else "" for value in values]

    def _text(self, text: str) -> str:
        cell = as_text(text)
        self.is_ascii &= cell.isascii()
        return cell


@contextmanager
def to_csv(path: Path, task: BulkTask, top: int) -> Iterator[_CsvWriter]:
    with (
        replacing(path) as file,
        tempfile.TemporaryFile("w+", encoding="utf-8", newline="", dir=path.parent) as body,
    ):
        table = _CsvWriter(body, task, top)
        yield table
        table.write_header({}, {})
        body.seek(0)
        # Excel needs the mark to read UTF-8, and simple scripts trip over it, so it is there only when it must be.
        file.write(b"" if table.is_ascii else codecs.BOM_UTF8)
        file.writelines(line.encode() for line in body)
