"""The HTTP listener: who may call, how much they may send, and errors as status codes.

aiohttp parses the requests. It has no limit on connections or on silence, so those are kept here: no idle or slow
client may use up what the others need.
"""

import asyncio
import ipaddress
import re
import socket
import time
import zlib
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import cast

from aiohttp import web

from agent.errors import DeadlineExceeded, FieldmodelError, InvalidInput, NotFound, PermissionDenied, TooLarge
from agent.frontends.gateway import MAX_CONNECTIONS, Gateway, Share
from agent.frontends.routes import ID_HEADER, VERSION_HEADER, HttpBody, HttpRequest, HttpResponse, HttpRoute
from agent.host.sockets import serve
from agent.host.threads import in_thread
from model_contracts.tensors import Buffer

STALL_SECONDS = 30
_PIECE = 1 << 18
_STATUS = {
    "invalid_input": 400, "permission_denied": 403, "not_found": 404, "too_large": 413, "busy": 429,
    "unavailable": 503, "state_lost": 400, "deadline_exceeded": 504,
}  # fmt: skip
_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?")
_BUSY = b'{"error":"%d requests are under way. Try again shortly."}' % MAX_CONNECTIONS
_REFUSAL = (
    b"HTTP/1.1 429 Too Many Requests\r\nConnection: close\r\nContent-Type: application/json\r\n"
    b"Content-Length: %d\r\n\r\n%b" % (len(_BUSY), _BUSY)
)


@dataclass(frozen=True)
class HostRule:
    """Keeps web pages out. A page can send a request anywhere, and can point a name of its own at this device."""

    names: Collection[str]
    any_address: bool

    def check(self, host: str | None, origin: str | None) -> None:
        if host is not None and not self._is_ours(host.lower()):
            raise PermissionDenied(
                f"The Host header {host[:100]!r} does not name this device. Use its address, or set allow_host."
            )
        if origin is not None and origin.lower() != f"http://{host}".lower():
            raise PermissionDenied(f"Web pages may not call this server, and the request's Origin is {origin[:100]!r}.")

    def _is_ours(self, host: str) -> bool:
        found = _HOST.fullmatch(host)
        if not found:
            return False
        name = found["v6"] or found["name"]
        if name in self.names:
            return True
        with suppress(ValueError):
            return ipaddress.ip_address(name).is_loopback or self.any_address
        return False


class HttpServer:
    def __init__(self, gateway: Gateway, routes: Iterable[HttpRoute], rule: HostRule | None) -> None:
        self._gateway = gateway
        self._rule = rule
        self._routes = [(route.method, re.compile(route.pattern), route.handle) for route in routes]
        self._connections = _HttpConnections()

    async def start(self, listener: socket.socket) -> None:
        self._web = web.Server(self._handle, handler_cancellation=True, access_log=None, auto_decompress=False)
        self._server = await serve(listener, lambda: _HttpConnection(self._connections, self._web))

    async def stop(self, seconds: float) -> None:
        """Take no more requests, and finish those under way."""
        self._server.close()
        self._web.pre_shutdown()
        await self._web.shutdown(seconds)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        with self._gateway.budget() as share:
            try:
                response = await self._answer(request, share)
            except Exception as failure:
                code, message = self._gateway.explain("http", failure)
                response = HttpResponse.json({"error": message}, status=_STATUS.get(code, 500))
            return await self._send(request, response)

    async def _answer(self, request: web.BaseRequest, share: Share) -> HttpResponse:
        if self._rule:
            self._rule.check(request.headers.get("Host"), request.headers.get("Origin"))
        wanted = "GET" if request.method == "HEAD" else request.method
        path = request.path
        for method, pattern, handle in self._routes:
            if method == wanted and (found := pattern.fullmatch(path)):
                body = self._body(request, share)
                asked = HttpRequest(found.groupdict(), request.rel_url.raw_query_string, request.headers, body, share)
                with self._connections.working(request.protocol):
                    return await handle(self._gateway, asked)
        # TensorFlow Serving calls an unknown path malformed.
        error = InvalidInput if path.startswith("/v1/") else NotFound
        raise error(
            f"{request.method} {path[:200]} is not served. To predict, POST to /v1/models/NAME:predict or "
            "/v2/models/NAME/infer. To give the truth, POST to /feedback. "
            "docs/protocols.md lists what else is supported."
        )

    def _body(self, request: web.BaseRequest, share: Share) -> HttpBody:
        limit = self._gateway.max_request
        _check_size(request.content_length or 0, limit, "is")
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        if encoding == "identity" and request.content_length and request.content.is_eof():
            share.add(request.content_length)
            return HttpBody(request.content.read_nowait())
        if encoding == "identity" or not request.body_exists:
            return HttpBody(pieces=self._receive(request, share))
        if encoding not in ("gzip", "x-gzip", "deflate"):
            raise InvalidInput(f"Content-Encoding {encoding[:40]!r} is not supported. Use gzip or deflate.")
        return HttpBody(pieces=_inflate(self._receive(request, share), limit, share))

    async def _receive(self, request: web.BaseRequest, share: Share) -> AsyncIterator[bytes]:
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        size = 0
        while not request.content.at_eof():
            with self._connections.working(request.protocol, is_working=False):
                piece = await _next_piece(request)
            size += len(piece)
            _check_size(size, self._gateway.max_request, "is")
            share.add(len(piece))
            if piece:
                yield piece

    async def _send(self, request: web.BaseRequest, response: HttpResponse) -> web.StreamResponse:
        headers = response.headers | {"Content-Type": response.content_type}
        if response.version is not None:
            headers[VERSION_HEADER] = str(response.version)
        if response.prediction_id:
            headers[ID_HEADER] = response.prediction_id
        ready = [part for part in response.parts if isinstance(part, Buffer)]
        if len(ready) == len(response.parts):
            size = sum(map(len, ready))
            if size <= _PIECE:
                return web.Response(body=b"".join(ready), status=response.status, headers=headers)
            headers["Content-Length"] = str(size)
        stream = web.StreamResponse(status=response.status, headers=headers)
        try:
            await stream.prepare(request)
            async for part in _printed(response.parts):
                for at in range(0, len(part), _PIECE):
                    async with asyncio.timeout(STALL_SECONDS):
                        await stream.write(memoryview(part)[at : at + _PIECE])
        except (TimeoutError, ConnectionError, FieldmodelError):
            # It is too late for a status. Hanging up tells the caller that the answer is not whole.
            if request.transport:
                request.transport.abort()
        return stream


