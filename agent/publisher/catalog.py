"""Reads a store for its publisher.

Everything is verified, so that a publisher never signs what someone else has put in the store. Unlike a device, it
takes expired metadata, or `store refresh` could not renew it. Fields and files of a later fieldmodel are kept as they
are, so that a team's machines need not be upgraded together.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
from tuf.api.exceptions import RepositoryError
from tuf.api.metadata import Metadata, Root, Snapshot, TargetFile, Targets, Timestamp

from agent.errors import FieldmodelError, StoreError
from agent.fleet.accepted import AcceptedDevices, decode_accepted
from agent.store import layout
from agent.store.backend import Denied, Missing
from agent.store.transfer import Downloader
from model_contracts.channel import Channel, Entry, Ref, decode_channel
from model_contracts.errors import ContractError, suggest
from model_contracts.file_names import unportable_beside
from model_contracts.release import Blob, Decoded, Manifest, Outline, UnsupportedRelease, decode_as, digest

# A model's name and a version.
ReleaseKey = tuple[str, int]
CHANGES_KEPT = 16
_Role = TypeVar("_Role", Root, Timestamp, Snapshot, Targets)
_ROLE_FILES = {"targets.json", f"{layout.CHANNELS_ROLE}.json"}


@dataclass
class Catalog:
    """What a store holds. Commands change `releases` and `channels`, and `Repository.change` writes them."""

    downloader: Downloader
    # By version: the root that we began with, and then each later one in the store.
    roots: list[tuple[int, bytes]]
    root: Root
    timestamp: Timestamp
    timestamp_bytes: bytes
    snapshot: Snapshot
    targets: Targets
    channels_role: Targets
    releases: dict[ReleaseKey, Blob]
    channels: dict[str, Channel]
    # Each channel as it was read, with any fields of a later fieldmodel.
    written: dict[str, bytes] = field(default_factory=dict)
    # Why a channel cannot be read. It is left as it is, and holds up no other.
    unread: dict[str, str] = field(default_factory=dict)
    # Files that this change has put in the store, for the rollout key to sign.
    added: dict[str, Blob] = field(default_factory=dict)

    @property
    def lineage(self) -> str:
        return str(self.targets.unrecognized_fields[layout.OURS]["lineage"])

    @property
    def dropped(self) -> dict[str, int]:
        """For a model whose highest number no release has any more, that number."""
        return dict(self.targets.unrecognized_fields[layout.OURS].get("dropped", {}))

    @property
    def signed_at(self) -> float:
        return float(self.timestamp.unrecognized_fields[layout.OURS].get("signed_at", 0))

    @property
    def prunes(self) -> int:
        """Goes up before any file is deleted."""
        return int(self.timestamp.unrecognized_fields[layout.OURS].get("prunes", 0))

    @property
    def is_deleting(self) -> bool:
        return "deleting" in self.timestamp.unrecognized_fields[layout.OURS]

    @property
    def changes(self) -> list[str]:
        return list(self.snapshot.unrecognized_fields.get(layout.OURS, {}).get("changes", ()))

    def add_changes(self, ids: Iterable[str]) -> None:
        changes = list(dict.fromkeys([*self.changes, *ids]))
        self.snapshot.unrecognized_fields.setdefault(layout.OURS, {})["changes"] = changes[-CHANGES_KEPT:]

    def versions(self, name: str) -> list[int]:
        return sorted(version for model, version in self.releases if model == name)

    def next_version(self, name: str) -> int:
        return max([*self.versions(name), self.dropped.get(name, 0)]) + 1

    def reserve_numbers(self, name: str, highest: int) -> None:
        if highest >= self.next_version(name):
            self.targets.unrecognized_fields[layout.OURS]["dropped"] = self.dropped | {name: highest}

    def drop(self, name: str, version: int) -> None:
        """Take a release off the signed list. Its number is never given again."""
        del self.releases[name, version]
        self.reserve_numbers(name, version)

    def ref(self, name: str, version: int) -> Ref:
        if (name, version) not in self.releases:
            self.require_model(name)
            raise FieldmodelError(f"The store has no version {version} of {name!r}. It has {self.versions(name)}.")
        return Ref(version, self.releases[name, version].sha256)

    def require_model(self, name: str) -> None:
        if not self.versions(name):
            raise FieldmodelError(f"The store has no model {name!r}. {suggest(name, {n for n, _ in self.releases})}")

    def require_readable(self, channel: str | None = None) -> None:
        for name, problem in self.unread.items():
            if channel in (None, name):
                raise FieldmodelError(f"Channel {name!r} cannot be read. {problem}")

    def foreign(self) -> list[str]:
        """The signed files that only a later fieldmodel knows."""
        roles = self.snapshot.meta.keys() - _ROLE_FILES
        others = [path for path in self.channels_role.targets if path != layout.ACCEPTED_DEVICES]
        return [
            *sorted(roles),
            *(path for path in self.targets.targets if not layout.parse_release_target(path)),
            *(path for path in others if not layout.parse_channel_target(path)),
        ]

    def require_known(self) -> None:
        """For the commands that must know every file that devices need."""
        if foreign := self.foreign():
            raise FieldmodelError(
                f"The store lists {foreign[0]!r}, which only a later fieldmodel knows. Upgrade this one."
            )

    def drop_unknown(self) -> None:
        """Forget the files that we cannot read, and the accepted devices. After a theft, they may be the thief's."""
        self.snapshot.meta = {path: meta for path, meta in self.snapshot.meta.items() if path in _ROLE_FILES}
        self.targets.targets = {p: t for p, t in self.targets.targets.items() if layout.parse_release_target(p)}
        self.channels_role.targets = {
            p: t for p, t in self.channels_role.targets.items() if layout.parse_channel_target(p) in self.channels
        }

    def allow_deleting(self, channel: str, name: str, *, allowed: bool) -> None:
        """Kept where only the publishing key signs, so that the rollout key alone cannot take a model off devices."""
        ours = self.targets.unrecognized_fields[layout.OURS]
        mark = f"{channel}/{name}"
        marks = [other for other in ours.pop("deletable", []) if other != mark]
        if allowed:
            marks.append(mark)
        if marks:
            ours["deletable"] = marks

    def entry(self, channel: str, name: str) -> Entry:
        self.require_readable(channel)
        return self.channels.get(channel, Channel()).models.get(name, Entry())

    def refuse_unportable(self, channel: str, name: str) -> None:
        """A store may be a folder on Windows, or be copied to one. The names that it has already go on working."""
        if fault := unportable_beside(name, {*(model for model, _ in self.releases), *self.dropped}):
            raise FieldmodelError(f"A store must suit Windows too, and {fault}. Give the model another name.")
        # A channel's file has a hash before its name and a suffix after it, so only its case matters.
        twin = next((other for other in self.channels if other.lower() == channel.lower()), None)
        if twin and channel not in self.channels:
            raise FieldmodelError(
                f"The store has a channel {twin!r}, and Windows could not tell {channel!r} from that. Use that "
                "channel, or another name."
            )

    def set_entry(self, channel: str, name: str, entry: Entry) -> None:
        self.channels[channel] = Channel(models={**self.channels.get(channel, Channel()).models, name: entry})

    def offered(self, only_channel: str | None = None) -> set[ReleaseKey]:
        """The name and version of each release that a channel names."""
        self.require_readable(only_channel)
        return {
            (name, ref.version)
            for channel_name, channel in self.channels.items()
            if only_channel in (None, channel_name)
            for name, entry in channel.models.items()
            for ref in entry.releases()
        }

    def accepted(self) -> AcceptedDevices:
        """Read only when it is asked for, since it can be large."""
        return decode_accepted(self.accepted_file())

    def accepted_file(self, known: bytes = b"") -> bytes:
        """It is not fetched if `known` is still what the store has."""
        target = self.channels_role.targets.get(layout.ACCEPTED_DEVICES)
        if target is None:
            return msgspec.json.encode(AcceptedDevices())
        blob = blob_of(target)
        if digest(known) == blob.sha256:
            return known
        return self.downloader.fetch_signed(layout.target_path(target.path, blob.sha256), blob)

    def manifest_path(self, name: str, version: int) -> str:
        return layout.target_path(layout.release_target(name, version), self.releases[name, version].sha256)

    def manifest(self, name: str, version: int) -> Manifest:
        return self._read(name, version, Manifest)

    def outline(self, name: str, version: int) -> Outline:
        return self._read(name, version, Outline)

    def _read(self, name: str, version: int, kind: type[Decoded]) -> Decoded:
        data = self.downloader.fetch_signed(self.manifest_path(name, version), self.releases[name, version])
        try:
            return decode_as(data, kind)
        except UnsupportedRelease as error:
            raise UnsupportedRelease(f"A later fieldmodel published version {version} of {name!r}. {error}") from None

    def files_of(self, name: str, version: int) -> dict[str, Blob]:
        """A release's manifest and blobs, by their paths."""
        stored = {layout.blob_path(each.stored): each.stored for each in self.outline(name, version).encodings}
        return stored | {self.manifest_path(name, version): self.releases[name, version]}

    def index_paths(self) -> list[str]:
        """The files that lead from the timestamp to the manifests."""
        roles = (("snapshot", self.snapshot), ("targets", self.targets), (layout.CHANNELS_ROLE, self.channels_role))
        channels = (layout.target_path(t.path, t.hashes["sha256"]) for t in self.channels_role.targets.values())
        return [*(layout.metadata_path(name, role.version) for name, role in roles), *channels]


