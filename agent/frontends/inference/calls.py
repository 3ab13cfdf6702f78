"""What the protocol's REST and gRPC forms have in common."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from agent.errors import InvalidInput, StateLost
from agent.frontends import effort, pictures, values
from agent.frontends.gateway import Gateway, Target, check_outputs, sequence_step, signature_named
from agent.serving.plane import Answer
from agent.serving.version import ServedVersion
from model_contracts.build import Build
from model_contracts.tensors import FREE, ITEM_SIZES, MAX_RANK, STRING, Signature, Tensor, TensorSpec, pack_strings

# Of a response. Its `id` is the prediction's too, unless the request had one.
ID_PARAMETER = "prediction_id"
# The protocol's name for each of our types.
DATATYPES = {
    "bool": "BOOL", "uint8": "UINT8", "uint16": "UINT16", "uint32": "UINT32", "uint64": "UINT64", "int8": "INT8",
    "int16": "INT16", "int32": "INT32", "int64": "INT64", "float16": "FP16", "float32": "FP32", "float64": "FP64",
    STRING: "BYTES",
}  # fmt: skip
_DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}
_PLATFORM = "fieldmodel"

Parameters = dict[str, Any]


class InferCall(NamedTuple):
    tensors: dict[str, Tensor]
    # The outputs that are asked for. None of them means all.
    outputs: list[tuple[str, Parameters]]
    parameters: Parameters
    id: str


def check_input(name: str, datatype: str, shape: Any, parameters: Mapping[str, Any], seen: Mapping[str, Any]) -> str:
    """Returns our name for its type."""
    _refuse_shared_memory(parameters)
    if name in seen:
        raise InvalidInput(f"Input {name[:100]!r} is given twice.")
    if datatype not in _DTYPES:
        raise InvalidInput(f"Input {name[:100]!r} has datatype {datatype[:40]!r}. Use one of: {', '.join(_DTYPES)}.")
    if len(shape) > MAX_RANK or not all(0 <= size < 1 << 48 for size in shape):
        raise InvalidInput(f"The shape of input {name[:100]!r} must be at most {MAX_RANK} sizes, none negative.")
    return _DTYPES[datatype]


def check_count(name: str, shape: tuple[int, ...], count: int) -> None:
    if count != math.prod(shape):
        raise InvalidInput(f"Input {name[:100]!r} has {count} values, which do not make the shape {list(shape)}.")


def _refuse_shared_memory(parameters: Mapping[str, Any]) -> None:
    if "shared_memory_region" in parameters:
        raise InvalidInput("Triton's shared memory is not supported. Send the tensor's bytes in the request.")


def parameter(parameters: Mapping[str, Any], name: str, default: Any) -> Any:
    """It must be of the default's type."""
    value = parameters.get(name, default)
    if type(value) is not type(default) or (type(value) is int and value < 0):
        kind = {bool: "true or false", int: "a whole number, 0 or more", str: "a string"}[type(default)]
        raise InvalidInput(f"The parameter {name!r} must be {kind}.")
    return value


async def infer(gateway: Gateway, target: Target, call: InferCall) -> Answer:
    """Only reads `call`, which other requests may share."""
    if "timeout" in call.parameters and (microseconds := parameter(call.parameters, "timeout", 0)):
        # Capped, since JSON's whole numbers can be too large for a float.
        target = target._replace(timeout=min(min(microseconds, 1 << 62) / 1e6, target.timeout or math.inf))
    # As in Triton, 0 and "" mean that the request is in no sequence.
    if call.parameters.get("sequence_id"):
        target = await _in_sequence(gateway, target, call.parameters)
    try:
        return await gateway.on_one_version(target, partial(_infer, gateway, call))
    except StateLost as error:
        # Programs that were written for Triton look for its words.
        raise StateLost(
            f"inference request for sequence {call.parameters['sequence_id']} to model {target.model!r} must specify "
            f"the START flag on the first request of the sequence. {error} Set sequence_start."
        ) from None


async def _in_sequence(gateway: Gateway, target: Target, parameters: Parameters) -> Target:
    """As in Triton, a model that has no state ignores sequences."""
    step = sequence_step(parameters["sequence_id"], parameters.get("sequence_start"), parameters.get("sequence_end"))
    is_open = gateway.plane.streams_of(target.model).get(step.key) is not None
    # Not the version that is asked for: a sequence whose version has gone must hear that its state is lost.
    if is_open or _has_state((await gateway.find(target._replace(version=None))).build):
        return target._replace(step=step)
    return target


def _has_state(build: Build) -> bool:
    return any(signature.state for signature in build.signatures)


async def _infer(gateway: Gateway, call: InferCall, target: Target, build: Build) -> Answer:
    signature = build.signatures[0]
    if "signature" in call.parameters:
        signature = signature_named(build.signatures, parameter(call.parameters, "signature", ""))
    if signature.state and not target.step:
        raise InvalidInput(
            f"inference request to model {target.model!r} must specify a non-zero or non-empty correlation ID. "
            "The model carries state from call to call, so set sequence_id, and sequence_start on the first request."
        )
    tensors = call.tensors
    for tensor in tensors.values():
        if tensor.dtype == STRING:
            tensors = _with_flat_files(signature, tensors)
            break
    if not call.outputs:
        return await gateway.predict(target, signature, tensors)
    check_outputs(signature, [name for name, _ in call.outputs])
    for name, parameters in call.outputs:
        _refuse_shared_memory(parameters)
        if parameter(parameters, "classification", 0):
            require_scores(build, signature, name)
    version, outputs, prediction_id, _ = await gateway.predict(target, signature, tensors)
    chosen = {}
    for name, parameters in call.outputs:
        tensor = outputs[name]
        if top := parameter(parameters, "classification", 0):
            labels = build.labels_of(signature.name).get(name, [])
            tensor = await gateway.convert(effort.of_tensors([tensor]), classify, tensor, top, labels)
        chosen[name] = tensor
    return Answer(version, chosen, prediction_id)


