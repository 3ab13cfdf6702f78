"""Chooses the engine that serves a build: the fastest of those that are proved right on this device.

Each benchmark is a short-lived worker, so an engine that crashes or leaks costs only its own place. These hold:

- No engine is chosen without a thorough proof, which replays every case. Its first worker does that, and later ones
  replay a few rows.
- An engine that falls back to another is tried only after that other has passed, and is dropped with it. Its own
  failure is never anyone's fault: here it is left out, and in `start_worker` the other takes its place.
- Only a fault of the release may end in ReleaseFault, since that rejects the version for good. If an engine that every
  device has does not work here, or the settings rule engines out, the fault is the device's.
- A passing shortage, such as of memory, ends the selection. Dropping LiteRT for it would leave the device on
  TensorFlow for as long as the version lives.

These workers are in no `WorkerPool`. A pool keeps one engine running, so it tries a failed start again and reports only
that it has no worker. Here each start is a test, and the kind of its fault is the result. A benchmark takes no calls,
and the worker that wins is handed to the pool that will serve with it.

The functions from `explain` down only weigh timings, and do no I/O.
"""

import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from agent.errors import DeviceFault, ReleaseFault
from agent.host import usage
from agent.host.children import can_leave_idle, unless_upgraded
from agent.host.sandbox import Priority
from agent.install import runtimes
from agent.install.building import open_build
from agent.ipc.workers import Proof
from agent.pool.launch import WorkerOptions
from agent.pool.worker import EngineUnusable, HookFault, Worker
from model_contracts.engines import (
    AUTO,
    DELEGATE,
    ENGINES,
    EXPORTS,
    EngineBenchmark,
    EngineChoice,
    EngineOptions,
    Timing,
    base_engine,
)

log = logging.getLogger(__name__)

# If TensorFlow answers this quickly, threads cannot pay, and a lone engine needs no benchmark before it serves.
_TRIVIAL_SECONDS = 3e-4
# Pools spin, which takes the cores from callers. So each doubling of threads must gain this factor and these seconds.
_THREAD_HANDICAP = 1.2
_THREAD_TOLL = 5e-5
# What a doubling is taken to gain where the device was too busy to tell.
_USUAL_GAIN = 1.6
_MOST_THREADS = 8


def suits(engine: str, folder: Path) -> bool:
    """Whether the build in `folder` has the hint, if any, without which the engine is not worth trying."""
    kind = ENGINES[engine]
    return kind.hint is None or any((folder / kind.export).glob(kind.hint))


async def start_worker(folder: Path, engine: str, options: WorkerOptions, *, thorough: bool) -> Worker:
    """Start a worker on an engine that was chosen earlier, or else on the one that it falls back to."""
    kind = ENGINES[engine]
    try:
        return await Worker.start(folder, engine, options, thorough=thorough)
    except (ReleaseFault, DeviceFault) as fault:
        if kind.falls_back_to is None:
            raise
        log.warning("Going on without %s. %s", kind.title, fault)
    return await Worker.start(folder, kind.falls_back_to, options, thorough=True)


class Ranked(NamedTuple):
    cost: float
    engine: str
    threads: int


