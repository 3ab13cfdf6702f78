"""Files on Windows.

A file that anyone has open cannot be replaced or deleted, nor can a folder above it be moved. Virus scanners and
indexers open every new file for a moment, so such a refusal is tried again for a while before it is believed.
"""

import ctypes
import errno
import hashlib
import msvcrt
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from ctypes import byref, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPWSTR
from mmap import mmap
from pathlib import Path
from typing import IO, TypeVar

from agent.host.windows import access, api

assert sys.platform == "win32"

_T = TypeVar("_T")

PATIENCE_SECONDS = 5.0
_LOCK_POLL_SECONDS = 0.02
_GENERIC_WRITE = 0x40000000
_SHARE_READ_AND_WRITE = 3
_CREATE_NEW = 1
_REPLACE_EXISTING = 1
_WRITE_THROUGH = 8
_FAIL_IMMEDIATELY = 1
_EXCLUSIVE = 2
_READ_ONLY_VOLUME = 0x80000
_LOCK_VIOLATION = 33
_USER_MAPPED_FILE = 1224
# In use, in three ways; a full disk; a failing one, in two; and lack of memory, in three.
_PASSING = (32, _LOCK_VIOLATION, _USER_MAPPED_FILE, 112, 23, 1117, 8, 1450, 1455)
# A lock on Windows keeps others from the bytes that it covers, so ours is on one that no file reaches.
_LOCKED_BYTE = 1 << 62

_move = api.declare(api.kernel32, "MoveFileExW", BOOL, LPCWSTR, LPCWSTR, DWORD)
_flush = api.declare(api.kernel32, "FlushFileBuffers", BOOL, HANDLE)
_lock = api.declare(api.kernel32, "LockFileEx", BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, c_void_p)
_unlock_pages = api.declare(api.kernel32, "VirtualUnlock", BOOL, c_void_p, ctypes.c_size_t, checked=False)
_volume_of = api.declare(api.kernel32, "GetVolumePathNameW", BOOL, LPCWSTR, LPWSTR, DWORD)
_about_volume = api.declare(
    api.kernel32, "GetVolumeInformationW", BOOL, LPCWSTR, LPWSTR, DWORD, c_void_p, c_void_p, c_void_p, LPWSTR, DWORD
)

make_private = access.make_private

# Every process that keeps files imports this module.
api.allow_long_paths()


def patiently(attempt: Callable[[], _T]) -> _T:
    deadline = time.monotonic() + PATIENCE_SECONDS
    pause = 0.001
    while True:
        try:
            return attempt()
        except OSError as error:
            may_pass = isinstance(error, PermissionError) or error.winerror == _USER_MAPPED_FILE
            if not may_pass or time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 0.1)


def tells_of_passing_trouble(message: str) -> bool:
    # By text, in the machine's language, since that is all that TensorFlow passes on.
    return any(ctypes.FormatError(code).rstrip(".") in message for code in _PASSING)


def create(path: Path, mode: int) -> int:
    is_private = not mode & 0o077
    sddl = access.private_list(is_folder=False) + access.secret_label(is_folder=False) if is_private else None
    security = byref(api.SecurityAttributes(sddl))
    handle = api.create_file(str(path), _GENERIC_WRITE, _SHARE_READ_AND_WRITE, security, _CREATE_NEW, 0, None)
    return msvcrt.open_osfhandle(handle, os.O_WRONLY | os.O_NOINHERIT)


def replace(source: Path, target: Path) -> None:
    def move() -> None:
        try:
            _move(str(source), str(target), _REPLACE_EXISTING | _WRITE_THROUGH)
        except OSError as error:
            _make_writable(target)
            error.filename = str(target)
            raise

    patiently(move)


def delete(path: Path) -> None:
    def unlink() -> None:
        try:
            path.unlink(missing_ok=True)
        except PermissionError:
            _make_writable(path)
            raise

    patiently(unlink)


def remove_tree(folder: Path) -> None:
    def remove() -> None:
        shutil.rmtree(folder, onerror=lambda _function, path, _error: _make_writable(Path(path)))
        if os.path.lexists(folder):
            raise PermissionError

    if folder.is_dir() and not is_link(folder):
        with suppress(OSError):
            patiently(remove)


