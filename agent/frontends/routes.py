"""What a protocol gives the HTTP and gRPC servers. An adapter needs neither library."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agent.frontends import values
from agent.frontends.gateway import Gateway
from model_contracts.tensors import Buffer

# The version that answered, as an HTTP header and as gRPC trailing metadata.
VERSION_HEADER = "fieldmodel-version"


class Call(NamedTuple):
    # The named groups of the route's pattern.
    path: Mapping[str, Any]
    headers: Mapping[str, str]
    body: memoryview


@dataclass
class Response:
    parts: Sequence[Buffer] = ()
    version: int | None = None
    status: int = 200
    content_type: str = "application/json"
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, document: Any, version: int | None = None, status: int = 200) -> "Response":
        return cls([values.dump(document)], version, status)


class Route(NamedTuple):
    method: str
    pattern: str
    handle: Callable[[Gateway, Call], Awaitable[Response]]


# Takes a serialized request and the seconds left. Gives a serialized reply, and the version that answered.
Procedure = Callable[[Gateway, bytes, float | None], Awaitable[tuple[bytes, int | None]]]
