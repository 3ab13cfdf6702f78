"""One signature as a graph of constants, from which the weights can be taken out again.

A converter that never sees the weights needs little memory, and its export holds each as a file of its own, which
the next release can be a delta from.
"""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from agent.builder import graphs
from agent.builder.blobs import Arrays
from agent.builder.exports import isolate
from agent.builder.network import Network
from model_contracts.build import Findings
from model_contracts.tensors import Signature


@dataclass
class Frozen:
    signature: Signature
    findings: Findings
    graph: graphs.GraphDef
    inputs: list[str]
    outputs: list[str]

    def lift(self, wanted: Callable[[tuple[int, ...]], bool]) -> Arrays:
        """Turn float constants of the wanted shapes into placeholders. Returns their values, by node name."""
        weights = {}
        for node in self.graph.node:
            if node.op == "Const" and (dtype := tf.as_dtype(node.attr["dtype"].type)).is_floating:
                shape = graphs.sizes(node.attr["value"].tensor.tensor_shape) or ()
                if wanted(shape) and not node.input:
                    weights[node.name] = graphs.constant_value(node)
                    graphs.rewrite(node, "Placeholder", dtype=dtype, shape=tf.TensorShape(shape))
        # A message keeps the memory of all that it ever held.
        self.graph = tf.compat.v1.GraphDef.FromString(self.graph.SerializeToString())
        return weights


def freeze(network: Network, signature: Signature, findings: Findings) -> Frozen:
    session, inputs, outputs = isolate(network, signature, findings)
    with session:
        ends = list(map(graphs.node_name, [*inputs, *outputs]))
        graph = tf.compat.v1.graph_util.convert_variables_to_constants(session, session.graph_def, ends)
    _bypass_identities(graph)
    return Frozen(signature, findings, graphs.prune(graph, ends), inputs, outputs)


def _bypass_identities(graph: graphs.GraphDef) -> None:
    """Have each operation read its weights straight from their constants."""
    nodes = graphs.by_name(graph)
    for node in graph.node:
        for index, tensor in enumerate(node.input):
            source = nodes[graphs.node_name(tensor)]
            while source.op == "Identity" and len(source.input) == 1:
                source = nodes[graphs.node_name(source.input[0])]
            if source.op == "Const" and not tensor.startswith("^"):
                node.input[index] = source.name
