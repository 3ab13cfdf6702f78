"""Each kind of source, saved by TensorFlow here and then served with the answers that it gave at the time."""

import numpy as np
import pytest

from tests.builder.rig import write
from tests.builder.tiny import ENDS, W, X

DATA = f"x = np.float32({X.tolist()})\n"
TRAIN_TF1 = """
import model
v1.disable_v2_behavior()
feed = v1.placeholder(tf.float32, [None, 3], "x")
y = tf.identity(model.inference(feed), "y")
session = v1.Session()
session.run([v1.global_variables_initializer(), v1.tables_initializer()])
np.savez("samples.npz", x=x, y=session.run(y, {feed: x}))
"""
PARTITIONED = """
import tensorflow.compat.v1 as tf
def inference(x):
    with tf.variable_scope("net", partitioner=tf.fixed_size_partitioner(2)):
        return tf.layers.dense(x @ tf.get_variable("big", (3, 40)), 4)
"""
SAMPLES = '[acceptance]\nsamples = "samples.npz"\n'
NODES = '[inputs.x]\nnode = "x"\n[outputs.y]\nnode = "y"\n'


def check(rig, folder, toml, engine="litert"):
    packed = rig.pack(write(folder, {"model.toml": toml + SAMPLES}))
    rig.assert_serves(packed, engine, folder)
    return packed


def names(packed):
    return [tensor.name for tensor in packed.contents.weights]


@pytest.mark.parametrize(
    ("saver", "toml"),
    [
        ("sharded=True", ENDS),
        ("write_version=1, sharded=True", ENDS),
        ("{'old/' + v.op.name[4:]: v for v in v1.global_variables()}", 'graph.rename = { net = "old" }\n' + ENDS),
        ("", 'graph.file = "runs/a/m.meta"\n' + NODES),
    ],
    ids=["V2", "V1 sharded", "renamed", "meta"],
)
def test_checkpoints_with_partitioned_variables(rig, tmp_path, saver, toml):
    source = PARTITIONED.replace(", partitioner=tf.fixed_size_partitioner(2)", "") if "old" in saver else PARTITIONED
    write(tmp_path, {"model.py": source, "runs/a/notes": ""})
    rig.python(tmp_path, f"{DATA}{TRAIN_TF1}v1.train.Saver({saver}).save(session, 'runs/a/m')")
    assert len(names(check(rig, tmp_path, toml))) == 3


def test_a_frozen_graph_has_its_big_constants_lifted(rig, tmp_path):
    freeze = "frozen = v1.graph_util.convert_variables_to_constants(session, session.graph_def, ['y'])\n"
    write(tmp_path, {"model.py": PARTITIONED.replace("40", "400")})
    rig.python(tmp_path, f"{DATA}{TRAIN_TF1}{freeze}tf.io.write_graph(frozen, '.', 'net.pb', False)")
    packed = check(rig, tmp_path, 'graph.file = "net.pb"\n' + NODES)
    assert packed.files == ["net.pb"]
    assert "constant:net/big/part_0" in names(packed)
    assert packed.contents.files[0].blob.size < (tmp_path / "net.pb").stat().st_size / 3


def test_a_meta_graph_loses_its_dataset_and_its_training_branches(rig, tmp_path):
    rig.python(
        tmp_path,
        DATA
        + """
v1.disable_v2_behavior()
rows = v1.data.Dataset.from_tensor_slices((np.float32(np.random.rand(500, 3)), np.zeros((500, 2), "f")))
feed, target = v1.data.make_one_shot_iterator(rows.batch(5, drop_remainder=True)).get_next()
training = v1.placeholder(tf.bool, (), "training")
hidden = v1.layers.batch_normalization(v1.layers.dense(feed, 4), training=training)
y = tf.identity(v1.layers.dense(v1.layers.dropout(tf.reshape(hidden, [5, 4]), training=training), 2), "y")
step = v1.train.AdamOptimizer().minimize(tf.reduce_mean((y - target) ** 2))
session = v1.Session()
session.run(v1.global_variables_initializer())
session.run([step, v1.get_collection("update_ops")], {training: True})
np.savez("samples.npz", x=x[:3], y=session.run(y, {feed: x, training: False})[:3])
v1.train.Saver().save(session, "./m")
""",
    )
    text = rig.scaffold(tmp_path)
    packed = rig.pack(write(tmp_path, {"model.toml": text}))
    rig.assert_serves(packed, "litert", tmp_path)
    assert packed.findings.baked_batch == 5
    assert len(names(packed)) == 8
    assert max(blob.size for blob in packed.contents.blobs()[1:]) < 100


def test_a_definition_with_a_vocabulary_file(rig, tiny):
    body = 'return tf.gather(w, tf.contrib.lookup.index_table_from_file("words.txt").lookup(x))'
    toml = ENDS.replace("float32", "string").replace(", 3]", "]")
    folder = tiny(body, toml=toml, files={"words.txt": "a\nb\nc\n"}, x=np.array(["c", "a"]), y=W[[2, 0]])
    packed = rig.pack(folder)
    assert packed.files == ["model.py", "words.txt"]
    assert "strings" in packed.litert_problem
    rig.assert_serves(packed, "tensorflow", folder)


