"""The Open Inference Protocol over REST: its routes, and their bodies.

With the binary extension, the body of an infer call or reply is JSON, followed by the bytes of some of its tensors.
"""

import math
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import lru_cache, partial
from typing import Annotated, Any, NamedTuple, cast

import msgspec

from agent.errors import InvalidInput
from agent.frontends import effort, json_reader, json_writer, pictures, values
from agent.frontends.gateway import MAX_TENSORS, Gateway, Target, parse_version
from agent.frontends.inference import calls
from agent.frontends.inference.calls import InferCall
from agent.frontends.json_reader import JsonBody, Outline, TensorParts
from agent.frontends.json_writer import Column, LongAnswer, Piece
from agent.frontends.routes import HttpRequest, HttpResponse, HttpRoute
from agent.serving.plane import Answer
from model_contracts.tensors import Buffer, Signature, Tensor

_MODEL = r"/v2/models/(?P<model>[^/]+)(?:/versions/(?P<version>[^/]+))?"
_JSON_LENGTH = "Inference-Header-Content-Length"
_JSON_LENGTH_KEY = _JSON_LENGTH.lower()
_JSON_LENGTH_LINE = _JSON_LENGTH.encode() + b": %d\r\n"
_BETWEEN_IDS = b',"parameters":{"%b":' % calls.ID_PARAMETER.encode()
_BINARY = b"application/octet-stream"
# Callers repeat themselves, so what is worked out from JSON of up to this many bytes is kept. None of it depends on the
# model's version, except through the arguments by which it is found again.
_SHORT_JSON = 4096
_REMEMBERED = 64
_WRONG_LENGTH = f"{_JSON_LENGTH} must be the length of the JSON at the start of the body."
TENSORS_AT = [("inputs", None, "data")]

_Parameters = Annotated[dict[str, bool | int | float | str | None], msgspec.Meta(max_length=MAX_TENSORS)]


class _RequestInput(msgspec.Struct):
    name: str
    datatype: str
    shape: tuple[int, ...]
    data: Any = None
    parameters: _Parameters | None = None


class _RequestOutput(msgspec.Struct):
    name: str
    parameters: _Parameters | None = None


class _InferenceRequest(msgspec.Struct):
    inputs: Annotated[list[_RequestInput], msgspec.Meta(max_length=MAX_TENSORS)]
    outputs: Annotated[list[_RequestOutput], msgspec.Meta(max_length=MAX_TENSORS)] | None = None
    parameters: _Parameters | None = None
    id: str | None = None


class InferBody(NamedTuple):
    # With no tensors so far.
    call: InferCall
    tensors: dict[str, TensorParts]
    # In order, of the inputs whose bytes follow the JSON.
    binary_sizes: dict[str, int]


async def _infer(gateway: Gateway, request: HttpRequest) -> HttpResponse:
    target = _target_of(request.path["model"], request.path["version"])
    length = _json_length(request.headers.get(_JSON_LENGTH_KEY))
    if length is None and await pictures.is_picture(request):
        return await _infer_picture(gateway, target, request)
    if length == 0:
        data = await request.body.read()
        signature = (await gateway.find(target)).build.signatures[0]
        call = calls.raw_call(signature, data, is_file=pictures.says_picture(request))
    elif length and length <= _SHORT_JSON:
        data = await request.body.read()
        if len(data) < length:
            raise InvalidInput(_WRONG_LENGTH)
        known, binary_sizes = _read_short(bytes(data[:length]))
        call = InferCall(known.tensors.copy(), known.outputs, known.parameters, known.id)
        attach_binary(call, binary_sizes, data[length:])
    else:
        call = await _read_call(gateway, request, length)
    answer = await calls.infer(gateway, target, call)
    if _wants_only_binary(call):
        return _binary_reply(target.model, call.id, answer)
    return await _reply(gateway, target.model, call, answer)


async def _infer_picture(gateway: Gateway, target: Target, request: HttpRequest) -> HttpResponse:
    answer, _, summary = await pictures.predict(gateway, target, request)
    in_json = {name: pictures.with_files_as_text(tensor) for name, tensor in answer.outputs.items()}
    text, _ = await _write(gateway, _describe(target.model, answer._replace(outputs=in_json)), in_json, measured=False)
    return HttpResponse([pictures.with_summary(text, summary)], answer.version, answer.id)


async def _server_metadata(gateway: Gateway, request: HttpRequest) -> HttpResponse:
    return HttpResponse.json(calls.server_metadata())


async def _model_metadata(gateway: Gateway, request: HttpRequest) -> HttpResponse:
    return HttpResponse.json(await calls.model_metadata(gateway, _target(request)))


async def _model_config(gateway: Gateway, request: HttpRequest) -> HttpResponse:
    return HttpResponse.json(await calls.model_config(gateway, _target(request)))


