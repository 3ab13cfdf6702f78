"""Latency and throughput."""

import time
from argparse import Namespace
from collections import defaultdict

from benchmarks import stats
from benchmarks.callers import all_do
from benchmarks.models import reference
from benchmarks.rig import CORES, Rig
from benchmarks.routes import Route
from benchmarks.server import Server

CLIENTS = 8
# Long enough for a server's threads to stop spinning before the next one's turn.
_PAUSE = 0.02


def _start_all(rig: Rig, names: list[str], model: str, batching: bool = False) -> tuple[list[Server], dict]:
    """Ours first, since it decides how many threads LiteRT gets elsewhere."""
    servers, engine = [], {"engine": None, "threads": 1}
    for name in names:
        if name == "fieldmodel":
            (server := rig.server("fieldmodel-ports", model)).start()
            status = server.wait_good()
            disturbed = any(trial["disturbed"] for trial in status["engines"] if trial["engine"] == status["engine"])
            engine = {"engine": status["engine"], "threads": status["threads"], "disturbed": disturbed}
            # Those use one thread, and the others would be held back by that.
            engine |= {"winograd": True, "threads": min(CORES, 8)} if status["winograd"] else {}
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
            caller.do("timed", options.seconds)
        rounds = defaultdict(list)
        for caller in stats.turns(callers, options.rounds):
            time.sleep(_PAUSE)
            rounds[caller.route.key].append(caller.do("timed", options.seconds))
        return engine | {"routes": {key: stats.of_calls(each) for key, each in rounds.items()}}


def throughput(options: Namespace) -> dict:
    """Answers in a second, to eight processes that each send one row at a time."""
    with Rig(options) as rig:
        servers, _ = _start_all(rig, [name for name in options.servers if name != "mlserver"], "digits", batching=True)
        ways = [(route, server) for server in servers for route in server.routes]
        if not ways:
            return {}
        crowd = [rig.caller(*ways[0], seed) for seed in range(CLIENTS)]

        def rate(route: Route, server: Server) -> float:
            for caller in crowd:
                caller.turn_to(route, server)
            start, seconds = time.monotonic() + options.seconds / 2, options.seconds * 2
            counts = all_do(crowd, "count", start, start + seconds)
            all_do(crowd, "check")
            return sum(counts) / seconds

        # Two rounds that are not counted, in which the engines meet each batch size.
        for way in stats.turns(ways, 2):
            rate(*way)
        rounds = defaultdict(list)
        for route, server in stats.turns(ways, options.rounds):
            rounds[route.key].append(rate(route, server))
        return {key: stats.of_rounds(each) for key, each in rounds.items()}
