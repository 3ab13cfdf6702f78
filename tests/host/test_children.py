"""Children on a busy device, and in a bundle that is upgraded under them."""

import asyncio
import importlib.util
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from agent.errors import DeviceFault, ReleaseFault
from agent.host import spawning
from agent.host.children import Child, can_leave_idle
from agent.host.sandbox import Sandbox

pytestmark = pytest.mark.linux

_IDLE_AND_LARGE = """
import os, sys
held = [bytes(range(256)) * 100 for _ in range(15000)]
os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
os.write(int(sys.argv[2]), b".")
while True: pass
"""
_TWO_THREADS = """
import _thread, os, sys
_thread.start_new_thread(os.read, (0, 1))
os.write(int(sys.argv[2]), b".")
os.read(0, 1)
"""


@pytest.mark.parametrize("privileged", [True, False])
def test_an_idle_child_that_is_killed_ends_at_once_on_a_busy_core(tmp_path, monkeypatch, privileged):
    def refuse(*_):
        raise PermissionError

    set_scheduler = os.sched_setscheduler
    # So that it fills its memory before it is idle.
    monkeypatch.setattr(os, "sched_setscheduler", refuse)
    if (not privileged or os.geteuid()) and tuple(map(int, os.uname().release.split(".")[:2])) < (5, 15):
        pytest.skip("Without privileges that takes Linux 5.15")
    on_one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0))), sys.executable, "-c"]
    monkeypatch.setattr(spawning, "own_command", lambda: [*on_one_core, _IDLE_AND_LARGE])

    async def ends():
        child = Child("_builder", Sandbox((), str(tmp_path), priority="idle"))
        with child.channel, ExitStack() as hogs:
            assert child.channel.recv(1)
            if privileged:
                monkeypatch.setattr(os, "sched_setscheduler", set_scheduler)
            for _ in range(2):
                hog = subprocess.Popen([*on_one_core, "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE)
                hogs.enter_context(hog)
                hogs.callback(hog.kill)
                hog.stdout.readline()
            child.kill()
            return (await asyncio.wait([child.ended], timeout=15))[0]

    assert asyncio.run(ends())


@pytest.mark.skipif(not can_leave_idle(), reason="It takes root, or a limit on nice that allows it")
def test_an_idle_child_is_idle_from_its_start_and_leaves_with_all_its_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(spawning, "own_command", lambda: [sys.executable, "-S", "-c", _TWO_THREADS])

    async def policies():
        child = Child("_worker", Sandbox((), str(tmp_path), priority="idle"))
        with child.channel:
            assert child.channel.recv(1)
            threads = [int(thread.name) for thread in Path(f"/proc/{child.pid}/task").iterdir()]
            before = list(map(os.sched_getscheduler, threads))
            child.leave_idle()
            after = list(map(os.sched_getscheduler, threads))
            await child.stop()
        return before, after

    assert asyncio.run(policies()) == ([os.SCHED_IDLE] * 2, [os.SCHED_OTHER] * 2)


@pytest.mark.parametrize("change", ["dpkg unpacks", "replaced", "removed"])
@pytest.mark.parametrize("verdict", [None, ReleaseFault("It crashed.")])
def test_no_verdict_stands_if_the_bundle_changed_meanwhile(tmp_path, monkeypatch, change, verdict):
    def start():
        spec = importlib.util.find_spec("agent.host.children")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.unless_upgraded

    (executable := tmp_path / "fieldmodel").touch()
    (new := tmp_path / "new").touch()
    monkeypatch.setattr(sys, "executable", str(executable))
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(DeviceFault, match="upgraded"), start()():
        if change == "removed":
            executable.unlink()
        else:
            new.replace(f"{executable}.dpkg-new" if change == "dpkg unpacks" else executable)
        if verdict:
            raise verdict
    # What a power cut left of an upgrade must not stop updates for good.
    with pytest.raises(ReleaseFault), start()():
        raise ReleaseFault("It crashed.")
