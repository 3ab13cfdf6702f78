"""Guards for what TensorFlow refuses and an engine would answer: failed assertions, and wrong sizes or indices.

Sizes that the graph fixes were checked when it was loaded, so these add nothing unless a size is free.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from agent.builder.operators import nonfinite, tf1_flow, windows
from agent.builder.operators.bounds import NEAR_LARGEST, reduces_free_axis
from agent.builder.operators.dataflow import ancestors
from agent.builder.operators.site import Site, Tensor, Unsupported

_LONGEST_MESSAGE = 300
# Functions that TensorFlow's optimiser moves past a maximum. The first kind gives an infinity for an infinity.
_UNBOUNDED_MONOTONIC = ("Neg", "Floor", "Ceil", "Rint")
_MONOTONIC = (
    "Relu", "Relu6", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus", "Softsign", "Sign", "Erf", "Erfc",
    "Exp", "Expm1", "Log", "Log1p", "Sqrt", "Rsqrt",
)  # fmt: skip


def assertion_text(op: Any) -> str:
    """The fixed words of an Assert's message. The values that it would print are a caller's, and stay out of it."""
    parts = (tf.get_static_value(each) for each in op.inputs[1:] if each.dtype == tf.string)
    words = b" ".join(word for part in parts if part is not None for word in np.ravel(part))
    return f"assertion failed: {' '.join(words.decode(errors='replace').split())[:_LONGEST_MESSAGE]}".rstrip(": =")


def numerics(site: Site) -> Tensor:
    (x,) = site.inputs
    if not site.bounds(x).finite:
        message = site.attr("message").decode(errors="replace")[:_LONGEST_MESSAGE]
        problem = f"{message}: a tensor had NaN or infinite values"
        if message == nonfinite.PROBLEM:
            # A lowering put it there. TensorFlow would answer.
            site.expect(nonfinite.is_moderate(x), message)
        elif site.in_fallback:
            site.require(nonfinite.is_finite(x), problem)
        else:
            site.expect(nonfinite.is_moderate(x), problem, callers_fault=True)
    return x


def stated_shape(site: Site) -> Tensor:
    (x,) = site.inputs
    shape = tf.TensorShape(site.attr("shape"))
    for axis, size in enumerate(shape if shape.rank else ()):
        _require_size(site, x, axis, size)
    return x


def _require_size(site: Site, x: Tensor, axis: int, size: int | Tensor | None) -> None:
    if size is None:
        return
    fixed = isinstance(size, int)
    if not fixed or x.shape.rank is None or x.shape[axis] is None:
        problem = f"an axis must have {size} entries" if fixed else "its sizes do not fit each other"
        site.require(tf.equal(tf.shape(x)[axis], size), problem)


def _size(x: Tensor, axis: int) -> int | Tensor:
    return tf.shape(x)[axis] if x.shape.rank is None or x.shape[axis] is None else x.shape[axis]


def inner_sizes(site: Site) -> None:
    """LiteRT folds rows that are too long into more rows."""
    a, b = site.inputs
    flags = ("transpose_a", "transpose_b") if site.op.type == "MatMul" else ("adj_x", "adj_y")
    first = (a, -2 if site.attr(flags[0]) else -1)
    second = (b, -1 if site.attr(flags[1]) else -2)
    if isinstance(size := _size(*first), int):
        _require_size(site, *second, size)
    else:
        _require_size(site, *first, _size(*second))


def same_shapes(site: Site) -> None:
    first, *others = site.inputs
    if first.shape.is_fully_defined():
        return
    for other in others:
        site.require(tf.equal(tf.shape(first), tf.shape(other)), "its shapes differ")


def plain_slice(site: Site) -> None:
    x, begin, size = site.inputs
    if not _slice_is_sound(x.shape, tf.get_static_value(begin), tf.get_static_value(size)):
        fits = (begin >= 0) & (size >= -1) & (tf.maximum(size, 0) <= tf.shape(x, begin.dtype) - begin)
        site.require(fits, "a slice reaches beyond its tensor")


def _slice_is_sound(shape: Any, begin: Any, size: Any) -> bool:
    if begin is None or size is None or shape.rank is None:
        return False
    return all(known is not None or (start, count) == (0, -1) for known, start, count in zip(shape, begin, size))  # noqa: B905


def strided_slice(site: Site) -> None:
    """Ranges are cut to fit, but a single index must be there."""
    x, begin = site.inputs[:2]
    single, added, ellipsis = (site.attr(f"{name}_mask") for name in ("shrink_axis", "new_axis", "ellipsis"))
    if not single:
        return
    places = [place for place in range(begin.shape[0]) if not added >> place & 1]
    for axis, place in enumerate(places):
        if ellipsis and 1 << place > ellipsis:
            axis -= len(places)
        index = tf.get_static_value(begin)
        size = _size(x, axis)
        if single >> place & 1 and (index is None or not isinstance(size, int)):
            at = begin[place]
            size = tf.cast(size, begin.dtype)
            site.require((at < size) & (at >= -size), "an index is out of range", callers_fault=index is not None)


def _require_indices(site: Site, indices: Tensor, sizes: int | Tensor) -> Tensor:
    """Returns them with 0 in place of any that the guard refuses."""
    bounds = site.bounds(indices)
    if isinstance(sizes, int) and bounds.low >= 0 and bounds.high < sizes:
        return indices
    fits = (indices >= 0) & (indices < tf.cast(sizes, indices.dtype))
    site.require(fits, "an index is out of range", callers_fault=False)
    return tf.where(fits, indices, tf.zeros([], indices.dtype))


def gather(site: Site) -> Tensor | None:
    """For Gather, GatherV2, GatherNd, and a scatter into a tensor."""
    table, indices, *rest = site.inputs
    if site.op.type in ("Gather", "GatherV2"):
        sizes = _size(table, int(tf.get_static_value(rest[0])) if rest else 0)
    else:
        sizes = tf.shape(table)[: _size(indices, -1)]
    harmless = _require_indices(site, indices, sizes)
    # A kernel that fails ends the run before any guard is read, and the caller would not learn of the assertion.
    return site.with_inputs(table, harmless, *rest) if site.follows_assertion else None


def gather_after_assertion(site: Site) -> Tensor | None:
    """For an engine whose own kernel refuses an index out of range."""
    return gather(site) if site.follows_assertion else None


def scatter_nd(site: Site) -> None:
    indices, _, shape = site.inputs
    _require_indices(site, indices, shape[: _size(indices, -1)])


def segments(site: Site) -> None:
    """Negative numbers are allowed, and skipped."""
    _, numbers, count = site.inputs
    site.require(numbers < tf.cast(count, numbers.dtype), "a segment number is out of range", callers_fault=False)


def list_index(site: Site) -> None:
    items, index = site.inputs[:2]
    fits = (index >= 0) & (index < tf.raw_ops.TensorListLength(input_handle=items))
    site.require(fits, "an index of a list is out of range")


def appending(site: Site) -> None:
    """tf2onnx takes each write in a loop for the next element, whatever its index."""
    index = site.inputs[1]
    # In TF2 any variable of the loop passes for its counter.
    may_be_counter = index.op.type == "Placeholder" or tf1_flow.counts_from_zero(index)
    if not may_be_counter and tf.get_static_value(index) != 0:
        raise Unsupported("can only append to a list")


def filled_list(site: Site) -> None:
    """For the same reason, a list that a loop leaves partly unwritten comes out too short."""
    items = site.inputs[0]
    while items.op.type in ("While", "StatelessWhile"):
        items = items.op.inputs[items.value_index]
    # Keras writes every step to a list of one, if it wants only the last.
    if items.op.type == "TensorListReserve" and tf.get_static_value(items.op.inputs[1]) != 1:
        # Stacked again without a stated length, which would be taken on trust.
        dtype = site.op.outputs[0].dtype
        stacked = tf.raw_ops.TensorListStack(input_handle=site.inputs[0], element_shape=-1, element_dtype=dtype)
        site.expect(tf.equal(tf.shape(stacked)[0], items.op.inputs[1]), "it leaves a list partly unwritten")


def whole_array(site: Site) -> None:
    """For a gather from a TF1 array, tf2onnx gives all that the loop wrote, whatever the indices."""
    handle, indices, _ = site.inputs
    # `tf.shape` would give the length that the graph states.
    written = tf.raw_ops.Shape(input=site.op.outputs[0])[0]
    stated = tf.get_static_value(indices)
    if stated is not None and np.array_equal(stated, np.arange(len(stated))):
        is_whole = tf.equal(written, len(stated))
    elif indices.op.type != "Range" or [tf.get_static_value(each) for each in indices.op.inputs[::2]] != [0, 1]:
        raise Unsupported("can only stack a list in order")
    elif indices.op.inputs[1].op.type != "TensorArraySizeV3":
        is_whole = tf.equal(written, indices.op.inputs[1])
    elif handle.op.get_attr("dynamic_size"):
        is_whole = written >= handle.op.inputs[0]
    else:
        is_whole = tf.equal(written, handle.op.inputs[0])
    site.expect(is_whole, "it stacks more or less of a list than a loop has written")


def last_of_array(site: Site) -> None:
    """For a read after a TF1 loop, tf2onnx gives the last that the loop wrote, whatever the index."""
    _, index, flow = site.inputs
    if flow.op.type == "Exit" and not tf1_flow.is_last_round(index):
        raise Unsupported("can only read the last element of a list that a loop has written")


def fixed_sizes(site: Site) -> None:
    """XLA pads a result whose size follows from the values of an input, and ONNX misreads the largest such values."""
    sizes = {"Fill": site.inputs[:1], "Range": site.inputs}.get(site.op.type, site.inputs[1:])
    seen = set()
    pending = [] if site.op.outputs[0].shape.is_fully_defined() else [each.op for each in sizes]
    while pending:
        op = pending.pop()
        if op.type == "Placeholder":
            raise Unsupported(f"cannot be trusted with a {site.op.type} whose size depends on values")
        if op not in seen and op.type not in ("Shape", "Size"):
            seen.add(op)
            pending += [each.op for each in op.inputs]


def large_divisor(site: Site) -> None:
    """XLA multiplies by the reciprocal."""
    b = site.inputs[1]
    if site.bounds(b).magnitude >= NEAR_LARGEST:
        site.expect(~nonfinite.is_finite(b) | (tf.abs(b) < NEAR_LARGEST), nonfinite.PROBLEM)


def sign_of_zero(site: Site) -> None:
    """ONNX Runtime's Where turns -0 into 0, and a division by it then gives the wrong infinity."""
    place = 1 if "Div" in site.op.type else 0
    divisor = site.inputs[place]
    known = site.bounds(divisor)
    if not divisor.dtype.is_floating or not known.has_zero or known.low >= 0:
        return
    if site.op.type == "Pow" and site.bounds(site.inputs[1]).low >= 0:
        return
    sources = {op.type for op in ancestors([divisor.op])}
    if sources & {"Select", "SelectV2"}:
        # 0 / 0 is NaN with either sign.
        has_no_sign = tf.equal(site.inputs[0], 0) if place else False
        site.expect(tf.not_equal(divisor, 0) | has_no_sign, "it leads to a division by a zero of unknown sign")


