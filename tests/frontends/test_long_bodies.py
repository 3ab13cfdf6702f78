"""Long bodies and messages are converted in pieces, with the same results and errors as short ones."""

import gzip
import json
import re
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from agent.errors import InvalidInput, TooLarge
from agent.frontends import json_writer
from agent.frontends.inference import rpc as inference_rpc
from agent.frontends.inference.calls import DATATYPES
from agent.frontends.tfserving import rest as tfserving_rest
from agent.frontends.tfserving import rpc as tfserving_rpc
from agent.protos import inference_pb2, tfserving_pb2
from model_contracts.tensors import ITEM_SIZES, ImageSpec, Signature, Tensor, TensorSpec
from tests.frontends.callers import INFER, PREDICT, b64
from tests.frontends.decoding import GATEWAY, ROOM, finish, in_pieces, read_infer, read_predict
from tests.frontends.test_decoders import JSON, SPLICES, spliced, write_tensor

SHAPES = arrays.array_shapes(min_dims=1, max_dims=3, max_side=4)
NUMBERS = arrays.arrays(st.sampled_from(list(ITEM_SIZES)), SHAPES)
ARRAYS = NUMBERS | arrays.arrays(object, SHAPES, elements=st.text('a"\\[]{},é', max_size=9))
PIECES = st.integers(1, 60)


def taking(dtype, *names, image=None):
    return Signature("s", tuple(TensorSpec(name, dtype, image=image) for name in names), ())


def outcome(read):
    try:
        return read()
    except InvalidInput as error:
        return str(error)


def both_ways(size, read):
    whole = outcome(read)
    with in_pieces(size):
        return whole, outcome(read)


@given(ARRAYS, PIECES, st.sampled_from([None, 1]), st.sampled_from([None, "float32", "uint8", "string"]))
def test_json_in_every_form_gives_the_same_tensors_or_the_same_error(array, size, indent, other_type):
    dtype = other_type or Tensor.from_array(array).dtype
    rows = array.tolist()
    described = {"data": rows, "name": "x", "datatype": DATATYPES[dtype], "shape": array.shape}
    for document, read in (
        ({"instances": rows}, lambda text: read_predict(text, taking(dtype, "x"))),
        ({"inputs": {"y": rows, "x": rows, "z": rows}}, lambda text: read_predict(text, taking(dtype, "x", "y"))),
        ({"instances": [{"x": r, "y": r} for r in rows]}, lambda text: read_predict(text, taking(dtype, "x", "y"))),
        ({"inputs": [described, described | {"name": "y"}]}, read_infer),
    ):
        text = json.dumps(document, indent=indent, ensure_ascii=False).encode()
        whole, pieced = both_ways(size, lambda: read(text))  # noqa: B023
        assert pieced == whole
        assert other_type or not isinstance(whole, str)


@given(st.lists(JSON), st.sampled_from(["float32", "string"]), PIECES, SPLICES)
def test_any_json_is_read_or_refused_alike(rows, dtype, size, splice):
    text = json.dumps({"instances": rows}).encode()
    for body in (text, spliced(text, splice)):
        whole, pieced = both_ways(size, lambda: read_predict(body, taking(dtype, "x", image=ImageSpec())))  # noqa: B023
        assert pieced == whole or type(pieced) is type(whole) is str


@pytest.mark.parametrize(
    ("dtype", "rows"),
    [
        ("float32", [[1, 2]] * 9 + [[1]] + [[1, 2]] * 9),
        ("float32", [[1, 2]] * 9 + [1] * 20),
        ("float32", [1] * 30 + [None]),
        ("float32", [1.5] * 30 + [1e39]),
        ("uint8", [1] * 30 + [256]),
        ("string", ["a"] * 30 + [1] * 30),
        ("string", [b64(b"a")] * 30 + [{"b64": "!"}]),
        ("float32", [{"x": 1}] * 30 + [{"y": 1}] * 30),
    ],
    ids=range(8),
)
def test_a_late_mistake_has_the_same_words(dtype, rows):
    whole, pieced = both_ways(20, lambda: read_predict({"instances": rows}, taking(dtype, "x")))
    assert isinstance(whole, str) and pieced == whole


