"""How far a row is from the reference as a whole: its Mahalanobis distance, by principal components.

It sees what no one value shows: swapped sensors, many small offsets, or a camera that has been turned.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from model_contracts.drift import Pattern

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_FOLDS = 5
# A release's manifest holds them all.
_MAX_NUMBERS = 1024
_ROWS_PER_AXIS = 4
_LEAST_VARIANCE = 1e-3
# In standard deviations. One wild value must not overflow.
_FARTHEST = 1e6


def learn(rows: Array) -> tuple[Pattern, Array]:
    """Also returns the rows' own distances.

    Each is from a pattern that was learnt without it, or it would seem nearer than any new row can be. The folds are
    unbroken runs, since a row's neighbours may be near copies of it.
    """
    folds = np.array_split(np.arange(len(rows)), _FOLDS)
    axes = min(len(rows) // _ROWS_PER_AXIS, _MAX_NUMBERS // rows.shape[1], rows.shape[1])
    own = [Distance(_fit(np.delete(rows, fold, 0), axes)).of(rows[fold]) for fold in folds]
    return _fit(rows, axes), np.concatenate(own)


class Distance:
    def __init__(self, pattern: Pattern) -> None:
        self._centre = np.array(pattern.centre)
        self._scale = np.array(pattern.scale)
        self._axes = np.array(pattern.axes)
        self._variances = np.array(pattern.variances)
        self._other_variance = pattern.other_variance

    def of(self, rows: Array) -> Array:
        """The logarithm of each row's mean squared distance. A missing value counts as an ordinary one."""
        standard = _standardised(rows, self._centre, self._scale)
        # einsum, unlike a matrix product, wakes no threads of a BLAS library.
        along = np.einsum("rv,av->ra", standard, self._axes)
        across = standard - np.einsum("ra,av->rv", along, self._axes)
        squared = (along * along / self._variances).sum(1) + (across * across).sum(1) / self._other_variance
        return np.asarray(np.log(squared / len(self._centre) + 1e-3))


def _fit(rows: Array, count: int) -> Pattern:
    known = np.ma.masked_invalid(rows.astype(np.float64))
    centre = known.mean(0).filled(0)
    deviation = known.std(0).filled(0)
    # A value that never changes has a measure of its own, which will tell if it does.
    scale = np.where(deviation > 1e-7 * np.abs(centre), deviation, np.maximum(np.abs(centre), 1))
    standard = _standardised(rows, centre, scale)
    variances, axes = np.linalg.eigh(standard.T @ standard / len(rows))
    variances = np.maximum(variances[::-1], _LEAST_VARIANCE)
    return Pattern(
        tuple(float(f"{value:.8g}") for value in centre),
        tuple(float(f"{value:.4g}") for value in scale),
        tuple(map(tuple, axes.T[::-1][:count].round(3).tolist())),
        tuple(float(f"{value:.3g}") for value in variances[:count]),
        float(f"{variances[count:].mean():.3g}") if count < len(variances) else 1.0,
    )


def _standardised(rows: Array, centre: Array, scale: Array) -> Array:
    standard = (rows - centre) / scale
    return np.where(np.abs(standard) < _FARTHEST, standard, 0)
