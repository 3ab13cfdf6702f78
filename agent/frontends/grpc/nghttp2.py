"""The server's side of one HTTP/2 connection, without I/O: bytes in, events and bytes out. libnghttp2 does the work.

It is safe to use from Python for three reasons:

- A callback only notes an event. Whoever reads the events does so after the library has returned, and so cannot enter
  it twice, or close a session under it.
- A callback catches everything. The library is told to give up, and the exception is raised once it has returned.
- A closed session has no handle, so using one raises an AttributeError.

Each callback costs a few microseconds, and so does each call into the library. A callback declares only the leading
arguments that it reads, which every C calling convention of a 64-bit system allows.

All that is used here is in nghttp2 1.43, which Ubuntu 22.04 has.
"""

import ctypes
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_char,
    c_char_p,
    c_int,
    c_int32,
    c_size_t,
    c_ssize_t,
    c_uint8,
    c_uint32,
    c_void_p,
)
from typing import Any

from agent.errors import ProtocolError
from agent.host.libraries import load_nghttp2
from model_contracts.tensors import Buffer

# An event is one of these, a stream's id, and a value.
OPENED = 0  # The request's headers, or None if they pass MAX_HEADER_BYTES.
DATA = 1  # A view of the receive buffer, good until that is filled again.
ENDED = 2  # The client will send no more on this stream.
SENT = 3  # A body without trailers is on its way, and another may follow.
CLOSED = 4  # The stream is over, well or badly.
Event = tuple[int, int, Any]

# Settings and error codes of RFC 9113.
MAX_CONCURRENT_STREAMS = 3
INITIAL_WINDOW_SIZE = 4
MAX_FRAME_SIZE = 5
MAX_HEADER_LIST_SIZE = 6
NO_ERROR = 0
CANCEL = 8

MAX_HEADER_BYTES = 16 << 10
# In one read. Thousands of calls that begin at once stay below it.
MAX_STEPS = 50_000
_HEADER_OVERHEAD = 32
_LARGEST_WINDOW = (1 << 31) - 1
# The library sends no larger frame, whatever the client allows.
_FRAME_BYTES = 1 << 14

_DATA_FRAME = 0
_HEADERS_FRAME = 1
_SETTINGS_FRAME = 4
_END_STREAM = 1
_END_OF_BODY = 1
_STREAM_GOES_ON = 2
_NO_INDEX = 1
_CALLBACK_FAILURE = -902

# Names and values.
Headers = Sequence[tuple[bytes, bytes]]


class _Header(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p), ("value", c_char_p), ("name_size", c_size_t), ("value_size", c_size_t), ("flags", c_uint8),
    )  # fmt: skip


class HeaderArray:
    """Headers as the library takes them. One is slow to make, so keep those that are sent often."""

    def __init__(self, headers: Headers, unique: Collection[bytes] = ()) -> None:
        """Those named in `unique` stay out of the compression table, where they would push out the ones that recur."""
        fields = [_Header(name, value, len(name), len(value), _NO_INDEX * (name in unique)) for name, value in headers]
        self._array = (_Header * len(headers))(*fields)
        self.address = ctypes.addressof(self._array)
        self.count = len(headers)
        self.last = self._array[-1]


# An array, and the value that its last header has this time. So one array serves calls that differ only in that.
Trailers = tuple[HeaderArray, bytes]


class ReceiveBuffer:
    """Sessions on one thread may share it."""

    def __init__(self, size: int) -> None:
        self.view = memoryview(bytearray(size))
        self.address = ctypes.addressof(c_char.from_buffer(self.view))


class _FrameHeader(ctypes.Structure):
    _fields_ = (("length", c_size_t), ("stream", c_int32), ("type", c_uint8), ("flags", c_uint8))


class _DataProvider(ctypes.Structure):
    _fields_ = (("source", c_void_p), ("read", c_void_p))


_library = load_nghttp2()


def _function(name: str, result: Any, *arguments: Any) -> Any:
    function = _library[f"nghttp2_{name}"]
    function.restype = result
    function.argtypes = arguments
    return function


def _callback(result: Any, *arguments: Any) -> Callable[[Callable[..., int]], Any]:
    return CFUNCTYPE(result, *arguments)


_new_session = _function("session_server_new2", c_int, c_void_p, c_void_p, c_void_p, c_void_p)
_delete_session = _function("session_del", None, c_void_p)
_receive = _function("session_mem_recv", c_ssize_t, c_void_p, c_void_p, c_size_t)
_send = _function("session_mem_send", c_ssize_t, c_void_p, c_void_p)
_wants_to_read = _function("session_want_read", c_int, c_void_p)
_wants_to_write = _function("session_want_write", c_int, c_void_p)
_consume_stream = _function("session_consume_stream", c_int, c_void_p, c_int32, c_size_t)
_consume_connection = _function("session_consume_connection", c_int, c_void_p, c_size_t)
_set_window = _function("session_set_local_window_size", c_int, c_void_p, c_uint8, c_int32, c_int32)
_last_stream = _function("session_get_last_proc_stream_id", c_int32, c_void_p)
_submit_settings = _function("submit_settings", c_int, c_void_p, c_uint8, c_void_p, c_size_t)
_submit_response = _function("submit_response", c_int, c_void_p, c_int32, c_void_p, c_size_t, c_void_p)
_submit_data = _function("submit_data", c_int, c_void_p, c_uint8, c_int32, c_void_p)
_submit_trailers = _function("submit_trailer", c_int, c_void_p, c_int32, c_void_p, c_size_t)
_submit_reset = _function("submit_rst_stream", c_int, c_void_p, c_uint8, c_int32, c_uint32)
_submit_goaway = _function("submit_goaway", c_int, c_void_p, c_uint8, c_int32, c_uint32, c_void_p, c_size_t)
_explain = _function("strerror", c_char_p, c_int)

