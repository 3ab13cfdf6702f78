"""Finds a model's weights in its folder, for any source: a TensorFlow checkpoint or a Keras file."""

import posixpath
import zipfile
from dataclasses import dataclass, field

import msgspec

from agent.builder.context import BuildContext
from agent.builder.faults import is_device_fault, listed
from agent.builder.folder import Folder, is_pickle, refuse_pickle
from agent.builder.sources import keras_files
from agent.builder.sources.checkpoints import Checkpoints, find_checkpoints, read_checkpoint
from agent.ipc.jobs import CheckpointChoice
from model_contracts.errors import ContractError
from model_contracts.folder import KERAS_SUFFIXES


@dataclass
class SplitModel:
    """A model folder whose large files are split into tensors, which go to `context.weights`, and skeletons.

    A release holds each tensor as a blob of its own, so that an update carries only those that changed.
    """

    folder: Folder
    context: BuildContext
    # Graph and Keras files without their tensors, by the path of the original.
    skeletons: dict[str, bytes] = field(default_factory=dict)
    # Files whose whole contents went into the weights.
    consumed: list[str] = field(default_factory=list)
    # Tensors that were dropped unread.
    dropped: list[str] = field(default_factory=list)
    # Other files that the model is known to need, without running it.
    named: set[str] = field(default_factory=set)
    # What an agent is known to need for the model, without running it: see `release.FEATURES`.
    features: set[str] = field(default_factory=set)
    # Which weights it has, if the folder has several.
    checkpoint: CheckpointChoice | None = None

    def set_graph_keys(self, **changes: object) -> None:
        """Writes down in the release's [graph] table what was found by looking, so that a device need not look."""
        config = self.context.config
        self.context.config = msgspec.structs.replace(config, graph=msgspec.structs.replace(config.graph, **changes))


def split_weights(model: SplitModel) -> None:
    """Takes those that graph.weights names, or else the only ones in the folder."""
    folder = model.folder
    graph = model.context.config.graph
    checkpoints = find_checkpoints(folder)
    if graph.weights:
        found = named_weights(folder, graph.weights, checkpoints)
    else:
        found = _any_weights(folder, checkpoints, graph.dialect)
    if len(found) > 1:
        raise ContractError(
            f"The folder holds several checkpoints: {listed(found, 20)}. "
            f'Choose one under [graph] in model.toml, such as weights = "{found[-1]}", or weights = "latest".'
        )
    if not found:
        _refuse_substitutes(folder)
    elif found[0] in checkpoints:
        model.set_graph_keys(weights=found[0])
        split_checkpoint(model, found[0], checkpoints)
    elif graph.file or graph.dialect in ("tf1", "tf2"):
        raise ContractError(
            f"{found[0]} holds Keras weights, which go with an entry that returns a Keras model. "
            'Set dialect = "keras2" or "keras3" under [graph].'
        )
    else:
        split_keras_file(model, found[0])
        record = keras_files.read_record(folder.files[found[0]])
        model.set_graph_keys(weights=found[0], dialect=graph.dialect or record.dialect)


def split_checkpoint(model: SplitModel, prefix: str, checkpoints: Checkpoints) -> None:
    read_checkpoint(model.folder, prefix, checkpoints[prefix], model.context.weights, model.context.work)
    model.consumed += checkpoints[prefix]


def split_keras_file(model: SplitModel, name: str) -> None:
    path = model.folder.find(name, "graph.weights")
    graph = model.context.config.graph
    refuse_pickle(path, name)
    if graph.rename or graph.averages:
        raise ContractError("graph.rename and graph.averages are for checkpoints, not for Keras files. Drop them.")
    try:
        model.skeletons[name], model.dropped = keras_files.split(path, model.context.weights, model.context.work)
    except (OSError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile) as error:
        if is_device_fault(error):
            raise
        raise ContractError(
            f"{name} is truncated, damaged or not a Keras file ({error}). Copy it again from where it was saved."
        ) from None


def _any_weights(folder: Folder, checkpoints: Checkpoints, dialect: str | None) -> list[str]:
    # A SavedModel beside the checkpoint is an export of it, not a rival.
    own = [prefix for prefix in checkpoints if not prefix.endswith("variables/variables")] or list(checkpoints)
    return own + keras_files.find(folder) if dialect in ("keras2", "keras3") or not own else own


def named_weights(folder: Folder, named: str, checkpoints: Checkpoints) -> list[str]:
    exact = [prefix for prefix, names in checkpoints.items() if named in (prefix, f"{prefix}.meta", *names)]
    if exact:
        return exact
    if posixpath.basename(named) == "checkpoint" and named in folder.files:
        named = posixpath.dirname(named) or "."
    if named in folder.files:
        refuse_pickle(folder.find(named, "graph.weights"), named)
        if not named.lower().endswith(KERAS_SUFFIXES) and not keras_files.is_keras_file(folder.files[named]):
            raise ContractError(f"graph.weights names {named}, which is neither a checkpoint nor a Keras file.")
        return [named]
    inside = set(folder.below(named))
    found = [prefix for prefix, names in checkpoints.items() if names[0] in inside or prefix.startswith(f"{named}-")]
    found += [name for name in keras_files.find(folder) if name in inside]
    if not found and checkpoints:
        raise ContractError(f"graph.weights names {named}, but the checkpoints here are: {listed(checkpoints, 20)}.")
    if not found:
        raise folder.absent(named, "graph.weights")
    return found


def _refuse_substitutes(folder: Folder) -> None:
    """A model may have no weights at all, but these are signs that it should."""
    for name, reason in folder.barred.items():
        if name.endswith((".index", ".ckpt", *KERAS_SUFFIXES)) and reason != "hidden":
            raise ContractError(f"{name} is {reason}. Put a plain copy of the weights in the folder.")
    for name, path in folder.files.items():
        if any(word in name.lower() for word in ("model", "weight", "ckpt", "checkpoint")) and is_pickle(path):
            refuse_pickle(path, name)
