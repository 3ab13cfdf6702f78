"""Where an operation stands in TF1's control flow, which is made of Switch and Merge nodes and has no functions."""

from typing import Any

import tensorflow as tf

from agent.builder.operators.dataflow import original
from agent.builder.operators.site import Tensor, Unsupported

# Outermost first: each branch's predicate, and which side of it.
_Branches = tuple[tuple[Tensor, int], ...]


class ControlFlow:
    """The branches and loops that each operation is inside."""

    def __init__(self) -> None:
        # By operation, and by each tensor's `ref()`, since the two outputs of a Switch differ.
        self._branches: dict[Any, _Branches] = {}
        self._looped: set[Any] = set()

    def note(self, op: Any) -> None:
        """Call it for each operation, in running order."""
        sources = [*op.inputs, *(each.outputs[0] for each in op.control_inputs if each.outputs)]
        if (condition := asserted(op)) is not None:
            # Its guard goes outside the branch that it made for itself.
            sources = [condition]
        inherited = max((self._branches.get(each.ref(), ()) for each in sources), key=len, default=())
        self._branches[op] = inherited
        if op.type == "Enter" or (op.type != "Exit" and any(each.op in self._looped for each in sources)):
            self._looped.add(op)
        for side, tensor in enumerate(op.outputs):
            if op.type == "Switch" and op not in self._looped:
                self._branches[tensor.ref()] = (*inherited, (op.inputs[1], side))
            elif op.type == "Merge" and op not in self._looped:
                self._branches[tensor.ref()] = inherited[:-1]
            else:
                self._branches[tensor.ref()] = inherited

    def always_runs(self, op: Any) -> bool:
        return not self._branches[op] and op not in self._looped

    def replace(self, old: Tensor, new: Tensor) -> None:
        if old.op in self._looped:
            raise Unsupported(f"cannot be given {old.op.type} inside a TF1 loop")
        self._branches[new.ref()] = self._branches[old.ref()]

    def lead_out(self, op: Any, conditions: Tensor) -> Tensor:
        """Conditions at this operation, as seen from outside all branches: true wherever it does not run."""
        if op in self._looped:
            raise Unsupported(f"cannot check {op.name} inside a TF1 loop")
        for predicate, side in reversed(self._branches[op]):
            # Each of the two is alive only on its own side, and so is whatever is made from it.
            sides = tf.raw_ops.Switch(data=predicate, pred=predicate)
            here, elsewhere = (each | ~each for each in (sides[side], sides[1 - side]))
            conditions = tf.raw_ops.Merge(inputs=[tf.fill(conditions.shape, elsewhere), conditions & here])[0]
        return conditions


def asserted(op: Any) -> Tensor | None:
    """The condition of a `tf.Assert` in TF1's form, which reaches it through a Switch on that same condition."""
    if op.type == "Assert" and op.inputs[0].op.type == "Switch" and "AssertGuard" in op.name:
        return op.inputs[0].op.inputs[1]
    return None


def counts_from_zero(tensor: Tensor) -> bool:
    """Whether it is a loop's variable that is 0 in the first round, and 1 more in each after it."""
    switch = original(tensor).op
    if switch.type != "Switch" or switch.inputs[0].op.type != "Merge":
        return False
    sources = {each.op.type: each.op for each in switch.inputs[0].op.inputs}
    if sources.keys() != {"Enter", "NextIteration"}:
        return False
    step = original(sources["NextIteration"].inputs[0]).op
    if step.type not in ("Add", "AddV2") or original(step.inputs[0]).op is not switch:
        return False
    return bool(tf.get_static_value(sources["Enter"].inputs[0]) == 0 and tf.get_static_value(step.inputs[1]) == 1)


def is_last_round(tensor: Tensor) -> bool:
    """Whether it is 1 less than such a counter after its loop, which is how Keras asks for a layer's last output."""
    if tensor.op.type != "Sub":
        return False
    rounds, less = tensor.op.inputs
    return bool(rounds.op.type == "Exit" and counts_from_zero(rounds.op.inputs[0]) and tf.get_static_value(less) == 1)
