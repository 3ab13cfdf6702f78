"""Runs the installer's steps for bulk jobs and Spark, and keeps their builds in the user's cache folder.

Many processes share the cache, and so may several machines with one home folder. These hold:

- A build is kept under the hash of what it was made from, and is used only while it matches its seal.
- It is never changed once sealed, since Spark sends it to executors. Each machine notes its choice of engine beside it.
- One process makes a build, while others that want it wait. None is deleted while a process has claimed it.
"""

import hashlib
import logging
import os
import platform
import tempfile
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, Protocol, TypeVar

import msgspec

from agent.errors import FieldmodelError, NotFound, ReleaseFault, UsageError
from agent.host import conventions, files
from agent.install import installer, runtimes
from agent.install.building import BuildLimits, OnStage, open_build
from agent.install.selector import EngineSelector, start_worker
from agent.ipc.jobs import BUILD_FOLDER
from agent.pool.launch import WorkerOptions
from agent.pool.worker import Worker
from agent.settings.access import Access
from agent.settings.run import from_environment
from model_contracts.build import FORMAT
from model_contracts.channel import DEFAULT_CHANNEL
from model_contracts.engines import ENGINES, EngineChoice, EngineOptions, excluded_by
from model_contracts.errors import ContractError, suggest
from model_contracts.folder import read_config
from model_contracts.release import Blob, digest

if TYPE_CHECKING:
    from agent.store.transfer import Downloader
    from agent.store.trust import TrustedView

log = logging.getLogger(__name__)

_T = TypeVar("_T")

# One thread in each of several workers does more in a second than several in one.
ENGINE_OPTIONS = EngineOptions(threads=1, rows=16)
MAX_BYTES = 4 << 30
MAX_BUILDS = 32
# A larger file is more likely data than weights, and is known by its size and times.
_HASHED_BYTES = 256 << 20
_SEAL_FILE = "seal"
# In a build whose export is old, and may be wrong. It is said again for each job.
_DOUBT_FILE = "doubt.txt"


class RunOnLoop(Protocol):
    """Runs a coroutine on the caller's event loop, and waits for it."""

    def __call__(self, work: Coroutine[Any, Any, _T], /) -> _T: ...


@dataclass(frozen=True)
class Origin:
    """A model folder; or with `store`, a model's name."""

    model: str
    store: str | None = None
    root: Path | None = None
    channel: str = DEFAULT_CHANNEL
    version: int | None = None
    access: Access = Access()  # noqa: RUF009 - it is frozen


class CachedBuild(NamedTuple):
    name: str
    version: int
    # It has yet to be proved, by `start_first_worker`.
    folder: Path
    seal: str


def obtain(
    origin: Origin, exports: tuple[str, ...], run: RunOnLoop, stack: ExitStack, on_stage: OnStage
) -> CachedBuild:
    """Find the build in the cache, or make it. It stays there as long as `stack` lasts."""
    home = _home(stack)
    try:
        model = _StoredModel(origin, home, on_stage) if origin.store else _FolderModel(origin)
        entry = claim(home / "builds", _key(model.identity, exports), stack)
        with _locked(entry / "building"):
            seal = _valid_seal(entry)
            if seal is None:
                trim(entry.parent)
                with _fresh_work(entry) as work:
                    seal = _keep(model.build(work, exports, run, on_stage), entry)
    except ContractError as error:
        # So that Python callers have one kind of error to catch.
        raise ReleaseFault(str(error)) from None
    folder = entry / BUILD_FOLDER
    with suppress(FileNotFoundError):
        log.warning("%s version %d: %s", model.name, model.version, (folder / _DOUBT_FILE).read_text("utf-8"))
    return CachedBuild(model.name, model.version, folder, seal)


def start_first_worker(folder: Path, worker_options: WorkerOptions, run: RunOnLoop) -> tuple[EngineChoice, Worker]:
    """Engines are proved and timed once for each machine. After that the noted winner is started at once."""
    options = msgspec.structs.replace(ENGINE_OPTIONS, excluded=excluded_by(winograd=from_environment("winograd")))
    machine = platform.node(), runtimes.engines_for(options)
    with _locked(folder.with_name(f"engine-{_key(folder.name, machine)}")) as note:
        with suppress(FieldmodelError, msgspec.DecodeError):
            choice = msgspec.json.decode(Path(note.name).read_bytes(), type=EngineChoice)
            if choice.engine in ENGINES:
                return choice, run(start_worker(folder, choice.engine, worker_options, thorough=False))
        choice, worker = run(EngineSelector(folder, worker_options, options).run())
        note.truncate(0)
        note.write(msgspec.json.encode(choice))
        return choice, worker


