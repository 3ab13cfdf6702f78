"""Works out, from what a model's files record or imply, which versions of Keras may have saved its weights."""

import ast
import itertools
import re
from collections.abc import Iterator
from typing import Any

from agent.builder import keras_versions
from agent.builder.context import BuildContext
from agent.builder.keras_versions import (
    KERAS_3,
    RECENT_TENSORFLOW,
    TF_KERAS,
    Behaviour,
    Emulation,
    KerasVersion,
    Version,
)
from agent.builder.sources import keras_files
from agent.builder.sources.code.entry import parsed_modules
from agent.builder.sources.keras import config as keras_config
from agent.builder.sources.objects import made_by_keras3, saved_names, saved_nodes
from model_contracts.config import Graph

# One version for each stretch in which no behaviour changed.
_KERAS_1 = [(1, 2, 2), (1, 1, 2), (1, 0, 7)]
_LATE_STANDALONE = [(2, 3, 1), (2, 2, 4)]
_TENSORFLOW_1: list[Version] = [(1, 15), (1, 14)]
# By what they call their Keras, with "-tf".
_TENSORFLOW_BEFORE_1_13: dict[Version, list[Version]] = {(2, 1, 6): [(1, 12), (1, 10)], (2, 1, 5): [(1, 8)]}
# All of these call their Keras "2.2.4-tf".
_TENSORFLOW_1_13_TO_2_1 = [(2, 1), *_TENSORFLOW_1]

_KERAS_1_WEIGHT = re.compile(r"_([WUb](_[a-z])?|gamma|beta)(_\d+)?(:0)?$|/param_\d+$")
# TensorFlow 2.2 began to put a recurrent layer's variables in the scope of its cell.
_SCOPED_CELL = re.compile(r"_cell(_\d+)?/recurrent_kernel$")


def emulations(context: BuildContext) -> list[Emulation]:
    """One for each version that is possible, the latest first."""
    graph = context.config.graph
    files = [context.root / name for name in (graph.weights, graph.file) if name]
    saved = next(filter(keras_files.is_keras_file, files), None)
    config = None
    if saved:
        record = keras_files.read_record(saved)
        config = (graph.file and keras_files.read_architecture(context.root / graph.file)) or record.config
        found = _of_keras_file(record, config, context)
    else:
        found = [KerasVersion()] if graph.file else _of_checkpoint(context)
    versions = list(dict.fromkeys(each for candidate in found for each in _as_declared(candidate, graph)))
    maybe_theano = any(candidate.backend == "theano" for candidate in versions)
    # A configuration gives every layer's format, so only source depends on the default.
    channels_first = not graph.file and _data_formats(config) == {"channels_first"}
    return [Emulation(candidate, _shown(config), channels_first, maybe_theano) for candidate in versions]


def may_be_old(context: BuildContext) -> bool:
    """Without building the model: whether an old behaviour could apply to it."""
    graph = context.config.graph
    if declares_version(graph):
        return True
    uses_keras = graph.file or any(b"keras" in file.read_bytes() for file in context.root.rglob("*.py"))
    return bool(uses_keras) and any(each.version.before(TF_KERAS, RECENT_TENSORFLOW) for each in emulations(context))


def declares_version(graph: Graph) -> bool:
    return any((graph.keras_version, graph.tensorflow_version, graph.keras_backend))


def _version(text: str) -> Version:
    """Three numbers, so that 2.3, 2.3.0 and 2.3.0rc1 are the same."""
    numbers = [int(number) for number in re.findall(r"\d+", text)]
    return (*numbers, 0, 0, 0)[:3]


def _standalone(keras: Version, backend: str = "tensorflow") -> list[KerasVersion]:
    # Keras 2.3 is the only one that ran on both TensorFlow 1 and 2.
    tensorflows = [(2, 1), (1, 15)] if keras >= (2, 3) else [(1, 15)]
    return [KerasVersion(keras, tensorflow, backend) for tensorflow in tensorflows]


def _tf_keras(tensorflows: list[Version]) -> list[KerasVersion]:
    return [KerasVersion(TF_KERAS, tensorflow) for tensorflow in tensorflows]


def _named(text: str, backend: str, config: Any = None) -> list[KerasVersion]:
    """The versions that call themselves `text`."""
    version = _version(text)
    if not text.endswith("-tf"):
        return _standalone(version, backend) if version < TF_KERAS else [KerasVersion(version)]
    if version < (2, 2, 4):
        return _tf_keras(_TENSORFLOW_BEFORE_1_13.get(version, [(1, 7)]))
    return _tf_keras(_tensorflows(config) if version < (2, 3) else [RECENT_TENSORFLOW])


