"""Prints all that programs can depend on, as lines of `WHAT | FACT`. See "What is kept" in docs/formats.md."""

import dataclasses
import functools
import importlib
import inspect
import itertools
import json
import math
import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import typer

from agent import errors
from agent.cli.app import app
from agent.fleet.census import take_census
from agent.fleet.overview import summarise
from agent.frontends import monitoring
from agent.frontends.inference import rest as inference_rest
from agent.frontends.inference import rpc as inference_rpc
from agent.frontends.operations import CONTROL_OPS
from agent.frontends.tfserving import rest as tfserving_rest
from agent.frontends.tfserving import rpc as tfserving_rpc
from agent.publisher import upkeep
from agent.settings.run import Settings
from agent.store.folder import FolderStore
from tests.support.processes import REPO, Device, fieldmodel
from tests.support.releases import Shelf, Team, X

_MODULES = ("agent.client", "agent.bulk", "agent.spark", "model_contracts")
_MADE_BY_US = ("Lease", "AsyncLease", "Outcome")
_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__len__")
_PATHS = [
    *map("".join, itertools.product(
        ["/v1/models/m"], ["", "/versions/1", "/labels/live"], ["", "/metadata", ":predict", ":classify", ":regress"]
    )),
    *map("".join, itertools.product(["/v2/models/m"], ["", "/versions/1"], ["", "/infer", "/ready", "/config"])),
    "/v2", "/v2/health/live", "/v2/health/ready", "/v2/repository/index",
    "/healthz", "/readyz", "/metrics", "/monitoring/prometheus/metrics",
]  # fmt: skip


def of_python():
    # Only signatures are read, so Spark need not be installed.
    for name in (
        "pyarrow",
        "pyarrow.compute",
        "pyspark",
        "pyspark.sql",
        "pyspark.sql.types",
        "pyspark.sql.pandas.types",
    ):
        sys.modules[name] = mock.MagicMock()
    for module in map(importlib.import_module, _MODULES):
        for name in module.__all__:
            what, thing = f"{module.__name__}.{name}", getattr(module, name)
            yield from _of_class(what, thing) if inspect.isclass(thing) else _of_function(what, thing, 0)


def _of_class(what, kind):
    yield what, "is a class"
    if issubclass(kind, Exception):
        yield from ((what, f"is a {base.__name__}") for base in kind.__mro__[1:-2])
        yield from [(what, f"has the code {kind.code}")] if issubclass(kind, errors.FieldmodelError) else []
        return
    assigned = re.findall(r"self\.(\w+)(?=[,:].* = | = )", inspect.getsource(kind.__init__)) if _own_init(kind) else []
    yield from ((what, f"has {name}") for name in (*inspect.get_annotations(kind), *assigned) if name[0] != "_")
    if kind.__name__ not in _MADE_BY_US and not getattr(kind, "_is_protocol", False):
        yield from _of_function(what, kind, 0)
    for name, member in inspect.getmembers(kind):
        if not name.startswith("_") or name in _PROTOCOLS:
            if inspect.isfunction(member) or inspect.ismethod(member):
                yield from _of_function(f"{what}.{name}", member, int(inspect.isfunction(member)))
            elif isinstance(member, property | functools.cached_property):
                yield what, f"has {name}"


def _own_init(kind):
    return not dataclasses.is_dataclass(kind) and not getattr(kind, "_is_protocol", False)


def _of_function(what, function, skipped):
    yield what, "is awaited" if inspect.iscoroutinefunction(function) else "is called"
    for place, p in enumerate(list(inspect.signature(function).parameters.values())[skipped:], 1):
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield what, f"takes {p.name}" + (f" in place {place}" if p.kind is p.POSITIONAL_OR_KEYWORD else "")
            yield what, f"needs {p.name}" if p.default is p.empty else f"has {p.name}={p.default!r}"


