"""Verifies a store with TUF, from the device's root file onward. A device acts only on the `TrustedView` from here.

python-tuf checks the chain from the root through the timestamp and the snapshot to the two lists of files. The
publishing key signs the list of releases. The rollout key signs the channels, which only point at releases. This
module adds three rules to TUF's own:

- A channel may name only releases that the publishing key has signed. A stolen rollout key can then move devices
  between the team's own releases, but cannot bring in code.
- A view is never older than the `floors`, the newest versions that the device has acted on: one for each root file
  that it was given, and one for each set of keys that signed a timestamp. The caller keeps them apart from TUF's files,
  so neither losing those nor getting a new root file lets an old copy of the store turn a device back.
- A refresh gives a whole view or none. But a new root that was verified on the way is kept even if the rest fails,
  and the view from before it is no longer taken to be current, since that root may have revoked its keys.

Most polls find nothing new. They cost two small requests, write nothing, and do not run TUF.
"""

import json
import tempfile
import time
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from agent.errors import StoreError, UsageError
from agent.host.files import memory_folder
from agent.store import layout
from agent.store.backend import Denied, Missing
from agent.store.chain import ChainJob, ChainVerifier, replayed, verify_chain
from agent.store.transfer import Downloader
from model_contracts.channel import Channel, decode_channel
from model_contracts.errors import ContractError, suggest
from model_contracts.release import Blob, digest
from model_contracts.text import decode_text

_TIMESTAMP_LIMIT = 1 << 14
_QUIET_DAYS = 30
_ROLES = ("root", "timestamp", "snapshot", "targets", layout.CHANNELS_ROLE)

# Root and timestamp versions, by the hash of a root file or by `TrustedView.signers`.
Floors = Mapping[str, tuple[int, int]]


class TrustedView(msgspec.Struct, frozen=True):
    """The outcome of one whole refresh."""

    channel_name: str
    channel: Channel
    # Every signed release, by its target's name.
    releases: dict[str, Blob]
    # Of the root and the timestamp.
    versions: tuple[int, int]
    # The hash of the timestamp file.
    timestamp: str
    expires: float
    # By the publisher's clock.
    signed_at: float = 0
    other_channels: tuple[str, ...] = ()
    # The CHANNEL/MODEL that the publishing key allows a channel to have deleted.
    deletable: tuple[str, ...] = ()
    # A hash of the keys that may sign the timestamp.
    signers: str = ""


class TrustState(msgspec.Struct, frozen=True):
    """What a device keeps on disk between polls."""

    # The hash of the root file from which all this was verified.
    anchor: str
    # TUF's own files. It verifies them again each time that it loads them.
    files: dict[str, str] = {}
    view: TrustedView | None = None


def read_root(path: Path) -> bytes:
    try:
        text = decode_text(path.read_bytes(), str(path))
        if json.loads(text)["signed"]["_type"] == "root":
            return text.encode()
    except OSError as error:
        fix = "Put a readable copy there of the root.json that `fieldmodel store init` wrote beside the keys."
        raise UsageError(f"Cannot read the root file {path}: {error.strerror}. {fix}") from None
    except (ContractError, ValueError, LookupError, TypeError):
        pass
    raise UsageError(f"{path} is not a root file. Use the root.json that `fieldmodel store init` wrote.")


