"""What `tf.contrib` had for recurrent networks, under the old signatures and with the old names of variables."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tf_slim

v1 = tf.compat.v1
cells = v1.nn.rnn_cell


def linear(args: Any, output_size: int, bias: bool = True, *_: Any, scope: Any = None, **__: Any) -> Any:
    joined = tf.concat(tf.nest.flatten(args), 1)
    with v1.variable_scope(scope or v1.get_variable_scope()):
        product = joined @ v1.get_variable("kernel", [joined.shape[1], output_size], joined.dtype)
        return product + v1.get_variable("bias", [output_size], joined.dtype) if bias else product


def lstm_block_cell(
    num_units: int, forget_bias: float = 1.0, cell_clip: float | None = None, use_peephole: bool = False, **options: Any
) -> Any:
    """The same arithmetic and variable names as the fused kernel had."""
    clip = cell_clip if cell_clip is not None and cell_clip > 0 else None
    return cells.LSTMCell(num_units, use_peephole, clip, forget_bias=forget_bias, **{"name": "lstm_cell", **options})


class LSTMBlockFusedCell:
    """Takes a whole sequence, with time first."""

    def __init__(self, *arguments: Any, name: str = "lstm_fused_cell", **keywords: Any) -> None:
        self._cell = lstm_block_cell(*arguments, name=name, **keywords)

    def __call__(
        self, inputs: Any, initial_state: Any = None, dtype: Any = None, sequence_length: Any = None, scope: Any = None
    ) -> tuple[Any, Any]:
        self._cell._set_scope(scope)
        steps = tf.convert_to_tensor(inputs)
        start = initial_state and cells.LSTMStateTuple(*initial_state)
        outputs, state = v1.nn.dynamic_rnn(self._cell, steps, sequence_length, start, dtype, time_major=True)
        return (tf.unstack(outputs) if isinstance(inputs, list) else outputs), state


class TimeReversedFusedRNN:
    def __init__(self, cell: Any) -> None:
        self._cell = cell

    def __call__(
        self, inputs: Any, initial_state: Any = None, dtype: Any = None, sequence_length: Any = None, scope: Any = None
    ) -> tuple[Any, Any]:
        def backwards(steps: Any) -> Any:
            if isinstance(steps, list) or sequence_length is None:
                return steps[::-1]
            return tf.reverse_sequence(steps, sequence_length, 0, 1)

        outputs, state = self._cell(backwards(inputs), initial_state, dtype, sequence_length, scope)
        return backwards(outputs), state


class _Cell(cells.RNNCell):  # type: ignore[misc, name-defined]
    """Its class gives its scope's name. Each call finds the variables that the first one made."""

    def __init__(self, state_size: Any, output_size: int, reuse: Any = None) -> None:
        super().__init__(_reuse=reuse)
        # Past Keras, which would wrap the tuples.
        object.__setattr__(self, "_sizes", (state_size, output_size))

    state_size = property(lambda self: self._sizes[0])
    output_size = property(lambda self: self._sizes[1])


class OutputProjectionWrapper(_Cell):
    def __init__(self, cell: Any, output_size: int, activation: Any = None, reuse: Any = None) -> None:
        super().__init__(cell.state_size, output_size, reuse)
        self._cell = cell
        self._activation = activation or tf.identity

    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        output, state = self._cell(inputs, state)
        return self._activation(linear(output, self.output_size)), state


class InputProjectionWrapper(_Cell):
    def __init__(
        self, cell: Any, num_proj: int, activation: Any = None, input_size: Any = None, reuse: Any = None
    ) -> None:
        super().__init__(cell.state_size, cell.output_size, reuse)
        self._cell = cell
        self._width = num_proj
        self._activation = activation or tf.identity

    def call(self, inputs: Any, state: Any) -> Any:
        return self._cell(self._activation(linear(inputs, self._width)), state)


