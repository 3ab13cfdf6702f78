"""Downloads over a poor link: with resuming, back-off and a rate cap.

A download is appended to a partial file, whose length is its only record of progress. So it goes on from there after
a dropped connection, a restart or a power cut. The file is hashed once it has the signed length, and deleted if the
hash is wrong. No more than the signed length is ever written, so a hostile server cannot fill the disk.

A try that brings any bytes is progress, and drops do not end a download as long as there is some. After three tries
in a row that bring nothing, or once the link falls below the least rate, the caller gets the error and decides when
to come back.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from agent.errors import StoreError
from agent.host import files
from agent.store.backend import CannotResume, Denied, Missing, StoreReader
from agent.store.least_rate import LeastRate, TooSlow
from model_contracts.release import Blob, digest

_MAX_EMPTY_TRIES = 3
_SYNC_EVERY = 1 << 20
_LONGEST_LOGIN_PAGE = 1 << 16


class Damaged(StoreError):
    """The store's bytes are not the ones that were signed."""


class CutShort(Damaged):
    """Too few bytes came, which may be the network's doing."""


class Stopped(Exception):
    """The download was called off. What has arrived is kept."""


class Downloader:
    """Reads from one store. Share it between threads, so that the rate cap holds for all downloads together."""

    def __init__(self, reader: StoreReader, rate_limit: int | None = None) -> None:
        self.reader = reader
        self.received = 0
        self._rate = rate_limit
        self._free_at = 0.0
        self._lock = threading.Lock()

    def fetch(self, path: str, limit: int) -> bytes:
        """A small file, whole."""
        data = bytearray()
        for chunk in self._stream(path, 0, None, lambda: False):
            data += chunk
            if len(data) > limit:
                raise self._damaged(path)
        return bytes(data)

    def fetch_signed(self, path: str, blob: Blob) -> bytes:
        data = self.fetch(path, blob.size)
        if digest(data) != blob.sha256:
            raise self._damaged(path)
        return data

    def download(self, path: str, blob: Blob, partial: Path, stop: Callable[[], bool] = lambda: False) -> None:
        """Complete `partial`, from wherever an earlier try left it, and verify it."""
        with files.patiently(lambda: partial.open("ab", buffering=0)) as file:
            # A download that was called off may still be waiting on its last read.
            files.lock(file)
            have = file.seek(0, os.SEEK_END)
            synced = have
            chunks = self._stream(path, have, blob.size, stop) if have < blob.size else ()
            for chunk in chunks:
                have += len(chunk)
                if have > blob.size:
                    break
                view = memoryview(chunk)
                while view:
                    view = view[file.write(view) :]
                if have - synced >= _SYNC_EVERY:
                    os.fsync(file.fileno())
                    synced = have
        if have < blob.size:
            # So little may be a network's login page, and not the start of the file.
            if have < _LONGEST_LOGIN_PAGE:
                files.delete(partial)
            raise CutShort(
                f"{path} in {self.reader.location} ended early, and was not used. If the network wants a login, "
                "give it one; otherwise run `fieldmodel store verify` on the store."
            )
        if have > blob.size or files.file_digest(partial) != blob.sha256:
            files.delete(partial)
            raise self._damaged(path)

    def _stream(self, path: str, offset: int, size: int | None, stop: Callable[[], bool]) -> Iterator[bytes]:
        """Goes on through any number of drops, as long as tries keep bringing bytes at the least rate."""
        start = offset
        empty_tries = 0
        can_resume = True
        least_rate = LeastRate(self.reader.location)
        waiting_since = time.monotonic()
        while True:
            before = offset
            position = offset if can_resume else 0
            try:
                with closing(self.reader.read(path, position, size)) as chunks:  # type: ignore[type-var]
                    for chunk in chunks:
                        least_rate.count(len(chunk), time.monotonic() - waiting_since)
                        # Bytes that are sent a second time are dropped, but count against the cap like any others.
                        new = chunk[offset - position :]
                        position += len(chunk)
                        offset += len(new)
                        yield new
                        self._pace(len(chunk), stop)
                        waiting_since = time.monotonic()
                # A server that gives no length ends a dropped body like a whole one.
                if size is None or offset >= size or offset == before:
                    return
            except CannotResume:
                can_resume = False
            except (Missing, Denied, TooSlow):
                raise
            except StoreError:
                empty_tries = 0 if offset > before else empty_tries + 1
                # A poll of a store that is down should fail at once. The next poll is its retry.
                is_unanswered_fetch = size is None and offset == start
                if empty_tries >= _MAX_EMPTY_TRIES or is_unanswered_fetch:
                    raise
            _sleep(0.05 * 4**empty_tries, stop)

    def _pace(self, count: int, stop: Callable[[], bool]) -> None:
        with self._lock:
            self.received += count
            now = time.monotonic()
            self._free_at = max(self._free_at, now) + (count / self._rate if self._rate else 0)
        _sleep(self._free_at - now, stop)

    def _damaged(self, path: str) -> Damaged:
        return Damaged(
            f"{path} in {self.reader.location} is not what was signed, and was not used. "
            "Run `fieldmodel store verify` on the store."
        )


def _sleep(seconds: float, stop: Callable[[], bool]) -> None:
    until = time.monotonic() + seconds
    while not stop():
        left = until - time.monotonic()
        if left <= 0:
            return
        # Not time.sleep, which fails under libfaketime.
        threading.Event().wait(min(left, 0.2))
    raise Stopped
