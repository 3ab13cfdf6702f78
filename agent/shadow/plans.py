"""What a shadow trial compares: a plan for each signature, and the form of the results.

The supervisor imports this and must not import numpy, so the arithmetic is in `measures`, which runs in a child.
"""

import msgspec

from model_contracts.build import Build
from model_contracts.detections import DEFAULT_THRESHOLD, DetectionNames, Detector
from model_contracts.interface import breaking_changes
from model_contracts.shadow import Measure, ShadowConfig, ShadowOutputConfig
from model_contracts.tensors import FREE, Holds, Signature, layout_of
from model_contracts.views import Kind, Result, View

_BLACK = (0, 0, 0)


class OutputRule(msgspec.Struct):
    """How one output is compared."""

    terms: ShadowOutputConfig
    # None until the first answers have shown what kind of output it is.
    measure: Measure | None = None
    kind: Kind = "tensor"
    labelled: bool = False
    channels_first: bool = False
    # The colour of class 0 in a PNG mask.
    background: tuple[int, int, int] = _BLACK
    # Scores or class numbers, where the signature tells.
    holds: Holds | None = None
    # The usual size of the live version's values, against which a distance near zero is taken.
    scale: float = 0
    # Of the boxes of detections, which stand for the whole result: its outputs, and the least score that counts.
    detections: DetectionNames | None = None
    least_score: float = 0


class OutputComparison(msgspec.Struct):
    measure: Measure
    # For each row. None where the live version's answer was not finite, or neither version detected anything.
    agrees: list[bool | None]
    scale: float = 0
    # Both versions answered, even if `agrees` has nothing to say.
    answered: bool = False

    @property
    def has_evidence(self) -> bool:
        return self.answered or any(agrees is not None for agrees in self.agrees)


class Comparison(msgspec.Struct):
    """Of two versions' answers to one request."""

    # Which rows of the request were looked at (none if it has no rows), and a hash of each one's inputs.
    rows: list[int]
    keys: list[bytes]
    outputs: dict[str, OutputComparison]


class ComparisonPlan(msgspec.Struct):
    """For one signature."""

    # The new version's name for it.
    signature: str
    batched: bool
    rules: list[OutputRule]

    def learn_from(self, comparison: Comparison) -> None:
        """Keep to the measure that was chosen, and follow the size of the live version's values."""
        for rule in self.rules:
            output = comparison.outputs[rule.terms.name]
            if output.has_evidence:
                rule.measure = output.measure
                rule.scale = 0.9 * (rule.scale or output.scale) + 0.1 * output.scale

    def set_measure(self, output: str, measure: Measure) -> None:
        for rule in self.rules:
            if rule.terms.name == output:
                rule.measure = measure


def make_plans(terms: ShadowConfig, live: Build, new: Build) -> dict[str, ComparisonPlan]:
    """By the live version's name for each signature. One that a breaking release changed too far is left out."""
    successors = {signature.name: signature for signature in new.signatures}
    # Callers that name no signature get the first, whatever it is called.
    successors[live.signatures[0].name] = new.signatures[0]
    plans = {}
    for signature in live.signatures:
        successor = successors.get(signature.name)
        if successor is None:
            continue
        rules = [rule_for(terms, live, signature, name) for name in _comparable_outputs(signature, successor)]
        if _is_random(live, signature) or _is_random(new, successor):
            for rule in rules:
                rule.measure = rule.terms.measure or "ignore"
        if rules:
            plans[signature.name] = ComparisonPlan(successor.name, is_batched(live, signature), rules)
    return plans


def _comparable_outputs(signature: Signature, successor: Signature) -> list[str]:
    def is_kept(part: Signature) -> bool:
        return not breaking_changes([part], [successor])

    if not is_kept(Signature("", signature.inputs, ())):
        return []
    return [spec.name for spec in signature.outputs if is_kept(Signature("", (), (spec,)))]


def rule_for(terms: ShadowConfig, build: Build, signature: Signature, output: str) -> OutputRule:
    view = next((view for view in build.views if view.name == signature.name), View(signature.name))
    for result in view.results:
        if result.detector and output in view.detections[result.name]:
            return _rule_for_detections(terms.of_output(output), result.detector, view.detections[result.name])
    result = next((result for result in view.results if result.name == output), Result(output))
    image = next((spec for spec in signature.inputs if spec.image and spec.shape), None)
    spec = next(spec for spec in signature.outputs if spec.name == output)
    has_labels = output in build.labels_of(signature.name)
    # Samples with a truth show that the first output is of classes, even if they have no names.
    has_truth = any(case.samples.truth for case in build.cases)
    is_graded = has_truth and output == build.of_graph().signatures[0].outputs[0].name
    holds: Holds | None = None
    if spec.holds or has_labels:
        holds = "scores" if spec.holds_scores else "classes"
    output_terms = terms.of_output(output)
    return OutputRule(
        output_terms,
        output_terms.measure,
        result.kind,
        labelled=has_labels or is_graded,
        channels_first=result.kind == "tensor" and image is not None and layout_of(image).axes == "nchw",
        background=result.palette[0] if result.palette else _BLACK,
        holds=holds,
    )


def _rule_for_detections(terms: ShadowOutputConfig, detector: Detector, names: DetectionNames) -> OutputRule:
    if terms.name != names.boxes:
        return OutputRule(terms, terms.measure or "ignore", "detections")
    # A graph that fills its list whatever it sees gives many boxes that no caller would use.
    least_score = detector.threshold or DEFAULT_THRESHOLD
    return OutputRule(terms, terms.measure or "overlap", "detections", detections=names, least_score=least_score)


def is_batched(build: Build, signature: Signature) -> bool:
    findings = build.findings.get(signature.name)
    free = any(spec.shape is None or spec.shape[:1] in ((FREE,), (1,)) for spec in signature.inputs)
    return free or bool(findings and findings.baked_batch)


def _is_random(build: Build, signature: Signature) -> bool:
    findings = build.findings.get(signature.name)
    return findings is not None and not findings.repeatable
