"""What every kind of store can do, and which kind a location names."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol
from urllib.parse import parse_qs, quote, unquote, urlsplit

from agent.errors import StoreError, UsageError
from agent.settings.access import Access

CLOUD_SCHEMES = ("s3", "az", "azure", "gs")


class Missing(StoreError):
    """The store answered, and has no such file."""


class Denied(StoreError):
    """The store refused us. A bucket that may not be listed also says this of a missing file."""


class Conflict(StoreError):
    """Another publisher wrote first."""


class Listed(NamedTuple):
    path: str
    size: int
    modified: float


class Reader(Protocol):
    # Safe to show.
    location: str

    def read(self, path: str, offset: int = 0) -> Iterator[bytes]:
        """Stream a file from `offset`. Raises StoreError, at any point."""


class Writer(Reader, Protocol):
    def put(self, path: str, source: bytes | Path) -> None:
        """Write a whole file or nothing, in place of any that is there."""

    def create(self, path: str, data: bytes) -> None:
        """Raises Conflict if the file exists."""

    def swap(self, path: str, old: bytes, new: bytes) -> None:
        """Raises Conflict unless the file still holds `old`."""

    def list(self, folder: str) -> Iterator[Listed]: ...

    def delete(self, path: str) -> None: ...


def open_reader(location: str, access: Access) -> Reader:
    if _scheme(location) in ("http", "https"):
        from agent.store.http import HttpStore

        return HttpStore(location, access)
    return open_writer(location, access)


def open_writer(location: str, access: Access) -> Writer:
    scheme = _scheme(location)
    if scheme in ("", "file"):
        from agent.store.folder import FolderStore

        return FolderStore(Path(unquote(urlsplit(location).path) if scheme else location).expanduser().absolute())
    if scheme in CLOUD_SCHEMES or (scheme in ("http", "https") and "sig" in parse_qs(urlsplit(location).query)):
        from agent.store.cloud import CloudStore

        return CloudStore(location, access)
    if scheme in ("http", "https"):
        raise UsageError(f"{redact(location)} can only be read. Name the folder or bucket that it is served from.")
    raise UsageError(f"{scheme}:// is not a kind of store. Use a folder, or http(s)://, s3://, az:// or gs://.")


def _scheme(location: str) -> str:
    if re.match(r"(https?|s3|az|azure|gs):(?!//)", location, re.IGNORECASE):
        raise UsageError("A store's URL has two slashes after the colon, as in s3://bucket/path.")
    if "://" not in location:
        return ""
    try:
        parts = urlsplit(location)
        if parts.scheme != "file" and (not parts.hostname or parts.port == 0):
            raise ValueError
    except ValueError:
        raise UsageError(f"{redact(location)} is not a valid URL. Write it as scheme://host/path.") from None
    return parts.scheme


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Without the user, password or query of any URL, and without `secrets` however they are quoted."""
    for secret in secrets:
        for form in {secret, quote(secret, safe=""), unquote(secret)}:
            text = text.replace(form, "***") if len(form) >= 6 else text
    return re.sub(r"(?<=[\w/])\?[^\s'\"]*=[^\s'\")]*", "?***", re.sub(r"://[^\s'\"]*@", "://", text))
