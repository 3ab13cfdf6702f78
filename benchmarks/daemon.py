"""Our daemon, following a real signed store."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import closing
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from benchmarks.cache import CACHE, REPO, cached, fingerprint
from benchmarks.callers import Caller
from benchmarks.models import MODELS, model_folder, reference
from benchmarks.server import BenchError, Server, environment, free_ports

_COMMAND = Path(sys.executable).with_name("fieldmodel")
# Nothing in these has a part in what a store or a state folder holds.
_CALLERS_ONLY = {"client", "frontends", "demo", "bulk", "__pycache__"}
STORES = CACHE / "stores"


def _environment() -> dict[str, str]:
    # The code that is measured is the code that is fingerprinted, wherever the package was installed from.
    return environment(PYTHONPATH=os.pathsep.join(filter(None, [str(REPO), os.environ.get("PYTHONPATH")])))


def fieldmodel(*arguments: object, wrapper: tuple[str, ...] = ()) -> None:
    command = [*wrapper, str(_COMMAND), *map(str, arguments)]
    done = subprocess.run(command, env=_environment(), capture_output=True, text=True)
    if done.returncode:
        raise BenchError(f"`{' '.join(command)}` failed:\n{done.stdout}{done.stderr}")


@cache
def _code() -> str:
    sources = [path for path in sorted((REPO / "agent").iterdir()) if path.name not in _CALLERS_ONLY]
    installed = sorted({f"{each.name} {each.version}" for each in distributions()})
    return fingerprint([*sources, REPO / "model_contracts"], *installed, str(len(os.sched_getaffinity(0))))


def _publish(model: str, store: Path, keys: Path) -> None:
    fieldmodel("publish", model_folder(model), "--store", store, "--keys", keys, "--no-check")


def _install(folder: Path, model: str, flags: tuple[str, ...], names: list[str | None]) -> None:
    first = Daemon("fieldmodel", model, folder / "first", source=folder, flags=(*flags, "--probation", "0"))
    first.start()
    try:
        for name in names:
            first.wait_good(name=name)
    finally:
        first.stop()
    (first.folder / "state").rename(folder / "state")
    shutil.rmtree(first.folder)


def installed(model: str, flags: tuple[str, ...] = ()) -> Path:
    """`keys`, a `store` with one release, and the `state` of a device that has built it."""

    def install(folder: Path) -> None:
        print(f"Publishing and building {MODELS[model].title}", file=sys.stderr)
        fieldmodel("store", "init", folder / "store", "--keys", folder / "keys")
        _publish(model, folder / "store", folder / "keys")
        _install(folder, model, flags, [None])

    return cached(STORES / model, fingerprint([], _code(), reference(model).name, *flags), install)


def installed_copies(model: str, count: int) -> tuple[Path, list[str]]:
    """As `installed`, with the model under so many names. Each is a ready .tflite file, which is quick to build."""
    about = MODELS[model]
    names = [f"{about.served_as}{number}" for number in range(count)]

    def install(folder: Path) -> None:
        print(f"Publishing and building {count} copies of {about.title}", file=sys.stderr)
        fieldmodel("store", "init", folder / "store", "--keys", folder / "keys")
        (copy := folder / "copy").mkdir()
        shutil.copy(reference(model) / "model.tflite", copy)
        for name in names:
            (copy / "model.toml").write_text(f'name = "{name}"\n[outputs.{about.output}]\nnode = "output"\n')
            fieldmodel("publish", copy, "--store", folder / "store", "--keys", folder / "keys", "--no-check")
        _install(folder, model, ("--threads", "1"), names)

    return cached(STORES / f"{model}-copies", fingerprint([], _code(), reference(model).name, *names), install), names


def updated(model: str, successor: str) -> Path:
    """The store of `installed(model)`, once `successor` has been published in it as version 2."""
    before = installed(model)

    def publish(folder: Path) -> None:
        for part in ("store", "keys"):
            shutil.copytree(before / part, folder / part)
        _publish(successor, folder / "store", folder / "keys")

    return cached(STORES / successor, fingerprint([before / "keys"], reference(successor).name), publish) / "store"


class Daemon(Server):
    """With default settings, on its own copy of the store and the state."""

    def __init__(
        self,
        name: str,
        model: str,
        folder: Path,
        ports: bool = False,
        source: Path | None = None,
        flags: tuple[str, ...] = (),
    ) -> None:
        source = source or installed(model)
        super().__init__(name, model, folder)
        for part in ("store", "state"):
            if (source / part).exists():
                shutil.copytree(source / part, folder / part)
        self._socket = folder / "socket"
        self.env = _environment()
        self.addresses = {"client": str(self._socket)}
        self.command = [_COMMAND, "run", "--store", folder / "store", "--root", source / "keys/root.json"]
        self.command += ["--state", folder / "state", "--socket", self._socket, *flags]
        for protocol, port in zip(("http", "grpc"), free_ports(2), strict=True) if ports else ():
            self.addresses[protocol] = f"127.0.0.1:{port}"
            self.command += [f"--{protocol}", self.addresses[protocol]]

    def wait_good(self, seconds: float = 1800, name: str | None = None) -> dict:
        """Its model's status, once that is settled. Asking is kept cheap, since the daemon may be timing engines."""
        deadline, status = time.monotonic() + seconds, None
        with closing(Caller(self.routes[0], [reference(self.model)], self)) as caller:
            while time.monotonic() < deadline:
                self.require_alive()
                if status := caller.do("status", name):
                    if status["rejected"]:
                        raise BenchError(f"The daemon rejected {self.model}: {status['rejected'][-1]['reason']}")
                    if problem := (status["update"] or {}).get("problem"):
                        raise BenchError(f"The daemon cannot install {self.model}: {problem}")
                    if status["state"] == "good" and not status["update"]:
                        return status
                time.sleep(0.25)
        raise BenchError(f"The daemon did not settle within {seconds:g} s: {status}")

    def offer(self, store: Path) -> None:
        """Put a later state of the store in place."""
        shutil.copytree(store, self.folder / "store", dirs_exist_ok=True)

    def poll(self) -> None:
        # On a device a timer starts the poll, so this command's own start should take no CPU from callers.
        fieldmodel("update", "--socket", self._socket, wrapper=("chrt", "--idle", "0"))
