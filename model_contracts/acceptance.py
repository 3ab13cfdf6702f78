"""Decides whether answers are right. The builder and the worker judge by the same rules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from model_contracts.build import Build, Case
from model_contracts.errors import ContractError

if TYPE_CHECKING:
    from model_contracts.tensors import Array

DEFAULT_TOLERANCE = 1e-4
DEFAULT_FP16_TOLERANCE = 1e-2
# A build of format 1 has no least tolerances of its own, and is held to what it passed before.
_FORMAT_1_FLOOR = 1e-4


def is_finite(array: Array) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def judge(got: Mapping[str, Array], expected: Mapping[str, Array], build: Build, case: Case, *, fp16: bool) -> float:
    """Hold an engine's outputs to one of a build's cases. Returns the largest error."""
    terms = build.acceptance
    findings = build.findings[case.samples.signature]
    floors = findings.least_tolerances
    errors = []
    for name, want in expected.items():
        tolerance = default_tolerance(want, floors.get(name, _FORMAT_1_FLOOR))
        if fp16 and want.dtype.kind == "f":
            usual = max(tolerance * DEFAULT_FP16_TOLERANCE / DEFAULT_TOLERANCE, terms.tolerance or 0)
            tolerance = usual if terms.fp16_tolerance is None else terms.fp16_tolerance
        elif terms.tolerance is not None:
            tolerance = terms.tolerance
        tolerance = case.tolerances.get(name, tolerance)
        errors.append(compare(name, got[name], want, tolerance, case.label, findings.outliers.get(name, 0)))
    return max(errors, default=0.0)


def magnitude(array: Array) -> float:
    """Of its largest finite value."""
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def default_tolerance(want: Array, least: float = 0) -> float:
    # Class and token numbers are right or wrong, however large.
    return max(DEFAULT_TOLERANCE * magnitude(want), least) if want.dtype.kind == "f" else 0.0


def compare(name: str, got: Array, want: Array, tolerance: float, label: str, outliers: float = 0) -> float:
    """Return the largest error in one output, or refuse it. NaN and infinity must stand in the same places.

    The share `outliers` of its values, rounded up, may be off by any amount. If that is all of them, so may its shape.
    """
    if outliers >= 1:
        return 0.0
    if got.shape != want.shape:
        raise ContractError(f"Output {name!r} differs from {label}: shape {list(got.shape)}, not {list(want.shape)}.")
    if got.dtype.kind == "O" or want.dtype.kind == "O":
        if not np.array_equal(got, want):
            raise ContractError(f"Output {name!r} differs from {label}.")
        return 0.0
    finite = np.isfinite(want)
    if not is_finite(got[finite]):
        raise ContractError(f"Output {name!r} is NaN or infinite where it should match {label}.")
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        raise ContractError(f"Output {name!r} differs from {label}, which has NaN or infinity.")
    errors = np.abs(got[finite].astype(np.float64) - want[finite])
    if outliers:
        errors = np.sort(errors)[: int(errors.size * (1 - outliers))]
    error = float(errors.max(initial=0))
    if not error <= tolerance:
        raise ContractError(f"Output {name!r} differs from {label} by {error:.3g}; the tolerance is {tolerance:.3g}.")
    return error


def accuracy(output: Array, truth: Array) -> float:
    """The share of `truth` that the model's first output gets right: scores, one probability or class numbers."""
    if output.dtype.kind == "f":
        has_classes = output.ndim > 1 and output.shape[-1] > 1
        truth_is_one_hot = has_classes and output.shape == truth.shape and (truth.sum(-1) == 1).all()
        if truth_is_one_hot:
            truth = truth.argmax(-1)
        has_channels_first = output.ndim > 2 and output[:, 0].shape == truth.shape != output.shape[:-1]
        output = output > 0.5 if output.size == truth.size else output.argmax(1 if has_channels_first else -1)
    if output.size != truth.size:
        raise ContractError(f"'truth' has shape {list(truth.shape)}, but the classes have {list(output.shape)}.")
    return float(np.mean(output.reshape(-1) == truth.reshape(-1)))


def is_regression(output: Array, truth: Array) -> bool:
    """Whether the truth has a quantity for each number of the output, so that its `accuracy` means nothing."""
    return output.dtype.kind == "f" and output.size == truth.size and not np.isin(truth, (0, 1)).all()


def require_accuracy(output: Array, truth: Array, minimum: float | None) -> float:
    share = accuracy(output, truth)
    if minimum is not None and share < minimum:
        raise ContractError(f"Accuracy on the samples is {share:.1%}, below acceptance.min_accuracy ({minimum:.1%}).")
    return share
