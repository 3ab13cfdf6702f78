"""Every route gives an id that feedback accepts. The signature "line" answers 2 with 3."""

import asyncio
import json
import pickle

import numpy as np
import pytest

from agent.client import AsyncClient, InvalidInput, NotFound
from agent.protos import inference_pb2, tfserving_pb2
from model_contracts.predictions import Issuer

HEADER = "fieldmodel-prediction-id"
X = np.float32([[2]])


def over_grpc(rpc, method, message):
    reply, call = rpc.channel.unary_unary(method).with_call(message.SerializeToString())
    return reply, dict(call.trailing_metadata())[HEADER]


def test_every_route_gives_an_id_of_its_own(daemon, http, rpc):
    client = daemon.client
    results = [client.predict("toolbox", X, signature="line") for _ in range(3)]
    results.append(client.predict("toolbox", [[2.0]], signature="line"))
    with client.stream("toolbox") as stream:
        results.append(stream.predict(X, signature="line"))
    results[0].outputs["y"] *= 100
    ids = [pickle.loads(pickle.dumps(result)).id for result in results]

    async def in_asyncio():
        async with AsyncClient(daemon.socket) as other:
            first, second = [await other.predict("toolbox", X, signature="line") for _ in range(2)]
            assert (await other.feedback(first.id, 3.5))["error"] == 0.5
            return second.id

    ids.append(asyncio.run(in_asyncio()))
    reply = http.post("/v1/models/toolbox:predict", {"signature_name": "line", "instances": [[2]]})
    assert reply.json == {"predictions": [[3]]}
    ids.append(reply.headers[HEADER])
    given = {"name": "x", "datatype": "FP32", "shape": [1, 1]}
    reply = http.post(
        "/v2/models/toolbox/infer", {"inputs": [given | {"data": [2]}], "parameters": {"signature": "line"}}
    )
    assert reply.json["id"] == reply.json["parameters"]["prediction_id"] == reply.headers[HEADER]
    ids.append(reply.json["id"])

    message = inference_pb2.ModelInferRequest(
        model_name="toolbox", id="mine", inputs=[given], raw_input_contents=[X.tobytes()]
    )
    message.parameters["signature"].string_param = "line"
    data, its_id = over_grpc(rpc, "/inference.GRPCInferenceService/ModelInfer", message)
    answer = inference_pb2.ModelInferResponse.FromString(data)
    assert (answer.id, answer.parameters["prediction_id"].string_param) == ("mine", its_id)
    tensor = {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 1}, {"size": 1}]}, "float_val": [2]}
    message = tfserving_pb2.PredictRequest(
        model_spec={"name": "toolbox", "signature_name": "line"}, inputs={"x": tensor}
    )
    ids += its_id, over_grpc(rpc, "/tensorflow.serving.PredictionService/Predict", message)[1]

    receipts = http.post("/feedback", json.dumps([{"id": each, "truth": 3.5} for each in ids])).json
    assert [(each["status"], each["error"]) for each in receipts] == [("recorded", 0.5)] * len(ids)


def test_feedback_that_is_wrong_gets_a_clear_answer(daemon, http):
    client = daemon.client
    result = client.predict("toolbox", np.float32([[2], [2]]), signature="line")
    elsewhere = Issuer("toolbox", 1, 5, 0, {}).id_of(1, None, None)
    for its_id, words in (("", "No prediction"), (result.id[:-1], "No prediction"), (elsewhere, "another device")):
        with pytest.raises(NotFound, match=words):
            client.feedback(its_id, 1)
        assert words in http.post("/feedback", {"id": its_id, "truth": 1}).error(404)
    with pytest.raises(InvalidInput, match=r"result\.id"):
        client.feedback(result, 1)
    for body in (b"", b"{", b"[" * 9999, {"id": result.id}, {"id": 1, "truth": 1}, {"id": result.id, "truth": {}}):
        assert http.post("/feedback", body).error(400)
    entry = {"id": result.id_of_row(1), "truth": 2}
    receipts = http.post("/feedback", json.dumps([entry, entry, entry | {"truth": 5}])).json
    assert [each["status"] for each in receipts] == ["recorded", "repeated", "refused"]


def test_predict_gives_each_row_an_id_and_its_table_goes_back_as_feedback(daemon, tmp_path):
    np.save(tmp_path / "x.npy", np.full((700, 1), 2, "f"))
    daemon.run("predict", "toolbox", tmp_path / "x.npy", "--signature", "line", "--output", table := tmp_path / "t.csv")
    heading, *rows = table.read_text().splitlines()
    table.write_text("\n".join([f"{heading},truth", *(f"{row},4.5" for row in rows), rows[0], f"{rows[1]},five"]))
    told = json.loads(daemon.run("feedback", table, "--json", expect=1).stdout)
    assert (told["recorded"], told["skipped"], [each["row"] for each in told["refused"]]) == (700, 1, [703])
    assert daemon.model("toolbox")["feedback"][0]["recent"]["rows"] == 500
