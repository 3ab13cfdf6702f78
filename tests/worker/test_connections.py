"""The worker's loop on real sockets, in a thread, around a numpy engine."""

import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

from agent.host import transport
from agent.ipc import frames, lane
from agent.ipc.frames import Decoder, Reply, Request
from agent.ipc.lane import LaneEnd, LaneGrant, grant_lane, split_observed
from agent.ipc.worker_status import CLOSING, REVOKED, WorkerStatus
from agent.worker.connections import WorkerLoop
from agent.worker.model import Model
from model_contracts.build import FORMAT, Build, Findings
from model_contracts.config import Acceptance
from model_contracts.tensors import Signature, Tensor, TensorSpec

PATIENCE = 60
LANE_TICKET = 7


class Worker:
    """The model gives the square roots of `x`, and leaves out zeros. The test plays supervisor and client."""

    def __init__(self, stack, repeatable=True, inputs="x"):
        self.stack = stack
        self.status = WorkerStatus()
        self.during_run = lambda: None
        self.inputs = []
        self.tickets = []
        signature = Signature("s", tuple(TensorSpec(name, "float32") for name in inputs), (TensorSpec("y"),))
        findings = {"s": Findings(repeatable=repeatable, rows_independent=False)}
        model = Model(Build(FORMAT, (signature,), findings, (), (), Acceptance()), Path(), self, self.status.beat)
        pairs = [transport.stream_pair(), transport.stream_pair(), transport.message_pair()]
        ours, theirs = ([stack.enter_context(end) for end in ends] for ends in zip(*pairs, strict=True))
        self.narrow, self.wide, self.grants = ours
        for end in ours:
            end.settimeout(PATIENCE)
        self.loop = WorkerLoop(model, self.status, *theirs)
        thread = threading.Thread(target=self._serve, daemon=True)
        thread.start()
        stack.callback(thread.join, PATIENCE)
        stack.callback(self.narrow.close)

    def _serve(self):
        with suppress(ConnectionError):
            self.loop.run()
        for each in list(self.loop.lanes.values()):
            each.close()
        self.loop.poller.close()

    def run(self, signature, inputs):
        x = inputs["x"]
        self.inputs.append(x)
        self.latest = inputs
        self.tickets.append(self.status.ticket)
        self.during_run()
        with np.errstate(invalid="ignore"):
            return {"y": np.sqrt(x[x != 0])}

    def grant(self):
        return grant_lane(self.grants, LaneGrant(LANE_TICKET, 1 << 20)).detach()

    def open_lane(self):
        end = LaneEnd(self.grant(), Reply, frames.MAX_BODY)
        self.stack.callback(end.close)
        return end

    def tell(self, op, ticket, *x):
        frames.send(self.narrow, Request(op, signature="s", ticket=ticket), tensors_of(x) if x else None)


def tensors_of(x):
    return {"x": Tensor.from_array(np.float32(x))}


def read(stream):
    return Decoder(Reply).read(stream.recv)


def ask(end, x):
    """The answer, its error's code, or "closed"."""
    try:
        end.send(Request("predict"), tensors_of(x))
        assert end.socket.wait(PATIENCE)
        reply, outputs = end.receive()
    except ConnectionError:
        return "closed"
    return reply.error.code if reply.error else outputs["y"].to_array().tolist()


@pytest.fixture
def worker():
    with ExitStack() as stack:
        yield Worker(stack)


def test_lanes_and_the_supervisor_are_answered_alike_under_their_own_tickets(worker):
    assert ask(worker.open_lane(), [4]) == [2]
    worker.tell("predict", 9, 16)
    reply, outputs = read(worker.narrow)
    assert (reply.ticket, outputs["y"].to_array().tolist()) == (9, [4])
    assert worker.tickets == [LANE_TICKET, 9]


@pytest.mark.parametrize("count", [1, 20_000], ids=["in the message", "in shared memory"])
def test_a_repeated_request_is_prepared_once_and_answered_from_its_own_values(worker, count):
    end = worker.open_lane()
    for root in (1, 2, 3):
        assert ask(end, [root**2] * count) == [root] * count
    assert worker.inputs[0] is worker.inputs[2]
    assert worker.status.counted_since(WorkerStatus()).codes == {"ok": 3}


