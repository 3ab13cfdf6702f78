"""A TF1 detector that ends as the Object Detection API's do: a loop over the batch suppresses each class apart."""

from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

from tests.operators.examples import weights

_CLASSES = 3
_MOST = 20


def _one_picture(pair):
    boxes, scores = pair
    found = []
    for number in range(_CLASSES):
        is_likely = scores[:, number] > 0.5
        its_boxes = tf.boolean_mask(boxes, is_likely)
        its_scores = tf.boolean_mask(scores[:, number], is_likely)
        kept = tf.image.non_max_suppression(its_boxes, its_scores, _MOST, 0.5)
        its_scores = tf.gather(its_scores, kept)
        found.append((tf.gather(its_boxes, kept), its_scores, tf.zeros_like(its_scores) + number))
    boxes, scores, classes = (tf.concat(each, 0) for each in zip(*found, strict=True))
    count = tf.minimum(tf.size(scores), _MOST)
    best = tf.math.top_k(scores, count).indices

    def padded(x):
        return tf.pad(tf.gather(x, best), [[0, _MOST - count]] + [[0, 0]] * (x.shape.rank - 1))

    return padded(boxes), padded(scores), padded(classes), tf.cast(count, tf.float32)


def _detect(pictures):
    x = tf.image.resize_bilinear(pictures, [96, 96]) / 128 - 1
    # A grey picture has nothing in it.
    head = tf.nn.conv2d(x, weights(8, 8, 3, 4 + _CLASSES) / 4, 8, "VALID") - 1.5
    head = tf.reshape(head, [-1, 144, 4 + _CLASSES])
    centres = tf.sigmoid(head[..., :2])
    reach = tf.exp(head[..., 2:4] / 4) / 8
    boxes = tf.concat([centres - reach, centres + reach], -1)
    results = tf.map_fn(_one_picture, (boxes, tf.sigmoid(head[..., 4:])), (tf.float32,) * 4)
    return dict(
        zip(("detection_boxes", "detection_scores", "detection_classes", "num_detections"), results, strict=True)
    )


def write(folder):
    """The SavedModel, and beside it some pictures with TensorFlow's answers."""
    tf.disable_control_flow_v2()
    contrasts = np.array([0, 60, 127])[:, None, None, None]
    pictures = np.uint8(128 + np.random.default_rng(0).uniform(-1, 1, (3, 120, 160, 3)) * contrasts)
    with tf.Graph().as_default(), tf.Session() as session:
        given = tf.placeholder(tf.uint8, [None, None, None, 3])
        outputs = _detect(given)
        tf.saved_model.simple_save(session, folder, {"inputs": given}, outputs)
        np.savez(Path(folder).with_suffix(".npz"), inputs=pictures, **session.run(outputs, {given: pictures}))
