"""Resizes, crops, patches and pools that LiteRT lacks.

A resize weighs rows and then columns, so it is two products with matrices of [new size, old size]. The graph works
those out itself, since the old size may be free.
"""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from agent.builder.operators.lowering.building import finite, require, settled, sizes
from agent.builder.operators.site import Tensor, Unsupported

# TensorFlow's bicubic resize takes its weights from a table with this many steps between two pixels.
_TABLE_STEPS = 1024


def _float(x: Any) -> Tensor:
    return tf.cast(x, tf.float32)


def _resized(x: Tensor, size: Tensor, matrix: Callable[[int, Any, Any], Tensor]) -> Tensor:
    """`matrix` is given 0 for the rows or 1 for the columns, the old size and the new."""
    count, height, width, channels = sizes(x)
    new_height, new_width = (settled(size[axis]) for axis in range(2))
    require(tf.reduce_min([height, width, new_height, new_width]) > 0, "a picture to be resized is empty")
    rows = tf.reshape(tf.transpose(finite(_float(x)), [1, 0, 2, 3]), [height, -1])
    y = tf.reshape(matrix(0, height, new_height) @ rows, [new_height, count, width, channels])
    columns = tf.reshape(tf.transpose(y, [2, 1, 0, 3]), [width, -1])
    y = tf.reshape(matrix(1, width, new_width) @ columns, [new_width, count, new_height, channels])
    return tf.transpose(y, [1, 2, 0, 3])


def _scale(op: Any, old: Any, new: Any) -> Tensor:
    corner = tf.cast(tf.greater(new, 1), tf.int32) if op.get_attr("align_corners") else 0
    return _float(old - corner) / tf.maximum(_float(new - corner), 1.0)


def _normalised(weights: Tensor) -> Tensor:
    return weights / tf.maximum(tf.reduce_sum(weights, 1, keepdims=True), 1e-6)


