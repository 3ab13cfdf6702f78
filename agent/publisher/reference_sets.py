"""Reads a reference set as requests to the model. It stays with the trainer: only its profile is published."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from agent.errors import FieldmodelError
from agent.install import profiling
from agent.install.installer import ProvedBuild
from agent.ipc.frames import Tensors
from agent.serving.inputs import check_inputs
from model_contracts.drift import MAX_REFERENCE_ROWS, MIN_REFERENCE_ROWS, Profile
from model_contracts.errors import ContractError
from model_contracts.predictions import spread
from model_contracts.state import as_called
from model_contracts.tensors import FREE, STRING, Signature, Tensor, TensorSpec

_PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".pgm", ".ppm")
_REQUEST_BYTES = 4 << 20

_Arrays = dict[str, np.typing.NDArray[np.generic]]


def require_readable(path: Path) -> None:
    """Fail now, and not after a long build."""
    if not path.exists():
        raise FieldmodelError(f"There is no reference set at {path}. Name an .npz file, or a folder of pictures.")


async def profile_of(path: Path, proved: ProvedBuild) -> Profile:
    graph = proved.build.of_graph().signatures[0]
    # What is being measured, for the message if that fails.
    current = path

    def requests() -> Iterator[Tensors]:
        nonlocal current
        if not path.is_dir():
            yield from _of_arrays(path, graph)
            return
        for current in _pictures_in(path, graph):
            yield {graph.inputs[0].name: Tensor.from_array(np.array([current.read_bytes()], object))}

    try:
        profile = await profiling.record(proved, requests())
    except (FieldmodelError, ContractError, OSError) as error:
        raise FieldmodelError(f"{current} cannot be used as a reference. {error}") from None
    if profile is None:
        raise FieldmodelError(
            f"{path} cannot be used as a reference. It needs at least {MIN_REFERENCE_ROWS} rows of real data."
        )
    return profile


def _pictures_in(folder: Path, graph: Signature) -> list[Path]:
    spec = graph.inputs[0]
    if len(graph.inputs) > 1 or not (spec.image or spec.dtype == STRING):
        raise FieldmodelError("A folder suits only a model whose one input has `image` in model.toml. Give an .npz.")
    found = [
        path
        # By their parts, since paths on Windows sort without regard to case.
        for path in sorted(folder.rglob("*"), key=lambda path: path.parts)
        if path.suffix.lower() in _PICTURES and not any(part[0] == "." for part in path.relative_to(folder).parts)
    ]
    if not found:
        raise FieldmodelError("It holds no pictures.")
    return [found[row] for row in spread(len(found), MAX_REFERENCE_ROWS)]


def _of_arrays(path: Path, graph: Signature) -> Iterator[Tensors]:
    called = as_called(graph)
    arrays = _read(path, called)
    # An array with one axis more than its input has a whole request in each place along it.
    stacked = {spec.name for spec in called.inputs if _is_stacked(arrays[spec.name], spec)}
    counts = {len(array) for array in arrays.values() if array.ndim}
    if len(counts) != 1 or 0 in counts:
        raise FieldmodelError(f"Its arrays must have as many rows as each other, and not {sorted(counts)}.")
    count = counts.pop()
    # The steps of a sequence must stay next to each other.
    rows = list(range(min(count, MAX_REFERENCE_ROWS))) if graph.state else spread(count, MAX_REFERENCE_ROWS)
    fixed = [spec.shape[0] for spec in called.inputs if spec.shape and spec.shape[0] != FREE]
    if stacked or graph.state:
        step = 1
    else:
        step = fixed[0] if fixed else math.ceil(_REQUEST_BYTES * count / sum(a.nbytes for a in arrays.values()))

    def request(taken: list[int]) -> Tensors:
        picked = {
            name: array[taken[0], ...] if name in stacked else array[taken] if array.ndim else array
            for name, array in arrays.items()
        }
        tensors = {spec.name: _as_tensor(picked[spec.name], spec) for spec in called.inputs}
        return check_inputs(called, tensors, in_stream=True)

    batches = (rows[start : start + step] for start in range(0, len(rows), step))
    requests = (request(batch) for batch in batches if len(batch) == step or not fixed)
    if graph.state:
        steps = list(requests)
        yield {name: Tensor.from_array(np.stack([each[name].to_array() for each in steps])) for name in arrays}
    else:
        yield from requests


def _read(path: Path, called: Signature) -> _Arrays:
    names = [spec.name for spec in called.inputs]
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            if len(names) == 1:
                return {names[0]: loaded}
            raise FieldmodelError(f"The model has the inputs {names}, so it needs an .npz with an array for each.")
        with loaded:
            if missing := [name for name in names if name not in loaded.files]:
                raise FieldmodelError(
                    f"It has no array for the input {missing[0]!r}; it has {loaded.files}. "
                    f"Save it as np.savez(..., {missing[0]}=...)."
                )
            return {name: loaded[name] for name in names}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError):
        raise FieldmodelError("It is not an .npz or .npy file of plain arrays. Write it with np.savez.") from None


def _is_stacked(array: np.typing.NDArray[np.generic], spec: TensorSpec) -> bool:
    return spec.shape is not None and array.ndim == len(spec.shape) + 1 and spec.fits(array.shape[1:])


def _as_tensor(array: np.typing.NDArray[np.generic], spec: TensorSpec) -> Tensor:
    """Numbers get the input's type, unless they are pixels or a quantised input's own."""
    is_pixels = spec.image is not None and array.dtype == np.uint8
    is_raw = spec.quantization is not None and array.dtype == spec.quantization.dtype
    is_lossy = array.dtype.kind == "f" and not (spec.dtype or "float").startswith("float")
    if array.dtype.kind in "fiub" and spec.dtype not in (None, STRING) and not (is_pixels or is_raw or is_lossy):
        array = array.astype(spec.dtype)
    return Tensor.from_array(np.asarray(array))
