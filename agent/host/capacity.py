"""How much memory this process may take, which in a container is less than it sees."""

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
