"""Slices, as the kernel reports them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.linux


def slice_of(pid):
    return int(re.search(r"se\.slice\s*:\s*(\d+)", Path(f"/proc/{pid}/sched").read_text())[1])


@pytest.fixture
def child():
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    if version < (6, 12) or not Path("/proc/self/sched").exists() or os.sched_getscheduler(0) != os.SCHED_OTHER:
        pytest.skip("it needs Linux 6.12")
    with subprocess.Popen([sys.executable, "-S", "-c", "open(0).read()"], stdin=subprocess.PIPE) as process:
        yield process.pid


def test_background_work_has_longer_slices_than_usual_and_serving_has_shorter(child):
    from agent.host.linux import children, scheduling

    usual = slice_of(child)
    scheduling.start_at(child, "idle")
    assert os.sched_getscheduler(child) == os.SCHED_IDLE
    if children.can_leave_idle():
        # The kernel does not show the slice in the idle class.
        os.sched_setscheduler(child, os.SCHED_OTHER, os.sched_param(0))
        assert slice_of(child) > usual
        scheduling.leave_idle(child)
        assert (os.sched_getscheduler(child), slice_of(child) < usual) == (os.SCHED_OTHER, True)


def test_a_class_that_the_operator_chose_is_kept(child):
    from agent.host.linux import scheduling

    os.sched_setscheduler(child, os.SCHED_BATCH, os.sched_param(0))
    scheduling.start_at(child, "normal")
    assert os.sched_getscheduler(child) == os.SCHED_BATCH
