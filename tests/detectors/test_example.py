"""examples/detector, through a real daemon with no TensorFlow, on every protocol."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from agent.protos import inference_pb2, tfserving_pb2
from tests.frontends.callers import Grpc, Http, b64
from tests.support.processes import REPO, Device, without

EXAMPLE = REPO / "examples/detector"
# As make.py drew them. The phone's picture is stored on its side.
DRAWN = {
    "empty.png": {},
    "phone.jpg": {"triangle": (30, 30, 140, 140), "circle": (110, 190, 210, 290)},
    "three.jpg": {"circle": (20, 30, 110, 120), "square": (200, 20, 280, 100), "triangle": (120, 130, 220, 230)},
}
FILES = [(EXAMPLE / "pictures" / name).read_bytes() for name in DRAWN]
# Two pixels of the model's input.
NEAR = 10


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    ports = {"http": "127.0.0.1:0", "grpc": "127.0.0.1:0"}
    device = Device(folder, without(folder / "slim", "tensorflow"), model=EXAMPLE / "shapes", poll=None, **ports)
    try:
        device.start().wait_live("shapes", 1)
        yield device
    finally:
        device.kill()
    assert "Traceback" not in device.log, device.log


def assert_drawn(found, name):
    assert sorted(label for label, _ in found) == sorted(DRAWN[name])
    for label, box in found:
        assert box == pytest.approx(DRAWN[name][label], abs=NEAR)


def test_every_protocol_gives_the_boxes(device):
    for name, found in zip(DRAWN, device.client.predict("shapes", FILES).detections, strict=True):
        assert_drawn([(each.label, each.box) for each in found], name)
    listeners = device.status()["listeners"]
    http, rpc = Http(listeners["http"]), Grpc(listeners["grpc"])
    for files in (FILES[:1], FILES):
        outputs = device.client.predict("shapes", files).outputs
        shapes = {name: list(array.shape) for name, array in outputs.items()}
        rows = http.post("/v1/models/shapes:predict", {"instances": list(map(b64, files))}).json["predictions"]
        for name, array in outputs.items():
            given = np.array([row[name] for row in rows], "S" if name == "labels" else array.dtype)
            assert given.reshape(array.shape).tolist() == array.tolist()

        images = {"dtype": "DT_STRING", "tensor_shape": {"dim": [{"size": len(files)}]}, "string_val": files}
        request = tfserving_pb2.PredictRequest(model_spec={"name": "shapes"}, inputs={"images": images})
        reply = tfserving_pb2.PredictResponse.FromString(
            rpc.call("/tensorflow.serving.PredictionService/Predict", request)
        )
        tensors = {name: tfserving_pb2.TensorProto.FromString(each) for name, each in reply.outputs.items()}
        assert {name: [dim.size for dim in each.tensor_shape.dim] for name, each in tensors.items()} == shapes
        assert list(tensors["labels"].string_val) == list(outputs["labels"].flat)

        images = {"name": "images", "datatype": "BYTES", "shape": [len(files)], "contents": {"bytes_contents": files}}
        request = inference_pb2.ModelInferRequest(model_name="shapes", inputs=[images])
        reply = inference_pb2.ModelInferResponse.FromString(
            rpc.call("/inference.GRPCInferenceService/ModelInfer", request)
        )
        assert {each.name: list(each.shape) for each in reply.outputs} == shapes
        assert reply.raw_output_contents[0] == outputs["boxes"].tobytes()
    rpc.channel.close()

    black = {"name": "images", "datatype": "UINT8", "shape": [1, 2, 2, 3], "data": [0] * 12}
    reply = http.post("/v2/models/shapes/infer", {"inputs": [black]}).json
    assert [each["data"] for each in reply["outputs"]] == [[], [], [], [], [0]]


def test_the_command_prints_writes_and_draws_them(device, tmp_path):
    printed = device.run("predict", "shapes", EXAMPLE / "pictures").stdout
    assert "empty.png: nothing found" in printed
    for name in DRAWN:
        lines = re.findall(rf"{name}: (\w+) [.\d]+ from \((\d+), (\d+)\) to \((\d+), (\d+)\)", printed)
        assert_drawn([(label, tuple(map(int, box))) for label, *box in lines], name)
    written = device.run("predict", "shapes", EXAMPLE / "pictures", "--json", "--output", f"{tmp_path}/drawn/").stdout
    assert [each["outputs"]["count"] for each in json.loads(written)["results"]] == [[0], [2], [3]]
    assert Image.open(tmp_path / "drawn/phone.png").size == (240, 320)
