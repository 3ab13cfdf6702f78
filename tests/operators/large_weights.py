"""Networks that are converted for LiteRT twice: with their weights, and with those put in afterwards."""

from collections import Counter
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema

from agent.builder.exports import litert
from model_contracts import tflite
from tests.operators.trial import Reference, difference

v1 = tf.compat.v1
_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_PICTURES = (None, 6, 6, 64)
_SEQUENCES = (None, 5, 64)


def _w(*shape):
    values = np.random.default_rng(shape).normal(size=shape) / np.sqrt(np.prod(shape[:-1]))
    return v1.Variable(np.float32(values))


def _normalised(x):
    channels = x.shape[-1]
    statistics = [v1.Variable(np.linspace(0.5, each, channels, dtype="f")) for each in (1, 2, 3, 4)]
    return v1.nn.fused_batch_norm(x, *statistics, is_training=False)[0]


def _convolutions(x):
    x = tf.nn.relu(_normalised(tf.nn.bias_add(tf.nn.conv2d(x, _w(3, 3, 64, 512), 1, "SAME"), _w(512))))
    x = tf.nn.relu6(_normalised(tf.nn.depthwise_conv2d(x, _w(3, 3, 512, 1), [1] * 4, "SAME")))
    x = _normalised(tf.nn.conv2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), _w(3, 3, 512, 16), 2, "VALID"))
    x = tf.nn.conv2d(x, _w(3, 3, 16, 32), 1, "SAME", dilations=2) * 0.5
    x = tf.nn.conv2d_transpose(x, _w(3, 3, 16, 32), [tf.shape(x)[0], 6, 6, 16], 2)
    return tf.nn.relu(_normalised(x + _w(16)))


def _shared(x):
    """One kernel under two scales, and an output that is read twice."""
    kernel = _w(1, 1, 64, 64)
    first = tf.nn.conv2d(x, kernel, 1, "SAME")
    return first * _w(64) + first, tf.nn.conv2d(x, kernel, 1, "SAME", name="again")[:, :2] * _w(6, 1)


def _dense(x):
    x = tf.nn.relu(tf.nn.bias_add(tf.reduce_mean(x, 1) @ _w(64, 128), _w(128)))
    x = tf.nn.relu(tf.matmul(x, _w(64, 128), transpose_b=True) * _w(64) - _w(64))
    return x @ _w(64, 64)


def _attention(x):
    query = tf.einsum("abc,cde->abde", x, _w(64, 4, 16)) + _w(4, 16)
    x = tf.einsum("abcd,cde->abe", query, _w(4, 16, 64)) + _w(64)
    x = tf.nn.relu(x @ _w(64, 128) + _w(128))
    x = tf.nn.relu(tf.nn.bias_add(tf.tensordot(x, _w(128, 64), 1), _w(64)))
    return tf.nn.relu(tf.nn.conv1d(x, _w(3, 64, 64), 1, "SAME") + _w(64))


def _tied(x):
    table = _w(100, 64)
    return tf.matmul(tf.gather(table, tf.argmax(x, -1)), table, transpose_b=True)


def _computed(x):
    left, right = tf.split(tf.nn.l2_normalize(_w(64, 128), 0), 2, 1)
    return x @ left + x @ tf.cast(v1.Variable(np.eye(64, dtype="f2")), tf.float32) @ right


def _lacking(x):
    """LiteRT has no Lgamma, so the converter has to be given this one."""
    return x @ tf.math.lgamma(2 + _w(64, 64))


def _loop(x):
    kernel = _w(64, 128)
    bias = _w(64)

    def step(state, row):
        own, other = tf.split(kernel, 2, 1)
        return tf.tanh(state @ own + row @ other + bias)

    steps = tf.transpose(x[:, : tf.shape(x)[0] + 2], [1, 0, 2])
    return tf.scan(step, steps)[-1]


def _branch(x):
    one, other = _w(64, 64), _w(64, 65)
    return tf.cond(tf.reduce_sum(x) > 0, lambda: x[:, 0] @ one, lambda: (x[:, 0] @ other)[:, 1:])


_NETWORKS = {
    **dict.fromkeys((_convolutions, _shared), _PICTURES),
    **dict.fromkeys((_dense, _attention, _tied, _computed, _lacking, _loop, _branch), _SEQUENCES),
}


def _operators(reference, requests, most_inside):
    """Those of its program, which has answered the requests rightly."""
    found = Counter()

    def note(file):
        found.update(_NAMES[each.code] for each in tflite.operators(memoryview(file.read_bytes())))

    with (
        mock.patch.multiple(litert, _MOST_VALUES_INSIDE=most_inside, fix_output_shapes=note),
        mock.patch("agent.builder.exports.table._FALLBACK_VALUES", 0),
        reference.served("litert", requests[0]) as ask,
    ):
        for request in requests:
            assert difference(ask(request), reference.answer(request), lambda *_: 1e-4) is None
    return found


def surplus_operators():
    """For each network, the operators that its program has only if the converter did not see the weights."""
    surplus = {}
    for network, shape in _NETWORKS.items():
        reference = Reference(network, {"x": ("float32", shape)})
        x = np.random.default_rng(0).normal(size=(3, *shape[1:])).astype("f")
        requests = [{"x": x}, {"x": -x}, {"x": x[:1]}]
        inside, outside = (_operators(reference, requests, most) for most in (1 << 30, 0))
        surplus[network.__name__] = set(outside - inside)
    return {name: operators for name, operators in surplus.items() if operators}
