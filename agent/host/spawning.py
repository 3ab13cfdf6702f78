"""Starts `fieldmodel` again as a child. It imports little, so that the first worker can have a head start."""

import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from io import BufferedWriter

# A child gets nothing else, so no credential can reach a model's code.
_INHERITED = ("PATH", "LANG", "TZ", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")
_FIXED = {
    "PYTHONUTF8": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    # numpy's pool would only hold threads and memory: the engines bring their own.
    "OPENBLAS_NUM_THREADS": "1",
    # TensorFlow turns oneDNN on by itself on some processors. Its kernels drop NaN, answer inputs that are smaller than
    # a window, and take max(2x, x) for a leaky ReLU, so a model would mean something else there.
    "TF_ENABLE_ONEDNN_OPTS": "0",
}

Spawned = tuple[subprocess.Popen[bytes], socket.socket]
_early: list[Spawned] = []


def own_command() -> list[str]:
    """How to run `fieldmodel` again."""
    return [sys.executable] if getattr(sys, "frozen", False) else [sys.executable, "-P", "-m", "agent"]


def spawn(subcommand: str, arguments: list[str], folder: str, variables: dict[str, str]) -> Spawned:
    """In a process group of its own. Its first argument is the descriptor of a socket to us."""
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    # A new HOME must not hide packages that were installed with --user.
    environment.setdefault("PYTHONUSERBASE", os.path.expanduser("~/.local"))  # noqa: PTH111
    channel, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [*own_command(), subcommand, str(theirs.fileno()), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[theirs.fileno()],
            cwd=folder,
            env=environment | variables | _FIXED,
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


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def start_early_worker() -> None:
    """It loads its code while the supervisor loads its own, and then waits for its setup on the socket."""
    with suppress(OSError):
        _early.append(spawn("_worker", ["--early"], "/", {}))


def take_early_worker() -> Spawned | None:
    if _early and _early[0][0].poll() is None:
        return _early.pop()
    return None


def stop_early_worker() -> None:
    while _early:
        process, channel = _early.pop()
        with process, channel:
            process.kill()
