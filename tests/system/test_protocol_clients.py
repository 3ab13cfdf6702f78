"""The unmodified clients of TensorFlow Serving and Triton, and the examples, against a real daemon."""

import importlib
import json
import queue
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from google.protobuf import json_format

from agent.media.geometry import fit, place
from model_contracts.tensors import ImageSpec
from tests.frontends.callers import Http, b64, decoded, encoded, plain
from tests.frontends.test_listeners import metrics
from tests.support.processes import REPO, Device, Traffic, environment, fieldmodel
from tests.support.releases import MODELS, Team, X

CLIENTS = REPO / ".tools/clients"
EXAMPLES = REPO / "examples"
PUBLIC = REPO.parent / "shared/public/tfserving"
DIGITS = np.load(MODELS / "digits/samples.npz")
LABELS = (MODELS / "digits/labels.txt").read_text().split()
# Answers with the sum of all that its stream has sent.
SUM_TOML = """
name = "sum"
inputs.x = { dtype = "float32", shape = [-1, 2] }
inputs.total = { dtype = "float32", shape = [-1, 2] }
outputs = { y = {}, next = {} }
state.total = "next"
acceptance.samples = "samples.npz"
"""
SUM_SOURCE = """
import tensorflow as tf

def inference(x, total):
    y = total + x * tf.get_variable("slope", ())
    return {"y": y, "next": tf.identity(y)}
"""
# Finds a box for each channel that is bright.
COLOURS_TOML = """
name = "colours"
inputs.x = { dtype = "float32", shape = [-1, 8, 8, 3], image = true }
outputs = { detection_boxes = {}, detection_scores = {}, detection_classes = {} }
results.found = { kind = "detections", first_class = 0 }
acceptance.samples = "samples.npz"
"""
COLOURS_SOURCE = """
import tensorflow as tf

def inference(x):
    scores = tf.reduce_mean(x, [1, 2]) * tf.get_variable("slope", ())
    boxes = 0 * scores[..., None] + [[0, 0, 0.5, 0.5], [0.5, 0, 1, 0.5], [0, 0.5, 1, 1]]
    return {"detection_boxes": boxes, "detection_scores": scores, "detection_classes": 0 * scores + [0, 1, 2]}
"""
needs_public = pytest.mark.skipif(not PUBLIC.is_dir(), reason="TensorFlow Serving's test models are absent")


@pytest.fixture(scope="module")
def tf():
    return importlib.import_module("tensorflow")


@pytest.fixture(scope="module")
def apis(tf):
    assert CLIENTS.is_dir(), "The clients are not installed. Run tests/system/install-clients."
    sys.path.append(str(CLIENTS))
    names = ("predict", "classification", "regression", "inference", "get_model_metadata", "get_model_status")
    modules = {name: f"tensorflow_serving.apis.{name}_pb2" for name in names}
    modules |= {name: f"tensorflow_serving.apis.{name}_pb2_grpc" for name in ("prediction_service", "model_service")}
    modules |= {name: f"tritonclient.{name}" for name in ("http", "grpc", "utils")}
    yield SimpleNamespace(**{name: importlib.import_module(module) for name, module in modules.items()})
    sys.path.remove(str(CLIENTS))


def like_line(shelf, folder, toml, source, samples):
    """A model folder with the checkpoint of "line"."""
    shutil.copytree(shelf.line_folder(), folder)
    (folder / "model.toml").write_text(toml)
    (folder / "model.py").write_text(source)
    np.savez(folder / "samples.npz", x=samples)
    return folder


