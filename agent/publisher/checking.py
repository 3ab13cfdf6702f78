"""Turns a model folder into a release's contents, and builds and proves them as a device would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from agent.host.threads import run_apart
from agent.install import installer, profiling, runtimes
from agent.install.building import BuildLimits, run_builder
from agent.install.installer import ProvedBuild
from agent.ipc.jobs import BUILD_FOLDER, SCAFFOLD_FILE, Done, ScaffoldJob
from agent.pool.launch import WorkerOptions
from agent.publisher import prebuilding, reference_sets
from model_contracts.build import read_build, write_build
from model_contracts.engines import ENGINES, EngineOptions
from model_contracts.errors import ContractError
from model_contracts.file_names import unportable
from model_contracts.folder import is_ready_file, read_config
from model_contracts.release import Contents, Prebuilt

# More threads, and engines that only speed another up, would add nothing to the proof.
_PROVE_ONLY = EngineOptions(threads=1, excluded=tuple(name for name, kind in ENGINES.items() if kind.falls_back_to))


@dataclass(frozen=True)
class CheckedModel:
    contents: Contents
    blobs: Path
    left_out: Done
    # None if no model code was run.
    proved: ProvedBuild | None
    prebuilt: Prebuilt | None = None

    @property
    def build(self) -> Path:
        """The folder of the build that was proved."""
        return self.blobs.with_name(BUILD_FOLDER)


def pack(
    folder: Path,
    work: Path,
    *,
    check: bool,
    on_stage: Callable[[str], None],
    options: EngineOptions | None = None,
    prebuild: Sequence[str] = (),
    reference: Path | None = None,
) -> CheckedModel:
    """`work` is an empty folder that must outlive the result. `prebuild` names exports, and needs `check`.

    Without `options` the model is only proved, and no time goes into finding its fastest engine.
    With `check`, the contents get a profile for drift: of the `reference` set, or else of the samples.
    """
    # A mistake in model.toml should not have to wait for TensorFlow.
    if is_ready_file(read_config(folder).graph.file):
        # Every device takes it as it is.
        prebuild = ()
    if reference:
        reference_sets.require_readable(reference)
    prebuilding.require_engines(prebuild)
    runtimes.require_engine(options or EngineOptions())
    return run_apart(_pack(folder.absolute(), work / "pack", check, on_stage, options, prebuild, reference))


async def _pack(
    folder: Path,
    out: Path,
    check: bool,
    on_stage: Callable[[str], None],
    options: EngineOptions | None,
    prebuild: Sequence[str],
    reference: Path | None,
) -> CheckedModel:
    exports = tuple(dict.fromkeys([*(runtimes.exports_for(options) if options else ["litert"]), *prebuild]))
    packed = await installer.pack(folder, out, exports, BuildLimits(), on_stage, check=check)
    if fault := unportable(file.path for file in packed.contents.files):
        raise ContractError(f"A release must suit Windows too, and {fault}. Rename that in the model folder.")
    if not check:
        return CheckedModel(packed.contents, packed.blobs, packed.left_out, None)
    build = packed.build
    worker_options = WorkerOptions(1, out / "tmp")
    on_stage("proving")
    prebuilt = await prebuilding.prebuild(build, prebuild, packed.blobs, worker_options) if prebuild else None
    if prebuilt and not options:
        # The others have just been proved, and need not be timed as well.
        whole = read_build(build)
        plain = tuple(export for export in whole.exports if export.engine in ("litert", "tensorflow"))
        write_build(build, msgspec.structs.replace(whole, exports=plain))
    proved = await installer.prove(build, worker_options, options or _PROVE_ONLY)
    try:
        profile = await (reference_sets.profile_of(reference, proved) if reference else profiling.of_samples(proved))
    finally:
        await proved.worker.stop()
    contents = packed.contents.with_profile(profile)
    return CheckedModel(contents, packed.blobs, packed.left_out, proved, prebuilt)


def scaffold(folder: Path, work: Path, on_stage: Callable[[str], None]) -> str:
    run_apart(run_builder(ScaffoldJob(str(folder.absolute()), str(work / "scaffold")), BuildLimits(), on_stage))
    return (work / "scaffold" / SCAFFOLD_FILE).read_text("utf-8")
