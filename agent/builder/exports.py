"""Writes a network in each engine's form."""

import copy
import re
import shutil
import traceback
from collections.abc import Mapping
from pathlib import Path

import msgspec
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import disable_lower_using_switch_merge
from tensorflow.python.grappler.tf_optimizer import OptimizeGraph

from agent.builder import graphs
from agent.builder.blobs import Blobs
from agent.builder.faults import is_device_fault, listed
from agent.builder.network import Network
from agent.builder.probes import Probed
from agent.engines.plan import ASSETS_FOLDER, GRAPH_FILE, PLAN_FILE, VALUES_FOLDER, Plan, litert_file
from model_contracts.tensors import STRING

_REFUSED = (
    (re.compile(r"Assign|(Resource)?Scatter(?!Nd$)"), "updates variables"),
    (re.compile(r"LookupTable"), "uses lookup tables"),
    (re.compile(r"(Ref)?Enter$"), "has a TF1 loop, such as dynamic_rnn"),
)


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
    (folder / PLAN_FILE).write_bytes(msgspec.json.encode(msgspec.structs.replace(network.plan, values=values)))


def litert_obstacle(network: Network, proved: Mapping[str, Probed]) -> str | None:
    """Why conversion need not even be tried."""
    for signature in network.signatures:
        if any(spec.dtype == STRING for spec in (*signature.inputs, *signature.outputs)):
            return "The model takes or gives strings, which LiteRT does not handle."
        if any(spec.shape is None for spec in signature.inputs):
            return "An input has no fixed number of axes, which LiteRT needs."
        if signature.name not in proved or not proved[signature.name].findings.repeatable:
            return "The outputs are random or unproved, so LiteRT cannot be checked against TensorFlow."
        ops = {node.op for node in network.nodes(signature.name)}
        for pattern, what in _REFUSED:
            if any(map(pattern.match, ops)):
                return f"The graph {what}, which LiteRT does not support."
    return None


def export_litert(network: Network, proved: Mapping[str, Probed], folder: Path) -> str | None:
    """Return the problem, if LiteRT refuses the graph."""
    folder.mkdir()
    try:
        for index, signature in enumerate(network.signatures):
            (folder / litert_file(index)).write_bytes(_convert(network, proved[signature.name]))
    except Exception as error:
        shutil.rmtree(folder)
        traceback.print_exc()
        # Short of memory, the model can still be served. Short of disk, it should wait for a better day.
        if isinstance(error, OSError) and is_device_fault(error):
            raise
        return _explain(error)
    return None


def _convert(network: Network, probed: Probed) -> bytes:
    signature, baked = probed.signature, probed.findings.baked_batch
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
    with Network(graph, plan, [], network.values, {}, network.root, []).start().session as session:
        ends = [[session.graph.get_tensor_by_name(graphs.tensor_name(n)) for n in names] for names in (inputs, outputs)]
        converter = tf.compat.v1.lite.TFLiteConverter.from_session(session, *ends)
    return bytes(converter.convert())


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
