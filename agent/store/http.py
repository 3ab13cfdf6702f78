"""A read-only store behind any web server or CDN, and the proxy and TLS settings that cloud stores share with it.

It uses urllib3 and not obstore, whose HTTP store fails where a server ignores `Range`.
"""

import http.client
import io
import os
import ssl
import time
from collections.abc import Iterator
from datetime import datetime
from socket import SO_RCVBUF, SOL_SOCKET
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit, urlunsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import urllib3

from agent.errors import StoreError, UsageError
from agent.settings.access import Access
from agent.store import layout
from agent.store.backend import CannotResume, Denied, Missing
from agent.store.least_rate import LeastRate
from agent.store.urls import StoreUrl, redact

CONNECT_SECONDS = 30
# Of silence, not for a whole file: a download may rightly take days.
READ_SECONDS = 60
ASK_FOR_FRESH = {"Cache-Control": "no-cache"}


class HttpStore:
    def __init__(self, url: StoreUrl, access: Access) -> None:
        self.location = url.shown
        parts = url.parts
        self._base = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=parts.path.rstrip("/"), fragment="")
        self._headers = urllib3.make_headers(user_agent="fieldmodel", basic_auth=_login(parts))
        authorization = access.file_variables().get("HTTP_AUTHORIZATION") or os.environ.get("HTTP_AUTHORIZATION")
        if authorization:
            self._headers["authorization"] = authorization
        self._secrets = [parts.query, self._headers.get("authorization", "")]
        self._pool = open_pool(parts.geturl(), access, self.location)

    def read(self, path: str, offset: int = 0, size: int | None = None) -> Iterator[bytes]:
        headers = dict(self._headers)
        if layout.must_be_fresh(path):
            headers |= ASK_FOR_FRESH
        if offset:
            # Azure ignores a range with no end, in a request that names no version of its API.
            headers["Range"] = f"bytes={offset}-{size - 1 if size else ''}"
        # One more try covers a kept-alive connection that the server has since closed.
        retries = urllib3.Retry(total=None, connect=0, read=1, redirect=5, other=0, respect_retry_after_header=False)
        try:
            response = self._pool.request(
                "GET", self._url(path), headers=headers, retries=retries, preload_content=False
            )
            try:
                yield from self._body(response, path, offset)
            finally:
                if not response.closed:
                    response.close()
                response.release_conn()
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            cause = redact(root_cause(error), self._secrets)
            raise StoreError(f"Cannot read {self.location}: {cause}.{advice(cause)}") from None

    def delete(self, path: str) -> None:
        """Only for an Azure container that is reached through a SAS URL."""
        try:
            status = self._pool.request("DELETE", self._url(path), headers=self._headers, retries=2).status
        except urllib3.exceptions.HTTPError as error:
            raise StoreError(f"Cannot reach {self.location}: {redact(root_cause(error), self._secrets)}.") from None
        if status >= 300 and status != 404:
            raise StoreError(f"{self.location} would not delete {path} (HTTP {status}). Check what the login allows.")

    def _url(self, path: str) -> str:
        return urlunsplit(self._base._replace(path=f"{self._base.path}/{path}"))

    def _body(self, response: urllib3.BaseHTTPResponse, path: str, offset: int) -> Iterator[bytes]:
        status = response.status
        if status not in (200, 206):
            # Reading a short error page keeps the connection for the next request.
            response.read(1 << 14)
            if status in (404, 410):
                raise Missing(f"{self.location} has no {path}.")
            if status == 416:
                # The offset is past the end of the file.
                return
            if status in (401, 403):
                raise Denied(f"{self.location} refused {path} (HTTP {status}). Check the URL and the credentials.")
            raise StoreError(f"{self.location} answered HTTP {status} for {path}.")
        if offset and status == 200:
            raise CannotResume(f"{self.location} ignores ranges.")
        while chunk := response.read1(1 << 16):
            yield chunk


