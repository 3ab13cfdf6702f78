import json
import zlib

import numpy as np
import pytest

from agent.errors import InvalidInput
from agent.frontends.inference.calls import DATATYPES, classify, raw_call
from model_contracts.tensors import Signature, Tensor, TensorSpec, pack_strings
from tests.frontends.callers import BLUE, INFER, RED, b64, plain

A = {"name": "a", "datatype": "FP32", "shape": [2, 2], "data": [1, 2, 3, 4]}
B = {"name": "b", "datatype": "INT32", "shape": [2], "data": [5, 6]}


def pair(*inputs, **more):
    return {"inputs": inputs, "parameters": {"signature": "pair"}} | more


def with_binary(http, request, binary):
    text = json.dumps(request).encode()
    return http.post(INFER, text + binary, Inference_Header_Content_Length=str(len(text)))


@pytest.mark.parametrize("data", [[1, 2, 3, 4], [[1, 2], [3, 4]]])
def test_data_is_flat_or_nested_the_id_is_echoed_and_no_outputs_means_all(http, data):
    reply = http.post(INFER, pair(A | {"data": data}, B, id="ticket"))
    assert reply.json == {
        "model_name": "toolbox",
        "model_version": "1",
        "id": "ticket",
        "parameters": {"prediction_id": reply.headers["fieldmodel-prediction-id"]},
        "outputs": [
            {"name": "sum", "datatype": "FP32", "shape": [2], "data": [3, 7]},
            {"name": "twice", "datatype": "INT32", "shape": [2], "data": [10, 12]},
        ],
    }


@pytest.mark.parametrize("dtype", DATATYPES)
def test_every_type_comes_back_as_it_went(http, dtype):
    data = {"bool": [True, False], "string": ["a", "é"]}.get(dtype, [0, 127])
    given = {"name": "in", "datatype": DATATYPES[dtype], "shape": [2], "data": data}
    reply = http.post(INFER, {"inputs": [given], "parameters": {"signature": dtype}})
    assert reply.json["outputs"] == [given | {"name": "out"}]


def test_binary_and_json_tensors_mix_both_ways(http):
    a = {"name": "a", "datatype": "FP32", "shape": [2, 2], "parameters": {"binary_data_size": 16}}
    outputs = [{"name": "twice", "parameters": {"binary_data": True}}, {"name": "sum"}]
    reply = with_binary(http, pair(a, B, outputs=outputs), np.float32([1, 2, 3, 4]).tobytes())
    length = int(reply.headers["Inference-Header-Content-Length"])
    twice, total = json.loads(reply.body[:length])["outputs"]
    assert (twice["parameters"], total["data"]) == ({"binary_data_size": 8}, [3, 7])
    assert reply.body[length:] == np.int32([10, 12]).tobytes()


def test_bytes_elements_carry_their_length(http):
    given = {"name": "in", "datatype": "BYTES", "shape": [2], "parameters": {"binary_data_size": 11}}
    request = {"inputs": [given], "parameters": {"signature": "string", "binary_data_output": True}}
    data = b"\3\0\0\0\xff\0\0" + b"\0\0\0\0"
    assert with_binary(http, request, data).body.endswith(b"}" + data)
    assert "do not make [2] strings" in with_binary(http, request, b"\x09" + data[1:]).error(400)


def test_images_come_as_binary_or_base64_and_can_be_classified(http):
    files = [plain(BLUE, 20, 30), plain(RED)]
    outputs = [{"name": "scores", "parameters": {"classification": 1}}]
    given = {"name": "images", "datatype": "BYTES", "shape": [2, 1]}
    binary = given | {"parameters": {"binary_data_size": len(pack_strings(files))}}
    for reply in (
        with_binary(http, {"inputs": [binary], "outputs": outputs}, pack_strings(files)),
        http.post(INFER, {"inputs": [given | {"data": [b64(file)["b64"] for file in files]}], "outputs": outputs}),
    ):
        assert reply.json["outputs"][0]["data"] == ["1.000000:2:blue", "1.000000:0:red"]


def test_a_body_may_be_deflated(http):
    reply = http.post(INFER, zlib.compress(json.dumps(pair(A, B)).encode()), Content_Encoding="deflate")
    assert reply.json["outputs"][0]["data"] == [3, 7]


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({}, "missing required field `inputs`"),
        (pair(A), "The model takes the inputs"),
        (pair(A, A), "given twice"),
        (pair(A | {"data": [1]}, B), "do not make the shape"),
        (pair(A | {"shape": [-2, -2]}, B), "none negative"),
        (pair(A | {"datatype": "FP64"}, B), "must be float32"),
        (pair(A | {"datatype": "BF16"}, B), "Use one of"),
        (pair(A | {"data": None}, B), 'either "data"'),
        (pair(A | {"data": None, "parameters": {"binary_data_size": 16}}, B), "0 bytes follow"),
        (pair(A | {"data": None, "parameters": {"binary_data_size": -1}}, B), "0 or more"),
        (pair(A | {"parameters": {"shared_memory_region": "x"}}, B), "shared memory is not supported"),
        (pair(A, B, outputs=[{"name": "summ"}]), "Did you mean 'sum'?"),
    ],
)
def test_a_bad_request_is_explained(http, request_, words):
    assert words in http.post(INFER, request_).error(400)


def test_a_wrong_json_length_is_explained(http):
    assert "length of the JSON" in http.post(INFER, pair(A, B), Inference_Header_Content_Length="9999").error(400)


