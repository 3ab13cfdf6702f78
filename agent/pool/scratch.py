"""The folders that a worker may write in, and the watch that keeps it from filling the disk through them.

A worker runs the model's hooks, and a graph can write files too. It has a scratch folder of its own, so that what is
there is known to be its own, and goes when it does. An engine that compiles also has its build's cache.

A full disk must not stop serving, so a lack of room alone never ends a worker. It is ended only if its files are
growing, and have taken three quarters of the room that there would be without them. They are measured only when the
free room has fallen by an eighth, so a quiet disk costs one system call at each look.
"""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from agent.host import disk, files
from agent.host.children import Child
from agent.host.disk import Room
from agent.host.threads import in_thread

_LOOK_SECONDS = 0.5
_FALL = 1 / 8
_TIMES_THE_REST = 3
# Of a fall in free room, it must have caused this share. Other workers may be writing too.
_OWN_SHARE = 0.1
# A worker may always have this much.
_ALLOWED = Room(4 << 20, 1000)


def new_folder(scratch: Path) -> Path:
    """It is made when the child is started, if the disk allows."""
    with suppress(OSError):
        scratch.mkdir(0o700, exist_ok=True)
    return scratch / secrets.token_hex(4)


class FolderWatch:
    def __init__(self, folder: Path, pid: int) -> None:
        self._folder = folder
        self._pid = pid
        self._taken = disk.room_taken(folder)
        # The most that there has been since `_taken` was measured.
        self._most_free = Room(0, 0)
        self._look()

    async def is_being_filled(self) -> bool:
        free = self._look()
        most_free = self._most_free
        if all(now >= (1 - _FALL) * most for now, most in zip(free, most_free, strict=True)):
            return False
        before = self._taken
        self._taken = await in_thread(disk.room_taken, self._folder, self._pid)
        self._most_free = free
        return any(map(_is_filling, before, self._taken, most_free, free, _ALLOWED))

    def _look(self) -> Room:
        try:
            free = disk.free_room(self._folder)
        except OSError:
            # The folder has gone, so nothing can be written in it.
            return self._most_free
        self._most_free = Room(*map(max, free, self._most_free))
        return free


def _is_filling(taken_before: int, taken: int, free_before: int, free: int, allowed: int) -> bool:
    is_growing = taken - taken_before > _OWN_SHARE * (free_before - free) > 0
    return is_growing and taken > max(_TIMES_THE_REST * free, allowed)


async def watch(child: Child, stop: Callable[[], None]) -> None:
    """Until the child has ended and its files are gone. `stop` must end it."""
    sandbox = child.setup.sandbox
    own = Path(sandbox.writable)
    watches = {Path(folder): FolderWatch(Path(folder), child.pid) for folder in (own, sandbox.cache) if folder}
    unwanted = {own}
    while not (await asyncio.wait([child.ended], timeout=_LOOK_SECONDS))[0]:
        for folder, each in watches.items():
            if await each.is_being_filled():
                unwanted.add(folder)
                stop()
    for folder in unwanted:
        await in_thread(files.remove_tree, folder)
