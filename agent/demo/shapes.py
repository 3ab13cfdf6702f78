"""The demo's training team: their pictures, their network and their model.toml."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from model_contracts.tensors import Array

LABELS = ("circle", "square", "triangle", "cross")
SIDE = 24

DEFINITION = """\
import tensorflow.compat.v1 as tf


def convolve(x, filters, name):
    kernel = tf.get_variable(name + "/kernel", (3, 3, x.shape[3], filters))
    bias = tf.get_variable(name + "/bias", (filters,), initializer=tf.zeros_initializer())
    return tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME") + bias)


def inference(images):
    x = tf.nn.max_pool(convolve(images, 8, "first"), 2, 2, "SAME")
    x = tf.nn.max_pool(convolve(x, 16, "second"), 2, 2, "SAME")
    x = tf.reduce_max(convolve(x, 32, "third"), (1, 2))
    return tf.nn.softmax(tf.matmul(x, tf.get_variable("classes", (32, 4))))
"""
# Someone renames a layer and forgets to train again.
BROKEN_DEFINITION = DEFINITION.replace('"third"', '"third_wide"')

MODEL_TOML = f"""\
name = "shapes"

[inputs.images]
dtype = "float32"
shape = [-1, {SIDE}, {SIDE}, 1]
image = {{ range = [0, 1] }}

[outputs.scores]
labels = "labels.txt"

[acceptance]
samples = "samples.npz"
"""


def draw(count: int, seed: int) -> tuple[Array, Array]:
    """Noisy pictures from 0 to 1, and the number of the shape in each."""
    random = np.random.default_rng(seed)
    truth = np.arange(count) % len(LABELS)
    centre = random.uniform(9, SIDE - 10, (2, count, 1, 1))
    y, x = (np.mgrid[:SIDE, :SIDE][:, None] - centre) / random.uniform(5, 8, (count, 1, 1))
    box = np.maximum(abs(x), abs(y))
    inside = [
        x**2 + y**2 < 1,
        box < 0.85,
        (y < 0.9) & (abs(x) < (y + 1) / 2),
        (box < 1) & (np.minimum(abs(x), abs(y)) < 0.3),
    ]
    pictures = 0.15 + 0.65 * np.choose(truth[:, None, None], inside) + random.normal(0, 0.08, (count, SIDE, SIDE))
    return pictures.clip(0, 1).astype(np.float32)[..., None], truth
