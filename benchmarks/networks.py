"""Makes the files that `models.reference` lists. It imports TensorFlow, so it runs as a process of its own."""

import os
import runpy
import shutil
import sys
from pathlib import Path

os.environ.update(TF_USE_LEGACY_KERAS="1", KERAS_BACKEND="tensorflow", CUDA_VISIBLE_DEVICES="-1")

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from benchmarks.cache import REPO
from benchmarks.models import MODELS, Model

_TOML = """name = "{model.served_as}"

[graph]
file = "{file}"

[inputs.{model.input}]
dtype = "{model.dtype}"
shape = {shape}
{input_extra}

[outputs.{model.output}]
{output_extra}

[acceptance]
samples = "samples.npz"
"""


def _digits(folder: Path):
    read = tf.train.load_checkpoint(str(next(folder.glob("*.index")).with_suffix(""))).get_tensor

    def network(x):
        for end in "ab":
            x = tf.nn.conv2d(x, read(f"features/kernel_{end}"), 1, "SAME")
            x = tf.nn.relu(tf.nn.bias_add(x, read(f"features/bias_{end}")))
        x = tf.reshape(tf.nn.max_pool2d(x, 2, 2, "SAME"), (-1, 8192))
        x = tf.nn.relu(tf.nn.bias_add(x @ read("hidden/kernel"), read("hidden/bias")))
        return tf.nn.softmax(tf.nn.bias_add(x @ read("head/kernel"), read("head/bias")))

    return network


def _tiles(folder: Path):
    network = runpy.run_path(str(folder / "unet.py"))["build"]()
    network.load_weights(folder / "model.h5")
    return network


def _pictures(count: int, seed: int):
    """Blotches at several scales. Plain noise would look the same to a network each time."""
    random = np.random.default_rng(seed)
    layers = [tf.image.resize(random.normal(size=(count, size, size, 3)), (224, 224)) for size in (2, 7, 28, 112)]
    return np.tanh(sum(layers).numpy() / 2)


def _application(name: str, folder: Path):
    """Untrained, it would answer the same to every picture, so its batch norms take their statistics from data."""
    import keras

    keras.utils.set_random_seed(0)
    network = {"mobilenet": keras.applications.MobileNetV2, "resnet50": keras.applications.ResNet50}[name](weights=None)
    for layer in network.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            # As in a trained network, rounding errors then do not grow from layer to layer.
            layer.beta.assign(layer.beta + 1)
            layer.gamma.assign(layer.gamma * (0.25 if layer.name.endswith("_3_bn") else 1))
    pictures = _pictures(8, seed=1)
    network(pictures, training=True)
    head = network.layers[-1]
    features = keras.Model(network.input, head.input)(pictures).numpy()
    head.kernel.assign(head.kernel * 2 / ((features - features.mean(0)) @ head.kernel.numpy()).std())
    head.bias.assign(-features.mean(0) @ head.kernel.numpy())
    network.save(folder / "model.keras")
    return network


def _freeze(network, model: Model):
    spec = tf.TensorSpec((None, *model.shape), model.dtype, name="input")
    traced = tf.function(lambda x: tf.identity(network(x), name="output"), autograph=False).get_concrete_function(spec)
    frozen = convert_variables_to_constants_v2(traced)
    return frozen, tf.compat.v1.graph_util.extract_sub_graph(frozen.graph.as_graph_def(), ["output"])


def _convert(graph_def) -> bytes:
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        ends = [[graph.get_tensor_by_name(name)] for name in ("input:0", "output:0")]
        return tf.compat.v1.lite.TFLiteConverter.from_session(session, *ends).convert()


def _describe(model: Model, folder: Path, file: str, input_extra: str, output_extra: str = "") -> None:
    text = _TOML.format(
        model=model, file=file, shape=[-1, *model.shape], input_extra=input_extra, output_extra=output_extra
    )
    (folder / "model.toml").write_text(text)


def make(name: str, out: Path) -> None:
    model, folder = MODELS[name], out / "folder"
    if model.given:
        shutil.copytree(REPO / "tests/models" / model.given, folder)
        network = (_tiles if name == "tiles" else _digits)(folder)
        # The same for both releases of digits, so that an answer can be checked whichever gives it.
        inputs = np.load(REPO / "tests/models" / MODELS[model.served_as].given / "samples.npz")[model.input][:64]
    elif name == "frame":
        folder.mkdir()
        network = lambda x: tf.cast(x[:, ::540, ::960], tf.float32)  # noqa: E731
        inputs = np.random.default_rng(0).integers(0, 256, (4, *model.shape), np.uint8)
        _describe(model, folder, "frozen.pb", 'node = "input"', 'node = "output"')
    else:
        folder.mkdir()
        network, inputs = _application(name, folder), _pictures(8, seed=2)
        _describe(model, folder, "model.keras", "image = { range = [-1, 1] }")
    function, graph_def = _freeze(network, model)

    def ask(rows):
        return tf.nest.flatten(function(tf.constant(rows)))[0].numpy()

    answers = ask(inputs)
    if np.abs(answers - np.roll(answers, 1, 0)).reshape(len(answers), -1).max(1).mean() < 0.01:
        raise SystemExit(f"{model.title} answers much the same to every input, so a check would prove nothing.")
    if model.given:
        samples = np.load(folder / "samples.npz")
        np.testing.assert_allclose(ask(samples[model.input]), samples[model.output], atol=1e-4)
    else:
        np.savez(folder / "samples.npz", **{model.input: inputs[:2], model.output: answers[:2]})
    np.savez(out / "cases.npz", inputs=inputs, answers=answers)
    (out / "frozen.pb").write_bytes(graph_def.SerializeToString())
    (out / "model.tflite").write_bytes(_convert(graph_def))
    if name == "frame":
        shutil.copy(out / "frozen.pb", folder)


if __name__ == "__main__":
    make(sys.argv[1], Path(sys.argv[2]))
