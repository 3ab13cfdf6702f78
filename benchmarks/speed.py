"""Latency and throughput."""

import time
from argparse import Namespace
from collections import defaultdict

from benchmarks import stats
from benchmarks.callers import all_do
from benchmarks.models import reference
from benchmarks.rig import Rig
from benchmarks.routes import Route
from benchmarks.server import Server

CLIENTS = 8
# Long enough for a server's threads to stop spinning before the next one's turn.
_PAUSE = 0.05


def _start_all(rig: Rig, names: list[str], model: str, batching: bool = False) -> tuple[list[Server], dict]:
    """Ours first, since it decides how many threads LiteRT gets elsewhere."""
    servers, engine = [], {"engine": None, "threads": 1}
    for name in names:
        if name == "fieldmodel":
            (server := rig.server("fieldmodel-ports", model)).start()
            (caller := rig.caller(server.routes[0], server)).do("first_answer")
            caller.close()
            status = server.status()
            engine = {"engine": status["engine"], "threads": status.get("threads") or 1}
        else:
            (server := rig.server(name, model, engine["threads"], batching)).start()
        servers.append(server)
    return servers, engine


def latency(options: Namespace, model: str) -> dict:
    with Rig(options) as rig:
        names = [name for name in options.servers if model != "frame" or name == "fieldmodel"]
        servers, engine = _start_all(rig, names, model)
        if model == "frame":
            callers = [rig.caller(server.routes[0], server) for server in servers]
            callers.append(rig.caller(Route("bare", "copy", model)))
        else:
            callers = [rig.caller(route, server) for server in servers for route in server.routes]
            callers.append(rig.caller(Route("bare", "litert", model, str(reference(model)), engine["threads"])))
        all_do(callers, "first_answer")
        for caller in callers:
            caller.do("timed", options.seconds / 2)
        rounds = defaultdict(list)
        for caller in stats.turns(callers, options.rounds):
            time.sleep(_PAUSE)
            rounds[caller.route.key].append(caller.do("timed", options.seconds))
        return engine | {"routes": {key: stats.of_calls(each) for key, each in rounds.items()}}


def throughput(options: Namespace) -> dict:
    """Answers in a second, to eight processes that each send one row at a time."""
    with Rig(options) as rig:
        servers, _ = _start_all(rig, [name for name in options.servers if name != "mlserver"], "digits", batching=True)
        crowds = [
            [rig.caller(route, server, seed) for seed in range(CLIENTS)]
            for server in servers
            for route in server.routes
        ]
        for crowd in crowds:
            all_do(crowd, "first_answer")

        def rate(crowd: list, seconds: float) -> float:
            start = time.monotonic() + seconds / 5
            counts = all_do(crowd, "count", start, start + seconds)
            all_do(crowd, "check")
            return sum(counts) / seconds

        # Every batch size is met once before the clock starts.
        for crowd in crowds:
            rate(crowd, options.seconds * 2)
        rounds = defaultdict(list)
        for crowd in stats.turns(crowds, options.rounds):
            rounds[crowd[0].route.key].append(rate(crowd, options.seconds * 2))
        return {key: stats.of_rounds(each) for key, each in rounds.items()}
