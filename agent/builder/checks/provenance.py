"""Follows an output of a TensorFlow graph back through the operators that only move its values about."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from agent.builder.checks.subject import Provenance
from agent.builder.graph import graphdef

_COPIES = ("Identity", "Cast", "StopGradient", "EnsureShape", "Squeeze", "StridedSlice", "Slice")
_GATHERS = ("Gather", "GatherV2", "GatherNd", "ResourceGather")
_KEEPING_VALUES = (*_COPIES, *_GATHERS, "Reshape", "ExpandDims", "Pad", "PadV2", "Transpose", "Pack", "ConcatV2")
_ARITHMETIC = ("Add", "AddV2", "Sub", "Mul", "RealDiv", "FloorDiv", "FloorMod", "Maximum", "Minimum")
_KEEPING_ROWS = (*_COPIES, "MatMul", "BiasAdd", "Softmax", "Sigmoid", "Relu", "Exp", "ArgMax", "ArgMin", "Max")
# Operators that choose classes, and which of their outputs holds the numbers.
_CHOOSERS = {("ArgMax", 0), ("ArgMin", 0), ("TopKV2", 1), ("CombinedNonMaxSuppression", 2), ("Bucketize", 0)}
_MARKERS = ("OneHot", "Greater", "GreaterEqual", "Less", "LessEqual", "Equal")
_SELECTORS = re.compile("Where|NonMaxSuppression.*")
# The outputs of the operators above that come after the first, as a function's body names them.
_LATER_OUTPUTS = {"indices": 1, "nmsed_scores": 1, "nmsed_classes": 2, "valid_detections": 3}


def provenance_of(graph: graphdef.GraphDef, tensor: str) -> Provenance:
    source = _Body(graphdef.by_name(graph), graphdef.library(graph)).source_of(tensor)
    origins = _origins(source, _gives_values)
    computed = [each for each in origins if each.op != "Const"]
    return Provenance(
        is_chosen=bool(computed) and all((each.op, each.index) in _CHOOSERS for each in computed),
        is_marks=all(each.op in _MARKERS for each in origins),
        is_selection=any(_SELECTORS.fullmatch(each.op) for each in _origins(source, _gives_rows)),
    )


@dataclass(frozen=True, eq=False)
class _Body:
    """The graph, or one call of a function in it."""

    nodes: Mapping[str, graphdef.Node]
    library: Mapping[str, graphdef.Node]
    arguments: Mapping[str, str] = field(default_factory=dict)
    caller: "_Body | None" = None
    calls: dict[str, "_Body"] = field(default_factory=dict)

    def source_of(self, tensor: str) -> "_Producer":
        """The operator that computes it, whatever calls lie between."""
        if self.caller and tensor in self.arguments:
            return self.caller.source_of(self.arguments[tensor])
        # "node:1" in a graph; "node:output:1" in a function.
        name, *place = tensor.split(":")
        node = self.nodes[name]
        index = int(place[-1]) + _LATER_OUTPUTS.get(place[0], 0) if place else 0
        if node.op == "IdentityN":
            return self.source_of(node.input[index])
        function = self.library.get(node.attr["f"].func.name if node.op in graphdef.CALL_OPS else node.op)
        if function is None:
            return _Producer(self, name, index)
        if name not in self.calls:
            nodes = {each.name: each for each in function.node_def}
            arguments = dict(zip((each.name for each in function.signature.input_arg), node.input, strict=False))
            self.calls[name] = _Body(nodes, self.library, arguments, self)
        return self.calls[name].source_of(function.ret[function.signature.output_arg[index].name])


@dataclass(frozen=True)
class _Producer:
    """One output of a node."""

    body: _Body
    name: str
    index: int

    @property
    def node(self) -> graphdef.Node:
        return self.body.nodes[self.name]

    @property
    def op(self) -> str:
        return str(self.node.op)

    @property
    def inputs(self) -> list["_Producer"]:
        return [self.body.source_of(tensor) for tensor in graphdef.operands(self.node)]

    def is_constant(self, value: int) -> bool:
        return self.op == "Const" and bool(np.all(graphdef.constant_value(self.node) == value))


def _origins(start: _Producer, step: Callable[[_Producer], Sequence[_Producer]]) -> list[_Producer]:
    """Follows `step` back from `start`, to the nodes where it leads no further."""
    return [source for source in graphdef.reachable([start], step) if not step(source)]


def _gives_values(source: _Producer) -> Sequence[_Producer]:
    """The inputs whose values it passes on. A detector may add 1 to them, or put -1 in the place of some."""
    if source.op in ("Pack", "ConcatV2", "Add", "AddV2", "Sub"):
        return source.inputs
    if source.op in ("Select", "SelectV2"):
        return source.inputs[1:]
    return source.inputs[:1] if source.op in _KEEPING_VALUES else ()


def _gives_rows(source: _Producer) -> Sequence[_Producer]:
    """The inputs that decide the length of its first axis."""
    if source.op in _ARITHMETIC:
        return source.inputs
    if source.op in _GATHERS:
        _, indices, *axis = source.inputs
        return [indices] if all(each.is_constant(0) for each in axis) else ()
    if source.op == "Reshape":
        values, shape = source.inputs
        return [values] if shape.op == "Const" else ()
    return source.inputs[:1] if source.op in _KEEPING_ROWS else ()
