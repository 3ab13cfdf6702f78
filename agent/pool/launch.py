"""Starts a worker's process, with what its engine needs and no more."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from agent.host.sandbox import Priority, Sandbox
from agent.ipc.children import WorkerProcess, start_worker
from agent.ipc.workers import WorkerSpec
from agent.pool import scratch
from model_contracts.build import CACHE_FOLDER
from model_contracts.engines import DELEGATE, ENGINES, Delegate


@dataclass(frozen=True)
class WorkerOptions:
    threads: int
    # Each worker gets a folder in it.
    scratch: Path
    hang_seconds: float = 20
    confined: bool = True
    priority: Priority = "normal"
    # For engine benchmarks: time calls of this many rows, and give up on a start that gets no time on a CPU.
    timed_rows: int = 0
    may_starve: bool = False
    # It has idle priority until `Worker.leave_idle`, so that its start takes no CPU from the version before it.
    starts_idle: bool = False
    # What requests may take, beyond what the proof took. With None there is no limit.
    request_memory: int | None = None
    # Only the engine that runs it is given it.
    delegate: Delegate | None = None


def launch(folder: Path, engine: str, options: WorkerOptions, *, thorough: bool) -> WorkerProcess:
    delegate = options.delegate if engine == DELEGATE else None
    spec = WorkerSpec(
        str(folder), engine, options.threads, thorough, options.timed_rows, options.request_memory, delegate
    )
    kind = ENGINES[engine]
    cache = str(folder / CACHE_FOLDER / engine) if kind.compiles else None
    if cache:
        # A confined worker may write in its cache, but cannot create it. It can also do without one.
        with suppress(OSError):
            Path(cache).mkdir(parents=True, exist_ok=True)
    # Short of memory, the worker that answers callers is the last to go.
    score = 100 if options.priority == "normal" else 500
    priority = "idle" if options.starts_idle else options.priority
    own = scratch.new_folder(options.scratch)
    sandbox = Sandbox((str(folder),), str(own), options.confined, priority, score, cache, bool(kind.gpu))
    if delegate:
        # A bare name is found among the system's libraries. Any other may need those beside it.
        library = Path(delegate.library)
        beside = [str(library.resolve().parent), str(library.parent)] if library.is_absolute() else []
        sandbox = replace(sandbox, readable=(*sandbox.readable, *beside), devices=delegate.devices)
    return start_worker(spec, sandbox)
