import base64
import gzip
import json

import numpy as np
import pytest

from tests.frontends.callers import BLUE, GREEN, PREDICT, RED, b64, decoded, encoded, example, plain

MODEL = "/v1/models/toolbox"


def test_rows_give_predictions_and_columns_give_outputs(http):
    rows = http.predict("pair", instances=[{"a": [1, 2], "b": 3}, {"b": 4, "a": [0.5, 0]}])
    assert rows.json == {"predictions": [{"sum": 3, "twice": 6}, {"sum": 0.5, "twice": 8}]}
    assert rows.headers["fieldmodel-version"] == "1"
    columns = http.predict("pair", inputs={"a": [[1, 2]], "b": [3], "extra": "is ignored"})
    assert columns.json == {"outputs": {"sum": [3], "twice": [6]}}


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        ({"instances": [[1.0], [2.0]]}, {"predictions": [[2.5], [3]]}),
        ({"instances": [{"x": [1.0]}]}, {"predictions": [[2.5]]}),
        ({"instances": [1.0, 2.0, 5.0]}, {"predictions": [2.5, 3, 4.5]}),
        ({"inputs": {"x": [1, 2]}}, {"outputs": [2.5, 3]}),
        ({"inputs": 1}, {"outputs": 2.5}),
    ],
)
def test_one_output_goes_unnamed_and_a_flat_request_gets_a_flat_reply(http, body, answer):
    assert http.predict("line", **body).json == answer


@pytest.mark.parametrize(
    ("signature", "body", "words"),
    [
        ("line", {"instances": [1], "inputs": [1]}, "not both"),
        ("line", {}, 'either "instances"'),
        ("line", {"instances": []}, "at least one row"),
        ("line", {"instances": [[1], [1, 2]]}, "ragged"),
        ("line", {"instances": [[1], 2]}, "ragged"),
        ("line", {"instances": [[1, 2]]}, "must be float32 [-1, 1]"),
        ("line", {"instances": ["1"]}, "holds text"),
        ("line", {"instances": [True]}, "holds true or false"),
        ("line", {"instances": [1e39]}, "does not fit in float32"),
        ("int32", {"instances": [1.5]}, "holds a fraction"),
        ("uint8", {"instances": [256]}, "does not fit in uint8"),
        ("pair", {"instances": [{"a": [1, 2]}]}, "exactly the keys"),
        ("pair", {"instances": [{"a": [1, 2], "b": 1, "c": 1}]}, "exactly the keys"),
        ("pair", {"inputs": {"a": [[1, 2]]}}, "with the keys"),
        ("total", {"instances": [[1, 2]]}, 'Ask with "inputs"'),
        ("text", {"instances": [{"b64": "not base64!"}]}, "not valid base64"),
        ("text", {"instances": [b64(b"\xff")]}, "ends in _bytes"),
        ("lien", {"instances": [1]}, "Did you mean 'line'?"),
        (3, {"instances": [1]}, "must be a string"),
    ],
)
def test_a_bad_request_is_explained(http, signature, body, words):
    assert words in http.predict(signature, **body).error(400)


def test_any_string_may_be_b64_and_only_outputs_named_bytes_are(http):
    reply = http.predict("text", inputs=["é", b64(b"ab\0")])
    assert reply.json["outputs"] == {"plain": ["é", "ab\0"], "raw_bytes": [b64("é".encode()), b64(b"ab\0")]}


def test_floats_are_short_and_nan_and_infinity_are_bare(http):
    body = b'{"signature_name": "float32", "instances": [0.2, NaN, Infinity, -Infinity, 3, 16777215]}'
    assert http.post(PREDICT, body).body == b'{"predictions":[0.2,NaN,Infinity,-Infinity,3.0,16777215.0]}'


def test_large_whole_numbers_stay_exact(http):
    assert http.predict("uint64", inputs=[2**64 - 1]).json == {"outputs": [2**64 - 1]}


def test_content_type_is_not_checked_and_bodies_may_be_gzipped(http):
    body = gzip.compress(json.dumps({"signature_name": "line", "instances": [2]}).encode())
    assert http.post(PREDICT, body, Content_Type="text/html", Content_Encoding="gzip").json == {"predictions": [3]}


def test_regress_and_classify_take_a_context_and_answer_under_results(http):
    body = {"context": {"bonus": 10}, "examples": [{"x": 1.0}, {"x": [2.0], "bonus": 0}]}
    assert http.post(f"{MODEL}:regress", body | {"signature_name": "regress"}).json == {"results": [12.5, 3]}
    results = http.post(f"{MODEL}:classify", body | {"signature_name": "classify"}).json["results"]
    assert results == [[["low", -12.5], ["high", 12.5]], [["low", -3], ["high", 3]]]


def test_an_image_model_classifies_with_its_labels(http):
    reply = http.post(f"{MODEL}:classify", {"examples": [{"photo": b64(plain(GREEN)), "name": "leaf"}]})
    assert reply.json == {"results": [[["red", 0], ["green", 1], ["blue", 0]]]}


