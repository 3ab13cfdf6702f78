"""Writes gathered captures as samples, or as a folder of pictures by class, each with an index of its rows."""

from __future__ import annotations

import hashlib
import re
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import imageio.v3 as iio
import msgspec
import numpy as np

from agent.errors import FieldmodelError, InvalidInput
from agent.feedback.truth import Truth
from agent.fleet.captures import MAX_GATHERED_BYTES, CapturedRow, Gathered, mark_of, too_much
from agent.host import files
from agent.media.images import Pictures, as_pictures, to_pixels
from model_contracts.errors import ContractError
from model_contracts.model_toml import TRUTH
from model_contracts.tensors import TensorSpec, ends_in_nul

if TYPE_CHECKING:
    from model_contracts.tensors import Array
from model_contracts.file_names import unportable

INDEX = "index.jsonl"
# No label's folder can have this name.
UNLABELLED = "_unlabelled"
_PLAIN = re.compile(r"[^\W_](?:[\w ,.+()'-]{0,58}[\w)])?")
_ENDINGS = {
    b"\x89PNG": ".png", b"\xff\xd8\xff": ".jpg", b"GIF8": ".gif", b"BM": ".bmp", b"RIFF": ".webp",
    b"II*\0": ".tif", b"MM\0*": ".tif",
}  # fmt: skip
# A capture's own description of its inputs may be wrong in any way.
_UNFIT = (InvalidInput, ContractError, ValueError, TypeError, ArithmeticError, IndexError)


class IndexLine(msgspec.Struct, frozen=True):
    """Where one exported row came from, and how the version that answered it did."""

    device: str
    version: int
    at: str
    reason: str
    signature: str
    truth: Truth | None
    answer: int | None
    correct: bool | None
    error: float | None
    file: str | None = None


class Exported(NamedTuple):
    path: Path
    rows: int
    with_truth: int


def index_of(samples: Path) -> Path:
    return samples.with_suffix("." + INDEX)


def _index_line(row: CapturedRow, file: str | None = None) -> bytes:
    about = row.about
    answer = row.answer()
    is_class = answer and (not answer.values or (row.truth and row.truth.number is not None))
    number = answer.classes[0] if answer and answer.classes and is_class and not answer.is_text else None
    origin = about.device, about.version, about.at, about.reason, about.signature
    return msgspec.json.encode(IndexLine(*origin, row.truth, number, *mark_of(answer, row.truth), file)) + b"\n"


def _specs_of(row: CapturedRow, rows: Sequence[CapturedRow]) -> dict[str, TensorSpec]:
    """A capture that does not describe its inputs borrows from the newest that does."""
    return row.about.inputs or rows[-1].about.inputs


# Samples


def write_samples(gathered: Gathered, path: Path) -> list[Exported]:
    """`truth` has no way to say "not known", so if only some rows have it, the others get a file of their own."""
    usable = _as_samples(gathered)
    _require_one_numbering([row for row, _ in usable])
    truths = _truth_arrays([row.truth for row, _ in usable])
    known = [(row, inputs | {TRUTH: truths[at]}) for at, (row, inputs) in enumerate(usable) if at in truths]
    unknown = [each for at, each in enumerate(usable) if at not in truths]
    path.parent.mkdir(parents=True, exist_ok=True)
    others = path.with_suffix(".unlabelled.npz")
    written = [_write_npz(path, known or unknown)]
    if known and unknown:
        written.append(_write_npz(others, unknown))
    return written


def _require_one_numbering(rows: list[CapturedRow]) -> None:
    """A breaking release may number its classes anew, and one `truth` array would then mix them up."""
    labels: dict[int, str] = {}
    for row in rows:
        truth = row.truth
        if truth is None or truth.number is None or truth.label is None:
            continue
        other = labels.setdefault(truth.number, truth.label)
        if other != truth.label:
            raise FieldmodelError(
                f"Class {truth.number} is {other[:100]!r} in some captures, and {truth.label[:100]!r} in others. "
                "Export one version's with --version."
            )


def _as_samples(gathered: Gathered) -> list[tuple[CapturedRow, dict[str, Array]]]:
    converted = []
    problems = []
    size = 0
    for row in gathered.rows:
        try:
            inputs = _graph_inputs(row, _specs_of(row, gathered.rows))
        except _UNFIT as error:
            problems.append(str(error))
            continue
        converted.append((row, inputs))
        size += sum(array.nbytes for array in inputs.values())
        if size > MAX_GATHERED_BYTES:
            raise too_much()
    if not converted:
        raise FieldmodelError(f"No capture could be made into a sample. {problems[0]}")
    if problems:
        gathered.remarks.append(f"Rows that could not be made into samples: {len(problems):,}. {problems[0]}")

    def layout(inputs: dict[str, Array]) -> object:
        return tuple(sorted((name, array.shape, array.dtype.str) for name, array in inputs.items()))

    usual = Counter(layout(inputs) for _, inputs in converted).most_common(1)[0][0]
    alike = [(row, inputs) for row, inputs in converted if layout(inputs) == usual]
    if left_out := len(converted) - len(alike):
        gathered.remarks.append(f"Rows of another size or type than most were left out: {left_out:,}.")
    return alike