def raw_call(signature: Signature, data: memoryview, *, is_file: bool = False) -> InferCall:
    """Triton's raw binary request, in which the body is the only input's bytes, and the shape follows from its size."""
    if len(signature.inputs) != 1:
        raise InvalidInput("A raw binary request suits only a model with one input. Describe the inputs in JSON.")
    spec = signature.inputs[0]
    shape = list((FREE,) if spec.shape is None else spec.shape)
    if spec.dtype == STRING or (spec.image and is_file):
        tensor = pictures.as_tensor(spec, data)
    else:
        dtype = spec.dtype or "float32"
        if shape.count(FREE) > 1 and shape[0] == FREE:
            shape[0] = 1
        if shape.count(FREE) > 1:
            raise InvalidInput(
                f"Input {spec.name!r} is {spec}, so its size does not tell its shape. Give that in JSON."
            )
        known = ITEM_SIZES[dtype] * math.prod(size for size in shape if size != FREE)
        tensor = Tensor(dtype, tuple(len(data) // max(known, 1) if size == FREE else size for size in shape), data)
    return InferCall({spec.name: tensor}, [], {"binary_data_output": True}, "")


def _with_flat_files(signature: Signature, given: dict[str, Tensor]) -> dict[str, Tensor]:
    """Triton has no tensors of one axis, so its clients send a batch of files as [n, 1]."""
    tensors = dict(given)
    for spec in signature.inputs:
        files = tensors.get(spec.name)
        takes_a_list = spec.image or spec.shape == (FREE,)
        if takes_a_list and files and files.dtype == STRING and files.shape[1:] == (1,):
            tensors[spec.name] = Tensor(STRING, files.shape[:1], files.data)
    return tensors


def require_scores(build: Build, signature: Signature, output: str) -> None:
    """Any other numbers are ranked if a caller asks, as Triton does."""
    spec = next(spec for spec in signature.outputs if spec.name == output)
    if (spec.holds or output in build.labels_of(signature.name)) and not spec.holds_scores:
        raise InvalidInput(
            f"Output {output!r} holds class numbers, and a classification needs scores. Ask for it as it is."
        )


def classify(tensor: Tensor, count: int, labels: list[str]) -> Tensor:
    """Triton's classification extension: the best of each row, as "score:index:label"."""
    if tensor.dtype == STRING or not tensor.shape:
        raise InvalidInput("Only an output of scores can be asked for as a classification.")
    # All of a row's values are ranked together, whatever its shape.
    rows = tensor.shape[:1] if len(tensor.shape) > 1 else ()
    width = math.prod(tensor.shape[len(rows) :])
    number = "f" if tensor.dtype.startswith("float") else "d"
    best = []
    for part in values.split(Tensor(tensor.dtype, (math.prod(rows), width), tensor.data), 1):
        row = values.unpack(part.dtype, part.data)
        for index in values.best_places(row, count):
            label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
            best.append(f"{row[index]:{number}}:{index}{label}")
    return Tensor(STRING, (*rows, min(count, width)), pack_strings(best))


def server_metadata() -> dict[str, Any]:
    # Here, since it takes more memory than the whole port.
    from importlib import metadata

    extensions = ["binary_tensor_data", "classification", "model_configuration", "parameters", "sequence"]
    return {"name": "fieldmodel", "version": metadata.version("fieldmodel"), "extensions": extensions}


def tensor_metadata(name: str, dtype: str, shape: Sequence[int]) -> dict[str, Any]:
    return {"name": name, "datatype": DATATYPES[dtype], "shape": shape}


async def model_metadata(gateway: Gateway, target: Target) -> dict[str, Any]:
    return _metadata_of(await gateway.find(target))


def _metadata_of(live: ServedVersion) -> dict[str, Any]:
    signature = live.build.signatures[0]
    return {
        "name": live.name,
        "versions": [str(live.version)],
        "platform": _PLATFORM,
        "inputs": [_spec_metadata(spec) for spec in signature.inputs],
        "outputs": [_spec_metadata(spec) for spec in signature.outputs],
    }


def _spec_metadata(spec: TensorSpec) -> dict[str, Any]:
    return tensor_metadata(spec.name, spec.dtype or "float32", [FREE] if spec.shape is None else spec.shape)


async def model_config(gateway: Gateway, target: Target) -> dict[str, Any]:
    """With a `max_batch_size` of 0, the dims include the batch axis."""
    live = await gateway.find(target)
    described = _metadata_of(live)
    config = {
        "name": target.model,
        "platform": _PLATFORM,
        "max_batch_size": 0,
        "input": [_tensor_config(tensor) for tensor in described["inputs"]],
        "output": [_tensor_config(tensor) for tensor in described["outputs"]],
    }
    if _has_state(live.build):
        config["sequence_batching"] = {}
    return config


def _tensor_config(described: dict[str, Any]) -> dict[str, Any]:
    data_type = "TYPE_" + described["datatype"].replace("BYTES", "STRING")
    return {"name": described["name"], "data_type": data_type, "dims": described["shape"]}


def repository_index(gateway: Gateway) -> list[dict[str, Any]]:
    versions = {name: gateway.live_version(name) for name in sorted(gateway.plane.slots)}
    return [
        {"name": name, "version": str(version or ""), "state": "READY" if version else "UNAVAILABLE"}
        for name, version in versions.items()
    ]
