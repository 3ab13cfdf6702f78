"""A result of kind "detections": how a graph's outputs are read as boxes. docs/detectors.md describes each key."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec

from model_contracts.tensors import FREE, STRING, Signature, TensorSpec

if TYPE_CHECKING:
    from model_contracts.tensors import Array

Layout = Literal[
    "list", "rows", "candidates", "ssd", "mediapipe", "yolov2", "yolov3", "yolov4", "yolov5", "yolov8", "yolox"
]  # fmt: skip
# In these the graph has chosen its boxes. The others give one for each place in the picture, and we choose.
FINISHED = ("list", "rows")
# Two corners; a corner and a size; or a centre and a size.
BoxFormat = Literal["xyxy", "yxyx", "xywh", "cxcywh", "cycxhw"]
Units = Literal["pixels", "fractions"]
Column = Literal["box", "score", "class", "picture", "skip"]
Activation = Literal["none", "sigmoid", "softmax"]
Background = Literal["none", "first", "last"]
Suppression = Literal["per-class", "all", "weighted", "none"]

DEFAULT_THRESHOLD = 0.25
# The class number of an entry that only pads a picture's list to the length of the longest.
NO_CLASS = -1


class SsdAnchors(msgspec.Struct, frozen=True):
    """The parameters of the Object Detection API's `ssd_anchor_generator`, with the values of its sample configs."""

    min_scale: float = 0.2
    max_scale: float = 0.95
    strides: tuple[int, ...] = (16, 32, 64, 128, 256, 512)
    aspect_ratios: tuple[float, ...] = (1.0, 2.0, 0.5, 3.0, 0.3333)
    interpolated_scale_aspect_ratio: float = 1.0
    reduce_boxes_in_lowest_layer: bool = True


class Detector(msgspec.Struct, frozen=True, omit_defaults=True):
    """None is what model.toml leaves open. The builder settles that, so a build's detector says all it needs."""

    layout: Layout | None = None
    # Names of outputs. A layout of one output has that as `boxes`.
    boxes: str | None = None
    scores: str | None = None
    classes: str | None = None
    count: str | None = None
    columns: tuple[Column, ...] | None = None
    box_format: BoxFormat | None = None
    # Still None in a build if the graph found nothing in the samples.
    units: Units | None = None
    # A file in the model folder.
    labels: str | None = None
    # The number that the graph gives to the first class that is not the background.
    first_class: int | None = None
    activation: Activation | None = None
    background: Background | None = None
    # A file in the model folder, the name of an output, or YOLO's widths and heights in turn.
    anchors: str | tuple[float, ...] | SsdAnchors | None = None
    box_scales: tuple[float, ...] | None = None
    threshold: float | None = None
    suppression: Suppression | None = None
    max_overlap: float | None = None
    top: int | None = None

    # The rest is only ever set by the builder.
    # YOLO's outputs, the finest grid first.
    grids: tuple[str, ...] = ()
    # A box's values lie along an earlier axis than the boxes, as in YOLOv8's [batch, 4 + classes, boxes].
    channels_first: bool = False
    # YOLO's heads for masks and poses have other values after the classes' scores.
    class_count: int = 0
    # Base64 of float32 [boxes, 4]: each anchor's centre x, centre y, width and height.
    anchor_boxes: str = ""
    # The input's height and width, if the anchors were made for one size.
    anchored_size: tuple[int, int] | None = None

    def __str__(self) -> str:
        """How a settled one reads the graph, in the words of model.toml."""
        outputs = self.grids or [name for name in (self.boxes, self.scores, self.classes, self.count) if name]
        keys = ["layout", "box_format", "activation", "background", "first_class", "threshold", "suppression"]
        values = {key: getattr(self, key) for key in keys}
        stated = ", ".join(f"{key} {value}" for key, value in values.items() if value is not None)
        return f"from {', '.join(outputs)}, with {stated}"


class Detection(NamedTuple):
    # Left, top, right and bottom, in the pixels of the caller's picture.
    box: tuple[float, float, float, float]
    score: float
    class_number: int
    label: str


class DetectionNames(NamedTuple):
    """What callers know the outputs of one result by."""

    boxes: str
    scores: str
    classes: str
    labels: str
    # A tuple has a method called `count`.
    counts: str

    @classmethod
    def with_prefix(cls, prefix: str) -> DetectionNames:
        return cls(*(prefix + part for part in ("boxes", "scores", "classes", "labels", "count")))

    def specs(self) -> list[TensorSpec]:
        return [
            TensorSpec(self.boxes, "float32", (FREE, FREE, 4)),
            TensorSpec(self.scores, "float32", (FREE, FREE)),
            TensorSpec(self.classes, "int32", (FREE, FREE), holds="classes"),
            TensorSpec(self.labels, STRING, (FREE, FREE)),
            TensorSpec(self.counts, "int32", (FREE,)),
        ]

    def listed(self, outputs: Mapping[str, Array]) -> list[list[Detection]]:
        """Each picture's detections, without the padding."""
        if not all(name in outputs for name in self):
            raise AttributeError('These outputs are no detections. Give model.toml a result of kind = "detections".')
        pictures = []
        for row, count in enumerate(outputs[self.counts].tolist()):
            columns = (outputs[name][row, :count].tolist() for name in self[:4])
            pictures.append(
                [
                    Detection(tuple(box), score, number, label.decode())
                    for box, score, number, label in zip(*columns, strict=True)
                ]
            )
        return pictures


# Those of a signature's first result of this kind.
PLAIN_NAMES = DetectionNames.with_prefix("")


def detections_in(signature: Signature) -> list[DetectionNames]:
    """For those who know a model only by its signature."""
    prefixes = [spec.name.removesuffix("boxes") for spec in signature.outputs if spec.name.endswith("boxes")]
    groups = map(DetectionNames.with_prefix, prefixes)
    return [names for names in groups if all(spec in signature.outputs for spec in names.specs())]
