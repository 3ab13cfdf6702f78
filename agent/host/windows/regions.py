"""Shared memory, as sections. Windows never lets one shrink, nor takes back a page that was committed.

A caller cannot hand a section to a worker: it may not open that process, nor make a name that the service's session
sees. So the supervisor makes one for each lane, with a half for each side to write. It is only reserved, and each side
commits what it is about to touch. docs/wire-format.md has the layout.
"""

import ctypes
import errno
import os
import sys
import weakref
from ctypes import byref, c_size_t, c_uint64, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR

from agent.host.windows import api
from agent.host.windows.api import Handle, declare, kernel32

assert sys.platform == "win32"

# Mapping it to read and write, and asking whose it is.
CALLER_ACCESS = 0x20006

_HALF = 1 << 27
_PAGE = 4096
# A half begins with a page that holds its region's size. It ends with a spare one, since engines read past a tensor.
_LARGEST_REGION = _HALF - 2 * _PAGE

_READ_WRITE = 4
_RESERVE = 0x4000000
_COMMIT = 0x1000
_MAP_WRITE = 2
_MAP_READ = 4

_create = declare(kernel32, "CreateFileMappingW", HANDLE, HANDLE, c_void_p, DWORD, DWORD, DWORD, LPCWSTR)
_open = declare(kernel32, "OpenFileMappingW", HANDLE, DWORD, BOOL, LPCWSTR)
_map = declare(kernel32, "MapViewOfFile", HANDLE, HANDLE, DWORD, DWORD, DWORD, c_size_t)
_unmap = declare(kernel32, "UnmapViewOfFile", BOOL, c_void_p)
_allocate = declare(kernel32, "VirtualAlloc", HANDLE, c_void_p, c_size_t, DWORD, DWORD)
_query = declare(kernel32, "VirtualQuery", c_size_t, c_void_p, c_void_p, c_size_t)


class _Pages(ctypes.Structure):
    """MEMORY_BASIC_INFORMATION."""

    _fields_ = (("before", c_uint64 * 3), ("size", c_size_t), ("after", c_uint64 * 2))


def create_region(size: int, *, others_write: bool = True) -> tuple[int, memoryview]:
    """New shared memory: a descriptor to pass on and close, and our own view. It has no name."""
    descriptor = _create(api.INVALID_HANDLE, None, _READ_WRITE, *divmod(size, 1 << 32), None)
    try:
        return descriptor, _view(_map(descriptor, _MAP_WRITE, 0, 0, 0), size)
    except BaseException:
        api.close_handle(descriptor)
        raise


def attach_region(descriptor: int, *, writable: bool = False) -> memoryview:
    """Map another process's region, to the end of its last page."""
    address = _map(descriptor, _MAP_WRITE if writable else _MAP_READ, 0, 0, 0)
    pages = _Pages()
    _query(address, byref(pages), ctypes.sizeof(pages))
    view = _view(address, pages.size)
    return view if writable else view.toreadonly()


def _view(address: int, size: int) -> memoryview:
    """It stays mapped for as long as anything refers to it."""
    memory = (ctypes.c_ubyte * size).from_address(address)
    # A thread may still be using it as the interpreter exits.
    weakref.finalize(memory, _unmap, address).atexit = False
    return memoryview(memory).cast("B")


def create_lane_section(sddl: str) -> tuple[str, Handle]:
    """Its name lasts as long as a handle to it is open."""
    attributes = api.SecurityAttributes(sddl)
    unique = f"fieldmodel-lane-{os.urandom(16).hex()}"

    def create(name: str) -> tuple[str, Handle]:
        return name, Handle(_create(api.INVALID_HANDLE, byref(attributes), _READ_WRITE | _RESERVE, 0, 2 * _HALF, name))

    try:
        return create(f"Global\\{unique}")
    except PermissionError:
        # That is for services and administrators. Callers in our own session can still find this.
        return create(f"Local\\{unique}")


def open_lane_section(name: str) -> Handle:
    return Handle(_open(CALLER_ACCESS, False, name))


class LaneMemory:
    """One side's view of a lane's section."""

    def __init__(self, section: Handle, *, is_worker: bool) -> None:
        self._address = _map(section, _MAP_WRITE, 0, 0, 0)
        self._whole = _view(self._address, 2 * _HALF)
        self._ours, self._theirs = (_HALF, 0) if is_worker else (0, _HALF)
        self._own_size = self._commit(self._ours, 8).cast("Q")
        self._peer_size = self._commit(self._theirs, 8).cast("Q")

    @property
    def peer_size(self) -> int:
        return self._peer_size[0]

    def own_region(self, size: int) -> memoryview:
        """It takes the place of the last. Raises OSError."""
        region = self._region(self._ours, size)
        self._own_size[0] = size
        return region

    def peer_region(self, size: int) -> memoryview:
        """We commit it too, since the other side may not have, and reading it would then kill us. Raises OSError."""
        return self._region(self._theirs, size).toreadonly()

    def _region(self, half: int, size: int) -> memoryview:
        if size > _LARGEST_REGION:
            raise OSError(errno.EMSGSIZE, f"a lane has room for {_LARGEST_REGION} bytes")
        return self._commit(half + _PAGE, size + _PAGE)[:size]

    def _commit(self, start: int, size: int) -> memoryview:
        _allocate(self._address + start, size, _COMMIT, _READ_WRITE)
        return self._whole[start : start + size]
