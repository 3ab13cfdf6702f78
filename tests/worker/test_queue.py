"""The worker's order of work, around a numpy engine that notes each run."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.engines.batching import SLICE_SECONDS, Pace
from agent.errors import InvalidInput, Refused
from agent.host.memory import GrowthLimit
from agent.ipc.worker_status import IDLE, MERGED, WorkerStatus
from agent.worker import queue
from agent.worker.model import Model, ModelAnswer, Suspect
from agent.worker.queue import QueueJob, RequestQueue
from model_contracts.build import FORMAT, Build, Findings
from model_contracts.config import Acceptance
from model_contracts.interface import describe
from model_contracts.tensors import Signature, Tensor, TensorSpec

ROWS = 64


class Bench:
    """The model doubles `x`, adds `bias` if there is one, and refuses negative numbers. A row takes 0.1 ms."""

    accelerated = True

    def __init__(self, patch, independent=True, baked=None, fixed_shapes=False, probed_only=False):
        self.fixed_shapes, self.runs, self.tickets, self.outcomes, self.now = fixed_shapes, [], [], {}, 0.0
        patch.setattr(queue, "perf_counter", lambda: self.now)
        signatures = (Signature("s", (TensorSpec("x", "float32"),), (TensorSpec("y"),)),)
        signatures += (Signature("biased", (*signatures[0].inputs, TensorSpec("bias", "float32")), (TensorSpec("y"),)),)
        found = Findings(rows_independent=independent, baked_batch=baked, probed_only=probed_only)
        findings = {s.name: found for s in signatures}
        self.status = WorkerStatus()
        self.build = Build(FORMAT, signatures, findings, (), (), Acceptance())
        self.model = Model(self.build, Path(), self, self.status.beat)
        self.queue = RequestQueue(self.model, self.status)

    def run(self, signature, inputs):
        self.runs.append(len(inputs["x"]))
        self.tickets.append(self.status.ticket)
        self.now += len(inputs["x"]) * 1e-4
        if (inputs["x"] < 0).any():
            raise InvalidInput("negative")
        # The last term matters only if a row is NaN.
        return {"y": 2 * inputs["x"] + inputs.get("bias", 0) + 0 * inputs["x"].max()}

    def add(self, ticket, x, bias=None, **options):
        arrays = {"x": x} | ({} if bias is None else {"bias": bias})
        tensors = {name: Tensor.from_array(np.asarray(array, np.float32)) for name, array in arrays.items()}
        task = self.model.prepare("s" if bias is None else "biased", tensors)
        job = QueueJob(ticket, task, self._done, **options)
        self.queue.add(job)
        return job

    def _done(self, job, outcome):
        assert job.ticket not in self.outcomes
        assert self.status.ticket == IDLE
        self.outcomes[job.ticket] = outcome.outputs["y"].tolist() if isinstance(outcome, ModelAnswer) else str(outcome)

    def finish(self):
        while self.queue:
            self.queue.turn()
        return self.outcomes


@pytest.fixture
def bench(monkeypatch):
    return lambda **options: Bench(monkeypatch, **options)


def test_what_has_queued_is_merged_and_a_lone_request_waits_for_nothing(bench):
    at = bench()
    at.add(1, [[1]])
    at.queue.turn()
    assert at.outcomes == {1: [[2]]}
    for ticket in range(2, 7):
        at.add(ticket, [[ticket]] * 2)
    assert at.finish() == {1: [[2]]} | {ticket: [[2 * ticket]] * 2 for ticket in range(2, 7)}
    assert (at.runs, at.tickets, at.status.merged) == ([1, 10], [1, MERGED], 5)


def test_rows_that_depend_on_each_other_are_never_merged_or_cut(bench):
    at = bench(independent=False)
    for ticket, rows in enumerate((1, 1, 500, 2), 1):
        at.add(ticket, np.ones((rows, 1)))
    at.finish()
    assert at.runs == [1, 1, 500, 2]


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ({"independent": False, "baked": 4}, [4] * 5),
        ({"probed_only": True, "baked": 4}, [4] * 5),
        ({"probed_only": True}, [1, 1, 2, 6]),
    ],
)
def test_rows_that_are_not_shown_to_be_independent_are_padded_and_cut_but_never_merged(bench, options, runs):
    at = bench(**options)
    requests = {ticket: np.arange(rows)[:, None] + ticket for ticket, rows in enumerate((1, 1, 6, 2), 1)}
    for ticket, x in requests.items():
        at.add(ticket, x)
    assert at.finish() == {ticket: (2 * x).tolist() for ticket, x in requests.items()}
    assert (sorted(at.runs), at.status.merged) == (runs, 0)
    # Nor may a bulk job merge them.
    assert describe(at.build, 1).independent == ()


def test_other_shapes_scalars_and_suspects_are_run_apart(bench):
    at = bench()
    at.add(1, [[1]])
    at.add(2, [[1, 2]])
    at.add(3, [[3]], alone=True)
    at.add(4, [[4]], bias=1)
    at.add(5, [[4]], bias=2)
    assert at.finish() == {1: [[2]], 2: [[2, 4]], 3: [[6]], 4: [[9]], 5: [[10]]}
    assert at.status.merged == 0


def test_one_bad_request_does_not_fail_its_batch(bench):
    at = bench()
    for ticket, value in enumerate((1, -1, 3), 1):
        at.add(ticket, [[value]])
    assert at.finish() == {1: [[2]], 2: "negative", 3: [[6]]}
    assert at.tickets == [MERGED, 1, 2, 3]


def test_one_requests_nan_does_not_spread_to_its_batch(bench):
    at = bench()
    for ticket, value in enumerate((1, np.nan, 3), 1):
        at.add(ticket, [[value]])
    np.testing.assert_equal(at.finish(), {1: [[2]], 2: [[np.nan]], 3: [[6]]})


def test_callers_whose_pictures_are_slow_to_decode_all_get_their_turn(bench, monkeypatch):
    at = bench()
    steps = Model._steps

    def decoding(*arguments):
        for _ in range(3):
            at.now += SLICE_SECONDS
            yield None
        return (yield from steps(*arguments))

    monkeypatch.setattr(Model, "_steps", decoding)
    monkeypatch.setattr(Model, "_as_one_run", lambda *_: None)
    for ticket in range(1, 100):
        at.add(ticket, [[1]])
        while len(at.queue) == 10:
            at.queue.turn()
    assert set(range(1, 70)) <= set(at.outcomes)


def test_large_and_small_requests_do_not_starve_each_other(bench):
    at = bench()
    for ticket in range(1, 10):
        at.add(ticket, np.ones((10 * ROWS, 1)))
    at.queue.turn()
    at.add(100, [[1]])
    at.queue.turn()
    assert list(at.outcomes) == [100]
    for ticket in range(101, 10_000):
        at.add(ticket, np.ones((ROWS, 1)))
        at.queue.turn()
        if 9 in at.outcomes:
            break
    assert 9 in at.outcomes
    assert max(at.runs) == ROWS


def test_a_request_that_fails_before_its_run_leaves_the_others_to_merge(bench):
    at = bench()
    at.add(1, [[1]], bias=[[1]])
    at.finish().clear()
    at.add(1, [[1]], bias=[[1]])
    at.add(2, [[1]], bias=[[1], [2]])
    at.add(3, [[3]], bias=[[1]])
    outcomes = at.finish()
    assert "same number of rows" in outcomes.pop(2)
    assert (outcomes, at.runs) == ({1: [[3]], 3: [[7]]}, [1, 2])


def test_a_merged_run_holds_no_more_rows_than_the_pace(bench):
    at = bench()
    at.add(1, [[1]])
    at.finish()
    for ticket in range(2, 5):
        at.add(ticket, np.ones((ROWS // 2, 1)))
    at.finish()
    assert at.runs == [1, ROWS, ROWS // 2]


def test_an_idle_turn_is_no_sign_of_life_and_no_request_is_named_between_turns(bench):
    at = bench()
    assert not at.queue.turn()
    assert at.status.beats == 0
    at.add(1, np.ones((2 * ROWS, 1)))
    assert at.queue.turn()
    assert (at.tickets, at.status.ticket, at.status.queued, at.status.beats) == ([1], IDLE, 1, 1)


def test_a_bulk_request_waits_for_the_others(bench):
    at = bench()
    at.add(1, [[1]], bulk=True)
    at.add(2, [[1]], bulk=True)
    at.queue.turn()
    at.add(3, [[1]])
    assert list(at.finish()) == [1, 3, 2]


def test_a_job_that_is_added_again_reads_its_tensors_afresh(bench):
    at = bench()
    x = np.float32([[1]])
    job = at.add(1, x)
    assert at.finish().pop(1) == [[2]]
    x[:] = 5
    at.queue.add(job)
    assert at.finish() == {1: [[10]]}
    assert job.seconds == pytest.approx(1e-4)


@pytest.mark.parametrize("rows", [1, 2 * ROWS], ids=["one run", "cut"])
@pytest.mark.parametrize(
    ("error", "value", "is_suspect"),
    [(RuntimeError(), 1, True), (RuntimeError(), np.inf, False), (Refused("No."), 1, False), (MemoryError(), 1, False)],
)
def test_the_model_is_suspected_only_if_it_fails_on_a_reasonable_input(bench, rows, error, value, is_suspect):
    def fail(*_):
        raise error

    at = bench()
    at.run = fail
    outcomes = []
    at.add(1, np.full((rows, 1), value)).done = lambda _, outcome: outcomes.append(outcome)
    at.finish()
    assert [type(outcome) for outcome in outcomes] == [Suspect if is_suspect else type(error)]


@pytest.mark.parametrize(("failures", "outcome", "tidyings"), [(1, [[2.0] * 20_000], 1), (2, "", 2)])
def test_a_request_that_runs_out_of_memory_is_tried_once_more_after_room_is_made(bench, failures, outcome, tidyings):
    at = bench()
    made_room = []
    limit = GrowthLimit(1 << 30)
    limit.make_room = lambda: made_room.append(True)
    at.queue = RequestQueue(at.model, at.status, limit)
    run = at.run

    def short_of_memory(*arguments):
        if len(made_room) < failures:
            raise MemoryError
        return run(*arguments)

    at.run = short_of_memory
    at.add(1, np.ones((1, 20_000)))
    assert (at.finish(), len(made_room)) == ({1: outcome}, tidyings)


# Wine ignores a job's limit on memory.
@pytest.mark.linux
def test_memory_is_limited_while_a_request_runs_and_not_while_its_answer_leaves(bench):
    at = bench()
    at.queue = RequestQueue(at.model, at.status, GrowthLimit(64 << 20))
    at.run = lambda *_: np.empty(1 << 30, np.uint8)
    seen = []
    at.add(1, np.ones((1, 20_000))).done = lambda _, outcome: seen.extend([outcome, np.empty(1 << 30, np.uint8).size])
    at.finish()
    assert (type(seen[0]), seen[1]) == (MemoryError, 1 << 30)


def test_a_cancelled_request_is_dropped_in_mid_run(bench):
    at = bench()
    job = at.add(1, np.ones((10 * ROWS, 1)))
    at.queue.turn()
    at.queue.cancel(job)
    assert (at.finish(), at.runs) == ({}, [ROWS])


@given(
    st.lists(st.tuples(st.integers(0, 150), st.integers(1, 2), st.booleans()), max_size=12),
    st.sampled_from([{}, {"baked": 8}, {"baked": 8, "independent": False}, {"fixed_shapes": True}]),
)
def test_every_request_gets_its_own_rows_and_the_engine_sees_few_shapes(requests, options):
    with pytest.MonkeyPatch.context() as patch:
        at, expected = Bench(patch, **options), {}
        for ticket, (rows, width, pause) in enumerate(requests, 1):
            x = np.arange(rows * width).reshape(rows, width) + 1000 * ticket
            at.add(ticket, x)
            expected[ticket] = (2 * x).tolist()
            if pause:
                at.queue.turn()
        assert at.finish() == expected
    allowed = {8} if "baked" in options else {1 << n for n in range(7)} if options else set(range(1, ROWS + 1))
    assert set(at.runs) <= allowed


@pytest.mark.parametrize(
    ("fixed", "each", "settles"),
    [(0, SLICE_SECONDS / 5, 4), (0, 0.05, 1), (0.02, 0.001, 32), (1e-5, 1e-7, 1024)],
    ids=["quick", "slow", "dear to start", "trivial"],
)
def test_the_pace_grows_while_it_pays_and_then_stays(fixed, each, settles):
    pace, seen = Pace(row_bytes=100), []
    for _ in range(200):
        pace.note(pace.rows, fixed + each * pace.rows)
        seen.append(pace.rows)
    assert set(seen[40:]) == {settles}


@pytest.mark.parametrize(("row_in_a_merged_run", "merged_of_1000"), [(0.5, 1000), (1.1, 13)])
def test_requests_are_merged_only_while_that_is_quicker(row_in_a_merged_run, merged_of_1000):
    pace = Pace(4)
    pace.one_row = 1

    def merges(seconds):
        count = 0
        for _ in range(1000):
            if pace.should_merge():
                count += 1
                pace.note_merged(4, 4 * seconds)
        return count

    assert merges(row_in_a_merged_run) == pytest.approx(merged_of_1000, abs=1)
    # As when more callers come, and make the runs longer.
    merges(0.5)
    assert merges(0.5) == 1000
