"""Finds where data enters and answers leave a graph, and the constants that switch its training off.

A head is a part of the graph that uses a set of weights which no other part includes. Its answer is the tensor that
the loss was computed from, or the softmax of that, along with whatever the trainer went on to compute and to name.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from agent.builder.faults import listed
from agent.builder.graph import graphdef
from agent.builder.graph.graphdef import Node, node_name, tensor_name
from agent.builder.scaffold.flow import ANSWER_OPS, DataFlow, Shape
from agent.builder.scaffold.template import UNKNOWN_SHAPE, Template, TensorTable, unique
from model_contracts.errors import ContractError
from model_contracts.tensors import DTYPES, FREE, TensorSpec

_NOT_A_VALUE = re.compile(
    r"NoOp|Switch|Merge|Enter|Exit|NextIteration|LoopCond|TensorArray(Write|Scatter)|Split|Unpack"
)
_ANSWER_NAME = re.compile(r"out|pred|prob|score|final|result|detection|embedding|logit|^y(_?(hat|conv))?$", re.I)
# What TensorFlow calls a node that was given no name, where that is not the name of its operation.
_UNNAMED = re.compile(
    r"truediv|div|stack|convolution|conv2d_transpose|clip_by_value|xw_plus_b|tensordot|to_?(float|int\d+)|l2_normalize"
    r"|cond|add|leakyrelu",
    re.IGNORECASE,
)
_COUNT_NAME = re.compile("num|count|valid", re.IGNORECASE)
_TARGET_SCOPE = re.compile(r"(target|old)[^/]*/", re.IGNORECASE)
_EACH_PLACE = re.compile(
    r"(Bias)?Add(V2)?|Sub|Mul|RealDiv|(Leaky)?Relu6?|Elu|Tanh|Sigmoid|Maximum|Minimum|Abs|Identity|Cast|ConcatV2"
    r"|FusedBatchNorm.*|DepthToSpace|Switch|Merge"
)
_SAME_VALUES = ("Identity", "Reshape", "Squeeze", "StopGradient")
_RANKS = ("ArgMax", "ArgMin", "TopKV2")
_MOST_UNNAMED = 3
_SPARES = 12


def describe_graph(flow: DataFlow, template: Template) -> None:
    """Adds the graph's outputs, and the inputs and constants that those need."""
    outputs, spares = find_outputs(flow)
    for tensor in outputs:
        add_output(flow, template, tensor)
    if spares:
        template.outputs[0].to_confirm["node"] += f" Other candidates: {listed(spares[:4])}"
    template.spares = spares
    add_feeds(flow, template, outputs)


def add_output(flow: DataFlow, template: Template, tensor: str) -> None:
    name = unique(own_name(flow, flow.all_nodes[node_name(tensor)], "output"), template)
    end = TensorTable(name=name, spec=TensorSpec(name, flow.dtype(tensor), flow.shape(tensor)))
    end.set("node", tensor, "is this an answer that callers want?")
    template.outputs.append(end)


def own_name(flow: DataFlow, node: Node, fallback: str) -> str:
    """The trainer's name for a node, or else for the scope that it is in."""
    scope, _, last = node.name.rpartition("/")
    name = (
        _given_name(flow, node) or scope.rpartition("/")[2] or (last if node.op in (*ANSWER_OPS, *_RANKS) else fallback)
    )
    return re.sub(r"[^\w.-]", "_", name)


def is_named(node: Node) -> bool:
    name = re.sub(r"_\d+$", "", node.name.rpartition("/")[2])
    after_operation = len(name) > 2 and node.op.lower().startswith(name.replace("_", "").lower())
    return not (after_operation or _UNNAMED.fullmatch(name))


def _given_name(flow: DataFlow, node: Node) -> str:
    return node.name.rpartition("/")[2] if is_named(node) else flow.attributes.get(node.name, "")


def _is_named_as_answer(flow: DataFlow, node: Node) -> bool:
    name = _given_name(flow, node)
    return bool(_ANSWER_NAME.search(name)) and not re.search("dropout|correct", name, re.IGNORECASE)


def _is_side_answer(flow: DataFlow, node: Node) -> bool:
    """Whether it is wanted though it uses only some of the weights, as an embedding is, or the next state."""
    is_state = all(any("state" in name.lower() for name in names) for names in ([node.name], flow.sources))
    return node.op == "Softmax" or is_state or _is_named_as_answer(flow, node)