def of_commands(what="fieldmodel", command=None):
    command = command or typer.main.get_command(app)
    yield what, "is a command"
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for p in command.params:
        names = [f"argument {arguments.index(p) + 1}"] if p in arguments else [*p.opts, *p.secondary_opts]
        form = " alone" if getattr(p, "is_flag", False) else " repeated" if p.multiple or p.nargs < 0 else ""
        yield from ((what, f"takes {name}{form}") for name in names)
        yield from [(what, f"needs {names[0]}")] if p.required else []
        yield from (
            [(what, f"has {names[0]}={p.default}")] if isinstance(p.default, str | int | float) and p.default else []
        )
        yield from [(what, f"reads {names[0]} from {p.envvar}")] if p.envvar else []
    for name, inner in getattr(command, "commands", {}).items():
        yield from of_commands(f"{what} {name}", inner)


def of_settings():
    for item in dataclasses.fields(Settings):
        yield "settings", f"has {item.name}" + ("" if item.default is dataclasses.MISSING else f"={item.default}")
        if "|" in (choices := item.metadata["kind"].metavar):
            yield from (("settings", f"takes {item.name}={choice}") for choice in choices.split("|"))


def of_protocols():
    routes = [*inference_rest.ROUTES, *tfserving_rest.ROUTES, *monitoring.Monitor.routes(mock.Mock())]
    for route, path in itertools.product(routes, _PATHS):
        yield from [("HTTP", f"{route.method} {path}")] if re.fullmatch(route.pattern, path) else []
    for service, methods in (tfserving_rpc.SERVICES | {inference_rpc.SERVICE: inference_rpc.PROCEDURES}).items():
        yield from (("gRPC", f"{service}/{method}") for method in methods)
    yield from (("native", f"takes the op {op}") for op in CONTROL_OPS)


def of_outputs(scratch):
    shutil.copytree(REPO / "tests/formats/1/fleet", scratch := scratch / "fleet")
    team = Team(scratch / "team")
    catalog, census = team.repository.read(), take_census(FolderStore(scratch / "field"), math.inf)
    outputs = {"fleet --json": summarise(census, catalog.channels), "store list --json": upkeep.describe(catalog)}
    places = {"state": scratch / "state", "reports": scratch / "field", "store": team.store, "root": team.root}
    device = Device(scratch, **places).start()
    try:
        outputs |= {"describe": device.client.describe("line"), "status --json": device.status()}
        np.save(scratch / "x.npy", X)
        outputs |= _printed("predict", "line", scratch / "x.npy", "--socket", device.socket)
    finally:
        device.kill()
    signing, folder = ("--store", team.store, "--keys", team.keys), Shelf(scratch / "shelf").line_folder()
    outputs |= _printed("doctor", "disk", "--state", scratch / "state")
    outputs |= _printed("rollout", "line", *signing, "--auto", "--dry-run", "--reports", scratch / "field")
    outputs |= _printed("promote", "line", *signing, "--from", "default", "--to", "beta")
    outputs |= _printed("check", folder, "--engine", "litert", "--threads", 1)
    fresh = Team(scratch / "fresh").init()
    outputs |= _printed("publish", folder, "--store", fresh.store, "--keys", fresh.keys, "--prebuild")
    metrics = monitoring.Monitor(mock.Mock(errors={}, **{"plane.tallies": dict}), lambda: outputs["status --json"])
    yield from (("metrics", f"has the {family.type} {family.name}") for family in metrics.collect())
    for what, value in outputs.items():
        yield from ((what, f"has {path}") for path in _paths(value))


def _printed(command, *arguments):
    return {f"{command} --json": json.loads(fieldmodel(command, *arguments, "--json").stdout)}


def _paths(value, above=""):
    if isinstance(value, list | tuple):
        for item in value:
            yield from _paths(item, above)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{above}{key}"
            # What these hold comes and goes with the moment.
            yield from () if key in ("update", "engines") else _paths(item, f"{above}{key}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        facts = {*of_commands(), *of_settings(), *of_protocols(), *of_outputs(Path(work)), *of_python()}
    print("\n".join(" | ".join(fact) for fact in sorted(facts)))
