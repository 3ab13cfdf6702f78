"""The gRPC listener: its limits, and errors as status codes."""

import os
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, NamedTuple

# gRPC reads these as it loads. Our children only exec, so it has nothing to prepare for at a fork.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc

from agent.errors import FieldmodelError
from agent.frontends.gateway import MAX_CONNECTIONS, Gateway
from agent.frontends.routes import VERSION_HEADER, Procedure

MAX_CALLS = 2048
_LONGEST_MESSAGE = (1 << 31) - 1
# Clients refuse trailers beyond 8 KiB, and a character can take nine bytes there.
_LONGEST_DETAILS = 800
_STATUS = {
    "invalid_input": grpc.StatusCode.INVALID_ARGUMENT,
    "not_found": grpc.StatusCode.NOT_FOUND,
    "too_large": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "busy": grpc.StatusCode.UNAVAILABLE,
    "unavailable": grpc.StatusCode.UNAVAILABLE,
    "deadline_exceeded": grpc.StatusCode.DEADLINE_EXCEEDED,
}


class Stream(NamedTuple):
    """Answers each message of a stream in turn. A failure becomes a message, and the stream goes on."""

    procedure: Procedure
    wrap_failure: Callable[[bytes, str], bytes]


class GrpcServer:
    def __init__(self, gateway: Gateway, services: Mapping[str, Mapping[str, Procedure | Stream]]) -> None:
        self._gateway = gateway
        options = {
            "grpc.max_receive_message_length": min(gateway.max_request, _LONGEST_MESSAGE),
            "grpc.max_allowed_incoming_connections": MAX_CONNECTIONS,
            # So that connections which say nothing give their places back. A client reconnects when it needs to.
            "grpc.server_handshake_timeout_ms": 10_000,
            "grpc.max_connection_idle_ms": 300_000,
            # Otherwise two daemons could share one port without either noticing.
            "grpc.so_reuseport": 0,
            "grpc.enable_channelz": 0,
        }
        handlers = [
            grpc.method_handlers_generic_handler(name, {method: self._handler(how) for method, how in methods.items()})
            for name, methods in services.items()
        ]
        self._server = grpc.aio.server(
            handlers=handlers, options=list(options.items()), maximum_concurrent_rpcs=MAX_CALLS
        )

    async def start(self, address: str) -> int:
        """Returns the port."""
        try:
            port: int = self._server.add_insecure_port(address)
        except RuntimeError:
            raise FieldmodelError(f"Cannot listen for gRPC at {address}. Choose another address.") from None
        await self._server.start()
        return port

    async def stop(self, seconds: float) -> None:
        """Take no more calls, and finish those under way."""
        await self._server.stop(seconds)

    def _handler(self, how: Procedure | Stream) -> Any:
        if isinstance(how, Stream):
            return self._stream_handler(how)

        async def answer(request: bytes, context: Any) -> bytes:
            try:
                reply, version = await self._perform(how, request, context)
            except Exception as failure:
                code, message = self._gateway.explain("grpc", failure)
                context.set_code(_STATUS.get(code, grpc.StatusCode.INTERNAL))
                context.set_details(message[:_LONGEST_DETAILS])
                return b""
            if version is not None:
                context.set_trailing_metadata([(VERSION_HEADER, str(version))])
            return reply

        return grpc.unary_unary_rpc_method_handler(answer)

    def _stream_handler(self, stream: Stream) -> Any:
        async def answer(requests: AsyncIterator[bytes], context: Any) -> AsyncIterator[bytes]:
            async for request in requests:
                try:
                    reply, _ = await self._perform(stream.procedure, request, context)
                except Exception as failure:
                    reply = stream.wrap_failure(request, self._gateway.explain("grpc", failure)[1])
                yield reply

        return grpc.stream_stream_rpc_method_handler(answer)

    async def _perform(self, procedure: Procedure, request: bytes, context: Any) -> tuple[bytes, int | None]:
        left = context.time_remaining()
        with self._gateway.budget() as share:
            share.add(len(request))
            return await procedure(self._gateway, request, None if left is None else max(left, 1e-6))