_Frame = c_char * _FRAME_BYTES
# By their handles.
_sessions: dict[int, "Session"] = {}


class Session:
    """It must be closed. After any exception, that is all that it is good for."""

    def __init__(self, settings: Mapping[int, int], buffer: ReceiveBuffer) -> None:
        self.events: deque[Event] = deque()
        self.is_greeted = False
        # The frames and headers that the last read brought, and the frames that have been sent since.
        self.steps = 0
        self._buffer = buffer
        self._headers: dict[bytes, bytes] = {}
        self._header_bytes = 0
        self._unacknowledged = 0
        # By stream: what is left of the body that is being sent, with its next part last, and its trailers.
        self._bodies: dict[int, tuple[list[Buffer], Trailers | None]] = {}
        self._failure: BaseException | None = None
        self._output = POINTER(c_char)()
        self._output_address = ctypes.addressof(self._output)
        handle = c_void_p()
        self._check(_new_session(ctypes.byref(handle), _CALLBACKS, None, _OPTIONS))
        assert handle.value
        self._handle = handle.value
        _sessions[self._handle] = self
        entries = (c_uint32 * (2 * len(settings)))(*(number for entry in settings.items() for number in entry))
        self._check(_submit_settings(self._handle, 0, entries, len(settings)))
        # Each stream's own window holds its sender back. A narrow one for all would let one stream hold up the others.
        self._check(_set_window(self._handle, 0, 0, _LARGEST_WINDOW))

    def close(self) -> None:
        handle = self._handle
        del self._handle, _sessions[handle]
        _delete_session(handle)
        self._bodies.clear()
        self.events.clear()

    def receive(self, size: int) -> None:
        """Read the first `size` bytes of the buffer. Raises ProtocolError if nothing is left but to hang up."""
        self.steps = 0
        outcome = _receive(self._handle, self._buffer.address, size)
        if outcome < 0:
            self._check(outcome, ProtocolError)
        if self._unacknowledged > _LARGEST_WINDOW // 8:
            self._check(_consume_connection(self._handle, self._unacknowledged))
            self._unacknowledged = 0

    def take_output(self, enough: int) -> bytes:
        """What is to be written next. There may be more if it is `enough` bytes or longer."""
        frames: list[bytes] = []
        while enough > 0 and (size := _send(self._handle, self._output_address)):
            if size < 0:
                self._check(size)
            frames.append(self._output[:size])  # type: ignore[arg-type]
            enough -= size
        self.steps += len(frames)
        return b"".join(frames)

    def send(self, stream: int, headers: HeaderArray | None, body: list[Buffer], trailers: Trailers | None) -> None:
        """Only the first body has headers, and only the last has trailers. Each part takes a frame or more."""
        self._bodies[stream] = body[::-1], trailers
        if headers:
            outcome = _submit_response(self._handle, stream, headers.address, headers.count, _PROVIDER_ADDRESS)
        else:
            outcome = _submit_data(self._handle, 0, stream, _PROVIDER_ADDRESS)
        if outcome < 0:
            self._check(outcome)

    def end(self, stream: int, headers: HeaderArray, *, has_begun: bool) -> None:
        """With trailers, or with a response that is only headers. No body may be under way."""
        if has_begun:
            self._check(_submit_trailers(self._handle, stream, headers.address, headers.count))
        else:
            self._check(_submit_response(self._handle, stream, headers.address, headers.count, None))

    def reset(self, stream: int, code: int) -> None:
        """What has not been taken of the stream's output is dropped."""
        self._check(_submit_reset(self._handle, 0, stream, code))

    def unsent(self, stream: int) -> int | None:
        """The bytes that are left of its body, if one is under way."""
        return sum(map(len, self._bodies[stream][0])) if stream in self._bodies else None

    def consume(self, stream: int, size: int) -> None:
        """Let the client send as much again."""
        self._check(_consume_stream(self._handle, stream, size))

    def go_away(self) -> None:
        """The streams that have begun go on. The client learns that it may send any later ones elsewhere."""
        self._check(_submit_goaway(self._handle, 0, _last_stream(self._handle), NO_ERROR, None, 0))

    def has_output(self) -> bool:
        return bool(_wants_to_write(self._handle))

    def is_over(self) -> bool:
        return not _wants_to_read(self._handle) and not _wants_to_write(self._handle)

    def _check(self, outcome: int, kind: type[Exception] = RuntimeError) -> None:
        failure = self._failure
        if failure:
            self._failure = None
            raise failure
        if outcome < 0:
            raise kind(f"HTTP/2: {_explain(outcome).decode()}.")

    def _fail(self, failure: BaseException) -> int:
        self._failure = failure
        return _CALLBACK_FAILURE

    def _flooded(self) -> int:
        return self._fail(ProtocolError(f"The client sent more than {MAX_STEPS} frames and headers at once."))


