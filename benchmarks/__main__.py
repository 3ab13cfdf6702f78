"""`make bench`: installs, prepares, measures and reports."""

import json
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

from benchmarks import daemon, footprint, machine, report, scaling, speed, updating
from benchmarks.cache import REPO, TOOLS
from benchmarks.models import reference
from benchmarks.options import parse
from benchmarks.server import BenchError, run_command

_FORMAT = 1
_ON_DIGITS = {
    "throughput": speed.throughput,
    "restart": footprint.restart,
    "memory": footprint.memory,
    "update": updating.update,
    "idle": footprint.idle,
    "clients": scaling.clients,
    "models": scaling.models,
}
_OURS_ALONE = ("update", "clients", "models")


def _install(servers: list[str]) -> None:
    tools = {name.split("-")[0] for name in servers} - {"fieldmodel"}
    if subprocess.run([REPO / "benchmarks/install", *sorted(tools), "plot"]).returncode:
        raise BenchError("Installing failed. The rivals are pinned for Python 3.11 on x86-64.")


def _prepare(options: Namespace, models: list[str]) -> None:
    """Before any server starts, so that the daemon chooses its engine on a quiet machine."""
    for model in models:
        reference(model)
        if options.rebuild:
            shutil.rmtree(daemon.STORES / model, ignore_errors=True)
        if "fieldmodel" in options.servers:
            daemon.installed(model)


def _measure(options: Namespace, file: Path) -> dict:
    """The file is written after each measure, so that a failure loses none of those before it."""
    ours = "fieldmodel" in options.servers
    models = [name for name in options.models if "latency" in options.only and (ours or name != "frame")]
    others = [name for name in options.only if name != "latency" and (ours or name not in _OURS_ALONE)]
    _prepare(options, list(dict.fromkeys([*models, *(["digits"] if others else [])])))
    settings = {name: value for name, value in vars(options).items() if name not in ("out", "earlier")}
    run = {"format": _FORMAT, "machine": machine.describe(), "settings": settings}
    for measure, model in [*(("latency", model) for model in models), *((name, "digits") for name in others)]:
        print(f"Measuring {measure} of {model}", end="", file=sys.stderr, flush=True)
        began = time.monotonic()
        if measure == "latency":
            run.setdefault(measure, {})[model] = speed.latency(options, model)
        else:
            run[measure] = _ON_DIGITS[measure](options)
        print(f": {time.monotonic() - began:.0f} s", file=sys.stderr)
        file.write_text(json.dumps(run, indent=1))
    return run


def _read(file: Path) -> dict:
    try:
        run = json.loads(file.read_text())
    except (OSError, ValueError) as error:
        raise BenchError(f"Cannot read {file}: {error}") from None
    if not isinstance(run, dict) or run.get("format") != _FORMAT:
        raise BenchError(f"{file} is not a results.json of format {_FORMAT}.")
    return run


def main() -> None:
    options = parse()
    options.out.mkdir(parents=True, exist_ok=True)
    raw, picture = (options.out.absolute() / name for name in ("results.json", "results.png"))
    _install([] if options.earlier and not options.again else options.servers)
    run = _read(options.earlier) if options.earlier else _measure(options, raw)
    if options.again:
        run = report.overlaid(run, _measure(options, raw.with_name("again.json")))
    raw.write_text(json.dumps(run, indent=1))
    picture.unlink(missing_ok=True)
    subprocess.run([TOOLS / "plot/bin/python", "-m", "benchmarks.plot", raw, picture], cwd=REPO, check=True)
    (options.out / "results.md").write_text(report.markdown(run, picture.name if picture.exists() else None))
    if options.update_docs:
        page = REPO / "docs/performance.md"
        page.write_text(report.splice(page.read_text(), report.for_manual(run, "performance.png")))
        shutil.copyfile(picture, page.with_suffix(".png"))
    print(f"\n{report.markdown(run, None)}")
    print(f"The results are in {options.out}.", file=sys.stderr)


if __name__ == "__main__":
    run_command(main)