class EngineSelector:
    def __init__(
        self,
        folder: Path,
        worker_options: WorkerOptions,
        options: EngineOptions,
        priority: Priority | None = None,
        usual_threads: int | None = None,
    ) -> None:
        """Benchmarks run at `priority`. The worker that serves is another, since not all can leave the idle class."""
        self._folder = folder
        self._worker_options = worker_options
        self._options = options
        self._priority = priority or worker_options.priority
        self._starved = False
        self._thread_counts = thread_counts(usage.cores())
        self._usual_threads = min(usual_threads or usage.default_threads(), self._thread_counts[-1])
        self._build = open_build(folder)
        self._installed = runtimes.engines_for(options)
        self._benchmarks: list[EngineBenchmark] = []
        self._thorough_proofs: dict[str, Proof] = {}
        self._fault: type[ReleaseFault | DeviceFault] = ReleaseFault if options.engine == AUTO else DeviceFault
        self._hook_fault: HookFault | None = None

    async def run(self) -> tuple[EngineChoice, Worker]:
        """The worker's `proof` is a thorough one. Raises ReleaseFault or DeviceFault."""
        worker = None
        try:
            with unless_upgraded():
                choice, worker = await self._select()
        except BaseException:
            if worker:
                await worker.stop()
            raise
        return choice, worker

    async def _select(self) -> tuple[EngineChoice, Worker]:
        for engine, threads in await self._best_first():
            if self._is_dropped(base_engine(engine)):
                continue
            if worker := await self._serve(engine, threads):
                return self._choice(engine, threads), worker
        if self._hook_fault:
            raise self._fault(str(self._hook_fault))
        problems = [benchmark.problem for benchmark in self._benchmarks if benchmark.problem]
        if self._options.engine != AUTO:
            problems.append(f"The setting engine = {self._options.engine} allows no other.")
        raise self._fault(" ".join(problems) or "No engine is installed that can run this build.")

    async def _best_first(self) -> list[tuple[str, int]]:
        """The engines that may serve, each with its thread count."""
        eligible = self._eligible()
        light = [engine for engine in eligible if engine != "tensorflow"]
        fixed = self._options.threads
        reference = self._tensorflow_timing()
        if "tensorflow" in eligible:
            self._benchmarks.append(EngineBenchmark("tensorflow", reference, error=0.0))
        if len(light) <= 1 and reference and reference.seconds <= _TRIVIAL_SECONDS:
            return [(engine, fixed or 1) for engine in eligible]
        await self._benchmark_all(light)
        order = [(each.engine, fixed or min(each.threads, self._thread_counts[-1])) for each in self._ranked()]
        if "tensorflow" in eligible and not reference:
            order.append(("tensorflow", fixed or self._usual_threads))
        return order

    def _eligible(self) -> list[str]:
        """The engines that stand by themselves, are installed and allowed, and have an export."""
        exports = {export.engine: export for export in self._build.exports}
        eligible = []
        for engine, kind in ENGINES.items():
            export = exports.get(kind.export)
            if kind.falls_back_to:
                continue
            if engine not in self._installed:
                expected = engine == self._options.engine or (engine == "litert" and self._options.admits(engine))
                if expected:
                    self._drop_as_broken(engine, runtimes.absence(engine))
            elif export and export.problem:
                self._drop(engine, f"cannot take this graph: {export.problem}")
            elif export:
                eligible.append(engine)
        return eligible

    def _tensorflow_timing(self) -> Timing | None:
        """From the builder. That timed one row, so for more it errs on the slow side."""
        timing = next((export.timing for export in self._build.exports if export.engine == "tensorflow"), None)
        if timing is None:
            return None
        findings = self._build.of_graph().findings[self._build.cases[0].samples.signature]
        rows = self._options.rows if findings.rows_independent else 1
        return replace(timing, seconds=timing.seconds * rows, cpu_seconds=timing.cpu_seconds * rows)

    async def _benchmark_all(self, engines: list[str]) -> None:
        for engine in engines:
            first, *more = self._threads_to_try(engine)
            timing = await self._benchmark(engine, first)
            if timing is None:
                continue
            await self._benchmark_variants(engine, first)
            # With no core to spare, more threads would show nothing, and would only slow the live version.
            if not (self._starved and timing.disturbed):
                for each in self._ranked():
                    if base_engine(each.engine) == engine and _takes_threads(each.engine):
                        await self._add_threads(each.engine, more)

    def _threads_to_try(self, engine: str) -> list[int]:
        if not _takes_threads(engine):
            return [1]
        return [self._options.threads] if self._options.threads else self._thread_counts

    async def _benchmark_variants(self, base: str, threads: int) -> None:
        """Those that fall back to `base`, which has just been proved."""
        for engine, kind in ENGINES.items():
            wanted = kind.falls_back_to == base and self._options.admits(engine) and suits(engine, self._folder)
            if not wanted or (kind.single_threaded and threads > 1):
                continue
            if engine in self._installed:
                await self._benchmark(engine, threads)
            else:
                self._drop(engine, f"is not used. {runtimes.absence(engine)}")

    async def _add_threads(self, engine: str, counts: list[int]) -> None:
        """For as long as they pay."""
        first = next((each.timing for each in self._benchmarks if each.engine == engine and each.timing), None)
        if first is None:
            # The engine that it falls back to has just failed with more threads, and both were dropped.
            return
        for threads in counts:
            at_best = _cost(engine, threads, _one_thread_seconds(first) / threads)
            if at_best >= self._ranked()[0].cost:
                continue
            await self._benchmark(engine, threads)
            if (engine, threads) not in [(each.engine, each.threads) for each in self._ranked()]:
                return

    async def _benchmark(self, engine: str, threads: int) -> Timing | None:
        """None if the engine was dropped."""
        options = dataclasses.replace(
            self._worker_options, threads=threads, priority=self._priority, timed_rows=self._options.rows
        )
        worker = await self._start(engine, options)
        if worker is None:
            return None
        await worker.stop()
        self._record(worker.proof)
        return worker.proof.timing

    async def _serve(self, engine: str, threads: int) -> Worker | None:
        gives_way = self._priority == "idle" and self._worker_options.priority == "normal"
        options = dataclasses.replace(self._worker_options, threads=threads, starts_idle=gives_way and can_leave_idle())
        worker = await self._start(engine, options)
        if worker is None:
            return None
        thorough = self._thorough_proofs.get(engine)
        if thorough is None:
            self._forget(engine)
            self._record(worker.proof)
            return worker
        timings = [each.timing for each in self._benchmarks if each.engine == engine and each.timing]
        timing = next((timing for timing in timings if timing.threads == threads), thorough.timing)
        worker.proof = replace(thorough, timing=timing, memory=worker.proof.memory)
        return worker

    async def _start(self, engine: str, options: WorkerOptions) -> Worker | None:
        """None if the engine was dropped."""
        kind = ENGINES[engine]
        try:
            return await self._start_unstarved(engine, options)
        except (ReleaseFault, DeviceFault) as fault:
            if kind.falls_back_to:
                self._drop(engine, f"is not used. {fault}")
            elif isinstance(fault, HookFault):
                # It may still work with another engine. If it works with none, no engine is to be named.
                self._hook_fault = fault
                self._drop(engine, f"is not used. {fault}")
            elif isinstance(fault, ReleaseFault):
                self._drop(engine, f"failed its proof: {fault}")
            elif isinstance(fault, EngineUnusable) or self._is_bonus(engine):
                self._drop_as_broken(engine, fault)
            else:
                # It may be a passing shortage. Only a bonus may be dropped for one.
                raise
        return None

    async def _start_unstarved(self, engine: str, options: WorkerOptions) -> Worker:
        """A busy device gives an idle process no time at all. Then this and all later ones run at low priority."""
        thorough = engine not in self._thorough_proofs
        if options.priority == "idle":
            try:
                watched = dataclasses.replace(options, may_starve=True)
                return await Worker.start(self._folder, engine, watched, thorough=thorough)
            except usage.Starved:
                self._priority = "low"
                self._starved = True
                options = dataclasses.replace(options, priority="low")
        return await Worker.start(self._folder, engine, options, thorough=thorough)

    def _record(self, proof: Proof) -> None:
        error = self._thorough_proofs.setdefault(proof.engine, proof).error
        self._benchmarks.append(EngineBenchmark(proof.engine, proof.timing, None, error, proof.memory))

    def _forget(self, engine: str) -> None:
        """Its benchmarks, and those of the engines that fall back to it."""
        self._benchmarks = [each for each in self._benchmarks if engine not in (each.engine, base_engine(each.engine))]

    def _drop(self, engine: str, why: str) -> None:
        self._forget(engine)
        self._benchmarks.append(EngineBenchmark(engine, problem=f"{ENGINES[engine].title} {why}"))

    def _is_dropped(self, engine: str) -> bool:
        return any(each.engine == engine and each.problem for each in self._benchmarks)

    def _drop_as_broken(self, engine: str, why: object) -> None:
        self._drop(engine, f"does not work on this machine: {why}")
        # A release is not to blame if the engine that might have served it is broken here.
        if not self._is_bonus(engine) or self._build.prebuilt:
            self._fault = DeviceFault

    def _is_bonus(self, engine: str) -> bool:
        """Whether the model does not depend on it: it needs a GPU or an extra, and another engine is always there."""
        kind = ENGINES[engine]
        needs_converter = EXPORTS[kind.export].extra and not runtimes.is_of_ready_file(self._build)
        return bool(kind.extra or kind.gpu or needs_converter)

    def _ranked(self) -> list[Ranked]:
        return rank(self._benchmarks, self._usual_threads, self._options.threads)

    def _choice(self, engine: str, threads: int) -> EngineChoice:
        in_table_order = sorted(self._benchmarks, key=lambda each: list(ENGINES).index(each.engine))
        return EngineChoice(
            engine,
            threads,
            tuple(in_table_order),
            tuple(runtimes.candidates(self._options, self._build)),
            threads_fixed=bool(self._options.threads),
            for_one_thread=faster_on_one_thread(self._benchmarks, engine),
            delegate=self._options.delegate,
        )


