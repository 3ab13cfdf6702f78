"""The operators that are written out in plainer ones. To add one, add an example to tests/operators/examples.py.

A lowering takes the old operation, for its attributes, and the new inputs. It returns the new outputs, or None to keep
the operator.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from agent.builder.operators.lowering import cells, lists, pictures, spectra, suppression
from agent.builder.operators.lowering.building import sizes
from agent.builder.operators.site import Tensor

Lowering = Callable[..., Any]

_SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def _update_slice(op: Any, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, new: Tensor) -> Tensor:
    """As a stream does to its ring buffer. Each place is looked up among the old values or the new."""
    masks = {name: op.get_attr(name) for name in _SLICE_MASKS}
    size = tf.size(x)
    places = tf.range(size)
    sliced = tf.strided_slice(tf.reshape(places, sizes(x)), begin, end, strides, **masks)
    changed = tf.reshape(sliced, [-1])
    moves = tf.scatter_nd(changed[:, None], size + tf.range(tf.size(changed)) - changed, [size])
    values = tf.concat([tf.reshape(x, [-1]), tf.reshape(tf.broadcast_to(new, sizes(sliced)), [-1])], 0)
    return tf.reshape(tf.gather(values, places + moves), sizes(x))


LOWERINGS: dict[str, Lowering] = {
    "TensorListReserve": lists.reserve,
    "TensorListFromTensor": lists.from_tensor,
    "TensorListGetItem": lists.get_item,
    "TensorListSetItem": lists.set_item,
    "TensorListStack": lists.stack,
    "TensorListLength": lists.length,
    "TensorArrayV3": lists.new_array,
    "TensorArrayReadV3": lists.read_array,
    "TensorArrayGatherV3": lists.read_array,
    "TensorArrayWriteV3": lists.write_array,
    "TensorArrayScatterV3": lists.scatter_array,
    "TensorArraySizeV3": lists.array_size,
    "LSTMBlockCell": cells.lstm_step,
    "BlockLSTM": cells.lstm,
    "BlockLSTMV2": cells.lstm,
    "GRUBlockCell": cells.gru_step,
    "NonMaxSuppression": suppression.first_version,
    "NonMaxSuppressionV5": suppression.soft,
    "CombinedNonMaxSuppression": suppression.combined,
    "RFFT": spectra.real_transform,
    "IRFFT": spectra.inverse_real_transform,
    "FFT": spectra.transform,
    "IFFT": spectra.transform,
    "Complex": spectra.join,
    "AudioSpectrogram": spectra.spectrogram,
    "Mfcc": spectra.mfcc,
    "ScaleAndTranslate": pictures.scale_and_translate,
    "ResizeBicubic": pictures.resize_bicubic,
    "ResizeArea": pictures.resize_area,
    "CropAndResize": pictures.crop_and_resize,
    "ExtractImagePatches": pictures.extract_patches,
    "MaxPool3D": pictures.pool_volume,
    "AvgPool3D": pictures.pool_volume,
    "TensorStridedSliceUpdate": _update_slice,
    "Atan": lambda op, x: tf.atan2(x, tf.ones_like(x)),
    "ClipByValue": lambda op, x, low, high: tf.maximum(tf.minimum(x, high), low),
    "ShapeN": lambda op, *tensors: [tf.shape(each, op.get_attr("out_type")) for each in tensors],
}