def find_outputs(flow: DataFlow) -> tuple[list[str], list[str]]:
    """The outputs of every head, and other tensors that the team's samples might have recorded."""
    groups = defaultdict[int, list[str]](list)
    for name in filter(flow.is_answer, flow.nodes):
        groups[flow.weights[name]].append(name)
    if not groups:
        raise ContractError("No node of the graph depends on an input. Write model.toml by hand, with graph.file.")
    widest = [bits for bits in groups if not any(bits != other and bits & other == bits for other in groups)]
    made = {name: index for index, name in enumerate(flow.all_nodes)}
    widest.sort(key=lambda bits: (-bits.bit_count(), made[groups[bits][0]]))
    heads = [_Head(flow, groups[bits], made) for bits in widest]
    heads = _without_copies(flow, heads, made)
    outputs = [name for head in heads for name in head.answers()]
    data = frozenset[str]().union(*(flow.data[name] for name in outputs))
    explained = frozenset[str]().union(*(head.labels for head in heads))
    is_frozen = flow.is_frozen and not flow.trains
    for bits in (bits for bits in groups if bits and bits not in widest):
        inner = _Head(flow, groups[bits], made)
        if inner.labels - explained:
            # It feeds another head, but was trained on labels of its own.
            outputs += inner.answers()
        else:
            ends = [flow.nodes[name] for name in inner.unused if flow.data[name] <= data]
            outputs += [end.name for end in ends if is_frozen or _is_side_answer(flow, end)]
    outputs += _counts(flow, data)
    spares = [name for head in heads for name in head.members[::-1][:_SPARES] if _has_value(flow, name)]
    tensors = [tensor for name in dict.fromkeys(outputs) for tensor in _tensors(flow.nodes[name])]
    return tensors, [name for name in spares if name not in outputs and flow.data[name] <= data]


def _counts(flow: DataFlow, data: frozenset[str]) -> list[str]:
    """A detector's `num_detections` is only the length of a tensor, so no data flows into it."""
    after = flow.descendants(name for name, node in flow.nodes.items() if node.op.startswith("NonMaxSuppression"))
    ends = [
        node for name, node in flow.nodes.items() if name in after and not (flow.data[name] or flow.consumers[name])
    ]
    named = [end.name for end in ends if _COUNT_NAME.search(_given_name(flow, end)) and _has_value(flow, end.name)]
    return [name for name in named if all(flow.data[each] <= data for each in flow.ancestors([name]))]


def _without_copies(flow: DataFlow, heads: list["_Head"], made: dict[str, int]) -> list["_Head"]:
    """A Q-network keeps an older copy of itself, and a notebook keeps one for each time that its cell was run."""
    heads = [head for head in heads if not _TARGET_SCOPE.match(head.members[0])] or heads

    def sizes(head: _Head) -> list[Shape]:
        inner = flow.ancestors(head.members[:1])
        return [flow.shape(name) for name in flow.layers if name in inner]

    def replaces(later: _Head, earlier: _Head) -> bool:
        last, first = later.members[0], earlier.members[0]
        if made[last] <= made[first] or flow.weights[last] & flow.weights[first]:
            return False
        if flow.data[last] == flow.data[first]:
            # Two networks on one input are two heads, unless they learn the same thing in the same way.
            return bool(later.labels) and later.labels >= earlier.labels and sizes(later) == sizes(earlier)
        return sizes(later) == sizes(earlier)

    return [head for head in heads if not any(replaces(other, head) for other in heads)]


def _tensors(node: Node) -> list[str]:
    return [node.name, f"{node.name}:1"] if node.op == "TopKV2" else [node.name]


def _has_value(flow: DataFlow, name: str) -> bool:
    """Whether it can be fetched: the tensors inside a branch or a loop cannot."""
    inside = re.search(r"(^|/)(while|cond)(_\d+)?/", name) and flow.nodes[name].op not in ("Merge", "Exit")
    return flow.dtype(name) in DTYPES and not inside and not _NOT_A_VALUE.match(flow.nodes[name].op)


