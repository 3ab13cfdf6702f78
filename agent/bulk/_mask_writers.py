"""Writes masks, or pictures with their boxes, as PNG: one file, or a folder named after the inputs.

No picture is ever replaced.
"""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from agent.bulk._detections import Painter, unpadded
from agent.bulk._outputs import MARK, is_mask, marked, replacing, staging
from agent.bulk._types import PNG_MAGIC, Arrays, BulkTask, Item, Span
from agent.errors import FieldmodelError, UsageError
from agent.host import files
from agent.media.png import write_png
from agent.media.results import distinct_colours
from model_contracts.folder import default_name

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_BAND_VALUES = 1 << 20
_THRESHOLD = 0.5


@functools.cache
def _palette() -> bytes:
    return np.array(distinct_colours(), np.uint8).tobytes()


def _write(file: IO[bytes], mask: Array) -> None:
    """`mask` is a PNG file, [height, width] or [height, width, channels]."""
    if mask.dtype == object:
        file.write(marked(mask.item()))
        return
    mask = mask[..., 0] if mask.shape[2:] == (1,) else mask
    step = max(_BAND_VALUES // mask[0].size, 1)
    bands = (mask[top : top + step] for top in range(0, len(mask), step))
    palette = None
    if mask.dtype == np.uint8 and mask.shape[2:] in ((), (3,), (4,)):
        pixels = bands
    elif mask.ndim == 2 and mask.dtype.kind in "fb":
        pixels = ((band > _THRESHOLD) * np.uint8(255) for band in bands)
    else:
        least, most = (0, mask.shape[2] - 1) if mask.ndim == 3 else (mask.min(), mask.max())
        if least < 0 or most >= 1 << 16:
            raise FieldmodelError(f"A PNG mask cannot hold classes from {least} to {most}. Use .npy.")
        dtype = np.uint8 if most < 256 else np.uint16
        if most < 256:
            palette = _palette()
        pixels = ((band.argmax(2) if band.ndim == 3 else band).astype(dtype) for band in bands)
    write_png(file, mask.shape[:2], pixels, palette, MARK)


def _masks_of(span: Span, task: BulkTask, painter: Painter) -> dict[str, Array]:
    """The outputs that can be drawn, with their channels last."""
    outputs = painter.with_drawings(span)
    found = Arrays()
    for name, array in outputs.items():
        if array.shape[:1] != (span.rows,) or not array.size:
            continue
        if array.dtype == object:
            if array.ndim == 1 and array[0].startswith(PNG_MAGIC):
                found[name] = array
        elif array.ndim in (3, 4):
            channels_first = array.ndim == 4 and task.layout and task.layout.axes == "nchw"
            found[name] = array.transpose(0, 2, 3, 1) if channels_first else array
    if span.rows and outputs and not found:
        shapes = ", ".join(f"{name} {list(array.shape[1:])}" for name, array in outputs.items())
        raise FieldmodelError(f"The model gives {shapes}, which is no mask. Use .npy, .npz, .jsonl or .csv.")
    return found


def _stems(items: Sequence[Item]) -> dict[Item, str]:
    """Each item's path below the folder that they share. Two that would clash both keep their suffixes."""
    paths = {item: os.path.abspath(item.name) for item in items}  # noqa: PTH100 - it also takes out ".."
    bases = {item.base or Path(path).parent for item, path in paths.items()}
    try:
        top = os.path.commonpath([*map(os.path.abspath, bases)] or "/").rstrip(os.sep)
    except ValueError:
        raise UsageError("The files are on several drives. Make the masks for each drive apart.") from None
    stems = {item: os.path.splitext(path)[0] for item, path in paths.items()}  # noqa: PTH122
    # An array's masks are numbered in a folder, which must not be one that pictures use.
    parents = {path.rpartition(os.sep)[0] for path in paths.values()}
    folders = {str(folder) for parent in parents for folder in _with_parents(parent)}
    stems = {item: paths[item] if item.is_array and stem in folders else stem for item, stem in stems.items()}
    while True:
        # A file that was named twice does not clash with itself.
        distinct = {(stems[item], path) for item, path in paths.items()}
        uses = Counter(stem.casefold() for stem, _ in distinct)
        clashing = [item for item, stem in stems.items() if uses[stem.casefold()] > 1 and stem != paths[item]]
        if not clashing:
            return {item: stem[len(top) + 1 :] for item, stem in stems.items()}
        stems |= {item: paths[item] for item in clashing}


def _with_parents(folder: str) -> list[Path]:
    return [Path(folder), *Path(folder).parents]


class _FolderWriter:
    def __init__(
        self, folder: Path, task: BulkTask, stems: dict[Item, str], guard: Callable[[str], None], painter: Painter
    ) -> None:
        self._painter = painter
        self._folder = folder
        self._task = task
        self._stems = stems
        self._guard = guard

    def add(self, span: Span) -> None:
        for part in unpadded(span, self._task):
            self._add(part)

    def _add(self, span: Span) -> None:
        masks = _masks_of(span, self._task, self._painter)
        stem = self._stems[span.item]
        digits = len(str((span.item.rows or 1) - 1))
        for name, array in masks.items():
            base = Path(default_name(name) if len(masks) > 1 else "", stem)
            (self._folder / (base if span.item.rows != 1 else base.parent)).mkdir(parents=True, exist_ok=True)
            for index in range(span.rows):
                path = f"{base}.png" if span.item.rows == 1 else f"{base}/{span.start + index:0{digits}}.png"
                self._guard(path)
                with (self._folder / path).open("wb") as file:
                    _write(file, array[index, ...])


def _overwrite_guard(folder: Path, items: Sequence[Item]) -> Callable[[str], None]:
    """Refuses a mask's name if an input has it or, in a folder that lies among the inputs, anything but a mask."""
    inputs = {os.path.realpath(item.name) for item in items}
    homes = {os.path.split(item.name)[0] for item in items if item.path}
    is_among = str(folder) in map(os.path.realpath, homes) or any(
        folder.is_relative_to(os.path.realpath(base)) for base in {item.base for item in items} if base
    )

    def guard(name: str) -> None:
        path = folder / name
        if str(path) in inputs or (is_among and path.exists() and not is_mask(path)):
            raise UsageError(f"A mask would replace the picture {path}. Choose another --output.")

    return guard


@contextmanager
def to_folder(folder: Path, task: BulkTask, items: Sequence[Item]) -> Iterator[_FolderWriter]:
    """The masks appear together at the end. Other files in the folder stay."""
    stems = _stems(items)
    exists = folder.exists()
    guard = _overwrite_guard(folder, items if exists else ())
    # Most clashes can be seen before any work is spent.
    if exists:
        for stem in stems.values():
            guard(f"{stem}.png")
    with staging(folder if exists else folder.parent) as partial, closing(Painter(task)) as painter:
        yield _FolderWriter(partial, task, stems, guard, painter)
        files.sync_file_system(partial)
        _move(partial, folder)
        files.sync_moves(folder)


def _move(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for entry in source.iterdir():
            _move(entry, target / entry.name)
    else:
        files.replace(source, target)


class _PngWriter:
    def __init__(self, file: IO[bytes], task: BulkTask) -> None:
        self._file = file
        self._task = task

    def add(self, span: Span) -> None:
        with closing(Painter(self._task)) as painter:
            masks = _masks_of(span, self._task, painter)
        if len(masks) > 1:
            raise FieldmodelError(f"A .png holds one mask, but the model gives {', '.join(masks)}. Name a folder.")
        for array in masks.values():
            _write(self._file, array[0, ...])


@contextmanager
def to_png(path: Path, task: BulkTask, rows: int) -> Iterator[_PngWriter]:
    if rows != 1:
        raise UsageError(f"A .png holds one mask, but there are {rows} pictures. Name a folder for them.")
    with replacing(path) as file:
        yield _PngWriter(file, task)
