"""Reads a detector's outputs as boxes in the caller's picture. The builder has settled how, in a `Detector`.

Each picture is read by itself, so its boxes depend on no other's. A raw head has thousands of boxes and few good
ones, so every reader looks at the scores first, and decodes only the boxes that reach the threshold.
"""

from __future__ import annotations

import base64
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from agent.errors import Refused, TooLarge
from agent.media import boxes
from agent.media.boxes import Found
from agent.media.geometry import Picture
from agent.media.results import label_of
from model_contracts.detections import NO_CLASS, Column, DetectionNames, Detector, Layout
from model_contracts.errors import ContractError

if TYPE_CHECKING:
    from model_contracts.tensors import Array

# In one answer, padding included.
MAX_ENTRIES = 10_000_000
_LARGEST_CLASS = np.iinfo(np.int32).max


class _Source(NamedTuple):
    """One picture's share of the outputs."""

    outputs: Mapping[str, Array]
    pictures: Sequence[Picture]
    place: int

    @property
    def picture(self) -> Picture:
        return self.pictures[self.place]

    def whole(self, name: str | None) -> Array:
        if name not in self.outputs:
            raise ValueError(f"there is no output {name!r}")
        return self.outputs[str(name)]

    def own(self, name: str | None) -> Array:
        """The outputs of a lone picture need no batch axis."""
        array = self.whole(name)
        if len(self.pictures) == 1:
            return array
        if array.shape[:1] != (len(self.pictures),):
            raise ValueError(f"{name!r} does not have a row for each of the {len(self.pictures)} pictures")
        return array[self.place, ...]

    def table(self, name: str | None, *, channels_first: bool = False) -> Array:
        """[boxes, values]."""
        array = self.own(name)
        if channels_first:
            return array.reshape(array.shape[-2:]).T
        return array.reshape(-1, array.shape[-1])


def detect(detector: Detector, outputs: Mapping[str, Array], pictures: Sequence[Picture]) -> Iterator[Found]:
    """For each picture, the best first."""
    assert detector.layout is not None
    read = _read_grids if detector.grids else _READERS[detector.layout]
    for place, picture in enumerate(pictures):
        size = (picture.input_height, picture.input_width)
        if detector.anchored_size not in (None, size):
            raise Refused(
                f"The model's anchors are for an input of {list(detector.anchored_size or ())}, not {list(size)}. "
                "Send that height and width, or give them as image.size in model.toml."
            )
        # Boxes that overflow are dropped.
        with np.errstate(all="ignore"):
            try:
                found = read(detector, _Source(outputs, pictures, place))
            except (ValueError, IndexError, TypeError) as error:
                shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in outputs.items())
                raise ContractError(
                    f"The outputs {shapes} cannot be read as detections of layout {detector.layout!r}: {error}. "
                    "Correct the result in model.toml."
                ) from None
            found = _finish(detector, found, picture)
        yield found


def _finish(detector: Detector, found: Found, picture: Picture) -> Found:
    area = boxes.areas(found.boxes)
    found = found.take(np.isfinite(area) & (area > 0) & np.isfinite(found.scores))
    found = found.take(np.argsort(-found.scores, kind="stable"))
    found = boxes.suppress(found, detector.suppression or "none", detector.max_overlap or 0, detector.top)
    are_pixels = detector.units == "pixels" if detector.units else boxes.are_pixels(found.boxes)
    scale = 1 if are_pixels else np.array([picture.input_width, picture.input_height] * 2)
    found = found._replace(boxes=boxes.in_picture(found.boxes * scale, picture))
    # What lay wholly in a letterbox's bars is no part of the picture.
    return found.take(boxes.areas(found.boxes) > 0)


def split_row(table: Array, columns: Sequence[Column]) -> dict[Column, Array]:
    """The columns of [boxes, values] by name. "box" is four of them."""
    if table.shape[1] != len(columns) + 3:
        raise ValueError(f"columns describes {len(columns) + 3} values, but a row has {table.shape[1]}")
    parts = {}
    at = 0
    for column in columns:
        parts[column] = table[:, at : at + 4] if column == "box" else table[:, at]
        at += 4 if column == "box" else 1
    return parts


