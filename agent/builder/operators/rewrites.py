"""Other ways to compute the operators whose kernels, or whose conversions, differ from TensorFlow's.

Where they can, they leave an operation alone if its inputs' bounds show that the difference cannot arise. Those for
activations avoid `tf.where`, which XNNPACK does not run, so that the layers around them stay in one piece.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from agent.builder.graph.graphdef import OURS
from agent.builder.operators import nonfinite
from agent.builder.operators.bounds import Bounds, of_output, of_type
from agent.builder.operators.site import Site, Tensor, Unsupported

# XNNPACK's sine and cosine are good up to here, and it takes no tensor of this many axes.
_LARGEST_ANGLE = 1e3
_TOO_MANY_AXES = 7
_VALUES_AT_ONCE = 64
# By this `lookup` knows what `one_hot` has made. OURS alone would not do: a lowered graph has it on every operation.
_HOT_OR_OFF = f"{OURS}_hot_or_off"
# The Chebyshev fit to erfc of Press and others, the highest power first. Its relative error is below 1.2e-7.
_ERFC_SERIES = (
    0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807, -0.18628806, 0.09678418, 0.37409196, 1.00002368,
    -1.26551223,
)  # fmt: skip


def _unfused(x: Tensor) -> Tensor:
    """The same values, through an operation that hides from a converter where they come from."""
    return tf.maximum(x, x)


def softplus(site: Site) -> Tensor:
    """log(1 + exp(x)) overflows on the right, and rounds to zero on the left."""
    (x,) = site.inputs
    growth = tf.exp(tf.minimum(x, 20.0))
    # All three are at most softplus(x), and one of them is always close to it. The logarithm is lowered by its own
    # rounding error, so that the fraction wins where that error would count.
    logarithm = tf.math.log(growth + (1 - 2.4e-7))
    fraction = growth / (growth * 0.5 + 1)
    return tf.maximum(tf.maximum(logarithm, fraction), x)


def sigmoid(site: Site) -> Tensor | None:
    """ONNX Runtime's is good to 1e-7 only. That does for a gate, but not for a small probability."""
    is_gate = all(each.type in ("Mul", "Sub") for each in site.op.outputs[0].consumers())
    return None if is_gate else 1 / (1 + tf.exp(-site.inputs[0]))


def log1p(site: Site) -> Tensor:
    """A series for the part of x that is near zero, and a logarithm for the rest."""
    (x,) = site.inputs
    near = tf.clip_by_value(x, -0.05, 0.05)
    series = near * (1 + near * (-1 / 2 + near * (1 / 3 + near * (-1 / 4 + near * (1 / 5)))))
    return series + (tf.math.log(1 + x) - tf.math.log(1 + near))


def expm1(site: Site) -> Tensor:
    (x,) = site.inputs
    return tf.tanh(x * 0.5) * (tf.exp(x) + 1)


def sine(site: Site) -> Tensor | None:
    """XNNPACK is wrong on large angles. A tensor of too many axes for it goes to LiteRT's own, exact kernel."""
    (x,) = site.inputs
    if site.bounds(x).magnitude <= _LARGEST_ANGLE:
        return None
    spread = _unfused(tf.reshape(x, [1] * (_TOO_MANY_AXES - 1) + [-1]))
    return tf.reshape(site.with_inputs(spread), tf.shape(x))


def rsqrt(site: Site) -> Tensor | None:
    """XNNPACK gives NaN for zero."""
    (x,) = site.inputs
    return 1 / _unfused(tf.sqrt(x)) if site.bounds(x).has_zero else None


def sqrt(site: Site) -> Tensor | None:
    """The converter turns a division by it into rsqrt."""
    return _unfused(site.op.outputs[0]) if site.bounds(site.inputs[0]).has_zero else None


def power(site: Site) -> Tensor | None:
    base, exponent = site.inputs
    if base.dtype.is_integer:
        size = tf.abs(tf.cast(base, tf.float32)) ** tf.cast(exponent, tf.float32)
        site.expect(size < float(base.dtype.max) / 2, "a power of integers overflows")
    elif site.bounds(exponent)[:2] == (-0.5, -0.5) and site.bounds(base).has_zero:
        # The converter would make rsqrt of it.
        return 1 / _unfused(tf.sqrt(base)) * tf.ones_like(exponent)
    return None


def total(site: Site) -> Tensor | None:
    """The converter fuses a sum of squares into an L2 norm with an epsilon of its own, and one of exponentials into a
    softmax, which does not overflow where TensorFlow does."""
    x = site.inputs[0]
    cannot_overflow = x.op.type == "Exp" and site.bounds(x).high <= 1
    may_be_fused = x.dtype.is_floating and site.bounds(x).low >= 0 and not cannot_overflow
    return _unfused(site.op.outputs[0]) if may_be_fused else None


