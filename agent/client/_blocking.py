"""The client for threads."""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from agent.client._buffers import new_buffer
from agent.client._connections import READ_SIZE, Call, ConnectionPool
from agent.client._feedback import feedback_request, to_receipt
from agent.client._lanes import Lane, LanePool
from agent.client._leases import LeaseState
from agent.client._predictions import LaneKey, PredictCall, Prediction, to_prediction, to_version
from agent.client._streams import StreamState
from agent.errors import NotFound, StateLost
from agent.host.transport import Connection, receive_reply
from agent.ipc.frames import Decoder, Frame, Reply, Request
from agent.media.dataframes import described_arrays, is_data_frame

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from model_contracts.tensors import Array


class Client:
    """Thread-safe."""

    def __init__(self, socket_path: str | os.PathLike[str] | None = None, *, timeout: float = 60.0) -> None:
        self._pool = ConnectionPool(socket_path, timeout)
        self._lanes = LanePool()

    def predict(
        self,
        model: str,
        inputs: Any,
        *,
        version: int | None = None,
        signature: str | None = None,
        timeout: float | None = None,
    ) -> Prediction:
        """`inputs` is an array, a list of encoded images, a dict of those by input name, or a DataFrame."""
        if is_data_frame(inputs):
            return self._predict_frame(model, inputs, version, signature, timeout)
        return self._predict(PredictCall(self._pool, (model, None), inputs, version, signature, timeout))

    def buffer(self, shape: int | Sequence[int], dtype: "DTypeLike") -> "Array":
        """An array of zeros in shared memory. `predict` passes it, or a view of it, to the model without a copy."""
        return new_buffer(shape, dtype)

    def feedback(self, prediction_id: str, truth: Any, *, timeout: float | None = None) -> dict[str, Any]:
        """Say what was right for the prediction with this `id`: for each row a class number, a label or numbers."""
        return to_receipt(self._call(feedback_request(prediction_id, truth), timeout).header.result)

    def status(self, *, timeout: float | None = None) -> dict[str, Any]:
        """The same dict as `fieldmodel status --json`."""
        return dict(self._call(Request("status"), timeout).header.result)

    def describe(self, model: str, *, timeout: float | None = None) -> dict[str, Any]:
        """The live version's `version`, `signatures` and `labels`."""
        return dict(self._call(Request("describe", model), timeout).header.result)

    def lease(self, model: str, *, version: int | None = None, timeout: float | None = None) -> "Lease":
        """Hold the live version for a bulk job, until the lease is closed."""
        return Lease(self, Request("lease", model, to_version(model, version)), timeout)

    def stream(self, model: str, *, version: int | None = None, timeout: float | None = None) -> "Stream":
        """Open a stream, whose calls carry the model's state from one to the next."""
        return Stream(self, Request("stream", model, to_version(model, version)), timeout)

    def close(self) -> None:
        self._pool.close()
        self._lanes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _predict_frame(
        self, model: str, frame: Any, version: int | None, signature: str | None, timeout: float | None
    ) -> Prediction:
        """It goes to the version by whose description its columns were matched."""
        description = self.describe(model, timeout=timeout)
        while True:
            described = description["version"]
            arrays = described_arrays(frame, description, signature)
            try:
                return self.predict(model, arrays, version=version or described, signature=signature, timeout=timeout)
            except NotFound:
                description = self.describe(model, timeout=timeout)
                if description["version"] == described:
                    raise

    def _predict(self, call: PredictCall) -> Prediction:
        lanes = self._lanes
        key = call.key
        # An idle lane may have closed, so a request that it did not take gets one more.
        for _attempt in (1, 2):
            lane = lanes.take(key) or self._open_lane(key, call)
            if lane is None:
                break
            try:
                sent = lane.send(call)
                if sent and not lane.wait(call.remaining()):
                    raise call.deadline_error()
            except BaseException:
                lane.close()
                raise
            prediction = lanes.finish(lane, call, sent)
            if prediction is not None:
                return prediction
            if sent:
                break
        return to_prediction(self._ask(call))

    def _open_lane(self, key: LaneKey, call: Call) -> Lane | None:
        # Arguments that cannot be sent are refused before the daemon is asked for anything.
        call.message()
        request = self._lanes.request(key)
        if request is None:
            return None
        with call.side_call(request) as asking:
            return self._lanes.accept(key, self._ask(asking).header, asking.passed)

    def _call(self, request: Request, timeout: float | None, *, repeatable: bool = True) -> Frame[Reply]:
        call = Call(self._pool, (request, {}), timeout)
        call.is_repeatable = repeatable
        frame = self._ask(call)
        frame.header.raise_error()
        return frame

    def _ask(self, call: Call) -> Frame[Reply]:
        while True:
            try:
                connection = self._pool.take()
                frame = None
                try:
                    frame = _exchange(connection, call)
                    return frame
                finally:
                    self._pool.give_back(connection, frame.header if frame else None, call)
            except OSError as error:
                time.sleep(call.pause_after(error))