def bits(site: Site) -> None:
    """Which of its many patterns a computed NaN has is left open."""
    (x,) = site.inputs
    if x.dtype.is_floating and site.bounds(x).nan and x.op.type != "Placeholder":
        site.expect(nonfinite.has_no_nan(x), nonfinite.PROBLEM)


def sequence_lengths(site: Site) -> Tensor:
    """LiteRT writes outside the tensor for a length out of range, and a guard is read only after the run."""
    x, lengths = site.inputs
    return site.with_inputs(x, _require_indices(site, lengths, _size(x, site.attr("seq_dim")) + 1))


def paddings(site: Site) -> None:
    x, amounts = site.inputs[:2]
    if tf.get_static_value(amounts) is None:
        site.require(amounts >= 0, "it is larger than what it is to be padded to")
    if site.op.type == "MirrorPad" and not x.shape[1:].is_fully_defined():
        room = tf.shape(x, amounts.dtype) - (site.attr("mode") == b"REFLECT")
        site.require(amounts <= room[:, None], "it is too small to be mirrored")


def something_to_average(site: Site) -> None:
    """ONNX Runtime gives 0 for the mean of nothing."""
    if reduces_free_axis(site.op) and not site.in_fallback:
        site.expect(tf.size(site.inputs[0]) > 0, "it leaves nothing to take a mean of")