def test_a_syntax_error_is_placed_in_the_callers_own_text():
    text = b'{"instances": [' + b"1234, " * 50 + b"12 34, " + b"1234, " * 50 + b"1]}"
    whole, pieced = both_ways(20, lambda: read_predict(text, taking("int32", "x")))
    assert re.findall(r"char (\d+)", whole) == re.findall(r"byte (\d+)", pieced) == [str(text.index(b" 34") + 1)]


def test_short_text_for_large_tensors_is_refused_before_they_are_made():
    with pytest.raises(TooLarge, match="max_request"):
        read_predict({"inputs": [0] * (ROOM // 8 + 1)}, taking("float64", "x"))


@given(ARRAYS, st.integers(1, 20), st.booleans(), st.sampled_from([["y"], ["y", "z_bytes"]]))
def test_a_long_answer_has_the_same_text(array, size, in_rows, names):
    outputs = dict.fromkeys(names, Tensor.from_array(array))

    async def printed():
        answer = await tfserving_rest._answer(GATEWAY, outputs, in_rows)
        return answer if isinstance(answer, bytes) else b"".join([text async for text in answer])

    with mock.patch.object(json_writer, "PIECE", size):
        assert finish(printed()) == tfserving_rest.write_predict(outputs, in_rows)


@given(ARRAYS, st.integers(1, 12), SPLICES)
def test_typed_fields_give_the_same_tensors(array, size, splice):
    tensor = Tensor.from_array(array)
    with mock.patch.object(tfserving_rpc, "_PIECE", size):
        proto = tfserving_pb2.TensorProto.FromString(write_tensor(tensor))
    data = tfserving_pb2.PredictRequest(model_spec={"name": "m"}, inputs={"x": proto, "y": proto}).SerializeToString()
    with in_pieces(size):
        assert finish(tfserving_rpc.read_predict(GATEWAY, data)).tensors == {"x": tensor, "y": tensor}
    whole, pieced = both_ways(size, lambda: finish(tfserving_rpc.read_predict(GATEWAY, spliced(data, splice))))
    assert pieced == whole or isinstance(whole, str)

    field = inference_rpc._TYPED_FIELDS.get(tensor.dtype)
    if field:
        contents = {field: getattr(proto, tfserving_rpc.TYPED_FIELDS[tensor.dtype])}
        inputs = [
            {"name": n, "datatype": DATATYPES[tensor.dtype], "shape": array.shape, "contents": contents} for n in "xy"
        ]
        data = inference_pb2.ModelInferRequest(inputs=inputs).SerializeToString()
        with in_pieces(size):
            assert finish(inference_rpc.read_infer(GATEWAY, data))[1].tensors == {"x": tensor, "y": tensor}


def test_a_daemon_streams_both_protocols_json_both_ways(http):
    a = np.random.default_rng(0).random((40_000, 2), np.float32)
    rows = [{"a": pair, "b": index} for index, pair in enumerate(a.tolist())]
    text = json.dumps({"instances": rows, "signature_name": "pair"}).encode()
    answers = http.post(PREDICT, gzip.compress(text, 1), Content_Encoding="gzip").json["predictions"]
    assert np.array_equal(np.float32([row["sum"] for row in answers]), a.sum(1))

    inputs = [
        {"name": "a", "shape": a.shape, "data": a.tolist(), "datatype": "FP32"},
        {"name": "b", "shape": [len(a)], "data": list(range(len(a))), "datatype": "INT32"},
    ]
    outputs = [{"name": "sum", "parameters": {"binary_data": True}}, {"name": "twice"}]
    reply = http.post(INFER, {"inputs": inputs, "outputs": outputs, "parameters": {"signature": "pair"}, "id": "7"})
    length = int(reply.headers["Inference-Header-Content-Length"])
    answer = json.loads(reply.body[:length])
    assert (answer["id"], answer["outputs"][1]["data"]) == ("7", list(range(0, 2 * len(a), 2)))
    assert reply.body[length:] == a.sum(1).tobytes()


def test_a_long_answer_that_json_cannot_hold_is_refused_before_it_begins(http):
    assert "ends in _bytes" in http.predict("text", inputs=["a"] * 40_000 + [b64(b"\xff")]).error(400)
