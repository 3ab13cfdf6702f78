"""Named pipes, duplicated handles and sections. `agent.host.transport` says what they promise.

The supervisor puts handles into its children, and tells them the numbers. It cannot do that for a client, which may be
another account in another session. So a client gets names, which only its own account can open.
"""

import ctypes
import errno
import mmap
import os
import struct
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import byref, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE
from typing import TYPE_CHECKING, Any

from agent.errors import PermissionDenied, ProtocolError
from agent.host.windows import api, conventions, peers, pipes, polling, regions
from agent.host.windows.api import Handle
from agent.host.windows.pipes import Pipe

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

assert sys.platform == "win32"

Connection = Pipe
adopt = pipes.adopt
create_region = regions.create_region
attach_region = regions.attach_region
Poller = polling.Poller
READABLE = polling.READABLE
WRITABLE = polling.WRITABLE
# Nothing holds the pipe while the service is down, and a virus scanner may first read a new program whole.
RESTART_SECONDS = 30.0
LANES_TAKE_BUFFERS = False
HOW_TO_GET_ACCESS = f"Have an administrator run `{conventions.JOIN_GROUP}`, and sign in again."

_FNV_OFFSET = 0xCBF29CE484222325
_FNV_PRIME = 0x100000001B3
# Before data that brings descriptors: how many, and the data's size. Then for each, its handle and a lane's section.
_COUNTS = struct.Struct("<II")
_HANDLES = struct.Struct("<QQ")
# In place of a region's descriptor, where the other side has that memory already.
_NOTHING_TO_PASS = 0
_DUPLICATE_HANDLES = 0x40
_SAME_ACCESS = 2
_SERVER_END = 1

_open_process = api.declare(api.kernel32, "OpenProcess", HANDLE, DWORD, BOOL, DWORD)
_pipe_information = api.declare(api.kernel32, "GetNamedPipeInfo", BOOL, HANDLE, *[c_void_p] * 4)


def pipe_name(path: str) -> str:
    """A file's path stands for a pipe, by the rule in docs/wire-format.md."""
    full = os.path.abspath(path)  # noqa: PTH100
    if full.lower().startswith(pipes.PREFIX):
        return full
    digest = _FNV_OFFSET
    for byte in full.encode(errors="surrogatepass").lower():
        digest = (digest ^ byte) * _FNV_PRIME % (1 << 64)
    return f"{pipes.PREFIX}fieldmodel-{digest:016x}"


def connect(path: str) -> Pipe:
    """Connect to the daemon's pipe. It never blocks: BlockingIOError means that every instance was taken just now."""
    try:
        pipe = pipes.open_client(pipe_name(path), pipes.IDENTIFICATION)
    except OSError as error:
        if error.winerror == pipes.ERROR_BUSY:
            raise BlockingIOError(errno.EAGAIN, "it takes no more callers") from None
        raise
    owner = peers.owner_of(pipe.fileno())
    if not peers.is_trusted(owner):
        pipe.close()
        raise PermissionDenied(
            f"{path} is held by another user ({owner}), so its answers cannot be trusted. "
            "Stop that program, and run the daemon as the service, as an administrator, or as this user."
        )
    pipe.setblocking(False)
    return pipe


def close(descriptor: int) -> None:
    if descriptor != _NOTHING_TO_PASS:
        adopt(descriptor).close()


def hang_up(connection: Pipe) -> None:
    """Nothing forks, so closing is enough."""


def wait_for_data(connection: Pipe) -> None:
    connection.wait_until_readable(None)


def _new_name(kind: str) -> str:
    return f"{pipes.PREFIX}fieldmodel-{kind}-{os.urandom(16).hex()}"


def named_pair(name: str, *, messages: bool = False) -> tuple[Pipe, Pipe]:
    """Both ends of a pipe that has no room for anyone else. Raises OSError if the name is taken."""
    ours = pipes.create(name, peers.for_us(), only=True, messages=messages)
    return ours, pipes.open_client(name, pipes.ANONYMOUS, messages=messages)


