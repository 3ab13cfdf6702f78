"""Lanes, shared memory and leases, on a real daemon."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from agent.client import AsyncClient, Client, InvalidInput, NotFound
from agent.ipc.frames import Request
from tests.e2e.test_socket import connect, frame, predict_frame
from tests.support.processes import WINDOWS, environment
from tests.support.releases import X, ask_line

LARGE = np.arange(2_000_000, dtype=np.float32).reshape(-1, 2)


@pytest.fixture
def device(field):
    device = field()[1].start()
    device.wait_live("line", 1)
    return device


@contextmanager
def frozen(pid):
    psutil.Process(pid).suspend()
    try:
        yield
    finally:
        psutil.Process(pid).resume()


def open_lane(device):
    """Written from docs/wire-format.md, not with our client."""
    with connect(device) as connection:
        connection.sendall(frame({"op": "lane", "model": "line", "format": 1}))
        lane = socket.socket(fileno=socket.recv_fds(connection, 4096, 1)[1][0])
    lane.settimeout(30)
    return lane


def region(size, seal=True):
    import fcntl

    descriptor = os.memfd_create("test", os.MFD_ALLOW_SEALING)
    os.write(descriptor, X.tobytes() * (size // 8))
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK * seal)
    return descriptor


def shared_frame(offset=0):
    tensor = {"dtype": "float32", "shape": [1, 2], "size": 8, "offset": offset}
    return frame({"op": "predict", "tensors": [tensor]})


def reply_on(lane):
    data = lane.recv(65536)
    end = 16 + int.from_bytes(data[4:8], "little")
    return json.loads(data[16:end]), data[end:]


def regions_of(pid):
    return [each for each in psutil.Process(pid).memory_maps(grouped=False) if "memfd:fieldmodel" in each.path]


def test_a_client_reaches_the_worker_while_the_supervisor_is_frozen(device):
    ask_line(device.client)
    with frozen(device.process.pid):
        for x in (X, LARGE, X[:0], LARGE[:9000], np.tile(LARGE, (5, 1)), X):
            first = device.client.predict("line", x).outputs["y"]
            # An answer must not change when the memory that it came through is used again.
            ask_line(device.client, x + 1)
            assert np.array_equal(first, x)
        with pytest.raises(InvalidInput, match="batch axis"):
            device.client.predict("line", X[0])


@pytest.mark.linux
def test_queued_requests_are_merged_from_every_path(device):
    worker, lanes = device.model("line")["worker_pid"], [open_lane(device) for _ in range(4)]
    for lane in [*lanes, *lanes]:
        lane.send(predict_frame())
        reply_on(lane)
    with connect(device) as relayed:
        with frozen(worker):
            for number, lane in enumerate(lanes):
                lane.send(predict_frame((X * number).tobytes()))
            relayed.sendall(predict_frame())
        assert [reply_on(lane)[1] for lane in lanes] == [(X * number).tobytes() for number in range(4)]
        assert relayed.recv(4096).endswith(X.tobytes())
    assert device.model("line")["merged"] >= 4


@pytest.mark.linux
def test_memory_that_could_shrink_and_other_nonsense_harm_nobody(device):
    with open_lane(device) as lane:
        for message, passed in [
            (shared_frame(), []),
            (shared_frame(), [region(4096, seal=False)]),
            (shared_frame(), [os.open(os.devnull, os.O_RDONLY)]),
            (shared_frame(4092), [region(4096)]),
            (shared_frame(-8), []),
            (b"FMW", []),
            (predict_frame()[:-1], []),
            (predict_frame(bytes(80_000)), []),
            (frame({"op": "rollback"}), []),
        ]:
            socket.send_fds(lane, [message], passed)
            assert reply_on(lane)[0]["error"]["code"] == "protocol_error"
        socket.send_fds(lane, [shared_frame(64)], [sealed := region(4096)])
        assert reply_on(lane)[1] == X.tobytes()
        with pytest.raises(PermissionError):
            os.ftruncate(sealed, 0)
    assert ask_line(device.client) == 1
    assert device.model("line")["worker_restarts"] == 0


@pytest.mark.linux
def test_either_side_may_die_with_memory_shared(device):
    worker = device.model("line")["worker_pid"]
    before = len(regions_of(worker))
    script = "from agent.client import Client; import sys, numpy; c = Client(sys.argv[1])\nwhile True: {}; print()"
    command = [sys.executable, "-uc", script.format("c.predict('line', numpy.ones((10**6, 2), 'f'))"), device.socket]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as caller:
        caller.stdout.readline()
        assert len(regions_of(worker)) == before + 2
        caller.kill()
    device.wait(lambda: len(regions_of(worker)) == before)
    ask_line(device.client, LARGE)
    with ThreadPoolExecutor() as pool:
        psutil.Process(worker).suspend()
        answer = pool.submit(ask_line, device.client, LARGE)
        psutil.Process(worker).kill()
        assert answer.result() == 1
    assert len(regions_of(device.process.pid)) == 1


@pytest.mark.linux
def test_a_forked_child_leaves_its_parents_lanes_alone(device):
    ask_line(device.client, LARGE)
    if (child := os.fork()) == 0:
        try:
            os._exit(any(ask_line(device.client, LARGE * 3) != 1 for _ in range(5)))
        finally:
            os._exit(1)
    assert {ask_line(device.client, LARGE) for _ in range(5)} == {1}
    assert os.waitpid(child, 0)[1] == 0


def test_a_lease_keeps_its_version_through_a_swap_and_ends_with_a_rejection(field):
    device = field(2)[1].start()
    device.wait_live("line", 2)
    with device.client.lease("line") as lease:
        assert lease.describe()["independent"] == ["serving_default"]
        spares = [worker for worker in device.children("_worker") if worker.pid != device.model("line")["worker_pid"]]
        assert len(spares) == lease.workers >= 1
        # Under Wine, no priority shows.
        assert WINDOWS or all(worker.nice() > psutil.Process().nice() for worker in spares)
        assert ask_line(device.client) == 2
        device.run("pin", "line", 1)
        device.wait_live("line", 1)
        assert ask_line(device.client) == 1
        spares[0].kill()
        with ThreadPoolExecutor(4) as pool:
            for number, answer in enumerate(pool.map(lambda n: lease.predict(LARGE[:20_000] + n), range(12))):
                assert answer.version == 2
                assert np.array_equal(answer.outputs["y"], 2 * (LARGE[:20_000] + number))
        device.run("unpin", "line")
        device.wait_live("line", 2)
        device.stop()
        device.start()
        assert lease.predict(X).version == 2
        device.run("rollback", "line")
        with pytest.raises(NotFound, match="version 2 was rejected"):
            lease.predict(X)
    device.wait(lambda: len(device.children("_worker")) == 1)


def test_with_room_for_one_worker_a_swap_waits_for_the_lease(field):
    device = field(2, swap="stop-first")[1].start()

    async def job():
        async with AsyncClient(device.socket) as client, client.lease("line") as lease:
            await asyncio.to_thread(Client(device.socket)._call, Request("pin", "line", 1), None)
            answers = await asyncio.gather(*(lease.predict(LARGE) for _ in range(3)), client.predict("line", X))
            assert ({answer.version for answer in answers}, len(device.children("_worker"))) == ({2}, 1)

    asyncio.run(job())
    device.wait_live("line", 1)
