"""What both kinds of stream share."""

import copy
import os
from typing import Any

from agent.client._connections import Call, ConnectionPool
from agent.client._predictions import PredictCall, Prediction, to_prediction
from agent.errors import InvalidInput, StateLost
from agent.host.transport import Connection, hang_up
from agent.ipc.frames import Frame, Reply, Request
from agent.media.dataframes import described_arrays, is_data_frame


class StreamState:
    """Each call says which was the last to be answered, so one that raised has not moved the daemon's state."""

    def __init__(self, pool: ConnectionPool, request: Request) -> None:
        self._pool = pool
        self._request = request
        self._pid = os.getpid()
        self._id: str | None = None
        # The stream lasts no longer than this does.
        self._connection: Connection | None = None
        self._description: dict[str, Any] = {}
        self._calls = 0
        self._answered = 0
        self._closed = False
        # Whether it must be opened before its next step.
        self.needs_opening = True

    @property
    def version(self) -> int:
        return int(self._description.get("version", 0))

    def describe(self) -> dict[str, Any]:
        return copy.deepcopy(self._description)

    def open_call(self, timeout: float | None) -> Call:
        """The daemon opens a new stream in the place of this one, so that a reset needs no room for two."""
        self._require_usable()
        # Even if no answer comes, the old state is not to be used again.
        self.needs_opening = True
        self._request.stream = self._id
        call = Call(self._pool, (self._request, {}), timeout)
        call.keeps_connection = True
        return call

    def accept(self, call: Call, reply: Reply) -> None:
        reply.raise_error()
        self._hang_up()
        self._connection = call.connection
        self._description = dict(reply.result)
        self._id = self._description.pop("stream")
        self._answered = 0
        self.needs_opening = False
        if self._closed:
            self._hang_up()

    def step_call(self, inputs: Any, signature: str | None, timeout: float | None) -> PredictCall:
        self._require_usable()
        if is_data_frame(inputs):
            inputs = described_arrays(inputs, self._description, signature)
        call = PredictCall(self._pool, (self._request.model, None), inputs, None, signature, timeout)
        self._calls += 1
        request, _ = call.message()
        request.stream = self._id
        request.step = self._calls
        request.after = self._answered
        return call

    def finish(self, frame: Frame[Reply]) -> Prediction:
        try:
            prediction = to_prediction(frame)
        except StateLost:
            self.needs_opening = True
            raise
        self._answered = self._calls
        return prediction

    @property
    def has_state(self) -> bool:
        """Until a call has been answered, there is nothing to lose."""
        return self._answered > 0

    def close(self) -> None:
        self._closed = True
        self._hang_up()

    def _require_usable(self) -> None:
        if self._closed:
            raise InvalidInput("The stream is closed. Open a new one.")
        if self._pid != os.getpid():
            raise InvalidInput("The stream belongs to the process that opened it. After a fork, open a new one.")

    def _hang_up(self) -> None:
        if self._connection:
            # A forked child may hold the connection too, and closing alone would then not end the stream.
            if self._pid == os.getpid():
                hang_up(self._connection)
            self._connection.close()
            self._connection = None