def _read_list(detector: Detector, source: _Source) -> Found:
    values = source.own(detector.boxes).reshape(-1, 4)
    return _chosen(detector, source, values, source.own(detector.scores).reshape(-1), None)


def _read_rows(detector: Detector, source: _Source) -> Found:
    columns = detector.columns or ()
    if "picture" in columns:
        table = source.whole(detector.boxes).reshape(-1, len(columns) + 3)
        table = table[split_row(table, columns)["picture"] == source.place]
    else:
        table = source.table(detector.boxes)
    parts = split_row(table, columns)
    return _chosen(detector, source, parts["box"], parts["score"], parts.get("class"))


def _chosen(detector: Detector, source: _Source, values: Array, scores: Array, classes: Array | None) -> Found:
    """Of a list that the graph has made. What follows its count is padding, and may hold anything."""
    if detector.classes:
        classes = source.own(detector.classes).reshape(-1)
    elif classes is None:
        classes = np.full(len(scores), detector.first_class or 0)
    if not len(values) == len(scores) == len(classes):
        raise ValueError("its boxes, scores and classes differ in number")
    scores = _activated(detector, scores)
    classes = np.rint(classes.astype(np.float64))
    is_good = (scores >= (detector.threshold or 0)) & (classes >= 0) & (classes <= _LARGEST_CLASS)
    if detector.count:
        is_good &= np.arange(len(scores)) < source.own(detector.count).item()
    corners = boxes.corners(values[is_good], detector.box_format or "xyxy")
    return Found(corners, scores[is_good], classes[is_good].astype(np.int32))


def _activated(detector: Detector, values: Array) -> Array:
    values = values.astype(np.float32, copy=False)
    return values if detector.activation in (None, "none") else _sigmoid(values)


def _sigmoid(values: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-values))
    return result


def _best_classes(detector: Detector, table: Array, objectness: Array | None = None) -> tuple[Array, Array, Array]:
    """Which boxes of [boxes, classes] reach the threshold, with the score and number of each one's best class."""
    threshold = detector.threshold or 0
    places = np.arange(len(table))
    factor: Array | float = 1.0
    if objectness is not None:
        objectness = _activated(detector, objectness)
        places = np.flatnonzero(objectness >= threshold)
        table = table[places]
        factor = objectness[places]
    if detector.activation == "softmax":
        table = np.exp(table - table.max(axis=1, keepdims=True), dtype=np.float32)
        table /= table.sum(axis=1, keepdims=True)
    if detector.background == "first":
        table = table[:, 1:]
    elif detector.background == "last":
        table = table[:, :-1]
    # A sigmoid keeps the order, so only each box's best score needs one.
    best = table.max(axis=1)
    scores = factor * (best if detector.activation == "softmax" else _activated(detector, best))
    good = np.flatnonzero(scores >= threshold)
    classes = table[good].argmax(axis=1) + (detector.first_class or 0)
    return places[good], scores[good], classes.astype(np.int32)


def _read_pair(detector: Detector, source: _Source) -> Found:
    """One output of boxes or their encodings, and one with each box's score for every class."""
    values = source.table(detector.boxes)
    if detector.channels_first:
        table = source.table(detector.scores, channels_first=True)
    else:
        table = source.own(detector.scores).reshape(len(values), detector.class_count + (detector.background != "none"))
    places, scores, classes = _best_classes(detector, table)
    return Found(_decoded(detector, values, places), scores, classes)


def _read_yolo(detector: Detector, source: _Source) -> Found:
    table = source.table(detector.boxes, channels_first=detector.channels_first)
    first = 4 if detector.layout == "yolov8" else 5
    objectness = None if detector.layout == "yolov8" else table[:, 4]
    places, scores, classes = _best_classes(detector, table[:, first : first + detector.class_count], objectness)
    return Found(_decoded(detector, table, places), scores, classes)