def is_unsettled_when_empty(op: Any) -> bool:
    """TensorFlow's optimiser may turn max(relu(x)) into relu(max(x)). For an empty x that gives 0, and not -inf."""
    if op.type not in ("Max", "Min") or not reduces_free_axis(op):
        return False
    x = op.inputs[0]
    while x.op.type in _UNBOUNDED_MONOTONIC:
        x = x.op.inputs[0]
    return x.op.type in _MONOTONIC and len(x.consumers()) == 1


def something_to_choose(site: Site) -> None:
    """With independent rows only a small input leaves nothing, and a window's check sends that to the fallback."""
    if site.in_fallback or not site.rows_independent:
        x, axes = site.inputs
        sizes = tf.gather(tf.shape(x), tf.cast(axes, tf.int32) % tf.rank(x))
        site.expect(sizes > 0, "it leaves nothing to take a maximum or a minimum of")


def exact_total(site: Site) -> None:
    """ONNX Runtime adds and multiplies integers as floats."""
    x, axes = site.inputs
    if x.dtype.is_integer:
        reduce = tf.reduce_sum if site.op.type == "Sum" else tf.reduce_prod
        site.expect(reduce(tf.abs(tf.cast(x, tf.float32)), axes) < 2.0**30, "a total of integers overflows")


