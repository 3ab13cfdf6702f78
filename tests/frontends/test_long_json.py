"""Long strings, float16 and Examples in JSON: taken apart as they arrive, with the same results as short ones."""

import base64
import binascii
import json
import tracemalloc
from unittest import mock

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.errors import InvalidInput, TooLarge
from agent.frontends import json_writer, values
from agent.frontends.json_reader import JsonBody
from agent.frontends.tfserving import examples
from agent.frontends.tfserving import rest as tfserving_rest
from agent.frontends.tfserving.examples import ExampleResults
from agent.host import transport
from agent.ipc import tensor_buffer
from agent.ipc.tensor_buffer import SHARED_FROM, TensorBuffer, descriptor_of
from agent.media import base64 as lenient
from agent.protos.example_pb2 import Example
from model_contracts.tensors import Signature, Tensor, TensorSpec
from tests.frontends.callers import b64
from tests.frontends.decoding import GATEWAY, ROOM, finish, in_pieces, read_examples, read_infer, read_predict
from tests.frontends.test_long_bodies import PIECES, both_ways, taking
from tests.support.processes import wait_for

TEXTS = st.lists(st.sampled_from([*'a"\\u[}\n\0é€😀', "\ud83d", "\ude00", "long" * 9]), max_size=30).map("".join)
STRINGS = TEXTS | st.binary(max_size=90).map(b64)
FEATURES = st.one_of(
    STRINGS,
    *(st.lists(kind, max_size=30) for kind in (STRINGS, st.booleans(), st.integers(-(1 << 63), (1 << 63) - 1))),
    st.lists(st.floats(-1e9, 1e9) | st.integers(0, 9), max_size=30),
    st.lists(st.booleans() | st.integers(0, 9) | st.none() | st.just([1]), max_size=30),
)
EXAMPLES = st.dictionaries(st.sampled_from(["a", "b", "b64"]), FEATURES)


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def printed(answer):
    async def whole():
        text = await answer
        return text if isinstance(text, bytes) else b"".join([piece async for piece in text])

    return finish(whole())


@given(st.lists(STRINGS, min_size=1, max_size=4), PIECES, st.booleans())
def test_long_strings_give_the_same_tensors(strings, size, in_ascii):
    described = {"name": "x", "datatype": "BYTES", "shape": [len(strings)], "data": strings}
    for document, read in (
        ({"instances": strings}, lambda text: read_predict(text, taking("string", "x"))),
        ({"inputs": strings[0]}, lambda text: read_predict(text, taking("string", "x"))),
        ({"inputs": {"b64": strings[0], "y": 1}}, lambda text: read_predict(text, taking("string", "b64"))),
        ({"instances": [{"x": s, "y": s} for s in strings]}, lambda t: read_predict(t, taking("string", "x", "y"))),
        ({"id": "long" * 40, "inputs": [described]}, read_infer),
    ):
        text = json.dumps(document, ensure_ascii=in_ascii).encode(errors="replace")
        whole, pieced = both_ways(size, lambda: read(text))  # noqa: B023
        assert pieced == whole and not isinstance(whole, str)


@pytest.mark.parametrize(
    ("dtype", "item", "words"),
    [
        ("string", b'{"b64": "%b!"}', "Element 1 of input 'x' is not valid base64"),
        ("string", b'{"b64": "YQ==%b"}', "Element 1 of input 'x' is not valid base64"),
        ("string", b'"%b\xff"', "not UTF-8"),
        ("string", b'"%b\xc3"', "not UTF-8"),
        ("string", b'"%b\\x"', "not valid JSON"),
        ("string", b'"%b\n"', "not valid JSON"),
        ("string", b'"%b', "not valid JSON"),
        ("string", b'"%b" 1', "not valid JSON"),
        ("float32", b'"%b"', "but holds text"),
    ],
    ids=range(9),
)
def test_a_mistake_in_a_long_string_is_explained(dtype, item, words):
    text = b'{"instances": ["", %b]}' % (item % (b"YWJj" * 100))
    assert all(words in each for each in both_ways(20, lambda: read_predict(text, taking(dtype, "x"))))