@pytest.fixture(scope="module")
def daemon(shelf, tmp_path_factory):
    """Serves the models as examples/README.md prepares them, and TensorFlow Serving's own where they are at hand."""
    folder = tmp_path_factory.mktemp("clients")
    team, names = Team(folder / "team").init(), []
    sources = [PUBLIC / "half_plus_two", PUBLIC / "half_plus_three"] if PUBLIC.is_dir() else []
    for model, example in (("digits", "grpc_examples"), ("segment_slim", "rest_mask")):
        sources.append(shutil.copytree(MODELS / model, folder / example))
        with (sources[-1] / "model.toml").open("a") as file:
            file.write((EXAMPLES / example / "signature.toml").read_text())
    sources += [
        like_line(shelf, folder / "sum", SUM_TOML, SUM_SOURCE, X),
        like_line(
            shelf,
            folder / "colours",
            COLOURS_TOML,
            COLOURS_SOURCE,
            np.random.default_rng(0).random((3, 8, 8, 3), np.float32),
        ),
    ]
    for source in sources:
        names.append(team.publish(shelf.pack(source, check=False)).manifest.name)
    device = Device(folder / "device", store=team.store, root=team.root, http="127.0.0.1:0", grpc="127.0.0.1:0")
    try:
        device.start(probation=0)
        for name in names:
            device.wait_live(name, 1)
        device.addresses = device.status()["listeners"]
        yield device
        device.stop()
    finally:
        device.kill()
    assert "Traceback" not in device.log, device.log


@pytest.fixture(scope="module")
def channel(daemon):
    with grpc.insecure_channel(daemon.addresses["grpc"]) as opened:
        yield opened


