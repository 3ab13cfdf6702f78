"""Fills in what model.toml leaves open about a detector, or says which keys must be added.

A wrong guess gives boxes that look right and are not, so nothing is taken for granted unless it follows from the
outputs: from names that one library always uses, from shapes, or from values that only one reading allows. Above
all, no value shows whether x or y comes first. That is known only from a convention, and is otherwise asked for.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from msgspec.structs import replace

from agent.builder.detectors import anchors
from agent.media.boxes import are_pixels
from agent.media.detections import grid_of, split_row
from model_contracts.detections import DEFAULT_THRESHOLD, FINISHED, BoxFormat, Column, Detector, Layout, SsdAnchors
from model_contracts.errors import ContractError, suggest
from model_contracts.tensors import FREE, TensorSpec

Array = np.ndarray

MAX_OVERLAP = 0.45
TOP = 1000
# A list of more boxes than this has one for each place in the picture, and nothing has been suppressed.
_LONGEST_LIST = 1000
# Quantised scores can lie a step outside 0 and 1.
_SLACK = 0.02
_YOLO_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (16, 32), (4, 8, 16, 32))
# RT-DETR gives so many boxes, each with the values of YOLOv8 but in the order of axes of YOLOv5.
_DETR_QUERIES = 300
_GRID_LAYOUTS = ("yolov2", "yolov3", "yolov4")
# Darknet's scale_x_y, by the number of grids.
_YOLOV4_REACH = {2: (1.05, 1.05), 3: (1.2, 1.1, 1.05)}
_TFLITE = "TFLite_Detection_PostProcess"
_WORDS = {
    "boxes": re.compile("box|loc|regressor", re.IGNORECASE),
    "scores": re.compile("score|conf|prob|logit|classificator|class_predictions", re.IGNORECASE),
    "classes": re.compile("class(?!.*(score|prob|conf))|label|categor", re.IGNORECASE),
    "count": re.compile("num|count|valid", re.IGNORECASE),
}
_USUAL_ROW: tuple[Column, ...] = ("box", "score", "class")
_CAFFE_ROW: tuple[Column, ...] = ("picture", "class", "score", "box")
_ROWS: tuple[tuple[Column, ...], ...] = (
    ("box", "score"),
    _USUAL_ROW,
    ("class", "score", "box"),
    ("box", "class", "score"),
    _CAFFE_ROW,
    ("picture", "box", "class", "score"),
    ("picture", "box", "score", "class"),
)
_ADVICE = {
    "box_format": 'box_format = "xyxy" or "yxyx" for two corners, "cxcywh" or "cycxhw" for a centre and a size',
    "encodings": 'box_format = "cycxhw" if y comes first, as in the Object Detection API, or else "cxcywh"',
    "activation": 'activation = "sigmoid" or "softmax", since the scores are logits',
    "background": 'background = "first", "last" or "none": which of a box\'s scores is for no object',
    "anchors": 'anchors = "FILE", or SSD\'s parameters, of which the usual are { min_scale = 0.2, max_scale = 0.95 }',
    "box_scales": "box_scales, which divide a box's four encodings: [10, 10, 5, 5] for SSD, [1, 1, 1, 1] for none",
    "sizes": "anchors = [[WIDTH, HEIGHT], ...] as in training, those of the finest grid first",
    "columns": 'columns, such as ["box", "score", "class"], in the order of a row',
}


@dataclass(frozen=True, eq=False)
class Output:
    spec: TensorSpec
    # What the graph gives for the samples. All NaN if only its shape is known.
    values: Array

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def is_named(self, role: str) -> bool:
        return bool(_WORDS[role].search(self.name))


@dataclass(frozen=True)
class Evidence:
    """What is known of the graph, beside model.toml."""

    outputs: Sequence[Output]
    # Of the samples, as the graph takes them.
    pictures: int
    height: int
    width: int
    # How many scores the labels could be for, with a background and without. Empty if there are no labels.
    label_counts: tuple[int, ...]
    read_anchors: Callable[[str, BoxFormat | None], Array]


def settle(title: str, given: Detector, evidence: Evidence) -> Detector:
    """`title` names the result in errors."""
    return _Settler(title, given, evidence).settle()


def settle_hooks(title: str, given: Detector) -> Detector:
    """For boxes that `postprocess` makes, of which nothing can be seen before it runs."""
    layout = given.layout or ("rows" if given.columns else "list")
    if layout not in FINISHED or not (given.boxes and (given.scores or given.columns) and given.box_format):
        raise ContractError(
            f"model.toml: {title} reads what postprocess makes, which must be a list of boxes. "
            "Give it boxes and scores (or columns), and box_format."
        )
    return replace(given, layout=layout, max_overlap=MAX_OVERLAP if given.max_overlap is None else given.max_overlap)


class _Settler:
    def __init__(self, title: str, given: Detector, evidence: Evidence) -> None:
        self._title = title
        self._detector = given
        self._evidence = evidence
        self._outputs = list(evidence.outputs)
        self._missing: list[str] = []

    def settle(self) -> Detector:
        for role in _WORDS:
            self._given(role)
        self._default(layout=self._detector.layout or self._layout())
        layout = self._detector.layout
        if layout == "list":
            self._list()
        elif layout == "rows":
            self._rows()
        elif layout in ("candidates", "ssd", "mediapipe"):
            self._pair()
        elif layout in _GRID_LAYOUTS or (layout == "yolov5" and (self._detector.anchors or not self._tables())):
            self._grids()
        else:
            self._yolo()
        self._refuse_missing()
        self._default(threshold=DEFAULT_THRESHOLD, suppression="per-class", max_overlap=MAX_OVERLAP)
        if self._detector.suppression != "none":
            self._default(top=TOP)
        return self._detector

    # What all layouts share.

    def _default(self, **values: Any) -> None:
        """What model.toml says, or an earlier step has found, stands."""
        unset = {key: value for key, value in values.items() if getattr(self._detector, key) is None}
        self._set(**unset)

    def _set(self, **values: Any) -> None:
        self._detector = replace(self._detector, **values)

    def _need(self, key: str, advice: str = "") -> None:
        if getattr(self._detector, key) is None:
            self._missing.append(advice or _ADVICE[key])

    def _refuse_missing(self) -> None:
        if self._missing:
            self._ask()

    def _ask(self, *more: str) -> NoReturn:
        keys = "; and ".join([*more, *self._missing])
        self._refuse(f"cannot be read from the outputs alone, which are {self._listing()}. Add to it: {keys}.")

    def _refuse(self, problem: str) -> NoReturn:
        raise ContractError(f"model.toml: {self._title} {problem}")

    def _refuse_shapes(self, wanted: str) -> NoReturn:
        self._refuse(
            f"needs {wanted}, but the outputs are {self._listing()}. If model.toml names any outputs, it must name "
            "all that are needed. For a layout of your own, make a list of boxes in a postprocess hook."
        )

    def _listing(self) -> str:
        return ", ".join(f"{each.name} {list(each.shape)}" for each in self._outputs) or "none with numbers"

    def _given(self, role: str) -> Output | None:
        name = getattr(self._detector, role)
        found = next((each for each in self._outputs if each.name == name), None)
        if name and found is None:
            self._refuse(f"names {name!r} as its {role}. {suggest(name, (each.name for each in self._outputs))}")
        return found

    def _pick(self, role: str, candidates: Sequence[Output], wanted: str) -> Output:
        """The output that model.toml names, or the only one that could be it, or the one that is named so."""
        if given := self._given(role):
            if given not in candidates:
                self._refuse(f"needs {wanted} as its {role}, but {given.name!r} is {list(given.shape)}.")
            return given
        if not candidates:
            self._refuse_shapes(wanted)
        named = [each for each in candidates if each.is_named(role)]
        # The Object Detection API also gives what its suppression took in.
        named = [each for each in named if "raw_detection" not in each.name] or named
        chosen = candidates if len(candidates) == 1 else named
        if len(chosen) != 1:
            self._ask(f'{role} = "OUTPUT", naming one of {", ".join(each.name for each in candidates)}')
        return chosen[0]

    def _with_partners(self, widths: Callable[[int], bool]) -> list[Output]:
        """The outputs that could be boxes: each has such a last axis, and another output goes with it."""
        found = [each for each in self._outputs if len(each.shape) > 1 and widths(each.shape[-1])]
        found = [each for each in found if self._partners(each) and "anchor" not in each.name.lower()]
        # Four scores in a row are no box.
        rank = max((min(len(each.shape), 3) for each in found), default=0)
        return [each for each in found if len(each.shape) >= rank]

    def _partners(self, boxes: Output) -> list[Output]:
        """The outputs with one value, or one row of values, for each box."""
        lead = _lead(boxes)
        others = [each for each in self._outputs if each is not boxes and each.name != self._detector.count]
        return [each for each in others if lead in (each.shape, each.shape[:-1], each.shape[:-2] + each.shape[-1:])]

    def _per_box(self, boxes: Output) -> list[Output]:
        return [each for each in self._partners(boxes) if each.shape in (_lead(boxes), (*_lead(boxes), 1))]

    def _count(self, boxes: Output) -> Output | None:
        pictures = self._evidence.pictures
        single = [each for each in self._outputs if each.shape in ((), (pictures,), (pictures, 1))]
        if self._detector.count:
            return self._pick("count", single, "a number for each picture")
        named = [each for each in single if each.is_named("count")]
        unnamed = [each for each in single if each not in self._partners(boxes) and len(self._outputs) == 4]
        counts = [each for each in named or unnamed if _are_whole(each.values)]
        return self._pick("count", counts, "a count") if counts else None

    def _tables(self) -> list[Output]:
        """The outputs that could hold everything: a box and its scores in each row or column."""
        found = [each for each in self._outputs if len(each.shape) in (2, 3) or each.shape[:2] == (1, 1)]
        found = [each for each in found if len(each.shape) > 1 and max(each.shape[-2:]) > 4]
        found = [each for each in found if self._detector.boxes in (None, each.name)]
        rank = max((len(each.shape) for each in found), default=0)
        return [each for each in found if len(each.shape) == rank]

    def _is_yolo_count(self, boxes: int, per_cell: int) -> bool:
        """Whether YOLO's usual grids have so many boxes for an input of this size."""
        return any(boxes == per_cell * self._cells(strides) for strides in _YOLO_STRIDES)

    def _cells(self, strides: tuple[int, ...]) -> int:
        return sum(math.ceil(self._evidence.height / s) * math.ceil(self._evidence.width / s) for s in strides)

    # Which layout it is.

    def _layout(self) -> Layout:
        if self._detector.columns:
            return "rows"
        if self._mediapipe_anchors() and not self._detector.anchors:
            return "mediapipe"
        with_four = self._with_partners(lambda width: width == 4)
        given = self._given("boxes")
        if given in with_four or (with_four and not given):
            return self._layout_of_boxes(self._pick("boxes", with_four, "boxes"))
        one_score = [each for each in self._outputs if len(each.shape) == 3 and each.shape[-1] == 1]
        if self._detector.scores or (self._with_partners(_has_keypoints) and one_score):
            self._ask('layout = "ssd" or "mediapipe", with anchors, since each box has more than four values')
        tables = self._tables()
        if self._grid_outputs() and not tables:
            self._need("anchors", _ADVICE["sizes"])
            self._ask('layout = "yolov2", "yolov3", "yolov4" or "yolov5", which read such grids differently')
        return self._layout_of_table(self._pick("boxes", tables, "a detector's boxes and scores"))

    def _mediapipe_anchors(self) -> SsdAnchors | None:
        """MediaPipe's detectors give a box with keypoints, and one logit, for each anchor of a few known grids."""
        for boxes in self._with_partners(_has_keypoints):
            for terms in anchors.MEDIAPIPE:
                count = len(anchors.ssd_anchors(terms, self._evidence.height, self._evidence.width))
                if boxes.shape[-2] == count and self._per_box(boxes):
                    return terms
        return None

    def _layout_of_boxes(self, boxes: Output) -> Layout:
        per_box = self._per_box(boxes)
        given = self._given("scores")
        if per_box and (given is None or given in per_box) and (len(per_box) > 1 or self._is_chosen(boxes)):
            return "list"
        are_encodings = self._detector.anchors or "encoding" in boxes.name or _are_offsets(boxes.values)
        return "ssd" if are_encodings else "candidates"

    def _is_chosen(self, boxes: Output) -> bool:
        """Whether the graph has left out the boxes that it does not believe in."""
        lead = _lead(boxes)
        is_free = boxes.spec.shape is None or boxes.spec.shape[len(lead) - 1] == FREE
        is_dense = lead[-1] > _LONGEST_LIST or self._is_yolo_count(lead[-1], 3) or self._is_yolo_count(lead[-1], 1)
        return bool(self._count(boxes) or boxes.spec.is_list or (is_free and not is_dense))

    def _layout_of_table(self, output: Output) -> Layout:
        is_short = output.shape[-2] <= _LONGEST_LIST and not self._is_yolo_count(output.shape[-2], 3)
        if (is_short or self._is_chosen(output)) and self._possible_rows(output):
            return "rows"
        channels_first = self._is_channels_first(output)
        table = _as_table(output, channels_first=channels_first)
        boxes = output.shape[-1 if channels_first else -2]
        width = table.shape[1]
        is_flat = len(output.shape) == 2 and output.shape[0] == self._evidence.pictures
        if is_flat or width < 5 or boxes < 2:
            self._refuse_shapes("a detector's boxes and scores")
        labels = self._evidence.label_counts
        if boxes == self._cells(_YOLO_STRIDES[0]) and _are_offsets(table[:, :4]):
            return "yolox"
        # Shapes come before labels, or a file with one line too many would change the layout.
        if self._is_yolo_count(boxes, 3) and width > 5:
            return "yolov5"
        if channels_first or width == 5:
            return "yolov8"
        if (width - 4 in labels) != (width - 5 in labels):
            return "yolov8" if width - 4 in labels else "yolov5"
        # YOLOv6 keeps YOLOv5's column for the chance of any object, and fills it with ones.
        if (self._is_yolo_count(boxes, 1) or boxes == _DETR_QUERIES) and not (table[:, 4] == 1).all():
            self._ask('labels = "FILE"; or layout = "yolov5" if a box is followed by its objectness, or else "yolov8"')
        return "yolov5"

    # Lists that the graph has made.

    def _list(self) -> None:
        boxes = self._pick("boxes", self._with_partners(lambda width: width == 4), "boxes shaped [batch, boxes, 4]")
        count = self._count(boxes)
        per_box = [each for each in self._per_box(boxes) if each is not count]
        is_counted = _counted(boxes.values.reshape(-1, 4), _lead(boxes)[-1], count)
        is_tflite = self._is_from_tflite(boxes, count)
        scores, classes = self._scores_and_classes(boxes, per_box, is_counted)
        self._set(boxes=boxes.name, scores=scores.name, classes=classes and classes.name, count=count and count.name)

        values = boxes.values.reshape(-1, 4)[is_counted]
        is_api = "detection_boxes" in boxes.name
        # Others borrow TensorFlow's names for boxes in pixels, with x first.
        in_pixels = self._detector.units == "pixels" or are_pixels(values)
        if is_tflite or ((is_api or "nmsed_" in boxes.name) and not in_pixels):
            self._default(box_format="yxyx")
        usual_first = 1 if is_api and not in_pixels else None
        if is_tflite or "nmsed_" in boxes.name:
            usual_first = 0
        self._first_class(classes.values.reshape(-1)[is_counted] if classes else None, usual_first)
        self._need("box_format")
        if not _are_shares(scores.values.reshape(-1)[is_counted]):
            self._need("activation", 'activation = "sigmoid" or "none", since the scores are not from 0 to 1')
        self._default_for_list(boxes)

    def _default_for_list(self, boxes: Output) -> None:
        is_chosen = self._is_chosen(boxes)
        if is_chosen:
            self._default(threshold=0)
        if is_chosen or _lead(boxes)[-1] <= _LONGEST_LIST:
            self._default(suppression="none")

    def _first_class(self, classes: Array | None, usual: int | None = None) -> None:
        """Where it stays unknown, class numbers are looked up in the label file as they are."""
        self._default(first_class=0 if classes is None or (classes == 0).any() else usual)
        if classes is None:
            return
        highest = classes[np.isfinite(classes)].max(initial=0)
        first = self._detector.first_class
        labels = max(self._evidence.label_counts, default=0)
        # The file may have a line for the background, or skip class 0.
        if labels and highest >= labels + (1 if first is None else first):
            self._refuse(
                f"has no label for class {highest:g}, which the graph gives. "
                "Add it to the label file, or set first_class = 1 if the graph counts from 1."
            )

    def _is_from_tflite(self, boxes: Output, count: Output | None) -> bool:
        """TensorFlow 2's converter hides the operator's name. Its four outputs are floats, with a count at one end."""
        if any(name and name.startswith(_TFLITE) for name in (boxes.name, boxes.spec.node)):
            return True
        if count is None or len(self._outputs) != 4 or count.values.dtype.kind != "f":
            return False
        in_order = sorted(self._outputs, key=lambda each: each.name)
        return not boxes.is_named("boxes") and {in_order[0], in_order[-1]} == {boxes, count}

    def _scores_and_classes(
        self, boxes: Output, per_box: list[Output], is_counted: Array
    ) -> tuple[Output, Output | None]:
        wanted = "one value for each box"
        if self._detector.classes:
            classes = self._pick("classes", per_box, wanted)
            return self._pick("scores", [each for each in per_box if each is not classes], wanted), classes
        is_said = self._detector.scores or any(each.is_named("scores") for each in per_box)
        if len(per_box) == 2 and not is_said:
            return self._told_apart(boxes, per_box, is_counted)
        scores = self._pick("scores", per_box, wanted)
        rest = [each for each in per_box if each is not scores and _are_whole(each.values.reshape(-1)[is_counted])]
        return scores, self._pick("classes", rest, wanted) if rest else None

    def _told_apart(self, boxes: Output, pair: list[Output], is_counted: Array) -> tuple[Output, Output]:
        """Scores and classes with no names to go by."""
        first, second = sorted(pair, key=lambda each: each.name)
        for scores, classes in ((first, second), (second, first)):
            is_numbers = classes.is_named("classes") or classes.values.dtype.kind in "iu"
            are_whole = [_are_whole(each.values.reshape(-1)[is_counted]) for each in (scores, classes)]
            if (is_numbers and scores.values.dtype.kind == "f") or are_whole == [False, True]:
                return scores, classes
        if not self._is_from_tflite(boxes, self._count(boxes)):
            self._need("box_format")
            self._ask(f'scores = "{first.name}" or "{second.name}"')
        # TensorFlow 1 has boxes, classes, scores and count. TensorFlow 2 has them the other way round.
        return (second, first) if boxes.name < first.name else (first, second)

    def _possible_rows(self, output: Output) -> list[tuple[Column, ...]]:
        """The usual arrangements of a row that the output's values allow."""
        table = _as_table(output, channels_first=False)
        possible = []
        for columns in _ROWS:
            if len(columns) + 3 != table.shape[1]:
                continue
            parts = split_row(table, columns)
            are_numbered = all(_are_whole(parts[column]) for column in ("class", "picture") if column in parts)
            # Otherwise it may be a YOLO head for one class, whose score is always 1.
            has_classes = "class" in parts and (parts["class"] != 1).any()
            scores = parts["score"][parts["score"] != -1]
            if _are_shares(scores) and are_numbered and (has_classes or _are_corners(parts["box"])):
                possible.append((not _are_corners(parts["box"]), columns))
        # Boxes with their corners in order are likelier than any others.
        return [columns for is_odd, columns in possible if is_odd == min(possible)[0]]

    def _rows(self) -> None:
        output = self._pick("boxes", self._tables(), "rows shaped [batch, boxes, values] or [boxes, values]")
        possible = self._possible_rows(output)
        if _USUAL_ROW in possible or len(possible) == 1:
            self._default(columns=possible[0])
        elif _CAFFE_ROW in possible and len(output.shape) == 4:
            self._default(columns=_CAFFE_ROW)
        columns = self._detector.columns
        self._need("columns")
        if columns and len(columns) + 3 != output.shape[-1]:
            self._refuse(
                f'has columns for {len(columns) + 3} values ("box" is four), but a row has {output.shape[-1]}.'
            )
        parts = split_row(_as_table(output, channels_first=False), columns) if columns else {}
        if columns in (_USUAL_ROW, _CAFFE_ROW) and _are_corners(parts["box"]):
            self._default(box_format="xyxy")
        self._need("box_format")
        count = self._count(output)
        beside = [each for each in self._per_box(output) if each is not count and _are_whole(each.values)]
        if self._detector.classes or (beside and "class" not in parts):
            self._set(classes=self._pick("classes", beside, "one value for each box").name)
        self._set(boxes=output.name, count=count and count.name)
        self._default_for_list(output)
        is_counted = _counted(parts["box"], _lead(output)[-1], count) if parts else None
        if self._detector.classes:
            parts["class"] = self._pick("classes", beside, "classes").values.reshape(-1)
        self._first_class(parts["class"][is_counted] if "class" in parts else None)

    # Raw heads, with a box for each place in the picture.

    def _pair(self) -> None:
        layout = self._detector.layout
        widths = (lambda width: width == 4) if layout == "candidates" else (lambda width: width >= 4)
        candidates = self._with_partners(widths)
        if not self._detector.boxes:
            usual = _has_keypoints if layout == "mediapipe" else lambda width: width == 4
            candidates = self._with_partners(usual) or candidates
        boxes = self._pick("boxes", candidates, "boxes shaped [batch, boxes, 4], with scores for each")
        partners = [each for each in self._partners(boxes) if "anchor" not in each.name.lower()]
        scores = self._pick("scores", partners, "scores shaped [batch, boxes, classes]")
        channels_first = _lead(boxes) not in (scores.shape, scores.shape[:-1])
        self._set(boxes=boxes.name, scores=scores.name, channels_first=channels_first)
        is_single = scores.shape == _lead(boxes)
        table = scores.values.reshape(-1, 1) if is_single else _as_table(scores, channels_first=channels_first)

        is_api = "box_encodings" in boxes.name
        if layout == "mediapipe":
            self._default(
                anchors=self._mediapipe_anchors(),
                box_format="cxcywh",
                box_scales=(self._evidence.width, self._evidence.height) * 2,
                activation="sigmoid",
                threshold=0.5,
                suppression="weighted",
                max_overlap=0.3,
            )
        if is_api:
            self._default(box_format="cycxhw", background="first" if table.shape[1] > 1 else "none")
        self._scores(table)
        if layout == "candidates":
            self._need("box_format")
        else:
            self._encodings(_lead(boxes)[-1], is_api=is_api)

    def _scores(self, table: Array) -> None:
        width = table.shape[1]
        if not width:
            self._refuse_shapes("a score for each class of each box")
        if _are_shares(table):
            self._default(activation="none")
        elif width == 1:
            self._default(activation="sigmoid")
        self._need("activation")

        labels = self._evidence.label_counts
        # Most boxes are on no object, so a background that was trained is the best class of most.
        wins = np.bincount(table.argmax(axis=1), minlength=width) / max(len(table), 1)
        are_shared_out = len(table) > 0 and np.allclose(table.sum(axis=1), 1, atol=_SLACK)
        is_exclusive = self._detector.activation == "softmax" or are_shared_out
        if width == 1 or (labels == (width,) and not is_exclusive):
            self._default(background="none")
        elif is_exclusive and wins[-1] > 0.5:
            self._default(background="last")
        elif (is_exclusive and wins[0] > 0.5) or width - 1 in labels:
            self._default(background="first")
        elif self._detector.layout == "candidates" and self._detector.activation == "none" and not is_exclusive:
            self._default(background="none")
        self._need("background")
        background = self._detector.background
        if width == 1 and background != "none":
            self._refuse(f'has background = "{background}", but each box has only one score. Drop it.')
        self._default(first_class=int(background == "first"))
        self._set(class_count=width - (background != "none"))

    def _encodings(self, count: int, *, is_api: bool) -> None:
        own = [each for each in self._outputs if "anchor" in each.name.lower() and each.shape[-2:] == (count, 4)]
        self._default(anchors=own[0].name if own else None)
        given = self._detector.anchors
        if is_api or given is None or isinstance(given, SsdAnchors):
            self._default(box_scales=(10, 10, 5, 5))
        self._need("anchors")
        self._need("box_format", _ADVICE["encodings"])
        self._need("box_scales")
        self._refuse_missing()
        box_format = self._detector.box_format
        if box_format not in ("cxcywh", "cycxhw"):
            self._refuse(f"reads encodings of a centre and a size, so it needs {_ADVICE['encodings']}.")
        if len(self._detector.box_scales or ()) != 4:
            self._refuse(f"needs four {_ADVICE['box_scales']}.")
        if isinstance(given, SsdAnchors):
            boxes = anchors.ssd_anchors(given, self._evidence.height, self._evidence.width)
            if self._detector.layout == "mediapipe":
                boxes[:, 2:] = 1
            numbers = boxes.size
            self._set(anchored_size=(self._evidence.height, self._evidence.width))
        else:
            output = next((each for each in self._outputs if each.name == given), None)
            values = output.values.reshape(-1)[: 4 * count] if output else self._anchor_numbers()
            numbers = values.size
            boxes = anchors.as_anchors(values[: numbers // 4 * 4], box_format) if numbers >= 4 else values
        if numbers != 4 * count:
            self._refuse(
                f"has {numbers / 4:g} anchors of four numbers each, but the graph gives {count} boxes. "
                "Give the anchors that it was trained with."
            )
        self._set(anchor_boxes=anchors.encode(boxes), anchors=None)

    def _anchor_numbers(self) -> Array:
        given = self._detector.anchors
        if isinstance(given, SsdAnchors):
            self._refuse(f"has SSD's parameters as anchors, but YOLO needs {_ADVICE['sizes']}.")
        if isinstance(given, str):
            return self._evidence.read_anchors(given, self._detector.box_format)
        return np.array(given)

    def _is_channels_first(self, output: Output) -> bool:
        """There are more boxes than values for each, unless the samples are small, as made-up ones are."""
        rows, columns = output.shape[-2:]
        widths = {count + extra for count in self._evidence.label_counts for extra in (4, 5)}
        if (rows in widths) != (columns in widths):
            return rows in widths
        free = [size == FREE for size in (output.spec.shape or (FREE, FREE))[-2:]]
        cells = self._cells(_YOLO_STRIDES[0])
        are_boxes = [size in (cells, 3 * cells) for size in (rows, columns)] if all(free) else free
        if are_boxes[0] != are_boxes[1] and min(rows, columns) > 4:
            return are_boxes[1]
        return 4 < rows < columns or rows == columns == cells

    def _yolo(self) -> None:
        layout = self._detector.layout
        output = self._pick("boxes", self._tables(), "one output shaped like [batch, boxes, 5 + classes]")
        channels_first = self._is_channels_first(output)
        table = _as_table(output, channels_first=channels_first)
        first = 4 if layout == "yolov8" else 5
        # A head for masks ends in a weight for each of the masks in its other output.
        masks = [min(each.shape[1:]) for each in self._outputs if len(each.shape) == 4 and each is not output]
        self._set(boxes=output.name, channels_first=channels_first)
        self._yolo_classes(table[:, first:], sum(masks[:1]))
        if not _are_shares(table[:, 4 : first + self._detector.class_count]):
            self._need("activation", 'labels = "FILE" if other values follow the scores; or activation = "sigmoid"')
        if layout == "yolox":
            boxes = anchors.cell_anchors(_YOLO_STRIDES[0], self._evidence.height, self._evidence.width)
            self._set(anchor_boxes=anchors.encode(boxes), units="pixels")
            self._set(anchored_size=(self._evidence.height, self._evidence.width))
        elif _are_offsets(table[:, :4]) and not self._detector.box_format:
            self._refuse_shapes("YOLO's boxes with their grids and anchors applied, and these are only offsets")
        elif len(table) > _LONGEST_LIST and (table[:, 2:4] > table[:, :2]).all():
            # Sizes would not all be larger than their centres.
            self._need("box_format")
        self._default(box_format="cxcywh")

    def _yolo_classes(self, scores: Array, masks: int = 0) -> None:
        """`scores` may go on with values that are none, as of keypoints. Only labels tell where those start."""
        width = scores.shape[1]
        labels = self._evidence.label_counts
        count = width - masks if 0 < masks < width else width
        if labels and count not in labels and labels[0] < count and not _are_shares(scores[:, labels[0] :]):
            count = labels[0] if _are_shares(scores[:, : labels[0]]) else count
        if count < 1:
            self._refuse_shapes("a score for each class after each box")
        self._default(first_class=0)
        self._set(class_count=count)

    def _grid_outputs(self) -> list[Output]:
        found = [each for each in self._outputs if len(each.shape) in (4, 5) and each.values.size]
        found = [each for each in found if self._detector.boxes in (None, each.name)]
        return sorted(found, key=lambda each: -each.values.size)

    def _grids(self) -> None:
        layout = self._detector.layout
        grids = self._grid_outputs()
        if not grids:
            self._refuse_shapes("grids shaped like [batch, height, width, anchors * (5 + classes)]")
        self._need("anchors", _ADVICE["sizes"])
        self._refuse_missing()
        sizes = self._anchor_numbers()
        per_cell, spare = divmod(len(sizes), 2 * len(grids))
        if spare or not per_cell:
            self._refuse(f"has {len(sizes) / 2:g} anchors, which do not divide among its {len(grids)} grids.")
        channels_first = self._has_channels_first(grids, per_cell)
        axis = 1 if channels_first else 3
        if any(
            each.shape[axis] % per_cell or (len(each.shape) == 5 and each.shape[axis] != per_cell) for each in grids
        ):
            self._refuse(f"has {per_cell} anchors for each grid, which do not fit the outputs: {self._listing()}.")
        table = grid_of(grids[0].values[0], per_cell, channels_first=channels_first)
        table = table.reshape(-1, table.shape[-1])
        self._set(grids=tuple(each.name for each in grids), channels_first=channels_first, units="pixels")
        self._set(anchors=tuple(sizes.tolist()))
        self._yolo_classes(table[:, 5:])
        if _are_shares(table[:, 4:]) and not np.isnan(table).all():
            self._default(activation="none")
        self._default(activation="softmax" if layout == "yolov2" else "sigmoid")
        if layout == "yolov4":
            self._default(box_scales=_YOLOV4_REACH.get(len(grids)))
            self._need("box_scales", "box_scales, with Darknet's scale_x_y for each grid, the finest first")
        elif layout == "yolov5":
            self._default(box_scales=(2,) * len(grids))
        if len(self._detector.box_scales or grids) != len(grids):
            self._refuse(f"needs one of box_scales for each of its {len(grids)} grids.")

    def _has_channels_first(self, grids: Sequence[Output], per_cell: int) -> bool:
        shape = grids[0].shape
        if len(shape) == 5:
            return shape[1] == per_cell != shape[3]

        def is_grid(rows: int, columns: int) -> bool:
            """A whole stride, the same down and across, leads from the input's size to this."""
            height, width = self._evidence.height, self._evidence.width
            strides = (1 << power for power in range(8))
            return any((math.ceil(height / s), math.ceil(width / s)) == (rows, columns) for s in strides)

        return all(is_grid(*each.shape[2:]) for each in grids) and not all(is_grid(*each.shape[1:3]) for each in grids)


def _lead(boxes: Output) -> tuple[int, ...]:
    """The shape of one value for each box. Boxes for combined suppression have a spare axis before their values."""
    return boxes.shape[:2] if boxes.shape[2:] == (1, 4) else boxes.shape[:-1]


def _as_table(output: Output, *, channels_first: bool) -> Array:
    values = output.values.swapaxes(-1, -2) if channels_first else output.values
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1])


def _counted(values: Array, length: int, count: Output | None) -> Array:
    """For each box of all pictures' lists of this length, whether it is more than padding."""
    is_box = values.any(axis=1) & (values != -1).any(axis=1)
    if count is None:
        return np.asarray(is_box)
    return np.asarray(is_box & (np.arange(length) < count.values.reshape(-1, 1)).reshape(-1))


def _has_keypoints(width: int) -> bool:
    return width > 4 and width % 2 == 0


# NaN stands for a value that is not known, and speaks against nothing.
def _are_whole(values: Array) -> bool:
    return not (values % 1 > 0).any()


def _are_shares(values: Array) -> bool:
    return not ((values < -_SLACK) | (values > 1 + _SLACK)).any()


def _are_corners(values: Array) -> bool:
    """A few boxes that nothing is in may be inside out."""
    return bool(np.count_nonzero(values[:, 2:] < values[:, :2]) <= len(values) / 10)


def _are_offsets(values: Array) -> bool:
    """Differences from anchors are often below 0. A box's first two values seldom are, and its last two never."""
    below = np.count_nonzero(values.reshape(-1, 2, 2) < -_SLACK, axis=(0, 2))
    return bool(below[0] > values.size / 6 or below[1] > values.size / 100)
