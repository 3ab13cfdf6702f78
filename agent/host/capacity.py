"""What this process has to work with. In a container, it may take less memory than it sees."""

from contextlib import suppress
from pathlib import Path

from agent.host.usage import available_memory

# Where the kernel does not say.
_ASSUMED = 1 << 30


def free_memory() -> int:
    free = available_memory() or _ASSUMED
    with suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip().strip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):
                free = min(free, int(Path("/sys/fs/cgroup", group, "memory.max").read_text()))
    return free


def cpu_features() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), "")
