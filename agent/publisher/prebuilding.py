"""Turns a build's exports into blobs of a release, cut so that each large weight is a blob of its own."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from agent.errors import DeviceFault, FieldmodelError, ReleaseFault
from agent.install import runtimes
from agent.pool.launch import WorkerOptions
from agent.pool.worker import Worker
from model_contracts import tflite
from model_contracts.build import FORMAT, read_build
from model_contracts.engines import EXPORTS
from model_contracts.release import Blob, ExportFile, ExportPiece, Prebuilt, PrebuiltExport, digest

# Smaller weights would cost more as lines of the manifest than they could save.
_PIECE_BYTES = 16 << 10


def require_engines(names: Sequence[str]) -> None:
    """Fail now, and not after a long build, if an export could not be proved here."""
    for name in names:
        if absence := runtimes.absence(name):
            raise FieldmodelError(f"An export to {EXPORTS[name].title} has to be proved here, but {absence}")
        kind = EXPORTS[name]
        if kind.extra and not runtimes.is_installed(kind.converter):
            raise FieldmodelError(
                f"An export to {kind.title} needs {kind.converter}. {runtimes.how_to_add(kind.extra)}"
            )


async def prebuild(folder: Path, names: Sequence[str], blobs: Path, worker_options: WorkerOptions) -> Prebuilt:
    """Each export must pass every case. The engine that proves it has the same name."""
    build = read_build(folder)
    for name in names:
        problem = next(export.problem for export in build.exports if export.engine == name)
        if not problem:
            try:
                worker = await Worker.start(folder, name, worker_options, thorough=True)
                await worker.stop()
            except (ReleaseFault, DeviceFault) as fault:
                problem = f"It failed its proof: {fault}"
        if problem:
            raise FieldmodelError(
                f"The model cannot be prebuilt for {EXPORTS[name].title}. {problem} Nothing was published. "
                "Change the model, or publish it without that export for devices that have TensorFlow."
            )
    # The device makes its cases from the release's samples. Without them this seldom changes, and is seldom sent.
    described = replace(build, exports=(), cases=(), variables_used=(), warnings=(), prebuilt=True)
    exports = (PrebuiltExport(name, tuple(_files(folder / name, blobs))) for name in names)
    return Prebuilt(FORMAT, _put(msgspec.json.encode(described), blobs), tuple(exports))


def _files(export: Path, blobs: Path) -> Iterator[ExportFile]:
    for path in sorted(export.rglob("*"), key=lambda path: path.parts):
        if path.is_file():
            yield _cut(path, path.relative_to(export).as_posix(), blobs)


def _cut(path: Path, name: str, blobs: Path) -> ExportFile:
    data = memoryview(path.read_bytes())
    rest = bytearray()
    pieces = []
    done = 0
    buffers = sorted(set(tflite.buffers(data))) if path.suffix == ".tflite" else []
    for start, size in buffers:
        if size >= _PIECE_BYTES and start >= done:
            rest += data[done:start]
            pieces.append(ExportPiece(start, _put(data[start : start + size], blobs)))
            done = start + size
    rest += data[done:]
    return ExportFile(name, _put(rest, blobs), tuple(pieces))


def _put(data: bytes | bytearray | memoryview, blobs: Path) -> Blob:
    blob = Blob(digest(data), len(data))
    (blobs / blob.sha256).write_bytes(data)
    return blob
