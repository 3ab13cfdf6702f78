"""What all servers share: a process tree to start, weigh and stop."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.routes import Route


class BenchError(Exception):
    """The run cannot go on, and the message says why."""


def run_command(main: Callable[[], None]) -> None:
    """SIGTERM unwinds as Ctrl-C does, so that servers are stopped on the way out."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except BenchError as error:
        sys.exit(f"\n{error}")
    except KeyboardInterrupt:
        sys.exit(130)


def environment(**extra: str) -> dict[str, str]:
    """Without the settings that would make one server differ from a fresh installation."""
    unwanted = ("FIELDMODEL_", "MLSERVER_", "OTEL_", "OMP_", "TF_", "PYTHONDONTWRITEBYTECODE")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(unwanted) and not k.lower().endswith("_proxy")}
    return kept | {"ORT_DISABLE_TELEMETRY": "1"} | extra


def free_ports(count: int) -> list[int]:
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


class Server:
    """Serves one model. Subclasses fill in `command`, `env` and `addresses`."""

    def __init__(self, name: str, model: str, folder: Path) -> None:
        self.name, self.model, self.folder = name, model, folder
        self.command: list[object] = []
        self.env = environment()
        # In words, if it can run in several ways.
        self.tuning = ""
        # By protocol. The first is the one that is watched while the server starts.
        self.addresses: dict[str, str] = {}
        self._process: subprocess.Popen[bytes] | None = None
        folder.mkdir(parents=True)

    @property
    def routes(self) -> list[Route]:
        return [Route(self.name, protocol, self.model, address) for protocol, address in self.addresses.items()]

    def start(self) -> float:
        """Returns at once, with the monotonic time just before the exec."""
        with (self.folder / "log").open("a") as log:
            began = time.monotonic()
            # As a service has. Linux shares the cores out among sessions first, and only then among their processes.
            self._process = subprocess.Popen(
                list(map(str, self.command)),
                cwd=self.folder,
                env=self.env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return began

    def require_alive(self) -> None:
        if self._process.poll() is not None:
            log = (self.folder / "log").read_text(errors="replace")
            raise BenchError(f"{self.name} exited with status {self._process.returncode}:\n{log[-3000:]}")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is None or process.poll() is not None:
            return
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _family(self) -> list[psutil.Process]:
        self.require_alive()
        first = psutil.Process(self._process.pid)
        return [first, *first.children(recursive=True)]

    def memory(self) -> dict[str, object]:
        """PSS in bytes, summed over its processes."""
        each = []
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                each.append(process.memory_full_info())
        return {"pss": sum(m.pss for m in each), "each_pss": [m.pss for m in each]}

    def cpu_seconds(self) -> float:
        """Of its processes, and of those that they have outlived."""
        total = 0.0
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
        return total
