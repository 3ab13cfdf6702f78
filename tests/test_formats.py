"""What an earlier release wrote still opens. The folders under tests/formats are never changed, only added to.

`python -m tests.test_formats N` writes folder N with today's code. Its keys are for this test alone.
"""

import math
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from agent.fleet.census import take_census
from agent.fleet.overview import summarise
from agent.publisher import rollouts, roots
from agent.store.folder import FolderStore
from tests.support.fleets import ODD, with_trial
from tests.support.processes import REPO, Device, fieldmodel, without
from tests.support.releases import Shelf, Team, X, ask_line

FORMATS = REPO / "tests/formats"


@pytest.mark.parametrize("written", sorted(FORMATS.glob("*")), ids=lambda folder: folder.name)
def test_a_store_its_keys_and_a_devices_state_still_open(written, tmp_path, devices, shelf):
    team = Team(written / "team").copy_to(tmp_path / "team")
    assert "3 releases" in fieldmodel("store", "verify", team.store, "--root", team.root).stdout

    device = devices(team, root=team.keys / "history/1.root.json")
    shutil.copytree(written / "state", device.state)
    device.start()
    assert ask_line(device.client) == 2
    model = device.model("line")
    assert (model["state"], model["pinned"], [r["version"] for r in model["rejected"]]) == ("good", 2, [3])

    # This one has to be built from the store.
    device.run("pin", "line", "1")
    assert ask_line(device.client) == 1
    roots.rotate(team.repository, ["publish"])
    assert team.publish(shelf.line(4)).manifest.version == 4
    device.wait(lambda: device.model("line")["offered"] == 4)


@pytest.mark.parametrize("written", sorted(FORMATS.glob("*/fleet")), ids=lambda folder: folder.parent.name)
def test_a_trial_a_report_and_a_capture_still_open(written, tmp_path, devices):
    shutil.copytree(written, copy := tmp_path / "fleet")
    (line,) = summarise(take_census(FolderStore(copy / "field"), math.inf), {})["models"]
    assert (line["versions"][0]["requests"], line["shadow"][0]["outcomes"]) == (2, {"running": 1})

    team = Team(copy / "team")
    assert team.repository.read().entry("default", "line").candidate.since
    device = devices(team, state=copy / "state", reports=copy / "field", capture=True, device_id="kept").start()
    shadow = device.model("line")["shadow"]
    assert (shadow["outcome"], shadow["requests"], shadow["min_count"], shadow["agreement"]) == ("running", 2, 3, 0.5)
    (capture,) = device.wait(lambda: list(copy.glob("field/captures/kept/line/1/*.npz")))
    assert np.load(capture)["shadow/y"].tolist() == [[-1000, 1]]
    device.wait(lambda: device.client.predict("line", X).version == 2)


@pytest.mark.parametrize("written", sorted(FORMATS.glob("*/prebuilt")), ids=lambda folder: folder.parent.name)
def test_a_prebuilt_release_still_serves_without_tensorflow(written, tmp_path, devices):
    device = devices(Team(written), env=without(tmp_path / "slim", "tensorflow")).start()
    assert device.wait_live("line", 1)["engine"] == "litert"
    assert ask_line(device.client) == 1


def write_prebuilt(folder, scratch):
    shelf, team = Shelf(scratch / "shelf"), Team(folder).init()
    team.publish(shelf.pack(shelf.line_folder(), prebuild=["litert"]))
    for key in team.keys.rglob("*.key"):
        key.unlink()


def write_fleet(folder, scratch):
    shelf, team = Shelf(scratch / "shelf"), Team(folder / "team").init()
    team.publish(shelf.line(1))
    team.publish(with_trial(shelf.line(1, twist=ODD), share=1, min_count=3, min_agreement=0.5), percent=0)
    rollouts.set_share(team.repository, "default", "line", 100)
    settings = {"state": folder / "state", "reports": folder / "field", "capture": True, "device_id": "kept"}
    device = Device(scratch, store=team.store, root=team.root, probation=0, heartbeat=0.5, **settings).start()
    try:
        device.wait(lambda: "in shadow" in (device.model("line")["update"] or {}).get("step", ""))
        # In the way of uploads, so that the capture stays on the device.
        (blocker := folder / "field/captures").touch()
        for x in (1000, 1):
            device.client.predict("line", np.float32([[x, 1]]))
        device.wait(lambda: device.status()["reports"]["captured"] and device.model("line")["shadow"]["requests"] == 2)
        device.wait_polls(5)
    finally:
        device.stop()
    blocker.unlink()
    for unneeded in ("publish.key", "offline/root.key", "offline/root-spare.key"):
        (team.keys / unneeded).unlink()


def write(folder, scratch):
    shelf, team = Shelf(scratch / "shelf"), Team(folder / "team").init()
    shutil.copy(team.root, scratch)
    roots.rotate(team.repository, ["rollout"])
    team.publish(shelf.line(1))
    team.publish(shelf.line(2))
    team.publish(shelf.line(3, on_import="raise ValueError"), percent=100)
    device = Device(scratch, store=team.store, root=scratch / "root.json", state=folder / "state", probation=0).start()
    try:
        device.wait_live("line", 2)
        device.run("pin", "line", "2")
    finally:
        device.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        if not (FORMATS / sys.argv[1]).exists():
            write(FORMATS / sys.argv[1], Path(work))
        for name, write_part in (("fleet", write_fleet), ("prebuilt", write_prebuilt)):
            if not (part := FORMATS / sys.argv[1] / name).exists():
                write_part(part, Path(work))
