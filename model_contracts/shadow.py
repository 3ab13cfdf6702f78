"""A release's terms for a shadow trial, and what a device found in one. docs/fleet.md describes them."""

from typing import Literal

import msgspec

from model_contracts.significance import Moments

Measure = Literal["label", "overlap", "distance", "ignore"]
TimeoutAction = Literal["wait", "accept", "reject"]


class ShadowOutputConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    # Default: chosen from the kind of output.
    measure: Measure | None = None
    min_agreement: float | None = None
    # When one row agrees. Each belongs to one measure.
    min_overlap: float | None = None
    max_distance: float | None = None
    tolerance: float | None = None


class ShadowConfig(msgspec.Struct, frozen=True):
    """Defaults are written out, so that a signed release means the same to every agent."""

    share: float = 0.5
    min_count: int = 100
    min_agreement: float | None = None
    # Seconds of running, and what to do if they bring fewer than `min_count` requests.
    timeout: float = 86400
    on_timeout: TimeoutAction = "wait"
    outputs: tuple[ShadowOutputConfig, ...] = ()

    def of_output(self, name: str) -> ShadowOutputConfig:
        return next((terms for terms in self.outputs if terms.name == name), ShadowOutputConfig(name))


class Agreement(msgspec.Struct, frozen=True):
    """Of one output. An input that comes again counts once."""

    signature: str
    output: str
    measure: Measure
    inputs: int
    agreed: int


class PairedTruth(msgspec.Struct, frozen=True, omit_defaults=True):
    """How both versions did on the same inputs, by their truth. An input that comes again counts once."""

    # Those that were scored as classes. Only the new version got the `wins` right, and only the live one the `losses`.
    rows: int = 0
    live_correct: int = 0
    wins: int = 0
    losses: int = 0
    # Of those that were scored as numbers: the sum of the live version's errors, and the new one's less those.
    live_error: float = 0
    differences: Moments = Moments()

    @property
    def is_classes(self) -> bool:
        return self.rows >= self.differences.size

    @property
    def size(self) -> int:
        return max(self.rows, self.differences.size)

    @property
    def means(self) -> tuple[float, float]:
        """The new version's accuracy or mean error, and the live one's."""
        if self.is_classes:
            return (self.live_correct + self.wins - self.losses) / self.rows, self.live_correct / self.rows
        return max(self.live_error + self.differences.total, 0) / self.size, self.live_error / self.size


class Evidence(msgspec.Struct, frozen=True):
    # Those compared, and those that the new version did not answer.
    requests: int = 0
    errors: int = 0
    seconds: float = 0
    agreement: tuple[Agreement, ...] = ()
    # Medians, on the same requests.
    live_ms: float | None = None
    shadow_ms: float | None = None
    # Seconds of running since a request last came.
    quiet: float = 0
    truth: PairedTruth | None = None
    # The live version was seen to have drifted during the trial.
    drifted: bool = False
    # What it waits for, once it has had enough requests.
    waiting: str | None = None
