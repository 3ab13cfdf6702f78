"""Who may open our pipes and sections, and who is at a pipe's other end.

Anyone may list the names of pipes and sections, and take one that is free. So a name proves nothing: each object has an
access list, and a client asks who owns what it has opened.
"""

import ctypes
import functools
import sys
from ctypes import byref, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR

from agent.host.windows import api, pipes
from agent.host.windows.api import Handle, advapi32, declare, kernel32
from agent.host.windows.conventions import CLIENT_GROUP

assert sys.platform == "win32"

# Workers run as our account but at low integrity, which by default still lets them read.
NOT_FOR_WORKERS = "S:(ML;;NWNR;;;ME)"

# SYSTEM, LOCAL SERVICE, NETWORK SERVICE and Administrators.
_TRUSTED = ("S-1-5-18", "S-1-5-19", "S-1-5-20", "S-1-5-32-544")
_ANY_SERVICE = "S-1-5-80-"
# An owner could otherwise rewrite the list.
_OWNER_ONLY_LOOKS = "(A;;RC;;;S-1-3-4)"

_OWNER = 1
_ACCESS_LIST = 4
_TOKEN_OWNER = 4
_TOKEN_QUERY = 8
_LOCAL_GROUP = 4
_CURRENT_THREAD = -2
_ROOM = 256

_get_security = declare(advapi32, "GetKernelObjectSecurity", BOOL, HANDLE, DWORD, c_void_p, DWORD, c_void_p)
_set_security = declare(advapi32, "SetKernelObjectSecurity", BOOL, HANDLE, DWORD, c_void_p)
_look_up = declare(advapi32, "LookupAccountNameW", BOOL, LPCWSTR, LPCWSTR, *[c_void_p] * 5, checked=False)
_computer_name = declare(kernel32, "GetComputerNameW", BOOL, c_void_p, c_void_p)
_impersonate = declare(advapi32, "ImpersonateNamedPipeClient", BOOL, HANDLE)
_revert = declare(advapi32, "RevertToSelf", BOOL)
_open_thread_token = declare(advapi32, "OpenThreadToken", BOOL, HANDLE, DWORD, BOOL, c_void_p)


def for_us() -> str:
    return f"D:P(A;;GA;;;{api.own_sid()})"


def for_callers() -> str:
    """We alone may create instances."""
    callers = filter(None, ("BA", local_group(CLIENT_GROUP)))
    return for_us() + "".join(f"(A;;{pipes.CALLER_ACCESS:#x};;;{sid})" for sid in callers)


def reserve_for(handle: int | Handle, sid: str, access: int) -> None:
    """From now on, only this account can open the object. Handles that are open keep their rights."""
    _set_security(handle, _ACCESS_LIST, api.descriptor_of(f"D:P(A;;{access:#x};;;{sid}){_OWNER_ONLY_LOOKS}"))


def local_group(name: str) -> str | None:
    """Its SID. A user, a service or a domain's group of the same name does not count."""
    computer = ctypes.create_unicode_buffer(_ROOM)
    _computer_name(computer, byref(DWORD(_ROOM)))
    sid = ctypes.create_string_buffer(_ROOM)
    domain = ctypes.create_unicode_buffer(_ROOM)
    kind = DWORD()
    found = _look_up(
        None, f"{computer.value}\\{name}", sid, byref(DWORD(_ROOM)), domain, byref(DWORD(_ROOM)), byref(kind)
    )
    return api.text_of_sid(ctypes.addressof(sid)) if found and kind.value == _LOCAL_GROUP else None


def owner_of(handle: int | Handle) -> str:
    descriptor = ctypes.create_string_buffer(_ROOM)
    _get_security(handle, _OWNER, descriptor, _ROOM, byref(DWORD()))
    owner = api.owner_in(descriptor)
    return api.text_of_sid(owner) if owner else "nobody"


def is_trusted(owner: str) -> bool:
    """Whether a daemon of this account may be given our requests."""
    return owner in (*_TRUSTED, api.own_sid(), _owner_of_what_we_make()) or owner.startswith(_ANY_SERVICE)


@functools.cache
def _owner_of_what_we_make() -> str:
    with api.open_token() as token:
        owner = api.token_information(token, _TOKEN_OWNER)
        return api.text_of_sid(c_void_p.from_buffer(owner))


def token_of_caller(pipe: pipes.Pipe) -> Handle:
    """Something must have been read from the pipe. Raises OSError, as for a caller who has stayed anonymous."""
    token = Handle()
    _impersonate(pipe.fileno())
    try:
        _open_thread_token(_CURRENT_THREAD, _TOKEN_QUERY, True, byref(token))
    finally:
        _revert()
    return token
