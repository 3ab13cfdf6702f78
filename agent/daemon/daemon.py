"""Puts the daemon together, runs it until it is told to stop, and carries out operators' commands.

The order of the start matters. The socket listens first, so that callers wait and are not refused. Then the models on
the disk start, and only then the other listeners and the first poll. So no library's import, and no store that is out
of reach, holds up the first answer.
"""

import asyncio
import logging
import sys
from typing import Any

from agent.daemon import control, notes, status
from agent.daemon.configuration import STORE_SETTINGS, Configuration, NoSource
from agent.daemon.models import DRAIN_SECONDS, FollowedModels
from agent.daemon.polling import SourcePoller
from agent.daemon.service import Service, native_socket
from agent.errors import FieldmodelError, NotFound
from agent.frontends.listeners import Listeners
from agent.frontends.native import NativeServer, Operations
from agent.host import conventions, memory, sandbox, signals, sockets, spawning, threads
from agent.host.service import is_service
from agent.install.device import DeviceInstaller, build_limits
from agent.install.source import Source
from agent.ipc.frames import Request
from agent.serving.plane import DataPlane
from agent.settings import paths
from agent.settings.run import Settings
from agent.state.folder import StateFolder
from agent.update import events
from model_contracts.errors import suggest

log = logging.getLogger(__name__)

# The worker that was started before the daemon had loaded is stopped if no model has taken it by then.
_EARLY_WORKER_SECONDS = 5
# A stalled link must not hold up an operator who pins a version.
_POLL_FOR_PIN_SECONDS = 3


def run(configuration: Configuration) -> None:
    lacking = sandbox.missing_confinement() if configuration.settings.confinement == "require" else ()
    if lacking:
        raise FieldmodelError(
            f"This system lacks {' and '.join(lacking)}, and confinement is set to 'require'. "
            "Use a Linux kernel with Landlock and seccomp, or set it to 'auto'."
        )
    # A thread that downloads or unpacks may keep the event loop, and so callers on the ports, waiting this long.
    sys.setswitchinterval(0.0005)
    with asyncio.Runner(loop_factory=threads.new_event_loop) as runner:
        runner.run(Daemon(configuration).run())


def _open_source(settings: Settings, state_folder: StateFolder) -> Source:
    if settings.model:
        from agent.install.local import LocalSource

        return LocalSource(settings.model, state_folder, build_limits(settings), settings.engine_options)
    if not settings.store:
        return NoSource()
    from agent.install.remote import RemoteSource

    return RemoteSource(settings, state_folder)


