"""Models that keep state in variables. Each is saved with samples that hold its own answers to a sequence.

This runs inside a TensorFlow process that a test has started.
"""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from agent.builder.checks.network import NetworkSubject
from agent.builder.checks.probes import probe_model
from agent.builder.checks.table import check_model
from agent.builder.samples import SampleArrays
from tests.builder.reading import Read
from tests.builder.rig import write

v1 = tf.compat.v1

STEPS = np.random.default_rng(0).normal(size=(6, 1, 4, 3)).astype("f")
ENDS = '[inputs.x]\ndtype = "float32"\nshape = [1, 4, 3]\n[outputs.y]\n'
SAMPLES = '[acceptance]\nsamples = "samples.npz"\n'


def save(name, answers, toml="[inputs.x]\n[outputs.y]\n", **files):
    folder = write(Path(name).absolute(), {"model.toml": toml + SAMPLES} | {f"{k}.py": v for k, v in files.items()})
    np.savez(folder / "samples.npz", x=STEPS, y=np.stack(answers))
    return folder


def recurrent(library):
    layers = library.layers
    x = library.Input(batch_shape=(1, 4, 3))
    hidden = layers.GRU(5, stateful=True, return_sequences=True)(x)
    return library.Model(x, layers.Dense(2)(layers.LSTM(4, stateful=True, dropout=0.5)(hidden)))


def keras_file(library, file):
    model = recurrent(library)
    name = f"{library.__name__}-{Path(file).suffix[1:] or 'saved'}"
    Path(name).mkdir()
    model.save(f"{name}/{file}")
    return save(name, [model(x) for x in STEPS])


def keras_checkpoint():
    """The checkpoint holds the weights, and not the state."""
    source = (
        "from tensorflow import keras\ndef build():\n"
        "    return keras.Sequential([keras.layers.SimpleRNN(2, stateful=True, batch_input_shape=(1, 4, 3))])\n"
    )
    model = tf_keras.Sequential([tf_keras.layers.SimpleRNN(2, stateful=True, batch_input_shape=(1, 4, 3))])
    model.save_weights("checkpoint/weights")
    return save(
        "checkpoint",
        [model(x) for x in STEPS],
        '[graph]\ndialect = "keras2"\nentry = "model:build"\n' + ENDS,
        model=source,
    )


MODULE = """
import tensorflow as tf

class Filter(tf.Module):
    def __init__(self):
        self.gain = tf.Variable([0.5, 0.6, 0.7])
        self.level = tf.Variable(tf.zeros([3]))
        self.delayed = tf.Variable(tf.zeros([3]))
        self.peak = tf.Variable(-float("inf"))
        self.ring = tf.Variable(tf.zeros([2, 3]))
        self.position = tf.Variable(0)
        self.calls = tf.Variable(0)

    def __call__(self, x):
        self.calls.assign_add(1)
{}
"""
BODIES = {
    "chain": """
        y = self.delayed + x[0, 0]
        self.delayed.assign(self.level)
        self.level.assign_sub(self.gain * x[0, 1])
        return y""",
    "saved start": """
        self.peak.assign(tf.maximum(self.peak, tf.reduce_max(x)))
        return x[0] / self.peak""",
    "loop and branch": """
        for step in tf.range(4):
            self.level.assign(self.gain * self.level + x[0, step])
        if x[0, 0, 0] > 0:
            self.level.assign_add(tf.ones([3]))
        return self.level + 0.0""",
    "ring": """
        self.ring.scatter_update(tf.IndexedSlices(x[0, :1], [self.position % 2]))
        self.ring[0, 1:].assign(self.ring[1, :2])
        self.position.assign_add(1)
        return tf.gather(self.ring, self.position % 2)""",
}


def module(name):
    source = MODULE.format(BODIES[name].lstrip("\n"))
    write(Path(name), {"model.py": source})
    # AutoGraph reads the source from its file.
    scope = {}
    exec(compile(source, f"{name}/model.py", "exec"), scope)
    model = scope["Filter"]()
    tf.train.Checkpoint(model).write(f"{name}/weights")
    toml = '[graph]\ndialect = "tf2"\nentry = "model:Filter.__call__"\n' + ENDS
    return save(name, [np.array(model(tf.constant(x))) for x in STEPS], toml)


