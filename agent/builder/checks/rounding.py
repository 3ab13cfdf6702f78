"""Measures how far rounding can move an answer, by running the model with a little seeded noise in its inputs."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from agent.builder.blobs import Array, Arrays
from agent.builder.checks.probes import ProbedNetwork, ProbedSignature
from agent.builder.checks.rows import row_count
from agent.builder.checks.subject import Subject
from agent.builder.context import BuildContext
from agent.engines.batching import bytes_in, run_rows, select_rows
from agent.errors import InvalidInput, ModelFailure
from model_contracts.acceptance import DEFAULT_FP16_TOLERANCE, DEFAULT_TOLERANCE, default_tolerance, magnitude

# Gives None if the model refuses the inputs.
Runner = Callable[[Arrays], Arrays | None]

# How many times the noise's effect is put down to rounding.
MARGIN = 10
# As a share of an input's size: some tens of times float32's rounding.
_NOISE = 1e-5
# About float32's rounding itself.
_LAST_DIGIT = 1e-7
# One small row might happen to round well.
_ROUNDING_BYTES = 1 << 16


def measure_rounding(model: ProbedNetwork, context: BuildContext) -> None:
    """Records the least tolerance of each float output."""
    for probed in model.signatures.values():
        probed.findings = replace(probed.findings, least_tolerances=_least_tolerances(probed, model.subject))


def _least_tolerances(probed: ProbedSignature, subject: Subject) -> dict[str, float]:
    """For each float output, the default tolerance on the samples.

    Two things widen it. A small output may be all that is left when large values cancel, and then keeps their rounding
    errors. And a step such as the logarithm of a quiet frequency enlarges them, so that even TensorFlow's own answer
    depends on the size of the batch.
    """
    known = probed.findings.least_tolerances
    floats = {name: array for name, array in probed.answers.items() if array.dtype.kind == "f"}
    least = {name: default_tolerance(array, known.get(name, 0)) for name, array in floats.items()}
    if not floats or not probed.findings.repeatable:
        return least
    run = runner(probed, subject)
    inputs = few_rows(probed, _ROUNDING_BYTES)
    answers = run(inputs) or {}

    def widen(noise: float, limits: dict[str, float]) -> None:
        spreads = spreads_of(run, inputs, answers, inputs, frozenset(), noise)
        for name in least.keys() & spreads.keys():
            least[name] = max(least[name], min(MARGIN * spreads[name], limits[name]))

    if min(least.values()) < DEFAULT_TOLERANCE / 2:
        widen(_NOISE, dict.fromkeys(least, DEFAULT_TOLERANCE))
    widen(_LAST_DIGIT, {name: DEFAULT_FP16_TOLERANCE * magnitude(array) for name, array in floats.items()})
    return least


def runner(probed: ProbedSignature, subject: Subject) -> Runner:
    def run(inputs: Arrays) -> Arrays | None:
        with contextlib.suppress(InvalidInput, ModelFailure):
            return run_rows(functools.partial(subject.run, probed.signature.name), inputs, probed.findings)
        return None

    return run


def few_rows(probed: ProbedSignature, most_bytes: int = 0) -> Arrays:
    inputs = probed.given.inputs
    if probed.findings.rows_independent:
        row_bytes = sum(array[:1].nbytes for array in inputs.values() if array.ndim)
        rows = max(most_bytes // max(row_bytes, 1), 1)
        return select_rows(inputs, slice(rows))
    batches = [case for case, _ in probed.others.values() if (row_count(case) or 0) > 1]
    return min([inputs, *batches], key=bytes_in)


def spreads_of(
    run: Runner, inputs: Arrays, answers: Arrays, usual: Arrays, kept: frozenset[str], share: float = _NOISE
) -> dict[str, float]:
    """How far noise moves each output. One that it changes outright, such as a class number, is left out."""
    random = np.random.default_rng(0)
    noise = {}
    for name, array in inputs.items():
        if array.dtype.kind == "f" and name not in kept:
            # By the samples' size too, since an input near zero is soon added to a bias of that order.
            size = max(magnitude(array), magnitude(usual[name])) or 1
            noise[name] = random.standard_normal(array.shape) * size * share
    spreads = dict.fromkeys(answers, 0.0)
    if not noise:
        return spreads
    for sign in (1, -1):
        noisy = {name: np.asarray(inputs[name] + sign * each, inputs[name].dtype) for name, each in noise.items()}
        moved = run(inputs | noisy)
        for name in list(spreads):
            distance = None if moved is None else _distance(moved[name], answers[name])
            if distance is None:
                del spreads[name]
            else:
                spreads[name] = max(spreads[name], distance)
    return spreads


def _distance(one: Array, other: Array) -> float | None:
    if one.shape != other.shape or one.dtype.kind != "f":
        return 0.0 if np.array_equal(one, other) else None
    finite = np.isfinite(one) & np.isfinite(other)
    if not np.array_equal(one[~finite], other[~finite], equal_nan=True):
        return None
    return magnitude(one[finite].astype(np.float64) - other[finite])
