"""Unix sockets, passed descriptors and sealed memfds. `agent.host.transport` says what they promise."""

import fcntl
import mmap
import os
import select
import socket
import struct
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agent.errors import ProtocolError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

assert sys.platform == "linux"

Connection = socket.socket
close = os.close
RESTART_SECONDS = 10.0
LANES_TAKE_BUFFERS = True
HOW_TO_GET_ACCESS = "Join the group that owns it."
# Waits on many sockets at once. `selectors` would add several Python calls to every request.
Poller = select.epoll
READABLE = select.EPOLLIN
WRITABLE = select.EPOLLOUT

_LONGEST_ADDRESS = 107
_DESCRIPTOR = struct.Struct("i")
_ROOM_FOR_ONE = socket.CMSG_SPACE(_DESCRIPTOR.size)
# As plain numbers, since an enum's operators are Python calls.
_SENDING = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_RECEIVING = int(socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC)
_CUT_SHORT = int(socket.MSG_TRUNC | socket.MSG_CTRUNC)

# Some builds of Python lack these names.
_CLOEXEC = 1
_ALLOW_SEALING = 2
_ADD_SEALS = 1033
_GET_SEALS = 1034
_SEAL_SEAL = 1
_SEAL_SHRINK = 2
_SEAL_GROW = 4
_SEAL_FUTURE_WRITE = 16
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}


@contextmanager
def socket_address(path: str) -> Iterator[str]:
    """An address for the socket at `path`, even if that is longer than the kernel takes."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield path
        return
    folder = os.open(Path(path).parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{Path(path).name}"
    finally:
        os.close(folder)


def connect(path: str) -> socket.socket:
    """Connect to the daemon's socket. It never blocks: a unix socket connects or fails at once."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        with socket_address(path) as address:
            connection.connect(address)
    except BaseException:
        connection.close()
        raise
    return connection


def adopt(descriptor: int) -> socket.socket:
    return socket.socket(fileno=descriptor)


def stream_pair() -> tuple[socket.socket, socket.socket]:
    """Our end, and a child's."""
    return socket.socketpair()


def message_pair() -> tuple[socket.socket, socket.socket]:
    """Two connected sockets that deliver each message whole."""
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def lane_pair() -> tuple[socket.socket, socket.socket]:
    """The caller's end, and the worker's."""
    return message_pair()


def set_peer(connection: socket.socket, pid: int) -> None:
    """The kernel knows where descriptors go."""


