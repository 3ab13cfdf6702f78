"""What an operator does on a device, and what the device mends by itself."""

import json
import random
import shutil
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest

from agent.client import FieldmodelError, InvalidInput, NotFound
from agent.ipc.frames import Request
from agent.publisher import maintenance, rollouts
from model_contracts.channel import Entry
from tests.faults.strikes import build_of, rot
from tests.frontends.callers import Http
from tests.support.processes import PATIENCE, Traffic, fieldmodel, wait_for
from tests.support.releases import ask_line


def test_rollback_is_remembered_and_can_be_undone(field):
    _, device = field(2)
    device.start()
    with Traffic(lambda: ask_line(device.client)) as traffic:
        traffic.wait_answer_from(2)
        assert "line: version 1" in device.run("rollback", "line").stdout
        assert ask_line(device.client) == 1
        assert "no earlier one" in device.run("rollback", "line", expect=1).stderr
        device.stop()
        device.start().wait_polls(2)
        assert ask_line(device.client) == 1
        assert "An operator rolled it back" in device.run("update", "--wait", expect=1).stdout
        assert "fieldmodel retry line 2" in device.run("pin", "line", "2", expect=1).stderr
        assert "line: version 2" in device.run("retry", "line").stdout
        traffic.wait_answer_from(2)


def test_a_version_can_be_rolled_back_while_its_worker_starts(field):
    _, device = field(2)
    device.launch()
    wait_for(lambda: device.children("_worker"))[0].suspend()
    wait_for(device.answers)
    assert device.model("line")["state"] == "starting"
    device.client._call(Request("rollback", "line"), None)
    for worker in device.children("_worker"):
        worker.resume()
    assert ask_line(device.client) == 1
    assert "version 2 is live" not in device.log


def test_a_retired_model_answers_until_it_is_ordered_deleted_and_nothing_wants_it(field, shelf):
    team, device = field()
    team.publish(shelf.line(1).named("other"), percent=0)

    def is_kept(words):
        device.wait(lambda: words in " ".join(device.status()["warnings"]))
        device.wait_polls(3)
        return ask_line(device.client) == 1

    device.start()
    assert is_kept("'other' has no stable release")
    assert list(device.status()["models"]) == ["line"]
    # The rollout key alone cannot have it deleted.
    (team.keys / "publish.key").rename(aside := team.folder / "aside")
    with pytest.raises(FieldmodelError, match=r"publish\.key"):
        rollouts.retire(team.repository, "default", "line", 0)
    team.repository.change(lambda catalog: catalog.set_entry("default", "line", Entry(delete_after=0)))
    assert is_kept("no longer offered")
    aside.rename(team.keys / "publish.key")

    device.client._call(Request("pin", "line", 1), None)
    rollouts.retire(team.repository, "default", "line", 0)
    assert is_kept("because of a pin")
    with Traffic(lambda: ask_line(device.client), threads=1):
        fieldmodel("store", "retire", team.store, "line", "--keys", team.keys, "--delete-after", 2)
        device.client._call(Request("update"), None)
        device.client._call(Request("unpin", "line"), None)
        device.wait_polls(15)
    device.wait(lambda: not device.children("_worker") and not list(device.state.glob("b*/*")))
    assert device.status()["models"] == {}
    assert rollouts.roll_back(team.repository, "default", "line", 1).after.delete_after is None
    device.wait(lambda: device.model("line")["update"])
    # One that has not arrived yet needs no order.
    rollouts.retire(team.repository, "default", "line", None)
    device.wait(lambda: not device.status()["models"])


def test_a_pin_outranks_the_channel_and_survives_a_restart(field):
    team, device = field(2)
    device.start()
    assert "No version 9" in device.run("pin", "line", "9", expect=1).stderr
    assert "Did you mean 'line'" in device.run("pin", "lime", "1", expect=1).stderr
    device.run("pin", "line", "1")
    device.kill()
    device.start().wait_polls(2)
    assert (ask_line(device.client), device.model("line")["pinned"]) == (1, 1)
    device.run("unpin", "line")
    device.wait_live("line", 2)

    fieldmodel("store", "rollback", team.store, "line", "--keys", team.keys)
    assert device.wait_live("line", 1)["rejected"] == []
    assert "no earlier one" in device.run("rollback", "line", expect=1).stderr


def test_several_models_are_followed_unless_told_which(field, shelf):
    team, device = field()
    team.publish(shelf.line(3).named("other"))
    device.start(http="127.0.0.1:0").wait_live("line", 1)
    device.wait(lambda: device.model("other")["update"])
    assert Http(device.status()["listeners"]["http"]).get("/readyz").status == 200
    device.wait_live("other", 1)
    assert device.client.predict("other", [[1.0, 2.0]]).outputs["y"].tolist() == [[3, 6]]
    assert ask_line(device.client) == 1
    device.stop()
    device.start(follow="other,lines").wait_polls(1)
    with pytest.raises(NotFound):
        ask_line(device.client)
    assert any("Did you mean 'line'" in warning for warning in device.status()["warnings"])


