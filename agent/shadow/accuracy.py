"""A shadow trial's verdict by truth, which outranks agreement: a version that mends a broken one disagrees with it.

Both versions are held against the truth of the same inputs, so a paired test tells a real difference from luck. The
test is made again as more truth comes, and its level is strict to allow for that. It does no I/O and reads no clock.
"""

from typing import NamedTuple

from msgspec.structs import replace

from agent.feedback.outputs import ScoredOutputs
from agent.feedback.pairs import Replayed
from agent.ipc.frames import Tensors
from agent.serving.observers import ObservedRequest
from agent.shadow.plans import Comparison
from model_contracts.predictions import NO_CLASS, summarise
from model_contracts.shadow import PairedTruth
from model_contracts.significance import p_above_zero, p_more_losses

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


def in_words(truth: PairedTruth) -> str:
    new, live = truth.means
    if truth.is_classes:
        return f"it was right on {new:.1%} of {truth.size} inputs, and the live version on {live:.1%}"
    return f"its mean error was {new:.4g} on {truth.size} inputs, and the live version's {live:.4g}"


class AnswerPairs:
    """Summarises both versions' answers in the live one's terms, since those are what truth will be given in."""

    def __init__(self, live: ScoredOutputs, new: ScoredOutputs, successors: dict[str, str]) -> None:
        """`successors` has the new version's name for each signature."""
        self._scored = live.scored
        # By signature, the live version's number for each of the new one's classes, where labels have moved.
        self._numbers: dict[str, list[int]] = {}
        for name, successor in successors.items():
            before = live.labels.get(name, [])
            after = new.labels.get(successor, [])
            if before and after and after[: len(before)] != before:
                numbers = {label: number for number, label in enumerate(before)}
                self._numbers[name] = [numbers.get(label, NO_CLASS) for label in after]

    def of(self, request: ObservedRequest, answer: Tensors, comparison: Comparison) -> Replayed | None:
        """None if truth can say nothing of it. A request that the new version refused has an empty `answer`."""
        scored = self._scored.get(request.signature)
        if scored is None or scored.output not in comparison.outputs:
            return None
        live = summarise(scored, request.outputs[scored.output])
        if live is None:
            return None
        new = summarise(scored, answer[scored.output]) if scored.output in answer else None
        numbers = self._numbers.get(request.signature)
        if new and numbers and not new.is_text:
            moved = tuple(numbers[each] if 0 <= each < len(numbers) else NO_CLASS for each in new.classes)
            new = replace(new, classes=moved)
        keys = [int.from_bytes(key[:6]) for key in comparison.keys]
        by_row = dict(zip(comparison.rows, keys, strict=True)) if comparison.rows else {0: keys[0]}
        return Replayed(request.serial, by_row, live, new)
