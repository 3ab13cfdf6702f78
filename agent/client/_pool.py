"""What both clients share: connections to reuse, deadlines, and when to try again."""

import os
import socket
import time
from contextlib import suppress

from agent.errors import DeadlineExceeded, InvalidInput, PermissionDenied, Unavailable
from agent.settings.paths import default_socket, socket_address
from agent.wire.frames import Reply, Request, Tensors, encode

# How long a daemon that has answered before may be away, as for a restart, before calls stop waiting for it.
_RESTART_SECONDS = 10.0
_RETRY_SECONDS = 0.05
_LONGEST_WAIT = 7 * 24 * 3600.0
READ_SIZE = 1 << 16


class Pool:
    """Each call in flight has a connection of its own."""

    def __init__(self, socket_path: str | os.PathLike[str] | None, timeout: float) -> None:
        self.path = os.fspath(socket_path or os.environ.get("FIELDMODEL_SOCKET") or default_socket())
        self.timeout = timeout
        # How long to wait for a daemon that is not there.
        self.patience = 0.0
        self._idle: list[socket.socket] = []
        self._pid = os.getpid()
        self._closed = False

    def take(self) -> socket.socket:
        """Never blocks: a unix socket connects or fails at once."""
        if self._pid != os.getpid():
            # After a fork the parent still uses these, and would get our answers.
            self.drop_idle()
            self._pid = os.getpid()
        with suppress(IndexError):
            return self._idle.pop()
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.setblocking(False)
            with socket_address(self.path) as address:
                connection.connect(address)
        except BaseException:
            connection.close()
            raise
        self.patience = _RESTART_SECONDS
        return connection

    def give_back(self, connection: socket.socket, reply: Reply | None) -> None:
        # With no reply, one may still come, and the next call would take it for its own.
        if reply is None or reply.error or self._closed:
            connection.close()
        else:
            self._idle.append(connection)

    def drop_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def close(self) -> None:
        self._closed = True
        self.drop_idle()


class Call:
    """One request, through as many tries as it takes."""

    def __init__(
        self, pool: Pool, request: Request, tensors: Tensors | None, timeout: float | None, *, repeatable: bool = True
    ) -> None:
        seconds = pool.timeout if timeout is None else timeout
        if not seconds > 0:
            raise InvalidInput("The timeout must be a positive number of seconds.")
        request.timeout = self._seconds = min(float(seconds), _LONGEST_WAIT)
        self.parts = encode(request, tensors)
        self._pool, self._repeatable = pool, repeatable
        self._deadline = time.monotonic() + self._seconds
        self._away_since: float | None = None

    def left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def pause_after(self, error: OSError) -> float:
        """The seconds to wait before the next try. Raises if there is to be none."""
        pool, now = self._pool, time.monotonic()
        if isinstance(error, TimeoutError):
            raise DeadlineExceeded(f"No answer from {pool.path} within {self._seconds:g} s.") from None
        if isinstance(error, PermissionError):
            raise PermissionDenied(f"This user may not open {pool.path}. Join the group that owns it.") from None
        pool.drop_idle()
        self._away_since = self._away_since or now
        # A full backlog means that the daemon is there.
        patience = _RESTART_SECONDS if isinstance(error, BlockingIOError) else pool.patience * self._repeatable
        if now + _RETRY_SECONDS >= min(self._away_since + patience, self._deadline):
            raise Unavailable(
                f"No daemon answers at {pool.path} ({error.strerror or error}). "
                "Start one with `fieldmodel run`, or name its socket."
            ) from None
        return 0 if now == self._away_since else _RETRY_SECONDS
