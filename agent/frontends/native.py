"""The native socket: its connections, and what each request does. docs/wire-format.md describes the frames.

No client, however slow or wrong, may hold up another. So a connection is read at most one request ahead of its
answers, large frames share one memory budget, a client that stalls in mid-frame or stops reading is dropped, and at
the limit a new connection displaces the quietest one. Each connection's answers go out in the order of its requests.
"""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from msgspec.structs import asdict

from agent.errors import Busy, FieldmodelError, InvalidInput, PermissionDenied
from agent.frontends import feedback
from agent.host import conventions, sockets
from agent.host.transport import Connection, offer_lane
from agent.ipc import lane
from agent.ipc.frames import Decoder, Frame, Reply, Request, Tensors, encode
from agent.serving.lanes import lane_serial
from agent.serving.leases import GrantedLease
from agent.serving.plane import DataPlane
from agent.serving.streams import Streams, StreamStep
from model_contracts.interface import describe
from model_contracts.tensors import Buffer

log = logging.getLogger(__name__)

CONTROL_OPS = ("update", "rollback", "pin", "unpin", "retry", "reload")
MAX_CONNECTIONS = 1024
STALL_SECONDS = 30
_FLUSH_SECONDS = 2
# A frame this small is taken even when large ones have used up the budget.
_SMALL = 1 << 20
_SPARE_DESCRIPTORS = 256


@dataclass
class Caller:
    """Who is on one connection."""

    connection: Connection
    # They end with the connection, so a job that is killed leaves no workers behind.
    leases: list[GrantedLease] = field(default_factory=list)
    # Those of each model on which it has opened a stream. Its own there end with the connection too.
    streams: set[Streams] = field(default_factory=set)
    # It is passed to the client with the next reply.
    lane_socket: Connection | None = None


