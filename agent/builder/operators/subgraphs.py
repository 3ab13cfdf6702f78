"""Conforms the functions of a branch or a loop, each as a graph of its own, which hands its guards out as a result."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.framework.graph_to_function_def import graph_to_function_def

from agent.builder.graph import graphdef
from agent.builder.operators import bounds
from agent.builder.operators.bounds import ANYTHING, Bounds, holds_floats
from agent.builder.operators.dataflow import ancestors, original
from agent.builder.operators.site import Tensor, Unsupported
from agent.engines.layout import Guard
from model_contracts.release import digest

BRANCHING = ("If", "StatelessIf")
LOOPING = ("While", "StatelessWhile")
# By name.
Functions = dict[str, Any]


class Walked(Protocol):
    graph: Any
    outputs: list[Tensor]
    guards: list[Guard]

    def bounds(self, tensor: Tensor) -> Bounds: ...

    def verdicts(self) -> Tensor: ...

    def walk_function(self, graph: Any, given: Sequence[Bounds]) -> "Walked": ...


class Remade(NamedTuple):
    """A branch or a loop on the conformed functions."""

    # By the attribute that names each.
    functions: Mapping[str, str]
    guards: list[Guard]
    # Of the operation's own results.
    bounds: list[Bounds]


def called(op: Any) -> dict[str, str]:
    """The names of the functions that a branch or a loop calls, by attribute."""
    if op.type in BRANCHING:
        return {key: op.get_attr(key).name for key in ("then_branch", "else_branch")}
    if op.type in LOOPING:
        return {key: op.get_attr(key).name for key in ("cond", "body")}
    return {}


def inner_operators(op: Any, functions: Functions) -> set[str]:
    return {node.op for each in graphdef.functions_of(functions, [op.node_def]) for node in each.node_def}


def wrapped_assertion(op: Any, functions: Functions) -> Any:
    """`tf.Assert` puts the Assert on the false side of a branch that does nothing else. Returns that Assert."""
    if op.type not in BRANCHING:
        return None
    name = called(op)["else_branch"]
    if "AssertGuard" not in name:
        return None
    if inner_operators(op, functions) - {"Const", "Identity", "NoOp"} != {"Assert"}:
        return None
    return next(each for each in _load(functions[name], op.inputs[1:]).get_operations() if each.type == "Assert")


def conform_branch(outer: Walked, op: Any, functions: Functions) -> Remade:
    arguments = op.inputs[1:]
    given = [outer.bounds(each) for each in arguments]
    sides = {key: outer.walk_function(_load(functions[name], arguments), given) for key, name in called(op).items()}
    guards = [guard for side in sides.values() for guard in side.guards]
    names = {}
    for key, side in sides.items():
        with side.graph.as_default():
            # The guards of the side that is not taken hold.
            parts = [
                each.verdicts() if each is side else tf.ones([len(each.guards)], tf.bool) for each in sides.values()
            ]
            names[key] = _define(side, [], [tf.concat(parts, 0)] if guards else [], functions)
    results = zip(*([side.bounds(each) for each in side.outputs] for side in sides.values()), strict=True)
    return Remade(names, guards, [bounds.hull(each) for each in results])


def conform_loop(outer: Walked, op: Any, functions: Functions) -> Remade:
    shapes = op.get_attr("output_shapes") or [each.shape for each in op.outputs]
    specs = [tf.TensorSpec(shape, each.dtype) for shape, each in zip(shapes, op.inputs, strict=True)]
    given = [outer.bounds(each) for each in op.inputs]
    # The variables that change are taken to be of unknown size, and widened until one pass keeps them so.
    while True:
        graph = _load(functions[called(op)["body"]], specs)
        for place, (before, after) in enumerate(zip(graph.inputs, graph.outputs, strict=True)):
            if original(after) is not before:
                given[place] = bounds.hull([given[place], bounds.of_type(before.dtype)])
        body = outer.walk_function(graph, given)
        widened = [_widened(before, body.bounds(x), x) for before, x in zip(given, body.outputs, strict=True)]
        if widened == given:
            break
        given = widened
    test = outer.walk_function(_load(functions[called(op)["cond"]], specs), given)
    if test.guards:
        raise Unsupported(f"cannot check the condition of the loop {op.name}")
    names = {}
    for key, each in (("cond", test), ("body", body)):
        with each.graph.as_default():
            # One more variable: whether each guard has held at every step so far.
            so_far = [tf.compat.v1.placeholder(tf.bool, [len(body.guards)])] if body.guards else []
            names[key] = _define(each, so_far, [x & body.verdicts() for x in so_far if each is body], functions)
    return Remade(names, body.guards, given)


def call(op: Any, remade: Remade, functions: Functions) -> list[Tensor]:
    """Add it beside the old operation. If it has guards, their verdicts are its last result."""
    needed = graphdef.functions_of(functions, [tf.compat.v1.NodeDef(op=name) for name in remade.functions.values()])
    tf.import_graph_def(tf.compat.v1.GraphDef(library={"function": needed}))
    attributes = {key: copy.deepcopy(value) for key, value in op.node_def.attr.items()}
    inputs = list(op.inputs)
    for key, name in remade.functions.items():
        attributes[key].func.name = name
    shapes = attributes.setdefault("output_shapes", tf.compat.v1.AttrValue()).list.shape
    if not shapes:
        shapes.extend(each.shape.as_proto() for each in op.outputs)
    if count := len(remade.guards):
        attributes["T" if op.type in LOOPING else "Tout"].list.type.append(tf.bool.as_datatype_enum)
        shapes.append(tf.TensorShape([count]).as_proto())
        if op.type in LOOPING:
            inputs.append(tf.constant(np.ones(count, bool)))
    return list(op.graph.create_op(op.type, inputs, attrs=attributes).outputs)


def _load(function: Any, arguments: Sequence[Any]) -> Any:
    return function_def_to_graph(function, input_shapes=[each.shape for each in arguments])


def _define(walked: Walked, more_inputs: list[Tensor], more_outputs: list[Tensor], functions: Functions) -> str:
    graph = walked.graph
    outputs = [tf.identity(each) for each in (*walked.outputs, *more_outputs)]
    needed = ancestors((each.op for each in outputs), control=True)
    ops = [op for op in graph.get_operations() if op in needed]
    function = graph_to_function_def(graph, ops, [*graph.inputs, *more_inputs], outputs)
    # TensorFlow keeps functions by name for the whole process, so two that differ must not share one. Nor may two
    # loops, whose shapes LiteRT's converter would mix up.
    function.signature.name = graph.name
    name = f"{graphdef.OURS}_{digest(function.SerializeToString(deterministic=True))[:16]}"
    function.signature.name = name
    functions[name] = function
    return name


def _widened(before: Bounds, after: Bounds, tensor: Tensor) -> Bounds:
    if bounds.hull([before, after]) == before:
        return before
    general = bounds.of_type(tensor.dtype)
    return general if bounds.hull([general, before, after]) == general or not holds_floats(tensor) else ANYTHING
