"""Turns what a user gives (files, folders, patterns, and from Python also bytes and arrays) into a job's items.

A file that cannot be read becomes an item with a `problem`, so that it keeps its place and is reported. A job never
reads its own output: the output path is left out of every folder and pattern, and so are masks of an earlier job.
"""

from __future__ import annotations

# Names stay as they were typed, and a million Path objects would be slow.
# ruff: noqa: PTH111, PTH112, PTH113, PTH116, PTH118, PTH120, PTH123
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from agent.bulk._outputs import is_mask
from agent.bulk._readers import MemoryArray, match_inputs
from agent.bulk._types import BulkTask, Item, Kind
from agent.errors import InvalidInput
from agent.host.files import temporary_file
from agent.media import dataframes, frames
from model_contracts.tensors import as_array

_ARRAYS = (".npy", ".npz")
# We cannot decode the formats on the last line. They are listed so that such a file is reported, and not skipped.
_IMAGES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".pnm", ".ppm", ".pgm", ".pbm",
    ".avif",
    ".heic", ".heif", ".jxl", ".jp2",
)  # fmt: skip
_IMAGE_MAGIC = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|II[*+]\0|MM\0[*+]|\0\0\0(?s:.)ftypavi[fs]")
_MOTION_JPEGS = (".mjpeg", ".mjpg")
_VIDEOS = (
    ".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".flv", ".wmv",
    ".ogv", ".h264", ".264", ".h265", ".hevc", ".ivf", ".y4m",
)  # fmt: skip
_SOUNDS = (".wav", ".wave", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
# Workbooks are listed so that their owners are told to save them as CSV.
_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".ods")
_SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "array": _ARRAYS,
    "image": _IMAGES + _MOTION_JPEGS + _VIDEOS,
    "sound": _SOUNDS,
    "table": _TABLES,
}
_VIDEO_MAGIC = re.compile(rb"(?s:.{4})ftyp(?!avi[fs]|hei|hev|mif1|msf1|M4A)|\x1aE\xdf\xa3|RIFF(?s:.{4})AVI ")
# For a file whose name does not tell, such as a pipe.
_MAGIC: dict[Kind, re.Pattern[bytes]] = {
    "array": re.compile(rb"\x93NUMPY|PK\x03\x04"),
    "image": re.compile(b"|".join([_IMAGE_MAGIC.pattern, _VIDEO_MAGIC.pattern])),
    "sound": re.compile(rb"(?:RIFF|RF64)(?s:.{4})WAVE|fLaC"),
}
_KINDS = "images, numpy files, videos, sound or CSV files"
_CLUTTER = (
    "__MACOSX",
    "@eaDir",
    "$RECYCLE.BIN",
    "$Recycle.Bin",
    "System Volume Information",
    "Thumbs.db",
    "desktop.ini",
)
_WILD = re.compile(r"[*?[]")
_DIGITS = re.compile(r"([0-9]+)")


