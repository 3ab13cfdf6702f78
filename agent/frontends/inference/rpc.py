"""The Open Inference Protocol over gRPC: its methods, and tensors as its messages hold them.

A caller's requests differ only in their raw tensors and ids, and so do its replies. What is worked out from the rest is
remembered. It follows from the arguments alone, and not from any model, so it cannot be out of date.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial

from agent.errors import InvalidInput
from agent.frontends import protobuf, values
from agent.frontends.gateway import MAX_TENSORS, Gateway, Target, parse_version
from agent.frontends.inference import calls
from agent.frontends.inference.calls import InferCall
from agent.frontends.message_pieces import MessagePieces
from agent.frontends.routes import RpcConverting, RpcEntry, RpcReply, RpcRequest, RpcStream
from agent.protos import inference_pb2 as pb
from agent.serving.plane import Answer
from model_contracts.tensors import ITEM_SIZES, STRING, Buffer, Tensor

# The field that holds the values of each type. The protocol has none for float16.
_TYPED_FIELDS = {
    "bool": "bool_contents", "float32": "fp32_contents", "float64": "fp64_contents", STRING: "bytes_contents",
    "int8": "int_contents", "int16": "int_contents", "int32": "int_contents", "int64": "int64_contents",
    "uint8": "uint_contents", "uint16": "uint_contents", "uint32": "uint_contents", "uint64": "uint64_contents",
}  # fmt: skip
_RAW = "raw_input_contents"
_LIFTED = {"inputs", "contents", _RAW, *_TYPED_FIELDS.values()}
_RAW_NUMBER = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_ID_NUMBER = pb.ModelInferRequest.ID_FIELD_NUMBER
_REMEMBERED = 128

# A tensor's name, type and shape, and its size in bytes.
_Described = tuple[str, str, tuple[int, ...], int]


async def _infer(gateway: Gateway, request: RpcRequest) -> RpcReply:
    usual = None if request.pieces else read_raw(request.data)
    if usual:
        target, call = usual
    else:
        target, call = await read_infer(gateway, request.pieces or request.data)
        protobuf.let_go(request.data, call.tensors.values())
    if request.timeout:
        target = target._replace(timeout=request.timeout)
    answer = await calls.infer(gateway, target, call)
    return RpcReply(_write_infer(target.model, call.id, answer), answer.version, [answer.id])


async def _infer_in_stream(gateway: Gateway, request: RpcRequest) -> RpcReply:
    reply = await _infer(gateway, request)
    number = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
    return RpcReply(protobuf.bytes_field(number, *reply.parts), reply.version)


def _failure_in_stream(request: Buffer, message: str) -> RpcReply:
    """It may be given only the start of the request."""
    reply = pb.ModelStreamInferResponse(error_message=message)
    with suppress(InvalidInput):
        request_id = protobuf.parse_inline(pb.RequestId, protobuf.whole_fields(request)).id
        reply.infer_response = pb.ModelInferResponse(id=request_id).SerializeToString()
    return RpcReply.of(reply)


async def _server_live(gateway: Gateway, request: RpcRequest) -> RpcReply:
    return RpcReply.of(pb.HealthResponse(healthy=True))


async def _server_ready(gateway: Gateway, request: RpcRequest) -> RpcReply:
    return RpcReply.of(pb.HealthResponse(healthy=gateway.all_are_ready()))


async def _model_ready(gateway: Gateway, request: RpcRequest) -> RpcReply:
    target = _target(request)
    return RpcReply.of(pb.HealthResponse(healthy=gateway.is_ready(target.model, target.version)))


async def _server_metadata(gateway: Gateway, request: RpcRequest) -> RpcReply:
    return RpcReply.of(pb.ServerMetadataResponse(**calls.server_metadata()))


async def _model_metadata(gateway: Gateway, request: RpcRequest) -> RpcReply:
    metadata = await calls.model_metadata(gateway, _target(request))
    return RpcReply.of(pb.ModelMetadataResponse(**metadata))


async def _model_config(gateway: Gateway, request: RpcRequest) -> RpcReply:
    config = await calls.model_config(gateway, _target(request))
    return RpcReply.of(pb.ModelConfigResponse(config=config))


async def _repository_index(gateway: Gateway, request: RpcRequest) -> RpcReply:
    return RpcReply.of(pb.RepositoryIndexResponse(models=calls.repository_index(gateway)))


_needs_converting = partial(protobuf.needs_converting, pb.ModelInferRequest)
SERVICES: dict[str, dict[str, RpcEntry]] = {
    "inference.GRPCInferenceService": {
        "ModelInfer": RpcConverting(_infer, _needs_converting),
        "ModelStreamInfer": RpcConverting(RpcStream(_infer_in_stream, _failure_in_stream), _needs_converting),
        "ServerLive": _server_live,
        "ServerReady": _server_ready,
        "ModelReady": _model_ready,
        "ServerMetadata": _server_metadata,
        "ModelMetadata": _model_metadata,
        "ModelConfig": _model_config,
        "RepositoryIndex": _repository_index,
    }
}


def _target(request: RpcRequest) -> Target:
    message = protobuf.parse_inline(pb.ModelRequest, request.data)
    return Target(message.name, parse_version(message.version))


def read_raw(data: Buffer) -> tuple[Target, InferCall] | None:
    """The usual request, whose tensors are raw and whose other fields are short. Any other gives None."""
    raw: list[memoryview] = []
    ids: list[memoryview] = []
    rest = protobuf.take_out(data, {_RAW_NUMBER: raw, _ID_NUMBER: ids})
    if rest is None or not raw or len(ids) > 1:
        return None
    try:
        request_id = str(ids[0], "utf-8") if ids else ""
    except UnicodeDecodeError:
        return None
    target, call = _read_rest(rest, len(raw))
    tensors = {}
    for index, (name, empty) in enumerate(call.tensors.items()):
        tensors[name] = Tensor(empty.dtype, empty.shape, raw[index])
    return target, InferCall(tensors, call.outputs, call.parameters, request_id)


@lru_cache(_REMEMBERED)
def _read_rest(rest: bytes, raw_count: int) -> tuple[Target, InferCall]:
    """Calls share the result, so nothing may change it."""
    message = protobuf.parse(pb.ModelInferRequest, rest)
    return _read_call(message, [b""] * raw_count, _typed_inputs(message))


def _typed_inputs(message: pb.ModelInferRequest) -> set[int]:
    return {index for index, given in enumerate(message.inputs[:MAX_TENSORS]) if given.contents.ListFields()}


async def read_infer(gateway: Gateway, data: Buffer | MessagePieces) -> tuple[Target, InferCall]:
    if not isinstance(data, MessagePieces) and protobuf.is_short(data):
        return read_whole(memoryview(data))
    room = gateway.max_request
    lifted = await protobuf.lift(pb.ModelInferRequest, data, _LIFTED, room)
    raw = lifted.contents.pop((_RAW,), [])
    typed = {path[1] for path, contents in lifted.contents.items() if any(contents)}
    typed |= {path[1] for path in lifted.strings}
    reading = protobuf.effort_of(pb.ModelInferRequest, lifted.rest)
    target, call = await gateway.convert(reading, read_lifted, memoryview(lifted.rest), len(raw), typed)
    if raw:
        for (name, empty), given in zip(call.tensors.items(), raw, strict=True):
            call.tensors[name] = Tensor(empty.dtype, empty.shape, given.joined())
        return target, call
    for index, (name, empty) in enumerate(call.tensors.items()):
        path = ("inputs", index, "contents", _typed_field(name, empty.dtype))
        if empty.dtype == STRING:
            strings = lifted.strings.get(path, protobuf.Strings())
            content: Buffer = strings.buffer.finish()
            count = strings.count
        else:
            content = await protobuf.read_values(gateway, name[:100], empty.dtype, lifted.contents.get(path, []), room)
            count = len(content) // ITEM_SIZES[empty.dtype]
        calls.check_count(name, empty.shape, count)
        call.tensors[name] = Tensor(empty.dtype, empty.shape, content)
        room -= len(content)
    return target, call


def read_lifted(rest: memoryview, raw_count: int, typed: set[int | str]) -> tuple[Target, InferCall]:
    """Its tensors are empty."""
    return _read_call(protobuf.parse(pb.ModelInferRequest, rest), [b""] * raw_count, typed)


def read_whole(data: memoryview) -> tuple[Target, InferCall]:
    message = protobuf.parse(pb.ModelInferRequest, data)
    target, call = _read_call(message, message.raw_input_contents, _typed_inputs(message))
    if not message.raw_input_contents:
        for given, (name, empty) in zip(message.inputs, call.tensors.items(), strict=True):
            flat = getattr(given.contents, _typed_field(name, empty.dtype))
            calls.check_count(name, empty.shape, len(flat))
            call.tensors[name] = Tensor(empty.dtype, empty.shape, values.pack(name[:100], empty.dtype, flat))
    return target, call


def _read_call(
    message: pb.ModelInferRequest, raw: Sequence[Buffer], typed: Collection[object]
) -> tuple[Target, InferCall]:
    """`typed` has the index of each input that has values in typed fields. Its tensor is empty so far."""
    if max(len(message.inputs), len(message.outputs)) > MAX_TENSORS:
        raise InvalidInput(f"The request has more than {MAX_TENSORS} inputs or outputs.")
    target = Target(message.model_name, parse_version(message.model_version))
    if raw and len(raw) != len(message.inputs):
        raise InvalidInput(f"raw_input_contents has {len(raw)} entries, but there are {len(message.inputs)} inputs.")
    tensors: dict[str, Tensor] = {}
    for index, given in enumerate(message.inputs):
        dtype = calls.check_input(given.name, given.datatype, given.shape, given.parameters, tensors)
        if raw and index in typed:
            raise InvalidInput(f"Input {given.name[:100]!r} has contents, which cannot go with raw_input_contents.")
        tensors[given.name] = Tensor(dtype, tuple(given.shape), raw[index] if raw else b"")
    outputs = [(output.name, _read_parameters(output.parameters)) for output in message.outputs]
    parameters = _read_parameters(message.parameters)
    if type(parameters.get("sequence_id")) is int:
        # It is unsigned, but Triton's clients send it in the signed field.
        parameters["sequence_id"] %= 1 << 64
    return target, InferCall(tensors, outputs, parameters, message.id)


def _typed_field(name: str, dtype: str) -> str:
    if dtype not in _TYPED_FIELDS:
        raise InvalidInput(f"Input {name[:100]!r} is {calls.DATATYPES[dtype]}, which must go in raw_input_contents.")
    return _TYPED_FIELDS[dtype]


def _read_parameters(given: Mapping[str, pb.InferParameter]) -> calls.Parameters:
    """Those that are set to anything but their type's zero."""
    if len(given) > MAX_TENSORS:
        raise InvalidInput(f"The request has more than {MAX_TENSORS} parameters.")
    return {name: value for name, parameter in given.items() for _, value in parameter.ListFields()}