async def _model_ready(gateway: Gateway, request: HttpRequest) -> HttpResponse:
    target = _target(request)
    if gateway.is_ready(target.model, target.version):
        return HttpResponse.json({"name": target.model, "ready": True})
    is_known = target.model in gateway.plane.slots
    return HttpResponse.json({"name": target.model, "ready": False}, status=503 if is_known else 404)


async def _repository_index(gateway: Gateway, request: HttpRequest) -> HttpResponse:
    return HttpResponse.json(calls.repository_index(gateway))


ROUTES = [
    HttpRoute("POST", f"{_MODEL}/infer", _infer),
    HttpRoute("GET", f"{_MODEL}/ready", _model_ready),
    HttpRoute("GET", f"{_MODEL}/config", _model_config),
    HttpRoute("GET", _MODEL, _model_metadata),
    HttpRoute("GET", "/v2/?", _server_metadata),
    HttpRoute("POST", "/v2/repository/index", _repository_index),
]


def _target(request: HttpRequest) -> Target:
    return _target_of(request.path["model"], request.path["version"])


@lru_cache(_REMEMBERED)
def _target_of(model: str, version: str | None) -> Target:
    return Target(model, parse_version(version))


@lru_cache(_REMEMBERED)
def _json_length(length: str | None) -> int | None:
    if length is None:
        return None
    if not (length.isascii() and length.isdigit() and len(length) < 19):
        raise InvalidInput(_WRONG_LENGTH)
    return int(length)


@lru_cache(_REMEMBERED)
def _read_short(text: bytes) -> tuple[InferCall, dict[str, int]]:
    """The call less its binary data, and the sizes of that. Requests share them, so neither may be changed."""
    call, tensors, binary_sizes = read_infer(Outline(memoryview(text)))
    for name, (dtype, shape, parts) in tensors.items():
        call.tensors[name] = Tensor(dtype, shape, b"".join(cast(list[bytes], parts)))
    return call, binary_sizes


async def _read_call(gateway: Gateway, request: HttpRequest, length: int | None) -> InferCall:
    body = JsonBody(gateway, request.share, TENSORS_AT, partial(_find_float16, gateway, request.path["model"]))
    outline = await body.read(request.body.pieces(length) if length else request.body.pieces())
    if length and body.size < length:
        raise InvalidInput(_WRONG_LENGTH)
    call, tensors, binary_sizes = await gateway.convert(effort.of_json(outline.text), read_infer, outline)
    call.tensors.update(await body.join(tensors))
    attach_binary(call, binary_sizes, await request.body.read())
    return call


def _find_float16(gateway: Gateway, model: str, document: dict[str, Any]) -> Iterator[tuple[Any, str | None]]:
    return float16_values(json_reader.live_signatures(gateway, model), document)


def float16_values(signatures: Sequence[Signature], document: dict[str, Any]) -> Iterator[tuple[Any, str | None]]:
    """Of a body that is still arriving. If an input's datatype is yet to come, it must be the model's."""
    specs = [spec for signature in signatures for spec in signature.inputs]
    inputs = document.get("inputs")
    for given in inputs if isinstance(inputs, list) else ():
        if isinstance(given, dict):
            if "datatype" not in given:
                candidates = (spec for spec in specs if given.get("name", spec.name) == spec.name)
                yield given.get("data"), json_reader.widest_beside_float16(candidates)
            elif given["datatype"] == "FP16":
                yield given.get("data"), "float16"