class AttentionCellWrapper(_Cell):
    """Its state is the cell's, what it attended to, and its last outputs."""

    def __init__(
        self,
        cell: Any,
        attn_length: int,
        attn_size: int | None = None,
        attn_vec_size: int | None = None,
        input_size: int | None = None,
        state_is_tuple: bool = True,
        reuse: Any = None,
    ) -> None:
        if not state_is_tuple:
            raise ValueError("AttentionCellWrapper is served only with state_is_tuple=True")
        size = attn_size or cell.output_size
        super().__init__((cell.state_size, size, size * attn_length), size, reuse)
        self._cell = cell
        self._length = attn_length
        self._key_size = attn_vec_size or size
        self._input_size = input_size

    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        inner, attended, history = state
        size = self.output_size
        output, inner = self._cell(linear([inputs, attended], self._input_size or inputs.shape[1]), inner)
        earlier = tf.reshape(history, [-1, self._length, size])
        with v1.variable_scope("attention"):
            keys = tf.tensordot(earlier, v1.get_variable("attn_w", [1, 1, size, self._key_size])[0, 0], 1)
            matches = tf.tanh(keys + linear(inner, self._key_size)[:, None])
            shares = tf.nn.softmax(tf.reduce_sum(v1.get_variable("attn_v", [self._key_size]) * matches, 2))
        attended = tf.reduce_sum(shares[:, :, None] * earlier, 1)
        with v1.variable_scope("attn_output_projection"):
            output = linear([output, attended], size)
        return output, (inner, attended, tf.concat([history[:, size:], output], 1))


class LayerNormBasicLSTMCell(_Cell):
    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        input_size: Any = None,
        activation: Any = tf.tanh,
        layer_norm: bool = True,
        norm_gain: float = 1.0,
        norm_shift: float = 0.0,
        dropout_keep_prob: Any = 1.0,
        dropout_prob_seed: Any = None,
        reuse: Any = None,
    ) -> None:
        super().__init__(cells.LSTMStateTuple(num_units, num_units), num_units, reuse)
        self._forget_bias = forget_bias
        self._activation = activation
        self._normalises = layer_norm
        self._keep = dropout_keep_prob

    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        def normalised(values: Any, scope: str) -> Any:
            return tf_slim.layer_norm(values, scope=scope) if self._normalises else values

        gates = tf.split(linear([inputs, state[1]], 4 * self.output_size, not self._normalises), 4, 1)
        entry, candidate, forget, exit = map(normalised, gates, ("input", "transform", "forget", "output"))
        candidate = v1.nn.dropout(self._activation(candidate), self._keep)
        memory = normalised(state[0] * tf.sigmoid(forget + self._forget_bias) + tf.sigmoid(entry) * candidate, "state")
        output = self._activation(memory) * tf.sigmoid(exit)
        return output, cells.LSTMStateTuple(memory, output)


def _stacked(
    run: Callable[..., Any], cells_fw: Any, cells_bw: Any, inputs: Any, scope: Any = None, **options: Any
) -> Any:
    starts = [options.pop(f"initial_states_{way}", None) or [None] * len(cells_fw) for way in ("fw", "bw")]
    states = []
    with v1.variable_scope(scope or "stack_bidirectional_rnn"):
        for index, (forward, backward, start_fw, start_bw) in enumerate(zip(cells_fw, cells_bw, *starts, strict=True)):
            with v1.variable_scope(f"cell_{index}"):
                inputs, *state = run(
                    forward, backward, inputs, initial_state_fw=start_fw, initial_state_bw=start_bw, **options
                )
            states.append(state)
    return inputs, *zip(*states, strict=True)


def _dynamic_layer(*arguments: Any, **keywords: Any) -> Any:
    outputs, states = v1.nn.bidirectional_dynamic_rnn(*arguments, **keywords)
    return tf.concat(outputs, 2), *states


def _static_layer(*arguments: Any, **keywords: Any) -> Any:
    return v1.nn.static_bidirectional_rnn(*arguments, scope=v1.get_variable_scope(), **keywords)


stack_bidirectional_dynamic_rnn = functools.partial(_stacked, _dynamic_layer)
stack_bidirectional_rnn = functools.partial(_stacked, _static_layer)


def rnn_decoder(
    decoder_inputs: Sequence[Any], initial_state: Any, cell: Any, loop_function: Any = None, scope: Any = None
) -> tuple[list[Any], Any]:
    state = initial_state
    outputs: list[Any] = []
    with v1.variable_scope(scope or "rnn_decoder") as steps:
        for index, inputs in enumerate(decoder_inputs):
            if outputs and loop_function:
                with v1.variable_scope("loop_function", reuse=True):
                    inputs = loop_function(outputs[-1], index)
            output, state = cell(inputs, state)
            outputs.append(output)
            steps.reuse_variables()
    return outputs, state


# Classes build their losses with their networks, and so need these even to predict.


def _cross_entropy(logits: Any, targets: Any, function: Any) -> Any:
    labels = targets if function else tf.reshape(targets, [-1])
    return (function or tf.nn.sparse_softmax_cross_entropy_with_logits)(labels=labels, logits=logits)


