"""Waiting on many pipes at once, by a completion port: in a loop of our own, or for an event loop of any kind.

A packet says only that a pipe is worth a look. So a stale or extra one does no harm.
"""

import ctypes
import math
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_size_t, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE
from typing import TYPE_CHECKING, NamedTuple

from agent.host.windows import api, pipes
from agent.host.windows.pipes import Pipe

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

assert sys.platform == "win32"

READABLE = 1
WRITABLE = 4

_PACKETS_AT_ONCE = 64
_take_packets = api.declare(
    api.kernel32, "GetQueuedCompletionStatusEx", BOOL, HANDLE, c_void_p, DWORD, c_void_p, DWORD, BOOL, checked=False
)


class _Packet(ctypes.Structure):
    _fields_ = (("key", c_size_t), ("operation", c_void_p), ("status", c_size_t), ("size", DWORD))


class _Port:
    def __init__(self) -> None:
        self.number: int = api.create_port(api.INVALID_HANDLE, None, 0, 0)
        self.handle = api.Handle(self.number)
        self._packets = (_Packet * _PACKETS_AT_ONCE)()
        self._count = DWORD()

    def news(self, milliseconds: int) -> list[int]:
        """The descriptors of pipes on which something has completed."""
        if not _take_packets(self.number, self._packets, _PACKETS_AT_ONCE, byref(self._count), milliseconds, False):
            return []
        return [packet.key for packet in self._packets[: self._count.value]]


def _ready(pipe: Pipe, wanted: int) -> int:
    readable = READABLE if wanted & READABLE and pipe.is_readable() else 0
    return readable | WRITABLE if wanted & WRITABLE and pipe.is_writable() else readable


def _descriptor(source: Pipe | int) -> int:
    return source if isinstance(source, int) else source.fileno()


class Poller:
    """The part of `select.epoll` that we use. `poll` may return early, with nothing."""

    def __init__(self) -> None:
        self._port = _Port()
        self._wanted: dict[int, tuple[Pipe, int]] = {}
        # Those that were ready last time, or are new. No packet may be coming for them.
        self._unsettled: list[int] = []

    def register(self, source: Pipe | int, events: int) -> None:
        descriptor = _descriptor(source)
        pipe = pipes.by_descriptor[descriptor]
        pipe.report_to(self._port.number)
        self._wanted[descriptor] = pipe, events
        self._unsettled.append(descriptor)

    modify = register

    def unregister(self, source: Pipe | int) -> None:
        del self._wanted[_descriptor(source)]

    def poll(self, seconds: float = -1, most: int = -1) -> list[tuple[int, int]]:
        ready = self._look_at(self._unsettled)
        milliseconds = api.INFINITE if seconds < 0 else math.ceil(seconds * 1000)
        ready |= self._look_at(self._port.news(0 if ready else milliseconds))
        self._unsettled = list(ready)
        return list(ready.items())

    def close(self) -> None:
        self._port.handle.close()

    def _look_at(self, descriptors: list[int]) -> dict[int, int]:
        ready = {}
        for descriptor in descriptors:
            if descriptor in self._wanted and (events := _ready(*self._wanted[descriptor])):
                ready[descriptor] = events
        return ready


class _Watch(NamedTuple):
    loop: "AbstractEventLoop"
    pipe: Pipe
    events: int
    callback: Callable[[], object]


class _Watcher:
    """A pipe can report to only one port in its life, and a client may outlive a loop. So one port serves all loops."""

    def __init__(self) -> None:
        self._port: _Port | None = None
        self._starting = threading.Lock()
        self._watches: dict[int, _Watch] = {}

    def attach(self, pipe: Pipe) -> None:
        with self._starting:
            if self._port is None:
                self._port = _Port()
                threading.Thread(target=self._forward, args=(self._port,), daemon=True).start()
        pipe.report_to(self._port.number)

    def watch(self, loop: "AbstractEventLoop", pipe: Pipe, events: int, callback: Callable[[], object]) -> None:
        self.attach(pipe)
        watch = self._watches[pipe.fileno()] = _Watch(loop, pipe, events, callback)
        loop.call_soon(self._look, watch)

    def unwatch(self, pipe: Pipe) -> None:
        self._watches.pop(pipe.fileno(), None)

    def _forward(self, port: _Port) -> None:
        while True:
            for descriptor in port.news(api.INFINITE):
                self._wake(descriptor)

    def _wake(self, descriptor: int) -> None:
        if watch := self._watches.get(descriptor):
            # Its loop may have closed.
            with suppress(RuntimeError):
                watch.loop.call_soon_threadsafe(self._look, watch)

    def _look(self, watch: _Watch) -> None:
        if self._watches.get(watch.pipe.fileno()) is watch and _ready(watch.pipe, watch.events):
            try:
                watch.callback()
            finally:
                watch.loop.call_soon(self._look, watch)


watcher = _Watcher()
