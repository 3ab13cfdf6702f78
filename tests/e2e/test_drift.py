"""Drift on a real daemon: from `publish` to `fleet`, through a crash, a restart and a swap."""

import json

import numpy as np
import psutil
import urllib3

from agent.fleet.snapshot import take_snapshot
from agent.store.folder import FolderStore
from tests.support.drift import digits, write_digits_model
from tests.support.processes import fieldmodel

FIELD = digits().rows[600:]
DARK = FIELD * np.float32(0.3)


def test_darkened_pictures_raise_an_alarm_that_lasts_until_a_version_for_them_is_live(team, devices, tmp_path):
    def publish(folder, *options):
        return fieldmodel("publish", folder, "--store", team.store, "--keys", team.keys, *options).stdout

    def drift():
        return device.model("digits")["drift"]

    def on_a_lane(rows):
        for row in rows:
            device.client.predict("digits", row[None])

    np.savez(tmp_path / "reference.npz", images=digits().rows[:600])
    said = publish(write_digits_model(tmp_path / "model", samples=4), "--reference", tmp_path / "reference.npz")
    assert "a reference of 600 rows" in said
    # Of the reference's 1.8 MB, only its profile is there.
    assert sum(path.stat().st_size for path in team.store.rglob("*") if path.is_file()) < 80_000

    device = devices(team, reports=tmp_path / "field", http="127.0.0.1:0", probation=0, threads=1).start()
    assert device.wait_live("digits", 1)["drift"]["state"] == "unknown"
    on_a_lane(FIELD[:200])
    device.wait(lambda: drift()["state"] == "ok")

    with urllib3.PoolManager() as http:
        url = f"http://{device.status()['listeners']['http']}"
        for row in DARK[:500]:
            answer = http.request("POST", f"{url}/v1/models/digits:predict", json={"instances": [row.tolist()]})
            assert answer.status == 200
        device.wait(lambda: drift()["state"] == "drifted")
        metrics = http.request("GET", f"{url}/metrics").data.decode()
    assert 'fieldmodel_drift_state{model="digits",state="drifted"} 1.0' in metrics
    assert 'cause="brightness",direction="lower",measure="images.brightness",model="digits"} 1.0' in metrics
    assert "Images are much darker than the reference." in device.run("status").stdout
    since = drift()["since"]

    def reported():
        found = take_snapshot(FolderStore(tmp_path / "field")).devices
        return found and found[0].report.models["digits"].drift.state

    device.wait(lambda: reported() == "drifted")
    shown = json.loads(fieldmodel("fleet", "--reports", tmp_path / "field", "--check", "--json", expect=1).stdout)
    assert "much darker than the reference, on 1 of 1 device" in shown["models"][0]["drift"]["alarms"][0]["text"]

    psutil.Process(device.model("digits")["worker_pid"]).kill()
    device.wait(lambda: device.model("digits")["worker_restarts"])
    on_a_lane(DARK[:10])
    assert (drift()["state"], drift()["since"]) == ("drifted", since)
    device.stop()
    device.start().wait_live("digits", 1)
    on_a_lane(DARK[:10])
    assert (drift()["state"], drift()["since"]) == ("drifted", since)

    # This release has no profile, like one from an older publisher. The device makes one from its samples.
    publish(write_digits_model(tmp_path / "retrained", gain=0.3), "--no-check")
    assert device.wait_live("digits", 2)["drift"]["state"] == "unknown"
    on_a_lane(DARK[:200])
    device.wait(lambda: drift()["state"] == "ok")
    assert (drift()["reference_samples"], drift()["since"]) == (200, None)