@dataclass(frozen=True)
class Operations:
    """Carries out requests, and turns a failure into a reply."""

    plane: DataPlane
    status: Callable[[], Any]
    control: Callable[[Request], Awaitable[Any]]
    max_request: int
    # Until then the status is incomplete, and the daemon may yet fail to start.
    started: asyncio.Event = field(default_factory=asyncio.Event)

    async def answer(self, frame: Frame[Request], caller: Caller) -> list[Buffer]:
        request = frame.header
        try:
            if request.op == "predict":
                reply, outputs = await self._predict(request, frame.tensors)
                return encode(reply, outputs)
            return encode(await self._perform(request, caller))
        except FieldmodelError as error:
            return encode(Reply.of_error(error))
        except Exception as error:
            log.exception("A %r request failed", request.op[:40])
            return encode(Reply.of_error(FieldmodelError(f"The daemon failed: {error!r}. Its log has the details.")))

    async def _predict(self, request: Request, tensors: Tensors) -> tuple[Reply, Tensors]:
        step = StreamStep(request.stream, number=request.step, after=request.after) if request.stream else None
        answer = await self.plane.predict(
            request.model,
            tensors,
            version=request.version,
            signature=request.signature,
            timeout=request.timeout,
            lease=request.lease,
            lane=request.lane,
            step=step,
        )
        return Reply(model=request.model, version=answer.version, id=answer.id, scored=answer.scored), answer.outputs

    async def _perform(self, request: Request, caller: Caller) -> Reply:
        op = request.op
        if op == "describe":
            return await self._describe(request)
        if op == "lease":
            return await self._lease(request, caller)
        if op == "stream":
            return await self._stream(request, caller)
        if op == "lane":
            return self._lane(request, caller)
        await self.started.wait()
        if op == "feedback":
            return Reply(result=list(map(feedback.as_json, await feedback.take(self.plane, request.feedback))))
        if op == "status":
            return Reply(result=self.status())
        if op not in CONTROL_OPS:
            known = ", ".join(("predict", "feedback", "status", "describe", "lease", "stream", "lane", *CONTROL_OPS))
            raise InvalidInput(f"Unknown op {op[:40]!r}. Use {known}.")
        if not sockets.is_operator(caller.connection):
            raise PermissionDenied(f"Only {sockets.OPERATORS} may {op}. Try again {conventions.AS_ADMINISTRATOR}.")
        # Half of a rollback is worse than none, so it goes on if the caller leaves.
        return Reply(result=await asyncio.shield(self.control(request)))

    async def _describe(self, request: Request) -> Reply:
        live = await self.plane.find_live(request.model, request.version)
        return Reply(model=request.model, version=live.version, result=describe(live.build, live.version))

    async def _lease(self, request: Request, caller: Caller) -> Reply:
        lease = await self.plane.take_lease(request.model, request.version, request.timeout)
        caller.leases.append(lease)
        leased = lease.leased
        result = asdict(describe(leased.build, leased.version)) | {"lease": lease.id, "workers": leased.workers}
        return Reply(model=request.model, version=leased.version, result=result)

    async def _stream(self, request: Request, caller: Caller) -> Reply:
        """A request that names an open stream starts that one again."""
        model = request.model
        streams = self.plane.streams_of(model)
        earlier = streams.get(request.stream)
        if earlier and earlier.version == request.version:
            served = await self.plane.find_stream_version(model, earlier.key, None, request.timeout)
        else:
            served = await self.plane.find_live(model, request.version, request.timeout)
        stream = streams.open(earlier.key if earlier else secrets.token_hex(12), served, owner=caller)
        caller.streams.add(streams)
        result = asdict(describe(served.build, served.version)) | {"stream": stream.key}
        return Reply(model=model, version=served.version, result=result)

    def _lane(self, request: Request, caller: Caller) -> Reply:
        """A reply with no lane tells the client to go on using the socket."""
        if request.format != lane.FORMAT:
            return Reply(model=request.model)
        opened = self.plane.open_lane(request.model, request.lease, self.max_request)
        if not opened:
            return Reply(model=request.model)
        issuer, ticket, caller.lane_socket = opened
        result = {"lane": ticket, "max_request": self.max_request, "issuer": issuer, "serial": lane_serial(ticket)}
        result["buffers"] = lane.MAX_BUFFERS
        result |= offer_lane(caller.lane_socket, caller.connection)
        return Reply(model=request.model, version=issuer.version, result=result)


class NativeServer:
    def __init__(self, operations: Operations) -> None:
        self.operations = operations
        self.max_request = operations.max_request
        self.connections: set[_NativeConnection] = set()
        self.stopping = False
        descriptors = sockets.allow_descriptors(2 * MAX_CONNECTIONS + _SPARE_DESCRIPTORS)
        self._capacity = max(min(MAX_CONNECTIONS, descriptors - _SPARE_DESCRIPTORS), 16)

    async def start(self, listener: sockets.Listener) -> None:
        self._server = await sockets.serve(listener, lambda: _NativeConnection(self))

    async def stop(self, seconds: float) -> None:
        """Take no more requests, and finish those under way."""
        self.stopping = True
        self._server.close()
        working = [connection.task for connection in self.connections if connection.task]
        await asyncio.wait([*working, asyncio.create_task(self.operations.plane.finish())], timeout=seconds)
        # A large reply may still be on its way out.
        until = time.monotonic() + _FLUSH_SECONDS
        while time.monotonic() < until and any(c.transport.get_write_buffer_size() for c in self.connections):
            await asyncio.sleep(0.01)
        for connection in list(self.connections):
            connection.transport.close()

    def make_room(self) -> bool:
        """At the limit, hang up on whoever has been quiet longest: a client reconnects when it needs to."""
        if len(self.connections) < self._capacity:
            return True
        idle = [connection for connection in self.connections if connection.task is None]
        # Hanging up ends a caller's leases and streams, so those that hold one go last.
        quiet = min(
            idle, key=lambda each: (bool(each.caller.leases or each.caller.streams), each.active_at), default=None
        )
        if quiet:
            quiet.drop()
        return quiet is not None

    def is_over_budget(self) -> bool:
        return sum(connection.bytes_held for connection in self.connections) > 2 * self.max_request + _SMALL


