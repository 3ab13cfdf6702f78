"""Streams on a real daemon."""

import asyncio

import psutil
import pytest

from agent.client import AsyncClient, Busy, DeadlineExceeded, InvalidInput, StateLost
from tests.e2e.test_lanes import frozen
from tests.support.streams import chunk, read, send, sums


def test_a_stream_outlives_a_crash_and_a_swap_and_is_told_of_a_rollback_and_a_restart(team, devices, tmp_path):
    team.publish(sums(tmp_path))
    device = devices(team, probation=0, max_streams=3).start()
    worker = device.wait_live("sums", 1)["worker_pid"]
    client = device.client
    with pytest.raises(InvalidInput, match=r"client\.stream"):
        client.predict("sums", chunk(1))
    stream = client.stream("sums")
    (signature,) = stream.describe()["signatures"]
    assert [spec["name"] for spec in signature["inputs"] + signature["outputs"]] == ["x", "y"]
    assert [send(stream, 1), send(stream, 2)] == [(1, 1), (1, 3)]

    # Calls that fail leave the state alone.
    with frozen(worker), pytest.raises(DeadlineExceeded):
        send(stream, 100, timeout=0.1)
    with frozen(device.process.pid), pytest.raises(DeadlineExceeded):
        send(stream, 100, timeout=0.1)
    with pytest.raises(InvalidInput, match="as many rows"):
        stream.predict(chunk(100).repeat(2, 0))
    psutil.Process(worker).kill()
    assert send(stream, 4) == (1, 7)

    async def others():
        async with AsyncClient(device.socket) as twin, twin.stream("sums") as one:
            other = await twin.stream("sums")
            with pytest.raises(Busy, match="max_streams"):
                await twin.stream("sums")
            calls = [each.predict(chunk(number)) for number in (1, 2, 3) for each in (one, other)]
            totals = [read(answer)[1] for answer in await asyncio.gather(*calls)]
            await one.reset()
            await other.close()
            return [*totals, read(await one.predict(chunk(5)))[1]]

    assert asyncio.run(others()) == [1, 1, 3, 3, 6, 6, 5]
    device.wait(lambda: device.model("sums")["streams"] == 1)

    team.publish(sums(tmp_path, gain=10))
    assert device.wait_live("sums", 2)["stream_versions"] == [1]
    # The old version's worker can still be replaced.
    (old,) = [each for each in device.children("_worker") if each.pid != device.model("sums")["worker_pid"]]
    old.kill()
    assert send(stream, 1) == (1, 8)
    stream.reset()
    assert [send(stream, 1), send(stream, 1), stream.version] == [(2, 10), (2, 20), 2]
    device.wait(lambda: len(device.children("_worker")) == 1)

    device.run("rollback", "sums", "--wait")
    with pytest.raises(StateLost, match="version 2 was rejected"):
        send(stream, 1)
    assert [send(stream, 1), send(stream, 1)] == [(1, 1), (1, 2)]

    unused = client.stream("sums")
    device.stop()
    device.start()
    with pytest.raises(StateLost, match=r"restarted.*starts again"):
        send(stream, 1)
    assert [send(stream, 3), send(unused, 4)] == [(1, 3), (1, 4)]
    unused.close()
    stream.close()
    with pytest.raises(InvalidInput, match="closed"):
        send(stream, 1)
