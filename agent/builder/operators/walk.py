"""One pass over a loaded graph or function: each operation is looked up, guarded and rewritten, in running order.

The graph is edited in place: a rewrite adds operations beside the old one, and the old one's readers are moved over.
Operations that do not depend on the inputs are left alone, since the samples prove those for every request.

Once a tensor has been guarded, its bounds are narrowed for every later reader. That is sound because a guard that fails
voids the whole run.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from agent.builder.blobs import Array
from agent.builder.faults import listed
from agent.builder.graph import graphdef
from agent.builder.operators import bounds, checks, nonfinite, subgraphs, tf1_flow
from agent.builder.operators.bounds import Bounds
from agent.builder.operators.dataflow import (
    ancestors,
    bypass_copies,
    descendants,
    float_inputs,
    readers,
    stop_waiting_for,
    type_of,
)
from agent.builder.operators.site import Site, Tensor, Unsupported
from agent.builder.operators.table import Row
from agent.engines.layout import MODERATE, Guard

_CHECKING = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2", "EnsureShape"})
# These need their rows even on constants. A converter quantises the layer that reads fake-quantised weights.
_NEVER_CONSTANT = ("Enter", "Random", "FakeQuant")


@dataclass
class WalkContext:
    """What the walks over a graph and its functions share."""

    table: Mapping[str, Row]
    in_fallback: bool
    rows_independent: bool
    functions: subgraphs.Functions
    # The large constants, which are placeholders in the loaded graph.
    weights: Mapping[str, graphdef.Node | Array]
    changed: bool = False
    # The model has `is_nan` or the like, and has `where` or the like on values that it has computed.
    tests_for_nan: bool = False
    selects_computed: bool = False
    # A guard can fail on finite inputs, since the graph can make a NaN or an infinity of its own.
    guards_computed: bool = False
    # The walk has passed an assertion.
    has_asserted: bool = False


class Walk:
    def __init__(self, context: WalkContext, graph: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._context = context
        self._inputs = inputs
        self.graph = graph
        self.outputs = list(outputs)
        self.guards: list[Guard] = []
        self._conditions: list[Tensor] = []
        self._bounds: dict[Any, Bounds] = {}
        self._flow = tf1_flow.ControlFlow()
        ends = [each.op for each in outputs]
        running = ancestors([*ends, *getattr(graph, "control_outputs", ())], control=True)
        self._checking = {op for op in running if {op.type, *self._inner_operators(op)} & _CHECKING}
        bypass_copies(op for op in graph.get_operations() if op in running)
        self._answering = ancestors(ends)
        # What is there only to word an assertion's message need not suit the engine.
        checked = ancestors(each.op for op in self._checking for each in self._operands(op))
        needed = self._answering | self._checking | checked
        self._ops = [op for op in graph.get_operations() if op in needed]
        # The operations that depend on the inputs, and those of them that only pass a request's own values on.
        self._varying = {x.op for x in inputs}
        self._uncomputed = set() if graph.building_function else {x.op for x in inputs}
        for op in self._ops:
            self._classify(op)
        # Found now, since rewrites hide what an operation's input was.
        self._unsettled = set(filter(checks.is_unsettled_when_empty, self._ops))

    def can_mask_inputs(self) -> bool:
        passing = (op for op in self._answering if any(x.op in self._uncomputed for x in float_inputs(op)))
        return any(map(nonfinite.can_mask, passing))

    def run(self, given: Sequence[Bounds]) -> None:
        """`given` are the bounds of the inputs."""
        self._bounds = {x.ref(): known for x, known in zip(self._inputs, given, strict=True)}
        working = [op for op in self._ops if op in self._varying and op.type != "Placeholder"]
        self._require_rows(working)
        for op in self._ops:
            self._flow.note(op)
            if op not in self._varying:
                self._bound_constant(op)
        for op in working:
            assertion = self._assertion(op)
            if assertion is not None:
                self._site(op).require(self._operands(op)[0], checks.assertion_text(assertion))
                self._context.has_asserted = True
            elif subgraphs.called(op):
                self._visit_subgraphs(op)
            else:
                self._visit(op)

    def walk_function(self, graph: Any, given: Sequence[Bounds]) -> "Walk":
        with graph.as_default():
            walk = Walk(self._context, graph, graph.inputs, graph.outputs)
            walk.run(given)
        return walk

    def guard_outputs(self) -> None:
        """A kernel may have given the largest float for an infinity."""
        for tensor in self.outputs:
            if self.bounds(tensor).infinite and tensor.op not in self._uncomputed:
                self._site(tensor.op).expect(nonfinite.is_moderate(tensor), nonfinite.PROBLEM)

    def verdicts(self) -> Tensor:
        """One truth value for each guard."""
        return tf.concat(self._conditions, 0) if self._conditions else tf.ones([0], tf.bool)

    def bounds(self, tensor: Tensor) -> Bounds:
        # What comes round a TF1 loop has none yet.
        return self._bounds.get(tensor.ref(), bounds.of_type(tensor.dtype))

    def _inner_operators(self, op: Any) -> set[str]:
        return subgraphs.inner_operators(op, self._context.functions) if subgraphs.called(op) else set()

    def _assertion(self, op: Any) -> Any:
        """The Assert that this operation is, or is only a wrapper for."""
        if op.type == "Assert":
            return op
        return None if op in self._answering else subgraphs.wrapped_assertion(op, self._context.functions)

    def _operands(self, op: Any) -> list[Tensor]:
        if (condition := tf1_flow.asserted(op)) is not None:
            return [condition]
        return list(op.inputs) if self._assertion(op) is None else [op.inputs[0]]

    def _classify(self, op: Any) -> None:
        if op in self._checking or op.type.startswith(_NEVER_CONSTANT) or any(x.op in self._varying for x in op.inputs):
            self._varying.add(op)
        on_computed = any(x.op in self._varying and x.op not in self._uncomputed for x in float_inputs(op))
        if op in self._varying and not on_computed and (bounds.moves_values(op) or op.type == "Cast"):
            self._uncomputed.add(op)
        if op in self._answering:
            self._context.tests_for_nan |= nonfinite.looks_for_nan(op)
            self._context.selects_computed |= nonfinite.can_mask(op) and on_computed

    def _require_rows(self, ops: Iterable[Any]) -> None:
        unlisted = set()
        for op in ops:
            row = self._context.table.get(op.type)
            dtype = type_of(op)
            if row is None:
                unlisted.add(op.type)
            elif row.refusal:
                raise Unsupported(row.refusal)
            elif dtype and dtype not in row.types:
                unlisted.add(f"{op.type} of {dtype}")
        if unlisted:
            raise Unsupported(f"is not known to compute these as TensorFlow does: {listed(sorted(unlisted))}")

    def _bound_constant(self, op: Any) -> None:
        inputs = [self.bounds(each) for each in op.inputs]
        can_be_run = not self.graph.building_function and self._flow.always_runs(op)
        for index, tensor in enumerate(op.outputs):
            if op.type == "Const" or op.name in self._context.weights:
                found = bounds.of_array(self._value(tensor))
            else:
                found = bounds.of_output(op, index, inputs)
                # Intervals may not show that a computed constant, such as a table of positions, is finite.
                if not found.finite and can_be_run and tensor.dtype.is_floating:
                    found = bounds.of_array(self._value(tensor))
            self._bounds[tensor.ref()] = found

    def _value(self, tensor: Tensor) -> Any:
        if tensor.op.type in ("Const", "Placeholder"):
            held = self._context.weights.get(tensor.op.name, tensor.op.node_def)
            return held if isinstance(held, np.ndarray) else graphdef.constant_value(held)
        weights = [op.outputs[0] for op in ancestors([tensor.op]) if op.type == "Placeholder"]
        # On a copy, since a graph that has been run may not be edited.
        part = graphdef.prune(self.graph.as_graph_def(), [tensor.name])
        for node in part.node:
            node.input[:] = [each for each in node.input if not each.startswith("^")]
        with tf.compat.v1.Session(graph=graphdef.load(part)) as session:
            return session.run(tensor.name, {each.name: self._value(each) for each in weights})

    def _site(self, op: Any) -> Site:
        def add_guard(condition: Tensor, guard: Guard) -> None:
            whole = condition if condition.shape.rank == 0 else tf.reduce_all(condition)
            self._add_guards(op, tf.reshape(whole, [1]), [guard])

        context = self._context
        return Site(op, context.in_fallback, context.rows_independent, context.has_asserted, self.bounds, add_guard)

    def _add_guards(self, op: Any, conditions: Tensor, guards: Sequence[Guard]) -> None:
        self._conditions.append(self._flow.lead_out(op, conditions))
        self.guards += guards

    def _visit(self, op: Any) -> None:
        site = self._site(op)
        reading = readers(op)
        if op in self._unsettled:
            checks.something_to_choose(site)
        is_faithful = nonfinite.is_faithful(op)
        is_mended = self._context.in_fallback and op.type in nonfinite.MENDS
        if not is_faithful and not is_mended:
            self._screen(site)
        given = [self.bounds(each) for each in op.inputs]
        found = [bounds.of_output(op, index, given) for index in range(len(op.outputs))]
        results = list(op.outputs)
        for step in self._context.table[op.type].steps:
            made = step(site)
            if made is not None:
                results = made if isinstance(made, list) else [made]
        if self._context.in_fallback and not is_faithful and not all(each.finite for each in (*given, found[0])):
            results[0] = nonfinite.mend(site, results[0])
        self._replace(op, reading, results, found)

    def _screen(self, site: Site) -> None:
        """Guard the inputs against what the operator may get wrong."""
        op = site.op
        takes_infinity = nonfinite.takes_infinity(site)
        for x in float_inputs(op):
            known = self.bounds(x)
            if op.type in nonfinite.SPECTRA and known.magnitude >= bounds.NEAR_LARGEST:
                # Its sums overflow within the kernel, where nothing shows whether they did.
                known = known._replace(low=-math.inf, high=math.inf)
            is_computed = x.op not in self._uncomputed
            # A test is misled only by an infinity that a kernel has clamped.
            if known.finite or (nonfinite.tests_for_nan(op) and not (is_computed and known.infinite)):
                continue
            if self._context.in_fallback and any(map(nonfinite.looks_for_nan, descendants(op) & self._answering)):
                raise Unsupported(f"does not pass NaN through {op.type} as TensorFlow does, and the model looks for it")
            if known.infinite and not takes_infinity:
                site.expect(nonfinite.is_moderate(x), nonfinite.PROBLEM)
                known = known.within(-MODERATE, MODERATE)
            elif known.nan:
                site.expect(nonfinite.has_no_nan(x), nonfinite.PROBLEM)
            else:
                continue
            self._bounds[x.ref()] = known._replace(nan=False)
            self._context.guards_computed |= is_computed

    def _visit_subgraphs(self, op: Any) -> None:
        conform = subgraphs.conform_branch if op.type in subgraphs.BRANCHING else subgraphs.conform_loop
        remade = conform(self, op, self._context.functions)
        reading = readers(op)
        results = op.outputs
        if remade.guards or self._context.changed:
            results = subgraphs.call(op, remade, self._context.functions)
            stop_waiting_for(op)
        if remade.guards:
            self._add_guards(op, results[-1], remade.guards)
        self._replace(op, reading, results[: len(op.outputs)], remade.bounds)

    def _replace(self, op: Any, reading: list[list[Any]], results: Sequence[Tensor], found: Sequence[Bounds]) -> None:
        for old, new, known, its_readers in zip(op.outputs, results, found, reading, strict=True):
            # A check gives its input back, whose bounds are known already.
            self._bounds.setdefault(new.ref(), known)
            if new is old:
                continue
            self._context.changed = True
            self._flow.replace(old, new)
            self._varying.add(new.op)
            new.set_shape(old.shape)
            for reader, place in its_readers:
                reader._update_input(place, new)
            self.outputs = [new if each is old else each for each in self.outputs]
