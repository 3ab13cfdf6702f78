"""Sends a response: a short one in one write, and a long one as fast as the caller reads it."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from functools import lru_cache

from agent.frontends.http.connections import HttpConnection
from agent.frontends.routes import ID_HEADER, VERSION_HEADER, HttpResponse
from model_contracts.tensors import Buffer

_PIECE = 1 << 18
_REASONS = {
    200: b"OK", 400: b"Bad Request", 403: b"Forbidden", 404: b"Not Found", 413: b"Request Entity Too Large",
    429: b"Too Many Requests", 500: b"Internal Server Error", 503: b"Service Unavailable", 504: b"Gateway Timeout",
}  # fmt: skip
_VERSION = VERSION_HEADER.encode() + b": %d\r\n"
_ID = ID_HEADER.encode() + b": %b\r\n"


async def send(
    connection: HttpConnection, response: HttpResponse, version: bytes, keep_alive: bool, with_body: bool = True
) -> bool:
    """Returns whether the connection can take another request."""
    parts = response.parts
    size: int | None = 0
    for part in parts:
        size = size + len(part) if size is not None and isinstance(part, Buffer) else None
    is_chunked = size is None and version == b"1.1"
    status = response.status
    head = [
        b"HTTP/%b %d %b\r\nContent-Type: %b\r\n" % (version, status, _REASONS[status], response.content_type),
        _date_line(time.time() // 1),
        response.headers,
    ]
    if response.version is not None:
        head.append(_VERSION % response.version)
    if response.prediction_id:
        head.append(_ID % response.prediction_id.encode())
    if size is not None:
        head.append(b"Content-Length: %d\r\n" % size)
    elif is_chunked:
        head.append(b"Transfer-Encoding: chunked\r\n")
    else:
        # Only hanging up can tell an HTTP/1.0 caller where it ends.
        keep_alive = False
    if not keep_alive:
        head.append(b"Connection: close\r\n")
    elif version == b"1.0":
        head.append(b"Connection: keep-alive\r\n")
    head.append(b"\r\n")

    if not with_body:
        connection.write(b"".join(head))
    elif size is not None and size <= _PIECE:
        connection.write(b"".join([*head, *parts]))  # type: ignore[list-item]
    else:
        connection.write(b"".join(head))
        await _stream(connection, parts, is_chunked)
    if connection.is_full:
        await connection.drain()
    return keep_alive


@lru_cache(1)
def _date_line(second: float) -> bytes:
    """In English, since we set no locale."""
    return time.strftime("Date: %a, %d %b %Y %H:%M:%S GMT\r\n", time.gmtime(second)).encode()


async def _stream(connection: HttpConnection, parts: Sequence[Buffer | AsyncIterator[bytes]], is_chunked: bool) -> None:
    async for part in _printed(parts):
        for at in range(0, len(part), _PIECE):
            piece = memoryview(part)[at : at + _PIECE]
            connection.write(b"".join((b"%x\r\n" % len(piece), piece, b"\r\n")) if is_chunked else piece)
            await connection.drain()
            # A caller that reads as fast as we write must not keep the others out.
            await asyncio.sleep(0)
    if is_chunked:
        connection.write(b"0\r\n\r\n")


async def _printed(parts: Sequence[Buffer | AsyncIterator[bytes]]) -> AsyncIterator[Buffer]:
    for part in parts:
        if isinstance(part, Buffer):
            yield part
        else:
            async for text in part:
                yield text
