"""Keras models in each form, with what Keras itself cannot read back or finds only on the trainer's machine."""

import pytest

from tests.builder.rig import write
from tests.builder.tiny import DATA

KERAS = """
import {library} as keras
import tensorflow as tf

class Gain(keras.layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=shape[-1:], initializer="random_normal")
    def call(self, x):
        return x * self.gain

def squash(x):
    return x / (1 + abs(x))

def build(width):
    x = keras.Input((3,), name="x")
    hidden = keras.layers.Lambda(lambda x: tf.square(x))(keras.layers.Dense(width, activation=squash)(x))
    return keras.Model(x, Gain(name="y")(keras.layers.Dropout(0.5)(keras.layers.BatchNormalization()(hidden))))
"""
FROM_SOURCE = '[graph]\nentry = "layers:build"\narguments.width = 4\n'


@pytest.mark.parametrize(
    ("library", "save", "toml"),
    [
        ("tf_keras", "save('m.h5')", ""),
        ("tf_keras", "save('m.keras')", ""),
        ("keras", "save('m.keras')", ""),
        ("keras", "save('m.h5')", ""),
        ("keras", "save_weights('m.weights.h5')", FROM_SOURCE),
        ("tf_keras", "save_weights('./ckpt')", FROM_SOURCE + 'dialect = "keras2"\n'),
    ],
)
def test_keras_with_custom_objects(rig, tmp_path, library, save, toml):
    write(tmp_path, {"layers.py": KERAS.format(library=library), "train.py": "raise SystemExit"})
    rig.python(
        tmp_path,
        f"""{DATA}import layers
model = layers.build(4)
model.compile("adam", "mse", run_eagerly=True)
model.train_on_batch(x, np.ones((5, 4)))
np.savez("samples.npz", x=x, y=model(x))
model.{save}""",
    )
    packed = rig.assert_publishes(tmp_path, toml)
    assert "train.py" not in packed.files
    assert len(packed.build.variables_used) == 7
    assert len(packed.done.ignored_variables) >= 10
    if not toml:
        assert rig.pack(tmp_path, check=False).contents.files[1] == packed.contents.files[1]
        (tmp_path / "layers.py").unlink()
        assert "needs the custom object" in rig.pack(tmp_path).refusal


def test_old_keras_imports_and_weights_that_do_not_fit(rig, copy_of):
    folder = copy_of("tiles_keras")
    old = """
from keras.engine.topology import Layer
from keras.layers.convolutional import Conv2D
from keras.layers.merge import concatenate
from keras.layers.normalization import BatchNormalization
from keras.optimizers import Adam
from keras.utils import np_utils
from keras.preprocessing.image import ImageDataGenerator
"""
    source = (folder / "unet.py").read_text().replace("layers.Conv2D(1", "Conv2D(2").replace("layers.concat", "concat")
    message = rig.on_device(write(folder, {"unet.py": old + source})).refusal
    assert "kernel:0 [1, 1, 16, 2]" in message
    assert "kernel:0 [1, 1, 16, 1]" in message


def test_a_keras_model_with_several_inputs_and_outputs_needs_no_names(rig, tmp_path):
    rig.python(
        tmp_path,
        """
        import keras
        b, a = keras.Input((3,), name="b"), keras.Input((2,), name="a")
        both = keras.layers.concatenate([b, a])
        model = keras.Model([b, a], [keras.layers.Dense(2, name=name)(both) for name in "qp"])
        b, a = np.random.rand(4, 3).astype("f"), np.random.rand(4, 2).astype("f")
        np.savez("samples.npz", a=a, b=b, **dict(zip("qp", model([b, a]))))
        model.save("m.keras")
        """,
    )
    (signature,) = rig.assert_publishes(tmp_path, "").build.signatures
    assert [spec.name for spec in (*signature.inputs, *signature.outputs)] == ["b", "a", "q", "p"]


def test_keras_3_source_with_an_object_checkpoint(rig, tmp_path):
    write(tmp_path, {"layers.py": KERAS.format(library="keras")})
    save = 'model = layers.build(4); np.savez("samples.npz", x=x, y=model(x)); tf.train.Checkpoint(m=model).save("./c")'
    rig.python(tmp_path, f"{DATA}import layers\n{save}")
    assert len(rig.assert_publishes(tmp_path, FROM_SOURCE + 'dialect = "keras3"\n').build.variables_used) == 7


