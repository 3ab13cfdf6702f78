"""Installs PyTorch and JAX, has a daemon build ResNet-50, and times them in turn on one card."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from benchmarks import machine, stats
from benchmarks.cache import CACHE, REPO, TOOLS, cached, fingerprint
from benchmarks.daemon import Daemon, installed
from benchmarks.models import model_folder, reference
from benchmarks.options import positive
from benchmarks.report import spread, table
from benchmarks.rig import Rig
from benchmarks.routes import Route
from benchmarks.server import BenchError, run_command
from benchmarks.targets import milliseconds

_MODEL = "resnet50"
_TITLES = {"engine": "Our engine, in process", "client": "Our daemon, through `Client`"}


def _card() -> str:
    if not shutil.which("nvidia-smi"):
        raise BenchError("There is no nvidia-smi, so no NVIDIA GPU. To try the benchmark itself, add BENCH=--cpu.")
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    return " / ".join(subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines())


def _torch_weights() -> Path:
    def fold(folder: Path) -> None:
        command = ["-m", "benchmarks.gpu.weights", model_folder(_MODEL) / "model.keras", folder / "weights.npz"]
        subprocess.run([sys.executable, *command], cwd=REPO, check=True)

    key = fingerprint([Path(__file__).with_name("weights.py")], reference(_MODEL).name)
    return cached(CACHE / "torch", key, fold) / "weights.npz"


def _measure(options: argparse.Namespace) -> dict:
    flags = ("--engine", "xla-fp16" if options.cpu else "xla-cuda-fp16")
    source, weights, figures = installed(_MODEL, flags), _torch_weights(), {}
    with Rig(options) as rig:
        daemon = Daemon("fieldmodel", _MODEL, rig.folder / "daemon", source=source, flags=flags)
        rig.callback(daemon.stop)
        build = shutil.copytree(next(source.glob("state/builds/*")), rig.folder / "build")
        daemon.start()
        routes = [
            Route("pytorch", "cpu" if options.cpu else "cuda", _MODEL, str(weights)),
            Route("fieldmodel", "engine", _MODEL, str(build)),
            daemon.routes[0],
        ]
        for rows in options.batches:
            callers = [rig.caller(replace(route, rows=rows, fp16=True), daemon) for route in routes]
            for caller in callers:
                caller.do("first_answer")
            rounds = defaultdict(list)
            for caller in stats.turns(callers, options.rounds):
                rounds[_TITLES.get(caller.route.protocol, "PyTorch")].append(caller.do("timed", 0.5))
            figures[rows] = {title: stats.of_calls(each) for title, each in rounds.items()}
            for caller in callers:
                caller.close()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser("make bench-gpu BENCH=", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run on the CPU, only to try the benchmark itself")
    parser.add_argument("--batches", type=positive(int), nargs="+", default=[1, 64], metavar="ROWS")
    parser.add_argument("--rounds", type=positive(int), default=15, metavar="N")
    parser.add_argument("--out", type=Path, default=REPO / "build/bench", metavar="FOLDER")
    options = parser.parse_args()
    card, jax = ("the CPU", "jax") if options.cpu else (_card(), "jax-cuda")
    if subprocess.run([REPO / "benchmarks/gpu/install", "torch", jax]).returncode:
        raise BenchError("Installing PyTorch and JAX failed.")
    sys.path.append(str(TOOLS / jax))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TOOLS / jax)]))
    run = {"format": 1, "card": card, "machine": machine.describe(), "batches": _measure(options)}
    run["machine"]["versions"]["pytorch"] = machine.installed_versions(("torch",), TOOLS / "torch")
    rows = [
        [str(size), title, spread(figure, milliseconds), f"{each['PyTorch']['median'] / figure['median']:.2f}"]
        for size, each in run["batches"].items()
        for title, figure in each.items()
    ]
    text = table(["Batch", f"ResNet-50 in FP16 on {card}", "Host to host", "Speed, with PyTorch as 1"], rows)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "gpu.json").write_text(json.dumps(run, indent=1))
    (options.out / "gpu.md").write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    run_command(main)
