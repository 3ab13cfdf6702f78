"""What an earlier release wrote still opens. The folders under tests/formats are never changed, only added to.

`python -m tests.test_formats N` writes folder N with today's code. Its keys are for this test alone.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from agent.publisher import roots
from tests.support.processes import REPO, Device, fieldmodel
from tests.support.releases import Shelf, Team, ask_line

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
        write(FORMATS / sys.argv[1], Path(work))
