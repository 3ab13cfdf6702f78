"""Releases from a model folder on this machine, unsigned: each change to it is a new version."""

import asyncio
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from agent.errors import FieldmodelError, StoreError
from agent.host import files
from agent.host.threads import in_thread
from agent.install import installer, runtimes
from agent.install.building import BuildLimits
from agent.install.source import Listing
from agent.state.folder import StateFolder
from agent.state.record import LOCAL, Offer
from agent.store.blobs import is_whole
from model_contracts import release
from model_contracts.engines import EngineOptions
from model_contracts.errors import ContractError
from model_contracts.folder import read_config
from model_contracts.release import Blob, Manifest

# A folder that is being copied into must be still for this long before it is taken.
_SETTLE_SECONDS = 0.5
_CHANGED = "The model folder has changed since then."


class LocalSource:
    def __init__(self, folder: Path, state_folder: StateFolder, limits: BuildLimits, options: EngineOptions) -> None:
        self._options = options
        self._folder = folder
        self._state_folder = state_folder
        self._limits = limits
        self._listings: dict[str, Listing] = {}
        self._seen = ""
        self._built: dict[str, Path] = {}
        if any(record.live and record.live.lineage != LOCAL for record in state_folder.state_store.records.values()):
            raise FieldmodelError(f"{state_folder.root} holds a store's releases. Give this daemon another --state.")
        if not state_folder.state_store.has_live_model:
            runtimes.require_builder_for(folder, "Serving this model folder (--model)")

    def listings(self) -> dict[str, Listing]:
        return self._listings

    def find(self, name: str, version: int) -> Offer | None:
        return None

    async def poll(self, elsewhere: str | None = None) -> None:
        if elsewhere:
            raise FieldmodelError("This daemon serves a model folder, so it has no root file to verify a store with.")
        found = await in_thread(self._fingerprint)
        if found == self._seen:
            return
        await asyncio.sleep(_SETTLE_SECONDS)
        if found != await in_thread(self._fingerprint):
            return
        try:
            name = (await in_thread(read_config, self._folder)).name
        except ContractError as error:
            raise StoreError(str(error)) from None
        record = self._state_folder.state_store.record(name)
        known = [*(kept.offer for kept in record.kept()), *(rejection.offer for rejection in record.rejected)]
        new = Offer(found, max((offer.version for offer in known), default=0) + 1)
        self._listings = {name: Listing((next((offer for offer in known if offer.id == found), new),))}
        self._seen = found

    def _fingerprint(self) -> str:
        return release.digest("\n".join([str(self._folder), *self._stamps()]).encode(errors="surrogateescape"))

    def _stamps(self) -> Iterator[str]:
        paths = [self._folder]
        for parent, folders, names in os.walk(self._folder):
            folders[:] = [
                f for f in folders if f[0] != "." and f != "__pycache__" and Path(parent, f) != self._state_folder.root
            ]
            paths += (Path(parent, name) for name in names if name[0] != "." and not name.endswith(("~", ".log")))
        for path in sorted(paths):
            with suppress(OSError):
                if path.is_file():
                    yield f"{path} {path.stat().st_size} {path.stat().st_mtime_ns}"

    async def manifest(self, name: str, offer: Offer, stop: Callable[[], bool]) -> Manifest:
        if offer.id != await in_thread(self._fingerprint):
            if manifest := self._state_folder.manifest(offer.id):
                return manifest
            raise StoreError(_CHANGED)
        work = self._state_folder.fresh_work()
        exports = runtimes.exports_for(self._options)
        packed = await installer.pack(self._folder, work, exports, self._limits, lambda _: None)
        now = datetime.now(UTC).isoformat(timespec="seconds")
        # Whoever edits the folder is its only caller, so any change may be a breaking one.
        manifest = Manifest(release.FORMAT, name, offer.version, LOCAL, now, packed.contents, (), offer.version)
        for blob in packed.contents.blobs():
            await in_thread(files.replace, packed.blobs / blob.sha256, self._state_folder.blobs / blob.sha256)
        await in_thread(files.write, self._state_folder.manifest_path(offer.id), release.encode_manifest(manifest))
        self._built = {offer.id: packed.build}
        return manifest

    async def fetch(self, manifest: Manifest, offer: Offer, stop: Callable[[], bool]) -> Path | None:
        if built := self._built.pop(offer.id, None):
            return built
        await self._require(manifest.contents.blobs())
        return None

    async def fetch_blobs(self, manifest: Manifest, blobs: list[Blob]) -> None:
        await self._require(blobs)

    async def _require(self, blobs: Sequence[Blob]) -> None:
        if not await in_thread(all, (is_whole(self._state_folder.blobs, blob.sha256) for blob in blobs)):
            raise StoreError(_CHANGED)

    def describe(self) -> dict[str, Any]:
        return {"location": str(self._folder), "bytes_downloaded": 0, "warnings": []}
