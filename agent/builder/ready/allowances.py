"""Measures how far another processor's answers to a ready file may be from the publisher's.

A quantised model rounds after every layer, and processors round differently. A value that ends one step away there
moves the later layers too, by an amount that only running the model can tell. So the publisher runs the samples again
on the runtime's plainest kernels, and with a few input values one step away. A device may differ by three times as much
as those do, and always by two steps of the output.

The release carries the result. A device that measured its own would excuse its own faulty kernels.
"""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from agent.builder.blobs import Array, Arrays
from agent.builder.checks.probes import ProbedSignature
from agent.builder.ready.model import OutputFacts, ReadySignature
from agent.engines import Engine
from agent.engines.batching import run_rows
from agent.errors import InvalidInput, ModelFailure
from model_contracts.acceptance import DEFAULT_FP16_TOLERANCE, magnitude
from model_contracts.release import Allowance
from model_contracts.sequences import run_case
from model_contracts.tensors import TensorSpec

_MARGIN = 3
# A little over two, since steps are multiplied out in float32.
_LEAST_STEPS = 2.01
_NUDGED_RUNS = 2
_NUDGED_SHARE = 0.02
# A float input's step, as a share of its largest value: what quantising it to a byte would give.
_FLOAT_STEP = 1 / 255
# Of picked values, such as a detector's boxes: one picture in four may have a close call.
_LEAST_OUTLIERS = 0.25


def measure(
    probed: ProbedSignature, ready: ReadySignature, usual: Engine, plain: Engine | None, *, is_quantized: bool
) -> dict[str, Allowance]:
    """`plain` is None if the model does not load on those kernels."""
    inputs = probed.given.inputs
    trials = [(plain, inputs)] if plain else []
    if is_quantized:
        trials += ((usual, nudged) for nudged in _nudged(inputs, ready.signature.inputs))
    others = []
    for engine, given in trials:
        run = functools.partial(engine.run, ready.signature.name)
        with contextlib.suppress(InvalidInput, ModelFailure):
            others.append(run_case(functools.partial(run_rows, run, findings=probed.findings), probed.signature, given))
    allowances = {}
    for name, answer in probed.answers.items():
        seconds = [other[name] for other in others if name in other]
        allowance = _quantized(answer, seconds, ready.outputs[name]) if is_quantized else _float(answer, seconds)
        if allowance != Allowance():
            allowances[name] = allowance
    return allowances


def _nudged(inputs: Arrays, specs: tuple[TensorSpec, ...]) -> Iterator[Arrays]:
    random = np.random.default_rng(0)
    for _ in range(_NUDGED_RUNS):
        nudged = dict(inputs)
        for spec in specs:
            array = inputs.get(spec.name)
            # State is not among the inputs, and a scalar may set a size or pick a branch.
            if array is None or not spec.shape or not (array.dtype.kind == "f" or spec.image):
                continue
            chosen = random.random(array.shape, np.float32) < _NUDGED_SHARE
            if array.dtype.kind == "f":
                is_integer = spec.quantization and spec.quantization.dtype != "float16"
                step = spec.quantization.scale if spec.quantization and is_integer else magnitude(array) * _FLOAT_STEP
                nudged[spec.name] = (array + chosen * step).astype(array.dtype)
            else:
                nudged[spec.name] = array ^ chosen.astype(array.dtype)
        yield nudged


def _float(answer: Array, seconds: list[Array]) -> Allowance:
    """Kernels differ in the last digits, which an ill-conditioned step such as a logarithm makes larger."""
    if answer.dtype.kind != "f":
        return Allowance()
    spread = max(
        (float(_errors(each, answer).max(initial=0)) for each in seconds if each.shape == answer.shape), default=0
    )
    return Allowance(min(_MARGIN * spread, DEFAULT_FP16_TOLERANCE * magnitude(answer)))


def _quantized(answer: Array, seconds: list[Array], facts: OutputFacts) -> Allowance:
    if answer.dtype.kind == "O" or not answer.size:
        return Allowance()
    if any(each.shape != answer.shape for each in seconds):
        return Allowance(outliers=1)
    errors = [_errors(each, answer) for each in seconds]
    least = _LEAST_STEPS * facts.step
    if answer.dtype.kind == "f" and not facts.is_picked:
        # With no step of its own, it may be computed from a value that has one.
        least = least or DEFAULT_FP16_TOLERANCE * magnitude(answer)
        return Allowance(max([least, *(_MARGIN * float(each.max()) for each in errors)]))
    tolerance = 0.0
    if answer.dtype.kind == "f" and not facts.provenance.is_chosen:
        typical = (float(np.quantile(each, 1 - _LEAST_OUTLIERS)) for each in errors)
        tolerance = max([least or DEFAULT_FP16_TOLERANCE * magnitude(answer), *(_MARGIN * each for each in typical)])
    beyond = max((float(np.mean(each > tolerance)) for each in errors), default=0)
    return Allowance(tolerance, min(max(_LEAST_OUTLIERS, _MARGIN * beyond), 1))


def _errors(got: Array, want: Array) -> Array:
    errors: Array = np.nan_to_num(np.abs(got.astype(np.float64) - want), nan=0, posinf=0)
    return errors
