"""Processor time and memory: what the machine has, and whether a process is slow or stuck."""

import ctypes
import gc
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
# Fields of /proc/PID/stat, counted from the one after the name.
_STATE = 0
_CPU = slice(11, 15)
_RESIDENT = 21
_STARVED_SHARE = 0.15
# Where the kernel does not say.
_ASSUMED_MEMORY = 1 << 30


class UsageMeter:
    """Adds up how a process group spends its time. Waiting for a CPU or a disk counts as nothing."""

    def __init__(self, group: int, *, stopped_is_blocked: bool = False) -> None:
        self._group = group
        self._excused = "RD" if stopped_is_blocked else "RDT"
        self._sampled_at = time.monotonic()
        self.cpu = 0.0
        self.blocked = 0.0
        self.memory = 0

    def sample(self) -> None:
        members = {entry: fields for entry in os.listdir("/proc") if (fields := self._member(entry))}  # noqa: PTH208
        now = time.monotonic()
        # If we were held up ourselves, we do not know what it did meanwhile.
        elapsed = min(now - self._sampled_at, 2)
        self._sampled_at = now
        cpu = sum(int(ticks) for fields in members.values() for ticks in fields[_CPU]) / _TICKS
        worked = max(cpu - self.cpu, 0)
        self.cpu = max(cpu, self.cpu)
        self.memory = max((int(fields[_RESIDENT]) * _PAGE for fields in members.values()), default=0)
        if worked < elapsed / 2 and not any(state in self._excused for pid in members for state in _thread_states(pid)):
            self.blocked += max(elapsed - worked, 0)

    def _member(self, entry: str) -> list[str]:
        # Reading every process's file would take milliseconds from callers, twice a second.
        try:
            return _stat(Path("/proc", entry)) if entry.isdigit() and os.getpgid(int(entry)) == self._group else []
        except OSError:
            return []


class ProcessMeter(UsageMeter):
    """The same for one process, whose id it is given."""

    def _member(self, entry: str) -> list[str]:
        return _stat(Path("/proc", entry)) if entry == str(self._group) else []


class Starved(Exception):
    """Without privileges a process cannot leave the idle class, so it has to be started again at another priority."""


class StarvationDetector:
    """Notices a process at idle priority that gets so little of a CPU that its work would take hours."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._since = time.monotonic()
        self._before = 0.0

    def is_starved(self, meter: UsageMeter) -> bool:
        elapsed = time.monotonic() - self._since
        accounted = meter.cpu + meter.blocked
        if elapsed < self._seconds:
            return False
        got = accounted - self._before
        self._since = self._since + elapsed
        self._before = accounted
        return got < _STARVED_SHARE * elapsed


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


def memory_is_low() -> bool:
    """True shortly before the kernel would start to thrash, or pick a process to kill."""
    available = available_memory()
    return available is not None and available < 32 << 20


def give_back_memory() -> None:
    gc.collect()
    trim_heap()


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


def default_threads() -> int:
    """Half of the cores, which leaves the rest to the programs that call us."""
    return min(max(cores() // 2, 1), 4)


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
