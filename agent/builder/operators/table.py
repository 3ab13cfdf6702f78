"""The TensorFlow operators that each light engine may be given. What is not listed does not go to that engine.

A row says that the engine computes the operator as TensorFlow does, for the types that it names, once its steps have
been applied. NaN and infinity are left to `nonfinite`. To add a row, add an example to tests/operators/examples.py.
"""

from typing import NamedTuple

from agent.builder.operators import checks, rewrites, windows
from agent.builder.operators.site import Rewrite

FLOAT = frozenset({"float32"})
NUMBERS = FLOAT | {"int32", "int64"}
COMPARABLE = NUMBERS | {"uint8", "int8", "uint16", "int16", "bool"}
ANY = COMPARABLE | {"float16", "float64", "uint32", "uint64", "complex64"}


class Row(NamedTuple):
    # Of the attribute T, for an operator that has one.
    types: frozenset[str] = ANY
    # Checks and rewrites. At most one may replace any one operation.
    steps: tuple[Rewrite, ...] = ()
    # Why the engine is not given it. It follows the engine's name.
    refusal: str | None = None


def _same(names: str, types: frozenset[str], *steps: Rewrite) -> dict[str, Row]:
    return dict.fromkeys(names.split(), Row(types, steps))


def _without(table: dict[str, Row], names: str) -> dict[str, Row]:
    return {name: row for name, row in table.items() if name not in names.split()}


def _never(names: str, refusal: str) -> dict[str, Row]:
    return dict.fromkeys(names.split(), Row(refusal=refusal))


_SUPPRESSIONS = "NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5"
_FAKE_QUANTISERS = "FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel"
_UNSORTED_SEGMENTS = "UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin"
_TENSOR_LISTS = "TensorListFromTensor TensorListReserve TensorListGetItem TensorListSetItem TensorListStack"

