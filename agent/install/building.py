"""Runs a builder process, watches it, and says whose fault it is if it fails. These hold:

- A builder is judged by CPU time and progress, since on a busy device it is slow without being hung.
- Lack of memory, a kill from outside, and any failure before the model's files are touched are the device's fault.
- Once TensorFlow's export is written the release can be served. A converter that fails after that costs only its own
  export, unless the cause may pass and another try is worth waiting for.
- What a builder leaves is not trusted, since the model's own code has run in it.
"""

import asyncio
import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from agent.errors import DeviceFault, ProtocolError, ReleaseFault, TooLarge
from agent.host import files, usage
from agent.host.children import unless_upgraded
from agent.host.sandbox import PROCESS_TABLE, Priority, Sandbox
from agent.host.sockets import open_stream
from agent.host.threads import in_thread
from agent.install import runtimes
from agent.ipc.children import start_child
from agent.ipc.frames import Decoder
from agent.ipc.jobs import (
    BLOBS_FOLDER,
    BUILD_FOLDER,
    CONTENTS_FILE,
    SCAFFOLD_FILE,
    BuildJob,
    ConvertJob,
    Done,
    Event,
    Job,
    JobFailed,
    PackJob,
    ScaffoldJob,
    Stage,
    StageName,
    is_of_ready_file,
)
from model_contracts.build import Build, Export, read_build, write_build
from model_contracts.engines import EXPORTS
from model_contracts.errors import ContractError
from model_contracts.release import Contents

log = logging.getLogger(__name__)

# Is told in a few words what is being done.
OnStage = Callable[[str], None]

_TICK = 0.5
# Importing the model may take this many times the CPU that starting TensorFlow took, which sizes up the device.
_IMPORT_FACTOR = 8
_IMPORT_SECONDS = 45
_STARVED_SECONDS = 10
# A builder may allocate this many times its memory limit, since libraries never touch much of what they ask for.
_ALLOCATED_FACTOR = 3
# An export that the device can do without may use this share of the memory that is free, and no more.
_SPARE_MEMORY = 0.8
# A builder leaves a tenth of the free disk to other programs, or this much.
_SPARE_DISK = 256 << 20
_DOING: dict[StageName, str] = {
    "start": "starting",
    "read": "reading the model's files",
    "import": "importing the model's code",
    "define": "defining the graph",
    "restore": "restoring variables",
    "probe": "running the samples",
    "export": "exporting",
    "convert": "converting",
}


@dataclass(frozen=True)
class BuildLimits:
    cpu_seconds: float = 3600
    stall_seconds: float = 30
    memory: int | None = None
    confined: bool = True
    priority: Priority = "normal"
    # If the converter runs short of memory, fail, to be tried again, and do not settle for a heavier engine.
    patient: bool = False


def open_build(folder: Path) -> Build:
    try:
        return read_build(folder)
    except (ContractError, FileNotFoundError) as error:
        raise ReleaseFault(f"The builder left no usable build: {error}") from None


async def run_builder(job: Job, limits: BuildLimits, on_stage: OnStage = lambda _: None) -> Done:
    """Raises ReleaseFault or DeviceFault. `job.out` must be a folder for this job alone."""
    if not is_of_ready_file(job):
        runtimes.require_builder("Reading or building this model")
    with unless_upgraded():
        done, limits = await _run(job, limits, on_stage)
        folder = Path(job.out, BUILD_FOLDER)
        if isinstance(job, BuildJob | PackJob) and folder.is_dir():
            await _convert_pending(folder, job.exports, limits, on_stage)
        return done


async def _run(job: Job, limits: BuildLimits, on_stage: OnStage) -> tuple[Done, BuildLimits]:
    """Also returns the limits under which it ran in the end."""
    try:
        done = await _BuilderRun(job, limits, on_stage).run()
    except usage.Starved:
        log.info("The device is too busy for an idle-priority build; building at low priority instead")
        limits = replace(limits, priority="low")
        done = await _BuilderRun(job, limits, on_stage).run()
    _refuse_links(Path(job.out))
    return done, limits


async def _convert_pending(folder: Path, wanted: tuple[str, ...], limits: BuildLimits, on_stage: OnStage) -> None:
    build = open_build(folder)
    if not any(export.pending for export in build.exports):
        return
    exports = []
    for export in build.exports:
        if export.engine in wanted or export.engine == "tensorflow":
            exports.append(await _convert(folder, export.engine, limits, on_stage) if export.pending else export)
    files.patiently(lambda: write_build(folder, msgspec.structs.replace(build, exports=tuple(exports))))


async def _convert(folder: Path, name: str, limits: BuildLimits, on_stage: OnStage) -> Export:
    """However the converter ends, only its export is lost."""
    kind = EXPORTS[name]
    out = folder.with_name("convert")
    if not runtimes.is_installed(kind.converter):
        return Export(name, f"{kind.converter} is not installed. {runtimes.how_to_add(str(kind.extra))}")
    spare = int(_SPARE_MEMORY * (usage.available_memory() or 0))
    if spare:
        limits = replace(limits, memory=min(limits.memory or spare, spare))
    on_stage(f"converting to {kind.title}")
    try:
        await _run(ConvertJob(str(folder), str(out), name), limits, lambda _: None)
        await in_thread(files.replace, out / BUILD_FOLDER / name, folder / name)
    except (ReleaseFault, DeviceFault, OSError) as fault:
        log.info("The export to %s was given up. %s", kind.title, fault)
        return Export(name, str(fault))
    finally:
        await in_thread(files.remove_tree, out)
    return Export(name)


