"""How two versions did on the same inputs, and whether the difference is beyond chance. It does no I/O.

A shadow trial makes the test again with each truth that comes, and every look is another chance to be fooled. The
levels are such that about 1% of trials reject a release that is just as good.
"""

from typing import Any, NamedTuple

import msgspec

from agent.feedback.truth import Mark
from model_contracts.shadow import PairedTruth
from model_contracts.significance import LEAST_ERROR_SHARE, Moments, p_above_zero, p_more_losses

_CLASSES_LEVEL = 0.005
# Stricter, since every input moves a mean error, and only those on which the versions differ move an accuracy.
_ERROR_LEVEL = 0.0005


class Lead(NamedTuple):
    """Of the new version over the live one."""

    is_behind: bool
    is_surely_behind: bool
    is_surely_ahead: bool


def lead_in(truth: PairedTruth) -> Lead:
    if truth.is_classes:
        return Lead(
            is_behind=truth.losses > truth.wins,
            is_surely_behind=p_more_losses(truth.losses, truth.wins) < _CLASSES_LEVEL,
            is_surely_ahead=p_more_losses(truth.wins, truth.losses) < _CLASSES_LEVEL,
        )
    more_error = truth.differences
    less_error = more_error._replace(total=-more_error.total)
    matters = abs(more_error.total) > LEAST_ERROR_SHARE * truth.live_error
    return Lead(
        is_behind=more_error.total > 0,
        is_surely_behind=matters and p_above_zero(more_error) < _ERROR_LEVEL,
        is_surely_ahead=matters and p_above_zero(less_error) < _ERROR_LEVEL,
    )


def describe_paired(truth: PairedTruth) -> dict[str, Any]:
    """As `status` and `check --against` show it."""
    lead = lead_in(truth)
    new, old = (float(f"{mean:.6g}") for mean in truth.means)
    return {
        "rows": truth.size,
        "measure": "accuracy" if truth.is_classes else "error",
        "new": new,
        "old": old,
        "is_better": lead.is_surely_ahead,
        "is_worse": lead.is_surely_behind,
    }


def paired_in_words(truth: PairedTruth) -> str:
    new, live = truth.means
    if truth.is_classes:
        return f"it was right on {new:.1%} of {truth.size} inputs, and the live version on {live:.1%}"
    return f"its mean error was {new:.4g} on {truth.size} inputs, and the live version's {live:.4g}"


def with_pair(totals: PairedTruth, live: Mark, new: Mark) -> PairedTruth:
    if live.is_right is not None and new.is_right is not None:
        totals = msgspec.structs.replace(
            totals,
            rows=totals.rows + 1,
            live_correct=totals.live_correct + live.is_right,
            wins=totals.wins + (new.is_right and not live.is_right),
            losses=totals.losses + (live.is_right and not new.is_right),
        )
    if live.error is not None and new.error is not None:
        totals = msgspec.structs.replace(
            totals,
            live_error=totals.live_error + live.error,
            differences=totals.differences.plus(Moments.of(new.error - live.error)),
        )
    return totals
