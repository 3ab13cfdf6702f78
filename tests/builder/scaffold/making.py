"""Inside a TensorFlow process: saves the weights of a repository, and holds a scaffolded file to its answers."""

import shutil
import textwrap
from pathlib import Path

import numpy as np
import tensorflow as tf

from agent.builder.context import BuildContext, Weights
from agent.builder.sources.code.running import model_code
from agent.builder.sources.compat.libraries import tf1_graph
from model_contracts.config import ModelConfig
from tests.builder.reading import Read, scratch

v1 = tf.compat.v1
random = np.random.default_rng(0)


def _data(tensor, top):
    shape = [size or (16 if axis else 2) for axis, size in enumerate(tf.TensorShape(tensor.shape).as_list())]
    dtype = tf.as_dtype(tensor.dtype)
    return (random.random(shape) * (top if dtype.is_floating else 5)).astype(dtype.as_numpy_dtype)


def _record(inputs, answers):
    np.savez("../inputs.npz", *inputs)
    np.savez("../answers.npz", *answers)


def save(inputs, outputs, feed=(), meta=False, top=1, path="./model.ckpt", frozen=False, recorded=None):
    """A checkpoint of the default graph, with random weights."""
    with v1.Session() as session:
        for each in v1.global_variables():
            value = random.normal(0, 0.3, each.shape.as_list())
            each.load(np.abs(value) + 0.5 if "var" in each.op.name.rpartition("/")[2] else value, session)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        if frozen:
            names = [each.op.name for each in outputs]
            graph = v1.graph_util.convert_variables_to_constants(session, session.graph_def, names)
            Path("frozen.pb").write_bytes(graph.SerializeToString())
        else:
            v1.train.Saver().save(session, path, write_meta_graph=meta)
        arrays = recorded or [_data(each, top) for each in inputs]
        _record(arrays, session.run(outputs, dict(zip(inputs, arrays, strict=True)) | dict(feed)))


def save_keras(model, path="weights.h5", whole=False, top=1, inputs=None):
    arrays = [_data(each, top) for each in inputs or model.inputs]
    answers = model(arrays if len(arrays) > 1 else arrays[0], training=False)
    model.save(path) if whole else model.save_weights(path)
    _record(arrays, tf.nest.flatten(answers))


def train(code):
    """Runs `code` with the repository in the current folder, as the TensorFlow of its day would have."""
    is_eager = "save_keras" in code or "Checkpoint" in code
    work = scratch()
    context = BuildContext(ModelConfig("model"), Path.cwd(), Weights(), work, lambda _: None)
    with model_code(context, "keras2" if is_eager else "tf1") as importer:
        importer._package.__path__ = [str(Path.cwd())]
        names = {"__builtins__": importer.builtins, "save": save, "save_keras": save_keras, "record": _record}
        compiled = compile("import numpy as np, tensorflow as tf\n" + textwrap.dedent(code), "<train>", "exec")
        if is_eager:
            exec(compiled, names)
        else:
            with tf1_graph():
                exec(compiled, names)
    shutil.rmtree(work)


def assert_answers(folder):
    """The model takes the recorded inputs, in their order, and each recorded answer is among its outputs."""
    read = Read(folder)
    assert read.network, read.refusal
    signature = read.network.signatures[0]
    inputs = dict(zip((spec.name for spec in signature.inputs), np.load("inputs.npz").values(), strict=True))
    for spec in signature.inputs:
        assert spec.fits(inputs[spec.name].shape), (spec, inputs[spec.name].shape)
    outputs = read.network.start().run(signature.name, inputs)
    for index, wanted in enumerate(np.load("answers.npz").values()):
        alike = [got.shape == wanted.shape and np.allclose(got, wanted, 1e-4, 1e-4) for got in outputs.values()]
        assert any(alike), f"answer {index}, {wanted.shape}, is none of {signature.outputs}"
