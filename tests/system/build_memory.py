"""Measures the memory that building and proving a model folder takes, in real confined processes."""

import os
import subprocess
import sys

from tests.support.processes import REPO

_MEGABYTE = 1_000_000

# The kernel keeps each process's peak, so no moment is missed. RSS is never below PSS.
_INSTALL = """
import asyncio, resource, sys
from pathlib import Path
from agent.install import installer
from agent.install.building import BuildLimits
from agent.pool.launch import WorkerOptions
from model_contracts.engines import EngineOptions

async def install(folder, work):
    packed = await installer.pack(folder, work, ("litert",), BuildLimits(stall_seconds=300), lambda stage: None)
    proved = await installer.prove(packed.build, WorkerOptions(1, work / "scratch"), EngineOptions(threads=1))
    await proved.worker.stop()
    print([each.problem for each in proved.build.choice.benchmarks if each.problem], file=sys.stderr)
    print(sum(each.blob.size for each in packed.contents.weights), resource.getrusage(resource.RUSAGE_CHILDREN)[2])

asyncio.run(install(*map(Path, sys.argv[1:])))
"""
# Packing works in a fork, beside which the builder itself keeps up to this much that the two do not share.
_BESIDE_THE_FORK = 120 * _MEGABYTE


def _python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(REPO / ".tools/engines")}
    done = subprocess.run([sys.executable, *arguments], cwd=REPO, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def write_models(folder, megabytes, names):
    _python("-m", "tests.system.heavy_models", folder, str(megabytes), *names)


def assert_within_bound(folder, work):
    """It is packed and checked as by a publisher, built as by a device, and proved on every engine."""
    done = _python("-c", _INSTALL, folder, work)
    assert done.stderr.splitlines()[-1] == "[]", "An engine was dropped."
    weights, kibibytes = map(int, done.stdout.split())
    peak = kibibytes * 1024 + _BESIDE_THE_FORK
    print(f"{folder.name}: {weights // _MEGABYTE} MB of weights, {kibibytes * 1024 // _MEGABYTE} MB at the peak")
    assert weights < peak <= 600 * _MEGABYTE + 4 * weights
