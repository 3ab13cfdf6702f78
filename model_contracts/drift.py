"""The reference profile that a release carries, and what a device says of its traffic against it. See docs/drift.md.

Both hold only aggregates. An agent that knows nothing of profiles skips them, so they need no feature.
"""

from typing import Annotated, Literal

import msgspec

# Also the edition of the measures. A device makes its own profile from the samples if the release's is of another.
FORMAT = 1
# In a build's folder.
PROFILE_FILE = "profile.json"
# Fewer say too little about what is normal.
MIN_REFERENCE_ROWS = 30
MAX_REFERENCE_ROWS = 5000

MAX_FINDINGS = 5
MAX_CHARTS = 6
MAX_NAME = 80
MAX_SENTENCE = 200
_MAX_BARS = 16

# Faults that are found in one camera or sensor, and not in the world that it looks at.
DEVICE_FAULTS = ("black", "blank", "frozen", "stuck")
TOO_FEW_REQUESTS = "Too few requests have been measured so far."


class Pattern(msgspec.Struct, frozen=True):
    """How a row's values go together: the principal components of the standardised rows."""

    centre: tuple[float, ...]
    scale: tuple[float, ...]
    axes: tuple[tuple[float, ...], ...]
    variances: tuple[float, ...]
    # In each direction that the axes leave out.
    other_variance: float


class WatchedTensor(msgspec.Struct, frozen=True, omit_defaults=True):
    """One of the graph's inputs or outputs, and how it is measured."""

    name: str
    # A key of `agent.worker.drift.meters.METERS`.
    kind: str
    is_output: bool = False
    # Its first axis counts rows. Otherwise all of it is one row.
    has_rows: bool = True
    # The columns of a row, the channels of a signal, or the scores of a classifier.
    width: int = 1
    # Of pictures that model.toml says nothing of: the values of black and of white.
    span: tuple[float, float] | None = None
    # Of scores: they need a softmax.
    logits: bool = False
    # Those whose shares are measured.
    classes: tuple[int, ...] = ()
    pattern: Pattern | None = None


class Distribution(msgspec.Struct, frozen=True):
    """One measure, over the reference."""

    name: str
    # Ascending. Two lie below the least value, one near and one far, and two likewise above the greatest.
    edges: tuple[float, ...]
    # A bin for below the first edge, one for above each edge, and one for missing values.
    counts: tuple[int, ...]
    mean: float
    # The mean absolute deviation.
    spread: float
    # How many independent rows it is worth: fewer than it has, if each is like the one before.
    effective_rows: float
    # No one value is common.
    continuous: bool


class Profile(msgspec.Struct, frozen=True):
    format: int
    rows: int
    tensors: tuple[WatchedTensor, ...]
    # In the order of the tensors' measures.
    distributions: tuple[Distribution, ...]


# A worker runs the model's code and a report comes from the field, so all of what follows is bounded.
_Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME)]
_Sentence = Annotated[str, msgspec.Meta(max_length=MAX_SENTENCE)]
_Percentages = Annotated[tuple[Annotated[int, msgspec.Meta(ge=0, le=100)], ...], msgspec.Meta(max_length=_MAX_BARS)]


class DriftFinding(msgspec.Struct, frozen=True):
    # Such as "brightness" or "frozen". docs/drift.md lists them.
    cause: _Name
    # Such as "images.brightness".
    measure: _Name
    # "higher", "lower", or "" for a fault.
    direction: _Name
    text: _Sentence


class DriftChart(msgspec.Struct, frozen=True):
    """The percentage of the reference, and of recent traffic, in each bin of one measure."""

    measure: _Name
    bins: Annotated[tuple[_Name, ...], msgspec.Meta(max_length=_MAX_BARS)]
    reference: _Percentages
    field: _Percentages

    def __post_init__(self) -> None:
        if not len(self.bins) == len(self.reference) == len(self.field):
            raise ValueError("a chart needs a reference and a field value for each bin")


class DriftReading(msgspec.Struct, frozen=True, omit_defaults=True):
    state: Literal["ok", "drifted", "unknown"]
    # What has drifted, or why that is not known.
    summary: _Sentence = ""
    # The likeliest cause first.
    findings: Annotated[tuple[DriftFinding, ...], msgspec.Meta(max_length=MAX_FINDINGS)] = ()
    charts: Annotated[tuple[DriftChart, ...], msgspec.Meta(max_length=MAX_CHARTS)] = ()
    # The rows in the recent window, and in the reference.
    samples: Annotated[int, msgspec.Meta(ge=0, le=2**31)] = 0
    reference_samples: Annotated[int, msgspec.Meta(ge=0, le=2**31)] = 0
    # When it was found to have drifted, in Unix time by the device's clock.
    since: Annotated[float, msgspec.Meta(ge=0, le=1e11)] | None = None
