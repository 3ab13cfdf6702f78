"""A shadow trial's answers, kept until their truth comes, and how the two versions then did on the same inputs.

No caller sees the new version's answers, so no id carries them and they have to be stored. They outlive a restart, and
truth is counted whether or not the trial is running when it comes. An input that comes again counts once.
"""

from contextlib import suppress
from pathlib import Path

import msgspec

from agent.feedback.journal import Journal
from agent.feedback.paired import with_pair
from agent.feedback.truth import Mark, Truth, mark
from model_contracts.predictions import Summary
from model_contracts.shadow import PairedTruth

_FILE_BYTES = 2 << 20


class Replayed(msgspec.Struct, frozen=True, array_like=True):
    """One request that both versions were given."""

    serial: int
    # A hash of each row's inputs, by row.
    keys: dict[int, int]
    live: Summary
    # None if it refused the request.
    new: Summary | None


class _Line(msgspec.Struct, frozen=True, array_like=True):
    """Each has the totals so far, so those outlast the lines that are dropped."""

    trial: int
    totals: PairedTruth
    replayed: Replayed | None = None
    # The inputs that have just been counted.
    counted: tuple[int, ...] = ()


class TrialPairs:
    """Its methods write to the disk, and only one may run at a time."""

    def __init__(self, path: Path) -> None:
        self._journal = Journal(path, _Line, _FILE_BYTES)
        self._trial = 0
        self.totals = PairedTruth()
        self._waiting: dict[int, Replayed] = {}
        self._counted: set[int] = set()

    @property
    def waiting(self) -> int:
        """The requests whose truth has not come."""
        return len(self._waiting)

    def load(self) -> None:
        lines = self._journal.read()
        if lines:
            self._trial = lines[-1].trial
            self.totals = lines[-1].totals
        self._counted = {key for line in lines for key in line.counted}
        replayed = (line.replayed for line in lines if line.replayed)
        self._waiting = {each.serial: each for each in replayed if self._has_news(each)}

    def begin(self, trial: int) -> None:
        """`trial` stands for the two releases."""
        if trial != self._trial:
            self.clear()
        self._trial = trial

    def clear(self) -> None:
        self._journal.clear()
        self.totals = PairedTruth()
        self._waiting = {}
        self._counted = set()

    def add(self, replayed: Replayed) -> None:
        if self._has_news(replayed):
            self._waiting[replayed.serial] = replayed
            self._write([_Line(self._trial, self.totals, replayed)])

    def count(self, told: list[tuple[int, dict[int, Truth]]]) -> None:
        """Takes serials, each with the truth of some rows."""
        counted = []
        for serial, truths in told:
            replayed = self._waiting.get(serial)
            if replayed is None:
                continue
            new_marks = mark(replayed.new, truths) if replayed.new else {}
            for row, live_mark in mark(replayed.live, truths).items():
                key = replayed.keys.get(row)
                new_mark = new_marks.get(row) if replayed.new else Mark(is_right=False, error=None)
                if key is not None and key not in self._counted and new_mark:
                    self._counted.add(key)
                    counted.append(key)
                    self.totals = with_pair(self.totals, live_mark, new_mark)
            if not self._has_news(replayed):
                del self._waiting[serial]
        if counted:
            self._write([_Line(self._trial, self.totals, counted=tuple(counted))])

    def _has_news(self, replayed: Replayed) -> bool:
        return not self._counted.issuperset(replayed.keys.values())

    def _write(self, lines: list[_Line]) -> None:
        """On a full disk the trial goes on from memory, where no more may wait than the files would have held."""
        with suppress(OSError):
            if self._journal.append(lines):
                self.load()
        if len(self._waiting) > _FILE_BYTES // 50:
            del self._waiting[next(iter(self._waiting))]
