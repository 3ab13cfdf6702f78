"""Finds the engine that serves a new build: the first whose worker gets every case right."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from agent.errors import DeviceFault, ReleaseFault
from agent.serving.launch import WorkerLimits
from agent.serving.link import EngineUnusable, Worker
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
    blame: type[ReleaseFault | DeviceFault] = ReleaseFault
    for export in (export for export in build.exports if export.engine in _TITLES):
        title = _TITLES[export.engine]
        if export.problem:
            notes.append(f"{title} cannot take this graph: {export.problem}")
            continue
        try:
            worker = await Worker.start(folder, export.engine, limits, thorough=True)
        except ReleaseFault as fault:
            notes.append(f"{title} failed its proof: {fault}")
            continue
        except EngineUnusable as fault:
            notes.append(f"{title} does not work on this machine: {fault}")
            blame = DeviceFault
            continue
        for other in _TITLES.keys() - {export.engine}:
            shutil.rmtree(folder / other, ignore_errors=True)
        return Proved(build, worker, export.engine, " ".join(notes) or None)
    raise blame(" ".join(notes))
