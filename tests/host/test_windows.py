"""Children, access lists and requests to stop, on Windows. Wine enforces no token, limit or priority."""

import _winapi
import asyncio
import ctypes
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from agent.engines.timing import measure
from agent.host import files, signals, spawning, usage
from agent.host.children import Child
from agent.host.sandbox import Sandbox
from agent.host.windows import access, api, jobs, tokens, users
from agent.host.windows.signals import request_reload, request_stop
from tests.support.processes import wait_for

pytestmark = pytest.mark.windows

_START = """
import ctypes, os, subprocess, sys, time
from agent.host import transport
from agent.host.windows.sandbox import settle_in
channel = transport.adopt(int(sys.argv[2]))
settle_in()
"""
_SLEEPER = "subprocess.Popen([sys.executable, '-Sc', 'import time; time.sleep(600)'], creationflags=8)"


@pytest.fixture
def run_child(tmp_path, monkeypatch):
    """Runs `code` as a child, and `watch` beside it. Returns the child once it has ended."""

    def run(code, watch=None, **limits):
        monkeypatch.setattr(spawning, "own_command", lambda: [sys.executable, "-c", _START + code])

        async def main():
            child = Child("_builder", Sandbox((), str(tmp_path), **limits))
            with child.channel:
                try:
                    if watch:
                        watch(child)
                    await asyncio.wait([child.ended], timeout=60)
                finally:
                    await child.stop()
            return child

        return asyncio.run(main())

    return run


@pytest.mark.parametrize(
    ("code", "ending"),
    [
        ("print('läuft 模型'); sys.exit(1)", "exited with status 1, after printing: läuft 模型"),
        ("ctypes.cdll.ucrtbase._exit(1)", "exited with status 1"),
        ("import faulthandler; faulthandler._read_null()", "crashed (Access violation)"),
        ("ctypes.windll.kernel32.TerminateProcess(ctypes.c_void_p(-1), 0xC0000017)", "ran out of memory"),
    ],
)
def test_a_child_that_fails_is_not_taken_for_killed(run_child, code, ending):
    child = run_child(code)
    assert child.describe_exit().startswith(ending)
    assert (child.killed_from_outside, child.ran_out_of_memory) == (False, "memory" in ending)


def test_a_kill_is_known_by_more_than_its_code_and_takes_all_descendants(run_child):
    grandchild = []

    def kill(child):
        grandchild.append(psutil.Process(int(child.channel.recv(20))))
        # With code 1, as Task Manager does.
        with api.Handle(_winapi.OpenProcess(1, False, child.pid)) as process:
            _winapi.TerminateProcess(process.value, 1)

    child = run_child(f"channel.send(b'%d' % {_SLEEPER}.pid); time.sleep(600)", kill)
    assert (child.killed_from_outside, child.describe_exit()) == (True, "was killed")
    assert not grandchild[0].is_running()


def test_a_child_dies_with_its_parent(tmp_path):
    parent = f"""
import asyncio, sys
from agent.host import spawning, children, sandbox
spawning.own_command = lambda: [sys.executable, "-Sc", "import time; time.sleep(600)"]
async def main():
    print(children.Child("_worker", sandbox.Sandbox((), {str(tmp_path)!r})).pid, flush=True)
    await asyncio.sleep(600)
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", parent], stdout=subprocess.PIPE) as process:
        child = psutil.Process(int(process.stdout.readline()))
        process.kill()
    child.wait(30)


def test_a_child_has_its_memory_limit_and_none_of_our_variables_or_handles(run_child, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    code = """
from agent.host.memory import GrowthLimit
with GrowthLimit(1 << 30):
    bytes(1000)
