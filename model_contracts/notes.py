"""What a release says of itself, for people. No decision of a device depends on it."""

import msgspec

MAX_NOTE = 2000
MAX_METRICS = 100
# Of a run id, a commit and a metric's name.
MAX_WORD = 200
_SHORT_COMMIT = 10


class Score(msgspec.Struct, frozen=True):
    """How well a model did on samples with truth."""

    # "accuracy" and "overlap" are shares, and more is better. "error" is the mean absolute error.
    measure: str
    value: float
    samples: int

    @property
    def figure(self) -> str:
        return f"{self.value:.4g}" if self.measure == "error" else f"{self.value:.1%}"


class ReleaseNotes(msgspec.Struct, frozen=True):
    note: str | None = None
    metrics: dict[str, float] = {}
    run_id: str | None = None
    git_commit: str | None = None
    # Files that git tracks differed from that commit.
    git_dirty: bool = False
    # Measured by the publisher, whereas `metrics` are the trainer's own.
    score: Score | None = None

    def line(self) -> str:
        """All of it on one line, with the short things first. It is the user's text, and is not escaped."""
        parts = []
        if self.run_id:
            parts.append(f"run {self.run_id}")
        if self.git_commit:
            parts.append(f"commit {self.git_commit[:_SHORT_COMMIT]}{' with changes' if self.git_dirty else ''}")
        if self.score:
            parts.append(f"{self.score.measure} {self.score.figure} on {self.score.samples} samples")
        if self.note:
            parts.append(f'"{self.note}"')
        if self.metrics:
            parts.append(", ".join(f"{name}={value:g}" for name, value in self.metrics.items()))
        return " ".join("; ".join(parts).split())
