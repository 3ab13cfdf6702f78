"""Finds and reads Keras files, takes their tensors out to leave a small skeleton, and puts them back.

A file's format goes by its first bytes, never by its ending: HDF5, or the zip archive that Keras calls .keras.
"""

import functools
import io
import json
import posixpath
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from agent.builder.context import Weights
from agent.builder.folder import Folder
from model_contracts.config import Dialect
from model_contracts.errors import ContractError
from model_contracts.folder import KERAS_SUFFIXES

_WEIGHTS = "model.weights.h5"
_CONFIG = "config.json"
_METADATA = "metadata.json"
_MAX_ARCHITECTURE_BYTES = 16 * 2**20
_ZIPPED_ON_UNIX = 3
_OPTIMIZER_GROUPS = ("optimizer_weights", "optimizer", "metrics", "_compile_metrics")


def find(folder: Folder) -> list[str]:
    """Files with a Keras ending, but for data sets, which are often HDF5 too."""
    names = [name for name in folder.files if name.lower().endswith(KERAS_SUFFIXES)]
    return [name for name in names if not _is_other_hdf5(folder.files[name])]


def find_architectures(folder: Folder) -> list[str]:
    # A data set may hold thousands of JSON files, but a model's lies beside its weights or at the top.
    places = {"", *map(posixpath.dirname, find(folder))}
    names = (name for name in folder.files if posixpath.dirname(name) in places)
    return [name for name in names if read_architecture(folder.files[name])]


def is_keras_file(path: Path) -> bool:
    if not path.is_file():
        return False
    if h5py.is_hdf5(path):
        return True
    with path.open("rb") as file:
        return file.read(4) == b"PK\3\4"


def read_architecture(path: Path) -> Any:
    """The configuration in a file that `model.to_json()` wrote, or None for any other file."""
    if path.suffix.lower() != ".json" or not path.is_file() or path.stat().st_size > _MAX_ARCHITECTURE_BYTES:
        return None
    try:
        config = json.loads(path.read_bytes())
    except ValueError:
        return None
    return config if isinstance(config, dict) and {"class_name", "config"} <= set(config) else None


def _is_other_hdf5(path: Path) -> bool:
    try:
        with h5py.File(path, "r", locking=False) as file:
            return not {"model_weights", "layer_names", "layer_names0", "vars", "layers"} & {*file, *file.attrs}
    except OSError:
        return False


def split(path: Path, weights: Weights, work: Path) -> tuple[bytes, list[str]]:
    """Add the file's tensors to `weights`. Return the skeleton, and the names of the optimizer's tensors."""
    if h5py.is_hdf5(path):
        return _split_hdf5(h5py.File(path, "r", locking=False), weights)
    with zipfile.ZipFile(path) as archive:
        if not {_WEIGHTS, _CONFIG} <= set(archive.namelist()):
            raise ContractError(f"{path.name} is not a Keras model: it lacks {_WEIGHTS}. Save it with model.save().")
        members = {name: archive.read(name) for name in archive.namelist() if name != _WEIGHTS}
        tensors = archive.extract(_WEIGHTS, tempfile.mkdtemp(dir=work))
    _require_utf8_vocabularies(members, path.name)
    members[_WEIGHTS], dropped = _split_hdf5(h5py.File(tensors, "r", locking=False), weights)
    members[_METADATA] = json.dumps({"keras_version": json.loads(members[_METADATA])["keras_version"]}).encode()
    return _zipped(members), dropped


def _require_utf8_vocabularies(members: dict[str, bytes], file: str) -> None:
    """Keras writes them in the encoding of the trainer's system, and does not say which that was."""
    try:
        for name, data in members.items():
            if posixpath.basename(name) == "vocabulary.txt":
                data.decode()
    except UnicodeDecodeError:
        raise ContractError(
            f"A vocabulary in {file} is not in UTF-8, as happens on Windows. "
            "Set PYTHONUTF8=1 for the program that trains and saves the model."
        ) from None


