"""Named pipes that behave like sockets.

Windows reports that an operation has completed, where our loops want to know that one would not block. So:

- A pipe is **readable** once a read of no bytes completes. That takes nothing out of it, so the real read can go
  straight to its place, and no buffer is ever left with the kernel to be filled later.
- A pipe is **writable** while no write is under way. One that does not fit the pipe goes on behind us, from a copy.

The kernel writes to an operation's OVERLAPPED until it completes, so closing cancels each and waits for it.
"""

import ctypes
import errno
import io
import sys
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR
from functools import cached_property
from typing import Any, Self
from weakref import WeakValueDictionary

from agent.host.windows import api
from agent.host.windows.api import Handle, declare, kernel32

assert sys.platform == "win32"

PREFIX = "\\\\.\\pipe\\"
# Reading and writing, without FILE_CREATE_PIPE_INSTANCE, which GENERIC_WRITE would include.
CALLER_ACCESS = 0x12018B
# How much a server may do with its client's token: nothing, or ask whose it is.
ANONYMOUS = 0x100000
IDENTIFICATION = 0x110000

ERROR_BUSY = 231
_ERROR_MORE_DATA = 234
_ERROR_CONNECTED = 535
_ERROR_LISTENING = 536
_ERROR_ABORTED = 995
_ERROR_PENDING = 997
# Broken, being closed, and not connected.
_ERRORS_OF_CLOSING = (109, 232, 233)
_STATUS_PENDING = 0x103
_STATUSES_OF_DATA = (0, 0x80000005)

_DUPLEX = 3
_WRITE_DAC = 0x40000
_FIRST_INSTANCE = 0x80000
_OVERLAPPED = 0x40000000
_READ_MESSAGES = 2
_WRITE_MESSAGES = 4
_REJECT_REMOTE_CLIENTS = 8
_UNLIMITED_INSTANCES = 255
_OPEN_EXISTING = 3
_INHERIT = 1
_SKIP_PORT_ON_SUCCESS = 1

# What a pipe holds each way, and the most that one read or write moves.
_CAPACITY = 1 << 18
# Python handles Ctrl-C only between two waits.
_LONGEST_WAIT = 0.1

_create = declare(kernel32, "CreateNamedPipeW", HANDLE, LPCWSTR, *[DWORD] * 6, c_void_p)
_set_mode = declare(kernel32, "SetNamedPipeHandleState", BOOL, HANDLE, c_void_p, c_void_p, c_void_p)
_set_flags = declare(kernel32, "SetHandleInformation", BOOL, HANDLE, DWORD, DWORD)
_set_notifications = declare(kernel32, "SetFileCompletionNotificationModes", BOOL, HANDLE, ctypes.c_ubyte)
_connect = declare(kernel32, "ConnectNamedPipe", BOOL, HANDLE, c_void_p, checked=False)
_read = declare(kernel32, "ReadFile", BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p, checked=False)
_write = declare(kernel32, "WriteFile", BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p, checked=False)
_cancel = declare(kernel32, "CancelIoEx", BOOL, HANDLE, c_void_p, checked=False)
_result = declare(kernel32, "GetOverlappedResult", BOOL, HANDLE, c_void_p, c_void_p, BOOL, checked=False)

# By handle: every open pipe, and those that only their descriptor keeps open.
by_descriptor: "WeakValueDictionary[int, Pipe]" = WeakValueDictionary()
_detached: "dict[int, Pipe]" = {}


