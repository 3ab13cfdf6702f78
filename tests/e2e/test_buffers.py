"""`Client.buffer`, on a real daemon."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from agent.client import AsyncClient
from tests.support.processes import WINDOWS
from tests.support.releases import ask_line

SHAPE = (50_000, 2)


def test_a_buffer_outlasts_workers_versions_and_daemons(field):
    device = field(2)[1].start()
    device.wait_live("line", 2)
    client = device.client
    frames = client.buffer((4, *SHAPE), "float32")

    def ask(number=0):
        frames[number] = np.random.default_rng().random(SHAPE)
        return ask_line(client, frames[number])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda number: {ask(number) for _ in range(5)}, range(4))) == [{2}] * 4
    assert any(lane._shared for lane in client._lanes._idle["line", None]) == (not WINDOWS)
    for worker in device.children("_worker"):
        worker.kill()
    assert ask() == 2
    device.run("pin", "line", 1)
    device.wait_live("line", 1)
    assert ask() == 1
    device.stop()
    device.start()
    assert ask() == 1

    async def ask_later():
        async with AsyncClient(device.socket) as other:
            frame = other.buffer(SHAPE, np.float32)
            frame[:] = 3
            return (await other.predict("line", frame)).outputs["y"]

    assert (asyncio.run(ask_later()) == 3).all()
    # A closed client has no lanes, so this goes through the supervisor.
    client.close()
    assert ask() == 1
