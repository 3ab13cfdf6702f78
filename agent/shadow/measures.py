"""Whether two versions' answers agree, row by row, and how sure an answer is. Only child processes import this.

Two good versions never give equal numbers, so each output is compared by what a caller would take from it: the top
label of class scores, the overlap of masks or boxes, or the distance between any other values. Where model.toml does
not say which, `choose` guesses from the output's name and from the live version's answers, never from the new one's.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from agent.media.boxes import Found, overlaps
from agent.shadow.plans import Comparison, ComparisonPlan, OutputComparison, OutputRule
from model_contracts.acceptance import is_finite
from model_contracts.detections import NO_CLASS, DetectionNames
from model_contracts.predictions import spread
from model_contracts.shadow import Measure
from model_contracts.tensors import Tensor

if TYPE_CHECKING:
    from model_contracts.tensors import Array

MIN_OVERLAP = 0.5
MAX_DISTANCE = 0.25
# Of the boxes that either version finds in a picture, weighed by their scores. Losing one of three falls short.
MIN_MATCHED = 0.7
_MAX_ROWS = 256
_MAX_BOXES = 1000
# Added to both sides of an overlap, so that a speck on an empty mask is no disagreement.
_SPECK = 0.001
_OF_KIND: dict[str, Measure] = {
    "classes": "label", "indices": "label", "scores": "ignore",
    "threshold": "overlap", "argmax": "overlap", "png": "overlap", "picture": "distance",
}  # fmt: skip
_CLASS_WORDS = re.compile("logit|prob(?![el])|softmax|sigmoid|class|label|mask|seg", re.IGNORECASE)


def compare(
    plan: ComparisonPlan, inputs: Mapping[str, Tensor], live: Mapping[str, Tensor], new: Mapping[str, Tensor]
) -> Comparison:
    """An output that `new` lacks disagrees."""
    given = {name: tensor.to_array() for name, tensor in inputs.items()}
    old = {rule.terms.name: live[rule.terms.name].to_array() for rule in plan.rules}
    count = count_rows(given, old) if plan.batched else None
    rows = [] if count is None else spread(count, _MAX_ROWS)

    outputs = {}
    for rule in plan.rules:
        name = rule.terms.name
        answer = new[name].to_array() if name in new else None
        if rule.detections and rule.measure == "overlap":
            outputs[name] = _compare_detections(rule, rule.detections, live, new, None if count is None else rows)
        elif _has_rows(old[name], count):
            new_rows = _take(answer, rows) if answer is not None and _has_rows(answer, count) else []
            outputs[name] = _compare_output(rule, _take(old[name], rows), new_rows)
        else:
            outputs[name] = _compare_output(rule, [old[name]], [] if answer is None else [answer])
            if count is not None:
                # It is of the whole request, and so stands for each row.
                outputs[name].agrees *= len(rows)
    keys = [key_of(given, count, row) for row in ([0] if count is None else rows)]
    return Comparison(rows, keys, outputs)


def _has_rows(array: Array, count: int | None) -> bool:
    return array.shape[:1] == (count,)


def _take(array: Array, rows: list[int]) -> list[Array]:
    return [array[row, ...] for row in rows]


def _row_or_whole(array: Array, count: int | None, row: int) -> Array:
    return array[row, ...] if _has_rows(array, count) else array


def count_rows(inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> int | None:
    """None unless an output has a row for each of an input's."""
    sizes = {len(array) for array in inputs.values() if array.ndim}
    return next((len(array) for array in outputs.values() if array.ndim and len(array) in sizes), None)


def key_of(inputs: Mapping[str, Array], count: int | None, row: int) -> bytes:
    key = hashlib.blake2b(digest_size=8)
    for _, array in sorted(inputs.items()):
        key.update(Tensor.from_array(_row_or_whole(array, count, row)).data)
    return key.digest()


def _compare_output(rule: OutputRule, old: list[Array], new: list[Array]) -> OutputComparison:
    finite = [row for row in old if is_finite(row)]
    measure = rule.measure or (choose(rule, finite) if finite else "distance")
    if measure == "ignore":
        return OutputComparison(measure, [None] * len(old))
    scale = 0.0
    if measure == "distance" and finite and finite[0].dtype != object:
        scale = float(np.median([_size(row) for row in finite]))
    agrees: list[bool | None] = []
    for place, row in enumerate(old):
        if is_finite(row):
            agrees.append(place < len(new) and _agree(rule, measure, row, new[place], rule.scale or scale))
        else:
            agrees.append(None)
    return OutputComparison(measure, agrees, scale)


