"""Linux holds any name."""

from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote


def fault_in(paths: Iterable[str]) -> str | None:
    return None


def folder_for(name: str) -> str:
    return name


def path_of_url(host: str, path: str) -> Path:
    return Path(unquote(path))
