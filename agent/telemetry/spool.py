"""Keeps captures on the disk until the reporter has sent them.

The bytes captured in a day and the bytes waiting are each bounded by `capture_limit`, across restarts and outages.
"""

import secrets
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from agent.errors import FieldmodelError
from agent.host import files
from agent.telemetry.capture_truth import SUFFIX
from agent.telemetry.reports import folder_of

# In the state folder, and in the reports location.
FOLDER = "captures"
_DAY = 86400
# A small file costs a request and a block of flash all the same, so each counts as at least this share of a day's.
_MAX_FILES_A_DAY = 500
# This share of the allowance is there at midnight and the rest comes evenly, so that captures span the day.
_OPENING_SHARE = 0.1


class _Spent(msgspec.Struct):
    format: int = 1
    day: int = 0
    bytes: int = 0


class Spool:
    """Captures that wait on the disk to be sent, and the day's allowance for more."""

    def __init__(self, state: Path, daily_bytes: int) -> None:
        self.captured = 0
        self._folder = state / FOLDER
        self._limit = daily_bytes
        self._spent_file = self._folder / "spent.json"
        self._spent = _Spent()

    def load(self) -> None:
        """Read what was spent today, so that a restart does not renew the allowance."""
        with suppress(OSError, msgspec.DecodeError, ValueError):
            self._spent = msgspec.json.decode(self._spent_file.read_bytes(), type=_Spent)
        with suppress(OSError):
            for leftover in self._folder.glob(files.TEMPORARY_PREFIX + "*"):
                leftover.unlink()

    @property
    def has_allowance(self) -> bool:
        return self._spent_today() < self._limit * min(_OPENING_SHARE + time.time() % _DAY / _DAY, 1)

    def add(self, model: str, version: int, data: bytes) -> bool:
        """False if the allowance is used up, or a day's worth is still waiting. Raises FieldmodelError or OSError."""
        cost = self._cost(len(data))
        if cost > self._limit:
            raise FieldmodelError(f"It takes {len(data)} bytes, which is more than capture_limit.")
        waiting = sum(self._cost(size) for path, size in self.waiting() if path.suffix == ".npz")
        if not self.has_allowance or max(self._spent_today(), waiting) + cost > self._limit:
            return False
        self._spent = _Spent(day=int(time.time() // _DAY), bytes=self._spent_today() + cost)
        self._folder.mkdir(0o700, exist_ok=True)
        files.write(self._spent_file, msgspec.json.encode(self._spent))
        self._write(model, version, ".npz", data)
        self.captured += 1
        return True

    def add_truth(self, model: str, version: int, data: bytes) -> None:
        """It takes no allowance, since there can be no more of it than there were captures. Raises OSError."""
        self._write(model, version, SUFFIX, data)

    def _write(self, model: str, version: int, suffix: str, data: bytes) -> None:
        name = f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(4)}@{model}@{version}{suffix}"
        files.write(self._folder / name, data, 0o600)

    def waiting(self) -> list[tuple[Path, int]]:
        """With their sizes, the oldest first."""
        found = []
        for path in sorted(self._folder.glob("*@*@*.*")):
            with suppress(OSError):
                found.append((path, path.stat().st_size))
        return found

    @staticmethod
    def remote_path(file: Path, device_id: str) -> str:
        name, model, rest = file.name.split("@", 2)
        version, _, suffix = rest.partition(".")
        return f"{FOLDER}/{folder_of(device_id)}/{model}/{version}/{name}.{suffix}"

    def _cost(self, size: int) -> int:
        return max(size, self._limit // _MAX_FILES_A_DAY)

    def _spent_today(self) -> int:
        return self._spent.bytes if self._spent.day == time.time() // _DAY else 0
