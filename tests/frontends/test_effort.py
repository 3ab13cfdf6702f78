"""What the event loop converts itself, and what it hands to the offload process."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.errors import InvalidInput, TooLarge
from agent.frontends import effort, protobuf
from agent.frontends.offload import INLINE_EFFORT
from agent.protos import inference_pb2, tfserving_pb2

MANY = 200_000


def predict(**content):
    return tfserving_pb2.PredictRequest(inputs={"x": content})


@pytest.mark.parametrize(
    ("message", "is_inline"),
    [
        (predict(tensor_content=bytes(20 * MANY)), True),
        (predict(string_val=[bytes(MANY)] * 20), True),
        (inference_pb2.ModelInferRequest(raw_input_contents=[bytes(20 * MANY)]), True),
        (predict(float_val=[0] * MANY), False),
        (predict(int64_val=[0] * MANY), False),
        (predict(string_val=[b""] * MANY), False),
        (predict(tensor_shape={"dim": [{}] * 20_000}), False),
        (inference_pb2.ModelInferRequest(inputs=[{"contents": {"int_contents": [0] * MANY}}]), False),
    ],
    ids=range(8),
)
def test_a_message_is_judged_by_its_values_and_not_by_its_bytes(message, is_inline):
    assert (protobuf.effort_of(type(message), message.SerializeToString()) <= INLINE_EFFORT) == is_inline


@given(st.binary(max_size=24))
def test_any_message_is_judged(start):
    with suppress(InvalidInput):
        protobuf.parse_inline(tfserving_pb2.PredictRequest, start + b"".join(protobuf.bytes_field(9, bytes(MANY))))


def test_too_many_whole_numbers_for_protobufs_parser_are_refused_unparsed():
    shape = b"".join(protobuf.bytes_field(3, bytes(protobuf.MAX_VARINT_BYTES + 1)))
    with pytest.raises(TooLarge, match="whole numbers"):
        protobuf.effort_of(inference_pb2.InferInputTensor, shape)


def test_a_small_kind_of_message_may_not_be_long():
    with pytest.raises(TooLarge, match="too many fields"):
        protobuf.parse_inline(tfserving_pb2.GetModelMetadataRequest, b"\x12\0" * MANY)


def test_a_photo_in_json_counts_for_less_than_numbers_of_its_size():
    photo, numbers = (memoryview(json.dumps(each).encode()) for each in ("A" * 30 * MANY, [0] * 10 * MANY))
    assert INLINE_EFFORT < effort.of_json(photo) < effort.of_json(numbers) / 10


def test_json_has_a_limit_of_its_own():
    with pytest.raises(TooLarge, match="Use a binary protocol"):
        effort.of_json(memoryview(bytes(effort.MAX_JSON_BYTES + 1)))
