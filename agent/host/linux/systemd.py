"""The protocols between a service and systemd, and `systemctl`. The protocols do nothing where there is no systemd."""

import logging
import os
import socket
import stat
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from agent.errors import FieldmodelError, PermissionDenied

assert sys.platform == "linux"

_FIRST_PASSED = 3
_SERVICE = "fieldmodel.service"
_SOCKET = "fieldmodel.socket"
_HOW_TO_INSTALL = "Install the .deb with apt, or unpack the .tar.gz and run its `install`."


def is_service() -> bool:
    return bool(os.environ.get("NOTIFY_SOCKET"))


def host(main: Callable[[], None]) -> None:
    sys.exit("systemd starts the service with `fieldmodel run`.")


class _JournalHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """The journal takes each line's priority from its start."""

    def format(self, record: logging.LogRecord) -> str:
        priority = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}.get(record.levelno, 3)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).split("\n"))


def log_handlers(bare: logging.Formatter, timed: logging.Formatter) -> list[logging.Handler]:
    to_journal = _logs_to_journal()
    handler = _JournalHandler() if to_journal else logging.StreamHandler()
    handler.setFormatter(bare if to_journal else timed)
    return [handler]


def _logs_to_journal() -> bool:
    """The variable is inherited even when standard error has been sent elsewhere, so compare the two."""
    with suppress(OSError):
        stream = os.fstat(2)
        return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
    return False


def report_ready(status: str) -> None:
    _notify(READY=1, STATUS=status)


def report_status(status: str) -> None:
    _notify(STATUS=status)


def report_stopping(status: str) -> None:
    _notify(STOPPING=1, STATUS=status)


def report_stopped() -> None:
    """systemd goes by the exit status."""


def report_alive() -> None:
    _notify(WATCHDOG=1)


def _notify(**fields: object) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        # A line break in a value would start a field of its own.
        message = "\n".join(f"{name}={' '.join(str(value).split())}" for name, value in fields.items())
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(1)
            sender.sendto(message.encode(errors="replace"), "\0" + address[1:] if address[0] == "@" else address)


def watchdog_seconds() -> float | None:
    if _number("WATCHDOG_PID") not in (0, os.getpid()):
        return None
    return _number("WATCHDOG_USEC") / 1e6 or None


def passed_descriptors() -> range:
    count = _number("LISTEN_FDS") if _number("LISTEN_PID") == os.getpid() else 0
    return range(_FIRST_PASSED, _FIRST_PASSED + count)


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def is_stopped() -> bool:
    with suppress(OSError):
        return _systemctl("is-active", _SERVICE).stdout.strip() in ("inactive", "failed")
    return False


def is_public(path: Path) -> bool:
    return bool(path.stat().st_mode & stat.S_IROTH)


def install(configuration: str) -> str:
    raise FieldmodelError(f"On Linux the package sets the service up. {_HOW_TO_INSTALL}")


def remove() -> str:
    raise FieldmodelError(
        "On Linux the service goes with its package. Remove that with apt, or run the .tar.gz's `install --remove`."
    )


def start() -> str:
    _control("start")
    return "The service is running."


def stop() -> str:
    # With its socket, or the next caller would start it again.
    _control("stop")
    return "The service is stopped."


def _control(verb: str) -> None:
    try:
        is_installed = _systemctl("cat", _SERVICE).returncode == 0
    except FileNotFoundError:
        raise FieldmodelError("The service needs systemd. Without it, use `fieldmodel run`.") from None
    if not is_installed:
        raise FieldmodelError(f"The service is not installed. {_HOW_TO_INSTALL}")
    if os.geteuid() != 0:
        raise PermissionDenied("This needs root. Try again with sudo.")
    if (done := _systemctl(verb, _SOCKET, _SERVICE)).returncode:
        raise FieldmodelError(f"systemd could not {verb} the service: {done.stderr.strip()}")


def _systemctl(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["systemctl", *arguments], capture_output=True, text=True, check=False)
