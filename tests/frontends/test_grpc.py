"""The corners of both protocols over gRPC. The system tests show that these messages match the real clients'."""

import asyncio
import socket
from contextlib import ExitStack

import grpc
import numpy as np
import pytest

from agent.frontends.gateway import Gateway
from agent.frontends.grpc import calls, connections
from agent.frontends.grpc.server import GrpcServer
from agent.frontends.offload import Offload
from agent.frontends.routes import RpcReply, RpcStream
from agent.frontends.tfserving.calls import DATA_TYPES
from agent.frontends.tfserving.rpc import TYPED_FIELDS
from agent.protos import inference_pb2
from agent.protos import tfserving_pb2 as pb
from agent.serving.plane import DataPlane
from tests.frontends.callers import example
from tests.frontends.conftest import MAX_REQUEST

SERVING = "/tensorflow.serving.PredictionService"
INFER = "/inference.GRPCInferenceService/ModelInfer"


def tensor(dtype, shape, **content):
    return {"dtype": DATA_TYPES[dtype], "tensor_shape": {"dim": [{"size": size} for size in shape]}} | content


def spec(signature="", **more):
    return {"name": "toolbox", "signature_name": signature} | more


def request(signature, **inputs):
    return pb.PredictRequest(model_spec=spec(signature), inputs=inputs)


def predict(rpc, message):
    reply = pb.PredictResponse.FromString(rpc.call(f"{SERVING}/Predict", message))
    assert reply.model_spec.version.value == 1
    return {name: pb.TensorProto.FromString(data) for name, data in reply.outputs.items()}


@pytest.mark.parametrize("dtype", DATA_TYPES)
def test_requests_use_either_field_and_replies_the_typed_one(rpc, dtype):
    field = TYPED_FIELDS[dtype]
    array = np.array([b"a", b""], object) if dtype == "string" else np.array([1, 0], dtype)
    typed = (array.view(np.uint16) if dtype == "float16" else array).tolist()
    for content in [{field: typed}] + [{"tensor_content": array.tobytes()}] * (dtype != "string"):
        out = predict(rpc, request(dtype, **{"in": tensor(dtype, [2], **content)}))["out"]
        assert out == pb.TensorProto(**tensor(dtype, [2], **{field: typed}))


def test_the_last_value_fills_the_rest(rpc):
    outputs = predict(rpc, request("line", x=tensor("float32", [3], float_val=[2, 4])))
    assert outputs["y"] == pb.TensorProto(**tensor("float32", [3], float_val=[3, 4, 4]))


def test_many_typed_values_are_converted_aside_and_arrive_whole(rpc):
    numbers = list(range(-50_000, 50_000))
    given = tensor("int64", [len(numbers)], int64_val=numbers)
    assert list(predict(rpc, request("int64", **{"in": given}))["out"].int64_val) == numbers
    given = {"name": "in", "datatype": "INT64", "shape": [len(numbers)], "contents": {"int64_contents": numbers}}
    message = inference_pb2.ModelInferRequest(
        model_name="toolbox", inputs=[given], parameters={"signature": {"string_param": "int64"}}
    )
    assert rpc.call(INFER, message).endswith(np.int64(numbers).tobytes())


def test_output_filter(rpc):
    message = request("pair", a=tensor("float32", [1, 2], float_val=[1, 2]), b=tensor("int32", [1], int_val=[3]))
    message.output_filter.append("twice")
    assert list(predict(rpc, message)) == ["twice"]
    message.output_filter.append("twice")
    assert "at most once" in rpc.refusal(f"{SERVING}/Predict", message)[1]


def test_multi_inference_merges_the_context(rpc):
    given = {"examples": [b"", example(x=4.0)], "context": example(x=2.0)}
    tasks = [
        {"model_spec": spec(name), "method_name": f"tensorflow/serving/{name}"} for name in ("regress", "classify")
    ]
    message = pb.MultiInferenceRequest(tasks=tasks, input=pb.Input(example_list_with_context=given).SerializeToString())
    regressed, classified = pb.MultiInferenceResponse.FromString(rpc.call(f"{SERVING}/MultiInference", message)).results
    assert [each.value for each in pb.RegressionResult.FromString(regressed.regression_result).regressions] == [3, 4]
    rows = pb.ClassificationResult.FromString(classified.classification_result).classifications
    assert [(each.label, each.score) for each in rows[1].classes] == [("low", -4), ("high", 4)]


@pytest.mark.parametrize(
    ("method", "message", "code", "words"),
    [
        ("Predict", b"\xff\xff", "INVALID_ARGUMENT", "not a valid PredictRequest"),
        ("Predict", b"", "INVALID_ARGUMENT", "names no model"),
        ("Predict", pb.PredictRequest(model_spec={"name": "other"}), "NOT_FOUND", "no model 'other'"),
        ("Predict", pb.PredictRequest(model_spec=spec(version={"value": 0})), "NOT_FOUND", "live version is 1"),
        ("Predict", pb.PredictRequest(model_spec=spec(version_label="x")), "INVALID_ARGUMENT", "no version label"),
        ("Predict", request("none"), "INVALID_ARGUMENT", "no signature"),
        ("Predict", request("line", x={"dtype": 8}), "INVALID_ARGUMENT", "DT_FLOAT"),
        ("Predict", request("line", x=tensor("float32", [1], float_val=[1, 2])), "INVALID_ARGUMENT", "too many"),
        ("Predict", request("line", x=tensor("float32", [9], tensor_content=b"1")), "INVALID_ARGUMENT", "1 bytes"),
        ("Predict", request("line", x=tensor("float32", [1 << 40])), "RESOURCE_EXHAUSTED", "max_request"),
        ("MultiInference", b"", "INVALID_ARGUMENT", "tasks"),
        ("GetModelMetadata", pb.GetModelMetadataRequest(model_spec=spec()), "INVALID_ARGUMENT", "signature_def"),
    ],
)
def test_refusals_have_their_codes(rpc, method, message, code, words):
    got, details = rpc.refusal(f"{SERVING}/{method}", message)
    assert got == code and words in details


