"""An int8 MobileNetV2 from TensorFlow's own converter. Run it with a folder to write 1/ and 2/ there.

Its weights are random. Version 2 has a retrained last layer.
"""

import os
import sys
from pathlib import Path

import numpy as np

FILE = "mobilenet.tflite"


def pictures(count, seed=0):
    """Blocks of colour under noise, as uint8 pixels."""
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 200, (count, 7, 7, 3)).repeat(32, 1).repeat(32, 2)
    return (blocks + random.integers(0, 56, blocks.shape)).astype(np.uint8)


def _convert():
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tensorflow as tf

    tf.keras.utils.set_random_seed(0)
    model = tf.keras.applications.MobileNetV2(weights=None)
    real = (pictures(8) / 127.5 - 1).astype(np.float32)
    # Without real statistics in batch norm, every picture would get the same answer.
    for layer in model.layers:
        if isinstance(layer, tf.keras.layers.BatchNormalization):
            layer.momentum = 0
            # Small steps from layer to layer, as training leaves them. Random ones would amplify all rounding.
            layer.beta.assign(tf.ones_like(layer.beta))
            layer.gamma.assign(layer.gamma / 2)
    model(real, training=True)
    kernel = model.layers[-1].kernel
    kernel.assign(kernel * 4)
    serve = tf.function(lambda image: model(image)).get_concrete_function(tf.TensorSpec((None, 224, 224, 3)))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([serve])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([row[None]] for row in real)
    converter.inference_input_type = tf.int8
    converter.inference_output_type = tf.int8
    return bytearray(converter.convert())


def main(folder):
    from model_contracts import tflite

    data = _convert()
    start, size = max(tflite.buffers(memoryview(data)), key=lambda extent: extent[1])
    last_layer = np.frombuffer(data, np.int8, size, start)
    for version in ("1", "2"):
        (folder / version / "mobilenet").mkdir(parents=True)
        (folder / version / "mobilenet" / FILE).write_bytes(data)
        last_layer[:] = (last_layer + np.random.default_rng(0).integers(-2, 3, size)).clip(-127, 127)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
