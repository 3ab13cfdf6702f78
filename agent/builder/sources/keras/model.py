"""The three Keras sources: a whole saved model, an architecture in JSON plus weights, and a definition plus weights."""

import contextlib
import dataclasses
import inspect
import json
import os
import sys
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any
from unittest import mock

import h5py
import keras
import tensorflow as tf
import tf_keras

from agent.builder.context import BuildContext
from agent.builder.faults import is_device_fault, listed, summary
from agent.builder.folder import Folder, find_file
from agent.builder.graph import graphdef
from agent.builder.graph.network import Draft, dtype_name
from agent.builder.sources import keras_files
from agent.builder.sources.code import entry
from agent.builder.sources.code.imports import Importer
from agent.builder.sources.code.running import model_code
from agent.builder.sources.compat.keras_api import DROPPED_LAYERS
from agent.builder.sources.keras import config as keras_config
from agent.builder.sources.keras.lambdas import interpreting
from agent.builder.sources.signatures import declared_inputs, describe_inputs, match_names
from agent.builder.sources.tf2 import Traced
from agent.builder.sources.weights import SplitModel, named_weights, split_keras_file
from agent.host.files import link_or_copy
from model_contracts.config import Graph
from model_contracts.errors import ContractError
from model_contracts.folder import KERAS_SUFFIXES
from model_contracts.model_toml import require_ends
from model_contracts.release import OLD_KERAS, OLD_SOURCE
from model_contracts.tensors import TensorSpec


def find_models(folder: Folder) -> list[str]:
    """Each Keras file. In the place of one that holds only weights, the architecture that goes with it."""
    found = keras_files.find(folder)
    if len(found) == 1 and _holds_only_weights(folder.files[found[0]]):
        architectures = keras_files.find_architectures(folder)
        if len(architectures) == 1:
            return architectures
    return found


def _holds_only_weights(path: Path) -> bool:
    # A damaged file is explained when it is split.
    with contextlib.suppress(OSError, KeyError, ValueError, zipfile.BadZipFile):
        return not keras_files.read_record(path).config
    return False


def names_whole_model(graph: Graph, root: Path) -> bool:
    path = root / (graph.file or "")
    return path.is_file() and (path.name.lower().endswith(KERAS_SUFFIXES) or keras_files.is_keras_file(path))


def names_architecture(graph: Graph, root: Path) -> bool:
    return bool(graph.file and keras_files.read_architecture(root / graph.file))


def split_whole_model(model: SplitModel) -> None:
    graph = model.context.config.graph
    file = graph.file or ""
    path = model.folder.find_model(file)
    if graph.weights not in (None, file):
        raise ContractError(f"{file} has its own weights. Drop graph.weights, or use it with graph.entry.")
    split_keras_file(model, file)
    record = keras_files.read_record(path)
    if record.is_keras3 and keras_config.name_modules(record.config):
        model.features.add(OLD_KERAS)
    _add_needs(model, record.config)


def split_architecture(model: SplitModel) -> None:
    graph = model.context.config.graph
    file = graph.file or ""
    path = model.folder.find_model(file)
    found = named_weights(model.folder, graph.weights, {}) if graph.weights else keras_files.find(model.folder)
    if len(found) != 1:
        raise ContractError(
            f"{file} describes a Keras model, and needs one .h5 file of weights; the folder has "
            f"{listed(found) or 'none'}. Name it as weights under [graph]."
        )
    split_keras_file(model, found[0])
    model.set_graph_keys(weights=found[0])
    model.skeletons[file] = path.read_bytes()
    _add_needs(model, keras_files.read_architecture(model.context.root / file))


def _add_needs(model: SplitModel, config: Any) -> None:
    if keras_config.has_old_lambdas(config) or keras_config.settings(config, *DROPPED_LAYERS):
        model.features.add(OLD_SOURCE)
    for written in keras_config.vocabularies(config):
        name = find_file(written, model.context.root)
        if name:
            model.named.add(name)
            model.features.add(OLD_KERAS)


def read_whole_model(context: BuildContext) -> Draft:
    file = context.config.graph.file or ""
    record = keras_files.read_record(context.root / file)
    config = record.config
    if not config:
        raise ContractError(
            f"{file} holds weights but no model. Put the source that builds the model in the folder, and under "
            f'[graph] write entry = "module:function" and weights = "{file}". Or name its .json as file.'
        )
    keras_config.refuse_foreign_lambdas(config, file)
    whole = keras_files.join(context.root / file, context.weights, context.work)
    if record.is_keras3 and whole.suffix == ".h5":
        keras_config.refuse_lost_vocabularies(config, file)
    library = keras if record.is_keras3 else tf_keras
    with model_code(context, record.dialect, record.is_keras3) as importer, interpreting(importer, context):
        objects = _custom_objects(config, library, importer)
        context.stage("define")
        if whole.suffix == ".h5":
            _mend(config, library, objects, context)
            with h5py.File(whole, "r+", locking=False) as saved:
                saved.attrs["model_config"] = json.dumps(config)
        with _naming_what_is_missing(library, objects, config, file), _allowing_ellipsis(), _reading_from_disk():
            # Unsafe mode allows Lambda layers. They are the model's own code, which the builder runs anyway.
            model = library.models.load_model(str(whole), custom_objects=objects, compile=False, safe_mode=False)
        return _trace(model, context).draft()


