"""The decoders and encoders as plain functions, with no daemon and no offload process."""

import json
from contextlib import contextmanager
from functools import partial
from unittest import mock

from agent.frontends import json_reader, message_pieces, protobuf
from agent.frontends.gateway import Gateway
from agent.frontends.inference import rest as inference_rest
from agent.frontends.json_reader import JsonBody
from agent.frontends.message_pieces import MessagePieces
from agent.frontends.tfserving import json_examples
from agent.frontends.tfserving import rest as tfserving_rest
from agent.serving.plane import DataPlane

ROOM = 1 << 20


class _NoOffload:
    async def run(self, effort, function, *arguments):
        return function(*arguments)


GATEWAY = Gateway(DataPlane(), _NoOffload(), (), ROOM)


def finish(coroutine):
    """Run one that never has to wait, though it may let others have a turn."""
    try:
        while coroutine.send(None) is None:
            pass
    except StopIteration as end:
        return end.value
    raise AssertionError("It waited.")


@contextmanager
def in_pieces(size):
    """Treat every body and message of more than `size` bytes as a long one."""
    with (
        mock.patch.multiple(json_reader, PIECE=size, _LEAST_RUN=0),
        mock.patch.multiple(protobuf, _SMALL_MESSAGE=size, _PIECE=size, _RUN=size + protobuf._LONGEST_HEAD),
    ):
        yield


def arrived(data, size):
    """A message as the gRPC port holds a long one."""
    pieces = MessagePieces()
    with mock.patch.object(message_pieces, "_PIECE", size):
        for at in range(0, len(data), size):
            pieces.add(data[at : at + size])
    return pieces.finish()


async def _arriving(given):
    text = given if isinstance(given, bytes) else json.dumps(given).encode()
    for at in range(0, len(text), json_reader.PIECE):
        yield text[at : at + json_reader.PIECE]


def _read(given, protocol, signatures, read):
    with GATEWAY.budget() as share:
        body = JsonBody(GATEWAY, share, protocol.TENSORS_AT, partial(protocol.float16_values, signatures))
        call = read(finish(body.read(_arriving(given))))
        return call, finish(body.join(call.tensors))


def read_examples(given):
    """The serialized Examples of a classify or regress call."""
    with GATEWAY.budget() as share:
        return list(finish(json_examples.read(GATEWAY, share, _arriving(given)))[1].to_array())


def read_predict(given, *signatures):
    """The tensors of TensorFlow Serving's JSON, which is given as text or as a document."""
    return _read(given, tfserving_rest, signatures, lambda outline: tfserving_rest.read_predict(outline, signatures))[1]


def read_infer(given, binary=b"", signatures=()):
    """The tensors of Open Inference's JSON. As much of `binary` follows as it asks for."""
    (call, _, sizes), tensors = _read(given, inference_rest, signatures, inference_rest.read_infer)
    call.tensors.update(tensors)
    inference_rest.attach_binary(call, sizes, memoryview(binary)[: sum(sizes.values())])
    return call.tensors
