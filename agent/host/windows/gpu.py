"""The NVIDIA driver's files on Windows."""

import os
from pathlib import Path


def has_driver() -> bool:
    return Path(os.environ["SYSTEMROOT"], "System32", "nvcuda.dll").exists()


def is_hidden_from_service() -> bool:
    return False
