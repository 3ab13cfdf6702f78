"""Keras's CuDNN layers on a CPU.

They keep their classes and their weights in CuDNN's layout, so every kind of file loads as it did. Only the one
operation that needs a GPU is replaced, by the recurrence that it stood for.
"""

from typing import Any

import tensorflow as tf
from tf_keras.src import backend

from agent.builder.sources.compat.patches import Patches

LAYERS = {name: getattr(tf.compat.v1.keras.layers, name) for name in ("CuDNNLSTM", "CuDNNGRU")}


def run_on_cpu(patches: Patches) -> None:
    patches.wrap(LAYERS["CuDNNLSTM"], "_process_batch", _lstm)
    patches.wrap(LAYERS["CuDNNGRU"], "_process_batch", _gru)


def _lstm(_: Any, layer: Any, inputs: Any, initial_state: list[Any]) -> tuple[Any, list[Any]]:
    kernel, recurrent_kernel, bias, recurrent_bias = _plain_weights(layer, gates=4)
    bias += recurrent_bias

    def step(x: Any, states: Any) -> tuple[Any, list[Any]]:
        entry, forget, candidate, exit = tf.split(x @ kernel + states[0] @ recurrent_kernel + bias, 4, axis=1)
        memory = tf.sigmoid(forget) * states[1] + tf.sigmoid(entry) * tf.tanh(candidate)
        output = tf.sigmoid(exit) * tf.tanh(memory)
        return output, [output, memory]

    return _recur(layer, step, inputs, initial_state)


def _gru(_: Any, layer: Any, inputs: Any, initial_state: list[Any]) -> tuple[Any, list[Any]]:
    kernel, recurrent_kernel, bias, recurrent_bias = _plain_weights(layer, gates=3)

    def step(x: Any, states: Any) -> tuple[Any, list[Any]]:
        new = tf.split(x @ kernel + bias, 3, axis=1)
        old = tf.split(states[0] @ recurrent_kernel + recurrent_bias, 3, axis=1)
        update = tf.sigmoid(new[0] + old[0])
        reset = tf.sigmoid(new[1] + old[1])
        output = update * states[0] + (1 - update) * tf.tanh(new[2] + reset * old[2])
        return output, [output]

    return _recur(layer, step, inputs, initial_state)


def _plain_weights(layer: Any, gates: int) -> list[Any]:
    """CuDNN read the numbers of each gate's matrix as one row for each unit."""

    def plain(kernel: Any) -> Any:
        return tf.concat([tf.transpose(tf.reshape(each, [layer.units, -1])) for each in tf.split(kernel, gates, 1)], 1)

    return [plain(layer.kernel), plain(layer.recurrent_kernel), *tf.split(layer.bias, 2)]


def _recur(layer: Any, step: Any, inputs: Any, initial_state: list[Any]) -> tuple[Any, list[Any]]:
    length = backend.int_shape(inputs)[0 if layer.time_major else 1]
    last, outputs, states = backend.rnn(
        step,
        inputs,
        initial_state,
        input_length=length,
        time_major=layer.time_major,
        return_all_outputs=layer.return_sequences,
    )
    return (outputs if layer.return_sequences else last), list(states)
