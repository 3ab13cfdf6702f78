"""Makes this example's model and pictures. It needs TensorFlow, and takes about a minute.

The model has YOLOv8's kind of head: for each cell of an 8 by 8 grid, a box in pixels and a score for each class.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import ExifTags, Image, ImageDraw

HERE = Path(__file__).parent
LABELS = ("circle", "square", "triangle")
SIDE = 64
CELLS = 8
STRIDE = SIDE // CELLS
# Of each picture: its width and height, and its shapes as (class, left, top, side).
PICTURES = {
    "empty.png": ((200, 200), []),
    "three.jpg": ((320, 240), [(0, 20, 30, 90), (1, 200, 20, 80), (2, 120, 130, 100)]),
    "phone.jpg": ((240, 320), [(2, 30, 30, 110), (0, 110, 190, 100)]),
}
CENTRES = (
    np.stack(np.meshgrid(np.arange(CELLS), np.arange(CELLS)), -1).reshape(-1, 2).astype("float32") + 0.5
) * STRIDE


def draw(size, shapes, random):
    picture = Image.new("RGB", size, tuple(random.integers(0, 70, 3)))
    pen = ImageDraw.Draw(picture)
    for kind, left, top, side in shapes:
        right = left + side - 1
        bottom = top + side - 1
        colour = tuple(random.integers(130, 256, 3))
        if LABELS[kind] == "circle":
            pen.ellipse((left, top, right, bottom), colour)
        elif LABELS[kind] == "square":
            pen.rectangle((left, top, right, bottom), colour)
        else:
            pen.polygon([(left, bottom), (right, bottom), (left + side / 2, top)], colour)
    return picture


def example(random):
    """A picture, and for each cell near the middle of a shape, that shape's box and class."""
    shapes = []
    target = np.zeros((CELLS * CELLS, 4 + len(LABELS)), "float32")
    for _ in range(random.integers(6)):
        side = random.integers(13, 28)
        kind, left, top = random.integers([len(LABELS), SIDE - side, SIDE - side])
        if all(max(x - left - side, left - x - s, y - top - side, top - y - s) > 0 for _, x, y, s in shapes):
            shapes.append((kind, left, top, side))
            middle = (left + side / 2, top + side / 2)
            target[np.abs(CENTRES - middle).max(1) <= 0.75 * STRIDE] = [*middle, side, side, *np.eye(len(LABELS))[kind]]
    return np.asarray(draw((SIDE, SIDE), shapes, random)), target


def boxes_of(head):
    return tf.concat([CENTRES + STRIDE * head[..., :2], 20 + STRIDE * head[..., 2:4]], -1)


def loss(target, head):
    is_shape = tf.reduce_max(target[..., 4:], -1, keepdims=True)
    misplaced = is_shape * tf.abs(boxes_of(head) - target[..., :4]) / STRIDE
    mistaken = tf.nn.sigmoid_cross_entropy_with_logits(target[..., 4:], head[..., 4:])
    return tf.reduce_sum(misplaced, -1) + tf.reduce_sum(mistaken, -1)


def train(random):
    layers = tf.keras.layers
    network = tf.keras.Sequential([layers.Input((SIDE, SIDE, 3))])
    for width, stride in ((8, 2), (16, 2), (24, 2), (24, 1), (24, 1)):
        network.add(layers.Conv2D(width, 3, stride, "same", activation="relu"))
    network.add(layers.Conv2D(4 + len(LABELS), 1))
    network.add(layers.Reshape((CELLS * CELLS, -1)))
    pictures, targets = map(np.array, zip(*(example(random) for _ in range(6400)), strict=True))
    network.compile(tf.keras.optimizers.Adam(tf.keras.optimizers.schedules.CosineDecay(0.005, 2400)), loss)
    network.fit(pictures.astype("float32") / 255, targets, batch_size=16, epochs=6, verbose=2)
    return network


def export(network):
    @tf.function(input_signature=[tf.TensorSpec((1, SIDE, SIDE, 3), name="images")])
    def detect(images):
        head = network(images)
        return {"output0": tf.transpose(tf.concat([boxes_of(head), tf.sigmoid(head[..., 4:])], -1), [0, 2, 1])}

    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    frozen = convert_variables_to_constants_v2(detect.get_concrete_function())
    module = tf.Module()
    module.detect = tf.function(lambda images: {"output0": frozen(images)[0]}, input_signature=detect.input_signature)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([module.detect.get_concrete_function()], module)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.target_spec.supported_types = [tf.float16]
    (HERE / "shapes/shapes.tflite").write_bytes(converter.convert())
    (HERE / "shapes/labels.txt").write_text("".join(f"{label}\n" for label in LABELS))


def save_pictures(random):
    for name, (size, shapes) in PICTURES.items():
        picture = draw(size, shapes, random)
        exif = Image.Exif()
        if name == "phone.jpg":
            # As a phone saves it: on its side, with a note of how to turn it.
            picture = picture.transpose(Image.Transpose.ROTATE_90)
            exif[ExifTags.Base.Orientation] = 6
        picture.save(HERE / "pictures" / name, exif=exif)


if __name__ == "__main__":
    tf.keras.utils.set_random_seed(0)
    save_pictures(np.random.default_rng(0))
    export(train(np.random.default_rng(0)))
