"""Properties of every decoder: what is written reads back, and anything else is read or refused, never a crash."""

import base64
import json
from contextlib import suppress

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from agent.errors import InvalidInput
from agent.frontends import protobuf, values
from agent.frontends.inference import rest as inference_rest
from agent.frontends.inference import rpc as inference_rpc
from agent.frontends.inference.calls import DATATYPES
from agent.frontends.tfserving import rest as tfserving_rest
from agent.frontends.tfserving import rpc as tfserving_rpc
from agent.media import base64 as lenient
from agent.protos import example_pb2, inference_pb2, tfserving_pb2
from model_contracts.tensors import ITEM_SIZES, ImageSpec, Signature, Tensor, TensorSpec
from tests.frontends.decoding import GATEWAY, ROOM, finish, read_examples, read_infer, read_predict

ARRAYS = arrays.arrays(st.sampled_from(list(ITEM_SIZES)), arrays.array_shapes(min_dims=0, max_dims=4, max_side=3))
KEYS = st.sampled_from(["x", "y", "b64", "name", "data", "binary_data_size", "\ud800"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=8,
)
SPLICES = st.tuples(st.integers(0, 40), st.integers(0, 3), st.binary(max_size=4))


def body(document):
    return memoryview(json.dumps(document).encode())


def spliced(data, splice):
    at, cut, junk = splice
    return data[:at] + junk + data[at + cut :]


def assert_same(tensor, array):
    assert (tensor.dtype, tensor.shape) == (array.dtype.name, array.shape)
    np.testing.assert_array_equal(tensor.to_array(), array)


@given(st.binary(), st.sampled_from([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]), st.booleans())
def test_base64_reads_back(data, encode, padded):
    assert lenient.decode(encode(data) if padded else encode(data).replace(b"=", b"")) == data


@given(st.binary(min_size=3), st.integers(0, 3), st.sampled_from(list(b"!*.=\0\xff")))
def test_base64_with_a_foreign_character_is_refused(data, at, foreign):
    text = base64.b64encode(data)
    assert lenient.decode(text[:at] + bytes([foreign]) + text[at:]) is None


@given(ARRAYS)
def test_tfserving_json_reads_back(array):
    written = json.loads(tfserving_rest.write_predict({"y": Tensor.from_array(array)}, False))["outputs"]
    signature = Signature("s", (TensorSpec("x", array.dtype.name),), ())
    assert_same(read_predict({"inputs": written}, signature)["x"], array)


@given(
    st.sampled_from(["instances", "inputs", "signature_name"]), JSON, st.sampled_from(list(DATATYPES)), st.booleans()
)
def test_any_tfserving_json_is_read_or_refused(key, value, dtype, is_image):
    signature = Signature("s", (TensorSpec("x", dtype, image=ImageSpec() if is_image else None),), ())
    with suppress(InvalidInput):
        read_predict({key: value}, signature)["x"].check()


@given(st.lists(st.dictionaries(KEYS, JSON, max_size=2), max_size=2) | JSON, st.just({}) | JSON)
def test_any_examples_are_read_or_refused(rows, context):
    with suppress(InvalidInput):
        serialized = read_examples({"examples": rows, "context": context})
        assert len([example_pb2.Example.FromString(data) for data in serialized]) == len(rows)


@given(SPLICES)
def test_a_spoiled_example_list_is_read_or_refused(splice):
    sound = tfserving_pb2.Input(example_list_with_context={"examples": [b"one", b"two"], "context": b"both"})
    with suppress(InvalidInput):
        finish(tfserving_rpc.read_examples(memoryview(spliced(sound.SerializeToString(), splice)), ROOM)).check()


def write_tensor(tensor):
    return b"".join(finish(tfserving_rpc.write_tensor(GATEWAY, tensor)))


def read_tensor(proto):
    entry = b"".join([*protobuf.bytes_field(1, b"x"), *protobuf.bytes_field(2, proto)])
    request = tfserving_pb2.PredictRequest(model_spec={"name": "m"}).SerializeToString()
    return tfserving_rpc.read_whole(b"".join([request, *protobuf.bytes_field(2, entry)]), ROOM).tensors


@given(ARRAYS)
def test_tensor_protos_read_back(array):
    assert_same(read_tensor(write_tensor(Tensor.from_array(array)))["x"], array)


@given(ARRAYS, SPLICES)
def test_a_spoiled_tensor_proto_is_read_or_refused(array, splice):
    with suppress(InvalidInput):
        data = spliced(write_tensor(Tensor.from_array(array)), splice)
        assert sum(len(tensor.data) for tensor in read_tensor(data).values()) <= ROOM


@given(ARRAYS)
def test_inference_json_reads_back(array):
    about = {"outputs": [{"name": "x", "datatype": DATATYPES[array.dtype.name], "shape": array.shape}]}
    written = json.loads(inference_rest.write_infer(about, {"x": Tensor.from_array(array)}))["outputs"]
    assert_same(read_infer({"inputs": written})["x"], array)


@given(
    st.sampled_from(["name", "datatype", "shape", "data", "parameters"]),
    JSON,
    st.sampled_from(list(DATATYPES.values())),
)
def test_any_inference_json_is_read_or_refused(key, value, datatype):
    given = {"name": "x", "datatype": datatype, "shape": [1], "data": [1]} | {key: value}
    with suppress(InvalidInput):
        assert len(read_infer({"inputs": [given]})) == 1


@given(SPLICES)
def test_a_spoiled_inference_message_is_read_or_refused(splice):
    given = {"name": "x", "datatype": "INT8", "shape": [2], "contents": {"int_contents": [1, 2]}}
    sound = inference_pb2.ModelInferRequest(inputs=[given], parameters={"timeout": {"int64_param": 5}})
    with suppress(InvalidInput):
        for tensor in inference_rpc.read_whole(spliced(sound.SerializeToString(), splice))[1].tensors.values():
            tensor.check()


@given(st.integers(1, 2 * values.MAX_JSON_DEPTH), st.text('[]{}"\\', max_size=200))
def test_json_depth_is_exact_whatever_the_strings_hold(depth, text):
    document = text
    for _ in range(depth):
        document = {text: document}
    try:
        assert values.load_object(body(document)) == document and depth <= values.MAX_JSON_DEPTH
    except InvalidInput:
        assert depth > values.MAX_JSON_DEPTH


@given(st.sampled_from([0, 1, 127, 128, 16_383, 16_384, 1 << 21]))
def test_a_bytes_field_is_what_protobuf_reads(size):
    assert tfserving_pb2.GetModelMetadataResponse.Packed.FromString(
        b"".join(protobuf.bytes_field(2, bytes(size)))
    ).value == bytes(size)
