"""Runs the installer's steps for a daemon, and looks after the builds in its state folder. These hold:

- A build is synced to the disk and sealed before `prove` returns, so a record never names a partial one.
- A kept build is checked against its seal and proved again whenever a worker starts on it: thoroughly if the software
  or the engine has changed, and otherwise on a few rows. That needs no network, builder or free disk.
- Nothing is deleted while an install is under way, since no record names its files yet.

What to install and when is decided in `agent.update`.
"""

import asyncio
import dataclasses
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from agent.errors import DeviceFault, ReleaseFault
from agent.host import files, memory
from agent.host.sandbox import Priority
from agent.host.threads import in_thread
from agent.host.usage import cores, default_threads, give_back_memory
from agent.install import installer, profiling, runtimes
from agent.install.building import BuildLimits, OnStage, open_build
from agent.install.installer import ProvedBuild, seal_of
from agent.install.selector import start_worker, suits
from agent.install.source import Source
from agent.pool.launch import WorkerOptions
from agent.pool.worker import stopped_on_error
from agent.settings.run import Settings
from agent.state.folder import StateFolder, remove
from agent.state.record import Installed, Offer
from model_contracts.build import CACHE_FOLDER, FORMAT, Build
from model_contracts.engines import DELEGATE, ENGINES, EngineChoice, base_engine
from model_contracts.interface import Labels, breaking_changes
from model_contracts.release import Contents, Manifest
from model_contracts.tensors import Signature


def build_limits(settings: Settings, *, patient: bool = False) -> BuildLimits:
    return BuildLimits(
        settings.build_timeout, settings.build_stall, settings.build_memory, settings.confined, "idle", patient
    )


