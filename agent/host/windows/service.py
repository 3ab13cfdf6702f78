"""The daemon as a Windows service.

The service control manager starts `fieldmodel _service`. One thread then talks with the manager, and the main thread
runs the daemon just as `fieldmodel run` does, with the variables that systemd would have set.

The manager starts us again if we die, or stop with an error. It has no watchdog, so faulthandler's timer is ours: it
needs neither the event loop nor the interpreter's lock, and it leaves every thread's stack in the log.
"""

import faulthandler
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref
from typing import NoReturn

from agent.host.windows import conventions, scm, service_log, signals
from agent.host.windows.conventions import SERVICE_LOG

assert sys.platform == "win32"

_WATCHDOG_SECONDS = 30
# Stop, shutdown, a change of settings, and the notice before a shutdown, which leaves time to finish requests.
_ACCEPTS = 0x1 | 0x4 | 0x8 | 0x100
_STOPS = (scm.CONTROL_STOP, scm.CONTROL_SHUTDOWN, scm.CONTROL_PRESHUTDOWN)
_ERROR_NOT_IMPLEMENTED, _ERROR_OF_OUR_OWN = 120, 1066

_handle: int | None = None
_stopping = threading.Event()


def is_service() -> bool:
    return _handle is not None


def host(main: Callable[[], None]) -> None:
    _connect()
    os.environ["STATE_DIRECTORY"] = str(conventions.SERVICE_STATE)
    os.environ["CREDENTIALS_DIRECTORY"] = str(conventions.SERVICE_FOLDER)
    os.environ["FIELDMODEL_SOCKET"] = str(conventions.SERVICE_SOCKET)
    sys.argv[1:] = ["run", "--config", str(conventions.SERVICE_CONFIG), "--state", str(conventions.SERVICE_STATE)]
    try:
        service_log.send_output_to(SERVICE_LOG)
    except OSError as error:
        # A full disk must not keep the models from answering.
        service_log.report_event(service_log.WARNING, f"Cannot write {SERVICE_LOG}: {error.strerror}.")
        service_log.send_output_to(os.devnull)
    faulthandler.dump_traceback_later(scm.START_SECONDS, exit=True)
    try:
        main()
    except SystemExit as ending:
        # The command line prints an error while it handles it, and then exits.
        _fail(str(ending.__context__ or f"Exit status {ending.code}."))
    except BaseException:
        traceback.print_exc()
        _fail(traceback.format_exc())


def _connect() -> None:
    """Returns once the manager knows that we are starting."""
    answered = threading.Event()

    def on_start(*_: object) -> None:
        global _handle
        _handle = scm.register_handler(scm.NAME, _on_control, None)
        _set_state(scm.START_PENDING, wait=scm.START_SECONDS)
        answered.set()

    def dispatch() -> None:
        # It returns when the service has stopped, and fails at once if the manager did not start us.
        with suppress(OSError):
            scm.dispatch((scm.TableEntry * 2)(scm.TableEntry(scm.NAME, scm.Main(on_start))))
        answered.set()

    threading.Thread(target=dispatch, name="service", daemon=True).start()
    answered.wait()
    if _handle is None:
        sys.exit(f"Only Windows starts this. Run `{conventions.START}`.")


@scm.Handler  # type: ignore[untyped-decorator]
def _on_control(control: int, *_: object) -> int:
    if control in _STOPS:
        report_stopping("")
        signals.request_stop()
    elif control == scm.CONTROL_PARAMCHANGE:
        signals.request_reload()
    elif control != scm.CONTROL_INTERROGATE:
        return _ERROR_NOT_IMPLEMENTED
    return 0


def _set_state(state: int, *, wait: int = 0, failed: bool = False) -> None:
    accepts = _ACCEPTS if state == scm.RUNNING else 0
    exit_codes = (_ERROR_OF_OUR_OWN, 1) if failed else (0, 0)
    with suppress(OSError):
        scm.set_status(
            _handle, byref(scm.Status(scm.OWN_PROCESS, state, accepts, *exit_codes, bool(wait), wait * 1000))
        )


def _fail(reason: str) -> NoReturn:
    service_log.report_event(service_log.ERROR, f"Stopped by an error. {reason}")
    # Not as a failure if a stop was asked for, or the manager would start us again.
    _set_state(scm.STOPPED, failed=not _stopping.is_set())
    os._exit(1)


def log_handlers(bare: logging.Formatter, timed: logging.Formatter) -> list[logging.Handler]:
    lines = service_log.FileHandler(SERVICE_LOG) if is_service() else logging.StreamHandler()
    lines.setFormatter(timed)
    if not is_service():
        return [lines]
    events = service_log.EventHandler()
    events.setFormatter(bare)
    return [lines, events]


def report_ready(status: str) -> None:
    if is_service() and not _stopping.is_set():
        service_log.report_event(service_log.STARTED, f"Started. {status}")
        _set_state(scm.RUNNING)


def report_status(status: str) -> None:
    """The manager has no place for it."""


def report_stopping(status: str) -> None:
    if is_service() and not _stopping.is_set():
        _stopping.set()
        faulthandler.cancel_dump_traceback_later()
        _set_state(scm.STOP_PENDING, wait=scm.STOP_SECONDS)
        threading.Thread(target=_end_slow_stop, name="stop", daemon=True).start()


def _end_slow_stop() -> None:
    time.sleep(scm.STOP_SECONDS)
    faulthandler.dump_traceback()
    _fail(f"It had not finished {scm.STOP_SECONDS} s after it was told to stop.")


def report_stopped() -> None:
    if is_service():
        service_log.report_event(service_log.STOPPED, "Stopped.")
        _set_state(scm.STOPPED)


def watchdog_seconds() -> float | None:
    return _WATCHDOG_SECONDS if is_service() else None


def report_alive() -> None:
    if is_service() and not _stopping.is_set():
        faulthandler.dump_traceback_later(_WATCHDOG_SECONDS, exit=True)
