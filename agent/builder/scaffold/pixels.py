"""Suggests what pixels of 0..255 should map to for an input that takes pictures.

A wrong range raises no error: a model that divides by 255 itself, and is given 0..1, sees black. So the graph counts
first, then the samples, and then the source. If the graph could not be looked into, 0..1 is never suggested.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from agent.builder.blobs import Array
from agent.builder.scaffold.template import TensorTable
from model_contracts.tensors import TensorSpec

Range = tuple[int, int]

RAW = (0, 255)
_IN_SOURCE: dict[Range, re.Pattern[str]] = {
    (-1, 1): re.compile(r"/ *12(7\.5|8)\b|/ *255\b[.0]*\)? *(- *0?\.5 *\) *\* *2|\* *2[.0]*\)? *- *1)"),
    (0, 1): re.compile(r"/=? *\(?(float\()?255\b(?![.0]*\)* *[-*] *[\d.])|input_data\.read_data_sets"),
}
_OTHER_SCALING = re.compile(
    r"preprocess_input|[-/]=? *[\w.]*(mean|std)|255\b[.0]*\)* *- *0?\.5 *$|featurewise", re.I | re.M
)


@dataclass
class Scaling:
    """What a graph does to pixels before its first layer."""

    # False if that could not be seen.
    known: bool = False
    # What it then expects. None if it leaves them as they are.
    expects: Range | None = None


def is_picture(spec: TensorSpec) -> bool:
    shape = spec.shape or ()
    if len(shape) != 4 or not (spec.dtype == "uint8" or "float" in (spec.dtype or "")):
        return False
    return shape[-1] in (1, 3, 4) or (shape[1] in (1, 3) and shape[2] == shape[3])


def suggest_image(end: TensorTable, scaling: Scaling, sample: Array | None, root: Path) -> None:
    span = None if sample is None else _range_of(sample)
    if end.spec.dtype == "uint8":
        end.set("image", True)
    elif scaling.expects == RAW:
        end.set("image", {"range": RAW}, "the model scales pixels itself, so it is given them as they are")
    elif scaling.expects:
        end.set("image", {"range": scaling.expects}, "what pixels of 0..255 map to, judging by the model's first steps")
    elif span and (scaling.known or span != (0, 1)):
        end.set("image", {"range": span}, "what pixels of 0..255 map to, judging by the samples")
    elif scaling.known and (sample is None or sample.dtype == np.uint8) and (stated := _range_in_source(root)):
        end.set("image", {"range": stated[0]}, f"what pixels of 0..255 map to, judging by {stated[1]}")
    else:
        end.notes += [
            "CONFIRM: the folder does not show how training scaled pixels. To accept PNG and JPEG too, write what",
            "0 and 255 map to, and remove the next line's '#'.",
            "image = { range = [LOW, HIGH] }",
        ]


def _range_of(array: Array) -> Range | None:
    if array.dtype.kind != "f" or not array.size:
        return None
    low, high = array.min(), array.max()
    if low >= 0 and high <= 255:
        return (0, 1) if high <= 1 else RAW if high > 16 else None
    return (-1, 1) if low >= -1 and high <= 1 else None


def _range_in_source(root: Path) -> tuple[Range, str] | None:
    """With the file that says so, if the source scales pixels in just one of the usual ways."""
    texts = {path: re.sub("#.*", "", path.read_text("utf-8", errors="replace")) for path in sorted(root.rglob("*.py"))}
    found = {
        span: path.relative_to(root).as_posix()
        for path, text in texts.items()
        for span, pattern in _IN_SOURCE.items()
        if pattern.search(text)
    }
    is_plain = len(found) == 1 and not any(map(_OTHER_SCALING.search, texts.values()))
    return next(iter(found.items())) if is_plain else None
