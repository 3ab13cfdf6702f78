"""The fused recurrent cells of `contrib.rnn`: LSTMBlockCell, LSTMBlockFusedCell and GRUBlockCell."""

from typing import Any

import tensorflow as tf

from agent.builder.operators.dataflow import is_read
from agent.builder.operators.lowering import control, lists
from agent.builder.operators.lowering.building import require, sizes
from agent.builder.operators.site import Tensor

# Among an LSTM's seven results.
_STATE = 1
_OUTPUT = 6


def lstm_step(op: Any, x: Tensor, state: Tensor, output: Tensor, *weights: Tensor) -> list[Tensor]:
    kernel, input_peephole, forget_peephole, output_peephole, bias = weights
    gates = tf.split(tf.nn.bias_add(tf.concat([x, output], 1) @ kernel, bias), 4, 1)
    if op.type == "BlockLSTMV2":
        admit, forget, candidate, emit = gates
    else:
        admit, candidate, forget, emit = gates
        forget += op.get_attr("forget_bias")
    if op.get_attr("use_peephole"):
        admit += state * input_peephole
        forget += state * forget_peephole
    admit = tf.sigmoid(admit)
    forget = tf.sigmoid(forget)
    candidate = tf.tanh(candidate)
    state = candidate * admit + state * forget
    limit = op.get_attr("cell_clip")
    if limit > 0:
        state = tf.clip_by_value(state, -limit, limit)
    if op.get_attr("use_peephole"):
        emit += state * output_peephole
    emit = tf.sigmoid(emit)
    squashed = tf.tanh(state)
    return [admit, state, forget, emit, candidate, squashed, squashed * emit]


def lstm(op: Any, steps: Tensor, x: Tensor, state: Tensor, output: Tensor, *weights: Tensor) -> list[Tensor | None]:
    """Results past the given number of steps are zeros."""
    length = sizes(x)[0]
    steps = tf.cast(steps, tf.int32)
    require((steps >= 0) & (steps <= length), "a sequence's length is out of range")
    read = [place for place, each in enumerate(op.outputs) if is_read(each)]
    inputs = lists.of_tensor(x).rows
    zeros = lists.of_tensor(tf.zeros([length, *sizes(state)], x.dtype))

    def step(time: Tensor, state: Tensor, output: Tensor, *collected: lists.List) -> list[Any]:
        results = lstm_step(op, tf.gather(inputs, time), state, output, *weights)
        rows = [lists.written(each, time, results[place]) for place, each in zip(read, collected, strict=True)]
        return [time + 1, results[_STATE], results[_OUTPUT], *rows]

    last = tf.minimum(steps, length)
    ends = control.repeat(lambda time, *_: time < last, step, [0, state, output, *[zeros] * len(read)])
    by_place = dict(zip(read, ends[3:], strict=True))
    return [lists.stacked(by_place[place]) if place in by_place else None for place in range(len(op.outputs))]


def gru_step(op: Any, x: Tensor, output: Tensor, *weights: Tensor) -> list[Tensor]:
    gate_kernel, candidate_kernel, gate_bias, candidate_bias = weights
    reset, update = tf.split(tf.sigmoid(tf.nn.bias_add(tf.concat([x, output], 1) @ gate_kernel, gate_bias)), 2, 1)
    candidate = tf.tanh(tf.nn.bias_add(tf.concat([x, output * reset], 1) @ candidate_kernel, candidate_bias))
    return [reset, update, candidate, update * (output - candidate) + candidate]
