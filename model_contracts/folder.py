"""Finds model.toml and any ready file in a model folder, or in a .zip of one."""

import os
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from model_contracts.config import Graph, ModelConfig
from model_contracts.errors import ContractError
from model_contracts.model_toml import CONFIG_FILE, parse_config

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
KERAS_SUFFIXES = (".h5", ".hdf5", ".keras")
# Files that their own runtime serves as they are.
READY_SUFFIXES = (".tflite", ".onnx")
# How the Edge TPU compiler and Vela end the name of a file that they have compiled.
_TWIN = re.compile(r"_(edgetpu|vela)(?=\.tflite\Z)", re.IGNORECASE)
# No one suffix shows TensorFlow: PyTorch Lightning writes .ckpt files, Faiss .index files and Unity .meta files.
_CHECKPOINT = re.compile(r"(^|/)checkpoint$|\.data-\d{5}-of-\d{5}$|ckpt[^/]*\.(index|meta)$")
# Models of PyTorch, scikit-learn, Core ML, TensorRT and Darknet, and ONNX Runtime's reduced form.
_FOREIGN = (".pt", ".pth", ".torchscript", ".safetensors", ".joblib", ".mlmodel", ".engine", ".weights", ".ort")
_DEFAULT_ENTRY = re.compile(rb"\bdef\s+inference\b")


def read_config(path: Path) -> ModelConfig:
    """The folder's model.toml, with graph.file filled in if the model is a ready file.

    A SavedModel, a whole Keras file or a ready file describes itself, and may come without one. A ready file may even
    come without a folder.
    """
    if path.is_dir():
        name = default_name(path.resolve().name)
        return _config(path, name, _files_in(path), lambda file: _read(path / file))
    if is_ready_file(path.name) and path.is_file():
        return ModelConfig(default_name(path.stem), Graph(file=path.name))
    with open_zip(path) as (archive, top, members):
        return _config(path, default_name(top or path.stem), list(members), lambda file: archive.read(members[file]))


def _files_in(folder: Path) -> list[str]:
    """Without hidden folders and virtual environments, which are never published and may hold other models."""
    found: list[str] = []
    for parent, folders, names in os.walk(folder):
        inner = Path(parent).relative_to(folder)
        if inner.parts and "pyvenv.cfg" in names:
            folders.clear()
            continue
        folders[:] = [each for each in folders if not each.startswith(".")]
        found += [(inner / name).as_posix() for name in names]
    return found


def _config(path: Path, name: str, files: list[str], read: Callable[[str], bytes]) -> ModelConfig:
    config = parse_config(read(CONFIG_FILE), name) if CONFIG_FILE in files else _without_toml(path, name, files)
    ready = _ready_among(files)
    if config.graph.file or not ready or _has_other_model(config, files, read):
        return config
    if len(ready) > 1:
        raise ContractError(
            f"The folder holds several models: {', '.join(ready[:8])}. Name one as file under [graph] in model.toml."
        )
    return replace(config, graph=replace(config.graph, file=ready[0]))


def _ready_among(files: list[str]) -> list[str]:
    visible = [file for file in files if not any(part.startswith(".") for part in file.split("/"))]
    twins = {twin for file in visible for twin in twins_of(file, visible)}
    return sorted(file for file in visible if is_ready_file(file) and file not in twins)


def own_ready_files(path: Path) -> list[str]:
    """Those that could be the folder's model, whatever its model.toml says. Empty if they are exports of another."""
    if path.is_dir():
        files = _files_in(path)
    elif is_ready_file(path.name):
        files = [path.name]
    else:
        with open_zip(path) as (_, _, members):
            files = list(members)
    return [] if _has_tensorflow_files(files) else _ready_among(files)


def _has_tensorflow_files(files: list[str]) -> bool:
    names = map(str.lower, files)
    return any(name.endswith((*SAVED_MODEL_FILES, *KERAS_SUFFIXES)) or _CHECKPOINT.search(name) for name in names)