def stream_pair() -> tuple[Pipe, Pipe]:
    """Our end, and a child's."""
    return named_pair(_new_name("child"))


def message_pair() -> tuple[Pipe, Pipe]:
    return named_pair(_new_name("child"), messages=True)


def set_peer(connection: Pipe, pid: int) -> None:
    connection.peer = Handle(_open_process(_DUPLICATE_HANDLES, False, pid))


def _duplicate(handle: int | Handle, process: Handle | None = None) -> int:
    copy = HANDLE()
    target = process or api.CURRENT_PROCESS
    api.duplicate_handle(api.CURRENT_PROCESS, handle, target, byref(copy), 0, False, _SAME_ACCESS)
    return copy.value or 0


def send_with_descriptors(connection: Pipe, data: bytes | bytearray | memoryview, descriptors: Sequence[int]) -> int:
    # Beforehand, since the peer could never close handles that it was not told of.
    if not connection.is_writable():
        raise BlockingIOError(errno.EAGAIN, "the pipe is full")
    record = _COUNTS.pack(len(descriptors), len(data))
    for descriptor in descriptors:
        pipe = pipes.by_descriptor.get(descriptor)
        section = _duplicate(pipe.section, connection.peer) if pipe and pipe.section else 0
        record += _HANDLES.pack(_duplicate(descriptor, connection.peer), section)
    connection.sendall(record + data)
    return len(data)


def receive_with_descriptors(connection: Pipe, size: int, most: int = 1) -> tuple[bytes, list[int]]:
    """Only from the supervisor, whose numbers can be believed. Its short writes arrive whole."""
    counts = connection.recv(_COUNTS.size)
    if not counts:
        return b"", []
    count, data_size = _COUNTS.unpack(counts)
    data_at = count * _HANDLES.size
    rest = connection.recv(data_at + data_size)
    passed = [
        Pipe(handle, Handle(section)).detach() if section else handle
        for handle, section in _HANDLES.iter_unpack(rest[:data_at])
    ]
    return rest[data_at:], passed


class _Invitation(Pipe):
    """The caller's end of a lane that nobody has opened yet. Until then, our handles say who may."""

    def __init__(self, workers_end: Pipe, section: Handle, names: dict[str, str]) -> None:
        super().__init__(_duplicate(workers_end.fileno()), Handle(_duplicate(section)))
        self.names = names

    def detach(self) -> int:
        with self:
            return _open_lane(self.names)


def lane_pair() -> tuple[Pipe, Pipe]:
    """The caller's end, and the worker's."""
    memory, section = regions.create_lane_section(peers.for_us() + peers.NOT_FOR_WORKERS)
    name = _new_name("lane")
    workers_end = pipes.create(name, peers.for_us(), only=True, messages=True)
    workers_end.section = section
    return _Invitation(workers_end, section, {"pipe": name, "memory": memory}), workers_end


def offer_lane(end: Pipe, caller: Pipe) -> dict[str, Any]:
    """What the `result` of a grant must also say. A client that gets no names does without a lane."""
    assert isinstance(end, _Invitation) and end.section
    with suppress(OSError), peers.token_of_caller(caller) as token:
        account = api.user_of(token)
        peers.reserve_for(end.fileno(), account, pipes.CALLER_ACCESS)
        peers.reserve_for(end.section, account, regions.CALLER_ACCESS)
        return end.names
    return {}


def receive_reply(connection: Pipe, size: int) -> tuple[bytes, list[int]]:
    return connection.recv(size), []


def claim_lane(result: Any, passed: list[int]) -> int | None:
    """The descriptor of a lane that was granted, if it can be had."""
    with suppress(OSError, KeyError):
        return _open_lane(result)
    return None


