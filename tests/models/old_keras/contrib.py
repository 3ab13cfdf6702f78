import tensorflow as tf
from tensorflow.contrib import crf, cudnn_rnn, legacy_seq2seq, lookup, rnn, seq2seq

HAS_GPU_LAYERS = tf.__version__ > "2"


def cudnn(x, lengths):
    """TensorFlow 1 cannot run these layers without a GPU, so there it runs the cells that it saved them as."""
    if HAS_GPU_LAYERS:
        one, (output, memory) = cudnn_rnn.CudnnLSTM(2, 3)(x, time_major=False)
        two, (last,) = cudnn_rnn.CudnnGRU(2, 3, direction="bidirectional")(x, None, lengths, False)
        return [one, output[0], memory[1], two, last[1]]
    with tf.variable_scope("cudnn_lstm"):
        stack = rnn.MultiRNNCell([cudnn_rnn.CudnnCompatibleLSTMCell(3) for _ in range(2)])
        one, states = tf.nn.dynamic_rnn(stack, x, dtype=tf.float32)
    with tf.variable_scope("cudnn_gru"):
        cells = [[cudnn_rnn.CudnnCompatibleGRUCell(3) for _ in range(2)] for _ in range(2)]
        two, _, backward = rnn.stack_bidirectional_dynamic_rnn(*cells, x, sequence_length=lengths, dtype=tf.float32)
    return [one, states[0].h, states[1].c, two, backward[0]]


def inference(x):
    lengths = tf.constant([4, 2, 0])
    tags = tf.argmax(x, 2, output_type=tf.int32)
    likelihood, transitions = crf.crf_log_likelihood(x, tags, lengths)
    results = [likelihood, *crf.crf_decode(x, transitions, lengths), *cudnn(x, lengths)]
    words = lookup.index_to_string(tf.cast(tags, tf.int64), mapping=["a", "b"])
    results.append(lookup.string_to_index(words, ["b", "a"], default_value=7))
    results.append(lookup.HashTable(lookup.KeyValueTensorInitializer(["UNK"], [5]), -1).lookup(words))
    cells = [
        rnn.LayerNormBasicLSTMCell(4),
        rnn.LayerNormBasicLSTMCell(2, layer_norm=False),
        rnn.OutputProjectionWrapper(rnn.InputProjectionWrapper(rnn.GRUBlockCellV2(2), 4), 3, tf.tanh),
        rnn.AttentionCellWrapper(rnn.BasicLSTMCell(3), 2, attn_vec_size=4),
    ]
    for index, cell in enumerate(cells):
        results.append(tf.nn.dynamic_rnn(cell, x, dtype=tf.float32, scope="run_%d" % index)[0])
    steps = tf.unstack(x, axis=1)
    results += rnn.static_rnn(rnn.OutputProjectionWrapper(rnn.LayerNormBasicLSTMCell(3), 2), steps, dtype=tf.float32)[0]
    results += rnn.stack_bidirectional_rnn([rnn.GRUCell(2)], [rnn.GRUCell(2)], steps, dtype=tf.float32)[0]
    for cell in (rnn.LSTMBlockFusedCell(2), rnn.TimeReversedFusedRNN(rnn.LSTMBlockFusedCell(2, use_peephole=True))):
        outputs, state = cell(tf.stack(steps), dtype=tf.float32, sequence_length=lengths)
        results += [*tf.unstack(outputs), *state]
    decoded, _ = legacy_seq2seq.rnn_decoder(steps, steps[0], rnn.GRUCell(3), lambda previous, _: -previous)
    weights = tf.abs(x[:, :, 0]) + 1
    results.append(legacy_seq2seq.sequence_loss_by_example(decoded, tf.unstack(tags, axis=1), tf.unstack(weights, axis=1)))
    results.append(seq2seq.sequence_loss(x, tags, weights, average_across_batch=False))
    return tf.concat([tf.reshape(tf.cast(each, tf.float32), [3, -1]) for each in results], 1)
