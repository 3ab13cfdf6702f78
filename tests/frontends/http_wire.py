"""The HTTP server with routes that need no model, and a connection to it that needs no socket."""

import asyncio
import re

from agent.errors import InvalidInput
from agent.frontends.gateway import Gateway
from agent.frontends.http.server import HttpServer
from agent.frontends.offload import Offload
from agent.frontends.routes import HttpResponse, HttpRoute
from agent.serving.plane import DataPlane

LIMIT = 8 << 20


async def _echo(gateway, request):
    await request.body.peek(2)
    return HttpResponse([await request.body.read()])


async def _in_pieces(gateway, request):
    return HttpResponse([b"".join([piece async for piece in request.body.pieces()])])


async def _name(gateway, request):
    return HttpResponse([f"{request.path['name']}?{request.query}".encode()])


async def _printed(gateway, request):
    async def text():
        for piece in (b"one", b"", b"two"):
            yield piece
        if request.query:
            raise InvalidInput("It failed late.")

    return HttpResponse([b"<", text(), b">"])


def toy_server(*more):
    routes = [
        HttpRoute("POST", "/echo", _echo),
        HttpRoute("POST", "/pieces", _in_pieces),
        HttpRoute("GET", "/name/(?P<name>.*)", _name),
        HttpRoute("GET", "/printed", _printed),
        *more,
    ]
    return HttpServer(Gateway(DataPlane(), Offload(None), (), LIMIT), routes, None)


class _Transport(asyncio.Transport):
    def __init__(self):
        self.sent = bytearray()
        self.write = self.sent.extend
        self.is_paused = self.has_ended = self.is_closed = False

    def pause_reading(self):
        self.is_paused = True

    def resume_reading(self):
        self.is_paused = False

    def can_write_eof(self):
        return True

    def write_eof(self):
        self.has_ended = True

    def close(self):
        self.has_ended = self.is_closed = True

    abort = close

    def is_closing(self):
        return self.is_closed


async def converse(data, size):
    """Send `data` in reads of `size` bytes. Returns the responses, and whether the server then hung up."""
    server = toy_server()
    connection, transport = server.new_connection(), _Transport()
    connection.connection_made(transport)
    at = 0
    while True:
        while not (transport.is_closed or connection._arrival):
            await asyncio.sleep(0)
        if at == len(data) or transport.has_ended:
            break
        assert not transport.is_paused
        buffer = connection.get_buffer(-1)
        piece = data[at : at + min(size, len(buffer))]
        buffer[: len(piece)] = piece
        connection.buffer_updated(len(piece))
        at += len(piece)
    connection.connection_lost(None)
    await server._connections.stop(0)
    await asyncio.sleep(0)
    assert (server._gateway._budget.held, server._gateway.errors["http", "failed"]) == (0, 0)
    return bytes(transport.sent), transport.has_ended


def responses(sent):
    """Of each, the body if its status is 200, and otherwise the status. One to HEAD must be the last."""
    found = []
    while sent:
        head, _, sent = sent.partition(b"\r\n\r\n")
        status = int(re.match(rb"HTTP/1\.[01] (\d{3}) ", head)[1])
        stated = re.search(rb"Content-Length: (\d+)", head)
        size = int(stated[1]) if stated else 0 if status == 100 else len(sent)
        found.append(sent[:size] if status == 200 else status)
        sent = sent[size:]
    return found


def get(path="/name/a", more="", version="1.1"):
    return f"GET {path} HTTP/{version}\r\nHost: localhost\r\n{more}\r\n".encode()


def post(path, body, more="", length=None):
    length = len(body) if length is None else length
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n{more}\r\n".encode() + body


def chunked(path, chunks, more=""):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n{more}\r\n".encode() + chunks
