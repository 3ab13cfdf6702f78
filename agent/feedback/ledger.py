"""One model's feedback: it is checked, scored from its id, written down, and passed to whoever waits for truth.

The tallies are always those of the records in the journal. So when old records are dropped their counts go with them,
and no prediction is ever counted twice, however late its feedback is repeated. Feedback that is refused changes
nothing.
"""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from agent.errors import FieldmodelError, InvalidInput, Unavailable
from agent.feedback.journal import Journal
from agent.feedback.outputs import ScoredOutputs, labels_check, release_check
from agent.feedback.tallies import WHOLE, FeedbackRecord, Tallies, VersionScore
from agent.feedback.trial_answers import Replayed, TrialPairs
from agent.feedback.truth import Labels, Truth, mark, of_scored_output, read_truth
from agent.host import names
from agent.host.threads import in_thread
from model_contracts.predictions import Identity, ParsedId, check_of

_FOLDER = "feedback"
# About 20,000 records.
_FILE_BYTES = 1 << 20
# Truth may overtake the replay or the capture of its request, so that of so many rows is remembered.
_RECENT_ROWS = 10_000
_LABEL_LISTS = 16
_UNSCORED = (
    "This answer cannot be scored, since its truth is not a class or a few numbers for each row. "
    "Masks and detections take no feedback: export their captures, and label those."
)

# Told a request's serial, and the truth of some of its rows.
TruthListener = Callable[[int, dict[int, Truth]], None]


class Receipt(msgspec.Struct, frozen=True):
    # "recorded", or "repeated" if the same had been said before.
    status: str
    model: str
    version: int
    # The rows that were scored. A classifier has `correct`, and a regression its mean absolute `error`.
    rows: int
    correct: int | None
    error: float | None


class _Accepted(NamedTuple):
    record: FeedbackRecord
    # By the request's rows.
    truths: dict[int, Truth]


def folder_of(state: Path, model: str) -> Path:
    return state / _FOLDER / names.folder_for(model)


