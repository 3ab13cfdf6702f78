"""Which layers get Winograd convolutions. tests/engines has their arithmetic, and the side of the device."""

import json

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from agent.engines import compiled, winograd

pytestmark = pytest.mark.skipif(not compiled.libraries(winograd.FOLDER), reason="the delegate needs a C compiler")

# A layer's count of outputs shows which it is.
MIXED = """
from keras import Input, Model, layers
x = pictures = Input((None, None, 3))
for filters, more in [
    (16, {}), (32, {"activation": "relu6"}), (48, {"strides": 2}), (64, {"dilation_rate": 2}), (96, {"groups": 2}),
    (80, {"padding": "valid", "use_bias": False}), (24, {}), (16, {}), (16, {"kernel_size": 7}),
    (128, {"kernel_size": 5}), (16, {"kernel_size": (5, 3)}),
    (112, {"activation": "tanh"}),
]:
    x = layers.Conv2D(filters, **{"kernel_size": 3, "padding": "same"} | more)(x)
Model(pictures, x).save("model.keras")
np.savez("samples.npz", pictures=np.random.rand(2, 20, 24, 3).astype("f"))
"""
BRANCHING = """
def layer(x):
    return tf.nn.conv2d(x, np.random.default_rng(0).normal(0, 0.02, (3, 3, x.shape[3], 16)).astype("f"), 1, "SAME")
@tf.function(input_signature=[tf.TensorSpec((1, 24, 24, 256), name="x")], autograph=False)
def network(x):
    y = layer(x)
    return {"y": tf.cond(tf.reduce_mean(x) > 0, lambda: layer(y), lambda: -layer(tf.abs(y)))}
tf.saved_model.save(tf.Module(), "saved", network)
"""
TOML = """
graph.file = "model.keras"
inputs.pictures = { dtype = "float32", shape = [-1, -1, -1, 3] }
acceptance.samples = "samples.npz"
"""


def answer(file, pictures, delegates=()):
    interpreter = Interpreter(str(file), experimental_delegates=list(delegates))
    interpreter.resize_tensor_input(0, pictures.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, pictures)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def assert_same_with_delegate(file, pictures):
    (delegate,) = winograd.delegates_for(file)
    np.testing.assert_allclose(answer(file, pictures, [delegate]), answer(file, pictures), 1e-5, 1e-5, strict=True)


def test_only_suitable_layers_are_taken_and_any_size_still_works(rig, tmp_path):
    rig.python(tmp_path, MIXED)
    (tmp_path / "model.toml").write_text(TOML)
    file = rig.on_device(tmp_path).out / "build/litert/0.tflite"
    plain, nodes = Interpreter(str(file)), json.loads(file.with_suffix(".winograd").read_text())
    ends = [plain._get_op_details(node)["outputs"][0] for node in nodes]
    # The dilated one reaches LiteRT as a plain convolution between two rearrangements.
    assert [plain._get_tensor_details(end, 0)["shape"][3] for end in ends] == [32, 64, 80, 128, 112]
    for shape in [(1, 33, 47, 3), (3, 6, 5, 3), (2, 64, 20, 3)]:
        assert_same_with_delegate(file, np.random.default_rng(0).random(shape, "f"))


def test_branches_keep_their_own_convolutions(rig, tmp_path):
    rig.python(tmp_path, BRANCHING)
    (tmp_path / "model.toml").write_text('graph.file = "saved"')
    file = rig.on_device(tmp_path).out / "build/litert/0.tflite"
    assert Interpreter(str(file)).num_subgraphs() == 3
    for sign in (1, -1):
        assert_same_with_delegate(file, sign * np.random.default_rng(0).random((1, 24, 24, 256), "f"))
