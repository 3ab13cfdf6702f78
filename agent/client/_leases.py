"""What both kinds of lease share."""

import copy
from typing import Any

from agent.client._connections import Call, ConnectionPool
from agent.client._lanes import LanePool
from agent.client._predictions import PredictCall
from agent.errors import InvalidInput
from agent.host.transport import Connection
from agent.ipc.frames import Reply, Request
from agent.media.dataframes import described_arrays, is_data_frame


class LeaseState:
    def __init__(self, pool: ConnectionPool, lanes: LanePool, request: Request) -> None:
        self._pool = pool
        self._lanes = lanes
        self._request = request
        self.version = 0
        self.workers = 0
        self._id: str | None = None
        # The lease lasts as long as this does.
        self._connection: Connection | None = None
        self._description: dict[str, Any] = {}

    def lease_call(self, timeout: float | None) -> Call:
        call = Call(self._pool, (self._request, {}), timeout)
        call.keeps_connection = True
        return call

    def accept(self, call: Call, reply: Reply) -> None:
        reply.raise_error()
        self._hang_up()
        self._description = dict(reply.result)
        self._connection = call.connection
        self._id = self._description.pop("lease")
        self.workers = self._description.pop("workers")
        self.version = self._description["version"]
        # If it must be taken again, it is on the same version.
        self._request.version = self.version

    def describe(self) -> dict[str, Any]:
        return copy.deepcopy(self._description)

    def call(self, inputs: Any, signature: str | None, timeout: float | None) -> PredictCall:
        if self._id is None:
            raise InvalidInput("The lease is closed. Take a new one.")
        if is_data_frame(inputs):
            inputs = described_arrays(inputs, self._description, signature)
        return PredictCall(self._pool, (self._request.model, self._id), inputs, None, signature, timeout)

    def is_current(self, call: PredictCall) -> bool:
        """Whether `call` used the lease as it is now. False once another caller has taken it again."""
        return call.key[1] == self._id

    def close(self) -> None:
        self._hang_up()
        self._connection = None
        self._id = None

    def _hang_up(self) -> None:
        if self._connection:
            self._lanes.drop((self._request.model, self._id))
            self._connection.close()
