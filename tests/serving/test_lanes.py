"""The supervisor's own lanes, to a real worker's loop. The pool's stream leads to a fake, whose answers differ."""

import asyncio
import itertools
import threading
import time
from contextlib import ExitStack

import pytest

from agent.errors import InvalidInput
from agent.ipc.frames import Decoder, Reply
from agent.ipc.lane import LaneGrant, grant_lane
from agent.pool.pool import WorkerPool
from agent.serving import lanes
from agent.serving.version import Retired, ServedVersion
from model_contracts.tensors import Signature, Tensor, TensorSpec
from tests.support.fake_workers import BUILD, FakeWorker, Starter, in_event_loop, until
from tests.support.processes import wait_for
from tests.worker.test_connections import PATIENCE, Worker, tensors_of

BY_THE_POOL = "by the pool"
SIGNATURE = Signature("s", (TensorSpec("x", "float32"),), (TensorSpec("y"),))


class Rig:
    def __init__(self, stack):
        self.real = Worker(stack)
        self.fake = FakeWorker()
        self.fake.status = self.real.status
        self.fake.open_lane = self._open_lane
        self.opened = 0
        self.served = ServedVersion("m", 1, BUILD, WorkerPool(Starter(), first=self.fake))
        self._tickets = itertools.count(1000)
        self._stack = stack

    def _open_lane(self, max_request, *, is_counted):
        self.opened += 1
        ticket = next(self._tickets)
        return ticket, grant_lane(self.real.grants, LaneGrant(ticket, max_request, is_counted))

    def hold(self):
        """The engine waits until the event that this returns is set."""
        go_on = threading.Event()
        self.real.during_run = lambda: go_on.wait(PATIENCE)
        self._stack.callback(go_on.set)
        return go_on

    async def outputs(self, x, seconds=PATIENCE):
        return (await self.served.predict(SIGNATURE, tensors_of(x), time.monotonic() + seconds, None))[0]["y"]

    async def ask(self, x, seconds=PATIENCE):
        y = await self.outputs(x, seconds)
        return BY_THE_POOL if y.dtype == "uint8" else y.to_array().tolist()


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


@pytest.mark.parametrize("count", [1, 20_000], ids=["in the message", "in shared memory"])
@in_event_loop
async def test_one_lane_serves_call_after_call_and_each_answer_stays_its_own(stack, count):
    rig = Rig(stack)
    answers = [await rig.outputs([root**2] * count) for root in (1, 2, 3)]
    assert [each.to_array().tolist() for each in answers] == [[root] * count for root in (1, 2, 3)]
    assert rig.opened == 1
    assert rig.served.counts().codes == {"ok": 3}


@in_event_loop
async def test_a_request_whose_lane_closes_goes_to_the_pool_under_the_lanes_ticket(stack):
    rig = Rig(stack)
    rig.served.pool.set_sampling(0, cleared_pace=1)
    submit = rig.served.pool.submit
    tickets = []
    rig.served.pool.submit = lambda call, done: (tickets.append(call.lane), submit(call, done))
    # On probation, NaN never leaves on a lane.
    assert await rig.ask([-1]) == BY_THE_POOL
    assert tickets == [1000]
    assert await rig.ask([4]) == [2]


@in_event_loop
async def test_requests_count_as_queued_though_a_stalled_worker_has_not_read_them(stack):
    rig = Rig(stack)
    go_on = rig.hold()
    asked = [asyncio.create_task(rig.ask([4]))]
    await asyncio.to_thread(wait_for, lambda: rig.real.status.ticket)
    asked += [asyncio.create_task(rig.ask([4])) for _ in range(3)]
    await asyncio.sleep(0)
    assert (rig.real.status.queued, rig.served.queued) == (0, 3)
    go_on.set()
    await asyncio.gather(*asked)
    assert rig.served.queued == 0


@in_event_loop
async def test_requests_beyond_the_lanes_go_to_the_pool(stack, monkeypatch):
    monkeypatch.setattr(lanes, "MAX_LANES", 2)
    rig = Rig(stack)
    assert await asyncio.gather(*(rig.ask([4]) for _ in range(3))) == [[2], [2], BY_THE_POOL]


@in_event_loop
async def test_the_workers_error_is_raised(stack):
    rig = Rig(stack)
    with pytest.raises(InvalidInput, match="float32"):
        await rig.served.predict(SIGNATURE, {"x": Tensor("uint8", (1,), b"1")}, time.monotonic() + PATIENCE, None)
    assert await rig.ask([4]) == [2]
    assert (rig.opened, rig.served.counts().codes) == (1, {"invalid_input": 1, "ok": 1})


@in_event_loop
async def test_a_request_that_cannot_be_sent_is_refused_and_keeps_no_lane(stack):
    rig = Rig(stack)
    with pytest.raises(InvalidInput, match="takes the inputs 'x'"):
        await rig.served.predict(SIGNATURE, {"\ud800": tensors_of([4])["x"]}, time.monotonic() + PATIENCE, None)
    assert not rig.served.lanes.open
    assert await rig.ask([4]) == [2]


@in_event_loop
async def test_each_request_has_its_own_deadline(stack):
    rig = Rig(stack)
    assert await rig.ask([4]) == [2]
    go_on = rig.hold()
    with pytest.raises(TimeoutError):
        await rig.ask([4], 0.02)
    go_on.set()
    assert await rig.ask([9], 0.5) == [3]
    go_on = rig.hold()
    asyncio.get_running_loop().call_later(0.6, go_on.set)
    assert await rig.ask([16]) == [4]


@in_event_loop
async def test_a_caller_who_has_gone_leaves_no_answer_for_the_next(stack):
    rig = Rig(stack)
    go_on = rig.hold()
    gone = asyncio.create_task(rig.ask([4]))
    await until(lambda: rig.real.inputs)
    gone.cancel()
    await asyncio.wait([gone])
    go_on.set()
    assert await rig.ask([9]) == [3]
    assert rig.served.counts().codes == {"abandoned": 1, "ok": 1}


@in_event_loop
async def test_an_answer_that_is_on_its_way_at_a_rollback_is_not_given(stack):
    rig = Rig(stack)
    asking = asyncio.create_task(rig.ask([4]))
    await asyncio.sleep(0)
    (lane,) = rig.served.lanes.open
    assert lane._end.socket.wait(PATIENCE)
    rig.served.retire()
    with pytest.raises(Retired):
        await asking


@in_event_loop
async def test_idle_lanes_keep_only_so_much_memory(stack, monkeypatch):
    monkeypatch.setattr(lanes, "MAX_IDLE_BYTES", 400_000)
    rig = Rig(stack)
    # Each has 80 kB in, and as much out.
    assert await asyncio.gather(*(rig.ask([4] * 20_000) for _ in range(5))) == [[2] * 20_000] * 5
    assert len(rig.served.lanes.open) == 2


@in_event_loop
async def test_an_observer_sees_the_serial_that_is_in_the_id(stack):
    rig = Rig(stack)
    rig.served.pool.set_sampling(1, None)
    for _ in range(2):
        _, serial = await rig.served.predict(SIGNATURE, tensors_of([4]), time.monotonic() + PATIENCE, None)
        copy, _ = Decoder(Reply).read(rig.real.wide.recv)
        assert lanes.lane_serial(copy.lane, copy.count) == serial
