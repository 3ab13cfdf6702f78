"""TensorFlow Serving's gRPC services: their methods, and tensors and examples as their messages hold them."""

import math
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from google.protobuf import json_format

from agent.errors import InvalidInput, TooLarge
from agent.frontends import effort, protobuf, values
from agent.frontends.gateway import MAX_TENSORS, Gateway, Target, check_outputs, signature_named
from agent.frontends.message_pieces import MessagePieces
from agent.frontends.routes import ReplyPart, RpcConverting, RpcEntry, RpcReply, RpcRequest
from agent.frontends.tfserving import calls, examples
from agent.protos import tfserving_pb2 as pb
from model_contracts.build import Build
from model_contracts.tensors import DEFAULT_SIGNATURE, ITEM_SIZES, MAX_RANK, STRING, Buffer, Tensor, pack_strings

# The field of a TensorProto that holds the values of each type.
TYPED_FIELDS = {
    "float16": "half_val", "float32": "float_val", "float64": "double_val", "bool": "bool_val", STRING: "string_val",
    "int8": "int_val", "int16": "int_val", "int32": "int_val", "int64": "int64_val",
    "uint8": "int_val", "uint16": "int_val", "uint32": "uint32_val", "uint64": "uint64_val",
}  # fmt: skip
# On the wire, the typed fields of these are laid out exactly as our tensors are.
_PACKED_AS_IS = ("float32", "float64", "bool")
_LIFTED = {"inputs", "value", "tensor_content", *TYPED_FIELDS.values()}
# Other values are written about this many at a time.
_PIECE = 1 << 16
_DTYPES = {pb.DataType.Value(name): dtype for dtype, name in calls.DATA_TYPES.items()}
_METHODS: dict[str, examples.Method] = {
    f"{calls.METHOD_PREFIX}classify": "classify",
    f"{calls.METHOD_PREFIX}regress": "regress",
}
_RESULT_FIELDS = {
    "classify": pb.InferenceResult.CLASSIFICATION_RESULT_FIELD_NUMBER,
    "regress": pb.InferenceResult.REGRESSION_RESULT_FIELD_NUMBER,
}
_EXAMPLE_LISTS = (pb.Input.EXAMPLE_LIST_FIELD_NUMBER, pb.Input.EXAMPLE_LIST_WITH_CONTEXT_FIELD_NUMBER)
_EXAMPLE = pb.Input.ExampleList.EXAMPLES_FIELD_NUMBER

_WithInput = TypeVar("_WithInput", pb.ExamplesRequest, pb.MultiInferenceRequest)


class PredictMessage(NamedTuple):
    target: Target
    signature: str
    output_filter: list[str]
    tensors: dict[str, Tensor]


async def _predict(gateway: Gateway, request: RpcRequest) -> RpcReply:
    call = await read_predict(gateway, request.pieces or request.data)
    protobuf.let_go(request.data, call.tensors.values())
    target = call.target._replace(timeout=request.timeout)
    live = await gateway.find(target)
    signature = signature_named(live.build.signatures, call.signature)
    check_outputs(signature, call.output_filter)
    version, outputs, prediction_id, _ = await calls.predict(gateway, target, signature, call.tensors)
    # To make room for the reply.
    call.tensors.clear()
    reply = pb.PredictResponse(model_spec=_answered_by(target.model, call.signature, version))
    parts: list[ReplyPart] = [reply.SerializeToString()]
    for name, tensor in outputs.items():
        if not call.output_filter or name in call.output_filter:
            # An entry of a map is a message whose first field is the key, and whose second is the value.
            key = protobuf.bytes_field(1, name.encode())
            value = protobuf.bytes_field(2, *await write_tensor(gateway, tensor))
            parts += protobuf.bytes_field(pb.PredictResponse.OUTPUTS_FIELD_NUMBER, *key, *value)
    return RpcReply.of_parts(parts, version, [prediction_id])


async def _classify_or_regress(method: examples.Method, gateway: Gateway, request: RpcRequest) -> RpcReply:
    message, data = await _split_input(gateway, pb.ExamplesRequest, request.data)
    given = await _examples_in(gateway, request, data)
    spec = message.model_spec
    target = _target(spec, request.timeout)
    version, results, prediction_id = await examples.infer(gateway, target, spec.signature_name, method, given)
    del given
    result = await _result_field(gateway, pb.ExamplesResponse.RESULT_FIELD_NUMBER, results)
    reply = pb.ExamplesResponse(model_spec=_answered_by(spec.name, spec.signature_name, version))
    return RpcReply.of_parts([*result, reply.SerializeToString()], version, [prediction_id])


