"""Loads a graph without its large constants, so that editing it does not copy them."""

from typing import Any

import tensorflow as tf

from agent.builder.graph import graphdef
from agent.builder.graph.frozen import LARGE_CONSTANT


def without_weights(whole: graphdef.GraphDef) -> tuple[Any, dict[str, graphdef.Node]]:
    """The loaded graph, which has a placeholder for each large constant, and those constants by name."""
    light = tf.compat.v1.GraphDef(versions=whole.versions, library=whole.library)
    weights = {}
    for node in whole.node:
        shape = tf.TensorShape(node.attr["value"].tensor.tensor_shape) if node.op == "Const" else None
        if shape is not None and shape.num_elements() >= LARGE_CONSTANT:
            graphdef.add_node(light, node.name, "Placeholder", node.input, dtype=tf.as_dtype(node.attr["dtype"].type))
            light.node[-1].attr["shape"].shape.CopyFrom(shape.as_proto())
            weights[node.name] = node
        else:
            light.node.append(node)
    return graphdef.load(light), weights


def with_weights(graph: Any, weights: dict[str, graphdef.Node], ends: list[str]) -> graphdef.GraphDef:
    """What `ends` need of a loaded graph, with the constants put back."""
    edited = graphdef.prune(graph.as_graph_def(), ends)
    for node in edited.node:
        if node.name in weights:
            # Without the control inputs that the placeholder no longer has.
            graphdef.rewrite(node, "Const", list(node.input))
            for key in ("dtype", "value"):
                node.attr[key].CopyFrom(weights[node.name].attr[key])
    return edited