class Lease:
    """One version, answered by spare workers at low priority, whatever goes live meanwhile. Thread-safe."""

    def __init__(self, client: Client, request: Request, timeout: float | None) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._state = LeaseState(client._pool, client._lanes, request)
        self._take(timeout)

    @property
    def version(self) -> int:
        return self._state.version

    @property
    def workers(self) -> int:
        """How many calls it can answer at once."""
        return self._state.workers

    def describe(self) -> dict[str, Any]:
        return self._state.describe()

    def predict(self, inputs: Any, *, signature: str | None = None, timeout: float | None = None) -> Prediction:
        call = self._state.call(inputs, signature, timeout)
        try:
            return self._client._predict(call)
        except NotFound as ended:
            # After a restart, the same version can be leased again.
            try:
                with self._lock:
                    if self._state.is_current(call):
                        self._take(timeout)
            except NotFound:
                raise ended from None
        return self._client._predict(self._state.call(inputs, signature, timeout))

    def close(self) -> None:
        self._state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _take(self, timeout: float | None) -> None:
        call = self._state.lease_call(timeout)
        self._state.accept(call, self._client._ask(call).header)


class Stream:
    """The daemon keeps its state, and its version. A call that raises has not moved the state. Threads take turns."""

    def __init__(self, client: Client, request: Request, timeout: float | None) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._state = StreamState(client._pool, request)
        self._open(timeout)

    @property
    def version(self) -> int:
        return self._state.version

    def describe(self) -> dict[str, Any]:
        return self._state.describe()

    def predict(self, inputs: Any, *, signature: str | None = None, timeout: float | None = None) -> Prediction:
        """Raises StateLost if the state is gone. The next call then starts again, on the live version."""
        with self._lock:
            try:
                return self._step(inputs, signature, timeout)
            except StateLost:
                if self._state.has_state:
                    raise
            return self._step(inputs, signature, timeout)

    def reset(self, *, timeout: float | None = None) -> None:
        """Start again from the initial state, on the live version."""
        with self._lock:
            self._open(timeout)

    def close(self) -> None:
        self._state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _step(self, inputs: Any, signature: str | None, timeout: float | None) -> Prediction:
        if self._state.needs_opening:
            self._open(timeout)
        return self._state.finish(self._client._ask(self._state.step_call(inputs, signature, timeout)))

    def _open(self, timeout: float | None) -> None:
        call = self._state.open_call(timeout)
        self._state.accept(call, self._client._ask(call).header)


def _exchange(connection: Connection, call: Call) -> Frame[Reply]:
    # The daemon hangs up on a frame that is too large, but first says why.
    with suppress(BrokenPipeError, ConnectionResetError):
        for part in call.parts():
            connection.settimeout(call.remaining_or_raise())
            connection.sendall(part)
    decoder = Decoder(Reply)
    while True:
        connection.settimeout(call.remaining_or_raise())
        data, passed = receive_reply(connection, READ_SIZE)
        call.passed += passed
        if not data:
            raise ConnectionResetError("it closed the connection")
        for frame in decoder.feed(data):
            return frame
