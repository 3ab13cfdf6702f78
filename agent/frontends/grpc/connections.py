"""HTTP/2 connections on the event loop: reading, writing, and hanging up on those that are idle, stalled or abusive.

No client can make us hold more than a little for it. What it sends is bounded by each stream's window. While it does
not read, nothing more is taken from its session, and nothing more is read from it. One that sends many small frames
gets at most half of the loop's time.

There are no timers for single connections or calls. One sweep looks at all of them each second, while there are any.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, cast

from agent.errors import ProtocolError
from agent.frontends.grpc import nghttp2
from agent.frontends.grpc.nghttp2 import CLOSED, DATA, ENDED, OPENED

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096
HANDSHAKE_SECONDS = 10.0
IDLE_SECONDS = 30.0
STALL_SECONDS = 30.0
SWEEP_SECONDS = 1.0
# A client may send this much on a stream before it hears from us, so a picture needs no round trip.
WINDOW = 1 << 20
_SETTINGS = {
    # Above the limit on calls, which refuses with a reason.
    nghttp2.MAX_CONCURRENT_STREAMS: 4096,
    nghttp2.INITIAL_WINDOW_SIZE: WINDOW,
    nghttp2.MAX_FRAME_SIZE: WINDOW,
    nghttp2.MAX_HEADER_LIST_SIZE: nghttp2.MAX_HEADER_BYTES,
}
# Of one read or write. It stays in the processor's cache until it is copied.
_PIECE = 1 << 18
_BUSY_STEPS = 2000
_LINGER_SECONDS = 1.0


class Stream(Protocol):
    """What a connection tells the one who serves a request. It flushes after each of these."""

    def data_received(self, data: memoryview) -> None:
        """The view is good only until this returns."""

    def request_ended(self) -> None: ...

    def body_sent(self) -> None: ...

    def closed(self) -> None: ...

    def sweep(self, now: float) -> None: ...


# Takes the stream's id, and its headers unless they are too large.
OpenStream = Callable[["Connection", int, dict[bytes, bytes] | None], Stream]


class Connections:
    """All of one port."""

    def __init__(self, open_stream: OpenStream) -> None:
        self.open_stream = open_stream
        self.buffer = nghttp2.ReceiveBuffer(_PIECE)
        self._all: set[Connection] = set()
        self._none_left = asyncio.Event()
        self._is_stopping = False
        self._sweeping: asyncio.TimerHandle | None = None

    def admit(self, connection: "Connection") -> bool:
        """At the limit, hang up on whoever has been idle longest: a client reconnects when it needs to."""
        if self._is_stopping:
            return False
        if len(self._all) >= MAX_CONNECTIONS:
            idle = [each for each in self._all if not each.streams]
            if not idle:
                return False
            min(idle, key=lambda each: each.used_at).drop()
        self._all.add(connection)
        self._none_left.clear()
        self._sweep_later()
        return True

    def forget(self, connection: "Connection") -> None:
        self._all.discard(connection)
        if not self._all:
            self._none_left.set()

    async def stop(self, seconds: float) -> None:
        """Take no more streams, and give those that have begun this long."""
        self._is_stopping = True
        now = time.monotonic()
        for connection in list(self._all):
            connection.go_away()
            connection.sweep(now)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._all:
                    await self._none_left.wait()
        closing = [connection.drop() for connection in list(self._all)]
        await asyncio.gather(*closing)
        if self._sweeping:
            self._sweeping.cancel()

    def _sweep_later(self) -> None:
        if self._all and not self._sweeping:
            self._sweeping = asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._sweeping = None
        self._sweep_later()
        now = time.monotonic()
        for connection in list(self._all):
            connection.sweep(now)


class Connection(asyncio.BufferedProtocol):
    _transport: asyncio.Transport
    # Whoever submits anything to it, except when called as a `Stream`, must then `flush`.
    session: nghttp2.Session

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self.loop = asyncio.get_running_loop()
        self.streams: dict[int, Stream] = {}
        # When it last had a stream. Pings do not count.
        self.used_at = time.monotonic()
        self.is_going_away = False
        self._read_at = self.used_at
        self._is_open = False
        self._is_resting = False
        # Since when the client has not taken what we wrote, and since when we have had nothing more to write.
        self._blocked_at: float | None = None
        self._finished_at: float | None = None
        # Streams that were answered before their request had ended.
        self._unwanted: set[int] = set()
        self._lost = self.loop.create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.session = nghttp2.Session(_SETTINGS, self._connections.buffer)
        if not self._connections.admit(self):
            self._transport.abort()
            return
        self._is_open = True
        self.flush()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._connections.buffer.view

    def buffer_updated(self, nbytes: int) -> None:
        self._read_at = time.monotonic()
        if not self._is_open:
            return
        try:
            self.session.receive(nbytes)
            self._dispatch()
        except Exception as failure:
            self._fail(failure)
            return
        if self.session.has_output() or self.is_going_away:
            self.flush()
        if self.session.steps > _BUSY_STEPS:
            self._set_resting(True)
            self.loop.call_later(time.monotonic() - self._read_at, self._set_resting, False)

    def eof_received(self) -> bool:
        # Left to itself the transport would wait until all is written, which may be never.
        self._abort()
        return True

    def pause_writing(self) -> None:
        self._blocked_at = time.monotonic()
        self._adjust_reading()

    def resume_writing(self) -> None:
        self._blocked_at = None
        self._adjust_reading()
        # Not at once, since a transport may be in the middle of a write.
        self.loop.call_soon(self.flush)

    def connection_lost(self, error: Exception | None) -> None:
        self._leave()
        self.session.close()
        if not self._lost.done():
            self._lost.set_result(None)

    def flush(self) -> None:
        """Write what the session has to send, as far as the client takes it."""
        session = self.session
        try:
            while self._is_open and self._blocked_at is None and not self._transport.is_closing():
                output = session.take_output(_PIECE)
                if output:
                    self._transport.write(output)
                if session.events:
                    # A stream that has closed has nothing more to send.
                    may_have_more = self._dispatch()
                    if may_have_more:
                        continue
                if len(output) >= _PIECE:
                    continue
                if self._unwanted and self._reset_unwanted():
                    continue
                if session.is_over():
                    self._finish()
                return
        except Exception as failure:
            self._fail(failure)

    def stop_request(self, stream: int) -> None:
        """Once its response has been written, tell the client to send no more."""
        self._unwanted.add(stream)

    def go_away(self) -> None:
        if self._is_open and not self.is_going_away:
            self.is_going_away = True
            self.session.go_away()
            self.flush()

    def drop(self) -> asyncio.Future[None]:
        """Hang up now. The future is done when the socket is closed."""
        self.go_away()
        self._leave()
        # After the loop has written the GOAWAY.
        self.loop.call_soon(self._abort)
        return self._lost

    def sweep(self, now: float) -> None:
        if self._blocked_at is not None and now - self._blocked_at > STALL_SECONDS:
            self._abort()
        elif self._finished_at is not None:
            is_quiet = now - max(self._read_at, self.used_at) > _LINGER_SECONDS
            if (is_quiet and not self._transport.get_write_buffer_size()) or now - self._finished_at > STALL_SECONDS:
                self.drop()
        elif self.streams:
            for stream in list(self.streams.values()):
                stream.sweep(now)
            self.flush()
        elif not self.session.is_greeted and now - self.used_at > HANDSHAKE_SECONDS:
            self.drop()
        elif now - self.used_at > IDLE_SECONDS:
            self.go_away()

    def _dispatch(self) -> bool:
        """Hand the session's events to their streams. False if all were of streams that closed."""
        events = self.session.events
        streams = self.streams
        is_eventful = False
        while events:
            kind, number, value = events.popleft()
            stream = streams.get(number)
            if stream is None:
                if kind == OPENED:
                    streams[number] = self._connections.open_stream(self, number, value)
            elif kind == CLOSED:
                del streams[number]
                self.used_at = time.monotonic()
                stream.closed()
                continue
            elif kind == DATA:
                stream.data_received(value)
            elif kind == ENDED:
                stream.request_ended()
            elif kind != OPENED:
                stream.body_sent()
            is_eventful = True
        return is_eventful

    def _reset_unwanted(self) -> bool:
        """Whether any was. A response that waits for the client's window must be sent first."""
        self._unwanted.intersection_update(self.streams)
        answered = [stream for stream in self._unwanted if self.session.unsent(stream) is None]
        for stream in answered:
            self.session.reset(stream, nghttp2.NO_ERROR)
            self._unwanted.remove(stream)
        return bool(answered)

    def _finish(self) -> None:
        """Let the client hang up. If we did, while it still sends, the kernel would drop what it has yet to read."""
        self._finished_at = time.monotonic()
        self._close_streams()
        # A named pipe cannot be closed halfway.
        with suppress(OSError, NotImplementedError):
            self._transport.write_eof()

    def _set_resting(self, is_resting: bool) -> None:
        self._is_resting = is_resting
        self._adjust_reading()

    def _adjust_reading(self) -> None:
        if self._transport.is_closing():
            return
        if self._is_resting or self._blocked_at is not None:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    def _fail(self, failure: Exception) -> None:
        if isinstance(failure, ProtocolError):
            log.debug("Hung up on a gRPC client. %s", failure)
        else:
            log.error("A gRPC connection failed", exc_info=failure)
        self._abort()

    def _abort(self) -> None:
        self._leave()
        if not self._transport.is_closing():
            self._transport.abort()

    def _leave(self) -> None:
        self._connections.forget(self)
        self._close_streams()

    def _close_streams(self) -> None:
        self._is_open = False
        while self.streams:
            self.streams.popitem()[1].closed()
