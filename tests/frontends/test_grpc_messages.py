"""What we read and write of messages by hand must be what protobuf's own runtime would."""

import asyncio
from unittest import mock

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.errors import InvalidInput, TooLarge
from agent.frontends import protobuf
from agent.frontends.inference import rpc as inference
from agent.frontends.tfserving import examples
from agent.frontends.tfserving import rpc as tfserving
from agent.protos import inference_pb2, tfserving_pb2
from agent.serving.plane import Answer
from model_contracts.tensors import STRING, Tensor, pack_strings
from tests.frontends.decoding import GATEWAY, ROOM, arrived, finish, in_pieces
from tests.frontends.test_decoders import SPLICES, spliced
from tests.frontends.test_long_json import peak_of

CONTENTS = st.lists(st.binary(max_size=3) | st.just(bytes(200)), min_size=1, max_size=3)
IDS = st.text(max_size=3) | st.just("é" * 100)


def outcome(read):
    try:
        return read()
    except InvalidInput:
        return "refused"


@given(CONTENTS, IDS, SPLICES)
def test_a_request_that_is_known_again_is_read_as_if_it_were_new(contents, request_id, splice):
    inputs = [{"name": f"x{index}", "datatype": "UINT8", "shape": [2]} for index in range(len(contents))]
    data = inference_pb2.ModelInferRequest(
        model_name="m", id=request_id, inputs=inputs, outputs=[{"name": "y"}], raw_input_contents=contents
    ).SerializeToString()
    assert inference.read_raw(data) == inference.read_whole(data)
    spoiled = spliced(data, splice)
    assert outcome(lambda: inference.read_raw(spoiled)) in (None, outcome(lambda: inference.read_whole(spoiled)))


@given(CONTENTS, IDS, st.sampled_from(["a", "b", "c" * 130]), st.integers(1, 2))
def test_a_reply_has_its_own_version_ids_and_outputs(contents, request_id, prediction_id, version):
    outputs = {f"y{index}": Tensor("uint8", (len(data),), data) for index, data in enumerate(contents)}
    parts = inference._write_infer("m", request_id, Answer(version, outputs, prediction_id))
    assert inference_pb2.ModelInferResponse.FromString(b"".join(parts)) == inference_pb2.ModelInferResponse(
        model_name="m",
        model_version=str(version),
        id=request_id or prediction_id,
        parameters={"prediction_id": {"string_param": prediction_id}},
        outputs=[{"name": name, "datatype": "UINT8", "shape": tensor.shape} for name, tensor in outputs.items()],
        raw_output_contents=contents,
    )


def test_a_failure_in_a_stream_names_a_request_by_its_start():
    data = inference_pb2.ModelInferRequest(model_name="m", id="7", raw_input_contents=[bytes(99)]).SerializeToString()
    reply = inference_pb2.ModelStreamInferResponse.FromString(*inference._failure_in_stream(data[:50], "No.").parts)
    assert (reply.error_message, inference_pb2.ModelInferResponse.FromString(reply.infer_response).id) == ("No.", "7")


LISTS = st.fixed_dictionaries({"examples": CONTENTS, "context": st.binary(max_size=3)})


@given(st.lists(st.tuples(st.sampled_from(["example_list", "example_list_with_context"]), LISTS), min_size=1))
def test_examples_are_read_as_protobuf_merges_them(parts):
    data = b"".join(tfserving_pb2.Input(**{name: given}).SerializeToString() for name, given in parts)
    message = tfserving_pb2.Input.FromString(data)
    whole = message.example_list_with_context if message.example_list_with_context.examples else message.example_list
    joined = [whole.context + example for example in whole.examples]
    expected = Tensor(STRING, (len(joined),), pack_strings(joined))
    assert finish(tfserving.read_examples(memoryview(data), ROOM)) == expected


