"""What a worker is started with, and its first reply."""

from typing import Literal

import msgspec

from model_contracts.engines import Delegate, Timing

# A worker's readings of drift come unasked, under this ticket.
DRIFT_TICKET = -2


class WorkerSpec(msgspec.Struct, frozen=True):
    folder: str
    engine: str
    threads: int
    # A build that has passed every case here before, and is unchanged, replays only a few rows.
    thorough: bool = True
    # Time calls of this many rows. A thorough proof times one row in any case.
    timed_rows: int = 0
    request_memory: int | None = None
    delegate: Delegate | None = None


class Proof(msgspec.Struct, frozen=True):
    engine: str
    # The largest difference from TensorFlow's answers, or from the samples' where those are all there is.
    error: float
    accuracy: float | None
    timing: Timing | None
    memory: int
    # It runs on a GPU, so large calls pay and more workers do not.
    accelerated: bool = False


class LoadFailure(msgspec.Struct, frozen=True):
    message: str
    # "engine": this one is not installed, or is broken. "hook": the release's, but no engine's.
    fault: Literal["release", "hook", "device", "engine"]


class LoadResult(msgspec.Struct, frozen=True):
    proof: Proof | None = None
    failure: LoadFailure | None = None
