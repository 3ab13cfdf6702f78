"""A real device under traffic and updates, while faults from one table strike it in a seeded order. It needs root.

No answer may be wrong, no call may fail while a whole build is on the disk, and no sound release may be rejected. Once
the faults end, the device must reach the newest release with nobody's help. FAULTS sets their number, and SEED their
order.
"""

import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from unittest import mock

import psutil
import pytest

from agent.client import Client, FieldmodelError
from agent.install.installer import seal_of
from agent.update.policy import CRASH_LOOP
from tests.support.processes import PATIENCE, Traffic
from tests.support.releases import ask_line
from tests.system.conftest import clock, mounted  # noqa: F401

pytestmark = pytest.mark.timeout(4 * 3600)
COUNT = int(os.environ.get("FAULTS", 1000))
# After so many faults the device is left alone, and must catch up.
ROUND = 25
# The step of the update in which a round's faults begin. Few builds outlast a round, so later steps need waiting for.
FIRST_STRIKES = ["", "", "", "building: importing", "building: converting", "proving"]


class Field:
    def __init__(self, device, disk, web, wall_clock):
        self.device, self.disk, self.web, self.clock = device, disk, web, wall_clock
        self.chance = random.Random(int(os.environ.get("SEED", 1)))

    def pause(self):
        threading.Event().wait(self.chance.uniform(0, 0.3))

    def wait_for_step(self, step, version):
        def has_come():
            model = self.device.model("line")
            update = model["update"] or {"version": None}
            return model["version"] == version or (update["version"] == version and update["step"].startswith(step))

        self.device.wait(has_come)

    def some_file(self):
        """Not both copies of the state, which nothing could mend: the first is spared."""
        found = [folder / name for folder, _, names in _walk(self.device.state) for name in names]
        return self.chance.choice(sorted(path for path in found if path.name != "state.json"))

    def signal_child(self, kind):
        with suppress(psutil.NoSuchProcess, IndexError):
            self.chance.choice(self.device.children(kind)).send_signal(signal.SIGKILL)

    def restart(self):
        """A crash loop on probation rightly rejects a version, so restarts stop short of one."""
        if record_in(self.device.state).get("short_runs", 0) < CRASH_LOOP - 1:
            self.device.kill()
            self.device.start()


def _walk(top):
    return ((type(top)(folder), folders, names) for folder, folders, names in os.walk(top))


@contextmanager
def once(strike):
    strike()
    yield


@contextmanager
def full_disk(field):
    with (field.disk / "filler").open("wb", buffering=0) as filler, suppress(OSError):
        while True:
            filler.write(bytes(1 << 16))
    yield
    (field.disk / "filler").unlink()


@contextmanager
def read_only_disk(field):
    # The kernel refuses while a file is open for writing, or a worker still stands in a folder that was deleted.
    tries = itertools.count(1)
    while subprocess.run(["mount", "-o", "remount,ro", field.disk], capture_output=True).returncode:
        if next(tries) % 20 == 0:
            field.signal_child("_worker")
        field.pause()
    yield
    subprocess.run(["mount", "-o", "remount,rw", field.disk], check=True)


def flip_a_bit(field):
    with suppress(OSError, ValueError), field.some_file().open("r+b") as file:
        at = field.chance.randrange(len(file.read().rstrip()))
        file.seek(at)
        flipped = file.read(1)[0] ^ 1 << field.chance.randrange(8)
        file.seek(at)
        file.write(bytes([flipped]))


def delete_a_folder(field):
    shutil.rmtree(field.device.state / field.chance.choice(["scratch", "partial", "releases", "blobs"]), True)


@contextmanager
def link(field, **faults):
    for name, value in faults.items():
        setattr(field.web, name, value)
    yield
    for name in faults:
        setattr(field.web, name, None)


@contextmanager
def clock_jump(field):
    field.clock.set(datetime.now(UTC) + timedelta(days=field.chance.choice([-20_000, -1, 1, 4000, 20_000])))
    yield
    field.clock.set(datetime.now(UTC))


FAULTS = {
    "the daemon is killed": lambda field: once(field.restart),
    "a worker is killed": lambda field: once(lambda: field.signal_child("_worker")),
    "a builder is killed": lambda field: once(lambda: field.signal_child("_builder")),
    "the disk is full": full_disk,
    "the disk is read-only": read_only_disk,
    "a bit flips": lambda field: once(lambda: flip_a_bit(field)),
    "a file is deleted": lambda field: once(lambda: field.some_file().unlink(missing_ok=True)),
    "a folder is deleted": lambda field: once(lambda: delete_a_folder(field)),
    "the link is down": lambda field: link(field, fails_with=503),
    "the link is cut": lambda field: link(field, drops_after=40),
    "the link drips": lambda field: link(field, drips_from=field.chance.choice(["headers", "body"])),
    "the clock jumps": clock_jump,
}


def record_in(state):
    """By the copy of the state that is spared. `Document` would write to it."""
    return json.loads((state / "state.json").read_bytes())["body"]["models"]["line"]


def has_a_whole_build(state):
    record = record_in(state)
    for build in (record["live"], *record.get("earlier", ())):
        with suppress(OSError):
            if seal_of(state / "builds" / build["folder"]) == build["seal"]:
                return True
    return False


def test_faults_give_no_wrong_answer_and_strand_no_device(field, shelf, web, mounted, clock, tmp_path):  # noqa: F811
    clock.set(datetime.now(UTC))
    team, device = field(2, store=web.url, env=clock.environment, probation=5, poll=0.1)
    struck = Counter()
    refusals = Counter()
    waits = []
    newest = 2

    def ask():
        began = time.monotonic()
        try:
            return ask_line(device.client)
        except FieldmodelError as error:
            assert not has_a_whole_build(device.state), f"A call failed, though a build could have answered: {error}"
            refusals[str(error)] += 1
            return None
        finally:
            waits.append(time.monotonic() - began)

    def check(after):
        assert not traffic.failures, (
            f"After {struck.total()} faults, {after}: {traffic.failures[0]}\n{device.log[-5000:]}"
        )

    with mounted(tmp_path / "disk", "-t", "tmpfs", "-o", "size=8m", "tmpfs") as disk:
        device.state = shutil.copytree(device.state, disk / "state")
        place = Field(device.start(state=device.state), disk, web, clock)
        # On a busy machine, restarts in a row can keep the daemon away for longer than a client waits.
        patient = mock.patch("agent.client._connections._RESTART_SECONDS", PATIENCE)
        device.client = Client(device.socket, timeout=PATIENCE)
        with patient, Traffic(ask, threads=1, pause=0.02) as traffic:
            while struck.total() < COUNT:
                newest += 1
                team.publish(shelf.line(newest))
                place.wait_for_step(place.chance.choice(FIRST_STRIKES), newest)
                for name in place.chance.choices(list(FAULTS), k=min(ROUND, COUNT - struck.total())):
                    with FAULTS[name](place):
                        place.pause()
                        # What lasts must also be survived by a daemon that starts in the middle of it.
                        if place.chance.random() < 0.1:
                            place.restart()
                    struck[name] += 1
                    check(name)
                device.wait_live("line", newest)
                traffic.wait_answer_from(newest)
                check("at the end of a round")
                assert device.model("line")["rejected"] == []
        device.kill()
    print(f"\n{dict(struck)}\n{newest - 2} updates, and {len(waits)} calls with no wrong answer.")
    print(f"{sum(wait > 2 for wait in waits)} calls waited for over 2 s, and the longest for {max(waits):.1f} s.")
    print(f"{refusals.total()} were refused, with every build on the disk damaged: {dict(refusals)}")
