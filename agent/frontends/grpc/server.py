"""The gRPC listener, and the services that it offers."""

from collections.abc import Callable, Mapping
from functools import partial

from agent.frontends.gateway import Gateway
from agent.frontends.grpc.calls import Call, Calls
from agent.frontends.grpc.connections import Connection, Connections
from agent.frontends.routes import RpcEntry
from agent.host import sockets

# By service, and then by method.
Services = Mapping[str, Mapping[str, RpcEntry]]


def services_beside(service: str) -> Services:
    """All of its protocol. Protobuf takes 3 MB and 25 ms to load, so a protocol is imported when it is first called."""
    if service.startswith("inference."):
        from agent.frontends.inference import rpc as inference

        return inference.SERVICES
    if service.startswith("tensorflow.serving."):
        from agent.frontends.tfserving import rpc as tfserving

        return tfserving.SERVICES
    return {}


class GrpcServer:
    def __init__(self, gateway: Gateway, services: Callable[[str], Services] = services_beside) -> None:
        self._services = services
        # Those that have been called, by path.
        self._methods: dict[bytes, RpcEntry] = {}
        self._connections = Connections(partial(Call, Calls(gateway, self._find_method)))

    async def start(self, listener: sockets.Listener) -> None:
        self._server = await sockets.serve(listener, self.new_connection)

    async def stop(self, seconds: float) -> None:
        """Take no more calls, and finish those under way."""
        self._server.close()
        await self._connections.stop(seconds)

    def new_connection(self) -> Connection:
        return Connection(self._connections)

    def _find_method(self, path: bytes) -> RpcEntry | None:
        if path not in self._methods:
            service, _, name = path.decode(errors="replace").removeprefix("/").partition("/")
            method = self._services(service).get(service, {}).get(name)
            if method is None:
                return None
            self._methods[path] = method
        return self._methods[path]