def hang_up(connection: socket.socket) -> None:
    """End it for a forked child too, which closing alone would not."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def wait_for_data(connection: socket.socket) -> None:
    """Or for the end of the connection."""
    connection.recv(1, socket.MSG_PEEK)


def send_with_descriptors(
    connection: socket.socket, data: bytes | bytearray | memoryview, descriptors: Sequence[int]
) -> int:
    """Returns how many bytes were sent, which on a socket that blocks is all of them."""
    return socket.send_fds(connection, [data], descriptors) if descriptors else connection.send(data)


def receive_with_descriptors(connection: socket.socket, size: int, most: int = 1) -> tuple[bytes, list[int]]:
    """`socket.recv_fds` ignores its flags, and so would leak the descriptors to programs that we start."""
    room = socket.CMSG_SPACE(most * _DESCRIPTOR.size)
    data, ancillary, _, _ = connection.recvmsg(size, room, socket.MSG_CMSG_CLOEXEC)
    return data, _descriptors_in(ancillary)


# A lane comes as a descriptor, with the bytes of the reply that grants it.
receive_reply = receive_with_descriptors


def offer_lane(end: socket.socket, caller: socket.socket) -> dict[str, Any]:
    """What the `result` of a grant must also say."""
    return {}


def claim_lane(result: Any, passed: list[int]) -> int | None:
    """The descriptor of a lane that was granted, if it can be had. It is taken out of `passed`."""
    return passed.pop() if passed else None


def send_all(
    loop: "AbstractEventLoop", connection: socket.socket, data: bytes | bytearray | memoryview
) -> Awaitable[None]:
    return loop.sock_sendall(connection, data)


def watch(loop: "AbstractEventLoop", source: "MessageSocket | socket.socket", callback: Callable[[], object]) -> None:
    loop.add_reader(source.fileno(), callback)


def unwatch(loop: "AbstractEventLoop", source: "MessageSocket | socket.socket") -> None:
    loop.remove_reader(source.fileno())


def _descriptors_in(ancillary: list[tuple[int, int, bytes]]) -> list[int]:
    rights = [data for level, kind, data in ancillary if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS)]
    return [number for data in rights for (number,) in _DESCRIPTOR.iter_unpack(data)]


class MessageSocket:
    """One end of a lane. A message may bring a region of shared memory with it. Only `wait` blocks."""

    def __init__(self, descriptor: int, max_message: int) -> None:
        # Naming the family and type spares Python from asking.
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, descriptor)
        self._socket.setblocking(False)
        self._max_message = max_message
        self._poller = select.poll()
        self._poller.register(descriptor, select.POLLIN)
        # Each message lands at the start of this. Engines read a little past a tensor's end, so a page is spare.
        self.buffer = mmap.mmap(-1, max_message + mmap.PAGESIZE, mmap.MAP_PRIVATE)
        self._targets = [memoryview(self.buffer)[:max_message]]
        # The region that the other end passed last.
        self.peer_region: memoryview | None = None

    def send(self, parts: Sequence[Any], region: int | None = None) -> None:
        """Send contiguous buffers as one message, with the descriptor of a new region if there is one."""
        rights = () if region is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(region))]
        self._socket.sendmsg(parts, rights, _SENDING)

    def create_region(self, size: int) -> tuple[int, mmap.mmap]:
        """New room for what we send: a descriptor to `send` and then close, and our own view. Raises OSError."""
        return create_region(size)

    def wait(self, seconds: float) -> bool:
        """Whether a message, or the end of the connection, came in time."""
        return bool(self._poller.poll(seconds * 1000))

    def receive(self) -> int:
        """Read a message into `buffer`, and return its size. Raises OSError if there is none, and ProtocolError."""
        size, ancillary, flags, _ = self._socket.recvmsg_into(self._targets, _ROOM_FOR_ONE, _RECEIVING)
        if ancillary:
            self._take_region(_descriptors_in(ancillary))
        if flags & _CUT_SHORT:
            raise ProtocolError(f"A message on a lane has at most {self._max_message} bytes and one descriptor.")
        if not size:
            raise ConnectionResetError("the lane is closed")
        return size

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()
        self.peer_region = None

    def _take_region(self, passed: list[int]) -> None:
        try:
            if passed:
                self.peer_region = memoryview(attach_region(passed[0]))
        except OSError as error:
            raise ProtocolError(f"The shared memory cannot be used: {error.strerror or error}.") from None
        finally:
            for descriptor in passed:
                os.close(descriptor)


def create_region(size: int, *, others_write: bool = True) -> tuple[int, mmap.mmap]:
    """New shared memory: a descriptor to pass on and close, and our own view.

    Nobody can change its size. It has no name, so it goes when the last process that holds it does.
    """
    descriptor = _memfd()
    try:
        os.ftruncate(descriptor, size)
        view = mmap.mmap(descriptor, size)
        if not others_write:
            # Linux has this seal from 5.1.
            with suppress(OSError):
                fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_FUTURE_WRITE)
        fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW | _SEAL_SEAL)
        return descriptor, view
    except BaseException:
        os.close(descriptor)
        raise


def attach_region(descriptor: int, *, writable: bool = False) -> mmap.mmap:
    """Map another process's region. Raises OSError if it could shrink, since reading it would then kill us."""
    if not fcntl.fcntl(descriptor, _GET_SEALS) & _SEAL_SHRINK:
        raise OSError("the region is not sealed with F_SEAL_SHRINK")
    if not (size := os.fstat(descriptor).st_size):
        raise OSError("the region is empty")
    return mmap.mmap(descriptor, size, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)


def _memfd() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("fieldmodel", _CLOEXEC | _ALLOW_SEALING)
    import ctypes

    call = ctypes.CDLL(None, use_errno=True).syscall
    if (made := call(_MEMFD_CREATE.get(os.uname().machine, -1), b"fieldmodel", _CLOEXEC | _ALLOW_SEALING)) < 0:
        raise OSError(ctypes.get_errno(), "This system has no memfd_create")
    return int(made)