def read_architecture(context: BuildContext) -> Draft:
    file = context.config.graph.file or ""
    weights = context.config.graph.weights or ""
    config = keras_files.read_architecture(context.root / file)
    keras_config.refuse_foreign_lambdas(config, file, weights)
    record = keras_files.read_record(context.root / weights)
    if record.new_layout and "keras_version" in config:
        # Both write that layout, with no version. Keras 2 puts its own in the architecture.
        record = dataclasses.replace(record, version=config["keras_version"])
        context.features.add(OLD_KERAS)
    library = keras if record.is_keras3 else tf_keras
    whole = keras_files.join(context.root / weights, context.weights, context.work)
    with model_code(context, record.dialect, record.is_keras3) as importer, interpreting(importer, context):
        objects = _custom_objects(config, library, importer)
        context.stage("define")
        keras_config.name_input_types(config)
        with _naming_what_is_missing(library, objects, config, file), _allowing_lambdas(library):
            model = library.models.model_from_json(json.dumps(config), objects)
        return _with_weights(model, whole, context)


def _allowing_lambdas(library: Any) -> Any:
    return library.src.saving.serialization_lib.SafeModeScope(False)


def _allowing_ellipsis() -> Any:
    """Keras 3 decodes the `...` of `x[..., 0]` twice in an .h5, and fails the second time."""
    reader = keras.src.saving.serialization_lib
    return mock.patch.object(reader, "PLAIN_TYPES", (*reader.PLAIN_TYPES, EllipsisType))


def _reading_from_disk() -> Any:
    """Keras 3 would hold all of an archive's weights in memory, beside the variables that it reads them into."""
    return mock.patch.object(keras.src.saving.saving_lib, "is_memory_sufficient", return_value=False)


def _custom_objects(config: Any, library: Any, importer: Importer) -> dict[str, Any]:
    # Lambda layers look their globals up among the custom objects.
    their_import = importer.builtins["__import__"]
    tensorflow = their_import("tensorflow")
    objects = {"tf": tensorflow, "K": tensorflow.keras.backend, "np": their_import("numpy"), "keras": tensorflow.keras}
    if library is tf_keras:
        # Files of MobileNet name its own activation.
        objects |= {**DROPPED_LAYERS, "relu6": tf.nn.relu6}
    for name in sorted(keras_config.lambda_modules(config)):
        if importer.root.joinpath(*name.split(".")).with_suffix(".py").is_file():
            objects |= {key: value for key, value in vars(importer.load(name)).items() if not key.startswith("__")}
    for saved, (module, name) in keras_config.custom_objects(config, library, importer.root).items():
        objects[saved] = getattr(importer.load(module, [name]), name)
    if library is keras:
        # Keras 3 gives a Lambda the globals of one of its own modules, and no way to add to them.
        shared = vars(sys.modules["keras.src.utils.python_utils"])
        shared.update({**objects, "ops": keras.ops, **shared})
    return objects


def _mend(config: Any, library: Any, objects: dict[str, Any], context: BuildContext) -> None:
    if library is tf_keras:
        keras_config.name_activations(config)
        keras_config.name_input_types(config)
    elif keras_config.name_modules(config, objects):
        context.features.add(OLD_KERAS)