@given(
    st.sampled_from([b"", b" data:a/b;base64,"]), st.integers(0, 99), st.text("Y-= \n!", max_size=9), st.integers(1, 7)
)
def test_base64_is_read_alike_in_pieces(prefix, quads, end, size):
    text = prefix + b"YWJj" * quads + end.encode()
    digits = end.replace(" ", "").replace("\n", "").rstrip("=")
    is_valid = not {"=", "!"} & set(digits) and len(digits) % 4 != 1
    expected = b"abc" * quads + base64.urlsafe_b64decode(digits + "==") if is_valid else None
    try:
        pieced = b"".join(lenient.decode_pieces(text[at : at + size] for at in range(0, len(text), size)))
    except binascii.Error:
        pieced = None
    assert pieced == lenient.decode(text) == expected


def test_a_file_is_held_once_while_it_is_read():
    file = bytes(ROOM)
    text = json.dumps({"instances": [b64(file)]}).encode()
    with in_pieces(1 << 14):
        assert peak_of(lambda: read_predict(text, taking("string", "x"))) < 1.6 * len(file)


@given(st.lists(TEXTS, min_size=1), st.integers(1, 9), st.sampled_from([["y"], ["y", "z_bytes"]]))
def test_long_strings_are_printed_alike_in_pieces(texts, size, names):
    strings = np.array([text.encode(errors="replace") for text in texts], object)
    outputs = dict.fromkeys(names, Tensor.from_array(strings))
    with mock.patch.object(json_writer, "PIECE", size):
        assert printed(tfserving_rest._answer(GATEWAY, outputs, True)) == tfserving_rest.write_predict(outputs, True)


def test_one_long_string_among_short_ones_is_not_printed_whole():
    strings = Tensor.from_array(np.array([b"a"] * 99 + [bytes(4 << 20)], object))
    pieces = json_writer.list_of(json_writer.Column("y_bytes", strings, None))
    assert max(len(each if isinstance(each, bytes) else each.columns[0].tensor.data) for each in pieces) < 1 << 19


HALF = Signature("half", (TensorSpec("x", "float16"), TensorSpec("gain", "float32")), ())
FULL = Signature("full", (TensorSpec("x", "float32"), TensorSpec("gain", "float32")), ())
# Each is rounded twice on its way to float16 if it goes by float32.
FRACTIONS = [1 + 2**-11 + 2**-40, 0.1] * 20_000
SHAPED = {"name": "x", "shape": [len(FRACTIONS)]}


@pytest.mark.parametrize(
    ("document", "signatures"),
    [
        ({"inputs": FRACTIONS}, [taking("float16", "x")]),
        ({"inputs": {"gain": 0.1, "x": FRACTIONS}}, [HALF]),
        ({"signature_name": "half", "inputs": {"x": FRACTIONS, "gain": 0.1}}, [FULL, HALF]),
        ({"inputs": [SHAPED | {"datatype": "FP16", "data": FRACTIONS}]}, [FULL, HALF]),
        ({"inputs": [{"data": FRACTIONS, "datatype": "FP16"} | SHAPED]}, [taking("float16", "x")]),
    ],
    ids=range(5),
)
def test_fractions_become_float16_as_soon_as_they_are_known_to_be(document, signatures):
    text = json.dumps(document).encode()
    tensors = {}

    def read():
        tensors.update(read_infer(text, b"", signatures) if b"FP16" in text else read_predict(text, *signatures))

    with in_pieces(1 << 13):
        assert peak_of(read) < 3 * 2 * len(FRACTIONS)
    assert tensors["x"].data == np.float16(FRACTIONS).tobytes()


@pytest.mark.parametrize(
    "document",
    [
        {"inputs": {"x": FRACTIONS, "gain": 0.1}, "signature_name": "half"},
        {"inputs": [{"data": FRACTIONS, "datatype": "FP16"} | SHAPED]},
    ],
    ids=["a late signature", "sorted keys"],
)
def test_fractions_that_may_be_for_float16_or_float32_are_held_as_float32(document):
    text = json.dumps(document).encode()
    join, held = JsonBody.join, []

    def measured_join(body, tensors):
        held.extend([*body._blocks, *(roundings for _, roundings in body._narrowed.values())])
        return join(body, tensors)

    with in_pieces(1 << 14), mock.patch.object(JsonBody, "join", measured_join):
        tensors = read_infer(text, b"", [FULL, HALF]) if b"FP16" in text else read_predict(text, FULL, HALF)
    assert sum(map(len, held)) < 2.1 * len(tensors["x"].data)
    assert tensors["x"].data == np.float16(FRACTIONS).tobytes()