def _make_writable(path: Path) -> None:
    """A file that is marked read-only cannot be deleted either."""
    with suppress(OSError):
        if path.lstat().st_file_attributes & stat.FILE_ATTRIBUTE_READONLY:
            path.chmod(stat.S_IWRITE)


def sync(path: Path) -> None:
    def flush() -> None:
        with api.open_path(path, _GENERIC_WRITE) as handle:
            _flush(handle)

    if path.is_dir():
        # NTFS takes this, though Microsoft does not promise so. What counts is that `replace` writes through.
        with suppress(OSError):
            flush()
    else:
        patiently(flush)


def sync_file_system(folder: Path) -> None:
    # Only an administrator may flush a whole volume.
    for path in folder.rglob("*"):
        sync(path)


sync_moves = sync


def protect_folder(folder: Path) -> None:
    # It would otherwise inherit, and at the top of a drive every user may write.
    access.write(folder, access.private_list(is_folder=True))


def lock(file: int | IO[bytes], *, shared: bool = False, wait: bool = True) -> None:
    handle = msvcrt.get_osfhandle(file if isinstance(file, int) else file.fileno())
    # An OVERLAPPED, which holds only the offset.
    place = (ctypes.c_uint64 * 4)(0, 0, _LOCKED_BYTE, 0)
    # A wait inside Windows could not be ended by Ctrl-C.
    while True:
        try:
            _lock(handle, _FAIL_IMMEDIATELY | (0 if shared else _EXCLUSIVE), 0, 1, 0, place)
            return
        except OSError as error:
            if error.winerror != _LOCK_VIOLATION:
                raise
        if not wait:
            raise BlockingIOError(errno.EAGAIN, "Another process has locked it")
        time.sleep(_LOCK_POLL_SECONDS)


def lock_folder(folder: Path) -> AbstractContextManager[object]:
    """A folder takes no lock, and a lock file would keep it from being moved. So this is an object with its name."""
    name = hashlib.sha256(os.fsencode(os.path.normcase(os.path.realpath(folder)))).hexdigest()
    # We may not open one that is another user's.
    with suppress(PermissionError):
        event = api.Handle(api.create_event(None, True, False, f"Global\\fieldmodel-folder-{name}"))
        if ctypes.get_last_error() != api.ERROR_ALREADY_EXISTS:
            return event
        event.close()
    raise BlockingIOError(errno.EAGAIN, "Another process has locked it")


def move_locked(source: Path, target: Path, held: IO[bytes]) -> None:
    # Our own open file would stop the move. So does that of whoever opens it next, which is as good as the lock.
    held.close()
    source.rename(target)


def is_link(path: Path) -> bool:
    with suppress(OSError):
        return path.lstat().st_reparse_tag in (stat.IO_REPARSE_TAG_SYMLINK, stat.IO_REPARSE_TAG_MOUNT_POINT)
    return False


def link_or_copy(source: Path, target: Path) -> None:
    # A symbolic link takes a privilege, and a hard link the right to write to the source.
    shutil.copyfile(source, target)


def reserve(descriptor: int, size: int) -> None:
    if os.fstat(descriptor).st_size < size:
        os.ftruncate(descriptor, size)


def start_writing_out(descriptor: int, start: int, size: int) -> None:
    """Windows does so by itself within a second or two."""


def release_pages(mapped: mmap) -> None:
    # Unlocking pages that were never locked takes them out of the working set.
    _unlock_pages(api.address_of(mapped), len(mapped))


@contextmanager
def temporary_file() -> Iterator[tuple[IO[bytes], str]]:
    # One that Windows deletes by itself could not be opened again.
    with tempfile.TemporaryDirectory(prefix="fieldmodel-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "copy")
        with path.open("w+b", buffering=0) as file:
            yield file, str(path)


def memory_folder() -> str | None:
    return None


def file_system_of(path: Path) -> str | None:
    return _volume_information(path)[0]


def is_mounted_read_only(path: Path) -> bool:
    return bool(_volume_information(path)[1] & _READ_ONLY_VOLUME)


def _volume_information(path: Path) -> tuple[str, int]:
    volume = ctypes.create_unicode_buffer(1 << 15)
    kind = ctypes.create_unicode_buffer(261)
    flags = DWORD()
    _volume_of(str(path.absolute()), volume, len(volume))
    _about_volume(volume, None, 0, None, None, byref(flags), kind, len(kind))
    return kind.value, flags.value
