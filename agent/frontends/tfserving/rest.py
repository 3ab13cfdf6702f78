"""TensorFlow Serving's REST API: its routes, and the JSON of their bodies.

A predict call comes in rows (`instances`, answered by `predictions`) or in columns (`inputs`, answered by `outputs`).
"""

from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from agent.errors import InvalidInput
from agent.frontends import effort, json_reader, json_writer, pictures, values
from agent.frontends.gateway import Gateway, Target, parse_version, signature_named
from agent.frontends.json_reader import JsonBody, Outline, TensorParts
from agent.frontends.json_writer import Column, LongAnswer, Piece, Slice
from agent.frontends.routes import HttpRequest, HttpResponse, HttpRoute
from agent.frontends.tfserving import calls, examples
from model_contracts.tensors import STRING, Signature, Tensor, TensorSpec

_MODEL = r"/v1/models/(?P<model>[^/:]+)(?:/versions/(?P<version>[^/:]+)|/labels/(?P<label>[^/:]+))?"
TENSORS_AT = [("instances",), ("inputs",)]


class PredictBody(NamedTuple):
    signature: Signature
    tensors: dict[str, TensorParts]
    in_rows: bool


async def _predict(gateway: Gateway, request: HttpRequest) -> HttpResponse:
    target = _target(request)
    if await pictures.is_picture(request):
        return await _predict_picture(gateway, target, request)
    body = JsonBody(gateway, request.share, TENSORS_AT, partial(_find_float16, gateway, target.model))
    outline = await body.read(request.body.pieces())
    live = await gateway.find(target)
    call = await gateway.convert(effort.of_json(outline.text), read_predict, outline, live.build.signatures)
    version, outputs, prediction_id, _ = await calls.predict(
        gateway, target, call.signature, await body.join(call.tensors)
    )
    return HttpResponse([await _answer(gateway, outputs, call.in_rows)], version, prediction_id)


async def _predict_picture(gateway: Gateway, target: Target, request: HttpRequest) -> HttpResponse:
    (version, outputs, prediction_id, _), signature, summary = await pictures.predict(gateway, target, request)
    for name, tensor in outputs.items():
        if not name.endswith("_bytes"):
            outputs[name] = pictures.with_files_as_text(tensor)
    in_rows = all(outputs[spec.name].shape[:1] == (1,) and not spec.is_list for spec in signature.outputs)
    return HttpResponse(
        [pictures.with_summary(await _answer(gateway, outputs, in_rows), summary)], version, prediction_id
    )


async def _answer(gateway: Gateway, outputs: dict[str, Tensor], in_rows: bool) -> bytes | AsyncIterator[bytes]:
    writing = effort.of_tensors(outputs.values())
    if json_writer.size_of(outputs.values()) <= json_writer.PIECE:
        return await gateway.convert(writing, write_predict, outputs, in_rows)
    columns = _as_columns(outputs, in_rows)
    answer = LongAnswer(gateway, lambda: _lay_out(columns, in_rows))
    await answer.check(columns)
    return answer.text()


async def _classify_or_regress(gateway: Gateway, request: HttpRequest) -> HttpResponse:
    # Here, so that the port opens without protobuf.
    from agent.frontends.tfserving import json_examples

    target = _target(request)
    signature_name, tensor = await json_examples.read(gateway, request.share, request.body.pieces())
    version, results, prediction_id = await examples.infer(
        gateway, target, signature_name, request.path["method"], tensor
    )
    return HttpResponse([await _results(gateway, results)], version, prediction_id)


async def _results(gateway: Gateway, results: examples.ExampleResults) -> bytes | AsyncIterator[bytes]:
    if results.effort <= json_writer.PIECE:
        return b'{"results":[%b]}' % await gateway.convert(results.effort, write_results, results)
    for tensor in results.tensors:
        values.check_json_count(tensor)

    async def text() -> AsyncIterator[bytes]:
        before = b'{"results":['
        for piece in results.pieces():
            yield before + await gateway.convert(piece.effort, write_results, piece)
            before = b","
        yield b"]}"

    return text()


