"""Small graphs that use each TensorFlow operator. Each takes tensors of shape [rows, 4, 6, 2].

A key is the operator's name, with a variant after a slash. Keys that start with "+" are patterns that converters fuse.
The names of a function's parameters give its inputs' types: see `KINDS`.
"""

import inspect
from unittest import mock

import numpy as np
import tensorflow as tf

raw, nn, math = tf.raw_ops, tf.nn, tf.math

SHAPE = (None, 4, 6, 2)
_FREE = (None, None, None, 2)
KINDS = {
    "x": (tf.float32, SHAPE),
    "y": (tf.float32, SHAPE),
    "i": (tf.int32, SHAPE),
    "j": (tf.int32, SHAPE),
    "big": (tf.int64, SHAPE),
    "other_big": (tf.int64, SHAPE),
    "byte": (tf.uint8, SHAPE),
    "other_byte": (tf.uint8, SHAPE),
    "p": (tf.bool, SHAPE),
    "q": (tf.bool, SHAPE),
    # Of any height and width.
    "free": (tf.float32, _FREE),
    "other_free": (tf.float32, _FREE),
}
_WHOLE = {"int32": ("i", "j"), "int64": ("big", "other_big"), "uint8": ("byte", "other_byte")}


def weights(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def rows(x):
    return tf.reshape(x, [-1, 48])


def flat(x):
    return tf.reshape(x, [-1])


def found(x):
    """A list of any length, from none upward."""
    return tf.gather(tf.reshape(x, [-1, 2]), tf.where(flat(x[..., 0]) > 1)[:, 0])


def conv(x, padding="SAME", stride=1, **more):
    return nn.conv2d(x, weights(3, 3, 2, 2), stride, padding, **more) + weights(2)


def wide(x, activation=tf.identity):
    """Large enough for Winograd's method."""
    picture = tf.tile(x, [1, 8, 6, 8])
    return activation(nn.conv2d(picture, weights(3, 3, 16, 16), 1, "SAME") + weights(16))[:, 1:5, -6:, :2]


def volume(x):
    return x[..., None]


def checked(assertion, x):
    with tf.control_dependencies([assertion]):
        return tf.identity(x)


def suppressed(operator, x, **more):
    corners = np.abs(weights(48, 2))
    boxes = np.concatenate([corners, corners + 1], 1)
    return operator(boxes=boxes, scores=flat(x[0]), max_output_size=5, iou_threshold=0.5, **more)


def spectrum(x):
    return tf.signal.rfft(rows(x)[:, :32])


def looped(step, x):
    return tf.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, step(y)), (0, x))[1]


def scanned(x):
    """As a recurrent layer with a fixed batch does it."""
    steps = tf.reshape(x[0], [4, 1, 12])
    return tf.scan(lambda state, step: tf.tanh(state @ weights(12, 12) / 4 + step), steps, tf.zeros([1, 12]))


def collected(x):
    """Stacked as TensorFlow 1 did it, by asking the array for its size."""

    def stack(array):
        return array.gather(tf.range(raw.TensorArraySizeV3(handle=array.handle, flow_in=array.flow)))

    with mock.patch.object(tf.TensorArray, "stack", stack):
        return scanned(x)


def recurrent(free):
    """Over any number of steps, with a free batch."""
    steps = tf.transpose(free[:, :, 0], [1, 0, 2])
    return tf.scan(lambda state, step: tf.tanh(state @ weights(2, 2) / 4 + step), steps, tf.zeros_like(steps[0]))


def lengthened(free):
    """To more steps than a loop collects at once."""
    return recurrent(tf.tile(free, [1, 16, 1, 1]))


def looking_back(free):
    """The loop reads the list that it writes."""
    steps = tf.shape(free)[1]

    def step(n, state, items):
        state = tf.tanh(state + items.read(n) + free[:, n, 0])
        return n + 1, state, items.write(n + 1, state)

    items = tf.TensorArray(tf.float32, steps + 1, clear_after_read=False).write(0, free[:, 0, 0])
    return tf.while_loop(lambda n, *_: n < steps, step, (0, free[:, 0, 0], items))[2].stack()


def listed(x, i, *, grows=False):
    """Writes to the places that the request names, and leaves the others unwritten."""
    empty = tf.TensorArray(tf.float32, 4, dynamic_size=grows, clear_after_read=False)
    place = tf.minimum(i[0, 0, 0, 0], 9)
    filled = tf.while_loop(lambda n, _: n < 2, lambda n, items: (n + 1, items.write(place + n, x * 2)), (0, empty))[1]
    return filled.stack(), filled.size(), filled.read(i[0, 0, 0, 1])


def cut_short(x, i):
    """The loop may end before the list does."""
    steps = tf.clip_by_value(i[0, 0, 0, 0], 1, 3)
    empty = tf.TensorArray(tf.float32, 3)
    return tf.while_loop(lambda n, _: n < steps, lambda n, items: (n + 1, items.write(n, x)), (0, empty))[1].stack()


def nested(x, p):
    """A loop in a branch in a loop."""

    def step(pair):
        row, is_on = pair
        return tf.cond(is_on, lambda: looped(lambda y: tf.tanh(y) + row, row), lambda: -row)

    return tf.map_fn(step, (x, p[:, 0, 0, 0]), fn_output_signature=tf.float32)


def block_lstm(operator, x, **more):
    """`x` is one step or a sequence, of two features."""
    zeros = tf.zeros([tf.shape(x)[-2], 3])
    peepholes = dict(zip(("wci", "wcf", "wco"), weights(3, 3), strict=True))
    return operator(x=x, cs_prev=zeros + 0.5, h_prev=zeros, w=weights(5, 12), b=weights(12), **peepholes, **more)


def fused_lstm(operator, x, i, **more):
    steps = tf.cast(tf.clip_by_value(i[0, 0, 0, 0], 0, 4), tf.int64)
    results = block_lstm(operator, tf.transpose(x[:, :, 0], [1, 0, 2]), seq_len_max=steps, **more)
    return results.h, results.cs


