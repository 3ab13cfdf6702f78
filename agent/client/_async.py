"""The client for asyncio."""

import asyncio
import os
from collections.abc import AsyncIterator, Generator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, Self

from agent.client._buffers import new_buffer
from agent.client._connections import READ_SIZE, Call, ConnectionPool
from agent.client._feedback import feedback_request, to_receipt
from agent.client._lanes import Lane, LanePool
from agent.client._leases import LeaseState
from agent.client._predictions import LaneKey, PredictCall, Prediction, to_prediction, to_version
from agent.client._streams import StreamState
from agent.errors import NotFound, StateLost
from agent.host import transport
from agent.ipc.frames import Decoder, Frame, Reply, Request
from agent.media.dataframes import described_arrays, is_data_frame

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from model_contracts.tensors import Array

# Calls to one model beyond this wait their turn in the client, since each in flight takes descriptors and memory.
_IN_FLIGHT = 64


class _Slots(asyncio.Semaphore):
    # Those that hold a slot or wait for one.
    callers = 0


class AsyncClient:
    """The twin of `Client`. Any number of tasks can share one."""

    def __init__(self, socket_path: str | os.PathLike[str] | None = None, *, timeout: float = 60.0) -> None:
        self._pool = ConnectionPool(socket_path, timeout)
        self._lanes = LanePool()
        self._slots: dict[LaneKey, _Slots] = {}

    async def predict(
        self,
        model: str,
        inputs: Any,
        *,
        version: int | None = None,
        signature: str | None = None,
        timeout: float | None = None,
    ) -> Prediction:
        if is_data_frame(inputs):
            return await self._predict_frame(model, inputs, version, signature, timeout)
        return await self._predict(PredictCall(self._pool, (model, None), inputs, version, signature, timeout))

    def buffer(self, shape: int | Sequence[int], dtype: "DTypeLike") -> "Array":
        """An array of zeros in shared memory. `predict` passes it, or a view of it, to the model without a copy."""
        return new_buffer(shape, dtype)

    async def feedback(self, prediction_id: str, truth: Any, *, timeout: float | None = None) -> dict[str, Any]:
        reply = (await self._ask(Call(self._pool, (feedback_request(prediction_id, truth), {}), timeout))).header
        reply.raise_error()
        return to_receipt(reply.result)

    async def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        return await self._result(Request("status"), timeout)

    async def describe(self, model: str, *, timeout: float | None = None) -> dict[str, Any]:
        return await self._result(Request("describe", model), timeout)

    @asynccontextmanager
    async def lease(
        self, model: str, *, version: int | None = None, timeout: float | None = None
    ) -> AsyncIterator["AsyncLease"]:
        lease = AsyncLease(self, Request("lease", model, to_version(model, version)))
        try:
            await lease._take(timeout)
            yield lease
        finally:
            lease._state.close()

    def stream(self, model: str, *, version: int | None = None, timeout: float | None = None) -> "AsyncStream":
        """It is opened by `async with`, by `await`, or else by its first call."""
        return AsyncStream(self, Request("stream", model, to_version(model, version)), timeout)

    async def close(self) -> None:
        self._pool.close()
        self._lanes.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _predict_frame(
        self, model: str, frame: Any, version: int | None, signature: str | None, timeout: float | None
    ) -> Prediction:
        """It goes to the version by whose description its columns were matched."""
        description = await self.describe(model, timeout=timeout)
        while True:
            described = description["version"]
            arrays = described_arrays(frame, description, signature)
            try:
                return await self.predict(
                    model, arrays, version=version or described, signature=signature, timeout=timeout
                )
            except NotFound:
                description = await self.describe(model, timeout=timeout)
                if description["version"] == described:
                    raise

    async def _predict(self, call: PredictCall) -> Prediction:
        slots = self._slots.get(call.key)
        if slots is None:
            slots = self._slots[call.key] = _Slots(_IN_FLIGHT)
        slots.callers += 1
        try:
            if slots.locked():
                async with asyncio.timeout(call.remaining()):
                    await slots.acquire()
            else:
                await slots.acquire()
            try:
                return await self._predict_now(call)
            finally:
                slots.release()
        except TimeoutError:
            raise call.deadline_error() from None
        finally:
            slots.callers -= 1
            if not slots.callers:
                # A semaphore that was kept would tie the client to this event loop.
                del self._slots[call.key]

    async def _predict_now(self, call: PredictCall) -> Prediction:
        lanes = self._lanes
        key = call.key
        # An idle lane may have closed, so a request that it did not take gets one more.
        for _attempt in (1, 2):
            lane = lanes.take(key) or await self._open_lane(key, call)
            if lane is None:
                break
            try:
                sent = lane.send(call)
                if sent and not await _is_readable(lane.end.socket, call.remaining()):
                    raise call.deadline_error()
            except BaseException:
                lane.close()
                raise
            prediction = lanes.finish(lane, call, sent)
            if prediction is not None:
                return prediction
            if sent:
                break
        return to_prediction(await self._ask(call))

    async def _open_lane(self, key: LaneKey, call: Call) -> Lane | None:
        # Arguments that cannot be sent are refused before the daemon is asked for anything.
        call.message()
        request = self._lanes.request(key)
        if request is None:
            return None
        with call.side_call(request) as asking:
            return self._lanes.accept(key, (await self._ask(asking)).header, asking.passed)

    async def _result(self, request: Request, timeout: float | None) -> dict[str, Any]:
        reply = (await self._ask(Call(self._pool, (request, {}), timeout))).header
        reply.raise_error()
        return dict(reply.result)

    async def _ask(self, call: Call) -> Frame[Reply]:
        while True:
            try:
                connection = self._pool.take()
                frame = None
                try:
                    async with asyncio.timeout(call.remaining_or_raise()):
                        frame = await _exchange(connection, call)
                    return frame
                finally:
                    self._pool.give_back(connection, frame.header if frame else None, call)
            except OSError as error:
                await asyncio.sleep(call.pause_after(error))


