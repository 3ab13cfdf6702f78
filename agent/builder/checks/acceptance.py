"""Holds the model's answers to what the samples and the [acceptance] table of model.toml promise."""

from collections.abc import Iterator

from agent.builder.blobs import Blobs
from agent.builder.checks.probes import ProbedNetwork
from agent.builder.context import BuildContext
from agent.builder.samples import SAMPLES
from model_contracts import acceptance
from model_contracts.build import Case
from model_contracts.errors import ContractError
from model_contracts.model_toml import TRUTH
from model_contracts.state import as_called


def require_agreement(model: ProbedNetwork, context: BuildContext) -> None:
    stated = context.config.acceptance.tolerance
    for probed in model.signatures.values():
        if not probed.findings.repeatable:
            continue
        answers = probed.recorded.answers
        for name, wanted in probed.recorded.given.outputs.items():
            usual = acceptance.default_tolerance(answers[name], probed.findings.least_tolerances.get(name, 0))
            tolerance = usual if stated is None else stated
            outliers = probed.findings.outliers.get(name, 0)
            try:
                acceptance.compare(name, answers[name], wanted, tolerance, SAMPLES, outliers)
            except ContractError as error:
                # A refusal carries no warnings, and one of them may be the cause.
                raise ContractError(" ".join([str(error), *context.warnings, *model.subject.advice()])) from None


def require_accuracy(model: ProbedNetwork, context: BuildContext) -> None:
    promised = context.config.acceptance
    probed = model.default.recorded
    if probed.given.truth is None:
        if promised.min_accuracy is not None:
            raise ContractError(f"acceptance.min_accuracy needs an array {TRUTH!r} in {promised.samples}. Add it.")
        return
    answer = probed.answers[as_called(probed.signature).outputs[0].name]
    if probed.signature.state:
        # A short sequence was run more than once.
        answer = answer[: len(probed.given.truth)]
    try:
        acceptance.require_accuracy(answer, probed.given.truth, promised.min_accuracy)
    except ContractError as error:
        if promised.min_accuracy is not None:
            raise
        probed.given.truth = None
        context.warnings.append(f"Accuracy is not measured: {error}")


def sample_cases(model: ProbedNetwork, blobs: Blobs) -> Iterator[Case]:
    """What an engine must reproduce: the samples' own answers, and the subject's to the samples and to the probes."""
    runtime = model.subject.runtime
    for name, each in model.signatures.items():
        probed = each.recorded
        given = probed.given
        yield Case(SAMPLES, blobs.put_samples(name, given.inputs, given.outputs or probed.answers, given.truth))
        yield Case(f"{runtime} on {SAMPLES}", blobs.put_samples(name, given.inputs, probed.answers))
        for label, (inputs, answers) in probed.others.items():
            yield Case(f"{runtime} {label}", blobs.put_samples(name, inputs, answers))