class Daemon:
    def __init__(self, configuration: Configuration) -> None:
        settings = configuration.settings
        self._configuration = configuration
        self._settings = settings
        # Held while models are added or taken away, by a reload or a retirement.
        self._changing_models = asyncio.Lock()
        self._state_folder = StateFolder(settings.state)
        self._state_store = self._state_folder.state_store
        source = self._open_first_source()
        self._installer = DeviceInstaller(settings, self._state_folder, source)
        self._plane = DataPlane(settings.device_id)
        self._listeners = Listeners(settings, self._plane, self.status, self._state_folder.scratch)
        self._reporter = None
        if settings.reports:
            from agent.telemetry.reporter import Reporter

            self._reporter = Reporter(settings, self.status)
        self._models = FollowedModels(settings, self._state_store, self._installer, self._plane, self._reporter)
        self._poller = SourcePoller(self._poll, settings.poll_seconds, self._models.has_nothing)

    @property
    def _source(self) -> Source:
        return self._installer.source

    def _open_first_source(self) -> Source:
        """A service that has something to serve does without a source that it cannot use."""
        try:
            return _open_source(self._settings, self._state_folder)
        except FieldmodelError as error:
            if not (is_service() and self._state_store.has_live_model):
                raise
            self._configuration.do_without_source(str(error))
            return NoSource()

    async def run(self) -> None:
        settings = self._settings
        loop = asyncio.get_running_loop()
        stopping = asyncio.Event()
        signals.on_stop(loop, stopping.set)
        service = Service(self._configuration, self.status, self._reload)
        path = native_socket(settings)
        listener = sockets.listen(path)

        self._models.follow_stored()
        self._models.hand_out_listings()
        if self._models.has_nothing():
            spawning.stop_early_worker()
        loop.call_later(_EARLY_WORKER_SECONDS, spawning.stop_early_worker)

        operations = Operations(self._plane, self.status, self._control, memory.max_request(settings.max_request))
        server = NativeServer(operations)
        await server.start(listener)
        await self._listeners.start(patient=is_service())
        operations.started.set()
        log.info("Listening at %s", path)
        _, unconfined = status.of_confinement(settings.confinement)
        for warning in unconfined + self._configuration.warnings():
            log.warning("%s", warning)

        await self._state_store.flush()
        unfinished = any(record.step for record in self._state_store.records.values())
        self._poller.start(at_once=self._models.has_nothing() or unfinished or settings.model is not None)
        service.start()
        if self._reporter:
            self._reporter.start()
        await self._configuration.remember()

        await stopping.wait()
        service.stop()
        log.info("Stopping")
        self._poller.stop()
        if self._reporter:
            self._reporter.stop()
        sockets.remove(path)
        await asyncio.gather(server.stop(DRAIN_SECONDS), self._listeners.stop(DRAIN_SECONDS))
        await self._models.stop()
        await self._state_store.flush()

    def status(self) -> dict[str, Any]:
        store = status.NO_STORE | self._source.describe() | status.of_polling(self._poller)
        models = {name: status.of_model(updater) for name, updater in sorted(self._models.updaters.items())}
        for model in models.values():
            model |= notes.of_release(self._state_folder, model["release"])
        extent, unconfined = status.of_confinement(self._settings.confinement)
        warnings = self._configuration.warnings()
        warnings += store.pop("warnings")
        warnings += unconfined
        warnings += self._state_store.warnings()
        warnings += self._listeners.warnings()
        if self._reporter:
            warnings += self._reporter.warnings()
        if self._poller.last_good_poll:
            warnings += self._models.not_offered()
        for name, model in models.items():
            if model["doubt"]:
                warnings.append(f"{name} version {model['version']}: {model['doubt']}")
        return {
            "models": models,
            "store": store,
            "reports": self._reporter.describe() if self._reporter else None,
            "device_id": self._settings.device_id,
            "listeners": {name: str(address) for name, address in self._listeners.addresses.items()},
            "confinement": extent,
            "warnings": warnings,
        }

    async def _poll(self, elsewhere: str | None) -> None:
        try:
            await self._source.poll(elsewhere)
            self._models.hand_out_listings()
            if self._models.due_for_deletion():
                # A reload cuts a poll short, but must not leave a model half deleted.
                await asyncio.shield(self._delete_retired())
        finally:
            await self._state_store.flush()

    async def _delete_retired(self) -> None:
        async with self._changing_models:
            await self._models.delete_retired()

    # Operators' commands

    async def _control(self, request: Request) -> dict[str, Any]:
        if request.op == "reload":
            return await self._reload()
        if request.op == "update":
            await self._update(request)
        else:
            await self._command_one_model(request)
        return self.status()

    async def _reload(self) -> dict[str, Any]:
        """Apply what can be applied while serving. Raises if the configuration is wrong, having changed nothing."""
        async with self._changing_models:
            settings = self._settings
            changed = self._configuration.reload()
            self._models.windows.set(settings.window)
            self._poller.set_interval(settings.poll_seconds)
            if not settings.model:
                # Anew even if no setting changed, since the root file or the credentials may have.
                async with self._poller.paused():
                    self._installer.source = _open_source(settings, self._state_folder)
                    await self._models.stop_forgotten()
            dropped = self._models.drop_unfollowed()
            self._models.follow_stored()
            self._models.hand_out_listings()
            for updater in self._models.updaters.values():
                updater.report(events.Reloaded(store_changed=not STORE_SETTINGS.isdisjoint(changed)))
            self._poller.poll_soon()
            await asyncio.gather(self._configuration.remember(), *(updater.stop(DRAIN_SECONDS) for updater in dropped))
            return {"changed": changed, "needs_restart": self._configuration.needs_restart}

    async def _update(self, request: Request) -> None:
        # First, so that damage is found even if the store is away, and so that its repair is waited for.
        await asyncio.gather(*(updater.scrubber.check_builds() for updater in self._models.updaters.values()))
        if error := await self._poller.poll_now(request.source):
            hidden = paths.hidden_in(request.source) if request.source and is_service() else None
            if hidden:
                error += f" The service cannot see {hidden}. Put the folder under {conventions.SEEN_BY_SERVICE}."
            raise FieldmodelError(error)
        updaters = list(self._models.updaters.values())
        for updater in updaters:
            updater.report(events.Hurried())
        if request.wait:
            await asyncio.gather(*(updater.idle() for updater in updaters))

    async def _command_one_model(self, request: Request) -> None:
        pinned = request.version if request.op == "pin" else None
        signed = self._source.find(request.model, pinned) if pinned else None
        # A pin may bring in a model that this device is not offered.
        updater = self._models.follow(request.model) if signed else self._models.updaters.get(request.model)
        if updater is None:
            name = request.model[:100]
            raise NotFound(f"The device has no model {name!r}. {suggest(name, self._models.updaters)}")
        if pinned and not signed:
            # It may have been published since the last poll.
            await asyncio.wait([asyncio.create_task(self._poller.poll_now())], timeout=_POLL_FOR_PIN_SECONDS)
        updater.report(control.event_for(request.op, updater.state, request.version, self._source.find))
        await self._state_store.flush()
        if request.wait:
            await (updater.recovered() if request.op == "rollback" else updater.idle())
