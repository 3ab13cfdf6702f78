"""The Open Inference Protocol over gRPC."""

from contextlib import suppress

from agent.errors import InvalidInput
from agent.frontends.effort import of_message, parse_light
from agent.frontends.gateway import Gateway, parse_version
from agent.frontends.inference import calls, messages
from agent.frontends.inference.messages import M
from agent.frontends.routes import Procedure

SERVICE = "inference.GRPCInferenceService"


async def _infer(gateway: Gateway, data: bytes, timeout: float | None) -> tuple[bytes, int]:
    target, question = await gateway.convert(of_message(M.ModelInferRequest, data), messages.read, data)
    version, outputs = await calls.infer(gateway, target._replace(timeout=timeout), question)
    return messages.write(target.model, version, question.id, outputs), version


async def infer_in_stream(gateway: Gateway, data: bytes, timeout: float | None) -> tuple[bytes, int]:
    reply, version = await _infer(gateway, data, timeout)
    return M.StreamResponse(infer_response=reply).SerializeToString(), version


def failure_in_stream(data: bytes, message: str) -> bytes:
    reply = M.StreamResponse(error_message=message)
    with suppress(InvalidInput):
        reply.infer_response = M.ModelInferResponse(id=parse_light(M.RequestId, data).id).SerializeToString()
    return bytes(reply.SerializeToString())


async def _live(gateway: Gateway, data: bytes, timeout: float | None) -> tuple[bytes, None]:
    return M.Flag(value=True).SerializeToString(), None


async def _server_ready(gateway: Gateway, data: bytes, timeout: float | None) -> tuple[bytes, None]:
    return M.Flag(value=gateway.all_are_ready()).SerializeToString(), None


async def _model_ready(gateway: Gateway, data: bytes, timeout: float | None) -> tuple[bytes, None]:
    request = parse_light(M.ModelRequest, data)
    return M.Flag(value=gateway.is_ready(request.name, parse_version(request.version))).SerializeToString(), None


async def _server_metadata(gateway: Gateway, data: bytes, timeout: float | None) -> tuple[bytes, None]:
    return M.ServerMetadata(**calls.server_metadata()).SerializeToString(), None


async def _model_metadata(gateway: Gateway, data: bytes, timeout: float | None) -> tuple[bytes, None]:
    request = parse_light(M.ModelRequest, data)
    about = await calls.model_metadata(gateway, request.name, request.version)
    return M.ModelMetadata(**about).SerializeToString(), None


async def _model_config(gateway: Gateway, data: bytes, timeout: float | None) -> tuple[bytes, None]:
    request = parse_light(M.ModelRequest, data)
    config = await calls.model_config(gateway, request.name, request.version, numbered=True)
    return M.ConfigResponse(config=config).SerializeToString(), None


async def _index(gateway: Gateway, data: bytes, timeout: float | None) -> tuple[bytes, None]:
    return M.IndexResponse(models=calls.index(gateway)).SerializeToString(), None


PROCEDURES: dict[str, Procedure] = {
    "ModelInfer": _infer,
    "ServerLive": _live,
    "ServerReady": _server_ready,
    "ModelReady": _model_ready,
    "ServerMetadata": _server_metadata,
    "ModelMetadata": _model_metadata,
    "ModelConfig": _model_config,
    "RepositoryIndex": _index,
}
