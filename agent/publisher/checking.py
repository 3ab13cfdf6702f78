"""Turns a model folder into a release's contents, and builds and proves them as a device would."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from agent.rollout import candidates
from agent.rollout.building import BuildLimits, run_builder
from agent.rollout.proving import Proved, prove
from agent.serving.launch import WorkerLimits
from agent.wire.jobs import BLOBS_FOLDER, BUILD_FOLDER, CONTENTS_FILE, SCAFFOLD_FILE, Done, PackJob, ScaffoldJob
from model_contracts.engines import Wishes
from model_contracts.folder import read_config
from model_contracts.release import Contents


@dataclass(frozen=True)
class Packed:
    contents: Contents
    blobs: Path
    left_out: Done
    # None if no model code was run.
    proved: Proved | None


def pack(
    folder: Path, work: Path, *, check: bool, on_stage: Callable[[str], None], wishes: Wishes | None = None
) -> Packed:
    """`work` is an empty folder that must outlive the result."""
    # A mistake in model.toml should not have to wait for TensorFlow.
    read_config(folder)
    return asyncio.run(_pack(folder.absolute(), work / "pack", check, on_stage, wishes or Wishes()))


async def _pack(folder: Path, out: Path, check: bool, on_stage: Callable[[str], None], wishes: Wishes) -> Packed:
    job = PackJob(str(folder), str(out), check, candidates.exports_for(wishes))
    left_out = await run_builder(job, BuildLimits(), on_stage)
    contents = msgspec.json.decode((out / CONTENTS_FILE).read_bytes(), type=Contents)
    proved = None
    if check:
        on_stage("proving")
        proved = await prove(out / BUILD_FOLDER, WorkerLimits(1, out / "tmp"), wishes)
        await proved.worker.stop()
    return Packed(contents, out / BLOBS_FOLDER, left_out, proved)


def scaffold(folder: Path, work: Path, on_stage: Callable[[str], None]) -> str:
    asyncio.run(run_builder(ScaffoldJob(str(folder.absolute()), str(work / "scaffold")), BuildLimits(), on_stage))
    return (work / "scaffold" / SCAFFOLD_FILE).read_text("utf-8")
