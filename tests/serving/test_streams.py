"""Whose state a step gets, when it moves on, and how a caller learns that it is gone."""

import asyncio
from types import SimpleNamespace

import pytest

from agent.errors import Busy, DeadlineExceeded, InvalidInput, ModelFailure, NotFound, StateLost
from agent.frontends.gateway import sequence_step
from agent.ipc.frames import Frame, Reply
from agent.pool.pool import WorkerPool
from agent.serving import streams
from agent.serving.observers import RUN_OF_STEPS
from agent.serving.streams import Streams, StreamStep
from agent.serving.version import ServedVersion
from model_contracts.build import FORMAT, Build
from model_contracts.config import Acceptance
from model_contracts.state import PREFIX
from model_contracts.tensors import Signature, State, Tensor
from tests.support.fake_workers import SIGNATURE, Starter, crash, failing, hold, in_event_loop, inputs, plane_of, until

SUMS = Signature("serve", SIGNATURE.inputs, SIGNATURE.outputs, state=(State("sum", "next"),))


def add(worker, job):
    """Answers with the sum of all that the stream has sent."""
    before = job.tensors.get(PREFIX + "sum")
    total = Tensor("uint8", (1,), bytes([job.value + (before.data[0] if before else 0)]))
    del worker.pending[job.ticket]
    job.done(Frame(Reply(), {"y": total, PREFIX + "sum": total}))


def version(number=1, starter=None, **options):
    starter = starter or Starter(add)
    pool = WorkerPool(starter, first=starter.make())
    return ServedVersion("m", number, Build(FORMAT, (SUMS,), {}, (), (), Acceptance()), pool, **options)


def swap(slot, new):
    """As `LiveVersion.switch` does it. Returns the event that lets the old version stop."""
    unneeded = slot.streams.keep(slot.live)
    slot.set(new)
    return unneeded


async def step(plane, value, key="a", timeout=None, **place):
    answer = await plane.predict("m", inputs(value), step=StreamStep(key, **place), timeout=timeout)
    assert list(answer.outputs) == ["y"]
    return answer.version, answer.outputs["y"].data[0]


@in_event_loop
async def test_each_stream_has_its_own_state_and_its_steps_run_in_order():
    plane, slot = plane_of(version())
    calls = [step(plane, 1, key, start=index == 0) for index in range(3) for key in "ab"]
    assert [total for _, total in await asyncio.gather(*calls)] == [1, 1, 2, 2, 3, 3]
    assert await step(plane, 5, start=True) == (1, 5)
    assert await step(plane, 1, "b", end=True) == (1, 4)
    assert len(slot.streams) == 1
    with pytest.raises(StateLost, match="no such stream"):
        await step(plane, 1, "b")
    with pytest.raises(InvalidInput, match="only in a stream"):
        await plane.predict("m", inputs())
    assert slot.counts.codes == {"ok": 8, "state_lost": 1, "invalid_input": 1}


@in_event_loop
async def test_a_crash_loses_no_state_and_applies_no_step_twice():
    starter = Starter(add)
    plane, _ = plane_of(version(starter=starter))
    await step(plane, 1, start=True)
    starter.started[0].behave = crash
    assert [await step(plane, 2), await step(plane, 4)] == [(1, 3), (1, 7)]
    assert len(starter.started) == 2


@pytest.mark.parametrize(("behave", "error"), [(hold, DeadlineExceeded), (failing(ModelFailure("No.")), ModelFailure)])
@in_event_loop
async def test_a_step_that_fails_leaves_the_state_and_the_stream(behave, error):
    served = version()
    plane, _ = plane_of(served)
    await step(plane, 1, start=True)
    served.pool.worker.behave = behave
    with pytest.raises(error):
        await step(plane, 100, end=True, timeout=0.01 if behave is hold else None)
    served.pool.worker.behave = add
    assert await step(plane, 2) == (1, 3)


@in_event_loop
async def test_a_step_whose_answer_its_caller_never_saw_is_taken_back():
    plane, _ = plane_of(version())
    await step(plane, 1, start=True, number=1)
    await step(plane, 100, number=2, after=1)
    # Sent again on a new connection.
    assert await step(plane, 100, number=2, after=1) == (1, 101)
    assert await step(plane, 2, number=4, after=1) == (1, 3)
    with pytest.raises(InvalidInput, match="came after"):
        await step(plane, 50, number=3, after=1)
    with pytest.raises(InvalidInput, match="cannot follow"):
        await step(plane, 50, number=5, after=2)
    assert await step(plane, 4, number=6, after=4) == (1, 7)


@in_event_loop
async def test_a_stream_keeps_its_version_until_it_starts_again():
    plane, slot = plane_of(version())
    await step(plane, 1, start=True)
    unneeded = swap(slot, version(2))
    assert [await step(plane, 2), await step(plane, 2, "b", start=True)] == [(1, 3), (2, 2)]
    assert not unneeded.is_set()
    with pytest.raises(NotFound, match="is on version 1"):
        await plane.predict("m", inputs(), version=2, step=StreamStep("a"))
    assert await step(plane, 2, start=True) == (2, 2)
    assert unneeded.is_set()


