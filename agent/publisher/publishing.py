"""Adds a release to a store: first its blobs, then its manifest, then the metadata that makes it visible.

The version number is chosen inside `Repository.change`, so two publishers never give the same one. The check for
breaking changes runs there a second time, since another release may have become stable during the upload. So does the
search for the same release, which another publisher may have added.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from agent.errors import FieldmodelError
from agent.publisher import rollouts
from agent.publisher.catalog import Catalog
from agent.publisher.compatibility import changes_between, fetch_label_files, read_label_files
from agent.publisher.duplicates import Draft, is_sound
from agent.publisher.encoding import Encoder, download_size
from agent.publisher.repository import Repository, expiry
from agent.store import layout
from agent.store.backend import Missing
from agent.store.transfer import Damaged
from model_contracts import release
from model_contracts.channel import DEFAULT_CHANNEL, Entry
from model_contracts.notes import ReleaseNotes
from model_contracts.release import Blob, Contents, Manifest, Prebuilt

# Deltas are made from so many of the releases that the channel offers.
_DELTA_BASES = 3


@dataclass(frozen=True)
class PublishOptions:
    channel: str = DEFAULT_CHANNEL
    percent: float | None = None
    breaking: bool = False
    # If the store has the same release, offer that, and make no new version.
    reuse: bool = False


@dataclass(frozen=True)
class Published:
    manifest: Manifest
    id: str
    # Bytes for a new device, and for one that runs `previous`.
    full_size: int
    previous: int | None
    update_size: int | None
    # The same two for a device that takes one prebuilt export, by the export's name.
    prebuilt_sizes: dict[str, tuple[int, int | None]]
    # Exports that `previous` has and this lacks.
    dropped_exports: tuple[str, ...]
    warnings: tuple[str, ...]
    # False if the store had it already.
    is_new: bool = True
    # Its share of devices, if it is the candidate.
    percent: float | None = None


def preflight(repository: Repository, channel: str, name: str) -> None:
    """Fail now, not after a long build, if the store, the key, a name or the clock is wrong."""
    catalog = repository.read_to_change()
    repository.require_key(catalog, "publish")
    catalog.refuse_unportable(channel, name)
    expiry()


def publish(
    repository: Repository,
    contents: Contents,
    blobs: Path,
    work: Path,
    options: PublishOptions,
    prebuilt: Prebuilt | None = None,
    notes: ReleaseNotes | None = None,
) -> Published:
    name = contents.config.name
    catalog = repository.read_to_change()
    draft = Draft(contents, blobs, prebuilt)

    def find_twin(catalog: Catalog) -> Manifest | None:
        stable = stable_manifest(catalog, name, options.channel)
        refuse_breaking_change(stable, catalog, contents, blobs, options)
        twin = draft.twin(catalog, options.channel, stable, breaking=options.breaking) if options.reuse else None
        return twin if twin and is_sound(catalog, twin) else None

    if twin := find_twin(catalog):
        return _offer_again(repository, twin, options)
    offered = catalog.entry(options.channel, name).releases()[:_DELTA_BASES]
    earlier = [manifest for ref in offered if (manifest := _manifest_if_readable(catalog, name, ref.version))]
    encoder = Encoder(contents, blobs, work, prebuilt)
    whole = encoder.whole()
    encodings = (*whole, *encoder.deltas(catalog.downloader, earlier, whole))

    stored = {encoding.stored for encoding in encodings}
    prunes = catalog.prunes
    # Even those that are there already, since that mends a damaged copy.
    _upload(repository, stored, encoder.objects)

    def add(catalog: Catalog) -> Published:
        nonlocal prunes
        catalog.refuse_unportable(options.channel, name)
        if catalog.prunes != prunes:
            # No release named them yet, so that prune may have deleted some.
            present = {item.path for item in repository.store.list("blobs")}
            _upload(repository, [blob for blob in stored if layout.blob_path(blob) not in present], encoder.objects)
            prunes = catalog.prunes
        # Our upload may also have mended one that was damaged.
        if twin := find_twin(catalog):
            raise _AlreadyThere(twin)
        stable = stable_manifest(catalog, name, options.channel)
        version = catalog.next_version(name)
        last_breaking = stable.last_breaking if stable else 0
        if options.breaking:
            last_breaking = version
        now = datetime.now(UTC).isoformat(timespec="seconds")
        manifest = Manifest(
            release.FORMAT, name, version, catalog.lineage, now, contents, encodings, last_breaking, prebuilt, notes
        )
        data = release.encode_manifest(manifest)
        catalog.releases[name, version] = Blob(release.digest(data), len(data))
        repository.store.put(catalog.manifest_path(name, version), data)
        entry = catalog.entry(options.channel, name)
        ref = catalog.ref(name, version)
        entry = entry.with_stable(ref) if options.percent is None else entry.with_candidate(ref, options.percent)
        warnings = rollouts.point(catalog, options.channel, name, entry).warnings
        catalog.allow_deleting(options.channel, name, allowed=False)
        return replace(_summary(manifest, catalog.releases[name, version], stable, warnings), percent=options.percent)

    try:
        return repository.change(add)
    except _AlreadyThere as found:
        return _offer_again(repository, found.args[0], options)


class _AlreadyThere(Exception):
    """Ends a change that would add a release a second time."""


def _offer_again(repository: Repository, twin: Manifest, options: PublishOptions) -> Published:
    """Leave the channel as a new version would have left it. If it is so already, nothing is signed."""
    name = twin.name

    def offer(catalog: Catalog, entry: Entry) -> Entry:
        ref = catalog.ref(name, twin.version)
        catalog.allow_deleting(options.channel, name, allowed=False)
        if options.percent is None or ref == entry.stable:
            return entry.with_stable(ref)
        return rollouts.with_share(entry, ref, options.percent)

    catalog = repository.read()
    stable = stable_manifest(catalog, name, options.channel)
    # Only the publishing key's list can take back the leave to delete a retired model.
    was_retired = catalog.entry(options.channel, name).delete_after is not None
    moved = rollouts.move(repository, options.channel, name, offer, everything=was_retired)
    warnings = moved.warnings
    ended = moved.before.candidate
    if ended and moved.after.stable == moved.before.stable and not moved.after.candidate:
        warnings += (rollouts.ends_rollout(ended),)
    summary = _summary(twin, catalog.releases[name, twin.version], stable, warnings)
    return replace(summary, is_new=False, percent=moved.after.candidate.percent if moved.after.candidate else None)


def _upload(repository: Repository, stored: Iterable[Blob], folder: Path) -> None:
    def upload(blob: Blob) -> None:
        repository.store.put(layout.blob_path(blob), folder / blob.sha256)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(upload, stored))


def _summary(manifest: Manifest, stored: Blob, stable: Manifest | None, warnings: tuple[str, ...]) -> Published:
    def sizes(needs: Callable[[Manifest], list[Blob]]) -> tuple[int, int | None]:
        full = stored.size + download_size(manifest, (), needs(manifest))
        update = stored.size + download_size(manifest, needs(stable), needs(manifest)) if stable else None
        return full, update

    full_size, update_size = sizes(lambda each: each.contents.blobs())
    exports = _exports(manifest)
    is_ready = release.READY_FILES in manifest.contents.requires
    return Published(
        manifest=manifest,
        id=stored.sha256,
        full_size=full_size,
        previous=stable.version if stable else None,
        update_size=update_size,
        prebuilt_sizes={export: sizes(partial(Manifest.prebuilt_blobs, names=[export])) for export in exports},
        dropped_exports=() if is_ready else tuple(export for export in _slim_exports(stable) if export not in exports),
        warnings=warnings,
    )


def _exports(manifest: Manifest | None) -> list[str]:
    return [export.name for export in manifest.prebuilt.exports] if manifest and manifest.prebuilt else []


def _slim_exports(manifest: Manifest | None) -> list[str]:
    """Those by which a slim device could take it. A ready file is as good as a LiteRT export."""
    is_ready = manifest is not None and release.READY_FILES in manifest.contents.requires
    return ["litert"] if is_ready else _exports(manifest)


def stable_manifest(catalog: Catalog, name: str, channel: str) -> Manifest | None:
    stable = catalog.entry(channel, name).stable
    return _manifest_if_readable(catalog, name, stable.version) if stable else None


def _manifest_if_readable(catalog: Catalog, name: str, version: int) -> Manifest | None:
    """A manifest that is lost must not block all later releases. Devices make the same checks."""
    try:
        return catalog.manifest(name, version)
    except (Missing, Damaged):
        return None


def refuse_breaking_change(
    stable: Manifest | None, catalog: Catalog, contents: Contents, blobs: Path, options: PublishOptions
) -> None:
    labels = read_label_files(contents, blobs)
    if options.breaking or stable is None:
        return
    if changes := changes_between(stable.contents, fetch_label_files(catalog, stable), contents, labels):
        raise FieldmodelError(
            f"This would break programs that call version {stable.version} of {stable.name!r}: {'; '.join(changes)}. "
            "Nothing was published. If they are ready for that, publish with --breaking."
        )
