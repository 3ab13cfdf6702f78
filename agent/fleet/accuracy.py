"""Accuracy across a fleet, and whether a candidate is worse than stable. It does no I/O and reads no clock.

Two versions never answer the same requests, except in a shadow trial, so any other comparison can mislead:

- With stable on other devices, if the candidate's devices have harder inputs.
- With stable earlier on the same devices, if the world has changed since. A mend for drift would then look worse than
  the version that it mends.

So a candidate is worse only if one comparison shows that beyond chance, and every other one that can be made bears it
out. Each device gives only its latest rows, so that neither the distant past nor one busy device decides.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from agent.feedback.tallies import RECENT_ROWS, FeedbackScore, are_classes, losses_of, summed
from agent.telemetry.reports import ModelReport
from model_contracts.significance import Moments, p_higher_mean

# Strict, since cron asks again and again.
_LEVEL = 0.001
_FEW_ROWS = 30
# Sites differ by more than chance does, so a fall must also be worth a withdrawal: in accuracy, or as a share of error.
_LEAST_POINTS = 0.01
_LEAST_SHARE = 0.05


class _FieldErrors(NamedTuple):
    new: Moments
    old: Moments
    where: str

    @property
    def gap(self) -> float:
        return self.new.mean - self.old.mean


def of_version(models: Iterable[ModelReport], version: int | None) -> dict[str, Any] | None:
    found = [each for model in models for each in model.feedback if each.version == version]
    if not found:
        return None
    return summed([each.total for each in found]) | {
        "devices": len(found),
        "recent": summed([each.recent for each in found]),
    }


def why_worse(models: Sequence[ModelReport], candidate: int, stable: int) -> str | None:
    """`models` are of the accepted devices that follow the channel, whether or not they are in the share."""
    tried = [model for model in models if _recent([model], candidate)]
    others = [model for model in models if model.version == stable and not _recent([model], candidate)]
    scores = _recent(tried, candidate)
    if not scores:
        return None
    is_classes = are_classes(scores)
    both = [model for model in tried if _recent([model], stable)]
    comparisons = [
        _FieldErrors(
            losses_of(_recent(ours, candidate), is_classes), losses_of(_recent(theirs, stable), is_classes), where
        )
        for ours, theirs, where in ((tried, others, "on other devices"), (both, both, "earlier on the same devices"))
    ]
    comparisons = [each for each in comparisons if min(each.new.size, each.old.size) >= _FEW_ROWS]
    sure = [each for each in comparisons if _is_surely_worse(each, is_classes)]
    if not sure or _won_its_trials(models, candidate, stable):
        return None
    least = min(sure, key=lambda each: each.gap)
    if any(each.gap < least.gap / 2 for each in comparisons):
        return None
    new, old, where = least
    if is_classes:
        return (
            f"It is {100 * least.gap:.1f} points less accurate than version {stable}, which is beyond chance: "
            f"{1 - new.mean:.1%} of {new.size:,} rows, against {1 - old.mean:.1%} of {old.size:,} {where}."
        )
    return (
        f"Its mean error is {least.gap:.4g} above that of version {stable}, which is beyond chance: "
        f"{new.mean:.4g} on {new.size:,} rows, against {old.mean:.4g} on {old.size:,} {where}."
    )


def _is_surely_worse(comparison: _FieldErrors, is_classes: bool) -> bool:
    least = _LEAST_POINTS if is_classes else _LEAST_SHARE * comparison.old.mean
    return comparison.gap > least and p_higher_mean(comparison.new, comparison.old) < _LEVEL


def _won_its_trials(models: Sequence[ModelReport], candidate: int, stable: int) -> bool:
    """On the same requests, which is the one comparison that cannot mislead."""
    trials = [model.shadow for model in models if model.shadow and model.shadow.version == candidate]
    paired = [trial.truth for trial in trials if trial.truth and trial.against == stable]
    return 2 * sum(each.is_better for each in paired) >= len(paired) > 0 and not any(each.is_worse for each in paired)


def _recent(models: Iterable[ModelReport], version: int) -> list[FeedbackScore]:
    found = (each.recent for model in models for each in model.feedback if each.version == version)
    return [score for score in found if score.rows <= RECENT_ROWS]
