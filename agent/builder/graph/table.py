"""The table of graph rewrites, and `assemble`, which takes a draft through them and gives it its weights.

A rewrite is a function `(draft, context) -> None`. It changes the draft in place, adds a warning, or raises
ContractError. Those before `pruning.prune` see the whole training graph, parts of which may no longer load. Those
after it see only what serving needs.

Weights stay outside the graph. Each value gets a placeholder and an operation that copies it into its variable or
table, so the graph stays small, and each tensor is a file of its own in the build.
"""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import tensorflow as tf

from agent.builder.blobs import Array, Arrays
from agent.builder.context import BuildContext
from agent.builder.graph import branches, constants, graphdef, layouts, pruning, writes
from agent.builder.graph.graphdef import OURS, VARIABLE_OPS, GraphDef, Node
from agent.builder.graph.network import READER_SUFFIX, Draft, Network, dtype_name, graph_tensor, load_graph
from agent.engines.layout import Plan, Route
from model_contracts.tensors import Signature, TensorSpec

Rewrite = Callable[[Draft, BuildContext], None]

# In the order in which they run.
REWRITES: tuple[Rewrite, ...] = (
    constants.set_placeholders,
    constants.warn_of_training_defaults,
    branches.fold,
    writes.warn_of_updates_not_run,
    pruning.prune,
    layouts.to_channels_last,
    constants.place_values,
    constants.find_assets,
)


def assemble(draft: Draft, context: BuildContext) -> Network:
    context.stage("restore")
    for rewrite in REWRITES:
        rewrite(draft, context)

    graph = draft.graph
    nodes = graphdef.by_name(graph)
    variables = [node for node in graph.node if node.op in VARIABLE_OPS and node.name in draft.needed]
    values: Arrays = {}
    readers = {}
    fills = []
    for name, value in (draft.restore(variables) | draft.values).items():
        placeholder = _fill_variable(graph, nodes[name], value, values)
        readers[placeholder] = _reader(graph, nodes[name], nodes)
        fills.append(f"{placeholder}/fill")
    for name, read in draft.tables.items():
        if name in draft.needed:
            fills.append(_fill_table(graph, nodes[name], read(), values))

    plan = Plan(draft.routes, tuple(fills), tuple(draft.setup), draft.assets)
    loaded = load_graph(graph)
    signatures = [_with_outputs(each, draft.routes[each.name], loaded) for each in draft.signatures]
    return Network(graph, plan, signatures, values, readers, context.root, draft.batch_hints)


def _placeholder(graph: GraphDef, value: Array, dtype: Any, values: Arrays) -> str:
    name = f"{OURS}/value_{len(values)}"
    values[name] = value
    graphdef.add_node(graph, name, "Placeholder", dtype=dtype, shape=tf.TensorShape(value.shape))
    return name


def _fill_variable(graph: GraphDef, variable: Node, value: Array, values: Arrays) -> str:
    """Returns the placeholder that takes the value."""
    dtype = tf.as_dtype(variable.attr["dtype"].type)
    source = _placeholder(graph, value, dtype, values)
    if variable.op == "VarHandleOp":
        graphdef.add_node(graph, f"{source}/fill", "AssignVariableOp", [variable.name, source], dtype=dtype)
    else:
        fill = graphdef.add_node(graph, f"{source}/fill", "Assign", [variable.name, source], T=dtype)
        fill.attr["validate_shape"].b = False
    return source


def _reader(graph: GraphDef, variable: Node, nodes: Mapping[str, Node]) -> str:
    """The tensor that reads a variable back. Its node is added unless it is among `nodes`."""
    if variable.op != "VarHandleOp":
        return f"{variable.name}:0"
    name = variable.name + READER_SUFFIX
    if name not in nodes:
        dtype = tf.as_dtype(variable.attr["dtype"].type)
        graphdef.add_node(graph, name, "ReadVariableOp", [variable.name], dtype=dtype)
    return f"{name}:0"


def _fill_table(graph: GraphDef, table: Node, content: tuple[Array, Array], values: Arrays) -> str:
    """Returns the operation that fills it."""
    types = [tf.as_dtype(table.attr[key].type) for key in ("key_dtype", "value_dtype")]
    sources = [_placeholder(graph, array, dtype, values) for array, dtype in zip(content, types, strict=True)]
    op = "LookupTableImportV2" if table.op.endswith("V2") else "LookupTableImport"
    graphdef.add_node(graph, f"{sources[0]}/fill", op, [table.name, *sources], Tin=types[0], Tout=types[1])
    return f"{sources[0]}/fill"


def _with_outputs(signature: Signature, route: Route, loaded: Any) -> Signature:
    """With the types and shapes that TensorFlow infers for its outputs."""
    outputs = []
    for spec in signature.outputs:
        tensor = graph_tensor(loaded, route.outputs[spec.name])
        shape = spec.shape if spec.shape is not None else graphdef.sizes(tensor.shape.as_proto())
        outputs.append(TensorSpec(spec.name, dtype_name(tensor.dtype, f"Output {spec.name!r}"), shape, node=spec.node))
    return msgspec.structs.replace(signature, outputs=tuple(outputs))
