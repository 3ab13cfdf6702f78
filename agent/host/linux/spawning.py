"""Starts a child in a process group of its own, and forks."""

from __future__ import annotations

import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from io import BufferedWriter
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from agent.host.sandbox_spec import Sandbox

assert sys.platform == "linux"

Process = subprocess.Popen[bytes]
Spawned = tuple[Process, socket.socket]

_INHERITED = ("PATH", "LANG", "TZ", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")
_early: list[Spawned] = []


def inherited_variables() -> dict[str, str]:
    variables = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    # A new HOME must not hide packages that were installed with --user.
    variables.setdefault("PYTHONUSERBASE", os.path.expanduser("~/.local"))  # noqa: PTH111
    return variables


def spawn(command: list[str], folder: str, variables: dict[str, str], sandbox: Sandbox) -> Spawned:
    """The child confines itself."""
    return _start(command, [], folder, variables)


def start_early_worker(command: list[str], variables: dict[str, str]) -> None:
    with suppress(OSError):
        _early.append(_start(command, ["--early"], "/", variables))


def take_early_worker() -> Spawned | None:
    if _early and _early[0][0].poll() is None:
        return _early.pop()
    return None


def stop_early_worker() -> None:
    while _early:
        process, channel = _early.pop()
        with process, channel:
            process.kill()


def _start(command: list[str], options: list[str], folder: str, variables: dict[str, str]) -> Spawned:
    channel, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [*command, str(theirs.fileno()), *options],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[theirs.fileno()],
            cwd=folder,
            env=variables,
            process_group=0,
        )
    return process, channel


class Fork:
    """A copy of this process, which does `work` and ends. It inherits no thread."""

    def __init__(self, work: Callable[[BufferedWriter], None]) -> None:
        """What `work` writes can be read from `output`."""
        reader, writer = os.pipe()
        _flush()
        self.pid = os.fork()
        if not self.pid:
            try:
                os.close(reader)
                with os.fdopen(writer, "wb") as pipe:
                    work(pipe)
                _flush()
            finally:
                os._exit(0)
        os.close(writer)
        self.output = os.fdopen(reader, "rb")

    def read(self, seconds: float) -> bytes | None:
        """What it has written, which is empty once it has ended. None if nothing comes in that time."""
        if not select.select([self.output], [], [], seconds)[0]:
            return None
        return os.read(self.output.fileno(), 2**20)

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> str | None:
        """How it ended. None if it was killed, which is not its own doing."""
        self.output.close()
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        if code == -signal.SIGKILL:
            return None
        return str(signal.strsignal(-code)) if code < 0 else f"exit status {code}"


def be_fork() -> NoReturn:
    sys.exit("Linux forks without this subcommand.")


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
