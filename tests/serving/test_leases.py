"""Who answers a lease, and when it ends."""

import asyncio
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from agent.errors import Busy, DeviceFault, NotFound, ReleaseFault
from agent.ipc.worker_status import IDLE, REVOKED
from agent.serving import leases
from tests.support.fake_workers import SIGNATURE, Starter, hold, in_event_loop, inputs, plane_of, serve, settle, until


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(leases.usage, "cores", lambda: 2)
    monkeypatch.setattr(leases.usage, "free_memory", lambda: 8 << 30)


def predict(plane, lease):
    return asyncio.create_task(plane.predict("m", inputs(), lease=lease.id))


@in_event_loop
async def test_leases_share_spare_workers_which_stop_with_the_last_and_let_the_build_go():
    kept = []

    @contextmanager
    def keep_build():
        kept.append("build")
        yield
        assert not spares.running
        kept.clear()

    live = Starter()
    spares = Starter()
    plane, slot = plane_of(serve(live, start_spare=spares, keep_build=keep_build))
    first, second = await asyncio.gather(*(plane.take_lease("m", None, None) for _ in range(2)))
    assert (first.leased.workers, len(spares.started)) == (2, 2)
    await asyncio.gather(predict(plane, first), predict(plane, second))
    assert [len(worker.received) for worker in (*live.started, *spares.started)] == [0, 1, 1]
    first.end()
    await predict(plane, second)
    assert kept == ["build"]
    second.end()
    await slot.leases.none_left()
    assert (kept, len(live.running)) == ([], 1)


@pytest.mark.parametrize(("accelerated", "free", "workers"), [(False, 8 << 30, 2), (False, 0, 1), (True, 8 << 30, 1)])
@in_event_loop
async def test_there_is_a_worker_for_each_core_as_memory_allows_or_one_on_a_gpu(
    monkeypatch, accelerated, free, workers
):
    monkeypatch.setattr(leases.usage, "free_memory", lambda: free)
    served = serve(Starter(), start_spare=Starter())
    served.pool.proof.accelerated = accelerated
    assert (await leases.Leases().take(served)).leased.workers == workers


@in_event_loop
async def test_a_lease_keeps_its_version_through_a_swap():
    old = serve(Starter(), start_spare=Starter())
    plane, slot = plane_of(old)
    lease = await plane.take_lease("m", None, None)
    slot.set(serve(Starter(), 2))
    await old.drain(10)
    assert (await predict(plane, lease)).version == 1
    assert plane.open_lane("m", lease.id, 1)[0].version == 1
    assert (await plane.predict("m", inputs())).version == 2


@in_event_loop
async def test_without_spare_workers_the_live_one_answers_behind_other_callers_and_outlasts_the_lease():
    live = Starter()
    plane, slot = plane_of(serve(live))
    lease = await plane.take_lease("m", None, None)
    await predict(plane, lease)
    assert live.started[0].received[0].request.bulk
    assert plane.open_lane("m", lease.id, 1) is None
    lease.end()
    await slot.leases.none_left()
    assert (await plane.predict("m", inputs())).version == 1


@in_event_loop
async def test_a_rejection_ends_a_lease_at_once():
    spares = Starter(hold)
    plane, slot = plane_of(serve(Starter(), start_spare=spares))
    lease = await plane.take_lease("m", None, None)
    call = predict(plane, lease)
    await settle()
    slot.leases.end("Another was rejected.", version=2)
    slot.leases.end("It was rejected.", version=1)
    assert {worker.status.access for worker in spares.started} == {REVOKED}
    with pytest.raises(NotFound, match="It was rejected"):
        await call


@in_event_loop
async def test_a_lease_that_is_ended_while_its_workers_start_is_taken_on_the_next_version():
    spares = Starter()
    spares.allowed.clear()
    plane, slot = plane_of(serve(Starter(), 2, start_spare=spares))
    taking = asyncio.create_task(plane.take_lease("m", None, None))
    await until(lambda: spares.tries)
    slot.leases.end("It was rejected.", version=2)
    slot.set(serve(Starter(), 1))
    assert (await taking).leased.version == 1
    assert (len(slot.leases), spares.started) == (1, [])


@in_event_loop
async def test_a_lease_makes_do_with_fewer_workers_but_not_with_none():
    spares = Starter(errors=[ReleaseFault("Damaged.")] * 3)
    plane, slot = plane_of(serve(Starter(), start_spare=spares))
    with pytest.raises(DeviceFault, match=r"No worker could be started for the job\. Damaged"):
        await plane.take_lease("m", None, None)
    await slot.leases.none_left()
    assert (await plane.take_lease("m", None, None)).leased.workers == 1


@in_event_loop
async def test_a_lease_whose_workers_cannot_be_replaced_ends_and_can_be_taken_again():
    spares = Starter()
    plane, _ = plane_of(serve(Starter(), start_spare=spares))
    lease = await plane.take_lease("m", None, None)
    spares.errors = [ReleaseFault("Damaged.")] * 2
    for worker in spares.running:
        worker.die()
    with pytest.raises(NotFound, match="have stopped"):
        await predict(plane, lease)
    assert (await predict(plane, await plane.take_lease("m", None, None))).version == 1


@in_event_loop
async def test_leases_are_limited_in_number(monkeypatch):
    monkeypatch.setattr(leases, "MAX_LEASES", 1)
    plane, _ = plane_of(serve(Starter()))
    await plane.take_lease("m", None, None)
    with pytest.raises(Busy):
        await plane.take_lease("m", None, None)


@pytest.mark.parametrize("use", ["many calls on a lane", "one long call on a lane", "one long call"])
@in_event_loop
async def test_a_lease_lasts_while_it_is_used_and_no_longer(monkeypatch, use):
    clock = SimpleNamespace(now=1.0, readings=0)

    def monotonic():
        clock.readings += 1
        return clock.now

    monkeypatch.setattr(leases, "time", SimpleNamespace(monotonic=monotonic))
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 0.02)
    spares = Starter(hold)
    held = leases.Leases()
    lease = await held.take(serve(Starter(), start_spare=spares))
    worker = spares.started[0]
    if use == "one long call":
        call = asyncio.create_task(lease.leased.predict(SIGNATURE, inputs(), time.monotonic() + 60, None))
        await until(lambda: worker.pending)
    worker.status.ticket = 7 if use == "one long call on a lane" else IDLE
    for _ in range(3):
        worker.status.beats += use == "many calls on a lane"
        clock.now += 1
        clock.readings = 0
        await until(lambda: clock.readings)
        assert len(held) == 1
    worker.status.ticket = IDLE
    if use == "one long call":
        worker.answer(worker.oldest)
        await call
    while len(held):
        clock.now += 1
        clock.readings = 0
        await until(lambda: clock.readings)
    await held.none_left()
    with pytest.raises(NotFound, match="unused"):
        held.find(lease.id)
