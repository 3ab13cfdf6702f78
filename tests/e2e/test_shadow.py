"""Shadow trials, reports and captures on a real daemon. tests/system has the rarer fates, and whole rollouts."""

import json
import os
from datetime import datetime, timedelta

import numpy as np

from agent.fleet.snapshot import take_snapshot
from agent.publisher import rollouts
from agent.store.folder import FolderStore
from tests.support.processes import WINDOWS, Traffic, with_hook
from tests.support.trials import DIFFERENT, SAME, asker, shadow, start, trying


def test_a_trial_waits_for_traffic_outlives_a_restart_and_then_switches_in_its_window(field):
    closed = f"* * * {(datetime.now() + timedelta(days=180)).month} *"
    _, device = trying(field, window=closed)
    ask = asker(device, SAME)
    assert "in shadow, with 0 of 10 requests" in device.run("update", "--wait", expect=1).stdout
    assert [ask() for _ in range(4)] == [1] * 4
    device.wait(lambda: shadow(device)["requests"] == 4)
    second = [w for w in device.children("_worker") if w.pid != device.model("line")["worker_pid"]]
    assert len(second) == 1
    # Under Wine, no priority shows.
    assert WINDOWS or os.sched_getscheduler(second[0].pid) == os.SCHED_IDLE or second[0].nice() > os.nice(0)
    device.stop()

    assert shadow(start(device))["requests"] == 4
    with Traffic(ask) as traffic:
        device.wait(lambda: "window" in device.model("line")["update"]["step"])
        assert (set(traffic.versions), shadow(device)["outcome"]) == ({1}, "passed")
        device.run("update", "--wait")
        traffic.wait_answer_from(2)
    model = device.model("line")
    assert (model["state"], model["shadow"]["agreement"], model["shadow"]["against"]) == ("probation", 1, 1)
    assert min(model["shadow"]["live_ms"], model["shadow"]["shadow_ms"]) > 0
    assert WINDOWS or os.sched_getscheduler(model["worker_pid"]) == os.SCHED_OTHER


def test_one_that_disagrees_never_answers_and_the_fleet_hears_of_it(field, tmp_path):
    # A file is in the way, so nothing can be sent at first.
    (place := tmp_path / "field").touch()
    _, device = trying(field, reports=place, capture=True, capture_share=1, device_id="../odd id", swap="stop-first")
    with Traffic(asker(device, DIFFERENT)) as traffic:
        reason = device.wait(lambda: len(device.children("_worker")) > 1 or device.model("line")["rejected"])[0][
            "reason"
        ]
        device.wait(lambda: len([w for w in device.status()["warnings"] if "cannot be sent" in w]) == 2)
    assert set(traffic.versions) == {1}
    assert "'y' had values near enough for 0 of 10 different inputs" in reason
    device.wait(lambda: len(list((device.state / "builds").iterdir())) == 1)

    place.unlink()
    device.wait(lambda: not any("cannot be sent" in warning for warning in device.status()["warnings"]))
    (told,) = take_snapshot(FolderStore(place)).devices
    line = told.report.models["line"]
    assert (told.report.device, line.version, line.rejected[0].reason) == ("../odd id", 1, reason)
    assert (line.shadow.outcome, line.usage[0].requests >= 10, line.usage[0].p50_ms > 0) == ("failed", True, True)
    saved = next(each for each in map(np.load, place.glob("captures/*/line/1/*.npz")) if "shadow/y" in each)
    assert saved["outputs/y"][0, 0] == saved["inputs/x"][0, 0] == saved["shadow/y"][0, 0] / 2
    assert (
        json.loads(saved["about.json"]).items() >= {"version": 1, "shadow_version": 2, "reason": "disagreement"}.items()
    )

    # These two read as the scores of a sure answer and of an unsure one.
    def unsure():
        device.client.predict("line", np.float32([[0.05, 0.95], [0.45, 0.55]]))
        found = (json.loads(np.load(path)["about.json"]) for path in place.glob("captures/*/line/1/*.npz"))
        return [about for about in found if about["reason"] == "low confidence"]

    assert device.wait(unsure)[0]["confidence"] == [0.55]


def test_a_withdrawal_ends_a_trial_and_what_is_off_is_not_imported(field, tmp_path):
    team, device = trying(field)
    rollouts.roll_back(team.repository, "default", "line", None)
    device.wait(lambda: len(list((device.state / "builds").iterdir())) == 1)
    assert (shadow(device)["outcome"], device.model("line")["rejected"]) == ("abandoned", [])
    device.stop()
    # The daemon leaves without running exit handlers, but it shuts logging down first.
    hook = "import logging, sys; logging.shutdown = lambda: print(*sys.modules, flush=True)"
    (tmp_path / "sitecustomize.py").write_text(hook)
    device.env = with_hook(tmp_path)
    device.start().stop()
    assert "agent.update.updater" in device.log
    assert "agent.shadow" not in device.log
    assert "agent.telemetry" not in device.log