def read_infer(outline: Outline) -> InferBody:
    try:
        request = msgspec.convert(outline.load(), _InferenceRequest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidInput(f"The request is malformed: {error}.") from None
    tensors: dict[str, TensorParts] = {}
    binary_sizes = {}
    for given in request.inputs:
        name = given.name
        parameters = given.parameters or {}
        dtype = calls.check_input(name, given.datatype, given.shape, parameters, tensors)
        is_binary = "binary_data_size" in parameters
        if is_binary == (given.data is not None):
            raise InvalidInput(f'Input {name[:100]!r} must have either "data" or the parameter binary_data_size.')
        if is_binary:
            binary_sizes[name] = calls.parameter(parameters, "binary_data_size", 0)
            parts = []
        else:
            nesting, flat = outline.flatten(name[:100], given.data)
            calls.check_count(name, given.shape, math.prod(nesting))
            parts = outline.to_parts(name[:100], dtype, flat)
        tensors[name] = TensorParts(dtype, given.shape, parts)
    outputs = [(output.name, output.parameters or {}) for output in request.outputs or ()]
    return InferBody(InferCall({}, outputs, request.parameters or {}, request.id or ""), tensors, binary_sizes)


def attach_binary(call: InferCall, sizes: dict[str, int], binary: memoryview) -> None:
    """Apart from `read_infer`, so that the bytes need not travel to the offload process and back."""
    total = sum(sizes.values())
    if total != len(binary):
        raise InvalidInput(f"The inputs' binary_data_size adds up to {total}, but {len(binary)} bytes follow the JSON.")
    for name, size in sizes.items():
        empty = call.tensors[name]
        call.tensors[name] = Tensor(empty.dtype, empty.shape, binary[:size])
        binary = binary[size:]


def _describe(model: str, answer: Answer) -> dict[str, Any]:
    outputs = [calls.tensor_metadata(name, tensor.dtype, tensor.shape) for name, tensor in answer.outputs.items()]
    return {
        "model_name": model,
        "model_version": str(answer.version),
        "id": answer.id,
        "parameters": {calls.ID_PARAMETER: answer.id},
        "outputs": outputs,
    }


def _wants_only_binary(call: InferCall) -> bool:
    """Where it is False, `_reply` looks closer, and refuses parameters of the wrong type."""
    by_default = call.parameters.get("binary_data_output", False)
    if not call.outputs:
        return by_default is True
    return type(by_default) is bool and all(given.get("binary_data", by_default) is True for _, given in call.outputs)


def _binary_reply(model: str, request_id: str, answer: Answer) -> HttpResponse:
    """The same as `_reply` gives."""
    parts: list[Buffer] = [b""]
    outputs = []
    for name, tensor in answer.outputs.items():
        parts.append(tensor.data)
        outputs.append((name, tensor.dtype, tensor.shape, len(tensor.data)))
    before, after = _text_around_ids(model, answer.version, tuple(outputs))
    prediction_id = msgspec.json.encode(answer.id)
    echoed = values.dump(request_id) if request_id else prediction_id
    parts[0] = text = b"".join((before, echoed, _BETWEEN_IDS, prediction_id, after))
    return HttpResponse(parts, answer.version, answer.id, 200, _BINARY, _JSON_LENGTH_LINE % len(text))


@lru_cache(_REMEMBERED)
def _text_around_ids(
    model: str, version: int, outputs: tuple[tuple[str, str, tuple[int, ...], int], ...]
) -> tuple[bytes, bytes]:
    described = [
        calls.tensor_metadata(name, dtype, shape) | {"parameters": {"binary_data_size": size}}
        for name, dtype, shape, size in outputs
    ]
    before = b'{"model_name":%b,"model_version":"%d","id":' % (values.dump(model), version)
    return before, b'},"outputs":%b}' % values.dump(described)


async def _reply(gateway: Gateway, model: str, call: InferCall, answer: Answer) -> HttpResponse:
    all_binary = calls.parameter(call.parameters, "binary_data_output", False)
    parameters_of = dict(call.outputs)
    document = _describe(model, answer)
    if call.id:
        document["id"] = call.id
    in_json = {}
    binary = []
    for output, (name, tensor) in zip(document["outputs"], answer.outputs.items(), strict=True):
        if calls.parameter(parameters_of.get(name, {}), "binary_data", all_binary):
            output["parameters"] = {"binary_data_size": len(tensor.data)}
            binary.append(tensor.data)
        else:
            in_json[name] = tensor
    text, length = await _write(gateway, document, in_json, measured=bool(binary))
    if not binary:
        return HttpResponse([text], answer.version, answer.id)
    headers = _JSON_LENGTH_LINE % length
    return HttpResponse([text, *binary], answer.version, answer.id, content_type=_BINARY, headers=headers)


async def _write(
    gateway: Gateway, document: dict[str, Any], in_json: dict[str, Tensor], *, measured: bool
) -> tuple[bytes | AsyncIterator[bytes], int | None]:
    """The text, and its length if that is to be `measured`. For that, a long one is printed twice."""
    writing = effort.of_tensors(in_json.values())
    if json_writer.size_of(in_json.values()) <= json_writer.PIECE:
        text = await gateway.convert(writing, write_infer, document, in_json)
        return text, len(text)
    answer = LongAnswer(gateway, lambda: _lay_out(document, in_json))
    await answer.check(_as_column(name, tensor) for name, tensor in in_json.items())
    return answer.text(), await answer.length() if measured else None


def write_infer(document: dict[str, Any], in_json: dict[str, Tensor]) -> bytes:
    """`document` is the reply, less the data of the outputs `in_json`."""
    for output in document["outputs"]:
        name = output["name"]
        if name in in_json:
            output["data"] = _as_column(name, in_json[name]).nested()
    return values.dump(document)


def _lay_out(document: dict[str, Any], in_json: dict[str, Tensor]) -> Iterator[Piece]:
    """The same JSON as `write_infer` gives."""
    others = {key: value for key, value in document.items() if key != "outputs"}
    yield values.dump(others).removesuffix(b"}") + b',"outputs":['
    for index, output in enumerate(document["outputs"]):
        name = output["name"]
        yield (b"," if index else b"") + values.dump(output).removesuffix(b"}")
        if name in in_json:
            yield b',"data":'
            yield from json_writer.list_of(_as_column(name, in_json[name]))
        yield b"}"
    yield b"]}"


def _as_column(name: str, tensor: Tensor) -> Column:
    return json_writer.flat(Column(name, tensor, "Ask for it with binary_data."))
