"""The gRPC listener: its limits, and errors as status codes.

A stream may stay open and silent, and a call's message may never come. gRPC would count those for ever, so calls are
counted here, and at the limit the one that has kept us waiting longest makes room.
"""

import asyncio
import os
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

# gRPC reads these as it loads. Our children only exec, so it has nothing to prepare for at a fork.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc

from agent.errors import Busy, FieldmodelError, InvalidInput
from agent.frontends.gateway import Gateway
from agent.frontends.routes import ID_HEADER, VERSION_HEADER, RpcMethod, RpcReply, RpcRequest, RpcStream
from agent.host import usage

MAX_CALLS = 2048
# gRPC cannot hang up on an idle connection to make room, as the HTTP port does. So it has more, and keeps them briefly.
MAX_CONNECTIONS = 4096
# Memory that is given back takes time to get again, so that is done only for larger messages.
_TRIM_BYTES = 4 << 20
_LONGEST_MESSAGE = (1 << 31) - 1
# Clients refuse trailers beyond 8 KiB, and a character can take nine bytes there.
_LONGEST_DETAILS = 800
_STATUS = {
    "invalid_input": grpc.StatusCode.INVALID_ARGUMENT,
    # As Triton answers for a sequence that it does not know.
    "state_lost": grpc.StatusCode.INVALID_ARGUMENT,
    "not_found": grpc.StatusCode.NOT_FOUND,
    "too_large": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "busy": grpc.StatusCode.UNAVAILABLE,
    "unavailable": grpc.StatusCode.UNAVAILABLE,
    "deadline_exceeded": grpc.StatusCode.DEADLINE_EXCEEDED,
}
_MAX_ID_BYTES = 7000
# Its name, and what HTTP/2 adds.
_HEADER_OVERHEAD = 64


class GrpcServer:
    def __init__(self, gateway: Gateway, services: Mapping[str, Mapping[str, RpcMethod | RpcStream]]) -> None:
        self._gateway = gateway
        self._calls = _Calls()
        options = {
            "grpc.max_receive_message_length": min(gateway.max_request, _LONGEST_MESSAGE),
            "grpc.max_allowed_incoming_connections": MAX_CONNECTIONS,
            # So that connections which say nothing give their places back. A client reconnects when it needs to.
            "grpc.server_handshake_timeout_ms": 10_000,
            "grpc.max_connection_idle_ms": 30_000,
            # Otherwise two daemons could share one port without either noticing.
            "grpc.so_reuseport": 0,
            "grpc.enable_channelz": 0,
        }
        handlers = []
        for service, methods in services.items():
            by_name = {name: self._handler(method) for name, method in methods.items()}
            handlers.append(grpc.method_handlers_generic_handler(service, by_name))
        self._server = grpc.aio.server(handlers=handlers, options=list(options.items()))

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

    def _handler(self, method: RpcMethod | RpcStream) -> Any:
        if isinstance(method, RpcStream):
            return self._stream_handler(method)

        async def answer(_: object, context: Any) -> bytes:
            try:
                with self._calls.counted():
                    request = await self._calls.next_message(context)
                    if request is None:
                        raise InvalidInput("The call ended without a message.")
                    reply = await self._call(method, request, context)
                    del request
            except Exception as failure:
                self._refuse(context, failure)
                return b""
            if reply.version is not None:
                context.set_trailing_metadata([(VERSION_HEADER, str(reply.version)), *_id_headers(reply)])
            return _joined(reply)

        # On the wire it is the same as a unary call, but we get to see it before its message has come.
        return grpc.stream_unary_rpc_method_handler(answer)

    def _stream_handler(self, stream: RpcStream) -> Any:
        async def answer(_: object, context: Any) -> None:
            try:
                with self._calls.counted():
                    while await self._answer_next(stream, context):
                        pass
            except FieldmodelError as failure:
                self._refuse(context, failure)

        return grpc.stream_stream_rpc_method_handler(answer)

    async def _answer_next(self, stream: RpcStream, context: Any) -> bool:
        """False at the stream's end. An idle stream holds nothing of its last message."""
        request = await self._calls.next_message(context)
        if request is None:
            return False
        try:
            reply = await self._call(stream.method, request, context)
        except Exception as failure:
            _, message = self._gateway.explain("grpc", failure)
            reply = stream.on_failure(request, message)
        del request
        await self._calls.wait_for_caller(context.write(_joined(reply)))
        return True

    def _refuse(self, context: Any, failure: Exception) -> None:
        code, message = self._gateway.explain("grpc", failure)
        context.set_code(_STATUS.get(code, grpc.StatusCode.INTERNAL))
        context.set_details(message[:_LONGEST_DETAILS])

    async def _call(self, method: RpcMethod, request: bytes, context: Any) -> RpcReply:
        left = context.time_remaining()
        # A timeout of 0 would mean the default one.
        timeout = None if left is None else max(left, 1e-6)
        with self._gateway.budget() as share:
            share.add(len(request))
            # gRPC has made two copies of it on the way here.
            _trim_after(len(request))
            return await method(self._gateway, RpcRequest(request, timeout))


def _id_headers(reply: RpcReply) -> Iterator[tuple[str, str]]:
    """As many as fit, since a client fails a call whose metadata passes 8 KiB."""
    size = 0
    for prediction_id in reply.prediction_ids:
        size += len(prediction_id) + _HEADER_OVERHEAD
        if size > _MAX_ID_BYTES:
            return
        yield ID_HEADER, prediction_id


def _joined(reply: RpcReply) -> bytes:
    """It is emptied, so that its parts are gone before gRPC makes a copy of its own."""
    _trim_after(sum(map(len, reply.parts)))
    data = b"".join(reply.parts)
    reply.parts.clear()
    _trim_after(len(data))
    return data


def _trim_after(size: int) -> None:
    if size > _TRIM_BYTES:
        usage.trim_heap()


class _Calls:
    """The calls and streams that are open."""

    def __init__(self) -> None:
        self._count = 0
        # Those that wait for their caller, the earliest first. It is used as an ordered set.
        self._waiting: dict[asyncio.Timeout, None] = {}

    @contextmanager
    def counted(self) -> Iterator[None]:
        if self._count >= MAX_CALLS:
            if not self._waiting:
                raise Busy(f"{MAX_CALLS} calls are under way. Try again shortly.")
            longest = next(iter(self._waiting))
            del self._waiting[longest]
            longest.reschedule(0)
        self._count += 1
        try:
            yield
        finally:
            self._count -= 1

    async def next_message(self, context: Any) -> bytes | None:
        message = await self.wait_for_caller(context.read())
        return message if isinstance(message, bytes) else None

    async def wait_for_caller(self, step: Awaitable[object]) -> object:
        try:
            async with asyncio.timeout(None) as patience:
                self._waiting[patience] = None
                return await step
        except TimeoutError:
            raise Busy(f"This call was the longest idle of {MAX_CALLS}, and made room for another.") from None
        finally:
            self._waiting.pop(patience, None)
