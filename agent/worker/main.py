"""The worker's life: load, prove, then answer until the supervisor hangs up."""

import socket
import time

from agent.errors import FieldmodelError, ModelFailure
from agent.wire.frames import Decoder, Frame, Reply, Request, Tensors, encode
from agent.wire.workers import Greeting, WorkerOrders
from agent.worker import loading
from agent.worker.model import Model, Suspect
from model_contracts.tensors import Tensor

_HEARTBEAT = 0.5


class _Line:
    """The socket to the supervisor."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self.quiet_since = time.monotonic()

    def send(self, reply: Reply, tensors: Tensors | None = None) -> None:
        for part in encode(reply, tensors):
            self._channel.sendall(part)

    def beat(self) -> None:
        """Show that a long request is moving, so that it is not taken for a hang."""
        if (now := time.monotonic()) - self.quiet_since > _HEARTBEAT:
            self.quiet_since = now
            self.send(Reply(working=True))


def main(orders: WorkerOrders, channel: socket.socket) -> None:
    line = _Line(channel)
    # Our own code has loaded, so from here on a crash may be the build's fault.
    line.send(Reply(working=True))
    try:
        model, proof = loading.load(orders, line.beat)
    except Exception as error:
        line.send(Reply(result=Greeting(unproved=loading.unproved(error))))
        return
    line.send(Reply(result=Greeting(proof)))
    decoder = Decoder(Request)
    while data := channel.recv(1 << 18):
        for frame in decoder.feed(data):
            line.quiet_since = time.monotonic()
            line.send(*_answer(model, frame))


def _answer(model: Model, frame: Frame[Request]) -> tuple[Reply, Tensors]:
    try:
        outputs, suspect = model.answer(frame.header.signature or "", frame.tensors)
        return Reply(suspect=suspect), {name: Tensor.from_array(array) for name, array in outputs.items()}
    except Exception as error:
        reply = _refusal(error.error if isinstance(error, Suspect) else error)
        reply.suspect = isinstance(error, Suspect)
        return reply, {}


def _refusal(error: Exception) -> Reply:
    return Reply.of_error(error if isinstance(error, FieldmodelError) else ModelFailure(loading.describe(error)))