class Ledger:
    def __init__(self, state: Path, model: str) -> None:
        self.folder = folder_of(state, model)
        self.pairs = TrialPairs(self.folder / "trial.jsonl")
        self.listeners: set[TruthListener] = set()
        self._journal = Journal(self.folder / "scores.jsonl", FeedbackRecord, _FILE_BYTES)
        self._tallies = Tallies()
        self._live: tuple[int, int] | None = None
        self._scored_outputs: set[str] = set()
        # Of the versions that have been live since the start, the newest first.
        self._label_lists: list[list[str]] = []
        self._labels: dict[tuple[int, int], Labels] = {}
        self._recent: dict[int, dict[int, Truth]] = {}
        self._recent_rows = 0
        # Held while files are read or written, which is done in a thread.
        self._lock = asyncio.Lock()
        self._loading: asyncio.Future[None] | None = None
        self._ending_trial: asyncio.Task[None] | None = None

    @property
    def has_feedback(self) -> bool:
        return bool(self._tallies)

    def scores(self) -> list[VersionScore]:
        return self._tallies.scores(self._live)

    def recent_truth(self, serial: int) -> dict[int, Truth] | None:
        return self._recent.get(serial)

    def went_live(self, version: int, release: str, outputs: ScoredOutputs) -> None:
        live = version, release_check(release)
        if self._live not in (None, live):
            # A trial that was cut short, as by a pin, would otherwise keep its answers in memory through every restart.
            self._ending_trial = asyncio.create_task(self.end_trial())
        self._live = live
        self._scored_outputs = outputs.names
        self._label_lists = [*outputs.labels.values(), *self._label_lists][:_LABEL_LISTS]
        self._labels = {}
        self._start_loading()

    async def add(self, entries: Sequence[tuple[ParsedId, Any]]) -> list[Receipt | FieldmodelError]:
        """Takes ids, each with its truth. If its caller leaves it goes on, so that memory and the disk agree."""
        return await asyncio.shield(self._add(entries))

    async def _add(self, entries: Sequence[tuple[ParsedId, Any]]) -> list[Receipt | FieldmodelError]:
        await self._start_loading()
        async with self._lock:
            accepted: list[_Accepted] = []
            in_batch = Tallies()
            outcomes: list[Receipt | FieldmodelError] = []
            for parsed, given in entries:
                try:
                    each = self._score(parsed, given)
                    is_new = _is_new(each.record, self._tallies) and _is_new(each.record, in_batch)
                except InvalidInput as error:
                    outcomes.append(error)
                else:
                    outcomes.append(_receipt("recorded" if is_new else "repeated", parsed.model, each.record))
                    if is_new:
                        in_batch.add(each.record)
                        accepted.append(each)
                # Predictions go on meanwhile.
                await asyncio.sleep(0)
            if accepted:
                await self._keep(accepted)
            return outcomes

    def _score(self, parsed: ParsedId, given: Any) -> _Accepted:
        identity = parsed.identity
        if identity.summary is None:
            raise InvalidInput(_UNSCORED)
        given = of_scored_output(given, self._scored_outputs)
        truths = read_truth(given, identity.summary, self._labels_of(identity))
        marks = mark(identity.summary, truths)
        said = [
            (row, truth.values or (truth.label if truth.number is None else truth.number))
            for row, truth in truths.items()
        ]
        key = identity.serial, WHOLE if identity.row is None else identity.row
        record = FeedbackRecord.of(key, check_of(repr(said)), parsed.version, identity.release, marks.values())
        return _Accepted(record, {(identity.row or 0) + row: truth for row, truth in truths.items()})

    def _labels_of(self, identity: Identity) -> Labels:
        """A version that is gone had the first so many labels of a later one, unless that was a breaking release."""
        key = identity.labels, identity.labels_check
        if key not in self._labels:
            starts = (labels[: identity.labels] for labels in self._label_lists)
            found = next((labels for labels in starts if labels_check(labels) == identity.labels_check), None)
            if not found:
                return Labels()
            self._labels[key] = Labels(found)
        return self._labels[key]

    async def _keep(self, accepted: list[_Accepted]) -> None:
        try:
            dropped_some = await in_thread(self._journal.append, [each.record for each in accepted])
        except OSError as error:
            raise Unavailable(f"The feedback could not be saved: {error.strerror}. Send it again later.") from None
        if dropped_some:
            self._tallies = await in_thread(self._read_tallies)
        else:
            for each in accepted:
                self._tallies.add(each.record)
        told = [(each.record.serial, each.truths) for each in accepted]
        if self.pairs.waiting:
            await in_thread(self.pairs.count, told)
        for serial, truths in told:
            self._remember(serial, truths)
            for listener in self.listeners:
                listener(serial, truths)

    def _remember(self, serial: int, truths: dict[int, Truth]) -> None:
        self._recent.setdefault(serial, {}).update(truths)
        self._recent_rows += len(truths)
        while self._recent_rows > _RECENT_ROWS and self._recent:
            self._recent_rows -= len(self._recent.pop(next(iter(self._recent))))

    # Shadow trials

    async def begin_trial(self, live: str, new: str) -> None:
        """Takes the two releases."""
        await self._change_pairs(lambda: self.pairs.begin(check_of(live, new)))

    async def add_replayed(self, replayed: Replayed) -> None:
        def add() -> None:
            self.pairs.add(replayed)
            if truths := self._recent.get(replayed.serial):
                self.pairs.count([(replayed.serial, truths)])

        await self._change_pairs(add)

    async def end_trial(self) -> None:
        await self._change_pairs(self.pairs.clear)

    async def _change_pairs(self, change: Callable[[], None]) -> None:
        async def in_turn() -> None:
            await self._start_loading()
            async with self._lock:
                await in_thread(change)

        await asyncio.shield(in_turn())

    # Loading

    def _start_loading(self) -> asyncio.Future[None]:
        """In a thread, since nothing may hold up the first answer."""
        self._loading = self._loading or in_thread(self._load)
        return self._loading

    def _load(self) -> None:
        self._tallies = self._read_tallies()
        self.pairs.load()

    def _read_tallies(self) -> Tallies:
        return Tallies(self._journal.read())


def _is_new(record: FeedbackRecord, tallies: Tallies) -> bool:
    earlier = tallies.earlier_truth(record.serial, record.row)
    if earlier not in (None, record.truth_check):
        raise InvalidInput("This prediction has had other feedback already. That stands, and this was not counted.")
    return earlier is None


def _receipt(status: str, model: str, record: FeedbackRecord) -> Receipt:
    error = record.errors.mean if record.errors.size else None
    return Receipt(status, model, record.version, record.size, record.correct if record.rows else None, error)
