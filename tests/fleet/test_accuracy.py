"""When feedback withdraws a candidate."""

import json
import random

import pytest

from agent.feedback.tallies import FeedbackScore, VersionScore
from agent.fleet.accepted import AcceptedDevices
from agent.fleet.accuracy import of_version, why_worse
from agent.fleet.health import Rollout, RolloutPolicy, decide
from agent.fleet.snapshot import FleetDevice, FleetSnapshot
from agent.telemetry.reports import BadReport, PairedReport, Report, ShadowReport, decode_report
from model_contracts.channel import Candidate, Ref
from tests.support.fleets import running

OLD, NEW = Ref(1, "1" * 64), Ref(2, "2" * 64)


def device(old=None, new=None, rows=400, **more):
    """Takes each version's share of right answers, or its score."""
    scores = {
        v: s if isinstance(s, FeedbackScore) else FeedbackScore(rows, round(s * rows))
        for v, s in ((1, old), (2, new))
        if s
    }
    feedback = tuple(VersionScore(version, score, score) for version, score in scores.items())
    return running(NEW if new else OLD, feedback=feedback, **more)


def test_a_worse_candidate_is_withdrawn_by_accepted_devices_only_and_the_reason_says_by_how_much():
    def decision(key):
        models = {"a": device(0.95, 0.8), "b": device(0.95)}
        devices = [
            FleetDevice(Report(1, name, "default", 9, 60, models={"m": m}), 9, False, key) for name, m in models.items()
        ]
        accepted = AcceptedDevices().changed(dict.fromkeys(models, "key"))
        rollout = Rollout("m", "default", Candidate(NEW, 100), 9, accepted, stable=1)
        return decide(rollout, FleetSnapshot("field", 9, devices, []), RolloutPolicy())

    assert decision("key").action == "roll back"
    assert "15.0 points less accurate than version 1" in decision("key").reason
    assert "80.0% of 400 rows, against 95.0% of 400" in decision("key").reason
    assert decision("a stranger's").action == "hold"


WON = ShadowReport(2, "passed", against=1, truth=PairedReport(100, "accuracy", 0.8, 0.3, True, False))


@pytest.mark.parametrize(
    ("models", "is_worse"),
    [
        ([device(new=0.8), device(0.95)], True),
        ([device(0.95, 0.8)], True),
        ([device(0.95, 0.92), device(0.95)], False),
        ([device(1, 0.5, rows=10)], False),
        # Its device has harder inputs, and stable did no better there.
        ([device(0.8, 0.8), device(0.95)], False),
        # The world changed, and stable does far worse now.
        ([device(0.95, 0.8), device(0.35)], False),
        ([device(0.95, 0.8, shadow=WON), device(0.95)], False),
        ([device(FeedbackScore(100, error=1, deviation=1), FeedbackScore(100, error=2, deviation=1))], True),
        ([device(FeedbackScore(100, error=2, deviation=1), FeedbackScore(100, error=1, deviation=1))], False),
    ],
)
def test_every_comparison_must_bear_it_out(models, is_worse):
    assert bool(why_worse(models, 2, 1)) == is_worse


def test_an_equal_candidate_is_hardly_ever_withdrawn():
    chance = random.Random(0)

    def share():
        return sum(chance.random() < 0.9 for _ in range(100)) / 100

    assert not any(why_worse([device(share(), share(), 100), device(share(), rows=100)], 2, 1) for _ in range(500))


def test_the_fleet_adds_up_each_version():
    found = of_version([device(0.5), device(1, 0.25)], 1)
    assert found.items() >= {"rows": 800, "correct": 600, "accuracy": 0.75, "error": None, "devices": 2}.items()


@pytest.mark.parametrize("score", [{"rows": 0, "correct": 0}, {"rows": 1, "correct": 2}, {"rows": 5}])
def test_a_report_with_an_impossible_score_is_broken(score):
    model = {"state": "good", "feedback": [{"version": 1, "total": score, "recent": score}]}
    report = {"format": 1, "device": "a", "channel": "c", "sent": 0, "heartbeat": 1, "models": {"m": model}}
    with pytest.raises(BadReport):
        decode_report(json.dumps(report).encode(), "a")
