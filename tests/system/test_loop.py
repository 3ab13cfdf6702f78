"""Runs the example that goes round the whole loop, on real digits and three daemons."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.processes import REPO, environment, fieldmodel


@pytest.mark.timeout(1200)
def test_a_drifted_fleet_is_mended_from_its_own_evidence(tmp_path):
    folder = tmp_path / "loop"
    command = [sys.executable, REPO / "examples/loop/loop.py", folder]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr

    steps = re.split(r"^== \d\. .*\n", done.stdout, flags=re.MULTILINE)[1:]
    published, stopped, _, alarm, feedback, retrained, fixed = steps
    assert "Published digits version 1" in published
    assert "no better than chance" in stopped and "worse than version 1, beyond chance" in stopped
    assert re.search(r"Images are much brighter.*on 2 of 3 devices.*\n.*camera-1, camera-2", alarm)
    assert "The exit status was 1." in alarm
    assert "Wrote field.npz" in feedback
    new, old = re.search(r"samples: ([\d.]+)%, against ([\d.]+)% for stable version 1", retrained).groups()
    assert float(new) > max(90, float(old) + 5)
    assert "version 2: passed. By feedback" in fixed and "run run-2; " in fixed

    releases = json.loads(fieldmodel("store", "list", folder / "store", "--json").stdout)["releases"]
    assert [release["channels"]["default"]["role"] for release in releases] == ["fallback", "stable"]
    (model,) = json.loads(fieldmodel("fleet", "--reports", folder / "reports", "--json").stdout)["models"]
    assert (model["versions"][0]["version"], model["versions"][0]["devices"]) == (2, 3)
    assert "Also reads negatives" in model["versions"][0]["notes"]
