"""The latest records of some kind, in bounded space, at the least cost to flash.

Records are lines of JSON that are only ever appended. When the file is full it takes the place of the one before it.
Nothing is synced, so the kernel joins many records into one write. They outlive a crash of the daemon, and a power cut
costs those of about the last half minute. A line that was torn or damaged is skipped.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from agent.host import files

_T = TypeVar("_T")


class Journal(Generic[_T]):
    def __init__(self, path: Path, kind: type[_T], file_bytes: int) -> None:
        """It holds between one and two times `file_bytes`."""
        self._path = path
        self._older = path.with_suffix(".old")
        self._decoder = msgspec.json.Decoder(kind)
        self._file_bytes = file_bytes

    def read(self) -> list[_T]:
        """The oldest first."""
        records = []
        for path in (self._older, self._path):
            with suppress(OSError):
                for line in path.read_bytes().splitlines():
                    with suppress(msgspec.DecodeError, ValueError):
                        records.append(self._decoder.decode(line))
        return records

    def append(self, records: Iterable[_T]) -> bool:
        """True if older ones were dropped to make room. Raises OSError."""
        # A line starts with its break, so that it never continues a torn one.
        data = b"".join(b"\n" + msgspec.json.encode(record) for record in records)
        if not self._path.parent.is_dir():
            files.make_folder(self._path.parent)
            files.make_private(self._path.parent)
        with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab") as file:
            file.write(data)
            is_full = file.tell() >= self._file_bytes
        if is_full:
            files.replace(self._path, self._older)
        return is_full

    def clear(self) -> None:
        for path in (self._older, self._path):
            with suppress(OSError):
                files.delete(path)
