"""Writes that a power cut leaves whole or absent, locks, and the other things that files need of the system."""

import hashlib
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    from agent.host.windows import files as _system
else:
    from agent.host.linux import files as _system

TEMPORARY_PREFIX = ".tmp-"

# Of one file or folder, and of all that was written to a folder's file system.
sync = _system.sync
sync_file_system = _system.sync_file_system
# For its owner alone. It writes nothing if that is so already.
make_private = _system.make_private
# Held until the file is closed, or we die. Without `wait`, raises BlockingIOError if another holds it.
lock = _system.lock
# Take the disk space now, or raise OSError.
reserve = _system.reserve
# Have these bytes go to the disk, and do not wait for that.
start_writing_out = _system.start_writing_out
# A name by which this process can open the file again, even if it has no other.
path_of = _system.path_of
# Its kind, such as ext4.
file_system_of = _system.file_system_of
is_mounted_read_only = _system.is_mounted_read_only


def _tree(folder: Path, without: str | None) -> list[Path]:
    tops = [path for path in folder.glob("*") if path.name != without]
    return sorted([*tops, *(path for top in tops for path in top.rglob("*"))])


def sync_tree(folder: Path, without: str | None = None) -> None:
    for path in (*_tree(folder, without), folder, folder.parent):
        sync(path)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once the block ends well."""
    temporary = path.with_name(TEMPORARY_PREFIX + secrets.token_hex(8))
    try:
        with os.fdopen(_system.create(temporary, mode), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    sync(path.parent)


def write(path: Path, data: bytes, mode: int = 0o666) -> None:
    with replacing(path, mode) as file:
        file.write(data)


def overwrite(path: Path, data: bytes) -> None:
    """In place, so it needs no free space, except where the file system copies on write. A power cut can tear it."""
    with path.open("r+b") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tree_digest(folder: Path, without: str | None = None) -> str:
    """Changes if any file under `folder` is added, lost or altered, except in its subfolder `without`."""
    lines = (f"{file_digest(p)} {p.relative_to(folder)}\n" for p in _tree(folder, without) if p.is_file())
    return hashlib.sha256("".join(lines).encode(errors="surrogateescape")).hexdigest()
