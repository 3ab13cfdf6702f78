"""Moves a worker's memory into huge pages, where a model's weights are quicker to go through.

Only stretches that are wholly in memory already are moved, so the worker holds no more than before. It needs Linux 6.1,
and does nothing elsewhere, or where the machine's owner has turned huge pages off.
"""

import ctypes
import mmap
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from ctypes import c_size_t, c_void_p
from pathlib import Path

_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_HUGE = 2 << 20
_MADV_COLLAPSE = 25
# After each page. Callers are being answered meanwhile, and wait while one is moved.
_PAUSE_SECONDS = 0.005


def gather_in_background() -> None:
    """On a thread, since the kernel may first have to make room."""
    if sys.platform == "linux":
        threading.Thread(target=gather, daemon=True).start()


def gather() -> None:
    with suppress(OSError, MemoryError):
        if "[never]" in _SETTING.read_text():
            return
        libc = ctypes.CDLL(None)
        residence = ctypes.create_string_buffer(_HUGE // mmap.PAGESIZE)
        for start in _stretches():
            stretch = c_void_p(start), c_size_t(_HUGE)
            is_resident = libc.mincore(*stretch, residence) == 0 and b"\0" not in residence.raw
            if is_resident:
                libc.madvise(*stretch, _MADV_COLLAPSE)
                time.sleep(_PAUSE_SECONDS)


def _stretches() -> Iterator[int]:
    """The start of each place for a huge page, in our own memory and not in a file's."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, _, _, _, *name = line.split()
        if access == b"rw-p" and name in ([], [b"[heap]"]):
            start, end = (int(each, 16) for each in span.split(b"-"))
            yield from range(start + -start % _HUGE, end - _HUGE + 1, _HUGE)