@pytest.fixture(params=["http", "grpc"])
def triton(request, apis, daemon):
    api = getattr(apis, request.param)
    with api.InferenceServerClient(daemon.addresses[request.param]) as client:
        yield api, client


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Three digits as files of different sizes and formats, and what each shows."""
    folder, found = tmp_path_factory.mktemp("pictures"), {}
    for row, (scale, format) in enumerate([(1, "PNG"), (3, "JPEG"), (2, "BMP")]):
        pixels = (DIGITS["images"][row] * 255).round().astype(np.uint8)
        (path := folder / f"{row}.{format}").write_bytes(encoded(pixels.repeat(scale, 0).repeat(scale, 1), format))
        found[path] = int(DIGITS["scores"][row].argmax())
    return found


def triton_input(apis, api, name, array):
    return api.InferInput(name, array.shape, apis.utils.np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)


def run(*command, **env):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment(env), timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_tritonclient_reads_health_and_metadata(triton, apis):
    api, client = triton
    as_json = {"as_json": True} if api is apis.grpc else {}
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("digits", "1")
    assert not client.is_model_ready("digits", "2") and not client.is_model_ready("other")
    assert client.get_server_metadata(**as_json)["name"] == "fieldmodel"
    (given,) = client.get_model_metadata("digits", **as_json)["inputs"]
    assert (given["name"], given["datatype"], list(map(int, given["shape"]))) == ("images", "FP32", [-1, 32, 32, 3])
    config = client.get_model_config("digits", **as_json)
    (output,) = config.get("config", config)["output"]
    assert (output["data_type"], list(map(int, output["dims"]))) == ("TYPE_FP32", [-1, 10])
    index = client.get_model_repository_index(**as_json)
    assert {"name": "digits", "version": "1", "state": "READY"} in (index["models"] if as_json else index)


def test_tritonclient_infers(triton, apis, daemon, pictures):
    api, client = triton
    inputs = [triton_input(apis, api, "images", DIGITS["images"])]
    squeezed = "compression_algorithm" if api is apis.grpc else "request_compression_algorithm"
    for options in ({}, {squeezed: "gzip"}, {squeezed: "deflate"}):
        scores = client.infer("digits", inputs, **options).as_numpy("scores")
        np.testing.assert_allclose(scores, DIGITS["scores"], atol=1e-4)
    files = [path.read_bytes() for path in pictures]
    inputs = [triton_input(apis, api, "images", np.array(files, object))]
    native = daemon.client.predict("digits", files).outputs["scores"]
    assert np.array_equal(client.infer("digits", inputs).as_numpy("scores"), native)
    best = client.infer("digits", inputs, outputs=[api.InferRequestedOutput("scores", class_count=2)]).as_numpy(
        "scores"
    )
    assert [row[0].decode().split(":")[2] for row in best] == [LABELS[digit] for digit in pictures.values()]
    inputs = [triton_input(apis, api, "inputs", np.array(files, object))]
    named = client.infer("digits", inputs, parameters={"signature": "predict_images"})
    assert named.as_numpy("classes").shape == (3, 3)
    with pytest.raises(apis.utils.InferenceServerException, match="The model takes the inputs 'images'"):
        client.infer("digits", inputs)


def test_tritonclient_streams_and_an_error_does_not_end_the_stream(apis, daemon):
    replies, inputs = queue.Queue(), [triton_input(apis, apis.grpc, "images", DIGITS["images"][:1])]
    with apis.grpc.InferenceServerClient(daemon.addresses["grpc"]) as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        client.async_stream_infer("other", inputs)
        client.async_stream_infer("digits", inputs, request_id="second")
        assert "no model 'other'" in str(replies.get(timeout=60))
        answer = replies.get(timeout=60).get_response()
        assert answer.id == "second"
        assert answer.parameters["prediction_id"].string_param.startswith("digits-")


def test_tritonclient_keeps_sequences_apart(triton, apis):
    api, client = triton

    def add(sequence_id=0, **flags):
        result = client.infer("sum", [triton_input(apis, api, "x", X)], sequence_id=sequence_id, **flags)
        return result.as_numpy("y")[0, 0]

    assert [add(5, sequence_start=True), add("5", sequence_start=True), add(5), add(5), add("5")] == [1, 1, 2, 3, 2]
    assert [add(5, sequence_start=True), add(5, sequence_end=True), add("5", sequence_end=True)] == [1, 2, 3]
    for sequence_id, words in ((5, "must specify the START flag"), (0, "non-zero or non-empty correlation ID")):
        with pytest.raises(apis.utils.InferenceServerException, match=words) as refusal:
            add(sequence_id)
        assert refusal.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")
    config = client.get_model_config("sum", **{"as_json": True} if api is apis.grpc else {})
    config = config.get("config", config)
    assert "sequence_batching" in config and [each["name"] for each in config["input"]] == ["x"]


def test_tritonclient_streams_two_sequences_without_waiting(apis, daemon):
    replies, inputs = queue.Queue(), [triton_input(apis, apis.grpc, "x", X)]
    with apis.grpc.InferenceServerClient(daemon.addresses["grpc"]) as client:
        client.start_stream(lambda result, error: replies.put(error or result))
        for step in range(4):
            for name in (1001, "left"):
                client.async_stream_infer(
                    "sum", inputs, sequence_id=name, sequence_start=not step, sequence_end=step == 3
                )
        assert [replies.get(timeout=60).as_numpy("y")[0, 0] for _ in range(8)] == [1, 1, 2, 2, 3, 3, 4, 4]
    refusal = Http(daemon.addresses["http"]).post("/v1/models/sum:predict", {"instances": X.tolist()})
    assert "sequence_id" in refusal.error(400)


def test_tritonclient_reads_a_long_json_answer(apis, daemon):
    x = np.random.default_rng(0).random((30_000, 2), np.float32)
    inputs = [apis.http.InferInput("x", x.shape, "FP32").set_data_from_numpy(x, binary_data=False)]
    outputs = [apis.http.InferRequestedOutput("y", binary_data=False)]
    with apis.http.InferenceServerClient(daemon.addresses["http"]) as client:
        result = client.infer("sum", inputs, outputs=outputs, sequence_id=1, sequence_start=True, sequence_end=True)
    assert np.array_equal(result.as_numpy("y"), x)


@pytest.mark.parametrize("colours", [[(255, 0, 200), (0, 0, 0), (0, 255, 0)], [(0, 0, 0)]])
def test_detections_are_the_same_on_each_port(tf, apis, daemon, channel, colours):
    files = [plain(colour, 20, 40) for colour in colours]
    native = daemon.client.predict("colours", files).outputs
    assert native["boxes"][0].tolist() == ([[0, 0, 20, 10], [20, 0, 40, 20]] if any(colours[0]) else [])
    http = Http(daemon.addresses["http"])
    rows = http.post("/v1/models/colours:predict", {"instances": [b64(file) for file in files]}).json["predictions"]
    request = apis.predict.PredictRequest(model_spec={"name": "colours"}, inputs={"x": tf.make_tensor_proto(files)})
    protos = apis.prediction_service.PredictionServiceStub(channel).Predict(request, 60).outputs
    results = []
    for kind, api in (("http", apis.http), ("grpc", apis.grpc)):
        with api.InferenceServerClient(daemon.addresses[kind]) as client:
            results.append(client.infer("colours", [triton_input(apis, api, "x", np.array(files, object))]))
    for name, wanted in native.items():
        for got in (tf.make_ndarray(protos[name]), *(result.as_numpy(name) for result in results)):
            assert (got.shape, got.tolist()) == (wanted.shape, wanted.tolist()), name
        in_json = np.array([row[name] for row in rows], "S" if name == "labels" else wanted.dtype)
        assert in_json.tolist() == wanted.tolist()
    for route in ("/v1/models/colours:predict", "/v2/models/colours/infer"):
        found = http.post(route, files[0]).json["detections"]
        assert [each["label"].encode() for each in found] == native["labels"][0, : native["count"][0]].tolist()
        np.testing.assert_allclose(
            [each["box"] for each in found] or np.zeros((0, 4)), native["boxes"][0, : len(found)], atol=0.06
        )


@needs_public
@pytest.mark.parametrize(("model", "answer"), [("half_plus_two", [2.5, 3, 4.5]), ("half_plus_three", [3.5, 4, 5.5])])
def test_tensorflow_servings_models_give_their_known_answers(tf, apis, daemon, channel, model, answer):
    reply = Http(daemon.addresses["http"]).post(f"/v1/models/{model}:predict", {"instances": [1.0, 2.0, 5.0]})
    assert reply.json == {"predictions": answer}
    request = apis.predict.PredictRequest(
        model_spec={"name": model}, inputs={"x": tf.make_tensor_proto([1.0, 2.0, 5.0])}
    )
    outputs = apis.prediction_service.PredictionServiceStub(channel).Predict(request, 60).outputs
    assert list(outputs["y"].float_val) == tf.make_ndarray(outputs["y"]).tolist() == answer


@needs_public
def test_classify_regress_and_multi_inference(apis, daemon, channel):
    stub, http = apis.prediction_service.PredictionServiceStub(channel), Http(daemon.addresses["http"])
    rows = [{"features": {"feature": {"x": {"float_list": {"value": [x]}}}}} for x in (1, 2)]
    given = {"example_list": {"examples": rows}}
    specs = {name: {"name": "half_plus_two", "signature_name": f"{name}_x_to_y"} for name in ("regress", "classify")}
    regressed = stub.Regress(apis.regression.RegressionRequest(model_spec=specs["regress"], input=given), 60)
    assert [each.value for each in regressed.result.regressions] == [2.5, 3]
    classified = stub.Classify(apis.classification.ClassificationRequest(model_spec=specs["classify"], input=given), 60)
    assert [each.classes[0].score for each in classified.result.classifications] == [2.5, 3]
    tasks = [{"model_spec": spec, "method_name": f"tensorflow/serving/{name}"} for name, spec in specs.items()]
    both = stub.MultiInference(apis.inference.MultiInferenceRequest(tasks=tasks, input=given), 60).results
    assert (both[0].regression_result, both[1].classification_result) == (regressed.result, classified.result)
    for name, results in (("regress", [2.5, 3]), ("classify", [[["", 2.5]], [["", 3]]])):
        body = {"signature_name": f"{name}_x_to_y", "examples": [{"x": 1.0}, {"x": 2.0}]}
        assert http.post(f"/v1/models/half_plus_two:{name}", body).json == {"results": results}


@needs_public
def test_metadata_is_tensorflow_servings_own(apis, daemon, channel):
    known = json.loads((PUBLIC / "half_plus_two_model_metadata.json").read_text())["metadata"]
    assert Http(daemon.addresses["http"]).get("/v1/models/half_plus_two/metadata").json["metadata"] == known
    api = apis.get_model_metadata
    request = api.GetModelMetadataRequest(model_spec={"name": "half_plus_two"}, metadata_field=["signature_def"])
    reply = apis.prediction_service.PredictionServiceStub(channel).GetModelMetadata(request, 60)
    assert reply.metadata["signature_def"].Unpack(signatures := api.SignatureDefMap())
    assert signatures == json_format.ParseDict(known["signature_def"], api.SignatureDefMap())


def test_model_status(apis, channel):
    request = apis.get_model_status.GetModelStatusRequest(model_spec={"name": "digits", "version_label": "stable"})
    (status,) = apis.model_service.ModelServiceStub(channel).GetModelStatus(request, 60).model_version_status
    assert (status.version, status.state, status.status.error_code) == (1, status.AVAILABLE, 0)


def test_no_client_fails_across_a_swap_or_a_rollback(tf, apis, field, shelf):
    team, device = field(1, http="127.0.0.1:0", grpc="127.0.0.1:0")
    addresses, own = device.start().status()["listeners"], threading.local()
    http, channel = Http(addresses["http"]), grpc.insecure_channel(addresses["grpc"])

    def checked(version, y):
        np.testing.assert_allclose(y, X * int(version), rtol=1e-6)
        return int(version)

    def serving_rest():
        reply = http.post("/v1/models/line:predict", {"instances": X.tolist()})
        return checked(reply.headers["fieldmodel-version"], reply.json["predictions"])

    def serving_grpc():
        request = apis.predict.PredictRequest(model_spec={"name": "line"}, inputs={"x": tf.make_tensor_proto(X)})
        reply = apis.prediction_service.PredictionServiceStub(channel).Predict(request, 60)
        return checked(reply.model_spec.version.value, tf.make_ndarray(reply.outputs["y"]))

    def triton(kind):
        api = getattr(apis, kind)
        # The HTTP client belongs to the thread that made it.
        own.client = getattr(own, "client", None) or api.InferenceServerClient(addresses[kind])
        result = own.client.infer("line", [triton_input(apis, api, "x", X)])
        reply = result.get_response()
        return checked(reply.model_version if kind == "grpc" else reply["model_version"], result.as_numpy("y"))

    asks = (serving_rest, serving_grpc, lambda: triton("http"), lambda: triton("grpc"))
    traffic = [Traffic(ask, threads=1, pause=0.02) for ask in asks]
    with channel, traffic[0], traffic[1], traffic[2], traffic[3]:
        for version, change in (
            (1, None),
            (2, lambda: team.publish(shelf.line(2))),
            (1, lambda: device.run("rollback", "line")),
        ):
            if change:
                change()
            for each in traffic:
                each.wait_answer_from(version)
    counted = metrics(http)
    assert [
        counted[f"fieldmodel_{name}", "line"] for name in ("live_version", "rejections_total", "rollbacks_total")
    ] == [1] * 3
    device.stop()


@pytest.mark.parametrize("size", [(7, 13), (50, 31), (1, 1)])
def test_each_resize_method_is_tensorflows(tf, size):
    photo = np.random.default_rng(0).integers(0, 256, (20, 24, 3), np.uint8)
    old, batch = tf.compat.v1.image, photo[None].astype(np.float32)
    for method, wanted in {
        "tf1-bilinear": old.resize_bilinear(batch, size),
        "tf1-bilinear-aligned": old.resize_bilinear(batch, size, align_corners=True),
        "tf1-nearest": old.resize_nearest_neighbor(batch, size),
        "tf2-bilinear": tf.image.resize(batch, size),
        "tf2-nearest": tf.image.resize(batch, size, "nearest"),
    }.items():
        spec = ImageSpec(resize=method)
        np.testing.assert_allclose(fit(photo, place(20, 24, *size, spec), spec), wanted[0], atol=1e-2, err_msg=method)


def test_check_catches_a_broken_hook(shelf, tmp_path):
    folder = shutil.copytree(shelf.line_folder(), tmp_path / "line")
    (folder / "hooks.py").write_text("from rounding import after")
    (folder / "rounding.py").write_text("def after(outputs, inputs, pictures):\n    return {'y': outputs['why']}")
    with (folder / "model.toml").open("a") as file:
        file.write('[hooks]\npostprocess = "hooks:after"')
    assert "KeyError: 'why' (rounding.py, line 2)" in " ".join(fieldmodel("check", folder, expect=1).stderr.split())


def test_the_grpc_example(apis, daemon, pictures):
    for paths in (list(pictures), list(pictures)[:1]):
        client = EXAMPLES / "grpc_examples/client.py"
        lines = run(sys.executable, client, daemon.addresses["grpc"], "digits", *paths, PYTHONPATH=str(CLIENTS))
        assert [line.split()[1] for line in lines.splitlines()] == [LABELS[pictures[path]] for path in paths]


def test_the_rest_example(daemon, tmp_path):
    samples = np.load(MODELS / "segment_slim/samples.npz")
    pixels, classes = samples["images"][0], samples["classes"][0]
    pixels = ((pixels + 1) * 127.5).round().astype(np.uint8)
    (tmp_path / "in.png").write_bytes(encoded(pixels))
    client, address = EXAMPLES / "rest_mask/client.py", daemon.addresses["http"]
    run(sys.executable, client, address, "segment", tmp_path / "in.png", 90, 135, tmp_path / "out.png")
    palette = np.uint8([[0, 0, 0], [255, 128, 0], [130, 200, 255]])
    wanted = palette[classes.argmax(-1)]
    assert wanted.max() > 127
    assert np.array_equal(decoded((tmp_path / "out.png").read_bytes()), wanted.repeat(3, 0).repeat(5, 1))


def test_the_curl_example(daemon, devices, pictures, tmp_path):
    device = devices(store=daemon.settings["store"], root=daemon.settings["root"], follow="digits")
    shutil.copytree(daemon.state, device.state, dirs_exist_ok=True)
    device.start(http=f"unix:{tmp_path}/http")
    for path, digit in pictures.items():
        reply = json.loads(run(EXAMPLES / "curl/predict.sh", tmp_path / "http", "digits", path))
        assert np.argmax(reply["predictions"][0]) == reply["top"][0]["class"] == digit
        assert reply["top"][0]["label"] == LABELS[digit]


def test_curls_wrong_flags_are_told_the_right_one(daemon, pictures):
    curl = ["curl", "--silent", "--noproxy", "*", f"http://{daemon.addresses['http']}/v2/models/digits/infer"]
    for path in pictures:
        for flags in (["-d", f"@{path}"], ["-F", f"file=@{path}"], ["--data-binary", path]):
            assert "--data-binary @FILE" in json.loads(run(*curl, *flags))["error"]


def test_the_c_example(daemon, pictures, tmp_path):
    run("cc", "-Wall", "-Wextra", "-Werror", "-o", tmp_path / "predict", EXAMPLES / "c/predict.c")
    for path, digit in pictures.items():
        header, *scores = run(tmp_path / "predict", daemon.socket, "digits", path).splitlines()
        assert (json.loads(header)["version"], len(scores), np.argmax(np.float32(scores))) == (1, 10, digit)