class _Operation(ctypes.Structure):
    """An OVERLAPPED, for one operation at a time."""

    _fields_ = (("status", c_size_t), ("size", c_size_t), ("offset", c_uint64), ("event", HANDLE))

    def __init__(self) -> None:
        self._event = Handle(api.create_event(None, False, False, None))
        super().__init__(event=self._event.value)
        # It did not complete at once, and its outcome has not been collected.
        self.is_open = False

    def start(self, function: Any, *arguments: Any) -> int:
        """Returns 0 or a Win32 error."""
        # Beforehand, since Ctrl-C may come as soon as the call returns.
        self.is_open = True
        error = 0 if function(*arguments, byref(self)) else ctypes.get_last_error()
        self.is_open = error == _ERROR_PENDING
        return error

    @property
    def is_running(self) -> bool:
        return self.is_open and self.status & 0xFFFFFFFF == _STATUS_PENDING

    def wait(self, deadline: float | None) -> bool:
        """Whether it completed in time."""
        while self.is_running:
            left = _LONGEST_WAIT if deadline is None else deadline - time.monotonic()
            if left <= 0:
                return False
            api.is_signalled(self._event, min(left, _LONGEST_WAIT) + 0.001)
        return True

    def collect(self, handle: int) -> int:
        """Once it has completed. Returns 0 or a Win32 error."""
        self.is_open = False
        return 0 if _result(handle, byref(self), byref(DWORD()), False) else ctypes.get_last_error()

    def cancel(self, handle: int) -> int:
        """It may have completed first. Returns 0 or a Win32 error."""
        if _cancel(handle, byref(self)):
            self.wait(None)
        else:
            # It is completing just now, or else it failed to start and Ctrl-C kept us from learning that.
            self.wait(time.monotonic() + 1)
        return self.collect(handle)


class Pipe:
    """One end. It blocks until it is told otherwise."""

    def __init__(self, handle: int, section: Handle | None = None) -> None:
        self._handle = handle
        # A lane's shared memory.
        self.section = section
        # The process to which descriptors go, if it is another.
        self.peer: Handle | None = None
        self._timeout: float | None = None
        self._port: int | None = None
        self._operations: list[_Operation] = []
        self._awaits_client = False
        self._outgoing = b""
        by_descriptor[handle] = self

    @cached_property
    def _probing(self) -> _Operation:
        return self._new_operation()

    @cached_property
    def _reading(self) -> _Operation:
        return self._new_operation()

    @cached_property
    def _writing(self) -> _Operation:
        return self._new_operation()

    @cached_property
    def _incoming(self) -> "ctypes.Array[ctypes.c_char]":
        return ctypes.create_string_buffer(_CAPACITY)

    def _new_operation(self) -> _Operation:
        self._operations.append(_Operation())
        return self._operations[-1]

    def fileno(self) -> int:
        return self._handle

    def settimeout(self, seconds: float | None) -> None:
        self._timeout = seconds

    def setblocking(self, blocks: bool) -> None:
        self._timeout = None if blocks else 0

    def set_inheritable(self, inheritable: bool) -> None:
        _set_flags(self._handle, _INHERIT, inheritable)

    def report_to(self, port: int) -> None:
        """Whatever does not complete at once sends that port a packet, whose key is our handle. This lasts for good."""
        if self._port != port:
            api.create_port(self._handle, port, self._handle, 0)
            _set_notifications(self._handle, _SKIP_PORT_ON_SUCCESS)
            self._port = port
            if self._probing.is_open:
                self._probing.cancel(self._handle)

    def is_readable(self) -> bool:
        """Whether there is data, or the other end has closed. If not, the port will hear when there may be."""
        probing = self._probing
        if probing.is_running:
            return False
        if probing.is_open and not self._awaits_client and probing.status & 0xFFFFFFFF in _STATUSES_OF_DATA:
            return True
        error = probing.start(_read, self._handle, b"", 0, None)
        self._awaits_client = error == _ERROR_LISTENING
        if self._awaits_client:
            error = probing.start(_connect, self._handle)
            if error in (0, _ERROR_CONNECTED):
                return self.is_readable()
        return error != _ERROR_PENDING

    def is_writable(self) -> bool:
        return not self._writing.is_running

    def wait_until_readable(self, deadline: float | None) -> bool:
        while not self.is_readable():
            if not self._probing.wait(deadline):
                return False
        return True

    def read_into(self, target: Any, size: int) -> tuple[int, bool]:
        """How many bytes were read, 0 at the end, and whether their message has more. Raises BlockingIOError."""
        reading = self._reading
        error = reading.start(_read, self._handle, target, size, None)
        if error == _ERROR_PENDING:
            error = reading.cancel(self._handle)
        if not self._probing.is_running:
            self._probing.is_open = False
        if error in (0, _ERROR_MORE_DATA):
            return reading.size, bool(error)
        if error in _ERRORS_OF_CLOSING:
            return 0, False
        if error in (_ERROR_ABORTED, _ERROR_LISTENING):
            raise BlockingIOError(errno.EAGAIN, "the pipe is empty")
        raise api.error_of(error)

    def write(self, data: bytes) -> None:
        """All of it, as one message. Raises BlockingIOError while the last write is under way."""
        self._finish_writing(0)
        self._outgoing = data
        self._check_write(self._writing.start(_write, self._handle, data, len(data), None))

    def recv(self, size: int) -> bytes:
        if self._timeout != 0 and not self.wait_until_readable(self._deadline()):
            raise TimeoutError("timed out")
        count, _ = self.read_into(self._incoming, min(size, _CAPACITY))
        return ctypes.string_at(self._incoming, count)

    def send(self, data: bytes | bytearray | memoryview) -> int:
        return self._send(memoryview(data), self._deadline())

    def sendall(self, data: bytes | bytearray | memoryview) -> None:
        deadline = self._deadline()
        rest = memoryview(data)
        while rest:
            rest = rest[self._send(rest, deadline) :]

    def makefile(self, mode: str) -> io.BufferedReader:
        """Only for reading bytes."""
        return io.BufferedReader(_Reader(self))

    def detach(self) -> int:
        descriptor = self._handle
        _detached[descriptor] = Pipe(descriptor, self.section)
        self._handle = -1
        self.section = None
        return descriptor

    def close(self) -> None:
        handle = self._handle
        if handle == -1:
            return
        for operation in self._operations:
            if operation.is_running:
                operation.cancel(handle)
        self._handle = -1
        if by_descriptor.get(handle) is self:
            del by_descriptor[handle]
        api.close_handle(handle)
        for held in (self.section, self.peer):
            if held:
                held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _deadline(self) -> float | None:
        return None if self._timeout is None else time.monotonic() + self._timeout

    def _send(self, data: memoryview, deadline: float | None) -> int:
        # A write of nothing would look like the end to the reader.
        piece = bytes(data[:_CAPACITY])
        if piece:
            self.write(piece)
            if self._timeout != 0:
                self._finish_writing(deadline)
        return len(piece)

    def _finish_writing(self, deadline: float | None) -> None:
        writing = self._writing
        if not writing.is_open:
            return
        if not writing.wait(deadline):
            raise TimeoutError("timed out") if deadline else BlockingIOError(errno.EAGAIN, "the pipe is full")
        self._check_write(writing.collect(self._handle))

    def _check_write(self, error: int) -> None:
        if error == _ERROR_PENDING:
            return
        self._outgoing = b""
        if error in _ERRORS_OF_CLOSING:
            raise BrokenPipeError(errno.EPIPE, "the pipe is closed")
        if error:
            raise api.error_of(error)


