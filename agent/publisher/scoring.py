"""Scores a model's answers against the truth, and tells whether they are worse than another's, or at chance.

What is measured follows from the shapes of the first output and the truth:

    one class for each sample     accuracy
    many for each, as in a mask   overlap: each sample's intersection over union, averaged over its classes
    anything else                 error: the mean absolute error

Every verdict needs evidence. With too few samples to tell, a model is not called worse, nor at chance.
"""

import math
from dataclasses import dataclass

import numpy as np

from model_contracts.errors import ContractError
from model_contracts.notes import Score
from model_contracts.significance import LEAST_ERROR_SHARE, Moments, p_above_zero, p_more_losses
from model_contracts.tensors import TensorSpec

_LEVEL = 0.05
# Rounding and quantising make every sample a little worse, which is beyond chance and yet no fall.
_LEAST_FALL = {"accuracy": 0.0, "overlap": 0.005, "error": LEAST_ERROR_SHARE}
_ROUNDING = 1e-5
# A sample with this many values is evidence by itself, if it loses this share of its score.
_LARGE_SAMPLE = 64
_LARGE_FALL = 0.2

# Skill is 0 at chance and 1 when all is right.
_LEAST_SKILL = 0.1
_WEAK_SKILL = 0.3
_GOOD_SKILL = 0.8
# Standard errors by which a model must beat chance.
_MARGIN = 2.0
_MANY_CLASSES = 8
_FEW_SAMPLES = 10


@dataclass(frozen=True)
class ScoredSamples:
    measure: str
    # Each sample's score. More is better, so an error is negative.
    rows: np.ndarray
    # Both are [samples, values]: class numbers, or a regression's values.
    answers: np.ndarray
    truth: np.ndarray
    # Of a yes-or-no output: the numbers before the threshold.
    strengths: np.ndarray | None = None

    @property
    def score(self) -> Score:
        return Score(self.measure, abs(float(self.rows.mean())), len(self.rows))


def score(output: np.ndarray, truth: np.ndarray, spec: TensorSpec) -> ScoredSamples:
    """Raises ContractError if the truth does not fit the output."""
    truth = np.atleast_1d(truth)
    output = np.atleast_1d(output)
    if (output.dtype == object) != (truth.dtype == object):
        raise ContractError("'truth' must be class numbers, not text, unless the output is text too.")
    if output.dtype == object and output.size == truth.size:
        _, numbers = np.unique(np.concatenate([output.ravel(), truth.ravel()]), return_inverse=True)
        return _classes(numbers[: output.size], numbers[output.size :].reshape(truth.shape))
    if output.size != truth.size:
        axis = _class_axis(output, truth)
        if not _are_whole(truth):
            raise _misfit(output, truth)
        return _classes(output.argmax(axis), truth, classes=output.shape[axis])
    if _is_one_hot(truth) and output.shape == truth.shape:
        return _classes(output.argmax(-1), truth.argmax(-1))
    is_picture_of_marks = (
        truth.ndim > 2 and truth.max() == 255 and np.isin(truth, (0, 255)).all() and output.max() < 128
    )
    if is_picture_of_marks:
        truth = truth // 255
    if spec.holds == "classes" or (output.dtype.kind != "f" and _are_whole(truth)):
        return _classes(output, truth)
    if np.isin(truth, (0, 1)).all():
        return _classes(output > _threshold(output, truth), truth, strengths=output.ravel().astype(float))
    return _regression(output, truth)


def _misfit(output: np.ndarray, truth: np.ndarray) -> ContractError:
    return ContractError(f"'truth' is {truth.dtype} {list(truth.shape)}, which does not fit {list(output.shape)}.")


def _class_axis(output: np.ndarray, truth: np.ndarray) -> int:
    wanted = np.squeeze(truth).shape
    for axis in (-1, 1)[: output.ndim]:
        if tuple(size for size in np.delete(output.shape, axis) if size != 1) == wanted:
            return axis
    if output.size == truth.size * output.shape[-1]:
        return -1
    raise _misfit(output, truth)