assert not ctypes.windll.kernel32.GetConsoleWindow(), "console"
assert time.monotonic is time.perf_counter
assert "AWS_SECRET_ACCESS_KEY" not in os.environ
channel.send(b".")
channel.recv(1)
"""
    held = (tmp_path / "held").open("wb")
    os.set_inheritable(held.fileno(), True)

    def delete(child):
        child.channel.recv(1)
        held.close()
        (tmp_path / "held").unlink()
        with suppress(OSError):
            child.channel.send(b".")

    assert run_child(code, delete, priority="idle").describe_exit() == "exited with status 0"


def test_the_meter_tells_work_from_waiting_and_counts_descendants(run_child):
    spin = "import time\\nwhile time.process_time() < 1: pass"
    code = f"channel.recv(1); subprocess.run([sys.executable, '-Sc', '{spin}'], creationflags=8); channel.send(b'.')"

    def watch(child):
        meter = usage.UsageMeter(child.pid)

        def reaches(condition):
            def sampled():
                time.sleep(0.1)
                meter.sample()
                return condition()

            wait_for(sampled)

        reaches(lambda: meter.blocked > 0.5)
        before = meter.cpu
        child.channel.send(b".")
        reaches(lambda: meter.cpu > before + 0.5)
        assert meter.memory > 1 << 20

    run_child(code, watch)


def test_the_machine_is_measured():
    assert usage.total_memory() == psutil.virtual_memory().total
    assert 1 << 20 < usage.own_memory() <= usage.own_peak_memory()
    assert 0 < usage.free_memory() <= usage.total_memory()
    assert 1 <= usage.cores() <= os.cpu_count()
    assert ctypes.sizeof(jobs.Limits) == 144


def test_a_confined_token_is_no_administrators(tmp_path):
    with tokens.identity_for(Sandbox((), str(tmp_path))).token as token:
        assert api.user_of(token) == api.own_sid()
        listed = api.token_information(token, 2)
        groups = (tokens._Group * listed[0][0]).from_buffer(listed, 8)
        enabled = [api.text_of_sid(group.sid) for group in groups if group.attributes & 4]
    assert "S-1-1-0" in enabled
    assert "S-1-5-32-544" not in enabled


@pytest.fixture
def stored(monkeypatch):
    """Sets what a file's security is, and returns what is then written. Wine keeps neither labels nor protection."""

    def store(sddl):
        written = []
        monkeypatch.setattr(access, "read", lambda _: access.Security.parse(sddl.replace("US", access._us())))
        monkeypatch.setattr(access, "write", lambda _, new: written.append(new.replace(access._us(), "US")))
        return written

    return store


_PRIVATE = "D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICI;FA;;;US)"
_SECRET = "S:(ML;OIIO;NRNW;;;ME)"
_SCRATCH = "S-1-0-1-2-3-4-5"
_WRITABLE = f"{_PRIVATE}(A;OICI;0x1301bf;;;{_SCRATCH})S:(ML;OICI;NW;;;LW)"
_IN_PROFILE = "O:USD:AI(A;OICIID;FA;;;SY)(A;OICIID;FA;;;US)"
_TEMPORARY = "D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICI;FA;;;OW)"


@pytest.mark.parametrize(
    ("change", "before", "after"),
    [
        (access.make_private, "O:BAD:AI(A;OICIID;0x1301bf;;;AU)", _PRIVATE + _SECRET),
        (access.make_private, f"O:S-1-5-21-1-2-3-1234{_PRIVATE}{_SECRET}", f"O:US{_PRIVATE}{_SECRET}"),
        (access.make_private, f"O:BA{_PRIVATE}{_SECRET}", None),
        # Workers are using it.
        (access.make_private, f"O:US{_WRITABLE}", None),
        (access.let_children_read, _IN_PROFILE, None),
        (access.let_children_read, f"{_IN_PROFILE}S:AI(ML;OIIOID;NWNR;;;ME)", "S:(ML;OIIO;NW;;;ME)"),
        (access.let_children_read, f"O:BA{_TEMPORARY}", f"{_TEMPORARY}(A;OICI;FA;;;US)"),
        (lambda path: access.let_children_write(path, _SCRATCH), f"O:US{_PRIVATE}{_SECRET}", _WRITABLE),
        (lambda path: access.let_children_write(path, _SCRATCH), f"O:US{_WRITABLE}", None),
    ],
)
def test_security_changes_only_as_far_as_it_must(tmp_path, stored, change, before, after):
    written = stored(before)
    change(tmp_path)
    assert written == ([after] if after else [])


def test_windows_takes_those_changes(tmp_path):
    files.make_private(tmp_path)
    access.let_children_write(tmp_path, _SCRATCH)
    files.write(tmp_path / "key", b"", 0o600)
    assert not any(map(access.read(tmp_path / "key").allows, ("WD", "AU", "BU")))


def test_a_services_account_follows_from_its_name():
    # The one that Microsoft documents.
    assert users.service_sid("TrustedInstaller") == "S-1-5-80-956008885-3418522649-1831038044-1853292631-2271478464"


def test_a_stop_that_comes_early_is_kept_and_each_reload_is_heard():
    async def main():
        heard = asyncio.Queue()
        request_stop()
        signals.on_stop(asyncio.get_running_loop(), lambda: heard.put_nowait("stop"))
        signals.on_reload(asyncio.get_running_loop(), lambda: heard.put_nowait("reload"))
        assert await heard.get() == "stop"
        for _ in range(2):
            request_reload(os.getpid())
            assert await heard.get() == "reload"

    asyncio.run(asyncio.wait_for(main(), 30))


def test_a_call_that_is_shorter_than_the_cpu_clocks_step_still_costs_time():
    assert 0 < measure(lambda: sum(range(100)), threads=1).cpu_seconds < usage.CPU_CLOCK_STEP / 200
