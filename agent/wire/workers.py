"""What a worker is started with, and its first reply."""

from typing import Literal

import msgspec


class WorkerOrders(msgspec.Struct, frozen=True):
    folder: str
    engine: str
    threads: int
    # A build that has passed every case here before, and is unchanged, replays only a few rows.
    thorough: bool = True


class Proof(msgspec.Struct, frozen=True):
    # The largest difference from TensorFlow's answers, or from the samples' where those are all there is.
    error: float
    accuracy: float | None
    # The median seconds for one row, if it was a thorough proof.
    latency: float | None
    memory: int


class Unproved(msgspec.Struct, frozen=True):
    message: str
    # "engine": this one is not installed, or is broken.
    fault: Literal["release", "device", "engine"]


class Greeting(msgspec.Struct, frozen=True):
    proof: Proof | None = None
    unproved: Unproved | None = None
