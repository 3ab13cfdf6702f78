"""Takes pages of mapped files out of this process, by /proc and madvise."""

import ctypes
import mmap
import re
import sys
from contextlib import suppress
from pathlib import Path

assert sys.platform == "linux"

# The code of a library, or the tables and constants beside it, of which this process has changed no page. One that the
# loader has changed is anonymous while it is in memory, but counts only as swap while it is not.
_UNCHANGED = re.compile(
    rb"""^(\w+)-(\w+)\ r-.p\ .*\ /.*\.so\b.*\n
         (?:[A-Z].*\n)*? Anonymous:\ +0\ kB\n
         (?:[A-Z].*\n)*? Swap:\ +0\ kB$""",
    re.MULTILINE | re.VERBOSE,
)


def release_pages() -> None:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    with suppress(OSError):
        for span in unchanged_spans(Path("/proc/self/smaps").read_bytes()):
            madvise(span.start, len(span), mmap.MADV_DONTNEED)


def unchanged_spans(smaps: bytes) -> list[range]:
    return [range(int(start, 16), int(end, 16)) for start, end in _UNCHANGED.findall(smaps)]