def _graph_inputs(row: CapturedRow, specs: dict[str, TensorSpec]) -> dict[str, Array]:
    """Each with a batch axis, unless it is a scalar. Pictures are decoded, resized and scaled as on the device."""
    inputs = {}
    for name, array in row.inputs.items():
        spec = specs.get(name)
        if specs and spec is None:
            # Such as the size at which a mask was wanted.
            continue
        if spec and spec.image and array.dtype in (object, np.uint8):
            pictures = Pictures(array, spec)
            array = pictures.join([pictures.read(at)[0] for at in range(pictures.count)])
        elif spec and spec.quantization and array.dtype == spec.quantization.dtype:
            array = spec.quantization.decode(array)
        if ends_in_nul(array):
            raise InvalidInput(f"Input {name!r} ends in a zero byte, which numpy would drop.")
        inputs[spec.name if spec else name] = array if row.is_batched or not array.ndim else array[None]
    if TRUTH in inputs:
        raise InvalidInput(f"An input is named {TRUTH!r}.")
    return inputs


def _truth_arrays(truths: list[Truth | None]) -> dict[int, Array]:
    """By place, each with a batch axis. They are of the kind that most rows have."""
    known = {at: truth for at, truth in enumerate(truths) if truth}
    widths = Counter(len(truth.values) for truth in known.values() if truth.values)
    width = widths.most_common(1)[0][0] if widths else None
    kinds: list[dict[int, Array]] = [
        {at: np.array([each.number], np.int64) for at, each in known.items() if each.number is not None},
        {at: np.array([each.values], np.float32) for at, each in known.items() if len(each.values) == width},
        {at: np.array([each.label.encode()], object) for at, each in known.items() if each.label is not None},
    ]
    return max(kinds, key=len)


def _write_npz(path: Path, rows: list[tuple[CapturedRow, dict[str, Array]]]) -> Exported:
    # Not `np.savez`, to which an input named "file" would mean something else.
    with files.replacing(path, 0o600) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, first in rows[0][1].items():
            array = np.concatenate([arrays[name] for _, arrays in rows]) if first.ndim else first
            with archive.open(name.replace("..", "__").lstrip("/") + ".npy", "w", force_zip64=True) as entry:
                np.save(entry, array.astype(bytes) if array.dtype == object else array, allow_pickle=False)
    files.write(index_of(path), b"".join(_index_line(row) for row, _ in rows), 0o600)
    return Exported(path, len(rows), len(rows) * (TRUTH in rows[0][1]))


# Pictures


def write_pictures(gathered: Gathered, folder: Path) -> list[Exported]:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FieldmodelError(f"{folder} exists, and is not an empty folder. Name a new one, or a .npz file.")
    classes = _class_folders({_class_of(row) for row in gathered.rows})
    lines = []
    with_truth = 0
    for place, row in enumerate(gathered.rows):
        picture = _picture(row, _specs_of(row, gathered.rows))
        if picture is None:
            continue
        data, ending = picture
        name = f"{classes[_class_of(row)]}/{place:06}-{safe_name(row.about.device)}{ending}"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
        lines.append(_index_line(row, name))
        with_truth += _class_of(row) is not None
    if not lines:
        raise FieldmodelError("These captures hold no pictures. Export them to a file whose name ends in .npz.")
    if left_out := len(gathered.rows) - len(lines):
        gathered.remarks.append(f"Rows that hold no picture were left out: {left_out:,}.")
    files.write(folder / INDEX, b"".join(lines))
    return [Exported(folder, len(lines), with_truth)]


def _class_of(row: CapturedRow) -> str | None:
    truth = row.truth or Truth()
    return truth.label or (None if truth.number is None else str(truth.number))


def safe_name(text: str, *, hashed: bool = False) -> str:
    """One part of a path, on any system. Text that is not plain keeps its letters, and gets a hash of the whole."""
    if _PLAIN.fullmatch(text) and not unportable([text]) and len(text.encode()) < 200 and not hashed:
        return text
    letters = re.sub(r"[\W_]+", "-", text).strip("-")[:40]
    return f"{letters or '_'}~{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:10]}"


def _class_folders(labels: set[str | None]) -> dict[str | None, str]:
    """Some file systems would merge two names that differ only in case."""
    taken = Counter(label.casefold() for label in labels if label)
    taken[INDEX] += 1
    return {label: safe_name(label, hashed=taken[label.casefold()] > 1) if label else UNLABELLED for label in labels}


def _picture(row: CapturedRow, specs: dict[str, TensorSpec]) -> tuple[bytes, str] | None:
    """Of the first input that holds one, with its file's ending. One that came as a file is kept as it came."""
    for name, array in row.inputs.items():
        spec = specs.get(name)
        try:
            if array.dtype == object:
                data = array.flat[0]
                if ending := next((ending for start, ending in _ENDINGS.items() if data.startswith(start)), None):
                    return data, ending
            pixels = _pixels(array if row.is_batched or (spec and spec.image) else array[None], spec)
            if pixels is not None:
                plane = pixels[..., 0] if pixels.shape[-1] == 1 else pixels
                return iio.imwrite("<bytes>", plane, plugin="pillow", extension=".png", is_batch=False), ".png"
        except (*_UNFIT, OSError):
            continue
    return None


def _pixels(array: Array, spec: TensorSpec | None) -> Array | None:
    """[height, width, channels] of uint8."""
    if spec and spec.image:
        if array.dtype == object:
            return Pictures(array, spec).read(0)[0].round().astype(np.uint8)
        pictures = as_pictures(array, spec)
        return (pictures if array.dtype == np.uint8 else to_pixels(pictures, spec))[0]  # type: ignore[no-any-return]
    picture: Array = np.atleast_3d(array[0]) if array.ndim in (3, 4) else array[:0]
    if not picture.size or picture.shape[2] not in (1, 3, 4) or not 0 <= picture.min() <= picture.max() <= 255:
        return None
    is_share = picture.dtype.kind == "f" and picture.max() <= 1
    return (picture * 255 if is_share else picture).round().astype(np.uint8)
