"""The ways to get an answer. Each goes from an array to an array, and all of that is timed.

Libraries are imported on use, in the caller's process. The process that weighs the servers then shares none of their
pages, which would lower their PSS.
"""

import itertools
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.cache import REPO
from benchmarks.models import MODELS

# Takes rows. Gives the answer, and the version that gave it.
Ask = Callable[[Any], tuple[Any, int]]


@dataclass(frozen=True)
class Route:
    server: str
    protocol: str
    model: str
    # A socket's path, HOST:PORT, or with no server the model's files.
    address: str = ""
    threads: int = 1
    # In each call.
    rows: int = 1
    fp16: bool = False
    # Names under which the daemon has copies of the model. `Client` calls them in turn.
    copies: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.server}/{self.protocol}"

    @property
    def has_server(self) -> bool:
        return self.protocol in ("client", "buffer", "http", "grpc")

    def knock(self) -> None:
        """Raises OSError unless something listens. It costs next to nothing, so it can be done often."""
        if self.protocol in ("client", "buffer"):
            with socket.socket(socket.AF_UNIX) as probe:
                probe.connect(self.address)
        elif self.has_server:
            host, port = self.address.split(":")
            socket.create_connection((host, int(port))).close()

    def open(self) -> Ask:
        if self.server == "pytorch" or self.protocol == "engine":
            from benchmarks.gpu import contenders

            return contenders.engine(self) if self.protocol == "engine" else contenders.pytorch(self)
        return _OPENERS[self.protocol](self)


def _client(route: Route) -> Ask:
    from agent.client import Client

    client = Client(route.address)
    model = MODELS[route.model]
    names = itertools.cycle(route.copies or [model.served_as])

    def ask(rows):
        result = client.predict(next(names), rows)
        return result.outputs[model.output], result.version

    return ask


def _buffer(route: Route) -> Ask:
    """Each input lies in a buffer of its own from its first call on, as if a camera had written it there."""
    from agent.client import Client

    client = Client(route.address)
    model = MODELS[route.model]
    buffers = {}

    def ask(rows):
        if id(rows) not in buffers:
            buffers[id(rows)] = client.buffer(rows.shape, rows.dtype)
            buffers[id(rows)][...] = rows
        result = client.predict(model.served_as, buffers[id(rows)])
        return result.outputs[model.output], result.version

    return ask


def _triton(route: Route) -> Ask:
    if (folder := str(REPO / ".tools/clients")) not in sys.path:
        sys.path.append(folder)
    if route.protocol == "grpc":
        import tritonclient.grpc as library

        # Or a new channel would inherit an old one's back-off, and be late to notice a restart.
        client = library.InferenceServerClient(route.address, channel_args=[("grpc.use_local_subchannel_pool", 1)])
    else:
        import tritonclient.http as library

        client = library.InferenceServerClient(route.address)
    model = MODELS[route.model]
    given = library.InferInput(model.input, [route.rows, *model.shape], "FP32")

    def ask(rows):
        given.set_data_from_numpy(rows)
        result = client.infer(model.served_as, [given])
        response = result.get_response()
        version = response.model_version if route.protocol == "grpc" else response["model_version"]
        return result.as_numpy(model.output), int(version or 1)

    return ask


def _bare(route: Route) -> Ask:
    from benchmarks.rivals import runtimes

    run = runtimes.load("litert", route.address, route.threads)
    return lambda rows: (run(rows), 1)


def _copy(route: Route) -> Ask:
    """One copy of the frame into memory that is already mapped, and then the pixels that the model would read."""
    import numpy as np

    model = MODELS[route.model]
    room = np.ones((1, *model.shape), model.dtype)

    def ask(rows):
        np.copyto(room, rows)
        return room[:, ::540, ::960].copy(), 1

    return ask


_OPENERS = {"client": _client, "buffer": _buffer, "http": _triton, "grpc": _triton, "litert": _bare, "copy": _copy}
