"""Publishing what the store has already."""

import numpy as np
import pytest
from msgspec.structs import replace

from agent.publisher import maintenance, rollouts
from agent.publisher.duplicates import Draft
from agent.store import layout
from model_contracts.release import Prebuilt, PrebuiltExport, StoredTensor


@pytest.fixture
def publish(team, shelf):
    """Publishes "line" with a slope, or a package. Returns its version, and whether that is new."""

    def publish(what, **terms):
        done = team.publish(shelf.line(what) if isinstance(what, int) else what, reuse=True, **terms)
        return done.manifest.version, done.is_new

    return publish


def entry(team, channel="default"):
    return team.repository.read().entry(channel, "line")


def test_the_stable_release_again_changes_nothing(team, publish):
    assert publish(1) == (1, True)
    signed = team.repository.read().timestamp_bytes
    assert publish(1) == publish(1, percent=5) == (1, False)
    assert team.repository.read().timestamp_bytes == signed


def test_the_channel_ends_as_a_new_version_would_have_left_it(team, shelf, publish):
    publish(1)
    assert publish(2, percent=5) == (2, True)
    assert publish(2, percent=20) == (2, False) and entry(team).candidate.percent == 20
    assert publish(2) == (2, False) and (entry(team).stable.version, entry(team).candidate) == (2, None)
    assert publish(2, channel="beta") == (2, False) and entry(team, "beta").stable.version == 2
    publish(3, percent=5)
    assert "ends the rollout of version 3" in team.publish(shelf.line(2), reuse=True).warnings[0]
    assert entry(team).withdrawn == (3,)


def test_going_back_a_new_export_or_a_break_makes_a_version(shelf, publish):
    publish(1)
    publish(2)
    assert publish(1) == (3, True)
    assert publish(1, breaking=True) == (4, True)
    assert publish(1, breaking=True) == publish(1) == (4, False)
    line = shelf.line(1)
    prebuilt = type(line)(line.contents, line.blobs, Prebuilt(2, line.add(b"{}"), (PrebuiltExport("litert", ()),)))
    assert publish(prebuilt) == (5, True)
    assert publish(prebuilt) == publish(line) == (5, False)


def test_a_withdrawn_release_is_recognised_and_never_reused(team, shelf, publish):
    publish(1)
    publish(2)
    rollouts.roll_back(team.repository, "default", "line", None)
    draft = Draft(shelf.line(2).contents, shelf.line(2).blobs, None)
    assert draft.withdrawn_as(team.repository.read(), "default").version == 2
    assert draft.withdrawn_as(team.repository.read(), "beta") is None
    assert publish(2) == (3, True)
    assert draft.withdrawn_as(team.repository.read(), "default") is None


def test_a_retired_model_comes_back_and_may_no_longer_be_deleted(team, publish):
    publish(1)
    rollouts.retire(team.repository, "default", "line", 60)
    assert publish(1) == (1, False) and entry(team).stable.version == 1
    assert "deletable" not in team.repository.read().targets.unrecognized_fields[layout.OURS]


def test_it_mends_a_damaged_blob_in_place_and_a_lost_manifest_by_a_new_version(team, shelf, publish):
    manifest = team.publish(shelf.line(1)).manifest
    (team.store / layout.blob_path(manifest.encodings[0].stored)).write_bytes(b"rot")
    assert publish(1) == (1, False)
    assert maintenance.verify(team.repository.read())[1] == []
    (team.store / team.repository.read().manifest_path("line", 1)).unlink()
    assert publish(1) == (2, True)


def test_answers_that_another_processor_rounded_are_the_same_answers(shelf, publish):
    line = shelf.line(1)

    def answering(factor):
        values = np.arange(6, dtype="f") * np.float32(factor)
        answer = StoredTensor("y", "float32", (3, 2), line.add(values.tobytes()))
        return line.changed(samples=(replace(line.contents.samples[0], outputs=(answer,)),))

    publish(answering(1))
    assert publish(answering(1.000001)) == (1, False)
    assert publish(answering(1.01)) == (2, True)