class _FolderModel:
    def __init__(self, origin: Origin) -> None:
        self._folder = Path(origin.model).expanduser().absolute()
        self.name = read_config(self._folder).name
        self.version = 1
        self.identity = fingerprint(self._folder)

    def build(self, work: Path, exports: tuple[str, ...], run: RunOnLoop, on_stage: OnStage) -> Path:
        return run(installer.pack(self._folder, work / "out", exports, BuildLimits(), on_stage)).build


class _StoredModel:
    """A release in a store, which is verified. Its methods import the store, which a model folder does not need."""

    def __init__(self, origin: Origin, home: Path, on_stage: OnStage) -> None:
        from agent.store import layout, trust
        from agent.store.locations import open_reader
        from agent.store.transfer import Downloader

        if origin.store is None or origin.root is None:
            raise UsageError("A store needs its root file (--root): the root.json that `fieldmodel store init` wrote.")
        root = trust.read_root(origin.root)
        self._store = Downloader(open_reader(origin.store, origin.access), origin.access.rate_limit)
        on_stage("verifying the store")
        view = _verify(self._store, root, origin.channel, home / "trust")
        self.name = origin.model
        self.version = _stable_version(view, origin) if origin.version is None else origin.version
        target = layout.release_target(self.name, self.version)
        if target not in view.releases:
            raise NotFound(f"The store has no version {self.version} of {self.name!r}. See `fieldmodel store list`.")
        self._manifest_blob = view.releases[target]
        self.identity = self._manifest_blob.sha256
        self._manifest_path = layout.target_path(target, self.identity)

    def build(self, work: Path, exports: tuple[str, ...], run: RunOnLoop, on_stage: OnStage) -> Path:
        from agent.install import old_exports
        from agent.store.blobs import obtain as obtain_blobs

        on_stage("downloading")
        blobs = work / "blobs"
        partial = work / "partial"
        blobs.mkdir()
        partial.mkdir()
        self._store.download(self._manifest_path, self._manifest_blob, work / "manifest.json")
        manifest = installer.read_manifest((work / "manifest.json").read_bytes(), self.name, self.version)

        def fetch(needed: list[Blob], build_size: int = 0) -> None:
            obtain_blobs(self._store, manifest, needed, blobs, partial)

        folder = installer.download(manifest, fetch, blobs, work, EngineOptions(), prefer_prebuilt=False)
        if folder is None:
            return run(installer.build(manifest.contents, blobs, work, exports, BuildLimits(), on_stage))
        build = open_build(folder)
        if build.format < FORMAT:
            fetch([file.blob for file in old_exports.defining_files(manifest.contents)])
            doubts = old_exports.doubts_in_export(folder, build)
            doubts = doubts or old_exports.doubts_in_files(manifest.contents, blobs)
            if doubts:
                (folder / _DOUBT_FILE).write_text(old_exports.advice(doubts), "utf-8")
        return folder


def _verify(store: "Downloader", root: bytes, channel: str, memory: Path) -> "TrustedView":
    """What was seen last is remembered, as on a device, so that a stale copy of the store cannot turn us back."""
    from agent.state.document import Document
    from agent.store.trust import TrustState, Verifier

    with _locked(memory / f"{digest(root)}.lock"):
        document = Document(memory / f"{digest(root)}.json", TrustState)
        saved = document.read()
        verifier = Verifier(root, channel, saved)
        try:
            return verifier.refresh(store, verifier.floors_of(saved.view) if saved and saved.view else {})
        finally:
            if verifier.trust != saved:
                document.write(verifier.trust)


