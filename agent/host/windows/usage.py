"""Processor time and memory on Windows."""

import ctypes
import sys
from collections.abc import Iterator
from ctypes import byref, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from ctypes.wintypes import BOOL, DWORD, HANDLE
from typing import NamedTuple

from agent.host.windows import api

assert sys.platform == "win32"

CPU_CLOCK_STEP = 1 / 64

_SYSTEM_PROCESSES = 5
_LENGTH_MISMATCH = 0xC0000004
_TICKS = 10_000_000
# States of a thread. Wine leaves every thread in the first.
_INITIALIZED = 0
_WAITING = 5
_NOT_RUNNABLE = (_INITIALIZED, 4, _WAITING)
# Reasons for waiting.
_PAGING = (1, 2, 8, 9)
_SUSPENDED = (5, 12)
# For IsProcessorFeaturePresent.
_FEATURES = {"sse4_2": 38, "avx": 39, "avx2": 40, "avx512f": 41}

_query_system = api.declare(api.ntdll, "NtQuerySystemInformation", DWORD, DWORD, c_void_p, DWORD, c_void_p)
_memory_status = api.declare(api.kernel32, "GlobalMemoryStatusEx", BOOL, c_void_p)
_process_memory = api.declare(api.kernel32, "K32GetProcessMemoryInfo", BOOL, HANDLE, c_void_p, DWORD)
_affinity = api.declare(api.kernel32, "GetProcessAffinityMask", BOOL, HANDLE, c_void_p, c_void_p)
_has_feature = api.declare(api.kernel32, "IsProcessorFeaturePresent", BOOL, DWORD, checked=False)


class _Process(ctypes.Structure):
    """SYSTEM_PROCESS_INFORMATION. Its threads follow it."""

    _fields_ = (
        ("next", DWORD),
        ("threads", DWORD),
        ("_counts", c_int64 * 3),
        ("created", c_int64),
        ("times", c_int64 * 2),
        ("_name_and_priority", c_size_t * 3),
        ("pid", c_size_t),
        ("parent", c_size_t),
        ("_handles_and_sizes", c_size_t * 6),
        ("working_set", c_size_t),
        ("_quotas", c_size_t * 7),
        ("io", c_int64 * 6),
    )


class _Thread(ctypes.Structure):
    """SYSTEM_THREAD_INFORMATION."""

    _fields_ = (("_times_and_ids", c_int64 * 8), ("_switches", DWORD), ("state", DWORD), ("reason", DWORD))


class _MemoryStatus(ctypes.Structure):
    _fields_ = (
        ("length", DWORD),
        ("_load", DWORD),
        ("total", c_uint64),
        ("available", c_uint64),
        ("_commit_limit", c_uint64),
        ("commit_left", c_uint64),
        ("_virtual", c_uint64 * 3),
    )


class _OwnMemory(ctypes.Structure):
    """PROCESS_MEMORY_COUNTERS."""

    _fields_ = (
        ("_size_and_faults", DWORD * 2),
        ("peak", c_size_t),
        ("working_set", c_size_t),
        ("_quotas", c_size_t * 4),
        ("committed", c_size_t),
        ("_peak_committed", c_size_t),
    )


class _Identity(NamedTuple):
    """Windows soon gives a dead process's id to another."""

    created: int
    pid: int


class Processes:
    """A process and its descendants, or without `descendants` that process alone.

    They are read from the system's table, which alone says whether a thread is waiting for a CPU.
    """

    def __init__(self, leader: int, *, descendants: bool) -> None:
        self._leader = leader
        self._descendants = descendants
        # Also of those that have ended.
        self._ticks: dict[_Identity, int] = {}
        self._threads: list[_Thread] = []
        self._transferred = 0
        self._has_run = False
        self._has_transferred = False

    def read(self) -> tuple[float, int]:
        members = self._members()
        before = sum(self._ticks.values())
        self._ticks |= {identity: sum(process.times) for identity, (process, _) in members.items()}
        ticks = sum(self._ticks.values())
        transferred = sum(sum(process.io[3:5]) for process, _ in members.values())
        self._has_run = ticks > before
        self._has_transferred = transferred - self._transferred >= 1 << 16
        self._transferred = transferred
        self._threads = [thread for _, threads in members.values() for thread in threads]
        return ticks / _TICKS, max((process.working_set for process, _ in members.values()), default=0)

    def are_held_up(self, *, by_a_stop: bool) -> bool:
        excuses = _PAGING + _SUSPENDED if by_a_stop else _PAGING
        for thread in self._threads:
            if thread.state not in _NOT_RUNNABLE or (thread.state == _WAITING and thread.reason in excuses):
                return True
            # Where the state says nothing, whatever runs at all is taken to want more.
            if thread.state == _INITIALIZED and self._has_run:
                return True
        # A wait for a slow disk looks like any other, but bytes come of it.
        return self._has_transferred

    def _members(self) -> "dict[_Identity, tuple[_Process, ctypes.Array[_Thread]]]":
        table = _read_table()
        members = {}
        ids = set()
        # The oldest first, so that a parent comes before its children, and after those of an earlier holder of its id.
        for identity, offset, process in sorted(_processes_in(table), key=lambda found: found[0]):
            is_leader = identity.pid == self._leader and not self._ticks
            if is_leader or identity in self._ticks or (self._descendants and process.parent in ids):
                ids.add(identity.pid)
                members[identity] = process, (_Thread * process.threads).from_buffer(table, offset + sizeof(_Process))
        return members


def _read_table() -> "ctypes.Array[ctypes.c_char]":
    size = DWORD(1 << 19)
    while True:
        table = ctypes.create_string_buffer(size.value + (1 << 16))
        status = _query_system(_SYSTEM_PROCESSES, table, len(table), byref(size))
        if not status:
            return table
        if status != _LENGTH_MISMATCH:
            raise OSError(f"Windows does not list its processes (status {status:#x})")


def _processes_in(table: "ctypes.Array[ctypes.c_char]") -> Iterator[tuple[_Identity, int, _Process]]:
    offset = 0
    while True:
        process = _Process.from_buffer(table, offset)
        yield _Identity(process.created, process.pid), offset, process
        if not process.next:
            return
        offset += process.next


def _machine_memory() -> _MemoryStatus:
    status = _MemoryStatus(sizeof(_MemoryStatus))
    _memory_status(byref(status))
    return status


def free_memory() -> int:
    status = _machine_memory()
    # Windows refuses an allocation that memory and the page file together could not hold, even if it is never touched.
    return int(min(status.available, status.commit_left))


def available_memory() -> int | None:
    return free_memory()


def total_memory() -> int:
    return int(_machine_memory().total)


def _own() -> _OwnMemory:
    counters = _OwnMemory()
    _process_memory(api.CURRENT_PROCESS, byref(counters), sizeof(counters))
    return counters


def own_memory() -> int:
    return int(_own().working_set)


def own_peak_memory() -> int:
    return int(_own().peak)


def own_data() -> int:
    return int(_own().committed)


def trim_heap() -> None:
    """Windows' heap gives back what is free by itself."""


def seconds_waited_for_cpu() -> float:
    return 0


def visible_cores() -> int:
    own = c_size_t()
    _affinity(api.CURRENT_PROCESS, byref(own), byref(c_size_t()))
    # The mask is empty for a process that spans several groups of 64.
    return own.value.bit_count() or 64


cores = visible_cores


def cpu_features() -> str:
    return " ".join(name for name, number in _FEATURES.items() if _has_feature(number))
