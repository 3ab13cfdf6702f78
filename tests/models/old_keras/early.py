import tensorflow as tf
from tensorflow.python.ops import rnn, rnn_cell


def normalised(x):
    with tf.variable_scope("norm"):
        mean, variance = tf.nn.moments(x, [0], name="moments")
        averages = tf.train.ExponentialMovingAverage(0.5)
        averages.apply([mean, variance])
        return tf.nn.batch_normalization(x, averages.average(mean), averages.average(variance), None, None, 0.1)


def inference(x):
    steps = [tf.squeeze(step, [1]) for step in tf.split(1, 4, x)]
    cell = rnn_cell.BasicLSTMCell(3)
    stacked, _ = rnn.rnn(tf.nn.rnn_cell.MultiRNNCell([cell] * 2), steps, dtype=tf.float32)
    gru = rnn_cell.GRUCell(2)
    both, _, _ = tf.nn.bidirectional_rnn(gru, gru, steps, dtype=tf.float32)
    looped, _ = tf.nn.dynamic_rnn(rnn_cell.LSTMCell(2), x, dtype=tf.float32, scope="looped")
    bias = tf.get_variable("bias", [3], initializer=tf.constant_initializer(0))
    square = tf.batch_matmul(x, tf.reverse(x, [False, True, False]), adj_y=True)
    chosen = tf.select(steps[0] > 0, tf.mul(steps[2], bias), tf.neg(tf.sub(steps[3], 1.0)))
    loss = tf.nn.sigmoid_cross_entropy_with_logits(steps[0], tf.sigmoid(steps[2]))
    tf.scalar_summary("loss", tf.reduce_mean(loss))
    halves = tf.to_float(tf.to_int32(tf.abs(steps[0]) * 5) / 2)
    parts = [stacked[-1], both[1], tf.unpack(looped, axis=1)[3], square[:, 0], chosen, loss, halves, normalised(steps[0])]
    print "parts:", len(parts)
    return tf.concat(1, parts)