@_callback(c_int, c_void_p)
def _on_begin_headers(handle: int) -> int:
    session = _sessions[handle]
    try:
        # The block before may have been given up halfway.
        session._headers = {}
        session._header_bytes = 0
        return 0
    except BaseException as failure:
        return session._fail(failure)


# The library ends both strings with a NUL, and lets none through that has one inside.
@_callback(c_int, c_void_p, c_void_p, c_char_p, c_size_t, c_char_p)
def _on_header(handle: int, _: int, name: bytes, name_size: int, value: bytes) -> int:
    session = _sessions[handle]
    try:
        session._header_bytes += name_size + len(value) + _HEADER_OVERHEAD
        if session._header_bytes <= MAX_HEADER_BYTES:
            session._headers[name] = value
        session.steps += 1
        return session._flooded() if session.steps > MAX_STEPS else 0
    except BaseException as failure:
        return session._fail(failure)


@_callback(c_int, c_void_p, c_void_p)
def _on_frame(handle: int, address: int) -> int:
    session = _sessions[handle]
    try:
        frame = _FrameHeader.from_address(address)
        kind = frame.type
        if kind in (_DATA_FRAME, _HEADERS_FRAME):
            if kind == _HEADERS_FRAME:
                headers = session._headers if session._header_bytes <= MAX_HEADER_BYTES else None
                session.events.append((OPENED, frame.stream, headers))
            if frame.flags & _END_STREAM:
                session.events.append((ENDED, frame.stream, None))
        elif kind == _SETTINGS_FRAME:
            session.is_greeted = True
        session.steps += 1
        return session._flooded() if session.steps > MAX_STEPS else 0
    except BaseException as failure:
        return session._fail(failure)


@_callback(c_int, c_void_p, c_uint8, c_int32, c_void_p, c_size_t)
def _on_data(handle: int, _: int, stream: int, address: int, size: int) -> int:
    session = _sessions[handle]
    try:
        start = address - session._buffer.address
        session.events.append((DATA, stream, session._buffer.view[start : start + size]))
        session._unacknowledged += size
        return 0
    except BaseException as failure:
        return session._fail(failure)


@_callback(c_int, c_void_p, c_int32)
def _on_stream_close(handle: int, stream: int) -> int:
    session = _sessions[handle]
    try:
        session._bodies.pop(stream, None)
        session.events.append((CLOSED, stream, None))
        return 0
    except BaseException as failure:
        return session._fail(failure)


@_callback(c_ssize_t, c_void_p, c_int32, c_void_p, c_size_t, POINTER(c_uint32))
def _read_body(handle: int, stream: int, address: int, room: int, flags: Any) -> int:
    session = _sessions[handle]
    try:
        parts, trailers = session._bodies[stream]
        part = parts.pop()
        if len(part) > room:
            whole = memoryview(part)
            part = whole[:room]
            parts.append(whole[room:])
        _Frame.from_address(address).raw = part  # type: ignore[assignment]
        if not parts:
            del session._bodies[stream]
            flags[0] = _END_OF_BODY | _STREAM_GOES_ON
            if trailers is None:
                session.events.append((SENT, stream, None))
            else:
                array, value = trailers
                array.last.value = value
                array.last.value_size = len(value)
                if (outcome := _submit_trailers(handle, stream, array.address, array.count)) < 0:
                    session._check(outcome)
        return len(part)
    except BaseException as failure:
        return session._fail(failure)


def _new(name: str) -> c_void_p:
    """It lasts as long as the process."""
    handle = c_void_p()
    if _function(f"{name}_new", c_int, c_void_p)(ctypes.byref(handle)):
        raise MemoryError
    return handle


def _callbacks() -> c_void_p:
    handle = _new("session_callbacks")
    for name, callback in (
        ("begin_headers", _on_begin_headers),
        ("header", _on_header),
        ("frame_recv", _on_frame),
        ("data_chunk_recv", _on_data),
        ("stream_close", _on_stream_close),
    ):
        _function(f"session_callbacks_set_on_{name}_callback", None, c_void_p, c_void_p)(handle, callback)
    return handle


def _options() -> c_void_p:
    handle = _new("option")
    for name in ("no_auto_window_update", "no_closed_streams"):
        _function(f"option_set_{name}", None, c_void_p, c_int)(handle, 1)
    return handle


_CALLBACKS = _callbacks()
_OPTIONS = _options()
_PROVIDER = _DataProvider(None, ctypes.cast(_read_body, c_void_p))
_PROVIDER_ADDRESS = ctypes.addressof(_PROVIDER)
