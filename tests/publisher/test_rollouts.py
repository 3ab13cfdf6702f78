"""Moving releases between channels and across a fleet, with simulated reports."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from msgspec.structs import replace

from agent.errors import FieldmodelError
from agent.fleet.health import RolloutPolicy
from agent.fleet.snapshot import take_snapshot
from agent.publisher import accepting, maintenance, pruning, rollouts
from agent.publisher.auto_rollout import AutoRollout
from agent.store.folder import FolderStore
from agent.telemetry import reports
from agent.telemetry.reports import UsageReport
from model_contracts.channel import Entry
from model_contracts.tensors import TensorSpec
from tests.support.fleets import key_of, rejecting, running, write_raw, write_report
from tests.support.processes import fieldmodel

IDS = [f"device-{number}" for number in range(200)]
DAY = 86400


class Fleet:
    """Version 1 is stable, version 2 is the candidate for 25%, and only the rollout key is left."""

    def __init__(self, team, shelf, folder):
        team.publish(shelf.line(1))
        team.publish(shelf.line(2), percent=25)
        (team.keys / "publish.key").unlink()
        shutil.rmtree(team.keys / "offline")
        self.team, self.folder = team, folder
        self.new, self.old = self.entry.releases()
        self.flags = ("line", "--store", team.store, "--keys", team.keys)
        self.report(IDS, running(self.old))
        accepting.accept_all(team.repository, take_snapshot(FolderStore(folder)))

    @property
    def entry(self):
        return self.team.repository.read().entry("default", "line")

    @property
    def share(self):
        return list(filter(self.entry.candidate.includes, IDS))

    def report(self, devices, model, **more):
        for device in devices:
            write_report(self.folder, device, {"line": model}, **more)

    def step(self, snapshot=None, **policy):
        snapshot = snapshot or (lambda: take_snapshot(FolderStore(self.folder)))
        policy = RolloutPolicy(**{"dwell": 0} | policy)
        return AutoRollout(self.team.repository, "default", "line", policy, snapshot).step()


@pytest.fixture
def fleet(team, shelf, tmp_path):
    return Fleet(team, shelf, tmp_path / "field")


def test_a_healthy_rollout_goes_to_all_one_step_at_a_time(fleet):
    before = []
    for percent in (50, 100):
        assert fleet.step().action == "hold"
        assert set(before) < set(fleet.share)
        fleet.report(before := fleet.share, running(fleet.new))
        assert fleet.step().entry.candidate.percent == percent
    fleet.report(IDS, running(fleet.new))
    done = json.loads(
        fieldmodel("rollout", *fleet.flags, "--auto", "--dwell=0", "--reports", fleet.folder, "--json").stdout
    )
    assert (done["action"], done["stable"], done["candidate"], done["devices"]["healthy"]) == (
        "finish",
        2,
        None,
        len(IDS),
    )
    assert (fleet.entry.fallbacks, fleet.entry.withdrawn) == ((fleet.old,), ())
    assert fleet.step().reason == "No rollout is under way."


def test_nothing_but_fresh_good_news_from_the_share_widens_it(fleet):
    share, good = fleet.share, running(fleet.new)
    signed = (fleet.team.store / "metadata/timestamp.json").read_bytes()
    fleet.report(set(IDS) - set(share), good)
    for why, model, more in (
        ("not there yet", running(fleet.old), {}),
        ("on probation", running(fleet.new, state="probation"), {}),
        ("silent", good, {"age": DAY}),
        ("silent, with a clock that is ahead", good, {"age": DAY, "sent": 4e9}),
        ("silent, with a promise to be", good, {"age": 3 * DAY, "heartbeat": 1e9}),
        ("written in the future", good, {"age": -DAY}),
        ("on another channel", good, {"channel": "beta"}),
        ("pinned", running(fleet.new, pinned=2), {}),
        ("another store's version 2", replace(good, release="0" * 64), {}),
        ("failing on its few requests", running(fleet.new, requests=2, failures=2), {}),
    ):
        fleet.report(share, model, **more)
        assert fleet.step().action == "hold", why
    fleet.report(share, good)
    assert {fleet.step(**p).action for p in ({"min_requests": 1001}, {"min_devices": len(IDS)}, {"dwell": 600})} == {
        "hold"
    }
    for device in share[5:]:
        write_raw(fleet.folder, device, b"{")
    assert fleet.step().counts == {"healthy": 5, "silent": len(share) - 5}
    shutil.rmtree(fleet.folder)
    assert "No device in the share has reported" in fleet.step().reason
    assert (fleet.team.store / "metadata/timestamp.json").read_bytes() == signed

    # Neither a clock in 1970 nor devices that were retired long ago hold it up.
    fleet.report(share[:3], good, sent=0)
    fleet.report(share[3:], running(fleet.old), age=30 * DAY)
    assert fleet.step().action == "widen"


def test_only_an_accepted_devices_own_word_counts(fleet):
    share = fleet.share
    made_up = [name for name in map("made-up-{}".format, range(200)) if fleet.entry.candidate.includes(name)]
    for news in (running(fleet.new), rejecting(fleet.old, fleet.new)):
        fleet.report(made_up, news)
        fleet.report(share, news, signed_by="someone else")
        step = fleet.step()
        assert (step.action, step.counts) == ("hold", {"silent": len(share)})
    # Nor may a signed report be edited, or stripped of its signature.
    fleet.report(share, running(fleet.new, state="probation"))
    edited, stripped = (
        (fleet.folder / reports.path_of(device)).read_bytes().replace(b'"probation"', b'"good"') for device in share[:2]
    )
    write_raw(fleet.folder, share[0], edited)
    write_raw(fleet.folder, share[1], stripped.partition(b',"signed"')[0] + b"}")
    assert fleet.step().counts == {"silent": 2, "waiting": len(share) - 2}
    # And strangers do not hold a rollout up.
    write_raw(fleet.folder, made_up[0], b"{")
    fleet.report(share, running(fleet.new))
    assert fleet.step().counts == {"healthy": len(share)}


def test_devices_are_accepted_singly_or_in_bulk_and_can_be_revoked(fleet, tmp_path):
    places = (*fleet.flags[1:], "--reports", fleet.folder)

    def pending():
        listed = json.loads(fieldmodel("fleet", *places, "--json").stdout)["devices"]
        return sorted(device["id"] for device in listed if not device["accepted"])

    fleet.report(["new-1", "new-2", "new=3"], running(fleet.old))
    fleet.report(IDS[:1], running(fleet.old), signed_by="a wiped device")
    assert "4 devices pending" in fieldmodel("fleet", *places).stdout
    assert "mean 'new-1'" in fieldmodel("accept", "new1", *places, expect=1).stderr
    assert "1 device: new-1" in fieldmodel("accept", f"new-1={key_of('new-1').fingerprint}", *fleet.flags[1:]).stdout
    assert "32 hex digits" in fieldmodel("accept", "new-1=abc", *places, expect=1).stderr
    in_bulk = fieldmodel("accept", "--all", *places)
    assert "2 devices" in in_bulk.stdout
    assert f"new key: {IDS[0]}." in in_bulk.stderr
    assert pending() == IDS[:1]

    repository = fleet.team.repository
    assert list(accepting.accept(repository, IDS[:2], lambda: take_snapshot(FolderStore(fleet.folder)))) == IDS[:1]
    assert "Revoked 1 device" in fieldmodel("accept", "--revoke", "new=3", *places).stdout
    with pytest.raises(FieldmodelError, match="is not accepted"):
        accepting.revoke(repository, ["new=3"])
    pruning.prune(repository, 10, 0, set(), dry_run=False)
    assert pending() == ["new=3"]
    assert maintenance.export(repository.read(), tmp_path / "stick", None)
    assert not any(b"new-1" in path.read_bytes() for path in fleet.team.store.glob("targets/devices/*"))


def test_a_fleet_that_nobody_has_accepted_says_what_to_do(fleet):
    accepting.revoke(fleet.team.repository, IDS)
    fleet.report(IDS, running(fleet.new))
    assert "fieldmodel accept" in fleet.step().reason


def test_the_last_steps_devices_must_speak_for_themselves(fleet):
    fleet.report(fleet.share, running(fleet.new))
    assert fleet.step(min_healthy=10).entry.candidate.percent == 50
    assert "that the last step added" in fleet.step(min_healthy=10).reason


@pytest.mark.parametrize("failure", ["rejected", "errors"])
def test_failures_in_the_share_withdraw_the_candidate(fleet, failure):
    share = fleet.share
    bad = rejecting(fleet.old, fleet.new) if failure == "rejected" else running(fleet.new, failures=50)
    fleet.report([*(set(IDS) - set(share)), share[0]], bad)
    # These callers' inputs broke the version before just as often.
    fleet.report(share[1:], running(fleet.new, usage=(UsageReport(2, 1000, 50, 50), UsageReport(1, 1000, 45, 45))))
    assert fleet.step(dwell=600).counts == {"healthy": len(share) - 1, "failed": 1}
    fleet.report(share[: len(share) // 4], bad, age=DAY)
    command = ("rollout", *fleet.flags, "--auto", "--reports", fleet.folder)
    if failure == "rejected":
        assert "Would roll back" in fieldmodel(*command, "--dry-run", expect=1).stdout
        assert fleet.entry.candidate
        assert "It gave NaN." in fieldmodel(*command, expect=1).stdout
    else:
        assert fleet.step().action == "roll back"
    assert (fleet.entry.releases(), fleet.entry.withdrawn) == ([fleet.old], (2,))


def test_pinning_the_devices_that_it_failed_on_hides_nothing(fleet):
    share = fleet.share
    fleet.report(share, running(fleet.new))
    fleet.report(share[:2], replace(rejecting(fleet.old, fleet.new), pinned=1))
    fleet.report(
        share[2:15], running(fleet.old, offered=2, pinned=1, usage=(UsageReport(1, 9), UsageReport(2, 100, 50, 50)))
    )
    fleet.report(share[15:16], running(fleet.old, offered=2, pinned=1))
    step = fleet.step()
    assert (step.action, step.counts) == ("roll back", {"failed": 15, "healthy": len(share) - 16})


def test_a_fleet_too_small_for_the_share_is_told_which_would_do(fleet):
    outsider = min(set(IDS) - set(fleet.share))
    shutil.rmtree(fleet.folder)
    fleet.report([outsider], running(fleet.old))
    least = int(re.search(r"--percent (\d+)", fleet.step().reason)[1])
    assert [replace(fleet.entry.candidate, percent=p).includes(outsider) for p in (least - 1, least)] == [False, True]


def test_two_runs_at_once_take_one_step(fleet):
    fleet.report(IDS, running(fleet.new))
    both_have_read = Barrier(2)

    def snapshot():
        both_have_read.wait(60)
        return take_snapshot(FolderStore(fleet.folder))

    with ThreadPoolExecutor(2) as pool:
        steps = list(pool.map(fleet.step, [snapshot] * 2))
    assert (sorted(step.action for step in steps), fleet.entry.candidate.percent) == (["hold", "widen"], 50)


def test_a_share_is_moved_by_hand(fleet):
    assert "candidate for 60%" in fieldmodel("rollout", *fleet.flags, "--percent", 60).stdout
    assert "from 0 to 100" in fieldmodel("rollout", *fleet.flags, "--percent", "nan", expect=2).stderr
    assert rollouts.finish(fleet.team.repository, "default", "line").after.stable == fleet.new
    for channel, name, words in (("default", "line", "no candidate"), ("defualt", "line", "mean 'default'")):
        with pytest.raises(FieldmodelError, match=words):
            rollouts.set_share(fleet.team.repository, channel, name, 5)


def test_what_a_team_may_not_have_meant_is_said(team, shelf):
    repository, line = team.repository, shelf.line(1)
    (warning,) = team.publish(line, percent=5).warnings
    assert "the other 95% of devices get no version" in warning
    assert rollouts.roll_back(repository, "default", "line", None).after == Entry(withdrawn=(1,))
    assert team.publish(line).warnings == team.publish(line, percent=5).warnings == ()
    assert "ends the rollout of version 3" in team.publish(line).warnings[0]
    assert "beside 'line'" in team.publish(line.named("lines")).warnings[0]
    assert "'beta' is new" in team.publish(line, channel="beta").warnings[0]

    rollouts.promote(repository, "line", "beta", "default", None, 5)
    rollouts.roll_back(repository, "default", "line", None)
    with pytest.raises(FieldmodelError, match="withdrawn from channel 'default'"):
        rollouts.promote(repository, "line", "beta", "default", None, None)
    assert rollouts.promote(repository, "line", "beta", "default", None, None, again=True).after.stable.version == 5


def test_promoting_uploads_nothing_and_protects_callers(team, shelf):
    line = shelf.line(1)
    narrower = line.changed(signatures=(replace(line.contents.signatures[0], outputs=(TensorSpec("z"),)),))
    team.publish(line)
    team.publish(shelf.line(2), channel="beta")
    team.publish(narrower, channel="odd")
    (team.keys / "publish.key").unlink()
    files = {
        path: path.stat().st_mtime_ns for f in ("blobs", "targets/releases") for path in (team.store / f).rglob("*")
    }

    said = fieldmodel("promote", "line", "--from", "beta", "--percent", 10, "--store", team.store, "--keys", team.keys)
    assert "version 2 is the candidate for 10%, and version 1 is stable" in said.stdout
    entry = rollouts.promote(team.repository, "line", "beta", "default", None, None).after
    assert ([ref.version for ref in entry.releases()], entry.withdrawn) == ([2, 1], ())
    assert rollouts.promote(team.repository, "line", "beta", "default", None, None).after == entry
    assert rollouts.promote(team.repository, "line", "beta", "new", None, None).after.stable.version == 2
    for source, target, version, words in (
        ("odd", "default", None, "would break programs"),
        ("default", "beta", 1, "store rollback"),
        ("beta", "default", 3, "one that it offers: 2"),
    ):
        with pytest.raises(FieldmodelError, match=words):
            rollouts.promote(team.repository, "line", source, target, version, None)
    assert files == {
        p: p.stat().st_mtime_ns for f in ("blobs", "targets/releases") for p in (team.store / f).rglob("*")
    }
