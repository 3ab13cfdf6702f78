"""Recurrent networks as their libraries build them, held against TensorFlow at many sizes."""

import time

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from tf_keras.src.layers.rnn import legacy_cells as cells

from tests.operators.examples import as_in_tf1
from tests.operators.trial import Reference, difference

v1 = tf.compat.v1
# Rows and steps. TensorFlow refuses a sequence of no steps.
_SIZES = ((2, 5), (1, 1), (1, 0), (3, 70), (1, 32))
_SEQUENCES = {"x": ("float32", (None, None, 3))}


def _stacked(x, lengths):
    cell = cells.MultiRNNCell([cells.LSTMCell(4, use_peepholes=True), cells.GRUCell(5)])
    with v1.variable_scope("net", use_resource=False):
        return v1.nn.dynamic_rnn(cell, x, lengths, dtype=tf.float32)


def _both_ways(x, lengths):
    return v1.nn.bidirectional_dynamic_rnn(cells.BasicLSTMCell(4), cells.BasicRNNCell(4), x, lengths, dtype=tf.float32)


def _looking_up(x):
    """A variable that is gathered from enters the loop by reference."""
    table = v1.get_variable("table", (3, 3), use_resource=False)
    return tf.map_fn(lambda row: row + v1.gather(table, tf.argmax(row, -1)), x)


def _keras(library, layers):
    x = library.Input((None, 3))
    model = library.Model(x, layers(library.layers, x))
    traced = tf.function(model).get_concrete_function(tf.TensorSpec((None, None, 3)))
    frozen = convert_variables_to_constants_v2(traced, lower_control_flow=False)
    graph = frozen.graph.as_graph_def()
    outputs = [each.name for each in frozen.outputs]
    return Reference(lambda x: tf.import_graph_def(graph, {frozen.inputs[0].name: x}, outputs), _SEQUENCES)


def _masked(layers, x):
    sequence = layers.Bidirectional(layers.GRU(4, return_sequences=True))(layers.Masking()(x))
    return layers.LSTM(3, return_state=True)(sequence)


def _requests(names):
    random = np.random.default_rng(0)
    for rows, steps in _SIZES:
        # A step of zeros is masked.
        x = random.normal(size=(rows, steps, 3)) * (random.random((rows, steps, 1)) > 0.3)
        arrays = {"x": np.float32(x), "lengths": np.int32(random.integers(0, steps + 1, rows))}
        yield {name: arrays[name] for name in names}


def check_recurrent_networks():
    with_lengths = _SEQUENCES | {"lengths": ("int32", (None,))}
    references = {
        "dynamic_rnn": Reference(as_in_tf1(_stacked), with_lengths),
        "bidirectional_dynamic_rnn": Reference(as_in_tf1(_both_ways), with_lengths),
        "map_fn": Reference(as_in_tf1(_looking_up), _SEQUENCES),
        "Keras 2": _keras(tf_keras, _masked),
        "Keras 3": _keras(keras, _masked),
    }
    for name, reference in references.items():
        requests = list(_requests(reference.inputs))
        with reference.served("litert", requests[0]) as ask:
            for request in requests:
                problem = difference(ask(request), reference.answer(request), lambda *_: 1e-5)
                assert problem is None, f"{name} on {request['x'].shape}: {problem}"


def growth_of_time():
    """How many times as long a layer takes on a sequence that is ten times as long."""
    reference = _keras(tf_keras, lambda layers, x: layers.SimpleRNN(128, return_sequences=True)(x))
    seconds = []
    with reference.served("litert", {"x": np.ones((1, 2, 3), np.float32)}) as ask:
        for steps in (2, 400, 4000):
            start = time.process_time()
            assert ask({"x": np.ones((1, steps, 3), np.float32)})["y0"].shape == (1, steps, 128)
            seconds.append(time.process_time() - start)
    return seconds[2] / seconds[1]
