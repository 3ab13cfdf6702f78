"""Lists the files of a model folder that may be published, and refuses those that are not what they claim to be."""

import mmap
import os
import re
import shutil
import stat
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath

from agent.builder.faults import listed
from agent.host.files import link_or_copy
from agent.host.names import fault_in
from model_contracts.errors import ContractError, suggest
from model_contracts.folder import is_ready_file, open_zip

_PICKLE_SUFFIXES = (".pkl", ".pickle", ".p", ".pt", ".pth", ".joblib", ".sav")
_KEY_NAMES = re.compile(r"(^id_(rsa|dsa|ecdsa|ed25519)|\.(key|p12|pfx|p8|ppk|jks|keystore))$", re.IGNORECASE)
_KEY_TEXT = re.compile(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----")
_UNNAMED_CHECKPOINT = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})")
_COPIED_FILES = 2000
_COPIED_BYTES = 2**20


class Folder:
    def __init__(self, path: Path, work: Path) -> None:
        """`path` may also be a .zip of a folder, or a ready file that stands for a folder with only itself in it."""
        is_alone = is_ready_file(path.name) and path.is_file()
        self.path = path.resolve() if path.is_dir() or is_alone else _unzip(path, work / "unzipped")
        # By their path in the folder, with forward slashes.
        self.files: dict[str, Path] = {}
        # What may never be published, and why.
        self.barred: dict[str, str] = {}
        if is_alone:
            self.files[path.name] = self.path
        else:
            self._walk(self.path, "", (self.path, work.parent))

    def _walk(self, folder: Path, prefix: str, above: tuple[Path, ...]) -> None:
        for path in sorted(folder.iterdir(), key=lambda path: path.name):
            name = prefix + path.name
            target = Path(os.path.realpath(path))
            if not target.is_relative_to(self.path):
                self.barred[name] = "a link that leads out of the folder"
            elif any(_is_hidden(each) for each in (path, target, *target.parents) if self.path in each.parents):
                self.barred[name] = "hidden"
            elif not os.access(target, os.R_OK):
                self.barred[name] = "unreadable"
            elif target.is_file():
                self.files[name] = target
            elif target.is_dir() and target not in above and path.name != "__pycache__":
                if os.path.exists(target / "pyvenv.cfg"):  # noqa: PTH110 - Path.exists raises without permission
                    self.barred[name] = "a virtual environment"
                else:
                    self._walk(target, f"{name}/", (*above, target))

    def find(self, name: str, key: str) -> Path:
        """The file that model.toml names under `key`."""
        if name not in self.files:
            raise self.absent(name, key)
        refuse_pointer(self.files[name], name)
        return self.files[name]

    def find_model(self, name: str) -> Path:
        """The file that graph.file names."""
        path = self.find(name, "graph.file")
        refuse_pickle(path, name)
        return path

    def absent(self, name: str, key: str) -> ContractError:
        for barred, reason in self.barred.items():
            if name == barred or name.startswith(f"{barred}/") or barred.startswith(f"{name}."):
                return ContractError(f"{key} names {name}, but {barred} is {reason}. Put a plain copy in the folder.")
        advice = suggest(name, self.files)
        advice = advice if advice.startswith("Did") else "Copy it there, or correct the path."
        return ContractError(f"{key} names {name}, which is not in the model folder. {advice}")

    def below(self, folder: str) -> list[str]:
        return [name for name in self.files if PurePosixPath(name).is_relative_to(folder)]

    def mirror(self, root: Path) -> None:
        """Lay the files out for the model's code, which may write beside them. Big ones and data sets are linked."""
        root.mkdir()
        for count, name in enumerate(sorted(self.files, key=lambda name: name.count("/"))):
            source = self.files[name]
            target = root / name
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                if name.endswith(".py") or (count < _COPIED_FILES and source.stat().st_size <= _COPIED_BYTES):
                    shutil.copyfile(source, target)
                else:
                    link_or_copy(source, target)
            except FileNotFoundError:
                # A training run that is still going renames and deletes checkpoints.
                del self.files[name]


def _is_hidden(path: Path) -> bool:
    """A checkpoint that was saved with the prefix "./" has files that only look so."""
    if _UNNAMED_CHECKPOINT.fullmatch(path.name) and path.is_file():
        return not ((path.parent / ".index").is_file() and any(path.parent.glob(".data-00000-of-?????")))
    return path.name.startswith(".")


def _unzip(path: Path, folder: Path) -> Path:
    folder.mkdir()
    with open_zip(path) as (archive, _, members):
        if fault := fault_in(members):
            raise ContractError(f"{path} cannot be unpacked here: {fault}. Rename that, and zip the folder again.")
        for name, member in members.items():
            if not stat.S_ISLNK(member.external_attr >> 16):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, (folder / name).open("wb") as target:
                    shutil.copyfileobj(source, target)
    return folder


def head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def is_private_key(path: Path) -> bool:
    if _KEY_NAMES.search(path.name):
        return True
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _KEY_TEXT.search(data) is not None


def refuse_pointer(path: Path, name: str) -> None:
    if head(path).startswith(b"version https://git-lfs"):
        raise ContractError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` to fetch it.")


def is_pickle(path: Path) -> bool:
    start = head(path)
    if start.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("data.pkl") for name in archive.namelist())
    return path.suffix.lower() in _PICKLE_SUFFIXES or re.match(rb"\x80[\x02-\x05]", start) is not None


def refuse_pickle(path: Path, name: str) -> None:
    if is_pickle(path):
        raise ContractError(
            f"{name} is a pickle, which is never loaded, since that can run any code. "
            "Save the model as a TensorFlow checkpoint, a SavedModel or a Keras file."
        )


def find_file(written: str, root: Path) -> str | None:
    """The file below `root` that a path from the trainer's machine stands for: the one that shares its longest end."""
    for exact in (written, written.replace("\\", "/")):
        path = Path(os.path.normpath(root / exact))
        if path.is_relative_to(root) and path.is_file():
            return path.relative_to(root).as_posix()
    windows = PureWindowsPath(written)
    # Windows does not tell capitals from small letters.
    fold: Callable[[str], str] = str.casefold if windows.drive or "\\" in written else str
    wanted = [fold(part) for part in reversed(windows.parts)]
    ranks = {}
    for path in root.rglob("*"):
        if fold(path.name) == fold(windows.name) and path.is_file():
            inner = path.relative_to(root)
            alike = [fold(part) == other for part, other in zip(reversed(inner.parts), wanted, strict=False)]
            shared = [*alike, False].index(False)
            # Of two that share as much, the one whose whole path is shared is meant.
            ranks[inner.as_posix()] = (shared, shared == len(inner.parts))
    best = sorted(name for name, rank in ranks.items() if rank == max(ranks.values()))
    if len(best) > 1:
        raise ContractError(f"The model reads the file {written!r}, which could be {listed(best)}. Keep one.")
    return best[0] if best else None
