"""The gateway over a data plane of stand-ins, for what a real daemon shows only by chance."""

import asyncio
from types import SimpleNamespace

import pytest

from agent.errors import TooLarge
from agent.frontends.gateway import Gateway, Target
from agent.frontends.inference import calls
from agent.frontends.offload import Offload
from agent.frontends.tfserving import examples
from agent.serving.plane import DataPlane, ModelSlot
from agent.serving.version import Retired, ServedVersion
from model_contracts.build import FORMAT, Build
from model_contracts.config import Acceptance
from model_contracts.tensors import STRING, Signature, Tensor, TensorSpec, pack_strings, unpack_strings

SIGNATURE = Signature("s", (TensorSpec("x", STRING),), (TensorSpec("scores"),))
GIVEN = Tensor(STRING, (1,), pack_strings([b""]))


def rolling_back(max_request=100):
    """Version 2 is rolled back while it is asked, and version 1 answers. Each has a label of its own."""

    def version(number):
        async def predict(*_):
            if number == 2:
                slot.set(version(1))
                raise Retired
            return {"scores": Tensor("float32", (1, 1), bytes(4))}, 0

        build = Build(FORMAT, (SIGNATURE,), {}, (), (), Acceptance(), {"scores": [f"label {number}"]})
        served = ServedVersion("m", number, build, SimpleNamespace(close_lanes=lambda: None))
        served.predict = predict
        return served

    plane = DataPlane()
    plane.slots["m"] = slot = ModelSlot(version(2))
    return Gateway(plane, Offload(None), (), max_request)


def test_labels_come_from_the_version_that_answered():
    version, results, _ = asyncio.run(examples.infer(rolling_back(), Target("m"), None, "classify", GIVEN))
    assert (version, results.labels) == (1, ["label 1"])
    call = calls.InferCall({"x": GIVEN}, [("scores", {"classification": 1})], {}, "")
    answer = asyncio.run(calls.infer(rolling_back(), Target("m"), call))
    assert list(unpack_strings(answer.outputs["scores"].data)) == [b"0.000000:0:label 1"]


def test_a_request_that_a_swap_restarts_is_counted_once():
    gateway = rolling_back()
    asyncio.run(calls.infer(gateway, Target("m"), calls.InferCall({"x": GIVEN}, [], {}, "")))
    assert gateway.plane.slots["m"].counts.codes == {"ok": 1}


def test_tensors_that_can_never_fit_are_too_large_and_not_busy():
    with pytest.raises(TooLarge):
        asyncio.run(rolling_back(max_request=1).predict(Target("m"), SIGNATURE, {"x": GIVEN}))
