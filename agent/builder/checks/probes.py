"""Runs a model to learn what no declaration can be trusted for.

For each signature the probes find out whether its answers repeat, whether the graph has a batch size baked in, and
whether a row's answer depends on that row alone. These `Findings` decide how a worker may pad, split and merge
requests. Rows count as independent only if the probes find them so and the subject finds no coupling either. Where it
cannot look, requests may be split but are never merged.

A signature with state is probed over a sequence of steps instead. Its requests are never padded, split or merged, since
nothing says which part of a state belongs to which row.

Repeats and rows are compared on the logits too. A confident classifier gives the same class, and nearly the same
scores, with dropout on or beside any other row, but the tensor before its final softmax, argmax or threshold differs.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import msgspec
import numpy as np

from agent.builder.blobs import Arrays
from agent.builder.checks import sequences
from agent.builder.checks.rows import RowProbe, Run, close, has_rows, row_count
from agent.builder.checks.subject import Coupling, Subject
from agent.builder.context import BuildContext
from agent.builder.faults import listed
from agent.builder.samples import (
    SAMPLES,
    SampleArrays,
    fit_samples,
    fit_sequences,
    largest_error,
    seeded_inputs,
    seeded_sequences,
)
from agent.engines.batching import bytes_in, run_rows
from agent.errors import InvalidInput, ModelFailure
from model_contracts.acceptance import is_finite
from model_contracts.build import Findings
from model_contracts.errors import ContractError
from model_contracts.state import paired
from model_contracts.tensors import FREE, Signature, TensorSpec

_ASK_FOR_SAMPLES = (
    " Save real inputs with np.savez, each under its input's name, and name that file "
    "in model.toml as samples under [acceptance]."
)
LARGEST_BATCH = 4096
# Every device replays these trials, so they must not need much more memory than the samples do.
_LARGEST_TRIAL = 4 * 2**20

_REPEATS = 4


class UnsuitableInputs(ContractError):
    """The graph refuses these inputs, or gives no finite answer to them."""


@dataclass
class ProbedSignature:
    # As callers see it.
    signature: Signature
    findings: Findings
    given: SampleArrays
    # The subject's, to `given.inputs`.
    answers: Arrays
    # More inputs and answers, by a description such as "at batch size 1".
    others: dict[str, tuple[Arrays, Arrays]]
    warnings: list[str]
    # Each output has a row for each row of input, and the probes found them independent, whatever the graph shows.
    has_rows: bool = False
    # Of a signature with state. The fields above are then of one step, with the state among its inputs and outputs.
    sequence: "ProbedSignature | None" = None

    @property
    def recorded(self) -> "ProbedSignature":
        """What its samples and cases are made from."""
        return self.sequence or self


@dataclass
class ProbedNetwork:
    """What the checks look at, and add to."""

    subject: Subject
    # Those that are served, by name, the default first.
    signatures: dict[str, ProbedSignature]
    # For the default signature's outputs, a label for each class number.
    labels: dict[str, list[str]] = field(default_factory=dict)

    @property
    def default(self) -> ProbedSignature:
        return next(iter(self.signatures.values()))


def probe_model(subject: Subject, samples: Mapping[str, SampleArrays], context: BuildContext) -> ProbedNetwork:
    """A signature other than the default is left out if no input can be found to prove it on."""
    context.stage("probe")
    prober = _Prober(subject, context.config.graph.random)
    default, *rest = subject.signatures
    default = paired(default, context.config.state)
    file = context.config.acceptance.samples or SAMPLES
    # Samples that were packed without building the model do not know its signature's name.
    given = samples.get(default.name) or next(iter(samples.values()), None)
    if default.state:
        probed = {default.name: prober.stateful(default, given, file)}
    elif given:
        probed = {default.name: prober.probe(default, fit_samples(given, default, file), SAMPLES)}
    else:
        probed = {default.name: prober.seeded(default)}
    for signature in rest:
        try:
            probed[signature.name] = prober.other(signature, samples.get(signature.name), given.inputs if given else {})
        except UnsuitableInputs as error:
            keys = listed(f"{signature.name}/{spec.name}" for spec in signature.inputs)
            context.warnings.append(
                f"Signature {signature.name!r} is left out, since it could not be proved. "
                f"{str(error).removesuffix(_ASK_FOR_SAMPLES)} To serve it, add arrays named {keys} to the samples."
            )
    for each in probed.values():
        context.warnings += each.warnings
    context.warnings += sequences.unpaired_state(default)
    return ProbedNetwork(subject, probed)


@dataclass
class _Prober:
    subject: Subject
    # Whether model.toml says that the outputs are meant to be random.
    random: bool

    def seeded(self, signature: Signature) -> ProbedSignature:
        problem = None
        for inputs in seeded_inputs(signature, functools.partial(self.subject.seed_text, signature.name)):
            for name, known in self.subject.categories(signature.name).items():
                inputs[name] = np.resize(np.array(known, inputs[name].dtype), inputs[name].shape)
            try:
                return self.probe(signature, SampleArrays(inputs), "seeded inputs", resize=True)
            except UnsuitableInputs as error:
                problem = problem or error
        raise UnsuitableInputs(f"{problem}{_ASK_FOR_SAMPLES}")

    def stateful(self, signature: Signature, given: SampleArrays | None, file: str) -> ProbedSignature:
        """Of several ways to read the samples, the one that comes nearest to their answers is taken."""
        if given:
            readings: Iterable[SampleArrays] = fit_sequences(given, signature, file)
        else:
            seed_text = functools.partial(self.subject.seed_text, signature.name)
            readings = map(SampleArrays, seeded_sequences(signature, seed_text))
        found = []
        problem = None
        for reading in readings:
            try:
                found.append(self._over_sequence(signature, reading, SAMPLES if given else "seeded inputs"))
            except UnsuitableInputs as error:
                problem = problem or error
            if found and not reading.outputs:
                break
        if not found:
            raise UnsuitableInputs(f"{problem}{'' if given else _ASK_FOR_SAMPLES}")
        return min(found, key=lambda each: largest_error(each.recorded.answers, each.recorded.given.outputs))

    def _over_sequence(self, signature: Signature, given: SampleArrays, label: str) -> ProbedSignature:
        def run(inputs: Arrays) -> Arrays:
            return _answer(functools.partial(self.subject.run, signature.name), inputs, Findings(), label)

        try:
            step, answers = sequences.answer(run, signature, sequences.long_enough(given.inputs))
        except ContractError as error:
            raise UnsuitableInputs(str(error)) from None
        findings = Findings(_is_repeatable(self.subject, signature.name, step, self.random))
        given = sequences.aligned(given, answers)
        sequence = ProbedSignature(signature, findings, given, answers, {}, [])
        if findings.repeatable:
            sequences.require_as_saved(self.subject, signature, given.inputs)
            for other, inputs in sequences.other_shapes(signature, given.inputs):
                with contextlib.suppress(ContractError):
                    sequence.others[other] = inputs, sequences.answer(run, signature, inputs)[1]
        return ProbedSignature(signature, findings, SampleArrays(step), run(step), {}, [], sequence=sequence)

    def other(self, signature: Signature, recorded: SampleArrays | None, shared: Arrays) -> ProbedSignature:
        """Probes on the signature's own samples if it has any, else on the default's if they suit, else on seeds.

        `shared` has the default signature's inputs, and the arrays that are named SIGNATURE/INPUT.
        """
        prefix = f"{signature.name}/"
        own = {key.removeprefix(prefix): array for key, array in shared.items() if key.startswith(prefix)}
        if recorded or own:
            return self.probe(signature, fit_samples(recorded or SampleArrays(own), signature, SAMPLES), SAMPLES)
        try:
            borrowed = fit_samples(SampleArrays(shared), signature, SAMPLES)
        except ContractError:
            return self.seeded(signature)
        try:
            return self.probe(signature, SampleArrays(borrowed.inputs), SAMPLES)
        except UnsuitableInputs:
            return self.seeded(signature)

    def probe(self, signature: Signature, given: SampleArrays, label: str, resize: bool = False) -> ProbedSignature:
        """With `resize`, the inputs are ours, and may be cut or grown to the batch size that the graph takes."""
        run: Run = functools.partial(self.subject.run, signature.name)
        count = row_count(given.inputs) if all(spec.shape is not None for spec in signature.inputs) else None
        rows = RowProbe(run, given.inputs) if count else None
        baked = self._baked_batch(signature, rows, count) if rows and count else None
        if rows and baked and resize:
            given = dataclasses.replace(given, inputs=rows.batch(range(baked)))
        small = given.inputs
        # Rows that were made up from too few samples may lie outside what the model takes.
        if rows and _all_finite(rows.answer(range(baked or 3))):
            small = rows.batch(range(baked or 3))
        # Only for its errors.
        _answer(run, small, Findings(), label)
        repeatable = _is_repeatable(self.subject, signature.name, small, self.random)
        seems_independent = bool(
            rows and repeatable and rows.independent(baked) and self._logits_independent(signature, given.inputs, baked)
        )
        coupling = self.subject.coupling(signature, baked)
        # With a batch size of 1, no run ever holds two rows.
        probed_only = not self.subject.follows_rows and baked != 1
        findings = Findings(repeatable, True, seems_independent and coupling is None, baked, probed_only)
        if baked and not seems_independent and row_count(given.inputs) != baked:
            raise UnsuitableInputs(
                f"The graph takes exactly {baked} rows, and they cannot be padded or split, but {label} have {count}. "
                f"Save {baked} rows."
            )
        probed = ProbedSignature(signature, findings, given, _answer(run, given.inputs, findings, label), {}, [])
        probed.has_rows = seems_independent
        if coupling is not None and coupling.uses_batch_statistics:
            probed.warnings.append(
                "Batch norm is in training mode, so an answer depends on the other rows of its request. "
                "Unless that is meant, switch it off with graph.arguments or graph.constants."
            )
        elif coupling is not None and seems_independent:
            probed.warnings.append(_runs_alone(signature, coupling, baked))
        if repeatable:
            _try_other_shapes(probed, run, rows, small)
        probed.signature = _as_served(probed)
        return probed

    def _logits_independent(self, signature: Signature, inputs: Arrays, baked: int | None) -> bool:
        if not self.subject.has_logits(signature.name):
            return True
        logits = RowProbe(functools.partial(self.subject.run_with_logits, signature.name), inputs)
        count = baked or 3
        return not has_rows(logits.answer(range(count)), count) or logits.independent(baked)

    def _baked_batch(self, signature: Signature, rows: RowProbe, count: int) -> int | None:
        declared = {spec.shape[0] for spec in signature.inputs if spec.shape} - {FREE}
        if declared:
            return max(declared)
        # TensorFlow may optimise a `reshape` to a fixed batch away, but other engines will hold to it.
        stated = {spec.shape[0] if spec.shape else FREE for spec in signature.outputs}
        if len(stated) == 1 and 1 < max(stated) <= LARGEST_BATCH and rows.independent(max(stated)):
            return max(stated)
        return rows.baked_batch([*self.subject.batch_sizes(signature.name), count, 1])


def _all_finite(answers: Arrays | None) -> bool:
    return answers is not None and all(map(is_finite, answers.values()))


def _runs_alone(signature: Signature, coupling: Coupling, baked: int | None) -> str:
    filled = f", in groups of {baked} rows that are filled up with its own last row" if baked else ""
    return (
        f"In signature {signature.name!r}, a row's answer may depend on the other rows of its batch, through "
        f"{coupling.op} ({coupling.name!r}). So each request runs alone{filled}, which is slower under load. "
        "To have requests merged, make that step work on each row by itself: pad to a fixed length, for example."
    )


def _answer(run: Run, inputs: Arrays, findings: Findings, label: str) -> Arrays:
    try:
        answers = run_rows(lambda piece: run(dict(piece)), inputs, findings)
    except (InvalidInput, ModelFailure) as error:
        raise UnsuitableInputs(f"The graph fails on {label}: {str(error).partition(': ')[2] or error}") from None
    for name, array in answers.items():
        if not is_finite(array):
            raise UnsuitableInputs(
                f"Output {name!r} is NaN or infinite on {label}. Check the weights and the inputs' range."
            )
    return answers


def _try_other_shapes(probed: ProbedSignature, run: Run, rows: RowProbe | None, small: Arrays) -> None:
    """Record answers at other sizes, which show up an engine that has one size baked in."""
    findings = probed.findings
    trials = {}
    if rows and (findings.rows_independent or not findings.baked_batch):
        trials = {f"at batch size {size}": rows.batch(range(size)) for size in (1, 2, 3)}
    fewest = rows.batch(range(findings.baked_batch or 1)) if rows and findings.rows_independent else small
    trials |= dict(_other_sizes(probed.signature, fewest))
    for label, inputs in trials.items():
        with contextlib.suppress(UnsuitableInputs):
            # Whole, if the graph takes that, so that surplus rows are seen.
            whole = findings.baked_batch in (None, row_count(inputs))
            answers = _answer(run, inputs, Findings() if whole else findings, label)
            if findings.rows_independent and not has_rows(answers, row_count(inputs) or 0):
                _fix_free_sizes(probed)
                return
            if not _is_too_small(probed, inputs, answers):
                probed.others[label] = (inputs, answers)


def _is_too_small(probed: ProbedSignature, inputs: Arrays, answers: Arrays) -> bool:
    """TensorFlow lets a network halve a picture to nothing. An engine may refuse that, as in a stress case."""
    given = probed.given.inputs
    is_smaller = any(np.less(array.shape[1:], given[name].shape[1:]).any() for name, array in inputs.items())
    return is_smaller and any(not array.size and probed.answers[name].size for name, array in answers.items())


def _other_sizes(signature: Signature, inputs: Arrays) -> Iterator[tuple[str, Arrays]]:
    free = {
        spec.name: [axis for axis, size in enumerate(spec.shape or ()) if axis and size == FREE]
        for spec in signature.inputs
    }
    if not any(free.values()):
        return
    given_bytes = bytes_in(inputs)
    # Every input is scaled alike, since their sizes may be tied to each other.
    for label, factors in (
        ("with larger inputs", (2, 2)),
        ("with other proportions", (1, 2)),
        ("with smaller inputs", (0.5, 0.5)),
    ):
        scaled = dict(inputs)
        for name, axes in free.items():
            for index, axis in enumerate(axes):
                size = inputs[name].shape[axis]
                scaled[name] = scaled[name].take(np.arange(max(1, int(size * factors[index % 2]))) % size, axis)
        if bytes_in(scaled) <= max(_LARGEST_TRIAL, given_bytes):
            yield label, scaled


def _fix_free_sizes(probed: ProbedSignature) -> None:
    """`reshape(x, [-1, n])` turns a larger image into more rows. Callers must get an error instead of those."""
    inputs = probed.given.inputs
    specs = [
        msgspec.structs.replace(spec, shape=(spec.shape[0], *inputs[spec.name].shape[1:])) if spec.shape else spec
        for spec in probed.signature.inputs
    ]
    probed.signature = msgspec.structs.replace(probed.signature, inputs=tuple(specs))
    probed.others = {label: case for label, case in probed.others.items() if label.startswith("at batch")}
    taken = ", ".join(f"{spec.name} {list(spec.shape or ())}" for spec in specs)
    probed.warnings.append(
        f"Inputs of another size change the number of output rows, so only {taken} is accepted. Put that in model.toml."
    )


def _as_served(probed: ProbedSignature) -> Signature:
    findings = probed.findings
    signature = probed.signature

    def with_rows(spec: TensorSpec, rows: int | None) -> TensorSpec:
        return msgspec.structs.replace(spec, shape=(rows, *spec.shape[1:])) if rows and spec.shape else spec

    def with_rank(spec: TensorSpec) -> TensorSpec:
        unknown = spec.shape is None and probed.has_rows
        return msgspec.structs.replace(spec, shape=(FREE,) * probed.answers[spec.name].ndim) if unknown else spec

    free = FREE if probed.has_rows else None
    inputs = tuple(with_rows(spec, free or findings.baked_batch) for spec in signature.inputs)
    outputs = tuple(with_rows(with_rank(spec), free) for spec in signature.outputs)
    return Signature(signature.name, inputs, outputs, signature.method)


def _is_repeatable(subject: Subject, signature: str, inputs: Arrays, random: bool) -> bool:
    """Refuses a stateful graph, and a random one unless it is meant to be."""
    random_nodes = subject.random_nodes(signature)
    run = functools.partial(subject.run_with_logits, signature, inputs)
    first = run()
    repeats = all(_same(run(), first) for _ in range(_REPEATS if random_nodes else 1))
    if not repeats and not random_nodes:
        raise ContractError(
            "The graph is stateful: its outputs depend on earlier calls, through something that each call changes. "
            "Pass the state in as an input, return it as an output, and pair them under [state] in model.toml."
        )
    if not repeats and not random:
        raise ContractError(
            f"The outputs are random: one input gave different answers (see {listed(random_nodes, 3)}). "
            "If dropout or noise is still in training mode, switch it off with graph.arguments or graph.constants. "
            "If the model is meant to be random, set random = true under [graph]."
        )
    return repeats and not (random and random_nodes)


def _same(one: Arrays, other: Arrays) -> bool:
    return all(close(one[name], other[name], 1e-5) for name in one)
