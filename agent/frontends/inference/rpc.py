"""The Open Inference Protocol over gRPC: its methods, and tensors as its messages hold them."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from agent.errors import InvalidInput
from agent.frontends import protobuf, values
from agent.frontends.gateway import MAX_TENSORS, Gateway, Target, parse_version
from agent.frontends.inference import calls
from agent.frontends.inference.calls import InferCall
from agent.frontends.offload import INLINE_EFFORT
from agent.frontends.routes import RpcMethod, RpcReply, RpcRequest, RpcStream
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
_LIFTED = {_RAW, *_TYPED_FIELDS.values()}


async def _infer(gateway: Gateway, request: RpcRequest) -> RpcReply:
    target, call = await read_infer(gateway, request.data)
    answer = await calls.infer(gateway, target._replace(timeout=request.timeout), call)
    return RpcReply(_write_infer(target.model, call.id, answer), answer.version, [answer.id])


async def _infer_in_stream(gateway: Gateway, request: RpcRequest) -> RpcReply:
    reply = await _infer(gateway, request)
    number = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
    return RpcReply(protobuf.bytes_field(number, *reply.parts), reply.version)


def _failure_in_stream(request: bytes, message: str) -> RpcReply:
    reply = pb.ModelStreamInferResponse(error_message=message)
    with suppress(InvalidInput):
        request_id = protobuf.parse_inline(pb.RequestId, request).id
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


SERVICES: dict[str, dict[str, RpcMethod | RpcStream]] = {
    "inference.GRPCInferenceService": {
        "ModelInfer": _infer,
        "ModelStreamInfer": RpcStream(_infer_in_stream, _failure_in_stream),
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


async def read_infer(gateway: Gateway, data: bytes) -> tuple[Target, InferCall]:
    reading = protobuf.effort_of(pb.ModelInferRequest, data)
    rest, lifted = protobuf.lift(pb.ModelInferRequest, data, _LIFTED)
    if not lifted or protobuf.effort_of(pb.ModelInferRequest, rest) > INLINE_EFFORT:
        return await gateway.convert(reading, read_whole, data)
    message = protobuf.parse(pb.ModelInferRequest, rest)
    raw = lifted.get((_RAW,), [])
    typed = {path[1] for path, contents in lifted.items() if path != (_RAW,) and any(contents)}
    target, call = _read_call(message, raw, typed)
    if raw:
        return target, call
    room = gateway.max_request
    for index, (name, empty) in enumerate(call.tensors.items()):
        contents = lifted.get(("inputs", index, "contents", _typed_field(name, empty.dtype)), [])
        content = await protobuf.read_values(gateway, name[:100], empty.dtype, contents, room)
        count = len(contents) if empty.dtype == STRING else len(content) // ITEM_SIZES[empty.dtype]
        calls.check_count(name, empty.shape, count)
        call.tensors[name] = Tensor(empty.dtype, empty.shape, content)
        room -= len(content)
    return target, call


def read_whole(data: bytes) -> tuple[Target, InferCall]:
    message = protobuf.parse(pb.ModelInferRequest, data)
    typed = {index for index, given in enumerate(message.inputs[:MAX_TENSORS]) if given.contents.ListFields()}
    target, call = _read_call(message, message.raw_input_contents, typed)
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
    version, outputs, prediction_id, _ = answer
    described = [calls.tensor_metadata(name, tensor.dtype, tensor.shape) for name, tensor in outputs.items()]
    reply = pb.ModelInferResponse(
        model_name=model, model_version=str(version), id=request_id or prediction_id, outputs=described
    )
    reply.parameters[calls.ID_PARAMETER].string_param = prediction_id
    parts: list[Buffer] = [reply.SerializeToString()]
    for tensor in outputs.values():
        parts += protobuf.bytes_field(pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, tensor.data)
    return parts
