"""A trial's verdict where there is truth, or may be, or the live version has drifted."""

import random

import pytest

from agent.feedback.paired import lead_in, with_pair
from agent.feedback.truth import Mark
from agent.shadow.scoring import TrialScore, TruthOutlook
from model_contracts.shadow import Agreement, Evidence, PairedTruth, ShadowConfig
from model_contracts.significance import Moments

DAY = 86400


def outcome(agreed, truth=None, *, seconds=60, drifted=False, usual=False, quiet=60, errors=0, **terms):
    so_far = Evidence(100, errors, agreement=(Agreement("s", "y", "label", 100, agreed),), drifted=drifted)
    score = TrialScore(ShadowConfig(**terms), so_far)
    score.truth = TruthOutlook(truth or PairedTruth(), True, usual or bool(truth), quiet)
    verdict = score.verdict(seconds)
    if verdict is None:
        return "waits", score.evidence(seconds).waiting
    return "passes" if verdict.passed else "fails", verdict.reason


def errors(*differences):
    return PairedTruth(live_error=2 * len(differences), differences=Moments.of(*differences))


@pytest.mark.parametrize(
    ("agreed", "truth", "expected"),
    [
        (35, PairedTruth(100, 35, 60, 1), "passes"),
        (35, PairedTruth(20, 7, 12, 0), "passes"),
        (88, PairedTruth(100, 97, 0, 12), "fails"),
        (70, PairedTruth(100, 80, 12, 12), "passes"),
        (70, PairedTruth(100, 80, 10, 16), "waits"),
        (70, PairedTruth(500, 400, 50, 56), "passes"),
        (95, PairedTruth(100, 95, 1, 3), "passes"),
        (35, PairedTruth(5, 1, 4, 0), "waits"),
        (0, errors(*[-1, -2] * 10), "passes"),
        (100, errors(*[0.1, 0.2] * 10), "fails"),
        # Rounding has shifted every answer a little, and away from the truth.
        (100, errors(*[1e-5] * 100), "passes"),
    ],
)
def test_with_enough_truth_it_goes_by_accuracy(agreed, truth, expected):
    assert outcome(agreed, truth)[0] == expected


def test_looking_after_each_truth_seldom_rejects_a_regression_that_is_just_as_good():
    draws = random.Random(0)

    def is_rejected():
        truth = PairedTruth()
        for _ in range(100):
            live, new = (Mark(None, abs(draws.gauss(0, 1))) for _ in range(2))
            truth = with_pair(truth, live, new)
            if lead_in(truth).is_surely_behind:
                return True
        return False

    assert sum(is_rejected() for _ in range(400)) <= 6


def test_the_verdict_gives_both_accuracies():
    assert "right on 85.0% of 100 inputs, and the live version on 97.0%" in outcome(88, PairedTruth(100, 97, 0, 12))[1]


def test_disagreement_alone_rejects_only_if_no_truth_is_to_be_expected():
    assert outcome(35)[0] == "fails"
    assert outcome(35, usual=True, seconds=6 * DAY)[0] == "waits"
    assert outcome(35, usual=True, seconds=7 * DAY)[0] == "fails"
    assert outcome(95, usual=True)[0] == "passes"


def test_against_a_drifted_version_it_waits_and_says_what_would_settle_it():
    state, words = outcome(35, drifted=True, seconds=30 * DAY)
    assert state == "waits"
    assert all(each in words for each in ("drifted", "Feedback on 100 inputs", "pin", "--no-shadow"))
    ends = [outcome(35, drifted=True, seconds=DAY, on_timeout=action)[0] for action in ("accept", "reject")]
    assert ends == ["passes", "fails"]
    assert outcome(35, drifted=True, on_timeout="accept")[0] == "waits"


def test_truth_that_is_coming_in_is_heard_out():
    assert outcome(88, PairedTruth(30, 30, 0, 4), quiet=1)[0] == "waits"
    assert outcome(88, PairedTruth(30, 30, 0, 4), quiet=60)[0] == "passes"


def test_neither_truth_nor_drift_excuses_a_version_that_refuses_many_requests():
    assert outcome(35, errors(*[-1, -2] * 10), drifted=True, errors=60)[0] == "fails"
