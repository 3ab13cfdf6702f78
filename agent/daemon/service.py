"""The daemon as a service: reloading on a signal, and reporting that it is ready, alive, and what it serves."""

import asyncio
import faulthandler
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from agent.daemon.configuration import Configuration
from agent.errors import FieldmodelError
from agent.host import service, signals, sockets
from agent.settings.run import Settings

# A version that has to be built again must not hold up the boot.
_LONGEST_START = 30
_SETTLE_SECONDS = 0.05
_LOOK_AGAIN_SECONDS = 15
_LONGEST_LINE = 600


def native_socket(settings: Settings) -> Path:
    """Where clients call. A socket unit outranks the setting, since that is where they are waiting."""
    http = settings.http and sockets.inherited_at(settings.http)
    passed = [address.path for address, each in sockets.inherited().items() if address.path and each is not http]
    return passed[0] if passed and settings.socket.resolve() not in passed else settings.socket


def status_line(report: dict[str, Any]) -> str:
    models = "; ".join(f"{name} {_of_model(model)}" for name, model in report["models"].items())
    sentences = [f"{models or 'No models yet'}.", *report["warnings"][:1]]
    store = report["store"]
    if store["location"] and store["error"]:
        sentences.append(store["error"])
    return " ".join(sentences)[:_LONGEST_LINE]


def _of_model(model: dict[str, Any]) -> str:
    version = model["version"]
    update = model["update"]
    if version is None:
        words = ["is starting" if model["state"] == "starting" else "has no proved version"]
    else:
        words = [f"version {version} on {model['engine']}", model["state"]]
    if update and update["version"] != version:
        words.append(f"version {update['version']} {'is held up' if update['problem'] else 'is on its way'}")
    elif model["offered"] != version and model["offered"] in (each["version"] for each in model["rejected"]):
        words.append(f"version {model['offered']} was rejected")
    return ", ".join(words)


class _LogWatcher(logging.Handler):
    """Whatever changes the status line is logged, so the log says when to look, and an idle daemon need not."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.came = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(self.came.set)


class Service:
    def __init__(
        self,
        configuration: Configuration,
        status: Callable[[], dict[str, Any]],
        reload: Callable[[], Awaitable[object]],
    ) -> None:
        self._configuration = configuration
        self._status = status
        self._reload = reload
        self._tasks: set[asyncio.Task[None]] = set()
        self._started = asyncio.Event()
        signals.on_reload(asyncio.get_running_loop(), lambda: self._spawn(self._on_hangup()))

    def start(self) -> None:
        self._started.set()
        if service.is_service():
            self._spawn(self._report_status())
            self._spawn(self._wait_for_a_store())
        if seconds := service.watchdog_seconds():
            # systemd's watchdog sends SIGABRT, and the journal then shows where we were stuck.
            faulthandler.enable()
            self._spawn(self._feed_watchdog(seconds / 3))

    def stop(self) -> None:
        self._started.clear()
        for task in self._tasks:
            task.cancel()
        service.report_stopping("Finishing the requests under way.")

    async def _on_hangup(self) -> None:
        await self._started.wait()
        # It is in the log and the status by now.
        with suppress(FieldmodelError):
            await self._reload()

    async def _wait_for_a_store(self) -> None:
        """What it lacks may be a file on a disk that is mounted late, and nobody will come to reload."""
        while self._configuration.is_idle:
            await asyncio.sleep(min(self._configuration.settings.poll_seconds, _LOOK_AGAIN_SECONDS))
            if self._configuration.is_idle and self._configuration.offers_a_store():
                await self._on_hangup()

    async def _feed_watchdog(self, interval: float) -> None:
        """On the event loop, never in a thread: it must stop when the loop does."""
        while True:
            service.report_alive()
            await asyncio.sleep(interval)

    async def _report_status(self) -> None:
        deadline = time.monotonic() + _LONGEST_START
        while time.monotonic() < deadline and any(m["state"] == "starting" for m in self._status()["models"].values()):
            await asyncio.sleep(_SETTLE_SECONDS)
        news = _LogWatcher()
        logging.getLogger("agent").addHandler(news)
        try:
            service.report_ready(status_line(self._status()))
            while True:
                await news.came.wait()
                await asyncio.sleep(_SETTLE_SECONDS)
                news.came.clear()
                service.report_status(status_line(self._status()))
        finally:
            logging.getLogger("agent").removeHandler(news)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
