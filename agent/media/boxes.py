"""Arithmetic on boxes. Unless a function says otherwise they are [count, 4]: left, top, right, bottom."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from agent.media.geometry import Picture
from model_contracts.detections import BoxFormat, Suppression

if TYPE_CHECKING:
    from model_contracts.tensors import Array

# No box in pixels ends so near the picture's corner, and no box in fractions ends so far outside the picture.
_LARGEST_FRACTION = 3
# By EXIF orientation, what turns a stored picture upright: swap the axes, then mirror left-right, then top-bottom.
_UPRIGHT = {
    2: (False, True, False), 3: (False, True, True), 4: (False, False, True), 5: (True, False, False),
    6: (True, True, False), 7: (True, True, True), 8: (True, False, True),
}  # fmt: skip


class Found(NamedTuple):
    """The detections of one picture."""

    boxes: Array
    scores: Array
    classes: Array

    def take(self, chosen: Array | slice) -> Found:
        return Found(self.boxes[chosen], self.scores[chosen], self.classes[chosen])


def x_first(values: Array, box_format: BoxFormat) -> Array:
    return values[:, [1, 0, 3, 2]] if box_format in ("yxyx", "cycxhw") else values


def corners(values: Array, box_format: BoxFormat) -> Array:
    values = x_first(values, box_format).astype(np.float32)
    first = values[:, :2]
    second = values[:, 2:]
    if box_format == "xywh":
        return np.hstack([first, first + second])
    if box_format in ("cxcywh", "cycxhw"):
        return np.hstack([first - second / 2, first + second / 2])
    # TensorFlow's suppression takes either pair of opposite corners.
    return np.hstack([np.minimum(first, second), np.maximum(first, second)])


def are_pixels(boxes: Array) -> bool:
    """As opposed to fractions of the picture."""
    return len(boxes) > 0 and bool(np.median(boxes.max(axis=1)) > _LARGEST_FRACTION)


def areas(boxes: Array) -> Array:
    sizes = np.maximum(boxes[:, 2:] - boxes[:, :2], 0)
    result: Array = sizes[:, 0] * sizes[:, 1]
    return result


def overlaps(box: Array, others: Array) -> Array:
    """Intersection over union of one box, which is not empty, with each of the others."""
    left, top, right, bottom = others.T
    width = np.maximum(np.minimum(right, box[2]) - np.maximum(left, box[0]), 0)
    height = np.maximum(np.minimum(bottom, box[3]) - np.maximum(top, box[1]), 0)
    shared = width * height
    result: Array = shared / ((right - left) * (bottom - top) + (box[2] - box[0]) * (box[3] - box[1]) - shared)
    return result


def suppress(found: Found, how: Suppression, max_overlap: float, top: int | None) -> Found:
    """Greedy non-maximum suppression of boxes that come best first.

    Each box that is kept is held against those that are left, so memory grows only with the number of boxes.
    """
    if how == "none":
        return found.take(slice(top))
    # Each coordinate lies together in memory, which makes `overlaps` several times quicker.
    boxes = np.asfortranarray(found.boxes)
    merged = found.boxes.copy()
    is_left = np.ones(len(boxes), bool)
    kept: list[int] = []
    for best in range(len(boxes)):
        if not is_left[best]:
            continue
        if len(kept) == top:
            break
        kept.append(best)
        rest = slice(best + 1, None)
        is_same = is_left[rest] & (overlaps(boxes[best], boxes[rest]) > max_overlap)
        if how == "per-class":
            is_same &= found.classes[rest] == found.classes[best]
        is_left[rest] &= ~is_same
        if how == "weighted" and found.scores[best] > 0:
            group = np.r_[best, best + 1 + np.flatnonzero(is_same)]
            merged[best] = np.average(boxes[group], axis=0, weights=found.scores[group])
    return found._replace(boxes=merged).take(np.array(kept, np.intp))


def in_picture(boxes: Array, picture: Picture) -> Array:
    """From the pixels of the model's input to the picture's own, and cut off at its edges."""
    ys, xs = picture.from_input(boxes[:, 1::2].astype(np.float64), boxes[:, 0::2].astype(np.float64))
    moved = np.empty(boxes.shape, np.float32)
    moved[:, 0::2] = xs.clip(0, picture.width)
    moved[:, 1::2] = ys.clip(0, picture.height)
    return moved


def upright(boxes: Array, picture: Picture, orientation: int) -> Array:
    """From a picture as its file stores it, to the picture as it is shown."""
    swaps, mirrors_x, mirrors_y = _UPRIGHT.get(orientation, (False, False, False))
    width, height = (picture.height, picture.width) if swaps else (picture.width, picture.height)
    turned = boxes[:, [1, 0, 3, 2]] if swaps else boxes.copy()
    if mirrors_x:
        turned[:, [0, 2]] = width - turned[:, [2, 0]]
    if mirrors_y:
        turned[:, [1, 3]] = height - turned[:, [3, 1]]
    return turned
