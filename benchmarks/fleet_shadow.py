"""`digits_tuned` in shadow beside `digits`: what a caller notices, and whether it passes the default terms."""

import itertools
import time

import numpy as np

from tests.support.processes import Device, fieldmodel
from tests.support.releases import MODELS, Team

_USUAL_SECONDS, _LONGEST_TRIAL = 4, 240


def call(device, seconds):
    """One caller with no pauses, for as long as version 1 answers. Returns what it saw, in words."""
    images = itertools.cycle(np.load(MODELS / "digits/samples.npz")["images"][:, None])
    times, until = [], time.perf_counter() + seconds
    while (started := time.perf_counter()) < until and device.client.predict("digits", next(images)).version == 1:
        times.append(time.perf_counter() - started)
    p50, p99 = np.percentile(times, (50, 99)) * 1000
    return f"p50 {p50:.2f} ms, p99 {p99:.2f} ms, over {len(times)} requests in {sum(times):.1f} s"


def measure(work):
    """Returns whether it passed."""
    team = Team(work / "team").init()
    places = ("--store", team.store, "--keys", team.keys, "--no-check")
    fieldmodel("publish", MODELS / "digits", *places)
    fieldmodel("publish", MODELS / "digits_tuned", *places, "--percent", 100, "--shadow")
    device = Device(work / "device", store=team.store, root=team.root, probation=0, poll=60)
    try:
        device.start().wait(lambda: (model := device.model("digits")).get("shadow") or model["rejected"])
        # A pin on the live version pauses the trial.
        device.run("pin", "digits", 1)
        print("A caller, with no trial:", call(device, _USUAL_SECONDS))
        device.run("unpin", "digits")
        print("A caller, from the trial's start to the switch:", call(device, _LONGEST_TRIAL))
        trial = device.model("digits")["shadow"]
    finally:
        device.kill()
    print(f"On the default terms: {trial['outcome']}. {trial['note']}")
    for each in trial["outputs"]:
        print(f"  {each['output']}: {each['agreed']} of {each['inputs']} different inputs agreed, by {each['measure']}")
    return trial["outcome"] == "passed"