def test_a_keras_3_archive_under_a_name_that_ends_in_h5(rig, tmp_path):
    code = """
import keras, zipfile
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
x = np.float32([[1, 2, 3]])
whole = scratch()
model.save(whole / "m.keras")
assert zipfile.is_zipfile((whole / "m.keras").rename(whole / "m.h5"))
as_weights = write(shutil.copytree(whole, scratch() / "copy"), {
    "net.py": "from keras import *\\nbuild = lambda: Sequential([Input((3,)), layers.Dense(2)])",
    "model.toml": 'graph.entry = "net:build"',
})
for folder in (whole, as_weights):
    Read(folder).assert_answers(x, [model(x)])
"""
    rig.reading(tmp_path, code)


def test_keras_3_operations_in_an_h5(rig, tmp_path):
    code = """
import keras
from keras import layers, ops
x = keras.Input((2, 4))
inner = keras.Model(x, -ops.mean(x, axis=(1, 2), keepdims=True) ** 2)
hidden = layers.Dense(4)(x / 127.5 - 1)
model = keras.Model(x, [
    2 * hidden + inner(x) - layers.Subtract()([hidden, x]),
    ops.concatenate([hidden[:, ::-1, 1:3], ops.maximum(x, 0.5)[..., :1]], axis=-1),
    ops.reshape(hidden @ np.eye(4, 3, dtype="f"), (-1, 6)) // 0.5 % 3,
    ops.where(x > 0, abs(x), ops.cast(ops.argmax(x, axis=-1, keepdims=True), "float32")),
    ops.softmax(ops.transpose(hidden, (0, 2, 1)), axis=1),
    keras.activations.relu(ops.split(hidden, 2, axis=-1)[1], negative_slope=0.1),
    layers.Softmax(axis=[1, 2])(hidden),
])
folder, given = scratch(), np.random.default_rng(0).normal(size=(3, 2, 4)).astype("f")
model.save(folder / "model.h5")
read = Read(folder).assert_answers(given, model(given))
assert read.context.features == read.split.features == {"old-keras"}
"""
    rig.reading(tmp_path, code)


VOCABULARIES = """
import h5py, keras, tf_keras
WORDS, ROWS = "red\\ngreen\\nblue\\n", np.array([[b"blue"], [b"red"], [b"mauve"]], object)
trainer = write(scratch(), {"data/colours.txt": WORDS})
path = str(trainer / "data/colours.txt")
def make(library, layer):
    return library.Sequential([library.Input((1,), dtype="string"), layer, library.layers.Embedding(5, 2)])
"""


