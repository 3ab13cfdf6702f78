"""Compares the networks that one model gives when it is read in several ways, as by two versions of Keras."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from agent.builder.blobs import Arrays
from agent.builder.context import BuildContext
from agent.builder.graph.network import Network
from agent.builder.samples import (
    SAMPLES,
    SampleArrays,
    fit_samples,
    fit_sequences,
    largest_error,
    seeded_inputs,
    seeded_sequences,
)
from agent.errors import InvalidInput, ModelFailure
from model_contracts.errors import ContractError
from model_contracts.sequences import run_case
from model_contracts.tensors import Signature

# Given the default signature, returns the samples by signature name.
Samples = Callable[[Signature], Mapping[str, SampleArrays]]

# Answers choose a network only if every other is this many times further from them.
_MARGIN = 4
_ROUNDING = 1e-6


def first_samples(network: Network, context: BuildContext, samples: Samples) -> SampleArrays | None:
    signature = network.signatures[0]
    given = next(iter(samples(signature).values()), None)
    file = context.config.acceptance.samples or SAMPLES
    if given and signature.state:
        return fit_sequences(given, signature, file)[0]
    return given and fit_samples(given, signature, file)


def closest(networks: Sequence[Network], given: SampleArrays) -> int | None:
    """The place of the one whose answers are the samples', if only one comes near them."""
    errors = [_error(_answers(network, given.inputs), given.outputs) for network in networks]
    best, second = np.argsort(errors)[:2]
    return int(best) if errors[best] * _MARGIN < errors[second] else None


def agree(one: Network, other: Network, given: SampleArrays | None) -> bool:
    """Whether they give the same answers, to the samples or else to generated inputs."""
    if one.graph == other.graph:
        return True
    signature = one.signatures[0]
    seeded = (
        seeded_sequences(signature, lambda _: b"a") if signature.state else seeded_inputs(signature, lambda _: b"a")
    )
    for inputs in [given.inputs] if given else seeded:
        answers = _answers(one, inputs)
        if answers is not None:
            return _error(_answers(other, inputs), answers) <= _ROUNDING
    return False


def _answers(network: Network, inputs: Arrays) -> Arrays | None:
    session = network.start()
    try:
        signature = network.signatures[0]
        return run_case(functools.partial(session.run, signature.name), signature, inputs)
    except (InvalidInput, ModelFailure, ContractError):
        return None
    finally:
        session.session.close()


def _error(answers: Arrays | None, wanted: Arrays) -> float:
    return math.inf if answers is None else largest_error(answers, wanted)
