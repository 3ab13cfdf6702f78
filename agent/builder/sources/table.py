"""The table of sources, and the choice of one for a model.

A source gives a TensorFlow graph, and the rest of the pipeline does not ask which source that came from. Whether a
folder may do without any model.toml is decided earlier, where TensorFlow is not imported: see `model_contracts.folder`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from agent.builder.context import BuildContext
from agent.builder.faults import listed
from agent.builder.folder import Folder
from agent.builder.graph.network import Draft
from agent.builder.sources import saved_graph, tf1, tf2
from agent.builder.sources.code.entry import default_entries, likely_python
from agent.builder.sources.keras import model as keras
from agent.builder.sources.signatures import names_nodes
from agent.builder.sources.steps import choose_checkpoint
from agent.builder.sources.weights import SplitModel, split_weights
from model_contracts.config import Dialect, Graph, ModelConfig
from model_contracts.errors import ContractError
from model_contracts.release import OLD_SOURCE


@dataclass(frozen=True)
class SourceKind:
    # Whether it is the source for this [graph] table, given the folder that holds the model's files.
    claims: Callable[[Graph, Path], bool]
    # For publishing: splits the model's files into tensors and skeletons. It runs none of the model's code.
    split: Callable[[SplitModel], None]
    # For building: makes the graph from what `split` left.
    read: Callable[[BuildContext], Draft]
    # The models in a folder that describe themselves, and so need no graph.file.
    find: Callable[[Folder], list[str]] = lambda folder: []


def _in_dialect(*dialects: Dialect | None) -> Callable[[Graph, Path], bool]:
    return lambda graph, root: graph.dialect in dialects


# The first that claims a model is its source.
SOURCES = (
    SourceKind(keras.names_whole_model, keras.split_whole_model, keras.read_whole_model, keras.find_models),
    SourceKind(keras.names_architecture, keras.split_architecture, keras.read_architecture),
    SourceKind(saved_graph.names_file, saved_graph.split, saved_graph.read, saved_graph.find_saved_models),
    SourceKind(_in_dialect("keras2", "keras3"), split_weights, keras.read_definition),
    SourceKind(_in_dialect("tf2"), split_weights, tf2.read),
    SourceKind(_in_dialect("tf1", None), split_weights, tf1.read),
)


def source_of(context: BuildContext) -> SourceKind:
    return next(source for source in SOURCES if source.claims(context.config.graph, context.root))


def split_model(folder: Folder, context: BuildContext) -> SplitModel:
    """`context.root` is a mirror of the folder. The skeletons take the place of their originals in it."""
    model = SplitModel(folder, context)
    model.checkpoint = choose_checkpoint(model)
    if not context.config.graph.file:
        model.set_graph_keys(file=_default_file(folder, context.config, context.root))
    source_of(context).split(model)
    graph = context.config.graph
    if names_nodes(context.config) and not graph.file:
        if graph.dialect not in (None, "tf1"):
            raise ContractError(f"A `node` goes with a saved graph or TF1 source, not with {graph.dialect}. Drop it.")
        model.features.add(OLD_SOURCE)
    if graph.arg_scope and graph.dialect not in (None, "tf1"):
        raise ContractError(f"graph.arg_scope goes with TF1 source, not with {graph.dialect}. Drop it.")
    if graph.arg_scope or (graph.python_version or likely_python(context.root)).startswith("2"):
        model.features.add(OLD_SOURCE)
    for name, data in model.skeletons.items():
        # It may be a link to the original.
        (context.root / name).unlink()
        (context.root / name).write_bytes(data)
    return model


def _default_file(folder: Folder, config: ModelConfig, root: Path) -> str | None:
    """A saved model is used where model.toml names no source, and the folder has no definition that it could mean."""
    graph = config.graph
    has_nodes = names_nodes(config)
    if graph.entry or graph.arguments or graph.init:
        return None
    if config.inputs and not has_nodes and default_entries(root):
        return None
    # A bare graph does not describe itself: it needs model.toml to name its nodes.
    found = saved_graph.find_graph_files(folder) if has_nodes else []
    if not found:
        found = [name for source in SOURCES for name in source.find(folder)]
    # Where each checkpoint comes with its graph, the choice of weights settles it.
    found = [name for name in found if name in (graph.weights, f"{graph.weights}.meta")] or found
    if len(found) > 1:
        raise ContractError(f"The folder holds several models: {listed(found)}. Name one as file under [graph].")
    if found and not (graph.dialect and default_entries(root)):
        return found[0]
    if has_nodes and not default_entries(root):
        raise ContractError(
            "A `node` is part of a graph. Name a saved one in graph.file, or the code that builds one in graph.entry."
        )
    return None