def detections(boxes, scores, total=7, least=0.1, **more):
    """TensorFlow leaves the order of equal scores open, so each is its rank here."""
    ranks = tf.argsort(tf.argsort(rows(tf.where(math.is_finite(scores), scores, 0.0)), stable=True), stable=True)
    scores = tf.reshape(tf.cast(ranks, tf.float32), [-1, 12, 4])[:, : boxes.shape[1], :3] / 12 - 2
    return tf.image.combined_non_max_suppression(boxes, scores, 3, total, 0.2, least, **more)


def normalised(x):
    mean, variance = nn.moments(x, [1, 2], keepdims=True)
    return (x - mean) * math.rsqrt(variance + 1e-3)


def _typed(call, *names):
    """`call`, as a function whose parameters have these names."""

    def function(*tensors):
        return call(*tensors)

    function.kinds = names
    return function


def kinds_of(function):
    return getattr(function, "kinds", None) or function.__code__.co_varnames[: function.__code__.co_argcount]


def as_in_tf1(function):
    """With Switch and Merge in the place of If and While."""

    def traced(*tensors):
        tf.compat.v1.disable_control_flow_v2()
        try:
            return function(*tensors)
        finally:
            tf.compat.v1.enable_control_flow_v2()

    return _typed(traced, *kinds_of(function))


def _positional(name):
    inputs = list(inspect.signature(getattr(raw, name)).parameters)
    return lambda *tensors: getattr(raw, name)(**dict(zip(inputs, tensors, strict=False)))


def _each(names, *kinds, whole=()):
    examples = {}
    for name in names.split():
        examples[name] = _typed(_positional(name), *kinds)
        for dtype in whole:
            examples[f"{name}/{dtype}"] = _typed(_positional(name), *_WHOLE[dtype][: len(kinds)])
    return examples


def _reductions(names):
    examples = {}
    for name in names.split():
        reduce = _positional(name)
        examples[name] = lambda x, *, reduce=reduce: reduce(x, 2)
        examples[f"{name}/last"] = lambda x, *, reduce=reduce: reduce(rows(x), -1)
        examples[f"{name}/empty"] = lambda x, *, reduce=reduce: reduce(found(x), 0)
        examples[f"{name}/free"] = lambda free, *, reduce=reduce: reduce(free, 1)
        for dtype, (kind, _) in _WHOLE.items():
            examples[f"{name}/{dtype}"] = _typed(lambda n, reduce=reduce: reduce(n, 2), kind)
    return examples


def _casts():
    sources = {"float32": "x", "int32": "i", "int64": "big", "uint8": "byte", "bool": "p"}
    targets = ("float32", "float16", "float64", "int32", "int64", "int16", "int8", "uint8", "bool")
    return {
        f"Cast/{source}-{target}": _typed(lambda x, target=target: tf.cast(x, target), kind)
        for source, kind in sources.items()
        for target in targets
        if source != target
    }


_SIGNED = ("int32", "int64")
_ALL = (*_SIGNED, "uint8")
_POOL = {"ksize": [1, 2, 3, 1], "strides": [1, 2, 1, 1]}
_POOL_3D = {"ksize": [1, 2, 2, 1, 1], "strides": [1, 2, 2, 1, 1], "padding": "VALID"}
_NORM = {"scale": weights(2), "offset": weights(2), "mean": weights(2), "variance": [0.5, 2.0], "is_training": False}
_SEGMENTS = [0, 0, 2, 1]

# TensorFlow's own formula takes 1 from a number near it, or the logarithm of one, and so is good to 1e-7 at best.
CANCELLING = (
    *("Elu", "Selu", "Log", "Xlogy", "LogSoftmax", "+log-one-plus", "+exp-less-one", "+logsumexp", "+decibels"),
    *("+gelu", "+gelu-erf", "+gelu-tanh"),
)