def _tensorflows(config: Any) -> list[Version]:
    """Which of TensorFlow 1.13 to 2.1 can have written the configuration."""
    # Only TensorFlow 1's initializers have a type, and only from 1.15 on is the interpolation saved.
    typed = {"dtype" in each for each in keras_config.settings(config, "Zeros", "GlorotUniform")}
    saves_interpolation = {"interpolation" in each for each in keras_config.settings(config, "UpSampling2D")}
    if False in typed:
        return [(2, 1)]
    if False in saves_interpolation:
        return [(1, 14)]
    possible = _TENSORFLOW_1 if typed else _TENSORFLOW_1_13_TO_2_1
    return [version for version in possible if version >= (1, 15) or not saves_interpolation]


def _of_keras_file(record: keras_files.KerasRecord, config: Any, context: BuildContext) -> list[KerasVersion]:
    names = context.weights.variables()
    if record.new_layout and not record.version:
        return [KerasVersion(KERAS_3)] if record.names_layers else [KerasVersion(KERAS_3), KerasVersion(TF_KERAS)]
    version = record.version
    is_keras1 = any(map(_KERAS_1_WEIGHT.search, names))
    if not version and is_keras1 and config and config.get("keras_version", "").startswith("1"):
        version = config["keras_version"]
    backends = [record.backend] if record.backend else _backends(names)
    if version:
        return [candidate for backend in backends for candidate in _named(version, backend, config)]
    if is_keras1:
        return [candidate for keras in _KERAS_1 for backend in backends for candidate in _standalone(keras, backend)]
    # Some other program wrote the file.
    standalone = [candidate for keras in _LATE_STANDALONE for candidate in _standalone(keras)]
    return _tf_keras([RECENT_TENSORFLOW, *_TENSORFLOW_1]) + standalone


def _backends(names: list[str]) -> list[str]:
    """Keras 1 did not record its backend, but it saved each variable under the name that the backend gave it."""
    if any(name.endswith(":0") for name in names):
        return ["tensorflow"]
    named = [name for name in names if _KERAS_1_WEIGHT.search(name) and "/param_" not in name]
    return ["theano"] if named else ["tensorflow", "theano"]


def _of_checkpoint(context: BuildContext) -> list[KerasVersion]:
    weights = context.weights
    dialect = context.config.graph.dialect or "tf1"
    if dialect == "keras3" or (dialect == "tf2" and made_by_keras3(weights)):
        return [KerasVersion(KERAS_3)]
    names = [*weights.shapes, *saved_names(weights)]
    # Only recent releases of TensorFlow 2 give the objects of a checkpoint this field.
    is_recent = any(node.HasField("has_checkpoint_values") for node in saved_nodes(weights))
    if dialect == "tf2" or is_recent or any(map(_SCOPED_CELL.search, saved_names(weights) or names)):
        return _tf_keras([RECENT_TENSORFLOW])
    versions = _tf_keras([*(_TENSORFLOW_1 if dialect == "tf1" else _TENSORFLOW_1_13_TO_2_1), (1, 10)])
    # Standalone Keras wrote no object checkpoints.
    if not saved_nodes(weights) and "keras" in _imports(context):
        versions += [KerasVersion(keras, (1, 15)) for keras in _LATE_STANDALONE]
    return versions


def _imports(context: BuildContext) -> Iterator[str]:
    trees = (tree for _, tree in parsed_modules(context.root) if isinstance(tree, ast.Module))
    for node in itertools.chain.from_iterable(map(ast.walk, trees)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield (node.module or "").partition(".")[0]


def _as_declared(found: KerasVersion, graph: Graph) -> list[KerasVersion]:
    """What model.toml says outranks what the files say."""
    backend = graph.keras_backend or found.backend
    versions = [found]
    if graph.keras_version:
        named = _named(graph.keras_version, backend)
        # "2.2.4-tf" must not undo what the files show of TensorFlow's version.
        versions = [found] if found in named else named
    tensorflow = graph.tensorflow_version and _version(graph.tensorflow_version)[:2]
    return [KerasVersion(each.keras, tensorflow or each.tensorflow, backend) for each in versions]


def _shown(config: Any) -> dict[Behaviour, bool]:
    """Weights that were loaded and saved again bear a later version, but their configuration is as it was."""
    layers = keras_config.settings(config, "LSTM", "GRU", "LSTMCell", "GRUCell")
    hard = {each["recurrent_activation"] == "hard_sigmoid" for each in layers if "recurrent_activation" in each}
    return {keras_versions.HARD_GATES: hard.pop()} if len(hard) == 1 else {}


def _data_formats(config: Any) -> set[str]:
    layers = keras_config.settings(config, "Conv2D", "Conv3D", "Convolution2D", "Convolution3D", "Flatten")
    formats = {each.get("data_format") or each.get("dim_ordering") for each in layers} - {None}
    return {"channels_first" if each in ("th", "channels_first") else "channels_last" for each in formats}
