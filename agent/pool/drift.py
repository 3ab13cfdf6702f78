"""What the live version's worker has found of drift, kept for `status`, and for the worker that comes after it.

The worker measures and judges (`agent.worker.drift`). With each reading it sends its detector's state, which means
nothing here. That is handed to the next worker, and saved, so that a crash or a restart loses no more than a block.
"""

import asyncio
import logging
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from agent.host import files
from agent.host.threads import in_thread
from agent.ipc.frames import Frame, Reply, Request
from agent.pool.worker import Worker
from model_contracts.drift import TOO_FEW_REQUESTS, DriftReading
from model_contracts.tensors import Tensor

log = logging.getLogger(__name__)

# Besides at each change of state. Flash memory wears.
_SAVE_SECONDS = 1800
# Setting up to watch takes a worker some milliseconds, so callers who have waited for it to start go first.
_HEAD_START_SECONDS = 0.02
_MAX_STATE_BYTES = 4 << 20


class _Saved(msgspec.Struct):
    reading: DriftReading
    detector: bytes


class DriftRecord:
    def __init__(self, name: str, file: Path, *, resume: bool) -> None:
        """`file` belongs to one build. Without `resume`, what it holds is from an earlier time that this was live."""
        self.reading = DriftReading("unknown", TOO_FEW_REQUESTS)
        self._name = name
        self._file = file
        self._detector = b""
        self._is_saved = True
        self._saved_at = time.monotonic()
        self._saving: asyncio.Task[None] | None = None
        with suppress(OSError, msgspec.DecodeError):
            if resume:
                saved = msgspec.json.decode(file.read_bytes(), type=_Saved)
                self.reading = saved.reading
                self._detector = saved.detector
            else:
                file.unlink()

    @property
    def has_drifted(self) -> bool:
        return self.reading.state == "drifted"

    def attach(self, worker: Worker) -> None:
        worker.on_drift = self._take
        state = Tensor("uint8", (len(self._detector),), self._detector)
        loop = asyncio.get_running_loop()
        loop.call_later(_HEAD_START_SECONDS, worker.submit, Request("watch"), {"": state}, lambda _: None)

    async def close(self) -> None:
        if self._saving:
            await asyncio.wait([self._saving])
        await self._save()

    def _take(self, frame: Frame[Reply]) -> None:
        try:
            reading = msgspec.convert(frame.header.result, DriftReading)
            detector = bytes(frame.tensors[""].data[:_MAX_STATE_BYTES])
        except (msgspec.ValidationError, KeyError):
            return
        before = self.reading
        since = (before.since or round(time.time())) if reading.state == "drifted" else None
        self.reading = replace(reading, since=since)
        self._is_saved &= not reading.samples or detector == self._detector
        self._detector = detector
        if self.has_drifted and before.state != "drifted":
            log.warning("%s has drifted. %s", self._name, reading.summary)
        elif before.state == "drifted" and not self.has_drifted:
            log.info("%s is no longer drifted", self._name)
        is_due = reading.state != before.state or time.monotonic() > self._saved_at + _SAVE_SECONDS
        if is_due and (self._saving is None or self._saving.done()):
            self._saving = asyncio.create_task(self._save())

    async def _save(self) -> None:
        """A full disk costs only the memory of it."""
        saved_state = None
        while not self._is_saved and saved_state != self.reading.state:
            self._is_saved = True
            self._saved_at = time.monotonic()
            saved_state = self.reading.state
            with suppress(OSError):
                await in_thread(self._write, msgspec.json.encode(_Saved(self.reading, self._detector)))

    def _write(self, data: bytes) -> None:
        self._file.parent.mkdir(exist_ok=True)
        files.write(self._file, data, 0o600)
