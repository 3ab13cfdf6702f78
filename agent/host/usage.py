"""Processor time and memory: what the machine has, and whether a process is slow or stuck."""

import gc
import sys
import time

if sys.platform == "win32":
    from agent.host.windows import usage as _system
else:
    from agent.host.linux import usage as _system

_STARVED_SHARE = 0.15

# The seconds by which `time.process_time` moves at once, if that is enough to matter.
CPU_CLOCK_STEP = _system.CPU_CLOCK_STEP

# The machine's memory in bytes. `total_memory` and `free_memory` heed a container's or a service's limit too.
available_memory = _system.available_memory
total_memory = _system.total_memory
free_memory = _system.free_memory
# This process's: what it holds, the most that it has held, and what it has allocated, touched or not.
own_memory = _system.own_memory
own_peak_memory = _system.own_peak_memory
own_data = _system.own_data
# Hands freed memory back to the system.
trim_heap = _system.trim_heap
# The cores that we may run on. `cores` is fewer where a container or a service has a quota.
visible_cores = _system.visible_cores
cores = _system.cores
# By all our threads together. It stays 0 where the system does not count that.
seconds_waited_for_cpu = _system.seconds_waited_for_cpu
# The names that Linux gives them, such as avx2, with spaces between.
cpu_features = _system.cpu_features


class UsageMeter:
    """Adds up how a child and its descendants spend their time. Waiting for a CPU or a disk counts as nothing."""

    def __init__(self, pid: int, *, stopped_is_blocked: bool = False, descendants: bool = True) -> None:
        self._processes = _system.Processes(pid, descendants=descendants)
        self._stopped_is_blocked = stopped_is_blocked
        self._sampled_at = time.monotonic()
        self.cpu = 0.0
        self.blocked = 0.0
        self.memory = 0

    def sample(self) -> None:
        cpu, self.memory = self._processes.read()
        now = time.monotonic()
        # If we were held up ourselves, we do not know what it did meanwhile.
        elapsed = min(now - self._sampled_at, 2)
        self._sampled_at = now
        worked = max(cpu - self.cpu, 0)
        self.cpu = max(cpu, self.cpu)
        if worked < elapsed / 2 and not self._processes.are_held_up(by_a_stop=not self._stopped_is_blocked):
            self.blocked += max(elapsed - worked, 0)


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


def memory_is_low() -> bool:
    """True shortly before the kernel would start to thrash, or pick a process to kill."""
    available = available_memory()
    return available is not None and available < 32 << 20


def give_back_memory() -> None:
    gc.collect()
    trim_heap()


def default_threads() -> int:
    """Half of the cores, which leaves the rest to the programs that call us."""
    return min(max(cores() // 2, 1), 4)
