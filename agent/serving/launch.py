"""Starts a worker's process, with what its engine needs and no more."""

from dataclasses import dataclass
from pathlib import Path

from agent.host.children import Child
from agent.host.sandbox import Priority, Sandbox
from agent.wire.workers import WorkerOrders


@dataclass(frozen=True)
class WorkerLimits:
    threads: int
    scratch: Path
    hang_seconds: float = 20
    confined: bool = True
    priority: Priority = "normal"


def launch(folder: Path, engine: str, limits: WorkerLimits, *, thorough: bool) -> Child:
    orders = WorkerOrders(str(folder), engine, limits.threads, thorough)
    sandbox = Sandbox((str(folder),), str(limits.scratch), limits.confined, limits.priority, oom_score=100)
    return Child("_worker", orders, sandbox)
