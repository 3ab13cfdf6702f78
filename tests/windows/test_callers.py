"""Every kind of caller, on a daemon that serves a .tflite file."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from agent.client import AsyncClient
from agent.protos.inference_pb2 import ModelInferRequest
from tests.frontends.callers import Grpc, Http
from tests.support.processes import Device, environment
from tests.support.ready_files import Tflite

pytestmark = pytest.mark.windows

# It fits a lane's message only with one row.
WIDTH = 10_000
SMALL = np.arange(WIDTH, dtype="f")[None]
LARGE = np.tile(SMALL, (50, 1))


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("callers")
    model = Tflite()
    x, y = (model.tensor(name, (-1, WIDTH)) for name in "xy")
    model.add("ADD", [x, x], [y])
    file = model.ends([x], [y]).write(folder / "double.tflite")
    device = Device(folder, model=file, threads=1, probation=0, http="127.0.0.1:0", grpc="127.0.0.1:0")
    try:
        device.start().wait_live("double", 1)
        yield device
        device.stop()
    finally:
        device.kill()
    assert "Traceback" not in device.log, device.log


def doubles(client, x):
    return np.array_equal(client.predict("double", x).outputs["y"], 2 * x)


def test_a_client_reaches_the_worker_while_the_supervisor_is_frozen(device):
    assert doubles(device.client, SMALL)
    frame = device.client.buffer(LARGE.shape, "float32")
    frame[:] = LARGE + 1
    supervisor = psutil.Process(device.process.pid)
    supervisor.suspend()
    try:
        assert all(doubles(device.client, x) for x in (SMALL, LARGE, frame, LARGE[:7] + 2, SMALL))
    finally:
        supervisor.resume()


def test_an_async_client_serves_many_tasks_on_either_kind_of_loop(device):
    client = AsyncClient(device.socket)
    inputs = [x + number for number in range(20) for x in (SMALL, LARGE[:3])]

    async def ask():
        assert (await client.describe("double"))["version"] == 1
        return await asyncio.gather(*(client.predict("double", x) for x in inputs))

    for factory in (asyncio.ProactorEventLoop, asyncio.SelectorEventLoop):
        with asyncio.Runner(loop_factory=factory) as runner:
            answers = runner.run(ask())
        assert all(np.array_equal(answer.outputs["y"], 2 * x) for answer, x in zip(answers, inputs, strict=True))
    asyncio.run(client.close())


@pytest.mark.parametrize("x", [SMALL, LARGE], ids=["small", "large"])
def test_the_ports_answer(device, x):
    listeners = device.status()["listeners"]
    reply = Http(listeners["http"]).post("/v1/models/double:predict", {"instances": x.tolist()})
    assert reply.json["predictions"] == (2 * x).tolist()
    given = {"name": "x", "datatype": "FP32", "shape": x.shape}
    request = ModelInferRequest(model_name="double", inputs=[given], raw_input_contents=[x.tobytes()])
    rpc = Grpc(listeners["grpc"])
    with rpc.channel:
        assert rpc.call("/inference.GRPCInferenceService/ModelInfer", request).endswith((2 * x).tobytes())


def test_either_side_of_a_lane_may_die(device):
    ask = f"c.predict('double', numpy.ones((50, {WIDTH}), 'f'))"
    script = f"from agent.client import Client; import sys, numpy; c = Client(sys.argv[1])\nwhile True: {ask}; print()"
    command = [sys.executable, "-uc", script, device.socket]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as caller:
        assert caller.stdout.readline()
        caller.kill()
    assert doubles(device.client, LARGE)
    assert device.model("double")["worker_restarts"] == 0
    worker = psutil.Process(device.model("double")["worker_pid"])
    with ThreadPoolExecutor() as pool:
        worker.suspend()
        answered = pool.submit(doubles, device.client, LARGE)
        worker.kill()
        assert answered.result()
