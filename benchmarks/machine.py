"""The hardware and the versions that a run's figures belong to."""

import os
import platform
import re
import subprocess
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path

import psutil

from benchmarks.cache import REPO, TOOLS


def installed_versions(wanted: tuple[str, ...], *folders: Path) -> dict[str, str]:
    found = distributions(path=list(map(str, folders))) if folders else distributions()
    versions = {each.name.lower().replace("_", "-"): each.version for each in found}
    return {name: versions[name] for name in wanted if name in versions}


def _commit() -> str | None:
    try:
        done = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=REPO, capture_output=True, text=True)
    except OSError:
        return None
    return done.stdout.strip() or None


def describe() -> dict:
    cpu = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    theirs = ("nvidia-pytriton", "mlserver", "tensorflow-cpu", "ai-edge-litert")
    versions = {"fieldmodel": installed_versions(("fieldmodel", "tensorflow", "ai-edge-litert", "onnxruntime", "jax"))}
    for tool in ("triton", "mlserver"):
        if packages := list((TOOLS / tool).glob("lib/python*/site-packages")):
            versions[tool] = installed_versions(theirs, *packages)
    versions["callers"] = installed_versions(("tritonclient",), REPO / ".tools/clients") | installed_versions(
        ("grpcio",)
    )
    return {
        "date": datetime.now(UTC).date().isoformat(),
        "commit": _commit(),
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory": psutil.virtual_memory().total,
        "system": f"Linux {platform.release().split('-')[0]} on {platform.machine()}",
        "python": platform.python_version(),
        # Cores that other programs kept busy just before the run.
        "busy_cores": sum(psutil.cpu_percent(0.5, percpu=True)) / 100,
        "versions": versions,
    }
