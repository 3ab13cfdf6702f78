"""The version of one model that is answering, and its workers: putting it in its slot, and taking it away."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from agent.errors import ReleaseFault
from agent.install.device import DeviceInstaller
from agent.install.installer import ProvedBuild
from agent.pool.drift import DriftRecord
from agent.pool.pool import WorkerPool
from agent.pool.worker import Worker
from agent.serving.plane import DEFAULT_TIMEOUT, ModelSlot
from agent.serving.version import ServedVersion
from agent.settings.run import Settings
from agent.state.record import Installed
from agent.update import events as ev
from agent.update.probation import ProbationMonitor

log = logging.getLogger(__name__)


class LiveVersion:
    def __init__(
        self,
        name: str,
        slot: ModelSlot,
        installer: DeviceInstaller,
        settings: Settings,
        report: Callable[[ev.Event], None],
    ) -> None:
        self._name = name
        self._slot = slot
        self._installer = installer
        self._settings = settings
        self._report = report
        self._monitor: ProbationMonitor | None = None
        # That of the last build to go live since the daemon started.
        self._folder: str | None = None
        self._stopping: set[asyncio.Task[None]] = set()

    def switch(self, installed: Installed, proved: ProvedBuild) -> ServedVersion:
        """New requests go to `proved`. The version before it finishes its queue, and its streams."""

        async def restart() -> Worker:
            return (await self._installer.reopen(installed))[1].worker

        async def start_spare() -> Worker:
            return (await self._installer.reopen(installed, spare=True))[1].worker

        @contextmanager
        def keep_build() -> Iterator[None]:
            self._installer.held_builds.append(installed.folder)
            try:
                yield
            finally:
                self._installer.held_builds.remove(installed.folder)
                self._report(ev.Released(installed.folder))

        resume = self._folder in (None, installed.folder)
        self._folder = installed.folder
        drift = DriftRecord(self._name, self._installer.drift_file(installed), resume=resume)
        served = ServedVersion(
            self._name,
            installed.offer.version,
            proved.build,
            WorkerPool(restart, first=proved.worker, drift=drift),
            release=installed.offer.id,
            start_spare=None if self._settings.swap == "stop-first" else start_spare,
            keep_build=keep_build,
        )
        served.on_broken = lambda reason: self._broken(served, reason)
        if old := self._detach():
            self._stop_version(old, _drain_when(self._slot.streams.keep(old), old))
        self._slot.set(served)
        return served

    def start_monitor(
        self, previous: Callable[[], Installed | None], on_damage: Callable[[], None], on_failed: Callable[[str], None]
    ) -> None:
        """Compare the live version with `previous` whenever it does badly. `on_failed` is told if it is the worse.

        `on_damage` is called if the previous version's build cannot be started.
        """

        async def start_previous() -> ProvedBuild:
            build = previous()
            if build is None:
                raise ReleaseFault("There is no previous version.")
            try:
                return (await self._installer.reopen(build))[1]
            except ReleaseFault:
                on_damage()
                raise

        served = self._slot.live
        assert served is not None
        stop_first = self._settings.swap == "stop-first"
        self._monitor = ProbationMonitor(
            served, start_previous, on_failed, self._settings.max_slowdown, stop_first=stop_first
        )
        served.set_monitor(self._monitor)

    def end_monitor(self) -> None:
        if self._monitor:
            self._stop_in_background(self._monitor.end())
            self._monitor = None

    def evict(self) -> None:
        """It gives no more answers, even to what it has been asked. Requests wait for the next version."""
        if old := self._detach():
            old.retire()
            self._stop_version(old, old.close())

    async def vacate(self, seconds: float | None = None) -> None:
        """Finish what was asked and stop every worker. New requests wait. With no `seconds`, bulk jobs finish first."""
        if seconds is not None:
            self._slot.leases.end("The daemon is stopping.")
            self._slot.streams.drop("the daemon stopped serving the model")
        await self._slot.streams.make_room()
        await self._slot.leases.none_left()
        if old := self._detach():
            self._stop_version(old, old.drain(seconds or DEFAULT_TIMEOUT))
            self._report(ev.WorkerGone(time.monotonic()))
        while self._stopping:
            await asyncio.wait(self._stopping)

    def _detach(self) -> ServedVersion | None:
        self.end_monitor()
        old = self._slot.live
        if old:
            old.set_monitor(None)
            self._slot.set(None)
        return old

    def _broken(self, served: ServedVersion, reason: str) -> None:
        log.error("%s version %d cannot start again. %s", self._name, served.version, reason)
        if self._slot.live is served:
            self._detach()
            self._report(ev.WorkerGone(time.monotonic()))

    def _stop_version(self, old: ServedVersion, stopping: Coroutine[Any, Any, None]) -> None:
        """Its build stays meanwhile: a worker may have to be started again, and the last one writes there."""
        holding = ExitStack()
        holding.enter_context(old.keep_build())
        self._stop_in_background(stopping).add_done_callback(lambda _: holding.close())

    def _stop_in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._stopping.add(task)
        task.add_done_callback(self._stopping.discard)
        return task


async def _drain_when(unneeded: asyncio.Event, old: ServedVersion) -> None:
    await unneeded.wait()
    await old.drain(DEFAULT_TIMEOUT)
