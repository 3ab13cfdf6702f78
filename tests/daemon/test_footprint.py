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


@pytest.mark.linux
def test_a_library_keeps_the_pages_that_the_loader_changed_even_when_they_are_swapped_out():
    from agent.host.linux.mapped_pages import unchanged_spans

    def mapping(page, anonymous=0, swapped=0):
        return (
            f"{page}000-{page + 1}000 r--p 00000000 08:01 42    /usr/lib/libz.so.1\n"
            f"Rss:    4 kB\nAnonymous:    {anonymous} kB\nLazyFree:    0 kB\n"
            f"Swap:    {swapped} kB\nSwapPss:    {swapped} kB\nVmFlags: rd mr mw me\n"
        )

    smaps = mapping(1) + mapping(2, swapped=4) + mapping(3, anonymous=4) + mapping(4)
    assert unchanged_spans(smaps.encode()) == [range(0x1000, 0x2000), range(0x4000, 0x5000)]
