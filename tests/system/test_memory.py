"""Huge requests on a device with 512 MB, and the memory that those below the limits take."""

import base64
import gzip
import io
import json
import secrets
import shutil
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest
from PIL import Image

from agent.errors import TooLarge
from agent.frontends.protobuf import bytes_field
from agent.protos import inference_pb2, tfserving_pb2
from tests.frontends.callers import INFER, PREDICT, Grpc, Http, b64, example
from tests.frontends.conftest import daemon  # noqa: F401
from tests.frontends.test_grpc import spec, tensor
from tests.support.processes import wait_for
from tests.support.releases import MODELS

CAP = 512_000_000


class MemoryCap:
    """A control group, of either version. It is made under our own wherever that can be, so no limit is escaped."""

    def __init__(self, cap=CAP):
        own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        if "memory" in own:
            parent = Path("/sys/fs/cgroup/memory", own["memory"].lstrip("/"))
            limit, self._events = "memory.limit_in_bytes", "memory.oom_control"
            self._usage, self._peak = "memory.usage_in_bytes", "memory.max_usage_in_bytes"
        else:
            # In version 2, a group with processes of its own cannot have limited children.
            parent = Path("/sys/fs/cgroup", own[""].lstrip("/")).parent if own[""] != "/" else Path("/sys/fs/cgroup")
            limit, self._events = "memory.max", "memory.events"
            self._usage, self._peak = "memory.current", "memory.peak"
        self.folder = parent / f"fieldmodel-test-{secrets.token_hex(4)}"
        self.folder.mkdir()
        (self.folder / limit).write_text(str(cap))
        self.wrapper = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', self.folder]

    @property
    def kills(self):
        return int(dict(map(str.split, (self.folder / self._events).read_text().splitlines()))["oom_kill"])

    def growth_during(self, work):
        """The most that all its processes together held, beyond what they held before."""
        with (self.folder / self._peak).open("r+b", buffering=0) as peak:
            peak.write(b"0")
            before = int((self.folder / self._usage).read_text())
            work()
            peak.seek(0)
            return int(peak.read()) - before

    def remove(self):
        wait_for(lambda: not (self.folder / "cgroup.procs").read_text())
        self.folder.rmdir()


def picture(mode, size, kind):
    Image.new(mode, size).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize("engine", ["litert", "tensorflow"])
def test_what_does_not_fit_is_refused_and_nothing_is_killed(team, shelf, devices, engine):
    team.publish(shelf.pack(MODELS / "segment_slim", check=False))
    device = devices(team, http="127.0.0.1:0", engine=engine, probation=0).start()
    device.wait_live("segment", 1)
    photo = picture("RGB", (320, 240), "JPEG")
    expected = device.client.predict("segment", [photo]).outputs["classes"]
    device.stop()

    cap = MemoryCap()
    device.wrapper = cap.wrapper
    try:
        http = Http(device.start().status()["listeners"]["http"])
        too_large_to_decode = picture("1", (9900, 9900), "PNG")
        too_large_as_floats = picture("RGB", (4000, 3000), "JPEG")
        too_large_to_run = picture("RGB", (1600, 1600), "JPEG")
        too_large_to_send = np.ones((1, 2000, 2000, 3), np.float32)
        for huge in (too_large_to_decode, too_large_as_floats, too_large_to_run, too_large_to_send):
            with pytest.raises(TooLarge):
                device.client.predict("segment", [huge] if isinstance(huge, bytes) else huge)
            np.testing.assert_array_equal(device.client.predict("segment", [photo]).outputs["classes"], expected)
        # Too long as text, as a tensor, and as the objects that irregular lists must become.
        for item, count in ((b" " * 999 + b"0,", 120_000), (b"0,", 8_100_000), (b"[],", 3_500_000)):
            body = gzip.compress(b'{"instances":[' + item * count + item[:-1] + b"]}", 1)
            assert http.post("/v1/models/segment:predict", body, Content_Encoding="gzip").error(413)
        assert (cap.kills, device.model("segment")["worker_restarts"]) == (0, 0)
    finally:
        device.kill()
        cap.remove()


def over_http(path, document, binary=b""):
    text = json.dumps(document).encode()
    headers = {"Inference_Header_Content_Length": str(len(text))} if binary else {}
    return lambda ports: Http(ports["http"]).post(path, text + binary, **headers).status == 200


def over_grpc(method, message, compression=None):
    def call(ports):
        caller = Grpc(ports["grpc"])
        with caller.channel:
            return caller.call(method, message, compression)

    return call


def serving_json(x):
    """Each number needs 64 bits until the signature, which comes last, says that 32 will do."""
    return over_http(PREDICT, {"instances": (x.astype(np.float64) / 3).tolist(), "signature_name": "float32"})


def described(x):
    return {"name": "in", "datatype": "FP32", "shape": x.shape}


def inference_json(x):
    return over_http(INFER, {"inputs": [described(x) | {"data": x.tolist()}], "parameters": {"signature": "float32"}})


def pixels_json(x):
    return over_http(PREDICT, {"instances": x.view(np.uint8).tolist(), "signature_name": "uint8"})


