"""The command line of `make bench`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cache import REPO
from benchmarks.rig import CORES, SERVERS

MEASURES = ("latency", "throughput", "restart", "memory", "update", "idle", "clients", "models")
MODELS = ("digits", "tiles", "mobilenet", "resnet50", "frame")
_LISTS = {"only": MEASURES, "models": MODELS, "servers": SERVERS}
# For each: its value in a whole run, its value with --quick, and its meaning.
_LENGTHS = {
    "rounds": (15, 7, "rounds of latency and of throughput"),
    "seconds": (0.15, 0.1, "length of one latency round; a throughput round is twice that"),
    "restarts": (9, 1, "counted restarts of each server"),
    "rest": (4.0, 3.0, "seconds without calls before a server is weighed or watched"),
    "quiet": (8.0, 3.0, "seconds of calls before each update"),
    "idle": (75.0, 10.0, "seconds for which idle servers are watched; 75 always holds one poll of the store"),
}


def positive(kind: type):
    def number(text: str):
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return kind(text)

    return number


def _some_of(choices: Sequence[str]):
    def names(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return [name for name in choices if name in text.split(",")]

    return names


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench BENCH=", description="Measure fieldmodel beside Triton and MLServer.")
    add = parser.add_argument
    for name, choices in _LISTS.items():
        add(f"--{name}", type=_some_of(choices), default=list(choices), metavar="A,B", help=", ".join(choices))
    add("--quick", action="store_true", help="shorter and rougher")
    for name, (whole, quick, meaning) in _LENGTHS.items():
        add(f"--{name}", type=positive(type(whole)), metavar="N", help=f"{meaning} ({whole:g}, or {quick:g} if quick)")
    add("--tensorflow-threads", type=positive(int), default=CORES, metavar="N", help="in the rivals (every core)")
    add("--rate", type=positive(int), default=100, metavar="N", help="calls in a second around an update (100)")
    add("--rebuild", action="store_true", help="publish and build again, even if the code has not changed")
    add("--out", type=Path, default=REPO / "build/bench", metavar="FOLDER", help="for the results (build/bench)")
    add("--from", dest="earlier", type=Path, metavar="JSON", help="measure nothing, and report on an earlier run")
    add("--again", action="store_true", help="with --from: take the measures of --only again, and keep the rest")
    add("--update-docs", action="store_true", help="also write the table and the plot into docs/performance.md")
    options = parser.parse_args(arguments)
    for name, (whole, quick, _) in _LENGTHS.items():
        if getattr(options, name) is None:
            setattr(options, name, quick if options.quick else whole)
    if options.again and not options.earlier:
        parser.error("--again needs --from")
    partial = [name for name, every in _LISTS.items() if getattr(options, name) != list(every)]
    if options.update_docs and partial and (not options.again or "servers" in partial):
        parser.error("--update-docs needs a whole run: leave out --only, --models and --servers")
    return options