def read_catalog(
    downloader: Downloader, trusted_root: bytes | None, *, rotating_to: frozenset[str] = frozenset()
) -> Catalog:
    """With no `trusted_root`, the store is only checked against itself.

    `rotating_to` are the key ids of an unfinished rotation of ours. If its root is in the store, the rest may still
    be signed under the root before.
    """
    where = downloader.reader.location
    try:
        timestamp = downloader.fetch(layout.TIMESTAMP, layout.METADATA_LIMIT)
    except Missing:
        raise Missing(f"There is no store at {where}. Check the location, or run `fieldmodel store init`.") from None
    try:
        roots = _walk_roots(downloader, trusted_root or _fetch_role(downloader, "root", 1))
        newest = _parse(roots[-1][1], Root).signed
        found = newest.unrecognized_fields.get(layout.OURS, {}).get("format", 0)
        if found > layout.FORMAT:
            raise StoreError(f"{where} has format {found}, which this fieldmodel lacks. Upgrade it.")
        try:
            return _read_under(newest, downloader, roots, timestamp)
        except RepositoryError:
            is_our_rotation = len(roots) > 1 and rotating_to and rotating_to <= newest.keys.keys()
            if not is_our_rotation:
                raise
            catalog = _read_under(_parse(roots[-2][1], Root).signed, downloader, roots, timestamp)
            catalog.root = newest
            return catalog
    except (RepositoryError, KeyError, ValueError) as error:
        raise StoreError(
            f"The metadata in {where} does not verify ({error}). These keys may belong to another store; "
            "or a `store rotate` was cut short, and must be run again; or the store was tampered with."
        ) from None


