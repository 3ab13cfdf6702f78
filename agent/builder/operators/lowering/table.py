"""The operators that are written out in plainer ones. To add one, add an example to tests/operators/examples.py.

A lowering takes the old operation, for its attributes, and the new inputs. It returns the new outputs, or None to keep
the operator.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from agent.builder.operators.lowering import cells, lists, pictures, spectra, suppression

LOWERINGS: dict[str, Callable[..., Any]] = {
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
    "Atan": lambda op, x: tf.atan2(x, tf.ones_like(x)),
    "ClipByValue": lambda op, x, low, high: tf.maximum(tf.minimum(x, high), low),
    "ShapeN": lambda op, *tensors: [tf.shape(each, op.get_attr("out_type")) for each in tensors],
}
