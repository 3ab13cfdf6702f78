"""The inputs that a model is proved on: the team's samples, from their .npz file, or else seeded ones."""

import math
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from agent.builder.blobs import Array, Arrays
from agent.builder.faults import listed
from agent.media.images import from_pixels
from model_contracts.errors import ContractError
from model_contracts.model_toml import TRUTH
from model_contracts.release import Allowance
from model_contracts.state import as_called
from model_contracts.tensors import FREE, STRING, Signature, State, Tensor, TensorSpec, layout_of

# How messages name the team's samples, and the label of their case in a build.
SAMPLES = "the samples"

SeedText = Callable[[np.random.Generator], bytes]

_ROWS = 4
# Tried in turn for free sizes: networks that halve their input many times refuse small ones.
_FREE_SIZES = (32, 64, 224, 256, 8, 1)
# Likewise for a stream's chunks, which are often of sound.
_FREE_CHUNKS = (32, 512, 256, 1024, 8, 1)
# A network for whole recordings may need thousands of samples for one step of its output.
_SECOND_OF_SOUND = 16000
# A model with state is proved on at least so many.
STEPS = 12


@dataclass
class SampleArrays:
    """Inputs to one signature, and whatever is known of the right answers."""

    inputs: Arrays
    outputs: Arrays = field(default_factory=dict)
    truth: Array | None = None
    allowances: dict[str, Allowance] | None = None


def largest_error(answers: Arrays, wanted: Arrays) -> float:
    """For choosing among ways to read a model or its samples. `model_contracts.acceptance` is the strict judge."""
    return max((_error(answers[name], array) for name, array in wanted.items() if name in answers), default=0)


def _error(got: Array, wanted: Array) -> float:
    if got.size != wanted.size:
        return math.inf
    # The samples of a sequence may leave out its axis of steps.
    wanted = wanted.reshape(got.shape)
    if object in (got.dtype, wanted.dtype):
        return float(np.any(got != wanted))
    return float(np.abs(np.nan_to_num(got.astype(float)) - np.nan_to_num(wanted.astype(float))).max(initial=0))


def read_arrays(path: Path, name: str, wanted: Collection[str] | None = None) -> tuple[Arrays, list[str]]:
    """The arrays that are wanted, with those for other signatures (SIGNATURE/NAME), and the names of all."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            keys = [key for key in archive.files if wanted is None or key in wanted or "/" in key]
            return {key: Tensor.from_array(archive[key]).to_array() for key in keys}, archive.files
    except (zipfile.BadZipFile, zlib.error, EOFError, AttributeError, ValueError) as error:
        if "allow_pickle" in str(error):
            raise ContractError(
                f"{name} holds an array of Python objects, which is a pickle and is never loaded. "
                "Save plain arrays; for text, use np.array(texts, dtype=bytes)."
            ) from None
        raise ContractError(f"{name} is not a readable .npz ({error}). Write it with np.savez.") from None


def sampled_inputs(signature: Signature, declared: Iterable[State]) -> list[str]:
    """The inputs that samples must hold. The state starts as it does in a stream."""
    fed_back = {state.input for state in (*signature.state, *declared) if state.output}
    return [spec.name for spec in signature.inputs if spec.name not in fed_back]


def read_samples(
    path: Path,
    name: str,
    inputs: Collection[str],
    outputs: Collection[str],
    warnings: list[str],
    aliases: Mapping[str, str] | None = None,
) -> SampleArrays:
    """Where the names of the inputs or outputs are not known yet, every other array goes with the inputs.

    `aliases` leads from other names that an array may have to those of the inputs and outputs.
    """
    ends = {*inputs, *outputs}
    others = {alias: end for alias, end in (aliases or {}).items() if alias not in ends and end in ends}
    arrays, held = read_arrays(path, name, {*ends, *others, TRUTH} if inputs and outputs else None)
    arrays = {others.get(key, key): array for key, array in arrays.items()}
    for each in inputs:
        if each not in arrays:
            raise _no_array(name, each, listed(held) or "none")
    spare = [key for key in held if others.get(key, key) not in arrays]
    if spare:
        warnings.append(
            f"{name} has arrays that are named after no input or output, and so prove nothing: {listed(spare)}."
        )
    truth = None if TRUTH in (*inputs, *outputs) else arrays.pop(TRUTH, None)
    answers = {key: arrays.pop(key) for key in outputs if key in arrays and key not in inputs}
    return SampleArrays(arrays, answers, truth)


def fit_samples(given: SampleArrays, signature: Signature, file: str) -> SampleArrays:
    """Bring the arrays to the signature's types. Outputs may be among `given.inputs` if their names were not known."""
    inputs = {}
    for spec in signature.inputs:
        if spec.name not in given.inputs:
            raise _no_array(file, spec.name, listed(given.inputs) or "no other input")
        inputs[spec.name] = _fit(given.inputs[spec.name], spec, file)
    known = {name: array for name, array in given.inputs.items() if name not in inputs} | given.outputs
    outputs = {spec.name: _as_real(known[spec.name], spec) for spec in signature.outputs if spec.name in known}
    return SampleArrays(inputs, outputs, given.truth)


