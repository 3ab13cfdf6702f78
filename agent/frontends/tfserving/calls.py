"""What TensorFlow Serving's REST and gRPC forms have in common: its types, predict, and SignatureDefs."""

from collections.abc import Sequence
from typing import Any

from agent.errors import InvalidInput
from agent.frontends.gateway import Gateway, Target
from agent.serving.plane import Answer
from model_contracts.tensors import FREE, Signature, Tensor, TensorSpec

METHOD_PREFIX = "tensorflow/serving/"
# TensorFlow's name for each of our types.
DATA_TYPES = {
    "float32": "DT_FLOAT", "float64": "DT_DOUBLE", "int32": "DT_INT32", "uint8": "DT_UINT8", "int16": "DT_INT16",
    "int8": "DT_INT8", "string": "DT_STRING", "int64": "DT_INT64", "bool": "DT_BOOL", "uint16": "DT_UINT16",
    "float16": "DT_HALF", "uint32": "DT_UINT32", "uint64": "DT_UINT64",
}  # fmt: skip


async def predict(gateway: Gateway, target: Target, signature: Signature, tensors: dict[str, Tensor]) -> Answer:
    """TensorFlow Serving checks no shapes, so its clients send [n] to a [-1, 1] input, and expect [n] back."""
    sent_rank = 0
    added: tuple[int, ...] = ()
    for spec in signature.inputs:
        tensor = tensors.get(spec.name)
        missing = _missing_axes(spec, tensor) if tensor else ()
        if tensor and missing:
            tensors[spec.name] = Tensor(tensor.dtype, tensor.shape + missing, tensor.data)
            sent_rank = len(tensor.shape)
            added = missing
    answer = await gateway.predict(target, signature, tensors)
    if not added:
        return answer
    outputs = dict(answer.outputs)
    for name, output in answer.outputs.items():
        if output.shape[sent_rank:] == added:
            outputs[name] = Tensor(output.dtype, output.shape[:sent_rank], output.data)
    return answer._replace(outputs=outputs)


def _missing_axes(spec: TensorSpec, tensor: Tensor) -> tuple[int, ...]:
    """The axes of size 1 that would make the tensor fit, if they were added at its end."""
    if spec.shape is None or spec.dtype != tensor.dtype:
        return ()
    axes = range(len(tensor.shape), len(spec.shape))
    # Only the batch axis may be free, and only a scalar can lack that.
    are_units = all(spec.shape[axis] == 1 or (axis == 0 and spec.shape[axis] == FREE) for axis in axes)
    missing = (1,) * len(axes)
    return missing if are_units and spec.fits(tensor.shape + missing) else ()


def signature_name(document: dict[str, Any]) -> str | None:
    """Of a request in JSON."""
    name = document.get("signature_name")
    if name is None:
        return None
    if not isinstance(name, str):
        raise InvalidInput('"signature_name" must be a string.')
    return without_surrogates(name)


def without_surrogates(text: str) -> str:
    """JSON can hold half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def signature_def_map(signatures: Sequence[Signature]) -> dict[str, Any]:
    """A SignatureDefMap in protobuf's JSON form, in which a 64-bit number is a string."""
    return {"signature_def": {signature.name: _signature_def(signature) for signature in signatures}}


def _signature_def(signature: Signature) -> dict[str, Any]:
    return {
        "inputs": {spec.name: _tensor_info(spec) for spec in signature.inputs},
        "outputs": {spec.name: _tensor_info(spec) for spec in signature.outputs},
        "method_name": signature.method or f"{METHOD_PREFIX}predict",
        "defaults": {},
    }


def _tensor_info(spec: TensorSpec) -> dict[str, Any]:
    dims = [{"size": str(size), "name": ""} for size in spec.shape or ()]
    return {
        "dtype": DATA_TYPES[spec.dtype] if spec.dtype else "DT_INVALID",
        "tensor_shape": {"dim": dims, "unknown_rank": spec.shape is None},
        "name": spec.node or f"{spec.name}:0",
    }
