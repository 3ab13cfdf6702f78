"""Reads a capture. docs/formats.md describes it. Any device may have written it, so nothing in it is trusted."""

from __future__ import annotations

import zipfile
from collections import defaultdict
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from agent.errors import InvalidInput
from model_contracts.predictions import ScoredOutput
from model_contracts.tensors import Tensor, TensorSpec

if TYPE_CHECKING:
    from model_contracts.tensors import Array

FORMAT = 1
ABOUT = "about.json"
MAX_BYTES = 256 << 20


class About(msgspec.Struct, frozen=True):
    format: int
    device: str = ""
    model: str = ""
    version: int = 0
    signature: str = ""
    reason: str = ""
    at: str = ""
    # Captures from before feedback lack the rest. `rows` are the request's, and None if it has no batch axis.
    request: str = ""
    rows: list[int] | msgspec.UnsetType | None = msgspec.UNSET
    # By the name that callers use: the input as the graph takes it.
    inputs: dict[str, TensorSpec] = {}
    scored: ScoredOutput | None = None


class CaptureContents(NamedTuple):
    about: About
    inputs: dict[str, Array]
    outputs: dict[str, Array]


def is_capture(path: str | Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (OSError, ValueError, zipfile.BadZipFile, NotImplementedError):
        return False
    return ABOUT in names and any(name.startswith("inputs/") for name in names)


def read_capture(file: str | Path | IO[bytes]) -> CaptureContents:
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InvalidInput(f"It holds over {MAX_BYTES >> 20} MiB, which no capture does.")
            about = msgspec.json.decode(archive.read(ABOUT), type=About)
            if about.format != FORMAT:
                raise InvalidInput(f"It is a capture of format {about.format}. Upgrade fieldmodel to read it.")
            contents = CaptureContents(about, _arrays(archive, "inputs/"), _arrays(archive, "outputs/"))
    except InvalidInput:
        raise
    except Exception:
        raise InvalidInput("It is cut short, or is not a capture.") from None
    if not contents.inputs:
        raise InvalidInput("It is a capture with no inputs.")
    return contents


def _arrays(archive: zipfile.ZipFile, group: str) -> dict[str, Array]:
    arrays = {}
    strings: defaultdict[str, dict[int, bytes]] = defaultdict(dict)
    members = {member.removesuffix(".npy"): member for member in archive.namelist() if member.startswith(group)}
    for key, member in members.items():
        with archive.open(member) as entry:
            array = np.lib.format.read_array(entry, allow_pickle=False)
        name, _, index = key.removeprefix(group).rpartition("/")
        if name and index.isdecimal() and array.dtype == np.uint8 and array.ndim == 1:
            strings[name][int(index)] = array.tobytes()
        else:
            arrays[key.removeprefix(group)] = Tensor.from_array(array).to_array()
    for name, items in strings.items():
        arrays[name] = np.fromiter((items[index] for index in range(len(items))), object)
    return arrays
