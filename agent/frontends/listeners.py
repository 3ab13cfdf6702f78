"""Opens the HTTP and gRPC listeners that the settings ask for. Each imports its library only then."""

import asyncio
import importlib
import logging
import socket
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from agent.errors import DeviceFault, FieldmodelError
from agent.frontends.gateway import Gateway
from agent.frontends.offload import Offload
from agent.host import memory, sockets
from agent.host.sandbox import Sandbox
from agent.host.threads import in_thread
from agent.serving.plane import DataPlane
from agent.settings.address import Address
from agent.settings.run import Settings

log = logging.getLogger(__name__)

# Enough for the connection limits of all three listeners.
_DESCRIPTORS = 8192
_TRY_AGAIN_SECONDS = 5
_SERVERS = {"http": "agent.frontends.http.server", "grpc": "agent.frontends.grpc.server"}


class _Server(Protocol):
    async def start(self, listener: sockets.Listener) -> None: ...

    async def stop(self, seconds: float) -> None: ...


class Listeners:
    def __init__(self, settings: Settings, plane: DataPlane, status: Callable[[], Any], scratch: Path) -> None:
        self._settings = settings
        self._status = status
        offload = Offload(Sandbox((), str(scratch), settings.confined, oom_score=1000), settings.max_request)
        self._gateway = Gateway(plane, offload, settings.version_label, memory.max_request(settings.max_request))
        self._stops: list[Callable[[float], Awaitable[None]]] = []
        # As bound, so with the real port where 0 was asked for.
        self.addresses: dict[str, Address] = {}
        self.problems: dict[str, str] = {}
        self._retrying: asyncio.Task[None] | None = None

    async def start(self, *, patient: bool) -> None:
        """If `patient`, an address that is taken, or not up yet, is tried again and keeps no other from answering."""
        try:
            await self._open(patient)
        except BaseException:
            await self.stop(0)
            raise
        if self.problems:
            self._retrying = asyncio.create_task(self._retry())

    def warnings(self) -> list[str]:
        asked = (self._settings.http, self._settings.grpc)
        unserved = [address for address in sockets.inherited() if not address.path and address not in asked]
        fix = "Set `http` or `grpc` to it, or take it out of the socket unit."
        return [*self.problems.values(), *(f"Callers at {address} wait in vain. {fix}" for address in unserved)]

    async def _open(self, patient: bool) -> None:
        settings = self._settings
        wanted = (("http", settings.http, self._start_http), ("grpc", settings.grpc, self._start_grpc))
        for name, address, start in wanted:
            if not address or name in self.addresses:
                continue
            sockets.allow_descriptors(_DESCRIPTORS)
            try:
                # In a thread, so that the workers start meanwhile.
                await in_thread(importlib.import_module, _SERVERS[name])
                self.addresses[name] = await start(address)
            except FieldmodelError as error:
                # A library that is missing keeps no other listener from answering.
                if not patient and not isinstance(error, DeviceFault):
                    raise
                problem = f"{error} Until it can be used, `{name}` is off."
                if self.problems.get(name) != problem:
                    self.problems[name] = problem
                    log.error("%s", problem)
            else:
                self.problems.pop(name, None)
                log.info("Listening for %s at %s", name, self.addresses[name])

    async def _retry(self) -> None:
        while self.problems:
            await asyncio.sleep(min(self._settings.poll_seconds, _TRY_AGAIN_SECONDS))
            await self._open(patient=True)

    async def stop(self, seconds: float) -> None:
        if self._retrying:
            self._retrying.cancel()
        await asyncio.gather(*(stop(seconds) for stop in self._stops))
        await self._gateway.offload.stop()
        for address in self.addresses.values():
            if address.path:
                sockets.remove(address.path)

    async def _start_http(self, address: Address) -> Address:
        from agent.frontends import feedback
        from agent.frontends.http.server import HostRule, HttpServer
        from agent.frontends.inference import rest as inference
        from agent.frontends.monitoring import Monitor
        from agent.frontends.tfserving import rest as tfserving

        settings = self._settings
        names = {name.lower() for name in ("localhost", address.host, *settings.allow_host)}
        routes = [
            *inference.ROUTES,
            *tfserving.ROUTES,
            *feedback.ROUTES,
            *Monitor(self._gateway, self._status).routes(),
        ]
        # No web page can reach a unix socket.
        rule = None if address.path else HostRule(names, settings.allow_remote)
        return await self._serve(HttpServer(self._gateway, routes, rule), address)

    async def _start_grpc(self, address: Address) -> Address:
        from agent.frontends.grpc.server import GrpcServer

        return await self._serve(GrpcServer(self._gateway), address)

    async def _serve(self, server: _Server, address: Address) -> Address:
        listener = _listen(address)
        bound = address
        if not address.path:
            assert isinstance(listener, socket.socket)
            bound = replace(address, port=listener.getsockname()[1])
            # Connections inherit both. The first finds callers that have vanished, as with a stream still open.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await server.start(listener)
        self._stops.append(server.stop)
        return bound


def _listen(address: Address) -> sockets.Listener:
    if passed := sockets.inherited_at(address):
        return passed
    if address.path:
        return sockets.listen(address.path)
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family, backlog=1024)
    except OSError as error:
        reason = str(error.strerror or error).partition(" (while")[0]
        raise FieldmodelError(f"Cannot listen at {address}: {reason}. Choose another address.") from None