def test_a_deadline_is_504(http):
    slow = {"name": "images", "datatype": "BYTES", "shape": [1], "data": [b64(plain(RED, 2000, 2000))["b64"]]}
    assert "did not answer" in http.post(INFER, {"inputs": [slow], "parameters": {"timeout": 1000}}).error(504)


def test_health_and_metadata(http):
    for path in ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/v2/models/toolbox/versions/1/ready"):
        assert http.get(path).status == 200
    assert [http.get(f"/v2/models/{path}/ready").status for path in ("other", "toolbox/versions/2")] == [404, 503]
    assert "binary_tensor_data" in http.get("/v2").json["extensions"]
    about = http.get("/v2/models/toolbox").json
    assert about["versions"] == ["1"]
    assert about["inputs"] == [{"name": "images", "datatype": "FP32", "shape": [-1, 8, 8, 3]}]
    assert "no model 'other'" in http.get("/v2/models/other").error(404)


@pytest.mark.parametrize("path", ["/v2/repository/models/toolbox/unload", "/v2/logging", "/rollback"])
def test_nothing_is_controlled_from_here(http, path):
    assert "is not served" in http.post(path, {}).error(404)


# As Triton 2.51 answered, for a model that takes batches and has the labels a, b, an empty line, and d.
@pytest.mark.parametrize(
    ("scores", "count", "answer"),
    [
        (np.float32([[0.1, 0.5, 0.3, 0.2, 0.9]]), 9, ["0.900000:4 0.500000:1:b 0.300000:2 0.200000:3:d 0.100000:0:a"]),
        (np.float32([[1, 2, 2, 1, 2]]), 5, ["2.000000:1:b 2.000000:2 2.000000:4 1.000000:0:a 1.000000:3:d"]),
        (
            np.float32([[1e-8, -1e-8, 1e20, np.inf, -np.inf]]),
            5,
            ["inf:3:d 100000002004087734272.000000:2 0.000000:0:a -0.000000:1:b -inf:4"],
        ),
        (np.float64([[0.1234565, 2]]), 2, ["2.000000:1:b 0.123456:0:a"]),
        (np.int32([[[1, 7], [9, 3]], [[4, 2], [0, 8]]]), 2, ["9:2 7:1:b", "8:3:d 4:0:a"]),
        (np.uint8([[65, 200]]), 2, ["200:1:b 65:0:a"]),
        (np.int8([[-65, 100]]), 2, ["100:1:b -65:0:a"]),
    ],
    ids=range(7),
)
def test_a_classification_ranks_all_of_each_rows_values_as_triton_does(scores, count, answer):
    rows = classify(Tensor.from_array(scores), count, ["a", "b", "", "d"]).to_array()
    assert [b" ".join(row).decode() for row in rows] == answer


def test_scores_without_a_batch_are_one_row_and_nan_ranks_last():
    ranked = classify(Tensor.from_array(np.float32([np.nan, 1, 3, 2])), 4, [])
    assert ranked.to_array().tolist() == [b"3.000000:2", b"2.000000:3", b"1.000000:1", b"nan:0"]


def test_a_raw_binary_request_takes_its_shape_from_its_size(http):
    images = np.random.default_rng(0).random((2, 8, 8, 3), np.float32)
    reply = http.post(INFER, images.tobytes(), Inference_Header_Content_Length="0")
    length = int(reply.headers["Inference-Header-Content-Length"])
    shapes = {output["name"]: output["shape"] for output in json.loads(reply.body[:length])["outputs"]}
    assert shapes == {"scores": [2, 3], "planes": [2, 8, 8, 3]}
    assert len(reply.body) - length == images.nbytes + 24
    assert "not valid JSON" not in http.post(INFER, b"", Inference_Header_Content_Length="0").body.decode()
    assert "do not make" in http.post(INFER, images.tobytes()[:-4], Inference_Header_Content_Length="0").error(400)


# As Triton 2.51 answered. It takes the first axis as the batch.
@pytest.mark.parametrize(
    ("dtype", "shape", "body", "deduced", "data"),
    [
        ("int16", (-1, -1, 2), b"ABCDEFGHIJKL", (1, 3, 2), b"ABCDEFGHIJKL"),
        ("int16", (-1, -1, 2), b"", (1, 0, 2), b""),
        ("int16", (-1, 2), b"ABCD", (1, 2), b"ABCD"),
        ("string", (-1, 1), b"ABCDE", (1, 1), b"\5\0\0\0ABCDE"),
        ("string", (-1, 1), b"", (1, 1), bytes(4)),
    ],
)
def test_a_raw_binary_request_is_read_as_by_triton(dtype, shape, body, deduced, data):
    signature = Signature("default", (TensorSpec("x", dtype, shape),), ())
    assert raw_call(signature, memoryview(body)).tensors["x"] == Tensor(dtype, deduced, data)


@pytest.mark.parametrize(
    ("dtype", "shape", "deduced"),
    [("string", (-1,), (1,)), ("string", (), ()), ("uint8", (-1, -1, -1), None)],
)
def test_the_shapes_of_raw_binary_requests(dtype, shape, deduced):
    signature = Signature("default", (TensorSpec("x", dtype, shape),), ())
    if deduced is None:
        with pytest.raises(InvalidInput, match="does not tell its shape"):
            raw_call(signature, memoryview(bytes(12)))
    else:
        assert raw_call(signature, memoryview(bytes(12))).tensors["x"].to_array().shape == deduced
