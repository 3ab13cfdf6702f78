"""Listening unix sockets, who is at the other end of a connection, and how much it has received."""

import asyncio
import functools
import os
import resource
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from agent.errors import FieldmodelError
from agent.host.linux import systemd
from agent.host.linux.transport import send_with_descriptors, socket_address
from agent.settings.address import Address

assert sys.platform == "linux"

Listener = socket.socket
Server = asyncio.Server
OPERATORS = "root and the daemon's own user"
# `tcpi_bytes_acked` in Linux's `struct tcp_info`.
_BYTES_ACKED = struct.Struct("120xQ")


@functools.cache
def inherited() -> dict[Address, socket.socket]:
    """What the service manager listens at on our behalf. It queues callers there while we restart."""
    found = {}
    for descriptor in systemd.passed_descriptors():
        with suppress(OSError):
            passed = socket.socket(fileno=descriptor)
            passed.set_inheritable(False)
            if passed.type != socket.SOCK_STREAM or not passed.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                raise FieldmodelError("The socket unit must use ListenStream= and Accept=no.")
            if isinstance(name := passed.getsockname(), str | tuple):
                found[Address(path=Path(name).resolve()) if isinstance(name, str) else Address(*name[:2])] = passed
    return found


def inherited_at(address: Address) -> socket.socket | None:
    return inherited().get(Address(path=address.path.resolve()) if address.path else address)


def remove(path: Path) -> None:
    """Unlink a socket, unless it is the service manager's."""
    if not inherited_at(Address(path=path)):
        path.unlink(missing_ok=True)


def listen(path: Path) -> socket.socket:
    """Listen at `path`, for its owner and group, in place of a socket that a dead daemon left."""
    if passed := inherited_at(Address(path=path)):
        return passed
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with socket_address(str(path)) as address:
            _clear(path, address)
            listener.bind(address)
        path.chmod(0o660)
        listener.listen(1024)
    except OSError as error:
        listener.close()
        raise FieldmodelError(f"Cannot listen at {path}: {error.strerror or error}. Choose another path.") from None
    return listener


def _clear(path: Path, address: str) -> None:
    if not path.exists():
        return
    if not path.is_socket():
        raise FieldmodelError(f"{path} exists and is not a socket. Move it, or choose another path.")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(address)
        except ConnectionRefusedError:
            path.unlink()
        else:
            raise FieldmodelError(f"Another daemon is listening at {path}. Stop it, or choose another path.")


async def serve(listener: socket.socket, factory: Callable[[], asyncio.BaseProtocol]) -> asyncio.Server:
    loop = asyncio.get_running_loop()
    if listener.family != socket.AF_UNIX:
        return await loop.create_server(factory, sock=listener, backlog=1024)
    # From Python 3.13, closing would otherwise unlink a socket that may be the service manager's.
    keep: dict[str, Any] = {"cleanup_socket": False} if sys.version_info >= (3, 13) else {}
    return await loop.create_unix_server(factory, sock=listener, backlog=1024, **keep)


async def attach_protocol(channel: socket.socket, protocol: asyncio.Protocol) -> asyncio.WriteTransport:
    transport, _ = await asyncio.get_running_loop().create_unix_connection(lambda: protocol, sock=channel)
    return transport


def send_lane(transport: asyncio.Transport, end: socket.socket, reply: bytes | bytearray | memoryview) -> int:
    """Start the reply that grants a lane. Returns how many of its bytes were sent, and raises OSError."""
    if transport.is_closing() or transport.get_write_buffer_size():
        return 0
    with socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno())) as own:
        return send_with_descriptors(own, reply, [end.fileno()])


def is_operator(connection: socket.socket) -> bool:
    """Whether the peer is root or our own user."""
    _, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return uid in (0, os.geteuid())


class SentMeter:
    """Counts the bytes that servers have acknowledged, on all of this process's TCP connections to one port."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._seen: dict[str, int] = {}

    def newly_received(self) -> int:
        """Since the last call."""
        before = self._seen
        self._seen = {}
        for link in Path("/proc/self/fd").iterdir():
            # Another thread may close it at any moment.
            with suppress(OSError):
                name = str(link.readlink())
                if name.startswith("socket:"):
                    self._seen[name] = self._acknowledged(int(link.name))
        return sum(max(count - before.get(name, 0), 0) for name, count in self._seen.items())

    def _acknowledged(self, descriptor: int) -> int:
        with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_ACKED.size)
            return int(_BYTES_ACKED.unpack(info)[0]) if connection.getpeername()[1] == self._port else 0


def allow_descriptors(wanted: int) -> int:
    """Raise the limit on open files toward `wanted`, and return what it is."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard >= 0 else wanted, hard))
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return wanted if soft < 0 else soft
