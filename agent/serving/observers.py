"""Request observers: shadow trials and captures subscribe here, and probation monitors a version through it.

Requests are sampled twice. The first draw is at the largest share that any observer wants, and is made where the
request is answered: by the worker for a lane, so that only those drawn are copied to the supervisor. Each observer
then draws its own share from those.

Workers import this module for `is_slow`, so it must not import asyncio.
"""

import random
from dataclasses import dataclass
from typing import Protocol

from agent.ipc.frames import Tensors, size_of

# Below this no caller would notice a slowdown, and timing is mostly noise.
NOTICEABLE_SECONDS = 0.005
# A stream's steps are sampled in runs of this many, since a stateful model means little on scattered ones.
RUN_OF_STEPS = 16


@dataclass(frozen=True, slots=True)
class StreamSample:
    """Stands for one run of a stream's steps."""

    stream: int
    # From 0 to 1. An observer whose share is above it sees the whole run.
    draw: float


@dataclass(frozen=True, slots=True)
class ObservedRequest:
    """An interactive request that was answered well."""

    signature: str
    inputs: Tensors
    outputs: Tensors
    # In the worker, without waiting.
    seconds: float
    # Of a step of a stateful model. Its state is not among the inputs and outputs.
    sample: StreamSample | None = None
    # As in its prediction's id.
    serial: int = 0


class RequestObserver(Protocol):
    @property
    def share(self) -> float:
        """Of requests, from 0 to 1. After changing it, subscribe again."""

    def observe(self, request: ObservedRequest) -> None:
        """Called on the event loop, once the caller's answer is on its way."""


class RequestObservers:
    """The observers of one version."""

    def __init__(self) -> None:
        # Replaced and never changed, since an observer may subscribe while it is being notified.
        self._observers: list[RequestObserver] = []

    def __bool__(self) -> bool:
        return bool(self._observers)

    @property
    def share(self) -> float:
        return max((observer.share for observer in self._observers), default=0)

    def add(self, observer: RequestObserver) -> None:
        self.remove(observer)
        self._observers = [*self._observers, observer]

    def remove(self, observer: RequestObserver) -> None:
        self._observers = [other for other in self._observers if other is not observer]

    def draw(self, sample: StreamSample | None = None) -> bool:
        return (sample.draw if sample else random.random()) < self.share

    def notify(self, request: ObservedRequest) -> None:
        """Of a request that passed the first draw."""
        share = self.share
        for observer in self._observers:
            draw = request.sample.draw if request.sample else random.random() * share
            if draw < observer.share:
                observer.observe(request)


class VersionMonitor(Protocol):
    """What a version on probation reports to. `agent.update.probation.ProbationMonitor` is the one there is."""

    # Seconds per input byte. Only noticeable requests that are slower than this are reported.
    cleared_pace: float

    def report_slow(self, signature: str, inputs: Tensors) -> None: ...

    def report_death(self, reason: str) -> None:
        """The worker died, and no input explains it."""

    async def report_failure(self, signature: str, inputs: Tensors, reason: str) -> bool:
        """The version failed on this request. True if that was its own fault, and it is being rolled back."""


def is_slow(inputs: Tensors, seconds: float, cleared_pace: float) -> bool:
    return seconds > NOTICEABLE_SECONDS and seconds > cleared_pace * (size_of(inputs) or 1)
