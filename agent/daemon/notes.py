"""The live release's notes, for `status`."""

import functools
from pathlib import Path
from typing import Any

import msgspec

from agent.state.folder import StateFolder
from model_contracts.notes import ReleaseNotes


class _NotesOnly(msgspec.Struct):
    notes: ReleaseNotes | None = None


def of_release(state_folder: StateFolder, release: str | None) -> dict[str, Any]:
    try:
        notes = _read(state_folder.manifest_path(release)) if release else None
    except (OSError, msgspec.DecodeError):
        notes = None
    return dict(msgspec.to_builtins(notes or ReleaseNotes()))


@functools.lru_cache(maxsize=256)
def _read(manifest: Path) -> ReleaseNotes | None:
    """The file is named by its hash, so it never changes."""
    return msgspec.json.decode(manifest.read_bytes(), type=_NotesOnly).notes