@pytest.mark.parametrize(
    ("method", "body", "words"),
    [
        ("regress", {"signature_name": "regress", "examples": []}, "no examples"),
        ("regress", {"signature_name": "regress"}, '"examples"'),
        ("regress", {"signature_name": "regress", "examples": [3]}, "object of features"),
        ("regress", {"signature_name": "regress", "examples": [{"y": 1.0}]}, "refused"),
        ("regress", {"signature_name": "line", "examples": [{"x": 1.0}]}, "only Examples"),
        ("regress", {"signature_name": "classify", "examples": [{"x": 1.0}]}, "must give 'outputs'"),
        ("classify", {"signature_name": "regress", "examples": [{"x": 1.0}]}, "'classes' or 'scores'"),
    ],
)
def test_bad_examples_are_explained(http, method, body, words):
    assert words in http.post(f"{MODEL}:{method}", body).error(400)


@pytest.mark.parametrize("path", [MODEL, f"{MODEL}/versions/1", f"{MODEL}/labels/stable"])
def test_status_metadata_and_predict_by_version_or_label(http, path):
    status = {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert http.get(path).json == {"model_version_status": [status]}
    metadata = http.get(f"{path}/metadata").json
    assert metadata["model_spec"] == {"name": "toolbox", "signature_name": "", "version": "1"}
    best = metadata["metadata"]["signature_def"]["signature_def"]["best"]
    assert best["inputs"]["inputs"]["dtype"] == best["outputs"]["classes"]["dtype"] == "DT_STRING"
    assert [dim["size"] for dim in best["outputs"]["scores"]["tensor_shape"]["dim"]] == ["-1", "2"]
    assert http.post(f"{path}:predict", {"signature_name": "line", "inputs": [2]}).json == {"outputs": [3]}


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/v1/models/toolbax", 404, "Did you mean 'toolbox'?"),
        (f"{MODEL}/versions/2", 404, "The live version is 1"),
        (f"{MODEL}/versions/two", 400, "whole number"),
        (f"{MODEL}/labels/canary", 400, "no version label 'canary'"),
        (f"{MODEL}/nonsense", 400, "is not served"),
        (f"{MODEL}:predict", 400, "is not served"),
    ],
)
def test_unknown_things_have_tensorflow_servings_codes(http, path, status, words):
    assert words in http.get(path).error(status)


def test_images_come_as_files_base64_or_examples_and_match_the_native_client(http, daemon):
    files = [plain(RED, 30, 20), plain(GREEN, format="BMP"), plain(BLUE, 5, 99, "GIF")]
    instances = [b64(files[0]), base64.urlsafe_b64encode(files[1]).decode(), b64(example(image__encoded=files[2]))]
    rows = http.predict("best", instances=instances).json["predictions"]
    assert [row["classes"] for row in rows] == [["red", "green"], ["green", "red"], ["blue", "red"]]
    native = daemon.client.predict("toolbox", files, signature="best").outputs
    assert native["classes"].astype(str).tolist() == [row["classes"] for row in rows]
    assert native["scores"].tolist() == [row["scores"] for row in rows] == [[1, 0]] * 3


def test_a_corrupt_image_is_named(http):
    reply = http.predict("best", instances=[b64(plain(RED)), b64(plain(RED)[:-30])])
    assert "Image 1 of input 'inputs' is damaged" in reply.error(400)


def test_a_mask_comes_at_the_size_that_is_asked_for(http):
    halves = np.zeros((16, 16, 3), np.uint8)
    halves[:, :8], halves[:, 8:] = GREEN, BLUE
    reply = http.predict("mask", inputs={"image_bytes": b64(encoded(halves)), "original_shape": [30, 50, 3]})
    mask = decoded(base64.b64decode(reply.json["outputs"]["b64"]))
    assert mask.shape == (30, 50, 3)
    assert (mask[:, :25] == (0, 200, 0)).all() and (mask[:, 25:] == (128, 129, 255)).all()


def test_a_hook_and_its_helper_are_shipped_and_run_in_the_confined_worker(http, daemon):
    reply = http.predict("hooked", inputs=[b64(plain(RED, 30, 20)), b64(plain(RED, 2, 3))])
    assert reply.json["outputs"]["area"] == [600, 6]
    assert reply.json["outputs"]["confined"] or daemon.status()["confinement"] != "full"


def test_an_empty_list_is_a_column_with_no_rows_or_a_feature_of_any_kind(http):
    assert http.predict("int32", inputs=[]).json == {"outputs": []}
    body = {"signature_name": "regress", "examples": [{"x": 2.0, "extra": []}]}
    assert http.post(f"{MODEL}:regress", body).json == {"results": [3]}


def test_true_and_false_are_features_of_1_and_0(http):
    body = {"signature_name": "regress", "examples": [{"x": 2.0, "bonus": True}, {"x": 2.0, "bonus": [False]}]}
    assert http.post(f"{MODEL}:regress", body).json == {"results": [4, 3]}