def _split_hdf5(source: Any, weights: Weights) -> tuple[bytes, list[str]]:
    buffer = io.BytesIO()
    dropped = []

    def portable(name: str) -> str:
        """On Windows, Keras 2 joins the parts of a group's path with backslashes, and no other system finds those."""
        return name.replace("\\", "/") if _has_new_layout(source) else name

    def copy(group: Any, target: Any) -> None:
        for key, value in group.attrs.items():
            if key != "training_config":
                target.attrs[key] = value
        for name, item in _members(group):
            if group.name == "/" and portable(name).partition("/")[0] in _OPTIMIZER_GROUPS:
                drop(item)
            elif isinstance(item, h5py.Group):
                copy(item, target.require_group(portable(name)))
            else:
                weights.add(portable(item.name[1:]), item.shape, functools.partial(_read, source, item.name))

    def drop(item: Any) -> None:
        if isinstance(item, h5py.Group):
            for _, member in _members(item):
                drop(member)
        else:
            dropped.append(portable(item.name[1:]))

    with h5py.File(buffer, "w") as skeleton:
        copy(source, skeleton)
    return buffer.getvalue(), dropped


def _has_new_layout(file: Any) -> bool:
    return "vars" in file and not _has_old_layout(file)


def _has_old_layout(file: Any) -> bool:
    return "model_weights" in file or any(key.startswith("layer_names") for key in file.attrs)


def _members(group: Any) -> Iterator[tuple[str, Any]]:
    """Refuses links and external data, through which a file could publish any other file of the machine."""
    for name in sorted(group):
        is_link = not isinstance(group.get(name, getlink=True), h5py.HardLink)
        if is_link or _is_external(group[name]):
            raise ContractError(f"The Keras file keeps {name!r} in another file. Save it again as one file.")
        yield name, group[name]


def _is_external(item: Any) -> bool:
    return isinstance(item, h5py.Dataset) and bool(item.external or item.is_virtual)


def _read(file: Any, name: str) -> Any:
    dataset = file[name]
    return np.asarray(dataset[()], object if dataset.dtype.kind == "O" else None)


def _zipped(members: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(members):
            # With a fixed date and system, equal contents give equal bytes.
            entry = zipfile.ZipInfo(name)
            entry.create_system = _ZIPPED_ON_UNIX
            archive.writestr(entry, members[name])
    return buffer.getvalue()


def join(skeleton: Path, weights: Weights, folder: Path) -> Path:
    """Write the whole file, under the ending by which Keras knows its layout."""
    if h5py.is_hdf5(skeleton):
        with h5py.File(skeleton, "r", locking=False) as file:
            path = folder / ("model.h5" if _has_old_layout(file) else _WEIGHTS)
        _join_hdf5(skeleton.read_bytes(), weights, path)
        return path
    with zipfile.ZipFile(skeleton) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    tensors = folder / _WEIGHTS
    _join_hdf5(members.pop(_WEIGHTS), weights, tensors)
    path = folder / "model.keras"
    path.write_bytes(_zipped(members))
    # A device's clock may read 1970, which is before a zip file's first date.
    with zipfile.ZipFile(path, "a", strict_timestamps=False) as archive:
        archive.write(tensors, _WEIGHTS)
    tensors.unlink()
    return path


def _join_hdf5(skeleton: bytes, weights: Weights, path: Path) -> None:
    # An earlier build's Keras may still hold the file open.
    path.unlink(missing_ok=True)
    path.write_bytes(skeleton)
    with h5py.File(path, "r+", locking=False) as file:
        for name in weights.variables():
            value = weights.read(name)
            file.create_dataset(name, data=value, dtype=h5py.string_dtype() if value.dtype == object else None)


@dataclass(frozen=True)
class KerasRecord:
    """What a Keras file says of itself."""

    version: str | None
    backend: str | None
    # None if the file holds only weights.
    config: Any
    # That of .weights.h5, which Keras 3 and the last releases of Keras 2 write alike, with no version.
    new_layout: bool = False
    # In that layout, only Keras 3 does, and not in its first releases.
    names_layers: bool = False

    @property
    def is_keras3(self) -> bool:
        return self.version >= "3" if self.version else self.new_layout

    @property
    def dialect(self) -> Dialect:
        return "keras3" if self.is_keras3 else "keras2"


def read_record(path: Path) -> KerasRecord:
    if not h5py.is_hdf5(path):
        with zipfile.ZipFile(path) as archive:
            metadata, described = (json.loads(archive.read(name)) for name in (_METADATA, _CONFIG))
        return KerasRecord(metadata["keras_version"], "tensorflow", described)
    with h5py.File(path, "r", locking=False) as file:
        version, backend, config = (_text(file.attrs.get(key)) for key in ("keras_version", "backend", "model_config"))
        new_layout = _has_new_layout(file)
        names_layers = new_layout and "name" in file["vars"].attrs
    return KerasRecord(version, backend, config and json.loads(config), new_layout, names_layers)


def _text(attribute: str | bytes | None) -> str | None:
    return attribute.decode() if isinstance(attribute, bytes) else attribute