def _refuse_links(out: Path) -> None:
    """We are not confined, so a link that the model's code left would lead us to files that it may not read."""
    for result in (out / BUILD_FOLDER, out / BLOBS_FOLDER, out / CONTENTS_FILE, out / SCAFFOLD_FILE):
        if files.is_link(result) or any(map(files.is_link, result.rglob("*"))):
            raise ReleaseFault("The model's code left a symbolic link among the builder's results.")


def _readable(job: Job) -> tuple[str, ...]:
    if isinstance(job, BuildJob):
        # Not the whole folder of blobs, which holds other models' weights too.
        contents = msgspec.json.decode(Path(job.contents).read_bytes(), type=Contents)
        return (job.contents, *(str(Path(job.blobs, blob.sha256)) for blob in contents.blobs()))
    if isinstance(job, PackJob | ScaffoldJob):
        # Packing forks, and TensorFlow aborts if it cannot read a fork's own /proc entry. A build from a store is
        # kept out of /proc, where the daemon's arguments can be read.
        return (job.folder, *PROCESS_TABLE)
    return (job.folder,)


class _BuilderRun:
    def __init__(self, job: Job, limits: BuildLimits, on_stage: OnStage) -> None:
        files.remove_tree(Path(job.out))
        Path(job.out, "tmp").mkdir(parents=True)
        # `_judge` goes by the memory that it touches. This is for a burst between two looks.
        allocated = limits.memory and _ALLOCATED_FACTOR * limits.memory
        sandbox = Sandbox(_readable(job), job.out, limits.confined, limits.priority, 1000, memory=allocated)
        self._child = start_child("_builder", job, sandbox)
        self._limits = limits
        self._on_stage = on_stage
        self._meter = usage.UsageMeter(self._child.pid)
        self._out = job.out
        self._least_disk = min(shutil.disk_usage(job.out).free // 10, _SPARE_DISK)
        self._stage: StageName = "start"
        # The CPU time that starting TensorFlow took.
        self._start_cpu = 0.0
        # The meter's readings when this stage began.
        self._stage_cpu = 0.0
        self._stage_blocked = 0.0
        self._starvation = usage.StarvationDetector(_STARVED_SECONDS)
        self._outcome: Done | JobFailed | None = None

    async def run(self) -> Done:
        reader, writer = await open_stream(self._child.channel)
        listening = asyncio.create_task(self._listen(reader))
        try:
            while not (await asyncio.wait([self._child.ended], timeout=_TICK))[0]:
                self._judge()
            await asyncio.wait([listening], timeout=5)
            return self._verdict()
        except (ReleaseFault, DeviceFault) as fault:
            only_an_export_is_lost = self._stage == "convert" and not self._outcome
            worth_another_try = isinstance(fault, DeviceFault) and (self._limits.patient or self._was_interrupted())
            if worth_another_try or not only_an_export_is_lost:
                raise
            log.warning("An export was given up. %s", fault)
            return Done()
        finally:
            listening.cancel()
            writer.close()
            await self._child.stop()

    def _was_interrupted(self) -> bool:
        return self._child.ended.done() and self._child.killed_from_outside and not self._child.ran_out_of_memory

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(ConnectionError, ProtocolError, TooLarge):
            async for event, _ in Decoder[Event](Event, max_body=0).stream(reader.read):
                if isinstance(event, Stage):
                    self._begin(event.name)
                else:
                    self._outcome = event

    def _begin(self, stage: StageName) -> None:
        self._meter.sample()
        if stage == "import" and self._stage in ("start", "read") and not self._start_cpu:
            self._start_cpu = self._meter.cpu
        self._stage = stage
        self._stage_cpu = self._meter.cpu
        self._stage_blocked = self._meter.blocked
        self._on_stage(_DOING[stage])

    def _judge(self) -> None:
        meter = self._meter
        limits = self._limits
        doing = _DOING[self._stage]
        meter.sample()
        # Until the model's files are touched, whatever goes wrong is not the release's doing.
        fault = DeviceFault if self._stage == "start" else ReleaseFault
        if limits.memory and meter.memory > limits.memory:
            raise DeviceFault(f"The builder passed its memory limit ({limits.memory} bytes) while {doing}.")
        if usage.memory_is_low():
            raise DeviceFault(f"The builder was stopped while {doing}, because the device is almost out of memory.")
        if shutil.disk_usage(self._out).free < self._least_disk:
            raise DeviceFault(f"The builder was stopped while {doing}, because there is almost no space left on disk.")
        if meter.blocked - self._stage_blocked > limits.stall_seconds:
            raise fault(f"The build hung while {doing}: it did nothing for {limits.stall_seconds:g} s (build_stall).")
        spent = meter.cpu - self._stage_cpu
        if self._stage == "import" and spent > max(_IMPORT_SECONDS, _IMPORT_FACTOR * self._start_cpu):
            raise fault(
                f"The build hung while {doing}: the import had not returned after {spent:.0f} s of CPU time. "
                "Put training code under `if __name__ == '__main__':`."
            )
        if meter.cpu > limits.cpu_seconds:
            raise fault(f"The build hung while {doing}: it used over {limits.cpu_seconds:g} s of CPU (build_timeout).")
        if limits.priority == "idle" and self._starvation.is_starved(meter):
            if not self._outcome:
                raise usage.Starved
            # It has given its verdict, and has only to end.
            self._child.kill()

    def _verdict(self) -> Done:
        if isinstance(self._outcome, Done):
            return self._outcome
        if self._outcome:
            raise self._outcome.as_error()
        ours = self._stage == "start" or self._child.killed_from_outside or self._child.ran_out_of_memory
        message = f"While {_DOING[self._stage]}, the builder {self._child.describe_exit()}."
        raise (DeviceFault if ours else ReleaseFault)(message)