def test_others_are_answered_while_many_strings_are_read_in_place():
    strings = [b"%d" % number for number in range(20_000)]
    tensor = {"dtype": "DT_STRING", "tensor_shape": {"dim": [{"size": len(strings)}]}, "string_val": strings}
    predict = tfserving_pb2.PredictRequest(model_spec={"name": "m"}, inputs={"x": tensor}).SerializeToString()
    listed = tfserving_pb2.Input(example_list={"examples": strings}).SerializeToString()

    async def read(work):
        task, turns = asyncio.create_task(work), 0
        while not task.done():
            turns += 1
            await asyncio.sleep(0)
        assert turns > 4
        return task.result()

    expected = Tensor("string", (len(strings),), pack_strings(strings))
    assert asyncio.run(read(tfserving.read_predict(GATEWAY, predict))).tensors == {"x": expected}
    assert asyncio.run(read(tfserving.read_examples(memoryview(listed), ROOM))) == expected
    with pytest.raises(TooLarge, match="max_request"):
        asyncio.run(tfserving.read_examples(memoryview(listed), len(listed)))


@pytest.mark.parametrize("piece", [1, 9, 1000])
def test_results_in_pieces_read_as_the_whole(piece):
    classes = Tensor("string", (5, 2), pack_strings("abcdefghij"))
    results = examples.ExampleResults("classify", Tensor("uint8", (5, 2), bytes(range(10))), classes, [])
    with mock.patch.object(examples, "_PIECE", piece):
        pieces = [tfserving.write_results(each) for each in results.pieces()]
    assert b"".join(pieces) == tfserving.write_results(results)


def test_a_message_is_freed_once_it_is_converted_but_not_under_its_views():
    buffer = bytearray(8)
    message = memoryview(buffer)
    protobuf.let_go(message, [Tensor("uint8", (4,), message[4:])])
    assert len(message) == 8
    protobuf.let_go(message, [Tensor("uint8", (4,), bytes(4))])
    # Only a buffer without views can be resized.
    buffer.clear()


def varint(value):
    return protobuf._write_varint(value % (1 << 64))


INT8S = st.lists(st.integers(-128, 127), max_size=9)
# Not any four bytes: protobuf reads a float by way of a double, which changes a signalling NaN.
FLOATS = st.floats(width=32, allow_nan=False).map(lambda value: np.float32(value).tobytes())
# The fields of a TensorProto, as any encoder might write them.
VALUE_FIELDS = st.one_of(
    INT8S.map(lambda some: b"".join(protobuf.bytes_field(7, *map(varint, some)))),
    INT8S.map(lambda some: b"".join(b"\x38" + varint(each) for each in some)),
    st.lists(FLOATS).map(lambda some: b"".join(protobuf.bytes_field(5, *some))),
    st.lists(st.just(b"\x2d\0\0\x80\x3f")).map(b"".join),
    CONTENTS.map(lambda some: b"".join(b"".join(protobuf.bytes_field(8, each)) for each in some)),
    # An unknown field, and a known one with the wrong wire type.
    st.sampled_from([b"\x18\x01", b"\x28\x01"]),
)


@given(
    st.lists(st.tuples(st.sampled_from([b"x", b"y"]), st.lists(VALUE_FIELDS, max_size=5), st.booleans()), min_size=1),
    st.sampled_from(["DT_INT8", "DT_STRING", "DT_FLOAT"]),
    st.integers(1, 99),
)
def test_a_message_in_pieces_is_read_as_protobuf_reads_it(entries, dtype, size):
    data = tfserving_pb2.PredictRequest(model_spec={"name": "m"}).SerializeToString()
    described = tfserving_pb2.TensorProto(dtype=dtype, tensor_shape={"dim": [{"size": 500}]}).SerializeToString()
    for name, fields, is_key_last in entries:
        key, value = protobuf.bytes_field(1, name), protobuf.bytes_field(2, *fields, described)
        data += b"".join(protobuf.bytes_field(2, *(value + key if is_key_last else key + value)))
    with in_pieces(size):
        assert finish(tfserving.read_predict(GATEWAY, arrived(data, size))) == tfserving.read_whole(data, ROOM)


