"""Reads what Ultralytics notes in its exports: the names of the classes, the task, and the size of a picture.

An .onnx file has the notes as properties, each a Python literal. A .tflite file has them in a zip archive at its end,
as JSON or as one such literal. They only describe the model, so notes that cannot be read are left out.
"""

import ast
import contextlib
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from agent.builder.ready.model import OwnLabels, ReadyModel
from model_contracts.tensors import FREE, ImageSpec, TensorSpec

_FILES = ("metadata.json", "temp_meta.txt", "meta.txt")
_MOST_BYTES = 4 << 20
_GRAY = 114


def archived_notes(data: bytes) -> dict[str, Any]:
    """Those of a .tflite file."""
    with contextlib.suppress(zipfile.BadZipFile, zlib.error, ValueError), zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in set(_FILES).intersection(archive.namelist()):
            with archive.open(name) as member:
                notes = _parsed(member.read(_MOST_BYTES).decode())
            if isinstance(notes, dict):
                return notes
    return {}


def apply(notes: Mapping[str, Any], described: ReadyModel) -> None:
    default = described.signatures[0]
    inputs, outputs = default.signature.inputs, default.signature.outputs
    names = _parsed(notes.get("names"))
    if "stride" not in notes or not isinstance(names, dict | list) or len(inputs) != 1:
        return
    labels = OwnLabels("names.json", json.dumps(names, default=str).encode())
    has_boxes = any(len(spec.shape or ()) == 3 for spec in outputs)
    # YOLOv5 notes no task, and its classifiers are normalised in another way.
    task = notes.get("task", "detect" if has_boxes else None)
    if task in ("detect", "segment", "pose"):
        described.box_labels = labels
    elif not has_boxes:
        described.labels[outputs[0].name] = labels
    described.gives_only_boxes = task == "detect"
    described.has_rotated_boxes = task == "obb"
    if task and inputs[0].dtype == "float32" and len(inputs[0].shape or ()) == 4:
        image = _image(task, notes, inputs[0])
        default.signature = replace(default.signature, inputs=(replace(inputs[0], image=image),))


def _image(task: str, notes: Mapping[str, Any], spec: TensorSpec) -> ImageSpec:
    size = None
    match _parsed(notes.get("imgsz")):
        case [int(height), int(width)] if FREE in (spec.shape or ())[1:]:
            size = height, width
    if task == "classify":
        return ImageSpec(range=(0, 1), size=size, fit="crop")
    if "detr" in str(notes.get("description")).lower():
        return ImageSpec(range=(0, 1), size=size, resize="tf2-bilinear")
    # OpenCV's bilinear resizing is TensorFlow 2's.
    return ImageSpec(range=(0, 1), size=size, resize="tf2-bilinear", fit="letterbox", fill=_GRAY)


def _parsed(note: object) -> object:
    if not isinstance(note, str):
        return note
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError):
            return parse(note)
    return None
