"""Latency while a real update is downloaded, built, proved and swapped in, and the memory that is left after it."""

import statistics
import time
from argparse import Namespace

from benchmarks import footprint, stats
from benchmarks.daemon import updated
from benchmarks.rig import Rig

_SUCCESSOR = "digits_tuned"


def _summary(runs: list[dict]) -> dict:
    times = [seconds for run in runs for seconds in run["times"]]
    return {
        "median": statistics.median(times),
        "p99": stats.quantile(times, 0.99),
        "worst": max(times),
        "calls": len(times),
        "failures": [failure for run in runs for failure in run["failures"]],
    }


def update(options: Namespace) -> dict:
    store = updated("digits", _SUCCESSOR)
    quiet, during, lengths, weights = [], [], [], {}
    for name in ("fieldmodel", "fieldmodel-ports"):
        with Rig(options) as rig:
            (daemon := rig.server(name, "digits")).start()
            caller = rig.caller(daemon.routes[0], daemon, successor=_SUCCESSOR)
            caller.do("first_answer")
            # The poll at start-up is over by then, and the next is most of a minute away.
            caller.do("paced", options.rate, options.rest)
            quiet.append(caller.do("paced", options.rate, options.quiet))
            daemon.offer(store)
            began = time.monotonic()
            caller.begin("paced", options.rate, 600, 2)
            daemon.poll()
            during.append(caller.result())
            lengths.append(time.monotonic() - began)
            caller.close()
            footprint.use(rig, daemon, _SUCCESSOR)
            weights[name] = footprint.weigh(daemon, options)
    return {
        "rate": options.rate,
        "quiet": _summary(quiet),
        "during": _summary(during),
        "seconds": lengths,
        "memory": weights,
    }