def _decoded(detector: Detector, table: Array, places: Array) -> Array:
    """The boxes at these places. With anchors, the table holds how each box differs from its anchor."""
    box_format = detector.box_format or "cxcywh"
    values = table[places, :4].astype(np.float32)
    if not detector.anchor_boxes:
        return boxes.corners(values, box_format)
    anchors = _anchors(detector.anchor_boxes)
    if len(anchors) != len(table):
        raise ValueError(f"there are {len(anchors)} anchors for {len(table)} boxes")
    anchors = anchors[places]
    values = boxes.x_first(values / np.array(detector.box_scales or 1, np.float32), box_format)
    centres = anchors[:, :2] + values[:, :2] * anchors[:, 2:]
    growth = values[:, 2:] if detector.layout == "mediapipe" else np.exp(values[:, 2:])
    return boxes.corners(np.hstack([centres, growth * anchors[:, 2:]]), "cxcywh")


@functools.cache
def _anchors(encoded: str) -> Array:
    return np.frombuffer(base64.b64decode(encoded), "<f4").reshape(-1, 4)


def _read_grids(detector: Detector, source: _Source) -> Found:
    """YOLO's convolutions as they are: in each cell of each grid, a box for each of that grid's anchors."""
    assert isinstance(detector.anchors, tuple)
    anchors = np.array(detector.anchors, np.float32).reshape(len(detector.grids), -1, 2)
    reaches = detector.box_scales or (1,) * len(anchors)
    parts = []
    for name, sizes, reach in zip(detector.grids, anchors, reaches, strict=True):
        grid = grid_of(source.whole(name)[source.place], len(sizes), channels_first=detector.channels_first)
        table = grid.reshape(-1, grid.shape[-1])
        places, scores, classes = _best_classes(detector, table[:, 5 : 5 + detector.class_count], table[:, 4])
        row, column, anchor = np.unravel_index(places, grid.shape[:3])
        values = table[places, :4].astype(np.float32)
        stride = np.array([source.picture.input_width / grid.shape[1], source.picture.input_height / grid.shape[0]])
        # From YOLOv4 on a centre can lie a little outside its cell.
        offsets = (_sigmoid(values[:, :2]) - 0.5) * reach + 0.5
        centres = (np.stack([column, row], axis=1) + offsets) * stride
        growth = (2 * _sigmoid(values[:, 2:])) ** 2 if detector.layout == "yolov5" else np.exp(values[:, 2:])
        # YOLOv2 measures its anchors in cells.
        unit = stride if detector.layout == "yolov2" else 1
        corners = boxes.corners(np.hstack([centres, growth * sizes[anchor] * unit]), "cxcywh")
        parts.append(Found(corners, scores, classes))
    return Found(*map(np.concatenate, zip(*parts, strict=True)))


def grid_of(array: Array, anchors: int, *, channels_first: bool) -> Array:
    """One picture's grid as [height, width, anchors, values]."""
    if array.ndim == 4:
        return array.transpose(1, 2, 0, 3) if channels_first else array
    planes = array.transpose(1, 2, 0) if channels_first else array
    return planes.reshape(*planes.shape[:2], anchors, -1)


_READERS: dict[Layout, Callable[[Detector, _Source], Found]] = {
    "list": _read_list,
    "rows": _read_rows,
    "candidates": _read_pair,
    "ssd": _read_pair,
    "mediapipe": _read_pair,
    "yolov5": _read_yolo,
    "yolov8": _read_yolo,
    "yolox": _read_yolo,
}


def as_outputs(names: DetectionNames, pictures: Sequence[Found], labels: Sequence[str]) -> dict[str, Array]:
    """Each picture's list is padded to the length of the longest."""
    counts = np.array([len(found.scores) for found in pictures], np.int32)
    shape = (len(pictures), int(counts.max(initial=0)))
    if shape[0] * shape[1] > MAX_ENTRIES:
        raise TooLarge(f"The answer would have room for more than {MAX_ENTRIES} boxes. Send fewer pictures at once.")
    outputs: dict[str, Array] = {
        names.boxes: np.zeros((*shape, 4), np.float32),
        names.scores: np.zeros(shape, np.float32),
        names.classes: np.full(shape, NO_CLASS, np.int32),
        names.labels: np.full(shape, b"", object),
        names.counts: counts,
    }
    for row, found in enumerate(pictures):
        used = (row, slice(len(found.scores)))
        outputs[names.boxes][used] = found.boxes
        outputs[names.scores][used] = found.scores
        outputs[names.classes][used] = found.classes
        outputs[names.labels][used] = [label_of(number, labels).encode() for number in found.classes.tolist()]
    return outputs
