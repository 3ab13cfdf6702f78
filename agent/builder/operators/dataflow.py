"""Questions about the operations of a loaded graph."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from agent.builder.operators.bounds import holds_floats
from agent.builder.operators.site import Tensor

COPIES = ("Identity", "IdentityN", "StopGradient", "Snapshot", "PreventGradient")


def bypass_copies(ops: Iterable[Any]) -> None:
    """Converters see through these before they fuse, so whatever guards against a fusion has to as well."""
    for op in ops:
        if op.type not in COPIES:
            continue
        for copy, source, reading in zip(op.outputs, op.inputs, readers(op), strict=False):
            # In TF1's control flow, a copy is what puts a value inside a branch or a loop.
            if source.op.type not in ("Switch", "Const") and source.shape == copy.shape:
                for reader, place in reading:
                    reader._update_input(place, source)


def stop_waiting_for(op: Any) -> None:
    """So that pruning removes an operation that has been replaced."""
    for waiting in op._control_outputs:
        others = [each for each in waiting.control_inputs if each is not op]
        waiting._remove_all_control_inputs()
        waiting._add_control_inputs(others)


def type_of(op: Any) -> str | None:
    kind = op.node_def.attr["T"].type if "T" in op.node_def.attr else 0
    return tf.as_dtype(kind).name if kind and kind not in (tf.variant, tf.resource) else None


def float_inputs(op: Any) -> list[Tensor]:
    return [each for each in op.inputs if holds_floats(each)]


def readers(op: Any) -> list[list[Any]]:
    """For each output, the operations that read it, and as which input."""
    return [
        [(reader, place) for reader in set(y.consumers()) for place, x in enumerate(reader.inputs) if x is y]
        for y in op.outputs
    ]


def original(tensor: Tensor) -> Tensor:
    """What it is a copy of."""
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def is_read(tensor: Tensor) -> bool:
    """By an operation, or as a function's result."""
    return bool(tensor.consumers()) or any(each is tensor for each in getattr(tensor.graph, "outputs", ()))


def ancestors(ops: Iterable[Any], *, control: bool = False) -> set[Any]:
    seen = set()
    pending = list(ops)
    while pending:
        op = pending.pop()
        if op not in seen:
            seen.add(op)
            pending += [each.op for each in op.inputs]
            pending += op.control_inputs if control else []
    return seen


def descendants(start: Any) -> set[Any]:
    seen = set()
    pending = [start]
    while pending:
        op = pending.pop()
        if op not in seen:
            seen.add(op)
            pending += [reader for each in op.outputs for reader in each.consumers()]
    return seen
