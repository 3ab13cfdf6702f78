"""The parts of probing that only a signature with state needs. `model_contracts.sequences` says what a sequence is."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher

import numpy as np

from agent.builder.blobs import Arrays
from agent.builder.checks.rows import Run, close
from agent.builder.checks.subject import Subject
from agent.builder.samples import STEPS, SampleArrays
from agent.errors import InvalidInput, ModelFailure
from model_contracts.errors import ContractError
from model_contracts.sequences import length_of, run_case, steps
from model_contracts.state import as_called
from model_contracts.tensors import FREE, Signature

_STEPS_AT_OTHER_SIZES = 3
_NAMES_STATE = re.compile(r"state|hidden|cache|memory|past|(^|_)[hc]x?(\d|_|$)", re.IGNORECASE)


def long_enough(sequence: Arrays) -> Arrays:
    """A short one is repeated, so that there are steps for an error in the state to show in."""
    picks = np.arange(max(STEPS, length_of(sequence))) % length_of(sequence)
    return {name: array[picks] for name, array in sequence.items()}


def answer(run: Run, signature: Signature, sequence: Arrays) -> tuple[Arrays, Arrays]:
    """The graph's inputs at the last step, and the answers to the sequence."""
    last: Arrays = {}

    def noting(inputs: Arrays) -> Arrays:
        last.update(inputs)
        return run(inputs)

    return last, run_case(noting, signature, sequence)


def aligned(given: SampleArrays, answers: Arrays) -> SampleArrays:
    """The samples, made `long_enough`, with their answers and truth shaped by step like the model's `answers`."""
    count = length_of(given.inputs)
    outputs = {}
    for name, wanted in given.outputs.items():
        if name not in answers:
            raise ContractError(
                f"Output {name!r} is state, or changes shape from step to step, so the samples cannot hold it. "
                "Leave it out of them."
            )
        own = answers[name]
        if wanted.size != own[:count].size:
            # The comparison will name the two shapes.
            outputs[name] = wanted
            continue
        # The team has said nothing about the steps that were added.
        outputs[name] = np.concatenate([wanted.reshape(own[:count].shape), own[count:]])
    truth = given.truth
    if truth is not None and truth.ndim and len(truth) > count and len(truth) % count == 0:
        truth = truth.reshape(count, -1, *truth.shape[1:])
    return replace(given, inputs=long_enough(given.inputs), outputs=outputs, truth=truth)


def other_shapes(signature: Signature, sequence: Arrays) -> Iterator[tuple[str, Arrays]]:
    """Short sequences at other sizes, which show up an engine that has one size baked in."""
    specs = as_called(signature).inputs
    for label, axes in (("with more rows", slice(1)), ("with larger inputs", slice(1, None))):
        grown = {name: array[:_STEPS_AT_OTHER_SIZES] for name, array in sequence.items()}
        free = [
            (spec.name, axis) for spec in specs for axis, size in [*enumerate(spec.shape or ())][axes] if size == FREE
        ]
        for name, axis in free:
            # The second half comes from other steps, so that no two rows are alike.
            grown[name] = np.concatenate([grown[name], np.roll(grown[name], 1, 0)], axis + 1)
        if free:
            yield label, grown


def require_as_saved(subject: Subject, signature: Signature, sequence: Arrays) -> None:
    """Where the state was taken out of variables, hold the result to the model that keeps it in them."""
    run_as_saved = subject.as_saved(signature.name)
    if run_as_saved is None:
        return
    for step, (fed, outputs) in enumerate(steps(lambda fed: subject.run(signature.name, fed), signature, sequence)):
        agrees = False
        with contextlib.suppress(InvalidInput, ModelFailure):
            agrees = all(close(outputs[name], wanted) for name, wanted in run_as_saved(fed).items())
        if not agrees:
            raise ContractError(
                f"The graph keeps state in variables, and with that taken out, its answer to call {step + 1} is not "
                "the same. Reads and writes may have no fixed order: give them one with tf.control_dependencies. "
                "Or pass the state in as an input, return it as an output, and pair them under [state] in model.toml."
            )


def likely_pairs(signature: Signature) -> dict[str, str]:
    """For each input that looks like state, the output that looks like its next value."""
    called = as_called(signature)
    outputs = list(called.outputs)
    pairs = {}
    for spec in called.inputs:
        alike = [
            each
            for each in outputs
            if each.dtype == spec.dtype and each.shape and spec.shape and len(each.shape) == len(spec.shape)
            if all(one == other or FREE in (one, other) for one, other in zip(each.shape, spec.shape, strict=True))
        ]
        if alike and _NAMES_STATE.search(spec.name):
            nearest = max(alike, key=lambda each: SequenceMatcher(None, each.name, spec.name).ratio())
            outputs.remove(nearest)
            pairs[spec.name] = nearest.name
    return {} if signature.state or len(pairs) == len(called.inputs) else pairs


def unpaired_state(signature: Signature) -> list[str]:
    """A warning if callers are left to carry what looks like state."""
    pairs = [f'"{name}" = "{output}"' for name, output in likely_pairs(signature).items()]
    if not pairs:
        return []
    return [
        "The model seems to take its state as an input, which callers must then carry from call to call. To have "
        f"a stream keep it for them, pair it with its next value under [state] in model.toml: {', '.join(pairs)}. "
        "A model that also needs the end of the last chunk, as silero-vad does, needs `context` there too."
    ]