_COMMON = {
    # Arithmetic
    **_same("Abs Neg Sign Square Relu Add AddV2 Sub Mul Maximum Minimum SquaredDifference", NUMBERS),
    **_same("Ceil Floor Round Rint Sqrt Rsqrt Reciprocal Inv Exp Log Sin Cos RealDiv", FLOAT),
    **_same("Relu6 Elu Selu LeakyRelu Sigmoid Tanh Softsign Softmax LogSoftmax Erf Erfc", FLOAT),
    **_same("DivNoNan MulNoNan Xdivy Xlogy Atan2 L2Loss IsNan", FLOAT),
    **_same("Div TruncateDiv FloorDiv FloorMod", NUMBERS, checks.divisor, rewrites.divide_integers),
    **_same("AddN", NUMBERS, checks.same_shapes),
    **_same("Pow", NUMBERS, rewrites.power),
    **_same("Softplus", FLOAT, rewrites.softplus),
    **_same("Log1p", FLOAT, rewrites.log1p),
    **_same("Expm1", FLOAT, rewrites.expm1),
    **_same("IsInf", FLOAT, rewrites.is_inf),
    **_same("IsFinite", FLOAT, rewrites.is_finite),
    **_same("RandomUniform", ANY, rewrites.idle_dropout),
    **_same("Cast", ANY, rewrites.cast),
    **_same(_FAKE_QUANTISERS, FLOAT, rewrites.fake_quantise),
    **_same("Equal NotEqual Less LessEqual Greater GreaterEqual", COMPARABLE, rewrites.compare),
    **_same("LogicalAnd LogicalOr LogicalNot Any All Select SelectV2", ANY),
    **_same("BitwiseXor RightShift Bucketize", NUMBERS),
    **_same("Sum Mean Prod Max Min Cumsum TopKV2", NUMBERS),
    **_same("ArgMax ArgMin", NUMBERS | {"uint8"}),
    # Layers
    **_same("BiasAdd Einsum FusedBatchNorm FusedBatchNormV3 LRN", FLOAT),
    **_same("ResizeBilinear", FLOAT | {"uint8", "int32"}, rewrites.resize_integers),
    **_same("Conv2DBackpropInput Conv3DBackpropInputV2", FLOAT),
    **_same("MatMul", FLOAT, checks.inner_sizes, rewrites.lookup),
    **_same("BatchMatMul BatchMatMulV2 BatchMatMulV3", FLOAT, checks.inner_sizes),
    **_same("Conv2D Conv3D DepthwiseConv2dNative MaxPool AvgPool", FLOAT, windows.check),
    **_same("RFFT RFFT2D ComplexAbs Real Imag", ANY),
    # Looking up
    **_same("Gather GatherV2 GatherNd", ANY, checks.gather),
    **_same("TensorScatterUpdate TensorScatterAdd", NUMBERS, checks.gather),
    **_same("ScatterNd", NUMBERS, checks.scatter_nd),
    **_same("OneHot", ANY, rewrites.one_hot),
    **_same("ReverseSequence", ANY, checks.sequence_lengths),
    **_same(_UNSORTED_SEGMENTS, NUMBERS, checks.segments),
    **_same("SegmentSum", NUMBERS, rewrites.segment_sum),
    **_same("Where Unique", COMPARABLE),
    **_same(_SUPPRESSIONS, FLOAT, rewrites.suppress_overlaps),
    # Moving values about
    **_same("Identity IdentityN StopGradient PreventGradient Snapshot PlaceholderWithDefault", ANY),
    **_same("Shape Size Rank ZerosLike OnesLike Fill Range BroadcastTo Tile", ANY),
    **_same("Bitcast", ANY, checks.bits),
    **_same("Reshape ExpandDims Squeeze Transpose Concat ConcatV2 Pack Unpack Split SplitV ReverseV2", ANY),
    **_same("Pad PadV2 MirrorPad SpaceToDepth DepthToSpace SpaceToBatchND BatchToSpaceND ResizeNearestNeighbor", ANY),
    **_same("MatrixDiag MatrixDiagV3 MatrixSetDiagV3 MatrixBandPart", ANY),
    **_same("Slice", ANY, checks.plain_slice),
    **_same("StridedSlice", ANY, checks.strided_slice),
    **_same("BroadcastArgs", ANY, rewrites.broadcast_shapes),
    # Checks and control. `walk` makes a guard of each Assert, and looks inside branches and loops.
    **_same("Assert", ANY),
    **_same("CheckNumerics CheckNumericsV2", FLOAT, checks.numerics),
    **_same("EnsureShape", ANY, checks.stated_shape),
    **_same(f"If StatelessIf While StatelessWhile Switch Merge {_TENSOR_LISTS}", ANY),
    **_never("SparseToDense", "does not check the indices of a sparse tensor"),
}

_LITERT = {
    **_without(_COMMON, _TENSOR_LISTS),
    **_same("Sin Cos", FLOAT, rewrites.sine),
    **_same("Erf Erfc", FLOAT, rewrites.gelu_part),
    **_same("Rsqrt", FLOAT, rewrites.rsqrt),
    **_same("Sqrt", FLOAT, rewrites.sqrt),
    **_same("Sum", NUMBERS, rewrites.total),
    **_same("Mul", NUMBERS, rewrites.multiply),
    **_same("FloorDiv", NUMBERS, rewrites.floor_divide),
    **_same("DivNoNan", FLOAT, rewrites.divide_or_zero),
    **_same("Conv2D DepthwiseConv2dNative", FLOAT, windows.check_in_fallback),
    **_same("Unpack", ANY, rewrites.unpack),
    **_same("ReverseV2", ANY, rewrites.reverse),
    # Its own kernels refuse a division of integers by zero, and an index out of range.
    **_same("Div TruncateDiv FloorMod", NUMBERS, rewrites.divide_integers),
    **_same("ScatterNd", NUMBERS),
    **_same("Gather GatherV2 GatherNd", ANY, checks.gather_after_assertion),
    # `lowering` writes to a list with it.
    **_same("XlaDynamicUpdateSlice", NUMBERS | {"bool"}),
}

