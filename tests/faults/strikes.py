"""Faults that strike a real device under traffic, and the one function that runs any of them."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import psutil

from agent.state.document import Document
from agent.state.store import StoredState
from model_contracts.release import digest
from tests.support.processes import WINDOWS, Device, Traffic
from tests.support.releases import ask_line


@dataclass(frozen=True)
class Strike:
    """No call may fail or get a wrong answer, nothing may be rejected, and the newest version must end up live."""

    # Done in order, while the device serves.
    steps: tuple[Callable[[Device], object], ...]
    # The device has taken this many versions.
    versions: int = 1
    # One more is published just before the first step.
    during_an_update: bool = False
    # What the daemon's log then says, which shows that the fault was met.
    logs: str = ""
    # It is run with the system tests, since it takes several builds.
    slow: bool = False


def run(strike, field, shelf):
    team, device = field(strike.versions)
    newest = strike.versions + strike.during_an_update
    device.start().wait_live("line", strike.versions)
    with Traffic(lambda: ask_line(device.client), threads=1, pause=0.02) as traffic:
        if strike.during_an_update:
            team.publish(shelf.line(newest))
        for step in strike.steps:
            step(device)
        device.wait(lambda: strike.logs in device.log)
        assert device.wait_live("line", newest)["engine"] == "litert"
        traffic.wait_answer_from(newest)
    assert device.model("line")["rejected"] == []


def build_of(device, version):
    record = Document(device.state / "state.json", StoredState).read().models["line"]
    return device.state / "builds" / next(kept.folder for kept in record.kept() if kept.offer.version == version)


def rot(path, old=None, new=b"rot"):
    """In place, as a failing disk would."""
    with path.open("r+b") as file:
        file.seek(file.read().index(old) if old else 0)
        file.write(new)


# The steps


def delete(pattern):
    def step(device):
        (path,) = device.state.glob(pattern)
        # Windows keeps what is in use.
        shutil.rmtree(path, ignore_errors=WINDOWS)

    return step


def damage(pattern, old=None, new=b"rot"):
    """Each file in the state folder that matches, as soon as there is one."""

    def step(device):
        for path in device.wait(lambda: [each for each in device.state.glob(pattern) if each.is_file()]):
            rot(path, old, new)

    return step


def change_the_weights_of(version):
    return damage(f"blobs/{digest(np.float32(version).tobytes())}", new=np.float32(7).tobytes())


def once_there_is(pattern):
    return lambda device: device.wait(lambda: any(device.state.glob(pattern)))


def once_a_builder_runs(device):
    return device.wait(lambda: device.children("_builder"))[0]


def kill_the_builder(device):
    builder = once_a_builder_runs(device)
    builder.kill()
    device.wait(lambda: not builder.is_running())


def kill_the_worker(device):
    worker = psutil.Process(device.wait(lambda: device.model("line")["worker_pid"]))
    worker.kill()
    device.wait(lambda: device.model("line")["worker_pid"] != worker.pid)


def restart(device):
    device.kill()
    device.start()
