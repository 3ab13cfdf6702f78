"""A picture as the whole body, as people send it with curl."""

import base64
import json

import numpy as np
import pytest

from agent.frontends import pictures
from model_contracts.detections import PLAIN_NAMES
from model_contracts.tensors import Signature, Tensor, TensorSpec
from tests.frontends.callers import BLUE, GREEN, INFER, PREDICT, b64, decoded, encoded, plain
from tests.frontends.decoding import finish

FORM = "application/x-www-form-urlencoded"
PHOTO = plain(BLUE, 20, 30, "JPEG")
both_routes = pytest.mark.parametrize("route", [PREDICT, INFER])


@both_routes
@pytest.mark.parametrize(
    ("format", "content_type"),
    [("PNG", "image/png"), ("PNG", "IMAGE/jpeg; x=y"), ("BMP", "application/json")]
    + [(format, FORM) for format in ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "PPM", "AVIF")],
)
def test_a_picture_is_known_by_its_bytes_and_its_best_classes_end_the_answer(http, route, format, content_type):
    reply = http.post(route, plain(GREEN, 20, 30, format), Content_Type=content_type)
    assert (reply.json["top"][0]["label"], reply.json["top"][0]["class"], len(reply.json["top"])) == ("green", 1, 3)
    assert reply.body.endswith(b"}\n]}\n") and reply.headers["fieldmodel-version"] == "1"


def test_the_rest_of_the_answer_is_the_protocols_own(http):
    usual = http.post(PREDICT, {"instances": [b64(plain(BLUE))]}).json
    top = [{"label": "blue", "score": 1, "class": 2}]
    assert http.post(f"{PREDICT}?top=1", plain(BLUE)).json == usual | {"top": top}
    given = {"name": "images", "datatype": "BYTES", "shape": [1], "data": [b64(plain(BLUE))["b64"]]}
    usual = http.post(INFER, {"inputs": [given]}).json
    reply = http.post(f"{INFER}?top=1", plain(BLUE))
    its_id = reply.headers["fieldmodel-prediction-id"]
    assert reply.json == usual | {"top": top, "id": its_id, "parameters": {"prediction_id": its_id}}


def test_the_url_may_name_a_signature(http):
    reply = http.post(f"{PREDICT}?signature=best", plain(BLUE))
    assert reply.json == {"predictions": [{"classes": ["blue", "red"], "scores": [1, 0]}]}
    assert http.post(f"{PREDICT}?signature=hooked", plain(BLUE)).json["outputs"]["area"] == [64]


@both_routes
def test_a_result_that_is_a_png_comes_as_base64(http, route):
    answer = http.post(f"{route}?signature=string", plain(BLUE)).json
    (text,) = answer["predictions"] if route == PREDICT else answer["outputs"][0]["data"]
    assert decoded(base64.b64decode(text))[0, 0].tolist() == list(BLUE)


def test_json_is_still_json_whatever_its_content_type(http):
    body = b'\xef\xbb\xbf\n {"signature_name": "line", "instances": [2]}'
    assert http.post(PREDICT, body, Content_Type="image/jpeg").json == {"predictions": [3]}


def test_a_raw_binary_request_may_be_a_picture_if_it_says_so(http):
    reply = http.post(INFER, plain(BLUE), Content_Type="image/png", Inference_Header_Content_Length="0")
    assert reply.status == 200 and np.float32([0, 0, 1]).tobytes() in reply.body


def test_a_large_picture_is_asked_for_at_once(http):
    photo = encoded(np.full((700, 700, 3), GREEN, np.uint8), "BMP")
    with http.connect() as connection, connection.makefile("rb") as replies:
        head = f"POST {PREDICT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(photo)}\r\nConnection: close\r\n"
        connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert replies.readline().startswith(b"HTTP/1.1 100")
        connection.sendall(photo)
        assert json.loads(replies.read().rpartition(b"\r\n\r\n")[2])["top"][0]["label"] == "green"


@both_routes
@pytest.mark.parametrize(
    ("query", "body", "content_type", "words"),
    [
        ("?signature=line", PHOTO, FORM, "declare `image`"),
        ("?signature=line", PHOTO, FORM, "?signature=NAME, for one of: serving_default"),
        ("?signature=mask", PHOTO, FORM, "Send them all as JSON"),
        ("?signature=bets", PHOTO, FORM, "Did you mean 'best'?"),
        ("?top=many", PHOTO, FORM, "top=NUMBER"),
        ("?signatur=best", PHOTO, FORM, "signature=NAME"),
        ("", PHOTO[:-40], "image/jpeg", "is damaged"),
        ("", b"", "image/jpeg", "it is empty"),
        ("", b"<html>", "image/jpeg", "not an image that can be read"),
        ("", b"\0\0\0\x18ftypheic" + bytes(40), FORM, "Send the bytes of a whole JPEG"),
        # What curl makes of `-d @FILE`, of a missing @, and of `-F`.
        ("", PHOTO.translate(None, b"\0\r\n"), FORM, "as by curl's -d"),
        ("", b"holiday/Photo 1.JPG", "image/jpeg", "name of a file"),
        ("", b"--x\r\n\r\n" + PHOTO, "multipart/form-data; boundary=x", "--data-binary @FILE"),
    ],
    ids=range(13),
)
def test_each_mistake_is_told_its_fix(http, route, query, body, content_type, words):
    assert words in http.post(route + query, body, Content_Type=content_type).error(400)


def summary(specs, arrays, labels):
    outputs = {spec.name: Tensor.from_array(array) for spec, array in zip(specs, arrays, strict=True)}
    text = pictures.summarise(Signature("s", (), tuple(specs)), outputs, labels, 2)
    return json.loads(pictures.with_summary(b'{"usual":0}', text))


@pytest.mark.parametrize("count", [0, 1])
def test_detections_are_listed_without_their_padding(count):
    boxes = np.float32([[[1.26, 2, 3, 4], [0, 0, 0, 0]]])
    labels = np.array([['a "cat"', ""]], object)
    arrays = boxes, np.float32([[0.91239, 0]]), np.int32([[7, -1]]), labels, np.int32([count])
    found = [{"label": 'a "cat"', "score": 0.9124, "class": 7, "box": [1.3, 2, 3, 4]}]
    assert summary(PLAIN_NAMES.specs(), arrays, {"classes": ["x"]}) == {"usual": 0, "detections": found[:count]}


def test_each_head_of_a_classifier_has_its_list():
    specs = TensorSpec("kind", "float32"), TensorSpec("age", "int64", holds="classes")
    answer = summary(specs, (np.float32([[0.1, np.nan, 0.7]]), np.int64([1])), {"kind": list("abc"), "age": list("yo")})
    assert [each["label"] for each in answer["top"]] == ["c", "a"]
    assert answer["age_top"] == [{"label": "o", "class": 1}]


def test_a_long_answer_gets_its_summary_too():
    async def joined():
        async def text():
            yield b'{"a":{'
            yield b"}}"

        return b"".join([piece async for piece in pictures.with_summary(text(), b',"top":[]')])

    assert json.loads(finish(joined())) == {"a": {}, "top": []}
