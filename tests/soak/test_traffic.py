"""Ten minutes of calls on every protocol, small and large, through twenty swaps: `make soak-traffic`.

Each caller keeps one connection for the whole run, and none of them tries again. MINUTES sets the length.
"""

import asyncio
import http.client
import json
import os
import queue
import random
import statistics
import sys
import threading
import time
from contextlib import ExitStack

import grpc
import numpy as np
import psutil
import pytest

from agent.client import AsyncClient
from agent.protos import tfserving_pb2
from tests.support.processes import REPO, Traffic

pytestmark = pytest.mark.timeout(3600)
SECONDS = 60 * float(os.environ.get("MINUTES", 10))
SWAPS = 20
# The most is 800 kB, which takes shared memory.
ROWS = (1, 1, 1, 1, 7, 500, 100_000)
JSON_ROWS = (1, 1, 1, 7, 500)


def checked(ask, rows=ROWS):
    """`ask` takes inputs, and gives the answer and the version. "line" multiplies by its version."""
    chance = random.Random(0)

    def call():
        x = np.full((chance.choice(rows), 2), chance.randrange(1000), np.float32)
        y, version = ask(x)
        assert np.array_equal(y, x * version)
        return version

    return call


def native(client):
    def ask(x):
        answer = client.predict("line", x)
        return answer.outputs["y"], answer.version

    return ask


def native_async(path):
    loop = asyncio.new_event_loop()
    client = AsyncClient(path)

    def ask(x):
        answer = loop.run_until_complete(client.predict("line", x))
        return answer.outputs["y"], answer.version

    return ask


def triton_inputs(library, x, **options):
    given = library.InferInput("x", x.shape, "FP32")
    given.set_data_from_numpy(x, **options)
    return [given]


def triton_http(library, address, binary):
    own = threading.local()

    def ask(x):
        # Its sockets belong to the thread that made them.
        if not hasattr(own, "client"):
            own.client = library.InferenceServerClient(address)
        result = own.client.infer("line", triton_inputs(library, x, binary_data=binary))
        return result.as_numpy("y"), int(result.get_response()["model_version"])

    return ask


def triton_grpc(library, address):
    client = library.InferenceServerClient(address)

    def ask(x):
        result = client.infer("line", triton_inputs(library, x))
        return result.as_numpy("y"), int(result.get_response().model_version)

    return ask


def triton_stream(library, address, cleanup):
    client = library.InferenceServerClient(address)
    results = queue.Queue()
    client.start_stream(lambda result, error: results.put((result, error)))
    cleanup.callback(client.stop_stream)

    def ask(x):
        client.async_stream_infer("line", triton_inputs(library, x))
        result, error = results.get(timeout=60)
        assert error is None, error
        return result.as_numpy("y"), int(result.get_response().model_version)

    return ask


def tfserving_rest(address):
    connection = http.client.HTTPConnection(address, timeout=60)
    connection.connect()
    # Otherwise it would hide a connection that the daemon had closed.
    connection.auto_open = 0

    def ask(x):
        connection.request("POST", "/v1/models/line:predict", json.dumps({"instances": x.tolist()}))
        reply = connection.getresponse()
        return np.float32(json.load(reply)["predictions"]), int(reply.headers["fieldmodel-version"])

    return ask


def tfserving_grpc(address):
    channel = grpc.insecure_channel(address, [("grpc.enable_retries", 0)])
    predict = channel.unary_unary("/tensorflow.serving.PredictionService/Predict")

    def ask(x):
        shape = {"dim": [{"size": size} for size in x.shape]}
        given = {"dtype": "DT_FLOAT", "tensor_shape": shape, "tensor_content": x.tobytes()}
        request = tfserving_pb2.PredictRequest(model_spec={"name": "line"}, inputs={"x": given})
        reply = tfserving_pb2.PredictResponse.FromString(predict(request.SerializeToString(), timeout=60))
        y = tfserving_pb2.TensorProto.FromString(reply.outputs["y"])
        values = np.frombuffer(y.tensor_content, np.float32) if y.tensor_content else np.float32(y.float_val)
        return values.reshape(-1, 2), reply.model_spec.version.value

    return ask


def weigh(daemon):
    """The median of several looks, since requests come and go."""
    looks = []
    for _ in range(10):
        family = [daemon, *daemon.children()]
        looks.append((sum(each.memory_full_info().pss for each in family), sum(each.num_fds() for each in family)))
        time.sleep(0.1)
    return [statistics.median(figure) for figure in zip(*looks, strict=True)]


def test_mixed_traffic_through_twenty_swaps_fails_no_call_and_keeps_memory_flat(field, shelf):
    sys.path.append(str(REPO / ".tools/clients"))
    import tritonclient.grpc as over_grpc
    import tritonclient.http as over_http

    team, device = field(http="127.0.0.1:0", grpc="127.0.0.1:0", probation=5)
    daemon = psutil.Process(device.start().process.pid)
    ports = device.status()["listeners"]
    weights = []
    with ExitStack() as running:
        callers = {
            "Client": checked(native(device.client)),
            "AsyncClient": checked(native_async(device.socket)),
            "Open Inference, binary": checked(triton_http(over_http, ports["http"], binary=True)),
            "Open Inference, JSON": checked(triton_http(over_http, ports["http"], binary=False), JSON_ROWS),
            "Open Inference, gRPC": checked(triton_grpc(over_grpc, ports["grpc"])),
            "Open Inference, a gRPC stream": checked(triton_stream(over_grpc, ports["grpc"], running)),
            "TensorFlow Serving, REST": checked(tfserving_rest(ports["http"]), JSON_ROWS),
            "TensorFlow Serving, gRPC": checked(tfserving_grpc(ports["grpc"])),
        }
        traffic = {name: running.enter_context(Traffic(ask, threads=1, pause=0.02)) for name, ask in callers.items()}
        began = time.monotonic()
        for swap in range(1, SWAPS + 1):
            team.publish(shelf.line(swap + 1))
            device.wait_live("line", swap + 1)
            for each in traffic.values():
                each.wait_answer_from(swap + 1)
                assert not each.failures
            time.sleep(max(began + swap * SECONDS / SWAPS - time.monotonic(), 0))
            device.wait(lambda: len(device.children()) == 1)
            weights.append(weigh(daemon))
    memory, descriptors = zip(*weights, strict=True)
    print(
        f"\n{time.monotonic() - began:.0f} s; answers: { {name: len(each.versions) for name, each in traffic.items()} }"
    )
    print(f"MB after each swap: {[round(each / 1e6) for each in memory]}; descriptors: {descriptors}")
    assert all(each.versions == sorted(each.versions) for each in traffic.values())
    assert statistics.median(memory[-5:]) < statistics.median(memory[2:7]) * 1.05
    # A lane is opened when calls overlap, and takes a few at each end.
    assert statistics.median(descriptors[-5:]) <= statistics.median(descriptors[2:7]) + 12
    assert device.model("line")["rejected"] == []
    assert "Traceback" not in device.log
