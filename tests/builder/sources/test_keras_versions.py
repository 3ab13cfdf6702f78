"""Models that old releases of Keras saved give the answers that those releases gave: see tests/models/old_keras."""

import shutil

import numpy as np

from tests.builder.rig import MODELS, write


def test_recurrent_defaults_and_arithmetic_of_each_version(rig, tmp_path):
    code = """
read = assert_as_trained("recurrent_k224", "source")
assert read.context.features == {"old-keras"}
assert "read as Keras 2.2.4 meant it: recurrent_activation is hard_sigmoid" in read.context.warnings[-1]
assert assert_as_trained("gates_k231", "source").context.old_behaviours == ["GRU has reset_after=False by default"]
assert len(assert_as_trained("lambdas_k224", "source").context.old_behaviours) == 3
assert_as_trained("gates_k224", "source", 'dialect = "keras3"')
assert_as_trained("graph_tf115", "checkpoint")
standalone = Read(old_folder("graph_tf115", "checkpoint", "", lambda source: "import keras\\n" + source))
assert 'keras_version = "2.3.1"' in standalone.refusal
"""
    rig.reading(tmp_path, code)


def test_theano_and_keras_1(rig, tmp_path):
    code = """
assert_as_trained("windows_k224th", "whole")
assert_as_trained("pools_k208th", "whole")
assert_as_trained("first_k122th", "source")
assert_as_trained("first_k122", "whole")
assert_as_trained("channels_k122th", "source")
assert_as_trained("channels_k208th", "source")
assert_as_trained("channels_k208th", "json")
assert_as_trained("normalized_k112th", "json")
other = Read(old_folder("channels_k208th", "json", 'keras_backend = "tensorflow"'))
assert other.network and not other.context.old_behaviours and other.context.features == {"old-keras"}
"""
    rig.reading(tmp_path, code)


def test_what_the_files_leave_open_is_settled_or_refused(rig, tmp_path):
    code = """
for name, key in [
    ("lstm_tf115", 'tensorflow_version = "1.15"'),
    ("lstm_tf21", 'tensorflow_version = "2.1"'),
    ("upsampling_tf114", 'tensorflow_version = "1.14"'),
    ("normalized_k112th", 'keras_version = "1.1.2"'),
]:
    x, answers = recorded(name)
    assert key in Read(old_folder(name, "source"), x).refusal
    assert_as_trained(name, "source", key)
    Read(old_folder(name, "source"), x, answers).assert_answers(x, answers)
assert "do not settle" in Read(old_folder(name, "source"), x, [answers[0] + 9]).refusal

# The shape of a bias, or a configuration, can tell TensorFlow 1 from 2.
assert_as_trained("gru_tf115", "source")
assert not assert_as_trained("gru_tf21", "source").context.old_behaviours
assert_as_trained("lstm_tf115", "source and whole")
for name in ("upsampling_tf115", "lstm_tf115"):
    read = assert_as_trained(name, "whole")
    assert (read.context.old_behaviours, read.context.features, read.context.warnings) == ([], set(), [])

explicit = lambda source: source.replace("LSTM(2,", "LSTM(2, 'tanh', 'hard_sigmoid',")
assert not assert_as_trained("lstm_tf115", "source", "", explicit).context.old_behaviours
only_once = lambda source: "import os; os.mkdir('logs')\\n" + source
assert "tensorflow_version" in Read(old_folder("lstm_tf115", "source", "", only_once)).refusal
"""
    rig.reading(tmp_path, code)


def test_mobilenet_is_padded_as_its_version_did(rig, tmp_path):
    code = """
import h5py

def saved_by(version, keys=""):
    folder = old_folder("mobile_k215", "source", keys)
    with h5py.File(folder / "mobile_k215.weights.h5", "r+") as file:
        file.attrs["keras_version"] = version
    return Read(folder)

# TensorFlow 1.8 to 1.10 had a copy of Keras 2.1.5's network.
saved_by("2.1.5-tf").assert_answers(*recorded("mobile_k215"))
saved_by("2.1.6-tf", 'tensorflow_version = "1.9"').assert_answers(*recorded("mobile_k215"))
assert 'tensorflow_version = "1.12" or tensorflow_version = "1.10"' in saved_by("2.1.6-tf").refusal
for read in (saved_by("2.1.4-tf"), saved_by("2.1.6-tf", 'tensorflow_version = "1.11"')):
    assert read.network and not read.context.old_behaviours
"""
    rig.reading(tmp_path, code)


