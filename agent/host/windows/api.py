"""What the Windows modules share: Win32 calls through ctypes, handles, and security descriptors as SDDL text.

The client imports this, so it needs only the standard library.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import byref, c_size_t, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPWSTR
from pathlib import Path
from typing import Any, Self

assert sys.platform == "win32"

# Our own copies, so that the types declared here do not change another library's calls.
kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
ntdll = ctypes.WinDLL("ntdll")

INFINITE = 0xFFFFFFFF
INVALID_HANDLE = HANDLE(-1).value
CURRENT_PROCESS = -1
ERROR_ALREADY_EXISTS = 183

_TOKEN_QUERY = 8
_TOKEN_USER = 1
_OWNER = 1
_SHARE_ALL = 7
_OPEN_EXISTING = 3
_FOLDERS_TOO = 0x02000000
_SDDL_REVISION = 1


def declare(
    library: ctypes.WinDLL, name: str, result: Any, *arguments: Any, checked: bool = True
) -> Callable[..., Any]:
    """A function of `library`. If it is `checked`, a BOOL or HANDLE that means failure raises OSError."""
    function = library[name]
    function.restype = result
    function.argtypes = arguments
    if checked and result in (BOOL, HANDLE):
        function.errcheck = _raise_on_failure
    return function


def _raise_on_failure(result: Any, *_: object) -> Any:
    if not result or result == INVALID_HANDLE:
        raise error_of(ctypes.get_last_error())
    return result


def error_of(code: int, path: Path | None = None) -> OSError:
    """Its text has no full stop, so that it fits into a sentence as Linux's does."""
    return OSError(0, ctypes.FormatError(code).rstrip(". "), path and str(path), code)


