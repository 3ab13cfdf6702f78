"""The parsers that we wrote, each with sound inputs to start from. Any error but its own refusal is a bug."""

import asyncio
import gzip
import json
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np

from agent.errors import FieldmodelError
from agent.fleet import page
from agent.fleet.accepted import decode_accepted
from agent.fleet.overview import summarise
from agent.fleet.snapshot import FleetDevice, FleetSnapshot
from agent.frontends import protobuf
from agent.frontends.http import body as http_body
from agent.frontends.inference import rpc as inference_rpc
from agent.frontends.tfserving import rpc as tfserving_rpc
from agent.ipc import frames
from agent.protos import example_pb2, inference_pb2, tfserving_pb2
from agent.serving.inputs import check_inputs
from agent.telemetry import identity, reports
from model_contracts import channel, release
from model_contracts.errors import ContractError
from model_contracts.tensors import ImageSpec, Signature, Tensor, TensorSpec
from tests.frontends import http2_peer, http_wire
from tests.frontends.decoding import GATEWAY, ROOM, arrived, finish, in_pieces, read_examples, read_infer, read_predict

STORED = Path(__file__).parents[1] / "formats/1"
SIGNATURES = tuple(
    Signature(dtype, (TensorSpec("x", dtype),), ()) for dtype in ("float32", "float16", "int8", "bool", "string")
)
PICTURES = Signature("image", (TensorSpec("x", "float32", (-1, 2, 2, 3), image=ImageSpec()),), ())


def refusal():
    return suppress(FieldmodelError, ContractError, release.UnsupportedRelease)


def use(tensors):
    """What passes the supervisor's checks must make an array in the worker."""
    for signature in (*SIGNATURES, PICTURES):
        with refusal():
            tensor = check_inputs(signature, tensors)["x"]
            if tensor.dtype != "string":
                assert tensor.to_array().shape == tuple(tensor.shape)


def wire_frames(data):
    decoder = frames.Decoder(frames.Request, ROOM)
    with refusal():
        for piece in (data[:7], data[7:]):
            for frame in decoder.feed(piece):
                use(frame.tensors)
    with refusal():
        frames.Decoder(frames.Reply, ROOM).split_message(memoryview(data))


def read_both_ways(read, data):
    """A long body is read in pieces, and must give the same tensors as one that is read whole, or be refused too."""

    def outcome():
        with refusal():
            return read(data)
        return None

    whole = outcome()
    with in_pieces(1 + len(data) % 23):
        assert outcome() == whole
    if isinstance(whole, dict):
        use(whole)


def http_bodies(data):
    read_both_ways(lambda text: read_predict(text, *SIGNATURES, PICTURES), data)
    read_both_ways(lambda text: read_infer(text, bytes(8)), data)
    # A NaN is not equal to itself, but its bytes are.
    read_both_ways(lambda text: [_canonical(each) for each in read_examples(text)], data)


def _canonical(example):
    return example_pb2.Example.FromString(example).SerializeToString(deterministic=True)


def http_connections(data):
    """However the bytes are cut into reads, the same requests must be found in them."""
    with mock.patch.object(http_body, "in_thread", _at_once):
        whole, cut = (asyncio.run(http_wire.converse(data, size))[0] for size in (1 << 20, 1 + len(data) % 11))
    # A caller is told to continue only if its body is not here yet, and a refusal's length depends on its words.
    if b"expect" not in data.lower() and b"HEAD" not in data:
        assert http_wire.responses(whole) == http_wire.responses(cut)


async def _at_once(work, *arguments):
    return work(*arguments)


def grpc_bodies(data):
    size = 1 + len(data) % 17

    def outcome(read, message):
        with refusal():
            return read(message)
        return None

    with refusal():
        finish(tfserving_rpc.read_examples(memoryview(data), ROOM))
    for kind, read in (
        (tfserving_pb2.PredictRequest, lambda given: finish(tfserving_rpc.read_predict(GATEWAY, given)).tensors),
        (inference_pb2.ModelInferRequest, lambda given: finish(inference_rpc.read_infer(GATEWAY, given))[1].tensors),
    ):
        protobuf.needs_converting(kind, data, len(data) + size)
        use(outcome(read, data) or {})
        with in_pieces(0), mock.patch.object(protobuf, "_PIECE", size):
            lifted = outcome(read, data)
            assert outcome(read, arrived(data, size)) == lifted
        use(lifted or {})
    with refusal():
        if usual := inference_rpc.read_raw(data):
            assert usual == inference_rpc.read_whole(data)


def grpc_connections(data):
    for size in (1 << 20, 1 + len(data) % 31):
        asyncio.run(http2_peer.converse(data, size))


