"""Opens the kind of store that a location names. Each kind is imported only when it is used, to keep start-up light."""

from pathlib import Path
from urllib.parse import parse_qs

from agent.errors import UsageError
from agent.host import names
from agent.settings.access import Access
from agent.store import urls
from agent.store.backend import StoreReader, StoreWriter

CLOUD_SCHEMES = ("s3", "az", "azure", "gs")
_WEB_SCHEMES = ("http", "https")


def open_reader(location: str, access: Access) -> StoreReader:
    url = urls.parse(location)
    if url and url.parts.scheme in _WEB_SCHEMES:
        from agent.store.http import HttpStore

        return HttpStore(url, access)
    return open_writer(location, access)


def folder_at(location: str) -> Path | None:
    """None unless it is a path or a file:// URL."""
    url = urls.parse(location)
    if url and url.parts.scheme != "file":
        return None
    folder = names.path_of_url(url.parts.netloc, url.parts.path) if url else Path(location)
    return folder.expanduser().absolute()


def open_writer(location: str, access: Access) -> StoreWriter:
    if folder := folder_at(location):
        from agent.store.folder import FolderStore

        return FolderStore(folder)
    url = urls.parse(location)
    assert url
    scheme = url.parts.scheme
    is_azure_sas_url = scheme in _WEB_SCHEMES and "sig" in parse_qs(url.parts.query)
    if scheme in CLOUD_SCHEMES or is_azure_sas_url:
        from agent.store.cloud import CloudStore

        return CloudStore(url, access)
    if scheme in _WEB_SCHEMES:
        raise UsageError(f"{url} can only be read. Name the folder or bucket that it is served from.")
    raise UsageError(f"{scheme}:// is not a kind of store. Use a folder, or http(s)://, s3://, az:// or gs://.")
