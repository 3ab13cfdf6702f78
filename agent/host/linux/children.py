"""Watches and ends a child's process group."""

import asyncio
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from agent.host.linux import usage
from agent.host.linux.spawning import Process
from agent.host.sandbox_spec import Sandbox

assert sys.platform == "linux"

# Where libraries look for a home and for temporary files.
SCRATCH_VARIABLES = ("HOME", "TMPDIR")

_PIDFD_OPEN = 434
_PROCESS_MRELEASE = 448


class Group:
    def __init__(self, process: Process, sandbox: Sandbox, on_output: Callable[[bytes], None]) -> None:
        self._process = process
        self._on_output = on_output
        self._oom_kills = usage.oom_kills()
        self._is_idle = sandbox.priority == "idle"
        assert process.stdout is not None
        self._output = process.stdout.fileno()
        os.set_blocking(self._output, False)
        asyncio.get_running_loop().add_reader(self._output, self._read_output)

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            if self._is_idle:
                _speed_up_exit(self._process.pid)

    def wait(self) -> None:
        # Not reaped yet, so the group's id cannot have gone to another process when we kill what is left of it.
        os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)

    def close(self) -> None:
        self.kill()
        self._read_output()
        asyncio.get_running_loop().remove_reader(self._output)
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

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            if not (data := os.read(self._output, 65536)):
                asyncio.get_running_loop().remove_reader(self._output)
            self._on_output(data)


def _speed_up_exit(pid: int) -> None:
    """For a child that has been killed, and not reaped."""
    with suppress(OSError):
        try:
            for thread in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208
                with suppress(ProcessLookupError):
                    os.sched_setscheduler(int(thread), os.SCHED_OTHER, os.sched_param(0))
        except PermissionError:
            # That is for root and the service. From Linux 5.15 anyone may free its memory, which is most of the work.
            if (process := _syscall(_PIDFD_OPEN, pid)) >= 0:
                threading.Thread(target=_free_memory, args=(process,), daemon=True).start()


def _free_memory(process: int) -> None:
    _syscall(_PROCESS_MRELEASE, process)
    os.close(process)


def _syscall(number: int, target: int) -> int:
    return int(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (number, target, 0))))
