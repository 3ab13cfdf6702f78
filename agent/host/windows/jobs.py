"""Job Objects, which hold a child and all that it starts.

A child is in two. The inner one is ours alone: it kills its processes when our handle to it closes, however we die, and
it caps their memory and keeps them from the desktop. The child has a handle to the outer one, on which it sets its own
`GrowthLimit`. It could not make that one itself, since Windows nests no job inside one that has limits on the desktop.
"""

import ctypes
import sys
from ctypes import byref, c_int64, c_size_t, c_void_p, sizeof
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR
from typing import Any

from agent.host.windows import api

assert sys.platform == "win32"

# Holds the child's handle to its outer job.
OUTER_JOB_VARIABLE = "FIELDMODEL_JOB"

_ACCOUNTING = 1
_DESKTOP_LIMITS = 4
_COMPLETION_PORT = 7
_EXTENDED_LIMITS = 9
_PROCESS_MEMORY = 0x100
_JOB_MEMORY = 0x200
_NO_CRASH_DIALOG = 0x400
_KILL_ON_CLOSE = 0x2000
# Others' windows, the clipboard, system and display settings, global atoms, desktops, and logging off.
_ALL_DESKTOP_LIMITS = 0xFF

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


def create_outer(port: api.Handle) -> api.Handle:
    """What happens in it, and in the inner job, is posted to `port`."""
    job = api.Handle(_create(None, None))
    _apply(job, _COMPLETION_PORT, (c_void_p * 2)(None, port.value))
    return job


def create_inner(memory: int, *, confined: bool) -> api.Handle:
    job = api.Handle(_create(None, None))
    _apply(job, _EXTENDED_LIMITS, Limits(flags=_KILL_ON_CLOSE | _NO_CRASH_DIALOG | _JOB_MEMORY, job_memory=memory))
    if confined:
        _apply(job, _DESKTOP_LIMITS, DWORD(_ALL_DESKTOP_LIMITS))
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