def fit_sequences(given: SampleArrays, signature: Signature, file: str) -> list[SampleArrays]:
    """The ways to read the samples of a stateful signature as a sequence, the likeliest first.

    Arrays with one axis more than their input have a step in each place along it. Others are cut along their first
    axis into steps of the input's batch size, as Keras's `predict` cuts them. If that size is free, each row is a step,
    or else all are one step. A scalar goes with every step.
    """
    signature = replace(signature, inputs=as_called(signature).inputs)
    arrays = {}
    for spec in signature.inputs:
        if spec.name not in given.inputs:
            raise _no_array(file, spec.name, listed(given.inputs) or "no other input")
        arrays[spec.name] = given.inputs[spec.name]
    answers = fit_samples(given, replace(signature, inputs=()), file).outputs
    readings = []
    for free_rows in (1, None):
        stacked = {spec.name: _as_steps(arrays[spec.name], spec, free_rows, file) for spec in signature.inputs}
        counts = {name: len(array) for name, array in stacked.items()}
        steps = max(counts.values())
        if set(counts.values()) <= {1, steps}:
            inputs = {name: array.repeat(steps // len(array), 0) for name, array in stacked.items()}
            readings.append(SampleArrays(inputs, answers, given.truth, given.allowances))
    if not readings:
        raise ContractError(f"{file}: the inputs must have the same number of steps, but they have {counts}.")
    return readings[:1] if len(readings) > 1 and _shapes(readings[0]) == _shapes(readings[1]) else readings


def _shapes(samples: SampleArrays) -> list[tuple[int, ...]]:
    return [array.shape for array in samples.inputs.values()]


def _as_steps(array: Array, spec: TensorSpec, free_rows: int | None, file: str) -> Array:
    held = list(array.shape)
    if spec.shape is not None and array.ndim == len(spec.shape):
        rows = spec.shape[0] if spec.shape else None
        if rows == FREE:
            # With one axis, it is one of time.
            rows = free_rows if array.ndim > 1 else None
        if rows and array.size and len(array) % rows == 0:
            array = array.reshape(-1, rows, *array.shape[1:])
        else:
            array = array[None]
    elif spec.shape and array.ndim == len(spec.shape) - 1:
        array = array[None, None]
    if not array.ndim or not array.size or not spec.fits(array.shape[1:]):
        raise ContractError(
            f"{file}: {spec.name!r} is {held}, but the model carries state, so it must be a sequence: "
            f"an axis of steps, and then {spec}."
        )
    return np.stack([_fit(array[step, ...], spec, file) for step in range(len(array))])


def _no_array(file: str, name: str, held: str) -> ContractError:
    return ContractError(
        f"{file} has no array for the input {name!r}; it has {held}. Save it as np.savez(..., {name}=...)."
    )


def _fit(array: Array, spec: TensorSpec, file: str) -> Array:
    # The batch size is left to the probes, which may find that any will do.
    loose = TensorSpec(spec.name, spec.dtype, spec.shape and (FREE, *spec.shape[1:]))
    dtype = np.dtype(object if spec.dtype == STRING else spec.dtype)
    array = _as_real(array, spec)
    takes_pixels = spec.image and dtype != np.uint8 and (dtype.kind == "f" or spec.image.range)
    if takes_pixels and array.dtype == np.uint8 and loose.fits(array.shape):
        array = from_pixels(array, spec)
    if not (loose.fits(array.shape) and _converts(array, dtype)):
        held = STRING if array.dtype == object else array.dtype.name
        raise ContractError(f"{file}: {spec.name!r} is {held} {list(array.shape)}, but the input is {spec}.")
    if not array.size:
        raise ContractError(f"{file}: {spec.name!r} is empty. Save at least one sample.")
    return array.astype(dtype, copy=False)


def _as_real(array: Array, spec: TensorSpec) -> Array:
    """Samples of a quantised model may hold its own integers."""
    is_raw = spec.quantization is not None and array.dtype == spec.quantization.dtype
    return spec.quantization.decode(array) if spec.quantization and is_raw else array


def _converts(array: Array, dtype: np.dtype[Any]) -> bool:
    """Text stays text, and only a float may be rounded."""
    if (array.dtype.kind == "O") != (dtype.kind == "O"):
        return False
    return dtype.kind in "fO" or bool((array.astype(dtype) == array).all())


def seeded_inputs(signature: Signature, seed_text: SeedText) -> Iterator[Arrays]:
    """Inputs to try, the likeliest to suit first. They are the same on every run."""
    free = any(FREE in (spec.shape or ())[1:] for spec in signature.inputs)
    tries = [(signature.inputs, size) for size in (_FREE_SIZES if free else (1,))]
    sized = tuple(map(_at_picture_size, signature.inputs))
    if sized != signature.inputs:
        tries.insert(0, (sized, _FREE_SIZES[0]))
    # Where the first size is fixed, the rows may be further in, as in a recurrent state of [2, -1, 128].
    tied = tuple(
        _with_sizes(spec, _ROWS, _ROWS) if spec.shape and spec.shape[0] != FREE else spec for spec in signature.inputs
    )
    if tied != signature.inputs:
        tries += [(tied, size) for size in _FREE_CHUNKS]
    for specs, size in tries:
        generator = np.random.default_rng(0)
        yield {spec.name: _seed(spec, _ROWS, size, generator, seed_text) for spec in specs}
    if free and all(map(_may_be_sound, signature.inputs)):
        generator = np.random.default_rng(0)
        yield {spec.name: _seed(spec, _ROWS, _SECOND_OF_SOUND, generator, seed_text) for spec in signature.inputs}
    if free:
        # With one of each, all free sizes agree.
        generator = np.random.default_rng(0)
        yield {spec.name: _seed(spec, 1, 1, generator, seed_text) for spec in signature.inputs}


def _at_picture_size(spec: TensorSpec) -> TensorSpec:
    """The size that callers' pictures are brought to, which a detector's anchors are made for."""
    if not (spec.image and spec.image.size and spec.shape and len(spec.shape) == 4 and FREE in spec.shape[1:]):
        return spec
    axes, rows, height, width, channels = layout_of(spec)
    sizes = (channels, height, width) if axes == "nchw" else (height, width, channels)
    return replace(spec, shape=(rows, *sizes))


def _may_be_sound(spec: TensorSpec) -> bool:
    """It has at most one free length, with few channels beside it. Text that long would take a network minutes."""
    sizes = (spec.shape or ())[1:]
    is_float = str(spec.dtype).startswith("float")
    return FREE not in sizes or (is_float and sizes.count(FREE) == 1 and max(sizes) <= 2)


def seeded_sequences(signature: Signature, seed_text: SeedText) -> Iterator[Arrays]:
    """Like `seeded_inputs`, for a signature with state. A free batch size may have to be that of the state."""
    rows = [1, *(state.shape[0] for state in signature.state if state.shape and state.shape[0] > 1)]
    inputs = as_called(signature).inputs
    tries = [[_with_sizes(spec, count, size) for spec in inputs] for count in rows for size in _FREE_CHUNKS]
    for specs in dict.fromkeys(map(tuple, tries)):
        generator = np.random.default_rng(0)
        yield {spec.name: np.stack([_seed(spec, 1, 1, generator, seed_text) for _ in range(STEPS)]) for spec in specs}


def _with_sizes(spec: TensorSpec, rows: int, size: int) -> TensorSpec:
    declared = (FREE,) if spec.shape is None else spec.shape
    chosen = [rows if len(declared) > 1 else size, *[size] * len(declared)]
    return replace(spec, shape=tuple(chosen[axis] if each == FREE else each for axis, each in enumerate(declared)))


def _seed(spec: TensorSpec, rows: int, size: int, generator: np.random.Generator, seed_text: SeedText) -> Array:
    sizes = (FREE,) if spec.shape is None else spec.shape
    chosen = (rows, *[size] * len(sizes))
    shape = tuple(chosen[axis] if declared == FREE else declared for axis, declared in enumerate(sizes))
    if spec.dtype == STRING:
        texts = (seed_text(generator) for _ in range(int(np.prod(shape))))
        return np.fromiter(texts, object).reshape(shape)
    dtype = np.dtype(spec.dtype)
    if dtype.kind == "f":
        is_stepped = spec.quantization is not None and spec.quantization.dtype != "float16"
        own = spec.quantization.range if spec.quantization and is_stepped else (0, 1)
        low, high = (spec.image and spec.image.range) or own
        return np.asarray(generator.random(shape) * (high - low) + low, dtype)
    # Other integers are usually indices, and 0 and 1 are the only ones that any table has.
    return np.asarray(generator.integers(0, 256 if dtype == np.uint8 else 2, shape), dtype)
