"""Decides whether answers are right. The builder and the worker judge by the same rules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from model_contracts.config import Acceptance
from model_contracts.errors import ContractError

if TYPE_CHECKING:
    from model_contracts.tensors import Array

DEFAULT_TOLERANCE = 1e-4
DEFAULT_FP16_TOLERANCE = 1e-2


def is_finite(array: Array) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def compare(got: Mapping[str, Array], expected: Mapping[str, Array], tolerance: float | None, label: str) -> float:
    """Return the largest error, or refuse the first output that is wrong."""
    return max((_compare(name, got[name], want, tolerance, label) for name, want in expected.items()), default=0.0)


def compare_fp16(got: Mapping[str, Array], expected: Mapping[str, Array], terms: Acceptance, label: str) -> float:
    def tolerance(want: Array) -> float | None:
        if want.dtype.kind != "f":
            return terms.tolerance
        usual = max(DEFAULT_FP16_TOLERANCE * float(np.abs(want).max(initial=1)), terms.tolerance or 0)
        return usual if terms.fp16_tolerance is None else terms.fp16_tolerance

    return max((_compare(name, got[name], w, tolerance(w), label) for name, w in expected.items()), default=0.0)


def _compare(name: str, got: Array, want: Array, tolerance: float | None, label: str) -> float:
    if got.shape != want.shape:
        raise ContractError(f"Output {name!r} differs from {label}: shape {list(got.shape)}, not {list(want.shape)}.")
    if got.dtype.kind == "O" or want.dtype.kind == "O":
        if not np.array_equal(got, want):
            raise ContractError(f"Output {name!r} differs from {label}.")
        return 0.0
    if not is_finite(got):
        raise ContractError(f"Output {name!r} is NaN or infinite where it should match {label}.")
    wanted = want.astype(np.float64)
    error = float(np.abs(got.astype(np.float64) - wanted).max(initial=0))
    if tolerance is None:
        # Class and token numbers are right or wrong, however large.
        scale = float(np.abs(wanted).max(initial=1)) if got.dtype.kind == "f" else 1
        tolerance = DEFAULT_TOLERANCE * scale
    if not error <= tolerance:
        raise ContractError(f"Output {name!r} differs from {label} by {error:.3g}; the tolerance is {tolerance:.3g}.")
    return error


def accuracy(output: Array, truth: Array) -> float:
    """The share of `truth` that the model's first output gets right: scores, one probability or class numbers."""
    if output.dtype.kind == "f":
        if output.ndim > 1 and output.shape[-1] > 1 and output.shape == truth.shape and (truth.sum(-1) == 1).all():
            truth = truth.argmax(-1)
        output = output > 0.5 if output.size == truth.size else output.argmax(-1)
    if output.size != truth.size:
        raise ContractError(f"'truth' has shape {list(truth.shape)}, but the classes have {list(output.shape)}.")
    return float(np.mean(output.reshape(-1) == truth.reshape(-1)))


def require_accuracy(output: Array, truth: Array, minimum: float | None) -> float:
    share = accuracy(output, truth)
    if minimum is not None and share < minimum:
        raise ContractError(f"Accuracy on the samples is {share:.1%}, below acceptance.min_accuracy ({minimum:.1%}).")
    return share
