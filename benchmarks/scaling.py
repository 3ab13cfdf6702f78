"""How our daemon's cost grows with the number of clients, and with the number of models."""

import statistics
import time
from argparse import Namespace
from collections import defaultdict

from benchmarks import footprint, stats
from benchmarks.callers import all_do
from benchmarks.daemon import Daemon, installed_copies
from benchmarks.rig import Rig

CLIENTS = (1, 10, 100)
MODEL_COUNTS = (1, 10, 30)
# Beyond this, clients are threads. So many processes would spend the machine on being switched between.
_PROCESSES = 10
_ROUNDS = 3
_ROUND_SECONDS = 1.0


def clients(options: Namespace) -> dict:
    """By protocol and number of clients: answers in a second, and the daemon's CPU seconds for each."""
    with Rig(options) as rig:
        daemon = rig.server("fieldmodel-ports", "digits")
        daemon.start()
        callers = [rig.caller(daemon.routes[0], daemon, seed) for seed in range(_PROCESSES)]
        all_do(callers, "first_answer")
        ways = [(route, count) for route in daemon.routes for count in CLIENTS]
        rates = defaultdict(list)
        costs = defaultdict(list)
        for route, count in stats.turns(ways, _ROUNDS):
            crowd = callers[:count]
            all_do(crowd, "gather", route, count // len(crowd))
            used = daemon.cpu_seconds()
            began = time.monotonic()
            answers = sum(all_do(crowd, "release", began + _ROUND_SECONDS))
            rates[route, count].append(answers / _ROUND_SECONDS)
            costs[route, count].append((daemon.cpu_seconds() - used) / answers)
            all_do(crowd, "check")
        figures = defaultdict(dict)
        for way in ways:
            route, count = way
            figures[route.key][str(count)] = {
                "rate": statistics.median(rates[way]),
                "cpu": statistics.median(costs[way]),
            }
        return figures


def models(options: Namespace) -> dict:
    """By number of models: the seconds until all answer after a start, a call's median seconds, and the memory."""
    source, names = installed_copies("digits", max(MODEL_COUNTS))
    figures = {}
    for count in MODEL_COUNTS:
        with Rig(options) as rig:
            follow = tuple(word for name in names[:count] for word in ("--follow", name))
            daemon = Daemon("fieldmodel", "digits", rig.folder / "daemon", source=source, flags=follow)
            rig.callback(daemon.stop)
            caller = rig.caller(daemon.routes[0], daemon)
            # A first start, which is not counted, sets aside the models that are not followed.
            for _ in range(2):
                daemon.stop()
                began = daemon.start()
                restart = caller.do("first_answers", names[:count]) - began
            # The first poll is over by then.
            time.sleep(options.rest)
            call = statistics.median(caller.do("timed", _ROUND_SECONDS))
            caller.close()
            figures[str(count)] = {"restart": restart, "call": call, "pss": footprint.weigh(daemon, options)["pss"]}
    return figures