def saved_model():
    """With no `serving_default`, and signatures that reset and show the state."""
    model = tf.Module()
    model.total = tf.Variable([1.0, 2.0, 3.0])
    inner = tf.function(lambda x: model.total.assign_add(x) * 2)
    step = tf.function(lambda x: {"y": inner(x[0, 0]) + inner(x[0, 1])})
    signatures = {
        "step": step.get_concrete_function(tf.TensorSpec([1, 4, 3], name="x")),
        "reset": tf.function(lambda: {"total": model.total.assign(tf.zeros([3]))}).get_concrete_function(),
        "look": tf.function(lambda: {"total": model.total + 0}).get_concrete_function(),
    }
    tf.saved_model.save(model, "saved", signatures)
    return save("saved", [step(x)["y"] for x in STEPS], "")


def tf1_graph(name, resources, define):
    Path(name).mkdir()
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [1, 4, 3], "x")
        variable = v1.Variable(tf.zeros([1, 3]), name="memory", use_resource=resources)
        y = tf.identity(define(x, variable), "y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, f"{name}/model.ckpt")
        answers = [session.run(y, {x: step}) for step in STEPS]
    return save(name, answers, '[graph]\nfile = "model.ckpt.meta"\n' + ENDS)


TF1_SOURCE = """
import tensorflow as tf

def inference(x):
    v1 = tf.compat.v1
    total = v1.get_variable("total", [1, 2], initializer=v1.zeros_initializer(), collections=["local_variables"])
    return v1.assign_add(total, tf.keras.layers.LSTM(2, stateful=True, name="lstm")(x))
"""


def tf1_source():
    """A local variable, and a Keras layer whose updates only `predict` would run. Its checkpoint has only weights."""
    layer = tf_keras.layers.LSTM(2, stateful=True)
    answers = np.cumsum([layer(tf.constant(x)) for x in STEPS], 0)
    Path("source").mkdir()
    names = [f"lstm/lstm_cell/{name}" for name in ("kernel", "recurrent_kernel", "bias")]
    tf.raw_ops.SaveV2(prefix="source/ckpt", tensor_names=names, shape_and_slices=[""] * 3, tensors=layer.get_weights())
    return save("source", answers, ENDS, model=TF1_SOURCE)


OLD_SOURCE = """
import tensorflow as tf

def inference(x):
    return tf.keras.layers.LSTM(2, stateful=True, name="lstm")(x)
"""


def old_keras():
    """Its checkpoint does not say that its Keras had hard sigmoids for gates. Only its answers do."""
    layer = tf_keras.layers.LSTM(2, stateful=True, recurrent_activation="hard_sigmoid")
    answers = [layer(tf.constant(x)) for x in STEPS]
    Path("old").mkdir()
    names = [f"lstm/{name}" for name in ("kernel", "recurrent_kernel", "bias")]
    tf.raw_ops.SaveV2(prefix="old/ckpt", tensor_names=names, shape_and_slices=[""] * 3, tensors=layer.get_weights())
    return save("old", answers, ENDS, model=OLD_SOURCE)


def smoothing(x, memory):
    new = tf.tanh(memory * 0.5 + x[:, 0])
    with tf.control_dependencies([v1.assign(memory, new)]):
        return new + memory


def updated_apart(x, memory):
    new = tf.tanh(memory + x[:, 0])
    v1.assign(memory, new)
    return new


def racing(x, memory):
    return v1.assign_add(memory, x[:, 0]) + v1.assign(memory, x[:, 1])


def checked(folder):
    """The model as the builder has checked it against the folder's samples, and the warnings."""
    arrays = np.load(folder / "samples.npz")
    read = Read(folder, arrays["x"], [arrays["y"]])
    assert read.network, read.refusal
    samples = {"any": SampleArrays({"x": arrays["x"]}, {"y": arrays["y"]})}
    model = check_model(probe_model(NetworkSubject(read.network, read.context), samples, read.context), read.context)
    np.testing.assert_allclose(model.default.recorded.answers["y"][: len(STEPS)], arrays["y"], atol=1e-5)
    return model, read.context.warnings


def keras_folders():
    return [keras_file(keras, "model.keras"), keras_file(tf_keras, "model.h5"), keras_checkpoint(), old_keras()]
