"""Anchor boxes, from a file or from the parameters that made them. They are [count, 4]: x, y, width, height."""

import base64
import itertools
import math
import re
from pathlib import Path

import numpy as np

from agent.media.boxes import x_first
from model_contracts.detections import BoxFormat, SsdAnchors
from model_contracts.errors import ContractError
from model_contracts.text import decode_text

Array = np.ndarray

# Not the digit in a title such as "x1".
_NUMBER = re.compile(r"(?<![\w.])[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_TITLE = re.compile(
    r"\b(?:(?:c|center_?|centre_?)?(?:(?P<x>x)|(?P<y>y))(?:_?center|_?centre|c)?|(?P<w>w|width)|(?P<h>h|height))\b",
    re.IGNORECASE,
)
_COMMENT = re.compile("#.*")
_LOWEST_SCALE = 0.1


def _mediapipe(strides: tuple[int, ...], interpolated: float) -> SsdAnchors:
    return SsdAnchors(
        strides=strides,
        aspect_ratios=(1,),
        interpolated_scale_aspect_ratio=interpolated,
        reduce_boxes_in_lowest_layer=False,
    )


# Of the detectors for near faces and palms, for far faces, and for people.
MEDIAPIPE = (_mediapipe((8, 16, 16, 16), 1), _mediapipe((4,), 0), _mediapipe((8, 16, 32, 32, 32), 1))


def ssd_anchors(terms: SsdAnchors, height: int, width: int) -> Array:
    """In fractions of the input. Layers that share a stride share a grid, as MediaPipe has it."""
    layers = len(terms.strides)
    scales = [*np.linspace(terms.min_scale, terms.max_scale, layers), 1.0]
    # An anchor of ratio 1 is square in pixels.
    side = min(height, width)
    grids = []
    for stride, group in itertools.groupby(range(layers), terms.strides.__getitem__):
        shapes = [shape for layer in group for shape in _scales_and_ratios(terms, scales, layer)]
        sizes = [(scale * ratio**0.5 * side / width, scale / ratio**0.5 * side / height) for scale, ratio in shapes]
        rows = math.ceil(height / stride)
        columns = math.ceil(width / stride)
        grid = np.empty((rows, columns, len(sizes), 4))
        grid[..., 0] = (np.arange(columns)[:, None] + 0.5) / columns
        grid[..., 1] = (np.arange(rows)[:, None, None] + 0.5) / rows
        grid[..., 2:] = sizes
        grids.append(grid.reshape(-1, 4))
    return np.concatenate(grids)


def _scales_and_ratios(terms: SsdAnchors, scales: list[float], layer: int) -> list[tuple[float, float]]:
    scale = scales[layer]
    if layer == 0 and terms.reduce_boxes_in_lowest_layer:
        return [(_LOWEST_SCALE, 1), (scale, 2), (scale, 0.5)]
    shapes = [(scale, ratio) for ratio in terms.aspect_ratios]
    if terms.interpolated_scale_aspect_ratio:
        shapes.append((math.sqrt(scale * scales[layer + 1]), terms.interpolated_scale_aspect_ratio))
    return shapes


def cell_anchors(strides: tuple[int, ...], height: int, width: int) -> Array:
    """YOLOX's, in pixels: each cell's top left corner and its size."""
    grids = []
    for stride in strides:
        ys, xs = np.mgrid[0:height:stride, 0:width:stride].reshape(2, -1)
        grids.append(np.column_stack([xs, ys, np.full((len(xs), 2), stride)]))
    return np.concatenate(grids)


def read_numbers(path: Path, name: str, box_format: BoxFormat | None) -> Array:
    """All the numbers of a .npy, or of text such as CSV or JSON, in one row. Titled columns go in `box_format`."""
    if not path.is_file():
        raise ContractError(f"model.toml names {name} as anchors, which is neither in the folder nor an output.")
    if path.suffix.lower() == ".npy":
        try:
            numbers = np.load(path).astype(np.float64).reshape(-1)
        except (ValueError, EOFError, TypeError, AttributeError):
            raise ContractError(f"{name} is not a plain array of numbers. Save the anchors with numpy.save.") from None
    else:
        text = _COMMENT.sub("", decode_text(path.read_bytes(), name))
        if _has_decimal_commas(text):
            text = text.replace(",", ".")
        numbers = np.array(_NUMBER.findall(text), np.float64)
        titles = [title.lastgroup for title in _TITLE.finditer(_NUMBER.split(text)[0])][-4:]
        if box_format and sorted(map(str, titles)) == sorted("xywh") and not len(numbers) % 4:
            wanted = "yxhw" if box_format == "cycxhw" else "xywh"
            numbers = numbers.reshape(-1, 4)[:, [titles.index(title) for title in wanted]].reshape(-1)
    if not numbers.size or not np.isfinite(numbers).all():
        raise ContractError(f"{name} must hold the anchors as finite numbers.")
    return np.asarray(numbers)


def _has_decimal_commas(text: str) -> bool:
    """As a spreadsheet saves fractions in much of the world. YOLO's "10,13; 16,30" are pairs, but none starts at 0."""
    return "." not in text and bool(re.search(r"(?m)(^|[;\t])0,\d+[;\t]", text))


def as_anchors(numbers: Array, box_format: BoxFormat) -> Array:
    """From four numbers each, with x and y in the order of the encodings: a centre and a size, or two corners."""
    values = x_first(numbers.reshape(-1, 4), box_format)
    first = values[:, :2]
    second = values[:, 2:]
    # Anchors have a few sizes, and many places.
    are_corners = (second > first).all() and _distinct(second - first) < _distinct(second)
    return np.hstack([(first + second) / 2, second - first]) if are_corners else np.asarray(values)


def _distinct(values: Array) -> int:
    return len(np.unique(values.round(3)))


def encode(anchors: Array) -> str:
    return base64.b64encode(anchors.astype("<f4").tobytes()).decode()
