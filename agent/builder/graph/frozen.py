"""One signature as a graph of constants, from which the weights can be taken out again.

A converter that never sees the weights needs little memory, and its export holds each as a file of its own, which
the next release can be a delta from.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import disable_lower_using_switch_merge
from tensorflow.python.grappler.tf_optimizer import OptimizeGraph

from agent.builder.blobs import Arrays
from agent.builder.graph import graphdef
from agent.builder.graph.network import Network
from agent.engines.layout import Plan
from model_contracts.build import Build, Findings
from model_contracts.tensors import Signature

_FREEZABLE = {"Variable": "VariableV2", "RefEnter": "Enter", "RefSwitch": "Switch", "RefIdentity": "Identity"}


@dataclass
class Frozen:
    signature: Signature
    findings: Findings
    graph: graphdef.GraphDef
    inputs: list[str]
    outputs: list[str]
    # It is to run only the requests that the usual program cannot vouch for.
    is_fallback: bool = False

    def lift(self, wanted: Callable[[tuple[int, ...]], bool]) -> Arrays:
        """Turn float constants of the wanted shapes into placeholders. Returns their values, by node name."""
        weights = {}
        for node in self.graph.node:
            if node.op != "Const" or node.input:
                continue
            dtype = tf.as_dtype(node.attr["dtype"].type)
            shape = graphdef.constant_shape(node)
            if dtype.is_floating and wanted(shape):
                weights[node.name] = graphdef.constant_value(node)
                graphdef.rewrite(node, "Placeholder", dtype=dtype, shape=tf.TensorShape(shape))
        # A protobuf message never frees the memory of a value that is replaced, but a copy starts afresh.
        self.graph = tf.compat.v1.GraphDef.FromString(self.graph.SerializeToString())
        return weights


def frozen_signatures(network: Network, build: Build) -> Iterator[Frozen]:
    """One at a time, since each holds a copy of the weights."""
    return (freeze(network, signature, build.findings[signature.name]) for signature in build.signatures)


def freeze(network: Network, signature: Signature, findings: Findings) -> Frozen:
    session, inputs, outputs = _isolate(network, signature, findings)
    with session:
        targets = list(map(graphdef.node_name, [*inputs, *outputs]))
        graph = tf.compat.v1.graph_util.convert_variables_to_constants(session, _freezable(session.graph_def), targets)
    _bypass_identities(graph)
    return Frozen(signature, findings, graphdef.prune(graph, targets), inputs, outputs)


def _freezable(graph: graphdef.GraphDef) -> graphdef.GraphDef:
    """TensorFlow freezes neither the oldest kind of variable, nor one that enters a loop or a branch by reference."""
    for node in graph.node:
        node.op = _FREEZABLE.get(node.op, node.op)
    return graph


def _isolate(network: Network, signature: Signature, findings: Findings) -> tuple[Any, list[str], list[str]]:
    """A session on one signature alone, with the names of its input and output tensors."""
    baked = findings.baked_batch
    route = network.plan.routes[signature.name]
    graph = copy.deepcopy(network.graph)
    # New inputs and outputs, so that each is a tensor of its own, in order, with the shape that it will be fed.
    outputs = [f"{graphdef.OURS}/output_{index}" for index in range(len(signature.outputs))]
    for name, spec in zip(outputs, signature.outputs, strict=True):
        graphdef.add_node(graph, name, "Identity", [route.outputs[spec.name]], T=tf.as_dtype(spec.dtype))
    specs = {route.inputs[spec.name]: graphdef.with_batch(spec, baked) for spec in signature.inputs}
    inputs = list(graphdef.cut(graph, specs).values())
    graph = inline_calls(graph, [*inputs, *outputs, *network.plan.fills, *network.readers.values()])
    plan = Plan({}, network.plan.fills)
    session = Network(graph, plan, [], network.values, {}, network.root, []).start().session
    return session, inputs, list(map(graphdef.tensor_name, outputs))


def inline_calls(graph: graphdef.GraphDef, targets: list[str]) -> graphdef.GraphDef:
    """Variables can only be frozen reliably where they are read outside any function, as in a TF1 graph."""
    graph = graphdef.prune(graph, targets)
    if not graph.library.function:
        return graph
    meta = tf.compat.v1.MetaGraphDef(graph_def=disable_lower_using_switch_merge(graph))
    meta.collection_def["train_op"].node_list.value.extend(map(graphdef.node_name, targets))
    for node in graphdef.all_nodes(meta.graph_def):
        node.attr.pop("_XlaMustCompile", None)
    for function in meta.graph_def.library.function:
        for key in ("_XlaMustCompile", "_noinline", "api_implements"):
            function.attr.pop(key, None)
    config = tf.compat.v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.min_graph_nodes = -1
    options.function_optimization = options.AGGRESSIVE
    options.optimizers.append("function")
    return graphdef.prune(OptimizeGraph(config, meta), targets)


def _bypass_identities(graph: graphdef.GraphDef) -> None:
    """Have each operation read its weights straight from their constants."""
    nodes = graphdef.by_name(graph)
    for node in graph.node:
        for index, tensor in enumerate(node.input):
            source = nodes[graphdef.node_name(tensor)]
            while source.op == "Identity" and len(source.input) == 1:
                source = nodes[graphdef.node_name(source.input[0])]
            if source.op == "Const" and not tensor.startswith("^"):
                node.input[index] = source.name
