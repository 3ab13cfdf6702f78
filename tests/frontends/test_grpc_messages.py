"""What we read and write of messages by hand must be what protobuf's own runtime would."""

import asyncio
from unittest import mock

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
from tests.frontends.decoding import GATEWAY, ROOM, finish
from tests.frontends.test_decoders import SPLICES, spliced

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
