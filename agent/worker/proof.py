"""Replays a build's cases through the engine that will serve, which also warms it up."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from agent.host.usage import own_memory
from agent.wire.workers import Proof
from agent.worker.model import Model
from agent.worker.rehearsal import rehearse
from model_contracts import acceptance
from model_contracts.build import CASES_FOLDER, Case, read_tensor
from model_contracts.errors import ContractError
from model_contracts.release import StoredTensor

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_QUICK_ROWS = 2
_TIMED_RUNS, _TIMED_SECONDS = 30, 0.3


def prove(model: Model, folder: Path, *, thorough: bool) -> Proof:
    """Raises ContractError at the first wrong answer."""
    cases, blobs = model.build.cases, folder / CASES_FOLDER
    if not thorough:
        case = next((case for case in cases if case.samples.outputs), cases[0])
        return Proof(_replay(model, blobs, case, _QUICK_ROWS)[0], None, None, own_memory())
    results = [_replay(model, blobs, case, None) for case in cases]
    errors = [error for case, (error, _) in zip(cases, results, strict=True) if case.label.startswith("TensorFlow")]
    accuracy = results[0][1]
    rehearse(model, folder)
    return Proof(max(errors or [results[0][0]]), accuracy, _latency(model, blobs, cases[0]), own_memory())


def _replay(model: Model, blobs: Path, case: Case, rows: int | None) -> tuple[float, float | None]:
    samples, terms = case.samples, model.build.acceptance
    findings = model.build.findings[samples.signature]
    rows = rows if findings.rows_independent else None
    outputs = model.run(samples.signature, _load(blobs, samples.inputs, rows))
    if findings.finite and not model.is_finite(outputs):
        raise ContractError(f"An output is NaN or infinite where it should match {case.label}.")
    error, accuracy = 0.0, None
    if findings.repeatable:
        expected = _load(blobs, samples.outputs, None)
        if rows:
            # The default tolerance is relative to the largest value in all rows, so compare in their company.
            outputs = {name: _overlaid(array, outputs[name]) for name, array in expected.items()}
        error = acceptance.compare(outputs, expected, terms.tolerance, case.label)
    if samples.truth and not rows:
        first = next(s for s in model.build.signatures if s.name == samples.signature).outputs[0].name
        truth = read_tensor(blobs, samples.truth).to_array()
        try:
            accuracy = acceptance.require_accuracy(outputs[first], truth, terms.min_accuracy)
        except ContractError:
            if terms.min_accuracy is not None:
                raise
    return error, accuracy


def _overlaid(whole: Array, first_rows: Array) -> Array:
    return np.concatenate([first_rows, whole[len(first_rows) :].astype(first_rows.dtype)])


def _load(blobs: Path, tensors: Iterable[StoredTensor], rows: int | None) -> dict[str, Array]:
    arrays = {tensor.name: read_tensor(blobs, tensor).to_array() for tensor in tensors}
    return {name: array[:rows] if array.ndim else array for name, array in arrays.items()}


def _latency(model: Model, blobs: Path, case: Case) -> float:
    signature = case.samples.signature
    inputs = _load(blobs, case.samples.inputs, 1 if model.build.findings[signature].rows_independent else None)
    times: list[float] = []
    while len(times) < 3 or (len(times) < _TIMED_RUNS and sum(times) < _TIMED_SECONDS):
        started = time.perf_counter()
        model.run(signature, inputs)
        times.append(time.perf_counter() - started)
    return statistics.median(times)
