"""A limit on what this process commits, by its job."""

import functools
import sys

from agent.host.windows import jobs

assert sys.platform == "win32"


_own_job = functools.cache(jobs.join_new)


class AllocationLimit:
    def __init__(self) -> None:
        self._job = _own_job()
        self._outer = self._inner = jobs.process_memory_limit(None)

    def set_size(self, size: int) -> None:
        self._inner = jobs.process_memory_limit(size)

    def __enter__(self) -> None:
        jobs.set_limits(self._job, self._inner)

    def __exit__(self, *_: object) -> None:
        jobs.set_limits(self._job, self._outer)
