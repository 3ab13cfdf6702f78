"""numpy's own string types drop the NULs at a string's end, and a serialised message often ends in one."""

import json

import numpy as np
import pytest

from agent.errors import FieldmodelError
from agent.protos import inference_pb2
from model_contracts.tensors import STRING, Tensor, TensorSpec, pack_strings
from tests.frontends import test_grpc as over_grpc
from tests.frontends.callers import INFER, b64
from tests.support.predictors import FunctionPredictor


def by_rows(daemon, http, rpc, texts):
    return http.predict("string", instances=texts).json["predictions"]


def by_columns(daemon, http, rpc, texts):
    return http.predict("string", inputs=texts).json["outputs"]


def by_base64(daemon, http, rpc, texts):
    given = [b64(text.encode()) for text in texts]
    outputs = http.predict("text", inputs=given).json["outputs"]
    assert outputs["raw_bytes"] == given
    return outputs["plain"]


def by_json_scalars(daemon, http, rpc, texts):
    return [http.predict("one_text", inputs=text).json["outputs"] for text in texts]


def by_inference_json(daemon, http, rpc, texts):
    given = {"name": "in", "datatype": "BYTES", "shape": [len(texts)], "data": texts}
    return http.post(INFER, {"inputs": [given], "parameters": {"signature": "string"}}).json["outputs"][0]["data"]


def by_serving_grpc(daemon, http, rpc, texts):
    given = over_grpc.tensor(STRING, [len(texts)], string_val=[text.encode() for text in texts])
    answer = over_grpc.predict(rpc, over_grpc.request("string", **{"in": given}))["out"]
    return [each.decode() for each in answer.string_val]


def by_inference_grpc(daemon, http, rpc, texts):
    request = inference_pb2.ModelInferRequest(
        model_name="toolbox",
        inputs=[{"name": "in", "datatype": "BYTES", "shape": [len(texts)]}],
        parameters={"signature": {"string_param": "string"}},
        raw_input_contents=[pack_strings(texts)],
    )
    (raw,) = inference_pb2.ModelInferResponse.FromString(rpc.call(over_grpc.INFER, request)).raw_output_contents
    return [each.decode() for each in Tensor(STRING, (len(texts),), raw).to_array()]


def by_client_text(daemon, http, rpc, texts):
    return [each.decode() for each in daemon.client.predict("toolbox", texts, signature="string").outputs["out"]]


def by_client_bytes(daemon, http, rpc, texts):
    return by_client_text(daemon, http, rpc, [text.encode() for text in texts])


def by_client_scalars(daemon, http, rpc, texts):
    answers = (daemon.client.predict("toolbox", text, signature="one_text") for text in texts)
    return [answer.outputs["plain"].item().decode() for answer in answers]


WAYS = [
    by_rows, by_columns, by_base64, by_json_scalars, by_inference_json, by_serving_grpc, by_inference_grpc,
    by_client_text, by_client_bytes, by_client_scalars,
]  # fmt: skip


@pytest.mark.parametrize("way", WAYS)
def test_a_string_keeps_the_nul_at_its_end(daemon, http, rpc, way):
    # The long one is parsed and printed in the offload process, or a piece at a time.
    for texts in (["a\0", "\0\0", "a\0b"], ["a" * 600_000 + "\0"]):
        answers = way(daemon, http, rpc, texts)
        assert [(len(each), each[-3:]) for each in answers] == [(len(each), each[-3:]) for each in texts]


@pytest.mark.parametrize("given", [["a\0", "b"], [b"a\0", b"b"], [[b"a\0"], [b"b"]]], ids=["text", "bytes", "nested"])
def test_a_bulk_job_keeps_it_or_says_that_its_file_cannot(tmp_path, given):
    def echo(x):
        return Tensor.from_array(x).to_array().reshape(-1)

    model = FunctionPredictor(echo, TensorSpec("x", STRING, (-1,) * np.ndim(given)), TensorSpec("y", STRING, (-1,)))
    assert model.run({"x": given}).outputs["y"].tolist() == [b"a\0", b"b"]
    model.run({"x": given}, tmp_path / "out.jsonl")
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [line["outputs"]["y"] for line in lines] == ["a\0", "b"]
    for name in ("out.npy", "out.npz"):
        with pytest.raises(FieldmodelError, match=r"ends in a zero byte.*\.jsonl"):
            model.run({"x": given}, tmp_path / name)
        assert not (tmp_path / name).exists()
