"""Starts a builder or worker, and knows how it ended."""

import asyncio
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agent.errors import DeviceFault, ReleaseFault
from agent.host import gpu, spawning
from agent.host.sandbox import ChildSetup, Sandbox
from agent.host.threads import in_thread

if sys.platform == "win32":
    from agent.host.windows import children as _system
else:
    from agent.host.linux import children as _system

log = logging.getLogger(__name__)

_TAIL_BYTES = 2000
# As GCC's library puts it, and Microsoft's.
_BAD_ALLOC = (b"std::bad_alloc", b"bad allocation")

can_leave_idle = _system.can_leave_idle


class Child:
    """A process with its descendants, and a channel to it. `agent.ipc.children` starts one and sends it `setup`."""

    def __init__(self, subcommand: str, sandbox: Sandbox) -> None:
        self._tail = b""
        scratch = _scratch(Path(sandbox.writable))
        self.setup = ChildSetup(sandbox, str(scratch.absolute()), _variables(scratch.absolute(), sandbox))
        # A GPU's libraries are found through variables that must be there at the exec.
        may_be_early = subcommand == "_worker" and not sandbox.gpu
        early = spawning.take_early_worker() if may_be_early else None
        process, self.channel = early or spawning.spawn(subcommand, self.setup.folder, self.setup.variables, sandbox)
        self.pid = process.pid
        self._group = _system.Group(process, sandbox, self._on_output)
        self.ended = asyncio.create_task(self._reap())

    def leave_idle(self) -> None:
        """Give a child that began at idle priority the normal one. Only where `can_leave_idle` says so."""
        self._group.leave_idle()

    def kill(self) -> None:
        self._group.kill()

    async def stop(self) -> None:
        self.kill()
        await asyncio.shield(self.ended)

    @property
    def killed_from_outside(self) -> bool:
        return self._group.was_killed()

    @property
    def ran_out_of_memory(self) -> bool:
        return self._group.lacked_memory() or any(words in self._tail for words in _BAD_ALLOC)

    def describe_exit(self, *, with_output: bool = True) -> str:
        """How it ended, to follow "The worker"."""
        if self.ran_out_of_memory:
            return "ran out of memory"
        how = self._group.describe_exit()
        lines = self._tail.decode(errors="replace").strip().splitlines()
        if lines and with_output and not self.killed_from_outside:
            return f"{how}, after printing: {lines[-1][:300]}"
        return how

    def _on_output(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL_BYTES:]
        if log.isEnabledFor(logging.DEBUG):
            for line in data.decode(errors="replace").splitlines():
                log.debug("[%d] %s", self.pid, line)

    async def _reap(self) -> None:
        try:
            await in_thread(self._group.wait)
        finally:
            self._group.close()


def _scratch(writable: Path) -> Path:
    """The child's working folder. A worker needs no files, so it must start even if this is lost for good."""
    with suppress(OSError):
        writable.mkdir(0o700, exist_ok=True)
    return next(folder for folder in (writable / "tmp", writable, Path("/")) if folder.is_dir())


def _variables(scratch: Path, sandbox: Sandbox) -> dict[str, str]:
    noise = "0" if log.isEnabledFor(logging.DEBUG) else "3"
    places = dict.fromkeys(_system.SCRATCH_VARIABLES, str(scratch)) | {"TF_CPP_MIN_LOG_LEVEL": noise}
    return (gpu.environment() if sandbox.gpu else {}) | places


def _inode(suffix: str = "") -> int | None:
    with suppress(OSError):
        return os.stat(sys.executable + suffix).st_ino  # noqa: PTH116
    return None


# dpkg unpacks every file under this name first, and moves the executable last. A power cut can leave one behind.
_UNPACKED = ".dpkg-new"
_RUNNING = _inode()
_LEFT_BEHIND = _inode(_UNPACKED)


def _refuse_if_upgraded() -> None:
    if not getattr(sys, "frozen", False):
        return
    is_being_upgraded = _inode(_UNPACKED) not in (None, _LEFT_BEHIND)
    if is_being_upgraded or _inode() != _RUNNING:
        raise DeviceFault("fieldmodel's files were upgraded or removed while it ran. Start it again.") from None


@contextmanager
def unless_upgraded() -> Iterator[None]:
    """No verdict that children give within this stands, good or bad, if they may have run a mixture of two versions."""
    _refuse_if_upgraded()
    try:
        yield
    except (ReleaseFault, DeviceFault):
        _refuse_if_upgraded()
        raise
    _refuse_if_upgraded()