async def _multi_inference(gateway: Gateway, request: RpcRequest) -> RpcReply:
    message, data = await _split_input(gateway, pb.MultiInferenceRequest, request.data)
    _check_tasks(message.tasks)
    target = _target(message.tasks[0].model_spec, request.timeout)
    given = await _examples_in(gateway, request, data)

    async def run_tasks(pinned: Target, build: Build) -> RpcReply:
        parts: list[ReplyPart] = []
        ids = []
        for task in message.tasks:
            result, prediction_id = await _run_task(gateway, pinned, task, given)
            parts += protobuf.bytes_field(pb.MultiInferenceResponse.RESULTS_FIELD_NUMBER, *result)
            ids.append(prediction_id)
        return RpcReply.of_parts(parts, pinned.version, ids)

    return await gateway.on_one_version(target, run_tasks)


async def _metadata(gateway: Gateway, request: RpcRequest) -> RpcReply:
    message = protobuf.parse_inline(pb.GetModelMetadataRequest, request.data)
    if list(message.metadata_field[:2]) != ["signature_def"]:
        raise InvalidInput("metadata_field must be ['signature_def'], the only one that there is.")
    live = await gateway.find(_target(message.model_spec, request.timeout))
    signatures = pb.SignatureDefMap()
    json_format.ParseDict(calls.signature_def_map(live.build.signatures), signatures, ignore_unknown_fields=True)
    reply = pb.GetModelMetadataResponse(model_spec={"name": live.name, "version": {"value": live.version}})
    packed = reply.metadata["signature_def"]
    packed.type_url = "type.googleapis.com/tensorflow.serving.SignatureDefMap"
    packed.value = signatures.SerializeToString()
    return RpcReply.of(reply, live.version)


async def _status(gateway: Gateway, request: RpcRequest) -> RpcReply:
    message = protobuf.parse_inline(pb.GetModelStatusRequest, request.data)
    live = await gateway.find(_target(message.model_spec, request.timeout))
    status = pb.ModelVersionStatus(version=live.version, state="AVAILABLE", status={})
    return RpcReply.of(pb.GetModelStatusResponse(model_version_status=[status]), live.version)


SERVICES: dict[str, dict[str, RpcEntry]] = {
    "tensorflow.serving.PredictionService": {
        "Predict": RpcConverting(_predict, partial(protobuf.needs_converting, pb.PredictRequest)),
        "Classify": partial(_classify_or_regress, "classify"),
        "Regress": partial(_classify_or_regress, "regress"),
        "MultiInference": _multi_inference,
        "GetModelMetadata": _metadata,
    },
    "tensorflow.serving.ModelService": {"GetModelStatus": _status},
}


def _target(spec: pb.ModelSpec, timeout: float | None = None) -> Target:
    if not spec.name:
        raise InvalidInput("The request names no model. Set model_spec.name.")
    version = spec.version.value if spec.HasField("version") else None
    return Target(spec.name, version, spec.version_label or None, timeout)


def _answered_by(model: str, signature: str, version: int) -> pb.ModelSpec:
    return pb.ModelSpec(name=model, version={"value": version}, signature_name=signature or DEFAULT_SIGNATURE)


async def read_predict(gateway: Gateway, data: Buffer | MessagePieces) -> PredictMessage:
    room = gateway.max_request
    if not isinstance(data, MessagePieces) and protobuf.is_short(data):
        return read_whole(memoryview(data), room)
    lifted = await protobuf.lift(pb.PredictRequest, data, _LIFTED, room)
    reading = protobuf.effort_of(pb.PredictRequest, lifted.rest)
    call = await gateway.convert(reading, read_rest, memoryview(lifted.rest))
    for name, empty in call.tensors.items():
        path = ("inputs", lifted.entries["inputs", name], "value")
        raw = lifted.contents.get((*path, "tensor_content"), [None])[-1]
        field = (*path, TYPED_FIELDS[empty.dtype])
        if raw:
            tensor = _with_content(name[:100], empty, raw.joined())
        elif empty.dtype == STRING:
            tensor = _filled(name[:100], empty, lifted.strings.get(field, protobuf.Strings()), room)
        else:
            contents = lifted.contents.get(field, [])
            given = await protobuf.read_values(gateway, name[:100], _held_as(empty.dtype), contents, room)
            tensor = _filled(name[:100], empty, given, room)
        call.tensors[name] = tensor
        room -= len(tensor.data)
    return call


def read_rest(data: memoryview) -> PredictMessage:
    """Of a message whose values have been lifted. Its tensors are empty."""
    message = protobuf.parse(pb.PredictRequest, data)
    call = _read_call(message)
    for name, proto in message.inputs.items():
        call.tensors[name] = _read_empty(name[:100], proto)
    return call


