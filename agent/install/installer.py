"""The installer: the steps from a release or a model folder to a proved worker, in the order in which they run.

    a release:       read_manifest -> download -> build (unless it was prebuilt) -> prove
    a model folder:  pack, which also builds                                     -> prove

Everything that runs a model takes these steps. Callers differ only in where they keep the result: a daemon in its state
folder (`device`), bulk jobs and Spark in the user's cache (`cache`), and `check` and `publish` nowhere. These hold:

- A build answers nobody until it has been proved on this machine, on the engine that serves it.
- None of the model's code runs in this process. It runs in a confined builder, and then in confined workers.
- ReleaseFault means that the release is wrong, and trying again is useless. DeviceFault, StoreError and OSError say
  nothing against it. BuildFault is a ReleaseFault that damage to the build's own files could also explain.
- A build is made in a work folder that the caller provides and deletes. So a step can be cancelled or killed at any
  moment, and a folder that has been moved out of there is a whole build.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from agent.errors import DeviceFault, ReleaseFault
from agent.host import files
from agent.host.sandbox import Priority
from agent.host.threads import in_thread
from agent.install import prebuilt, runtimes
from agent.install.building import BuildLimits, OnStage, open_build, run_builder
from agent.install.selector import EngineSelector, explain
from agent.ipc.jobs import (
    BLOBS_FOLDER,
    BUILD_FOLDER,
    CONTENTS_FILE,
    RELEASE_FOLDER,
    WORK_FOLDER,
    BuildJob,
    Done,
    PackJob,
)
from agent.pool.launch import WorkerOptions
from agent.pool.worker import Worker, stopped_on_error
from model_contracts.build import CACHE_FOLDER, Build, write_choice
from model_contracts.engines import ENGINES, EXPORTS, EngineOptions, base_engine
from model_contracts.errors import ContractError
from model_contracts.release import Blob, Contents, File, Manifest, UnsupportedRelease, decode_manifest

log = logging.getLogger(__name__)

# Gets blobs into the folder of blobs, checked. It is also told about how many bytes the build will need beside them.
Fetch = Callable[[list[Blob], int], None]


class BuildFault(ReleaseFault):
    """The release is at fault, unless this build's files were damaged before they were sealed. Another build tells."""


def read_manifest(data: bytes, name: str, version: int) -> Manifest:
    """`data` has been checked against the store's signatures. Raises UnsupportedRelease if this agent is too old."""
    try:
        manifest = decode_manifest(data)
    except UnsupportedRelease:
        raise
    except ContractError as error:
        raise ReleaseFault(str(error)) from None
    if (manifest.name, manifest.version) != (name, version):
        raise ReleaseFault(f"Its manifest is that of {manifest.name!r} version {manifest.version}.")
    return manifest


def download(
    manifest: Manifest, fetch: Fetch, blobs: Path, work: Path, options: EngineOptions, *, prefer_prebuilt: bool
) -> Path | None:
    """Fetch what this machine needs of the release. Returns a prebuilt build, or None if `build` is next."""
    # Only a caller that reads a store should pay for importing it.
    from agent.store.backend import Missing
    from agent.store.transfer import CutShort, Damaged

    exports = prebuilt.exports_to_take(manifest, options, preferred=prefer_prebuilt)
    if exports:
        needed = manifest.prebuilt_blobs(exports)
        try:
            fetch(needed, sum(blob.size for blob in needed))
            return prebuilt.assemble(manifest, exports, blobs, work / BUILD_FOLDER)
        except (ReleaseFault, Missing, Damaged) as error:
            # A poor link is no reason to download the weights as well.
            if isinstance(error, CutShort) or not runtimes.can_build():
                raise
            log.warning("%s version %d will be built here. %s", manifest.name, manifest.version, error)
    # A build holds TensorFlow's export and the others at once.
    copies = 1 + max(len(runtimes.exports_for(options)), 1)
    weights = sum(weight.blob.size for weight in manifest.contents.weights)
    fetch(manifest.contents.blobs(), copies * weights)
    return None


