"""Makes the servers and callers of one measure, and ends them all afterwards."""

import argparse
import itertools
import os
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks.callers import Caller
from benchmarks.daemon import Daemon
from benchmarks.models import reference
from benchmarks.rivals.servers import MLServer, Triton, Tuning
from benchmarks.routes import Route
from benchmarks.server import Server

SERVERS = ("fieldmodel", "triton-tensorflow", "triton-litert", "mlserver")
CORES = len(os.sched_getaffinity(0))


class Rig(ExitStack):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self._options = options
        self._numbers = itertools.count()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))

    def server(self, name: str, model: str, tuning: Tuning | None = None) -> Server:
        """Not started yet. `tuning` is for Triton, which by default is as small as it can be."""
        folder = self.folder / f"{name}-{next(self._numbers)}"
        tuning = tuning or Tuning()
        theirs = self._options.tensorflow_threads
        if name.startswith("fieldmodel"):
            server = Daemon(name.removesuffix("-ports"), model, folder, ports=name.endswith("-ports"))
        elif name == "mlserver":
            server = MLServer(name, model, folder, theirs)
        elif name == "triton-litert":
            server = Triton(name, model, folder, "litert", tuning)
        else:
            server = Triton(name, model, folder, "tensorflow", replace(tuning, threads=theirs))
        self.callback(server.stop)
        return server

    def caller(self, route: Route, server: Server | None = None, seed: int = 0, successor: str | None = None) -> Caller:
        caller = Caller(route, [reference(name) for name in (route.model, successor) if name], server, seed)
        self.callback(caller.close)
        return caller