def _stable_version(view: "TrustedView", origin: Origin) -> int:
    from agent.store.trust import absent_channel

    name = origin.model
    offered = {other: entry for other, entry in view.channel.models.items() if entry.releases()}
    if name not in offered:
        absent = f"Channel {origin.channel!r} has no model {name!r}. {suggest(name, list(offered))}"
        raise NotFound(absent_channel(view) or absent)
    stable = offered[name].stable
    if stable is None:
        raise NotFound(f"{name!r} has only a candidate, and no stable release. Name a version.")
    return stable.version


def _valid_seal(entry: Path) -> str | None:
    with suppress(OSError):
        seal = (entry / _SEAL_FILE).read_text("utf-8")
        if seal == installer.seal_of(entry / BUILD_FOLDER):
            return seal
    return None


@contextmanager
def _fresh_work(entry: Path) -> Iterator[Path]:
    """It also clears away what a damaged or unfinished build left in the entry."""
    work = entry / "work"
    files.remove_tree(entry / BUILD_FOLDER)
    files.remove_tree(work)
    work.mkdir()
    try:
        yield work
    finally:
        files.remove_tree(work)


def _keep(built: Path, entry: Path) -> str:
    """Returns the seal."""
    open_build(built)
    files.replace(built, entry / BUILD_FOLDER)
    seal = installer.seal_of(entry / BUILD_FOLDER)
    files.write(entry / _SEAL_FILE, seal.encode())
    return seal


def _home(stack: ExitStack) -> Path:
    """Where the user has no cache folder to write in, one that lasts as long as `stack`."""
    with suppress(OSError, RuntimeError):
        folder = conventions.user_cache() / "bulk-1"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fieldmodel-")))


def _key(*parts: object) -> str:
    return hashlib.sha256(repr((FORMAT, platform.machine(), runtimes.software(), *parts)).encode()).hexdigest()[:32]


def fingerprint(model: Path) -> list[tuple[str, object]]:
    """Of a model folder, or a .zip of one: the same wherever it is copied."""
    paths = [model]
    for parent, folders, names in os.walk(model):
        folders[:] = [f for f in folders if f[0] != "." and f != "__pycache__" and not _is_venv(Path(parent, f))]
        paths += (Path(parent, name) for name in (*names, *folders) if name[0] != ".")
    found: list[tuple[str, object]] = []
    for path in sorted(paths):
        with suppress(OSError):
            if path.is_file():
                about = path.stat()
                stamp = about.st_size, about.st_mtime_ns, about.st_ctime_ns
                known = files.file_digest(path) if about.st_size <= _HASHED_BYTES else stamp
                found.append((path.relative_to(model).as_posix(), known))
            elif path != model and files.is_link(path):
                # Such as `latest`, which leads to one run's checkpoints and later to another's.
                found.append(
                    (path.relative_to(model).as_posix(), os.path.relpath(os.path.realpath(path), model.resolve()))
                )
    return found


def _is_venv(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg")  # noqa: PTH110 - Path.exists raises without permission


@contextmanager
def _locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[BinaryIO]:
    """`path` is made if need be, and may be deleted by whoever holds it exclusively."""
    while True:
        with suppress(FileNotFoundError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open("ab")
            try:
                files.lock(file, shared=shared, wait=wait)
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    break
            except FileNotFoundError:
                pass
            except BaseException:
                file.close()
                raise
            file.close()
    with file:
        yield file


def claim(builds: Path, key: str, stack: ExitStack) -> Path:
    """The folder for this key, which nobody will remove as long as `stack` lasts."""
    os.utime(stack.enter_context(_locked(builds / key / "used", shared=True)).name)
    return builds / key


def trim(builds: Path) -> None:
    """Remove the builds that were used longest ago, down to the limits."""
    size = 0
    for count, entry in enumerate(sorted(builds.iterdir(), key=_last_used, reverse=True)):
        with suppress(OSError):
            size += sum(path.lstat().st_size for path in entry.rglob("*"))
            if size > MAX_BYTES or count >= MAX_BUILDS:
                gone = entry.with_name(files.TEMPORARY_PREFIX + entry.name)
                with _locked(entry / "used", wait=False) as held:
                    # In one step, since a claim may come the moment that its lock is gone.
                    files.move_locked(entry, gone, held)
                    files.remove_tree(gone)


def _last_used(entry: Path) -> float:
    try:
        return (entry / "used").stat().st_mtime
    except OSError:
        return 0
