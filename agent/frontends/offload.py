"""Runs long conversions, such as parsing a big JSON body, in a confined child process.

A thread would not do: parsers hold the interpreter's lock, so every other caller would wait. The child starts when
it is first needed and ends when it is idle, which gives its memory back.
"""

import asyncio
import gc
import importlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple, cast, get_type_hints

import msgspec
from msgspec import msgpack

from agent.errors import FieldmodelError, InvalidInput, TooLarge, Unavailable
from agent.host import memory
from agent.host.children import Child
from agent.host.sandbox import Sandbox
from agent.host.sockets import open_stream
from agent.host.transport import Connection
from agent.ipc import frames
from agent.ipc.children import start_child
from agent.ipc.frames import Decoder, Frame, Reply, TensorHeader, Tensors
from model_contracts.tensors import Buffer, Tensor

# Effort is counted in JSON values. This many take a few milliseconds.
INLINE_EFFORT = 10_000
_HEAVY_EFFORT = 1_000_000
_IDLE_SECONDS = 20
_MOST_MEMORY = 2 << 30
_PIECE = 1 << 20

_A = TypeVarTuple("_A")
_R = TypeVar("_R")


class OffloadSpec(msgspec.Struct, frozen=True):
    memory: int


class _Job(msgspec.Struct):
    """The header of a frame whose body holds the arguments, as MessagePack. A `Reply` brings the result likewise."""

    module: str
    function: str
    tensors: list[TensorHeader] = []


class Offload:
    def __init__(self, sandbox: Sandbox, max_request: int | None = None) -> None:
        """`max_request` is the setting, as it was stated."""
        spec = OffloadSpec(min(memory.for_requests(max_request), _MOST_MEMORY))
        # Two, so that an ordinary request never waits behind a huge one.
        self._light = _OffloadProcess(sandbox, spec)
        self._heavy = _OffloadProcess(sandbox, spec)

    async def run(self, effort: int, function: Callable[[*_A], _R], *arguments: *_A) -> _R:
        """`function` is a pure one at the top of a module, and msgspec can encode what it takes and gives."""
        if effort <= INLINE_EFFORT:
            return function(*arguments)
        job = frames.encode(_Job(function.__module__, function.__name__), _as_body(arguments))
        process = self._heavy if effort > _HEAVY_EFFORT else self._light
        reply, body = await process.ask(job)
        reply.raise_error()
        return cast(_R, msgpack.decode(body[""].data, type=get_type_hints(function)["return"]))

    async def stop(self) -> None:
        for process in (self._light, self._heavy):
            if child := process.kill():
                await child.stop()


class _OffloadProcess:
    """One child, which takes one job at a time."""

    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    def __init__(self, sandbox: Sandbox, spec: OffloadSpec) -> None:
        self._sandbox = sandbox
        self._spec = spec
        self._child: Child | None = None
        self._lock = asyncio.Lock()
        self._idle: asyncio.TimerHandle | None = None

    async def ask(self, job: list[Buffer]) -> Frame[Reply]:
        async with self._lock:
            if self._idle:
                self._idle.cancel()
            try:
                outcome = await self._run_or_restart(job)
            except BaseException as error:
                self.kill()
                if isinstance(error, OSError):
                    raise Unavailable(
                        "The offload process was lost, perhaps for want of memory. Try again, or send less."
                    ) from None
                raise
            self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.kill)
            return outcome

    def kill(self) -> Child | None:
        child = self._child
        self._child = None
        if child:
            child.kill()
            self._writer.transport.abort()
        return child

    async def _run_or_restart(self, job: list[Buffer]) -> Frame[Reply]:
        if self._child and not self._writer.is_closing():
            # It may have been killed while it was idle.
            with suppress(OSError):
                return await self._exchange(job)
        self.kill()
        child = start_child("_offload", self._spec, self._sandbox)
        try:
            self._reader, self._writer = await open_stream(child.channel, limit=_PIECE)
        except BaseException:
            child.kill()
            raise
        self._child = child
        return await self._exchange(job)

    async def _exchange(self, job: list[Buffer]) -> Frame[Reply]:
        self._writer.writelines(job)
        decoder = Decoder(Reply)
        while piece := await self._reader.read(_PIECE):
            for frame in decoder.feed(piece):
                return frame
        raise ConnectionResetError


def main(spec: OffloadSpec, channel: Connection) -> None:
    """The child's main loop."""
    limit = memory.GrowthLimit(spec.memory)
    # The collector would spend most of a large parse walking lists that are all in use.
    gc.disable()
    decoder = Decoder(_Job)
    with channel.makefile("rb") as stream:
        while frame := decoder.read(stream.read):
            limit.renew()
            reply, body = _perform(frame.header, frame.tensors[""].data, limit)
            frames.send(channel, reply, body)
            del frame, body
            # All that the job made is in the youngest generation. A long body is many jobs, so this must be quick.
            gc.collect(0)


def _perform(job: _Job, packed: Buffer, limit: memory.GrowthLimit) -> tuple[Reply, Tensors]:
    function = getattr(importlib.import_module(job.module), job.function)
    kinds: list[Any] = [kind for name, kind in get_type_hints(function).items() if name != "return"]
    try:
        with limit:
            raws = msgpack.decode(packed, type=list[msgspec.Raw])
            arguments = [msgpack.decode(raw, type=kind) for raw, kind in zip(raws, kinds, strict=True)]
            return Reply(), _as_body(function(*arguments))
    except FieldmodelError as error:
        problem = error
    except (OverflowError, UnicodeError):
        problem = InvalidInput("The request holds a number beyond 64 bits, or text that is not Unicode.")
    except MemoryError:
        problem = TooLarge("Converting the request takes too much memory. Send less, or send tensors as bytes.")
    return Reply.of_error(problem), {}


def _as_body(value: object) -> Tensors:
    packed = msgpack.encode(value)
    return {"": Tensor("uint8", (len(packed),), packed)}
