"""The source for a graph that comes without code: a .meta file, a frozen graph or a SavedModel.

All three are read as a MetaGraphDef, and published as one. Its large constants are lifted out into the weights: they
may be weights, which deltas work on one by one, or a training set, which must not be published.
"""

import functools
import math
import posixpath
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from agent.builder.blobs import Arrays
from agent.builder.context import CONSTANT, BuildContext, Weights
from agent.builder.faults import listed
from agent.builder.folder import Folder
from agent.builder.graph import graphdef
from agent.builder.graph.constants import LIFTED
from agent.builder.graph.graphdef import GraphDef, Node
from agent.builder.graph.network import Draft, dtype_name, graph_tensor, load_graph
from agent.builder.sources.checkpoints import find_checkpoints
from agent.builder.sources.objects import saved_names
from agent.builder.sources.restore import restore, saved_slots, saved_tables
from agent.builder.sources.signatures import describe_inputs, match_names, names_nodes
from agent.builder.sources.weights import SplitModel, split_checkpoint, split_weights
from agent.engines.layout import Route
from model_contracts.config import Graph, Input, ModelConfig
from model_contracts.errors import ContractError, suggest
from model_contracts.folder import SAVED_MODEL_FILES
from model_contracts.model_toml import require_ends
from model_contracts.tensors import DEFAULT_SIGNATURE, DTYPES, Signature, TensorSpec

MetaGraph = Any

_LARGE_BYTES = 256
_KEPT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")

_INIT_SIGNATURE = "__saved_model_init_op"


def find_saved_models(folder: Folder) -> list[str]:
    graphs = [name for name in folder.files if posixpath.basename(name) in SAVED_MODEL_FILES]
    return list(dict.fromkeys(posixpath.dirname(name) or "." for name in graphs))


def find_graph_files(folder: Folder) -> list[str]:
    own = (*SAVED_MODEL_FILES, "fingerprint.pb", "keras_metadata.pb")
    return [name for name in folder.files if name.endswith((".meta", ".pb")) and posixpath.basename(name) not in own]


def names_file(graph: Graph, root: Path) -> bool:
    """This source takes any file that no other has claimed."""
    return bool(graph.file)


def split(model: SplitModel) -> None:
    folder = model.folder
    graph = model.context.config.graph
    file = graph.file or ""
    if posixpath.basename(file) in SAVED_MODEL_FILES:
        file = posixpath.dirname(file) or "."
        model.set_graph_keys(file=file)
    name = graph_path(folder.path, file).relative_to(folder.path).as_posix()
    if name not in folder.files and folder.below(file):
        others = find_saved_models(folder)
        advice = f"; these do: {listed(others)}" if others else ""
        raise ContractError(f"graph.file names the folder {file}, which holds no saved_model.pb{advice}.")
    folder.find_model(name)
    skeleton = _skeleton(read_graph(model.context.root / name), model.context.weights)
    model.skeletons[name] = skeleton.SerializeToString(deterministic=True)

    is_saved_model = name != file
    has_variables = any(node.op in graphdef.VARIABLE_OPS for node in skeleton.graph_def.node)
    own = posixpath.normpath(f"{file}/variables/variables") if is_saved_model else file.removesuffix(".meta")
    checkpoints = find_checkpoints(folder)
    if not graph.weights and own in checkpoints:
        split_checkpoint(model, own, checkpoints)
    elif graph.weights or (has_variables and not is_saved_model):
        split_weights(model)


def graph_path(root: Path, file: str) -> Path:
    """The file that holds the graph, where `file` may be a SavedModel's folder."""
    path = root / file
    return next((path / name for name in SAVED_MODEL_FILES if (path / name).is_file()), path)


def read_graph(path: Path) -> MetaGraph:
    if path.name in SAVED_MODEL_FILES:
        found = _parse(path, saved_model_pb2.SavedModel(), "SavedModel").meta_graphs
        meta = min(found, key=lambda each: list(each.meta_info_def.tags) != ["serve"], default=None)
    elif path.name.endswith(".meta"):
        meta = _parse(path, meta_graph_pb2.MetaGraphDef(), ".meta graph")
    else:
        # In place, since putting one message into another takes several times its size.
        meta = meta_graph_pb2.MetaGraphDef()
        _parse(path, meta.graph_def, "frozen graph")
    if meta is None or not meta.graph_def.node:
        raise ContractError(f"{path.name} holds no graph. Copy it again from where it was saved.")
    return meta


def _parse(path: Path, into: Any, label: str) -> Any:
    data = path.read_bytes()
    try:
        if path.suffix == ".pbtxt":
            return text_format.Parse(data.decode(), into)
        into.ParseFromString(data)
        return into
    except (message.DecodeError, text_format.ParseError, UnicodeDecodeError):
        raise ContractError(
            f"{path.name} is truncated, damaged or not a {label}. Copy it again from where it was saved."
        ) from None


def _asset_files(meta: MetaGraph) -> dict[str, str]:
    """File names, by the node that takes each one's path."""
    assets = meta.asset_file_def
    if not assets and "saved_model_assets" in meta.collection_def:
        packed = meta.collection_def["saved_model_assets"].any_list.value
        assets = [meta_graph_pb2.AssetFileDef.FromString(each.value) for each in packed]
    return {graphdef.node_name(each.tensor_info.name): each.filename for each in assets}


