"""Sets how soon a child gets a core, and how soon it gives one up.

The idle class gives way at once only within its own session or cgroup. A service has its own, so a caller would wait
for a builder's slice to end, which takes milliseconds. But from Linux 6.12, a thread that wakes need not wait for one
whose slice is longer than its own. So background work has long slices, and serving has short ones. Neither changes
anyone's share of the time, or needs a privilege.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress

from agent.host.sandbox_spec import Priority

assert sys.platform == "linux"

# The usual slice is 0.7 to 2.8 ms, by the number of cores.
_SLICE_NANOSECONDS: dict[Priority, int] = {"normal": 500_000, "low": 20_000_000, "idle": 20_000_000}
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
# Its size, the class, flags, nice, a real-time priority, the slice, and two fields for the deadline class.
_SCHED_ATTR = struct.Struct("=IIQiIQQQ")


def start_at(pid: int, priority: Priority) -> None:
    """For a new child, which has the daemon's class so far."""
    for thread in _threads(pid):
        with suppress(ProcessLookupError):
            _set_slice(thread, priority)
            if priority == "idle":
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))


def leave_idle(pid: int) -> None:
    """Raises PermissionError where that is not allowed."""
    for thread in _threads(pid):
        with suppress(ProcessLookupError):
            os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))
            _set_slice(thread, "normal")


def _threads(pid: int) -> Iterator[int]:
    """Also one that is started meanwhile."""
    done: set[int] = set()
    while threads := set(map(int, os.listdir(f"/proc/{pid}/task"))) - done:  # noqa: PTH208
        yield from threads
        done |= threads


def _set_slice(thread: int, priority: Priority) -> None:
    """It can be set only in the normal class, and lasts through a change to the idle one."""
    number = _SCHED_SETATTR.get(os.uname().machine)
    if number is None or os.sched_getscheduler(thread) != os.SCHED_OTHER:
        return
    nice = os.getpriority(os.PRIO_PROCESS, thread)
    attributes = _SCHED_ATTR.pack(_SCHED_ATTR.size, os.SCHED_OTHER, 0, nice, 0, _SLICE_NANOSECONDS[priority], 0, 0)
    # Python has no call for this. A refusal is ignored, since the thread then just keeps the usual slice.
    ctypes.CDLL(None).syscall(ctypes.c_long(number), ctypes.c_long(thread), attributes, ctypes.c_long(0))