def manifests(data):
    with refusal():
        release.decode_manifest(data).blobs()
    with refusal():
        release.decode_as(data, release.Outline)
    with refusal():
        for entry in channel.decode_channel(data).models.values():
            entry.releases("device")


def fleet_reports(data):
    with refusal():
        decode_accepted(data)
    with refusal():
        report = reports.decode_report(data, "gate")
        device = FleetDevice(report, 1e9, stale=False, key=identity.signer_of(data))
        page.render(summarise(FleetSnapshot("field", 1e9, [device], []), {}, store_signed=1e8))


def _frames():
    arrays = (np.ones((1, 2), np.float32), np.array([b"a", b""], object), np.ones((1, 2, 2, 3), np.uint8))
    return [b"".join(frames.encode(frames.Request("predict", "m"), {"x": Tensor.from_array(x)})) for x in arrays]


def _json():
    given = {"name": "x", "datatype": "FP32", "shape": [2]}
    documents = (
        {"instances": [{"x": [1.5, float("nan")]}], "signature_name": "float32"},
        {"inputs": [[[1, 2], [3, 4]], [[5, 6], [7, -8]]], "signature_name": "int8"},
        {"inputs": {"x": [{"b64": "YQ=="}, "text"]}, "signature_name": "string"},
        {"instances": [{"b64": "YWJj" * 9}, "é😀\n" * 5], "signature_name": "string"},
        {"signature_name": "float16", "inputs": [0.1] * 20},
        {"examples": [{"a": [1, True], "b": 0.5, "c": {"b64": "YQ=="}}], "context": {"d": []}},
        {"inputs": [given | {"data": [1, 2]}], "outputs": [{"name": "y", "parameters": {"classification": 1}}]},
        {"inputs": [given | {"parameters": {"binary_data_size": 8}}], "id": "a"},
    )
    return [json.dumps(document).encode() for document in documents]


def _http():
    chunks = b"2\r\nhe\r\n3;a=b\r\nllo\r\n0\r\nSum: 1\r\n\r\n"
    requests = (
        http_wire.post("/echo", b"one", "Expect: 100-continue\r\n"),
        http_wire.post("/pieces", gzip.compress(b"one", mtime=0), "Content-Encoding: gzip\r\n"),
        http_wire.chunked("/echo", chunks, "Connection: Upgrade\r\nUpgrade: h2c\r\n"),
        http_wire.post("/none", b"one") + http_wire.chunked("/none", chunks),
        http_wire.get("http://a/name/%41?b", "Connection: keep-alive\r\n", "1.0"),
    )
    return [request + http_wire.get("/printed") for request in requests]


def _protobuf():
    shape = {"dim": [{"size": 2}]}
    tensors = (
        {"dtype": 1, "float_val": [1]},
        {"dtype": 6, "int_val": [-1, 5]},
        {"dtype": 7, "string_val": [b"a"]},
        {"dtype": 6, "tensor_content": b"ab"},
    )
    given = {"name": "x", "datatype": "INT8", "shape": [2]}
    messages = (
        *(
            tfserving_pb2.PredictRequest(model_spec={"name": "m"}, inputs={"x": tensor | {"tensor_shape": shape}})
            for tensor in tensors
        ),
        tfserving_pb2.Input(example_list_with_context={"examples": [b"one"], "context": b"both"}),
        inference_pb2.ModelInferRequest(inputs=[given | {"contents": {"int_contents": [1, 2]}}]),
        inference_pb2.ModelInferRequest(inputs=[given], raw_input_contents=[b"ab"]),
    )
    serialized = [message.SerializeToString() for message in messages]
    # Two negative numbers that are not packed, among an input's contents.
    loose = protobuf.bytes_field(5, (b"\x10" + b"\xff" * 9 + b"\x01") * 2)
    described = inference_pb2.InferInputTensor(**given).SerializeToString()
    return [*serialized, b"".join(protobuf.bytes_field(5, described, *loose))]


def _manifests():
    return [path.read_bytes() for path in sorted(STORED.glob("**/targets/**/*.json"))]


def _reports():
    documents = [json.loads(path.read_bytes()) | {"device": "gate"} for path in STORED.glob("**/reports/*/status.json")]
    more = {"store_signed": 5, "polled": 3, "problem": "No route."}
    return [identity.DeviceKey(bytes(32)).sign(json.dumps(each | more).encode()) for each in documents]


TARGETS = {
    "frames": (wire_frames, _frames),
    "http": (http_bodies, _json),
    "http-connections": (http_connections, _http),
    "grpc": (grpc_bodies, _protobuf),
    "grpc-connections": (grpc_connections, http2_peer.conversations),
    "manifests": (manifests, _manifests),
    "reports": (fleet_reports, _reports),
}