_TF1_LOOPS = "Enter Exit NextIteration LoopCond TensorArrayV3 TensorArraySizeV3"

# tf2onnx has no conversion of these.
_NOT_IN_ONNX = "Bitcast Bucketize Imag Inv L2Loss MulNoNan PlaceholderWithDefault PreventGradient Rank Real Snapshot"

_ONNX = {
    **_without(_COMMON, f"{_NOT_IN_ONNX} Xdivy Xlogy"),
    **_same("Relu TopKV2", FLOAT),
    **_same("Pow RealDiv Reciprocal", FLOAT, checks.sign_of_zero),
    **_same("Div", NUMBERS, checks.divisor, checks.sign_of_zero, rewrites.divide_integers),
    **_same("Sum Prod", NUMBERS, checks.exact_total),
    **_same("FloorDiv", NUMBERS, checks.divisor, checks.sign_of_zero, rewrites.floor_divide_integers),
    **_same("FloorMod", NUMBERS - FLOAT, checks.divisor, rewrites.floor_divide_integers),
    **_same("Cast", ANY, checks.kept_rounding, rewrites.cast, rewrites.cast_to_bool),
    **_same("ComplexAbs", ANY, checks.squared_parts),
    **_same("MatMul", FLOAT, rewrites.lookup),
    **_same("SplitV", ANY, checks.stated_parts),
    **_same("StridedSlice", ANY, checks.fixed_sizes, checks.strided_slice),
    **_same("Mean", FLOAT, checks.something_to_average),
    **_same("Sigmoid", FLOAT, rewrites.sigmoid),
    **_same("Erfc", FLOAT, rewrites.error_function),
    **_same("Pad PadV2 MirrorPad", ANY, checks.paddings),
    **_same("Range", ANY, checks.direction),
    **_same("Conv2DBackpropInput Conv3DBackpropInputV2", FLOAT, checks.transposed_size),
    **_same("TensorListSetItem", ANY, checks.appending),
    **_same("TensorListStack", ANY, checks.filled_list),
    **_same(f"{_TF1_LOOPS} TensorArrayScatterV3", ANY),
    **_same("TensorArrayWriteV3", ANY, checks.appending),
    **_same("TensorArrayGatherV3", ANY, checks.whole_array),
    **_same("TensorArrayReadV3", ANY, checks.last_of_array),
    **_never("TruncateDiv Atan2", "has only a rough likeness of TruncateDiv and Atan2"),
    **_never("BitwiseXor RightShift", "treats the bits of a signed integer otherwise"),
    **_never(f"SegmentSum {_UNSORTED_SEGMENTS}", "does not check or skip segment numbers as TensorFlow does"),
    **_never("ScatterNd", "keeps only one of two values for the same place"),
    **_never("MatrixBandPart", "takes a band by multiplying, so that NaN spreads beyond it"),
}

_XLA = {
    **_COMMON,
    **_same("Pow", FLOAT),
    **_same("TensorListGetItem TensorListSetItem", ANY, checks.list_index),
    **_same("RealDiv", FLOAT, checks.large_divisor),
    **_same("Range Fill Tile BroadcastTo Pad", ANY, checks.fixed_sizes),
    **_same("Slice", ANY, checks.fixed_sizes, checks.plain_slice),
    **_same("StridedSlice", ANY, checks.fixed_sizes, checks.strided_slice),
    **_never(f"Where Unique SegmentSum {_SUPPRESSIONS}", "pads a list whose length depends on values"),
    **_never("Switch Merge", "does not support a TF1 branch"),
    **_never("RightShift", "shifts otherwise by a negative or a large amount"),
    **_never("Enter", "does not support a TF1 loop, such as dynamic_rnn"),
}

# By export.
TABLES = {"litert": _LITERT, "onnx": _ONNX, "xla": _XLA, "xla-fp16": _XLA}