def test_a_vocabulary_is_found_in_the_folder(rig, tmp_path):
    code = """
import json, os
def at_the_trainers(words):
    write(trainer, {"data/colours.txt": words})
    # Within one tick of the build's start, it would pass for a file that the model's code has written.
    os.utime(path, (1e9, 1e9))

def saved(layer, file):
    at_the_trainers(WORDS)
    model, folder = make(tf_keras, layer(vocabulary=path)), scratch()
    if file == "m.json":
        windows = r"C:\\Users\\Ann\\data\\Colours.TXT"
        write(folder, {file: model.to_json().replace(json.dumps(path), json.dumps(windows))})
        model.save_weights(str(folder / "w.h5"))
    else:
        model.save(str(folder / file))
    # What lies at the trainer's path now is not what the model was trained with.
    at_the_trainers("blue\\nred\\ngreen\\n")
    return folder, [model(ROWS)]

for layer, file, place in [
    (tf_keras.layers.TextVectorization, "m.keras", "assets/colours.txt"),
    (tf_keras.layers.StringLookup, "m.json", "data/colours.txt"),
    (tf_keras.layers.StringLookup, "m.h5", "colours.txt"),
]:
    folder, answers = saved(layer, file)
    assert "which is not in the model folder" in Read(folder).refusal
    write(folder, {place: WORDS, **({"old/colours.txt": "a\\nb\\nc\\n"} if file == "m.json" else {})})
    assert Read(folder).assert_answers(ROWS, answers).split.named == {place}
assert "saved with 4 tokens" in Read(write(folder, {place: "red\\n"})).refusal

# Earlier releases of Keras 3 saved the path, and this one does not.
at_the_trainers(WORDS)
model, folder = make(keras, keras.layers.StringLookup(vocabulary=path)), write(scratch(), {"colours.txt": WORDS})
model.save(folder / "m.h5")
assert "neither holds nor names the vocabulary" in Read(shutil.copytree(folder, scratch() / "copy")).refusal
with h5py.File(folder / "m.h5", "r+") as file:
    named = '"vocabulary": "/home/ann/colours.txt"'
    file.attrs["model_config"] = file.attrs["model_config"].replace('"vocabulary": null', named)
Read(folder).assert_answers(ROWS, [model(tf.constant(ROWS))])

at_the_trainers("blue\\nred\\ngreen\\n")
SOURCE = "from keras import *\\nbuild = lambda: Sequential([Input((1,), dtype='string'), {}, layers.Embedding(5, 2)])"
opened = f"open({path!r}).read().split()"
for library, file, vocabulary in [(keras, "m.weights.h5", repr(path)), (tf_keras, "m.h5", opened)]:
    model, folder = make(library, library.layers.StringLookup(vocabulary=WORDS.split())), scratch()
    model.save_weights(str(folder / file))
    source = SOURCE.format(f"layers.StringLookup(vocabulary={vocabulary})")
    write(folder, {"net.py": source, "model.toml": 'graph.entry = "net:build"', "colours.txt": WORDS})
    Read(folder).assert_answers(ROWS, [model(tf.constant(ROWS))])
"""
    rig.reading(tmp_path, VOCABULARIES + code)


def test_the_vocabulary_is_published(rig, tmp_path):
    code = """
write(Path("m"), {"colours.txt": WORDS})
make(tf_keras, tf_keras.layers.StringLookup(vocabulary=path)).save("m/m.h5")
"""
    rig.reading(tmp_path, VOCABULARIES + code)
    for check in (True, False):
        packed = rig.pack(tmp_path / "m", check, exports=())
        assert (packed.files, packed.contents.requires) == (["colours.txt", "m.h5"], ("build", "old-keras"))


SAVED_ON = r"""
import io, zipfile
from unittest import mock
import pytest, tf_keras as keras

x = np.random.default_rng(0).random((5, 3), "f")
inner = keras.Sequential([keras.layers.Dense(4), keras.layers.BatchNormalization()])
model = keras.Sequential([keras.Input((3,), name="x"), inner, keras.layers.Dense(2)])
model.compile("adam", "mse", run_eagerly=True)
model.train_on_batch(x, np.ones((5, 2)))
store = keras.src.saving.saving_lib.H5IOStore
make = store.make
names = []
for separator in "/\\":
    def make_as_there(self, path):
        return make(self, path.replace("\\", "/").replace("/", separator))
    folder = write(scratch(), {"model.toml": ""})
    apart = write(scratch(), {"model.toml": "", "m.json": model.to_json()})
    with mock.patch.object(store, "make", make_as_there):
        model.save(str(folder / "m.keras"))
        model.save_weights(str(apart / "m.weights.h5"))
    Read(apart).assert_answers(x, [model(x)])
    read = Read(folder).assert_answers(x, [model(x)])
    assert len(read.context.weights.variables()) == 8
    # Or the release would depend on the system that published it.
    skeleton = zipfile.ZipFile(io.BytesIO(read.split.skeletons["m.keras"]))
    assert {entry.create_system for entry in skeleton.infolist()} == {3}
    names.append(sorted(read.context.weights.variables()))
assert names[0] == names[1]

with zipfile.ZipFile(folder / "m.keras", "a") as archive:
    archive.writestr("assets/layers/lookup/vocabulary.txt", "café".encode("cp1252"))
with pytest.raises(ContractError, match="not in UTF-8.*PYTHONUTF8=1"):
    Read(folder)
"""


def test_keras_2_files_from_windows_and_from_linux_are_the_same_to_either(rig, tmp_path):
    rig.reading(tmp_path, SAVED_ON)