class _Head:
    """Nodes that use the same weights. Of several copies, as for training and testing, it holds the best to serve."""

    def __init__(self, flow: DataFlow, group: list[str], made: dict[str, int]) -> None:
        self._flow = flow
        self.members = max(self._copies(group), key=lambda copy: self._fitness(copy, made))
        # Those that a loss reads.
        self._feeds = [name for name in self.members if flow.is_float(name) and self._losses(name)]
        self.labels = frozenset(
            label for name in self._feeds for node in self._losses(name) for label in flow.data[node.name] & flow.labels
        )
        self.unused = [name for name in self.members if self._is_unused(name)]

    def _copies(self, group: list[str]) -> list[list[str]]:
        flow = self._flow
        rest = set(group)

        def neighbours(name: str) -> set[str]:
            return rest & {*flow.operands(flow.nodes[name]), *(node.name for node in flow.consumers[name])}

        copies = []
        for first in group:
            if first in rest:
                joined = graphdef.reachable([first], neighbours)
                rest -= joined
                copies.append([name for name in group if name in joined])
        return copies

    def _fitness(self, copy: list[str], made: dict[str, int]) -> tuple[bool, bool, bool, int]:
        flow = self._flow
        is_fed = all(flow.nodes[node_name(each)].op.startswith("Placeholder") for each in flow.data[copy[-1]])
        is_named = any(_is_named_as_answer(flow, flow.nodes[name]) for name in copy)
        return copy[-1] not in flow.noisy, is_fed, is_named, -made[copy[0]]

    def _losses(self, name: str) -> list[Node]:
        flow = self._flow
        return [node for node in flow.consumers[name] if node.name in flow.losses and flow.is_float(node.name)]

    def _is_unused(self, name: str) -> bool:
        """Whether it was computed for its own sake."""
        flow = self._flow
        if name in self._feeds or any(flow.is_answer(node.name) for node in flow.consumers[name]):
            return False
        node = flow.nodes[name]
        is_meant = bool(_given_name(flow, node)) or node.op in ANSWER_OPS
        return _has_value(flow, name) and (is_meant or name not in flow.logged)

    def answers(self) -> list[str]:
        flow = self._flow
        named = [name for name in self.unused if _given_name(flow, flow.nodes[name])]
        floats = [name for name in self.unused if flow.is_float(name) and flow.nodes[name].op not in _RANKS]
        ranked = [flow.operands(node)[0] for node in map(self._origin, self.unused) if node.op in _RANKS]
        if self._feeds:
            first = self._as_named(self._as_probabilities(self._trained()))
            # An unnamed argmax is there for the accuracy, but what it ranks may be a hand-made softmax.
            earlier = flow.ancestors([first])
            unnamed = [name for name in (*floats, *ranked) if name not in earlier and name not in named]
            rest = [*named, *unnamed[:_MOST_UNNAMED]]
            return [first, *(name for name in rest if self._origin(name) != self._origin(first))]
        # A mask's classes are far smaller than its scores, so those are not added.
        scores = [name for name in ranked if len(flow.shape(name) or ()) < 3]
        others = [name for name in self.unused if name not in floats and (name in named or not flow.trains)]
        return [*(floats or scores or ([] if others else ranked)), *others] or self.members[-1:]

    def _trained(self) -> str:
        """The last node that all the losses were computed from, without the steps that only prepare it for them."""
        flow = self._flow
        shared = set(self.members).intersection(*(flow.ancestors([name]) for name in self._feeds))
        name = next((each for each in reversed(self.members) if each in shared), self._feeds[-1])
        readers = {node.op for node in flow.consumers[name]}
        while not is_named(flow.nodes[name]) and self._prepares_loss(flow.nodes[name], readers):
            inner = [each for each in flow.operands(flow.nodes[name]) if each in self.members]
            if len(inner) != 1:
                break
            name = inner[0]
        return name

    def _prepares_loss(self, node: Node, readers: set[str]) -> bool:
        flow = self._flow
        if node.op == "Reshape" and any("CrossEntropy" in op for op in readers):
            return True
        if node.op == "Reshape":
            before, after = (flow.shape(tensor) for tensor in (node.input[0], node.name))
            return before is not None and after is not None and _long_axes(after) < _long_axes(before)
        if node.op in ("Add", "AddV2", "Minimum", "Maximum"):
            # Keeps a logarithm finite, unless it adds a bias.
            is_learnt = any(flow.weights[name] for name in flow.operands(node) if not flow.data[name])
            return "Log" in readers and not is_learnt
        if node.op == "Sub":
            return not flow.labels and bool(readers & {"Square", "Abs", "Pow", "L2Loss"})
        return node.op in ("Pad", "ConcatV2", "Transpose") and any(re.search("Conv|CTC", op) for op in readers)

    def _origin(self, name: str) -> Node:
        node = self._flow.nodes[name]
        while node.op in _SAME_VALUES and node_name(node.input[0]) in self.members:
            node = self._flow.nodes[node_name(node.input[0])]
        return node

    def _as_probabilities(self, name: str) -> str:
        for node in (self._flow.nodes[each] for each in self.members):
            if node.op in ANSWER_OPS and self._origin(node_name(node.input[0])) == self._origin(name):
                # TensorFlow flattens a mask for its softmax, and then restores the shape.
                restored = (each.name for each in self._flow.consumers[node.name] if each.op == "Reshape")
                kept = [each for each in restored if each in self.members and each not in self._feeds]
                return str([*kept, node.name][0])
        return name

    def _as_named(self, name: str) -> str:
        alike = [each for each in self.members if self._origin(each) == self._origin(name)]
        return next((each for each in reversed(alike) if _given_name(self._flow, self._flow.nodes[each])), name)


