"""Changes a store's signed metadata, as one atomic step.

The timestamp is the only file that is ever replaced with other contents. Every other file is named by its hash or by
a new version number, and is written before the file that refers to it: blobs, manifest, channels, the lists of
targets, the snapshot, and last the timestamp. So a device sees the old store or the new one, and a publisher that
dies leaves only unused files, which `store prune` removes.

The timestamp is replaced by compare-and-swap. A publisher that loses the race reads the store again and repeats its
edit, so an edit must be safe to run more than once, and must decide only from the catalog that it is given. A swap
whose reply was lost can look like a lost race. So each change leaves an id in the snapshot, and is not repeated if that
is there.

A prune marks the timestamp while it deletes files, and changes wait for the mark to go. So whatever an edit writes is
either safe from the prune, or written again because the swap fails. What was uploaded before the edit must be uploaded
again if `Catalog.prunes` has moved since.

A role is signed again only if it has changed. That is why moving a channel needs only the rollout key.
"""

import random
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import msgspec
from securesystemslib.signer import Signer
from tuf.api.metadata import Metadata, MetaFile, Root, Snapshot, TargetFile, Targets, Timestamp
from tuf.api.serialization.json import JSONSerializer

from agent.errors import FieldmodelError
from agent.publisher.catalog import Catalog, blob_of, read_catalog
from agent.publisher.keys import Keyring
from agent.publisher.memory import PublisherMemory, refuse_if_behind
from agent.store import layout
from agent.store.backend import Conflict, StoreWriter
from agent.store.transfer import Downloader
from agent.store.trust import read_root
from model_contracts.channel import decode_channel
from model_contracts.release import Blob, digest
from model_contracts.unknown_fields import encode_keeping_unknown

# A device may outlive the team's attention, so by default nothing expires while it could be in service.
LONG_DAYS = 30 * 365.0
DELETING_SECONDS = 5.0
# Long enough for a prune's last request to have ended, one way or the other.
_DEAD_PRUNE_SECONDS = 120.0
# By the prune's clock, which may differ from ours.
_OLD_MARK_SECONDS = 3600
_TRIES = 40
# A clock that reads earlier than this has lost its battery.
_EARLIEST = datetime(2025, 1, 1, tzinfo=UTC)
_T = TypeVar("_T")


def expiry(days: float = LONG_DAYS) -> datetime:
    """Everything that is signed has one, so this is also where a wrong clock is stopped."""
    now = datetime.fromtimestamp(int(time.time()), UTC)
    if now < _EARLIEST:
        raise FieldmodelError(
            f"This machine's clock reads {now:%Y-%m-%d}, so devices could find that what it signs has expired. "
            "Nothing was changed. Set the clock."
        )
    return now + timedelta(seconds=round(days * 86400))


def sign(role: Root | Timestamp | Snapshot | Targets, *signers: Signer) -> bytes:
    metadata = Metadata(role)  # type: ignore[type-var]
    for signer in signers:
        metadata.sign(signer, append=True)
    return metadata.to_bytes(JSONSerializer(compact=True))


