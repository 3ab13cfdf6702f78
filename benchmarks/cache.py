"""Folders that are slow to make, kept under a hash of all that went into them."""

import fcntl
import hashlib
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

REPO = Path(__file__).parents[1]
TOOLS = REPO / ".tools/bench"
CACHE = TOOLS / "cache"
# More than one, so that comparing two checkouts does not rebuild at each turn.
_KEPT = 3


def fingerprint(sources: Iterable[Path], *words: str) -> str:
    """Of the names and contents of these files, and of the files in these folders."""
    digest = hashlib.sha256(repr(words).encode())
    for source in sources:
        for file in sorted(source.rglob("*")) if source.is_dir() else [source]:
            if file.is_file() and "__pycache__" not in file.parts:
                digest.update(bytes(file.relative_to(source.parent)) + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:12]


def cached(home: Path, key: str, fill: Callable[[Path], None]) -> Path:
    """The folder for `key` below `home`. If there is no complete one, `fill` is given an empty one."""
    home.mkdir(parents=True, exist_ok=True)
    folder, done = home / key, home / f"{key}.done"
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done.exists() and folder.exists()):
            done.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
        done.touch()
        for old in sorted(home.glob("*.done"), key=lambda path: path.stat().st_mtime_ns)[:-_KEPT]:
            old.unlink()
        for other in home.iterdir():
            if other.is_dir() and not (home / f"{other.name}.done").exists():
                shutil.rmtree(other)
    return folder