class _NativeConnection(asyncio.Protocol):
    """Answers one client's frames in order."""

    transport: asyncio.Transport

    def __init__(self, server: NativeServer) -> None:
        self._server = server
        self._decoder = Decoder(Request, server.max_request)
        self._waiting: deque[Frame[Request] | FieldmodelError] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._received = 0
        self._writable = True
        self._reading = True
        self._ended = False
        self.task: asyncio.Task[None] | None = None
        self.active_at = time.monotonic()

    @property
    def bytes_held(self) -> int:
        return self._received + self.transport.get_write_buffer_size()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.caller = Caller(transport.get_extra_info("socket"))
        if self._server.make_room():
            self._server.connections.add(self)
        else:
            self._refuse(Busy(f"{len(self._server.connections)} requests are under way. Try again shortly."))

    def data_received(self, data: bytes) -> None:
        self.active_at = time.monotonic()
        self._received += len(data)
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
        self._writable = True
        self.active_at = time.monotonic()
        self._advance()

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(self)
        self._waiting.clear()
        for pending in (self._timer, self.task):
            if pending:
                pending.cancel()
        for lease in self.caller.leases:
            lease.end()
        for streams in self.caller.streams:
            streams.close_all_of(self.caller)

    def drop(self) -> None:
        self._server.connections.discard(self)
        self.transport.abort()

    def _refuse(self, error: FieldmodelError) -> None:
        """Say why, after the answers that are owed, and hang up."""
        self._decoder = Decoder(Request)
        self._ended = True
        self._waiting.append(error)
        self._advance()

    def _advance(self) -> None:
        """Runs after every event: starts the next answer, and decides whether to read and to watch for a stall."""
        if self.transport.is_closing():
            return
        if self.task is None and self._writable and not self._server.stopping:
            if self._waiting:
                self.task = asyncio.create_task(self._answer(self._waiting.popleft()))
            elif self._ended:
                self.transport.close()
                return
        # Read no further ahead than one request, so that a client that floods us fills only its own buffers.
        should_read = not self._waiting and not self._ended
        if should_read and not self._reading:
            self.transport.resume_reading()
        elif self._reading and not should_read:
            self.transport.pause_reading()
        self._reading = should_read
        if self._timer is None and self._waits_for_client:
            self._timer = asyncio.get_running_loop().call_later(STALL_SECONDS, self._check_stall)

    @property
    def _waits_for_client(self) -> bool:
        """For the rest of a frame, or for it to read its answers."""
        return bool(self._decoder.pending) or not self._writable

    async def _answer(self, item: Frame[Request] | FieldmodelError) -> None:
        if isinstance(item, FieldmodelError):
            parts = encode(Reply.of_error(item))
        else:
            parts = await self._server.operations.answer(item, self.caller)
        self.task = None
        self._received = self._decoder.pending
        self.active_at = time.monotonic()
        if self.caller.lane_socket:
            parts = self._send_with_socket(self.caller.lane_socket, parts)
        if not self.transport.is_closing():
            self.transport.writelines(parts)
            self._advance()

    def _send_with_socket(self, passed: Connection, parts: list[Buffer]) -> list[Buffer]:
        """Returns what is left to write. A client that gets no descriptor does without a lane."""
        self.caller.lane_socket = None
        with passed, suppress(OSError):
            sent = sockets.send_lane(self.transport, passed, parts[0])
            return [parts[0][sent:], *parts[1:]]
        return parts

    def _check_stall(self) -> None:
        self._timer = None
        stuck = self.task is None and self._waits_for_client
        if stuck and time.monotonic() - self.active_at >= STALL_SECONDS - 1:
            self.drop()
        else:
            self._advance()