class Repository:
    def __init__(self, store: StoreWriter, keys: Keyring) -> None:
        self.store = store
        self.keys = keys
        self.memory = PublisherMemory(keys.folder)
        self._dead_mark: bytes | None = None

    def read(self, *, rotating_to: frozenset[str] = frozenset()) -> Catalog:
        if not self.keys.root_file.exists():
            raise FieldmodelError(
                f"{self.keys.folder} has no root.json. Give --keys the folder that `store init` wrote, "
                "or run `fieldmodel store init` if there is no store yet."
            )
        return read_catalog(Downloader(self.store), read_root(self.keys.root_file), rotating_to=rotating_to)

    def require_key(self, catalog: Catalog, name: str) -> Signer:
        """The "publish" or "rollout" signer. Raises FieldmodelError if we have none that the store trusts.

        The publishing key may also do all that the rollout key does.
        """
        role = "targets" if name == "publish" else "timestamp"
        return self.keys.signer(catalog.root.roles[role].keyids, name)

    def read_to_change(self, *, rotating_to: frozenset[str] = frozenset(), may_be_behind: bool = False) -> Catalog:
        """Refuses a store that has gone backwards, and waits while a prune is deleting."""
        remembered = self.memory.read()
        catalog = self.read(rotating_to=rotating_to)
        while catalog.is_deleting and self._changes_soon(catalog):
            catalog = self.read(rotating_to=rotating_to)
        catalog.timestamp.unrecognized_fields[layout.OURS].pop("deleting", None)
        if not may_be_behind:
            refuse_if_behind(remembered, catalog, self.keys.folder)
        return catalog

    def _changes_soon(self, catalog: Catalog) -> bool:
        """Wait for the prune that has marked this timestamp to replace it. False if that prune must be dead."""
        if catalog.timestamp_bytes == self._dead_mark or catalog.signed_at < time.time() - _OLD_MARK_SECONDS:
            return False
        deadline = time.monotonic() + _DEAD_PRUNE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.3)
            if catalog.downloader.fetch(layout.TIMESTAMP, layout.METADATA_LIMIT) != catalog.timestamp_bytes:
                return True
        self._dead_mark = catalog.timestamp_bytes
        return False

    def change(self, edit: Callable[[Catalog], _T], *, everything: bool = False, may_be_behind: bool = False) -> _T:
        """Apply `edit` to the store as it is now. With `everything`, unchanged roles are signed again too."""
        change_id = secrets.token_hex(4)
        catalog = self.read_to_change(may_be_behind=may_be_behind)
        for attempt in range(_TRIES):
            result = edit(catalog)
            try:
                timestamp = self.stage(catalog, everything=everything, change_id=change_id)
                self.store.swap(layout.TIMESTAMP, catalog.timestamp_bytes, timestamp)
            except Conflict:
                time.sleep(random.uniform(0, 0.05 * (attempt + 1)))
                catalog = self.read_to_change(may_be_behind=may_be_behind)
                if change_id not in catalog.changes:
                    continue
            self.memory.note(catalog)
            return result
        raise Conflict(f"Other publishers got in first {_TRIES} times. Nothing was changed; try again.")

    @contextmanager
    def deleting(self) -> Iterator[Catalog]:
        """The store stays as this catalog shows it for `DELETING_SECONDS`, or until the block ends."""

        def begin(catalog: Catalog) -> Catalog:
            catalog.timestamp.unrecognized_fields[layout.OURS] |= {"prunes": catalog.prunes + 1, "deleting": True}
            return catalog

        prunes = self.change(begin).prunes
        catalog = self.read()
        try:
            yield catalog
        finally:
            # Otherwise a publisher has given up waiting, and has taken the mark away.
            if catalog.is_deleting and catalog.prunes == prunes:
                del catalog.timestamp.unrecognized_fields[layout.OURS]["deleting"]
                with suppress(Conflict):
                    self.store.swap(layout.TIMESTAMP, catalog.timestamp_bytes, self.stage(catalog))

    def stage(self, catalog: Catalog, *, everything: bool = False, change_id: str | None = None) -> bytes:
        """Write the roles that differ from `catalog`'s lists, and return the timestamp that would show them."""
        targets = catalog.targets
        snapshot = catalog.snapshot
        rollout_key = self.require_key(catalog, "rollout")

        signed = {layout.release_target(*key): blob for key, blob in catalog.releases.items()}
        dropped = {path for path in targets.targets if layout.parse_release_target(path)} - signed.keys()
        releases = {path: target for path, target in _listing(targets, signed).items() if path not in dropped}
        if everything or releases != targets.targets:
            targets.targets = releases
            self._write("targets", targets, self.require_key(catalog, "publish"))

        self._write_channels(catalog)
        channels = _listing(catalog.channels_role, catalog.added)
        if everything or channels != catalog.channels_role.targets:
            catalog.channels_role.targets = channels
            self._write(layout.CHANNELS_ROLE, catalog.channels_role, rollout_key)

        versions = {"targets": targets.version, layout.CHANNELS_ROLE: catalog.channels_role.version}
        meta = snapshot.meta | {f"{role}.json": MetaFile(version) for role, version in versions.items()}
        if meta != snapshot.meta:
            snapshot.meta = meta
            if change_id:
                catalog.add_changes([change_id])
            self._write("snapshot", snapshot, rollout_key)

        timestamp = catalog.timestamp
        ours = timestamp.unrecognized_fields[layout.OURS]
        ours["signed_at"] = int(time.time())
        timestamp.version = _next_version(timestamp.version)
        timestamp.snapshot_meta = MetaFile(snapshot.version)
        timestamp.expires = expiry(ours["lifetime"] / 86400)
        return sign(timestamp, rollout_key)

    def put_target(self, catalog: Catalog, target: str, data: bytes) -> None:
        """Within an edit: store a file, which the rollout key signs with the change."""
        self.store.put(layout.target_path(target, digest(data)), data)
        catalog.added[target] = Blob(digest(data), len(data))

    def _write_channels(self, catalog: Catalog) -> None:
        for name, channel in catalog.channels.items():
            target = layout.channel_target(name)
            old = catalog.written.get(name)
            data = encode_keeping_unknown(old, decode_channel(old), channel) if old else msgspec.json.encode(channel)
            if data != old:
                self.put_target(catalog, target, data)

    def _write(self, name: str, role: Snapshot | Targets, signer: Signer) -> None:
        role.expires = expiry()
        # A number that is taken belongs to a rival, or to a publish that died. Versions may have gaps.
        for _ in range(1000):
            role.version = _next_version(role.version)
            try:
                return self.store.create(layout.metadata_path(name, role.version), sign(role, signer))
            except Conflict:
                continue
        raise Conflict(f"The store refuses every new {name} file. It must support conditional writes.")


def _next_version(version: int) -> int:
    """Never behind the clock, so that a store restored from a backup, or made anew, is ahead once it is written to."""
    return max(version + 1, int(time.time()))


def _listing(role: Targets, blobs: dict[str, Blob]) -> dict[str, TargetFile]:
    """The role's targets with `blobs` added. Unchanged ones keep any fields that a later fieldmodel gave them."""
    return role.targets | {
        path: TargetFile(blob.size, {"sha256": blob.sha256}, path)
        for path, blob in blobs.items()
        if path not in role.targets or blob_of(role.targets[path]) != blob
    }