def test_rot_changes_no_answer_and_is_mended_from_the_store(field, shelf):
    _, device = field(2)
    device.start().wait_live("line", 2)
    damaged = [build_of(device, version) for version in (1, 2)]
    slope = np.float32(2).tobytes()
    blob = device.state / "blobs" / shelf.line(2).contents.weights[0].blob.sha256
    with Traffic(lambda: ask_line(device.client), threads=1, pause=0.02) as traffic:
        for path in (*damaged[1].glob("litert/**/0.tflite"), blob):
            rot(path, slope, np.float32(7).tobytes())
        rot(damaged[0] / "litert/0.tflite")
        # These two make the worker open a new interpreter, and turn to its fallback.
        for odd in (np.ones((1, 2), np.float32) * np.inf, np.ones((3, 2), np.float32)):
            with suppress(InvalidInput):
                ask_line(device.client, odd)
        device.run("update")
        device.wait(lambda: not any(folder.exists() for folder in damaged) and blob.read_bytes() == slope)
        assert set(traffic.versions) == {2}
        assert "line: version 1" in device.run("rollback", "line").stdout
    assert device.log.count("Taking line version 1") == 0


def test_update_finds_damage_with_the_store_away_and_waits_for_the_repair(field):
    team, device = field(poll=3600)
    device.start().wait_live("line", 1)
    away = team.store.rename(team.store.with_name("away"))
    rot((damaged := build_of(device, 1)) / "litert/0.tflite")
    device.run("update", expect=1)
    assert "damaged on the disk" in device.model("line")["update"]["problem"]
    away.rename(team.store)
    device.run("update", "--wait")
    assert not damaged.exists()


def test_a_damaged_build_is_made_again_while_the_previous_version_answers(field):
    team, device = field(2, swap="stop-first")
    shutil.rmtree(team.store)
    device.start()
    device.wait_live("line", 2)
    device.kill()
    rot(build_of(device, 2) / "litert/0.tflite")
    (device.state / "state.json").write_bytes(b"")
    device.start(store=team.store)
    assert ask_line(device.client) == 1
    device.wait(lambda: device.children("_builder"))
    assert ask_line(device.client) == 1
    with Traffic(lambda: ask_line(device.client), threads=1, pause=0.02) as traffic:
        traffic.wait_answer_from(2)
    assert device.model("line")["rejected"] == []


def test_requests_wait_through_workers_that_die_while_starting(field):
    _, device = field(poll=3600)
    device.launch()
    killed = set()
    while len(killed) < 2:
        for worker in set(device.children("_worker")) - killed:
            # Windows may still list one that was killed, as if it were another.
            with suppress(psutil.NoSuchProcess):
                worker.kill()
                killed.add(worker)
    assert ask_line(device.client) == 1


def test_it_serves_with_its_root_file_lost(field):
    team, device = field()
    team.root.unlink()
    device.start().wait_poll_error("Cannot read the root file")
    assert ask_line(device.client) == 1


@pytest.mark.parametrize("drips_from", ["headers", "body"])
def test_a_stick_goes_before_a_poll_or_a_download_that_drips(field, shelf, web, tmp_path, drips_from):
    team, device = field(store=web.url)
    team.publish(shelf.line(2, on_import=f"# {random.Random(0).randbytes(20_000).hex()}"))
    maintenance.export(team.repository.read(), tmp_path / "stick", None)
    web.drips_from = drips_from
    device.start()
    assert web.is_dripping.wait(PATIENCE)
    assert "line: version 2" in device.run("update", "--from", tmp_path / "stick").stdout
    # It did not have to wait until the link was given up.
    assert "bytes a second" not in device.log


def test_a_mistyped_channel_and_a_store_that_has_long_been_quiet_are_shown_everywhere(field, tmp_path, monkeypatch):
    reports = tmp_path / "reports"
    team, device = field(channel="defualt", reports=reports)
    long_ago = time.time() - 40 * 86400
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: long_ago)
        maintenance.refresh(team.repository, None)
    device.start().wait(lambda: device.status()["store"]["channel_error"] and device.status()["reports"]["last_sent"])
    for shown in (device.run("status").stdout, device.run("doctor", "daemon").stdout):
        assert "no channel 'defualt'" in shown and "40 days old" in shown
    assert "no channel 'defualt'" in device.run("update", "--wait", expect=1).stderr
    wait_for(lambda: "no channel 'defualt'" in fieldmodel("fleet", "--reports", reports).stdout)

    # The key that the device shows is the one that signs its reports, also after a restart.
    key = device.status()["reports"]["key"]
    assert key in device.run("status").stdout
    assert json.loads(fieldmodel("fleet", "--reports", reports, "--json").stdout)["devices"][0]["key"] == key
    device.stop()
    assert device.start().wait(lambda: device.status()["reports"]["key"]) == key
