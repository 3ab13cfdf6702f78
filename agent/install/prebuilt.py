"""Makes a build from a release's own exports, with no builder and no TensorFlow."""

import shutil
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import msgspec
from msgspec.structs import replace

from agent.errors import ReleaseFault
from agent.host.names import fault_in
from agent.install import runtimes
from model_contracts.build import CASES_FOLDER, FORMAT, HOOKS_FOLDER, Build, Case, Export, write_build
from model_contracts.engines import ENGINES, EngineOptions
from model_contracts.release import READY_FILES, ExportFile, Manifest, UnsupportedRelease

_SLIM = "This device has no TensorFlow, so it cannot build a model"


def exports_to_take(manifest: Manifest, options: EngineOptions, *, preferred: bool) -> list[str]:
    """Empty if this machine is to build the release itself. Raises if it can do neither."""
    if READY_FILES in manifest.contents.requires:
        return []
    prebuilt = manifest.prebuilt
    slim = not runtimes.can_build()
    is_current = prebuilt is not None and prebuilt.format == FORMAT
    if not slim and not (preferred and is_current):
        return []
    if prebuilt and prebuilt.format > FORMAT:
        raise UnsupportedRelease(
            f"Its exports have format {prebuilt.format}, which this agent lacks. Upgrade fieldmodel."
        )
    runnable = list(dict.fromkeys(ENGINES[engine].export for engine in runtimes.engines_for(options)))
    offered = [export.name for export in prebuilt.exports] if prebuilt else []
    usable = [name for name in runnable if name in offered]
    if usable or not slim:
        return usable
    if not runnable:
        problem = runtimes.absence(options.engine if options.engine in ENGINES else "litert")
        raise UnsupportedRelease(f"{_SLIM}, and it has no engine that its settings allow: {problem}")
    has = f"only exports that it does not run ({', '.join(offered)})" if offered else "no prebuilt export"
    flag = "--prebuild" if "litert" in runnable else f"--prebuild-for {runnable[0]}"
    raise ReleaseFault(f"{_SLIM}, and the release has {has}. Publish it again with {flag}.")


def assemble(manifest: Manifest, names: Sequence[str], blobs: Path, folder: Path) -> Path:
    """`blobs` holds all of `manifest.prebuilt_blobs(names)`, checked. `folder` is new."""
    assert manifest.prebuilt is not None
    contents = manifest.contents
    try:
        build = msgspec.json.decode((blobs / manifest.prebuilt.build.sha256).read_bytes(), type=Build)
    except msgspec.DecodeError as error:
        raise ReleaseFault(f"The description of its exports is malformed: {error}.") from None
    answered = {samples.signature for samples in contents.samples if samples.outputs}
    if unproved := [each.name for each in build.of_graph().signatures if each.name not in answered]:
        raise ReleaseFault(f"It has no answers to prove signature {unproved[0]!r} against.")
    for tensor in (tensor for samples in contents.samples for tensor in samples.tensors()):
        shutil.copyfile(blobs / tensor.blob.sha256, _place(folder / CASES_FOLDER, tensor.blob.sha256))
    hooks = [file.path for file in manifest.hook_files()]
    parts = [f"{export.name}/{part.path}" for export in manifest.prebuilt.exports for part in export.files]
    if fault := fault_in(hooks) or fault_in(parts):
        raise ReleaseFault(f"It cannot be unpacked here: {fault}. Rename that, and publish again.")
    for file in manifest.hook_files():
        shutil.copyfile(blobs / file.blob.sha256, _place(folder / HOOKS_FOLDER, file.path))
    for export in (export for export in manifest.prebuilt.exports if export.name in names):
        for part in export.files:
            _join(part, blobs, _place(folder / export.name, part.path))
    cases = tuple(Case("the samples", samples) for samples in contents.samples)
    exports = tuple(map(Export, names))
    terms = contents.config.acceptance
    write_build(folder, replace(build, exports=exports, cases=cases, acceptance=terms, prebuilt=True, choice=None))
    return folder


def _place(folder: Path, path: str) -> Path:
    inner = PurePosixPath(path)
    if inner.is_absolute() or ".." in inner.parts or not inner.parts or "\0" in path:
        raise ReleaseFault(f"The release has a file at {path!r}, which leads out of its folder.")
    (folder / inner).parent.mkdir(parents=True, exist_ok=True)
    return folder / inner


def _join(file: ExportFile, blobs: Path, target: Path) -> None:
    with target.open("wb") as out, (blobs / file.rest.sha256).open("rb") as rest:
        for piece in file.pieces:
            out.write(rest.read(max(piece.at - out.tell(), 0)))
            with (blobs / piece.blob.sha256).open("rb") as source:
                shutil.copyfileobj(source, out)
        shutil.copyfileobj(rest, out)
