"""Latency and throughput."""

import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from benchmarks import stats
from benchmarks.callers import all_do
from benchmarks.models import reference
from benchmarks.rig import CORES, Rig
from benchmarks.rivals.servers import Tuning
from benchmarks.routes import Route
from benchmarks.server import Server

CLIENTS = 8
# Long enough for a server's threads to stop spinning before the next one's turn.
_PAUSE = 0.02
# Triton with LiteRT runs in each of these ways, and its best on each protocol counts.
_FOR_LATENCY = (Tuning(threads=1), Tuning(threads=CORES))
_FOR_THROUGHPUT = (
    Tuning(threads=1, batching=True),
    Tuning(threads=CORES, batching=True),
    Tuning(threads=1, instances=CORES),
    Tuning(threads=1, instances=CORES, batching=True),
)

Way = tuple[Route, Server | None]


def _start_all(rig: Rig, names: list[str], model: str, tunings: tuple[Tuning, ...]) -> tuple[list[Server], dict]:
    """The servers, and the engine and threads that ours chose."""
    servers = []
    engine = {"engine": None, "threads": 1}
    for name in names:
        if name == "fieldmodel":
            server = rig.server("fieldmodel-ports", model)
            server.start()
            engine = _engine_of(server.wait_good())
            servers.append(server)
            continue
        for tuning in dict.fromkeys(tunings) if name == "triton-litert" else tunings[:1]:
            server = rig.server(name, model, tuning)
            server.start()
            servers.append(server)
    return servers, engine


def _engine_of(status: dict) -> dict:
    disturbed = any(trial["disturbed"] for trial in status["engines"] if trial["engine"] == status["engine"])
    engine = {
        "engine": status["engine"],
        "threads": status["threads"],
        "fused": status["fused"],
        "disturbed": disturbed,
    }
    if status["winograd"]:
        # That uses one thread, and bare LiteRT would be held back by as few.
        engine |= {"winograd": True, "threads": min(CORES, 8)}
    return engine


def best_tunings(figures: dict[Way, dict], best: Callable) -> dict[str, dict]:
    """For each route, the figure of the server that did `best` on it, which is `min` or `max`."""
    by_route = defaultdict(list)
    for (route, server), figure in figures.items():
        by_route[route.key].append(figure | {"tuning": server.tuning if server else ""})
    return {key: best(each, key=lambda figure: figure["median"]) for key, each in by_route.items()}


def latency(options: Namespace, model: str) -> dict:
    with Rig(options) as rig:
        names = [name for name in options.servers if model != "frame" or name == "fieldmodel"]
        servers, engine = _start_all(rig, names, model, _FOR_LATENCY)
        ways: list[Way]
        if model == "frame":
            native = servers[0].routes[0]
            ways = [(native, servers[0]), (replace(native, protocol="buffer"), servers[0])]
            ways.append((Route("bare", "copy", model), None))
        else:
            ways = [(route, server) for server in servers for route in server.routes]
            ways.append((Route("bare", "litert", model, str(reference(model)), engine["threads"]), None))
        callers = {way: rig.caller(*way) for way in ways}
        all_do(list(callers.values()), "first_answer")
        for caller in callers.values():
            caller.do("timed", options.seconds)
        rounds = defaultdict(list)
        for way in stats.turns(ways, options.rounds):
            time.sleep(_PAUSE)
            rounds[way].append(callers[way].do("timed", options.seconds))
        return engine | {"routes": best_tunings({way: stats.of_calls(rounds[way]) for way in ways}, min)}


def throughput(options: Namespace) -> dict:
    """Answers in a second, to eight processes that each send one row at a time."""
    with Rig(options) as rig:
        servers, _ = _start_all(
            rig, [name for name in options.servers if name != "mlserver"], "digits", _FOR_THROUGHPUT
        )
        ways = [(route, server) for server in servers for route in server.routes]
        if not ways:
            return {}
        crowd = [rig.caller(*ways[0], seed) for seed in range(CLIENTS)]

        def rate(route: Route, server: Server) -> float:
            for caller in crowd:
                caller.turn_to(route, server)
            start = time.monotonic() + options.seconds / 2
            seconds = options.seconds * 2
            counts = all_do(crowd, "count", start, start + seconds)
            all_do(crowd, "check")
            return sum(counts) / seconds

        # Two rounds that are not counted, in which the engines meet each batch size.
        for way in stats.turns(ways, 2):
            rate(*way)
        rounds = defaultdict(list)
        for way in stats.turns(ways, options.rounds):
            rounds[way].append(rate(*way))
        return best_tunings({way: stats.of_rounds(rounds[way]) for way in ways}, max)
