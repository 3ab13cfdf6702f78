"""Processor time and memory, from /proc and control groups."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

assert sys.platform == "linux"

CPU_CLOCK_STEP = 0.0

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
# Fields of /proc/PID/stat, counted from the one after the name.
_STATE = 0
_CPU = slice(11, 15)
_RESIDENT = 21
# Where the kernel does not say.
_ASSUMED_MEMORY = 1 << 30


class Processes:
    """A process group, or without `descendants` its leader alone."""

    def __init__(self, leader: int, *, descendants: bool) -> None:
        self._leader = leader
        self._descendants = descendants
        self._members: dict[str, list[str]] = {}

    def read(self) -> tuple[float, int]:
        """Their seconds of CPU time so far, and the memory of the largest."""
        entries = os.listdir("/proc") if self._descendants else [str(self._leader)]  # noqa: PTH208
        self._members = {entry: fields for entry in entries if (fields := self._member(entry))}
        cpu = sum(int(ticks) for fields in self._members.values() for ticks in fields[_CPU]) / _TICKS
        return cpu, max((int(fields[_RESIDENT]) * _PAGE for fields in self._members.values()), default=0)

    def are_held_up(self, *, by_a_stop: bool) -> bool:
        """Whether any waits for a CPU or a disk, or with `by_a_stop` has been stopped."""
        states = "RDT" if by_a_stop else "RD"
        return any(state in states for pid in self._members for state in _thread_states(pid))

    def _member(self, entry: str) -> list[str]:
        # Reading every process's file would take milliseconds from callers, twice a second.
        try:
            belongs = not self._descendants or (entry.isdigit() and os.getpgid(int(entry)) == self._leader)
        except OSError:
            return []
        return _stat(Path("/proc", entry)) if belongs else []


def _stat(folder: Path) -> list[str]:
    try:
        return (folder / "stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return []


def _thread_states(pid: str) -> list[str]:
    try:
        return [fields[_STATE] for thread in Path("/proc", pid, "task").iterdir() if (fields := _stat(thread))]
    except OSError:
        return []


def _counter(file: str, name: str) -> int | None:
    with suppress(OSError):
        for line in Path(file).read_text().splitlines():
            if line.startswith(name):
                return int(line.split()[1])
    return None


def oom_kills() -> int:
    return _counter("/proc/vmstat", "oom_kill ") or 0


def available_memory() -> int | None:
    kilobytes = _counter("/proc/meminfo", "MemAvailable:")
    return None if kilobytes is None else kilobytes * 1024


def trim_heap() -> None:
    """glibc keeps what has been freed in the middle of its heaps, unless it is asked."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def own_memory() -> int:
    return (_counter("/proc/self/status", "VmRSS:") or 0) * 1024


def own_peak_memory() -> int:
    return (_counter("/proc/self/status", "VmHWM:") or 0) * 1024


def own_data() -> int:
    """What we have allocated, whether or not it has been touched."""
    return (_counter("/proc/self/status", "VmData:") or 0) * 1024


def seconds_waited_for_cpu() -> float:
    """By all our threads together."""
    nanoseconds = 0
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):
            nanoseconds += int(file.read_text().split()[1])
    return nanoseconds / 1e9


def visible_cores() -> int:
    return len(os.sched_getaffinity(0))


def cores() -> int:
    """Those that we may run on, or fewer where a container or a service has a quota."""
    count = visible_cores()
    for group in _cgroups():
        with suppress(OSError, ValueError):
            quota, period = (group / "cpu.max").read_text().split()
            count = min(count, max(int(quota) // int(period), 1))
    return count


def total_memory() -> int:
    """The machine's, or less where a container or a service has a limit."""
    kilobytes = _counter("/proc/meminfo", "MemTotal:")
    return min([kilobytes * 1024 if kilobytes else _ASSUMED_MEMORY, *(limit for limit, _ in _cgroup_memory())])


def free_memory() -> int:
    return min([available_memory() or _ASSUMED_MEMORY, *(max(limit - held, 0) for limit, held in _cgroup_memory())])


def _cgroup_memory() -> Iterator[tuple[int, int]]:
    """The limit and the bytes in use of each of our control groups that has a limit. Cached files do not count."""
    versions = (("", "memory.max", "anon "), ("memory", "memory.limit_in_bytes", "total_rss "))
    for controller, limit, held in versions:
        for group in _cgroups(controller):
            with suppress(OSError, ValueError):
                yield int((group / limit).read_text()), _counter(str(group / "memory.stat"), held) or 0


def _cgroups(controller: str = "") -> list[Path]:
    """Our control group's folder, and each above it. Only version 1 names a `controller`."""
    with suppress(OSError):
        groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        own = Path(groups.get(controller, "").strip("/"))
        return [Path("/sys/fs/cgroup", controller, group) for group in (own, *own.parents)]
    return []


def cpu_features() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), "")
