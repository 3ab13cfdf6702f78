"""Gathers a model's captures as rows, each with its truth where that is known.

Any device may have written any file, so one that cannot be read is counted and passed over. A file of truth speaks only
for the captures in its own folder. An input that was captured more than once is kept once.
"""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from agent.errors import FieldmodelError, InvalidInput, StoreError
from agent.feedback.truth import Mark, Truth, mark
from agent.shadow.measures import count_rows, key_of
from agent.store.backend import StoreWriter
from agent.store.transfer import Downloader
from agent.telemetry import capture_truth
from agent.telemetry.capture_file import MAX_BYTES, About, CaptureContents, read_capture
from agent.telemetry.capture_truth import TruthFile
from agent.telemetry.reports import clip, folder_of
from agent.telemetry.spool import FOLDER
from model_contracts.errors import suggest
from model_contracts.predictions import ScoredOutput, Summary, summarise
from model_contracts.tensors import Tensor

if TYPE_CHECKING:
    from model_contracts.tensors import Array

MAX_GATHERED_BYTES = 2 << 30
_READERS = 16


class StoredFile(NamedTuple):
    path: PurePosixPath
    read: Callable[[], bytes]


@dataclass(frozen=True)
class Selection:
    # As the start of a capture's name, which is its time in UTC.
    since: str = ""
    version: int | None = None
    devices: tuple[str, ...] = ()


@dataclass
class CapturedRow:
    about: About
    # The capture's file, without its ending.
    name: str
    row: int
    # With a batch axis of one, if `is_batched`.
    inputs: dict[str, Array]
    outputs: dict[str, Array]
    is_batched: bool
    truth: Truth | None

    def answer(self, scored: ScoredOutput | None = None) -> Summary | None:
        """What the device gave. `scored` is for a capture that does not say which output counts."""
        scored = self.about.scored or scored
        if scored is None or scored.output not in self.outputs:
            return None
        return summarise(scored, Tensor.from_array(self.outputs[scored.output]))


def mark_of(answer: Summary | None, truth: Truth | None) -> Mark:
    marks = mark(answer, {0: truth}) if answer and truth else {}
    return marks.get(0, Mark(None, None))


@dataclass
class Gathered:
    rows: list[CapturedRow] = field(default_factory=list)
    captures: int = 0
    # Sentences on what was left out.
    remarks: list[str] = field(default_factory=list)


def in_reports(store: StoreWriter, model: str, selection: Selection) -> list[StoredFile]:
    """Raises if there is no capture of the model."""
    downloader = Downloader(store)
    folders = [f"{FOLDER}/{folder_of(device)}" for device in dict.fromkeys(selection.devices)] or [FOLDER]
    paths = [PurePosixPath(item.path) for folder in folders for item in store.list(folder)]
    paths = [path for path in paths if len(path.parts) == 5]
    models = sorted({path.parts[2] for path in paths})
    if model not in models:
        hint = suggest(model, models) if models else "Devices write them when `run` has --capture."
        raise FieldmodelError(f"{store.location} has no captures of {model!r}. {hint}")
    version = None if selection.version is None else str(selection.version)
    wanted = [path for path in paths if path.parts[2] == model and version in (None, path.parts[3])]
    # By a device's clock, truth may have come before its capture.
    wanted = [path for path in wanted if path.name >= selection.since or path.name.endswith(capture_truth.SUFFIX)]
    return [StoredFile(path, partial(downloader.fetch, str(path), MAX_BYTES)) for path in wanted]


def on_disk(place: Path) -> list[StoredFile]:
    """One capture, or a folder that has some anywhere under it."""
    paths = place.rglob("*") if place.is_dir() else [place, *place.parent.glob("*" + capture_truth.SUFFIX)]
    return [StoredFile(PurePosixPath(path.as_posix()), path.read_bytes) for path in paths if path.is_file()]


