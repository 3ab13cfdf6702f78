"""The steps from an offer to a proved worker."""

import asyncio
import functools
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from agent.depot.folder import Depot, remove
from agent.errors import ReleaseFault
from agent.host import files
from agent.host.threads import in_thread
from agent.host.usage import default_threads
from agent.lifecycle import Installed, Offer
from agent.rollout.building import BuildLimits, run_builder
from agent.rollout.proving import Proved, open_build, prove
from agent.rollout.source import Source
from agent.serving.launch import WorkerLimits
from agent.serving.link import Worker
from agent.settings.run import Settings
from agent.wire.jobs import BUILD_FOLDER, BuildJob
from model_contracts.interface import breaking_changes
from model_contracts.release import Manifest
from model_contracts.tensors import Signature


def build_limits(settings: Settings, *, patient: bool = False) -> BuildLimits:
    confined = settings.confinement != "off"
    return BuildLimits(settings.build_timeout, settings.build_stall, settings.build_memory, confined, "idle", patient)


class Installer:
    def __init__(self, settings: Settings, depot: Depot, source: Source) -> None:
        self.source, self._depot, self._settings = source, depot, settings
        threads, confined = settings.threads or default_threads(), settings.confinement != "off"
        self._limits = WorkerLimits(threads, depot.scratch, settings.hang_timeout, confined)
        # A small device has room for one builder.
        self._building = asyncio.Lock()
        self._sweeping = asyncio.Lock()
        self._installs = 0
        self.wanted: Callable[[], list[str]] = list

    @asynccontextmanager
    async def installing(self) -> AsyncIterator[None]:
        """Files that no record names yet are safe within this. `sweep` waits for a time when there are none."""
        async with self._sweeping:
            self._installs += 1
        try:
            self._depot.make_folders()
            yield
        finally:
            self._installs -= 1

    async def sweep(self) -> None:
        async with self._sweeping:
            if not self._installs:
                with suppress(OSError):
                    await in_thread(self._depot.collect, self.wanted())

    async def build(
        self, manifest: Manifest, built: Path | None, on_stage: Callable[[str], None], *, patient: bool
    ) -> Path:
        """Returns the build's folder in the depot. `built` is one that need only be moved there."""
        work, folder = self._depot.fresh_work(), self._depot.builds / f"{manifest.name}-{secrets.token_hex(6)}"
        try:
            if built is None:
                async with self._building:
                    work.mkdir()
                    (contents := work / "contents.json").write_bytes(msgspec.json.encode(manifest.contents))
                    job = BuildJob(str(contents), str(self._depot.blobs), str(work / "out"))
                    await run_builder(job, build_limits(self._settings, patient=patient), on_stage)
                built = work / "out" / BUILD_FOLDER
            open_build(built)
            return built.replace(folder)
        finally:
            remove(work)

    async def prove(self, folder: Path, manifest: Manifest, offer: Offer) -> tuple[Installed, Proved]:
        """Choose the engine, and make the build durable."""
        proved = await prove(folder, self._limits)
        try:
            await in_thread(files.sync_tree, folder)
            seal, software = await in_thread(files.tree_digest, folder), await in_thread(_software)
        except BaseException:
            await proved.worker.stop()
            raise
        probation = self._settings.probation
        return Installed(
            offer, manifest.lineage, folder.name, seal, proved.engine, proved.note, software, probation
        ), proved

    async def reopen(self, installed: Installed) -> tuple[Installed, Proved]:
        """Start a worker on a build from before. ReleaseFault means only that it must be built again."""
        folder = self._depot.builds / installed.folder
        try:
            seal, software = await in_thread(lambda: (files.tree_digest(folder), _software()))
        except OSError as error:
            raise ReleaseFault(f"Its build cannot be read ({error.strerror}).") from None
        if seal != installed.seal:
            raise ReleaseFault("Its build on disk is damaged.")
        build = open_build(folder)
        worker = await Worker.start(folder, installed.engine, self._limits, thorough=software != installed.proved_with)
        return replace(installed, proved_with=software), Proved(build, worker, installed.engine, installed.engine_note)


def protect_callers(live: Sequence[Signature], new: Sequence[Signature]) -> None:
    if changes := breaking_changes(live, new):
        raise ReleaseFault(
            f"It would break programs that call the live version: {'; '.join(changes)}. "
            "If they are ready for that, publish it again with --breaking."
        )


@functools.cache
def _software() -> str:
    from importlib import metadata

    versions = []
    for package in ("fieldmodel", "ai-edge-litert", "tensorflow"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return ", ".join(versions)
