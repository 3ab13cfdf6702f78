"""The protocols between a service and systemd. Each does nothing where there is no systemd."""

import os
import socket
from contextlib import suppress

_FIRST_PASSED = 3


def is_service() -> bool:
    return bool(os.environ.get("NOTIFY_SOCKET"))


def notify(**fields: object) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        # A line break in a value would start a field of its own.
        message = "\n".join(f"{name}={' '.join(str(value).split())}" for name, value in fields.items())
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(1)
            sender.sendto(message.encode(errors="replace"), "\0" + address[1:] if address[0] == "@" else address)


def watchdog_seconds() -> float | None:
    """How long systemd lets us be silent."""
    ours = _number("WATCHDOG_PID") in (0, os.getpid())
    return _number("WATCHDOG_USEC") / 1e6 or None if ours else None


def passed_descriptors() -> range:
    return range(_FIRST_PASSED, _FIRST_PASSED + _number("LISTEN_FDS") * (_number("LISTEN_PID") == os.getpid()))


def logs_to_journal() -> bool:
    """The variable is inherited even when standard error has been sent elsewhere, so compare the two."""
    with suppress(OSError):
        stream = os.fstat(2)
        return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
    return False


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
