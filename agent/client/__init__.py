"""Calls the daemon on this device. Needs only numpy and msgspec; docs/client.md is its manual."""

from agent.client._async import AsyncClient, AsyncLease, AsyncStream
from agent.client._blocking import Client, Lease, Stream
from agent.client._predictions import Prediction
from agent.errors import (
    Busy,
    DeadlineExceeded,
    FieldmodelError,
    InvalidInput,
    ModelFailure,
    NotFound,
    PermissionDenied,
    ProtocolError,
    StateLost,
    TooLarge,
    Unavailable,
)

__all__ = [
    "AsyncClient", "AsyncLease", "AsyncStream", "Busy", "Client", "DeadlineExceeded", "FieldmodelError", "InvalidInput",
    "Lease", "ModelFailure", "NotFound", "PermissionDenied", "Prediction", "ProtocolError", "StateLost", "Stream",
    "TooLarge", "Unavailable",
]  # fmt: skip
