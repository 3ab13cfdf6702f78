"""Calls the daemon on this device. Needs only numpy and msgspec; docs/client.md is its manual."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from agent.errors import (
    Busy,
    DeadlineExceeded,
    FieldmodelError,
    InvalidInput,
    ModelFailure,
    NotFound,
    PermissionDenied,
    ProtocolError,
    TooLarge,
    Unavailable,
)
from agent.settings.paths import default_socket, socket_address
from agent.wire.frames import Decoder, Frame, Reply, Request, Tensors, encode
from model_contracts.errors import ContractError
from model_contracts.tensors import Buffer, Tensor

if TYPE_CHECKING:
    from model_contracts.tensors import Array

__all__ = [
    "Busy", "Client", "DeadlineExceeded", "FieldmodelError", "InvalidInput", "ModelFailure", "NotFound",
    "PermissionDenied", "Prediction", "ProtocolError", "TooLarge", "Unavailable",
]  # fmt: skip

# How long a daemon that has answered before may be away, as for a restart, before calls stop waiting for it.
_RESTART_SECONDS = 10.0
_RETRY_SECONDS = 0.05
_LONGEST_WAIT = 7 * 24 * 3600.0


@dataclass(frozen=True)
class Prediction:
    outputs: dict[str, Array]
    version: int
    model: str


class Client:
    """Thread-safe: each call in flight has a connection of its own."""

    def __init__(self, socket_path: str | os.PathLike[str] | None = None, *, timeout: float = 60.0) -> None:
        self._path = os.fspath(socket_path or os.environ.get("FIELDMODEL_SOCKET") or default_socket())
        self._timeout = timeout
        self._idle: list[socket.socket] = []
        self._pid = os.getpid()
        self._closed = False
        # How long to wait for a daemon that is not there.
        self._patience = 0.0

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
        named = inputs if isinstance(inputs, Mapping) else {"": inputs}
        tensors = {str(name): _to_tensor(name, value) for name, value in named.items()}
        if not isinstance(model, str) or not (version is None or str(version).isdecimal()):
            raise InvalidInput("Give the model's name as text, and its version, if any, as a number.")
        request = Request("predict", model, None if version is None else int(version), signature)
        reply, outputs = self._call(request, timeout, tensors)
        assert reply.version is not None
        return Prediction({name: t.to_array().copy() for name, t in outputs.items()}, reply.version, reply.model)

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """The same dict as `fieldmodel status --json`."""
        return dict(self._call(Request("status"), timeout).header.result)

    def describe(self, model: str, *, timeout: float | None = None) -> dict[str, Any]:
        """The live version's `version`, `signatures` and `labels`."""
        return dict(self._call(Request("describe", model), timeout).header.result)

    def close(self) -> None:
        self._closed = True
        self._drop_idle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def _call(
        self, request: Request, timeout: float | None, tensors: Tensors | None = None, *, repeatable: bool = True
    ) -> Frame[Reply]:
        seconds = self._timeout if timeout is None else timeout
        if not seconds > 0:
            raise InvalidInput("The timeout must be a positive number of seconds.")
        request.timeout = seconds = min(float(seconds), _LONGEST_WAIT)
        parts, deadline = encode(request, tensors), time.monotonic() + seconds
        away_since = None
        while True:
            try:
                frame = self._exchange(parts, deadline)
            except TimeoutError:
                raise DeadlineExceeded(f"No answer from {self._path} within {seconds:g} s.") from None
            except PermissionError:
                raise PermissionDenied(f"This user may not open {self._path}. Join the group that owns it.") from None
            except OSError as error:
                now = time.monotonic()
                away_since = away_since or now
                # A full backlog means that the daemon is there.
                patience = _RESTART_SECONDS if isinstance(error, BlockingIOError) else self._patience * repeatable
                if now + _RETRY_SECONDS >= min(away_since + patience, deadline):
                    raise Unavailable(
                        f"No daemon answers at {self._path} ({error.strerror or error}). "
                        "Start one with `fieldmodel run`, or name its socket."
                    ) from None
                time.sleep(0 if now == away_since else _RETRY_SECONDS)
            else:
                frame.header.raise_error()
                return frame

    def _exchange(self, parts: list[Buffer], deadline: float) -> Frame[Reply]:
        connection = self._take(deadline)
        try:
            # The daemon hangs up on a frame that is too large, but first says why.
            with suppress(BrokenPipeError, ConnectionResetError):
                for part in parts:
                    connection.settimeout(_left(deadline))
                    connection.sendall(part)
            frame = _receive(connection, deadline)
        except BaseException:
            connection.close()
            raise
        if self._closed or frame.header.error:
            connection.close()
        else:
            self._idle.append(connection)
        return frame

    def _take(self, deadline: float) -> socket.socket:
        if self._pid != os.getpid():
            # After a fork the parent still uses these, and would get our answers.
            self._drop_idle()
            self._pid = os.getpid()
        with suppress(IndexError):
            return self._idle.pop()
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(_left(deadline))
            with socket_address(self._path) as address:
                connection.connect(address)
        except BaseException:
            connection.close()
            raise
        self._patience = _RESTART_SECONDS
        return connection

    def _drop_idle(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()


def _receive(connection: socket.socket, deadline: float) -> Frame[Reply]:
    decoder = Decoder(Reply)
    while True:
        connection.settimeout(_left(deadline))
        if not (data := connection.recv(1 << 16)):
            raise ConnectionResetError("it closed the connection")
        for frame in decoder.feed(data):
            return frame


def _left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _to_tensor(name: object, value: Any) -> Tensor:
    import numpy as np

    if isinstance(value, os.PathLike) or (isinstance(value, list) and value and isinstance(value[0], os.PathLike)):
        raise InvalidInput("Send a file's bytes, not its path: path.read_bytes().")
    if isinstance(value, bytes | bytearray | memoryview):
        value = [bytes(value)]
    try:
        if not isinstance(value, list | tuple):
            return Tensor.from_array(np.asarray(value))
        first = value
        while isinstance(first, list | tuple) and first:
            first = first[0]
        if isinstance(first, bytes | bytearray | memoryview):
            # numpy's own bytes type would drop trailing zeros, and it would take a bytearray for a row of numbers.
            flat = isinstance(value[0], bytes | bytearray | memoryview)
            return Tensor.from_array(np.fromiter(value, object) if flat else np.array(value, object))
        array = np.asarray(value)
        return Tensor.from_array(
            array.astype(np.float32) if isinstance(first, int | float) and array.dtype == float else array
        )
    except (ContractError, ValueError) as error:
        raise InvalidInput(f"{f'Input {name!r}' if name else 'The input'} cannot be sent. {error}") from None
