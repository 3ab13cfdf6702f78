"""How two versions did on the same inputs, and whether the difference is beyond chance. It does no I/O.

A shadow trial makes the test again as more truth comes, and its level is strict to allow for that.
"""

from typing import Any, NamedTuple

import msgspec

from agent.feedback.truth import Mark
from model_contracts.shadow import PairedTruth
from model_contracts.significance import Moments, p_above_zero, p_more_losses

_LEVEL = 0.005


class Lead(NamedTuple):
    """Of the new version over the live one."""

    is_behind: bool
    is_surely_behind: bool
    is_surely_ahead: bool


def lead_in(truth: PairedTruth) -> Lead:
    if truth.is_classes:
        wins, losses = truth.wins, truth.losses
        return Lead(losses > wins, p_more_losses(losses, wins) < _LEVEL, p_more_losses(wins, losses) < _LEVEL)
    more_error = truth.differences
    less_error = more_error._replace(total=-more_error.total)
    return Lead(more_error.total > 0, p_above_zero(more_error) < _LEVEL, p_above_zero(less_error) < _LEVEL)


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


def in_words(truth: PairedTruth) -> str:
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
