"""Takes pages of mapped files out of this process, by /proc and madvise."""

import ctypes
import mmap
import re
import sys
from contextlib import suppress
from pathlib import Path

assert sys.platform == "linux"

# The code of a library, or the tables and constants beside it, of which this process has changed no page.
_UNCHANGED = re.compile(rb"^(\w+)-(\w+) r-.p .* /.*\.so\b.*\n(?:[A-Z].*\n)*?Anonymous: +0 kB$", re.MULTILINE)


def release_pages() -> None:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    with suppress(OSError):
        for found in _UNCHANGED.finditer(Path("/proc/self/smaps").read_bytes()):
            start, end = (int(each, 16) for each in found.groups())
            madvise(start, end - start, mmap.MADV_DONTNEED)
