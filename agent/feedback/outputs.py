"""Which output of each signature truth is held against, and how it is read."""

import re

from model_contracts.build import Build
from model_contracts.detections import detections_in
from model_contracts.interface import describe
from model_contracts.predictions import Issuer, Reading, ScoredOutput, check_of
from model_contracts.tensors import Signature, TensorSpec
from model_contracts.views import Result

_SCORES = re.compile("logit|prob(?![el])|softmax|sigmoid", re.IGNORECASE)


class ScoredOutputs:
    def __init__(self, build: Build) -> None:
        # By signature, for those that can be scored.
        self.scored: dict[str, ScoredOutput] = {}
        self.labels: dict[str, list[str]] = {}
        self.names: set[str] = set()
        unbatched = describe(build, 0).unbatched
        for signature in build.signatures:
            if chosen := _choose(build, signature):
                output, reading, labels = chosen
                batched = output not in unbatched.get(signature.name, ())
                self.scored[signature.name] = ScoredOutput(output, reading, batched, len(labels), labels_check(labels))
                self.labels[signature.name] = labels
                self.names.add(output)
        self._default = build.signatures[0].name

    def issuer(self, model: str, version: int, device_id: str, release: str) -> Issuer:
        default = {"": self.scored[self._default]} if self._default in self.scored else {}
        return Issuer(model, version, check_of(device_id), release_check(release), self.scored | default)


def labels_check(labels: list[str]) -> int:
    return check_of(*labels) & 0xFFFF


def release_check(release: str) -> int:
    return check_of(release) & 0xFFFF


def _choose(build: Build, signature: Signature) -> tuple[str, Reading, list[str]] | None:
    """The first output that is known to be about classes, or else the first of all."""
    if detections_in(signature):
        return None
    results = {result.name: result for view in build.views if view.name == signature.name for result in view.results}
    candidates: list[tuple[str, Reading, list[str]]] = []
    for spec in signature.outputs:
        result = results.get(spec.name, Result(spec.name))
        if result.kind in ("classes", "indices"):
            candidates.append((spec.name, "ranking", build.of_graph().labels.get(result.of or "", [])))
        elif result.kind == "tensor" and not spec.is_list:
            labels = build.labels_of(signature.name).get(spec.name, [])
            candidates.append((spec.name, _reading(spec, has_labels=bool(labels)), labels))
    return min(candidates, key=lambda each: (not each[2], each[1] == "numbers"), default=None)


def _reading(spec: TensorSpec, *, has_labels: bool) -> Reading:
    if not (has_labels or spec.holds or _SCORES.search(spec.name)):
        return "numbers"
    if not spec.holds_scores:
        return "classes"
    return "logits" if "logit" in spec.name.lower() else "scores"
