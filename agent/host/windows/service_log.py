"""The service's two logs. All goes to a file; starts, stops, warnings and errors also go to the Event Log."""

import logging
import os
import re
import shutil
import sys
from contextlib import suppress
from ctypes import byref, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, WORD
from itertools import pairwise
from pathlib import Path

from agent.host.windows import api, scm

assert sys.platform == "win32"

import winreg  # noqa: E402

STARTED, STOPPED, WARNING, ERROR = 1, 2, 3, 4
# For each of those event ids, the Event Log's own number for its kind.
_KINDS = {STARTED: 4, STOPPED: 4, WARNING: 2, ERROR: 1}
_SOURCE_KEY = rf"SYSTEM\CurrentControlSet\Services\EventLog\Application\{scm.NAME}"
_LONGEST_EVENT = 15_000
_LARGEST_FILE = 10**7
_OLD_FILES = 4

_open_source = api.declare(api.advapi32, "RegisterEventSourceW", HANDLE, LPCWSTR, LPCWSTR)
_close_source = api.declare(api.advapi32, "DeregisterEventSource", BOOL, HANDLE)
_report = api.declare(
    api.advapi32, "ReportEventW", BOOL, HANDLE, WORD, WORD, DWORD, c_void_p, WORD, DWORD, c_void_p, c_void_p
)


def add_event_source() -> None:
    with winreg.CreateKey(winreg.HKEY_LOCAL_MACHINE, _SOURCE_KEY) as key:
        # That program's messages 1 to 1000 are each just the text that is given, so we need no such file of our own.
        winreg.SetValueEx(key, "EventMessageFile", 0, winreg.REG_EXPAND_SZ, r"%SystemRoot%\System32\EventCreate.exe")
        winreg.SetValueEx(key, "TypesSupported", 0, winreg.REG_DWORD, 7)


def remove_event_source() -> None:
    with suppress(FileNotFoundError):
        winreg.DeleteKey(winreg.HKEY_LOCAL_MACHINE, _SOURCE_KEY)


def report_event(event: int, text: str) -> None:
    # The viewer would take %1 for a place to put another string.
    text = re.sub(r"%(?=\d)", "%\N{ZERO WIDTH SPACE}", text[:_LONGEST_EVENT])
    with suppress(OSError):
        source = _open_source(None, scm.NAME)
        try:
            _report(source, _KINDS[event], 0, event, None, 1, 0, byref(LPCWSTR(text)), None)
        finally:
            _close_source(source)


class EventHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)

    def emit(self, record: logging.LogRecord) -> None:
        report_event(WARNING if record.levelno == logging.WARNING else ERROR, self.format(record))


def send_output_to(path: Path | str) -> None:
    """A service has no console. What a crash or a library prints must reach the file too."""
    # Whichever of 0, 1 and 2 are free are filled first, so that no other file is ever taken for one of them.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    with Path(path).open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout = sys.stderr = open(2, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115


class FileHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes to standard error, which is `path`, and rotates that.

    It is copied and emptied. It could not be renamed, since we hold it open, and so may an operator who follows it.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            if os.fstat(self.stream.fileno()).st_size > _LARGEST_FILE:
                self._rotate()
        super().emit(record)

    def _rotate(self) -> None:
        old = [self._path.with_suffix(f".{number}.log") for number in range(1, _OLD_FILES + 1)]
        # Even if the disk is full or an old file is held open, the log must not grow for ever.
        with suppress(OSError):
            for newer, older in reversed(list(pairwise(old))):
                if newer.exists():
                    newer.replace(older)
            shutil.copyfile(self._path, old[0])
        os.ftruncate(self.stream.fileno(), 0)
