"""A store in S3 or a compatible, Azure Blob or GCS, through obstore."""

import re
import time
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from agent.errors import StoreError, UsageError
from agent.host import sockets
from agent.host.threads import start_thread
from agent.settings.access import Access
from agent.store import http, layout, least_rate, relay, urls
from agent.store.backend import Conflict, Denied, FileInfo, Missing
from agent.store.http import HttpStore
from agent.store.logins import login

# Where a cloud machine asks for its identity. A proxy cannot reach them for us, and must not see the answer.
_IDENTITY_SERVICES = "169.254.0.0/16,fd00:ec2::/32,metadata.google.internal"
# No file has this tag or generation.
_STALE_VERSION = {"e_tag": '"0x0"', "version": "1"}


class _InvalidName(StoreError):
    """A bucket takes names that obstore does not, such as one with an empty segment."""


class CloudStore:
    def __init__(self, url: urls.StoreUrl, access: Access) -> None:
        self.location = url.shown
        self._login = login(url, access)
        self._access = access
        # obstore reads ahead as fast as it can, so under a cap it is asked for a little at a time.
        self._range_bytes = max(access.rate_limit * 2, 1 << 15) if access.rate_limit else None
        self._proxy = http.proxy_for(self._login.endpoint, access)
        self._honours_conditions = False
        self._store = self._open(read_timeout=timedelta(seconds=http.READ_SECONDS))

    @cached_property
    def _uncached(self) -> Any:
        """obstore has no headers for a single request."""
        return self._open(read_timeout=timedelta(seconds=http.READ_SECONDS), default_headers=http.ASK_FOR_FRESH)

    @cached_property
    def _uploads(self) -> Any:
        """obstore's read timeout runs until the reply begins, so it would cut an upload off however well that went."""
        return self._open()

    def _open(self, *, relayed: bool = False, **client: Any) -> Any:
        import obstore.store

        found = self._login
        proxy = self._proxy
        direct = _IDENTITY_SERVICES
        if self._access.ca_file:
            # For its clear error, if the file is not a certificate.
            http.tls_context(self._access)
            client["root_certificate"] = self._access.ca_file.read_bytes()
            relayed |= relay.names_host(self._access, urlsplit(found.endpoint).hostname or "")
        if relayed:
            proxy = relay.relay_to(found.endpoint, self._access, self.location).url
            # The relay reaches only the store. That must never be called directly, since it is now without TLS.
            direct = ",".join(found.token_hosts())
            if self._access.instance_identity:
                direct += f",{_IDENTITY_SERVICES}"
            found = found.without_tls()
        client["allow_http"] = found.endpoint.startswith("http://")
        client["connect_timeout"] = timedelta(seconds=http.CONNECT_SECONDS)
        client["timeout"] = timedelta(days=30)
        if proxy:
            client["proxy_url"] = proxy
            client["proxy_excludes"] = direct
        try:
            with found.alone(_IDENTITY_SERVICES):
                return getattr(obstore.store, found.kind)(
                    prefix=found.prefix, config=found.config, client_options=client, retry_config={"max_retries": 2}
                )
        except Exception as error:
            raise UsageError(f"Cannot open {self.location}: {self._summary(error)}") from None

    def read(self, path: str, offset: int = 0, size: int | None = None) -> Iterator[bytes]:
        store = self._uncached if layout.must_be_fresh(path) else self._store
        with self._explained(path):
            # An empty file has no first byte to ask for, but a store never holds one.
            while True:
                options: dict[str, Any] | None = None
                if self._range_bytes:
                    options = {"range": (offset, offset + self._range_bytes)}
                elif offset:
                    options = {"range": {"offset": offset}}
                result = store.get(path, options=options)
                stored_size = result.meta["size"]
                for chunk in result.stream(min_chunk_size=1):
                    offset += len(chunk)
                    yield bytes(chunk)
                if offset >= stored_size or not self._range_bytes:
                    return

    def put(self, path: str, source: bytes | Path) -> None:
        self._upload(path, source)

    def create(self, path: str, data: bytes) -> None:
        self._put_if(path, data, "create")

    def swap(self, path: str, old: bytes, new: bytes) -> None:
        with self._explained(path):
            current = self._uncached.get(path)
            version = {key: current.meta[key] for key in ("e_tag", "version") if current.meta[key]}
            unchanged = bytes(current.bytes()) == old
        if not unchanged:
            raise Conflict(f"{path} has changed in {self.location}.")
        self._require_conditions(path, old)
        self._put_if(path, new, version)

    def list(self, folder: str) -> Iterator[FileInfo]:
        return self._list(self._store, folder)

    def list_each(self, folder: str, name: str) -> Iterator[FileInfo]:
        try:
            found = tuple(self.list(folder))
        except _InvalidName:
            found = tuple(self._list(self._open(relayed=True), folder))
        return (item for item in found if item.path.split("/")[2:] == [name])

    def _list(self, store: Any, folder: str) -> Iterator[FileInfo]:
        with self._explained(folder):
            for page in store.list(folder):
                yield from (FileInfo(item["path"], item["size"], item["last_modified"].timestamp()) for item in page)

    def delete(self, path: str) -> None:
        sas_url = self._login.sas_url()
        if container := sas_url and urls.parse(sas_url):
            # obstore deletes through Azure's batch API, which Azurite does not offer to a SAS.
            HttpStore(container, self._access).delete(path)
            return
        with self._explained(path):
            self._store.delete(path)

    def _upload(self, path: str, source: bytes | Path, **options: Any) -> None:
        """obstore tells nothing of an upload's progress, so the kernel is asked how much the server has taken."""
        server = urlsplit(self._proxy or self._login.endpoint)
        meter = sockets.SentMeter(server.port or (443 if server.scheme == "https" else 80))
        account = least_rate.LeastRate(self.location)
        with self._explained(path):
            upload = start_thread(self._uploads.put, path, source, **options)
            since = time.monotonic()
            while not wait([upload], least_rate.WINDOW_SECONDS / 20).done:
                now = time.monotonic()
                account.count(meter.newly_received(), now - since)
                since = now
            upload.result()

    def _require_conditions(self, path: str, current: bytes) -> None:
        """Some servers ignore a write's condition, and publishers would then silently undo each other's changes."""
        if self._honours_conditions:
            return
        for unmet in ("create", _STALE_VERSION):
            try:
                self._upload(path, current, mode=unmet, attributes=http.ASK_FOR_FRESH)
            except Conflict:
                continue
            raise StoreError(
                f"{self.location} ignores conditional writes, so two publishers could undo each other's changes. "
                "Upgrade the server, or publish to a folder and copy that with the timestamp last."
            )
        self._honours_conditions = True

    def _put_if(self, path: str, data: bytes, mode: Any) -> None:
        try:
            self._upload(path, data, mode=mode, attributes=http.ASK_FOR_FRESH)
        except StoreError:
            # A retried request fails its condition if the first one arrived and only the reply was lost.
            if not self._holds(path, data):
                raise

    def _holds(self, path: str, data: bytes) -> bool:
        try:
            return b"".join(self.read(path)) == data
        except StoreError:
            return False

    @contextmanager
    def _explained(self, path: str) -> Iterator[None]:
        from obstore import exceptions

        try:
            yield
        except (FileNotFoundError, exceptions.NotFoundError):
            raise Missing(f"{self.location} has no {path}, or its bucket does not exist.") from None
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            raise Conflict(f"{path} has changed in {self.location}.") from None
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
            hint = http.advice(str(error)) or " Check the credentials and what they allow."
            raise Denied(f"{self.location} refused access to {path}.{hint}") from None
        except (exceptions.BaseError, OSError, ValueError) as error:
            if "invalid path" in str(error):
                raise _InvalidName(
                    f"A name in {self.location} is not valid. Delete it. {self._summary(error)}"
                ) from None
            raise StoreError(f"Cannot reach {self.location}: {self._summary(error)}{http.advice(str(error))}") from None

    def _summary(self, error: Exception) -> str:
        # Without how long it took, or an offline device would log the same fault anew at every poll.
        first = re.sub(r" in [\d.]+\w?s\b", "", str(error).partition("\n")[0])
        return urls.redact(first, self._login.secrets())[:400].rstrip(".") + "."
