"""TensorFlow Serving's gRPC services."""

from functools import partial
from typing import Any

from agent.errors import InvalidInput, NotFound
from agent.frontends import values
from agent.frontends.converter import INLINE_EFFORT
from agent.frontends.gateway import MAX_TENSORS, Gateway, Target, check_outputs, signature_named
from agent.frontends.routes import Procedure
from agent.frontends.tfserving import describing, examples, messages, predicting
from agent.frontends.tfserving.messages import M
from agent.wire.protobuf import parse
from model_contracts.tensors import DEFAULT_SIGNATURE, Tensor

_AVAILABLE = 30
_METHODS: dict[str, examples.Method] = {
    f"{describing.METHOD_PREFIX}classify": "classify",
    f"{describing.METHOD_PREFIX}regress": "regress",
}


def _target(spec: Any, timeout: float | None) -> Target:
    if not spec.name:
        raise InvalidInput("The request names no model. Set model_spec.name.")
    version = spec.version.value if spec.HasField("version") else None
    return Target(spec.name, version, spec.version_label or None, timeout)


def _answered_by(spec: Any, version: int) -> dict[str, Any]:
    signature = spec.signature_name or DEFAULT_SIGNATURE
    return {"name": spec.name, "version": {"value": version}, "signature_name": signature}


async def _predict(gateway: Gateway, data: bytes, timeout: float | None) -> tuple[bytes, int]:
    request = parse(M.PredictRequest, data)
    target = _target(request.model_spec, timeout)
    signature = signature_named((await gateway.find(target)).build.signatures, request.model_spec.signature_name)
    check_outputs(signature, request.output_filter)
    tensors = await _read_inputs(gateway, request.inputs)
    version, outputs = await predicting.predict(gateway, target, signature, tensors)
    reply = M.PredictResponse(model_spec=_answered_by(request.model_spec, version))
    for name, tensor in outputs.items():
        if not request.output_filter or name in request.output_filter:
            effort = 0 if tensor.dtype in messages.PACKED_AS_IS else values.effort_of([tensor]) // 4
            reply.outputs[name] = await gateway.convert(effort, messages.write_tensor, tensor)
    return reply.SerializeToString(), version


async def _read_inputs(gateway: Gateway, inputs: Any) -> dict[str, Tensor]:
    if len(inputs) > MAX_TENSORS:
        raise InvalidInput(f"The request has more than {MAX_TENSORS} inputs.")
    tensors, room = {}, gateway.max_request
    for name, proto in inputs.items():
        shown = name[:100]
        if (effort := len(messages.typed_values(shown, proto)) // 4) > INLINE_EFFORT:
            serialized = proto.SerializeToString()
            tensors[name] = await gateway.convert(effort, messages.read_serialized_tensor, shown, serialized, room)
        else:
            tensors[name] = messages.read_tensor(shown, proto, room)
        room -= len(tensors[name].data)
    return tensors


async def _examples(gateway: Gateway, data: bytes) -> Tensor:
    return await gateway.convert(len(data) // 20, examples.read_message, data, gateway.max_request)


async def _one_task(method: examples.Method, gateway: Gateway, data: bytes, timeout: float | None) -> tuple[bytes, int]:
    request = parse(M.ExamplesRequest, data)
    spec, given = request.model_spec, await _examples(gateway, request.input)
    version, results = await examples.infer(gateway, _target(spec, timeout), spec.signature_name, method, given)
    result = await gateway.convert(results.effort, examples.write_message, results)
    return M.ExamplesResponse(result=result, model_spec=_answered_by(spec, version)).SerializeToString(), version


async def _multi_inference(gateway: Gateway, data: bytes, timeout: float | None) -> tuple[bytes, int]:
    request = parse(M.MultiInferenceRequest, data)
    _check_tasks(request.tasks)
    target, given = _target(request.tasks[0].model_spec, timeout), await _examples(gateway, request.input)
    while True:
        version = (await gateway.find(target)).version
        try:
            results = [await _task(gateway, target._replace(version=version), task, given) for task in request.tasks]
        except NotFound:
            # A swap came between two tasks. One version must answer them all.
            continue
        return M.MultiInferenceResponse(results=results).SerializeToString(), version


def _check_tasks(tasks: Any) -> None:
    if not 0 < len(tasks) <= MAX_TENSORS or len({task.model_spec.name for task in tasks}) > 1:
        raise InvalidInput(f"The request must have from 1 to {MAX_TENSORS} tasks, all for one model.")
    if len({task.model_spec.signature_name or DEFAULT_SIGNATURE for task in tasks}) < len(tasks):
        raise InvalidInput("Two tasks name the same signature.")
    if any(task.method_name not in _METHODS for task in tasks):
        raise InvalidInput(f"Each task's method_name must be {' or '.join(_METHODS)}.")


async def _task(gateway: Gateway, target: Target, task: Any, given: Tensor) -> dict[str, Any]:
    spec, method = task.model_spec, _METHODS[task.method_name]
    version, results = await examples.infer(gateway, target, spec.signature_name, method, given)
    field = "classification_result" if method == "classify" else "regression_result"
    result = await gateway.convert(results.effort, examples.write_message, results)
    return {"model_spec": _answered_by(spec, version), field: result}


async def _metadata(gateway: Gateway, data: bytes, timeout: float | None) -> tuple[bytes, int]:
    request = parse(M.GetModelMetadataRequest, data)
    if list(request.metadata_field[:2]) != ["signature_def"]:
        raise InvalidInput("metadata_field must be ['signature_def'], the only one that there is.")
    live = await gateway.find(_target(request.model_spec, timeout))
    packed = {
        "type_url": "type.googleapis.com/tensorflow.serving.SignatureDefMap",
        "value": describing.as_message(live.build.signatures).SerializeToString(),
    }
    spec = {"name": live.name, "version": {"value": live.version}}
    reply = M.GetModelMetadataResponse(model_spec=spec, metadata={"signature_def": packed})
    return reply.SerializeToString(), live.version


async def _status(gateway: Gateway, data: bytes, timeout: float | None) -> tuple[bytes, int]:
    version = (await gateway.find(_target(parse(M.GetModelStatusRequest, data).model_spec, timeout))).version
    status = {"version": version, "state": _AVAILABLE, "status": {}}
    return M.GetModelStatusResponse(model_version_status=[status]).SerializeToString(), version


SERVICES: dict[str, dict[str, Procedure]] = {
    "tensorflow.serving.PredictionService": {
        "Predict": _predict,
        "Classify": partial(_one_task, "classify"),
        "Regress": partial(_one_task, "regress"),
        "MultiInference": _multi_inference,
        "GetModelMetadata": _metadata,
    },
    "tensorflow.serving.ModelService": {"GetModelStatus": _status},
}
