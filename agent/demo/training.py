"""Trains the demo's network, in a process of its own, and leaves three model folders."""

import runpy
import shutil
from pathlib import Path

import imageio.v3 as iio
import numpy as np

from agent.demo import shapes

_BATCH = 32
_SAVED_AT = {10: "first", 400: "better"}


def train(folder: str) -> None:
    import tensorflow

    tf = tensorflow.compat.v1
    models = Path(folder, "models")
    for name in _SAVED_AT.values():
        _write_model_folder(models / name)
    tf.disable_eager_execution()
    tf.set_random_seed(1)
    pictures = tf.placeholder(tf.float32, (None, shapes.SIDE, shapes.SIDE, 1))
    truth = tf.placeholder(tf.int32, (None,))
    scores = runpy.run_path(str(models / "first/model.py"))["inference"](pictures)
    loss = -tf.reduce_mean(tf.log(tf.gather(scores, truth, batch_dims=1) + 1e-7))
    learn = tf.train.AdamOptimizer(0.005).minimize(loss)
    with tf.Session(config=tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)) as session:
        session.run(tf.global_variables_initializer())
        for step in range(1, max(_SAVED_AT) + 1):
            batch, batch_truth = shapes.draw(_BATCH, seed=1000 + step)
            session.run(learn, {pictures: batch, truth: batch_truth})
            if step in _SAVED_AT:
                checkpoint = models / _SAVED_AT[step] / "model.ckpt"
                tf.train.Saver().save(session, str(checkpoint), write_meta_graph=False, write_state=False)
    shutil.copytree(models / "better", models / "broken")
    (models / "broken/model.py").write_bytes(shapes.BROKEN_DEFINITION.encode())
    examples, _ = shapes.draw(len(shapes.LABELS), seed=2)
    for label, picture in zip(shapes.LABELS, examples, strict=True):
        iio.imwrite(Path(folder, f"{label}.png"), (picture[..., 0] * 255).astype(np.uint8))


def _write_model_folder(folder: Path) -> None:
    folder.mkdir(parents=True)
    (folder / "model.py").write_bytes(shapes.DEFINITION.encode())
    (folder / "model.toml").write_bytes(shapes.MODEL_TOML.encode())
    (folder / "labels.txt").write_bytes(("\n".join(shapes.LABELS) + "\n").encode())
    images, truth = shapes.draw(40, seed=1)
    np.savez_compressed(folder / "samples.npz", images=images, truth=truth)
