"""The JSON of a predict call: rows (`instances`, `predictions`) or columns (`inputs`, `outputs`)."""

import binascii
from typing import Any, NamedTuple

from agent.errors import InvalidInput
from agent.frontends import values
from agent.frontends.gateway import signature_named
from agent.frontends.tfserving.examples import signature_name
from model_contracts.tensors import STRING, Signature, Tensor, TensorSpec


class Question(NamedTuple):
    signature: Signature
    tensors: dict[str, Tensor]
    in_rows: bool


def read(body: memoryview, signatures: tuple[Signature, ...]) -> Question:
    document = values.load_object(body)
    signature = signature_named(signatures, signature_name(document))
    if (in_rows := "instances" in document) == ("inputs" in document):
        raise InvalidInput('The body must have either "instances" (rows) or "inputs" (columns), and not both.')
    names = [spec.name for spec in signature.inputs]
    columns = _from_rows(document["instances"], names) if in_rows else _from_columns(document["inputs"], names)
    return Question(signature, {spec.name: _tensor(spec, columns[spec.name]) for spec in signature.inputs}, in_rows)


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not values.is_b64(value)


def _from_rows(instances: Any, names: list[str]) -> dict[str, Any]:
    if not isinstance(instances, list) or not instances:
        raise InvalidInput('"instances" must be a list with at least one row.')
    if len(names) == 1 and not _is_named(instances[0]):
        return {names[0]: instances}
    for index, row in enumerate(instances):
        if not isinstance(row, dict) or row.keys() != set(names):
            raise InvalidInput(f"Instance {index} must be an object with exactly the keys {names}{_but(row)}.")
    return {name: [row[name] for row in instances] for name in names}


def _from_columns(inputs: Any, names: list[str]) -> dict[str, Any]:
    if len(names) == 1 and not _is_named(inputs):
        return {names[0]: inputs}
    if not isinstance(inputs, dict) or not inputs.keys() >= set(names):
        raise InvalidInput(f'"inputs" must be an object with the keys {names}{_but(inputs)}.')
    return inputs


def _but(given: Any) -> str:
    return f", but has {[key[:100] for key in list(given)[:20]]}" if isinstance(given, dict) else ""


def _tensor(spec: TensorSpec, nested: Any) -> Tensor:
    shape, flat = values.flatten(spec.name, nested)
    if shape[:1] == (0,):
        raise InvalidInput(f"Input {spec.name!r} is an empty list. Send at least one row.")
    holds_files = spec.image and flat and isinstance(flat[0], str | dict)
    dtype = STRING if holds_files else spec.dtype or "float32"
    return Tensor(dtype, shape, values.from_json(spec.name, dtype, flat))


def write(outputs: dict[str, Tensor], in_rows: bool) -> bytes:
    columns = {name: _nested(name, tensor) for name, tensor in outputs.items()}
    only = next(iter(columns.values()))
    if not in_rows:
        return values.dump({"outputs": only if len(columns) == 1 else columns})
    if len(counts := {tensor.shape[:1] for tensor in outputs.values()}) > 1 or counts == {()}:
        raise InvalidInput('The outputs do not have one row each for every instance. Ask with "inputs" instead.')
    if len(columns) == 1:
        return values.dump({"predictions": only})
    rows = zip(*columns.values(), strict=True)
    return values.dump({"predictions": [dict(zip(columns, row, strict=True)) for row in rows]})


def _nested(name: str, tensor: Tensor) -> Any:
    flat = values.to_json(tensor)
    return values.nest([_string(name, data) for data in flat] if tensor.dtype == STRING else flat, tensor.shape)


def _string(name: str, data: bytes) -> Any:
    if name.endswith("_bytes"):
        return {"b64": binascii.b2a_base64(data, newline=False).decode()}
    return values.as_text(name, data, "Give it a name that ends in _bytes, or use gRPC.")
