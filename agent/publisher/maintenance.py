"""The commands that maintain a store: list, verify, export, refresh and recover."""

import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from agent.errors import FieldmodelError
from agent.host.files import file_digest
from agent.publisher import memory
from agent.publisher.catalog import Catalog, ReleaseKey
from agent.publisher.encoding import download_size
from agent.publisher.repository import Repository
from agent.publisher.roots import lifetime, write_roots
from agent.store import layout
from agent.store.backend import Denied, Missing
from agent.store.folder import FolderStore
from agent.store.transfer import Damaged, Downloader
from model_contracts.channel import Entry
from model_contracts.notes import ReleaseNotes
from model_contracts.release import Blob, UnsupportedRelease


def describe(catalog: Catalog) -> list[dict[str, Any]]:
    releases = []
    for name, version in sorted(catalog.releases):
        entries = {channel: catalog.entry(channel, name) for channel in catalog.channels}
        about: dict[str, Any] = {"published": None, "download_bytes": None}
        notes = ReleaseNotes()
        with suppress(Missing, Denied, Damaged, UnsupportedRelease):
            manifest = catalog.manifest(name, version)
            about = {"published": manifest.published, "download_bytes": download_size(manifest)}
            notes = manifest.notes or notes
        about |= msgspec.to_builtins(notes)
        places = {channel: place for channel, entry in entries.items() if (place := _role_in(entry, version))}
        release = catalog.releases[name, version].sha256
        releases.append({"name": name, "version": version, "release": release, "channels": places} | about)
    return releases


def _role_in(entry: Entry, version: int) -> dict[str, Any] | None:
    if entry.candidate and entry.candidate.release.version == version:
        return {"role": "candidate", "percent": entry.candidate.percent}
    if entry.stable and entry.stable.version == version:
        return {"role": "stable"}
    if any(ref.version == version for ref in entry.fallbacks):
        return {"role": "fallback"}
    return {"role": "withdrawn"} if version in entry.withdrawn else None


def verify(catalog: Catalog) -> tuple[int, list[str]]:
    """How many files were read, and what is wrong."""
    problems = [f"Channel {name!r} cannot be read. {problem}" for name, problem in catalog.unread.items()]
    faults: dict[str, str | None] = {}
    if catalog.timestamp.is_expired():
        problems.append(f"The store expired on {catalog.timestamp.expires:%Y-%m-%d}. Run `fieldmodel store refresh`.")
    for name, channel in catalog.channels.items():
        for model, entry in channel.models.items():
            for ref in entry.releases():
                blob = catalog.releases.get((model, ref.version))
                if blob is None or blob.sha256 != ref.manifest:
                    problems.append(f"Channel {name!r} names {model} version {ref.version}, which is not signed.")
    with tempfile.TemporaryDirectory() as scratch:
        for key in sorted(catalog.releases):
            files = {catalog.manifest_path(*key): catalog.releases[key]}
            with suppress(Missing, Denied, Damaged):
                files = catalog.files_of(*key)
            for path, blob in files.items():
                if path not in faults:
                    faults[path] = fault_of(catalog.downloader, path, blob, Path(scratch, "file"))
                if faults[path]:
                    problems.append(f"{key[0]} version {key[1]}: {path} is {faults[path]}.")
    return len(faults), problems


def fault_of(downloader: Downloader, path: str, blob: Blob, scratch: Path) -> str | None:
    try:
        downloader.download(path, blob, scratch)
    except (Missing, Denied):
        return "missing"
    except Damaged:
        return "damaged"
    finally:
        scratch.unlink(missing_ok=True)
    return None


def export(catalog: Catalog, destination: Path, channel: str | None) -> list[ReleaseKey]:
    """Copy what devices need, under the same signatures. Run again, it copies only what is new."""
    catalog.require_known()
    catalog.require_readable(channel)
    if channel and channel not in catalog.channels:
        raise FieldmodelError(f"The store has no channel {channel!r}. It has: {', '.join(catalog.channels) or 'none'}.")
    copy_store = FolderStore(destination)
    downloader = catalog.downloader
    releases = sorted(catalog.offered(channel))
    roots = [layout.metadata_path("root", version) for version in range(1, catalog.root.version + 1)]
    first = destination / roots[0]
    if first.exists() and first.read_bytes() != downloader.fetch(roots[0], layout.METADATA_LIMIT):
        raise FieldmodelError(f"{destination} holds another store. Name a new folder.")
    files = {path: blob for key in releases for path, blob in catalog.files_of(*key).items()}
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "file")
        for path, blob in files.items():
            if not (destination / path).exists() or file_digest(destination / path) != blob.sha256:
                downloader.download(path, blob, copy)
                copy_store.put(path, copy)
                copy.unlink()
    for path in (*catalog.index_paths(), *roots):
        copy_store.put(path, downloader.fetch(path, layout.METADATA_LIMIT))
    # Last, so that a copy which is cut off still shows what it held before.
    copy_store.put(layout.TIMESTAMP, catalog.timestamp_bytes)
    return releases


def refresh(repository: Repository, expires_days: float | None) -> datetime:
    """Sign the store again, and return when it now expires."""

    def renew(catalog: Catalog) -> Catalog:
        if expires_days:
            catalog.timestamp.unrecognized_fields[layout.OURS]["lifetime"] = lifetime(expires_days)
        return catalog

    # With the publishing key, so that the list of releases is renewed too.
    everything = bool(repository.keys.among(repository.read().root.roles["targets"].keyids))
    return repository.change(renew, everything=everything).timestamp.expires.astimezone(UTC)


def recover(repository: Repository) -> list[ReleaseKey]:
    """Mend a store that was restored from a backup. Returns the releases that a channel offered, and that are lost."""
    remembered = repository.memory.read()

    def restore(catalog: Catalog) -> list[ReleaseKey]:
        repository.require_key(catalog, "publish")
        signed = memory.last_signed(remembered, catalog)
        if signed is None or not signed.is_ahead_of(catalog):
            raise FieldmodelError(
                "The store is not behind what was last signed with this key folder, and was left as it is. If it was "
                "restored, run this where it was last changed, or withdraw again what was withdrawn since the backup."
            )
        write_roots(repository.store, repository.keys)
        devices = memory.recovered_devices(catalog, signed)
        if devices != catalog.accepted():
            repository.put_target(catalog, layout.ACCEPTED_DEVICES, msgspec.json.encode(devices))
        return memory.recover(catalog, signed)

    # Devices take the store again only once every role is newer than they have seen.
    return repository.change(restore, everything=True, may_be_behind=True)