def with_numbers(*numbers, raw=()):
    inputs = [
        {"name": f"x{index}", "datatype": "INT8", "shape": [len(each)], "contents": {"int_contents": each}}
        for index, each in enumerate(numbers)
    ]
    return inference_pb2.ModelInferRequest(inputs=inputs, raw_input_contents=raw).SerializeToString()


@pytest.mark.parametrize("inputs", [1, 100])
def test_negative_numbers_are_never_held_at_ten_bytes_each(inputs):
    x = np.random.default_rng(0).integers(-128, 0, (inputs, 300_000 // inputs), np.int8)
    data = with_numbers(*x.tolist())
    tensors = []

    def read():
        tensors.extend(finish(inference.read_infer(GATEWAY, arrived(data, 1 << 15)))[1].tensors.values())

    with in_pieces(1 << 12):
        assert peak_of(read) < len(data) / 3
    assert b"".join(each.data for each in tensors) == x.tobytes()


def test_only_a_message_whose_tensors_can_stay_in_place_is_held_whole():
    def needs_converting(kind, data):
        return protobuf.needs_converting(kind, data[:4096], len(data))

    def predict(*tensors):
        entries = (tfserving_pb2.PredictRequest(inputs={str(id(each)): each}).SerializeToString() for each in tensors)
        return needs_converting(tfserving_pb2.PredictRequest, b"".join(entries))

    raw, floats, negative = {"tensor_content": bytes(9999)}, {"float_val": [0] * 9999}, {"int_val": [-1] * 9999}
    assert [predict(raw), predict(floats), predict(negative), predict(raw, negative)] == [False, False, True, True]
    assert needs_converting(inference_pb2.ModelInferRequest, with_numbers([-1] * 9999))
    assert not needs_converting(inference_pb2.ModelInferRequest, with_numbers([], [], raw=[bytes(9999)] * 2))


def test_a_message_of_countless_empty_fields_is_refused():
    with pytest.raises(TooLarge, match="too many fields"):
        finish(inference.read_infer(GATEWAY, b"\x0a\0" * ROOM))


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_a_daemon_takes_and_gives_negative_numbers_in_pieces(rpc, compression):
    x = np.random.default_rng(0).integers(-128, 9, 250_000).tolist()
    given = {"dtype": "DT_INT8", "tensor_shape": {"dim": [{"size": len(x)}]}, "int_val": x}
    request = tfserving_pb2.PredictRequest(
        model_spec={"name": "toolbox", "signature_name": "int8"}, inputs={"in": given}
    )
    reply = rpc.call("/tensorflow.serving.PredictionService/Predict", request, compression)
    assert (
        tfserving_pb2.TensorProto.FromString(tfserving_pb2.PredictResponse.FromString(reply).outputs["out"]).int_val
        == x
    )


def test_a_stream_goes_on_after_messages_in_pieces(rpc):
    def request(name, values):
        given = {"name": "in", "datatype": "INT8", "shape": [len(values)], "contents": {"int_contents": values}}
        parameters = {"signature": {"string_param": "int8"}}
        message = inference_pb2.ModelInferRequest(model_name="toolbox", id=name, inputs=[given], parameters=parameters)
        return message.SerializeToString()

    sent = {"a": [-1] * 120_000, "b": [-1] * 60_000 + [999], "c": [2], "d": [-3] * 60_000}
    stream = rpc.channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
    got = {}
    for data in stream(iter([request(*each) for each in sent.items()]), timeout=60):
        reply = inference_pb2.ModelStreamInferResponse.FromString(data)
        answer = inference_pb2.ModelInferResponse.FromString(reply.infer_response)
        got[answer.id] = reply.error_message or np.frombuffer(answer.raw_output_contents[0], np.int8).tolist()
    assert got == sent | {"b": "Input 'in' holds a number that does not fit in int8."}
