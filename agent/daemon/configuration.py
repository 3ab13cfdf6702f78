"""The daemon's settings over its life: read at the start, read again on a reload, and never replaced by bad ones.

There is one `Settings` object, which every part of the daemon holds. A reload changes its fields in place.

Run by hand, the daemon refuses to start on a wrong configuration. As a service it has nobody to read the error, so it
falls back: first to the last configuration that was good, and then to serving what is on disk with no store.
"""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from agent.errors import FieldmodelError, StoreError, UsageError
from agent.host import conventions, files, service
from agent.host.threads import in_thread
from agent.install.source import Listing
from agent.settings import run
from agent.settings.run import Settings
from agent.settings.window import UpdateWindows
from agent.state.record import Offer

log = logging.getLogger(__name__)

STORE_SETTINGS = frozenset(
    {"store", "root", "channel", "credentials", "anonymous", "instance_identity", "ca_file", "proxy", "rate_limit"}
)
_BUILD_SETTINGS = frozenset({"build_timeout", "build_stall", "build_memory"})
# Each of these is either read when it is used, or handed on by `Daemon._reload`. All others need a restart.
RELOADABLE = STORE_SETTINGS | _BUILD_SETTINGS | {
    "follow", "poll", "device_id", "window", "probation", "max_slowdown", "swap", "verbose",
}  # fmt: skip
LAST_GOOD = "last-good.toml"
_NO_UPDATES = "No updates are taken until that is mended."


class Configuration:
    def __init__(self, flags: Mapping[str, Any], config: Path | None) -> None:
        self._flags = flags
        self._file = run.config_file(config)
        self._content: bytes | None = None
        self._problem: str | None = None
        self.needs_restart: list[str] = []
        state = os.environ.get("STATE_DIRECTORY") if service.is_service() and self._file else None
        self._last_good = Path(state, LAST_GOOD) if state else None
        try:
            self.settings, self._content = self._read(check=self._last_good is not None)
        except UsageError as error:
            if self._last_good is None:
                raise
            self.settings = self._fall_back(self._last_good, str(error))
        self._overruled = self._overruled_by_units(self.settings)

    def _read(self, content: bytes | None = None, *, check: bool) -> tuple[Settings, bytes | None]:
        if content is None and self._file:
            content = run.read_config(self._file)
        settings = run.load(self._flags, self._file, content=content, may_idle=self._last_good is not None)
        if check:
            _check(settings)
        return settings, content

    def _fall_back(self, last_good: Path, problem: str) -> Settings:
        with suppress(OSError, UsageError):
            settings = self._read(last_good.read_bytes(), check=True)[0]
            self._problem = f"{problem} The last good configuration is in use."
            return settings
        self._problem = f"{problem} {_NO_UPDATES}"
        # With its root file lost, say, a device must still listen where it used to.
        with suppress(OSError, UsageError):
            return _without_source(self._read(check=False)[0])
        with suppress(OSError, UsageError):
            return _without_source(self._read(last_good.read_bytes(), check=False)[0])
        return self._read(b"", check=False)[0]

    def do_without_source(self, problem: str) -> None:
        """For a store or model folder that turns out not to suit the state, whose versions must still answer."""
        for name in ("store", "model"):
            object.__setattr__(self.settings, name, None)
        self._problem = f"{problem} {_NO_UPDATES}"

    @property
    def is_idle(self) -> bool:
        return not (self.settings.store or self.settings.model)

    def offers_a_store(self) -> bool:
        """Whether a reload would now succeed, and name one."""
        with suppress(UsageError):
            return bool(self._read(check=True)[0].store)
        return False

    def reload(self) -> list[str]:
        """Returns the settings that changed. Raises, having changed none, if the new ones are wrong."""
        try:
            new, self._content = self._read(check=True)
        except UsageError as error:
            self._problem = f"{error} The configuration was not reloaded."
            log.error("%s", self._problem)
            raise FieldmodelError(self._problem) from None
        old = self.settings
        self._overruled = self._overruled_by_units(new)
        different = [name for name in run.KINDS if getattr(new, name) != getattr(old, name)]
        # A model folder's source holds its own limits, and its state is not a store's.
        possible = RELOADABLE - STORE_SETTINGS - _BUILD_SETTINGS if old.model or new.model else RELOADABLE
        changed = [name for name in different if name in possible]
        for name in changed:
            object.__setattr__(old, name, getattr(new, name))
        self._problem = None
        self.needs_restart = [name for name in different if name not in possible]
        logging.getLogger("agent").setLevel(logging.DEBUG if old.verbose else logging.INFO)
        log.info("Reloaded the configuration. Changed: %s", ", ".join(changed) or "nothing")
        for warning in self.warnings():
            log.warning("%s", warning)
        return changed

    async def remember(self) -> None:
        """Keep a copy, for a start at which the file is wrong."""
        if self._last_good and self._content is not None and not self.is_idle:
            with suppress(OSError):
                if not self._last_good.exists() or self._last_good.read_bytes() != self._content:
                    await in_thread(files.write, self._last_good, self._content, 0o600)

    def warnings(self) -> list[str]:
        found = [self._problem] if self._problem else []
        if self.needs_restart:
            found.append(f"Restart the daemon to apply: {', '.join(self.needs_restart)}.")
        if self.is_idle and not found:
            found.append(f"No store is set. Name one in {self._file}, and run `{conventions.RELOAD}`.")
        for name in self._overruled:
            mount = f" To move it, mount a folder at {self.settings.state}." if name == "state" else ""
            found.append(f"The service's units decide `{name}`, so take it out of {self._file}.{mount}")
        return found

    def _overruled_by_units(self, settings: Settings) -> list[str]:
        if not (self._last_good and self._file and self._content):
            return []
        return run.set_in_vain(self._file, self._content, settings)


def _without_source(settings: Settings) -> Settings:
    return replace(settings, store=None, model=None, window=())


def _check(settings: Settings) -> None:
    """Raise for what only shows once a setting is used. This reads files, and never the network."""
    UpdateWindows(settings.window)
    if settings.store and settings.root:
        from agent.store.locations import open_reader
        from agent.store.trust import read_root

        read_root(settings.root)
        open_reader(settings.store, settings.access)


class NoSource:
    """For a service that has not been given a store. What is on the disk goes on answering."""

    def listings(self) -> dict[str, Listing]:
        return {}

    def find(self, name: str, version: int) -> Offer | None:
        return None

    async def poll(self, elsewhere: str | None = None) -> NoReturn:
        raise StoreError("No store is in use. `fieldmodel doctor` says what to set.")

    async def manifest(self, name: str, offer: Offer, stop: Callable[[], bool]) -> NoReturn:
        await self.poll()

    async def fetch(self, manifest: object, offer: Offer, stop: Callable[[], bool]) -> NoReturn:
        await self.poll()

    async def fetch_blobs(self, manifest: object, blobs: object) -> NoReturn:
        await self.poll()

    def describe(self) -> dict[str, Any]:
        return {"location": None, "channel": None, "expires": None, "bytes_downloaded": 0, "warnings": []}
