"""Starts a builder or worker, and knows how it ended."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from agent.host import gpu, usage
from agent.host.sandbox import Sandbox
from agent.host.threads import in_thread

log = logging.getLogger(__name__)

# A child gets nothing else, so no credential can reach a model's code.
_INHERITED = ("PATH", "LANG", "TZ", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")
_FIXED = {
    "PYTHONUTF8": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    # numpy's pool would only hold threads and memory: the engines bring their own.
    "OPENBLAS_NUM_THREADS": "1",
}
_TAIL_BYTES = 2000


def own_command() -> list[str]:
    """How to run `fieldmodel` again."""
    return [sys.executable] if getattr(sys, "frozen", False) else [sys.executable, "-P", "-m", "agent"]


class Child:
    """A process group, and a socket to its leader."""

    def __init__(self, subcommand: str, orders: msgspec.Struct, sandbox: Sandbox) -> None:
        self.channel, theirs = socket.socketpair()
        self._tail = b""
        self._oom_kills = usage.oom_kills()
        scratch = Path(sandbox.writable, "tmp")
        if not scratch.is_dir():
            scratch = scratch.parent
        arguments = [str(theirs.fileno()), *(msgspec.json.encode(part).decode() for part in (sandbox, orders))]
        with theirs:
            self._process = subprocess.Popen(
                [*own_command(), subcommand, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                cwd=scratch,
                env=_environment(scratch, sandbox),
                process_group=0,
            )
        self.pid = self._process.pid
        assert self._process.stdout is not None
        self._output = self._process.stdout.fileno()
        os.set_blocking(self._output, False)
        asyncio.get_running_loop().add_reader(self._output, self._read_output)
        self.ended = asyncio.create_task(self._reap())

    def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    async def stop(self) -> None:
        self.kill()
        await asyncio.shield(self.ended)

    @property
    def killed_from_outside(self) -> bool:
        return self._process.returncode in (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)

    @property
    def ran_out_of_memory(self) -> bool:
        killed = self._process.returncode == -signal.SIGKILL and usage.oom_kills() > self._oom_kills
        return killed or b"std::bad_alloc" in self._tail

    def epitaph(self) -> str:
        """How it ended, to follow "The worker"."""
        code = self._process.returncode
        if self.ran_out_of_memory:
            return "ran out of memory"
        if self.killed_from_outside:
            return f"was killed (signal {-code})"
        how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        lines = self._tail.decode(errors="replace").strip().splitlines()
        return f"{how}, after printing: {lines[-1][:300]}" if lines else how

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            if not (data := os.read(self._output, 65536)):
                asyncio.get_running_loop().remove_reader(self._output)
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            if log.isEnabledFor(logging.DEBUG):
                for line in data.decode(errors="replace").splitlines():
                    log.debug("[%d] %s", self.pid, line)

    async def _reap(self) -> None:
        try:
            # Not reaped yet, so the group's id cannot have gone to another process when we kill what is left of it.
            await in_thread(os.waitid, os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        finally:
            self.kill()
            self._read_output()
            asyncio.get_running_loop().remove_reader(self._output)
            self._process.__exit__(None, None, None)


def _environment(scratch: Path, sandbox: Sandbox) -> dict[str, str]:
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    environment |= gpu.environment() if sandbox.gpu else {}
    # A new HOME must not hide packages that were installed with --user.
    environment.setdefault("PYTHONUSERBASE", os.path.expanduser("~/.local"))  # noqa: PTH111
    noise = "0" if log.isEnabledFor(logging.DEBUG) else "3"
    return environment | _FIXED | {"HOME": str(scratch), "TMPDIR": str(scratch), "TF_CPP_MIN_LOG_LEVEL": noise}
