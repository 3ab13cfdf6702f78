"""Reads and edits a GraphDef as a message, so that nothing of the training graph has to load.

A tensor is named "node:1", or just "node" for the first output. "^node" is a control input, which waits for the node
and takes no value. Inside a function, a tensor is "node:output:1" and an argument has its bare name.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec
import tensorflow as tf

from model_contracts.tensors import FREE, TensorSpec

GraphDef = Any
Node = Any
_Item = TypeVar("_Item", bound=Hashable)

# Starts the name of every node that the builder adds.
OURS = "fieldmodel"
VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")
CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")


def node_name(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


def tensor_name(name: str) -> str:
    return name if ":" in name or name.startswith("^") else f"{name}:0"


def by_name(graph: GraphDef) -> dict[str, Node]:
    return {node.name: node for node in graph.node}


def library(graph: GraphDef) -> dict[str, Any]:
    """The graph's functions, by name."""
    return {function.signature.name: function for function in graph.library.function}


def operands(node: Node) -> list[str]:
    """Its inputs, without the control inputs."""
    return [tensor for tensor in node.input if not tensor.startswith("^")]


def uses_batch_statistics(node: Node) -> bool:
    """Whether it is batch norm in training mode, which is the operation's default."""
    if not node.op.startswith("FusedBatchNorm"):
        return False
    return "is_training" not in node.attr or bool(node.attr["is_training"].b)


def sizes(shape: Any) -> tuple[int, ...] | None:
    """A TensorShapeProto in the form of `TensorSpec.shape`."""
    return None if shape.unknown_rank else tuple(max(dim.size, FREE) for dim in shape.dim)


def shape_of(spec: TensorSpec) -> Any:
    return tf.TensorShape(None if spec.shape is None else [None if size == FREE else size for size in spec.shape])


def with_batch(spec: TensorSpec, batch: int | None) -> TensorSpec:
    if not batch or not spec.shape or spec.shape[0] != FREE:
        return spec
    return msgspec.structs.replace(spec, shape=(batch, *spec.shape[1:]))


def add_node(graph: GraphDef, name: str, op: str, inputs: Iterable[str] = (), **attrs: Any) -> Node:
    node = graph.node.add(name=name)
    rewrite(node, op, inputs, **attrs)
    return node


def rewrite(node: Node, op: str, inputs: Iterable[str] = (), **attrs: Any) -> None:
    """Make `node` another operation under the same name."""
    node.op = op
    node.input[:] = list(inputs)
    node.ClearField("attr")
    for key, value in attrs.items():
        if isinstance(value, tf.DType):
            node.attr[key].type = value.base_dtype.as_datatype_enum
        elif isinstance(value, tf.TensorShape):
            node.attr[key].shape.CopyFrom(value.as_proto())
        elif isinstance(value, str):
            node.attr[key].s = value.encode()
        else:
            node.attr[key].tensor.CopyFrom(value)


def make_constant(node: Node, value: Any, dtype: Any) -> None:
    rewrite(node, "Const", dtype=dtype, value=tf.make_tensor_proto(value, dtype))


def constant_shape(node: Node) -> tuple[int, ...]:
    return sizes(node.attr["value"].tensor.tensor_shape) or ()


def constant_value(node: Node) -> Any:
    return tf.make_ndarray(node.attr["value"].tensor)


def cut(graph: GraphDef, inputs: Mapping[str, TensorSpec]) -> dict[str, str]:
    """Put a placeholder in the place of each tensor in `inputs`, and return the new tensors by the old names."""
    replaced = {}
    # A graph is cut more than once, and pruned in between, so its size alone does not give a new name.
    taken = by_name(graph)
    names = (name for number in itertools.count(len(graph.node)) if (name := f"{OURS}/input_{number}") not in taken)
    for (tensor, spec), name in zip(inputs.items(), names, strict=False):
        add_node(graph, name, "Placeholder", dtype=tf.as_dtype(spec.dtype), shape=shape_of(spec))
        replaced[tensor_name(tensor)] = f"{name}:0"
    controls = {f"^{node_name(old)}": f"^{node_name(new)}" for old, new in replaced.items()}
    for node in graph.node:
        node.input[:] = [replaced.get(tensor_name(source)) or controls.get(source, source) for source in node.input]
    return replaced


def reachable(starts: Iterable[_Item], step: Callable[[_Item], Iterable[_Item]]) -> set[_Item]:
    """`starts`, and all that repeated steps lead to. It does not recurse: a graph may be thousands of nodes deep."""
    seen = set(starts)
    pending = list(seen)
    while pending:
        new = set(step(pending.pop())) - seen
        seen |= new
        pending += new
    return seen


def ancestors(nodes: Mapping[str, Node], targets: Iterable[str], fed: Collection[str] = ()) -> set[str]:
    """The nodes that must run to give `targets`, if the tensors `fed` are given."""

    def producers(tensors: Iterable[str]) -> set[str]:
        names = (node_name(tensor) for tensor in tensors if tensor_name(tensor) not in fed)
        return {name for name in names if name in nodes}

    return reachable(producers(targets), lambda name: producers(nodes[name].input))


def prune(graph: GraphDef, targets: Iterable[str]) -> GraphDef:
    """A copy that holds only what `targets` need, free of the trainer's devices and batch size."""
    keep = ancestors(by_name(graph), targets)
    pruned = tf.compat.v1.GraphDef(versions=graph.versions, node=[node for node in graph.node if node.name in keep])
    pruned.library.function.extend(functions_of(library(graph), pruned.node))
    for node in pruned.node:
        node.attr.pop("_output_shapes", None)
    for node in all_nodes(pruned):
        node.device = ""
        node.attr.pop("_class", None)
    return pruned


def functions_of(functions: Mapping[str, Any], nodes: Iterable[Node]) -> list[Any]:
    """Those of `functions` that `nodes` call, at any depth."""
    if not functions:
        return []

    def called(callers: Iterable[Node]) -> set[str]:
        names = set()
        for node in callers:
            names.add(node.op)
            for attr in node.attr.values():
                names.update(function.name for function in (attr.func, *attr.list.func))
        return {name for name in names if name in functions}

    found = reachable(called(nodes), lambda name: called(functions[name].node_def))
    return [functions[name] for name in sorted(found)]


def all_nodes(graph: GraphDef) -> Iterator[Node]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def running_nodes(graph: GraphDef, targets: Iterable[str], fed: Collection[str]) -> list[Node]:
    """The nodes, those of functions included, that may run when `targets` are asked for."""
    names = ancestors(by_name(graph), targets, fed)
    nodes = [node for node in graph.node if node.name in names]
    return nodes + [node for function in functions_of(library(graph), nodes) for node in function.node_def]


def load(graph: GraphDef) -> Any:
    with tf.Graph().as_default() as loaded:
        tf.import_graph_def(graph, name="")
    return loaded
