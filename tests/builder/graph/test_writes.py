"""No served signature changes a variable or a table."""

import numpy as np

from tests.builder.tiny import W, X

SAVED = """
module = tf.Module()
module.gain = tf.Variable(2.0)
module.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

def traced(function, *shape):
    return tf.function(lambda x: {"y": function(x)}).get_concrete_function(tf.TensorSpec(shape, name="x"))

def remember(x):
    module.table.insert(tf.constant(1, tf.int64), x)
    return x

tf.saved_model.save(module, ".", {
    "serving_default": traced(lambda x: x * module.gain, None, 2),
    "set_gain": traced(module.gain.assign),
    "remember": traced(remember),
    "pressure": traced(lambda x: tf.math.log(x - 900), None),
    "height": traced(lambda x: tf.math.log(x - 900), None),
})
np.savez("samples.npz", **{"x": np.ones((2, 2), "f"), "height/x": np.float32([901, 1000])})
open("model.toml", "w").write('acceptance.samples = "samples.npz"')
"""


def test_signatures_that_write_or_cannot_be_proved_are_left_out(rig, tmp_path):
    rig.python(tmp_path / "saved", SAVED)
    packed = rig.pack(tmp_path / "saved")
    assert [each.name for each in packed.build.signatures] == ["serving_default", "height"]
    assert packed.contents.signatures == packed.build.signatures
    remember, setter, pressure = packed.build.warnings
    assert "'set_gain' is left out: it writes" in setter and "'remember' is left out: it writes" in remember
    assert "NaN" in pressure and "arrays named pressure/x" in pressure
    assert rig.answers(packed, "litert", {"x": np.float32([[1, 10]])})["y"].tolist() == [[2, 20]]


def test_a_write_that_waits_for_a_rare_input_is_state(rig, tiny):
    body = """
    count = tf.get_variable("count", ())
    with tf.control_dependencies([tf.assign_add(count, tf.cast(tf.reduce_max(x) > 1e6, tf.float32))]):
        return x @ w + count
    """
    (signature,) = rig.on_device(tiny(body), exports=()).build.signatures
    assert [state.shape for state in signature.state] == [()]
    assert [spec.name for spec in (*signature.inputs, *signature.outputs)] == ["x", "y"]


def test_a_write_that_no_output_reads_is_dropped(rig, tiny):
    body = """
    with tf.control_dependencies([tf.assign_add(tf.get_variable("count", ()), 1.0)]):
        return x @ w
    """
    built = rig.on_device(tiny(body))
    # As an operator, and not as a name.
    assert b"\x12\x09AssignAdd" not in (built.out / "build/tensorflow/graph.pb").read_bytes()
    np.testing.assert_allclose(rig.answers(built, "litert", {"x": X})["y"], X @ W, rtol=1e-5)
