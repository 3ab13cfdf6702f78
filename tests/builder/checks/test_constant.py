"""A network that gives one answer is told from sound ones that give one answer to made-up samples."""

CODE = """
from agent.builder.checks.constant import gives_one_answer
from agent.builder.checks.network import NetworkSubject
from agent.builder.checks.probes import probe_model

for result, wanted in {
    "tf.nn.softmax(x @ (0 * w) + [1., 2., 3.])": True,
    "tf.nn.softmax(tf.nn.relu(0 * x - 1) @ w)": True,
    "tf.argmax(x @ (0 * w) + [1., 2., 3.], 1)": True,
    "0 * x @ w": True,
    "tf.nn.softmax(x @ w + [0., 0., 1000.])": False,
    "tf.argmax(x @ w + [0., 0., 1000.], 1)": False,
    "tf.nn.relu(x - 500) @ w": False,
    "tf.boolean_mask(x[0], x[0] > 1e9)": False,
    "x @ w * 1e-7": False,
}.items():
    source = f"import tensorflow as tf\\ndef inference(x):\\n    w = tf.eye(3)\\n    return {result}"
    toml = '[inputs.x]\\ndtype = "float32"\\nshape = [-1, 3]\\n[outputs.y]'
    read = Read(write(scratch(), {"model.toml": toml, "model.py": source}))
    probed = probe_model(NetworkSubject(read.network, read.context), {}, read.context)
    assert gives_one_answer(probed) == wanted, result
"""


def test_only_a_network_that_ignores_its_input_is_found(rig, tmp_path):
    rig.reading(tmp_path, CODE)