async def _status(gateway: Gateway, request: HttpRequest) -> HttpResponse:
    live = await gateway.find(_target(request))
    status = {"version": str(live.version), "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    return HttpResponse.json({"model_version_status": [status]}, live.version)


async def _metadata(gateway: Gateway, request: HttpRequest) -> HttpResponse:
    live = await gateway.find(_target(request))
    document = {
        "model_spec": {"name": live.name, "signature_name": "", "version": str(live.version)},
        "metadata": {"signature_def": calls.signature_def_map(live.build.signatures)},
    }
    return HttpResponse.json(document, live.version)


ROUTES = [
    HttpRoute("POST", f"{_MODEL}:predict", _predict),
    HttpRoute("POST", f"{_MODEL}:(?P<method>classify|regress)", _classify_or_regress),
    HttpRoute("GET", f"{_MODEL}/metadata", _metadata),
    HttpRoute("GET", _MODEL, _status),
]


def _target(request: HttpRequest) -> Target:
    return Target(request.path["model"], parse_version(request.path["version"]), request.path["label"])


def _find_float16(gateway: Gateway, model: str, document: dict[str, Any]) -> Iterator[tuple[Any, str | None]]:
    return float16_values(json_reader.live_signatures(gateway, model), document)


def float16_values(signatures: Sequence[Signature], document: dict[str, Any]) -> Iterator[tuple[Any, str | None]]:
    """Of a body that is still arriving, and may yet name any signature."""
    if signatures and "signature_name" in document:
        signatures = [signature_named(signatures, calls.signature_name(document))]
    specs = [spec for signature in signatures for spec in signature.inputs]
    given = document.get("instances", document.get("inputs"))
    for row in given if isinstance(given, list) else [given]:
        if isinstance(row, dict | values.Rows) and values.is_named(row):
            for name, nested in (row.columns if isinstance(row, values.Rows) else row).items():
                yield nested, json_reader.widest_beside_float16(spec for spec in specs if spec.name == name)
        else:
            yield row, json_reader.widest_beside_float16(each.inputs[0] for each in signatures if len(each.inputs) == 1)


def read_predict(outline: Outline, signatures: tuple[Signature, ...]) -> PredictBody:
    document = outline.load()
    signature = signature_named(signatures, calls.signature_name(document))
    in_rows = "instances" in document
    if in_rows == ("inputs" in document):
        raise InvalidInput('The body must have either "instances" (rows) or "inputs" (columns), and not both.')
    names = [spec.name for spec in signature.inputs]
    columns = _from_rows(document["instances"], names) if in_rows else _from_columns(document["inputs"], names)
    tensors = {spec.name: _read_tensor(outline, spec, columns[spec.name]) for spec in signature.inputs}
    return PredictBody(signature, tensors, in_rows)


def _from_rows(instances: Any, names: list[str]) -> dict[str, Any]:
    if not isinstance(instances, list) or not instances:
        raise InvalidInput('"instances" must be a list with at least one row.')
    if len(names) == 1 and not values.is_named(instances[0]):
        return {names[0]: instances}
    rows = [row.columns if isinstance(row, values.Rows) else row for row in instances]
    for at, row in enumerate(rows):
        if not isinstance(row, dict) or row.keys() != set(names):
            index = sum(map(values.items_in, instances[:at]))
            raise InvalidInput(f"Instance {index} must be an object with exactly the keys {names}{_but_has(row)}.")
    return {name: [row[name] for row in rows] for name in names}


def _from_columns(inputs: Any, names: list[str]) -> dict[str, Any]:
    if len(names) == 1 and not values.is_named(inputs):
        return {names[0]: inputs}
    if not isinstance(inputs, dict) or not inputs.keys() >= set(names):
        raise InvalidInput(f'"inputs" must be an object with the keys {names}{_but_has(inputs)}.')
    return inputs


def _but_has(given: Any) -> str:
    return f", but has {[key[:100] for key in list(given)[:20]]}" if isinstance(given, dict) else ""


def _read_tensor(outline: Outline, spec: TensorSpec, nested: Any) -> TensorParts:
    shape, flat = outline.flatten(spec.name, nested)
    holds_files = spec.image and flat and values.is_string(flat[0])
    dtype = STRING if holds_files else spec.dtype or "float32"
    return TensorParts(dtype, shape, outline.to_parts(spec.name, dtype, flat))


def _as_columns(outputs: dict[str, Tensor], in_rows: bool) -> list[Column]:
    row_counts = {tensor.shape[:1] for tensor in outputs.values()}
    if in_rows and (len(row_counts) > 1 or row_counts == {()}):
        raise InvalidInput('The outputs do not have one row each for every instance. Ask with "inputs" instead.')
    remedy = "Give it a name that ends in _bytes, or use gRPC."
    return [Column(name, tensor, None if name.endswith("_bytes") else remedy) for name, tensor in outputs.items()]


def write_predict(outputs: dict[str, Tensor], in_rows: bool) -> bytes:
    columns = _as_columns(outputs, in_rows)
    if len(columns) == 1:
        answer = columns[0].nested()
    elif in_rows:
        answer = Slice(columns, named=True).items()
    else:
        answer = {column.name: column.nested() for column in columns}
    return values.dump({"predictions" if in_rows else "outputs": answer})


def _lay_out(columns: list[Column], in_rows: bool) -> Iterator[Piece]:
    """The same text as `write_predict` gives."""
    yield b'{"predictions":' if in_rows else b'{"outputs":'
    if len(columns) == 1:
        yield from json_writer.list_of(columns[0])
    elif in_rows:
        yield from json_writer.rows_of(columns)
    else:
        yield from json_writer.object_of(columns)
    yield b"}"


def write_results(results: examples.ExampleResults) -> bytes:
    """The items of their list."""
    return values.dump(examples.rows_of(results))[1:-1]
