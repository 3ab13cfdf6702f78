"""The room on a disk, and how much of it a child's files take."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agent.host import files

if sys.platform == "win32":
    from agent.host.windows import disk as _system
else:
    from agent.host.linux import disk as _system


class Room(NamedTuple):
    """A disk can run out of either."""

    bytes: int
    files: int


def free_room(folder: Path) -> Room:
    """Raises OSError."""
    return Room(*_system.free_room(folder))


def room_taken(folder: Path, child: int | None = None) -> Room:
    """With the files in it that `child` and its descendants keep open but have deleted, as temporary files are."""
    sizes = _system.deleted_files(folder, child) if child else []
    folders = [folder]
    while folders:
        # The child may delete anything meanwhile.
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with suppress(OSError):
                    # On Windows the size in a listing lags while the file is open.
                    sizes.append(_system.size_on_disk(os.lstat(entry)))
                    if entry.is_dir() and not files.is_link(Path(entry)):
                        folders.append(Path(entry))
    return Room(sum(sizes), len(sizes))