def _long_axes(shape: tuple[int, ...]) -> int:
    return sum(size != 1 for size in shape[1:])


def add_feeds(flow: DataFlow, template: Template, outputs: Iterable[str], passed: Iterable[str] = ()) -> None:
    """The inputs and constants that `outputs` need. The tensors in `passed` are inputs already."""
    inner = graphdef.ancestors(flow.all_nodes, outputs, flow.sources)
    used = {tensor_name(each) for name in inner for each in flow.all_nodes[name].input}
    for tensor in flow.sources:
        if tensor in used and tensor not in passed:
            template.inputs.append(_input(flow, tensor, template, any_size=_takes_any_size(flow, inner)))
    constants = dict[str, Any]()
    unknown = []
    for node in flow.graph.node:
        if node.name in inner and node.op.startswith("Placeholder") and flow.is_setting(node):
            value = _serving_value(flow, node)
            if value is None and node.op != "PlaceholderWithDefault":
                unknown.append(node.name)
                value = 1.0 if flow.is_float(node.name) else 1
            if value is not None:
                constants[node.name] = value
        elif node.name in inner and _is_stored_switch(flow, node):
            constants[node.name] = _serving_value(flow, node)
    advice = f"nothing says what {listed(unknown)} should be in use" if unknown else "the values for use, not training?"
    template.graph.set("constants", constants, advice)


def _is_stored_switch(flow: DataFlow, node: Node) -> bool:
    """TFLearn, for one, keeps its training mode in a variable, which is saved as true."""
    if node.op not in ("Variable", "VariableV2", "Const") or flow.shape(node.name) != ():
        return False
    if flow.dtype(node.name) == "bool":
        return bool(re.search("train|phase", node.name.rpartition("/")[2], re.IGNORECASE))
    return node.op != "Const" and flow.dropout_off(node.name) is not None


def _serving_value(flow: DataFlow, node: Node) -> bool | float | None:
    name = node.name.rpartition("/")[2].lower()
    if flow.dtype(node.name) == "bool":
        is_free_choice = node.op == "PlaceholderWithDefault" and not re.search("train|phase|test|drop", name)
        return None if is_free_choice else bool(re.search("test|tst|infer|eval", name))
    off = flow.dropout_off(node.name)
    if off is None and flow.is_float(node.name) and re.search("keep|drop", name):
        return 1.0 if "keep" in name else 0.0
    return off


def fixed_dropout(flow: DataFlow) -> dict[str, float]:
    """Values that turn off the dropout whose rate was written into the graph."""
    found = {}
    for name, node in flow.nodes.items():
        off = flow.dropout_off(name) if node.op == "Const" and flow.is_float(name) else None
        if off is not None and graphdef.constant_shape(node) == () and graphdef.constant_value(node) != off:
            found[name] = off
            # Where the rate was a plain number, the scale that makes up for it is a constant of its own.
            scope = re.match(r"(.*dropout(_\d+)?)/", name)
            if scope and f"{scope[1]}/Const" in flow.nodes:
                found[f"{scope[1]}/Const"] = 1.0
    return found