def _skeleton(source: MetaGraph, weights: Weights) -> MetaGraph:
    """Adds the graph's large constants to `weights`, and returns the rest of what serving needs."""
    meta = meta_graph_pb2.MetaGraphDef(signature_def=source.signature_def)
    meta.saver_def.restore_op_name = source.saver_def.restore_op_name
    for node, filename in _asset_files(source).items():
        meta.asset_file_def.add(filename=filename).tensor_info.name = node
    for key in set(_KEPT_COLLECTIONS) & set(source.collection_def):
        meta.collection_def[key].CopyFrom(source.collection_def[key])
    graph = source.graph_def
    for part, value in graph.ListFields():
        if part.name != "node":
            meta.graph_def.MergeFrom(type(graph)(**{part.name: value}))
    restores = [node for node in graph.node if node.op.startswith("Restore")]
    names_of_variables = {graphdef.node_name(each) for node in restores for each in node.input}
    for node in graph.node:
        is_lifted = node.op == "Const" and node.name not in names_of_variables and _is_large(node)
        meta.graph_def.node.append(_lift(node, weights) if is_lifted else node)
    return meta


def _is_large(constant: Node) -> bool:
    tensor = constant.attr["value"].tensor
    if math.prod(graphdef.constant_shape(constant)) <= 1 or tf.as_dtype(tensor.dtype).name not in DTYPES:
        return False
    # `ByteSize` alone would do, but it takes twice the tensor's memory.
    return len(tensor.tensor_content) >= _LARGE_BYTES or bool(tensor.ByteSize() >= _LARGE_BYTES)


def _lift(constant: Node, weights: Weights) -> Node:
    """Returns the node without its value."""
    shape = graphdef.constant_shape(constant)
    weights.add(CONSTANT + constant.name, shape, functools.partial(graphdef.constant_value, constant))
    tensor = constant.attr["value"].tensor
    node = type(constant)(**{part.name: value for part, value in constant.ListFields() if part.name != "attr"})
    for key in set(constant.attr) - {"value"}:
        node.attr[key].CopyFrom(constant.attr[key])
    node.attr["value"].tensor.CopyFrom(type(tensor)(dtype=tensor.dtype, tensor_shape=tensor.tensor_shape))
    node.attr[LIFTED].b = True
    return node


def read(context: BuildContext) -> Draft:
    config = context.config
    path = graph_path(context.root, config.graph.file or "")
    meta = meta_graph_pb2.MetaGraphDef.FromString(path.read_bytes())
    slots = saved_slots(meta.graph_def, meta.saver_def.restore_op_name)
    setup = _setup(meta) if path.name in SAVED_MODEL_FILES else []
    # A SavedModel's own set-up gives values to some variables that its checkpoint does not hold, such as asset paths.
    set_up = graphdef.ancestors(graphdef.by_name(meta.graph_def), setup) - set(slots)

    def restore_variables(variables: list[Node]) -> Arrays:
        wanted = [node for node in variables if node.name not in set_up]
        return restore(wanted, {node: each[0] for node, each in slots.items()}, context, saved_names(context.weights))

    draft = Draft(meta.graph_def, [], {}, restore_variables, saved_tables(slots, context), setup)
    if path.name in SAVED_MODEL_FILES:
        _add_assets(draft, meta, path.parent.relative_to(context.root).as_posix(), context)
    if path.name in SAVED_MODEL_FILES and not names_nodes(config):
        _add_signatures(draft, meta, context)
    else:
        cut_at_nodes(draft, config)
    return draft


def _setup(meta: MetaGraph) -> list[str]:
    if _INIT_SIGNATURE in meta.signature_def:
        return [graphdef.node_name(meta.signature_def[_INIT_SIGNATURE].outputs[_INIT_SIGNATURE].name)]
    return [graphdef.node_name(name) for each in meta.collection_def.values() for name in each.node_list.value]


def _add_assets(draft: Draft, meta: MetaGraph, folder: str, context: BuildContext) -> None:
    nodes = graphdef.by_name(draft.graph)
    ends = [info.name for each in meta.signature_def.values() for info in each.outputs.values()]
    used = graphdef.ancestors(nodes, [*ends, *draft.setup])
    for node, filename in _asset_files(meta).items():
        file = posixpath.normpath(posixpath.join(folder, "assets", posixpath.basename(filename)))
        if node in used:
            if not (context.root / file).is_file():
                raise ContractError(f"The SavedModel needs its asset {file}, which is absent. Copy the whole folder.")
            graphdef.make_constant(nodes[node], file, tf.string)
            draft.assets[node] = file


def signature_names(meta: MetaGraph) -> list[str]:
    """Those that are meant for callers, the default first."""
    names = [name for name in meta.signature_def if not name.startswith("__")]
    return sorted(names, key=lambda name: (name != DEFAULT_SIGNATURE, name))


