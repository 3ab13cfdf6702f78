"""The token and the desktop that a confined child starts with. `agent.host.windows.sandbox` says what they allow."""

import ctypes
import functools
import hashlib
import struct
import sys
from contextlib import suppress
from ctypes import byref, c_void_p, sizeof
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR
from pathlib import Path
from typing import NamedTuple

from agent.host.sandbox_spec import Sandbox
from agent.host.windows import access, api

assert sys.platform == "win32"

_TOKEN_RIGHTS = 0x1 | 0x2 | 0x8 | 0x80  # Assign, duplicate, query, and change its defaults.
_NO_PRIVILEGES = 1
_NO_ADMINISTRATOR = 4
_WRITE_RESTRICTED = 8
_GROUPS = 2
_DEFAULT_ACCESS_LIST = 6
_INTEGRITY = 25
_IS_INTEGRITY = 0x20
_IS_LOGON = 0xC0000000
_GENERIC_ALL = 0x10000000
_WRITE_RESTRICTED_CODE = "S-1-5-33"
# Administrators, Power Users and Backup Operators.
_POWERFUL_GROUPS = ("BA", "PU", "BO")

_restrict = api.declare(
    api.advapi32, "CreateRestrictedToken", BOOL, HANDLE, DWORD, *[DWORD, c_void_p] * 3, ctypes.POINTER(api.Handle)
)
_set = api.declare(api.advapi32, "SetTokenInformation", BOOL, HANDLE, DWORD, c_void_p, DWORD)
_sid_length = api.declare(api.advapi32, "GetLengthSid", DWORD, c_void_p)


class _Group(ctypes.Structure):
    """SID_AND_ATTRIBUTES."""

    _fields_ = (("sid", c_void_p), ("attributes", DWORD))


class Identity(NamedTuple):
    token: api.Handle
    # In SDDL, for its process and its first thread. Ours would keep an administrator's child out of itself.
    access_list: str


def identity_for(sandbox: Sandbox) -> Identity:
    """It also opens the sandbox's folders to that identity."""
    for path in sandbox.readable:
        # Some file systems have no access lists. If one is in the way, the child says what it could not open.
        with suppress(OSError):
            access.let_children_read(Path(path))
    keys = []
    for folder in map(Path, filter(None, (sandbox.writable, sandbox.cache))):
        with suppress(OSError):
            keys.append(_sid_for(folder))
            access.let_children_write(folder, keys[-1])
    allowed = _allowing("SY", "BA", api.own_sid(), *(keys or [_WRITE_RESTRICTED_CODE]))
    return Identity(_restricted(keys, allowed), allowed)


def _allowing(*sids: str) -> str:
    return "D:" + "".join(f"(A;;GA;;;{sid})" for sid in sids)


def _sid_for(folder: Path) -> str:
    """A new folder at the same path has another, so that a builder cannot write to what an earlier one left."""
    about = folder.stat()
    hashed = hashlib.sha256(f"{about.st_dev} {about.st_ino}".encode()).digest()
    return access.SCRATCH_SID_PREFIX + "-".join(map(str, struct.unpack_from("<4I", hashed)))


def _restricted(keys: list[str], default_list: str) -> api.Handle:
    token = api.Handle()
    with api.open_token(_TOKEN_RIGHTS) as own:
        denied = list(map(api.sid_of, _POWERFUL_GROUPS))
        # A write must be allowed to one of these as well as to the user. The system's devices allow the last ones.
        writers = list(map(api.sid_of, (*keys, "WD", _WRITE_RESTRICTED_CODE, *_logon_sids(own))))
        flags = _NO_PRIVILEGES | _NO_ADMINISTRATOR | _WRITE_RESTRICTED
        _restrict(own, flags, len(denied), _as_groups(denied), 0, None, len(writers), _as_groups(writers), token)
    # By our own default, the child could not open what it makes.
    defaults = api.descriptor_of(default_list)
    _set(token, _DEFAULT_ACCESS_LIST, byref(access.list_in(defaults)), sizeof(c_void_p))
    low = api.sid_of("LW")
    _set(token, _INTEGRITY, byref(_Group(low, _IS_INTEGRITY)), sizeof(_Group) + _sid_length(low))
    return token


def _as_groups(sids: list[api.LocalMemory]) -> "ctypes.Array[_Group]":
    return (_Group * len(sids))(*(_Group(sid, 0) for sid in sids))


def _logon_sids(token: api.Handle) -> list[str]:
    listed = api.token_information(token, _GROUPS)
    groups = (_Group * DWORD.from_buffer(listed).value).from_buffer(listed, sizeof(c_void_p))
    return [api.text_of_sid(group.sid) for group in groups if group.attributes & _IS_LOGON == _IS_LOGON]


@functools.cache
def desktop() -> str:
    """The name of one that has none of the user's windows. A service's own is closed to a process of low integrity."""
    # Here, since loading user32 ties a process to a desktop.
    user32 = ctypes.WinDLL("user32", use_last_error=True)
    create = api.declare(user32, "CreateDesktopW", HANDLE, LPCWSTR, LPCWSTR, c_void_p, DWORD, DWORD, c_void_p)
    name = f"fieldmodel-{api.own_sid()}"
    allowed = _allowing("SY", api.own_sid(), _WRITE_RESTRICTED_CODE)
    # It lasts as long as the handle, which we keep.
    create(name, None, None, 0, _GENERIC_ALL, byref(api.SecurityAttributes(f"{allowed}S:(ML;;NW;;;LW)")))
    return name
