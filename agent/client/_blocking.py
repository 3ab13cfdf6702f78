"""The client for threads."""

import os
import socket
import time
from contextlib import suppress
from typing import Any, Self

from agent.client._pool import READ_SIZE, Call, Pool
from agent.client._values import Prediction, to_prediction, to_request
from agent.wire.frames import Decoder, Frame, Reply, Request, Tensors


class Client:
    """Thread-safe."""

    def __init__(self, socket_path: str | os.PathLike[str] | None = None, *, timeout: float = 60.0) -> None:
        self._pool = Pool(socket_path, timeout)

    def predict(
        self,
        model: str,
        inputs: Any,
        *,
        version: int | None = None,
        signature: str | None = None,
        timeout: float | None = None,
    ) -> Prediction:
        """`inputs` is an array, a list of encoded images, or a dict of those by input name."""
        request, tensors = to_request(model, inputs, version, signature)
        return to_prediction(self._call(request, timeout, tensors))

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """The same dict as `fieldmodel status --json`."""
        return dict(self._call(Request("status"), timeout).header.result)

    def describe(self, model: str, *, timeout: float | None = None) -> dict[str, Any]:
        """The live version's `version`, `signatures` and `labels`."""
        return dict(self._call(Request("describe", model), timeout).header.result)

    def close(self) -> None:
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(
        self, request: Request, timeout: float | None, tensors: Tensors | None = None, *, repeatable: bool = True
    ) -> Frame[Reply]:
        call = Call(self._pool, request, tensors, timeout, repeatable=repeatable)
        while True:
            try:
                connection, frame = self._pool.take(), None
                try:
                    frame = _exchange(connection, call)
                finally:
                    self._pool.give_back(connection, frame.header if frame else None)
            except OSError as error:
                time.sleep(call.pause_after(error))
            else:
                frame.header.raise_error()
                return frame


def _exchange(connection: socket.socket, call: Call) -> Frame[Reply]:
    # The daemon hangs up on a frame that is too large, but first says why.
    with suppress(BrokenPipeError, ConnectionResetError):
        for part in call.parts:
            connection.settimeout(call.left())
            connection.sendall(part)
    decoder = Decoder(Reply)
    while True:
        connection.settimeout(call.left())
        if not (data := connection.recv(READ_SIZE)):
            raise ConnectionResetError("it closed the connection")
        for frame in decoder.feed(data):
            return frame
