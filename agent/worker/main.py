"""The worker's life: load, prove, then answer until the supervisor hangs up."""

import gc
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from agent import engines
from agent.errors import DeviceFault
from agent.host import huge_pages, memory, transport, usage
from agent.ipc import frames
from agent.ipc.frames import Reply
from agent.ipc.worker_status import WorkerStatus
from agent.ipc.workers import LoadFailure, LoadResult, Proof, WorkerSpec
from agent.worker.connections import WorkerLoop
from agent.worker.hooks import hook_behind
from agent.worker.model import Model, describe_error
from agent.worker.proof import prove
from model_contracts.build import read_build


def main(spec: WorkerSpec, channel: transport.Connection, passed: list[int]) -> None:
    """`passed` are the descriptors that `agent.ipc.children.start_worker` sends."""
    page, wide, grants = passed
    status = WorkerStatus.attach(page)
    transport.close(page)
    # Our own code has loaded, so from here on a crash may be the build's fault.
    status.beat()
    # `agent.cli.main` turned the collector off for the imports.
    gc.freeze()
    gc.enable()
    try:
        model, proof = load(spec, status.beat)
    except Exception as error:
        frames.send(channel, Reply(result=LoadResult(failure=_as_failure(error))))
        return
    usage.give_back_memory()
    # What is loaded stays, so no collection need spend a caller's time on it.
    gc.freeze()
    if not proof.accelerated:
        huge_pages.gather_in_background()
    # A GPU's driver allocates address space that says nothing about memory.
    share = None if proof.accelerated else spec.request_memory
    limit = memory.GrowthLimit(memory.for_worker(share)) if share else None
    frames.send(channel, Reply(result=LoadResult(proof)))
    with suppress(ConnectionError):
        sockets = channel, transport.adopt(wide), transport.adopt(grants)
        WorkerLoop(model, status, *sockets, limit, Path(spec.folder)).run()


def load(spec: WorkerSpec, on_progress: Callable[[], None]) -> tuple[Model, Proof]:
    folder = Path(spec.folder)
    build = read_build(folder)
    engine = engines.load(spec.engine, folder, build.of_graph(), spec.threads, spec.delegate)
    model = Model(build, folder, engine, on_progress)
    return model, prove(model, engine, spec)


def _as_failure(error: Exception) -> LoadFailure:
    """Whose fault it is that `load` raised this."""
    if isinstance(error, engines.Unusable):
        return LoadFailure(str(error), "engine")
    if isinstance(error, ImportError):
        return LoadFailure(f"{describe_error(error)}. Install fieldmodel again.", "engine")
    if hook_behind(error):
        return LoadFailure(describe_error(error), "hook")
    is_devices_fault = isinstance(error, MemoryError | OSError | DeviceFault)
    return LoadFailure(describe_error(error), "device" if is_devices_fault else "release")