def gather(files: Iterable[StoredFile]) -> Gathered:
    files = sorted(files, key=lambda file: (file.path.name, file.path))
    gathered = Gathered()
    problems: list[str] = []
    truths: dict[tuple[PurePosixPath, str, int], Truth] = {}
    for path, data in _read([file for file in files if file.path.name.endswith(capture_truth.SUFFIX)], problems):
        try:
            told = msgspec.json.decode(data, type=TruthFile)
            if told.format != capture_truth.FORMAT:
                raise ValueError("upgrade fieldmodel to read its format")
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            problems.append(f"{path}: {error}.")
        else:
            truths |= {(path.parent, each.request, each.row): each.truth for each in told.rows}

    by_input: dict[tuple[str, bytes], CapturedRow] = {}
    size = 0
    for path, data in _read([file for file in files if file.path.suffix == ".npz"], problems):
        try:
            capture = read_capture(io.BytesIO(data))
            rows = list(_rows_of(capture, path.stem))
        except InvalidInput as error:
            problems.append(f"{path}: {error}")
            continue
        gathered.captures += 1
        size += sum(len(Tensor.from_array(a).data) for a in (*capture.inputs.values(), *capture.outputs.values()))
        if size > MAX_GATHERED_BYTES:
            raise too_much()
        for row in rows:
            row.truth = truths.get((path.parent, row.about.request, row.row))
            key = row.about.signature, key_of(row.inputs, None, 0)
            if row.truth or key not in by_input:
                by_input[key] = row
    gathered.rows = list(by_input.values())
    if problems:
        gathered.remarks.append(f"Files that could not be read: {len(problems):,}. The first is {clip(problems[0])}")
    return gathered


def too_much() -> FieldmodelError:
    return FieldmodelError(
        f"The captures come to over {MAX_GATHERED_BYTES >> 30} GiB. Export fewer, with --since, --version or --device."
    )


def keep_one_signature(gathered: Gathered, wanted: str | None) -> None:
    """By default the one with the most rows."""
    counts = Counter(row.about.signature for row in gathered.rows)
    if wanted and counts and wanted not in counts:
        raise FieldmodelError(f"No capture is of the signature {wanted!r}. {suggest(wanted, counts)}")
    if len(counts) > 1:
        chosen = wanted or counts.most_common(1)[0][0]
        gathered.rows = [row for row in gathered.rows if row.about.signature == chosen]
        left_out = counts.total() - counts[chosen]
        gathered.remarks.append(f"Rows of signatures other than {clip(chosen)!r} were left out: {left_out:,}.")


def _read(files: list[StoredFile], problems: list[str]) -> Iterator[tuple[PurePosixPath, bytes]]:
    def read(file: StoredFile) -> bytes | None:
        try:
            return file.read()
        except (StoreError, OSError) as error:
            problems.append(f"{file.path}: {error}")
            return None

    with ThreadPoolExecutor(_READERS) as pool:
        # A few at a time, so that what is not needed yet takes no memory.
        for start in range(0, len(files), 4 * _READERS):
            some = files[start : start + 4 * _READERS]
            for file, data in zip(some, pool.map(read, some), strict=True):
                if data is not None:
                    yield file.path, data


def _rows_of(capture: CaptureContents, name: str) -> Iterator[CapturedRow]:
    about = capture.about
    numbers = about.rows
    if isinstance(numbers, msgspec.UnsetType):
        count = count_rows(capture.inputs, capture.outputs)
        numbers = None if count is None else list(range(count))
    if numbers is None:
        yield CapturedRow(about, name, 0, capture.inputs, capture.outputs, False, None)
        return
    for place, number in enumerate(numbers):
        inputs, outputs = (
            {
                key: array[place : place + 1] if array.shape[:1] == (len(numbers),) else array
                for key, array in group.items()
            }
            for group in (capture.inputs, capture.outputs)
        )
        yield CapturedRow(about, name, number, inputs, outputs, True, None)
