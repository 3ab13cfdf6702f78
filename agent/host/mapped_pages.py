"""The memory that shared libraries take in this process."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MODULES_BETWEEN_RELEASES = 500


def release_pages() -> None:
    """Lets go of the pages that are only copies of files. Those that are used again come back from the page cache.

    No other thread may be loading a library meanwhile.
    """
    if sys.platform == "linux":
        from agent.host.linux import mapped_pages

        mapped_pages.release_pages()


class _ImportCounter:
    """It is asked for each module that is imported, and finds none."""

    def __init__(self) -> None:
        self._modules = itertools.count(1)

    def find_spec(self, *_: object, **__: object) -> None:
        if next(self._modules) % _MODULES_BETWEEN_RELEASES == 0:
            release_pages()


@contextmanager
def releasing_pages() -> Iterator[None]:
    """For importing a large package, most of whose libraries' pages are touched once, as they load."""
    counter = _ImportCounter()
    sys.meta_path.insert(0, counter)
    try:
        yield
    finally:
        sys.meta_path.remove(counter)
    release_pages()
