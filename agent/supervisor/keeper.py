"""Keeps one model on the release that it should be on. `lifecycle` decides which; this carries it out."""

import asyncio
import logging
import random
import time
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from agent import lifecycle
from agent.depot.ledger import Ledger
from agent.errors import DeviceFault, FieldmodelError, ReleaseFault, StoreError
from agent.lifecycle import Installed, Offer
from agent.rollout.installer import Installer, protect_callers
from agent.rollout.proving import Proved, open_build
from agent.rollout.source import Listing
from agent.serving.link import EngineUnusable
from agent.settings.run import Settings
from agent.settings.window import Windows
from agent.store.transfer import Stopped
from agent.supervisor.live import Live
from model_contracts.release import UnsupportedRelease

log = logging.getLogger(__name__)

CRASH_LOOP = 10
_FREE_INTERRUPTIONS = 2
_WINDOW_CHECK_SECONDS = 5


@dataclass
class Hold:
    """A release that could not be taken, through no fault of its own."""

    offer: Offer
    problem: str
    until: float
    failures: int


@dataclass
class Attempt:
    offer: Offer
    task: asyncio.Task[None]
    step: str = "starting"
    # From the proof onward it is quicker to finish than to undo.
    cancellable: bool = True


class Keeper:
    def __init__(self, live: Live, ledger: Ledger, installer: Installer, settings: Settings, windows: Windows) -> None:
        self.live, self.name = live, live.name
        self.listing = Listing()
        self.attempt: Attempt | None = None
        self.holds: dict[str, Hold] = {}
        self._ledger, self._installer, self._settings, self._windows = ledger, installer, settings, windows
        self._wake, self._idle = asyncio.Event(), asyncio.Event()
        self._urgent = False
        live.on_change = self.wake

    def start(self, listing: Listing) -> None:
        self.listing = listing
        self._ledger.note(self.name, lifecycle.restarted)
        record = self.live.record
        if record.live and record.short_runs > CRASH_LOOP and record.previous():
            self.live.reject(record.live.offer, f"On probation the daemon went down {CRASH_LOOP} times in a row.")
        if record.step and (failures := record.step.interruptions - _FREE_INTERRUPTIONS) > 0:
            # Building may be what browns the device out, or it may be chance. So wait, but do not reject.
            self._hold(
                record.step.offer, f"The daemon went down {record.step.interruptions} times while taking it.", failures
            )
        self._task = asyncio.create_task(self._run())

    async def stop(self, seconds: float) -> None:
        tasks = [self._task, *([self.attempt.task] if self.attempt else [])]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await self.live.vacate(seconds)
        self._ledger.note(self.name, lambda record: replace(record, step=None, short_runs=0))

    def offer(self, listing: Listing) -> None:
        if listing != self.listing:
            self.listing = listing
            self.wake()

    def hurry(self) -> None:
        """An operator is asking: forget the back-off and the window, until there is nothing left to do."""
        self._urgent = True
        for hold in self.holds.values():
            hold.until = 0
        self.wake()

    def wake(self) -> None:
        self._idle.clear()
        self._wake.set()
        # So that a release that is stuck cannot hold up a later one.
        if self.attempt and self.attempt.cancellable and self.next() != self.attempt.offer:
            self.attempt.task.cancel()

    async def idle(self) -> None:
        await self._idle.wait()

    def next(self, *, ignoring_holds: bool = False) -> Offer | None:
        now = time.monotonic()
        held = [] if ignoring_holds else [release for release, hold in self.holds.items() if hold.until > now]
        return lifecycle.next_release(self.live.record, self.listing.offers, self.live.offer, held)

    def waits_for_window(self, offer: Offer) -> str | None:
        """When the window opens, if this release has to wait for it. Going back never waits."""
        record, serving = self.live.record, self.live.offer
        exempt = self._urgent or serving is None or record.rejection(serving) or record.installed(offer)
        opening = None if exempt else self._windows.next_opening()
        return f"{opening:%Y-%m-%d %H:%M}" if opening else None

    async def _run(self) -> None:
        while True:
            self._wake.clear()
            if (offer := self.next()) and not self.waits_for_window(offer):
                self._idle.clear()
                await self._try(offer)
                continue
            self._rest()
            waits = [left for hold in self.holds.values() if (left := hold.until - time.monotonic()) > 0]
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), _WINDOW_CHECK_SECONDS if offer else min(waits, default=None))

    def _rest(self) -> None:
        record = self.live.record
        known = {o.id for o in (*self.listing.offers, record.pin, *(kept.offer for kept in record.kept())) if o}
        self.holds = {release: hold for release, hold in self.holds.items() if release in known}
        self._urgent = False
        self._idle.set()
        if self.live.offer is None:
            reasons = [h.problem for h in self.holds.values()] or [r.reason for r in record.rejected[-1:]]
            self.live.slot.set(
                None, f"{self.name!r} has no proved version on this device. {' '.join(reasons[:1])}".strip()
            )

    async def _try(self, offer: Offer) -> None:
        before = self.live.record
        if self.live.offer is None:
            # Requests wait for a version that was here before, but not for a first download.
            coming = f"{self.name!r} has no proved version yet. Version {offer.version} is on its way."
            self.live.slot.set(None, None if before.installed(offer) else coming)
        self.attempt = Attempt(offer, task := asyncio.create_task(self._take(offer)))
        await asyncio.wait([task])
        self.attempt = None
        if not task.cancelled():
            self._conclude(offer, task.exception())
        if self.live.record.step and self.live.record.step.offer == offer:
            self._ledger.note(self.name, lambda record: replace(record, step=None))
        await self._ledger.flush()
        if self.live.offer or not self.next():
            await self._installer.sweep()

    def _conclude(self, offer: Offer, error: BaseException | None) -> None:
        if error is None or isinstance(error, Stopped):
            self.holds.pop(offer.id, None)
        elif isinstance(error, ReleaseFault):
            self.holds.pop(offer.id, None)
            self.live.reject(offer, str(error))
        elif isinstance(error, FieldmodelError | UnsupportedRelease):
            self._hold(offer, str(error), link=isinstance(error, StoreError))
        elif isinstance(error, OSError):
            self._hold(offer, f"The state folder cannot be used: {error.strerror or error}.", link=True)
        else:
            log.error("Taking %s version %d failed", self.name, offer.version, exc_info=error)
            self._hold(offer, f"The daemon failed: {error!r}.")

    def _hold(self, offer: Offer, problem: str, failures: int = 0, *, link: bool = False) -> None:
        earlier = self.holds.get(offer.id)
        failures = failures or (earlier.failures + 1 if earlier else 1)
        # A download costs little to try again; a build costs a lot.
        delay = min(self._settings.poll_seconds, 15) * 2 ** min(failures - 1, 4 if link else 8) * random.uniform(1, 1.5)
        self.holds[offer.id] = Hold(offer, problem, time.monotonic() + delay, failures)
        if not earlier or earlier.problem != problem:
            log.warning("%s version %d will be tried again. %s", self.name, offer.version, problem)

    async def _take(self, offer: Offer) -> None:
        if known := self.live.record.installed(offer):
            try:
                await self._make_room()
                installed, proved = await self._installer.reopen(known)
            except (ReleaseFault, EngineUnusable) as fault:
                log.warning("%s version %d will be built again. %s", self.name, offer.version, fault)
                self._stand_in_first(offer)
            else:
                self._switch(installed, proved)
                return
        async with self._installer.installing():
            try:
                installed, proved = await self._install(offer)
            except ReleaseFault as fault:
                # It passed here before, and a release does not change.
                raise DeviceFault(f"It could not be built again. {fault}") if known else fault from None
            if known:
                installed = replace(installed, probation_left=known.probation_left)
            try:
                await self._ledger.commit(self.name, lambda record: lifecycle.switched(record, installed))
            except BaseException:
                await proved.worker.stop()
                raise
            self._switch(installed, proved)

    def _stand_in_first(self, offer: Offer) -> None:
        """Another kept version can answer while this one is rebuilt."""
        if self.live.offer is None and offer.id not in self.holds:
            record = self.live.record
            if any(kept.offer != offer and not record.rejection(kept.offer) for kept in record.kept()):
                raise DeviceFault("Its build on disk is of no more use, and must be made again.")
        assert self.attempt is not None
        self.attempt.cancellable = True

    def _switch(self, installed: Installed, proved: Proved) -> None:
        self._ledger.note(self.name, lambda record: lifecycle.switched(record, installed))
        self.live.switch(installed, proved)

    async def _install(self, offer: Offer) -> tuple[Installed, Proved]:
        attempt, source, live = self.attempt, self._installer.source, self.live
        assert attempt is not None

        def stop() -> bool:
            return attempt.task.done() or self.waits_for_window(offer) is not None

        async def step(name: str) -> None:
            attempt.step = name
            await self._ledger.commit(self.name, lambda record: lifecycle.stepping(record, offer, name))

        if offer.id not in self.holds:
            log.info("Taking %s version %d", self.name, offer.version)
        await step("downloading")
        manifest = await source.manifest(self.name, offer, stop)
        guarded = live.installed and not lifecycle.may_break_callers(manifest, live.installed, self.listing.withdrawn)
        promised = live.slot.live.build.signatures if guarded and live.slot.live else ()
        protect_callers(promised, manifest.contents.signatures)
        built = await source.fetch(manifest, offer, stop)
        await step("building")
        folder = await self._installer.build(
            manifest, built, lambda doing: setattr(attempt, "step", f"building: {doing}")
        )
        protect_callers(promised, open_build(folder).signatures)
        await step("proving")
        await self._make_room()
        return await self._installer.prove(folder, manifest, offer)

    async def _make_room(self) -> None:
        assert self.attempt is not None
        self.attempt.cancellable = False
        if self._settings.swap == "stop-first":
            await self.live.vacate()
