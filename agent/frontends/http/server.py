"""The HTTP listener: who may call, one request after another on each connection, and errors as status codes.

The model's run empties the processor's caches, so each Python call on this path costs about a microsecond. What
follows from a head alone is therefore worked out once, and remembered.
"""

import asyncio
import ipaddress
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from agent.errors import FieldmodelError, InvalidInput, NotFound, PermissionDenied
from agent.frontends.gateway import Gateway
from agent.frontends.http.body import ENCODINGS, ArrivingBody, ChunkedBody, InflatedBody, SizedBody, check_size
from agent.frontends.http.connections import HttpConnection, HttpConnections
from agent.frontends.http.head import END, MAX_HEAD, REMEMBERED, Head, parse_head, receive_head
from agent.frontends.http.reply import send
from agent.frontends.routes import HttpBody, HttpHandler, HttpRequest, HttpResponse, HttpRoute
from agent.host.sockets import Listener, serve

STALL_SECONDS = 30
# Longer than a proxy in front is likely to keep a connection.
IDLE_SECONDS = 3630
# How long a caller that has its answer may go on sending.
LINGER_SECONDS = 10
_STATUS = {
    "invalid_input": 400, "permission_denied": 403, "not_found": 404, "too_large": 413, "busy": 429,
    "unavailable": 503, "state_lost": 400, "deadline_exceeded": 504,
}  # fmt: skip
_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?")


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
        self._route = lru_cache(REMEMBERED)(self._find_route)
        self._connections = HttpConnections(self._serve, STALL_SECONDS)

    def new_connection(self) -> HttpConnection:
        return HttpConnection(self._connections)

    async def start(self, listener: Listener) -> None:
        self._server = await serve(listener, self.new_connection)

    async def stop(self, seconds: float) -> None:
        """Take no more requests, and finish those under way."""
        self._server.close()
        await self._connections.stop(seconds)

    async def _serve(self, connection: HttpConnection) -> None:
        try:
            while not self._connections.stopping:
                if connection.held:
                    # A caller that sends requests without waiting must not keep the others out.
                    await asyncio.sleep(0)
                else:
                    try:
                        await connection.arrival(IDLE_SECONDS)
                    except TimeoutError:
                        break
                if not await self._exchange(connection):
                    break
            connection.close()
        except Exception as failure:
            if not isinstance(failure, OSError):
                self._gateway.explain("http", failure)
            # It is too late for a status. Hanging up tells the caller that an answer is not whole.
            connection.abort()

    async def _exchange(self, connection: HttpConnection) -> bool:
        """One request and its response. Returns whether another may follow."""
        held = connection.held
        size = held.find(END, 0, MAX_HEAD) + len(END)
        try:
            if size < len(END) or held[0] in END:
                size = await receive_head(connection)
                if not size:
                    return True
            head = parse_head(connection.take(size))
        except FieldmodelError as failure:
            await send(connection, self._explain(failure), b"1.1", keep_alive=False)
            return await self._finish(connection, None, keep_alive=False)
        del held

        connection.has_request = connection.is_handling = True
        gateway = self._gateway
        arriving: ArrivingBody | None = None
        with gateway.budget() as share:
            try:
                length = head.length
                if length is not None and length <= len(connection.held) and head.encoding == "identity":
                    body = HttpBody(connection.take(length))
                    share.add(length)
                else:
                    framed = ChunkedBody if length is None else SizedBody
                    body = arriving = framed(connection, head, share, gateway.max_request)
                    if head.encoding != "identity":
                        body = InflatedBody(arriving, share, gateway.max_request)
                handle, path = self._route(head)
                response = await handle(gateway, HttpRequest(path, head.query, head.headers, body, share))
            except Exception as failure:
                response = self._explain(failure)
            connection.is_handling = False
            keep_alive = head.keep_alive and not self._connections.stopping
            if arriving and not arriving.can_be_skipped:
                keep_alive = False
            keep_alive = await send(connection, response, head.version, keep_alive, head.method != "HEAD")
        connection.has_request = False
        if (arriving and not arriving.is_received) or (connection.held and not keep_alive):
            return await self._finish(connection, arriving, keep_alive)
        return keep_alive

    async def _finish(self, connection: HttpConnection, unread: ArrivingBody | None, keep_alive: bool) -> bool:
        """Deal with what the caller is still sending. Many read no answer until they have sent it all."""
        if self._connections.stopping:
            return False
        with suppress(TimeoutError, InvalidInput):
            async with asyncio.timeout(LINGER_SECONDS):
                if keep_alive and unread:
                    await unread.skip()
                    return True
                await connection.linger()
        return False

    def _find_route(self, head: Head) -> tuple[HttpHandler, Mapping[str, Any]]:
        """The handler, and what its pattern found in the path. Raises any refusal that follows from the head."""
        if self._rule:
            self._rule.check(head.headers.get("host"), head.headers.get("origin"))
        wanted = "GET" if head.method == "HEAD" else head.method
        for method, pattern, handle in self._routes:
            if method == wanted and (found := pattern.fullmatch(head.path)):
                check_size(head.length or 0, self._gateway.max_request)
                if head.encoding not in ENCODINGS:
                    unknown = head.encoding[:40]
                    raise InvalidInput(f"Content-Encoding {unknown!r} is not supported. Use gzip or deflate.")
                return handle, found.groupdict()
        # TensorFlow Serving calls an unknown path malformed.
        error = InvalidInput if head.path.startswith("/v1/") else NotFound
        raise error(
            f"{head.method} {head.path[:200]} is not served. To predict, POST to /v1/models/NAME:predict or "
            "/v2/models/NAME/infer. To give the truth, POST to /feedback. "
            "docs/protocols.md lists what else is supported."
        )

    def _explain(self, failure: Exception) -> HttpResponse:
        code, message = self._gateway.explain("http", failure)
        return HttpResponse.json({"error": message}, status=_STATUS.get(code, 500))
