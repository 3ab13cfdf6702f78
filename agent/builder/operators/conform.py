"""Applies an engine's table to a frozen graph, and gathers the guards into one more output."""

from dataclasses import dataclass, replace

import tensorflow as tf

from agent.builder.graph import graphdef
from agent.builder.graph.frozen import Frozen
from agent.builder.operators import bounds
from agent.builder.operators.bounds import ANYTHING, holds_floats
from agent.builder.operators.site import Unsupported
from agent.builder.operators.table import TABLES
from agent.builder.operators.walk import Walk, WalkContext
from agent.builder.operators.weights import with_weights, without_weights
from agent.engines.layout import Guards, with_guards
from model_contracts.engines import EXPORTS

_LISTING = ("Where", "NonMaxSuppression")


@dataclass
class Conformed:
    frozen: Frozen
    guards: Guards
    # The model deals with NaN itself, after operators that the usual program keeps it from.
    needs_fallback: bool
    # The usual program cannot vouch for every finite request, so a fallback is worth having.
    wants_fallback: bool


def conform(frozen: Frozen, export: str, *, in_fallback: bool = False, has_fallback: bool = False) -> Conformed:
    """The usual program, or with `in_fallback` the fallback. Raises Unsupported."""
    graph, weights = without_weights(frozen.graph)
    functions = {each.signature.name: each for each in frozen.graph.library.function}
    # A loop over the batch keeps rows independent, whatever lists it makes of each.
    makes_lists = any(node.op.startswith(_LISTING) for node in graphdef.all_nodes(frozen.graph))
    never_empty = frozen.findings.rows_independent and not makes_lists
    context = WalkContext(TABLES[export], in_fallback, never_empty, functions, weights | frozen.weights)
    inputs = [graph.get_tensor_by_name(name) for name in frozen.inputs]
    outputs = [graph.get_tensor_by_name(name) for name in frozen.outputs]
    with graph.as_default(), tf.name_scope(f"{graphdef.OURS}/conformed/"):
        walk = Walk(context, graph, inputs, outputs)
        # A model that can mask NaN in its inputs may expect some, and should not be slowed by them.
        screened = not in_fallback and not walk.can_mask_inputs()
        try:
            walk.run([bounds.of_type(x.dtype) if screened or not holds_floats(x) else ANYTHING for x in inputs])
        except Unsupported as error:
            raise Unsupported(f"{EXPORTS[export].title} {error}.") from None
        # Without a fallback a guard could only refuse, which is worse than an infinity clamped to the largest float.
        if has_fallback:
            walk.guard_outputs()
        ends = list(frozen.outputs)
        if walk.guards:
            ends.append(tf.reshape(walk.verdicts(), [1, -1]).name)
    floats = tuple(spec.name for spec, x in zip(frozen.signature.inputs, inputs, strict=True) if holds_floats(x))
    guards = Guards(tuple(walk.guards), floats if screened else ())
    if context.changed or walk.guards:
        edited = with_weights(graph, weights, [*frozen.inputs, *ends])
        frozen = replace(frozen, graph=edited, outputs=ends, signature=with_guards(frozen.signature, guards))
    return Conformed(frozen, guards, context.tests_for_nan and context.selects_computed, context.guards_computed)