def _compare_detections(
    rule: OutputRule,
    names: DetectionNames,
    live: Mapping[str, Tensor],
    new: Mapping[str, Tensor],
    rows: list[int] | None,
) -> OutputComparison:
    """Most of a camera's pictures may be empty. If those counted as agreeing, a version that is blind would pass."""
    places = [0] if rows is None else rows
    if any(name not in new or new[name].shape[:1] != live[name].shape[:1] for name in names):
        return OutputComparison("overlap", [False] * len(places))
    before, after = ({name: answer[name].to_array() for name in names[:3]} for answer in (live, new))
    shares = [_share_matched(rule, _found(names, before, row), _found(names, after, row)) for row in places]
    agrees = [None if share is None else share >= MIN_MATCHED for share in shares]
    return OutputComparison("overlap", agrees, answered=True)


def _found(names: DetectionNames, outputs: Mapping[str, Array], row: int) -> Found:
    padded = Found(outputs[names.boxes][row], outputs[names.scores][row], outputs[names.classes][row])
    return padded.take(padded.classes != NO_CLASS).take(slice(_MAX_BOXES))


def _share_matched(rule: OutputRule, old: Found, new: Found) -> float | None:
    """Each box, the best first, pairs with the free box of its class that it overlaps most. None if there are none."""
    least_overlap = MIN_OVERLAP if rule.terms.min_overlap is None else rule.terms.min_overlap
    is_free = np.ones(len(new.scores), bool)
    # Pairs weigh as much as their better box.
    paired = []
    alone = []
    for box, score, number in zip(*old, strict=True):
        fits = np.where(is_free & (new.classes == number), overlaps(box, new.boxes), -1)
        if fits.max(initial=-1) >= least_overlap:
            is_free[fits.argmax()] = False
            paired.append(max(score, new.scores[fits.argmax()]))
        else:
            alone.append(score)
    alone += list(new.scores[is_free])
    matched, missed = (sum(score for score in each if score >= rule.least_score) for each in (paired, alone))
    return float(matched / (matched + missed)) if matched or missed else None


def choose(rule: OutputRule, rows: list[Array]) -> Measure:
    """From what model.toml says of an output, its name, and the live version's answers."""
    if rule.kind in _OF_KIND:
        return _OF_KIND[rule.kind]
    row = _channels_last(rule, rows[0])
    name = rule.terms.name
    classes: Measure = "overlap" if sum(size > 1 for size in row.shape) > 1 else "label"
    if row.dtype == object or (rule.holds == "classes" and row.ndim < 2):
        return "label"
    if not row.size:
        return "distance"
    if rule.labelled or (_CLASS_WORDS.search(name) and not _is_quantity(name, rows)):
        return classes
    if row.dtype.kind != "f":
        is_picture = row.dtype == np.uint8 and row.shape[2:] in ((3,), (4,))
        return "distance" if is_picture else classes
    if classes == "overlap" and row.shape[2:] in ((), (1,)) and all(map(_is_nearly_binary, rows)):
        return classes
    has_choices = row.ndim > 0 and row.shape[-1] > 1
    shares = has_choices and all(_are_shares(_channels_last(rule, each)) for each in rows)
    return classes if shares or (has_choices and "score" in name.lower()) else "distance"


def _is_quantity(name: str, rows: list[Array]) -> bool:
    """Such as "segment_length". Read as yes or no, any two of its values would agree."""
    if rows[0].size > 1 or rows[0].dtype.kind != "f" or "logit" in name.lower():
        return False
    values = np.concatenate([row.reshape(-1) for row in rows])
    return bool(values.max() > 1.001) and not _are_class_numbers(values)


def _are_shares(scores: Array) -> bool:
    return bool((scores >= 0).all() and (np.abs(scores.sum(-1, dtype=np.float64) - 1) < 0.01).all())


def _is_nearly_binary(values: Array) -> bool:
    return bool(0 <= values.min() <= values.max() <= 1 and np.mean(np.abs(values - 0.5) > 0.4) > 0.8)


def _are_class_numbers(values: Array) -> bool:
    """Some graphs give them as floats."""
    return bool(values.min() >= 0 and values.max() > 1 and (values == values.round()).all())


def _channels_last(rule: OutputRule, row: Array) -> Array:
    return np.moveaxis(row, 0, -1) if rule.channels_first and row.ndim == 3 else row


