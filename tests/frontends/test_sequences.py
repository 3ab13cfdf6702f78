"""Triton's sequences. Each answer and error is what Triton 2.51 gave for the same parameters."""

import pytest

from agent.errors import InvalidInput, StateLost
from agent.frontends.gateway import Gateway, Target
from agent.frontends.inference import calls, rpc
from agent.frontends.offload import Offload
from agent.frontends.tfserving import calls as tfserving
from agent.protos import inference_pb2
from tests.frontends.callers import INFER
from tests.frontends.test_inference_rest import A, B, pair
from tests.serving.test_streams import SUMS, swap, version
from tests.support.fake_workers import in_event_loop, inputs, plane_of


def summing():
    plane, slot = plane_of(version())
    return Gateway(plane, Offload(None), (), 100), slot


async def send(gateway, value, on=None, **sequence):
    parameters = {f"sequence_{name}": given for name, given in sequence.items()}
    call = calls.InferCall({SUMS.inputs[0].name: next(iter(inputs(value).values()))}, [], parameters, "")
    return (await calls.infer(gateway, Target("m", on), call)).outputs["y"].data[0]


@in_event_loop
async def test_numbers_and_strings_name_sequences_apart_and_a_start_begins_again():
    gateway, _ = summing()
    ids = (5, "5", "0", "a" * 128, 2**64 - 1)
    assert [await send(gateway, 1, id=each, start=True) for each in ids] == [1] * 5
    assert [await send(gateway, 2, id=each) for each in ids] == [3] * 5
    assert await send(gateway, 7, id=5, start=True) == 7
    assert await send(gateway, 1, id="5", end=True) == 4
    assert await send(gateway, 9, id=6, start=True, end=True) == 9
    for closed in ("5", 6, 77):
        with pytest.raises(StateLost, match=f"for sequence {closed} to model 'm' must specify the START flag"):
            await send(gateway, 1, id=closed)


@pytest.mark.parametrize(
    ("sequence", "words"),
    [
        ({}, "must specify a non-zero or non-empty correlation ID"),
        ({"start": True}, "must specify a non-zero or non-empty correlation ID"),
        ({"id": 0, "start": True}, "must specify a non-zero or non-empty correlation ID"),
        ({"id": "", "start": True}, "must specify a non-zero or non-empty correlation ID"),
        *(({"id": bad, "start": True}, "sequence_id must be") for bad in (-1, 1.5, True, 2**64, "a" * 129)),
        ({"id": 1, "start": 1}, "true or false"),
    ],
)
@in_event_loop
async def test_what_triton_refuses_is_refused(sequence, words):
    with pytest.raises(InvalidInput, match=words):
        await send(summing()[0], 1, **sequence)


@in_event_loop
async def test_a_sequence_keeps_its_version_through_a_swap_and_hears_when_that_is_lost():
    gateway, slot = summing()
    await send(gateway, 1, on=1, id=1, start=True)
    swap(slot, version(2))
    assert await send(gateway, 1, on=1, id=1) == 2
    slot.streams.drop("version 1 was rejected", 1)
    with pytest.raises(StateLost, match="version 1 was rejected"):
        await send(gateway, 1, on=1, id=1)


@in_event_loop
async def test_tensorflow_servings_protocol_has_no_sequences_and_says_which_has():
    with pytest.raises(InvalidInput, match="sequence_id over the Open Inference"):
        await tfserving.predict(summing()[0], Target("m"), SUMS, dict(inputs(1)))


@pytest.mark.parametrize("sequence", [{"sequence_id": 9}, {"sequence_start": True}])
def test_a_model_without_state_ignores_sequences(http, sequence):
    reply = http.post(INFER, pair(A, B, parameters={"signature": "pair"} | sequence))
    assert reply.json["outputs"][0]["data"] == [3, 7]


def test_over_grpc_an_id_is_unsigned_in_either_field():
    for given in ({"int64_param": -3}, {"uint64_param": 2**64 - 3}):
        message = inference_pb2.ModelInferRequest(parameters={"sequence_id": given})
        assert rpc.read_whole(message.SerializeToString())[1].parameters == {"sequence_id": 2**64 - 3}
