"""Watches and ends a child's process group."""

import asyncio
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from agent.host.linux import scheduling, usage
from agent.host.linux.spawning import Process
from agent.host.sandbox_spec import Sandbox

assert sys.platform == "linux"

# Where libraries look for a home and for temporary files.
SCRATCH_VARIABLES = ("HOME", "TMPDIR")

# A killed child in the idle class has this long to end without taking a CPU from anyone.
_IDLE_EXIT_SECONDS = 0.25
_PIDFD_OPEN = 434
_PROCESS_MRELEASE = 448


class Group:
    def __init__(self, process: Process, sandbox: Sandbox, on_output: Callable[[bytes], None]) -> None:
        self._process = process
        self._on_output = on_output
        self._oom_kills = usage.oom_kills()
        self._is_idle = sandbox.priority == "idle"
        self._loop = asyncio.get_running_loop()
        # From here, so that it holds for Python's own start too.
        with suppress(OSError):
            scheduling.start_at(process.pid, sandbox.priority)
        assert process.stdout is not None
        self._output = process.stdout.fileno()
        os.set_blocking(self._output, False)
        self._loop.add_reader(self._output, self._read_output)

    def leave_idle(self) -> None:
        if self._process.returncode is None:
            with suppress(FileNotFoundError):
                scheduling.leave_idle(self._process.pid)
            self._is_idle = False

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            if self._is_idle:
                self._loop.call_later(_IDLE_EXIT_SECONDS, self._speed_up_exit)

    def wait(self) -> None:
        # Not reaped yet, so the group's id cannot have gone to another process when we kill what is left of it.
        os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)

    def close(self) -> None:
        self.kill()
        self._read_output()
        self._loop.remove_reader(self._output)
        self._process.__exit__(None, None, None)

    def was_killed(self) -> bool:
        return self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)

    def lacked_memory(self) -> bool:
        return self._process.returncode == -signal.SIGKILL and usage.oom_kills() > self._oom_kills

    def describe_exit(self) -> str:
        code = self._process.returncode
        if self.was_killed():
            return f"was killed (signal {-code})"
        return f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"

    def _speed_up_exit(self) -> None:
        try:
            self.leave_idle()
        except PermissionError:
            # From Linux 5.15 anyone may free a killed child's memory, which is most of the work.
            if (process := _syscall(_PIDFD_OPEN, self._process.pid)) >= 0:
                threading.Thread(target=_free_memory, args=(process,), daemon=True).start()

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            if not (data := os.read(self._output, 65536)):
                self._loop.remove_reader(self._output)
            self._on_output(data)


@cache
def can_leave_idle() -> bool:
    """Root and the service can. The kernel asks the same right of a thread that takes back one step of nice."""

    def step_down_and_up() -> bool:
        try:
            os.nice(1)
            os.nice(-1)
        except PermissionError:
            return False
        return True

    # On Linux each thread has its own nice value, so a refusal costs the process nothing.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(step_down_and_up).result()


def _free_memory(process: int) -> None:
    _syscall(_PROCESS_MRELEASE, process)
    os.close(process)


def _syscall(number: int, target: int) -> int:
    return int(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (number, target, 0))))
