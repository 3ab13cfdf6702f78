"""Summarises both versions' answers in a shadow trial, so that they can be held against truth when it comes."""

from msgspec.structs import replace

from agent.feedback.outputs import ScoredOutputs
from agent.feedback.trial_answers import Replayed
from agent.ipc.frames import Tensors
from agent.serving.observers import ObservedRequest
from agent.shadow.plans import Comparison
from model_contracts.predictions import NO_CLASS, summarise


class AnswerPairs:
    """Both are put in the live version's terms, since those are what truth will be given in."""

    def __init__(self, live: ScoredOutputs, new: ScoredOutputs, successors: dict[str, str], release: str) -> None:
        """`successors` has the new version's name for each signature, and `release` is its hash."""
        self.release = release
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
