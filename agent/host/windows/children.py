"""Watches and ends a child's job."""

import asyncio
import math
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_size_t, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE

from agent.host.sandbox_spec import Sandbox
from agent.host.windows import api, exits, jobs
from agent.host.windows.spawning import Process

assert sys.platform == "win32"

# Where libraries look for a home and for temporary files.
SCRATCH_VARIABLES = ("HOME", "USERPROFILE", "LOCALAPPDATA", "TMPDIR", "TEMP", "TMP")

# What a job posts.
_EXITS = (7, 8)
_MEMORY_LIMITS = (9, 10)
# A death that comes this soon after a refused allocation is put down to it. Windows' C++ aborts without a word.
_AFTER_REFUSAL_SECONDS = 2
_LAST_OF_JOB_SECONDS = 5

_next_message = api.declare(
    api.kernel32, "GetQueuedCompletionStatus", BOOL, HANDLE, c_void_p, c_void_p, c_void_p, DWORD, checked=False
)
_set_priority = api.declare(api.kernel32, "SetPriorityClass", BOOL, HANDLE, DWORD, checked=False)


def can_leave_idle() -> bool:
    return True


class Group:
    def __init__(self, process: Process, sandbox: Sandbox, on_output: Callable[[bytes], None]) -> None:
        self._process = process
        self._code = 0
        self._was_killed = False
        self._was_refused_memory = False
        # Held while handles are used that `close` would take away.
        self._lock = threading.Lock()
        self._has_ended = False
        loop = asyncio.get_running_loop()
        self._reader = threading.Thread(target=self._read_output, args=(loop, on_output), daemon=True)
        self._reader.start()

    def leave_idle(self) -> None:
        with self._lock:
            if not self._has_ended:
                _set_priority(self._process.handle, subprocess.NORMAL_PRIORITY_CLASS)

    def kill(self) -> None:
        with self._lock:
            if not self._has_ended:
                # At idle priority on a busy device it would take long to die.
                _set_priority(self._process.handle, subprocess.NORMAL_PRIORITY_CLASS)
                jobs.terminate(self._process.job, exits.KILLED)

    def wait(self) -> None:
        """Until its whole job is gone, and with that every file that it had open."""
        process = self._process
        refused_at = self._follow_job()
        api.is_signalled(process.handle, None)
        self._code = process.poll() or 0
        self._was_killed = exits.was_killed(self._code, process.running)
        self._was_refused_memory = time.monotonic() - refused_at < _AFTER_REFUSAL_SECONDS
        self.kill()
        deadline = time.monotonic() + _LAST_OF_JOB_SECONDS
        while jobs.active_processes(process.job) and time.monotonic() < deadline:
            time.sleep(0.005)
        self._reader.join(_LAST_OF_JOB_SECONDS)
        with self._lock:
            self._has_ended = True
            process.close()

    def close(self) -> None:
        self.kill()

    def was_killed(self) -> bool:
        return self._was_killed

    def lacked_memory(self) -> bool:
        has_failed = bool(self._code) and not self._was_killed
        return exits.is_lack_of_memory(self._code) or (has_failed and self._was_refused_memory)

    def describe_exit(self) -> str:
        if self._was_killed:
            return "was killed"
        crash = exits.name_of_crash(self._code)
        return f"crashed ({crash})" if crash else f"exited with status {self._code}"

    def _follow_job(self) -> float:
        """Until the child ends. Returns when an allocation last ran into a job's limit."""
        refused_at = -math.inf
        kind = DWORD()
        pid = c_size_t()
        while True:
            # Windows does not promise to deliver these, so the process is looked at too.
            if not _next_message(self._process.port, byref(kind), byref(c_size_t()), byref(pid), 1000):
                if api.is_signalled(self._process.handle):
                    return refused_at
            elif kind.value in _MEMORY_LIMITS:
                refused_at = time.monotonic()
            elif kind.value in _EXITS and pid.value == self._process.pid:
                return refused_at

    def _read_output(self, loop: asyncio.AbstractEventLoop, on_output: Callable[[bytes], None]) -> None:
        # The loop may have closed.
        with suppress(RuntimeError, OSError), self._process.output as output:
            while data := output.read(65536):
                loop.call_soon_threadsafe(on_output, data)
