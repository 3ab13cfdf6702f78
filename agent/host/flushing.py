"""Makes very many files durable at once, which one by one would take minutes."""

import ctypes
import os
from pathlib import Path


def sync_file_system(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
    finally:
        os.close(descriptor)