def _fetch_role(downloader: Downloader, role: str, version: int) -> bytes:
    return downloader.fetch(layout.metadata_path(role, version), layout.METADATA_LIMIT)


def _walk_roots(downloader: Downloader, first: bytes) -> list[tuple[int, bytes]]:
    root = _parse(first, Root).signed
    roots = [(root.version, first)]
    while True:
        try:
            data = _fetch_role(downloader, "root", root.version + 1)
        except (Missing, Denied):
            return roots
        following = _parse(data, Root)
        for signer in (root, following.signed):
            signer.verify_delegate("root", following.signed_bytes, following.signatures)
        if following.signed.version != root.version + 1:
            raise RepositoryError("a root is out of order")
        root = following.signed
        roots.append((root.version, data))


def _read_under(root: Root, downloader: Downloader, roots: list[tuple[int, bytes]], timestamp_bytes: bytes) -> Catalog:
    def role(name: str, kind: type[_Role], delegator: Root | Targets, version: int | None) -> _Role:
        data = _fetch_role(downloader, name, version) if version else timestamp_bytes
        metadata = _parse(data, kind)
        delegator.verify_delegate(name, metadata.signed_bytes, metadata.signatures)
        if version not in (None, metadata.signed.version):
            raise RepositoryError(f"{name} has the wrong version")
        return metadata.signed

    timestamp = role("timestamp", Timestamp, root, None)
    snapshot = role("snapshot", Snapshot, root, timestamp.snapshot_meta.version)
    targets = role("targets", Targets, root, snapshot.meta["targets.json"].version)
    channels_role = role(layout.CHANNELS_ROLE, Targets, targets, snapshot.meta[f"{layout.CHANNELS_ROLE}.json"].version)
    releases = {key: blob_of(t) for path, t in targets.targets.items() if (key := layout.parse_release_target(path))}
    catalog = Catalog(
        downloader, roots, root, timestamp, timestamp_bytes, snapshot, targets, channels_role, releases, {}
    )
    for path, target in channels_role.targets.items():
        if name := layout.parse_channel_target(path):
            data = downloader.fetch_signed(layout.target_path(path, target.hashes["sha256"]), blob_of(target))
            try:
                catalog.channels[name] = decode_channel(data)
                catalog.written[name] = data
            except ContractError as error:
                catalog.unread[name] = str(error)
    return catalog


def blob_of(target: TargetFile) -> Blob:
    return Blob(target.hashes["sha256"], target.length)


def _parse(data: bytes, kind: type[_Role]) -> Metadata[_Role]:
    metadata: Metadata[Any] = Metadata.from_bytes(data)
    if not isinstance(metadata.signed, kind):
        raise RepositoryError(f"expected {kind.type} metadata")
    return metadata
