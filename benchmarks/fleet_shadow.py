"""`digits_tuned` in shadow beside `digits`: what a caller notices, and whether it passes the default terms."""

import itertools
import statistics
import time

import numpy as np

from tests.support.fleets import with_trial
from tests.support.processes import Device, Traffic
from tests.support.releases import MODELS, Shelf, Team

_ROUNDS, _SECONDS = 4, 2


def prepare(work):
    """A device on `digits`, with a trial that never ends. It comes back stopped."""
    shelf, team = Shelf(work / "shelf"), Team(work / "team").init()
    device = Device(work / "device", store=team.store, root=team.root, probation=0, poll=1)
    team.publish(shelf.pack(MODELS / "digits", check=False))
    team.publish(with_trial(shelf.pack(MODELS / "digits_tuned", check=False), min_count=10**6), percent=100)
    try:
        device.start().wait(lambda: device.model("digits").get("shadow"))
    finally:
        device.stop()
    return shelf, team, device


def latencies(device, images):
    """One caller with no pauses. Pinning the live version stops the trial, so rounds can alternate."""
    rounds = {"no trial": [], "in a trial": []}
    for _, (name, found) in itertools.product(range(_ROUNDS), rounds.items()):
        device.run(*(("pin", "digits", 1) if name == "no trial" else ("unpin", "digits")))
        for seconds in (1, _SECONDS):
            times, until = [], time.monotonic() + seconds
            while time.monotonic() < until:
                started = time.perf_counter()
                device.client.predict("digits", images[len(times) % len(images)][None])
                times.append(time.perf_counter() - started)
        found.append(np.percentile(times, (50, 99)) * 1000)
    for name, found in rounds.items():
        p50, p99 = map(statistics.median, zip(*found, strict=True))
        print(f"A caller, {name}: p50 {p50:.2f} ms, p99 {p99:.2f} ms")
    print(f"  {device.model('digits')['shadow']['requests']} requests were compared")


def measure(work):
    shelf, team, device = prepare(work)
    images, numbers = np.load(MODELS / "digits/samples.npz")["images"], itertools.count()
    try:
        device.start()
        latencies(device, images)
        team.publish(with_trial(shelf.pack(MODELS / "digits_tuned", check=False)), percent=100)
        with Traffic(lambda: device.client.predict("digits", images[next(numbers) % 200][None]).version, threads=1):
            print("On the default terms:", device.wait_live("digits", 3)["shadow"])
    finally:
        device.stop()