def test_newer_files_keep_their_meanings(rig, tmp_path):
    code = """
SOURCE = '''
import tensorflow as tf
from {} import Input, Model, layers
def build():
    x = Input((6, 6, 2))
    y = layers.UpSampling2D(interpolation="bilinear")(layers.Conv2D(2, 3, 3, activation="hard_sigmoid")(x))
    return Model(x, {}(2, unroll=True)(layers.Reshape((2, 16))(y)))
'''
x = np.random.default_rng(0).normal(size=(2, 6, 6, 2)).astype("f")
for library, layer, file, meanings in [
    ("tf_keras", "layers.GRU", "w.h5", 0),
    ("tf_keras", "layers.LSTM", "ckpt", 0),
    ("keras", "layers.GRU", "w.weights.h5", 0),
    ("tf_keras", "tf.compat.v1.keras.layers.LSTM", "w.h5", 1),
]:
    folder, names = scratch(), {}
    exec(SOURCE.format(library, layer), names)
    model = names["build"]()
    model.save_weights(str(folder / file))
    toml = '[graph]\\nentry = "net:build"\\n' + 'dialect = "keras2"' * (file == "ckpt")
    read = Read(write(folder, {"net.py": SOURCE.format("keras", layer), "model.toml": toml}))
    assert len(read.assert_answers(x, [model(x)]).context.old_behaviours) == meanings

# Keras 2's last releases wrote Keras 3's layout, and no version.
import tf_keras
model = tf_keras.Sequential([tf_keras.Input((6, 6, 2)), tf_keras.layers.Dense(2, "hard_sigmoid")])
folder = scratch()
model.save_weights(str(folder / "w.weights.h5"))
source = "from keras import *\\nbuild = lambda: Sequential([Input((6, 6, 2)), layers.Dense(2, 'hard_sigmoid')])"
write(folder, {"net.py": source, "model.toml": 'graph.entry = "net:build"'})
assert 'keras_version = "2.4"' in Read(folder).refusal
Read(folder, x, [model(x).numpy()]).assert_answers(x, [model(x)])
"""
    rig.reading(tmp_path, code)


def test_a_release_that_is_read_with_an_old_meaning(rig, tmp_path):
    old = MODELS / "old_keras"
    shutil.copy(old / "channels_k122th.weights.h5", tmp_path)
    shutil.copy(old / "channels.py", tmp_path)
    toml = 'graph.entry = "channels:build"\ninputs.x = {}\noutputs.y0 = {}\nacceptance.samples = "samples.npz"'
    recorded = np.load(old / "channels_k122th.npz")
    np.savez(tmp_path / "samples.npz", x=recorded["x"])
    packed = rig.pack(write(tmp_path, {"model.toml": toml}))
    np.testing.assert_allclose(rig.answers(packed, "litert", {"x": recorded["x"]})["y0"], recorded["y0"], atol=1e-4)
    assert packed.contents.requires == rig.pack(tmp_path, check=False).contents.requires == ("build", "old-keras")


def test_the_samples_settle_it_at_publish_and_on_a_device(rig, tmp_path):
    old = MODELS / "old_keras"
    for name in ("upsampling_tf114.weights.h5", "upsampling_tf114.npz", "upsampling.py"):
        shutil.copy(old / name, tmp_path)
    toml = 'graph.entry = "upsampling:build"\ninputs.x = {}\noutputs.y0 = {}\n'
    assert 'tensorflow_version = "1.14"' in rig.pack(write(tmp_path, {"model.toml": toml}), exports=()).refusal
    packed = rig.pack(write(tmp_path, {"model.toml": toml + 'acceptance.samples = "upsampling_tf114.npz"'}), exports=())
    assert "old-keras" in packed.contents.requires
    assert "the samples' answers fit TensorFlow 1.14" in packed.build.warnings[0]
