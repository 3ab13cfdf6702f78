"""What both clients share: connections to reuse, deadlines, and when to try again."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from agent.errors import DeadlineExceeded, InvalidInput, PermissionDenied, Unavailable
from agent.host import transport
from agent.ipc.frames import Reply, Request, Tensors, encode
from agent.settings.paths import default_socket, how_to_start
from model_contracts.tensors import Buffer

_RESTART_SECONDS = transport.RESTART_SECONDS
_RETRY_SECONDS = 0.05
# A try that lasted this long had reached the daemon, so its failure begins a new absence.
_REACHED_SECONDS = 1.0
_LONGEST_WAIT = 7 * 24 * 3600.0
# Connections that a burst of calls opened beyond this are closed after it.
_MAX_IDLE = 32
READ_SIZE = 1 << 16


class ConnectionPool:
    """Each call in flight has a connection of its own."""

    def __init__(self, socket_path: str | os.PathLike[str] | None, timeout: float) -> None:
        self.path = os.fspath(socket_path or os.environ.get("FIELDMODEL_SOCKET") or default_socket())
        self.timeout = timeout
        # How long to wait for a daemon that is not there.
        self.restart_wait = 0.0
        self._idle: list[transport.Connection] = []
        self._pid = os.getpid()
        self._closed = False

    def take(self) -> transport.Connection:
        """Never blocks."""
        if self._pid != os.getpid():
            # After a fork the parent still uses these, and would get our answers.
            self.drop_idle()
            self._pid = os.getpid()
        with suppress(IndexError):
            return self._idle.pop()
        connection = transport.connect(self.path)
        self.restart_wait = _RESTART_SECONDS
        return connection

    def give_back(self, connection: transport.Connection, reply: Reply | None, call: "Call") -> None:
        # With no reply, one may still come, and the next call would take it for its own.
        if reply is None or reply.error or (self._closed and not call.keeps_connection):
            connection.close()
        elif call.keeps_connection:
            call.connection = connection
        elif len(self._idle) < _MAX_IDLE:
            self._idle.append(connection)
        else:
            connection.close()

    def drop_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def close(self) -> None:
        self._closed = True
        self.drop_idle()


class Call:
    """One request, through as many tries as it takes."""

    # Whether it may be sent again to a daemon that has restarted.
    is_repeatable = True
    # For a lease, which lasts as long as its connection.
    keeps_connection = False
    # Set once there is a reply, if `keeps_connection`.
    connection: transport.Connection | None = None
    _away_since: float | None = None
    _failed_at = 0.0

    def __init__(self, pool: ConnectionPool, message: tuple[Request, Tensors] | None, timeout: float | None) -> None:
        seconds = pool.timeout if timeout is None else timeout
        if not seconds > 0:
            raise InvalidInput("The timeout must be a positive number of seconds.")
        self._message = message
        # Descriptors that came with the reply.
        self.passed: list[int] = []
        self._pool = pool
        self._seconds = float(seconds) if seconds < _LONGEST_WAIT else _LONGEST_WAIT
        self.began = time.monotonic()
        self._deadline = self.began + self._seconds

    def message(self) -> tuple[Request, Tensors]:
        assert self._message is not None
        return self._message

    def parts(self) -> list[Buffer]:
        request, tensors = self.message()
        request.timeout = self._seconds
        return encode(request, tensors)

    @contextmanager
    def side_call(self, request: Request) -> Iterator["Call"]:
        """Another request, under the same deadline."""
        other = Call(self._pool, (request, {}), self._seconds)
        other._deadline = self._deadline
        try:
            yield other
        finally:
            for descriptor in other.passed:
                transport.close(descriptor)

    def remaining(self) -> float:
        seconds = self._deadline - time.monotonic()
        return seconds if seconds > 0 else 0

    def remaining_or_raise(self) -> float:
        """For a socket's timeout, where 0 would mean not to block."""
        seconds = self.remaining()
        if not seconds:
            raise TimeoutError
        return seconds

    def deadline_error(self) -> DeadlineExceeded:
        return DeadlineExceeded(f"No answer from {self._pool.path} within {self._seconds:g} s.")

    def pause_after(self, error: OSError) -> float:
        """The seconds to wait before the next try. Raises if there is to be none."""
        pool = self._pool
        now = time.monotonic()
        if isinstance(error, TimeoutError):
            raise self.deadline_error() from None
        if isinstance(error, PermissionError):
            raise PermissionDenied(f"This user may not open {pool.path}. {transport.HOW_TO_GET_ACCESS}") from None
        pool.drop_idle()
        if self._away_since is None or now - self._failed_at > _REACHED_SECONDS:
            self._away_since = now
        self._failed_at = now
        wait = pool.restart_wait if self.is_repeatable else 0
        if isinstance(error, BlockingIOError):
            # A full backlog means that the daemon is there.
            wait = _RESTART_SECONDS
        pause = 0 if now == self._away_since else _RETRY_SECONDS
        if now + pause >= min(self._away_since + wait, self._deadline):
            raise Unavailable(
                f"No daemon answers at {pool.path} ({error.strerror or error}). "
                f"Start one with `{how_to_start(pool.path)}`, or name its socket."
            ) from None
        return pause
