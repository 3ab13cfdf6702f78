"""The rewrites of constants: those that model.toml sets, those that packing lifted out, and those that name files."""

import copy
import math
import os
import re

import numpy as np
import tensorflow as tf

from agent.builder.blobs import Array
from agent.builder.context import CONSTANT, BuildContext
from agent.builder.folder import find_file
from agent.builder.graph import graphdef
from agent.builder.graph.network import Draft
from model_contracts.errors import ContractError, suggest

# The attribute that marks a constant whose value is among the weights.
LIFTED = "_fieldmodel_lifted"
# The attribute that marks a constant which has become a variable's reader. It holds the shape.
WAS_CONSTANT = "_fieldmodel_was_constant"

# In values.
_LEAST_WEIGHT = 1 << 15
_FILE_READERS = ("InitializeTableFromTextFile", "ReadFile")


def set_placeholders(draft: Draft, context: BuildContext) -> None:
    """Turns each placeholder that graph.constants names into a constant."""
    graph = draft.graph
    nodes = graphdef.by_name(graph)
    for name, value in context.config.graph.constants.items():
        node = nodes.get(graphdef.node_name(name))
        if node is None or not ("dtype" in node.attr or "T" in node.attr):
            known = [each.name for each in graph.node if each.op.startswith("Placeholder")]
            raise ContractError(f"graph.constants names {name!r}, which is not a placeholder. {suggest(name, known)}")
        dtype = tf.as_dtype(node.attr["dtype" if "dtype" in node.attr else "T"].type)
        try:
            graphdef.make_constant(node, value, dtype)
        except (TypeError, ValueError):
            raise ContractError(f"graph.constants: {name!r} takes {dtype.name}, which {value!r} is not.") from None


def warn_of_training_defaults(draft: Draft, context: BuildContext) -> None:
    nodes = graphdef.by_name(draft.graph)
    for route in draft.routes.values():
        for name in sorted(graphdef.ancestors(nodes, route.outputs.values(), set(route.inputs.values()))):
            if nodes[name].op != "PlaceholderWithDefault" or not re.search("train|phase", name, re.IGNORECASE):
                continue
            default = nodes[graphdef.node_name(nodes[name].input[0])]
            if default.op == "Const" and default.attr["value"].tensor.bool_val == [True]:
                context.warnings.append(
                    f"The placeholder {name!r} is true by default, so the graph runs as in training. "
                    f'Unless that is meant, set constants = {{ "{name}" = false }} under [graph].'
                )


def place_values(draft: Draft, context: BuildContext) -> None:
    """Puts back the constants that packing lifted out, and makes variables of those that are weights.

    It follows pruning, so only those that serving needs are published. A session would hold many copies of a constant,
    and holds one of a variable.
    """
    graph = draft.graph
    for node in list(graph.node):
        is_heavy = node.op == "Const" and math.prod(graphdef.constant_shape(node)) >= _LEAST_WEIGHT
        if LIFTED not in node.attr and not is_heavy:
            continue
        dtype = tf.as_dtype(node.attr["dtype"].type)
        value = context.weights.read(CONSTANT + node.name) if LIFTED in node.attr else graphdef.constant_value(node)
        if is_heavy and value.dtype.kind == "f" and not node.input and not _may_repeat(value):
            name = f"{graphdef.OURS}/constant_{len(draft.values)}"
            shape = tf.TensorShape(value.shape)
            graphdef.add_node(graph, name, "VarHandleOp", dtype=dtype, shape=shape, shared_name=name)
            graphdef.rewrite(node, "ReadVariableOp", [name], dtype=dtype)
            node.attr[WAS_CONSTANT].shape.CopyFrom(shape.as_proto())
            draft.values[name] = value
        elif LIFTED in node.attr:
            graphdef.make_constant(node, value, dtype)
    if draft.values:
        # A protobuf message never frees the memory of a value that is replaced, but a copy starts afresh.
        draft.graph = copy.deepcopy(graph)


def _may_repeat(value: Array) -> bool:
    """The check of independent rows has to see a constant that is the same for each row of a batch."""
    along_each = (np.moveaxis(value, axis, 0) for axis, size in enumerate(value.shape) if size > 1)
    return any(all(np.array_equal(slices[0], other) for other in slices[1:]) for slices in along_each)


def find_assets(draft: Draft, context: BuildContext) -> None:
    """Finds in the model folder each file that the graph reads by a constant name."""
    nodes = graphdef.by_name(draft.graph)
    found = {}
    for reader in draft.graph.node:
        if not reader.op.startswith(_FILE_READERS):
            continue
        node = nodes[graphdef.node_name(reader.input[-1])]
        while node.op == "Identity":
            node = nodes[graphdef.node_name(node.input[0])]
        if node.op != "Const" or node.name in draft.assets:
            continue
        written = os.fsdecode(graphdef.constant_value(node).item())
        file = find_file(written, context.root)
        if file is None:
            raise ContractError(
                f"The graph reads the file {written!r}, which is not in the model folder. Copy it there."
            )
        found[node.name] = file
    draft.assets = found | draft.assets
