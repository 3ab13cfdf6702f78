"""A profile that was published, and a report of drift that was sent, still mean the same."""

import msgspec
import numpy as np

from agent.telemetry.reports import decode_report
from agent.worker.drift.watcher import read_profile
from model_contracts.config import ModelConfig
from model_contracts.release import Contents
from tests.support.drift import digits
from tests.support.processes import REPO

WRITTEN = REPO / "tests/formats/2-drift"


def test_a_profile_still_measures_the_same():
    """If this fails, a measure has changed. Raise `model_contracts.drift.FORMAT`, and add a folder for it."""
    rig = digits().rig()
    then, now = read_profile(WRITTEN), rig.profile(digits().rows[:200])
    assert [each.name for each in then.distributions] == [each.name for each in now.distributions]
    means = [[each.mean for each in profile.distributions] for profile in (then, now)]
    np.testing.assert_allclose(*means, atol=0.02)
    assert rig.watch(then).send(digits().rows[200:], 128).state == "ok"


def test_a_report_of_drift_still_opens():
    drift = decode_report((WRITTEN / "status.json").read_bytes(), "gate").models["digits"].drift
    assert (drift.state, drift.findings[0].cause, drift.charts[0].measure) == (
        "drifted",
        "brightness",
        "images.brightness",
    )


def test_a_release_needs_neither_a_profile_nor_a_feature_for_one():
    bare = msgspec.json.decode(b'{"config": {"name": "digits"}}', type=Contents)
    assert (bare.profile, bare.requires) == (None, ("build",))


def test_a_release_carries_its_profile_deflated_and_a_bad_one_counts_as_none():
    profile = read_profile(WRITTEN)
    stored = msgspec.json.encode(Contents(ModelConfig("digits")).with_profile(profile))
    assert len(stored) < len(msgspec.json.encode(profile)) * 0.6
    assert msgspec.json.decode(stored, type=Contents).profile == profile
    assert Contents(ModelConfig("digits"), packed_profile=b"not deflated").profile is None