def _are_whole(values: np.ndarray) -> bool:
    return values.dtype.kind in "biu" or (values.dtype.kind == "f" and bool((values == values.round()).all()))


def _is_one_hot(truth: np.ndarray) -> bool:
    has_classes = truth.ndim > 1 and truth.shape[-1] > 1
    return has_classes and bool(np.isin(truth, (0, 1)).all() and (truth.sum(-1) == 1).all())


def _threshold(output: np.ndarray, truth: np.ndarray) -> float:
    """0.5 for probabilities. Other numbers may be logits, or a line that was fitted to 0 and 1."""
    if output.min() >= 0 and output.max() <= 1:
        return 0.5
    return max((0.0, 0.5), key=lambda threshold: int(np.sum((output.ravel() > threshold) == truth.ravel())))


def _classes(
    answers: np.ndarray, truth: np.ndarray, *, classes: int | None = None, strengths: np.ndarray | None = None
) -> ScoredSamples:
    truth = truth.reshape(len(truth), -1).astype(np.int64)
    answers = answers.reshape(truth.shape).astype(np.int64)
    if truth.shape[1] == 1:
        return ScoredSamples("accuracy", (answers == truth).ravel().astype(float), answers, truth, strengths)
    # Masks mark the pixels that do not count with a number that is no class, such as 255.
    if classes:
        truth = np.where(truth < classes, truth, -1)
    is_marks = strengths is not None or max(truth.max(), answers.max()) <= 1
    overlaps = [_overlap(got[want >= 0], want[want >= 0], is_marks) for got, want in zip(answers, truth, strict=True)]
    return ScoredSamples("overlap", np.array(overlaps), answers, truth, strengths)


def _overlap(got: np.ndarray, want: np.ndarray, is_marks: bool) -> float:
    """Where there is only a background and one class, the background does not count."""
    present = [each for each in np.union1d(got, want) if each or not is_marks]
    shares = [np.sum((got == each) & (want == each)) / np.sum((got == each) | (want == each)) for each in present]
    return float(np.mean(shares)) if shares else 1.0


def _regression(output: np.ndarray, truth: np.ndarray) -> ScoredSamples:
    truth = truth.reshape(len(truth), -1).astype(float)
    answers = output.reshape(truth.shape).astype(float)
    known = np.isfinite(truth).all(1)
    if not known.any():
        raise ContractError("'truth' has NaN or infinity for every sample.")
    return ScoredSamples("error", -np.abs(answers[known] - truth[known]).mean(1), answers[known], truth[known])


def is_better(new: ScoredSamples, old: ScoredSamples) -> bool:
    """By any amount that is more than rounding."""
    return bool(new.rows.mean() - old.rows.mean() > _ROUNDING * abs(old.rows.mean()))


def is_worse(new: ScoredSamples, old: ScoredSamples) -> bool:
    """Beyond chance, by a paired test on the same samples."""
    falls = old.rows - new.rows
    scale = max(old.score.value, _ROUNDING * float(np.abs(old.truth).mean())) if new.measure == "error" else 1
    least = _LEAST_FALL[new.measure] * scale
    if falls.mean() <= least or np.allclose(new.answers, old.answers, rtol=_ROUNDING, atol=0):
        return False
    if p_more_losses(int(np.sum(falls > 0)), int(np.sum(falls < 0))) < _LEVEL:
        return True
    if new.measure == "accuracy":
        return False
    if new.truth.shape[1] >= _LARGE_SAMPLE and (falls > _LARGE_FALL * scale).all():
        return True
    return p_above_zero(Moments.of(*falls.tolist())) < _LEVEL


def why_at_chance(scored: ScoredSamples) -> str | None:
    """A phrase that shows it, if the model has learned next to nothing."""
    return _regression_at_chance(scored) if scored.measure == "error" else _classes_at_chance(scored)