class DeviceInstaller:
    def __init__(self, settings: Settings, state_folder: StateFolder, source: Source) -> None:
        self.source = source
        self._state_folder = state_folder
        self._settings = settings
        self._worker_options = WorkerOptions(
            1,
            state_folder.scratch,
            settings.hang_timeout,
            settings.confined,
            request_memory=memory.for_requests(settings.max_request),
            delegate=settings.engine_options.delegate,
        )
        # A small device has room for one builder.
        self._building = asyncio.Lock()
        self._sweeping = asyncio.Lock()
        self._installs = 0
        self.held_builds = state_folder.held
        # The ids of releases whose downloads `sweep` must keep, though they are not installed.
        self.wanted: Callable[[], list[str]] = list

    @asynccontextmanager
    async def installing(self) -> AsyncIterator[None]:
        """Files that no record names yet are safe within this. `sweep` waits for a time when there are none."""
        async with self._sweeping:
            self._installs += 1
        try:
            self._state_folder.make_folders()
            yield
        finally:
            self._installs -= 1

    async def sweep(self) -> None:
        async with self._sweeping:
            if not self._installs:
                with suppress(OSError):
                    await in_thread(self._state_folder.collect, self.wanted())
                await in_thread(give_back_memory)

    async def build(
        self,
        manifest: Manifest,
        offer: Offer,
        built: Path | None,
        on_stage: OnStage,
        *,
        patient: bool,
        urgent: bool = False,
    ) -> Path:
        """Returns the build's folder in the state folder. `built` is one that need only be moved there.

        An `urgent` build has callers waiting for it, so it does not leave the CPU to everything else.
        """
        options = self._settings.engine_options
        work = self._state_folder.fresh_work()
        try:
            if built is None:
                runtimes.require_engine(options)
                contents = self._contents_to_build(manifest, offer)
                exports = runtimes.exports_for(options)
                limits = build_limits(self._settings, patient=patient)
                if urgent:
                    limits = dataclasses.replace(limits, priority="low")
                async with self._building:
                    built = await installer.build(contents, self._state_folder.blobs, work, exports, limits, on_stage)
            open_build(built)
            folder = self._state_folder.builds / f"{manifest.name}-{secrets.token_hex(6)}"
            await in_thread(files.replace, built, folder)
            return folder
        finally:
            await in_thread(remove, work)

    def _contents_to_build(self, manifest: Manifest, offer: Offer) -> Contents:
        record = self._state_folder.state_store.record(manifest.name)
        here = next((each for each in record.on_disk() if each.offer == offer), None)
        earlier = self.build_of(here) if here else None
        return without_old_answers(manifest.contents, earlier) if earlier else manifest.contents

    async def prove(self, folder: Path, manifest: Manifest, offer: Offer) -> tuple[Installed, ProvedBuild]:
        """Choose the engine, and make the build durable."""
        settings = self._settings
        try:
            proved = await installer.prove(
                folder,
                self._worker_options,
                settings.engine_options,
                self._benchmark_priority(),
                self._live_threads(manifest.name),
            )
        except (ReleaseFault, DeviceFault) as fault:
            can_build_instead = manifest.prebuilt and runtimes.can_build() and open_build(folder).prebuilt
            if not can_build_instead:
                raise
            self._state_folder.unfit_prebuilt.add(offer.id)
            raise DeviceFault(f"Its prebuilt export is of no use here, so it will be built. {fault}") from None
        async with stopped_on_error(proved.worker):
            await profiling.add_to_build(folder, manifest.contents.profile, proved)
            await in_thread(files.sync_tree, folder, CACHE_FOLDER)
            seal = await in_thread(seal_of, folder)
        software = runtimes.software()
        installed = Installed(
            offer, manifest.lineage, folder.name, seal, proved.engine, proved.note, software, settings.probation
        )
        return installed, proved

    def _benchmark_priority(self) -> Priority:
        """Benchmarks give way to whatever is answering, unless callers are waiting for them."""
        anything_live = self._state_folder.state_store.has_live_model
        return "idle" if anything_live and self._settings.swap != "stop-first" else "normal"

    def _live_threads(self, name: str) -> int | None:
        live = self._state_folder.state_store.record(name).live
        choice = self._choice(live) if live else None
        return choice.threads if choice else None

    async def reopen(
        self, installed: Installed, priority: Priority = "normal", *, spare: bool = False
    ) -> tuple[Installed, ProvedBuild]:
        """Start a worker on a build from before. ReleaseFault means only that it must be built again.

        A `spare` one has one thread and low priority, and is for a build that is being served already.
        """
        folder = self._state_folder.builds / installed.folder
        # Hashing a large build takes as long as starting its worker, so they go side by side.
        checking = self.damage_to(installed)

        async def require_whole() -> None:
            if damage := await checking:
                raise ReleaseFault(damage) from None

        try:
            build = open_build(folder)
            choice = build.choice or EngineChoice(installed.engine, 1)
            threads = 1 if spare else self._threads(build)
            engine = self._engine(installed, choice, threads)
            options = dataclasses.replace(self._worker_options, threads=threads, priority="low" if spare else priority)
            # `proved_with` speaks only for the engine that was chosen, and knows nothing of a delegate's library.
            thorough = runtimes.software() != installed.proved_with or engine != choice.engine or engine == DELEGATE
            worker = await start_worker(folder, engine, options, thorough=thorough)
        except (ReleaseFault, DeviceFault, OSError):
            # Damage is the better explanation, if there is any.
            await require_whole()
            raise
        async with stopped_on_error(worker):
            await require_whole()
        if worker.proof.engine == choice.engine:
            installed = replace(installed, proved_with=runtimes.software())
        build = replace(build, choice=replace(choice, threads=threads))
        return installed, ProvedBuild(build, worker, installed.engine, installed.engine_note)

    def drift_file(self, installed: Installed) -> Path:
        """Outside the seal, and deleted with the build."""
        return self._state_folder.builds / installed.folder / CACHE_FOLDER / "drift.json"

    def damage_to(self, installed: Installed) -> asyncio.Future[str | None]:
        return in_thread(_damage, self._state_folder.builds / installed.folder, installed.seal)

    async def mend_blobs(self, installed: Installed) -> None:
        """Fetch again those of its release that are here, and no longer have their hash."""
        manifest = self._state_folder.manifest(installed.offer.id)
        if manifest and (damaged := await in_thread(self._state_folder.damaged_blobs, manifest)):
            async with self.installing():
                await self.source.fetch_blobs(manifest, damaged)

    def _engine(self, installed: Installed, choice: EngineChoice, threads: int) -> str:
        for recorded in (installed.engine, choice.engine, choice.for_one_thread):
            if recorded and recorded not in ENGINES:
                raise ReleaseFault(f"It was built for {recorded}, which this agent lacks.")
        engine = choice.engine_for(threads)
        return engine if self._settings.engine_options.admits(engine) else base_engine(engine)

    def _threads(self, build: Build) -> int:
        return self._settings.threads or (min(build.choice.threads, cores()) if build.choice else default_threads())

    def is_outdated(self, installed: Installed) -> bool:
        """Whether the rules, the settings or the engines that are installed now call for another build."""
        if self.has_old_rules(installed) and runtimes.can_build():
            return True
        options = self._settings.engine_options
        build = self.build_of(installed)
        if not options.admits(installed.engine):
            return True
        if build is None or build.choice is None:
            return False
        choice = build.choice
        folder = self._state_folder.builds / installed.folder
        now = {engine for engine in runtimes.candidates(options, build) if suits(engine, folder)}
        variants = {engine for engine in choice.among if base_engine(engine) != engine and suits(engine, folder)}
        has_come = not now <= set(choice.among)
        has_gone = not variants <= now
        has_changed = DELEGATE in now and choice.delegate != options.delegate
        return has_come or has_gone or has_changed or (choice.threads_fixed and not options.threads)

    def has_old_rules(self, installed: Installed) -> bool:
        build = self.build_of(installed)
        return build is not None and build.format < FORMAT

    def build_of(self, installed: Installed) -> Build | None:
        """None if it is damaged."""
        with suppress(ReleaseFault, OSError):
            return open_build(self._state_folder.builds / installed.folder)
        return None

    def _choice(self, installed: Installed) -> EngineChoice | None:
        build = self.build_of(installed)
        return build.choice if build else None


