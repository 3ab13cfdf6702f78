"""The models that this device follows: one updater and one slot in the data plane for each, until it is deleted.

A model is deleted only on a signed order. One that is merely absent, as from a wrong channel, goes on answering.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from typing import NamedTuple

from agent.feedback.ledger import Ledger, folder_of
from agent.install.device import DeviceInstaller
from agent.install.source import Listing
from agent.serving.plane import DataPlane, ModelSlot
from agent.serving.streams import Streams
from agent.settings.run import Settings
from agent.settings.window import UpdateWindows
from agent.state.folder import remove
from agent.state.store import StateStore
from agent.update import policy
from agent.update.trials import UpdateObserver
from agent.update.updater import ModelUpdater
from model_contracts.errors import suggest

log = logging.getLogger(__name__)

# How long requests under way are given to finish, when a model or the daemon stops.
DRAIN_SECONDS = 20


class _Quiet(NamedTuple):
    """A model's count of requests, and since when that has stood."""

    requests: int
    since: float


class FollowedModels:
    def __init__(
        self,
        settings: Settings,
        state_store: StateStore,
        installer: DeviceInstaller,
        plane: DataPlane,
        observer: UpdateObserver | None,
    ) -> None:
        self.updaters: dict[str, ModelUpdater] = {}
        self.windows = UpdateWindows(settings.window)
        self._settings = settings
        self._state_store = state_store
        self._installer = installer
        self._plane = plane
        self._observer = observer
        self._quiet: dict[str, _Quiet] = {}
        installer.wanted = self._wanted_releases

    def has_nothing(self) -> bool:
        """Whether no model has ever been live here."""
        return all(updater.state.record.live is None for updater in self.updaters.values())

    def follow(self, name: str) -> ModelUpdater | None:
        """Its updater, which is started if need be. None if the setting `follow` leaves it out."""
        named = self._settings.follow
        if name not in self.updaters and (not named or name in named):
            served = [each for each, record in self._state_store.records.items() if record.live]
            slot = ModelSlot(expected=name in served or name in named or not served, streams=Streams(self._settings))
            slot.ledger = Ledger(self._settings.state, name)
            updater = ModelUpdater(
                name, slot, self._state_store, self._installer, self._settings, self.windows, self._observer
            )
            self._plane.slots[name] = slot
            self.updaters[name] = updater
            updater.start(self._installer.source.listings().get(name, Listing()))
        return self.updaters.get(name)

    def follow_stored(self) -> None:
        """Start the models that are on the disk. This needs no network, clock or builder."""
        for name in list(self._state_store.records):
            self.follow(name)

    def hand_out_listings(self) -> None:
        listings = self._installer.source.listings()
        # A model that only other devices are offered must not show here.
        offered = {name for name, listing in listings.items() if listing.offers or name in self._settings.follow}
        for name in offered | self.updaters.keys():
            if updater := self.follow(name):
                updater.offer(listings.get(name, Listing()))

    def drop_unfollowed(self) -> list[ModelUpdater]:
        """Take away those that the setting `follow` now leaves out. The caller stops them. Their builds stay."""
        named = self._settings.follow
        unwanted = [name for name in self.updaters if named and name not in named]
        return [self._drop(name) for name in unwanted]

    async def stop_forgotten(self) -> None:
        """A store does not take over what a model folder left here. Opening it has deleted those records."""
        for name in self.updaters.keys() - self._state_store.records.keys():
            await self._drop(name).stop(DRAIN_SECONDS)
            self._state_store.forget(name)

    async def stop(self) -> None:
        """The front ends have finished their requests by now."""
        await asyncio.gather(*(updater.stop(1) for updater in self.updaters.values()))

    def due_for_deletion(self) -> list[str]:
        """Asked after each good poll, so that a device which is cut off does not act on an order that was undone."""
        waits = {}
        for name, updater in self.updaters.items():
            seconds = policy.quiet_seconds_to_delete(updater.state)
            if seconds is not None and not self._held_by(name):
                waits[name] = seconds
        counts = self._plane.request_counts() if waits else {}
        now = time.monotonic()
        before = self._quiet
        self._quiet = {}
        for name in waits:
            requests = counts[name].codes.total()
            unchanged = name in before and before[name].requests == requests
            self._quiet[name] = before[name] if unchanged else _Quiet(requests, now)
        return [name for name, seconds in waits.items() if now - self._quiet[name].since >= seconds]

    async def delete_retired(self) -> None:
        while due := self.due_for_deletion():
            name = due[0]
            await self._drop(name).stop(DRAIN_SECONDS)
            # A pin may have brought it back while it stopped.
            if name not in self.updaters:
                self._state_store.forget(name)
                remove(folder_of(self._settings.state, name))
            log.info("%s is no longer offered, and is deleted", name)
        await self._state_store.flush()
        await self._installer.sweep()

    def not_offered(self) -> Iterator[str]:
        """A warning for each model that is wanted here, or is here, and has no release on offer."""
        listings = self._installer.source.listings()
        named = self._settings.follow
        for name in sorted(named or listings.keys() | self.updaters.keys()):
            listing = listings.get(name, Listing())
            updater = self.updaters.get(name)
            if listing.offers:
                continue
            if listing.candidate:
                yield f"{name!r} has no stable release, and this device is outside its candidate's share."
            elif updater and (updater.state.record.live or listing.delete_after is not None):
                yield self._retirement_warning(name)
            elif updater or named:
                offered = [other for other in listings if listings[other].offers]
                yield f"The channel has no model {name!r}. {suggest(name, offered)}"

    def _retirement_warning(self, name: str) -> str:
        seconds = self.updaters[name].state.listing.delete_after
        if seconds is None:
            return f"{name!r} is no longer offered here, so it gets no updates. It goes on answering."
        if holder := self._held_by(name):
            return f"{name!r} is retired, and goes on answering because of {holder}."
        return f"{name!r} is retired. It is deleted once nothing has called it for {seconds:g} s."

    def _held_by(self, name: str) -> str | None:
        updater = self.updaters[name]
        if updater.state.record.pin:
            return "a pin"
        if name in self._settings.follow:
            return "the setting follow"
        return "a lease" if len(updater.slot.leases) else None

    def _drop(self, name: str) -> ModelUpdater:
        del self._plane.slots[name]
        return self.updaters.pop(name)

    def _wanted_releases(self) -> list[str]:
        return [offer.id for updater in self.updaters.values() for offer in policy.wanted_releases(updater.state)]