class FileFinder:
    def __init__(self, stack: ExitStack, output: Path | None) -> None:
        """`stack` keeps what is read from pipes."""
        self._stack = stack
        self._output = os.path.realpath(output) if output else None
        self._passed_over = 0
        # Of those, the ones that could have been read.
        self.inputs_passed_over = 0

    @property
    def remark(self) -> str | None:
        """A warning about the files that were skipped, if any were."""
        count = self._passed_over
        if not count:
            return None
        hint = ' A folder gives one kind of file, and images first. Others are read by a pattern, such as "*.npy".'
        what = "s of other kinds" if count > 1 else " of another kind"
        return f"Passed over {count} file{what}.{hint if self.inputs_passed_over else ''}"

    def find(self, names: Iterable[str]) -> list[Item]:
        return [item for name in names for item in self._expand(name)]

    def _expand(self, name: str) -> list[Item]:
        name = name if os.path.lexists(name) else os.path.expanduser(name)
        # Windows takes both, and the names in the results would be a mixture.
        name = name.replace("/", os.sep)
        if os.path.isdir(name):
            return self._select(name, name, list(self._walk(name, ())), f"It holds no {_KINDS}.")
        if os.path.lexists(name) or not _WILD.search(name):
            return [self._file(name, named=True)]
        # A folder that exists is meant as it stands, even "scans [2024]".
        start = name
        while _WILD.search(start) and not os.path.isdir(start):
            start = os.path.dirname(start)
        found = {path for match in self._matches(name, start) for path in self._walk(match, ())}
        return self._select(name, start or ".", list(found), f"It matches no {_KINDS}.")

    def _matches(self, pattern: str, start: str) -> Iterator[str]:
        """As in a shell, ** follows no links. `glob.glob` would go round a loop of them."""
        parts = [part if part == "**" else re.sub(r"\*+", "*", part) for part in _parts(pattern[len(start) :]) if part]
        if parts[-1] == "**":
            parts.append("*")
        hidden_wanted = any(part.startswith(".") for part in parts)
        # A pattern that starts in the output's folder asks for masks beside the pictures.
        beside = self._is_output(start or ".")
        for match in Path(start).glob("/".join(parts)):
            below = match.relative_to(start)
            is_hidden = not hidden_wanted and any(map(_is_hidden, below.parts))
            # The files in such a folder are matches themselves.
            is_covered = parts[-2:] == ["**", "*"] and match.is_dir()
            if not is_hidden and not is_covered and (beside or not self._is_output(str(match))):
                yield os.path.join(start, below)

    def _select(self, name: str, base: str, paths: list[str], otherwise: str) -> list[Item]:
        """Arrays and tables beside images or sound are their labels or earlier results, so only one kind counts."""
        unlistable = [path for path in paths if path.endswith(os.sep)]
        if self._is_output(base):
            paths = [path for path in paths if not is_mask(Path(path))]
        kinds = [list(filter(_is_image, paths))]
        for suffixes in (_ARRAYS, _VIDEOS + _MOTION_JPEGS, _SOUNDS, _TABLES):
            kinds.append([path for path in paths if path.lower().endswith(suffixes)])
        wanted = next(filter(None, kinds), [])
        self._passed_over += len(paths) - len(wanted) - len(unlistable)
        self.inputs_passed_over += sum(map(len, kinds)) - len(wanted)
        items = [self._file(path) for path in sorted(wanted + unlistable, key=_natural_order)]
        for item in items:
            item.base = base
        return items or [Item(name, base=base, rows=None, problem=otherwise)]

    def _walk(self, path: str, above: tuple[str, ...]) -> Iterator[str]:
        """The files at or below `path`. A folder that cannot be listed is given with a slash at its end."""
        if not os.path.isdir(path):
            yield path
            return
        real = os.path.realpath(path)
        if real in above:
            # A loop of links.
            return
        try:
            entries = list(os.scandir(path))
        except OSError:
            yield os.path.join(path, "")
            return
        for entry in entries:
            if not _is_hidden(entry.name) and os.path.join(real, entry.name) != self._output:
                yield from self._walk(entry.path, (*above, real))

    def _is_output(self, path: str) -> bool:
        return self._output is not None and Path(os.path.realpath(path)).is_relative_to(self._output)

    def _file(self, name: str, *, named: bool = False) -> Item:
        item = Item(name, name, kind=_kind_by_name(name))
        try:
            info = os.stat(name)
            if stat.S_ISDIR(info.st_mode):
                return Item(name, rows=None, problem="This user may not list it.")
            if not stat.S_ISREG(info.st_mode):
                if not named:
                    # A pipe that nobody writes to would hold up the job for ever.
                    raise OSError(0, "It is not a plain file")
                copy, item.path = self._stack.enter_context(temporary_file())
                with open(name, "rb") as pipe:
                    shutil.copyfileobj(pipe, copy)
                info = os.fstat(copy.fileno())
            item.size = info.st_size
        except OSError as error:
            return _unreadable(item, f"{error.strerror}.")
        return _examined(item)


def _kind_by_name(name: str) -> Kind:
    lower = name.lower()
    return next((kind for kind, suffixes in _SUFFIXES.items() if lower.endswith(suffixes)), "unknown")