def _cubic(distance: Tensor, slope: float = -0.5) -> Tensor:
    """Keys's kernel."""
    x = tf.minimum(distance, 2.0)
    return tf.where(x < 1, ((slope + 2) * x - (slope + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * slope)


def _lanczos(radius: float) -> Callable[[Tensor], Tensor]:
    def kernel(distance: Tensor) -> Tensor:
        angle = tf.clip_by_value(distance, 1e-3, radius) * math.pi
        return tf.where(distance > radius, 0.0, radius * tf.sin(angle) * tf.sin(angle / radius) / tf.square(angle))

    return kernel


_KERNELS: dict[bytes, Callable[[Tensor], Tensor]] = {
    b"triangle": lambda distance: tf.maximum(1 - distance, 0.0),
    b"keyscubic": _cubic,
    b"lanczos1": _lanczos(1.0),
    b"lanczos3": _lanczos(3.0),
    b"lanczos5": _lanczos(5.0),
}


def scale_and_translate(op: Any, x: Tensor, size: Tensor, scale: Tensor, translation: Tensor) -> Tensor | None:
    """What `tf.image.resize` uses to antialias, and for Lanczos's method."""
    kernel = _KERNELS.get(op.get_attr("kernel_type"))
    if kernel is None:
        return None
    require(tf.reduce_all(scale > 0), "a picture's scale is not positive")

    def matrix(axis: int, old: Any, new: Any) -> Tensor:
        step = 1 / tf.clip_by_value(scale[axis], 1e-9, 1e9)
        centres = ((_float(tf.range(new)) + 0.5) * step - step * translation[axis])[:, None]
        width = tf.maximum(step, 1.0) if op.get_attr("antialias") else 1.0
        weights = _normalised(kernel(tf.abs(_float(tf.range(old)) + 0.5 - centres) / width))
        return weights * _float((centres >= 0) & (centres <= _float(old)))

    return _resized(x, size, matrix)


def resize_bicubic(op: Any, x: Tensor, size: Tensor) -> Tensor:
    half = 0.5 if op.get_attr("half_pixel_centers") else 0.0

    def matrix(axis: int, old: Any, new: Any) -> Tensor:
        centres = (_float(tf.range(new))[:, None] + half) * _scale(op, old, new) - half
        before = tf.floor(centres)
        fraction = tf.round((centres - before) * _TABLE_STEPS) / _TABLE_STEPS
        pixels = _float(tf.range(old))
        if half:
            return _normalised(_cubic(tf.abs(pixels - before - fraction)))
        # TF1's way has a sharper kernel, and repeats the pixels at the edge.
        weights = 0.0
        for tap in (-1, 0, 1, 2):
            is_read = tf.equal(tf.clip_by_value(before + tap, 0.0, _float(old - 1)), pixels)
            weights += _cubic(tf.abs(fraction - tap), -0.75) * _float(is_read)
        return weights

    return _resized(x, size, matrix)


def resize_area(op: Any, x: Tensor, size: Tensor) -> Tensor | None:
    if op.get_attr("align_corners"):
        return None

    def matrix(axis: int, old: Any, new: Any) -> Tensor:
        step = _scale(op, old, new)
        cells = _float(tf.range(new))[:, None]
        pixels = _float(tf.range(old))
        covered = tf.minimum((cells + 1) * step, pixels + 1) - tf.maximum(cells * step, pixels)
        return tf.clip_by_value(covered, 0.0, 1.0) / tf.maximum(step, 1e-9)

    return _resized(x, size, matrix)


def crop_and_resize(op: Any, x: Tensor, boxes: Tensor, owners: Tensor, size: Tensor) -> Tensor | None:
    """The second stage of a Faster R-CNN takes its regions with it."""
    crop = tf.get_static_value(size)
    if crop is None or op.get_attr("method") != b"bilinear":
        return None
    count, height, width, channels = sizes(x)
    require(tf.equal(sizes(boxes)[0], sizes(owners)[0]), "its sizes do not fit each other")
    require(tf.reduce_all((owners >= 0) & (owners < count)), "an index is out of range")
    boxes = finite(boxes)

    def sampled(start: Tensor, end: Tensor, old: Any, new: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each box and new pixel: the old pixels on either side, the second's weight, and whether it is inside."""
        last = _float(old - 1)
        if new == 1:
            places = 0.5 * (start + end) * last
        else:
            # By a divisor that is not a constant, which a converter would turn into a product that rounds otherwise.
            steps = tf.maximum(tf.minimum(start, 0.0), float(new - 1))
            places = start * last + _float(tf.range(new)) * ((end - start) * last / steps)
        inside = tf.clip_by_value(places, 0.0, tf.minimum(last, 1e9))
        before = tf.floor(inside)
        after = tf.math.ceil(inside)
        return tf.cast(before, tf.int32), tf.cast(after, tf.int32), inside - before, tf.equal(inside, places)

    top, bottom, down, in_rows = sampled(boxes[:, 0:1], boxes[:, 2:3], height, int(crop[0]))
    left, right, across, in_columns = sampled(boxes[:, 1:2], boxes[:, 3:4], width, int(crop[1]))
    pixels = tf.reshape(finite(_float(x)), [-1, channels])

    def along(row: Tensor) -> Tensor:
        starts = tf.expand_dims((tf.expand_dims(owners, 1) * height + row) * width, 2)
        first, second = (tf.gather(pixels, starts + tf.expand_dims(each, 1)) for each in (left, right))
        return first + (second - first) * tf.reshape(across, [-1, 1, crop[1], 1])

    upper = along(top)
    y = upper + (along(bottom) - upper) * tf.reshape(down, [-1, crop[0], 1, 1])
    is_inside = tf.reshape(in_rows, [-1, crop[0], 1, 1]) & tf.reshape(in_columns, [-1, 1, crop[1], 1])
    return tf.where(is_inside, y, op.get_attr("extrapolation_value"))


def extract_patches(op: Any, x: Tensor) -> Tensor:
    count, *_, channels = sizes(x)
    kernel = op.get_attr("ksizes")
    counts = []
    for axis in (1, 2):
        stride = op.get_attr("strides")[axis]
        rate = op.get_attr("rates")[axis]
        reach = (kernel[axis] - 1) * rate + 1
        size = sizes(x)[axis]
        if op.get_attr("padding") == b"SAME":
            patches = (size + stride - 1) // stride
            lacking = settled(tf.maximum((patches - 1) * stride + reach - size, 0))
            x = tf.pad(x, [[lacking // 2, lacking - lacking // 2] if each == axis else [0, 0] for each in range(4)])
        else:
            require(tf.greater(size, reach - 2 * stride), "it is too small for its patches")
            patches = settled(tf.maximum((size - reach) // stride + 1, 0))
        places = tf.range(patches)[:, None] * stride + tf.range(kernel[axis]) * rate
        x = tf.gather(x, tf.reshape(places, [-1]), axis=axis)
        counts.append(patches)
    x = tf.reshape(x, [count * counts[0], kernel[1], counts[1], kernel[2] * channels])
    return tf.reshape(tf.transpose(x, [0, 2, 1, 3]), [count, *counts, kernel[1] * kernel[2] * channels])


def pool_volume(op: Any, x: Tensor) -> Tensor:
    """Each slice is pooled, and then the slices."""
    if op.get_attr("data_format") != b"NDHWC":
        raise Unsupported("needs a volume's channels to come last")
    pool = tf.nn.max_pool2d if op.type == "MaxPool3D" else tf.nn.avg_pool2d
    kernel = op.get_attr("ksize")
    strides = op.get_attr("strides")
    padding = op.get_attr("padding").decode()
    count, depth, height, width, channels = sizes(x)
    y = pool(tf.reshape(finite(x), [count * depth, height, width, channels]), kernel[2:4], strides[2:4], padding)
    _, height, width, _ = sizes(y)
    y = pool(tf.reshape(y, [count, depth, height * width, channels]), [kernel[1], 1], [strides[1], 1], padding)
    return tf.reshape(y, [count, sizes(y)[1], height, width, channels])
