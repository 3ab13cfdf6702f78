"""Callers, each in a process of its own."""

import multiprocessing
import os
import signal
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.routes import Route
from benchmarks.server import BenchError, Server, environment


def _obey(pipe: Connection, route: Route, references: list[Path], seed: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Above all without proxies, which would take calls to 127.0.0.1 elsewhere.
    clean = environment()
    os.environ.clear()
    os.environ.update(clean)
    from benchmarks.calling import Calling

    calling = Calling(route, references, seed)
    while True:
        try:
            method, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((getattr(calling, method)(*arguments), None))
        except Exception as error:
            pipe.send((None, str(error) if isinstance(error, BenchError) else traceback.format_exc()))


class Caller:
    """Runs the methods of `Calling` in another process."""

    def __init__(self, route: Route, references: list[Path], server: Server | None = None, seed: int = 0) -> None:
        self.route, self._server = route, server
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_obey, args=(theirs, route, references, seed), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, method: str, *arguments: object) -> None:
        self._pipe.send((method, arguments))

    def result(self) -> Any:
        while not self._pipe.poll(1):
            if self._server:
                self._server.require_alive()
        result, problem = self._pipe.recv()
        if problem:
            raise BenchError(f"{self.route.key}, {self.route.model}: {problem}")
        return result

    def do(self, method: str, *arguments: object) -> Any:
        self.begin(method, *arguments)
        return self.result()

    def turn_to(self, route: Route, server: Server) -> None:
        self.route, self._server = route, server
        self.do("turn_to", route)

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def all_do(callers: list[Caller], method: str, *arguments: object) -> list[Any]:
    """At the same time."""
    for caller in callers:
        caller.begin(method, *arguments)
    return [caller.result() for caller in callers]
