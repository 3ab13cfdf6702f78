"""The native socket. No client, however slow or wrong, may hold up another."""

import asyncio
import logging
import socket
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, cast

from agent.errors import Busy, DeadlineExceeded, FieldmodelError, InvalidInput, PermissionDenied
from agent.host.sockets import allow_descriptors, is_operator, serve
from agent.serving.plane import DEFAULT_TIMEOUT, DataPlane
from agent.wire.frames import Decoder, Frame, Reply, Request, Tensors, encode
from model_contracts.tensors import Buffer

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024
STALL_SECONDS = 30
CONTROL_OPS = ("update", "rollback", "pin", "unpin", "retry", "reload")
# A frame this small is taken even when large ones have used up the budget.
_SMALL = 1 << 20
_SPARE_DESCRIPTORS = 256


class NativeServer:
    def __init__(
        self,
        plane: DataPlane,
        status: Callable[[], Any],
        control: Callable[[Request], Awaitable[Any]],
        max_request: int,
    ) -> None:
        self._plane, self._status, self._control = plane, status, control
        self.max_request = max_request
        self.connections: set[_Connection] = set()
        self.stopping = False
        descriptors = allow_descriptors(2 * MAX_CONNECTIONS + _SPARE_DESCRIPTORS)
        self._capacity = max(min(MAX_CONNECTIONS, descriptors - _SPARE_DESCRIPTORS), 16)

    async def start(self, listener: socket.socket) -> None:
        self._server = await serve(listener, lambda: _Connection(self))

    async def stop(self, seconds: float) -> None:
        """Take no more requests, and finish those under way."""
        self.stopping = True
        self._server.close()
        if working := [connection.task for connection in self.connections if connection.task]:
            await asyncio.wait(working, timeout=seconds)
        for connection in list(self.connections):
            connection.transport.close()

    def make_room(self) -> bool:
        """At the limit, hang up on whoever has been quiet longest: a client reconnects when it needs to."""
        if len(self.connections) < self._capacity:
            return True
        quiet = min((c for c in self.connections if c.task is None), key=lambda c: c.active_at, default=None)
        if quiet:
            quiet.drop()
        return quiet is not None

    def is_over_budget(self) -> bool:
        return sum(connection.holding for connection in self.connections) > 2 * self.max_request + _SMALL

    async def answer(self, frame: Frame[Request], *, operator: bool) -> list[Buffer]:
        try:
            return encode(*await self._perform(frame.header, frame.tensors, operator))
        except FieldmodelError as error:
            return encode(Reply.of_error(error))
        except Exception as error:
            log.exception("A %r request failed", frame.header.op[:40])
            return encode(Reply.of_error(FieldmodelError(f"The daemon failed: {error!r}. Its log has the details.")))

    async def _perform(self, request: Request, tensors: Tensors, operator: bool) -> tuple[Reply, Tensors]:
        op, model = request.op, request.model
        if op == "predict":
            version, outputs = await self._plane.predict(
                model, tensors, version=request.version, signature=request.signature, timeout=request.timeout
            )
            return Reply(model=model, version=version), outputs
        if op == "status":
            return Reply(result=self._status()), {}
        if op == "describe":
            try:
                live = await asyncio.wait_for(self._plane.lease(model, request.version), DEFAULT_TIMEOUT)
            except TimeoutError:
                raise DeadlineExceeded(f"{model!r} is still starting.") from None
            result = {"version": live.version, "signatures": live.build.signatures, "labels": live.build.labels}
            return Reply(model=model, version=live.version, result=result), {}
        if op not in CONTROL_OPS:
            raise InvalidInput(f"Unknown op {op[:40]!r}. Use predict, status, describe, {', '.join(CONTROL_OPS)}.")
        if not operator:
            raise PermissionDenied(f"Only root and the daemon's own user may {op}. Try again with sudo.")
        # Half of a rollback is worse than none, so it goes on if the caller leaves.
        return Reply(result=await asyncio.shield(self._control(request))), {}


class _Connection(asyncio.Protocol):
    """Answers one client's frames in order."""

    transport: asyncio.Transport

    def __init__(self, server: NativeServer) -> None:
        self._server = server
        self._decoder = Decoder(Request, server.max_request)
        self._waiting: deque[Frame[Request] | FieldmodelError] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._taken = 0
        self._writable, self._reading, self._ended = True, True, False
        self.task: asyncio.Task[None] | None = None
        self.active_at = time.monotonic()

    @property
    def holding(self) -> int:
        return self._taken + self.transport.get_write_buffer_size()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._operator = is_operator(transport.get_extra_info("socket"))
        if self._server.make_room():
            self._server.connections.add(self)
        else:
            self._refuse(Busy(f"{len(self._server.connections)} requests are under way. Try again shortly."))

    def data_received(self, data: bytes) -> None:
        self.active_at = time.monotonic()
        self._taken += len(data)
        try:
            self._waiting.extend(self._decoder.feed(data))
            if self._decoder.pending > _SMALL and self._server.is_over_budget():
                raise Busy("The daemon holds as many large requests as it may. Try again shortly.")
        except FieldmodelError as error:
            self._refuse(error)
        self._advance()

    def eof_received(self) -> bool:
        # A client may close its sending half and still read its answers.
        self._ended = True
        self._advance()
        return True

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable, self.active_at = True, time.monotonic()
        self._advance()

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(self)
        self._waiting.clear()
        for pending in (self._timer, self.task):
            if pending:
                pending.cancel()

    def drop(self) -> None:
        self._server.connections.discard(self)
        self.transport.abort()

    def _refuse(self, error: FieldmodelError) -> None:
        """Say why, after the answers that are owed, and hang up."""
        self._decoder, self._ended = Decoder(Request), True
        self._waiting.append(error)
        self._advance()

    def _advance(self) -> None:
        if self.transport.is_closing():
            return
        if self.task is None and self._writable and not self._server.stopping:
            if self._waiting:
                self.task = asyncio.create_task(self._answer(self._waiting.popleft()))
            elif self._ended:
                self.transport.close()
                return
        # Read no further ahead than one request, so that a client that floods us fills only its own buffers.
        if self._reading != (wanted := not self._waiting and not self._ended):
            self._reading = wanted
            (self.transport.resume_reading if wanted else self.transport.pause_reading)()
        if self._timer is None and (self._decoder.pending or not self._writable):
            self._timer = asyncio.get_running_loop().call_later(STALL_SECONDS, self._check_stall)

    async def _answer(self, item: Frame[Request] | FieldmodelError) -> None:
        if isinstance(item, FieldmodelError):
            parts = encode(Reply.of_error(item))
        else:
            parts = await self._server.answer(item, operator=self._operator)
        self.task, self._taken, self.active_at = None, self._decoder.pending, time.monotonic()
        if not self.transport.is_closing():
            self.transport.writelines(parts)
            self._advance()

    def _check_stall(self) -> None:
        self._timer = None
        stuck = self.task is None and (self._decoder.pending or not self._writable)
        if stuck and time.monotonic() - self.active_at >= STALL_SECONDS - 1:
            self.drop()
        else:
            self._advance()