class Verifier:
    def __init__(self, root: bytes, channel: str, saved: TrustState | None) -> None:
        self._root = root
        self._channel = channel
        self.trust = saved if saved and saved.anchor == digest(root) else TrustState(digest(root))

    @property
    def view(self) -> TrustedView | None:
        """The last one that was verified, unless the device has changed its channel since."""
        view = self.trust.view
        return view if view and view.channel_name == self._channel else None

    def refresh(self, downloader: Downloader, floors: Floors, verify: ChainVerifier = verify_chain) -> TrustedView:
        """Raises StoreError. Even then `trust` may have moved on, as it must when a key has been revoked."""
        cache = _FetchCache(downloader)
        view = self.view
        if view and self._is_current(view, cache, floors):
            return view
        # In memory where there is such a place: TUF writes on every refresh, and flash wears out.
        with tempfile.TemporaryDirectory(dir=memory_folder()) as scratch:
            folder = Path(scratch)
            (folder / "root_history").mkdir()
            for name, text in self.trust.files.items():
                (folder / name).write_bytes(text.encode())
            try:
                view = self._verify(folder, cache, verify)
            finally:
                # TUF makes root.json a link into root_history, of whichever kind the system allows.
                kept = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.json")}
                texts = {name: path.read_bytes().decode() for name, path in kept.items() if name != "root.json"}
                self.trust = replace(self.trust, files=texts)
        if self._is_below(view, floors):
            raise replayed(downloader.reader.location)
        self.trust = replace(self.trust, view=view)
        return view

    def floors_of(self, view: TrustedView) -> Floors:
        return dict.fromkeys((self.trust.anchor, view.signers), view.versions)

    def _is_below(self, view: TrustedView, floors: Floors) -> bool:
        # New keys may start again from a lower version, which is how a thief's leap is undone. The same keys may not.
        _, timestamp = view.versions
        _, newest_of_signers = floors.get(view.signers, (0, 0))
        return timestamp < newest_of_signers or view.versions < floors.get(self.trust.anchor, (0, 0))

    def _is_current(self, view: TrustedView, cache: "_FetchCache", floors: Floors) -> bool:
        """Whether the store still has the root and the timestamp that `view` was verified from."""
        if cache.exists(layout.metadata_path("root", view.versions[0] + 1)):
            return False
        same = digest(cache.get(layout.TIMESTAMP, _TIMESTAMP_LIMIT)) == view.timestamp
        # A root that we took in a refresh which then failed may have revoked the keys behind this view.
        revoked = f"root_history/{view.versions[0] + 1}.root.json" in self.trust.files
        is_usable = view.signers != "" and time.time() < view.expires and not self._is_below(view, floors)
        return same and not revoked and is_usable

    def _verify(self, folder: Path, cache: "_FetchCache", verify: ChainVerifier) -> TrustedView:
        target = layout.channel_target(self._channel)
        job = ChainJob(str(folder), self._root, target, cache.downloader.reader.location, time.time())
        root_version, blob = verify(job, cache.get)
        names = {role: f"{role}.json" for role in _ROLES}
        names["root"] = f"root_history/{root_version}.root.json"
        signed = {role: json.loads((folder / name).read_bytes())["signed"] for role, name in names.items()}
        try:
            found = signed["root"].get(layout.OURS, {}).get("format", 0)
            if found > layout.FORMAT:
                raise ContractError(f"The store has format {found}, which this agent lacks. Upgrade fieldmodel.")
            channel = Channel()
            if blob:
                channel = decode_channel(cache.downloader.fetch_signed(layout.target_path(target, blob.sha256), blob))
        except ContractError as error:
            raise StoreError(str(error)) from None
        return _trusted_view(self._channel, channel, signed, digest((folder / "timestamp.json").read_bytes()))


def _trusted_view(name: str, channel: Channel, signed: dict[str, Any], timestamp: str) -> TrustedView:
    # Only the publishing key signs this list, so a channel cannot bring in code of its own.
    releases = {path: Blob(t["hashes"]["sha256"], t["length"]) for path, t in signed["targets"]["targets"].items()}
    for model, entry in channel.models.items():
        for ref in entry.releases():
            blob = releases.get(layout.release_target(model, ref.version))
            if blob is None or blob.sha256 != ref.manifest:
                raise StoreError(
                    f"The channel names version {ref.version} of {model!r}, which the publishing key has not signed. "
                    "It was not used. If nobody meant this, the rollout key is stolen: run `fieldmodel store rotate`."
                )
    channels = filter(None, map(layout.parse_channel_target, signed[layout.CHANNELS_ROLE]["targets"]))
    return TrustedView(
        channel_name=name,
        channel=channel,
        releases=releases,
        versions=(signed["root"]["version"], signed["timestamp"]["version"]),
        timestamp=timestamp,
        signers=digest(" ".join(sorted(signed["root"]["roles"]["timestamp"]["keyids"])).encode()),
        expires=min(datetime.fromisoformat(role["expires"]).timestamp() for role in signed.values()),
        signed_at=signed["timestamp"].get(layout.OURS, {}).get("signed_at", 0),
        other_channels=tuple(other for other in channels if other != name),
        deletable=tuple(signed["targets"].get(layout.OURS, {}).get("deletable", ())),
    )


def absent_channel(view: TrustedView) -> str | None:
    """A message if the device follows a channel that the store lacks, which is likely to be a typing error."""
    if view.channel.models or not view.other_channels:
        return None
    return f"The store has no channel {view.channel_name!r}. {suggest(view.channel_name, view.other_channels)}"


def long_unchanged(view: TrustedView) -> str | None:
    """A device cannot tell a quiet team from a cache or a network that keeps news from it, but an operator can."""
    days = (time.time() - view.signed_at) // 86400
    if not view.signed_at or days < _QUIET_DAYS:
        return None
    return (
        f"The newest signature that this device has seen is {days:.0f} days old. If the store has changed since, "
        "something keeps that from this device. If not, `fieldmodel store refresh` ends this warning."
    )


class _FetchCache:
    """Asks for each file once in a refresh."""

    def __init__(self, downloader: Downloader) -> None:
        self.downloader = downloader
        self._seen: dict[str, bytes | StoreError] = {}

    def get(self, path: str, limit: int) -> bytes:
        if path not in self._seen:
            try:
                self._seen[path] = self.downloader.fetch(path, limit)
            except Missing as error:
                hint = " Check that this is the store's location." if path == layout.TIMESTAMP else ""
                self._seen[path] = Missing(f"{error}{hint}")
            except Denied as error:
                self._seen[path] = error
        found = self._seen[path]
        if isinstance(found, StoreError):
            raise found
        return found

    def exists(self, path: str) -> bool:
        try:
            return bool(self.get(path, layout.METADATA_LIMIT))
        except (Missing, Denied):
            return False