def _agree(rule: OutputRule, measure: Measure, old: Array, new: Array, scale: float) -> bool:
    if rule.kind in ("png", "picture"):
        old = _pixels(old)
        new = _pixels(new)
    if old.shape != new.shape or not is_finite(new):
        return False
    if rule.kind in ("classes", "indices"):
        old = old.reshape(-1)[:1]
        new = new.reshape(-1)[:1]
    if old.dtype == object or not old.size:
        return np.array_equal(old, new)
    if measure == "distance":
        return _is_near(rule, old, new, scale)
    may_be_numbers = rule.kind == "tensor" and old.dtype.kind == "f" and (old.size == 1 or not rule.labelled)
    if may_be_numbers and rule.holds is None and _are_class_numbers(np.stack([old, new])):
        old = old.astype(np.int64)
        new = new.astype(np.int64)
    before = _classes(rule, old)
    after = _classes(rule, new)
    if measure == "label" or before.shape != after.shape:
        return np.array_equal(before, after)
    either = (before != 0) | (after != 0)
    speck = _SPECK * before.size
    overlap = (np.count_nonzero(either & (before == after)) + speck) / (np.count_nonzero(either) + speck)
    return bool(overlap >= (MIN_OVERLAP if rule.terms.min_overlap is None else rule.terms.min_overlap))


def _is_near(rule: OutputRule, old: Array, new: Array, scale: float) -> bool:
    gap = new.astype(np.float64) - old
    limit = rule.terms.max_distance
    tolerance = rule.terms.tolerance
    if tolerance is not None and np.abs(gap).max() <= tolerance:
        return True
    if tolerance is not None and limit is None:
        return False
    return _size(gap) <= (MAX_DISTANCE if limit is None else limit) * max(_size(old), scale)


def _size(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64)))) if values.size else 0.0


def _classes(rule: OutputRule, row: Array) -> Array:
    """A class number for each place, with 0 for the background."""
    if rule.kind == "png":
        colour_numbers = row.astype(np.int32) @ [1 << 16, 1 << 8, 1] + 1
        return np.where((row == rule.background).all(-1), 0, colour_numbers)
    is_quantized = rule.holds == "scores" and row.dtype in (np.uint8, np.int8)
    if rule.holds == "classes" or (row.dtype.kind != "f" and not is_quantized):
        return row
    row = _channels_last(rule, row)
    if row.ndim and row.shape[-1] > 1 and not _is_plane(rule, row):
        return np.asarray(row.argmax(-1))
    return np.asarray(row > (0 if _are_logits(rule, row) else 0.5))


def _is_plane(rule: OutputRule, row: Array) -> bool:
    """Two axes are a mask's height and width, unless the last is known to hold classes."""
    return row.ndim == 2 and len(row) > 1 and not (rule.labelled or _are_shares(row))


def _are_logits(rule: OutputRule, values: Array) -> bool:
    return "logit" in rule.terms.name.lower() or bool(values.min() < -1e-3 or values.max() > 1.001)


def _pixels(file: Array) -> Array:
    import imageio.v3 as iio

    return iio.imread(file.reshape(-1)[0], plugin="pillow", extension=".png", mode="RGB")


def unsure_rows(
    rules: list[OutputRule], outputs: Mapping[str, Array], count: int | None, below: float
) -> list[tuple[int, float]]:
    """Each with its confidence, by the first output that has one; the least sure first."""
    found = []
    for row in [0] if count is None else spread(count, _MAX_ROWS):
        confidences = (confidence(rule, _row_or_whole(outputs[_scores_name(rule)], count, row)) for rule in rules)
        first = next((each for each in confidences if each is not None), 1)
        if first < below:
            found.append((row, first))
    return sorted(found, key=lambda each: each[1])


def _scores_name(rule: OutputRule) -> str:
    return rule.detections.scores if rule.detections else rule.terms.name


def confidence(rule: OutputRule, row: Array) -> float | None:
    """The probability of the top label; or its mean over the boxes, or where a mask is not plainly background."""
    if rule.kind == "detections":
        counted = row[row >= rule.least_score] if rule.detections else ()
        return float(np.mean(counted)) if len(counted) else None
    if row.dtype.kind != "f" or not row.size or not is_finite(row):
        return None
    if rule.kind == "scores":
        return float(row.max()) if 0 <= row.min() <= row.max() <= 1 and row.sum() < 1.01 else None
    are_numbers = rule.holds == "classes" if rule.holds else _are_class_numbers(row)
    if are_numbers or choose(rule, [row]) not in ("label", "overlap"):
        return None
    scores = np.atleast_1d(_channels_last(rule, row)).astype(np.float64)
    if scores.shape[-1] == 1 or _is_plane(rule, scores):
        chance = (1 + np.tanh(scores / 2)) / 2 if _are_logits(rule, scores) else scores
        scores = np.stack([1 - chance, chance], -1)
    elif _are_logits(rule, scores):
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        scores /= scores.sum(-1, keepdims=True)
    places = scores.reshape(-1, scores.shape[-1])
    doubted = places[places[:, 0] < 0.9]
    return float((doubted if len(doubted) else places).max(-1).mean())