MODULE = """
import tensorflow as tf
class Net(tf.Module):
    def __init__(self, width=2):
        self.layers = [tf.keras.layers.Normalization(), tf.keras.layers.Dense(width)]
        self.gain = {"a": tf.Variable(tf.random.normal([width]))}
        self.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0, 1], [2.0, 3.0]), 0.0)
    def inference(self, x):
        y = self.layers[1](self.layers[0](x)) * self.gain["a"]
        return y * self.table.lookup(tf.cast(x[:, :1] > 0.5, tf.int32)), None
"""


def test_an_object_checkpoint_under_any_key(rig, tmp_path):
    write(tmp_path, {"net.py": MODULE})
    rig.python(
        tmp_path,
        DATA
        + """
from net import Net
nets = [Net(4), Net(4)]
for net in nets:
    net.layers[0].adapt(x)
    np.savez("samples.npz", x=x, y=net.inference(tf.constant(x))[0])
tf.train.Checkpoint(student=nets[0], run=tf.train.Checkpoint(teacher=nets[1])).save("./ckpt")
""",
    )
    toml = '[graph]\ndialect = "tf2"\ninit.width = 4\n'
    assert "student, run/teacher" in rig.on_device(write(tmp_path, {"model.toml": toml + ENDS})).refusal
    packed = check(rig, tmp_path, toml + 'scope = "run/teacher"\n' + ENDS, "tensorflow")
    assert not [name for name in names(packed) if name.startswith("student")]


def test_tf2_code_that_raises_is_traced_to_its_line(rig, copy_of):
    folder = copy_of("sensor_tf2")
    write(folder, {"sensor.py": (folder / "sensor.py").read_text().replace("@ self.decoder", "@ self.encoder")})
    assert rig.on_device(folder).refusal.startswith("sensor.py, line 11: ValueError: Dimensions must be equal")


@pytest.mark.parametrize("words", [False, True], ids=["numbers", "assets"])
def test_a_tf2_saved_model_with_all_its_signatures(rig, tmp_path, words):
    write(tmp_path, {"words.txt": "a\nb\nc\n"})
    rig.python(
        tmp_path,
        f"""
        m = tf.Module()
        m.w, m.unused = tf.Variable(np.float32({W.tolist()})), tf.Variable([1.0])
        make = lambda f, shape, dtype: tf.function(f).get_concrete_function(tf.TensorSpec(shape, dtype))
        signatures = dict(serving_default=make(lambda x: dict(y=x @ m.w, a=-x), [None, 3], "float32"))
        signatures["row"] = make(lambda key: dict(row=tf.gather(m.w, key)), [None], "int64")
        if {words}:
            lines = tf.lookup.TextFileInitializer("words.txt", "string", -2, "int64", -1)
            m.table = tf.lookup.StaticHashTable(lines, 0)
            signatures["row"] = make(lambda key: dict(row=tf.gather(m.w, m.table.lookup(key))), [None], "string")
        tf.saved_model.save(m, "model/00007", signatures)
        """,
    )
    packed = rig.pack(tmp_path / "model")
    assert packed.files == ["00007/assets/words.txt"] * words + ["00007/saved_model.pb"]
    assert "unused/.ATTRIBUTES/VARIABLE_VALUE" in packed.done.ignored_variables
    engine, key = ("tensorflow", np.array(["c"])) if words else ("litert", np.array([2]))
    np.testing.assert_allclose(rig.answers(packed, engine, {"x": X})["y"], X @ W, rtol=1e-5)
    assert rig.answers(packed, engine, {"key": key}, "row")["row"].tolist() == [W[2].tolist()]
    assert rig.on_device(tmp_path / "model").build.signatures == packed.build.signatures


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
    packed = check(rig, tmp_path, toml)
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
    (signature,) = check(rig, tmp_path, "").build.signatures
    assert [spec.name for spec in (*signature.inputs, *signature.outputs)] == ["b", "a", "q", "p"]


def test_keras_3_source_with_an_object_checkpoint(rig, tmp_path):
    write(tmp_path, {"layers.py": KERAS.format(library="keras")})
    save = 'model = layers.build(4); np.savez("samples.npz", x=x, y=model(x)); tf.train.Checkpoint(m=model).save("./c")'
    rig.python(tmp_path, f"{DATA}import layers\n{save}")
    assert len(check(rig, tmp_path, FROM_SOURCE + 'dialect = "keras3"\n').build.variables_used) == 7


def test_old_inner_paths_of_contrib_and_a_class_with_its_own_placeholder(rig, tiny):
    top = """
from tensorflow.contrib.framework.python.ops import arg_scope
from tensorflow.contrib.layers.python.layers import initializers
from tensorflow.contrib.slim.nets import resnet_v2
from tensorflow.examples.tutorials.mnist import input_data
import matplotlib; matplotlib.use("Agg")
class Net:
    def __init__(self):
        self.training = tf.placeholder(tf.bool, (), "training")
"""
    body = """
    initializers.xavier_initializer()
    with arg_scope(resnet_v2.resnet_arg_scope()):
        return tf.contrib.slim.dropout(x @ w, is_training=Net().training)
    """
    folder = tiny(body, top, "graph.constants.training = false\n" + ENDS, x=X, y=X @ W)
    rig.assert_serves(rig.on_device(folder), "litert", folder)