def read_whole(data: memoryview, room: int) -> PredictMessage:
    """`room` is the most that its tensors may come to."""
    message = protobuf.parse(pb.PredictRequest, data)
    call = _read_call(message)
    for name, proto in message.inputs.items():
        tensor = _read_empty(name[:100], proto)
        if raw := proto.tensor_content:
            tensor = _with_content(name[:100], tensor, raw)
        elif tensor.dtype == STRING:
            tensor = _filled(name[:100], tensor, protobuf.Strings.of(proto.string_val, room), room)
        else:
            flat = getattr(proto, TYPED_FIELDS[tensor.dtype])
            tensor = _filled(name[:100], tensor, values.pack(name[:100], _held_as(tensor.dtype), flat), room)
        call.tensors[name] = tensor
        room -= len(tensor.data)
    return call


def _read_call(message: pb.PredictRequest) -> PredictMessage:
    """With no tensors so far."""
    target = _target(message.model_spec)
    if max(len(message.inputs), len(message.output_filter)) > MAX_TENSORS:
        raise InvalidInput(f"The request has more than {MAX_TENSORS} inputs or outputs.")
    return PredictMessage(target, message.model_spec.signature_name, list(message.output_filter), {})


def _read_empty(name: str, proto: pb.TensorProto) -> Tensor:
    if proto.dtype not in _DTYPES:
        known = ", ".join(calls.DATA_TYPES.values())
        raise InvalidInput(f"Input {name!r} has TensorFlow's dtype {proto.dtype}. Use one of: {known}.")
    dtype = _DTYPES[proto.dtype]
    dims = proto.tensor_shape.dim
    if len(dims) > MAX_RANK or proto.tensor_shape.unknown_rank or any(dim.size < 0 for dim in dims):
        raise InvalidInput(f"The shape of input {name!r} must be at most {MAX_RANK} sizes, none unknown.")
    return Tensor(dtype, tuple(dim.size for dim in dims), b"")


def _with_content(name: str, empty: Tensor, content: Buffer) -> Tensor:
    if empty.dtype == STRING:
        raise InvalidInput(f"Input {name!r} holds strings, which go in string_val and not in tensor_content.")
    return Tensor(empty.dtype, empty.shape, content)


def _filled(name: str, empty: Tensor, given: Buffer | protobuf.Strings, room: int) -> Tensor:
    """As in TensorFlow, the last value stands for all that are left out."""
    last: Buffer
    if isinstance(given, protobuf.Strings):
        count = given.count
        last_at = given.last_at
        given = given.buffer.finish()
        last = given[last_at:] or pack_strings([b""])
    else:
        size = ITEM_SIZES[empty.dtype]
        count = len(given) // size
        last = bytes(given[-size:]) or bytes(size)
    left_out = math.prod(empty.shape) - count
    if left_out < 0:
        raise InvalidInput(f"Input {name!r} has {count} values, too many for its shape {list(empty.shape)}.")
    if len(given) + len(last) * left_out > room:
        raise TooLarge(f"With input {name!r} the tensors pass the limit. Send fewer rows, or raise max_request.")
    return Tensor(empty.dtype, empty.shape, b"".join([given, bytes(last) * left_out]) if left_out else given)


async def write_tensor(gateway: Gateway, tensor: Tensor) -> list[ReplyPart]:
    """A TensorProto in parts, with its values in the typed field, since clients read that directly."""
    shape = {"dim": [{"size": size} for size in tensor.shape]}
    proto = pb.TensorProto(dtype=calls.DATA_TYPES[tensor.dtype], tensor_shape=shape)
    parts: list[ReplyPart] = [proto.SerializeToString()]
    number = proto.DESCRIPTOR.fields_by_name[TYPED_FIELDS[tensor.dtype]].number
    if tensor.dtype in _PACKED_AS_IS:
        return parts + protobuf.bytes_field(number, tensor.data)
    if tensor.dtype == STRING:
        return [*parts, await protobuf.strings_field(number, tensor.data)]
    # A repeated field that comes several times is read as one.
    flat = Tensor(tensor.dtype, (math.prod(tensor.shape),), tensor.data)
    pieces = values.split(flat, max(effort.rows_within(_PIECE, [flat]), 1))
    return parts + await protobuf.written(partial(_write_piece, gateway), pieces, len(tensor.data))


