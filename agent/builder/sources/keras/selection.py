"""Builds a model as the Keras that trained it would have, where its files leave open which version that was.

The same source and weights can load without error under two versions of Keras and give different answers, so the
version is never guessed. `detection` lists the versions that are possible, and the model is built under the latest. If
nothing that it used differs among them, which is so for nearly all models, that one build is all. Otherwise it is built
once more for each version that would make another model of it, and those that the weights do not fit are ruled out.

If several are left, the answers among the samples choose, and only by a wide margin. Without such answers the model is
refused, with the lines of model.toml that would settle it. Publisher and device both choose in this way, from the same
files, so they come to the same model.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from agent.builder.context import BuildContext
from agent.builder.graph.network import Network
from agent.builder.keras_versions import TF_KERAS, Emulation, dotted
from agent.builder.sources import comparison
from agent.builder.sources.code.python_version import build_in_its_python
from agent.builder.sources.comparison import Samples
from agent.builder.sources.keras import detection
from model_contracts.errors import ContractError
from model_contracts.release import OLD_KERAS


@dataclass
class _Candidate:
    emulation: Emulation
    network: Network
    # What the build left on the context.
    warnings: list[str]
    features: set[str]


def build_as_trained(build: Callable[[], Network], context: BuildContext, samples: Samples) -> Network:
    return build_in_its_python(lambda: _build_in_its_keras(build, context, samples), context, samples)


def _build_in_its_keras(build: Callable[[], Network], context: BuildContext, samples: Samples) -> Network:
    emulations = detection.emulations(context)
    try:
        candidates = _try_each(emulations, build, context)
    except ContractError as error:
        candidates = _try_channels_first(emulations, build, context)
        if not candidates:
            raise error
    chosen = candidates[0] if len(candidates) == 1 else _choose(candidates, context, samples)
    context.emulation = chosen.emulation
    context.warnings += chosen.warnings
    context.features |= chosen.features
    context.old_behaviours = chosen.emulation.old_behaviours()
    if context.old_behaviours:
        context.warnings.append(
            f"The model is read as {chosen.emulation.version} meant it: {'; '.join(context.old_behaviours)}. "
            "If it was trained with another version, set keras_version or tensorflow_version under [graph]."
        )
    if context.old_behaviours or detection.declares_version(context.config.graph):
        context.features.add(OLD_KERAS)
    return chosen.network


def _try(emulation: Emulation, build: Callable[[], Network], context: BuildContext) -> _Candidate:
    warnings = context.warnings
    features = context.features
    context.emulation = emulation
    context.warnings = []
    context.features = set()
    try:
        return _Candidate(emulation, build(), context.warnings, context.features)
    finally:
        context.warnings = warnings
        context.features = features


def _try_each(emulations: list[Emulation], build: Callable[[], Network], context: BuildContext) -> list[_Candidate]:
    """The distinct models that can be built. If there is none, the first version's error is raised."""
    tried: list[Emulation] = []
    candidates = []
    errors = []
    for emulation in emulations:
        if all(earlier.differences(emulation) for earlier in tried):
            tried.append(emulation)
            try:
                candidates.append(_try(emulation, build, context))
            except ContractError as error:
                errors.append(error)
    if not candidates:
        raise errors[0]
    if candidates[-1].emulation is not tried[-1]:
        # Source that cannot be run twice fails under any version but the first, which proves nothing about them.
        try:
            _try(candidates[-1].emulation, build, context)
        except ContractError:
            raise _unknown_version(tried, "") from None
    return candidates


def _try_channels_first(
    emulations: list[Emulation], build: Callable[[], Network], context: BuildContext
) -> list[_Candidate]:
    """Users of standalone Keras, above all on Theano, often made this the default in a file of their own."""
    has_kernels = any(len(shape) > 3 for shape in context.weights.shapes.values())
    if context.config.graph.file or not has_kernels or not all(each.version.standalone for each in emulations):
        return []
    others = [dataclasses.replace(each, channels_first=not each.channels_first, asked=[]) for each in emulations]
    try:
        return _try_each(others, build, context)
    except _UnknownVersion:
        raise
    except ContractError:
        return []


def _choose(candidates: list[_Candidate], context: BuildContext, samples: Samples) -> _Candidate:
    emulations = [candidate.emulation for candidate in candidates]
    given = comparison.first_samples(candidates[0].network, context, samples)
    if not given or not given.outputs:
        raise _unknown_version(emulations, " Or add the trained model's own answers to the samples.")
    best = comparison.closest([candidate.network for candidate in candidates], given)
    if best is None:
        raise _unknown_version(emulations, " The answers among the samples do not settle it.")
    context.warnings.append(
        f"The weights do not say which Keras saved them, and the samples' answers fit {emulations[best].version}. "
        f"Unless the trained model itself gave those answers, set {_keys(emulations)} under [graph]."
    )
    return candidates[best]


class _UnknownVersion(ContractError):
    """The model cannot be read without being told which Keras wrote it."""


def _unknown_version(emulations: list[Emulation], advice: str) -> _UnknownVersion:
    disputed = dict.fromkeys(
        behaviour.phrase for one in emulations for other in emulations for behaviour in one.differences(other)
    )
    return _UnknownVersion(
        "The weights do not say which Keras saved them, and this model's answers depend on it. In some versions only, "
        f"{'; '.join(disputed)}. Under [graph] in model.toml, name the one that trained it, such as "
        f"{_keys(emulations)}.{advice}"
    )


def _keys(emulations: list[Emulation]) -> str:
    """For each version, the lines of model.toml that would choose it."""
    versions = [emulation.version for emulation in emulations]
    choices = []
    for version in versions:
        keys = {}
        if any(other.backend != version.backend for other in versions):
            keys["keras_backend"] = version.backend
        is_tf_keras = version.keras == TF_KERAS and any(other.standalone for other in versions)
        if any(other.keras != version.keras for other in versions):
            keys["keras_version"] = "2.2.4-tf" if is_tf_keras else dotted(version.keras)
        alike = (other for other in versions if other.keras == version.keras)
        if is_tf_keras or any(other.tensorflow != version.tensorflow for other in alike):
            keys["tensorflow_version"] = dotted(version.tensorflow)
        choices.append(" with ".join(f'{key} = "{value}"' for key, value in keys.items()))
    return " or ".join(choices)