@contextlib.contextmanager
def _naming_what_is_missing(library: Any, objects: dict[str, Any], config: Any, file: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        foreign = (name for name, _ in keras_config.foreign_names(config, library))
        unknown = [name for name in foreign if name not in objects and name in str(error)]
        if unknown:
            raise ContractError(
                f"{file} needs the custom object {unknown[0]!r}. "
                "Put the .py file that defines it, under that name, in the model folder."
            ) from error
        raise


def read_definition(context: BuildContext) -> Draft:
    graph = context.config.graph
    name = entry.find_entry(graph, context.root)
    whole = None
    if graph.weights and keras_files.is_keras_file(context.root / graph.weights):
        whole = _put_back(context.root / graph.weights, context)
    with model_code(context, graph.dialect or "keras2", graph.dialect == "keras3") as importer:
        model = make_model(name, importer, context)
        if whole:
            return _with_weights(model, whole, context)
        traced = _trace(model, context)
        traced.restore(model, context)
        return traced.draft()


def make_model(name: str, importer: Importer, context: BuildContext) -> Any:
    """The model that the entry gives, without its weights."""
    module = entry.import_entry(importer, name)
    context.stage("define")
    graph = entry.with_objects(context.config.graph, importer)
    model, owner = entry.resolve(module, name, graph, context.features)
    if not isinstance(model, keras.Model | tf_keras.Model):
        keywords = {**graph.init, **graph.arguments} if inspect.isclass(model) else graph.arguments
        model = entry.call(model, (), keywords, name, "graph.arguments", context.features)
    if isinstance(model, keras.Model | tf_keras.Model):
        return model
    context.features.add(OLD_SOURCE)
    return _model_in(owner if model is None else model, name)


def _model_in(result: Any, name: str) -> Any:
    """A plain class often keeps the model as an attribute, and a function may return its parts beside it."""
    if isinstance(result, list | tuple):
        returned = [each for each in result if isinstance(each, keras.Model | tf_keras.Model)]
        # Of two with the same weights, the one with more inputs takes labels.
        result = max(returned, key=lambda each: (len(each.weights), -len(each.inputs or ())), default=result)
    if isinstance(result, keras.Model | tf_keras.Model):
        return result
    members = getattr(result, "__dict__", {}).items()
    models = {key: value for key, value in members if isinstance(value, keras.Model | tf_keras.Model)}
    if len(set(map(id, models.values()))) == 1:
        return next(iter(models.values()))
    if models:
        raise ContractError(f"{name} makes several models: {listed(models)}. Name one in graph.entry, after its class.")
    raise ContractError(f"In a Keras dialect {name} must return the model, but it gives {type(result).__name__}.")


def _put_back(path: Path, context: BuildContext) -> Path:
    """The source may well load the file itself, and must then find more than a skeleton."""
    # A build under another Keras version may have done so already.
    note = path.with_name(f".{path.name}.whole")
    if not note.exists():
        whole = keras_files.join(path, context.weights, context.work)
        path.unlink()
        link_or_copy(whole, path)
        note.write_bytes(os.fsencode(whole))
    return Path(os.fsdecode(note.read_bytes()))


def _with_weights(model: Any, whole: Path, context: BuildContext) -> Draft:
    file = context.config.graph.weights
    if not getattr(model, "inputs", None):
        # A subclassed model makes its variables when it is first called.
        _trace(model, context)
    context.stage("restore")
    try:
        model.load_weights(str(whole))
    except Exception as error:
        if is_device_fault(error):
            raise
        raise ContractError(
            f"The weights in {file} do not fit the model: {_misfit(model, context) or summary(error)}. "
            "Use the source, graph.arguments and graph.dialect that they were trained with."
        ) from error
    return _trace(model, context).draft()


def _misfit(model: Any, context: BuildContext) -> str | None:
    """The shapes that only one side has. Keras's own message may show a shape that it has already transposed."""
    ours = [(getattr(each, "path", each.name), tuple(each.shape)) for each in model.weights]
    theirs = [(name, context.weights.shapes[name]) for name in context.weights.variables()]
    sides = []
    for side, own, other in (("the model", ours, theirs), ("the file", theirs, ours)):
        surplus = Counter(shape for _, shape in own) - Counter(shape for _, shape in other)
        if surplus:
            tensors = [f"{name} {list(shape)}" for name, shape in own if shape in surplus]
            sides.append(f"only {side} has {listed(tensors, 4)}")
    return "; ".join(sides) or None


def _trace(model: Any, context: BuildContext) -> Traced:
    config = context.config
    own = _own_inputs(model)
    if own:
        inputs, order = describe_inputs(own, config.inputs)
    else:
        require_ends(config, typed=True)
        inputs = declared_inputs(context.config)
        order = [spec.name for spec in inputs]
    layout = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))

    def forward(*feeds: Any) -> Any:
        by_name = dict(zip((spec.name for spec in inputs), feeds, strict=True))
        ordered = [by_name[name] for name in order]
        if own and layout is not None:
            return model(tf.nest.pack_sequence_as(layout, ordered), training=False)
        return model(ordered[0] if len(ordered) == 1 else ordered, training=False)

    return Traced(forward, inputs, lambda result: _pick(model, result, [each.name for each in config.outputs]))


def _own_inputs(model: Any) -> list[TensorSpec]:
    specs = []
    for tensor in getattr(model, "inputs", None) or ():
        name = tensor.name.partition(":")[0]
        shape = graphdef.sizes(tf.TensorShape(tensor.shape).as_proto())
        specs.append(TensorSpec(name, dtype_name(tensor.dtype, f"Input {name!r}"), shape))
    return specs


def _pick(model: Any, result: Any, declared: Sequence[str]) -> dict[str, Any]:
    if not isinstance(result, Mapping):
        tensors = tf.nest.flatten(result)
        names = getattr(model, "output_names", None) or ()
        if len(set(names)) != len(tensors):
            names = [f"output_{index}" for index in range(len(tensors))]
        result = dict(zip(names, tensors, strict=True))
    chosen = match_names(declared, list(result), "output")
    return entry.pick_outputs([result[own] for own in chosen.values()], list(chosen))