def _add_signatures(draft: Draft, meta: MetaGraph, context: BuildContext) -> None:
    for name in signature_names(meta):
        saved = meta.signature_def[name]
        ends = [*saved.inputs.values(), *saved.outputs.values()]
        if not all(info.name and tf.as_dtype(info.dtype).name in DTYPES for info in ends):
            context.warnings.append(f"Signature {name!r} is left out: only dense tensors of plain types are served.")
            continue
        signature, route = _signature(name, saved, context, default=not draft.signatures)
        draft.signatures.append(signature)
        draft.routes[name] = route
    if not draft.signatures:
        raise ContractError(
            "The SavedModel has no signature that can be served. Save it with `signatures=`, "
            "or give each input and output a `node` in model.toml."
        )


def _signature(name: str, saved: Any, context: BuildContext, default: bool) -> tuple[Signature, Route]:
    """model.toml speaks of the default signature. The others stay as they were saved."""
    config = context.config
    own = [_spec(key, saved.inputs[key]) for key in sorted(saved.inputs)]
    inputs, order = describe_inputs(own, config.inputs if default else (), ordered=False)
    declared = [each.name for each in config.outputs] if default else []
    outputs = match_names(declared, sorted(saved.outputs), "output", ordered=False)
    route = Route(
        {given: graphdef.tensor_name(saved.inputs[spec.name].name) for given, spec in zip(order, own, strict=True)},
        {given: graphdef.tensor_name(saved.outputs[key].name) for given, key in outputs.items()},
    )
    specs = tuple(_spec(given, saved.outputs[key]) for given, key in outputs.items())
    return Signature(name, tuple(inputs), specs, saved.method_name or None), route


def _spec(name: str, info: Any) -> TensorSpec:
    shape = graphdef.sizes(info.tensor_shape) if info.HasField("tensor_shape") else None
    return TensorSpec(name, tf.as_dtype(info.dtype).name, shape, node=info.name)


def cut_at_nodes(draft: Draft, config: ModelConfig) -> None:
    graph = draft.graph
    require_ends(config, typed=False)
    inputs = {}
    for each in config.inputs:
        tensor = _find(graph, each.node or each.name, f"inputs.{each.name}")
        own = own_spec(graph, tensor)
        if tensor in inputs:
            raise ContractError(f"Two inputs name the node {tensor!r}. Give each its own.")
        inputs[tensor] = _input(each, own)
        if own.shape:
            draft.batch_hints.append(own.shape[0])
    outputs = {each.name: _find(graph, each.node or each.name, f"outputs.{each.name}") for each in config.outputs}
    replaced = graphdef.cut(graph, inputs)
    outputs = {name: replaced.get(tensor, tensor) for name, tensor in outputs.items()}
    reached = graphdef.ancestors(graphdef.by_name(graph), outputs.values())
    if all(graphdef.node_name(tensor) not in reached for tensor in replaced.values()):
        raise ContractError(f"The outputs do not depend on {listed(inputs)}. Check each `node` in model.toml.")
    draft.signatures = [Signature(DEFAULT_SIGNATURE, tuple(inputs.values()), tuple(map(TensorSpec, outputs)))]
    draft.routes = {DEFAULT_SIGNATURE: Route({spec.name: replaced[old] for old, spec in inputs.items()}, outputs)}


def _find(graph: GraphDef, name: str, key: str) -> str:
    known = [node.name for node in graph.node]
    if graphdef.node_name(name) not in known:
        ending = [each for each in known if each.endswith(f"/{graphdef.node_name(name)}")]
        advice = f"Did you mean {ending[0]!r}?" if ending else suggest(name, known)
        if not advice.startswith("Did"):
            advice = "`fieldmodel scaffold` lists the likely ones."
        raise ContractError(f"{key}: the graph has no node {name!r}. {advice}")
    return graphdef.tensor_name(name)


def own_spec(graph: GraphDef, tensor: str) -> TensorSpec:
    """What the trainer's graph had in this place, as far as that can be known."""
    node = graphdef.by_name(graph)[graphdef.node_name(tensor)]
    index = int(tensor.rpartition(":")[2])
    recorded = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else []
    shape = graphdef.sizes(recorded[index]) if index < len(recorded) else None
    try:
        found = graph_tensor(load_graph(graphdef.prune(graph, [tensor])), tensor)
    except ContractError:
        # The training input may use operations that are gone. It is cut off, so model.toml can speak for it.
        return TensorSpec(tensor, None, shape)
    inferred = graphdef.sizes(found.shape.as_proto())
    return TensorSpec(tensor, dtype_name(found.dtype, f"The node {tensor!r}"), inferred if shape is None else shape)


def _input(declared: Input, own: TensorSpec) -> TensorSpec:
    dtype = declared.dtype or own.dtype
    if dtype is None:
        raise ContractError(f'inputs.{declared.name} needs a dtype in model.toml, such as dtype = "float32".')
    if own.dtype not in (None, dtype):
        raise ContractError(
            f"inputs.{declared.name} is {dtype} in model.toml, but its node is {own.dtype}. Correct it."
        )
    return TensorSpec(declared.name, dtype, own.shape if declared.shape is None else declared.shape, declared.image)
