"""The room on a disk, and the files that are on it though they have no name."""

import os
import sys
from contextlib import suppress
from pathlib import Path

assert sys.platform == "linux"

_BLOCK = 512


def free_room(folder: Path) -> tuple[int, int]:
    about = os.statvfs(folder)
    # A file system that sets no limit on files says that it has none.
    return about.f_bavail * about.f_frsize, about.f_favail if about.f_files else sys.maxsize


def size_on_disk(about: os.stat_result) -> int:
    return about.st_blocks * _BLOCK


def deleted_files(folder: Path, leader: int) -> list[int]:
    """The sizes of those that the process group holds open."""
    sizes = {}
    within = folder.resolve()
    for process in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with suppress(OSError):
            for descriptor in Path("/proc", process, "fd").iterdir() if os.getpgid(int(process)) == leader else ():
                with suppress(OSError):
                    about = descriptor.stat()
                    if about.st_nlink == 0 and descriptor.readlink().is_relative_to(within):
                        sizes[about.st_ino] = size_on_disk(about)
    return list(sizes.values())