def test_a_repeated_request_may_get_another_kind_of_answer_and_is_run_only_once(worker):
    end = worker.open_lane()
    assert [ask(end, x) for x in ([4, 9], [4, 9], [0, 9], [0, 0], [1, 4])] == [[2, 3], [2, 3], [3], [], [1, 2]]
    assert np.isnan(ask(end, [-1, 4])[0])
    assert ask(end, [4, 9]) == [2, 3]
    assert (len(worker.inputs), worker.status.failures) == (7, 1)


def test_a_refused_request_leaves_nothing_behind_for_the_next(worker):
    end = worker.open_lane()
    assert ask(end, [4]) == [2]
    for _ in range(2):
        end.send(Request("predict"), {"x": Tensor.from_array(np.int32([4]))})
        assert end.socket.wait(PATIENCE)
        assert end.receive().header.error.code == "invalid_input"
    assert ask(end, np.ones(1 << 19)) == "too_large"
    assert ask(end, [9]) == [3]


def test_a_region_that_serves_one_message_is_not_kept(worker, monkeypatch):
    monkeypatch.setattr(lane, "MAX_KEPT_REGION", 1 << 16)
    end = worker.open_lane()
    for root in (2, 3):
        assert ask(end, [root**2] * 20_000) == [root] * 20_000
    assert [each._job for each in worker.loop.lanes.values()] == [None]


def test_a_model_that_may_keep_its_input_is_given_a_copy():
    with ExitStack() as stack:
        worker = Worker(stack, repeatable=False)
        end = worker.open_lane()
        assert [ask(end, [4]), ask(end, [9])] == [[2], [3]]
        assert [x.tolist() for x in worker.inputs] == [[4], [9]]


def test_on_probation_a_suspect_answer_never_leaves_on_a_lane(worker):
    worker.status.on_probation = True
    end = worker.open_lane()
    assert [ask(end, [4]), ask(end, [9]), ask(end, [-1])] == [[2], [3], "closed"]


def test_a_version_that_is_revoked_in_mid_run_gives_no_answer(worker):
    end = worker.open_lane()
    assert ask(end, [4]) == [2]
    worker.during_run = lambda: setattr(worker.status, "access", REVOKED)
    assert ask(end, [4]) == "closed"


def test_a_closing_version_finishes_what_it_has_taken_and_takes_no_more(worker):
    worker.during_run = lambda: setattr(worker.status, "access", CLOSING)
    end = worker.open_lane()
    assert [ask(end, [4]), ask(end, [4])] == [[2], "closed"]
    assert len(worker.inputs) == 1


def test_a_sampled_request_is_copied_to_the_supervisor(worker):
    end = worker.open_lane()
    assert ask(end, [4]) == [2]
    worker.status.sample_share = 1
    assert ask(end, [9]) == [3]
    header, tensors = read(worker.wide)
    inputs, outputs = split_observed(tensors)
    assert (header.observed, header.sampled) == ("s", True)
    assert (inputs["x"].to_array().tolist(), outputs["y"].to_array().tolist()) == ([9], [3])


def test_a_drain_closes_the_lanes_before_it_is_answered(worker):
    end = worker.open_lane()
    assert ask(end, [4]) == [2]
    worker.tell("drain", 3)
    assert read(worker.narrow).header.ticket == 3
    assert (worker.status.lanes_closed, ask(end, [4])) == (1, "closed")


def test_a_request_that_is_cancelled_in_the_queue_is_answered_but_not_run(worker):
    predict = frames.encode(Request("predict", signature="s", ticket=1), tensors_of([4]))
    worker.narrow.sendall(b"".join([*predict, *frames.encode(Request("cancel", ticket=1))]))
    assert read(worker.narrow).header.error.code == "deadline_exceeded"
    worker.tell("cancel", 1)
    worker.tell("ping", 2)
    assert (read(worker.narrow).header.ticket, worker.inputs) == (2, [])


def test_lanes_go_on_while_the_supervisor_does_not_read(worker):
    frames.send(worker.wide, Request("predict", signature="s", ticket=1), tensors_of(np.ones(1 << 20)))
    transport.wait_for_data(worker.wide)
    assert ask(worker.open_lane(), [4]) == [2]
    assert read(worker.wide).tensors["y"].shape == (1 << 20,)