def multiply(site: Site) -> Tensor | None:
    """The converter folds a product with zero into a constant, of no rows if the batch is free."""
    for zero, other in (site.inputs, reversed(site.inputs)):
        if site.bounds(zero) == (0, 0, False) and not site.op.outputs[0].shape.is_fully_defined():
            return other - _unfused(other) + zero
    return None


def floor_divide(site: Site) -> Tensor | None:
    """LiteRT refuses to divide a float by zero."""
    a, b = site.inputs
    return tf.floor(a / b) if a.dtype.is_floating and site.bounds(b).has_zero else None


def divide_or_zero(site: Site) -> Tensor | None:
    """The converter makes a selection of it, and fixes the batch at 1 in one of five axes, as in a group norm."""
    a, b = site.inputs
    if (site.op.outputs[0].shape.rank or 0) < 5 or not (site.bounds(a).finite and site.bounds(b).finite):
        return None
    is_zero = 1 - tf.abs(tf.sign(b))
    return a * (1 - is_zero) / (b + is_zero)


def divide_integers(site: Site) -> Tensor | None:
    """The least integer over -1 overflows, and an x86 processor then kills the process."""
    a, b = site.inputs
    if not a.dtype.is_integer or not site.bounds(b).low <= -1 <= site.bounds(b).high:
        return None
    return _without_minus_one(site, site.with_inputs)