def _regression_at_chance(scored: ScoredSamples) -> str | None:
    """Chance is the best single answer. A model may have been trained for either kind of error, and must beat one."""
    truth = scored.truth
    guess_error = float(np.abs(truth - np.median(truth, 0)).mean())
    if len(truth) < _FEW_SAMPLES or not guess_error:
        return None
    squared_share = np.square(scored.answers - truth).mean() / truth.var(0).mean()
    if min(scored.score.value / guess_error, squared_share) < 1 - _LEAST_FALL["error"]:
        return None
    return f"its mean error is {scored.score.figure}, and always giving the truth's median would make {guess_error:.4g}"


def _classes_at_chance(scored: ScoredSamples) -> str | None:
    """Each class counts equally. So naming the commonest class every time is chance, however common that is."""
    counted = scored.truth >= 0
    answers = scored.answers[counted]
    classes, truth, sizes = np.unique(scored.truth[counted], return_inverse=True, return_counts=True)
    if len(classes) < 2 or (scored.strengths is not None and _ranks_well(scored.strengths, truth)):
        return None
    # For each true class, the share of it that was given each class.
    place = np.searchsorted(classes, answers).clip(max=len(classes) - 1)
    is_known = classes[place] == answers
    confusion = np.zeros((len(classes), len(classes)))
    np.add.at(confusion, (truth[is_known], place[is_known]), 1)
    confusion /= sizes[:, None]

    balanced = float(np.diag(confusion).mean())
    # Never 0, since a model may give only classes that the samples lack.
    chance = max(float(confusion.mean()), 1 / len(np.union1d(classes, answers)))
    skill = (balanced - chance) / (1 - chance)
    # The standard error of `skill`, for a model that guesses.
    noise = math.sqrt(chance / (1 - chance) * float(np.sum(1 / sizes))) / len(classes)
    is_one_class = len(np.unique(answers)) == 1 and len(answers) >= _FEW_SAMPLES
    could_be_good = skill + _MARGIN * noise >= _GOOD_SKILL or len(answers) < _FEW_SAMPLES
    if could_be_good and not is_one_class:
        return None
    beats_guessing = skill > max(_MARGIN * noise, min(_LEAST_SKILL, 2 * chance))
    if beats_guessing and not (skill < _WEAK_SKILL and _is_lucky_numbering(confusion)):
        return None
    if is_one_class:
        return f"it gives class {answers[0]} every time"
    return f"it gets {balanced:.0%} of a class right on average, and guessing would get {chance:.0%}"


def _is_lucky_numbering(confusion: np.ndarray) -> bool:
    """An untrained network gives like samples one class, and may hit the right one for a whole class by luck.

    So it is compared with itself under other numberings of its classes, by Hoeffding's variance of a permuted trace.
    """
    count = len(confusion)
    if count < _MANY_CLASSES:
        return False
    centred = confusion - confusion.mean(0) - confusion.mean(1)[:, None] + confusion.mean()
    spread = math.sqrt(float(np.square(centred).sum()) / (count - 1))
    # No model can reach more than the root of one less than the count.
    return bool(np.trace(centred) < min(0.8 * math.sqrt(count - 1), 2 * _MARGIN) * spread)


def _ranks_well(strengths: np.ndarray, truth: np.ndarray) -> bool:
    """A sound model of a rare event may never pass 0.5, and an anomaly score has a threshold of its own."""
    positives = strengths[truth == 1]
    negatives = np.sort(strengths[truth == 0])
    beaten = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    area = float(beaten.mean()) / 2 / len(negatives)
    noise = math.sqrt((len(truth) + 1) / (12 * len(positives) * len(negatives)))
    is_calibrated = np.square(strengths - truth).mean() < (1 - _LEAST_FALL["error"]) * truth.var()
    return area > 0.5 + _MARGIN * noise and (is_calibrated or area > 0.9)
