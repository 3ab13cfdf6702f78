"""The verdicts on a model's answers: worse than another's, or no better than chance."""

import numpy as np
import pytest

from agent.publisher import scoring
from model_contracts.errors import ContractError
from model_contracts.tensors import TensorSpec
from tests.support.processes import REPO

SPEC = TensorSpec("y", "float32")


def score(output, truth, spec=SPEC):
    return scoring.score(np.asarray(output), np.asarray(truth), spec)


def guesses(generator, truth, accuracy, classes=10):
    """Scores of a classifier that is right so often."""
    wrong = (truth + generator.integers(1, classes, truth.shape)) % classes
    return np.eye(classes, dtype="f")[np.where(generator.random(truth.shape) < accuracy, truth, wrong)]


@pytest.mark.parametrize(
    ("output", "truth", "measure", "value"),
    [
        ([[0.1, 0.9], [0.8, 0.2]], [1, 1], "accuracy", 0.5),
        ([[0.1, 0.9], [0.8, 0.2]], [[1.0], [0.0]], "accuracy", 1),
        ([[0.1, 0.9], [0.8, 0.2]], [[0, 1], [1, 0]], "accuracy", 1),
        ([[0.6], [0.4]], [True, False], "accuracy", 1),
        ([[0.3], [-2.0]], [1, 0], "accuracy", 1),
        ([[1.1], [0.2]], [1, 0], "accuracy", 1),
        ([7, 3], [7, 4], "accuracy", 0.5),
        (np.array([b"cat", b"dog"], object), np.array([b"cat", b"cat"], object), "accuracy", 0.5),
        ([[2.5], [4.0]], [2, 5], "error", 0.75),
        ([[2.5], [4.0]], [2, np.nan], "error", 0.5),
        ([[0.5, 1.0], [1.0, 3.0]], [[0.5, 2.0], [1.0, 2.0]], "error", 0.5),
        ([[[0.9, 0.9], [0.1, 0.1]]], [[[1, 0], [0, 0]]], "overlap", 0.5),
        ([[[0.9, 0.9], [0.1, 0.1]]], [[[255, 0], [0, 0]]], "overlap", 0.5),
        ([[0.9, 0.8, 0.1], [0.1, 0.1, 0.1]], [[1, 1, 0], [0, 0, 0]], "overlap", 1),
        (np.eye(3)[[[[0, 1], [2, 2]]]], [[[0, 1], [2, 255]]], "overlap", 1),
        (np.eye(3)[[[[0, 1], [2, 2]]]].transpose(0, 3, 1, 2), [[[0, 1], [2, 2]]], "overlap", 1),
    ],
)
def test_the_measure_follows_from_the_output_and_the_truth(output, truth, measure, value):
    found = score(output, truth).score
    assert (found.measure, found.value) == (measure, pytest.approx(value))


@pytest.mark.parametrize("truth", [[1, 2, 3], [0.5, 0.25], np.array([b"a", b"b"], object)])
def test_truth_that_does_not_fit_is_explained(truth):
    with pytest.raises(ContractError, match="'truth'"):
        score(np.ones((2, 4)), truth)


def test_a_real_fall_is_caught_and_luck_seldom_is():
    generator = np.random.default_rng(0)
    truth = np.arange(200) % 10

    def refusals(new, old):
        pairs = ([score(guesses(generator, truth, each), truth) for each in (new, old)] for _ in range(300))
        return np.mean([scoring.is_worse(*pair) for pair in pairs])

    assert refusals(0.9, 0.9) < 0.05
    assert refusals(0.8, 0.95) > 0.95
    assert refusals(0.95, 0.8) == 0


def test_pairing_shows_a_fall_that_two_shares_would_hide():
    truth = np.arange(200) % 10
    old = guesses(np.random.default_rng(0), truth, 0.7)
    new = old.copy()
    new[np.flatnonzero(old.argmax(1) == truth)[:6]] *= -1
    assert scoring.is_worse(score(new, truth), score(old, truth))


@pytest.mark.parametrize("rows", [6, 100])
def test_a_regression_may_be_rounded_but_not_get_worse(rows):
    generator = np.random.default_rng(0)
    truth = generator.normal(50, 10, rows)
    noise = generator.normal(size=rows)
    old, rounded, worse = (score(truth + noise * factor, truth) for factor in (1, 1.005, 2))
    assert not scoring.is_worse(rounded, old) and not scoring.is_better(rounded, old)
    assert scoring.is_worse(worse, old) and scoring.is_better(old, worse)


def test_three_masks_show_a_lost_object_although_most_pixels_are_right():
    truth = np.zeros((3, 32, 32), int)
    truth[:, :6, :6] = 1
    whole = truth[..., None] * 0.9
    part = whole.copy()
    part[:, 2:] = 0
    assert scoring.is_worse(score(part, truth), score(whole, truth))
    assert scoring.why_at_chance(score(part, truth)) is None
    assert "class 0 every time" in scoring.why_at_chance(score(whole * 0, truth))


def test_untrained_networks_are_at_chance_on_real_digits_and_weak_ones_are_not():
    digits = np.load(REPO / "tests/data/digits.npz")
    rows = digits["images"][:400].reshape(400, -1) / 16
    truth = digits["truth"][:400]
    generator = np.random.default_rng(0)
    untrained = (
        np.maximum(rows @ generator.normal(size=(64, 32)), 0) @ generator.normal(size=(32, 10)) for _ in range(300)
    )
    assert np.mean([scoring.why_at_chance(score(each, truth)) is None for each in untrained]) <= 0.01
    assert all(scoring.why_at_chance(score(guesses(generator, truth, 0.3), truth)) is None for _ in range(50))


def test_unbalanced_classes_neither_hide_chance_nor_pass_for_it():
    generator = np.random.default_rng(0)
    truth = (np.arange(400) % 20 == 0).astype(int)
    commonest = score(generator.random(400) * 0.1, truth)
    assert commonest.score.value == 0.95 and "class 0 every time" in scoring.why_at_chance(commonest)
    assert scoring.why_at_chance(score(guesses(generator, truth * 0, 0.95, 2), truth))
    cautious = score(guesses(generator, truth, 0.85, 2), truth)
    assert cautious.score.value < 0.95 and scoring.why_at_chance(cautious) is None
    never_sure = score(truth * 0.2 + generator.random(400) * 0.1, truth)
    assert scoring.why_at_chance(never_sure) is None


def test_few_samples_or_one_class_show_nothing():
    assert scoring.why_at_chance(score(np.eye(3)[[0, 0, 1]], [0, 1, 2])) is None
    assert scoring.why_at_chance(score(np.eye(2)[[0, 1] * 6], [0, 1] * 6)) is None
    assert scoring.why_at_chance(score(np.eye(3)[[1] * 50], [1] * 50)) is None


def test_a_regression_must_beat_one_fixed_answer():
    generator = np.random.default_rng(0)
    truth = generator.lognormal(size=200)
    assert "median" in scoring.why_at_chance(score(generator.normal(size=200), truth))
    assert scoring.why_at_chance(score(np.full(200, truth.mean()), truth))
    assert scoring.why_at_chance(score((truth + truth.mean()) / 2, truth)) is None