async def _printed(parts: Sequence[Buffer | AsyncIterator[bytes]]) -> AsyncIterator[Buffer]:
    for part in parts:
        if isinstance(part, Buffer):
            yield part
        else:
            async for text in part:
                yield text


async def _next_piece(request: web.BaseRequest) -> bytes:
    try:
        if request.content.is_eof():
            return request.content.read_nowait()
        async with asyncio.timeout(STALL_SECONDS):
            return await request.content.readany()
    except TimeoutError:
        raise DeadlineExceeded(f"No more of the body came for {STALL_SECONDS} s.") from None
    except Exception:
        raise InvalidInput("The body was cut short, or its chunks are malformed.") from None


async def _inflate(packed: AsyncIterator[bytes], limit: int, share: Share) -> AsyncIterator[bytes]:
    """A piece at a time, so that a small body that claims to be huge is stopped at the limit."""
    # This tells a gzip header from a zlib one.
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    size = 0
    while not inflater.eof:
        data = inflater.unconsumed_tail or await anext(packed, b"")
        try:
            piece = await in_thread(inflater.decompress, data, _PIECE)
        except zlib.error as error:
            raise InvalidInput(f"The body is not what its Content-Encoding says: {error}.") from None
        if not data and not piece and not inflater.eof:
            raise InvalidInput("The compressed body is cut short.")
        size += len(piece)
        _check_size(size, limit, "decompresses to")
        share.add(len(piece))
        if piece:
            yield piece


def _check_size(size: int, limit: int, verb: str) -> None:
    if size > limit:
        raise TooLarge(f"The body {verb} more than {limit} bytes. Send fewer rows at once, or raise max_request.")


class _HttpConnections(dict[object, "_HttpConnection"]):
    """By the aiohttp protocol object that serves each."""

    def make_room(self) -> bool:
        """At the limit, hang up on whoever has been quiet longest: a client reconnects when it needs to."""
        if len(self) < MAX_CONNECTIONS:
            return True
        idle = [connection for connection in self.values() if not connection.working]
        quiet = min(idle, key=lambda connection: connection.active_at, default=None)
        if quiet:
            quiet.drop()
        return quiet is not None

    @contextmanager
    def working(self, protocol: object, *, is_working: bool = True) -> Iterator[None]:
        # It is absent if it was dropped just as its request ended.
        connection = self.get(protocol) or _HttpConnection(self, asyncio.Protocol)
        was_working = connection.working
        connection.working = is_working
        try:
            yield
        finally:
            connection.working = was_working


class _HttpConnection(asyncio.Protocol):
    """Stands between a socket and aiohttp, to count the connection and note when it was last active."""

    def __init__(self, connections: _HttpConnections, serve: Callable[[], asyncio.Protocol]) -> None:
        self._connections = connections
        self._serve = serve
        self._inner = asyncio.Protocol()
        # True while the client waits for us, and not we for it.
        self.working = False
        self.active_at = time.monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._connections.make_room():
            self._inner = self._serve()
            self._connections[self._inner] = self
            self._inner.connection_made(transport)
        else:
            self._transport.write(_REFUSAL)
            # Closing at once would reset the connection, and the client would not learn why.
            asyncio.get_running_loop().call_later(0.5, self._transport.abort)

    def data_received(self, data: bytes) -> None:
        self.active_at = time.monotonic()
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self.active_at = time.monotonic()
        self._inner.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.pop(self._inner, None)
        self._inner.connection_lost(error)

    def drop(self) -> None:
        self._connections.pop(self._inner, None)
        self._transport.abort()
