"""What the lowerings build with: sizes that stay constant where they can, and assertions."""

from typing import Any

import tensorflow as tf

from agent.builder.operators import nonfinite
from agent.builder.operators.site import Tensor, Unsupported

# A loop or a branch has these names only if something inside it has an effect, as an assertion does.
_EFFECTS = ("Assert", "CheckNumerics", "CheckNumericsV2", "If", "While")


def sizes(x: Tensor) -> list[Any]:
    """For each axis a number, or a tensor if it is free."""
    if x.shape.rank is None:
        raise Unsupported(f"needs to know how many axes {x.op.name} has")
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def settled(size: Tensor) -> Any:
    """As a number, if it does not depend on the request."""
    value = tf.get_static_value(size)
    return size if value is None else int(value)


def require(condition: Tensor, problem: str) -> None:
    if not tf.get_static_value(condition):
        tf.raw_ops.Assert(condition=condition, data=[problem])


def finite(x: Tensor) -> Tensor:
    """For a lowering that treats NaN and infinity otherwise than the operator that it stands for."""
    return tf.debugging.check_numerics(x, nonfinite.PROBLEM)


def copy(op: Any, inputs: list[Tensor], name: str | None = None, *, as_real: bool = False) -> list[Tensor]:
    """The same operator on other inputs. With `as_real` those are floats where the old ones were complex."""
    attributes = {key: value for key, value in op.node_def.attr.items() if not key.startswith("_")}
    for key, value in attributes.items():
        if as_real and value.type == tf.complex64.as_datatype_enum:
            attributes[key] = tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)
    graph = tf.compat.v1.get_default_graph()
    return list(graph.create_op(op.type, inputs, name=name or op.name, attrs=attributes).outputs)


def after_assertions(results: list[Tensor]) -> list[Tensor]:
    """The results of the graph or function that is being built, such that pruning keeps its assertions."""
    graph = tf.compat.v1.get_default_graph()
    with graph.control_dependencies([op for op in graph.get_operations() if op.type in _EFFECTS]):
        return [tf.identity(each) for each in results]
