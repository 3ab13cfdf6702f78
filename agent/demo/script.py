"""Runs the demo's commands one after another, and shows what each did."""

import itertools
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agent.client import Client
from agent.demo import shapes
from agent.errors import FieldmodelError
from agent.host import conventions
from agent.host.spawning import own_command

_PUBLISH = "--store store --keys keys"
_SOCKET = "--socket device.sock"
_RUN = f"run --store store --root keys/root.json --state device {_SOCKET} --poll 2 --probation 5"
_PREDICT = f"predict shapes {' '.join(f'{label}.png' for label in shapes.LABELS)} {_SOCKET}"
_START_SECONDS = 600


def run_demo(folder: Path | None, say: Callable[[str], None]) -> None:
    started = time.monotonic()
    shell = _Shell(_new_folder(folder), say)
    shell.heading("1. Train a small network, and save it after 10 steps and after 400")
    shell.capture("_train", ".")
    say(f"The model folders are in {shell.folder / 'models'}.")
    shell.heading("2. Make a signed store, and publish the early one")
    shell.run("store init store --keys keys")
    shell.run(f"publish models/first {_PUBLISH}")
    shell.heading("3. Start a device. It downloads the release, rebuilds the graph and proves it")
    with shell.daemon():
        shell.run(f"update --wait {_SOCKET}")
        shell.run(_PREDICT)
        with _Traffic(shell.folder / "device.sock") as traffic:
            shell.heading("4. Publish the better one, while a program keeps calling")
            shell.run(f"publish models/better {_PUBLISH}")
            shell.run(f"update --wait {_SOCKET}")
            shell.run(_PREDICT)
            shell.heading("5. Publish a broken one, skipping the check that would have stopped it")
            shell.run(f"publish models/broken {_PUBLISH} --no-check")
            shell.capture("update", "--wait", *_SOCKET.split(), may_fail=True)
            shell.run(f"status {_SOCKET}")
        model = traffic.client.status()["models"]["shapes"]
    shell.heading("What the calling program saw")
    for version, count in sorted(traffic.answers.items()):
        say(f"version {version}: {count} answers, {traffic.right[version] / count:.0%} of them the right shape")
    say(f"failed requests: {len(traffic.failures)}")
    rejected = [rejection["version"] for rejection in model["rejected"]]
    if traffic.failures or model["version"] != 2 or rejected != [3]:
        raise FieldmodelError(f"The demo did not go as it should. See {shell.folder / 'device.log'}.")
    shell.heading(f"That took {time.monotonic() - started:.0f} s. To do the same by hand:")
    say(shell.write_commands())


def _new_folder(wanted: Path | None) -> Path:
    if wanted is None:
        wanted = Path("fieldmodel-demo")
        numbers = itertools.count(2)
        while wanted.exists():
            wanted = Path(f"fieldmodel-demo-{next(numbers)}")
    if any(wanted.glob("*")):
        raise FieldmodelError(f"{wanted} is not empty. Name a new folder.")
    wanted.mkdir(parents=True, exist_ok=True)
    return wanted.absolute()


class _Shell:
    """Runs `fieldmodel` commands in the demo's folder."""

    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        self.folder = folder
        self._say = say
        # The user's own settings could point the demo at a real store or daemon.
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("FIELDMODEL_")}

    def heading(self, text: str) -> None:
        self._say(f"\n== {text}")

    def run(self, command: str) -> None:
        self._say(f"$ fieldmodel {command}")
        self._say("\n".join(f"  {line}" for line in self.capture(*command.split()).splitlines()))

    def capture(self, *arguments: str, may_fail: bool = False) -> str:
        done = subprocess.run(
            [*own_command(), *arguments],
            cwd=self.folder,
            env=self._environment,
            capture_output=True,
            encoding=conventions.OUTPUT_ENCODING,
            errors="replace",
        )
        if done.returncode and not may_fail:
            raise FieldmodelError(f"`fieldmodel {' '.join(arguments)}` failed:\n{done.stdout}{done.stderr[-2000:]}")
        return done.stdout

    @contextmanager
    def daemon(self) -> Iterator[None]:
        self._say(f"$ fieldmodel {_RUN} &")
        with (self.folder / "device.log").open("w") as log:
            command = [*own_command(), *_RUN.split()]
            process = subprocess.Popen(command, cwd=self.folder, env=self._environment, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not self._daemon_answers():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise FieldmodelError(f"The daemon did not start. See {self.folder / 'device.log'}.")
                time.sleep(0.05)
            yield
        finally:
            process.terminate()
            process.wait()

    def write_commands(self) -> str:
        commands = [
            "fieldmodel check models/first",
            f"fieldmodel publish models/first {_PUBLISH}",
            f"fieldmodel update --wait {_SOCKET}",
            f"fieldmodel {_PREDICT}",
            f"fieldmodel rollback shapes {_SOCKET}",
            f"fieldmodel status {_SOCKET}",
        ]
        suffix, lines = conventions.script(self.folder, Path(sys.argv[0]).absolute(), f"fieldmodel {_RUN}", commands)
        file = self.folder / f"commands{suffix}"
        file.write_text("\n".join(lines) + "\n", "utf-8")
        return "\n".join([*lines, f"# These are also in {file}"])

    def _daemon_answers(self) -> bool:
        with suppress(FieldmodelError), Client(self.folder / "device.sock") as client:
            return bool(client.status())
        return False


class _Traffic:
    """A program on the device that calls a hundred times a second."""

    def __init__(self, socket: Path) -> None:
        self.client = Client(socket)
        self.answers: Counter[int] = Counter()
        self.right: Counter[int] = Counter()
        self.failures: list[FieldmodelError] = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._call)

    def __enter__(self) -> "_Traffic":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _call(self) -> None:
        pictures, truths = shapes.draw(200, seed=3)
        for picture, truth in itertools.cycle(zip(pictures, truths, strict=True)):
            try:
                answer = self.client.predict("shapes", picture[None])
                self.answers[answer.version] += 1
                self.right[answer.version] += int(answer.outputs["scores"].argmax() == truth)
            except FieldmodelError as error:
                self.failures.append(error)
            if self._stop.wait(0.01):
                return
