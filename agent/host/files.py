"""Writes that a power cut leaves whole or absent, locks, and the other things that files need of the system.

Windows refuses to replace, move or delete what anyone has open, and scanners open every new file. `replace`, `delete`,
`remove_tree` and `patiently` wait a few seconds for that to pass, so keep them off the event loop where a file may be
in use. Our own code must close a file, and stop the workers that use it, before it calls them.
"""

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

# Of one file or folder. On Windows nobody may be keeping others from writing to the file.
sync = _system.sync
# Of all that was written below a folder, and of all that `replace` has moved into it. Neither walks it on Linux.
sync_file_system = _system.sync_file_system
sync_moves = _system.sync_moves
# For its owner alone, and on Windows the administrators. It writes nothing if that is so already.
make_private = _system.make_private
# Only its owner may add, move or delete in it. Unlike `make_private`, it leaves others a way to a socket there.
protect_folder = _system.protect_folder
# Calls a function that opens a file, and again for a while if that is refused because the file is in use.
patiently = _system.patiently
# Whether an error's text is this system's for a file that is in use, or for a shortage that has no errno.
tells_of_passing_trouble = _system.tells_of_passing_trouble
# Moves a file or a folder in one step. A file at the target is replaced.
replace = _system.replace
# It is no error if the file is missing.
delete = _system.delete
# Deletes as much as it can, follows no link, and raises nothing.
remove_tree = _system.remove_tree
# A symbolic link, or one of Windows' junctions.
is_link = _system.is_link
# Makes `target` read as `source` does. Nobody may write to it afterwards.
link_or_copy = _system.link_or_copy
# Held until the file is closed, or we die. Without `wait`, raises BlockingIOError if another holds it.
lock = _system.lock
# Among this machine's processes, until the end of a `with` on the result. Raises BlockingIOError if another holds it.
lock_folder = _system.lock_folder
# Moves a folder in which we hold the exclusive lock on a file, unless another has got that first: then OSError.
move_locked = _system.move_locked
# Take the disk space now, or raise OSError.
reserve = _system.reserve
# Have these bytes go to the disk, and do not wait for that.
start_writing_out = _system.start_writing_out
# Takes a mapped file's pages out of our memory. They come back when they are used.
release_pages = _system.release_pages
# Gives a new file, and a name by which this process can open it again. It is gone at the end of the `with`.
temporary_file = _system.temporary_file
# A folder whose files are in memory, if there is one that we may write in.
memory_folder = _system.memory_folder
# Its kind, such as ext4.
file_system_of = _system.file_system_of
is_mounted_read_only = _system.is_mounted_read_only


def _tree(folder: Path, without: str | None) -> list[Path]:
    tops = [path for path in folder.glob("*") if path.name != without]
    # By their parts, since paths themselves sort without regard to case on Windows.
    return sorted([*tops, *(path for top in tops for path in top.rglob("*"))], key=lambda path: path.parts)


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
    """Yield a file that takes the place of `path` once the block ends well. Mode 600 makes it private."""
    temporary = path.with_name(TEMPORARY_PREFIX + secrets.token_hex(8))
    try:
        with os.fdopen(_system.create(temporary, mode), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        replace(temporary, path)
    except BaseException:
        delete(temporary)
        raise
    sync(path.parent)


def write(path: Path, data: bytes, mode: int = 0o666) -> None:
    with replacing(path, mode) as file:
        file.write(data)


def overwrite(path: Path, data: bytes) -> None:
    """In place, so it needs no free space, except where the file system copies on write. A power cut can tear it."""
    with patiently(lambda: path.open("r+b")) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def file_digest(path: Path) -> str:
    with patiently(lambda: path.open("rb")) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tree_digest(folder: Path, without: str | None = None) -> str:
    """Changes if any file under `folder` is added, lost or altered, except in its subfolder `without`."""
    lines = (f"{file_digest(p)} {p.relative_to(folder).as_posix()}\n" for p in _tree(folder, without) if p.is_file())
    return hashlib.sha256("".join(lines).encode(errors="surrogateescape")).hexdigest()