def _has_other_model(config: ModelConfig, files: list[str], read: Callable[[str], bytes]) -> bool:
    """A ready file beside a TensorFlow model is taken to be an export of that."""
    graph = config.graph
    if graph.entry or graph.weights or graph.dialect or _has_tensorflow_files(files):
        return True
    has_graph = any(file.endswith((".pb", ".pbtxt", ".meta")) for file in files)
    if has_graph and any(each.node for each in config.inputs):
        return True
    is_typed = config.inputs and all(each.dtype for each in config.inputs)
    return bool(is_typed) and any(_DEFAULT_ENTRY.search(read(file)) for file in files if file.endswith(".py"))


def is_ready_file(name: str | None) -> bool:
    return (name or "").lower().endswith(READY_SUFFIXES)


def twins_of(name: str, files: Collection[str]) -> list[str]:
    """The files that were compiled from this one for an accelerator."""
    if not name.lower().endswith(".tflite"):
        return []
    return sorted(file for file in files if file != name and _TWIN.sub("", file) == name)


def default_name(folder_name: str) -> str:
    plain = "".join(c for c in unicodedata.normalize("NFKD", folder_name) if not unicodedata.combining(c))
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", plain).strip("_.-")[:100] or "model"


@contextmanager
def open_zip(path: Path) -> Iterator[tuple[zipfile.ZipFile, str, dict[str, zipfile.ZipInfo]]]:
    """The archive, the name of its one top folder if it has one, and its files by their path below that."""
    if not path.exists():
        raise ContractError(f"{path} does not exist. Name a model folder, or a .zip of one.")
    if not path.is_file() or path.suffix.lower() != ".zip":
        raise ContractError(
            f"{path} is not a model folder, a .zip of one, a .tflite or an .onnx. Name the folder that holds it."
        )
    try:
        with zipfile.ZipFile(path) as archive:
            top, members = _members(archive, path)
            yield archive, top, members
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, PermissionError) as error:
        raise ContractError(f"{path} cannot be unpacked ({error}). Zip the model folder again.") from None


def _members(archive: zipfile.ZipFile, path: Path) -> tuple[str, dict[str, zipfile.ZipInfo]]:
    found = {}
    for member in archive.infolist():
        name = member.filename.replace("\\", "/")
        inner = PurePosixPath(name)
        if inner.is_absolute() or ".." in inner.parts:
            raise ContractError(f"{path} holds {name!r}, which leads out of the folder. Zip the model folder again.")
        if member.flag_bits & 1:
            raise ContractError(f"{path} is encrypted. Zip the model folder again without a password.")
        if inner.parts and not name.endswith("/") and inner.parts[0] != "__MACOSX":
            found[inner] = member
    visible = [inner for inner in found if not inner.parts[0].startswith(".")]
    tops = {inner.parts[0] for inner in visible}
    top = tops.pop() if len(tops) == 1 and all(len(inner.parts) > 1 for inner in visible) else ""
    return top, {inner.relative_to(top).as_posix(): m for inner, m in found.items() if inner.is_relative_to(top)}


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except (PermissionError, IsADirectoryError) as error:
        raise ContractError(f"{file} cannot be read: {error.strerror}. Make it a readable file.") from None


def _without_toml(path: Path, name: str, files: list[str]) -> ModelConfig:
    for file in files:
        if file.lower() in (CONFIG_FILE, f"{CONFIG_FILE}.txt"):
            raise ContractError(f"{path} has {file} but no {CONFIG_FILE}. Rename it.")
    if inner := sorted(str(PurePosixPath(file).parent) for file in files if file.endswith(f"/{CONFIG_FILE}")):
        raise ContractError(f"{path} has no {CONFIG_FILE}, but folders in it do: {', '.join(inner[:8])}. Name one.")
    if any(file.lower().endswith((*SAVED_MODEL_FILES, *KERAS_SUFFIXES, *READY_SUFFIXES)) for file in files):
        return ModelConfig(name)
    if not _has_tensorflow_files(files) and (foreign := [file for file in files if file.lower().endswith(_FOREIGN)]):
        raise ContractError(f"{path} holds {foreign[0]}, which is not served. Export the model as .onnx or .tflite.")
    raise ContractError(f"{path} has no {CONFIG_FILE}. Run `fieldmodel scaffold` on the folder to write one.")
