"""Runs one model's shadow trial, and reports its progress. Only a trial that runs imports `agent.shadow`."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from agent.errors import DeviceFault, ReleaseFault
from agent.feedback.outputs import ScoredOutputs
from agent.host.sandbox import Priority, Sandbox
from agent.install.building import open_build
from agent.install.device import DeviceInstaller
from agent.ipc.frames import Tensors
from agent.pool.worker import Worker
from agent.serving.observers import ObservedRequest
from agent.serving.version import ServedVersion
from agent.settings.run import Settings
from agent.state.record import Installed, Outcome
from model_contracts.shadow import Evidence, ShadowConfig

if TYPE_CHECKING:
    from agent.shadow.scoring import Verdict
    from agent.shadow.trial import ShadowTrial

log = logging.getLogger(__name__)

# How often progress is reported, and how often when only time has passed.
_REPORT_SECONDS = 30
_QUIET_REPORT_SECONDS = 600


class UpdateObserver(Protocol):
    """Reports and capture, where they are on."""

    def went_live(self, served: ServedVersion) -> None: ...

    def disagreed(
        self, served: ServedVersion, version: int, seen: ObservedRequest, outputs: Tensors, rows: list[int]
    ) -> None: ...


class TrialRunner:
    def __init__(self, installer: DeviceInstaller, settings: Settings, observer: UpdateObserver | None) -> None:
        self.running: ShadowTrial | None = None
        self._installer = installer
        self._settings = settings
        self._observer = observer
        self._damage: ReleaseFault | None = None

    async def run(
        self,
        served: ServedVersion,
        build: Installed,
        terms: ShadowConfig,
        so_far: Evidence,
        on_progress: Callable[[Evidence], None],
    ) -> tuple[Outcome, str]:
        """Returns the outcome and its reason. ReleaseFault means only that `build` must be made again."""
        self._damage = None
        trial = self._prepare(served, build, terms, so_far)
        if trial is None:
            return "skipped", "Its inputs or outputs have changed, so its answers cannot be compared."
        log.info("%s version %d is in shadow", served.name, build.offer.version)
        try:
            verdict = await self._run_reporting(trial, on_progress)
        except DeviceFault as fault:
            raise self._damage or fault from None
        if served.ledger:
            await served.ledger.end_trial()
        return "passed" if verdict.passed else "failed", verdict.reason

    def _prepare(
        self, served: ServedVersion, build: Installed, terms: ShadowConfig, so_far: Evidence
    ) -> "ShadowTrial | None":
        from agent.shadow.answers import AnswerPairs
        from agent.shadow.plans import make_plans
        from agent.shadow.trial import ShadowTrial
        from agent.shadow.worker import ShadowWorker

        async def start(priority: Priority) -> Worker:
            try:
                return (await self._installer.reopen(build, priority=priority))[1].worker
            except ReleaseFault as fault:
                # The trial reports any failure to start as the device's.
                self._damage = fault
                raise

        def on_miss(seen: ObservedRequest, outputs: Tensors, rows: list[int]) -> None:
            if self._observer:
                self._observer.disagreed(served, build.offer.version, seen, outputs, rows)

        state = self._settings.state
        new = open_build(state / "builds" / build.folder)
        plans = make_plans(terms, served.build, new)
        if served.build.signatures[0].name not in plans:
            return None
        stop_first = self._settings.swap == "stop-first"
        sandbox = Sandbox((), str(state / "scratch"), self._settings.confined, oom_score=1000)
        shadow_worker = ShadowWorker(start, sandbox, stop_first=stop_first)
        successors = {name: plan.signature for name, plan in plans.items()}
        pairs = AnswerPairs(served.scored_outputs, ScoredOutputs(new), successors, build.offer.id)
        return ShadowTrial(served, shadow_worker, plans, terms, so_far, on_miss, stop_first=stop_first, pairs=pairs)

    async def _run_reporting(self, trial: "ShadowTrial", on_progress: Callable[[Evidence], None]) -> "Verdict":
        """Each report is a write to the disk, so there are few while no request comes."""
        reported = trial.evidence
        reported_at = time.monotonic()
        on_progress(reported)
        self.running = trial
        work = asyncio.create_task(trial.run())
        try:
            while True:
                await asyncio.wait([work], timeout=_REPORT_SECONDS)
                if work.done():
                    return work.result()
                overdue = time.monotonic() - reported_at > _QUIET_REPORT_SECONDS and not trial.is_late(reported)
                # One that waits for truth may do so for days, and the ledger keeps what it learns meanwhile.
                is_waiting = trial.evidence.waiting and reported.waiting
                if overdue or (trial.evidence.requests != reported.requests and not is_waiting):
                    reported = trial.evidence
                    reported_at = time.monotonic()
                    on_progress(reported)
        finally:
            work.cancel()
            await asyncio.wait([work])
            self.running = None
            on_progress(trial.evidence)
