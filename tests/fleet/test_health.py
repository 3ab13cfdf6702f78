"""The rules of an automatic rollout, on snapshots that are made in memory."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.fleet.accepted import AcceptedDevices
from agent.fleet.health import Rollout, RolloutPolicy, decide
from agent.fleet.snapshot import FleetDevice, FleetSnapshot
from agent.telemetry.reports import Report
from model_contracts.channel import Candidate, Ref
from tests.support.fleets import rejecting, running

OLD, NEW = Ref(1, "1" * 64), Ref(2, "2" * 64)
NOW = 1e9
HEALTHY, WAITING, FAILED = running(NEW), running(OLD), rejecting(OLD, NEW)


def decision(models, *, stale=False, follow=(), since=0, **policy):
    """For a candidate that is offered to all, with one step."""
    accepted = AcceptedDevices().changed({f"d{n}": "key" for n in range(len(models))})
    reports = (Report(1, f"d{n}", "default", NOW, 60, follow=follow, models={"line": m}) for n, m in enumerate(models))
    snapshot = FleetSnapshot("field", NOW, [FleetDevice(report, NOW, stale, "key") for report in reports], [])
    rollout = Rollout("line", "default", Candidate(NEW, 100, since), NOW - 4000, accepted)
    return decide(rollout, snapshot, RolloutPolicy(steps=(100,), **policy))


@pytest.mark.parametrize(
    ("healthy", "waiting", "failed", "action"),
    [(8, 2, 0, "finish"), (7, 3, 0, "hold"), (9, 0, 1, "finish"), (8, 0, 1, "roll back"), (0, 0, 0, "hold")],
)
def test_the_default_thresholds_are_exact(healthy, waiting, failed, action):
    assert decision([HEALTHY] * healthy + [WAITING] * waiting + [FAILED] * failed).action == action


@pytest.mark.parametrize(
    ("requests", "failures", "health"),
    [(1000, 10, "healthy"), (1000, 11, "failed"), (2, 2, "waiting"), (3, 3, "failed")],
)
def test_a_device_fails_on_its_share_of_errors_but_not_on_one_or_two(requests, failures, health):
    assert decision([running(NEW, requests=requests, failures=failures)]).counts == {health: 1}


@given(st.lists(st.sampled_from([HEALTHY, WAITING, FAILED]), max_size=12))
def test_stale_reports_never_widen_a_rollout_but_a_failure_among_them_counts(models):
    assert decision(models, stale=True).action == ("roll back" if FAILED in models else "hold")


def test_the_dwell_time_runs_from_the_last_step_and_delays_no_rollback():
    assert decision([HEALTHY], dwell=600).action == "finish"
    assert decision([HEALTHY], dwell=600, since=NOW - 100).reason == "This step has 500 s more to run."
    assert decision([FAILED], dwell=600, since=NOW - 100).action == "roll back"


def test_by_default_it_takes_requests_an_hour_and_three_devices_unless_the_share_has_fewer():
    assert decision([running(NEW, requests=0)]).action == decision([running(NEW, requests=99)]).action == "hold"
    assert decision([HEALTHY], since=NOW - 3599).action == "hold"
    assert decision([HEALTHY] * 2 + [WAITING], min_healthy=50).reason == (
        "2 devices are healthy, and 3 must be. On 1 of the rest: It does not run the candidate yet."
    )
    assert "fewer than 100 requests (--min-requests)" in decision([running(NEW, requests=0)]).reason
    assert decision([running(NEW, requests=100)] * 2, since=NOW - 3600).action == "finish"


def test_a_device_that_follows_only_other_models_is_not_counted():
    assert decision([WAITING], follow=("other",)).counts == {}
    assert decision([WAITING], follow=("line",)).counts == {"waiting": 1}