EXAMPLES = {
    **_each("Abs Neg Sign Square Relu Relu6 ZerosLike OnesLike", "x", whole=_SIGNED),
    **_each("Ceil Floor Round Rint Sqrt Rsqrt Reciprocal Inv Exp Expm1 Log Log1p Sin Cos Tan", "x"),
    **_each("Elu Selu Sigmoid Tanh Softplus Softsign LeakyRelu Erf Erfc IsNan IsInf IsFinite L2Loss", "x"),
    **_each("Asin Acos Atan Sinh Cosh Asinh Acosh Atanh", "x"),
    **_each("Identity StopGradient PreventGradient Snapshot Softmax LogSoftmax LRN", "x"),
    **_each("Shape Size Rank", "free"),
    **_each("Add AddV2 Sub Mul Maximum Minimum Div FloorDiv FloorMod", "x", "y", whole=_ALL),
    **_each("Equal NotEqual Less LessEqual Greater GreaterEqual", "x", "y", whole=_ALL),
    **_each("SquaredDifference Pow Mod TruncateMod TruncateDiv", "x", "y", whole=_SIGNED),
    **_each("RealDiv DivNoNan MulNoNan Xdivy Xlogy Xlog1py Atan2", "x", "y"),
    **_each("BitwiseXor BitwiseAnd BitwiseOr RightShift LeftShift", "i", "j"),
    **_each("LogicalAnd LogicalOr", "p", "q"),
    **_each("LogicalNot Where", "p"),
    **_each("Select SelectV2", "p", "x", "y"),
    **_reductions("Sum Mean Prod Max Min ArgMax ArgMin"),
    **_casts(),
    "Cast/free": lambda free: tf.cast(free * 100, tf.uint8),
    "Cast/picture": lambda x: tf.cast(tf.tile(x, [1, 4, 1, 1]) * 100, tf.uint8),
    "Any": lambda p: tf.reduce_any(p, 3),
    "Any/empty": lambda x: tf.reduce_any(found(x) > 2, 0),
    "All": lambda p: tf.reduce_all(p, 3),
    "All/empty": lambda x: tf.reduce_all(found(x) > 2, 0),
    "Equal/bool": lambda p, q: tf.equal(p, q),
    "NotEqual/itself": lambda x: tf.not_equal(x, x),
    "Mean/pictures": lambda free: tf.reduce_mean(free, [1, 2]),
    "AddV2/free": lambda free, other_free: free + other_free,
    "AddV2/empty": lambda x: found(x) + weights(2),
    "AddN": lambda x, y: tf.add_n([x, y, x]),
    "AddN/free": lambda free, other_free: tf.add_n([free, other_free]),
    "Pow/square": lambda x: x**2.0,
    "Pow/cube": lambda x: x**3.0,
    "Pow/root": lambda x: x**0.5,
    "Pow/inverse-root": lambda x: x**-0.5,
    "Pow/inverse": lambda x: x**-1.0,
    "Pow/base": lambda x: 10.0**x,
    "RealDiv/constant": lambda x: x / 255,
    "DivNoNan/five-axes": lambda i, j: math.divide_no_nan(*(volume(tf.cast(each, tf.float32)) for each in (i, j))),
    "Mul/zero": lambda x: x * 0,
    "Sub/itself": lambda x: x - x,
    "Maximum/constant": lambda x: tf.maximum(x, 0.5),
    "Minimum/constant": lambda x: tf.minimum(0.5, x),
    "FloorMod/constant": lambda x: x % 24,
    "FloorDiv/constant": lambda i: i // 7,
    "LeakyRelu/steep": lambda x: nn.leaky_relu(x, 2.0),
    "Softmax/rows": lambda x: nn.softmax(rows(x)),
    "Softmax/empty": lambda x: nn.softmax(found(x)),
    "Select/rows": lambda p, x, y: raw.Select(condition=p[:, 0, 0, 0], x=x, y=y),
    "SelectV2/broadcast": lambda p, x: tf.where(p[..., :1], x, 0.0),
    "Where/numbers": lambda x: tf.where(x),
    "ClipByValue": lambda x: raw.ClipByValue(t=x, clip_value_min=-1.0, clip_value_max=2.0),
    "RandomUniform": lambda x: x * tf.floor(1.0 + tf.random.uniform(tf.shape(x), 0.0, 1.0)),
    "RandomUniform/compared": lambda x: tf.where(tf.random.uniform([4, 6, 2]) >= 0, x, 0.0),
    "Bitcast": lambda x: tf.bitcast(x, tf.int32),
    "Bucketize": lambda x: raw.Bucketize(input=x, boundaries=[-1, 0, 0.5, 100]),
    "Cumsum": lambda x: tf.cumsum(x, 2),
    "Cumsum/reverse": lambda i: tf.cumsum(i, 1, exclusive=True, reverse=True),
    "Cumprod": lambda x: math.cumprod(x, 2),
    "FakeQuantWithMinMaxArgs": lambda x: tf.quantization.fake_quant_with_min_max_args(x, -1.3, 4),
    "FakeQuantWithMinMaxVars": lambda x: tf.quantization.fake_quant_with_min_max_vars(x, -1.3, 4),
    "FakeQuantWithMinMaxVarsPerChannel": lambda x: raw.FakeQuantWithMinMaxVarsPerChannel(
        inputs=x, min=[-1.3, 0], max=[4, 6], narrow_range=True
    ),
    # Layers
    "BiasAdd": lambda x: nn.bias_add(x, weights(2)),
    "BiasAdd/channels-first": lambda x: nn.bias_add(x, weights(4), "NCHW"),
    "MatMul": lambda x: rows(x) @ weights(48, 5),
    "MatMul/inputs": lambda x, y: tf.matmul(rows(x), rows(y), transpose_b=True),
    "MatMul/free": lambda free: tf.reshape(free, [tf.shape(free)[0], -1]) @ weights(48, 5),
    "MatMul/empty": lambda x: found(x) @ weights(2, 3),
    "MatMul/int32": lambda i: rows(i) @ np.int32(weights(48, 5) * 3),
    "BatchMatMul": lambda x, y: raw.BatchMatMul(x=x, y=y, adj_y=True),
    "BatchMatMulV2": lambda x, y: raw.BatchMatMulV2(x=x, y=y, adj_x=True),
    "BatchMatMulV2/constant": lambda x: raw.BatchMatMulV2(x=x, y=weights(2, 3)),
    "BatchMatMulV2/free": lambda free, other_free: raw.BatchMatMulV2(x=free, y=other_free, adj_x=True),
    "BatchMatMulV3": lambda x, y: raw.BatchMatMulV3(x=x, y=y, Tout=tf.float32, adj_x=True),
    "Einsum": lambda x, y: tf.einsum("bhwc,bhvc->bhwv", x, y),
    "Einsum/constant": lambda x: tf.einsum("bhwc,cde->bhwde", x, weights(2, 3, 2)),
    "Conv2D": lambda x: conv(x),
    "Conv2D/wide": lambda x: wide(x),
    "Conv2D/wide-relu": lambda x: wide(x, nn.relu),
    "Conv2D/wide-relu6": lambda x: wide(x, nn.relu6),
    "Conv2D/strided": lambda free: conv(free, stride=2),
    "Conv2D/valid": lambda free: conv(free, "VALID"),
    "Conv2D/valid-strided": lambda free: conv(free, "VALID", 2),
    "Conv2D/dilated": lambda free: conv(free, "VALID", dilations=2),
    "Conv2D/explicit": lambda free: conv(free, [[0, 0], [1, 0], [0, 1], [0, 0]]),
    "Conv2D/grouped": lambda x: nn.conv2d(x, weights(3, 3, 1, 4), 1, "SAME"),
    "Conv2DBackpropInput": lambda x: nn.conv2d_transpose(x, weights(3, 3, 3, 2), [tf.shape(x)[0], 8, 12, 3], 2),
    "Conv2DBackpropInput/free": lambda free: nn.conv2d_transpose(
        free, weights(2, 2, 2, 2), tf.shape(free) * [1, 2, 2, 1], 2, "VALID"
    ),
    "Conv2DBackpropInput/misfit": lambda free, other_free: nn.conv2d_transpose(
        free, weights(3, 3, 2, 2), tf.shape(other_free), 1
    ),
    "DepthwiseConv2dNative": lambda x: nn.depthwise_conv2d(x, weights(3, 3, 2, 2), [1] * 4, "SAME"),
    "DepthwiseConv2dNative/valid": lambda free: nn.depthwise_conv2d(free, weights(3, 3, 2, 1), [1] * 4, "VALID"),
    "Conv3D": lambda x: nn.conv3d(volume(x), weights(2, 3, 2, 1, 2), [1] * 5, "SAME"),
    "Conv3D/valid": lambda free: nn.conv3d(volume(free), weights(3, 3, 2, 1, 2), [1] * 5, "VALID"),
    "Conv3DBackpropInputV2": lambda x: nn.conv3d_transpose(
        volume(x), weights(2, 2, 2, 2, 1), [tf.shape(x)[0], 8, 12, 4, 2], 2
    ),
    "MaxPool": lambda x: raw.MaxPool(input=x, padding="SAME", **_POOL),
    "MaxPool/valid": lambda free: raw.MaxPool(input=free, padding="VALID", **_POOL),
    "MaxPool/halving": lambda free: nn.max_pool2d(free, 2, 2, "VALID"),
    "MaxPoolV2": lambda x: raw.MaxPoolV2(input=x, padding="SAME", **_POOL),
    "MaxPool3D": lambda x: raw.MaxPool3D(input=volume(x), **_POOL_3D),
    "AvgPool": lambda x: raw.AvgPool(value=x, padding="SAME", **_POOL),
    "AvgPool/valid": lambda free: raw.AvgPool(value=free, padding="VALID", **_POOL),
    "AvgPool3D": lambda x: raw.AvgPool3D(input=volume(x), **_POOL_3D),
    "FusedBatchNorm": lambda x: raw.FusedBatchNorm(x=x, **_NORM)[0],
    "FusedBatchNormV2": lambda x: raw.FusedBatchNormV2(x=x, **_NORM)[0],
    "FusedBatchNormV3": lambda x: raw.FusedBatchNormV3(x=x, **_NORM)[0],
    "FusedBatchNormV3/training": lambda x: tf.compat.v1.nn.fused_batch_norm(x, weights(2), weights(2))[0],
    "ResizeBilinear": lambda free: tf.image.resize(free, [7, 5]),
    "ResizeBilinear/old": lambda free: raw.ResizeBilinear(images=free, size=[7, 5]),
    "ResizeBilinear/aligned": lambda free: raw.ResizeBilinear(images=free, size=[7, 5], align_corners=True),
    "ResizeBilinear/doubling": lambda free: tf.image.resize(free, tf.shape(free)[1:3] * 2),
    "ResizeBilinear/uint8": lambda byte: tf.image.resize(byte, [7, 5]),
    "ResizeNearestNeighbor": lambda free: tf.image.resize(free, [7, 5], "nearest"),
    "ResizeNearestNeighbor/old": lambda free: raw.ResizeNearestNeighbor(images=free, size=[7, 5]),
    "ResizeNearestNeighbor/aligned": lambda free: raw.ResizeNearestNeighbor(
        images=free, size=[7, 5], align_corners=True
    ),
    "ResizeBicubic": lambda free: tf.image.resize(free, [7, 5], "bicubic"),
    "ResizeBicubic/old": lambda free: raw.ResizeBicubic(images=free, size=[7, 5]),
    "ResizeBicubic/aligned": lambda byte: raw.ResizeBicubic(images=byte, size=[7, 1], align_corners=True),
    "ResizeArea": lambda free: tf.image.resize(free, [7, 5], "area"),
    "ScaleAndTranslate": lambda free: tf.image.resize(free, [3, 5], antialias=True),
    "ScaleAndTranslate/cubic": lambda free: tf.image.resize(free, [3, 5], "bicubic", antialias=True),
    "ScaleAndTranslate/lanczos": lambda free: tf.image.resize(free, [3, 5], "lanczos3"),
    "RFFT": lambda x: tf.abs(spectrum(x)),
    "RFFT/padded": lambda x: tf.abs(tf.signal.rfft(rows(x), [64])),
    "RFFT/any-length": lambda x: tf.abs(tf.signal.rfft(rows(x), [45]))[:, 1:],
    "IRFFT": lambda x, y: tf.signal.irfft(spectrum(x) * tf.cast(tf.sigmoid(rows(y)[:, :17]), tf.complex64)),
    "IRFFT/odd": lambda x: tf.signal.irfft(math.conj(spectrum(x))[:, :8], [15]),
    "FFT": lambda x, y: math.real(tf.signal.fft(tf.complex(rows(x), rows(y)))),
    "IFFT": lambda x, y: math.imag(tf.signal.ifft(tf.complex(rows(x), rows(y)))),
    "Complex": lambda x, y: math.angle(tf.concat([tf.complex(x, y) + 1j, tf.complex(y, 1.0)], 0)),
    "Complex/cosines": lambda x: tf.signal.dct(rows(x), norm="ortho"),
    "AudioSpectrogram": lambda x: raw.AudioSpectrogram(input=tf.transpose(rows(x)), window_size=12, stride=5),
    "AudioSpectrogram/squared": lambda free: raw.AudioSpectrogram(
        input=tf.reshape(free, [-1, 2]), window_size=8, stride=3, magnitude_squared=True
    ),
    "Mfcc": lambda x: raw.Mfcc(
        spectrogram=tf.abs(rows(x)[None, :, :33]),
        sample_rate=16000,
        filterbank_channel_count=8,
        dct_coefficient_count=5,
    ),
    "RFFT2D": lambda x: tf.abs(tf.signal.rfft2d(tf.reshape(x, [-1, 3, 4, 4]))),
    "ComplexAbs": lambda x: tf.abs(spectrum(x)),
    "Real": lambda x: math.real(spectrum(x)),
    "Imag": lambda x: math.imag(spectrum(x)),
    # Choosing
    "TopKV2": lambda x: math.top_k(rows(x), 5),
    "TopKV2/int32": lambda i: math.top_k(rows(i), 5),
    "TopKV2/few": lambda x: math.top_k(found(x)[:, 0], 2),
    "TopKV2/all": lambda x: tf.sort(found(x)[:, 1]),
    "Unique": lambda i: tf.unique(flat(i)),
    "Unique/float32": lambda x: tf.unique(flat(x)),
    "NonMaxSuppressionV2": lambda x: suppressed(raw.NonMaxSuppressionV2, x),
    "NonMaxSuppressionV3": lambda x: suppressed(raw.NonMaxSuppressionV3, x, score_threshold=0.5),
    "NonMaxSuppressionV3/boxes": lambda x, y: tf.image.non_max_suppression(
        tf.reshape(x[0], [12, 4]), flat(y[0])[:12], 8, 0.25
    ),
    "NonMaxSuppressionV3/empty": lambda x: tf.image.non_max_suppression(
        tf.add(tf.tile(found(x), [1, 2]), [0, 0, 1, 1]), found(x)[:, 0], 8
    ),
    "NonMaxSuppressionV4": lambda x: suppressed(raw.NonMaxSuppressionV4, x, score_threshold=0.5),
    "NonMaxSuppressionV4/padded": lambda x: suppressed(
        raw.NonMaxSuppressionV4, x, score_threshold=0.5, pad_to_max_output_size=True
    ),
    "NonMaxSuppressionV5": lambda x: suppressed(raw.NonMaxSuppressionV5, x, score_threshold=0.5, soft_nms_sigma=0.0),
    "NonMaxSuppressionV5/soft": lambda x: suppressed(
        raw.NonMaxSuppressionV5, x, score_threshold=0.5, soft_nms_sigma=0.5
    ),
    "NonMaxSuppressionV5/soft-padded": lambda x: suppressed(
        raw.NonMaxSuppressionV5, x, score_threshold=-np.inf, soft_nms_sigma=0.1, pad_to_max_output_size=True
    ),
    "NonMaxSuppressionV5/soft-empty": lambda x: tf.image.non_max_suppression_with_scores(
        tf.add(tf.tile(tf.tanh(found(x)), [1, 2]), [0, 0, 1, 1]), found(x)[:, 0], 8, soft_nms_sigma=0.5
    ),
    "NonMaxSuppression": lambda x: suppressed(raw.NonMaxSuppression, x),
    "CombinedNonMaxSuppression": lambda x, y: detections(tf.reshape(x, [-1, 12, 1, 4]), y),
    "CombinedNonMaxSuppression/by-class": lambda x, y: detections(
        tf.reshape(x, [-1, 4, 3, 4]), y, 20, pad_per_class=True, clip_boxes=False
    ),
    "CombinedNonMaxSuppression/logits": lambda x, y: detections(tf.reshape(x, [-1, 12, 1, 4])[:, :2], y, 20, -np.inf),
    "CombinedNonMaxSuppression/none": lambda x, y: detections(tf.reshape(x, [-1, 12, 1, 4]), y, least=9.0),
    # Looking up
    "Gather": lambda i: raw.Gather(params=weights(4, 3), indices=i),
    "GatherV2": lambda i: tf.gather(weights(4, 3), i),
    "GatherV2/one": lambda big: tf.gather(weights(4, 3), big[:, 0, 0, 0]),
    "GatherV2/constant": lambda free: tf.gather(free, [2, 0], axis=1),
    "GatherV2/batched": lambda x, i: tf.gather(rows(x), rows(i)[:, :2], batch_dims=1),
    "GatherV2/empty": lambda x: found(x),
    "GatherNd": lambda i: tf.gather_nd(weights(4, 4, 3), i[:, 0, 0]),
    "GatherNd/empty": lambda x: tf.gather_nd(x, tf.where(x > 1)),
    "OneHot": lambda i: tf.one_hot(i, 4),
    "OneHot/int64": lambda big: tf.one_hot(big, 4, 2.0, -1.0, axis=1),
    "OneHot/uint8": lambda byte: tf.one_hot(byte, 4),
    "ScatterNd": lambda i, x: tf.scatter_nd(i[:, 0, 0, :1], rows(x), [4, 48]),
    "TensorScatterUpdate": lambda i, x: tf.tensor_scatter_nd_update(weights(4, 48), i[:1, 0, 0, :1], rows(x)[:1]),
    "TensorScatterAdd": lambda i, x: tf.tensor_scatter_nd_add(weights(4, 48), i[:, 0, 0, :1], rows(x)),
    "SparseToDense": lambda i: raw.SparseToDense(
        sparse_indices=i[0, 0, 0], output_shape=[4], sparse_values=1.0, default_value=0.0
    ),
    "SegmentSum": lambda x, i: math.segment_sum(rows(x), i[:, 0, 0, 0]),
    "UnsortedSegmentSum": lambda x, i: math.unsorted_segment_sum(rows(x), i[:, 0, 0, 0], 4),
    "UnsortedSegmentProd": lambda x, i: math.unsorted_segment_prod(rows(x), i[:, 0, 0, 0], 4),
    "UnsortedSegmentMax": lambda x, i: math.unsorted_segment_max(rows(x), i[:, 0, 0, 0], 4),
    "UnsortedSegmentMin": lambda x, i: math.unsorted_segment_min(rows(x), i[:, 0, 0, 0], 4),
    "ReverseSequence": lambda x, i: tf.reverse_sequence(x, i[:, 0, 0, 0], 1, 0),
    # Moving values about
    "IdentityN": lambda x, y: tf.identity_n([x, y]),
    "ShapeN": lambda free, other_free: tf.shape_n([free, other_free]),
    "Reshape": lambda free: tf.reshape(free, [-1, 12]),
    "Reshape/empty": lambda x: flat(found(x)),
    "ExpandDims": lambda free: tf.expand_dims(free, 1),
    "Squeeze": lambda free: tf.squeeze(free, 1),
    "Squeeze/any": lambda free: tf.squeeze(free),
    "Transpose": lambda free: tf.transpose(free, [0, 3, 1, 2]),
    "Transpose/empty": lambda x: tf.transpose(found(x)),
    "Concat": lambda x, y: raw.Concat(concat_dim=1, values=[x, y]),
    "ConcatV2": lambda free, other_free: tf.concat([free, other_free], 1),
    "ConcatV2/empty": lambda x, y: tf.concat([found(x), found(y)], 0),
    "Pack": lambda free, other_free: tf.stack([free, other_free], 1),
    "Unpack": lambda x: tf.unstack(x, axis=3),
    "Unpack/free": lambda free: tf.unstack(free, 4, 1),
    "Unpack/empty": lambda x: tf.unstack(found(x), axis=1),
    "Split": lambda free: tf.split(free, 2, 1),
    "SplitV": lambda free: tf.split(free, [3, -1], 2),
    "SplitV/stated": lambda x: tf.split(x, [4, 2], 2),
    "Slice": lambda free: tf.slice(free, [0, 1, 0, 0], [-1, 2, 3, -1]),
    "Slice/by-size": lambda free: tf.slice(free, [0, 0, 0, 0], tf.shape(free) - [0, 1, 0, 0]),
    "Slice/rest": lambda free: tf.slice(free, [0, 2, 0, 0], [-1] * 4),
    "Slice/by-input": lambda x, i: tf.slice(rows(x), [0, i[0, 0, 0, 0]], [-1, 3]),
    "StridedSlice": lambda free: free[:, 1:-1, ::-2, None],
    "StridedSlice/plain": lambda free: free[:, 1:3, :4],
    "StridedSlice/index": lambda free: free[:, 2, -3],
    "StridedSlice/by-input": lambda x, i: rows(x)[:, i[0, 0, 0, 0]],
    "StridedSlice/range-by-input": lambda x, i: rows(x)[:, i[0, 0, 0, 0] : i[0, 0, 0, 1]],
    "StridedSlice/row-by-input": lambda x, i: x[0][i[0, 0, 0, 0]],
    "StridedSlice/rows-by-input": lambda x, i: (lambda start: x[0][start : start + 2])(i[0, 0, 0, 0] % 3),
    "StridedSlice/empty": lambda x: found(x)[:, 1],
    "StridedSlice/first": lambda x: found(x)[0],
    "TensorStridedSliceUpdate": lambda x, y: raw.TensorStridedSliceUpdate(
        input=x, begin=[0, 1], end=[0, 4], strides=[1, 2], value=y[:, :2], begin_mask=1, end_mask=1
    ),
    "TensorStridedSliceUpdate/by-input": lambda x, i: raw.TensorStridedSliceUpdate(
        input=x[0], begin=[i[0, 0, 0, 0]], end=[i[0, 0, 0, 0] + 1], strides=[1], value=-x[0, 0], shrink_axis_mask=1
    ),
    "Tile": lambda free: tf.tile(free, [1, 2, 1, 3]),
    "Tile/empty": lambda x: tf.tile(found(x), [2, 2]),
    "BroadcastTo": lambda free: tf.broadcast_to(free, [tf.shape(free)[0], 4, 6, 2]),
    "BroadcastArgs": lambda free, other_free: tf.broadcast_dynamic_shape(tf.shape(free), tf.shape(other_free)),
    "Fill": lambda free, x: tf.fill(tf.shape(free), x[0, 0, 0, 0]),
    "Range": lambda free: tf.range(1, tf.shape(free)[2], 2),
    "Range/backwards": lambda free: tf.range(3, tf.shape(free)[2]),
    "Range/float32": lambda free: tf.range(0, tf.cast(tf.shape(free)[2], tf.float32), 0.1),
    "Pad": lambda free: tf.pad(free, [[0, 0], [1, 2], [0, 1], [0, 0]]),
    "Pad/by-size": lambda free: tf.pad(free, [[0, 0], [0, 4 - tf.shape(free)[1]], [0, 0], [0, 0]]),
    "Pad/empty": lambda x: tf.pad(found(x), [[0, 3], [0, 0]]),
    "PadV2": lambda free: tf.pad(free, [[0, 0], [1, 2], [0, 1], [0, 0]], constant_values=-1),
    "MirrorPad": lambda free: tf.pad(free, [[0, 0], [1, 2], [2, 1], [0, 0]], "REFLECT"),
    "MirrorPad/symmetric": lambda free: tf.pad(free, [[0, 0], [1, 2], [2, 1], [0, 0]], "SYMMETRIC"),
    "ReverseV2": lambda free: tf.reverse(free, [2]),
    "ReverseV2/several": lambda x: tf.reverse(x, [1, -1]),
    "Roll": lambda x: tf.roll(x, -2, 2),
    "SpaceToDepth": lambda free: nn.space_to_depth(free, 2),
    "DepthToSpace": lambda x: nn.depth_to_space(tf.reshape(x, [-1, 2, 3, 8]), 2),
    "SpaceToBatchND": lambda free: tf.space_to_batch(free, [2, 2], [[0, 0], [1, 1]]),
    "BatchToSpaceND": lambda x: tf.batch_to_space(tf.tile(x, [4, 1, 1, 1]), [2, 2], [[0, 1], [1, 1]]),
    "MatrixDiag": lambda x: raw.MatrixDiag(diagonal=x),
    "MatrixDiagV3": lambda x: tf.linalg.diag(x),
    "MatrixSetDiagV3": lambda x, y: tf.linalg.set_diag(x, y[:, :, 0]),
    "MatrixBandPart": lambda x: tf.linalg.band_part(x, 1, 0),
    "ExtractImagePatches": lambda x: tf.image.extract_patches(x, [1, 2, 2, 1], [1, 2, 2, 1], [1] * 4, "VALID"),
    "ExtractImagePatches/free": lambda free: tf.image.extract_patches(
        free, [1, 2, 3, 1], [1, 2, 1, 1], [1] * 4, "VALID"
    ),
    "ExtractImagePatches/same": lambda free: tf.image.extract_patches(
        free, [1, 3, 2, 1], [1, 2, 1, 1], [1, 1, 2, 1], "SAME"
    ),
    "CropAndResize": lambda free: tf.image.crop_and_resize(free, [[0.1, 0.2, 0.8, 1.1], [1, 0, 0, 1]], [0, 0], [4, 3]),
    "CropAndResize/found": lambda x, y, i: tf.image.crop_and_resize(
        x, tf.tile(found(y), [1, 2]) * [0.1, 0.2, 0.7, 1], tf.fill(tf.shape(found(y))[:1], i[0, 0, 0, 0]), [1, 3]
    ),
    # Checks and control
    "Assert": lambda x: checked(tf.debugging.assert_greater(x, -100.0, "too cold"), x),
    "Assert/bare": lambda x: checked(raw.Assert(condition=tf.reduce_all(x < 100), data=["too hot"]), x),
    "Assert/size": lambda free: checked(tf.debugging.assert_equal(tf.shape(free)[1], 4), free),
    "CheckNumerics": lambda x: tf.debugging.check_numerics(x, "broken sensor"),
    "CheckNumericsV2": lambda x: raw.CheckNumericsV2(tensor=x, message="broken sensor"),
    "EnsureShape": lambda free: tf.ensure_shape(free, [None, 4, None, 2]),
    "PlaceholderWithDefault": lambda x: tf.compat.v1.placeholder_with_default(x, SHAPE),
    "StatelessIf": lambda x, p: tf.cond(p[0, 0, 0, 0], lambda: nn.softplus(x), lambda: nn.relu(x)),
    "StatelessWhile": lambda x: looped(lambda y: nn.softplus(y) - 1, x),
    "TensorListStack": scanned,
    "TensorListStack/free": recurrent,
    "TensorListStack/long": lengthened,
    "TensorListStack/looking-back": looking_back,
    "TensorListStack/backwards": lambda free: tf.scan(tf.add, tf.transpose(free, [1, 0, 2, 3]), reverse=True),
    "TensorListStack/cut-short": cut_short,
    "TensorListStack/empty": lambda x: tf.map_fn(lambda row: row * 2, found(x)),
    "TensorListStack/nested": nested,
    "TensorListStack/uneven": lambda x: tf.map_fn(found, x, infer_shape=False),
    "TensorListSetItem": listed,
    "TensorListSetItem/growing": lambda x, i: listed(x, i, grows=True),
    "TensorArrayV3/free": as_in_tf1(recurrent),
    "TensorArrayV3/long": as_in_tf1(lengthened),
    "TensorArrayV3/nested": as_in_tf1(nested),
    "TensorArrayWriteV3": as_in_tf1(listed),
    "LSTMBlockCell": lambda x: block_lstm(raw.LSTMBlockCell, x[:, 0, 0], use_peephole=True, cell_clip=0.7),
    "BlockLSTM": lambda x, i: fused_lstm(raw.BlockLSTM, x, i),
    "BlockLSTMV2": lambda x, i: fused_lstm(raw.BlockLSTMV2, x, i, use_peephole=True),
    "GRUBlockCell": lambda x: raw.GRUBlockCell(
        x=x[:, 0, 0], h_prev=x[:, 1, 0], w_ru=weights(4, 4), w_c=weights(4, 2), b_ru=weights(4), b_c=weights(2)
    ),
    "TensorArrayV3": as_in_tf1(scanned),
    "TensorArraySizeV3": as_in_tf1(collected),
    "Switch": as_in_tf1(lambda x, p: tf.cond(p[0, 0, 0, 0], lambda: nn.relu(math.log(x)), lambda: nn.softplus(x))),
    "Assert/tf1": as_in_tf1(lambda x: checked(tf.debugging.assert_greater(x, -100.0, "too cold"), x)),
    "Assert/gather": lambda i: tf.gather(weights(4, 2), checked(tf.debugging.assert_less(i, 4), i)),
    "Assert/gather-nd": lambda i: tf.gather_nd(weights(4, 4), checked(tf.debugging.assert_less(i, 4), i)),
    "Assert/branch": lambda x, p: tf.cond(p[0, 0, 0, 0], lambda: EXAMPLES["Assert"](x), lambda: -x),
    "Assert/tf1-branch": as_in_tf1(lambda x, p: tf.cond(p[0, 0, 0, 0], lambda: EXAMPLES["Assert"](x), lambda: -x)),
    "Assert/loop": lambda x: looped(lambda y: EXAMPLES["Assert"](y * 5), x),
    "Assert/function": lambda x: tf.function(lambda y: [tf.debugging.assert_less(y, 50.0), y * 2][1])(x),
    "StatelessWhile/nan": lambda x: looped(lambda y: tf.maximum(math.log(y) + 2, -9), x),
    # What converters fuse
    "+conv-relu": lambda x: nn.relu(conv(x)),
    "+conv-norm-relu6": lambda x: nn.relu6(raw.FusedBatchNormV3(x=conv(x), **_NORM)[0]),
    "+scale-conv": lambda x: conv(x * 0.5 + 3),
    "+pad-conv": lambda free: conv(tf.pad(free, [[0, 0], [1, 1], [1, 1], [0, 0]]), "VALID"),
    "+pad-pool": lambda x: nn.max_pool2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 1, "VALID"),
    "+atrous": lambda free: nn.atrous_conv2d(free, weights(3, 3, 2, 2), 2, "SAME"),
    "+atrous-valid": lambda x: nn.atrous_conv2d(x, weights(2, 2, 2, 2), 2, "VALID"),
    "+dense-relu": lambda x: nn.relu(rows(x) @ weights(48, 5) + weights(5)),
    "+shift-dense": lambda x: (rows(x) - 1000) @ weights(48, 5),
    "+add-relu": lambda x, y: nn.relu(x + y),
    "+clip": lambda x: tf.clip_by_value(x, -1, 1),
    "+clip-unit": lambda x: tf.clip_by_value(x, 0, 1),
    "+hard-swish": lambda x: x * nn.relu6(x + 3) * (1 / 6),
    "+nearly-hard-swish": lambda x: x * nn.relu6(x + 3) * 0.1666,
    "+swish": lambda x: nn.silu(x),
    "+mish": lambda x: x * tf.tanh(nn.softplus(x)),
    "+log-sigmoid": lambda x: math.log_sigmoid(x),
    "+gelu": lambda x: nn.gelu(x),
    "+gelu-erf": lambda x: 0.5 * x * (1 + math.erf(x / np.float32(np.sqrt(2)))),
    "+gelu-tanh": lambda x: nn.gelu(x, approximate=True),
    "+prelu": lambda x: nn.relu(x) + -weights(2) * nn.relu(-x),
    "+leaky-maximum": lambda x: tf.maximum(x * 0.1, x),
    "+steep-maximum": lambda x: tf.maximum(x * 2, x),
    "+where-relu": lambda x: tf.where(x > 0, x, 0.0),
    "+l2-normalize": lambda x: math.l2_normalize(rows(x), -1),
    "+l2-normalize-epsilon": lambda x: math.l2_normalize(rows(x), -1, 1e-4),
    "+l2-behind-calls": lambda x: x * math.rsqrt(tf.maximum(tf.reduce_sum(tf.function(tf.square)(x), -1, True), 1e-4)),
    "+root-behind-calls": lambda x: tf.tanh(1 / tf.function(tf.sqrt)(tf.abs(x))),
    "+chosen-one-hot": lambda x, p: tf.where(p[0, 0, 0, 0], tf.one_hot([2], 48), rows(x)) @ weights(48, 3),
    "+large-mask": lambda x, p: nn.softmax(x + tf.cast(p, tf.float32) * -1e30) @ weights(2, 3),
    "+entropy": lambda x: tf.where(x > 0, x * math.log(x), 0.0),
    "+l2-plain": lambda x: x * math.rsqrt(tf.reduce_sum(tf.square(x), -1, keepdims=True)),
    "+l2-divide": lambda x: x / tf.sqrt(tf.reduce_sum(tf.square(x), -1, keepdims=True)),
    "+l2-add": lambda x: x / tf.sqrt(tf.reduce_sum(tf.square(x), -1, keepdims=True) + 1e-4),
    "+l2-power": lambda x: x * math.rsqrt(tf.reduce_sum(x**2, -1, keepdims=True) + 1e-4),
    "+norm": lambda x: x / tf.norm(x, axis=-1, keepdims=True),
    "+divide-root": lambda x, y: x / tf.sqrt(y),
    "+layer-norm": normalised,
    "+own-softmax": lambda x: tf.exp(x) / tf.reduce_sum(tf.exp(x), -1, keepdims=True),
    "+own-stable-softmax": lambda x: (lambda e: e / tf.reduce_sum(e, -1, keepdims=True))(
        tf.exp(x - tf.reduce_max(x, -1, keepdims=True))
    ),
    "+log-of-softmax": lambda x: math.log(nn.softmax(x)),
    "+argmax-of-softmax": lambda x: tf.argmax(nn.softmax(rows(x)), -1),
    "+argmax-of-sigmoid": lambda x: tf.argmax(tf.sigmoid(rows(x)), -1),
    "+argmax-of-relu": lambda x: tf.argmax(nn.relu(rows(x)), -1),
    "+max-of-relu": lambda free: tf.reduce_max(nn.relu(conv(free, "VALID")), [1, 2]) @ weights(2, 3),
    "+max-of-found": lambda x: tf.tanh(tf.reduce_max(tf.sigmoid(found(x)), 0)),
    "+min-of-found": lambda x: tf.reduce_min(tf.tanh(found(x)), 0),
    "+masked-softmax": lambda x, p: nn.softmax(tf.where(rows(p), rows(x), -np.inf)),
    "+logsumexp": lambda x: tf.reduce_logsumexp(x, 2),
    "+decibels": lambda x: tf.maximum(math.log(tf.square(x)), -80.0),
    "+log-one-plus": lambda x: math.log(1 + x),
    "+exp-less-one": lambda x: tf.exp(x) - 1,
    "+one-hot-dense": lambda i: tf.one_hot(flat(i), 4) @ weights(4, 3),
    "+one-hot-equal": lambda i: tf.cast(tf.equal(i[..., None], tf.range(4)), tf.float32),
    "+mask-before": lambda x: nn.relu(conv(tf.where(math.is_nan(x), 0.0, x))),
    "+mask-after": lambda x: (lambda y: tf.where(math.is_finite(y), y, -1.0))(nn.relu(conv(x))),
    "+round-trip": lambda x: tf.cast(tf.cast(x, tf.float16), tf.float32),
    "+truncate-to-bool": lambda x: tf.cast(tf.cast(x, tf.int32), tf.bool),
    "+wrap-to-bool": lambda i: tf.cast(tf.cast(i * 128, tf.uint8), tf.bool),
    "+spectrum-of-squares": lambda x: tf.abs(tf.signal.rfft(rows(x * x), [64])),
    "+truncate": lambda x: tf.cast(tf.cast(x, tf.int32), tf.float32),
    # Chains in which random graphs showed a difference. They are too long to be steps of others.
    "=norm-of-large-products": lambda i: EXAMPLES["+l2-add"](tf.cast(i, tf.float32) * tf.cast(i, tf.float32) * 2.5),
    "=spectrum-of-empty-segments": lambda x, i: math.real(spectrum(EXAMPLES["UnsortedSegmentMin"](x, i))),
    "=inverse-of-negative-zero": lambda x, y: tf.sigmoid(1 / tf.where(x > 9, x, y / x)),
}
