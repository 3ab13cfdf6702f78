"""Requests to stop or reload. Windows has no signals between processes, so each is an event, named by our id."""

from __future__ import annotations

import ctypes
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR
from typing import TYPE_CHECKING

from agent.host.windows import api

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

assert sys.platform == "win32"

_EVENT_MODIFY_STATE = 2
_open_event = api.declare(api.kernel32, "OpenEventW", HANDLE, DWORD, BOOL, LPCWSTR)
_ConsoleHandler = ctypes.WINFUNCTYPE(BOOL, DWORD)
_set_console_handler = api.declare(api.kernel32, "SetConsoleCtrlHandler", BOOL, _ConsoleHandler, BOOL)
_CTRL_CLOSE = 2
_making = threading.Lock()


def _name(request: str, pid: int) -> str:
    return f"Local\\fieldmodel-{request}-{pid}"


@functools.cache
def _make_event(request: str) -> int:
    event: int = api.create_event(None, False, False, _name(request, os.getpid()))
    if ctypes.get_last_error() == api.ERROR_ALREADY_EXISTS:
        # Whoever made it first could stop us.
        api.close_handle(event)
        event = api.create_event(None, False, False, None)
    return event


def _event(request: str) -> int:
    with _making:
        return _make_event(request)


def _send(request: str, pid: int | None) -> None:
    if pid is None:
        api.set_event(_event(request))
        return
    with api.Handle(_open_event(_EVENT_MODIFY_STATE, False, _name(request, pid))) as event:
        api.set_event(event)


def request_stop(pid: int | None = None) -> None:
    """Of this process, from any thread and even before `on_stop`. Or of another, which must have called that."""
    _send("stop", pid)


def request_reload(pid: int | None = None) -> None:
    _send("reload", pid)


def _listen(request: str, loop: AbstractEventLoop, callback: Callable[[], object]) -> None:
    event = _event(request)

    def wait() -> None:
        # The loop may have closed.
        with suppress(RuntimeError):
            while api.is_signalled(event, None):
                loop.call_soon_threadsafe(callback)

    threading.Thread(target=wait, daemon=True).start()


def _on_console_event(kind: int) -> bool:
    """Ctrl-C, Ctrl-Break, or the closing of our window."""
    if kind > _CTRL_CLOSE:
        # A log-off or a shutdown, which a service must outlive or be told of by its manager.
        return False
    request_stop()
    if kind == _CTRL_CLOSE:
        # Windows ends the process as soon as this returns, or after five seconds.
        threading.Event().wait()
    return True


_console_handler = _ConsoleHandler(_on_console_event)


def on_stop(loop: AbstractEventLoop, callback: Callable[[], object]) -> None:
    _listen("stop", loop, callback)
    _set_console_handler(_console_handler, True)


def on_reload(loop: AbstractEventLoop, callback: Callable[[], object]) -> None:
    _listen("reload", loop, callback)


def raise_on_stop() -> None:
    signal.signal(signal.SIGBREAK, lambda received, _: sys.exit(128 + received))