@given(st.integers(0, 0x7BFE), st.floats(-1e-7, 1e-7), st.sampled_from([1, -1]))
def test_a_fraction_that_was_held_as_float32_is_rounded_once(bits, offset, sign):
    halfway = np.uint16([bits, bits + 1]).view(np.float16).astype(float).mean()
    exact = np.float64([sign * halfway * (1 + offset), 65519.9999, np.nan, -np.inf, -1e-60])
    narrowed, roundings = values.narrow("float64", "float32", exact.tobytes())
    assert narrowed == np.float32(exact).tobytes()
    assert values.as_float16("x", narrowed, roundings) == np.float16(exact).tobytes()


def test_fractions_that_may_be_for_another_type_lose_nothing():
    some = FRACTIONS[:100]
    with in_pieces(100):
        late = read_predict({"inputs": {"x": some, "gain": some}, "signature_name": "full"}, HALF, FULL)
        rows = read_predict({"instances": [{"x": each, "gain": each} for each in some]}, HALF)
        assert late["x"].data == rows["gain"].data == np.float32(some).tobytes()
        twice = b'{"signature_name": "half", "inputs": {"x": %a, "gain": 1}, "signature_name": "full"}' % some
        with pytest.raises(InvalidInput, match="had to be float16"):
            read_predict(twice, HALF, FULL)


@given(st.lists(EXAMPLES, max_size=4), EXAMPLES, st.integers(1, 200))
def test_examples_are_the_same_or_refused_alike(rows, context, size):
    document = {"examples": rows, "context": context}
    whole, pieced = both_ways(size, lambda: list(map(Example.FromString, read_examples(document))))
    assert pieced == whole or type(pieced) is type(whole) is str


def test_a_short_text_for_large_examples_is_refused():
    with pytest.raises(TooLarge, match="max_request"):
        read_examples({"examples": [{"a": [-1] * (ROOM // 9)}]})


def test_a_long_feature_reaches_the_model(http):
    example = {"x": 2.0, "extra": [0.5] * 150_000, "bonus": 1, "unused": list(range(-9, 100_000))}
    body = {"examples": [{"x": 4.0}, example, {"x": 6.0}], "context": {"bonus": 10}, "signature_name": "regress"}
    assert http.post("/v1/models/toolbox:regress", body).json == {"results": [14, 4, 15]}


@pytest.mark.parametrize("has_classes", [False, True])
def test_many_results_are_printed_alike_in_pieces(has_classes):
    scores = Tensor.from_array(np.arange(60, dtype=np.float32).reshape(30, 2))
    classes = Tensor.from_array(np.arange(60).reshape(30, 2)) if has_classes else None
    results = ExampleResults("classify", scores, classes, ["a", "b"])
    whole = printed(tfserving_rest._results(GATEWAY, results))
    with mock.patch.object(json_writer, "PIECE", 1), mock.patch.object(examples, "_PIECE", 9):
        assert printed(tfserving_rest._results(GATEWAY, results)) == whole
    assert json.loads(whole)["results"][-1][1] == ["59" if has_classes else "b", 59]


@given(st.floats() | st.integers() | TEXTS)
def test_the_quick_parser_agrees_with_pythons(value):
    text = json.dumps([value])
    assert repr(values.load(text.encode())) == repr(json.loads(text))


@pytest.mark.linux
def test_large_tensors_reach_the_worker_in_shared_memory_that_is_then_freed(http, daemon):
    def shared():
        processes = (daemon.process.pid, daemon.model("toolbox")["worker_pid"])
        maps = [region for pid in processes for region in psutil.Process(pid).memory_maps(grouped=False)]
        return {region.addr for region in maps if "memfd" in region.path and region.size >= SHARED_FROM}

    before = shared()
    for letter in "ab":
        text = letter * SHARED_FROM
        assert http.predict("one_text", inputs=b64(text.encode())).json == {"outputs": text}
    wait_for(lambda: shared() <= before)


def test_a_buffer_is_known_only_while_its_tensor_lasts():
    buffer = TensorBuffer(SHARED_FROM)
    buffer.add(b"one")
    data = buffer.finish()
    del buffer
    assert bytes(transport.attach_region(descriptor_of(data))[:3]) == data == b"one"
    assert descriptor_of(data[1:]) is None
    del data
    assert not tensor_buffer._DESCRIPTORS