def _write_infer(model: str, request_id: str, answer: Answer) -> list[Buffer]:
    """With the values raw, since tritonclient reads them from nowhere else."""
    prediction_id = answer.id.encode()
    reply_id = request_id.encode() or prediction_id
    outputs = answer.outputs
    described = tuple([(name, tensor.dtype, tensor.shape, len(tensor.data)) for name, tensor in outputs.items()])
    parts: list[Buffer] = list(_reply_outline(model, answer.version, len(prediction_id), len(reply_id), described))
    parts[1::2] = prediction_id, reply_id, *[tensor.data for tensor in outputs.values()]
    return parts


@lru_cache(_REMEMBERED)
def _reply_outline(
    model: str, version: int, prediction_id_size: int, id_size: int, outputs: tuple[_Described, ...]
) -> tuple[bytes, ...]:
    """A reply in parts. Every second one is a gap: for the prediction's id, the reply's id, and each output's bytes."""
    kind = pb.ModelInferResponse
    described = [calls.tensor_metadata(name, dtype, shape) for name, dtype, shape, _ in outputs]
    start = kind(model_name=model, model_version=str(version), outputs=described)
    # An entry of a map is a message whose first field is the key, and whose second is the value.
    key = protobuf.bytes_field(1, calls.ID_PARAMETER.encode())
    text = protobuf.bytes_field(pb.InferParameter.STRING_PARAM_FIELD_NUMBER, bytes(prediction_id_size))
    *entry, _ = protobuf.bytes_field(kind.PARAMETERS_FIELD_NUMBER, *key, *protobuf.bytes_field(2, *text))
    parts = [b"".join([start.SerializeToString(), *entry]), b""]
    parts += protobuf.field_start(kind.ID_FIELD_NUMBER, id_size), b""
    for *_, size in outputs:
        parts += protobuf.field_start(kind.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, size), b""
    return tuple(parts)