async def build(
    contents: Contents, blobs: Path, work: Path, exports: tuple[str, ...], limits: BuildLimits, on_stage: OnStage
) -> Path:
    """Build a release whose blobs have been downloaded. Returns the build's folder, which is in `work`."""
    work.mkdir(exist_ok=True)
    (work / CONTENTS_FILE).write_bytes(msgspec.json.encode(contents))
    out = work / "out"
    given = [work / CONTENTS_FILE, *(blobs / blob.sha256 for blob in contents.blobs())]
    before = await in_thread(_identities, given)
    if [sha256 for _, sha256 in before[1:]] != [path.name for path in given[1:]]:
        raise DeviceFault("Its files on the disk changed after they were downloaded.")

    async def require_unchanged() -> None:
        """Neither a build nor a failure says anything of the release, if the builder read something else."""
        if await in_thread(_identities, given) != before:
            raise DeviceFault("Its files on the disk changed while it was being built.") from None

    try:
        await run_builder(BuildJob(str(work / CONTENTS_FILE), str(blobs), str(out), exports), limits, on_stage)
    except ReleaseFault as fault:
        await require_unchanged()
        if await in_thread(_may_have_read_damage, out, contents):
            raise BuildFault(str(fault)) from None
        raise
    await require_unchanged()
    with before_the_seal():
        open_build(out / BUILD_FOLDER)
    return out / BUILD_FOLDER


def _may_have_read_damage(out: Path, contents: Contents) -> bool:
    """Whether a builder that failed had files of its own that no hash vouches for, or that have lost theirs."""
    copies = out / WORK_FOLDER / RELEASE_FOLDER

    def is_whole(file: File) -> bool:
        copy = copies / file.path
        return copy.is_file() and files.file_digest(copy) == file.blob.sha256

    return (out / BUILD_FOLDER).exists() or (copies.is_dir() and not all(map(is_whole, contents.files)))


@contextmanager
def before_the_seal() -> Iterator[None]:
    """For whatever judges a release by a build that has no seal yet."""
    try:
        yield
    except ReleaseFault as fault:
        raise BuildFault(str(fault)) from None


def _identities(paths: list[Path]) -> list[tuple[int, str]]:
    """The inode counts too: a sandbox does not let a builder read a file that has replaced the one it was given."""
    try:
        return [(path.stat().st_ino, files.file_digest(path)) for path in paths]
    except FileNotFoundError:
        raise DeviceFault("One of its downloaded files has been deleted from the disk.") from None


@dataclass(frozen=True)
class PackResult:
    contents: Contents
    blobs: Path
    # It is there only if `check` was set.
    build: Path
    left_out: Done


async def pack(
    folder: Path, work: Path, exports: tuple[str, ...], limits: BuildLimits, on_stage: OnStage, *, check: bool = True
) -> PackResult:
    """Make a release's contents of a model folder. With `check`, also build them as `build` would."""
    left_out = await run_builder(PackJob(str(folder), str(work), check, exports), limits, on_stage)
    contents = msgspec.json.decode((work / CONTENTS_FILE).read_bytes(), type=Contents)
    return PackResult(contents, work / BLOBS_FOLDER, work / BUILD_FOLDER, left_out)


@dataclass(frozen=True)
class ProvedBuild:
    build: Build
    # It is running, and is the caller's to stop.
    worker: Worker
    # As users see it.
    engine: str
    # Why no lighter engine serves, and why no GPU does.
    note: str | None


async def prove(
    folder: Path,
    worker_options: WorkerOptions,
    options: EngineOptions,
    priority: Priority | None = None,
    usual_threads: int | None = None,
) -> ProvedBuild:
    """Choose an engine, write the choice into the build, and delete what only the other engines need."""
    await in_thread(files.remove_tree, folder / CACHE_FOLDER)
    given = await in_thread(seal_of, folder)
    choice, worker = await EngineSelector(folder, worker_options, options, priority, usual_threads).run()
    async with stopped_on_error(worker):
        # Otherwise the seal would vouch for bytes that no worker has proved.
        if await in_thread(seal_of, folder) != given:
            raise DeviceFault("Its build on the disk changed while it was being proved.")
        files.patiently(lambda: write_choice(folder, choice))
        chosen = open_build(folder)
        unused = [folder / name for name in EXPORTS if name != ENGINES[choice.engine].export]
        unused += [folder / CACHE_FOLDER / engine for engine in ENGINES if engine != choice.engine]
        for path in filter(Path.exists, unused):
            await in_thread(files.remove_tree, path)
    return ProvedBuild(chosen, worker, base_engine(choice.engine), explain(choice))


def seal_of(folder: Path) -> str:
    """The hash by which a kept build is known to be whole. It leaves out what workers write."""
    return files.tree_digest(folder, CACHE_FOLDER)
