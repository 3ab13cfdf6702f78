"""TensorFlow's own kinds of source, saved here and then served with the answers that they gave at the time."""

import os

import numpy as np
import pytest

from tests.builder.rig import write
from tests.builder.tiny import DATA, ENDS, W, X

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
NODES = '[inputs.x]\nnode = "x"\n[outputs.y]\nnode = "y"\n'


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
    # On Windows, TensorFlow cannot save shards under a path with slashes.
    prefix = os.path.normpath("runs/a/m")
    rig.python(tmp_path, f"{DATA}{TRAIN_TF1}v1.train.Saver({saver}).save(session, {prefix!r})")
    assert len(names(rig.assert_publishes(tmp_path, toml))) == 3


def test_a_frozen_graph_has_its_big_constants_lifted(rig, tmp_path):
    freeze = "frozen = v1.graph_util.convert_variables_to_constants(session, session.graph_def, ['y'])\n"
    write(tmp_path, {"model.py": PARTITIONED.replace("40", "400")})
    rig.python(tmp_path, f"{DATA}{TRAIN_TF1}{freeze}tf.io.write_graph(frozen, '.', 'net.pb', False)")
    packed = rig.assert_publishes(tmp_path, 'graph.file = "net.pb"\n' + NODES)
    assert packed.files == ["net.pb"]
    assert "constant:net/big/part_0" in names(packed)
    assert packed.contents.files[0].blob.size < (tmp_path / "net.pb").stat().st_size / 3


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
    packed = rig.assert_publishes(tmp_path, toml + 'scope = "run/teacher"\n' + ENDS, "tensorflow")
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
    assert rig.on_device(tmp_path / "model", exports=()).build.signatures == packed.build.signatures
