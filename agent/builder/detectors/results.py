"""Settles the detectors of a build's views, with the release's files and the graph's answers to the samples."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from agent.builder.detectors import anchors, layouts
from agent.builder.detectors.layouts import Array, Evidence, Output
from model_contracts.build import Build, load_arrays
from model_contracts.detections import BoxFormat, Detector
from model_contracts.errors import ContractError
from model_contracts.labels import LabelFile
from model_contracts.sequences import step_of
from model_contracts.state import as_called
from model_contracts.tensors import FREE, STRING, ImageSpec, TensorSpec, layout_of
from model_contracts.text import decode_text
from model_contracts.views import Result, View

# What label files call class 0 when that is no class. A numbered file that starts at 1 has nothing there.
_BACKGROUND = re.compile(r"[\W_]*(background|back_ground|bg|unlabell?ed|n/a|none)?[\W_]*", re.IGNORECASE)


def with_detectors(views: Sequence[View], graph: Build, root: Path, cases: Path) -> tuple[tuple[View, ...], Build]:
    """The views with their detectors settled, and the graph's build with their labels among its own."""
    labels = dict(graph.labels)
    settled = []
    warnings = list(graph.warnings)
    for view in views:
        results = []
        for result in view.results:
            if result.detector:
                detector, by_class = _settle(view, result, graph, root, cases)
                result = replace(result, detector=detector)
                warnings += _takes_no_pictures(view)
                if by_class:
                    labels[view.labels_key(result)] = by_class
            results.append(result)
        settled.append(replace(view, results=tuple(results)))
    return tuple(settled), replace(graph, labels=labels, warnings=tuple(dict.fromkeys(warnings)))


def _takes_no_pictures(view: View) -> list[str]:
    given = view.picture_input
    if given is None or given.image or given.dtype == STRING:
        return []
    return [
        f"The detector takes only arrays, since nothing says how pixels are scaled for input {given.name!r}. For it to "
        'take pictures, set `image` for that input in model.toml. YOLO\'s is { fit = "letterbox", range = [0, 1] }.'
    ]


def _settle(view: View, result: Result, graph: Build, root: Path, cases: Path) -> tuple[Detector, list[str]]:
    given = result.detector
    assert given is not None
    title = f"result {result.name!r}"
    if view.picture_input is None:
        raise ContractError(f"model.toml: {title} gives boxes in a picture, but no input is one. Set `image` for it.")
    labels = _read_labels(given, view, graph, root)
    evidence = _evidence(view, graph, root, cases, labels)
    named = {given.boxes, given.scores, given.classes, given.count} - {None}
    if view.postprocess and not named <= {each.name for each in evidence.outputs}:
        detector = layouts.settle_hooks(title, given)
    else:
        detector = layouts.settle(title, given, evidence)
    return detector, _by_class(title, labels, detector)


def _read_labels(detector: Detector, view: View, graph: Build, root: Path) -> list[str]:
    """As the file has them, with "" for a number that it skips."""
    if detector.labels:
        file = LabelFile(decode_text((root / detector.labels).read_bytes(), detector.labels), detector.labels)
        return file.by_number() if file.is_numbered else file.lines
    if view.of != graph.signatures[0].name or len(graph.labels) != 1:
        return []
    # Those of the graph's one labelled output, such as a file's metadata gives. There a gap is named by its number.
    ((output, labels),) = graph.labels.items()
    if any(result.of == output for result in view.results):
        return []
    starts_with_gap = labels[0] == "0" and not all(label.isdigit() for label in labels)
    return ["", *labels[1:]] if starts_with_gap else labels


def _has_background(labels: Sequence[str]) -> bool:
    return len(labels) > 1 and bool(_BACKGROUND.fullmatch(labels[0]))


def _by_class(title: str, labels: list[str], detector: Detector) -> list[str]:
    """A label for each number that the graph gives. Files count from 0 or 1, whatever the graph does."""
    count = detector.class_count
    if labels and detector.first_class is not None:
        has_spare = len(labels) == count + 1 and detector.background in ("first", "last")
        if has_spare and detector.background == "last" and not _has_background(labels):
            labels = labels[:-1]
        elif has_spare or (_has_background(labels) and not (len(labels) == count and labels[0])):
            labels = labels[1:]
        # A file that leaves classes out may leave out the last ones too.
        if count and (len(labels) > count or (len(labels) < count and all(labels))):
            raise ContractError(
                f"model.toml: {title} has {len(labels)} labels, but the graph scores {count} classes in layout "
                f"{detector.layout!r}. Write one label for each, or correct the layout."
            )
        labels = [""] * detector.first_class + labels
    return [label or str(number) for number, label in enumerate(labels)]


def _evidence(view: View, graph: Build, root: Path, cases: Path, labels: list[str]) -> Evidence:
    signature = next(each for each in graph.signatures if each.name == view.of)
    samples = [case.samples for case in graph.cases if case.samples.signature == view.of and not case.stress]
    # The team's own samples may have answers for only some outputs.
    fullest = max(samples, key=lambda each: len(each.outputs))
    answers = load_arrays(cases, fullest.outputs)
    shapes = {tensor.name: tensor.shape for tensor in fullest.inputs}
    if signature.state:
        # Its samples are a sequence, and a detector reads one step at a time.
        answers = step_of(answers, -1)
        shapes = {name: shape[1:] for name, shape in shapes.items()}
    pictures, height, width = _size_of_pictures(as_called(signature).inputs, shapes)
    outputs = [
        Output(spec, answers[spec.name] if spec.name in answers else _unknown(spec, pictures))
        for spec in signature.outputs
        if spec.dtype not in (STRING, "bool") and all(spec.name != state.output for state in signature.state)
    ]
    counts = [len(labels) - 1] if _has_background(labels) else []
    counts += [len(labels)] if labels and labels[0] else []
    return Evidence(outputs, pictures, height, width, tuple(counts), partial(_read_anchors, root))


def _read_anchors(root: Path, name: str, box_format: BoxFormat | None) -> Array:
    return anchors.read_numbers(root / name, name, box_format)


def _size_of_pictures(inputs: Sequence[TensorSpec], shapes: dict[str, tuple[int, ...]]) -> tuple[int, int, int]:
    """The number, height and width of those in the samples. A graph that decodes files keeps their size to itself."""
    spec = max(inputs, key=lambda each: (each.image is not None, len(shapes[each.name])))
    shape = shapes[spec.name]
    if spec.image is None and len(shape) < 3:
        return (*shape, 1)[0], 1, 1
    layout = layout_of(replace(spec, shape=shape, image=spec.image if len(shape) < 3 else ImageSpec()))
    return layout.rows, layout.height, layout.width


def _unknown(spec: TensorSpec, pictures: int) -> Array:
    """In the place of an answer that was not recorded, as a random graph's is not."""
    shape = [size if size != FREE else 0 if axis else pictures for axis, size in enumerate(spec.shape or ())]
    return np.full(shape, np.nan, np.float32)
