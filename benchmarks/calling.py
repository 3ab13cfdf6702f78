"""What a caller's process does. Answers are kept while the clock runs, and checked afterwards."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.models import MODELS
from benchmarks.routes import Ask, Route
from benchmarks.server import BenchError


class Cases:
    """Inputs of so many rows each, and TensorFlow's answers to them from version 1, 2 and so on."""

    def __init__(self, references: list[Path], rows: int = 1, fp16: bool = False) -> None:
        files = [dict(np.load(folder / "cases.npz")) for folder in references]
        count = len(files[0]["inputs"])
        picks = [np.arange(first, first + rows) % count for first in range(count)]
        self.inputs = [files[0]["inputs"][each] for each in picks]
        self._answers = [[file["answers"][each] for each in picks] for file in files]
        self._tolerance = 1e-2 if fp16 else 1e-4

    def check(self, index: int, answer: np.ndarray, version: int) -> None:
        right = self._answers[version - 1][index]
        tolerance = self._tolerance * float(np.abs(right).max(initial=1))
        if np.shape(answer) != right.shape:
            raise BenchError(f"An answer has the shape {np.shape(answer)}, and TensorFlow's has {right.shape}.")
        if not (error := np.abs(answer - right).max()) <= tolerance:
            raise BenchError(
                f"The answer to case {index} is {error:.3g} from TensorFlow's; {tolerance:.3g} is allowed."
            )


class Calling:
    def __init__(self, route: Route, references: list[Path], seed: int) -> None:
        self._route, self._cases = route, Cases(references, route.rows, route.fp16)
        count = len(self._cases.inputs)
        self._order = itertools.cycle(random.Random(seed).sample(range(count), count))
        self._kept: list[tuple[int, np.ndarray, int]] = []
        self._ask = None
        self._opened: dict[Route, Ask] = {}

    def _call(self, ask: Ask | None = None) -> float:
        index = next(self._order)
        rows = self._cases.inputs[index]
        began = time.perf_counter()
        answer, version = (ask or self._ask)(rows)
        seconds = time.perf_counter() - began
        self._kept.append((index, answer, version))
        return seconds

    def check(self) -> None:
        kept, self._kept = self._kept, []
        for each in kept:
            self._cases.check(*each)

    def status(self, name: str | None = None) -> dict | None:
        """What our daemon says of the model, or of its copy of that name, if it answers yet."""
        from agent.client import Client, Unavailable

        with suppress(Unavailable), Client(self._route.address) as client:
            return client.status()["models"].get(name or MODELS[self._route.model].served_as)
        return None

    def first_answer(self, patience: float = 300) -> float:
        """Try until there is a right answer, and give its monotonic time."""
        deadline = time.monotonic() + patience
        while True:
            try:
                self._route.knock()
                self._ask = self._route.open()
                self._call()
                break
            except Exception:
                if time.monotonic() > deadline or not self._route.has_server:
                    raise
                time.sleep(0.005)
        answered = time.monotonic()
        self.check()
        return answered

    def first_answers(self, copies: list[str]) -> float:
        """The monotonic time by which each of these copies of the model has answered. Later calls take them in turn."""
        self._route = replace(self._route, copies=tuple(copies))
        self.first_answer()
        for _ in copies[1:]:
            self._call()
        return time.monotonic()

    def turn_to(self, route: Route) -> None:
        """Call the same model by another route from now on. Each connection stays open."""
        if route not in self._opened:
            self._route = route
            self.first_answer()
            self._opened[route] = self._ask
        self._route, self._ask = route, self._opened[route]

    def timed(self, seconds: float, at_least: int = 2) -> list[float]:
        """One call after another, after a tenth as long of warming up. Gives the seconds of each."""
        for length, fewest in ((seconds / 10, 1), (seconds, at_least)):
            times, end = [], time.monotonic() + length
            while len(times) < fewest or time.monotonic() < end:
                times.append(self._call())
        self.check()
        return times

    def count(self, start: float, end: float) -> int:
        """Call from now until `end`, and count the answers that came after `start`. They are left for `check`."""
        count = 0
        while (now := time.monotonic()) < end:
            count += now >= start
            self._call()
        return count

    def gather(self, route: Route, count: int) -> None:
        """Start so many threads, each with a client of its own that has had an answer. They wait for `release`."""
        self._gate = threading.Barrier(count + 1)

        def keep_calling() -> int:
            try:
                ask = route.open()
                self._call(ask)
            finally:
                self._gate.wait()
                self._gate.wait()
            answers = 0
            while time.monotonic() < self._end:
                self._call(ask)
                answers += 1
            return answers

        threads = ThreadPoolExecutor(count)
        self._counts = [threads.submit(keep_calling) for _ in range(count)]
        threads.shutdown(wait=False)
        self._gate.wait()

    def release(self, end: float) -> int:
        """Let the threads call until `end`, and count their answers, which are left for `check`."""
        self._end = end
        self._gate.wait()
        return sum(count.result() for count in self._counts)

    def paced(self, rate: float, seconds: float, until_version: int | None = None) -> dict[str, list]:
        """Call at a steady rate, for `seconds` or until shortly after a version first answers.

        A call that is held up by the one before it counts that wait too, so a stall weighs as much as it would for
        independent callers. The caller's own lateness in waking does not count.
        """
        times, failures = [], []
        start = time.monotonic()
        end, backlog = start + seconds, 0.0
        while (now := time.monotonic()) < end:
            time.sleep(max(0, start + (len(times) + len(failures)) / rate - now))
            try:
                times.append(backlog + self._call())
            except Exception as error:
                failures.append(repr(error))
                continue
            backlog = max(0.0, times[-1] - 1 / rate)
            if self._kept[-1][2] == until_version:
                # The old worker's exit and the clearing up are part of the update.
                end, until_version = time.monotonic() + 1, None
        if until_version:
            raise BenchError(f"Version {until_version} did not answer within {seconds:g} s. Failures: {failures[:3]}")
        self.check()
        return {"times": times, "failures": failures}
