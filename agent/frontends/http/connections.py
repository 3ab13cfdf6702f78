"""The HTTP port's connections, each as a stream of bytes that one task reads and writes.

The task pulls: a connection holds little that has not been asked for, and a long body goes from the socket straight
into its own buffer. No idle or slow caller may use up what the others need. Waiting for a caller sets no timer, since
that would cost every request; one sweep finds those who have been silent too long.
"""

import asyncio
import math
from collections.abc import Callable, Coroutine
from contextlib import suppress
from time import monotonic
from typing import Any, cast

from agent.frontends.gateway import MAX_CONNECTIONS
from model_contracts.tensors import Buffer

# One read takes at most this, and reading pauses while as much is waiting.
_READ_BYTES = 1 << 16
_BUSY = b'{"error":"%d requests are under way. Try again shortly."}' % MAX_CONNECTIONS
_REFUSAL = (
    b"HTTP/1.1 429 Too Many Requests\r\nConnection: close\r\nContent-Type: application/json\r\n"
    b"Content-Length: %d\r\n\r\n%b" % (len(_BUSY), _BUSY)
)


class HttpConnections:
    """All that are open. `serve` runs once for each, and is cancelled if the caller hangs up."""

    def __init__(self, serve: Callable[["HttpConnection"], Coroutine[Any, Any, None]], stall_seconds: float) -> None:
        self.serve = serve
        self.stall_seconds = stall_seconds
        self.loop = asyncio.get_running_loop()
        # Each read is copied out at once, so one buffer does for all.
        self.scratch = memoryview(bytearray(_READ_BYTES))
        self.stopping = False
        self._open: set[HttpConnection] = set()
        self._none_open = asyncio.Event()
        self._none_open.set()
        self._next_sweep: asyncio.TimerHandle | None = None

    def admit(self, connection: "HttpConnection") -> bool:
        """At the limit, hang up on whoever has been quiet longest: a client reconnects when it needs to."""
        if len(self._open) >= MAX_CONNECTIONS:
            idle = [other for other in self._open if not other.waits_for_us]
            if not idle:
                return False
            min(idle, key=lambda other: other.active_at).abort()
        self._open.add(connection)
        self._none_open.clear()
        if not self._next_sweep:
            self._sweep_later()
        return True

    def forget(self, connection: "HttpConnection") -> None:
        self._open.discard(connection)
        if not self._open:
            self._none_open.set()

    async def stop(self, seconds: float) -> None:
        """Requests that are under way have so long to finish."""
        self.stopping = True
        for connection in list(self._open):
            if not connection.has_request:
                connection.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._none_open.wait()
        for connection in list(self._open):
            connection.abort()
        if self._next_sweep:
            self._next_sweep.cancel()

    def _sweep_later(self) -> None:
        self._next_sweep = self.loop.call_later(self.stall_seconds / 10, self._sweep)

    def _sweep(self) -> None:
        self._next_sweep = None
        now = monotonic()
        for connection in list(self._open):
            connection.check_silence(now)
        if self._open:
            self._sweep_later()


class HttpConnection(asyncio.BufferedProtocol):
    """Whatever waits for the caller raises TimeoutError if it waits too long."""

    _transport: asyncio.Transport

    def __init__(self, connections: HttpConnections) -> None:
        self._connections = connections
        # Received, and not yet taken.
        self.held = b""
        # From a request's head to the end of its reply.
        self.has_request = False
        # The part of that in which its handler runs.
        self.is_handling = False
        # The caller has not read what it was sent. `drain` waits for that.
        self.is_full = False
        self.active_at = monotonic()
        self._task: asyncio.Task[None] | None = None
        self._patience = math.inf
        self._is_paused = False
        # What is left to fill of the buffer that `receive_into` was given.
        self._into: memoryview | None = None
        self._arrival: asyncio.Future[None] | None = None
        self._drained: asyncio.Future[None] | None = None

    @property
    def waits_for_us(self) -> bool:
        return self.is_handling and self._arrival is None

    def arrival(self, patience: float | None = None) -> asyncio.Future[None]:
        """Done once there is more in `held`."""
        self.active_at = monotonic()
        self._patience = patience or self._connections.stall_seconds
        self._arrival = self._connections.loop.create_future()
        if self._is_paused:
            self._resume()
        return self._arrival

    def take(self, most: int) -> bytes:
        taken = self.held[:most]
        self.held = self.held[most:]
        # Only a connection that is being read tells us that its caller has hung up.
        if self._is_paused and len(self.held) < _READ_BYTES:
            self._resume()
        return taken

    async def receive_into(self, buffer: memoryview) -> None:
        start = self.take(len(buffer))
        buffer[: len(start)] = start
        if len(start) < len(buffer):
            self._into = buffer[len(start) :]
            try:
                await self.arrival()
            finally:
                self._into = None

    def write(self, data: Buffer) -> None:
        if self._transport.is_closing():
            # The caller has gone, and the task is about to be told so.
            raise asyncio.CancelledError
        self._transport.write(data)

    async def drain(self) -> None:
        if self.is_full:
            self._drained = self._connections.loop.create_future()
            async with asyncio.timeout(self._connections.stall_seconds):
                await self._drained

    async def linger(self) -> None:
        """Read on until the caller hangs up. Closing with bytes unread resets it, and it would not learn why."""
        if self._transport.can_write_eof() and not self._transport.is_closing():
            self._transport.write_eof()
        while True:
            self.take(len(self.held))
            await self.arrival()

    def close(self) -> None:
        """What has been written is still sent."""
        if not self._transport.is_closing():
            self.active_at = monotonic()
            self._transport.close()
        self._cancel()

    def abort(self) -> None:
        self._connections.forget(self)
        self._cancel()
        self._transport.abort()

    def check_silence(self, now: float) -> None:
        silence = now - self.active_at
        if self._transport.is_closing():
            if silence > self._connections.stall_seconds:
                self.abort()
        elif self._arrival and not self._arrival.done() and silence > self._patience:
            self._arrival.set_exception(TimeoutError())

    def _cancel(self) -> None:
        if self._task:
            self._task.cancel()
            # Its traceback will refer to us and to the request, which would then wait for the collector.
            self._task = None

    def _resume(self) -> None:
        if not self._transport.is_closing():
            self._is_paused = False
            self._transport.resume_reading()

    # The event loop calls the rest.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        loop = self._connections.loop
        if self._connections.admit(self):
            self._task = loop.create_task(self._connections.serve(self))
        else:
            # For a moment it reads and ignores, so that the caller learns why.
            self._transport.set_protocol(asyncio.Protocol())
            self._transport.write(_REFUSAL)
            loop.call_later(0.5, self._transport.abort)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._into or self._connections.scratch

    def buffer_updated(self, nbytes: int) -> None:
        if self._into:
            self._into = self._into[nbytes:]
            if self._into:
                self.active_at = monotonic()
                return
        else:
            self.held += self._connections.scratch[:nbytes]
            if len(self.held) >= _READ_BYTES and not self._is_paused:
                self._is_paused = True
                self._transport.pause_reading()
        arrival = self._arrival
        self._arrival = None
        if arrival and not arrival.done():
            arrival.set_result(None)

    def eof_received(self) -> None:
        # It cannot be told from a caller that has gone, whose request must not take the worker's time.
        self.close()

    def pause_writing(self) -> None:
        self.is_full = True

    def resume_writing(self) -> None:
        self.is_full = False
        self.active_at = monotonic()
        if self._drained and not self._drained.done():
            self._drained.set_result(None)

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.forget(self)
        self._cancel()
