"""Finds the engine that serves a new build: the first whose worker gets every case right."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from agent.errors import ReleaseFault
from agent.serving.link import Worker, WorkerLimits
from model_contracts.build import Build, read_build
from model_contracts.errors import ContractError

_TITLES = {"litert": "LiteRT", "tensorflow": "TensorFlow"}


@dataclass(frozen=True)
class Proved:
    build: Build
    worker: Worker
    engine: str
    # Why no lighter engine serves.
    note: str | None


def open_build(folder: Path) -> Build:
    try:
        return read_build(folder)
    except (ContractError, FileNotFoundError) as error:
        raise ReleaseFault(f"The builder left no usable build: {error}") from None


async def prove(folder: Path, limits: WorkerLimits) -> Proved:
    """Raises ReleaseFault or DeviceFault. Deletes the exports that are not needed."""
    build, notes = open_build(folder), []
    for export in build.exports:
        title = _TITLES.get(export.engine, export.engine)
        if export.problem:
            notes.append(f"{title} cannot take this graph: {export.problem}")
            continue
        try:
            worker = await Worker.start(folder, export.engine, limits, thorough=True)
        except ReleaseFault as fault:
            notes.append(f"{title} failed its proof: {fault}")
            continue
        for other in build.exports:
            if other is not export:
                shutil.rmtree(folder / other.engine, ignore_errors=True)
        return Proved(build, worker, export.engine, " ".join(notes) or None)
    raise ReleaseFault(" ".join(notes))