def _open_lane(names: dict[str, str]) -> int:
    with pipes.open_client(names["pipe"], pipes.ANONYMOUS, messages=True) as pipe:
        pipe.section = regions.open_lane_section(names["memory"])
        # If the worker has died since the grant, anyone may have taken its names.
        if not all(peers.is_trusted(peers.owner_of(handle)) for handle in (pipe.fileno(), pipe.section)):
            raise PermissionError(errno.EACCES, "the lane is another user's")
        return pipe.detach()


class MessageSocket:
    """One end of a lane. Only `wait` blocks."""

    def __init__(self, descriptor: int, max_message: int) -> None:
        self.pipe = adopt(descriptor)
        self._max_message = max_message
        # Each message lands at the start of this. Engines read a little past a tensor's end, so a page is spare.
        self.buffer = mmap.mmap(-1, max_message + mmap.PAGESIZE)
        self._target = byref(ctypes.c_char.from_buffer(self.buffer))
        # The other end's latest region.
        self.peer_region: memoryview | None = None
        flags = DWORD()
        _pipe_information(descriptor, byref(flags), None, None, None)
        assert self.pipe.section
        self._memory: regions.LaneMemory | None = regions.LaneMemory(
            self.pipe.section, is_worker=bool(flags.value & _SERVER_END)
        )

    def send(self, parts: Sequence[Any], region: int | None = None) -> None:
        """Send contiguous buffers as one message."""
        if region:
            raise OSError(errno.EINVAL, "a lane takes no memory but its own")
        self.pipe.write(b"".join(parts))

    def create_region(self, size: int) -> tuple[int, memoryview]:
        """New room for what we send, in place of the last. Raises OSError."""
        return _NOTHING_TO_PASS, self._open_memory().own_region(size)

    def wait(self, seconds: float) -> bool:
        """Whether a message, or the end of the connection, came in time."""
        return self.pipe.wait_until_readable(time.monotonic() + seconds)

    def receive(self) -> int:
        """Read a message into `buffer`, and return its size. Raises OSError if there is none, and ProtocolError."""
        size, has_more = self.pipe.read_into(self._target, self._max_message)
        if has_more:
            while has_more:
                _, has_more = self.pipe.read_into(self._target, self._max_message)
            raise ProtocolError(f"A message on a lane has at most {self._max_message} bytes.")
        if not size:
            raise ConnectionResetError("the lane is closed")
        memory = self._open_memory()
        region_size = memory.peer_size
        if region_size != len(self.peer_region or b""):
            try:
                self.peer_region = memory.peer_region(region_size)
            except OSError as error:
                raise ProtocolError(f"The shared memory cannot be used: {error.strerror or error}.") from None
        return size

    def fileno(self) -> int:
        return self.pipe.fileno()

    def close(self) -> None:
        self.pipe.close()
        self._memory = None
        self.peer_region = None

    def _open_memory(self) -> regions.LaneMemory:
        if self._memory is None:
            raise ConnectionResetError("the lane is closed")
        return self._memory


def _pipe_of(source: MessageSocket | Pipe) -> Pipe:
    return source if isinstance(source, Pipe) else source.pipe


def watch(loop: "AbstractEventLoop", source: MessageSocket | Pipe, callback: Callable[[], object]) -> None:
    polling.watcher.watch(loop, _pipe_of(source), READABLE, callback)


def unwatch(loop: "AbstractEventLoop", source: MessageSocket | Pipe) -> None:
    polling.watcher.unwatch(_pipe_of(source))


async def send_all(loop: "AbstractEventLoop", connection: Pipe, data: bytes | bytearray | memoryview) -> None:
    import asyncio

    # Before the first write, since one that is already under way would send the port no packet.
    polling.watcher.attach(connection)
    rest = memoryview(data)
    while rest:
        if not connection.is_writable():
            writable = asyncio.Event()
            polling.watcher.watch(loop, connection, WRITABLE, writable.set)
            try:
                await writable.wait()
            finally:
                polling.watcher.unwatch(connection)
        rest = rest[connection.send(rest) :]
