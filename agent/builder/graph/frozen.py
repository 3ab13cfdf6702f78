"""One signature as a graph without variables. Its large weights stay outside it, and are the network's own arrays.

A graph is copied at every step, and a converter copies it a dozen times more. So each converter is given placeholders
for the weights, and they are put into its export afterwards.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import (
    convert_variables_to_constants_from_session_graph,
    disable_lower_using_switch_merge,
)
from tensorflow.python.grappler.tf_optimizer import OptimizeGraph

from agent.builder.blobs import Array, Arrays
from agent.builder.graph import graphdef
from agent.builder.graph.network import READER_SUFFIX, Network
from model_contracts.build import Build, Findings
from model_contracts.tensors import Signature

# Of this many values or more.
LARGE_CONSTANT = 4096

_FREEZABLE = {"Variable": "VariableV2", "RefEnter": "Enter", "RefSwitch": "Switch", "RefIdentity": "Identity"}


@dataclass
class Frozen:
    signature: Signature
    findings: Findings
    graph: graphdef.GraphDef
    inputs: list[str]
    outputs: list[str]
    # By the name of the placeholder that stands for each. Some may have been pruned from the graph since.
    weights: Arrays = field(default_factory=dict)
    # It is to run only the requests that the usual program cannot vouch for.
    is_fallback: bool = False

    def constant_shapes(self) -> list[tuple[int, ...]]:
        """Of the weights too."""
        inside = [graphdef.constant_shape(node) for node in graphdef.all_nodes(self.graph) if node.op == "Const"]
        return inside + [self.weights[node.name].shape for node in self.graph.node if node.name in self.weights]

    def lift(self, wanted: Callable[[tuple[int, ...]], bool]) -> Arrays:
        """Make placeholders of the float constants of the wanted shapes, and of no others. Returns their values."""
        graph = tf.compat.v1.GraphDef(versions=self.graph.versions, library=self.graph.library)
        lifted = {}
        for node in self.graph.node:
            value = self.weights.get(node.name)
            if value is None and (node.op != "Const" or node.input):
                graph.node.append(node)
                continue
            dtype = tf.as_dtype(node.attr["dtype"].type)
            shape = graphdef.constant_shape(node) if value is None else value.shape
            if dtype.is_floating and wanted(shape):
                lifted[node.name] = graphdef.constant_value(node) if value is None else value
                graphdef.add_node(graph, node.name, "Placeholder", dtype=dtype, shape=tf.TensorShape(shape))
            elif value is None:
                graph.node.append(node)
            else:
                graphdef.make_constant(graph.node.add(name=node.name), value, dtype)
        self.graph = graph
        self.weights = lifted
        return dict(lifted)


def frozen_signatures(network: Network, build: Build) -> Iterator[Frozen]:
    return (freeze(network, signature, build.findings[signature.name]) for signature in build.signatures)


def freeze(network: Network, signature: Signature, findings: Findings) -> Frozen:
    graph, inputs, outputs = _isolate(network, signature, findings)
    targets = list(map(graphdef.node_name, [*inputs, *outputs]))
    variables = _Variables(network)
    graph = convert_variables_to_constants_from_session_graph(variables, _freezable(graph), targets)
    _bypass_identities(graph)
    for node in graph.node:
        if node.name in variables.large:
            shape = tf.TensorShape(variables.large[node.name].shape)
            graphdef.rewrite(node, "Placeholder", dtype=tf.as_dtype(node.attr["dtype"].type), shape=shape)
    return Frozen(signature, findings, graphdef.prune(graph, targets), inputs, outputs, variables.large)


class _Variables:
    """Answers TensorFlow's freezing in the place of a session, and keeps the large values from it."""

    def __init__(self, network: Network) -> None:
        nodes = graphdef.by_name(network.graph)
        fills = (nodes[name].input for name in network.plan.fills)
        self._values = {variable: network.values[source] for variable, source, *_ in fills}
        self.large: Arrays = {}

    def run(self, readers: list[str]) -> list[Any]:
        return [self._read(graphdef.node_name(each).removesuffix(READER_SUFFIX)) for each in readers]

    def _read(self, variable: str) -> Any:
        value = self._values[variable]
        if value.size < LARGE_CONSTANT:
            return value
        self.large[variable] = value
        return _StandIn(value.shape, value.ravel()[:1])


@dataclass
class _StandIn:
    """Becomes a constant of this shape that repeats one value, and so takes no room."""

    shape: tuple[int, ...]
    value: Array

    def __array__(self, *_: object, **__: object) -> Array:
        return self.value


def _freezable(graph: graphdef.GraphDef) -> graphdef.GraphDef:
    """TensorFlow freezes neither the oldest kind of variable, nor one that enters a loop or a branch by reference."""
    for node in graph.node:
        node.op = _FREEZABLE.get(node.op, node.op)
    return graph


def _isolate(network: Network, signature: Signature, findings: Findings) -> tuple[Any, list[str], list[str]]:
    """The graph of one signature alone, with the names of its input and output tensors."""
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
    return graphdef.load(graph).as_graph_def(add_shapes=True), inputs, list(map(graphdef.tensor_name, outputs))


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