def explain(choice: EngineChoice) -> str | None:
    """Why no lighter engine serves, and why no GPU or delegate does."""
    chosen = base_engine(choice.engine)
    lighter = list(ENGINES)[: list(ENGINES).index(chosen)]
    passed_over = [each for each in choice.benchmarks if each.engine in lighter or _is_accelerator(each.engine)]
    notes = [each.problem for each in passed_over if each.problem]
    times = sorted((each.timing.seconds, base_engine(each.engine)) for each in choice.benchmarks if each.timing)
    ours = next((seconds for seconds, engine in times if engine == chosen), None)
    rivals = [(seconds, ENGINES[engine].title) for seconds, engine in times if engine in lighter]
    if ours and rivals:
        theirs, rival = rivals[0]
        notes.append(f"{ENGINES[chosen].title} takes {ours * 1000:.3g} ms a call, and {rival} {theirs * 1000:.3g} ms.")
    return " ".join(notes) or None


def _is_accelerator(engine: str) -> bool:
    return engine == DELEGATE or bool(ENGINES[engine].gpu)


def _takes_threads(engine: str) -> bool:
    return not (_is_accelerator(engine) or ENGINES[engine].single_threaded)


def thread_counts(cores: int) -> list[int]:
    most = min(cores, _MOST_THREADS)
    return [count for count in (1, 2, 4) if count < most] + [most]