def _damage(folder: Path, seal: str) -> str | None:
    try:
        return None if seal_of(folder) == seal else "Its build on disk is damaged."
    except OSError as error:
        return f"Its build cannot be read ({error.strerror})."


def without_old_answers(contents: Contents, earlier: Build) -> Contents:
    """The release as it is to be built again, where `earlier` is a build of it.

    A publisher records TensorFlow's answers to samples that come with none. Those of format 1 hold that builder's
    mistakes, such as a misread Keras layer, and would fail the very build that corrects them. The release does not say
    whose its answers are. But none from elsewhere is to the last bit what a builder that misread the model computed.

    The builder's `_without_doubtful_answers` is another rule. It goes by the model, so it serves a new device too.
    """
    samples = []
    for index, published in enumerate(contents.samples):
        answers = {
            case.label: case.samples.outputs for case in earlier.cases if case.samples.signature == published.signature
        }
        if earlier.format == 1:
            # Only the default signature can have a team's samples.
            seeded = index > 0 or contents.config.acceptance.samples is None
            stale = seeded or answers.get("TensorFlow on the samples") == published.outputs
        else:
            # They were left out when this build was made.
            stale = published.outputs not in answers.values()
        samples.append(replace(published, outputs=()) if stale else published)
    return replace(contents, samples=tuple(samples))


def protect_callers(live: Build, signatures: Sequence[Signature], labels: Labels | None = None) -> None:
    """The `labels` of a release are not known until it has been built."""
    promised = {
        output: _promised_labels(live, output, (labels or {}).get(output, ())) for output in live.of_graph().labels
    }
    if changes := breaking_changes(live.signatures, signatures, promised, labels):
        raise ReleaseFault(
            f"It would break programs that call the live version: {'; '.join(changes)}. "
            "If they are ready for that, publish it again with --breaking."
        )


def _promised_labels(live: Build, output: str, new: Sequence[str]) -> list[str]:
    """Those of the live build, with "" for each class that is free to get another."""
    old = live.of_graph().labels[output]
    from model_contracts.labels import LabelFile

    if live.format == 1 and LabelFile("\n".join(old), output).may_be_numbered:
        # These are a file's raw lines, which only a builder can read. The publisher has compared the two files.
        return [""] * len(old)
    if all(label.isdigit() for label in old):
        return old
    # A build names a class that its file skips by its number. One that now has a name of its own was such a gap.
    taken = set(old)
    filled = {number for number, label in enumerate(new) if label not in taken}
    return ["" if number in filled and label == str(number) else label for number, label in enumerate(old)]
