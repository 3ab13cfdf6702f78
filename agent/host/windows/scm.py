"""Calls to the service control manager, for the service itself and for the commands that manage it."""

import ctypes
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR
from functools import partial

from agent.host.windows import api

assert sys.platform == "win32"

NAME = "fieldmodel"
# A virtual account: it has no password, and no rights but those of Users and those that are granted to it by name.
ACCOUNT = rf"NT SERVICE\{NAME}"
# Longer than the daemon takes to finish the requests under way.
STOP_SECONDS = 45
START_SECONDS = 180

STOPPED, START_PENDING, STOP_PENDING, RUNNING = 1, 2, 3, 4
CONTROL_STOP, CONTROL_INTERROGATE, CONTROL_SHUTDOWN, CONTROL_PARAMCHANGE, CONTROL_PRESHUTDOWN = 1, 4, 5, 6, 15
OWN_PROCESS = 0x10
ERROR_DISABLED, ERROR_DOES_NOT_EXIST, ERROR_MARKED_FOR_DELETE = 1058, 1060, 1072

_ERROR_INVALID_LEVEL = 124
_MANAGER_CONNECT, _MANAGER_CREATE = 0x1, 0x2
_QUERY_STATUS, _ALL_ACCESS = 0x4, 0xF01FF
_AUTO_START, _ERROR_NORMAL, _NO_CHANGE = 2, 1, 0xFFFFFFFF
_DESCRIPTION, _FAILURE_ACTIONS, _FAILURE_FLAG, _SID_INFO, _PRIVILEGES, _PRESHUTDOWN = 1, 2, 4, 5, 6, 7
_ACTION_RESTART, _SID_UNRESTRICTED = 1, 1
# To pass through folders, and to name shared memory that callers in other sessions can open. Above all, not to
# impersonate, by which a service's account can become SYSTEM.
_KEPT_PRIVILEGES = "SeChangeNotifyPrivilege\0SeCreateGlobalPrivilege\0\0"


class Status(ctypes.Structure):
    _fields_ = tuple(
        (name, DWORD) for name in ("kind", "state", "accepts", "exit_code", "own_exit_code", "checkpoint", "wait_ms")
    )


class _FailureActions(ctypes.Structure):
    _fields_ = (("reset", DWORD), ("message", LPCWSTR), ("command", LPCWSTR), ("count", DWORD), ("actions", c_void_p))


Main = ctypes.WINFUNCTYPE(None, DWORD, c_void_p)
Handler = ctypes.WINFUNCTYPE(DWORD, DWORD, DWORD, c_void_p, c_void_p)


class TableEntry(ctypes.Structure):
    _fields_ = (("name", LPCWSTR), ("main", Main))


_declare = partial(api.declare, api.advapi32)
dispatch = _declare("StartServiceCtrlDispatcherW", BOOL, c_void_p)
register_handler = _declare("RegisterServiceCtrlHandlerExW", HANDLE, LPCWSTR, Handler, c_void_p)
set_status = _declare("SetServiceStatus", BOOL, HANDLE, c_void_p)
_open_manager = _declare("OpenSCManagerW", HANDLE, LPCWSTR, LPCWSTR, DWORD)
_open = _declare("OpenServiceW", HANDLE, HANDLE, LPCWSTR, DWORD)
_close = _declare("CloseServiceHandle", BOOL, HANDLE)
_create = _declare("CreateServiceW", HANDLE, HANDLE, LPCWSTR, LPCWSTR, *[DWORD] * 4, *[LPCWSTR] * 6)
_change = _declare("ChangeServiceConfigW", BOOL, HANDLE, *[DWORD] * 3, *[LPCWSTR] * 7)
_configure = _declare("ChangeServiceConfig2W", BOOL, HANDLE, DWORD, c_void_p)
_query = _declare("QueryServiceStatus", BOOL, HANDLE, c_void_p)
_start = _declare("StartServiceW", BOOL, HANDLE, DWORD, c_void_p)
_control = _declare("ControlService", BOOL, HANDLE, DWORD, c_void_p)
_delete = _declare("DeleteService", BOOL, HANDLE)


@contextmanager
def _closing(handle: int) -> Iterator[int]:
    try:
        yield handle
    finally:
        _close(handle)


@contextmanager
def _service(access: int = _ALL_ACCESS) -> Iterator[int]:
    with _closing(_open_manager(None, None, _MANAGER_CONNECT)) as manager:  # noqa: SIM117
        with _closing(_open(manager, NAME, access)) as service:
            yield service


def state() -> int | None:
    """None if it is not installed."""
    status = Status()
    try:
        with _service(_QUERY_STATUS) as service:
            _query(service, byref(status))
    except OSError as error:
        if error.winerror == ERROR_DOES_NOT_EXIST:
            return None
        raise
    return int(status.state)


def settled_state() -> int | None:
    """Waits until it is neither starting nor stopping, for as long as it may take over either."""
    deadline = time.monotonic() + START_SECONDS
    while (now := state()) in (START_PENDING, STOP_PENDING) and time.monotonic() < deadline:
        time.sleep(0.1)
    return now


def create(command: str, description: str) -> None:
    with _closing(_open_manager(None, None, _MANAGER_CREATE)) as manager:
        kind = (OWN_PROCESS, _AUTO_START, _ERROR_NORMAL)
        _close(_create(manager, NAME, NAME, _ALL_ACCESS, *kind, command, None, None, None, ACCOUNT, None))
    update(command, description)


def update(command: str, description: str) -> None:
    """The start type and the account stay as an operator may have set them."""
    # Pairs of an action and its delay in milliseconds. The last is repeated for ever.
    restarts = (DWORD * 6)(*(_ACTION_RESTART, 1000) * 3)
    settings = {
        _DESCRIPTION: LPCWSTR(description),
        _FAILURE_ACTIONS: _FailureActions(24 * 3600, None, None, 3, ctypes.addressof(restarts)),
        # An exit with an error is a failure too, and not only a crash.
        _FAILURE_FLAG: BOOL(True),
        _SID_INFO: DWORD(_SID_UNRESTRICTED),
        _PRIVILEGES: ctypes.pointer(ctypes.create_unicode_buffer(_KEPT_PRIVILEGES)),
        _PRESHUTDOWN: DWORD(STOP_SECONDS * 1000),
    }
    with _service() as service:
        _change(service, *[_NO_CHANGE] * 3, command, *[None] * 6)
        for level, value in settings.items():
            try:
                _configure(service, level, byref(value))
            except OSError as error:
                # Windows knows them all. Wine does not.
                if error.winerror != _ERROR_INVALID_LEVEL:
                    raise


def start() -> None:
    with _service() as service:
        _start(service, 0, None)


def stop() -> None:
    with _service() as service:
        _control(service, CONTROL_STOP, byref(Status()))


def delete() -> None:
    with _service() as service:
        _delete(service)
