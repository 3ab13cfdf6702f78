"""A limit on what this process allocates, by RLIMIT_DATA."""

import resource
import sys

assert sys.platform == "linux"


class AllocationLimit:
    def __init__(self) -> None:
        self._outer = self._inner = resource.getrlimit(resource.RLIMIT_DATA)

    def set_size(self, size: int) -> None:
        soft, hard = self._outer
        self._inner = (size if soft == resource.RLIM_INFINITY else min(size, soft), hard)

    def __enter__(self) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, self._inner)

    def __exit__(self, *_: object) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, self._outer)
