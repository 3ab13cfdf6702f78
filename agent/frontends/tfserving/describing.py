"""Signatures as TensorFlow's SignatureDefs."""

from collections.abc import Callable, Sequence
from typing import Any

from agent.frontends.tfserving.messages import TYPES, M
from model_contracts.tensors import Signature, TensorSpec

METHOD_PREFIX = "tensorflow/serving/"


def as_json(signatures: Sequence[Signature]) -> dict[str, Any]:
    """Protobuf's JSON form, in which a 64-bit number is a string."""

    def describe(spec: TensorSpec) -> dict[str, Any]:
        dims = [{"size": str(size), "name": ""} for size in spec.shape or ()]
        return _info(spec, TYPES[spec.dtype][1] if spec.dtype else "DT_INVALID", dims)

    return {signature.name: _definition(signature, describe) | {"defaults": {}} for signature in signatures}


def as_message(signatures: Sequence[Signature]) -> Any:
    def describe(spec: TensorSpec) -> dict[str, Any]:
        return _info(spec, TYPES[spec.dtype][0] if spec.dtype else 0, [{"size": size} for size in spec.shape or ()])

    return M.SignatureDefMap(signature_def={s.name: _definition(s, describe) for s in signatures})


def _definition(signature: Signature, describe: Callable[[TensorSpec], dict[str, Any]]) -> dict[str, Any]:
    return {
        "inputs": {spec.name: describe(spec) for spec in signature.inputs},
        "outputs": {spec.name: describe(spec) for spec in signature.outputs},
        "method_name": signature.method or f"{METHOD_PREFIX}predict",
    }


def _info(spec: TensorSpec, dtype: str | int, dims: list[dict[str, Any]]) -> dict[str, Any]:
    shape = {"dim": dims, "unknown_rank": spec.shape is None}
    return {"dtype": dtype, "tensor_shape": shape, "name": spec.node or f"{spec.name}:0"}
