"""Sends the truth of captured requests after them, since it may come days after they were uploaded.

The device remembers what it captured. When feedback comes for one of those, it spools a small file that goes to the
same folder as the capture. No other truth leaves the device.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import msgspec

from agent.feedback.journal import Journal
from agent.feedback.truth import Truth
from agent.host.threads import in_thread

log = logging.getLogger(__name__)

FORMAT = 1
SUFFIX = ".truth.json"
# Over a month of captures, at the most that a day allows.
_FILE_BYTES = 1 << 20


class RowTruth(msgspec.Struct, frozen=True):
    # As in the capture's `about.json`.
    request: str
    row: int
    truth: Truth


class TruthFile(msgspec.Struct, frozen=True):
    format: int
    rows: list[RowTruth]


class Captured(msgspec.Struct, frozen=True, array_like=True, gc=False):
    serial: int
    model: str
    version: int
    rows: tuple[int, ...]


def request_name(serial: int) -> str:
    """As text, since many readers of JSON would round the number."""
    return f"{serial:016x}"


class TruthSender:
    def __init__(self, folder: Path, spool: Callable[[str, int, bytes], None], on_spooled: Callable[[], None]) -> None:
        """`spool` takes a model, a version and a file. It is called in a thread."""
        self._journal = Journal(folder / "captured.jsonl", Captured, _FILE_BYTES)
        self._spool = spool
        self._on_spooled = on_spooled
        self._captured: dict[int, Captured] = {}
        self._news: list[Captured] = []
        self._told: list[tuple[int, dict[int, Truth]]] = []
        self._arrived = asyncio.Event()

    def add(self, captured: Captured, known: dict[int, Truth] | None) -> None:
        self._news.append(captured)
        self.on_truth(captured.serial, known or {})

    def on_truth(self, serial: int, truths: dict[int, Truth]) -> None:
        self._told.append((serial, truths))
        self._arrived.set()

    async def run(self) -> None:
        await in_thread(self._load)
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            news, self._news = self._news, []
            told, self._told = self._told, []
            if not news and not any(serial in self._captured for serial, _ in told):
                continue
            try:
                await in_thread(self._write, news, told)
            except OSError as error:
                log.warning("The truth of a capture could not be saved: %s.", error.strerror)
            self._on_spooled()

    def _load(self) -> None:
        self._captured = {}
        for each in self._journal.read():
            self._remember(each)

    def _remember(self, captured: Captured) -> None:
        """A request may be captured for two reasons, with other rows for each."""
        earlier = self._captured.get(captured.serial, captured)
        self._captured[captured.serial] = msgspec.structs.replace(captured, rows=tuple({*earlier.rows, *captured.rows}))

    def _write(self, news: list[Captured], told: list[tuple[int, dict[int, Truth]]]) -> None:
        if news and self._journal.append(news):
            self._load()
        for each in news:
            self._remember(each)
        by_folder: defaultdict[tuple[str, int], list[RowTruth]] = defaultdict(list)
        for serial, truths in told:
            captured = self._captured.get(serial)
            for row in truths.keys() & set(captured.rows) if captured else ():
                assert captured is not None
                by_folder[captured.model, captured.version].append(RowTruth(request_name(serial), row, truths[row]))
        for (model, version), rows in by_folder.items():
            self._spool(model, version, msgspec.json.encode(TruthFile(FORMAT, rows)))
