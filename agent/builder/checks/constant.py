"""Finds a network that gives one answer whatever its input, as one does whose weights are zeros or whose units died.

That samples get one class proves nothing, since made-up samples are all alike to a sound model. So the test is on the
numbers before any softmax or threshold, and on inputs that are as unlike the samples as their types allow.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from agent.builder.blobs import Array, Arrays
from agent.builder.checks.probes import ProbedNetwork
from agent.builder.checks.rows import close, row_count
from agent.engines.batching import select_rows
from agent.errors import InvalidInput, ModelFailure

_SAME = 1e-6


def gives_one_answer(model: ProbedNetwork) -> bool:
    probed = model.default
    subject = model.subject
    name = probed.signature.name
    inputs = probed.given.inputs
    if probed.signature.state or not probed.findings.repeatable or not inputs:
        return False
    if probed.has_rows:
        if not all(_are_rows_alike(answer) for answer in probed.answers.values()):
            return False
        inputs = select_rows(inputs, np.arange(probed.findings.baked_batch or 1) % (row_count(inputs) or 1))
    first = subject.run_with_logits(name, inputs)
    # Made-up text is all unknown words, and a model that shows only a class may give all noise the same one.
    takes_text = any(array.dtype == object for array in inputs.values())
    has_numbers = any(answer.dtype.kind == "f" and answer.size for answer in first.values())
    if takes_text or not has_numbers or _may_have_found_nothing(model) or _may_be_saturated(model, first):
        return False
    answered = 0
    for other in _unlike(inputs):
        with contextlib.suppress(InvalidInput, ModelFailure):
            answers = subject.run_with_logits(name, other)
            if not all(close(answers[key], first[key], _SAME) for key in first):
                return False
            answered += 1
    return answered > 1


def _numbers(answers: Arrays) -> list[Array]:
    return [answer for answer in answers.values() if answer.dtype != object]


def _may_have_found_nothing(model: ProbedNetwork) -> bool:
    """A detector finds nothing in noise, and gives an empty list, or one that is all padding."""
    signature = model.default.signature
    if any(model.subject.provenance(signature.name, spec.name).is_selection for spec in signature.outputs):
        return True
    answers = _numbers(model.default.answers)
    return any((len(answers) > 1 or each.ndim > 2) and np.isin(each, (0, -1)).all() for each in answers)


def _may_be_saturated(model: ProbedNetwork, answers: Arrays) -> bool:
    """Where the logits cannot be seen, a sure model gives the ends of its range for much that is unlike its data."""
    if model.subject.has_logits(model.default.signature.name):
        return False
    values = np.concatenate([answer.ravel().astype(float) for answer in _numbers(answers)])
    return bool(np.all((np.abs(values) < 0.01) | (np.abs(values - 1) < 0.01))) and bool(values.any())


def _are_rows_alike(answer: Array) -> bool:
    return close(answer, np.broadcast_to(answer[:1], answer.shape), _SAME)


def _unlike(inputs: Arrays) -> Iterator[Arrays]:
    generator = np.random.default_rng(0)
    yield {name: np.zeros_like(array) for name, array in inputs.items()}
    yield {name: np.ones_like(array) for name, array in inputs.items()}
    for spread in (1, 100, -100, 10_000):
        yield {name: _noise(array, spread, generator) for name, array in inputs.items()}
    for spread in (1, -1, 255):
        yield {name: _ramp(array, spread) for name, array in inputs.items()}


def _noise(like: Array, spread: int, generator: np.random.Generator) -> Array:
    return _as_type_of(like, generator.random(like.shape) * spread)


def _ramp(like: Array, spread: int) -> Array:
    return _as_type_of(like, np.linspace(0, spread, like.size).reshape(like.shape))


def _as_type_of(like: Array, values: Array) -> Array:
    if like.dtype.kind == "f":
        return np.asarray(values, like.dtype)
    highest = 1 if like.dtype == bool else np.iinfo(like.dtype).max
    return np.asarray(np.abs(values).round().clip(0, highest), like.dtype)