def _without_minus_one(site: Site, divide: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    a, b = site.inputs
    sign = 1 - 2 * tf.cast(tf.equal(b, -1), b.dtype)
    return divide(a * sign, b * sign)


def floor_divide_integers(site: Site) -> Tensor | None:
    """ONNX rounds the quotient toward zero, and its remainder follows."""

    def divide(a: Tensor, b: Tensor) -> Tensor:
        toward_zero = tf.raw_ops.Div(x=a, y=b)
        left = a - toward_zero * b
        quotient = toward_zero - tf.cast(((left < 0) & (b > 0)) | ((left > 0) & (b < 0)), a.dtype)
        return quotient if site.op.type == "FloorDiv" else a - quotient * b

    return _without_minus_one(site, divide) if site.inputs[0].dtype.is_integer else None


def is_inf(site: Site) -> Tensor:
    return tf.abs(site.inputs[0]) >= math.inf


def is_finite(site: Site) -> Tensor:
    return nonfinite.is_finite(site.inputs[0])


def compare(site: Site) -> Tensor | None:
    """LiteRT takes small integers for quantised numbers, and aborts for want of a scale."""
    if not site.inputs[0].dtype.is_integer or site.inputs[0].dtype.size >= 4:
        return None
    a, b = (tf.cast(each, tf.int32) for each in site.inputs)
    return getattr(tf.raw_ops, site.op.type)(x=a, y=b)


def cast_to_bool(site: Site) -> Tensor | None:
    """ONNX Runtime drops a cast that another cast to bool follows, even one that takes 0.5 or 256 to zero."""
    (x,) = site.inputs
    if not site.op.outputs[0].dtype.is_bool or not (x.dtype.is_integer or x.dtype.is_floating):
        return None
    if x.dtype.size < 4:
        x = tf.cast(x, tf.int32 if x.dtype.is_integer else tf.float32)
    return tf.not_equal(x, 0)


def cast(site: Site) -> Tensor | None:
    """C leaves open what becomes of a float that does not fit the integer. This does what TensorFlow does on x86."""
    (x,) = site.inputs
    dtype = site.op.outputs[0].dtype
    bounds = site.bounds(x)
    fitting = of_type(dtype)
    if not x.dtype.is_floating or not dtype.is_integer:
        return None
    if not bounds.nan and fitting.low - 1 < bounds.low and bounds.high < fitting.high + 1:
        return None
    problem = f"a value does not fit {dtype.name}"
    value = tf.cast(x, tf.float32)
    if dtype in (tf.int32, tf.int64):
        fits = tf.abs(value) < fitting.high
        if site.in_fallback:
            return tf.where(fits, site.op.outputs[0], tf.constant(dtype.min, dtype))
        site.expect(tf.reduce_max(tf.abs(value)) < fitting.high, problem)
        return None
    if dtype.size >= 4:
        site.expect((value > -1) & (value < fitting.high), problem)
        return None
    if bounds.nan:
        site.expect(nonfinite.has_no_nan(value), problem)
    if bounds.magnitude > tf.int32.max:
        site.expect(tf.reduce_max(tf.abs(value)) < float(tf.int32.max), problem)
    # A small integer is saturated where TensorFlow converts many values at once, as in a picture. The few that are left
    # over at the end of a tensor may be wrapped instead.
    row_size = x.shape[1:].num_elements()
    if row_size is None or row_size % _VALUES_AT_ONCE:
        left_over = tf.reshape(value, [-1])[-_VALUES_AT_ONCE:]
        fits = (left_over > fitting.low - 1) & (left_over < fitting.high + 1)
        site.expect(fits | tf.equal(tf.size(x) % _VALUES_AT_ONCE, 0), problem)
    return tf.cast(tf.clip_by_value(value, fitting.low, fitting.high), dtype)


def gelu_part(site: Site) -> Tensor | None:
    """LiteRT has the error function only as part of GELU, which the fallback takes apart."""
    return error_function(site) if site.in_fallback else None


def error_function(site: Site) -> Tensor:
    (x,) = site.inputs
    t = 1 / (1 + tf.abs(x) * 0.5)
    tail = t * tf.exp(functools.reduce(lambda total, term: total * t + term, _ERFC_SERIES) - x * x)
    complement = tf.where(x < 0, 2 - tail, tail)
    if site.op.type == "Erfc":
        return complement
    return tf.where(tf.abs(x) < 0.05, x * (1 - x * x / 3) * (2 / math.sqrt(math.pi)), 1 - complement)


def fake_quantise(site: Site) -> Tensor:
    """The converter would take it for a request to run the layers around it in int8."""
    x, *ends = site.inputs
    low, high = ends or (tf.constant(site.attr("min")), tf.constant(site.attr("max")))
    least = float(site.attr("narrow_range"))
    most = float(2 ** site.attr("num_bits") - 1)
    step = (high - low) / (most - least)
    zero = tf.floor(tf.clip_by_value(least - low / step, least, most) + 0.5)
    start = (least - zero) * step
    end = (most - zero) * step
    return (tf.floor((tf.maximum(tf.minimum(x, end), start) - start) * (1 / step) + 0.5) + (least - zero)) * step


def idle_dropout(site: Site) -> Tensor:
    """Dropout that keeps everything still draws its numbers. Any will do, so they become zeros."""
    tensor = site.op.outputs[0]
    drawn = Bounds(0, 1 - 2**-23)
    while len(readers := tensor.consumers()) == 1:
        (op,) = readers
        given = [drawn if each is tensor else site.bounds(each) for each in op.inputs]
        keeps_all = op.type == "GreaterEqual" and given[0].low >= given[1].high
        if op.type in ("Add", "AddV2", "Mul", "Floor"):
            tensor = op.outputs[0]
            drawn = of_output(op, 0, given)
        elif not keeps_all:
            break
        if keeps_all or drawn.low == drawn.high:
            return tf.zeros(site.inputs[0], site.op.outputs[0].dtype)
    raise Unsupported("draws other random numbers than TensorFlow")


def one_hot(site: Site) -> Tensor:
    """An index out of range gives a row of zeros. Engines wrap it, or look it up in the next layer's weights."""
    indices, depth, on, off = site.inputs
    safe, known = _known_indices(indices, depth)
    hot = tf.one_hot(safe, depth, on, off, site.attr("axis"))
    return tf.where(tf.expand_dims(known, site.attr("axis")), hot, off, _HOT_OR_OFF)


def lookup(site: Site) -> Tensor | None:
    """A one-hot row times a matrix is a row of the matrix, and far quicker to find as one."""
    source = site.inputs[0].op
    table = site.inputs[1]
    if source.type != "SelectV2" or _HOT_OR_OFF not in source.name:
        return None
    known = source.inputs[0]
    source = source.inputs[1].op
    if source.type != "OneHot" or site.attr("transpose_a") or site.attr("transpose_b") or source.get_attr("axis") == 0:
        return None
    safe, depth, on, off = source.inputs
    plain = (tf.get_static_value(on), tf.get_static_value(off)) == (1, 0) and site.bounds(table).finite
    if not plain or tf.get_static_value(depth) != table.shape[0]:
        return None
    return tf.gather(table, safe) * tf.cast(known, table.dtype)


def _known_indices(indices: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
    """The indices as int32 with zero for each that is out of range, and which are in range."""
    indices = indices if indices.dtype == tf.int64 else tf.cast(indices, tf.int32)
    known = (indices >= 0) & (indices < tf.cast(depth, indices.dtype))
    return tf.cast(indices, tf.int32) * tf.cast(known, tf.int32), known


def resize_integers(site: Site) -> Tensor | None:
    """The result is of floats anyway, and engines would take the pixels for quantised numbers."""
    x, size = site.inputs
    if x.dtype.is_floating:
        return None
    settings = {name: site.attr(name) for name in ("align_corners", "half_pixel_centers")}
    return tf.raw_ops.ResizeBilinear(images=tf.cast(x, tf.float32), size=size, **settings)


def unpack(site: Site) -> list[Tensor] | None:
    """LiteRT refuses an empty tensor, such as the boxes of a picture with nothing in it."""
    (x,) = site.inputs
    if x.shape.is_fully_defined() or x.shape.rank is None:
        return None
    axis = site.attr("axis") % x.shape.rank
    if x.shape[axis] is None:
        site.require(tf.equal(tf.shape(x)[axis], site.attr("num")), f"an axis must have {site.attr('num')} entries")
    if site.rows_independent and not site.in_fallback:
        return None
    return [x[(slice(None),) * axis + (index,)] for index in range(site.attr("num"))]


def reverse(site: Site) -> Tensor | None:
    """LiteRT takes neighbouring axes only."""
    x = site.inputs[0]
    axes = tf.get_static_value(site.inputs[1])
    if axes is None or len(axes) < 2:
        return None
    for axis in axes:
        x = tf.reverse(x, [axis])
    return x


def segment_sum(site: Site) -> Tensor:
    """LiteRT refuses a segment with no members."""
    values, segments = site.inputs
    segments = tf.cast(segments, tf.int32)
    before = tf.concat([[0], segments], 0)
    site.require(segments >= before[:-1], "segment numbers must be sorted, from 0 up", callers_fault=False)
    return tf.math.unsorted_segment_sum(values, segments, tf.maximum(tf.reduce_max(before), 0) + 1)


def broadcast_shapes(site: Site) -> Tensor:
    """LiteRT aborts on shapes that do not fit each other."""
    rank = tf.maximum(*map(tf.size, site.inputs))
    a, b = (tf.pad(each, [[rank - tf.size(each), 0]], constant_values=1) for each in site.inputs)
    site.require(tf.equal(a, b) | tf.equal(a, 1) | tf.equal(b, 1), "its shapes do not broadcast")
    return tf.where(tf.equal(a, 1), b, a)


def suppress_overlaps(site: Site) -> list[Tensor]:
    """Engines pad the list of boxes, break ties in any order, and differ on an overlap that equals the threshold.

    So the engine is given the candidates in TensorFlow's order, with their ranks for scores.
    """
    boxes, scores, most, overlap, *rest = site.inputs
    if site.op.type.endswith("V5") and tf.get_static_value(rest[1]) != 0:
        raise Unsupported("breaks ties in soft non-max suppression otherwise than TensorFlow")
    candidates = tf.cast(tf.where(scores > (rest[0] if rest else -math.inf))[:, 0], tf.int32)
    order = tf.gather(candidates, tf.math.top_k(tf.gather(scores, candidates), tf.size(candidates)).indices)
    ordered = tf.gather(boxes, order)
    if not site.bounds(boxes).finite:
        site.expect(nonfinite.is_moderate(ordered), nonfinite.PROBLEM)
    chosen, count = tf.raw_ops.NonMaxSuppressionV4(
        boxes=_set_apart(ordered, overlap),
        scores=tf.cast(tf.size(order) - tf.range(tf.size(order)), tf.float32),
        max_output_size=most,
        iou_threshold=tf.minimum(overlap * np.nextafter(np.float32(1), 2) + 1e-30, 1),
        score_threshold=0.0,
        pad_to_max_output_size=True,
    )
    indices = tf.gather(order, chosen[:count])
    if site.op.type.endswith(("V2", "V3")):
        return [indices]
    lists = [indices, tf.gather(scores, indices)] if site.op.type.endswith("V5") else [indices]
    if site.attr("pad_to_max_output_size"):
        lists = [tf.pad(each, [[0, most - count]]) for each in lists]
    return [*lists, count]


def _set_apart(boxes: Tensor, overlap: Tensor) -> Tensor:
    """LiteRT picks a box again unless it overlaps itself. So one with no area becomes a square far from all others."""
    area = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    side = tf.reduce_max(tf.concat([tf.reshape(tf.abs(boxes), [-1]), [1.0]], 0))
    places = tf.cast(tf.range(tf.shape(boxes)[0]), tf.float32)
    squares = (places[:, None] * [0, 2, 0, 2] + [2, 2, 3, 3]) * side
    # Nothing is suppressed by a threshold of 1.
    return tf.where(((tf.abs(area) > 0) & (overlap < 1))[:, None], boxes, squares)
