"""The state folder: one daemon's, and no larger than what its records need.

    state.json    the records, with a second copy     builds/     one folder for each build
    releases/     manifests, by hash                  work/       builds that are being made
    blobs/        releases' files, by hash            scratch/    workers' temporary files
    partial/      downloads that can be resumed       captures/   unsent captures, and what was captured
    trust.json    verified TUF metadata, and a copy   identity.json  the key that signs reports, and a copy
    feedback/     for each model, the scores of its predictions and a shadow trial's answers

The records say what is needed, and `collect` deletes the rest. So nothing has to be undone after a failure or a power
cut: whatever no record names is swept away later. For the same reason the folder must not be shared with anything else.

Only the daemon's user may read what is in it. The folder itself keeps its mode, since it may hold the callers' socket.
"""

import secrets
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from agent.errors import DeviceFault, FieldmodelError
from agent.host import conventions, files, users
from agent.settings.paths import SERVICE_USER
from agent.state.store import StateStore
from model_contracts.errors import ContractError
from model_contracts.release import Blob, Manifest, decode_manifest

_FOLDERS = ("blobs", "partial", "releases", "builds", "work", "scratch")
# Shows that the folder is ours before any state has been saved in it.
_MARKER = "fieldmodel.lock"


class StateFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.blobs = root / "blobs"
        self.partial = root / "partial"
        self.releases = root / "releases"
        self.builds = root / "builds"
        self.work = root / "work"
        self.scratch = root / "scratch"
        try:
            self._claim()
        except OSError as error:
            raise FieldmodelError(f"Cannot use {root} for state: {error.strerror}. Choose another --state.") from None
        # The folders of builds that a lease holds, or a version that is stopping, once for each.
        self.held: list[str] = []
        self.state_store = StateStore(root / "state.json")
        # Releases whose prebuilt exports failed here, and which are to be built instead.
        self.unfit_prebuilt: set[str] = set()
        for folder in (self.work, self.scratch):
            _sweep(folder, ())
        for leftover in root.glob(files.TEMPORARY_PREFIX + "*"):
            remove(leftover)

    def _claim(self) -> None:
        root = self.root
        if users.is_root() and users.owns(SERVICE_USER, root):
            raise FieldmodelError(
                f"{root} is the service's, which could not use what root wrote there. "
                f"Run `{conventions.START}`, or choose another --state."
            )
        files.make_folder(root)
        # The folder itself is locked, since a lock file could be deleted.
        try:
            self._lock = files.lock_folder(root)
        except BlockingIOError:
            raise FieldmodelError(f"Another daemon is using {root}. Stop it, or choose another --state.") from None
        # We delete what we do not know from these folders, so they must be ours.
        if not any(root.glob(_MARKER)) and not any(root.glob("state*.json")):
            for name in _FOLDERS:
                if any((root / name).glob("*")):
                    raise FieldmodelError(f"{root} holds someone else's {name}/. Give --state a folder of its own.")
            # A folder that holds other things too is not ours to close.
            if not any(root.iterdir()):
                with suppress(OSError):
                    files.protect_folder(root)
            (root / _MARKER).touch(0o600)
        self.make_folders()
        for document in root.glob("*.json"):
            if document.name.startswith(("state.", "trust.")):
                with suppress(OSError):
                    files.make_private(document)

    def make_folders(self) -> None:
        for name in _FOLDERS:
            with suppress(OSError):
                files.make_folder(self.root / name)
                files.make_private(self.root / name)

    def require_room(self, blobs: Iterable[Blob], build_size: int) -> None:
        """Refuse a release that cannot fit, before it fills a disk that other programs need."""
        needed = build_size + sum(blob.size for blob in blobs if not (self.blobs / blob.sha256).exists())
        free = shutil.disk_usage(self.root).free
        if needed > free:
            raise DeviceFault(f"No space left for it in {self.root}: it needs {needed} bytes, and {free} are free.")

    def fresh_work(self) -> Path:
        return self.work / secrets.token_hex(6)

    def manifest_path(self, release: str) -> Path:
        return self.releases / f"{release}.json"

    def manifest(self, release: str) -> Manifest | None:
        try:
            return decode_manifest(files.patiently(self.manifest_path(release).read_bytes))
        except (OSError, ContractError):
            return None

    def damaged_blobs(self, manifest: Manifest) -> list[Blob]:
        def is_damaged(blob: Blob) -> bool:
            try:
                return files.file_digest(self.blobs / blob.sha256) != blob.sha256
            except OSError as error:
                # A device holds only the blobs that its engine needs.
                return not isinstance(error, FileNotFoundError)

        return list(filter(is_damaged, manifest.blobs()))

    def collect(self, wanted: Iterable[str]) -> None:
        """Delete all that neither a kept version nor a `wanted` release needs. No install may be under way."""
        kept = [installed for record in self.state_store.records.values() for installed in record.on_disk()]
        _sweep(self.builds, {*self.held, *(installed.folder for installed in kept)})
        _sweep(self.work, ())
        releases = {*wanted, *(installed.offer.id for installed in kept)}
        manifests = [manifest for manifest in map(self.manifest, releases) if manifest]
        _sweep(self.blobs, {blob.sha256 for manifest in manifests for blob in manifest.blobs()})
        _sweep(self.partial, releases | {e.stored.sha256 for manifest in manifests for e in manifest.encodings})
        _sweep(self.releases, {self.manifest_path(release).name for release in releases})


def _sweep(folder: Path, keep: Collection[str]) -> None:
    for path in list(folder.glob("*")):
        if path.name not in keep:
            remove(path)


def remove(path: Path) -> None:
    """What cannot be deleted now is left for the next sweep."""
    if path.is_dir() and not files.is_link(path):
        files.remove_tree(path)
    else:
        with suppress(OSError):
            files.delete(path)
