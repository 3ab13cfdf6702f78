"""Takes state out of a graph's variables: each becomes an input, and its value after the last write an output.

Every read of such a variable is replaced by the value of the latest write among the read's ancestors, or by the input
if there is none. TensorFlow 2 orders reads and writes by control inputs, so that is the value it would have seen.
Calls, branches and loops get a copy of their function that takes the value in place of the handle, and gives it back.

A TensorFlow 1 graph may leave the order open. So nothing here is trusted: the network keeps the graph as it was, and
the probes hold the two to the same answers over a sequence.
"""

import copy
import graphlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from msgspec.structs import replace

from agent.builder.graph import graphdef
from agent.builder.graph.graphdef import OURS, GraphDef, Node
from agent.builder.graph.network import Network
from agent.engines.layout import Route
from model_contracts.tensors import DTYPES, STRING, Signature, State, TensorSpec

# For each write, without "Resource" or "VariableOp" in its name: the operator that gives the new value.
_PURE = {
    "Assign": "Identity",
    "AssignAdd": "AddV2",
    "AssignSub": "Sub",
    "StridedSliceAssign": "TensorStridedSliceUpdate",
    "ScatterNdUpdate": "TensorScatterUpdate",
    "ScatterNdAdd": "TensorScatterAdd",
    "ScatterNdSub": "TensorScatterSub",
    "ScatterUpdate": "TensorScatterUpdate",
    "ScatterAdd": "TensorScatterAdd",
    "ScatterSub": "TensorScatterSub",
}
_KEPT_ATTRIBUTES = ("Index", "Tindices", "begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
_FUNCTION_ATTRIBUTES = ("f", "then_branch", "else_branch", "branches", "cond", "body")


@dataclass
class LiftedNetwork(Network):
    # With its state still in variables.
    original: Network


class Unliftable(Exception):
    """Completes "It cannot be taken out of the graph, because ..."."""


def lift(network: Network, name: str, variables: Collection[str]) -> tuple[LiftedNetwork, list[str]]:
    """The network with these variables as state of one signature, and those of them that do not start at zero."""
    graph = copy.deepcopy(network.graph)
    nodes = graphdef.by_name(graph)
    signature = next(each for each in network.signatures if each.name == name)
    route = network.plan.routes[name]
    body = [nodes[each] for each in sorted(graphdef.ancestors(nodes, route.outputs.values(), route.inputs.values()))]
    ends = _Ends(graph, signature, route)
    sources = {nodes[f"{source}/fill"].input[0]: source for source in network.readers}
    kinds = {variable: _kind_of(nodes[variable]) for variable in sorted(variables)}
    if not kinds.keys() <= sources.keys():
        raise Unliftable("the checkpoint has no value for it to start from")

    states = {}
    first = {}
    saved = []
    for variable, kind in kinds.items():
        value = network.values[sources[variable]]
        states[variable], first[variable] = ends.add_input(kind, value.shape)
        if value.any():
            saved.append(variable)
    if saved:
        # Every state starts at zero. So one more says whether the stream has begun, and the variables give the rest.
        flag, has_begun = ends.add_input(_Kind(tf.bool, tf.TensorShape(())), ())
        graphdef.make_constant(graph.node.add(name=f"{flag.input}/true"), True, tf.bool)
        ends.add_output(flag, f"{flag.input}/true")
        for variable in saved:
            choices = [has_begun, first[variable], network.readers[sources[variable]]]
            select = f"{states[variable].input}/or_saved"
            first[variable] = graphdef.add_node(graph, select, "SelectV2", choices, T=kinds[variable].dtype).name

    handles = {f"{variable}:0": variable for variable in kinds}
    last = _Lifter(graph, kinds, graph.node, in_function=False).run(body, handles, first)
    for variable, state in states.items():
        ends.add_output(state, last[variable])

    lifted = LiftedNetwork(
        **{field.name: getattr(network, field.name) for field in fields(Network)},
        original=network.original if isinstance(network, LiftedNetwork) else network,
    )
    lifted.graph = graph
    lifted.signatures = [ends.signature if each.name == name else each for each in network.signatures]
    lifted.plan = replace(network.plan, routes=network.plan.routes | {name: ends.route})
    return lifted, saved


class _Kind(NamedTuple):
    dtype: Any
    shape: Any


def _kind_of(variable: Node) -> _Kind:
    dtype = tf.as_dtype(variable.attr["dtype"].type)
    if dtype.name not in DTYPES or dtype.name == STRING:
        raise Unliftable(f"a state cannot be {dtype.name}")
    return _Kind(dtype, tf.TensorShape(variable.attr["shape"].shape))


class _Ends:
    """Adds state to a signature and to its route."""

    def __init__(self, graph: GraphDef, signature: Signature, route: Route) -> None:
        self._graph = graph
        self.signature = signature
        self.route = route

    def add_input(self, kind: _Kind, starting_shape: tuple[int, ...]) -> tuple[State, str]:
        """The state, and the tensor that takes it."""
        signature = self.signature
        name = f"{OURS}_state_{len(signature.state)}"
        state = State(name, f"{name}_next", shape=starting_shape, dtype=kind.dtype.name)
        spec = TensorSpec(name, kind.dtype.name, graphdef.sizes(kind.shape.as_proto()))
        graphdef.add_node(self._graph, name, "Placeholder", dtype=kind.dtype, shape=kind.shape)
        self.signature = replace(signature, inputs=(*signature.inputs, spec), state=(*signature.state, state))
        self.route = replace(self.route, inputs=self.route.inputs | {name: f"{name}:0"})
        return state, f"{name}:0"

    def add_output(self, state: State, tensor: str) -> None:
        name = str(state.output)
        spec = next(spec for spec in self.signature.inputs if spec.name == state.input)
        graphdef.add_node(self._graph, name, "Identity", [tensor], T=tf.as_dtype(spec.dtype))
        self.signature = replace(self.signature, outputs=(*self.signature.outputs, replace(spec, name=name)))
        self.route = replace(self.route, outputs=self.route.outputs | {name: f"{name}:0"})


class _Value(NamedTuple):
    """What a variable holds after so many writes."""

    writes: int
    tensor: str


class _Lifter:
    """Rewrites the nodes of the graph, or of one function, in place."""

    def __init__(self, graph: GraphDef, kinds: Mapping[str, _Kind], home: Any, *, in_function: bool) -> None:
        """`home` is the list to which new nodes are added."""
        self._graph = graph
        self._kinds = kinds
        self._home = home
        self._in_function = in_function
        # The variable that each tensor is a handle or a reference to.
        self._handles: dict[str, str] = {}
        self._last: dict[str, _Value] = {}
        # In a function, a tensor's name depends on its operator.
        self.renamed: dict[str, str] = {}

    def run(self, body: Iterable[Node], handles: Mapping[str, str], first: Mapping[str, str]) -> dict[str, str]:
        """Given the tensor that holds each variable's value at the start, returns the one that does at the end."""
        self._handles = dict(handles)
        start = {variable: _Value(0, tensor) for variable, tensor in first.items()}
        self._last = dict(start)
        nodes = {node.name: node for node in body}
        sources = {
            # Those of a TensorFlow 1 loop come round again.
            name: [] if node.op.endswith("NextIteration") else sorted({*map(graphdef.node_name, node.input)} & {*nodes})
            for name, node in nodes.items()
        }
        after: dict[str, dict[str, _Value]] = {}
        for name in graphlib.TopologicalSorter(sources).static_order():
            seen = {each: max([start[each], *(after[source][each] for source in sources[name])]) for each in start}
            self._rewrite(nodes[name], seen)
            after[name] = seen
        return {variable: value.tensor for variable, value in self._last.items()}

    def variable_of(self, tensor: str) -> str | None:
        return self._handles.get(tensor if self._in_function else graphdef.tensor_name(tensor))

    def _output(self, node: Node, index: int = 0) -> str:
        if not self._in_function:
            return f"{node.name}:{index}"
        return f"{node.name}:{'z' if node.op in ('AddV2', 'Sub') else 'output'}:{index}"

    def _rewrite(self, node: Node, seen: dict[str, _Value]) -> None:
        """`seen` is what the variables hold before this node, and is changed to what they hold after it."""
        given = {at: variable for at, tensor in enumerate(node.input) if (variable := self.variable_of(tensor))}
        for at, tensor in enumerate(node.input):
            node.input[at] = seen[given[at]].tensor if at in given else self.renamed.get(tensor, tensor)
        if not given:
            return
        variable = next(iter(given.values()))
        dtype = self._kinds[variable].dtype
        write = node.op.removeprefix("Resource").removesuffix("VariableOp")
        is_reference = not self._in_function and "T" in node.attr and node.attr["T"].type != tf.resource
        if any(key in node.attr for key in _FUNCTION_ATTRIBUTES):
            self._rewrite_call(node, given, seen)
        elif write in _PURE and 0 in given:
            self._rewrite_write(node, write, dtype)
            self._note_write(given[0], self._output(node), seen)
            if is_reference:
                self._handles[self._output(node)] = given[0]
        elif node.op == "ReadVariableOp":
            graphdef.rewrite(node, "Identity", node.input, T=dtype)
            self.renamed[f"{node.name}:value:0"] = self._output(node)
        elif node.op == "ResourceGather":
            self._rewrite_gather(node, dtype)
        elif node.op == "VariableShape":
            graphdef.rewrite(node, "Shape", node.input, T=dtype, out_type=tf.as_dtype(node.attr["out_type"].type))
        elif node.op == "Identity":
            # A TensorFlow 1 variable's own `read` shares its memory, and so shows later writes.
            if not is_reference or node.name == f"{variable}/read":
                self._handles[self._output(node)] = variable
            graphdef.rewrite(node, "Identity", node.input, T=dtype)
        elif self._graph_holds_handle(variable) or node.op.startswith(("Ref", "Scatter", "Apply", "Sparse", "CountUp")):
            place = "inside a TensorFlow 1 cond or loop" if node.op.endswith(("Switch", "Enter")) else f"by {node.op}"
            raise Unliftable(f"it is used {place} ({node.name!r})")

    def _graph_holds_handle(self, variable: str) -> bool:
        """Any operator can read a TensorFlow 1 reference, but only those above are known to take a handle."""
        return any(node.name == variable and node.op == "VarHandleOp" for node in self._graph.node)

    def _note_write(self, variable: str, tensor: str, seen: dict[str, _Value]) -> None:
        if seen[variable] != self._last[variable]:
            raise Unliftable("two writes to it have no fixed order")
        seen[variable] = self._last[variable] = _Value(seen[variable].writes + 1, tensor)

    def _rewrite_write(self, node: Node, write: str, dtype: Any) -> None:
        inputs = list(node.input)
        kept = {key: copy.deepcopy(node.attr[key]) for key in _KEPT_ATTRIBUTES if key in node.attr}
        if write == "Assign":
            del inputs[0]
        elif write.startswith("Scatter") and "Nd" not in write:
            places = self._home.add(name=f"{node.name}/{OURS}_places")
            index_type = tf.as_dtype(node.attr["Tindices"].type)
            graphdef.rewrite(places, "ExpandDims", [inputs[1], self._constant(node, -1)], T=index_type, Tdim=tf.int32)
            inputs[1] = self._output(places)
        graphdef.rewrite(node, _PURE[write], inputs, T=dtype)
        for key, value in kept.items():
            node.attr[key].CopyFrom(value)

    def _rewrite_gather(self, node: Node, dtype: Any) -> None:
        batch_dims = node.attr["batch_dims"].i
        inputs = [*node.input[:2], self._constant(node, batch_dims), *node.input[2:]]
        index_type = tf.as_dtype(node.attr["Tindices"].type)
        graphdef.rewrite(node, "GatherV2", inputs, Tparams=dtype, Tindices=index_type, Taxis=tf.int32)
        node.attr["batch_dims"].i = batch_dims

    def _constant(self, user: Node, axis: int) -> str:
        node = self._home.add(name=f"{user.name}/{OURS}_axis")
        graphdef.make_constant(node, np.int32(axis), tf.int32)
        return self._output(node)

    def _rewrite_call(self, node: Node, given: Mapping[int, str], seen: dict[str, _Value]) -> None:
        is_loop = node.op.endswith("While")
        if not node.op.endswith(("While", "If", "Case", "PartitionedCall")):
            raise Unliftable(f"it is used by {node.op} ({node.name!r})")
        types = node.attr["T" if is_loop else "Tin"].list.type
        # A branch's first operand chooses, and is no argument.
        skipped = len(graphdef.operands(node)) - len(types)
        arguments = {at - skipped: variable for at, variable in given.items()}
        for at, variable in arguments.items():
            types[at] = self._kinds[variable].dtype.as_datatype_enum
        for key in ("_read_only_resource_inputs", "_output_shapes"):
            node.attr.pop(key, None)

        copies = {}
        for key, reference in functions_called(node):
            function, last = self._copy_function(reference.name, arguments, is_body=key == "body")
            reference.name = function.signature.name
            copies[function.signature.name] = function, last
            if key == "cond" and any(tensor not in _argument_names(function) for tensor in last.values()):
                raise Unliftable(f"a loop's condition writes to it ({node.name!r})")
        written = sorted(
            {each for function, last in copies.values() for each in last if last[each] not in _argument_names(function)}
        )

        shapes = node.attr["output_shapes"].list.shape if "output_shapes" in node.attr else []
        if is_loop:
            places = {variable: at for at, variable in arguments.items()}
            for at, variable in arguments.items():
                self._handles[self._output(node, at)] = variable
                if shapes:
                    shapes[at].CopyFrom(self._kinds[variable].shape.as_proto())
        else:
            places = {}
            for variable in written:
                dtype, shape = self._kinds[variable]
                places[variable] = len(node.attr["Tout"].list.type)
                node.attr["Tout"].list.type.append(dtype.as_datatype_enum)
                if shapes:
                    shapes.append(shape.as_proto())
                for function, last in copies.values():
                    name = f"{OURS}_result_{places[variable]}"
                    function.signature.output_arg.add(name=name, type=dtype.as_datatype_enum)
                    function.ret[name] = last[variable]
        for variable in written:
            self._note_write(variable, self._output(node, places[variable]), seen)

    def _copy_function(self, name: str, arguments: Mapping[int, str], *, is_body: bool) -> tuple[Any, dict[str, str]]:
        """A copy that takes values at these places, and the tensor in it that holds each variable's last value."""
        library = self._graph.library.function
        source = graphdef.library(self._graph)[name]
        function = library.add()
        function.CopyFrom(source)
        function.signature.name = f"{name}_{OURS}_{len(library)}"
        function.attr.pop("api_implements", None)
        handles = {}
        for at, variable in arguments.items():
            dtype, shape = self._kinds[variable]
            _retype(function.signature.input_arg[at], dtype)
            handles[function.signature.input_arg[at].name] = variable
            function.arg_attr.pop(at, None)
            function.resource_arg_unique_id.pop(at, None)
            if "_input_shapes" in function.attr and function.attr["_input_shapes"].list.shape:
                function.attr["_input_shapes"].list.shape[at].CopyFrom(shape.as_proto())

        lifter = _Lifter(self._graph, self._kinds, function.node_def, in_function=True)
        first = {variable: argument for argument, variable in handles.items()}
        last = lifter.run(list(function.node_def), handles, first)
        for result in function.signature.output_arg:
            tensor = function.ret[result.name]
            returned = lifter.variable_of(tensor)
            if returned is None:
                function.ret[result.name] = lifter.renamed.get(tensor, tensor)
            elif is_body:
                _retype(result, self._kinds[returned].dtype)
                function.ret[result.name] = last[returned]
            else:
                raise Unliftable(f"a function gives its handle back ({name!r})")
        return function, last


def functions_called(node: Node) -> list[tuple[str, Any]]:
    """Each reference to a function, with its attribute's name."""
    attributes = [(key, node.attr[key]) for key in _FUNCTION_ATTRIBUTES if key in node.attr]
    return [(key, reference) for key, value in attributes for reference in value.list.func or [value.func]]


def _argument_names(function: Any) -> set[str]:
    return {argument.name for argument in function.signature.input_arg}


def _retype(argument: Any, dtype: Any) -> None:
    argument.type = dtype.as_datatype_enum
    argument.ClearField("handle_data")
    argument.ClearField("experimental_full_type")
