"""What an exit code means. It decides whose fault a child's death is.

A crash ends a process with the code of its exception. But whoever kills one chooses the code, and Task Manager chooses
1, as does a program that fails. So a child holds an event that is set while it runs, and which Windows resets for it
if it exits by itself.
"""

import ctypes
import os
import sys
from ctypes import c_void_p
from ctypes.wintypes import BOOL, DWORD

from agent.host.windows import api

assert sys.platform == "win32"

EVENT_VARIABLE = "FIELDMODEL_RUNNING"
# What Windows itself gives the processes that it ends at a shutdown.
KILLED = 0x40010004

_CTRL_C = 0xC000013A
_LACK_OF_MEMORY = (0xC0000017, 0xC000009A, 0xC000012D)
_CRASHES = {
    0x80000003: "Breakpoint",
    0xC0000005: "Access violation",
    0xC0000006: "A page could not be read from the disk",
    0xC000001D: "Illegal instruction",
    0xC0000094: "Division by zero",
    0xC00000FD: "Stack overflow",
    0xC0000135: "A library is missing",
    0xC0000142: "A library failed to start",
    0xC0000374: "Heap corruption",
    0xC0000409: "Aborted",
    0xE06D7363: "Uncaught C++ exception",
}

_allocate_slot = api.declare(api.kernel32, "FlsAlloc", DWORD, c_void_p)
_set_slot = api.declare(api.kernel32, "FlsSetValue", BOOL, DWORD, c_void_p)


def mark_running() -> None:
    """In the child, on its main thread."""
    if event := int(os.environ.pop(EVENT_VARIABLE, 0)):
        # Windows passes a slot's value to its function when the thread exits, also by `_exit` from native code.
        _set_slot(_allocate_slot(ctypes.cast(api.kernel32.ResetEvent, c_void_p)), event)
        api.set_event(event)


def name_of_crash(code: int) -> str | None:
    is_exception = code >> 28 in (0x8, 0xC, 0xE) and code != _CTRL_C
    return _CRASHES.get(code, f"exception 0x{code:X}") if is_exception else None


def was_killed(code: int, running: api.Handle) -> bool:
    return code in (KILLED, _CTRL_C) or (api.is_signalled(running) and not name_of_crash(code))


def is_lack_of_memory(code: int) -> bool:
    return code in _LACK_OF_MEMORY
