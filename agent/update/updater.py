"""Carries out what `policy` decides for one model. It has no rules of its own: it records, acts and reports.

Everything goes through `report`. That applies an event, and then begins each action that the policy names, until the
policy says to wait. It never awaits, so a decision holds from the moment that it is made, and `state` is always whole.

An action that takes time runs as the one task of its updater. The task reports its progress, and what it returns or
raises becomes the next event.
"""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from agent.errors import FieldmodelError, ReleaseFault, StoreError
from agent.install.building import open_build
from agent.install.device import DeviceInstaller, protect_callers
from agent.install.installer import BuildFault, ProvedBuild, before_the_seal
from agent.install.source import Listing
from agent.pool.worker import EngineUnusable
from agent.serving.plane import ModelSlot
from agent.settings.run import Settings
from agent.settings.window import UpdateWindows
from agent.state.record import LOCAL, Installed, Offer
from agent.state.store import StateStore
from agent.store.backend import Missing
from agent.store.transfer import Damaged
from agent.update import events as ev
from agent.update import policy
from agent.update.backoff import Fault
from agent.update.live import LiveVersion
from agent.update.old_builds import OldBuilds
from agent.update.policy import ModelState, Step
from agent.update.scrubbing import Scrubber
from agent.update.trials import TrialRunner, UpdateObserver
from model_contracts.release import UnsupportedRelease
from model_contracts.shadow import Evidence

log = logging.getLogger(__name__)

# The first that fits. Anything else is the device's fault.
_FAULTS: dict[type[BaseException], Fault] = {
    BuildFault: Fault.BUILD,
    ReleaseFault: Fault.RELEASE,
    UnsupportedRelease: Fault.UNSUPPORTED,
    Missing: Fault.FILES,
    Damaged: Fault.FILES,
    StoreError: Fault.IO,
    OSError: Fault.IO,
    EngineUnusable: Fault.ENGINE,
}


