"""Chooses how a model's tensors are measured, and records the reference's measures as a profile.

Only the graph's default signature is watched, since samples are of that. Its tensors are taken as the graph has them:
after pictures have been decoded and hooks have run. So the way in which a caller sends its input makes no difference.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from agent.engines.batching import select_rows
from agent.ipc.frames import Tensors
from agent.media import detections
from agent.worker import preprocessing
from agent.worker.drift.detector import distribution_of
from agent.worker.drift.meters import MAX_COLUMNS, METERS, Meter
from agent.worker.model import Model
from model_contracts import drift, sequences
from model_contracts.build import CASES_FOLDER, load_arrays
from model_contracts.drift import Distribution, Profile, WatchedTensor
from model_contracts.state import as_called
from model_contracts.tensors import FREE, STRING, ImageSpec, TensorSpec, layout_of
from model_contracts.views import View, complete

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_MAX_INPUTS = 32
_MAX_OUTPUTS = 4
_MAX_CHANNELS = 16
_MAX_OUTPUT_COLUMNS = 16
_MAX_SCORES = 4096
# A wider row is taken for a signal, unless model.toml names its columns.
_WIDEST_TABLE = 1024
_LEAST_SIDE = 8
# With no axis of channels, only a square at least this large is taken for a picture.
_LEAST_SQUARE = 16
_MNIST = 28 * 28


def watched_inputs(model: Model) -> list[WatchedTensor]:
    signature = model.build.signatures[0]
    specs = [spec for spec in as_called(signature).inputs if spec.shape != () or spec.dtype == STRING]
    return [_watch_input(spec, _has_rows(model, spec), bool(signature.state)) for spec in specs[:_MAX_INPUTS]]


def meters_for(model: Model, tensors: list[WatchedTensor] | tuple[WatchedTensor, ...]) -> list[Meter]:
    signature = model.build.signatures[0]
    view = detecting_view(model)
    is_only = sum(not each.is_output for each in tensors) == 1
    meters = []
    for each in tensors:
        specs = signature.outputs if each.is_output else signature.inputs
        spec = next((spec for spec in specs if spec.name == each.name), TensorSpec(each.name))
        key = view.labels_key(next(r for r in view.results if r.detector)) if view and each.is_output else each.name
        meters.append(METERS[each.kind](each, spec, model.build.labels.get(key, ()), is_only=is_only))
    return meters


def detecting_view(model: Model) -> View | None:
    """The signature whose detections stand for the graph's outputs, if there is one. A hook would change them."""
    own = model.build.signatures[0].name
    return next((view for view in model.declared if view.of == own and view.detections and not view.hooks), None)


def rows_in(meter: Meter, inputs: Mapping[str, Array]) -> int:
    return len(inputs[meter.watched.name]) if meter.watched.has_rows else 1