async def _write_piece(gateway: Gateway, piece: Tensor) -> bytes:
    return await gateway.convert(effort.of_tensors([piece]) // 4, write_values, piece)


def write_values(tensor: Tensor) -> bytes:
    proto = pb.TensorProto()
    getattr(proto, TYPED_FIELDS[tensor.dtype]).extend(values.unpack(_held_as(tensor.dtype), tensor.data))
    return bytes(proto.SerializeToString())


def _held_as(dtype: str) -> str:
    """half_val holds bit patterns."""
    return "uint16" if dtype == "float16" else dtype


def _check_tasks(tasks: Sequence[pb.InferenceTask]) -> None:
    if not 0 < len(tasks) <= MAX_TENSORS or len({task.model_spec.name for task in tasks}) > 1:
        raise InvalidInput(f"The request must have from 1 to {MAX_TENSORS} tasks, all for one model.")
    if len({task.model_spec.signature_name or DEFAULT_SIGNATURE for task in tasks}) < len(tasks):
        raise InvalidInput("Two tasks name the same signature.")
    if any(task.method_name not in _METHODS for task in tasks):
        raise InvalidInput(f"Each task's method_name must be {' or '.join(_METHODS)}.")


async def _run_task(
    gateway: Gateway, target: Target, task: pb.InferenceTask, given: Tensor
) -> tuple[list[ReplyPart], str]:
    """An InferenceResult in parts, and the prediction's id."""
    spec = task.model_spec
    method = _METHODS[task.method_name]
    version, results, prediction_id = await examples.infer(gateway, target, spec.signature_name, method, given)
    start = pb.InferenceResult(model_spec=_answered_by(spec.name, spec.signature_name, version))
    return [start.SerializeToString(), *await _result_field(gateway, _RESULT_FIELDS[method], results)], prediction_id


async def _split_input(gateway: Gateway, kind: type[_WithInput], data: Buffer) -> tuple[_WithInput, memoryview]:
    """The request, and its serialized Input."""
    if protobuf.is_short(data):
        message = protobuf.parse(kind, data)
        return message, memoryview(message.input)
    lifted = await protobuf.lift(kind, data, ("input",), gateway.max_request)
    inputs = lifted.contents.get(("input",), [MessagePieces()])
    return protobuf.parse_inline(kind, lifted.rest), inputs[-1].joined()


async def _examples_in(gateway: Gateway, request: RpcRequest, data: memoryview) -> Tensor:
    tensor = await read_examples(data, gateway.max_request)
    data.release()
    protobuf.let_go(request.data, [tensor])
    return tensor


async def read_examples(data: memoryview, max_bytes: int) -> Tensor:
    """From an Input. Each example is copied once, straight to its place, with the context before it."""
    lists: dict[int, list[memoryview]] = {}
    async for number, content in protobuf.each_string(pb.Input, data):
        if number in _EXAMPLE_LISTS:
            # A message that comes several times is read as one.
            lists.setdefault(number, []).append(content)
            if len(lists[number]) > MAX_TENSORS:
                raise TooLarge(f"The list of examples comes in more than {MAX_TENSORS} parts.")
    parts = lists.get(pb.Input.EXAMPLE_LIST_WITH_CONTEXT_FIELD_NUMBER) or lists.get(pb.Input.EXAMPLE_LIST_FIELD_NUMBER)
    # The context follows the examples.
    context: Buffer = b""
    count = 0
    size = 0
    async for number, content in _entries(parts or []):
        if number == pb.Input.ExampleList.CONTEXT_FIELD_NUMBER:
            context = content
        elif number == _EXAMPLE:
            count += 1
            size += 4 + len(content)
    examples.check_count(count, len(context), max_bytes)
    strings = protobuf.Strings(min(size + count * len(context), max_bytes))
    async for number, content in _entries(parts or []):
        if number == _EXAMPLE:
            strings.add(content, context)
    return Tensor(STRING, (count,), strings.buffer.finish())


async def _entries(lists: Sequence[memoryview]) -> AsyncIterator[tuple[int, memoryview]]:
    for part in lists:
        async for entry in protobuf.each_string(pb.Input, part):
            yield entry


async def _result_field(gateway: Gateway, number: int, results: examples.ExampleResults) -> list[ReplyPart]:
    """A repeated field that comes several times is read as one, so the rows are written a piece at a time."""

    async def write(piece: examples.ExampleResults) -> bytes:
        return await gateway.convert(piece.effort, write_results, piece)

    size = sum(len(tensor.data) for tensor in results.tensors)
    return protobuf.bytes_field(number, *await protobuf.written(write, results.pieces(), size))


def write_results(results: examples.ExampleResults) -> bytes:
    rows = examples.rows_of(results)
    if results.method == "regress":
        return bytes(pb.RegressionResult(regressions=[{"value": value} for value in rows]).SerializeToString())
    classifications = [{"classes": [{"label": label, "score": score} for label, score in row]} for row in rows]
    return bytes(pb.ClassificationResult(classifications=classifications).SerializeToString())