def _input(flow: DataFlow, tensor: str, template: Template, any_size: bool) -> TensorTable:
    node = flow.nodes[node_name(tensor)]
    is_fed = node.op.startswith("Placeholder") or node.op == "Const"
    shape = flow.shape(tensor)
    # A name that the trainer gave the batch reads better than that of the queue.
    copies = (each for each in flow.consumers[node.name] if each.op in ("Identity", "Reshape") and is_named(each))
    same = (each for each in copies if (flow.shape(each.name) or ())[1:] == (shape or ())[1:])
    named = node if is_fed else next((each for each in same if tensor_name(each.input[0]) == tensor), None)
    if shape is None:
        shape = _shape_from_use(flow, node.name)
    if shape and _has_batch(flow, node, shape):
        shape = (FREE, FREE, FREE, shape[3]) if any_size and len(shape) == 4 else (FREE, *shape[1:])
    name = unique((named and _given_name(flow, named) and own_name(flow, named, "")) or "input", template)
    end = TensorTable(name=name, spec=TensorSpec(name, flow.dtype(tensor), shape))
    cut = None if is_fed else "the training input is cut off here; callers send what it gave"
    end.set("node", named.name if named else tensor, cut)
    end.set("dtype", end.spec.dtype or "float32", None if end.spec.dtype else "a guess")
    if shape is None:
        end.set("shape", [FREE], UNKNOWN_SHAPE)
    else:
        end.set("shape", shape, None if flow.shape(tensor) is not None else "judging by how the graph uses it")
    return end


def _takes_any_size(flow: DataFlow, needed: set[str]) -> bool:
    """Whether it works on each place of a picture alike, as networks that were trained on small patches do."""
    for node in (node for name, node in flow.nodes.items() if name in needed and flow.data[name]):
        others = [flow.shape(each) for each in graphdef.operands(node) if not flow.data_of(each)]
        if node.op == "Conv2D":
            is_local = set(node.attr["strides"].list.i) == {1} and node.attr["data_format"].s != b"NCHW"
        else:
            is_local = bool(_EACH_PLACE.fullmatch(node.op)) and all(
                each is not None and len(each) < 2 for each in others
            )
        if not is_local or len(flow.shape(node.name) or ()) != 4:
            return False
    return any(flow.nodes[name].op == "Conv2D" for name in flow.layers if name in needed)


def _has_batch(flow: DataFlow, node: Node, shape: tuple[int, ...]) -> bool:
    """Whether its first axis is the batch: not for one picture, a sequence with time first, or a pair of sizes."""
    is_picture = len(shape) == 3 and shape[-1] in (1, 3) and min(shape[:2]) > 4
    if is_picture and any(flow.nodes[name].op == "ExpandDims" for name in _first_uses(flow, node.name)):
        return False
    if len(shape) == 1:
        return all(other[0] == shape[0] for other in map(flow.shape, flow.sources) if other)
    return not (len(shape) == 3 and shape[1] == FREE and shape[0] > 4 and node.op.startswith("Placeholder"))


def _first_uses(flow: DataFlow, name: str) -> list[str]:
    """The first nodes that do more to a tensor than arithmetic on each element."""
    plain = ("Identity", "Cast", "Sub", "Add", "AddV2", "Mul", "RealDiv", "Div")
    near = graphdef.reachable([name], lambda each: (node.name for node in flow.consumers[each] if node.op in plain))
    return [node.name for each in sorted(near) for node in flow.consumers[each] if node.name not in near]


def _shape_from_use(flow: DataFlow, name: str) -> Shape:
    for node in (flow.nodes[each] for each in _first_uses(flow, name)):
        result = flow.shape(node.name)
        kernel = flow.shape(node.input[1]) if len(node.input) > 1 else None
        if node.op == "Reshape" and result and FREE not in result[1:]:
            return result if len(result) == 4 else (FREE, math.prod(result[1:]))
        if "MatMul" in node.op and kernel:
            return (FREE, kernel[0])
        if node.op == "Conv2D" and kernel:
            return (FREE, FREE, FREE, kernel[2])
    return () if flow.dtype(name) == "string" and any("Decode" in each.op for each in flow.consumers[name]) else None