class ModelUpdater:
    def __init__(
        self,
        name: str,
        slot: ModelSlot,
        state_store: StateStore,
        installer: DeviceInstaller,
        settings: Settings,
        windows: UpdateWindows,
        observer: UpdateObserver | None = None,
    ) -> None:
        self.name = name
        self.slot = slot
        self.state = ModelState(name, state_store.record(name))
        self.trials = TrialRunner(installer, settings, observer)
        self.old_builds = OldBuilds(lambda: self.state, slot, installer, settings.state)
        self.scrubber = Scrubber(lambda: self.state, installer, self.report)
        # What the builder says that it is doing.
        self.build_stage: str | None = None
        # Since the daemon started.
        self.rejections = 0
        self.rollbacks = 0
        self._last_version = 0
        self._state_store = state_store
        self._installer = installer
        self._settings = settings
        self._windows = windows
        self._observer = observer
        self._live = LiveVersion(name, slot, installer, settings, self.report)
        self._task: asyncio.Task[ev.Event] | None = None
        # The worker that is about to go live.
        self._proved: ProvedBuild | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._flushes: set[asyncio.Task[None]] = set()
        # Set while no work is under way but a shadow trial.
        self._waiting = asyncio.Event()
        self._stopped = False

    def start(self, listing: Listing) -> None:
        self._state_store.put(self.name, self.state.record)
        self._apply(self._conditions())
        self._apply(ev.Listed(listing))
        self.report(ev.Booted(time.monotonic(), time_of_day(), _jitter()))
        self.scrubber.start()

    async def stop(self, seconds: float) -> None:
        """The caller saves the record afterwards."""
        self._stopped = True
        # An operator's command may be waiting for work that will now never end.
        self._waiting.set()
        self.old_builds.stop()
        self.scrubber.stop()
        if self._timer:
            self._timer.cancel()
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self._stop_proved_worker()
        await self._live.vacate(seconds)
        self._apply(ev.ShutDown())

    def offer(self, listing: Listing) -> None:
        """Take what the source now lists for this model."""
        # The store has answered, so files that could not be had before may be now.
        self.old_builds.judge()
        if listing != self.state.listing:
            self._apply(ev.Listed(listing))
        self._advance()

    async def idle(self) -> None:
        """Wait until there is nothing to do for now. A shadow trial is waited for only while requests keep coming."""
        while True:
            await self._waiting.wait()
            trial = self.trials.running
            if self._stopped or self.state.step is Step.IDLE or (trial and not trial.is_moving):
                return
            await asyncio.sleep(0.05)

    async def recovered(self) -> None:
        """Wait until a version that is not rejected answers, or nothing more can be done about that."""
        while not self._waiting.is_set():
            serving = self.state.serving_offer
            if serving and not self.state.record.rejection(serving):
                return
            await asyncio.sleep(0.02)

    # The loop

    def report(self, event: ev.Event) -> None:
        self._apply(event)
        self._advance()

    def _advance(self) -> None:
        if self._stopped:
            return
        self._apply(self._conditions())
        while True:
            action = policy.decide(self.state, time.monotonic())
            if isinstance(action, ev.Wait):
                self._wait(action.until)
                return
            self._apply(action)
            self._begin(action)

    def _apply(self, event: ev.Event) -> None:
        before = self.state
        self.state = policy.apply(before, event)
        record = policy.to_store(self.state)
        if record != policy.to_store(before):
            self._state_store.put(self.name, record)
            flush = asyncio.create_task(self._state_store.flush())
            self._flushes.add(flush)
            flush.add_done_callback(self._flushes.discard)
        self._announce(before, event)

    def _begin(self, action: ev.Action) -> None:
        match action:
            case ev.Install(offer):
                self._run(partial(self._install, offer))
            case ev.Start(build, check_disk):
                self._run(partial(self._start, build, check_disk=check_disk))
            case ev.Resume(build, save_first):
                self._run(partial(self._resume, build, save_first=save_first))
            case ev.RunTrial(so_far=so_far):
                self._run(partial(self._run_trial, so_far))
            case ev.Repair(build):
                self._run(partial(self._repair, build))
            case ev.KeepForTrial() | ev.Discard():
                self._run(self._stop_proved_worker)
            case ev.Clean():
                self._run(self._clean)
            case ev.Cancel() if self._task:
                self._task.cancel()
            case ev.Serve(build):
                self._serve(build)
            case ev.Evict():
                self._live.evict()
            case ev.Inspect(build):
                outdated = self._installer.is_outdated(build)
                self._apply(ev.Inspected(build.folder, outdated, outdated and self._installer.has_old_rules(build)))

    def _wait(self, until: float | None) -> None:
        state = self.state
        if self.slot.live is None and self.slot.absence != state.absence:
            self.slot.set(None, state.absence)
        # A stream may never end, so it must not keep a version that the device has left for cause.
        for old in self.slot.streams.old_versions:
            if not state.is_fit(Offer(old.release, old.version)):
                self.slot.streams.drop(f"version {old.version} was withdrawn or rejected", old.version)
        if state.step in (Step.IDLE, Step.SHADOW):
            self._waiting.set()
        else:
            self._waiting.clear()
        if self._timer:
            self._timer.cancel()
        if until is not None:
            self._timer = asyncio.get_running_loop().call_later(max(until - time.monotonic(), 0.01), self._advance)

    def _run(self, work: Callable[[], Awaitable[ev.Event]]) -> None:
        # Called inside the task, so that one which is cancelled before it starts leaves no coroutine unawaited.
        async def run() -> ev.Event:
            return await work()

        self._task = asyncio.create_task(run())
        self._task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[ev.Event]) -> None:
        self._task = None
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if self._stopped:
            return
        if self.state.step in (Step.STOPPING, Step.CLEANING):
            if isinstance(error, Exception):
                log.warning("%s: %s", self.name, _explain(error))
            self.report(ev.Ended())
        else:
            self.report(_failure(ev.Failed, error) if error else task.result())

    def _progress(self, event: ev.Event) -> None:
        """Report from inside the task, which goes no further if the policy has cancelled it."""
        if self.state.step is not Step.STOPPING:
            self.report(event)
        if self.state.step is Step.STOPPING or self._stopped:
            raise asyncio.CancelledError

    def _conditions(self) -> ev.Conditions:
        settings = self._settings
        opening = self._windows.next_opening()
        window_opens = f"{opening:%Y-%m-%d %H:%M}" if opening else None
        return ev.Conditions(settings.probation, settings.poll_seconds, settings.swap == "stop-first", window_opens)

    # The actions, in the order in which a release meets them

    async def _install(self, offer: Offer) -> ev.Event:
        """Each step is saved before it is taken."""
        installer = self._installer
        source = installer.source
        assert self._task is not None
        is_over = self._task.done
        async with installer.installing():
            await self._state_store.save()
            manifest = await source.manifest(self.name, offer, is_over)
            terms = None if manifest.lineage == LOCAL else manifest.contents.config.shadow
            self._progress(ev.ManifestRead(asks_for_trial=terms is not None))
            live_build = self.slot.live.build if self.slot.live else None
            is_rebuild = offer == self.state.serving_offer
            protected = live_build if not is_rebuild and policy.protects_callers(self.state, manifest) else None
            if protected:
                protect_callers(protected, manifest.contents.widest_signatures)
            built = await source.fetch(manifest, offer, is_over)

            self.build_stage = None
            self._progress(ev.Downloaded())
            await self._state_store.save()
            patient = policy.builds_patiently(self.state)
            urgent = policy.is_stranded(self.state)
            folder = await installer.build(manifest, offer, built, self._on_build_stage, patient=patient, urgent=urgent)
            with before_the_seal():
                build = open_build(folder)
                if protected:
                    protect_callers(protected, build.signatures, build.of_graph().labels)
                elif live_build and is_rebuild:
                    # Today's rules may correct its labels, and may drop a signature that spoils the others' answers.
                    kept = tuple(each for each in live_build.signatures if each.name in build.findings)
                    protect_callers(replace(live_build, signatures=kept), build.signatures)

            self._progress(ev.Built())
            await self._state_store.save()
            await self._make_room()
            with before_the_seal():
                installed, self._proved = await installer.prove(folder, manifest, offer)
            return await self._save(ev.Proved(installed, time.monotonic(), terms))

    async def _start(self, build: Installed, *, check_disk: bool) -> ev.Event:
        if check_disk:
            try:
                await self._state_store.save()
            except OSError as error:
                return _failure(ev.NotSaved, error)
        await self._make_room()
        # The record that is being saved may leave out a build that is needed again if the save fails.
        async with self._installer.installing():
            installed, self._proved = await self._installer.reopen(build)
            return await self._save(ev.Proved(installed, time.monotonic()))

    async def _resume(self, build: Installed, *, save_first: bool) -> ev.Event:
        if save_first:
            await self._state_store.flush()
        await self._make_room()
        installed, self._proved = await self._installer.reopen(build)
        return ev.Proved(installed, time.monotonic())

    async def _make_room(self) -> None:
        if self.state.conditions.stop_first:
            await self._live.vacate()

    async def _save(self, proved: ev.Proved) -> ev.Event:
        self._progress(proved)
        try:
            await self._state_store.save()
        except Exception as error:
            return _failure(ev.NotSaved, error)
        return ev.Saved()

    async def _stop_proved_worker(self) -> ev.Event:
        if self._proved:
            await self._proved.worker.stop()
            self._proved = None
        return ev.Ended()

    async def _run_trial(self, so_far: Evidence) -> ev.Event:
        trial = self.state.record.trial
        against = self.state.serving_offer
        assert trial and trial.installed and against and self.slot.live

        def on_progress(evidence: Evidence) -> None:
            self._apply(ev.TrialProgressed(against, evidence))

        outcome, note = await self.trials.run(self.slot.live, trial.installed, trial.terms, so_far, on_progress)
        return ev.TrialEnded(outcome, note, time_of_day())

    async def _repair(self, damaged: Installed) -> ev.Event:
        installer = self._installer
        assert self._task is not None
        is_over = self._task.done
        async with installer.installing():
            await self._state_store.save()
            manifest = await installer.source.manifest(self.name, damaged.offer, is_over)
            built = await installer.source.fetch(manifest, damaged.offer, is_over)
            folder = await installer.build(manifest, damaged.offer, built, lambda _: None, patient=False)
            live = self.slot.live
            async with live.pool.paused() if live and self.state.conditions.stop_first else nullcontext():
                installed, proved = await installer.prove(folder, manifest, damaged.offer)
                await proved.worker.stop()
            self._progress(ev.Repaired(installed))
        return ev.Ended()

    def _serve(self, build: Installed) -> None:
        assert self._proved is not None
        served = self._live.switch(build, self._proved)
        self._proved = None
        # The monitor compares with an older version, so without one there is none.
        if self.state.probation and self.state.record.previous():
            self.scrubber.scrub_soon()
            self._live.start_monitor(
                lambda: self.state.record.previous(),
                self.scrubber.scrub_soon,
                lambda reason: self.report(ev.FailedProbation(build.offer, reason, time_of_day())),
            )
        if served.version < self._last_version:
            self.rollbacks += 1
        self._last_version = served.version
        log.info("%s version %d is live on %s", self.name, served.version, build.engine)
        self.old_builds.judge()
        if self._observer:
            self._observer.went_live(served)

    async def _clean(self) -> ev.Event:
        await self._state_store.flush()
        await self._installer.sweep()
        return ev.Ended()

    def _on_build_stage(self, stage: str) -> None:
        self.build_stage = stage

    # Telling others

    def _announce(self, before: ModelState, event: ev.Event) -> None:
        """Tell the log, leases and the probation monitor what `event` has changed."""
        state = self.state
        trial = state.record.trial
        match event:
            case ev.Install(offer) if not state.failures(offer) and offer not in state.doubted:
                note = self.old_builds.note if offer == state.serving_offer else None
                log.info("Taking %s version %d%s", self.name, offer.version, f". {note}" if note else "")
            case ev.Failed(problem=problem) if before.attempt and state.damaged != before.damaged:
                log.warning("%s version %d will be built again. %s", self.name, before.attempt.offer.version, problem)
            case ev.Failed(problem=problem) if before.attempt and state.doubted > before.doubted:
                version = before.attempt.offer.version
                log.warning("%s version %d is built once more, to rule out damage. %s", self.name, version, problem)
            case ev.Failed() if before.attempt and state.unbuildable != before.unbuildable:
                log.warning("%s version %d: %s", self.name, before.attempt.offer.version, self.old_builds.doubt)
            case ev.TrialEnded() | ev.SkipTrial() if trial and trial.outcome != "failed":
                log.info(
                    "%s version %d: shadow trial %s. %s", self.name, trial.offer.version, trial.outcome, trial.note
                )
            case ev.Repaired(build):
                log.info("%s version %d has been built again", self.name, build.offer.version)
            case ev.Hurried():
                self.scrubber.scrub_soon()
            case ev.CountProbation() if state.serving and not state.probation:
                log.info("%s version %d is good", self.name, state.serving.offer.version)
                self._live.end_monitor()
        for offer, backoff in state.backoffs.items():
            if offer not in before.backoffs or before.backoffs[offer].problem != backoff.problem:
                log.warning("%s version %d will be tried again. %s", self.name, offer.version, backoff.problem)
        if state.record.rejected is not before.record.rejected:
            for rejection in state.record.rejected:
                if not before.record.rejection(rejection.offer):
                    self._announce_rejection(rejection.offer.version, rejection.reason)

    def _announce_rejection(self, version: int, reason: str) -> None:
        self.rejections += 1
        log.error("%s version %d is rejected. %s", self.name, version, reason)
        self.slot.leases.end(f"The lease has ended, because version {version} was rejected. {reason}", version)
        self.slot.streams.drop(f"version {version} was rejected", version)


def time_of_day() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _jitter() -> float:
    return random.uniform(1, 1.5)


def _failure(kind: type[ev.Failed], error: BaseException) -> ev.Failed:
    fault = next((fault for error_type, fault in _FAULTS.items() if isinstance(error, error_type)), Fault.DEVICE)
    return kind(fault, _explain(error), time.monotonic(), time_of_day(), _jitter())


def _explain(error: BaseException) -> str:
    if isinstance(error, FieldmodelError | UnsupportedRelease):
        return str(error)
    if isinstance(error, OSError):
        return f"The state folder cannot be used: {error.strerror or error}."
    log.error("An update failed", exc_info=error)
    return f"The daemon failed: {error!r}."
