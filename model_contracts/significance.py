"""Whether one model is worse than another beyond chance. It needs no numpy.

Each test gives a one-sided p-value: how often luck alone would make a model that is just as good look this much worse.
To ask whether a model is better, swap the two. The caller chooses the level, and a stricter one if it asks repeatedly.
"""

import math
from typing import NamedTuple

# With fewer values than this, a mean is too far from normal to be tested.
_FEW_VALUES = 10
# On the same inputs, a change in the error by less than this share of it does not count. Rounding and quantising can
# shift every answer one way, which is beyond chance and yet no fall.
LEAST_ERROR_SHARE = 0.02


class Moments(NamedTuple):
    """Some values, summed so that groups of them can be added."""

    size: int = 0
    total: float = 0
    squares: float = 0

    def plus(self, other: "Moments") -> "Moments":
        return Moments(self.size + other.size, self.total + other.total, self.squares + other.squares)

    @classmethod
    def of(cls, *values: float) -> "Moments":
        return cls(len(values), math.fsum(values), math.fsum(value * value for value in values))

    @property
    def mean(self) -> float:
        return self.total / self.size

    @property
    def variance(self) -> float:
        return max(self.squares - self.total * self.mean, 0) / (self.size - 1)


def p_more_losses(losses: int, wins: int) -> float:
    """McNemar's exact test, for two classifiers on the same inputs.

    `losses` are the inputs that only the old one got right, and `wins` those that only the new one did.
    """
    count = losses + wins
    scale = math.lgamma(count + 1) - count * math.log(2)
    chances = (math.exp(scale - math.lgamma(k + 1) - math.lgamma(count - k + 1)) for k in range(wins + 1))
    return min(math.fsum(chances), 1)


def p_above_zero(differences: Moments) -> float:
    """A paired t-test, for two regressions on the same inputs. Each difference is the new error less the old."""
    if differences.size < _FEW_VALUES:
        return 1
    return _upper_tail(differences.mean, differences.variance / differences.size, differences.size - 1)


def p_higher_mean(new: Moments, old: Moments) -> float:
    """Two models' errors on different inputs. A classifier's error is 1 where it was wrong, and otherwise 0."""
    fewest = min(new.size, old.size)
    if fewest < _FEW_VALUES:
        return 1
    # Welch's variance is too small when a few answers happen to be all right, and the pooled one when the smaller
    # group is the more varied. The larger of the two is safe in both cases.
    welch = new.variance / new.size + old.variance / old.size
    pooled = new.plus(old).variance * (1 / new.size + 1 / old.size)
    return _upper_tail(new.mean - old.mean, max(welch, pooled), fewest - 1)


def _upper_tail(mean: float, variance: float, freedom: int) -> float:
    """Of Student's t, by Wallace's approximation."""
    if not variance:
        return 0 if mean > 0 else 1
    normal = (8 * freedom + 1) / (8 * freedom + 3) * math.sqrt(freedom * math.log1p(mean * mean / variance / freedom))
    return math.erfc(math.copysign(normal, mean) / math.sqrt(2)) / 2
