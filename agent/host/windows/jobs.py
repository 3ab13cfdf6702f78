"""Job Objects, which hold a child and all that it starts.

Only we have a handle to a child's job, which kills its processes when that closes, however we die. For its
`GrowthLimit` the child makes another job inside that one. Neither has limits on the user interface, since Windows nests
no job that has those, and the daemon may itself be in one.
"""

import ctypes
import sys
from ctypes import byref, c_int64, c_size_t, c_void_p, sizeof
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR
from typing import Any

from agent.host.windows import api

assert sys.platform == "win32"

_ACCOUNTING = 1
_COMPLETION_PORT = 7
_EXTENDED_LIMITS = 9
_PROCESS_MEMORY = 0x100
_JOB_MEMORY = 0x200
_NO_CRASH_DIALOG = 0x400
_KILL_ON_CLOSE = 0x2000

_create = api.declare(api.kernel32, "CreateJobObjectW", HANDLE, c_void_p, LPCWSTR)
_set = api.declare(api.kernel32, "SetInformationJobObject", BOOL, HANDLE, DWORD, c_void_p, DWORD)
_query = api.declare(api.kernel32, "QueryInformationJobObject", BOOL, HANDLE, DWORD, c_void_p, DWORD, c_void_p)
_assign = api.declare(api.kernel32, "AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
terminate = api.declare(api.kernel32, "TerminateJobObject", BOOL, HANDLE, DWORD)


class Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (
        ("time_limits", c_int64 * 2),
        ("flags", DWORD),
        ("other_limits", c_size_t * 5),
        ("io_counters", c_int64 * 6),
        ("process_memory", c_size_t),
        ("job_memory", c_size_t),
        ("peaks", c_size_t * 2),
    )


class _Accounting(ctypes.Structure):
    _fields_ = (("times", c_int64 * 4), ("totals", DWORD * 2), ("active", DWORD), ("terminated", DWORD))


def _apply(job: int | HANDLE, kind: int, value: Any) -> None:
    _set(job, kind, byref(value), sizeof(value))


def create(memory: int, port: api.Handle) -> api.Handle:
    """What happens in it, and in any job inside it, is posted to `port`."""
    job = api.Handle(_create(None, None))
    _apply(job, _EXTENDED_LIMITS, Limits(flags=_KILL_ON_CLOSE | _NO_CRASH_DIALOG | _JOB_MEMORY, job_memory=memory))
    _apply(job, _COMPLETION_PORT, (c_void_p * 2)(None, port.value))
    return job


def join_new() -> int:
    """Put this process in a job of its own, for as long as it lives."""
    job: int = _create(None, None)
    _assign(job, api.CURRENT_PROCESS)
    return job


def process_memory_limit(size: int | None) -> Limits:
    return Limits(flags=_PROCESS_MEMORY, process_memory=size) if size else Limits()


def set_limits(job: int, limits: Limits) -> None:
    _apply(job, _EXTENDED_LIMITS, limits)


def active_processes(job: api.Handle) -> int:
    accounts = _Accounting()
    _query(job, _ACCOUNTING, byref(accounts), sizeof(accounts), None)
    return int(accounts.active)
