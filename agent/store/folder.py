"""A store in a folder: a disk, a network share or a USB stick."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from agent.errors import StoreError
from agent.host import files, names
from agent.store.backend import Conflict, FileInfo, Missing


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.location = str(root)

    def read(self, path: str, offset: int = 0, size: int | None = None) -> Iterator[bytes]:
        with self._explained("read", path), files.patiently(lambda: (self._root / path).open("rb")) as file:
            file.seek(offset)
            while chunk := file.read(1 << 16):
                yield chunk

    def put(self, path: str, source: bytes | Path) -> None:
        with self._explained("write", path):
            self._make_place_for(path)
            with files.replacing(self._root / path) as file:
                if isinstance(source, bytes):
                    file.write(source)
                else:
                    with source.open("rb") as original:
                        shutil.copyfileobj(original, file)

    def create(self, path: str, data: bytes) -> None:
        with self._locked():
            if (self._root / path).exists():
                raise Conflict(f"{path} already exists in {self.location}.")
            self.put(path, data)

    def swap(self, path: str, old: bytes, new: bytes) -> None:
        with self._locked():
            if b"".join(self.read(path)) != old:
                raise Conflict(f"{path} has changed in {self.location}.")
            self.put(path, new)

    def list(self, folder: str) -> Iterator[FileInfo]:
        with self._explained("list", folder):
            for path in sorted((self._root / folder).rglob("*")):
                # Another writer's temporary file may have gone since, or a link may lead nowhere.
                with suppress(OSError):
                    info = path.stat()
                    if stat.S_ISREG(info.st_mode):
                        yield FileInfo(path.relative_to(self._root).as_posix(), info.st_size, info.st_mtime)

    def list_each(self, folder: str, name: str) -> Iterator[FileInfo]:
        return (item for item in self.list(folder) if item.path.split("/")[2:] == [name])

    def delete(self, path: str) -> None:
        with self._explained("delete", path):
            files.delete(self._root / path)

    def _make_place_for(self, path: str) -> None:
        """The folders of models and devices have their names, which a disk may not hold, or not tell apart."""
        if fault := names.fault_in([path]):
            raise StoreError(f"Cannot write {path} in {self.location}: {fault}.")
        folder = (self._root / path).parent
        files.make_folder(folder)
        named = path.split("/")[1:-1]
        for wanted, found in zip(reversed(named), reversed(folder.resolve().parts), strict=False):
            if wanted != found and wanted.lower() == found.lower():
                raise StoreError(f"{self.location} has a folder {found!r}, and cannot tell {wanted!r} from that.")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._explained("write", ".lock"):
            files.make_folder(self._root)
            descriptor = os.open(self._root / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            try:
                files.lock(descriptor)
                yield
            finally:
                os.close(descriptor)

    @contextmanager
    def _explained(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if verb == "read" and isinstance(error, FileNotFoundError):
                raise Missing(f"{self.location} has no {path}.") from None
            raise StoreError(f"Cannot {verb} {self._root / path}: {error.strerror}.") from None