@in_event_loop
async def test_endless_streams_hold_only_a_few_old_versions():
    plane, slot = plane_of(version())
    for number in range(1, 7):
        await step(plane, 1, number, start=True)
        swap(slot, version(number + 1))
    assert [old.version for old in slot.streams.old_versions] == [4, 5, 6]
    assert await step(plane, 1, 4) == (4, 2)
    with pytest.raises(StateLost, match="version 3 is too old"):
        await step(plane, 1, 3)


@in_event_loop
async def test_when_its_release_is_live_again_a_stream_moves_over_with_its_state():
    plane, slot = plane_of(version())
    await step(plane, 1, start=True)
    unneeded = swap(slot, version(2))
    swap(slot, version(1))
    assert unneeded.is_set()
    assert await step(plane, 2) == (1, 3)


@pytest.mark.parametrize("next_version", [1, 2])
@in_event_loop
async def test_with_room_for_one_worker_an_update_waits_only_so_long(monkeypatch, next_version):
    monkeypatch.setattr(streams, "STOP_FIRST_SECONDS", 0.01)
    plane, slot = plane_of(version())
    await step(plane, 1, start=True)
    await slot.streams.make_room()
    slot.set(None)
    # As when the new version fails its proof. Nothing answers, so there is nothing to wait for.
    monkeypatch.setattr(streams, "STOP_FIRST_SECONDS", 3600)
    await slot.streams.make_room()
    waiting = asyncio.create_task(step(plane, 2))
    await asyncio.sleep(0)
    slot.set(version(next_version))
    if next_version == 1:
        assert await waiting == (1, 3)
    else:
        with pytest.raises(StateLost, match="version 2 has taken its place"):
            await waiting


@in_event_loop
async def test_a_rejected_version_gives_no_more_answers_and_every_step_says_so():
    old = version()
    plane, slot = plane_of(old)
    await step(plane, 1, start=True)
    unneeded = swap(slot, version(2))
    worker = old.pool.worker
    worker.behave = hold
    under_way = asyncio.create_task(step(plane, 1))
    await until(lambda: worker.pending)
    slot.streams.drop("version 1 was rejected", 1)
    add(worker, worker.oldest)
    for call in (under_way, step(plane, 1)):
        with pytest.raises(StateLost, match=r"version 1 was rejected.*starts again"):
            await call
    assert (unneeded.is_set(), slot.streams.losses) == (True, 1)
    assert await step(plane, 1, start=True) == (2, 1)


@in_event_loop
async def test_streams_are_limited_in_number_and_bytes(monkeypatch):
    plane, slot = plane_of(version())
    slot.streams = Streams(SimpleNamespace(max_streams=2, stream_timeout=600))
    monkeypatch.setattr(streams, "MAX_STATE_BYTES", 1)
    await step(plane, 1, start=True)
    with pytest.raises(Busy, match="states"):
        await step(plane, 1, "b", start=True)
    with pytest.raises(Busy, match="max_streams"):
        await step(plane, 1, "c", start=True)
    assert await step(plane, 2, start=True, end=True) == (1, 2)
    assert await step(plane, 1, "b") == (1, 1)


@in_event_loop
async def test_a_stream_expires_when_idle_but_not_while_it_waits_for_an_answer():
    served = version()
    plane, slot = plane_of(served)
    slot.streams = Streams(SimpleNamespace(max_streams=2, stream_timeout=0.02))
    worker = served.pool.worker
    worker.behave = hold
    slow = asyncio.create_task(step(plane, 1, start=True))
    await until(lambda: worker.pending)
    slot.streams.open("idle", served)
    await until(lambda: len(slot.streams) == 1)
    add(worker, worker.oldest)
    assert await slow == (1, 1)
    with pytest.raises(StateLost, match="stream_timeout"):
        await step(plane, 1, "idle")


@in_event_loop
async def test_observers_see_runs_of_steps_and_no_state():
    served = version()
    plane, _ = plane_of(served)
    seen = []
    served.subscribe(SimpleNamespace(share=0.5, observe=seen.append))
    for index in range(40 * RUN_OF_STEPS):
        await step(plane, 0, start=index == 0)
    await asyncio.sleep(0)
    assert 0 < len(seen) < 40 * RUN_OF_STEPS and len(seen) % RUN_OF_STEPS == 0
    assert {(*each.inputs, *each.outputs) for each in seen} == {("x", "y")}


@pytest.mark.parametrize(
    "given", [*((each, None, None) for each in (-1, 1.5, True, "x" * 129, [1])), (1, "yes", None), (1, False, 1)]
)
def test_bad_sequence_parameters_are_refused(given):
    with pytest.raises(InvalidInput, match="sequence_"):
        sequence_step(*given)
