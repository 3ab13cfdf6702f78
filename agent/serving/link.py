"""The supervisor's end of one worker."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import cast

import msgspec

from agent.errors import DeviceFault, FieldmodelError, ModelFailure, ReleaseFault
from agent.host.children import Child
from agent.host.usage import Meter
from agent.serving.launch import WorkerLimits, launch
from agent.wire.frames import Decoder, Frame, Reply, Request, Tensors, encode
from agent.wire.workers import Greeting, Proof

_TICK = 0.5
# Loading may mean importing TensorFlow on a small board.
_LOAD_CPU_SECONDS = 600


class WorkerLost(ModelFailure):
    """The worker ended, or was ended, before it answered."""

    def __init__(self, message: str, *, spun: bool = False, killed: bool = False, memory: bool = False) -> None:
        super().__init__(message)
        # `spun`: it computed without end, which only the input can have caused.
        self.spun, self.killed, self.memory = spun, killed, memory


class EngineUnusable(DeviceFault):
    """This device cannot run the engine at all."""


_FAULTS = {"release": ReleaseFault, "device": DeviceFault, "engine": EngineUnusable}


class Worker(asyncio.Protocol):
    """A proved worker, which takes one call at a time. Only `Worker.start` makes one."""

    proof: Proof
    _transport: asyncio.Transport

    def __init__(self, child: Child, hang_seconds: float) -> None:
        self.pid = child.pid
        self.lost: WorkerLost | None = None
        self.on_lost: Callable[[], None] = lambda: None
        self._child = child
        self._loop = asyncio.get_running_loop()
        self._decoder = Decoder(Reply)
        self._reply: asyncio.Future[Frame[Reply]] = self._loop.create_future()
        self._hang_seconds, self._cpu_seconds = hang_seconds, max(hang_seconds, _LOAD_CPU_SECONDS)
        self._timer: asyncio.TimerHandle | None = self._loop.call_later(_TICK, self._watch)
        self._meter: Meter | None = None
        self._moved, self._cpu_before = True, 0.0
        self._began = False
        self._hang: WorkerLost | None = None
        child.ended.add_done_callback(self._ended)

    @classmethod
    async def start(cls, folder: Path, engine: str, limits: WorkerLimits, *, thorough: bool) -> "Worker":
        """Raises ReleaseFault if this engine gets the build wrong, or DeviceFault."""
        try:
            child = launch(folder, engine, limits, thorough=thorough)
        except OSError as error:
            raise DeviceFault(f"Could not start a worker: {error}.") from None
        worker = cls(child, limits.hang_seconds)
        try:
            await worker._loop.create_unix_connection(lambda: worker, sock=child.channel)
            worker.proof = await worker._greeting()
        except BaseException:
            await child.stop()
            raise
        worker._cpu_seconds = limits.hang_seconds * limits.threads
        return worker

    async def _greeting(self) -> Proof:
        try:
            greeting = msgspec.convert((await self._reply).header.result, Greeting)
        except WorkerLost as lost:
            raise (DeviceFault if lost.killed or lost.memory or not self._began else ReleaseFault)(str(lost)) from None
        if greeting.unproved:
            raise _FAULTS[greeting.unproved.fault](greeting.unproved.message)
        assert greeting.proof is not None
        return greeting.proof

    async def call(self, signature: str, tensors: Tensors) -> Frame[Reply]:
        if self.lost:
            raise self.lost
        self._reply, self._moved = self._loop.create_future(), True
        if not self._transport.is_closing():
            self._transport.writelines(encode(Request("predict", signature=signature), tensors))
        if self._timer is None:
            self._timer = self._loop.call_later(_TICK, self._watch)
        return await self._reply

    async def stop(self) -> None:
        self.on_lost = lambda: None
        await self._child.stop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._moved = self._began = True
        try:
            for frame in self._decoder.feed(data):
                if not frame.header.working and not self._reply.done():
                    self._reply.set_result(frame)
        except FieldmodelError:
            self._child.kill()

    def _watch(self) -> None:
        """Only time spent computing or blocked counts toward a hang, never time spent waiting for a CPU."""
        self._timer = None if self._reply.done() else self._loop.call_later(_TICK, self._watch)
        if self._moved or self._timer is None:
            self._moved, self._meter = False, None
        elif self._meter is None:
            self._meter = Meter(self.pid, stopped_is_blocked=True)
            self._meter.sample()
            self._cpu_before = self._meter.cpu
        else:
            self._meter.sample()
            spun = self._meter.cpu - self._cpu_before > self._cpu_seconds
            if spun or self._meter.blocked > self._hang_seconds:
                self._hang = WorkerLost(f"The worker hung for over {self._hang_seconds:g} s (hang_timeout).", spun=spun)
                self._child.kill()

    def _ended(self, _: object) -> None:
        # Its last words may still be in the socket.
        self._loop.call_later(0.01, self._report_lost)

    def _report_lost(self) -> None:
        child = self._child
        message = f"The worker {child.epitaph()}."
        self.lost = self._hang or WorkerLost(message, killed=child.killed_from_outside, memory=child.ran_out_of_memory)
        if not self._reply.done():
            self._reply.set_exception(self.lost)
        self.on_lost()
