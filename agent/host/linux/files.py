"""Files on Linux."""

import ctypes
import fcntl
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

assert sys.platform == "linux"

_T = TypeVar("_T")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_private(path: Path) -> None:
    mode = path.stat().st_mode
    if mode & 0o077:
        path.chmod(mode & 0o700)


def protect_folder(folder: Path) -> None:
    """The umask has seen to that."""


def patiently(attempt: Callable[[], _T]) -> _T:
    return attempt()


def tells_of_passing_trouble(message: str) -> bool:
    return False


def replace(source: Path, target: Path) -> None:
    source.replace(target)


def delete(path: Path) -> None:
    path.unlink(missing_ok=True)


def remove_tree(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def is_link(path: Path) -> bool:
    return path.is_symlink()


def link_or_copy(source: Path, target: Path) -> None:
    target.symlink_to(source)


def create(path: Path, mode: int) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)


def sync_file_system(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
    finally:
        os.close(descriptor)


sync_moves = sync_file_system


def lock(file: int | IO[bytes], *, shared: bool = False, wait: bool = True) -> None:
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    fcntl.flock(file, kind if wait else kind | fcntl.LOCK_NB)


def lock_folder(folder: Path) -> AbstractContextManager[object]:
    with ExitStack() as stack:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        lock(descriptor, wait=False)
        return stack.pop_all()


def move_locked(source: Path, target: Path, held: IO[bytes]) -> None:
    source.replace(target)


def reserve(descriptor: int, size: int) -> None:
    os.posix_fallocate(descriptor, 0, size)


def start_writing_out(descriptor: int, start: int, size: int) -> None:
    with suppress(OSError):
        os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_DONTNEED)


def release_pages(mapped: mmap.mmap) -> None:
    mapped.madvise(mmap.MADV_DONTNEED)


@contextmanager
def temporary_file() -> Iterator[tuple[IO[bytes], str]]:
    # It has no name in any folder, so even a kill leaves nothing.
    with tempfile.TemporaryFile(buffering=0) as file:
        yield file, f"/proc/self/fd/{file.fileno()}"


def memory_folder() -> str | None:
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def file_system_of(path: Path) -> str | None:
    device = path.stat().st_dev
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return line.partition(" - ")[2].split()[0]
    return None


def is_mounted_read_only(path: Path) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)
