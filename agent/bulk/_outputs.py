"""Where a job's output goes, and how it gets there whole.

An output is written into a hidden staging folder beside its destination, flushed, and then renamed. So a job that
fails or is killed leaves the earlier output as it was. A job holds a lock on its staging folder, and the next job on
the same machine removes those that nobody holds.

Masks carry a mark, by which a later job knows not to read them as pictures, and that it may replace them.
"""

import hashlib
import io
import os
import platform
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from agent.errors import FieldmodelError, UsageError
from agent.host import files
from agent.media.png import chunk_of

_FILE_KINDS = (".npy", ".npz", ".json", ".jsonl", ".csv", ".png")
_FLUSH_BYTES = 16 << 20
# Users' folders hold masks with this mark, so it must never change.
MARK = chunk_of(b"tEXt", b"Software\0fieldmodel")
_PNG_HEADER_END = 33


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A new, hidden folder in `folder`. It is locked for as long as its job lives."""
    # Another machine that shares the folder would not see our lock.
    prefix = f"{files.TEMPORARY_PREFIX}fieldmodel-{hashlib.sha256(os.fsencode(platform.node())).hexdigest()[:8]}-"
    for left in folder.glob(prefix + "*"):
        with suppress(OSError), files.lock_folder(left):
            files.remove_tree(left)
    with ExitStack() as stack:
        while True:
            path = folder / (prefix + secrets.token_hex(8))
            stack.callback(files.remove_tree, path)
            path.mkdir()
            if _claim(path, stack):
                break
        yield path


def _claim(path: Path, stack: ExitStack) -> bool:
    """False if another job took it for a leftover before we had locked it."""
    try:
        stack.enter_context(files.lock_folder(path))
    except BlockingIOError:
        return False
    except OSError:
        # Some file systems have no locks, and there nobody clears it.
        pass
    return path.exists()


class _WriteBehindFile(io.FileIO):
    """Has the disk write while the workers compute, so that the end of a job need not wait for it all."""

    _flushed = 0

    def write(self, data: Any) -> int:
        count = super().write(data)
        fresh = self.tell() - self._flushed
        if fresh >= _FLUSH_BYTES:
            files.start_writing_out(self.fileno(), self._flushed, fresh)
            self._flushed += fresh
        return count


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, and its permissions, once the block ends well."""
    with staging(path.parent) as folder:
        partial = folder / "partial"
        with io.BufferedWriter(_WriteBehindFile(partial, "x")) as file:
            with suppress(OSError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        files.replace(partial, path)
    files.sync(path.parent)


@dataclass(frozen=True)
class OutputPath:
    path: Path
    # A file's suffix, or empty for a folder of masks.
    kind: str

    @classmethod
    def named(cls, name: str | os.PathLike[str]) -> Self:
        """Check what the user named. A link is written through, and stays a link."""
        name = os.path.expanduser(name)  # noqa: PTH111 - it keeps a slash at the end
        if not name:
            raise UsageError("--output is empty. Name a file or a folder.")
        path = Path(os.path.realpath(name))
        kind = Path(name).suffix.lower().replace(".ndjson", ".jsonl")
        if name.endswith(("/", os.sep)) or path.is_dir():
            kind = ""
        if kind and kind not in _FILE_KINDS:
            raise UsageError(f"--output must end in {', '.join(_FILE_KINDS)}, or in / for a folder of masks.")
        if Path(name).exists() and not (path.is_file() if kind else path.is_dir()):
            raise UsageError(f"{name} is there already, and is not a {'plain file' if kind else 'folder'}.")
        if not path.parent.is_dir():
            raise FieldmodelError(f"There is no folder {Path(name).parent} to write {Path(name).name} in.")
        target = cls(path, kind)
        if not os.access(target.folder, os.W_OK):
            raise FieldmodelError(f"This user may not write in {target.folder}. Choose another --output.")
        return target

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent


def marked(png: bytes) -> bytes:
    return png[:_PNG_HEADER_END] + MARK + png[_PNG_HEADER_END:]


def is_mask(path: Path) -> bool:
    with suppress(OSError):
        if path.suffix == ".png" and path.is_file():
            with path.open("rb") as file:
                return file.read(_PNG_HEADER_END + len(MARK))[_PNG_HEADER_END:] == MARK
    return False