def open_pool(url: str, access: Access, location: str) -> urllib3.PoolManager:
    options: dict[str, Any] = {"timeout": urllib3.Timeout(connect=CONNECT_SECONDS, read=READ_SECONDS)}
    if urlsplit(url).scheme == "https" or access.ca_file:
        options["ssl_context"] = tls_context(access)
    if access.rate_limit:
        # Otherwise the kernel would fetch megabytes ahead of us, at the link's full speed.
        options["socket_options"] = [(SOL_SOCKET, SO_RCVBUF, min(max(access.rate_limit, 8192), 1 << 22))]
    if proxy := proxy_for(url, access):
        headers = urllib3.make_headers(proxy_basic_auth=_login(urlsplit(proxy)))
        pool: urllib3.PoolManager = urllib3.ProxyManager(proxy, proxy_headers=headers, **options)
    else:
        pool = urllib3.PoolManager(**options)
    _hold_to_least_rate(pool, location)
    return pool


class _MeteredStream(io.RawIOBase):
    def __init__(self, stream: Any, location: str) -> None:
        self._stream = stream
        self._least_rate = LeastRate(location)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        started = time.monotonic()
        size: int = self._stream.readinto(buffer)
        self._least_rate.count(size, time.monotonic() - started)
        return size

    def close(self) -> None:
        self._stream.close()
        super().close()


def _hold_to_least_rate(pools: urllib3.PoolManager, location: str) -> None:
    """At the socket, since a server can also drip headers, chunk sizes or an error page, which no caller sees come."""

    class Response(http.client.HTTPResponse):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            self.fp = io.BufferedReader(_MeteredStream(self.fp.detach(), location))

    def metered(pool: Any) -> Any:
        connection = type(pool.ConnectionCls.__name__, (pool.ConnectionCls,), {"response_class": Response})
        return type(pool.__name__, (pool,), {"ConnectionCls": connection})

    pools.pool_classes_by_scheme = {scheme: metered(pool) for scheme, pool in pools.pool_classes_by_scheme.items()}


def _login(parts: SplitResult) -> str | None:
    return f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else None


def root_cause(error: BaseException) -> str:
    through_proxy = isinstance(getattr(error, "reason", None), urllib3.exceptions.ProxyError)
    while deeper := error.__cause__ or next((a for a in error.args if isinstance(a, BaseException)), None):
        error = deeper
    cause = getattr(error, "verify_message", None)
    text = f"its certificate was refused ({cause})" if cause else getattr(error, "strerror", None) or str(error)
    return f"{text} (at the proxy)" if through_proxy else text


def proxy_for(url: str, access: Access) -> str | None:
    proxy = access.proxy
    parts = urlsplit(url)
    if not proxy and not proxy_bypass_environment(parts.netloc.rpartition("@")[2]):
        proxies = getproxies_environment()
        proxy = proxies.get(parts.scheme) or proxies.get("all")
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    if proxy and not proxy.startswith(("http://", "https://")):
        raise UsageError("The proxy must be an http:// or https:// URL.")
    return proxy or None


def tls_context(access: Access) -> ssl.SSLContext:
    context = ssl.create_default_context()
    try:
        if access.ca_file:
            context.load_verify_locations(access.ca_file)
    except OSError as error:
        raise UsageError(f"Cannot use {access.ca_file} as ca_file ({error.strerror}). It must be PEM.") from None
    return context


def advice(failure: str) -> str:
    """A sentence to add to a TLS or signing error, with a space before it. Empty if we know of no fix."""
    text = failure.lower().replace(" ", "")
    if any(word in text for word in ("notyetvalid", "notvalidyet", "expired", "timetooskewed")):
        return f" Check this machine's clock, which reads {datetime.now().astimezone():%Y-%m-%d %H:%M %Z}."
    if "certificate" in text or "unknownissuer" in text:
        return " If the store has a private certificate authority or a self-signed certificate, give it as ca_file."
    return ""
