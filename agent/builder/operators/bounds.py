"""Works out which values each tensor can take, so that guards go only where NaN or infinity can arise.

It is interval arithmetic with one shortcut. Plain intervals grow with each layer until every deep network seems able
to overflow. So a value of unknown size counts as `MODERATE`, and stays so when it is summed or multiplied by a weight.
Only a product of unknown values grows, and a product of three can overflow.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from agent.engines.layout import MODERATE

LARGEST = float(np.finfo(np.float32).max)
# From here on a sum may overflow, and a reciprocal is flushed to zero.
NEAR_LARGEST = 1e37
# Smaller numbers are flushed to zero.
SMALLEST = float(np.finfo(np.float32).tiny)
_LONGEST_AXIS = 1e8


class Bounds(NamedTuple):
    low: float = -MODERATE
    high: float = MODERATE
    nan: bool = False

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def infinite(self) -> bool:
        return self.magnitude == math.inf

    @property
    def finite(self) -> bool:
        return not self.nan and not self.infinite

    @property
    def has_zero(self) -> bool:
        return self.low < SMALLEST and self.high > -SMALLEST

    def within(self, low: float, high: float) -> "Bounds":
        return Bounds(min(max(self.low, low), high), max(min(self.high, high), low), self.nan)


ANYTHING = Bounds(-math.inf, math.inf, nan=True)

# Takes the operation and its inputs' bounds.
Rule = Callable[..., Bounds]


def of_array(array: Any) -> Bounds:
    array = np.asarray(array)
    if array.dtype.kind not in "fiub" or not array.size:
        return Bounds()
    low = float(array.min())
    high = float(array.max())
    return ANYTHING if math.isnan(low) else Bounds(low, high)


def of_type(dtype: Any) -> Bounds:
    if dtype.is_bool:
        return Bounds(0, 1)
    return Bounds(float(dtype.min), float(dtype.max)) if dtype.is_integer else Bounds()


def hull(parts: Sequence[Bounds]) -> Bounds:
    return Bounds(min(each.low for each in parts), max(each.high for each in parts), any(each.nan for each in parts))


def of_output(op: Any, index: int, inputs: Sequence[Bounds]) -> Bounds:
    dtype = op.outputs[index].dtype
    if op.type in _MOVING:
        return hull(inputs[_MOVING[op.type]])
    if not holds_floats(op.outputs[index]):
        return _of_whole_numbers(op, inputs, dtype)
    if op.type not in _RULES:
        return _weighted_sum(op, *inputs)
    with np.errstate(all="ignore"):
        low, high, nan = _RULES[op.type](op, *inputs)
    largest = 65504 if dtype == tf.float16 else LARGEST
    nan = nan or any(each.nan for each in inputs)
    return Bounds(-math.inf if low < -largest else min(low, largest), math.inf if high > largest else high, nan)


def holds_floats(tensor: Any) -> bool:
    """A variant is a list of tensors."""
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex or tensor.dtype == tf.variant)


def moves_values(op: Any) -> bool:
    """Whether it only copies values, and so treats NaN and infinity like any other."""
    return op.type in _MOVING or op.type in (*_PADDING, "ZerosLike", "OnesLike", "Shape", "ShapeN", "Size", "Rank")


def reduces_free_axis(op: Any) -> bool:
    """Such an axis may be empty."""
    shape = op.inputs[0].shape
    axes = tf.get_static_value(op.inputs[1])
    return shape.rank is None or axes is None or any(not shape[int(axis)] for axis in np.ravel(axes))


def _of_whole_numbers(op: Any, inputs: Sequence[Bounds], dtype: Any) -> Bounds:
    whole = of_type(dtype)
    if op.type in ("Shape", "ShapeN", "Size", "Rank", "ArgMax", "ArgMin", "Where", "TensorArraySizeV3"):
        return Bounds(0, _LONGEST_AXIS)
    if op.type == "Cast" and inputs[0].finite and whole.low <= inputs[0].low and inputs[0].high <= whole.high:
        return Bounds(math.trunc(inputs[0].low), math.trunc(inputs[0].high)) if dtype.is_integer else whole
    return whole


def _rising(function: Callable[[Any], Any], least: float = -math.inf) -> Rule:
    """For a function that never falls, and gives NaN below `least`."""

    def rule(op: Any, x: Bounds, *_: Bounds) -> Bounds:
        low, high = function(np.maximum([x.low, x.high], least))
        return Bounds(float(low), float(high), x.low < least)

    return rule


def _between(low: float, high: float) -> Rule:
    """For a function that gives NaN for an infinity."""
    return lambda op, x, *_: Bounds(low, high, x.infinite)


def _as_float(op: Any, x: Bounds) -> Bounds:
    """A whole number that may be any is as unknown as a float input, so that a product of two is seen to be huge."""
    return hull([x, Bounds(0 if x.low >= 0 else -MODERATE, MODERATE)]) if x.high >= tf.int32.max else x


def _negated(x: Bounds) -> Bounds:
    return Bounds(-x.high, -x.low, x.nan)


def _absolute(op: Any, x: Bounds) -> Bounds:
    return Bounds(max(x.low, -x.high, 0), x.magnitude, x.nan)


def _add(op: Any, a: Bounds, b: Bounds) -> Bounds:
    if (a.high == math.inf and b.low == -math.inf) or (b.high == math.inf and a.low == -math.inf):
        return ANYTHING
    most = max(a.magnitude, b.magnitude, MODERATE)
    return Bounds(a.low + b.low, a.high + b.high).within(-most, most)


def _subtract(op: Any, a: Bounds, b: Bounds) -> Bounds:
    difference = _add(op, a, _negated(b))
    (minuend, subtrahend) = op.inputs
    # As in a softmax that is written out.
    if subtrahend.op.type == "Max" and subtrahend.op.inputs[0] is minuend and subtrahend.op.get_attr("keep_dims"):
        return difference.within(-math.inf, 0)
    return difference


def _multiply(op: Any, a: Bounds, b: Bounds) -> Bounds:
    corners = np.nan_to_num(np.outer(a[:2], b[:2]), nan=0, posinf=math.inf, neginf=-math.inf)
    # A constant such as -1e30 is there to make a mask of zeros and ones, and not to overflow.
    unknown = [each.magnitude for each in (a, b) if each.magnitude >= MODERATE and each.low != each.high]
    most = max(math.prod(unknown), a.magnitude, b.magnitude, MODERATE)
    nan = (a.infinite and b.has_zero) or (b.infinite and a.has_zero)
    product = Bounds(float(corners.min()), float(corners.max()), nan).within(-most, most)
    squares = op.type == "Mul" and op.inputs[0] is op.inputs[1]
    return product.within(0, math.inf) if squares else product


def _square(op: Any, x: Bounds) -> Bounds:
    size = _absolute(op, x)
    return Bounds(size.low * size.low, size.high * size.high, x.nan)


def _reciprocal(op: Any, x: Bounds) -> Bounds:
    return Bounds(-math.inf, math.inf, x.nan) if x.has_zero else Bounds(1 / x.high, 1 / x.low, x.nan)


def _divide(op: Any, a: Bounds, b: Bounds) -> Bounds:
    return _multiply(op, a, _reciprocal(op, b))


def _power(op: Any, base: Bounds, exponent: Bounds) -> Bounds:
    if base.low >= 0:
        corners = np.power.outer(base[:2], exponent[:2])
        return Bounds(float(corners.min()), float(corners.max()))
    if exponent.low == exponent.high and exponent.low >= 0 and exponent.low % 1 == 0:
        most = float(np.power(base.magnitude, exponent.low))
        return Bounds(-most if exponent.low % 2 else 0, most)
    return ANYTHING


def _sum(op: Any, x: Bounds, *_: Bounds) -> Bounds:
    most = max(x.magnitude, MODERATE) if x.magnitude < NEAR_LARGEST else math.inf
    return Bounds(-most if x.low < 0 else 0, most if x.high > 0 else 0, x.low == -math.inf and x.high == math.inf)


def _mean(op: Any, x: Bounds, *_: Bounds) -> Bounds:
    return x._replace(nan=_sum(op, x).nan or reduces_free_axis(op))


def _weighted_sum(op: Any, *inputs: Bounds) -> Bounds:
    floats = [each for each, tensor in zip(inputs, op.inputs, strict=True) if holds_floats(tensor)]
    if not all(each.finite for each in floats):
        return ANYTHING
    most = max([MODERATE, *(each.magnitude for each in floats)])
    return Bounds(-most, most) if most < NEAR_LARGEST else ANYTHING


def _matrix_product(op: Any, *factors: Bounds) -> Bounds:
    product = functools.reduce(functools.partial(_multiply, op), factors)
    return _sum(op, product) if product.finite else ANYTHING


def _softmax(op: Any, x: Bounds) -> Bounds:
    return Bounds(0, 1, x.infinite)


_FIRST = slice(0, 1)
_ALL = slice(None)
_PADDING = ("Pad", "SpaceToBatchND", "MatrixDiag", "MatrixBandPart")
# Which inputs the values come from.
_MOVING = {
    **dict.fromkeys(
        (
            "Identity", "StopGradient", "PreventGradient", "Snapshot", "PlaceholderWithDefault", "EnsureShape",
            "CheckNumerics", "CheckNumericsV2", "Reshape", "ExpandDims", "Squeeze", "Transpose", "Unpack", "SplitV",
            "Slice", "StridedSlice", "Tile", "BroadcastTo", "MirrorPad", "ReverseV2", "ReverseSequence", "Roll",
            "SpaceToDepth", "DepthToSpace", "BatchToSpaceND", "Gather", "GatherV2", "GatherNd",
            "ResizeNearestNeighbor", "Switch", "Enter", "Exit", "NextIteration",
        ),
        _FIRST,
    ),
    **dict.fromkeys(("IdentityN", "Pack", "Merge"), _ALL),
    **dict.fromkeys(("Select", "SelectV2", "Concat", "Split", "Fill"), slice(1, None)),
    "ConcatV2": slice(0, -1),
    "XlaDynamicUpdateSlice": slice(0, 2),
    "PadV2": slice(0, None, 2),
    "OneHot": slice(2, None),
}  # fmt: skip

# What is not here is taken for a weighted sum: finite if its inputs are, and otherwise anything.
_RULES: dict[str, Rule] = {
    "Cast": _as_float,
    **dict.fromkeys(_PADDING, lambda op, x, *_: hull([x, Bounds(0, 0)])),
    "ZerosLike": lambda op, x: Bounds(0, 0),
    "OnesLike": lambda op, x: Bounds(1, 1),
    "Bitcast": lambda op, x: ANYTHING,
    "Neg": lambda op, x: _negated(x),
    "Abs": _absolute,
    "ComplexAbs": lambda op, x: Bounds(0, x.magnitude),
    "Sign": _rising(np.sign),
    "Floor": _rising(np.floor),
    "Ceil": _rising(np.ceil),
    "Round": _rising(np.rint),
    "Rint": _rising(np.rint),
    "Relu": lambda op, x: x.within(0, math.inf),
    "Relu6": lambda op, x: x.within(0, 6),
    "Sigmoid": lambda op, x: Bounds(0, 1),
    "Tanh": _rising(np.tanh),
    "Erf": lambda op, x: Bounds(-1, 1),
    "Erfc": lambda op, x: Bounds(0, 2),
    "Softplus": _rising(lambda x: np.logaddexp(x, 0)),
    "Softsign": _between(-1, 1),
    "Sin": _between(-1, 1),
    "Cos": _between(-1, 1),
    "Softmax": _softmax,
    "Exp": _rising(np.exp),
    "Expm1": _rising(np.expm1),
    "Log": _rising(lambda x: np.log(np.where(x < SMALLEST, 0, x)), least=0),
    "Log1p": _rising(np.log1p, least=-1),
    "Sqrt": _rising(np.sqrt, least=0),
    "Rsqrt": lambda op, x: _reciprocal(op, _RULES["Sqrt"](op, x)),
    "Reciprocal": _reciprocal,
    "Inv": _reciprocal,
    "Square": _square,
    "SquaredDifference": lambda op, a, b: _square(op, _add(op, a, _negated(b))),
    "Pow": _power,
    "Sub": _subtract,
    "Maximum": lambda op, a, b: Bounds(max(a.low, b.low), max(a.high, b.high)),
    "Minimum": lambda op, a, b: Bounds(min(a.low, b.low), min(a.high, b.high)),
    "FloorDiv": lambda op, a, b: _RULES["Floor"](op, _divide(op, a, b)),
    "TruncateDiv": lambda op, a, b: _rising(np.trunc)(op, _divide(op, a, b)),
    "FloorMod": lambda op, a, b: Bounds(min(b.low, 0), max(b.high, 0), b.has_zero or a.infinite),
    "Mean": _mean,
    "Max": lambda op, x, _: x._replace(low=-math.inf) if reduces_free_axis(op) else x,
    "Min": lambda op, x, _: x._replace(high=math.inf) if reduces_free_axis(op) else x,
    # A segment with no members gives the furthest finite float.
    "UnsortedSegmentMax": lambda op, x, *_: hull([x, Bounds(-LARGEST, -LARGEST)]),
    "UnsortedSegmentMin": lambda op, x, *_: hull([x, Bounds(LARGEST, LARGEST)]),
    "AvgPool": lambda op, x: x._replace(nan=_sum(op, x).nan),
    "MaxPool": lambda op, x: x,
    "TopKV2": lambda op, x, _: x,
    "ResizeBilinear": lambda op, x, _: x if x.finite else ANYTHING,
    **dict.fromkeys(("Add", "AddV2", "BiasAdd"), _add),
    **dict.fromkeys(("Mul", "MulNoNan"), _multiply),
    **dict.fromkeys(("Div", "RealDiv", "DivNoNan", "Xdivy"), _divide),
    **dict.fromkeys(("Sum", "Cumsum"), _sum),
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"), _matrix_product),
    **dict.fromkeys(("Prod", "UnsortedSegmentProd", "Xlogy", "Xlog1py"), lambda op, *_: ANYTHING),
}
