"""The client for asyncio."""

import asyncio
import os
import socket
from contextlib import suppress
from typing import Any, Self

from agent.client._pool import READ_SIZE, Call, Pool
from agent.client._values import Prediction, to_prediction, to_request
from agent.wire.frames import Decoder, Frame, Reply, Request, Tensors


class AsyncClient:
    """The twin of `Client`. Any number of tasks can share one."""

    def __init__(self, socket_path: str | os.PathLike[str] | None = None, *, timeout: float = 60.0) -> None:
        self._pool = Pool(socket_path, timeout)

    async def predict(
        self,
        model: str,
        inputs: Any,
        *,
        version: int | None = None,
        signature: str | None = None,
        timeout: float | None = None,
    ) -> Prediction:
        request, tensors = to_request(model, inputs, version, signature)
        return to_prediction(await self._call(request, timeout, tensors))

    async def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        return dict((await self._call(Request("status"), timeout)).header.result)

    async def describe(self, model: str, *, timeout: float | None = None) -> dict[str, Any]:
        return dict((await self._call(Request("describe", model), timeout)).header.result)

    async def close(self) -> None:
        self._pool.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, request: Request, timeout: float | None, tensors: Tensors | None = None) -> Frame[Reply]:
        call = Call(self._pool, request, tensors, timeout)
        while True:
            try:
                connection, frame = self._pool.take(), None
                try:
                    async with asyncio.timeout(call.left()):
                        frame = await _exchange(connection, call)
                finally:
                    self._pool.give_back(connection, frame.header if frame else None)
            except OSError as error:
                await asyncio.sleep(call.pause_after(error))
            else:
                frame.header.raise_error()
                return frame


async def _exchange(connection: socket.socket, call: Call) -> Frame[Reply]:
    loop, decoder = asyncio.get_running_loop(), Decoder(Reply)
    with suppress(BrokenPipeError, ConnectionResetError):
        for part in call.parts:
            await loop.sock_sendall(connection, part)
    while data := await loop.sock_recv(connection, READ_SIZE):
        for frame in decoder.feed(data):
            return frame
    raise ConnectionResetError("it closed the connection")
