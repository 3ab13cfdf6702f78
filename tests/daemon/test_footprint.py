"""What the supervisor and the worker load, which is most of their start-up time and memory."""

import re
import subprocess
import sys

import pytest

from tests.support.processes import Device, wait_for
from tests.support.releases import Team

NEVER = {"typer", "pydantic", "rich", "tuf", "cryptography", "obstore", "numpy", "PIL", "agent.client"}


def in_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()


def test_the_supervisor_installs_a_release_without_libraries_that_it_needs_only_now_and_then(shelf, tmp_path):
    team = Team(tmp_path).init()
    team.publish(shelf.pack(shelf.line_folder(), prebuild=["litert"]))
    listing = {"PYTHONPROFILEIMPORTTIME": "1"}
    device = Device(tmp_path / "device", env=listing, store=team.store, root=team.root, prefer_prebuilt=True)
    try:
        device.start().wait_live("line", 1)
        imported = set(re.findall(r"^import time:.*\| +(\S+)$", device.log, re.MULTILINE))
        wait_for(lambda: not device.children("_verify"))
    finally:
        device.kill()
    assert "agent.store.chain" in imported
    assert not imported & NEVER


def test_apscheduler_is_not_loaded_before_the_first_answer():
    code = "import sys, agent.cli.running, agent.daemon.daemon, agent.install.remote; print(*sys.modules)"
    assert not {"apscheduler", "zstandard", *NEVER} & set(in_python(code))


@pytest.mark.linux
def test_released_pages_of_libraries_leave_the_process_and_come_back_when_used():
    code = """
import numpy, psutil
from agent.host import mapped_pages
before = psutil.Process().memory_info().shared
mapped_pages.release_pages()
print(psutil.Process().memory_info().shared / before, numpy.linalg.det(2 * numpy.eye(3)))
"""
    share, determinant = map(float, in_python(code))
    assert share < 0.75
    assert determinant == pytest.approx(8)
