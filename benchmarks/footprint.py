"""Restart, memory and idle CPU, with digits as the only model."""

import time
from argparse import Namespace
from collections import defaultdict

from benchmarks import stats
from benchmarks.callers import Caller
from benchmarks.rig import Rig
from benchmarks.server import Server


def _names(options: Namespace) -> list[str]:
    """Ours comes twice: as it is by default, and with --http and --grpc."""
    return [each for name in options.servers for each in ([name, f"{name}-ports"] if name == "fieldmodel" else [name])]


def use(rig: Rig, server: Server, successor: str | None = None) -> None:
    """Call it for a while over each protocol, and go away."""
    caller = rig.caller(server.routes[0], server, successor=successor)
    for route in server.routes:
        caller.turn_to(route, server)
        caller.do("timed", 0, 200)
    caller.close()


def weigh(server: Server, options: Namespace) -> dict:
    """No other server or caller may be running: PSS divides each shared page among all that map it."""
    time.sleep(options.rest)
    return server.memory()


def _restart(server: Server, caller: Caller) -> float:
    began = server.start()
    seconds = caller.do("first_answer") - began
    server.stop()
    return seconds


def restart(options: Namespace) -> dict:
    with Rig(options) as rig:
        servers = {name: rig.server(name, "digits") for name in _names(options)}
        callers = {name: rig.caller(server.routes[0], server) for name, server in servers.items()}
        # A first start, which is not counted, fills the page cache and writes bytecode.
        for server in servers.values():
            server.start()
        for name, server in servers.items():
            callers[name].do("first_answer")
            server.stop()
        rounds = defaultdict(list)
        for name in stats.turns(list(servers), options.restarts):
            rounds[name].append(_restart(servers[name], callers[name]))
        return {name: stats.of_rounds(each) for name, each in rounds.items()}


def memory(options: Namespace) -> dict:
    weights = {}
    for name in _names(options):
        with Rig(options) as rig:
            (server := rig.server(name, "digits")).start()
            use(rig, server)
            weights[name] = weigh(server, options)
    return weights


def idle(options: Namespace) -> dict:
    """The share of one core that each server uses, all watched over the same span."""
    with Rig(options) as rig:
        servers = {name: rig.server(name, "digits") for name in _names(options)}
        for server in servers.values():
            server.start()
        for server in servers.values():
            use(rig, server)
        time.sleep(options.rest)
        before = {name: server.cpu_seconds() for name, server in servers.items()}
        time.sleep(options.idle)
        return {name: max(server.cpu_seconds() - before[name], 0) / options.idle for name, server in servers.items()}