class _Reader(io.RawIOBase):
    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        data = self._pipe.recv(len(target))
        target[: len(data)] = data
        return len(data)


def adopt(descriptor: int) -> Pipe:
    return _detached.pop(descriptor, None) or Pipe(descriptor)


def create(name: str, sddl: str, *, only: bool, messages: bool = False) -> Pipe:
    """The server's end of an instance. If it is to be the `only` one, the name must be free."""
    flags = _DUPLEX | _OVERLAPPED | (_FIRST_INSTANCE | _WRITE_DAC if only else 0)
    mode = _REJECT_REMOTE_CLIENTS | (_READ_MESSAGES | _WRITE_MESSAGES if messages else 0)
    instances = 1 if only else _UNLIMITED_INSTANCES
    return Pipe(_create(name, flags, mode, instances, _CAPACITY, _CAPACITY, 0, byref(api.SecurityAttributes(sddl))))


def open_client(name: str, level: int, *, messages: bool = False) -> Pipe:
    """The client's end. `level` is ANONYMOUS or IDENTIFICATION, so that no server can act in our name."""
    pipe = Pipe(api.create_file(name, CALLER_ACCESS, 0, None, _OPEN_EXISTING, _OVERLAPPED | level, None))
    if messages:
        _set_mode(pipe.fileno(), byref(DWORD(_READ_MESSAGES)), None, None)
    return pipe
