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

    def like(self, shape: Any, dtype: Any) -> "ListRows":
        """Zeros, for elements of this shape."""
        if shape.rank is None:
            raise Unsupported("needs to know how many axes the elements of a list have")
        rows = tf.zeros([settled(self.length) + 1, *(0 if size is None else size for size in shape)], dtype)
        return ListRows(rows, tf.constant(shape.is_fully_defined()), shape, self.grows)


@dataclass(frozen=True)
class ListRows:
    # One more than the list has elements. LiteRT prepares a loop's body even if it is not to run, and fails on none.
    rows: Tensor
    # Whether the rows have the elements' true shape yet.
    is_shaped: Tensor
    element_shape: Any
    grows: bool = False

    @property
    def length(self) -> Tensor:
        return tf.convert_to_tensor(sizes(self.rows)[0] - 1)


@dataclass(frozen=True)
class Deferred:
    """Stands for a list in a loop that may only append to it. The loop makes the write itself."""

    # What tells that loop from those around it, and the list's place among its variables.
    loop: object
    place: int
    # The index and the element, once it has been written to.
    write: tuple[Tensor, Tensor] | None = None


class NotOnlyAppended(Exception):
    """The loop does something else with the list at this place among its variables."""

    def __init__(self, loop: object, place: int) -> None:
        self.loop = loop
        self.place = place


List = Blank | ListRows | Deferred


def whole(items: List) -> Blank | ListRows:
    if isinstance(items, Deferred):
        raise NotOnlyAppended(items.loop, items.place)
    return items


def of_tensor(x: Tensor) -> ListRows:
    spare = tf.zeros([1, *sizes(x)[1:]], x.dtype)
    return ListRows(tf.concat([x, spare], 0), tf.constant(True), x.shape[1:])


def written(items: List, index: Tensor, x: Tensor, *, grows: bool = False) -> ListRows | Deferred:
    if isinstance(items, Deferred) and items.write is None and not grows:
        return Deferred(items.loop, items.place, (index, x))
    return written_from(whole(items), index, tf.expand_dims(x, 0), grows=grows)


def written_from(items: Blank | ListRows, index: Tensor, elements: Tensor, *, grows: bool = False) -> ListRows:
    """With several elements in a row, of which the first goes at the index."""
    count, *element_sizes = sizes(elements)
    shape = elements.shape[1:]
    if isinstance(items, Blank):
        items = items.like(shape, elements.dtype)
    if not items.element_shape.is_compatible_with(shape):
        raise Unsupported("needs the elements of a list to have one shape")
    rows = items.rows
    if not (items.element_shape.is_fully_defined() and shape.is_fully_defined()):
        fits = tf.reduce_all(tf.equal(tf.shape(rows)[1:], tf.shape(elements)[1:]))
        require(fits | ~items.is_shaped, "the elements of a list differ in shape")
        rows = _stretched(rows, element_sizes)
    if grows or items.grows:
        # One row more than it lacks, which is then cut, so that no tensor is empty.
        more = tf.zeros([tf.maximum(index + count - items.length, 0) + 1, *element_sizes], rows.dtype)
        rows = tf.concat([rows, more], 0)[:-1]
    require((index >= 0) & (index < sizes(rows)[0] - count), "an index of a list is out of range")
    rows = _with_rows(rows, index, elements)
    return ListRows(rows, tf.constant(True), items.element_shape.most_specific_compatible_shape(shape), items.grows)


def _stretched(rows: Tensor, element_sizes: list[Any]) -> Tensor:
    """Padding copies whole rows, where LiteRT would broadcast value by value."""
    lacking = [tf.maximum(wanted - size, 0) for wanted, size in zip(element_sizes, sizes(rows)[1:], strict=True)]
    padded = tf.pad(rows, [[0, 0], *([0, each] for each in lacking)])
    # Shape inference loses the fixed sizes in a padding that is not constant.
    return tf.reshape(padded, [sizes(rows)[0], *element_sizes])


def with_row(rows: Tensor, index: Tensor, x: Tensor) -> Tensor:
    """The index must be in range."""
    return _with_rows(rows, index, tf.expand_dims(x, 0))


def _with_rows(rows: Tensor, index: Tensor, new: Tensor) -> Tensor:
    return xla_dynamic_update_slice(rows, new, tf.stack([index, *[0] * (new.shape.rank - 1)]))


def stacked(items: ListRows) -> Tensor:
    return items.rows[:-1]


def _readable(items: List, dtype: Any) -> ListRows:
    items = whole(items)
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


def from_tensor(op: Any, x: Tensor, element_shape: Tensor) -> ListRows:
    return of_tensor(x)


def get_item(op: Any, items: List, index: Tensor, element_shape: Tensor) -> Tensor:
    return _taken(items, index, op.outputs[0].dtype)


def set_item(op: Any, items: List, index: Tensor, x: Tensor) -> List:
    return written(items, index, x, grows=op.get_attr("resize_if_index_out_of_bounds"))


def stack(op: Any, items: List, element_shape: Tensor) -> Tensor:
    return stacked(_readable(items, op.outputs[0].dtype))


def length(op: Any, items: List) -> Tensor:
    return whole(items).length


# A TF1 array is a handle, and a "flow" that each write passes on. The flow stands for the list here.


def new_array(op: Any, length: Tensor) -> list[Blank | None]:
    return [None, _blank(length, tf.TensorShape(op.get_attr("element_shape")), op.get_attr("dynamic_size"))]


def read_array(op: Any, handle: None, indices: Tensor, items: List) -> Tensor:
    return _taken(items, indices, op.outputs[0].dtype)


def write_array(op: Any, handle: None, index: Tensor, x: Tensor, items: List) -> List:
    return written(items, index, x)


def scatter_array(op: Any, handle: None, indices: Tensor, x: Tensor, items: List) -> ListRows:
    """As `unstack` does it."""
    if not isinstance(items, Blank) or items.grows or not _counts_from_zero(indices):
        raise Unsupported("can fill a tensor array from a tensor only all at once")
    require(tf.equal(items.length, sizes(x)[0]), "its sizes do not fit each other")
    return of_tensor(x)


def array_size(op: Any, handle: None, items: List) -> Tensor:
    return whole(items).length
