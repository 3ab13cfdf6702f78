"""The kinds of non-max suppression that LiteRT lacks, or computes otherwise than TensorFlow."""

import math
from typing import Any

import tensorflow as tf

from agent.builder.operators.bounds import SMALLEST
from agent.builder.operators.lowering import control, lists
from agent.builder.operators.lowering.building import require, settled, sizes
from agent.builder.operators.site import Tensor


def first_version(op: Any, boxes: Tensor, scores: Tensor, most: Tensor) -> Tensor:
    overlap = op.get_attr("iou_threshold")
    return tf.raw_ops.NonMaxSuppressionV2(boxes=boxes, scores=scores, max_output_size=most, iou_threshold=overlap)


def soft(
    op: Any, boxes: Tensor, scores: Tensor, most: Tensor, overlap: Tensor, least: Tensor, sigma: Tensor
) -> list[Tensor] | None:
    """Each box that is chosen lowers the scores of those that it overlaps. The threshold of overlap plays no part."""
    if not tf.get_static_value(sigma):
        return None
    require(most >= 0, "the number of boxes to keep is negative")
    require(tf.equal(sizes(boxes)[0], sizes(scores)[0]), "its sizes do not fit each other")
    candidates = tf.cast(tf.where(scores > least)[:, 0], tf.int32)
    # The last of each is a spare, so that no tensor in the loop is empty.
    places = tf.range(tf.size(candidates) + 1)
    first_scores = tf.pad(tf.gather(scores, candidates), [[0, 1]])
    corners = tf.pad(tf.gather(tf.reshape(boxes, [-1, 4]), candidates), [[0, 1], [0, 0]])
    lows = tf.minimum(corners[:, :2], corners[:, 2:])
    highs = tf.maximum(corners[:, :2], corners[:, 2:])
    areas = _area(lows, highs)
    scale = -0.5 / tf.get_static_value(sigma)

    def goes_on(count: Tensor, waiting: Tensor, *_: Tensor) -> Tensor:
        return (count < most) & tf.reduce_any(waiting)

    def choose(count: Tensor, waiting: Tensor, lowered: Tensor, order: Tensor) -> list[Tensor]:
        # TensorFlow weighs a box only when its turn comes, so a negative score, which rises, keeps its first rank.
        best = tf.argmax(tf.where(waiting, tf.minimum(lowered, first_scores), -math.inf), output_type=tf.int32)
        shared = _area(tf.maximum(lows, tf.gather(lows, best)), tf.minimum(highs, tf.gather(highs, best)))
        share = tf.minimum(shared / tf.maximum(areas + tf.gather(areas, best) - shared, SMALLEST), 1.0)
        waiting &= tf.not_equal(places, best)
        lowered = tf.where(waiting, lowered * tf.exp(scale * share * share), lowered)
        return [count + 1, waiting & (lowered > least), lowered, lists.with_row(order, count, best)]

    start = [0, places < tf.size(candidates), first_scores, tf.zeros_like(places)]
    count, _, lowered, order = control.repeat(goes_on, choose, start)
    kept = [tf.gather(each, order[:count]) for each in (tf.pad(candidates, [[0, 1]]), lowered)]
    if op.get_attr("pad_to_max_output_size"):
        kept = [tf.pad(each, [[0, most - count]]) for each in kept]
    return [*kept, count]


def _area(lows: Tensor, highs: Tensor) -> Tensor:
    sides = tf.maximum(highs - lows, 0.0)
    return sides[:, 0] * sides[:, 1]


def combined(
    op: Any, boxes: Tensor, scores: Tensor, per_class: Tensor, total: Tensor, overlap: Tensor, least: Tensor
) -> list[Tensor]:
    """Suppression within each class of each picture, and then each picture's best boxes.

    TensorFlow leaves the order of equal scores to its C++ library. Here the lower class comes first, and then the
    earlier box.
    """
    pictures, count, classes = sizes(scores)
    per_class = settled(per_class)
    total = settled(total)
    kinds = sizes(boxes)[2]
    require(tf.reduce_all(tf.equal(tf.shape(boxes), [pictures, count, kinds, 4])), "its sizes do not fit each other")
    require(tf.equal(kinds, 1) | tf.equal(kinds, classes), "its sizes do not fit each other")
    require(tf.greater(per_class, 0) & tf.greater(total, 0), "the number of boxes to keep is not positive")
    if op.get_attr("pad_per_class"):
        total = _smaller(total, per_class * classes)
    # A spare box at the end fills the places that no box is chosen for. TensorFlow gives it a score and class of -1.
    all_boxes = tf.pad(tf.transpose(boxes, [0, 2, 1, 3]), [[0, 0], [0, 0], [0, 1], [0, 0]])
    all_boxes = tf.reshape(all_boxes, [pictures * kinds, count + 1, 4])
    all_scores = tf.pad(tf.transpose(scores, [0, 2, 1]), [[0, 0], [0, 0], [0, 1]], constant_values=-1.0)
    all_scores = tf.reshape(all_scores, [pictures * classes, count + 1])

    def boxes_of(row: Tensor) -> Tensor:
        return row // classes * kinds + row % classes % kinds

    def suppress(row: Tensor, chosen: Tensor) -> list[Tensor]:
        its_boxes = tf.gather(all_boxes, boxes_of(row))[:-1]
        kept = tf.image.non_max_suppression(its_boxes, tf.gather(all_scores, row)[:-1], per_class, overlap, least)
        filled = tf.concat([kept, tf.fill([per_class], count)], 0)[:per_class]
        return [row + 1, lists.with_row(chosen, row, filled)]

    none_yet = tf.fill([pictures * classes, per_class], count)
    _, chosen = control.repeat(lambda row, _: row < pictures * classes, suppress, [0, none_yet])

    # From here on, each picture has one row, of the places of all its classes.
    def by_picture(x: Tensor) -> Tensor:
        return tf.reshape(x, [pictures, classes * per_class])

    rows = tf.range(pictures * classes)[:, None] + tf.zeros_like(chosen)
    is_box = by_picture(chosen < count)
    found = tf.minimum(tf.reduce_sum(tf.cast(is_box, tf.int32), 1), total)
    its_scores = by_picture(tf.gather(tf.reshape(all_scores, [-1]), rows * (count + 1) + chosen))
    # A class has no more places than there are boxes.
    is_place = tf.range(classes * per_class) % per_class < count
    best = tf.math.top_k(tf.where(is_place, its_scores, -math.inf), _smaller(total, classes * per_class)).indices
    is_given = tf.range(sizes(best)[1]) < found[:, None]

    def of_best(x: Tensor) -> Tensor:
        return tf.gather(by_picture(x), best, batch_dims=1)

    best_boxes = tf.gather(tf.reshape(all_boxes, [-1, 4]), of_best(boxes_of(rows) * (count + 1) + chosen))
    best_classes = tf.cast(of_best(tf.where(chosen < count, rows % classes, -1)), tf.float32)
    padding = [[0, 0], [0, total - sizes(best)[1]]]
    best_boxes = tf.where(is_given[..., None], best_boxes, 0.0)
    if op.get_attr("clip_boxes"):
        best_boxes = tf.clip_by_value(best_boxes, 0.0, 1.0)
    return [
        tf.pad(best_boxes, [*padding, [0, 0]]),
        tf.pad(tf.where(is_given, of_best(its_scores), 0.0), padding),
        tf.pad(tf.where(is_given, best_classes, 0.0), padding),
        found,
    ]


def _smaller(a: Any, b: Any) -> Any:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tf.minimum(a, b)