def halves(x):
    """Each needs 64 bits as it is written."""
    return np.tile(x.astype(np.float64).round(4), 2).tolist()


def float16_json(x):
    return over_http(PREDICT, {"signature_name": "float16", "instances": halves(x)})


def late_float16_json(x):
    """Until its end, it might be for float64."""
    return over_http(PREDICT, {"instances": halves(x), "signature_name": "float16"})


def file_json(x):
    """It comes back twice, as text and in base64, so two thirds of the size will do."""
    file = base64.b64encode(x.tobytes()[: x.nbytes // 2])
    return over_http(PREDICT, {"instances": [b64(file)], "signature_name": "text"})


def regress(examples):
    return over_http("/v1/models/toolbox:regress", {"examples": examples, "signature_name": "regress"})


def many_examples(x):
    """The answer is small, so the examples have twice the size."""
    return regress(
        [{"x": row[0], "unused": (row * 2)[:90]} for row in x.astype(np.float64).round(3).reshape(-1, 50).tolist()]
    )


def examples_with_files(x):
    return regress([{"x": 1.0, "unused": b64(2 * part.tobytes())} for part in np.split(x, 8)])


def inference_binary(x):
    given = described(x) | {"parameters": {"binary_data_size": x.nbytes}}
    parameters = {"signature": "float32", "binary_data_output": True}
    return over_http(INFER, {"inputs": [given], "parameters": parameters}, x.tobytes())


def pixels_binary(x):
    """The model takes them as floats and gives those back, and they count as that on the way in too."""
    pixels = np.resize(x.view(np.uint8), (2 * x.nbytes // 1548, 8, 8, 3))
    given = {"name": "images", "datatype": "UINT8", "shape": pixels.shape}
    given["parameters"] = {"binary_data_size": pixels.nbytes}
    return over_http(INFER, {"inputs": [given], "parameters": {"binary_data_output": True}}, pixels.tobytes())


def inference_grpc(x):
    message = inference_pb2.ModelInferRequest(
        model_name="toolbox",
        inputs=[described(x)],
        parameters={"signature": {"string_param": "float32"}},
        raw_input_contents=[x.tobytes()],
    )
    return over_grpc("/inference.GRPCInferenceService/ModelInfer", message)


def serving_grpc(x):
    given = tensor("float32", x.shape, float_val=x.tolist())
    message = tfserving_pb2.PredictRequest(model_spec=spec("float32"), inputs={"in": given})
    return over_grpc("/tensorflow.serving.PredictionService/Predict", message)


def pixels_grpc(x):
    given = tensor("uint8", [x.nbytes], int_val=x.view(np.uint8).tolist())
    message = tfserving_pb2.PredictRequest(model_spec=spec("uint8"), inputs={"in": given})
    return over_grpc("/tensorflow.serving.PredictionService/Predict", message)


def negative(x):
    """Each takes ten bytes in a typed field."""
    return (x.view(np.uint8) | 128).view(np.int8)


def negative_serving_grpc(x):
    given = tensor("int8", [x.nbytes], int_val=negative(x).tolist())
    message = tfserving_pb2.PredictRequest(model_spec=spec("int8"), inputs={"in": given})
    return over_grpc("/tensorflow.serving.PredictionService/Predict", message)


def negative_inference_grpc(x, compression=None):
    given = {"name": "in", "datatype": "INT8", "shape": [x.nbytes], "contents": {"int_contents": negative(x).tolist()}}
    parameters = {"signature": {"string_param": "int8"}}
    message = inference_pb2.ModelInferRequest(model_name="toolbox", inputs=[given], parameters=parameters)
    return over_grpc("/inference.GRPCInferenceService/ModelInfer", message, compression)


def negative_gzip_grpc(x):
    return negative_inference_grpc(x, grpc.Compression.Gzip)


def unpacked_grpc(x):
    """Each number has a field of its own."""
    fields = np.rec.fromarrays([np.full(len(x), 5 << 3 | 5, np.uint8), x]).tobytes()
    value = bytes_field(2, tfserving_pb2.TensorProto(**tensor("float32", x.shape)).SerializeToString(), fields)
    start = tfserving_pb2.PredictRequest(model_spec=spec("float32")).SerializeToString()
    message = b"".join([start, *bytes_field(2, *bytes_field(1, b"in"), *value)])
    return over_grpc("/tensorflow.serving.PredictionService/Predict", message)


def of_examples(method, examples):
    given = tfserving_pb2.Input(example_list={"examples": examples}).SerializeToString()
    message = tfserving_pb2.ExamplesRequest(model_spec=spec(method), input=given)
    return over_grpc(f"/tensorflow.serving.PredictionService/{method.title()}", message)


def short_examples_grpc(x):
    """In and out, each has 25 bytes."""
    return of_examples("regress", [example(x=1.0)] * (2 * x.nbytes // 25))


def short_examples_json(x):
    return regress([{"x": 1.0}] * (2 * x.nbytes // 25))


def classes_grpc(x):
    """In and out, each has 44 bytes."""
    return of_examples("classify", [example(x=1.0)] * (2 * x.nbytes // 44))


def short_strings_grpc(x):
    given = tensor("string", [x.nbytes // 6], string_val=[b"ab"] * (x.nbytes // 6))
    message = tfserving_pb2.PredictRequest(model_spec=spec("string"), inputs={"in": given})
    return over_grpc("/tensorflow.serving.PredictionService/Predict", message)


def short_strings_json(x):
    return over_http(PREDICT, {"signature_name": "string", "instances": ["ab"] * (x.nbytes // 6)})


def giant_example_grpc(x):
    return of_examples("regress", [example(x=1.0, unused=2 * x.tobytes())])


def giant_example_json(x):
    return regress([{"x": 1.0, "unused": b64(2 * x.tobytes())}])


def giant_list_json(x):
    return regress([{"x": 1.0, "unused": halves(x)}])


def examples_grpc(x):
    """The answer is small, so the examples have twice the size."""
    return of_examples("regress", [example(x=1.0, unused=2 * row.tobytes()) for row in x.reshape(-1, 250)])


def strings_grpc(x):
    strings = [row.tobytes() for row in x.reshape(-1, 250)]
    given = tensor("string", [len(strings)], string_val=strings)
    message = tfserving_pb2.PredictRequest(model_spec=spec("string"), inputs={"in": given})
    return over_grpc("/tensorflow.serving.PredictionService/Predict", message)


FORMS = [
    inference_grpc, serving_grpc, serving_json, file_json, many_examples, pixels_binary, short_examples_grpc,
    short_strings_json,
]  # fmt: skip
FURTHER_FORMS = [
    inference_json, pixels_json, late_float16_json, examples_with_files, short_examples_json, pixels_grpc,
    strings_grpc, negative_serving_grpc, negative_gzip_grpc, unpacked_grpc, classes_grpc, short_strings_grpc,
    inference_binary, float16_json, examples_grpc, negative_inference_grpc,
]  # fmt: skip


TENSOR_BYTES = 12_000_000
# Of sockets and of HTTP/2's window, whatever the request's size.
BUFFER_BYTES = 2 << 20


def thorough(*forms):
    return [pytest.param(form, marks=pytest.mark.thorough) for form in forms]


@pytest.mark.parametrize("form", [*FORMS, *thorough(*FURTHER_FORMS)])
def test_a_request_takes_at_most_three_times_its_tensors(daemon, devices, form):  # noqa: F811
    assert TENSOR_BYTES / 2 < memory_for(form, daemon, devices) < 3 * TENSOR_BYTES


@pytest.mark.parametrize("form", [giant_example_grpc, *thorough(giant_example_json, giant_list_json)])
def test_one_giant_string_is_held_three_times_and_no_more(daemon, devices, form):  # noqa: F811
    """The supervisor keeps it for a second try, and TensorFlow takes only Python's `bytes`, which it then copies."""
    assert memory_for(form, daemon, devices) < 3 * TENSOR_BYTES + BUFFER_BYTES


@pytest.mark.thorough
@pytest.mark.parametrize("length", [2, 23, 200])
def test_strings_in_one_row_take_at_most_three_times_the_array_that_tensorflow_is_given(daemon, devices, length):  # noqa: F811
    """A row cannot be cut. At 23 bytes, TensorFlow no longer keeps a string's text within the tensor itself."""
    word = b"a" * length
    in_array = np.dtype(object).itemsize + sys.getsizeof(word)

    def words_grpc(x):
        count = 2 * x.nbytes // in_array
        given = tensor("string", [1, count], string_val=[word] * count)
        message = tfserving_pb2.PredictRequest(model_spec=spec("words"), inputs={"in": given})
        return over_grpc("/tensorflow.serving.PredictionService/Predict", message)

    assert TENSOR_BYTES < memory_for(words_grpc, daemon, devices) < 3 * TENSOR_BYTES + BUFFER_BYTES


def memory_for(form, daemon, devices):  # noqa: F811
    """In all of the daemon's processes together. The model gives back what it is given."""
    x = np.random.default_rng(0).random(TENSOR_BYTES // 8, np.float32)
    source = {name: daemon.settings[name] for name in ("store", "root", "probation")}
    device = devices(http="127.0.0.1:0", grpc="127.0.0.1:0", **source)
    shutil.copytree(daemon.state, device.state, dirs_exist_ok=True, ignore=shutil.ignore_patterns("work"))
    call = form(x)
    cap = MemoryCap(2 * CAP)
    device.wrapper = cap.wrapper
    try:
        # Or the offload process could end for idleness while the first request waits for the worker.
        device.start().wait_live("toolbox", 1)
        ports = device.status()["listeners"]
        # What is the same for any request is not counted, such as the offload process itself.
        assert form(x[:70_000])(ports)
        growth = cap.growth_during(lambda: call(ports) or pytest.fail("It was refused."))
        print(f"{form.__name__}: {growth / TENSOR_BYTES:.2f} times its tensors")
        return growth
    finally:
        device.kill()
        cap.remove()
