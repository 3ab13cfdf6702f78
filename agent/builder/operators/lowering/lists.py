"""TF2's tensor lists and TF1's tensor arrays, each kept in one tensor that has a row for every element.

An element that has not been written is zeros, as in TensorFlow. The graph seldom states all of an element's shape,
since the batch is free. So a free axis starts with no entries, and the first write stretches it.
"""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_dynamic_update_slice
from tensorflow.python.framework.tensor_util import constant_value_as_shape

from agent.builder.operators.lowering.building import require, settled, sizes
from agent.builder.operators.site import Tensor, Unsupported


@dataclass(frozen=True)
class Blank:
    """A list that nothing has been written to."""

    length: Tensor
    element_shape: Any
    # Whether a write past its end lengthens it.
    grows: bool = False

    def like(self, shape: Any, dtype: Any) -> "Rows":
        """Zeros, for elements of this shape."""
        if shape.rank is None:
            raise Unsupported("needs to know how many axes the elements of a list have")
        rows = tf.zeros([settled(self.length) + 1, *(0 if size is None else size for size in shape)], dtype)
        return Rows(rows, tf.constant(shape.is_fully_defined()), shape, self.grows)


@dataclass(frozen=True)
class Rows:
    # One more than the list has elements. LiteRT prepares a loop's body even if it is not to run, and fails on none.
    rows: Tensor
    # Whether the rows have the elements' true shape yet.
    is_shaped: Tensor
    element_shape: Any
    grows: bool = False

    @property
    def length(self) -> Tensor:
        return tf.convert_to_tensor(sizes(self.rows)[0] - 1)


List = Blank | Rows


def of_tensor(x: Tensor) -> Rows:
    spare = tf.zeros([1, *sizes(x)[1:]], x.dtype)
    return Rows(tf.concat([x, spare], 0), tf.constant(True), x.shape[1:])


def written(items: List, index: Tensor, x: Tensor, *, grows: bool = False) -> Rows:
    if isinstance(items, Blank):
        items = items.like(x.shape, x.dtype)
    shape = sizes(x)
    rows = items.rows
    if len(shape) != items.element_shape.rank or not items.element_shape.is_compatible_with(x.shape):
        raise Unsupported("needs the elements of a list to have one shape")
    if not (items.element_shape.is_fully_defined() and x.shape.is_fully_defined()):
        fits = tf.reduce_all(tf.equal(tf.shape(rows)[1:], tf.shape(x)))
        require(fits | ~items.is_shaped, "the elements of a list differ in shape")
        rows = stretched(rows, shape)
    if grows or items.grows:
        # One row more than it lacks, which is then cut, so that no tensor is empty.
        more = tf.zeros([tf.maximum(index + 1 - items.length, 0) + 1, *shape], x.dtype)
        rows = tf.concat([rows, more], 0)[:-1]
    require((index >= 0) & (index < sizes(rows)[0] - 1), "an index of a list is out of range")
    rows = with_row(rows, index, x)
    return Rows(rows, tf.constant(True), items.element_shape.most_specific_compatible_shape(x.shape), items.grows)


def stretched(rows: Tensor, element_sizes: list[Any]) -> Tensor:
    """Padding copies whole rows, where broadcasting would copy value by value."""
    lacking = [tf.maximum(wanted - size, 0) for wanted, size in zip(element_sizes, sizes(rows)[1:], strict=True)]
    padded = tf.pad(rows, [[0, 0], *([0, each] for each in lacking)])
    # Shape inference loses the fixed sizes in a padding that is not constant.
    return tf.reshape(padded, [sizes(rows)[0], *element_sizes])


def with_row(rows: Tensor, index: Tensor, x: Tensor) -> Tensor:
    """The index must be in range."""
    return xla_dynamic_update_slice(rows, tf.expand_dims(x, 0), tf.stack([index, *[0] * x.shape.rank]))


def stacked(items: Rows) -> Tensor:
    return items.rows[:-1]


def _readable(items: List, dtype: Any) -> Rows:
    if isinstance(items, Blank):
        items = items.like(items.element_shape, dtype)
    require(items.is_shaped, "a list is read while it has no elements")
    return items


def _taken(items: List, indices: Tensor, dtype: Any) -> Tensor:
    items = _readable(items, dtype)
    require(tf.reduce_all((indices >= 0) & (indices < items.length)), "an index of a list is out of range")
    return tf.gather(items.rows, indices)


def _stated_shape(shape: Tensor) -> Any:
    return tf.TensorShape(None) if shape.shape.rank == 0 else constant_value_as_shape(shape)


def _counts_from_zero(indices: Tensor) -> bool:
    if indices.op.type != "Range":
        return False
    start, _, step = map(tf.get_static_value, indices.op.inputs)
    return bool(start == 0 and step == 1)


def _blank(length: Tensor, element_shape: Any, grows: bool = False) -> Blank:
    require(length >= 0, "a list cannot have a negative length")
    return Blank(length, element_shape, grows)


def reserve(op: Any, element_shape: Tensor, length: Tensor) -> Blank:
    return _blank(length, _stated_shape(element_shape))


def from_tensor(op: Any, x: Tensor, element_shape: Tensor) -> Rows:
    return of_tensor(x)


def get_item(op: Any, items: List, index: Tensor, element_shape: Tensor) -> Tensor:
    return _taken(items, index, op.outputs[0].dtype)


def set_item(op: Any, items: List, index: Tensor, x: Tensor) -> Rows:
    return written(items, index, x, grows=op.get_attr("resize_if_index_out_of_bounds"))


def stack(op: Any, items: List, element_shape: Tensor) -> Tensor:
    return stacked(_readable(items, op.outputs[0].dtype))


def length(op: Any, items: List) -> Tensor:
    return items.length


# A TF1 array is a handle, and a "flow" that each write passes on. The flow stands for the list here.


def new_array(op: Any, length: Tensor) -> list[Blank | None]:
    return [None, _blank(length, tf.TensorShape(op.get_attr("element_shape")), op.get_attr("dynamic_size"))]


def read_array(op: Any, handle: None, indices: Tensor, items: List) -> Tensor:
    return _taken(items, indices, op.outputs[0].dtype)


def write_array(op: Any, handle: None, index: Tensor, x: Tensor, items: List) -> Rows:
    return written(items, index, x)


def scatter_array(op: Any, handle: None, indices: Tensor, x: Tensor, items: List) -> Rows:
    """As `unstack` does it."""
    if not isinstance(items, Blank) or items.grows or not _counts_from_zero(indices):
        raise Unsupported("can fill a tensor array from a tensor only all at once")
    require(tf.equal(items.length, sizes(x)[0]), "its sizes do not fit each other")
    return of_tensor(x)


def array_size(op: Any, handle: None, items: List) -> Tensor:
    return items.length