def squared_parts(site: Site) -> None:
    """ONNX squares the parts of a complex number to find its magnitude, and the squares may overflow."""
    site.expect(nonfinite.is_moderate(site.inputs[0]), nonfinite.PROBLEM)


def stated_parts(site: Site) -> None:
    x = site.inputs[0]
    sizes, axis = map(tf.get_static_value, site.inputs[1:])
    if sizes is None or axis is None or (min(sizes) < 0 and x.shape[int(axis)] is None):
        raise Unsupported("cannot split off the rest of a free size")


def kept_rounding(site: Site) -> None:
    (y,) = site.op.outputs
    if y.dtype == tf.float16 and any(each.type != "Identity" for each in y.consumers()):
        raise Unsupported("skips a rounding to float16")


def direction(site: Site) -> None:
    start, limit, step = site.inputs
    if site.bounds(step).low > 0 and site.bounds(start).high <= site.bounds(limit).low:
        # As when a TF1 loop's results are stacked. A guard there would keep the converter from recognising the loop.
        return
    site.require((limit - start) * tf.sign(step) >= 0, "a range ends before it starts")


def transposed_size(site: Site) -> None:
    """The size that is asked for must be one that the convolution would turn into the input's."""
    wanted, _, x = site.inputs
    if x.shape[1:].is_fully_defined() and site.op.outputs[0].shape[1:].is_fully_defined():
        return
    reach = np.array(windows.extents(site)[1:-1]) if site.attr("padding") != b"SAME" else 1
    fitting = (wanted[1:-1] - reach) // site.attr("strides")[1:-1] + 1
    site.require(tf.equal(fitting, tf.shape(x)[1:-1]), "its sizes do not fit each other")


def divisor(site: Site) -> None:
    b = site.inputs[1]
    if b.dtype.is_integer and site.bounds(b).has_zero:
        site.require(tf.not_equal(b, 0), "it divides an integer by zero", callers_fault=False)