close_handle = declare(kernel32, "CloseHandle", BOOL, HANDLE, checked=False)
local_free = declare(kernel32, "LocalFree", None, c_void_p)
create_event = declare(kernel32, "CreateEventW", HANDLE, c_void_p, BOOL, BOOL, LPCWSTR)
create_file = declare(kernel32, "CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, c_void_p, DWORD, DWORD, HANDLE)
create_port = declare(kernel32, "CreateIoCompletionPort", HANDLE, HANDLE, HANDLE, c_size_t, DWORD)
duplicate_handle = declare(kernel32, "DuplicateHandle", BOOL, HANDLE, HANDLE, HANDLE, c_void_p, DWORD, BOOL, DWORD)
set_event = declare(kernel32, "SetEvent", BOOL, HANDLE)
_wait = declare(kernel32, "WaitForSingleObject", DWORD, HANDLE, DWORD)
_open_token = declare(advapi32, "OpenProcessToken", BOOL, HANDLE, DWORD, c_void_p)
_token_information = declare(advapi32, "GetTokenInformation", BOOL, HANDLE, DWORD, c_void_p, DWORD, c_void_p)
_sid_to_text = declare(advapi32, "ConvertSidToStringSidW", BOOL, c_void_p, c_void_p)
_text_to_sid = declare(advapi32, "ConvertStringSidToSidW", BOOL, LPCWSTR, c_void_p)
_is_member = declare(advapi32, "CheckTokenMembership", BOOL, HANDLE, c_void_p, c_void_p)
_owner_in = declare(advapi32, "GetSecurityDescriptorOwner", BOOL, c_void_p, c_void_p, c_void_p)
_from_sddl = declare(
    advapi32, "ConvertStringSecurityDescriptorToSecurityDescriptorW", BOOL, LPCWSTR, DWORD, c_void_p, c_void_p
)
_to_sddl = declare(
    advapi32, "ConvertSecurityDescriptorToStringSecurityDescriptorW", BOOL, c_void_p, DWORD, DWORD, c_void_p, c_void_p
)


def is_signalled(handle: int | HANDLE, seconds: float | None = 0) -> bool:
    """It waits that long, or with None for ever."""
    return not _wait(handle, INFINITE if seconds is None else int(seconds * 1000))


class Handle(HANDLE):
    """Closed once: by `close`, at the end of a `with`, or when it is collected."""

    def close(self) -> None:
        value, self.value = self.value, None
        if value:
            close_handle(value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


def open_path(path: Path, access: int) -> Handle:
    """A file or folder that exists. It keeps nobody else from using it."""
    try:
        return Handle(create_file(str(path), access, _SHARE_ALL, None, _OPEN_EXISTING, _FOLDERS_TOO, None))
    except OSError as error:
        error.filename = str(path)
        raise


class LocalMemory(c_void_p):
    """What Windows has allocated for us. It is freed when this is collected."""

    def __del__(self) -> None:
        local_free(self)


class SecurityAttributes(ctypes.Structure):
    """Pass it by reference to a call that creates an object."""

    _fields_ = (("length", DWORD), ("descriptor", c_void_p), ("inherit", BOOL))

    def __init__(self, sddl: str | None = None, *, inherit: bool = False) -> None:
        self._descriptor = descriptor_of(sddl) if sddl else None
        super().__init__(ctypes.sizeof(self), self._descriptor, inherit)


def descriptor_of(sddl: str) -> LocalMemory:
    descriptor = LocalMemory()
    _from_sddl(sddl, _SDDL_REVISION, byref(descriptor), None)
    return descriptor


def sddl_of(descriptor: c_void_p, parts: int) -> str:
    text = LocalMemory()
    _to_sddl(descriptor, _SDDL_REVISION, parts, byref(text), None)
    return ctypes.cast(text, LPWSTR).value or ""


def owner_in(descriptor: Any) -> c_void_p:
    """Its owner's SID, if it has one, which lasts as long as it does."""
    owner = c_void_p()
    _owner_in(descriptor, byref(owner), byref(BOOL()))
    return owner


def sid_of(text: str) -> LocalMemory:
    sid = LocalMemory()
    _text_to_sid(text, byref(sid))
    return sid


def text_of_sid(sid: int | c_void_p) -> str:
    text = LocalMemory()
    _sid_to_text(sid, byref(text))
    return ctypes.cast(text, LPWSTR).value or ""


def as_in_sddl(sid: str) -> str:
    """Windows writes some SIDs by a short name, such as SY."""
    return sddl_of(descriptor_of(f"O:{sid}"), _OWNER).removeprefix("O:")


def open_token(access: int = _TOKEN_QUERY, process: int | HANDLE = CURRENT_PROCESS) -> Handle:
    token = Handle()
    _open_token(process, access, byref(token))
    return token


def token_information(token: Handle, kind: int) -> "ctypes.Array[ctypes.c_char]":
    # Room for the most groups that a token may have.
    buffer = ctypes.create_string_buffer(1 << 17)
    _token_information(token, kind, buffer, len(buffer), byref(DWORD()))
    return buffer


def user_of(token: Handle) -> str:
    """The SID of its user, as text."""
    user = token_information(token, _TOKEN_USER)
    return text_of_sid(c_void_p.from_buffer(user))


@functools.cache
def own_sid() -> str:
    with open_token() as token:
        return user_of(token)


def is_administrator(token: Handle | None = None) -> bool:
    """We, or the token's user. With those rights switched on, as after "Run as administrator"."""
    is_member = BOOL()
    _is_member(token, sid_of("BA"), byref(is_member))
    return bool(is_member)


def address_of(buffer: Any) -> int:
    """Of a buffer that may be read-only, which ctypes' own `from_buffer` refuses."""
    # A Py_buffer, which starts with the address.
    view = (c_void_p * 10)()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(buffer), view, 0)
    address = view[0] or 0
    ctypes.pythonapi.PyBuffer_Release(view)
    return address


def allow_long_paths() -> None:
    """Paths of over 260 characters otherwise need a setting in the registry, or a prefix that TensorFlow misreads.

    This sets the flag that the setting would set for this process. Microsoft does not document it, but every program
    that is written in Go depends on it.
    """
    environment_block = declare(ntdll, "RtlGetCurrentPeb", c_void_p)()
    ctypes.c_uint8.from_address(environment_block + 3).value |= 0x80