def sequence_loss_by_example(
    logits: Sequence[Any],
    targets: Sequence[Any],
    weights: Sequence[Any],
    average_across_timesteps: bool = True,
    softmax_loss_function: Any = None,
    name: str | None = None,
) -> Any:
    """Takes a tensor for each step."""
    steps = zip(logits, targets, weights, strict=True)
    total = tf.add_n([_cross_entropy(scores, truth, softmax_loss_function) * weight for scores, truth, weight in steps])
    return total / (tf.add_n(list(weights)) + 1e-12) if average_across_timesteps else total


def sequence_loss(
    logits: Any,
    targets: Any,
    weights: Any,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    softmax_loss_function: Any = None,
    name: str | None = None,
) -> Any:
    """Takes tensors whose axes start with the batch and the steps."""
    rows = tf.reshape(logits, [-1, tf.shape(logits)[2]])
    losses = tf.reshape(_cross_entropy(rows, tf.reshape(targets, [-1]), softmax_loss_function), tf.shape(weights))
    axes = [axis for axis, averaged in enumerate((average_across_batch, average_across_timesteps)) if averaged]
    if not axes:
        return losses * weights
    return tf.math.divide_no_nan(tf.reduce_sum(losses * weights, axes), tf.reduce_sum(weights, axes))


# A checkpoint of `cudnn_rnn`'s layers holds their weights as those of these two cells, which compute the same.


def cudnn_compatible_lstm_cell(num_units: int, reuse: Any = None) -> Any:
    return lstm_block_cell(num_units, 0.0, reuse=reuse, name="cudnn_compatible_lstm_cell")


class CudnnCompatibleGRUCell(_Cell):
    def __init__(self, num_units: int, reuse: Any = None, kernel_initializer: Any = None) -> None:
        super().__init__(num_units, num_units, reuse)

    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        size = self.output_size
        reset, update = tf.split(tf.sigmoid(linear([inputs, state], 2 * size, scope="gates")), 2, 1)
        new = linear(inputs, size, scope="candidate/input_projection")
        old = linear(state, size, scope="candidate/hidden_projection")
        output = (1 - update) * tf.tanh(new + reset * old) + update * state
        return output, output


class _CudnnLayers(v1.layers.Layer):  # type: ignore[misc, name-defined]
    """A state is a tuple of tensors shaped [layers * directions, batch, units]: (h, c) for LSTM, and (h,) for GRU."""

    make_cell: Any

    def __init__(
        self,
        num_layers: int,
        num_units: int,
        input_mode: str = "linear_input",
        direction: str = "unidirectional",
        dropout: Any = 0.0,
        seed: Any = None,
        dtype: Any = tf.float32,
        kernel_initializer: Any = None,
        bias_initializer: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(dtype=dtype, name=name)
        if input_mode != "linear_input":
            raise ValueError('cudnn_rnn is served only with input_mode="linear_input"')
        self.num_layers = num_layers
        self.num_units = num_units
        self.num_dirs = 2 if direction == "bidirectional" else 1
        self._has_dropout = bool(dropout) and num_layers > 1
        self._cells = [self.make_cell(num_units) for _ in range(num_layers * self.num_dirs)]

    def build(self, input_shape: Any) -> None:
        self._set_scope(None)
        self.built = True

    def call(
        self,
        inputs: Any,
        initial_state: Any = None,
        sequence_lengths: Any = None,
        time_major: bool = True,
        training: Any = True,
    ) -> tuple[Any, tuple[Any, ...]]:
        if self._has_dropout and training is not False:
            raise ValueError("cudnn_rnn's dropout is on. Have the code pass training=False, or dropout=0")
        starts = None
        if initial_state is not None:
            parts = zip(*(tf.unstack(each, len(self._cells)) for each in reversed(initial_state)), strict=True)
            starts = [cells.LSTMStateTuple(*each) if len(each) == 2 else each[0] for each in parts]
        options = {"dtype": inputs.dtype, "sequence_length": sequence_lengths, "time_major": time_major}
        if self.num_dirs == 1:
            stack = cells.MultiRNNCell(self._cells)
            outputs, states = v1.nn.dynamic_rnn(stack, inputs, initial_state=starts and tuple(starts), **options)
        else:
            options |= {"initial_states_fw": starts and starts[::2], "initial_states_bw": starts and starts[1::2]}
            outputs, *ways = stack_bidirectional_dynamic_rnn(self._cells[::2], self._cells[1::2], inputs, **options)
            states = [state for layer in zip(*ways, strict=True) for state in layer]
        return outputs, tuple(map(tf.stack, zip(*map(tf.nest.flatten, states), strict=True)))[::-1]


class CudnnLSTM(_CudnnLayers):
    make_cell = staticmethod(cudnn_compatible_lstm_cell)


class CudnnGRU(_CudnnLayers):
    make_cell = CudnnCompatibleGRUCell
