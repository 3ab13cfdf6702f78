"""Writes model folders with few operators and large weights. It imports TensorFlow, so it is a process of its own.

python -m tests.system.heavy_models FOLDER MEGABYTES SOURCE-NETWORK...
"""

import math
import os
import sys
from pathlib import Path

os.environ.update(TF_USE_LEGACY_KERAS="1", KERAS_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="3")

import numpy as np
import tensorflow as tf

_CHANNELS = 512

# Each takes `weight(name, shape)`, and returns its input's type and shape, and its forward pass.
_NETWORKS = """
import tensorflow as tf

def convolutions(weight, values):
    layers = []
    for number in range(values // (9 * 512 * 512)):
        statistics = [weight(f"{name}_{number}", [512]) for name in ("scale", "offset", "mean", "variance")]
        layers.append((weight(f"kernel_{number}", [3, 3, 512, 512]), *statistics))

    def forward(x):
        for kernel, scale, offset, mean, variance in layers:
            x = tf.nn.conv2d(x, kernel, 1, "SAME")
            x = tf.compat.v1.nn.fused_batch_norm(x, scale, offset, mean, variance, is_training=False)[0]
            x = tf.nn.relu(x)
        return tf.reduce_mean(x, [1, 2])

    return "float32", [None, 2, 2, 512], forward

def dense(weight, values):
    kernel = weight("kernel", [values // 4096, 4096])
    bias = weight("bias", [4096])
    return "float32", [None, values // 4096], lambda x: tf.nn.relu(tf.nn.bias_add(tf.matmul(x, kernel), bias))

def embedding(weight, values):
    table = weight("table", [values // 256, 256])
    return "int32", [None, 8], lambda x: tf.reduce_mean(tf.gather(table, x), 1)
"""

_TF1 = """
import tensorflow as tf
import networks

def build(x):
    return networks.{network}(tf.compat.v1.get_variable, {values})[2](x)
"""

_MODULE = """
import tensorflow as tf
import networks

class Net(tf.Module):
    def __init__(self):
        self.held = {{}}
        self.forward = networks.{network}(self.weight, {values})[2]

    def weight(self, name, shape):
        self.held[name] = tf.Variable(tf.random.normal(shape), name=name)
        return self.held[name]

    def __call__(self, x):
        return self.forward(x)
"""

_random = np.random.default_rng(0)


def _value(shape):
    """Of a size that keeps each layer's output near 1."""
    noise = _random.random(shape, np.float32) - 0.5
    return 1 + noise if len(shape) == 1 else noise * np.float32(3 / math.sqrt(math.prod(shape[:-1])))


def _network(name, weight, values):
    names = {}
    exec(_NETWORKS, names)
    return names[name](weight, values)


def _describe(folder, graph, dtype, shape, *, nodes=False):
    ends = f'[inputs.x]\ndtype = "{dtype}"\nshape = {[size or -1 for size in shape]}\n'
    ends += 'node = "x"\n[outputs.y]\nnode = "y"\n' if nodes else "[outputs.y]\n"
    (folder / "model.toml").write_text(f'name = "heavy"\n[graph]\n{graph}\n{ends}')


def _write_graph(source, folder, network, values):
    given = {}

    def weight(name, shape):
        if source in ("frozen", "tflite"):
            return tf.constant(_value(shape), name=name)
        variable = tf.compat.v1.get_variable(name, shape)
        given[variable.initializer.inputs[1]] = _value(shape)
        return variable

    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        dtype, shape, forward = _network(network, weight, values)
        x = tf.compat.v1.placeholder(dtype, shape, "x")
        y = tf.identity(forward(x), "y")
        if given:
            session.run(tf.compat.v1.global_variables_initializer(), given)
            tf.compat.v1.train.Saver().save(session, str(folder / "model.ckpt"), write_meta_graph=source == "meta")
    if source == "tf1":
        (folder / "networks.py").write_text(_NETWORKS)
        (folder / "net.py").write_text(_TF1.format(network=network, values=values))
        _describe(folder, 'entry = "net:build"', dtype, shape)
    elif source == "meta":
        _describe(folder, 'file = "model.ckpt.meta"', dtype, shape, nodes=True)
    elif source == "frozen":
        (folder / "frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
        _describe(folder, 'file = "frozen.pb"', dtype, shape, nodes=True)
    else:
        converter = tf.compat.v1.lite.TFLiteConverter(graph.as_graph_def(), [x], [y])
        (folder / "heavy.tflite").write_bytes(converter.convert())


def _write_module(source, folder, network, values):
    module = tf.Module()
    module.held = {}

    def weight(name, shape):
        module.held[name] = tf.Variable(_value(shape), name=name)
        return module.held[name]

    dtype, shape, forward = _network(network, weight, values)
    if source == "module":
        tf.train.Checkpoint(model=module).write(str(folder / "weights"))
        (folder / "networks.py").write_text(_NETWORKS)
        (folder / "net.py").write_text(_MODULE.format(network=network, values=values))
        _describe(folder, 'entry = "net:Net"\ndialect = "tf2"', dtype, shape)
    else:
        serve = tf.function(lambda x: {"y": forward(x)}, [tf.TensorSpec(shape, dtype, "x")], autograph=False)
        tf.saved_model.save(module, str(folder / "saved"), serve)
        _describe(folder, 'file = "saved"', dtype, shape)


def _write_keras(source, folder, network, values):
    if source == "keras2":
        import tf_keras as keras
    else:
        import keras
    layers = keras.layers
    if network == "convolutions":
        x = keras.Input([2, 2, _CHANNELS], name="x")
        y = x
        for _ in range(values // (9 * _CHANNELS**2)):
            y = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(_CHANNELS, 3, padding="same")(y)))
        y = layers.GlobalAveragePooling2D()(y)
    elif network == "dense":
        x = keras.Input([values // 4096], name="x")
        y = layers.Dense(4096, "relu")(x)
    else:
        x = keras.Input([8], dtype="int32", name="x")
        y = layers.GlobalAveragePooling1D()(layers.Embedding(values // 256, 256)(x))
    model = keras.Model(x, y)
    model.set_weights([_value(tuple(each.shape)) for each in model.weights])
    model.save(str(folder / ("heavy.h5" if source == "keras2" else "heavy.keras")))


def _write_onnx(source, folder, network, values):
    from onnx import TensorProto, helper, numpy_helper, save

    count = 1 if network == "dense" else 16
    side = math.isqrt(values // count)
    names = ["x", *(f"hidden_{number}" for number in range(1, count)), "y"]
    nodes = [helper.make_node("MatMul", [names[at], f"kernel_{at}"], [names[at + 1]]) for at in range(count)]
    kernels = [numpy_helper.from_array(_value((side, side)), f"kernel_{at}") for at in range(count)]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", side]) for name in "xy")
    graph = helper.make_graph(nodes, "heavy", [x], [y], kernels)
    save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), folder / "heavy.onnx")


_WRITERS = {
    **dict.fromkeys(("tf1", "meta", "frozen", "tflite"), _write_graph),
    **dict.fromkeys(("module", "saved"), _write_module),
    **dict.fromkeys(("keras2", "keras3"), _write_keras),
    "onnx": _write_onnx,
}

if __name__ == "__main__":
    for name in sys.argv[3:]:
        source, network = name.split("-")
        folder = Path(sys.argv[1], name)
        folder.mkdir(parents=True)
        _WRITERS[source](source, folder, network, int(sys.argv[2]) * 250_000)