def test_metadata_describes_each_signature(rpc):
    message = pb.GetModelMetadataRequest(model_spec=spec(), metadata_field=["signature_def"])
    packed = pb.GetModelMetadataResponse.FromString(rpc.call(f"{SERVING}/GetModelMetadata", message)).metadata
    assert packed["signature_def"].type_url.endswith("/tensorflow.serving.SignatureDefMap")
    x = pb.SignatureDefMap.FromString(packed["signature_def"].value).signature_def["line"].inputs["x"]
    assert (x.dtype, [dim.size for dim in x.tensor_shape.dim]) == (pb.DT_FLOAT, [-1, 1])


def test_a_message_past_the_limit_is_refused(rpc):
    assert rpc.refusal(INFER, bytes(MAX_REQUEST + 1))[0] == "RESOURCE_EXHAUSTED"


def test_many_idle_connections_lock_nobody_out(daemon):
    address = daemon.status()["listeners"]["grpc"]
    with ExitStack() as idle:
        for _ in range(600):
            connection = idle.enter_context(socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))))
            # HTTP/2's preface, and empty settings.
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0")
        with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            reply = channel.unary_unary("/inference.GRPCInferenceService/ServerLive")(b"", timeout=60)
    # Its first field is true.
    assert reply == b"\x08\x01"


async def serve(methods):
    server = GrpcServer(Gateway(DataPlane(), Offload(None), (), 100), lambda _: {"s": methods})
    listener = socket.create_server(("127.0.0.1", 0))
    address = f"127.0.0.1:{listener.getsockname()[1]}"
    await server.start(listener)
    return server, address


@pytest.mark.parametrize("method", ["stream", "unary"])
def test_idle_streams_and_calls_whose_message_never_comes_make_room(monkeypatch, method):
    monkeypatch.setattr(calls, "MAX_CALLS", 3)

    async def echo(gateway, request):
        return RpcReply([request.data])

    async def crowd():
        server, address = await serve({"unary": echo, "stream": RpcStream(echo, print)})
        async with grpc.aio.insecure_channel(address) as channel:
            idle = [getattr(channel, f"stream_{method}")(f"/s/{method}")(timeout=60) for _ in range(4)]
            codes = [asyncio.create_task(call.code()) for call in idle]
            (first,), others = await asyncio.wait(codes, return_when=asyncio.FIRST_COMPLETED)
            assert first.result().name == "UNAVAILABLE"
            assert await channel.unary_unary("/s/unary")(b"new", timeout=60) == b"new"
            await asyncio.wait(others, return_when=asyncio.FIRST_COMPLETED)
            kept = [call for call in idle if not call.done()]
            assert len(kept) == 2
            for call in kept:
                await call.write(b"late")
                assert await (call.read() if method == "stream" else call) == b"late"
        await server.stop(0)

    asyncio.run(crowd())


def test_calls_and_connections_past_their_limits_are_refused(monkeypatch):
    monkeypatch.setattr(calls, "MAX_CALLS", 1)
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 1)

    async def crowd():
        begun, released = asyncio.Event(), asyncio.Event()

        async def wait(gateway, request):
            begun.set()
            await released.wait()
            return RpcReply([b"done"])

        server, address = await serve({"wait": wait})
        own = [("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(address, own) as one, grpc.aio.insecure_channel(address, own) as other:
            first = one.unary_unary("/s/wait")(b"", timeout=60)
            await begun.wait()
            codes = [(await each.unary_unary("/s/wait")(b"", timeout=60).code()).name for each in (one, other)]
            released.set()
            assert (await first, codes) == (b"done", ["UNAVAILABLE", "UNAVAILABLE"])
        await server.stop(0)

    asyncio.run(crowd())


def test_inference_takes_typed_or_raw_contents_but_not_both(rpc):
    given = {"name": "x", "datatype": "FP32", "shape": [1, 1], "contents": {"fp32_contents": [2]}}
    message = inference_pb2.ModelInferRequest(
        model_name="toolbox", id="7", inputs=[given], parameters={"signature": {"string_param": "line"}}
    )
    reply = rpc.call(INFER, message)
    # Field 6, raw_output_contents, with four bytes.
    assert reply.endswith(b"\x32\x04" + np.float32(3).tobytes())
    assert inference_pb2.ModelInferResponse.FromString(reply).id == "7"
    message.raw_input_contents.append(np.float32(2).tobytes())
    assert "cannot go with raw_input_contents" in rpc.refusal(INFER, message)[1]
    message.inputs[0].ClearField("contents")
    assert rpc.call(INFER, message).endswith(b"\x32\x04" + np.float32(3).tobytes())


@pytest.mark.parametrize(
    "method",
    [
        "/tensorflow.serving.ModelService/HandleReloadConfigRequest",
        "/inference.GRPCInferenceService/RepositoryModelUnload",
    ],
)
def test_nothing_is_controlled_from_here(rpc, method):
    assert rpc.refusal(method, b"")[0] == "UNIMPLEMENTED"
