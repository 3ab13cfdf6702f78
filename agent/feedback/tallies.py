"""Each version's accuracy or error, added up from the records of feedback. It does no I/O."""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Annotated, Any

import msgspec

from agent.feedback.truth import LARGEST, Mark
from model_contracts.significance import Moments

# The world changes, so versions are compared on no more than their latest rows.
RECENT_ROWS = 500
# In the place of a row's number: the feedback was for the whole request.
WHOLE = -1
_MAX_VERSIONS = 4

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
_Error = Annotated[float, msgspec.Meta(ge=0, le=2 * LARGEST)]


class FeedbackRecord(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One piece of feedback, as it is stored. It holds neither the input nor the truth."""

    serial: int
    row: int
    truth_check: int
    version: int
    release: int
    # Rows that were scored as classes, and those of them that were right.
    rows: int
    correct: int
    errors: Moments

    def __post_init__(self) -> None:
        # A damaged line may still be JSON, and would then spoil every sum that `status` shows.
        if not 0 <= self.correct <= self.rows or min(self.errors) < 0:
            raise ValueError("a record's counts contradict each other")

    @classmethod
    def of(
        cls, key: tuple[int, int], truth_check: int, version: int, release: int, marks: Iterable[Mark]
    ) -> "FeedbackRecord":
        marks = list(marks)
        rights = [each.is_right for each in marks if each.is_right is not None]
        errors = Moments.of(*(each.error for each in marks if each.error is not None))
        return cls(*key, truth_check, version, release, len(rights), sum(rights), errors)

    @property
    def size(self) -> int:
        return max(self.rows, self.errors.size)


class FeedbackScore(msgspec.Struct, frozen=True, omit_defaults=True):
    """A classifier's has `correct`. A regression's has the mean of its absolute errors, and their deviation."""

    rows: _Count
    correct: _Count | None = None
    error: _Error | None = None
    deviation: _Error | None = None

    def __post_init__(self) -> None:
        if not self.rows or (self.correct or 0) > self.rows or (self.correct is None) == (self.error is None):
            raise ValueError("a score needs rows, and either an error or no more correct ones than rows")

    @property
    def losses(self) -> Moments:
        """Each row's error, which for a classifier is 1 or 0."""
        if self.correct is not None:
            return Moments(self.rows, self.rows - self.correct, self.rows - self.correct)
        error = self.error or 0
        return Moments(self.rows, self.rows * error, self.rows * (error**2 + (self.deviation or 0) ** 2))


class VersionScore(msgspec.Struct, frozen=True):
    """As a report has it."""

    version: Annotated[int, msgspec.Meta(ge=0, le=2**62)]
    total: FeedbackScore
    recent: FeedbackScore


def summed(scores: Sequence[FeedbackScore]) -> dict[str, Any]:
    """As `status` and `fleet` show it. If some are of classes and some of numbers, it goes by the most rows."""
    is_classes = are_classes(scores)
    losses = losses_of(scores, is_classes)
    return {
        "rows": losses.size,
        "correct": losses.size - round(losses.total) if is_classes else None,
        "accuracy": round(1 - losses.mean, 4) if is_classes else None,
        "error": None if is_classes else float(f"{losses.mean:.6g}"),
    }


def are_classes(scores: Sequence[FeedbackScore]) -> bool:
    return 2 * losses_of(scores, True).size >= sum(score.rows for score in scores)


def losses_of(scores: Iterable[FeedbackScore], is_classes: bool) -> Moments:
    alike = (score.losses for score in scores if (score.correct is not None) == is_classes)
    return reduce(Moments.plus, alike, Moments())


def score_in_words(score: dict[str, Any]) -> str:
    """Takes what `summed` gives, with the same of the `recent` rows."""

    def measure(of: dict[str, Any]) -> str:
        return f"mean error {of['error']:.4g}" if of["accuracy"] is None else f"accuracy {of['accuracy']:.1%}"

    recent = score["recent"]
    lately = f", and {measure(recent)} on the latest {recent['rows']:,}" if recent["rows"] < score["rows"] else ""
    return f"{measure(score)} on {score['rows']:,} row{'s' if score['rows'] > 1 else ''}{lately}"


class _Sum:
    def __init__(self) -> None:
        self.rows = 0
        self.correct = 0
        self.errors = Moments()

    def add(self, record: FeedbackRecord) -> None:
        self.rows += record.rows
        self.correct += record.correct
        self.errors = self.errors.plus(record.errors)

    @property
    def is_classes(self) -> bool:
        return self.rows >= self.errors.size

    def score(self, *, as_classes: bool) -> FeedbackScore | None:
        errors = self.errors
        if as_classes:
            return FeedbackScore(self.rows, self.correct) if self.rows else None
        if not errors.size:
            return None
        deviation = max(errors.squares / errors.size - errors.mean**2, 0) ** 0.5
        return FeedbackScore(errors.size, error=float(f"{errors.mean:.6g}"), deviation=float(f"{deviation:.6g}"))


class _Tally:
    def __init__(self) -> None:
        self._total = _Sum()
        self._recent: deque[FeedbackRecord] = deque()
        self._recent_rows = 0
        self._score: VersionScore | None = None

    def add(self, record: FeedbackRecord) -> None:
        self._score = None
        self._total.add(record)
        self._recent.append(record)
        self._recent_rows += record.size
        while self._recent_rows > RECENT_ROWS:
            self._recent_rows -= self._recent.popleft().size

    def score(self, version: int) -> VersionScore:
        if self._score is None:
            recent = _Sum()
            for record in self._recent:
                recent.add(record)
            as_classes = self._total.is_classes
            total = self._total.score(as_classes=as_classes)
            assert total is not None
            self._score = VersionScore(version, total, recent.score(as_classes=as_classes) or total)
        return self._score


class Tallies:
    def __init__(self, records: Iterable[FeedbackRecord] = ()) -> None:
        # By serial, and then by row.
        self._told: dict[int, int | dict[int, int]] = {}
        # By version and release.
        self._versions: dict[tuple[int, int], _Tally] = {}
        for record in records:
            if self.earlier_truth(record.serial, record.row) is None:
                self.add(record)

    def __bool__(self) -> bool:
        return bool(self._told)

    def earlier_truth(self, serial: int, row: int) -> int | None:
        """The check of the truth that was given for this. It is -1 if that was for more or for less of the request."""
        told = self._told.get(serial)
        if isinstance(told, dict):
            return -1 if row == WHOLE else told.get(row)
        return told if told is None or row == WHOLE else -1

    def add(self, record: FeedbackRecord) -> None:
        if record.row == WHOLE:
            # Most are, and a bare number takes a fraction of a dict's memory.
            self._told[record.serial] = record.truth_check
        else:
            rows = self._told.setdefault(record.serial, {})
            assert isinstance(rows, dict)
            rows[record.row] = record.truth_check
        if record.size:
            key = record.version, record.release
            if key not in self._versions:
                self._versions[key] = _Tally()
            self._versions[key].add(record)

    def scores(self, live: tuple[int, int] | None) -> list[VersionScore]:
        """Of the live version and the newest others. Another store's version of the live one's number is left out."""
        latest = dict(self._versions.keys())
        if live:
            latest[live[0]] = live[1]
        keys = [key for key in latest.items() if key in self._versions]
        shown = sorted(keys, key=lambda key: (key != live, -key[0]))[:_MAX_VERSIONS]
        return [self._versions[key].score(key[0]) for key in shown]
