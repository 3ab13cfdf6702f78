"""What the HTTP port keeps from one request for the next must never show, and it loads little."""

import json
import subprocess
import sys

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from agent.frontends.inference import rest
from agent.frontends.inference.calls import InferCall
from agent.frontends.monitoring import Metric
from agent.serving.plane import Answer
from model_contracts.tensors import Tensor
from tests.frontends.callers import INFER
from tests.frontends.decoding import GATEWAY, finish


@pytest.mark.parametrize("request_id", ["", 'my "é" %b'])
def test_a_remembered_reply_follows_the_version_and_the_outputs(request_id):
    call = InferCall({}, [], {"binary_data_output": True}, request_id)
    arrays = (np.ones((1, 2)), np.ones((2, 1)), np.ones((2, 1), np.int64), np.array([b"a"]), np.array([b"ab"]))
    for model, version, name in (("m", 1, "y"), ("m", 2, "y"), ("m", 2, 'z"%'), ("n", 2, "y")):
        for number, array in enumerate(arrays):
            answer = Answer(version, {name: Tensor.from_array(array)}, f"id-{number}")
            assert rest._binary_reply(model, request_id, answer) == finish(rest._reply(GATEWAY, model, call, answer))


def test_requests_with_one_header_each_get_their_own_answer(http):
    inputs = [
        {"name": "a", "datatype": "FP32", "shape": [1, 2], "parameters": {"binary_data_size": 8}},
        {"name": "b", "datatype": "INT32", "shape": [1], "data": [4]},
    ]
    text = json.dumps({"inputs": inputs, "parameters": {"signature": "pair"}}).encode()
    headers = {"Inference_Header_Content_Length": str(len(text))}
    for number in range(3):
        outputs = http.post(INFER, text + np.float32([number, 1]).tobytes(), **headers).json["outputs"]
        assert {output["name"]: output["data"] for output in outputs} == {"sum": [number + 1], "twice": [8]}
        assert "7 bytes follow" in http.post(INFER, text + bytes(7), **headers).error(400)


def test_any_text_can_be_a_metrics_label():
    label = 'a"b\\n\nc}'
    (family,) = text_string_to_metric_families("".join(Metric("gauge", "x", "Help.").add(2, model=label).lines))
    assert [(each.name, each.labels, each.value) for each in family.samples] == [("fieldmodel_x", {"model": label}, 2)]


def test_the_port_opens_without_large_libraries():
    modules = ("http.server", "monitoring", "feedback", "inference.rest", "tfserving.rest")
    program = "".join(f"import agent.frontends.{name};" for name in modules) + "import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"google.protobuf", "numpy", "PIL", "prometheus_client", "importlib.metadata"} & set(loaded)
