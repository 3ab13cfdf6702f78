"""Copies a frozen graph into a new one, with each operation that `table` lists written out."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import tensorflow as tf

from agent.builder.graph import graphdef
from agent.builder.graph.frozen import Frozen
from agent.builder.operators.dataflow import COPIES
from agent.builder.operators.lowering import control, spectra
from agent.builder.operators.lowering.building import after_assertions, copy
from agent.builder.operators.lowering.control import Value
from agent.builder.operators.lowering.flow import Branch, ControlFlow, Loop, Operation, Region, Structure
from agent.builder.operators.lowering.table import LOWERINGS, Lowering
from agent.builder.operators.site import Tensor, Unsupported
from agent.builder.operators.subgraphs import LOOPING
from agent.builder.operators.weights import with_weights, without_weights

# What each operation of the old graph has become, by the number of the output.
_Scope = ChainMap[Operation, dict[int, Value]]


def lower(frozen: Frozen) -> Frozen:
    """The same graph, if it has no loop and nothing to write out. Raises Unsupported."""
    operators = {node.op for node in graphdef.all_nodes(frozen.graph)}
    if operators.isdisjoint([*LOWERINGS, *LOOPING, "Enter"]):
        return frozen
    old, weights = without_weights(frozen.graph)
    flow = ControlFlow(old, graphdef.library(frozen.graph))
    scope: _Scope = ChainMap()
    with tf.Graph().as_default() as new:
        # A name that ends with a slash is taken as it is.
        for op in old.get_operations():
            if op.type == "Placeholder":
                scope[op] = {0: copy(op, [], f"{op.name}/")[0]}
        with tf.name_scope(f"{graphdef.OURS}/lowered/"):
            block = Region([old.get_tensor_by_name(name) for name in frozen.outputs], {})
            outputs = [each.name for each in after_assertions(_trace(flow, block, scope))]
    return replace(frozen, graph=with_weights(new, weights, [*frozen.inputs, *outputs]), outputs=outputs)


def _trace(flow: ControlFlow, block: Region, outer: _Scope, variables: Sequence[Value] = ()) -> list[Value]:
    """Adds the block to the graph or function that is being built, and returns its results."""
    given = {op: _brought_in(_value(outer, tensor)) for op, tensor in block.arguments.items()}
    given |= {op: variables[number] for op, number in block.variables.items()}
    # A Switch has the value at either output.
    scope = outer.new_child({op: {0: value, 1: value} for op, value in given.items()})
    for op in _in_running_order(flow, [*block.effects, *(each.op for each in block.results)], scope):
        structure = flow.structure(op)
        if structure is None:
            scope[op] = dict(enumerate(_restate(op, [_value(scope, each) for each in op.inputs])))
            continue
        scope[op] = {}
        for tensor, value in zip(structure.outputs, _trace_structure(flow, structure, scope), strict=True):
            if tensor is not None:
                scope.setdefault(tensor.op, {})[tensor.value_index] = value
    return [_value(scope, each) for each in block.results]


def _in_running_order(flow: ControlFlow, targets: Iterable[Operation], done: _Scope) -> Iterator[Operation]:
    """The caller adds each to `done`. It does not recurse: a graph may be thousands of operations deep."""
    opened = set()
    pending = list(targets)[::-1]
    while pending:
        op = pending[-1]
        if op in done:
            pending.pop()
        elif op in opened:
            yield op
        else:
            opened.add(op)
            tensors, awaited = flow.needs(op)
            pending += [*(each.op for each in reversed(tensors)), *awaited]


def _value(scope: _Scope, tensor: Tensor) -> Value:
    try:
        return scope[tensor.op][tensor.value_index]
    except KeyError:
        raise Unsupported(f"cannot follow the control flow at {tensor.op.name}") from None


def _brought_in(value: Value) -> Value:
    """A constant is made again inside a function, since rewrites and converters need to see axes and sizes."""
    constant = tf.get_static_value(value) if tf.is_tensor(value) else None
    return value if constant is None else tf.constant(constant, value.dtype)


def _trace_structure(flow: ControlFlow, structure: Structure, scope: _Scope) -> list[Value]:
    operands = [_value(scope, each) for each in structure.operands]
    if isinstance(structure, Loop):
        test, body = structure.blocks
        return control.repeat(
            lambda *variables: _trace(flow, test, scope, variables)[0],
            lambda *variables: _trace(flow, body, scope, variables),
            operands,
        )
    if not isinstance(structure, Branch):
        return _trace(flow, structure.blocks[0], scope)
    known = tf.get_static_value(operands[0])
    if known is not None:
        return _trace(flow, structure.blocks[bool(known)], scope)
    if_false, if_true = structure.blocks
    if _only_asserts(structure):
        # Its Assert is on the predicate itself, and so needs no branch. Either side passes the predicate on.
        return _trace(flow, if_false, scope)
    return control.choose(operands[0], lambda: _trace(flow, if_false, scope), lambda: _trace(flow, if_true, scope))


def _only_asserts(branch: Branch) -> bool:
    """Whether it is the branch that `tf.Assert` makes, so that its message is put together only on failure."""
    if not all(each is not None and "AssertGuard" in each.op.name for each in branch.outputs):
        return False
    return all(each.dtype == tf.bool for each in branch.blocks[0].results)


def _restate(op: Operation, inputs: list[Value]) -> list[Value]:
    if op.type in COPIES:
        return inputs
    if op.type == "Assert":
        # The values that it would print are a caller's, and stay out of the message.
        words = [each for each in inputs[1:] if each.dtype == tf.string and each.op.type == "Const"]
        tf.raw_ops.Assert(condition=inputs[0], data=words or [""], name=op.name)
        return []
    is_complex = any(each.dtype == tf.complex64 for each in (*op.inputs, *op.outputs))
    lowering: Lowering | None = LOWERINGS.get(op.type, spectra.of_complex if is_complex else None)
    if lowering:
        with tf.name_scope(f"{op.name}/written_out"):
            made = lowering(op, *inputs)
        if made is not None:
            return made if isinstance(made, list) else [made]
    if not all(map(tf.is_tensor, inputs)):
        raise Unsupported(f"is not known to compute {op.type} of a list as TensorFlow does")
    return copy(op, inputs)
