"""A gRPC server on a thread of the test's own process, and a client on h2 that can do what grpcio never would.

`converse` needs no socket, and is for the fuzzer.
"""

import asyncio
import gzip
import socket
import struct
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from unittest import mock
from urllib.parse import unquote

import h2.config
import h2.connection
import h2.events
from h2.settings import SettingCodes

from agent.errors import InvalidInput
from agent.frontends.gateway import Gateway
from agent.frontends.grpc import calls, connections, nghttp2
from agent.frontends.grpc.server import GrpcServer
from agent.frontends.offload import Offload
from agent.frontends.routes import LatePart, RpcConverting, RpcReply, RpcStream
from agent.serving.plane import DataPlane

MAX_REQUEST = 3 << 20


def framed(message, compressed=False):
    return struct.pack(">BI", compressed, len(message)) + message


async def echo(gateway, request):
    return RpcReply([request.data], 7, ["an-id"])


async def late(gateway, request):
    """Gives back a message, all of it in parts that are written late."""

    def part(data):
        return LatePart(len(data), lambda: asyncio.sleep(0, data))

    views = request.pieces.drain() if request.pieces else [request.data]
    return RpcReply.of_parts([part(bytes(view)) for view in views], 7, [])


async def name(gateway, request):
    return RpcReply([], 7, str(request.data, "utf-8").split(","))


async def fail(gateway, request):
    raise InvalidInput(str(request.data, "utf-8", "replace"))


def failure_in_stream(request, message):
    return RpcReply([request[:4], message.encode()])


IN_PIECES = {
    "late": RpcConverting(late, lambda start, size: True),
    "late-stream": RpcConverting(RpcStream(late, failure_in_stream), lambda start, size: True),
}


class Server:
    """Its service is called `s`."""

    def __init__(self, loop):
        self.loop = loop
        self.gateway = Gateway(DataPlane(), Offload(None), (), MAX_REQUEST)
        self.answered = 0
        self.begun, self.cancelled = threading.Event(), threading.Event()
        self._released = asyncio.Event()
        methods = {"echo": echo, "name": name, "fail": fail}
        methods |= {"wait": self._wait, "zeros": self._zeros, "timeout": self._timeout}
        methods |= {f"{key}-stream": RpcStream(method, failure_in_stream) for key, method in methods.items()}
        methods |= IN_PIECES
        self.server = GrpcServer(self.gateway, lambda _: {"s": methods})
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        self._thread = threading.Thread(target=loop.run_forever, daemon=True)
        self._thread.start()
        self.run(self.server.start(listener)).result(60)

    @property
    def held(self):
        """The bytes that requests have of the budget."""
        return self.gateway._budget.held

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def release(self):
        self.loop.call_soon_threadsafe(self._released.set)

    def close(self):
        self.run(self.server.stop(0)).result(60)
        self.run(asyncio.sleep(0.01)).result(60)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    async def _wait(self, gateway, request):
        self.begun.set()
        try:
            await self._released.wait()
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return RpcReply([request.data])

    async def _zeros(self, gateway, request):
        self.answered += 1
        return RpcReply([bytes(int(request.data))])

    async def _timeout(self, gateway, request):
        return RpcReply([str(request.timeout).encode()])


@dataclass
class Response:
    # With the trailers.
    headers: dict = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    has_ended: bool = False
    reset: int | None = None

    @property
    def status(self):
        return int(self.headers["grpc-status"])

    @property
    def message(self):
        return unquote(self.headers["grpc-message"])


def _open(client, method, headers=None):
    stream = client.get_next_available_stream_id()
    usual = {":method": "POST", ":scheme": "http", ":authority": "here", ":path": f"/s/{method}"}
    client.send_headers(stream, list((usual | {"content-type": "application/grpc"} | (headers or {})).items()))
    return stream


