"""Finds the loops and branches of a loaded graph, and describes TF1's and TF2's in the same terms.

TF2 keeps each part in a function. TF1 leaves it in the graph, between operations that mark its edges:

    branch   value -> Switch -> each side -> Merge -> result
    loop     value -> Enter -> Merge -> Switch -> Exit -> result
                                 ^        `-> body -> NextIteration, and back to the Merge

So a TF1 part is found by going back from its results as far as those marks, and stepping over whatever is nested in it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

from agent.builder.graph.graphdef import CALL_OPS
from agent.builder.operators import subgraphs
from agent.builder.operators.dataflow import ancestors, is_read, original
from agent.builder.operators.site import Tensor, Unsupported

Operation = Any


@dataclass
class Region:
    """The side of a branch, the test or the body of a loop, or a function that is called."""

    results: list[Tensor]
    # The operations that stand for a tensor from outside.
    arguments: dict[Operation, Tensor]
    # Those that stand for one of a loop's variables, with its number.
    variables: dict[Operation, int] = field(default_factory=dict)
    # What must run though no result needs it, such as an assertion.
    effects: Sequence[Operation] = ()


@dataclass
class Structure:
    # The tensors that it gives. A loop has None for a variable that is not read afterwards.
    outputs: list[Tensor | None]
    # A branch's predicate, or the first values of a loop's variables.
    operands: list[Tensor]
    blocks: list[Region]
    # What it waits for.
    after: Sequence[Operation]

    @property
    def inputs(self) -> list[Tensor]:
        return [*self.operands, *(each for block in self.blocks for each in block.arguments.values())]


class FunctionCall(Structure):
    """It has one block."""


class Branch(Structure):
    """Its blocks are the false side and the true side."""


class Loop(Structure):
    """Its blocks are the test and the body."""


class ControlFlow:
    def __init__(self, graph: Any, functions: subgraphs.Functions) -> None:
        self._graph = graph
        self._functions = functions
        self._found: dict[Operation, Structure] = {}
        # The Merges of one `tf.cond` share a name scope.
        self._merges = defaultdict(list)
        for op in graph.get_operations():
            if op.type == "Merge" and not _is_variable(op):
                self._merges[_scope(op)].append(op)

    def structure(self, op: Operation) -> Structure | None:
        """The loop, branch or call whose result this operation gives, if any."""
        if op not in self._found:
            found = self._find(op)
            if found is None:
                return None
            self._found[op] = found
            self._found |= {each.op: found for each in found.outputs if each is not None}
        return self._found[op]

    def needs(self, op: Operation) -> tuple[Sequence[Tensor], Sequence[Operation]]:
        """What it reads and what it waits for. A whole loop or branch counts as one operation."""
        if op.type == "Placeholder":
            return (), ()
        found = self.structure(op)
        return (found.inputs, found.after) if found else (op.inputs, op.control_inputs)

    def _find(self, op: Operation) -> Structure | None:
        if op.type == "Exit":
            return self._tf1_loop(op.inputs[0].op.inputs[1].op)
        if op.type == "Merge":
            return self._tf1_branch(op)
        if op.type in subgraphs.LOOPING:
            return self._loop(op)
        if op.type in subgraphs.BRANCHING:
            sides = [self._called(op.get_attr(key).name, op.inputs[1:]) for key in ("else_branch", "then_branch")]
            return Branch(list(op.outputs), [op.inputs[0]], sides, op.control_inputs)
        if op.type in CALL_OPS:
            return FunctionCall(
                list(op.outputs), [], [self._called(op.get_attr("f").name, op.inputs)], op.control_inputs
            )
        return None

    def _load(self, name: str) -> Any:
        # The functions that it calls in turn are looked up in the default graph.
        with self._graph.as_default():
            return function_def_to_graph(self._functions[name])

    def _called(self, name: str, given: Iterable[Tensor]) -> Region:
        function = self._load(name)
        arguments = {inner.op: outer for inner, outer in zip(function.inputs, given, strict=True)}
        return Region(list(function.outputs), arguments, effects=function.control_outputs)

    def _loop(self, op: Operation) -> Loop:
        test, body = (self._load(op.get_attr(key).name) for key in ("cond", "body"))
        places = range(len(op.inputs))
        tested = ancestors([test.outputs[0].op, *test.control_outputs], control=True)
        live = {place for place in places if is_read(op.outputs[place]) or test.inputs[place].op in tested}
        # Whatever else it collects was for the gradients.
        while True:
            read = ancestors([*(body.outputs[place].op for place in live), *body.control_outputs], control=True)
            more = {place for place in places if body.inputs[place].op in read} - live
            if not more:
                break
            live |= more
        unchanged = {place for place in live if original(body.outputs[place]) is body.inputs[place]}
        changing = [place for place in sorted(live) if place not in unchanged or is_read(op.outputs[place])]

        def block(function: Any, results: list[Tensor]) -> Region:
            arguments = {function.inputs[place].op: op.inputs[place] for place in sorted(unchanged)}
            variables = {function.inputs[place].op: number for number, place in enumerate(changing)}
            return Region(results, arguments, variables, function.control_outputs)

        blocks = [block(test, test.outputs), block(body, [body.outputs[place] for place in changing])]
        outputs = [op.outputs[place] for place in changing]
        return Loop(outputs, [op.inputs[place] for place in changing], blocks, op.control_inputs)

    def _edges(self, start: Operation) -> Iterator[tuple[Operation, int | None]]:
        """The marks that come last before this operation, each with the number of the output that is read."""
        seen = {start}
        pending = [start]
        while pending:
            tensors, awaited = self.needs(pending.pop())
            for op, port in [*((each.op, each.value_index) for each in tensors), *((each, None) for each in awaited)]:
                if op.type in ("Switch", "Enter") or _is_variable(op):
                    yield op, port
                elif op not in seen:
                    seen.add(op)
                    pending.append(op)

    def _tf1_loop(self, condition: Operation) -> Loop:
        switches = condition.outputs[0].consumers()
        exits = {each.inputs[0].op: _exit(each) for each in switches}
        # A dict keeps them in order, so that the same graph always gives the same export.
        marks = dict.fromkeys(sorted(exits, key=lambda op: op.name))
        pending = [condition, *(_feeder(each, "NextIteration") for each in marks)]
        while pending:
            for op, _ in self._edges(pending.pop()):
                if op not in marks and _is_variable(op):
                    pending.append(_feeder(op, "NextIteration"))
                marks[op] = None
        merges = [op for op in marks if _is_variable(op)]
        variables = {op: number for number, op in enumerate(merges)}
        variables |= {each: variables[each.inputs[0].op] for each in switches}
        arguments = {op: op.inputs[0] for op in marks if op.type == "Enter"}
        entries = [_feeder(each, "Enter") for each in merges]
        results = [_feeder(each, "NextIteration") for each in merges]
        test = Region([condition.inputs[0]], arguments, variables)
        effects = [each for op in results for each in op.control_inputs]
        body = Region([op.inputs[0] for op in results], arguments, variables, effects)
        after = [each for op in (*entries, *arguments) for each in op.control_inputs]
        return Loop([exits.get(each) for each in merges], [op.inputs[0] for op in entries], [test, body], after)

    def _tf1_branch(self, merge: Operation) -> Branch:
        predicate, _ = self._sides(merge)
        blocks = [Region([], {}), Region([], {})]
        outputs = []
        for each in self._merges[_scope(merge)]:
            its_predicate, sides = self._sides(each)
            if its_predicate is predicate:
                outputs.append(each.outputs[0])
                for block, (result, switches) in zip(blocks, sides, strict=True):
                    block.results.append(result)
                    block.arguments |= {op: op.inputs[0] for op in switches}
        after = [each for block in blocks for op in block.arguments for each in op.control_inputs]
        return Branch(outputs, [predicate], blocks, after)

    def _sides(self, merge: Operation) -> tuple[Tensor, list[tuple[Tensor, list[Operation]]]]:
        """Its predicate, and for the false and then the true side, the result and the Switches that lead to it."""
        predicates = []
        sides = {}
        for result in merge.inputs:
            edges = [(result.op, result.value_index)] if result.op.type == "Switch" else list(self._edges(result.op))
            switches = [op for op, _ in edges if op.type == "Switch"]
            predicates += [original(op.inputs[1]) for op in switches]
            ports = frozenset(port for op, port in edges if op.type == "Switch" and port is not None)
            sides[ports] = (result, switches)
        false, true = frozenset([0]), frozenset([1])
        has_two_sides = len(merge.inputs) == 2 and sides.keys() == {false, true}
        if not has_two_sides or merge.outputs[1].consumers() or any(each is not predicates[0] for each in predicates):
            raise Unsupported(f"cannot follow the branch that ends at {merge.name}")
        return predicates[0], [sides[false], sides[true]]


def _is_variable(op: Operation) -> bool:
    """Whether it is the Merge of a TF1 loop, and not of a branch."""
    return op.type == "Merge" and any(each.op.type == "NextIteration" for each in op.inputs)


def _feeder(merge: Operation, kind: str) -> Operation:
    return next(each.op for each in merge.inputs if each.op.type == kind)


def _exit(switch: Operation) -> Tensor | None:
    return next((each.outputs[0] for each in switch.outputs[0].consumers() if each.type == "Exit"), None)


def _scope(op: Operation) -> str:
    return str(op.name.rpartition("/")[0])
