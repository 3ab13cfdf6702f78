"""`tf.contrib.crf`: linear-chain conditional random fields.

Scores have the shape [batch, steps, tags], and `transition_params[a, b]` scores tag b after tag a.
"""

from typing import Any

import numpy as np
import tensorflow as tf


def crf_decode(potentials: Any, transition_params: Any, sequence_length: Any) -> tuple[Any, Any]:
    """The best tags of each sequence, with 0 beyond its end, and their score."""
    transitions = tf.convert_to_tensor(transition_params)
    # A sequence of no steps was read as one of a single step.
    lengths = tf.maximum(tf.cast(sequence_length, tf.int32), 1)
    steps = tf.transpose(potentials, [1, 0, 2])
    stay = tf.zeros_like(steps[0], tf.int32) + tf.range(tf.shape(steps)[2])

    def forward(state: Any, step: Any) -> Any:
        paths = state[0][:, :, None] + transitions
        inside = ((step > 0) & (step < lengths))[:, None]
        best = tf.reduce_max(paths, 1) + steps[step]
        came_from = tf.argmax(paths, 1, tf.int32)
        return tf.where(inside, best, state[0]), tf.where(inside, came_from, stay)

    scores, pointers = tf.scan(forward, tf.range(tf.shape(steps)[0]), (steps[0], stay))
    last = tf.argmax(scores[-1], 1, tf.int32)
    earlier = tf.scan(lambda tag, back: tf.gather(back, tag, batch_dims=1), pointers, last, reverse=True)
    tags = tf.transpose(tf.concat([earlier[1:], last[None]], 0))
    return tags * tf.sequence_mask(lengths, tf.shape(tags)[1], tf.int32), tf.reduce_max(scores[-1], 1)


def viterbi_decode(score: Any, transition_params: Any) -> tuple[list[int], Any]:
    """The same for one sequence, in numpy."""
    best = score[0]
    pointers = []
    for step in score[1:]:
        paths = best[:, None] + transition_params
        pointers.append(paths.argmax(0))
        best = paths.max(0) + step
    tags = [int(np.argmax(best))]
    for came_from in reversed(pointers):
        tags.insert(0, int(came_from[tags[0]]))
    return tags, np.max(best)


def crf_unary_score(tag_indices: Any, sequence_lengths: Any, inputs: Any) -> Any:
    return _sum_within(tf.gather(inputs, tag_indices, batch_dims=2), sequence_lengths)


def crf_binary_score(tag_indices: Any, sequence_lengths: Any, transition_params: Any) -> Any:
    pairs = tf.stack([tag_indices[:, :-1], tag_indices[:, 1:]], 2)
    return _sum_within(tf.gather_nd(transition_params, pairs), tf.convert_to_tensor(sequence_lengths) - 1)


def _sum_within(values: Any, lengths: Any) -> Any:
    return tf.reduce_sum(values * tf.sequence_mask(lengths, tf.shape(values)[1], values.dtype), 1)


def crf_sequence_score(inputs: Any, tag_indices: Any, sequence_lengths: Any, transition_params: Any) -> Any:
    unary = crf_unary_score(tag_indices, sequence_lengths, inputs)
    return unary + crf_binary_score(tag_indices, sequence_lengths, transition_params)


def crf_log_norm(inputs: Any, sequence_lengths: Any, transition_params: Any) -> Any:
    """The logarithm of the sum of the exponentials of all sequences' scores."""
    lengths = tf.cast(sequence_lengths, tf.int32)
    steps = tf.transpose(inputs, [1, 0, 2])

    def forward(totals: Any, step: Any) -> Any:
        further = tf.reduce_logsumexp(totals[:, :, None] + transition_params, 1) + steps[step]
        return tf.where(((step > 0) & (step < lengths))[:, None], further, totals)

    total = tf.reduce_logsumexp(tf.scan(forward, tf.range(tf.shape(steps)[0]), steps[0])[-1], 1)
    return tf.where(lengths > 0, total, tf.zeros_like(total))


def crf_log_likelihood(
    inputs: Any, tag_indices: Any, sequence_lengths: Any, transition_params: Any = None
) -> tuple[Any, Any]:
    """Networks call this even to predict, since it makes the variable of transitions."""
    if transition_params is None:
        transition_params = tf.compat.v1.get_variable("transitions", [inputs.shape[2]] * 2)
    score = crf_sequence_score(inputs, tag_indices, sequence_lengths, transition_params)
    return score - crf_log_norm(inputs, sequence_lengths, transition_params), transition_params