def _examined(item: Item) -> Item:
    """Tell its kind by its first bytes if its name does not, and count its frames if it has several."""
    if item.is_array:
        return item
    name = item.name.lower()
    try:
        with item.opened() as file:
            head = file.read(frames.HEAD_BYTES)
        is_named = item.kind != "unknown"
        if not is_named:
            item.kind = next((kind for kind, magic in _MAGIC.items() if magic.match(head)), "unknown")
        is_jpeg = head.startswith(frames.JPEG_START)
        if _VIDEO_MAGIC.match(head) or (name.endswith(_VIDEOS) and not is_jpeg):
            item.rows = None
            item.frames = frames.survey_video(item.opened)
        elif name.endswith(_MOTION_JPEGS + _VIDEOS):
            item.frames = frames.survey_jpegs(item.opened, is_named_so=True)
        elif is_jpeg:
            # To count them is to read the whole file. That would double the reading of a folder of photos, so a .jpg
            # is looked at only when its turn comes.
            item.frames = None if is_named else frames.survey_jpegs(item.opened, is_named_so=False)
        else:
            item.frames = frames.survey_image(item.opened, head)
    except InvalidInput as error:
        return _unreadable(item, str(error))
    item.rows = item.frames.length if item.frames else 1
    return item


def _unreadable(item: Item, problem: str) -> Item:
    item.problem = problem
    if item.is_array or item.name.lower().endswith(_VIDEOS + _MOTION_JPEGS):
        item.rows = None
    return item


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def _head(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(12)


def _is_image(path: str) -> bool:
    if path.lower().endswith(_IMAGES):
        return True
    if path.lower().endswith(_MOTION_JPEGS):
        return False
    with suppress(OSError):
        return os.path.isfile(path) and bool(_IMAGE_MAGIC.match(_head(path)))
    return False


def _parts(path: str) -> list[str]:
    return path.replace(os.sep, "/").split("/")


def _natural_order(path: str) -> tuple[list[list[str | int]], str]:
    """As a file manager sorts: 2.png before 10.png, whatever the case."""
    parts = (_DIGITS.split(part.casefold()) for part in _parts(path))
    return [[int(run) if index % 2 else run for index, run in enumerate(part)] for part in parts], path


def items_of(inputs: Any, task: BulkTask, finder: FileFinder) -> list[Item]:
    """The items for what a Python caller gave."""
    if dataframes.is_data_frame(inputs):
        inputs = dataframes.arrays_of(inputs, task.signature)
    is_array = hasattr(inputs, "__array__") or hasattr(inputs, "__array_interface__")
    if not (is_array or isinstance(inputs, Mapping)):
        if not (_is_file(inputs) or isinstance(inputs, Iterable)):
            raise InvalidInput(f"Give arrays, paths, patterns or images' bytes, not {type(inputs).__name__}.")
        inputs = [inputs] if _is_file(inputs) else list(inputs)
        if all(map(_is_file, inputs)):
            return [item for index, each in enumerate(inputs) for item in _files(each, index, finder)]
    named = inputs if isinstance(inputs, Mapping) else {"": inputs}
    offered = {name: lambda name=name: _as_source(named[name]) for name in named}
    return [Item("array", kind="array", sources=match_inputs(offered, task.signature))]


def _is_file(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(value, "read")


def _files(value: Any, index: int, finder: FileFinder) -> list[Item]:
    if isinstance(value, str | os.PathLike):
        return finder.find([os.fsdecode(value)])
    if hasattr(value, "encoding"):
        raise InvalidInput("A file was opened as text. Give its path, or open it with 'rb'.")
    data = bytes(value.read() if hasattr(value, "read") else value)
    item = _examined(Item(f"image-{index}", size=len(data), kind="unknown", data=data))
    if item.kind == "array":
        # Numpy files are read only by path.
        item.kind = "image"
    return [item]


def _as_source(value: Any) -> MemoryArray:
    is_bytes = isinstance(value, list | tuple) and value and isinstance(value[0], bytes)
    try:
        return MemoryArray(np.array(value, object) if is_bytes else as_array(value))
    except ValueError:
        raise InvalidInput("The rows differ in shape, so they make no one array. Give one shape at a time.") from None
