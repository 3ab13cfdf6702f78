"""Writes a network in TensorFlow's form and in LiteRT's."""

import copy
import re
import shutil
import traceback
from pathlib import Path
from typing import Any

import msgspec
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import disable_lower_using_switch_merge
from tensorflow.python.grappler.tf_optimizer import OptimizeGraph

from agent.builder import graphs
from agent.builder.blobs import Blobs
from agent.builder.deconvolutions import settle_deconvolutions
from agent.builder.faults import is_device_fault, listed
from agent.builder.network import Network
from agent.builder.winograd import winograd_layers
from agent.engines.plan import ASSETS_FOLDER, GRAPH_FILE, PLAN_FILE, VALUES_FOLDER, Plan, litert_file
from model_contracts.build import WINOGRAD_SUFFIX, Build, Findings, read_tensor
from model_contracts.tensors import Signature


def export_tensorflow(network: Network, folder: Path) -> None:
    values = Blobs(folder / VALUES_FOLDER).put_arrays(network.values)
    for node in network.graph.node:
        # Starting a session wrote this process's own paths there.
        if node.name in network.plan.assets:
            graphs.make_constant(node, network.plan.assets[node.name], tf.string)
    for file in network.plan.assets.values():
        (folder / ASSETS_FOLDER / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(network.root / file, folder / ASSETS_FOLDER / file)
    (folder / GRAPH_FILE).write_bytes(network.graph.SerializeToString(deterministic=True))
    plan = msgspec.structs.replace(network.plan, values=values, readers=tuple(network.readers.values()))
    (folder / PLAN_FILE).write_bytes(msgspec.json.encode(plan))


def reload_network(folder: Path) -> Network:
    """As much of it as a converter needs, from what `export_tensorflow` wrote."""
    plan = msgspec.json.decode((folder / PLAN_FILE).read_bytes(), type=Plan)
    graph = tf.compat.v1.GraphDef.FromString((folder / GRAPH_FILE).read_bytes())
    values = {each.name: read_tensor(folder / VALUES_FOLDER, each).to_array() for each in plan.values}
    return Network(graph, plan, [], values, {reader: reader for reader in plan.readers}, folder / ASSETS_FOLDER, [])


def export_litert(network: Network, build: Build, folder: Path) -> str | None:
    """Return the problem, if LiteRT refuses the graph."""
    folder.mkdir()
    try:
        for index, signature in enumerate(build.signatures):
            file = folder / litert_file(index)
            file.write_bytes(model := _convert(network, signature, build.findings[signature.name]))
            if layers := winograd_layers(model):
                file.with_suffix(WINOGRAD_SUFFIX).write_bytes(msgspec.json.encode(layers))
    except Exception as error:
        shutil.rmtree(folder)
        traceback.print_exc()
        # Short of memory, the model can still be served. Short of disk, it should wait for a better day.
        if isinstance(error, OSError) and is_device_fault(error):
            raise
        return _explain(error)
    return None


def _convert(network: Network, signature: Signature, findings: Findings) -> bytes:
    session, inputs, outputs = isolate(network, signature, findings)
    with session:
        ends = [[session.graph.get_tensor_by_name(name) for name in names] for names in (inputs, outputs)]
        converter = tf.compat.v1.lite.TFLiteConverter.from_session(session, *ends)
    return settle_deconvolutions(bytes(converter.convert()))


def isolate(network: Network, signature: Signature, findings: Findings) -> tuple[Any, list[str], list[str]]:
    """A session on one signature alone, with the names of its input and output tensors."""
    baked = findings.baked_batch
    route, graph = network.plan.routes[signature.name], copy.deepcopy(network.graph)
    # Fresh ends, so that each is a tensor of its own, in the signature's order, with the shape that it will be fed.
    outputs = [f"{graphs.OURS}/output_{index}" for index in range(len(signature.outputs))]
    for name, spec in zip(outputs, signature.outputs, strict=True):
        graphs.add_node(graph, name, "Identity", [route.outputs[spec.name]], T=tf.as_dtype(spec.dtype))
    inputs = list(
        graphs.cut(graph, {route.inputs[s.name]: graphs.with_batch(s, baked) for s in signature.inputs}).values()
    )
    graph = _inline_calls(graph, [*inputs, *outputs, *network.plan.fills, *network.readers.values()])
    plan = Plan({}, network.plan.fills)
    session = Network(graph, plan, [], network.values, {}, network.root, []).start().session
    return session, inputs, list(map(graphs.tensor_name, outputs))


def _inline_calls(graph: graphs.GraphDef, ends: list[str]) -> graphs.GraphDef:
    """Variables can only be frozen reliably where they are read outside any function, as in a TF1 graph."""
    graph = graphs.prune(graph, ends)
    if not graph.library.function:
        return graph
    meta = tf.compat.v1.MetaGraphDef(graph_def=disable_lower_using_switch_merge(graph))
    meta.collection_def["train_op"].node_list.value.extend(map(graphs.node_name, ends))
    for node in graphs.all_nodes(meta.graph_def):
        node.attr.pop("_XlaMustCompile", None)
    for function in meta.graph_def.library.function:
        for key in ("_XlaMustCompile", "_noinline", "api_implements"):
            function.attr.pop(key, None)
    config = tf.compat.v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.min_graph_nodes, options.function_optimization = -1, options.AGGRESSIVE
    options.optimizers.append("function")
    return graphs.prune(OptimizeGraph(config, meta), ends)


def _explain(error: Exception) -> str:
    text = str(error)
    if is_device_fault(error):
        return "There was not enough memory to convert the model for LiteRT."
    if ops := sorted(set(re.findall(r"'tf\.(\w+)' op is neither a custom op nor a flex op", text))):
        return f"LiteRT lacks operations that the graph uses: {listed(ops)}."
    if "TensorList" in text or "TensorArray" in text:
        return "The graph has a loop over a sequence, which LiteRT does not support."
    reason = re.search(r"error: (?:loc\(.*\): )?(.+)", text)
    line = reason[1] if reason else next(iter(text.strip().splitlines()), type(error).__name__)
    return f"LiteRT's converter refused the graph: {line[:200].rstrip('.')}."
