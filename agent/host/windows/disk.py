"""The room on a disk. NTFS sets no useful limit on the number of files."""

import os
import shutil
import sys
from pathlib import Path

assert sys.platform == "win32"


def free_room(folder: Path) -> tuple[int, int]:
    return shutil.disk_usage(folder).free, sys.maxsize


def size_on_disk(about: os.stat_result) -> int:
    return about.st_size


def deleted_files(folder: Path, leader: int) -> list[int]:
    """A temporary file keeps its name until it is closed."""
    return []
