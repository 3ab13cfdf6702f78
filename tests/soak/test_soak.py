"""Long runs: `make soak`."""

import random
import signal
import threading
from contextlib import suppress

import psutil
import pytest

from tests.support.processes import Traffic
from tests.support.releases import ask_line

pytestmark = pytest.mark.timeout(7200)


def test_200_kills_at_random_moments_give_no_wrong_answer(field, shelf):
    team, device = field(probation=0)
    chance, newest, killed = random.Random(1), 1, {"run": 0, "_builder": 0, "_worker": 0}
    device.start()
    with Traffic(lambda: ask_line(device.client), pause=0.02) as traffic:
        while sum(killed.values()) < 200:
            if device.model("line")["version"] == newest:
                team.publish(shelf.line(newest := newest + 1))
            kind = chance.choice(["run", "run", "_worker", "_builder"])
            # Now and then aim at the last steps of an update, which chance alone would seldom reach.
            if chance.random() < 0.15:
                device.run("update")
                device.wait(lambda: "proving" in str(update := device.model("line")["update"]) or update is None)
                threading.Event().wait(chance.uniform(0, 0.4))
            else:
                threading.Event().wait(chance.uniform(0, 1.5))
            if kind == "run":
                device.kill()
                device.start()
            elif victims := device.children(kind):
                with suppress(psutil.NoSuchProcess):
                    chance.choice(victims).send_signal(signal.SIGKILL)
            else:
                continue
            killed[kind] += 1
            ask_line(device.client)
        device.run("update")
        traffic.wait_answer_from(newest)
    print(f"\nkilled {killed} during {newest - 1} updates; {len(traffic.versions)} answers, none wrong or failed")
    assert device.model("line")["rejected"] == []


def test_100_swaps_leave_memory_descriptors_and_disk_flat(field, shelf):
    team, device = field(probation=0)
    daemon, usage = psutil.Process(device.start().process.pid), {}
    with Traffic(lambda: ask_line(device.client), threads=1, pause=0.02) as traffic:
        for version in range(2, 102):
            team.publish(shelf.line(version))
            device.wait_live("line", version)
            if version in (11, 101):
                device.wait(lambda: len(device.children()) == 1 and len(list((device.state / "builds").iterdir())) == 2)
                files = [path for path in device.state.rglob("*") if path.is_file() and "trust" not in path.name]
                usage[version] = {
                    "memory": daemon.memory_info().rss,
                    "descriptors": daemon.num_fds(),
                    "disk": sum(path.stat().st_size for path in files),
                }
    print(f"\nafter 10 and 100 swaps: {usage}; {len(traffic.versions)} answers")
    assert usage[101]["memory"] < usage[11]["memory"] * 1.1
    assert usage[101]["descriptors"] <= usage[11]["descriptors"] + 2
    assert usage[101]["disk"] < usage[11]["disk"] * 1.1