class Peer:
    def __init__(self, address):
        self.socket = socket.create_connection(address, timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = h2.config.H2Configuration(header_encoding="utf-8", validate_outbound_headers=False)
        self.h2 = h2.connection.H2Connection(config)
        self.responses = defaultdict(Response)
        self.events = []
        self.has_hung_up = False
        self.opens_windows = True
        self.h2.initiate_connection()
        self.until(lambda: self.saw(h2.events.SettingsAcknowledged) and self.saw(h2.events.WindowUpdated))

    def saw(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def flush(self):
        if data := self.h2.data_to_send():
            self.socket.sendall(data)

    def until(self, condition):
        while not condition():
            assert not self.has_hung_up
            self.flush()
            try:
                data = self.socket.recv(1 << 20)
            except ConnectionResetError:
                data = b""
            self.has_hung_up = not data
            for event in self.h2.receive_data(data):
                self._note(event)

    def round_trip(self):
        """The server has then read all that was sent before."""
        before = len(self.saw(h2.events.PingAckReceived))
        self.h2.ping(bytes(8))
        self.until(lambda: len(self.saw(h2.events.PingAckReceived)) > before)

    def open(self, method, headers=None):
        return _open(self.h2, method, headers)

    def send(self, stream, data, end=False):
        while data:
            self.until(lambda: self.h2.local_flow_control_window(stream))
            size = min(self.h2.local_flow_control_window(stream), self.h2.max_outbound_frame_size)
            self.h2.send_data(stream, data[:size])
            data = data[size:]
        if end:
            self.h2.end_stream(stream)
        self.flush()

    def response(self, stream):
        response = self.responses[stream]
        self.until(lambda: response.has_ended or response.reset is not None)
        return response

    def call(self, method, body, headers=None):
        stream = self.open(method, headers)
        self.send(stream, body, end=True)
        return self.response(stream)

    def _note(self, event):
        self.events.append(event)
        match event:
            case h2.events.ResponseReceived() | h2.events.TrailersReceived():
                self.responses[event.stream_id].headers.update(event.headers)
            case h2.events.DataReceived():
                self.responses[event.stream_id].body += event.data
                if self.opens_windows:
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case h2.events.StreamEnded():
                self.responses[event.stream_id].has_ended = True
            case h2.events.StreamReset():
                self.responses[event.stream_id].reset = event.error_code


class _Transport(asyncio.Transport):
    def __init__(self):
        self.has_ended = self.is_closed = False

    def write(self, data):
        assert not (self.has_ended or self.is_closed)

    def write_eof(self):
        self.has_ended = True

    def abort(self):
        self.is_closed = True

    def is_closing(self):
        return self.is_closed

    def get_write_buffer_size(self):
        return 0

    def pause_reading(self):
        pass

    resume_reading = pause_reading


async def converse(data, size):
    """Send `data` in reads of `size` bytes. Whatever it is, nothing may fail on our side, or be left behind."""
    gateway = Gateway(DataPlane(), Offload(None), (), 1 << 16)
    methods = {"echo": echo, "fail": fail, "echo-stream": RpcStream(echo, failure_in_stream)} | IN_PIECES
    server = GrpcServer(gateway, lambda _: {"s": methods})
    sessions = len(nghttp2._sessions)
    connection, transport = server.new_connection(), _Transport()
    with mock.patch.object(connections, "log") as log, mock.patch.multiple(calls, LONG_MESSAGE=9, _KEPT_BYTES=9):
        connection.connection_made(transport)
        for at in range(0, len(data), size):
            piece = data[at : at + size]
            connection.get_buffer(-1)[: len(piece)] = piece
            connection.buffer_updated(len(piece))
            await asyncio.sleep(0)
        connection.go_away()
        for later in (0, 1, 100):
            connection.sweep(time.monotonic() + later)
            await asyncio.sleep(0)
        connection.connection_lost(None)
        await asyncio.sleep(0)
    assert not log.error.called, log.error.call_args
    assert (gateway._budget.held, gateway.errors["grpc", "failed"], len(nghttp2._sessions)) == (0, 0, sessions)
    assert asyncio.all_tasks() == {asyncio.current_task()}


def conversations():
    """What a sound client might send."""
    found = []
    for method, headers, body in (
        ("echo", {"grpc-timeout": "5S"}, framed(b"one")),
        ("echo", {"grpc-encoding": "gzip"}, framed(gzip.compress(b"one", mtime=0), compressed=True)),
        ("echo-stream", {}, framed(b"one") + framed(b"") + framed(b"three")),
        ("late", {}, framed(bytes(20))),
        ("late-stream", {}, framed(bytes(20)) + framed(b"two")),
        ("fail", {}, framed(b"one")),
        ("none", {}, framed(b"one")),
    ):
        client = h2.connection.H2Connection()
        client.initiate_connection()
        client.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 6})
        first, second = _open(client, method, headers), _open(client, method, headers)
        client.send_data(first, body, end_stream=True)
        client.send_data(second, body, pad_length=2)
        client.increment_flow_control_window(100, first)
        client.ping(bytes(8))
        client.reset_stream(second)
        found.append(client.data_to_send())
    return found
