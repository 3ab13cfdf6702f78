"""What a publisher last signed, kept outside the store, so that it notices when the store has gone backwards.

A store that is restored from a backup verifies like any other. Signed again, it would offer releases that have been
withdrawn since, and give version numbers a second time. Devices would follow, since the signature is new.

The key folder has one file for each store and location. The files must be read before the store is: another publisher
with the same folder may sign at any moment, and the store would then seem to be behind.
"""

import logging
import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from agent.errors import FieldmodelError, StoreError
from agent.fleet.accepted import AcceptedDevices, decode_accepted
from agent.host import files
from agent.publisher.catalog import CHANGES_KEPT, Catalog, ReleaseKey
from agent.settings import paths
from model_contracts.channel import Entry, Ref
from model_contracts.release import digest

log = logging.getLogger(__name__)


class LastSigned(msgspec.Struct, frozen=True):
    lineage: str
    location: str
    # The timestamp's version.
    version: int
    # The highest number that each model has been given.
    numbers: dict[str, int]
    # By channel, and then by model.
    entries: dict[str, dict[str, Entry]]
    # The ids of the latest changes, oldest first.
    changes: list[str]
    # The file of accepted devices.
    accepted: bytes

    def is_ahead_of(self, catalog: Catalog) -> bool:
        """The numbers and the changes tell even if a publisher who did not notice has signed the store since."""
        lacks_numbers = any(catalog.next_version(name) <= number for name, number in self.numbers.items())
        return lacks_numbers or self._lacks_last_change(catalog) or catalog.timestamp.version < self.version

    def _lacks_last_change(self, catalog: Catalog) -> bool:
        if not self.changes or self.changes[-1] in catalog.changes:
            return False
        # Later changes may have pushed ours off the list, but not without pushing off all that came before it.
        return len(catalog.changes) < CHANGES_KEPT or not set(self.changes).isdisjoint(catalog.changes)


class PublisherMemory:
    def __init__(self, keys: Path) -> None:
        self._folder = keys / "signed"
        if not os.access(keys, os.W_OK):
            # As when the keys are a mounted secret.
            self._folder = paths.user_state() / "signed" / digest(os.fsencode(keys.resolve()))[:16]

    def read(self) -> list[LastSigned]:
        found = []
        for path in self._folder.glob("*.json"):
            try:
                signed = msgspec.json.decode(path.read_bytes(), type=LastSigned)
            except (OSError, msgspec.DecodeError) as error:
                raise FieldmodelError(
                    f"Cannot read {path}, which says what was last signed: {error}. Restore it, or delete it if the "
                    "store has not been restored from a backup."
                ) from None
            found.append(signed)
        return found

    def note(self, catalog: Catalog) -> None:
        """Call this once `catalog` is what the store shows. The change is made by then, so a failure only warns."""
        names = {*(name for name, _ in catalog.releases), *catalog.dropped}
        location = _location(catalog)
        try:
            files.make_folder(self._folder)
            with (self._folder / "lock").open("ab") as lock:
                files.lock(lock)
                before = last_signed(self.read(), catalog)
                if before and before.location == location and before.version >= catalog.timestamp.version:
                    return
                signed = LastSigned(
                    catalog.lineage,
                    location,
                    catalog.timestamp.version,
                    {name: catalog.next_version(name) - 1 for name in sorted(names)},
                    {name: channel.models for name, channel in catalog.channels.items()},
                    catalog.changes,
                    catalog.accepted_file(before.accepted if before else b""),
                )
                name = digest(f"{signed.lineage} {location}".encode())[:16]
                files.write(self._folder / f"{name}.json", msgspec.json.encode(signed))
        except (OSError, StoreError) as error:
            log.warning(
                "Cannot note the change in %s, so this machine may not notice if the store is restored. %s",
                self._folder,
                error,
            )


def last_signed(remembered: list[LastSigned], catalog: Catalog) -> LastSigned | None:
    """A copy at a new location must be up to date when it is first signed. From then on it goes its own way."""
    copies = [signed for signed in remembered if signed.lineage == catalog.lineage]
    return max(copies, key=lambda signed: (signed.location == _location(catalog), signed.version), default=None)


def refuse_if_behind(remembered: list[LastSigned], catalog: Catalog, keys: Path) -> None:
    signed = last_signed(remembered, catalog)
    if signed and signed.is_ahead_of(catalog):
        raise FieldmodelError(
            f"{catalog.downloader.reader.location} is older than what was last signed with {keys}, as after a restore "
            "from a backup. Nothing was done, since that could bring back withdrawn releases and give version "
            "numbers twice. Use a later copy, or run `fieldmodel store recover`, with the key folder that "
            "changed the store last if there are several."
        )


def _location(catalog: Catalog) -> str:
    """Hashed, since a key folder may be handed on, and a path need not be text."""
    return digest(os.fsencode(catalog.downloader.reader.location.rstrip("/")))


def recover(catalog: Catalog, signed: LastSigned) -> list[ReleaseKey]:
    """Bring `catalog` back to what was last signed. Returns the releases that a channel offered, and that are lost."""
    for name, number in signed.numbers.items():
        catalog.reserve_numbers(name, number)
    catalog.timestamp.version = max(catalog.timestamp.version, signed.version)
    # So that other publishers see that what they signed before is accounted for.
    catalog.add_changes(signed.changes)
    lost = set()
    for channel, entries in signed.entries.items():
        for name, entry in entries.items():
            lost |= {(name, ref.version) for ref in entry.releases() if not _has(catalog, name, ref)}
            restored = _restored(catalog, name, entry, catalog.entry(channel, name), signed.numbers.get(name, 0))
            catalog.set_entry(channel, name, restored)
    return sorted(lost)


def recovered_devices(catalog: Catalog, signed: LastSigned) -> AcceptedDevices:
    """The devices that were accepted. Call this before `recover`."""
    remembered = decode_accepted(signed.accepted)
    if not catalog.changes or catalog.changes[-1] in signed.changes:
        return remembered
    # Someone may have changed the store since the restore. Which list is later cannot be told, so revocations win.
    return replace(remembered, keys=dict(sorted(remembered.keys.items() & catalog.accepted().keys.items())))


def _has(catalog: Catalog, name: str, ref: Ref) -> bool:
    blob = catalog.releases.get((name, ref.version))
    return blob is not None and blob.sha256 == ref.manifest


def _restored(catalog: Catalog, name: str, last: Entry, in_store: Entry, highest: int) -> Entry:
    """`last`, less what is lost. What others have published or withdrawn since the restore stands."""
    withdrawn = {*last.withdrawn, *in_store.withdrawn}

    def usable(entry: Entry) -> list[Ref]:
        stable = replace(entry, candidate=None).releases()
        return [ref for ref in stable if _has(catalog, name, ref) and ref.version not in withdrawn]

    kept = usable(last)
    if last.stable and not kept:
        kept = usable(in_store)
    kept = list(dict.fromkeys([*(ref for ref in usable(in_store) if ref.version > highest), *kept]))
    is_newer = in_store.candidate is not None and in_store.candidate.release.version > highest
    candidate = in_store.candidate if is_newer else last.candidate
    if candidate and (candidate.release.version in withdrawn or not _has(catalog, name, candidate.release)):
        candidate = None
    stable = kept[0] if kept else None
    return Entry(candidate, stable, tuple(kept[1:]), tuple(sorted(withdrawn)), None if kept else last.delete_after)