class AsyncLease:
    """The twin of `Lease`."""

    def __init__(self, client: AsyncClient, request: Request) -> None:
        self._client = client
        self._lock = asyncio.Lock()
        self._state = LeaseState(client._pool, client._lanes, request)

    @property
    def version(self) -> int:
        return self._state.version

    @property
    def workers(self) -> int:
        return self._state.workers

    def describe(self) -> dict[str, Any]:
        return self._state.describe()

    async def predict(self, inputs: Any, *, signature: str | None = None, timeout: float | None = None) -> Prediction:
        call = self._state.call(inputs, signature, timeout)
        try:
            return await self._client._predict(call)
        except NotFound as ended:
            try:
                async with self._lock:
                    if self._state.is_current(call):
                        await self._take(timeout)
            except NotFound:
                raise ended from None
        return await self._client._predict(self._state.call(inputs, signature, timeout))

    async def _take(self, timeout: float | None) -> None:
        call = self._state.lease_call(timeout)
        self._state.accept(call, (await self._client._ask(call)).header)


class AsyncStream:
    """The twin of `Stream`. Tasks take turns, in the order in which they called."""

    def __init__(self, client: AsyncClient, request: Request, timeout: float | None) -> None:
        self._client = client
        self._timeout = timeout
        self._lock = asyncio.Lock()
        self._state = StreamState(client._pool, request)

    @property
    def version(self) -> int:
        return self._state.version

    def describe(self) -> dict[str, Any]:
        return self._state.describe()

    async def predict(self, inputs: Any, *, signature: str | None = None, timeout: float | None = None) -> Prediction:
        async with self._lock:
            try:
                return await self._step(inputs, signature, timeout)
            except StateLost:
                if self._state.has_state:
                    raise
            return await self._step(inputs, signature, timeout)

    async def reset(self, *, timeout: float | None = None) -> None:
        async with self._lock:
            await self._open(timeout)

    async def close(self) -> None:
        self._state.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        async with self._lock:
            if self._state.needs_opening:
                await self._open(self._timeout)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _step(self, inputs: Any, signature: str | None, timeout: float | None) -> Prediction:
        if self._state.needs_opening:
            await self._open(timeout)
        return self._state.finish(await self._client._ask(self._state.step_call(inputs, signature, timeout)))

    async def _open(self, timeout: float | None) -> None:
        call = self._state.open_call(timeout)
        self._state.accept(call, (await self._client._ask(call)).header)


async def _exchange(connection: transport.Connection, call: Call) -> Frame[Reply]:
    loop = asyncio.get_running_loop()
    decoder = Decoder(Reply)
    with suppress(BrokenPipeError, ConnectionResetError):
        for part in call.parts():
            await transport.send_all(loop, connection, part)
    while await _is_readable(connection, call.remaining()):
        with suppress(BlockingIOError):
            data, passed = transport.receive_reply(connection, READ_SIZE)
            call.passed += passed
            if not data:
                raise ConnectionResetError("it closed the connection")
            for frame in decoder.feed(data):
                return frame
    raise TimeoutError


async def _is_readable(source: transport.MessageSocket | transport.Connection, within: float) -> bool:
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[bool] = loop.create_future()

    def settle(readable: bool = True) -> None:
        if not outcome.done():
            outcome.set_result(readable)

    timer = loop.call_later(within, settle, False)
    transport.watch(loop, source, settle)
    try:
        return await outcome
    finally:
        timer.cancel()
        transport.unwatch(loop, source)
