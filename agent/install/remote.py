"""Releases from a signed store. What it has verified is saved, so a device knows its offers with no network."""

import asyncio
import copy
import functools
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from agent.errors import StoreError, UsageError
from agent.host import files
from agent.host.threads import in_thread
from agent.install import installer
from agent.install.source import Listing
from agent.settings.run import Settings
from agent.state.document import Document
from agent.state.folder import StateFolder
from agent.state.record import LOCAL, Offer
from agent.store import layout
from agent.store.chain import verify_in_child
from agent.store.folder import FolderStore
from agent.store.locations import open_reader
from agent.store.transfer import Downloader, Stopped
from agent.store.trust import TrustedView, TrustState, Verifier, absent_channel, long_unchanged, read_root
from model_contracts.release import Blob, Manifest, digest

_DAY = 86400


class RemoteSource:
    def __init__(self, settings: Settings, state_folder: StateFolder) -> None:
        self._settings = settings
        self._state_folder = state_folder
        self._document = Document(state_folder.root / "trust.json", TrustState)
        self._saved = self._document.read()
        self._verifier: Verifier | None = None
        self._store: Downloader | None = None
        # The last that an operator brought. Downloads come from it for as long as they can.
        self._stick: Downloader | None = None
        self._store_answered_since_stick = False
        self._listings: dict[str, Listing] = {}
        self._unsaved: str | None = None
        for name, record in list(state_folder.state_store.records.items()):
            if any(kept.lineage == LOCAL for kept in record.kept()):
                state_folder.state_store.forget(name)
        try:
            self._open()
        except UsageError:
            # A device that has something to serve must start, even with its root file or credentials lost.
            if not state_folder.state_store.has_live_model:
                raise

    def _open(self) -> tuple[Verifier, Downloader]:
        settings = self._settings
        assert settings.store and settings.root
        if self._verifier is None:
            self._verifier = Verifier(read_root(settings.root), settings.channel, self._saved)
            self._list()
        if self._store is None:
            self._store = Downloader(open_reader(settings.store, settings.access), settings.rate_limit)
        return self._verifier, self._store

    def listings(self) -> dict[str, Listing]:
        return self._listings

    def _list(self) -> None:
        view = self._verifier.view if self._verifier else None
        self._listings = {name: self._listing(view, name) for name in view.channel.models} if view else {}

    def _listing(self, view: TrustedView, name: str) -> Listing:
        entry = view.channel.models[name]
        offers = tuple(Offer(ref.manifest, ref.version) for ref in entry.releases(self._settings.device_id))
        new = entry.candidate
        candidate = Offer(new.release.manifest, new.release.version) if new else None
        may_delete = f"{self._settings.channel}/{name}" in view.deletable and not entry.releases()
        return Listing(offers, entry.withdrawn, candidate, entry.delete_after if may_delete else None)

    def find(self, name: str, version: int) -> Offer | None:
        view = self._verifier and self._verifier.view
        blob = view and view.releases.get(layout.release_target(name, version))
        return Offer(blob.sha256, version) if blob else None

    async def poll(self, elsewhere: str | None = None) -> None:
        verifier, store = self._open()
        link = Downloader(FolderStore(Path(elsewhere))) if elsewhere else store
        state_store = self._state_folder.state_store
        # The thread of a poll that is cancelled goes on, and must not undo what a later poll has verified.
        own = copy.copy(verifier)
        verify = functools.partial(verify_in_child, asyncio.get_running_loop(), confined=self._settings.confined)
        try:
            view = await in_thread(own.refresh, link, state_store.floors, verify)
        except StoreError:
            if link is store and self._settings.credentials:
                # They may have been renewed in their file.
                store.reader = open_reader(self._settings.store or "", self._settings.access)
            raise
        finally:
            verifier.trust = own.trust
            await self._save(verifier.trust)
        state_store.raise_floors(verifier.floors_of(view))
        self._store_answered_since_stick = link is store
        if link is not store:
            self._stick = link
        self._list()

    async def _save(self, trust: TrustState) -> None:
        """A full disk must not keep a rollback from us. The next poll saves it."""
        try:
            if trust != self._saved:
                await in_thread(self._document.write, trust)
            self._saved = trust
            self._unsaved = None
        except OSError as error:
            self._unsaved = f"The store's metadata cannot be saved ({error.strerror}). It is tried again at each poll."

    async def manifest(self, name: str, offer: Offer, stop: Callable[[], bool]) -> Manifest:
        data = await in_thread(self._manifest_bytes, name, offer, stop)
        return installer.read_manifest(data, name, offer.version)

    def _manifest_bytes(self, name: str, offer: Offer, stop: Callable[[], bool]) -> bytes:
        path = self._state_folder.manifest_path(offer.id)
        if path.is_file():
            data = path.read_bytes()
            if digest(data) == offer.id:
                return data
        verifier, _ = self._open()
        target = layout.release_target(name, offer.version)
        blob = verifier.view and verifier.view.releases.get(target)
        if not blob or blob.sha256 != offer.id:
            raise StoreError(f"The store no longer lists version {offer.version} of {name!r}.")
        partial = self._state_folder.partial / offer.id
        in_store = layout.target_path(target, offer.id)
        self._download(lambda link, leave: link.download(in_store, blob, partial, leave), stop)
        data = partial.read_bytes()
        files.write(path, data)
        files.delete(partial)
        return data

    async def fetch(self, manifest: Manifest, offer: Offer, stop: Callable[[], bool]) -> Path | None:
        state_folder = self._state_folder
        return await in_thread(
            installer.download,
            manifest,
            lambda needed, build_size: self._obtain(manifest, needed, build_size, stop),
            state_folder.blobs,
            state_folder.fresh_work(),
            self._settings.engine_options,
            prefer_prebuilt=self._settings.prefer_prebuilt and offer.id not in state_folder.unfit_prebuilt,
        )

    async def fetch_blobs(self, manifest: Manifest, blobs: list[Blob]) -> None:
        await in_thread(self._obtain, manifest, blobs, 0, lambda: False)

    def _obtain(self, manifest: Manifest, needed: list[Blob], build_size: int, stop: Callable[[], bool]) -> None:
        from agent.store import blobs

        state_folder = self._state_folder
        state_folder.require_room(needed, build_size)
        if lacking := [blob for blob in needed if not blobs.is_whole(state_folder.blobs, blob.sha256)]:
            folders = (state_folder.blobs, state_folder.partial)
            self._download(lambda link, leave: blobs.obtain(link, manifest, lacking, *folders, leave), stop)

    def _download(self, download: Callable[[Downloader, Callable[[], bool]], None], stop: Callable[[], bool]) -> None:
        """If an operator brings a stick meanwhile, the download goes on from that."""
        _, store = self._open()
        stick = self._stick
        try:
            download(stick or store, lambda: stop() or self._stick not in (None, stick))
        except Stopped:
            if stop():
                raise
            self._download(download, stop)
        except StoreError:
            if stick is None or not self._store_answered_since_stick:
                raise
            # It has been pulled out, or is older than the store.
            self._stick = None
            self._download(download, stop)

    def describe(self) -> dict[str, Any]:
        view = self._verifier and self._verifier.view
        warnings = [self._unsaved] if self._unsaved else []
        absent = absent_channel(view) if view else None
        warnings += filter(None, [absent, long_unchanged(view) if view else None])
        if view and time.time() < view.signed_at - _DAY:
            warnings.append(
                f"This device's clock reads {datetime.now(UTC):%Y-%m-%d}, which is before the store was last signed. "
                "Serving does not depend on it, but TLS, update windows and expiry do. Set the clock."
            )
        return {
            "location": self._store.reader.location if self._store else None,
            "channel": self._settings.channel,
            "channel_error": absent,
            "signed": datetime.fromtimestamp(view.signed_at, UTC).isoformat() if view and view.signed_at else None,
            "expires": datetime.fromtimestamp(view.expires, UTC).isoformat() if view else None,
            "bytes_downloaded": self._store.received if self._store else 0,
            "warnings": warnings,
        }
