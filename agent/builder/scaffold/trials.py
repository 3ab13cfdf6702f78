"""Runs each trial in a fork with a time limit, since the team's code may train, hang, exit or crash.

The forks are inside the builder's confinement. This process never runs a graph, so it has no thread that a fork lacks.
"""

import os
import time
import traceback
from collections.abc import Callable
from functools import partial
from io import BufferedWriter
from typing import TypeVar

import msgspec

from agent.builder.context import Report
from agent.builder.faults import as_failure
from agent.builder.sources.compat import libraries
from agent.errors import DeviceFault
from agent.host.spawning import Fork
from agent.host.usage import UsageMeter
from agent.ipc.jobs import JobFailed, Stage, StageName

_Result = TypeVar("_Result")
_Message = Stage | JobFailed

_TICK = 0.25
# In seconds of CPU time, on a machine that starts TensorFlow in `_USUAL_START`. A slower one gets more.
_USUAL_START = 5
_LIMITS: dict[StageName, float] = {"import": 10, "define": 40}
_STAGE_SECONDS = 240
_SEARCH_SECONDS = 120
_BLOCKED_SECONDS = 5


class TrialFailed(Exception):
    def __init__(self, message: str, stage: StageName) -> None:
        super().__init__(message)
        self.stage = stage


class Trials:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._slowness = max(1.0, time.process_time() / _USUAL_START)
        self._spent = 0.0

    def __getstate__(self) -> None:
        """A trial is sent the project that holds this, but starts no trials itself."""

    @property
    def out_of_time(self) -> bool:
        """Whether the search should settle for the best that it has found."""
        return self._spent > _SEARCH_SECONDS * self._slowness

    def run(self, step: Callable[[Report], _Result], kind: type[_Result]) -> _Result:
        """What `step` returns, or else TrialFailed. It must be fit to pickle."""
        self._report(Stage("define"))
        child = Fork(partial(_run, step))
        meter = UsageMeter(child.pid, descendants=False)
        try:
            return msgspec.json.decode(self._watch(child, meter), type=kind)
        finally:
            meter.sample()
            self._spent += meter.cpu + meter.blocked
            child.kill()
            child.wait()

    def _watch(self, child: Fork, meter: UsageMeter) -> bytes:
        """The child writes a line for each stage, and then one for its failure, or an empty one and its result."""
        stage: StageName = "start"
        cpu = blocked = 0.0
        received = b""
        while True:
            chunk = child.read(_TICK)
            if chunk == b"":
                raise TrialFailed("The model's code crashed the build.", stage)
            received += chunk or b""
            meter.sample()
            while b"\n" in received and not received.startswith(b"\n"):
                line, _, received = received.partition(b"\n")
                message = msgspec.json.decode(line, type=_Message)
                if isinstance(message, JobFailed):
                    raise (
                        DeviceFault(message.message)
                        if message.fault == "device"
                        else TrialFailed(message.message, stage)
                    )
                if stage == "start":
                    # Where there is no fork it had to import TensorFlow, which must not make the search any shorter.
                    self._spent -= meter.cpu + meter.blocked
                stage, cpu, blocked = message.name, meter.cpu, meter.blocked
            if received.count(b"\n") == 2:
                return received
            is_slow = meter.cpu - cpu > _LIMITS.get(stage, _STAGE_SECONDS) * self._slowness
            if is_slow or meter.blocked - blocked > _BLOCKED_SECONDS:
                doing = "Importing the model's code" if stage == "import" else "Building the model"
                raise TrialFailed(f'{doing} does not end. Put training under `if __name__ == "__main__":`.', stage)


def _run(step: Callable[[Report], object], pipe: BufferedWriter) -> None:
    def send(message: object, start: bytes = b"") -> None:
        pipe.write(start + msgspec.json.encode(message) + b"\n")
        pipe.flush()

    # Code that asks a question gets no answer, and does not wait for one.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        # A fork has imported these already.
        libraries.for_dialect("tf1", False)
        send(Stage("read"))
        send(step(send), b"\n")
    except BaseException as error:
        traceback.print_exc()
        send(as_failure(error))