def rank(benchmarks: Sequence[EngineBenchmark], usual_threads: int, fixed_threads: int | None) -> list[Ranked]:
    """Each right engine once, with its best thread count, the best first.

    Up to `usual_threads` get the benefit of the doubt where the device was too busy to time them.
    """
    timings: dict[str, list[Timing]] = {}
    for benchmark in benchmarks:
        if benchmark.timing and not benchmark.problem:
            timings.setdefault(benchmark.engine, []).append(benchmark.timing)
    was_busy = any(timing.disturbed for its in timings.values() for timing in its)
    ranking = []
    for engine, its in timings.items():
        if engine != "tensorflow":
            estimates = _estimates(engine, its, usual_threads, fixed_threads)
        elif was_busy or fixed_threads:
            estimates = [_tensorflow_estimate(its[0], fixed_threads or usual_threads)]
        else:
            # The builder timed it once, on all cores.
            estimates = list({1: _one_thread_seconds(its[0]), its[0].threads: its[0].seconds}.items())
        ranking.append(min(Ranked(_cost(engine, threads, seconds), engine, threads) for threads, seconds in estimates))
    return sorted(ranking)


def faster_on_one_thread(benchmarks: Sequence[EngineBenchmark], base: str) -> str | None:
    """The best of the engines that fall back to `base`, if it beats `base` when both have one thread."""
    family = [each for each in benchmarks if base_engine(each.engine) == base]
    ranking = rank([each for each in family if each.timing and each.timing.threads == 1], 1, 1)
    return ranking[0].engine if ranking and ranking[0].engine != base else None


def _estimates(
    engine: str, timings: list[Timing], usual_threads: int, fixed_threads: int | None
) -> list[tuple[int, float]]:
    """Thread counts, each with the seconds that a call would take on a quiet device."""
    if _is_accelerator(engine):
        return [(1, timing.seconds) for timing in timings]
    one_thread = next((_one_thread_seconds(timing) for timing in timings if timing.threads == 1), math.inf)
    estimates = []
    for timing in timings:
        if timing.threads == 1:
            estimates.append((1, one_thread))
        elif timing.disturbed and timing.threads <= usual_threads:
            estimates.append((timing.threads, min(timing.seconds, _scaled(one_thread, timing.threads))))
        else:
            estimates.append((timing.threads, timing.seconds))
    too_busy_for_more = len(timings) == 1 and timings[0].disturbed
    if too_busy_for_more and not fixed_threads and not ENGINES[engine].single_threaded:
        estimates.append((usual_threads, _scaled(one_thread, usual_threads)))
    return estimates


def _tensorflow_estimate(timing: Timing, threads: int) -> tuple[int, float]:
    """The builder may have timed it at a quieter moment than the others, so it is estimated as they are."""
    seconds = _scaled(_one_thread_seconds(timing), threads)
    return threads, seconds if timing.disturbed else max(seconds, timing.seconds)


def _cost(engine: str, threads: int, seconds: float) -> float:
    kind = ENGINES[engine]
    doublings = math.log2(threads)
    return seconds * kind.handicap * math.pow(_THREAD_HANDICAP, doublings) + kind.toll + _THREAD_TOLL * doublings


def _one_thread_seconds(timing: Timing) -> float:
    """What one thread needs on a quiet device."""
    return min(timing.seconds, timing.cpu_seconds) if timing.threads == 1 else timing.cpu_seconds


def _scaled(seconds: float, threads: int) -> float:
    return seconds / math.pow(_USUAL_GAIN, math.log2(threads))
