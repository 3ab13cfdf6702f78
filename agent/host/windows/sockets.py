"""Listening pipes and ports, and who is calling. `agent.host.sockets` says what they promise.

asyncio's own pipe server takes no access list and lets remote callers in, so we make the instances and lend them to the
proactor. Its TCP server stops listening for good when one caller hangs up before it is accepted, so we accept too.
"""

import asyncio
import ctypes
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_void_p
from ctypes.wintypes import DWORD
from pathlib import Path
from typing import Any

from agent.errors import FieldmodelError
from agent.host.windows import api, peers, pipes
from agent.host.windows.pipes import Pipe
from agent.host.windows.transport import named_pair, pipe_name
from agent.settings.address import Address

assert sys.platform == "win32"

OPERATORS = "administrators and the daemon's own account"

# A pipe has no backlog: a caller who finds no free instance must try again.
_FREE_INSTANCES = 32
_BACKLOG = 1024
_TRY_AGAIN_SECONDS = 0.1
_SEGMENT_BYTES = 1460
# `dwOutSegs`, among the 15 numbers of MIB_TCPSTATS.
_SEGMENTS_SENT = 10

_tcp_statistics = api.declare(ctypes.WinDLL("iphlpapi"), "GetTcpStatisticsEx", DWORD, c_void_p, DWORD)

_Factory = Callable[[], asyncio.BaseProtocol]


class PipeListener:
    """A pipe's name, and its free instances."""

    def __init__(self, path: Path) -> None:
        self._name = pipe_name(str(path))
        self._sddl = peers.for_callers()
        # The pipe itself cannot be required to be new: a dead daemon's lasts while any client holds a connection to it.
        try:
            self._lock = named_pair(f"{self._name}.lock")
        except OSError as error:
            if isinstance(error, PermissionError) or error.winerror == pipes.ERROR_BUSY:
                raise FieldmodelError(
                    f"Another daemon is listening at {path}. Stop it, or choose another path."
                ) from None
            raise
        self.free: set[Pipe] = set()
        self._first: Pipe | None = self._new_instance()

    def take_instance(self) -> Pipe:
        """The first may have a caller already."""
        first, self._first = self._first, None
        return first or self._new_instance()

    def close(self) -> None:
        for pipe in (*self.free, *self._lock):
            pipe.close()

    def _new_instance(self) -> Pipe:
        instance = pipes.create(self._name, self._sddl, only=False)
        # Whoever made the first instance chose who may make more, and could share our callers.
        if not peers.is_trusted(peers.owner_of(instance.fileno())):
            instance.close()
            raise PermissionError("another user's program holds that name")
        self.free.add(instance)
        return instance


Listener = PipeListener | socket.socket


def inherited() -> dict[Address, socket.socket]:
    """The service manager listens at nothing on our behalf."""
    return {}


def inherited_at(address: Address) -> socket.socket | None:
    return None


def remove(path: Path) -> None:
    """A pipe leaves nothing behind."""


def allow_descriptors(wanted: int) -> int:
    """A process may have millions of handles."""
    return wanted


def listen(path: Path) -> PipeListener:
    try:
        return PipeListener(path)
    except OSError as error:
        reason = str(error.strerror or error).rstrip(".")
        raise FieldmodelError(f"Cannot listen at {path}: {reason}. Choose another path.") from None


class Server:
    def __init__(self, listener: Listener, factory: _Factory) -> None:
        self._listener = listener
        if isinstance(listener, PipeListener):
            loops = [_accept_pipes(listener, factory) for _ in range(_FREE_INSTANCES)]
        else:
            listener.setblocking(False)
            listener.listen(_BACKLOG)
            loops = [_accept_sockets(listener, factory)]
        self._tasks = [asyncio.create_task(each) for each in loops]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._listener.close()


async def serve(listener: Listener, factory: _Factory) -> Server:
    return Server(listener, factory)


async def _accept_pipes(listener: PipeListener, factory: _Factory) -> None:
    loop: Any = asyncio.get_running_loop()
    while True:
        try:
            instance = listener.take_instance()
        except OSError:
            await asyncio.sleep(_TRY_AGAIN_SECONDS)
            continue
        try:
            await loop._proactor.accept_pipe(instance)
        except OSError:
            # The caller has gone already.
            instance.close()
        else:
            _attach(instance, factory())
        listener.free.remove(instance)


class _AcceptedSocket(socket.socket):
    def shutdown(self, how: int) -> None:
        """It fails after a reset, and the proactor would then log a traceback and leave the socket open."""
        with suppress(OSError):
            super().shutdown(how)


async def _accept_sockets(listener: socket.socket, factory: _Factory) -> None:
    loop = asyncio.get_running_loop()
    while True:
        try:
            accepted, _ = await loop.sock_accept(listener)
            connection = _AcceptedSocket(accepted.family, accepted.type, socket.IPPROTO_TCP, accepted.detach())
            await loop.connect_accepted_socket(factory, connection)
        except OSError:
            # The caller has gone already, or the machine is short of memory.
            await asyncio.sleep(_TRY_AGAIN_SECONDS / 10)


def _attach(pipe: Pipe, protocol: asyncio.BaseProtocol, connected: asyncio.Future[None] | None = None) -> Any:
    loop: Any = asyncio.get_running_loop()
    return loop._make_duplex_pipe_transport(pipe, protocol, connected, extra={"socket": pipe})


async def attach_protocol(channel: Pipe, protocol: asyncio.Protocol) -> asyncio.WriteTransport:
    connected = asyncio.get_running_loop().create_future()
    transport: asyncio.WriteTransport = _attach(channel, protocol, connected)
    try:
        await connected
    except BaseException:
        transport.close()
        raise
    return transport


def send_lane(transport: asyncio.Transport, end: Pipe, reply: bytes | bytearray | memoryview) -> int:
    """The reply names the lane, so it goes out like any other."""
    return 0


def is_operator(connection: Pipe) -> bool:
    """Whether the peer is an administrator, with those rights switched on, or our own account."""
    with suppress(OSError), peers.token_of_caller(connection) as token:
        return api.user_of(token) == api.own_sid() or api.is_administrator(token)
    return False


class SentMeter:
    """An upper bound on the bytes that servers have taken: all of this machine's new TCP segments, as if full.

    Only administrators can have one connection's bytes counted.
    """

    def __init__(self, port: int) -> None:
        self._segments = _segments_sent()

    def newly_received(self) -> int:
        """Since the last call."""
        before = self._segments
        self._segments = _segments_sent()
        return (self._segments - before) % (1 << 32) * _SEGMENT_BYTES


def _segments_sent() -> int:
    total = 0
    for family in (socket.AF_INET, socket.AF_INET6):
        statistics = (DWORD * 15)()
        _tcp_statistics(statistics, family)
        total += statistics[_SEGMENTS_SENT]
    return total