class ReferenceRecorder:
    """Runs the model on a reference, and keeps a sketch of each row until the profile is made."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._signature = model.build.signatures[0]
        self._inputs = watched_inputs(model)
        self._meters: list[Meter] = []
        self._rows: list[list[Array]] = []

    def add_samples(self, folder: Path) -> None:
        """Those of the build in `folder`."""
        build = self._model.build
        inputs = load_arrays(folder / CASES_FOLDER, build.cases[0].samples.inputs)
        if build.findings[self._signature.name].rows_independent:
            count = max(len(array) if array.ndim else 1 for array in inputs.values())
            inputs = select_rows(inputs, slice(None, None, math.ceil(count / drift.MAX_REFERENCE_ROWS)))
        self._run(inputs)

    def add(self, tensors: Tensors) -> None:
        """One request to the graph's default signature, or a sequence if that has state. Pictures may be files."""
        if self._signature.state:
            self._run({name: tensor.to_array() for name, tensor in tensors.items()})
            return
        view = complete(View(self._signature.name), [self._signature], ())
        for piece in preprocessing.split(view, tensors, self._model.build.findings[view.name].rows_independent):
            if piece:
                self._run(piece.inputs)

    def profile(self) -> Profile | None:
        """None if there is no true reference: too few rows, or made-up ones."""
        if len(self._rows) < drift.MIN_REFERENCE_ROWS:
            return None
        distributions: list[Distribution] = []
        for meter, rows in zip(self._meters, zip(*self._rows, strict=True), strict=True):
            sketches = np.array(rows, meter.dtype)
            with np.errstate(all="ignore"):
                values = meter.learn(sketches)
                if meter.is_made_up(sketches):
                    return None
                distributions += map(distribution_of, meter.measures(), values.T)
        tensors = tuple(meter.watched for meter in self._meters)
        return Profile(drift.FORMAT, len(self._rows), tensors, tuple(distributions))

    def _run(self, inputs: dict[str, Array]) -> None:
        if not self._inputs:
            return
        for fed, outputs in self._calls(inputs):
            self._meters = self._meters or meters_for(self._model, self._inputs + self._watched_outputs(fed, outputs))
            for row in range(rows_in(self._meters[0], fed)):
                self._rows.append([m.sketch(outputs if m.watched.is_output else fed, row) for m in self._meters])

    def _calls(self, inputs: dict[str, Array]) -> Iterator[tuple[dict[str, Array], dict[str, Array]]]:
        """What the graph was given, and what came of it."""
        run = partial(self._model.run, self._signature.name)
        calls = sequences.steps(run, self._signature, inputs) if self._signature.state else [(inputs, run(inputs))]
        view = detecting_view(self._model)
        for fed, outputs in calls:
            yield fed, _detections(view, fed, outputs) if view else outputs

    def _watched_outputs(self, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> list[WatchedTensor]:
        if view := detecting_view(self._model):
            return [WatchedTensor(next(iter(view.detections)), "detections", is_output=True)]
        build = self._model.build
        first = self._inputs[0]
        rows = len(inputs[first.name]) if first.has_rows else 1
        truth = build.cases[0].samples.truth
        found = []
        for place, spec in enumerate(as_called(self._signature).outputs[:_MAX_OUTPUTS]):
            is_graded = place == 0 and truth is not None and "int" in truth.dtype
            watched = _watch_output(spec, outputs[spec.name], rows, is_graded or spec.name in build.labels)
            # Any other output of a stream may be a running total, which leaves the range of a short reference.
            if watched and (watched.kind in ("scores", "classes") or not self._signature.state):
                found.append(watched)
        return found


def _detections(view: View, inputs: dict[str, Array], outputs: Mapping[str, Array]) -> dict[str, Array]:
    result = next(result for result in view.results if result.detector)
    assert result.detector is not None
    pictures = [picture for picture, _ in preprocessing.upright_pictures(view, preprocessing.Piece(inputs, None))]
    found = list(detections.detect(result.detector, outputs, pictures))
    return detections.as_outputs(view.detections[result.name], found, ())


def _has_rows(model: Model, spec: TensorSpec) -> bool:
    findings = model.build.findings[model.build.signatures[0].name]
    if not spec.shape:
        return spec.shape is None and findings.rows_independent
    is_batched = findings.rows_independent or findings.baked_batch is not None
    return is_batched or (len(spec.shape) > 1 and spec.shape[0] in (FREE, 1))


def _watch_input(spec: TensorSpec, has_rows: bool, is_stream: bool) -> WatchedTensor:
    if spec.dtype == STRING:
        return WatchedTensor(spec.name, "text", has_rows=has_rows)
    if spec.image or _looks_like_pictures(spec):
        layout = layout_of(replace(spec, image=spec.image or ImageSpec()))
        channels = 3 if layout.channels >= 3 else 1
        span = None if spec.image else _span_of(spec)
        return WatchedTensor(spec.name, "picture", has_rows=layout.axes != "hwc", width=channels, span=span)
    row = (FREE,) if spec.shape is None else spec.shape[has_rows:]
    sizes = [size for size in row if size != 1]
    widest = MAX_COLUMNS if is_stream else _WIDEST_TABLE
    is_table = FREE not in sizes and len(sizes) < 2 and math.prod(sizes) <= widest and not spec.sample_rate
    if is_table or (spec.columns and len(spec.columns) == math.prod(sizes) and FREE not in sizes):
        return WatchedTensor(spec.name, "columns", has_rows=has_rows, width=math.prod(sizes))
    channels = sizes[-1] if len(sizes) > 1 and 0 < sizes[-1] <= _MAX_CHANNELS else 1
    return WatchedTensor(spec.name, "signal", has_rows=has_rows, width=channels)


def _looks_like_pictures(spec: TensorSpec) -> bool:
    def are_sides(*sizes: int) -> bool:
        return all(size == FREE or size >= _LEAST_SIDE for size in sizes)

    if spec.columns or spec.sample_rate:
        return False
    match spec.shape:
        case (_, height, width, 1 | 3 | 4) | (_, 1 | 3 | 4, height, width) if are_sides(height, width):
            return True
        case (height, width, 3):
            return min(height, width) >= _LEAST_SQUARE
        case (_, height, width):
            return height == width >= _LEAST_SQUARE
        case (_, count):
            return count == _MNIST
    return False


def _span_of(spec: TensorSpec) -> tuple[float, float] | None:
    """The values that its type can hold, if that tells which are black and white."""
    if spec.quantization and spec.quantization.dtype != "float16":
        return spec.quantization.range
    return {"uint8": (0, 255), "int8": (-128, 127)}.get(spec.dtype or "")


def _watch_output(spec: TensorSpec, example: Array, rows: int, has_classes: bool) -> WatchedTensor | None:
    # A list of what was found may be empty, and so may an output with a free size.
    if example.dtype == object or spec.is_list or not example.size:
        return None
    has_rows = example.shape[:1] == (rows,)
    row = example.shape[has_rows:]
    width = math.prod(row)
    is_fixed = spec.shape is not None and FREE not in spec.shape[has_rows:]
    is_flat = is_fixed and sum(size > 1 for size in row) < 2
    watched = partial(WatchedTensor, spec.name, is_output=True, has_rows=has_rows)
    if is_flat and not spec.holds_scores and (width == 1 or spec.holds):
        return watched("classes")
    if is_flat and spec.holds_scores and 1 < width <= _MAX_SCORES:
        scores = example.reshape(-1, width)
        are_shares = scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=0.05)
        if has_classes or spec.holds or are_shares:
            return watched("scores", width=width, span=None if spec.quantization else _span_of(spec))
    if is_flat and width <= _MAX_OUTPUT_COLUMNS:
        return watched("columns", width=width)
    return watched("signal")
