"""Buffers from the client, on a client's real lane to the worker's loop."""

import weakref
from contextlib import ExitStack

import numpy as np
import pytest

from agent.client import Client, InvalidInput
from agent.client._connections import ConnectionPool
from agent.client._lanes import Lane, _Grant
from agent.client._predictions import PredictCall
from agent.ipc.frames import Request
from agent.ipc.lane import MAX_BUFFERS
from tests.worker.test_connections import LANE_TICKET, PATIENCE, Worker, ask, tensors_of

COUNT = 20_000
new_buffer = Client("unused").buffer


class Caller:
    def __init__(self, stack, inputs="x", buffers=MAX_BUFFERS):
        self.worker = Worker(stack, inputs=inputs)
        self._lane = Lane(self.worker.grant(), 1, _Grant(LANE_TICKET, 1 << 20, buffers=buffers))
        stack.callback(self._lane.close)

    def send(self, inputs):
        """The model's inputs, once its answer is seen to be right."""
        assert self._lane.send(PredictCall(ConnectionPool("unused", 1), ("m", None), inputs, None, None, None))
        assert self._lane.end.socket.wait(PATIENCE)
        arrays = inputs if isinstance(inputs, dict) else {"x": inputs}
        assert np.array_equal(self._lane.receive()["y"], np.sqrt(arrays["x"]).ravel())
        seen = self.worker.latest
        assert all(np.array_equal(seen[name], array) for name, array in arrays.items())
        return seen


def is_shared(ours, theirs):
    ours.flat[0] += 1
    return ours.flat[0] == theirs.flat[0]


def filled(value, shape=COUNT):
    array = new_buffer(shape, "float32")
    array[...] = value
    return array


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_a_buffer_is_an_ordinary_array_of_zeros():
    array = new_buffer((2, 3), np.uint8)
    assert (type(array), array.dtype, array.tolist(), array.flags.writeable) == (np.ndarray, "u1", [[0] * 3] * 2, True)
    assert [new_buffer(shape, "f").shape for shape in (5, (), [0, 2])] == [(5,), (), (0, 2)]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((-1, 2), "f"), ("wide", "f"), (1.5, "f"), (2, object), (2, "S4"), (2, ">f4"), (2, "pixels"), ((1 << 33,), "u1")],
)
def test_a_buffer_that_could_not_be_sent_is_refused(shape, dtype):
    with pytest.raises(InvalidInput, match="A buffer"):
        new_buffer(shape, dtype)


@pytest.mark.linux
def test_the_model_reads_the_callers_own_memory_and_that_of_any_view(stack):
    caller = Caller(stack)
    ring = filled([[1], [4], [9]], (3, COUNT))
    foreign = np.frombuffer(memoryview(ring[2]), "f")
    for array in (ring, ring, ring[1], ring[2], ring[1:], ring[1], ring.reshape(-1)[3:], foreign):
        assert is_shared(array, caller.send(array)["x"])
    for array in (ring[::2], ring.T, ring[0, :10], ring.copy()):
        assert not is_shared(array, caller.send(array)["x"])


@pytest.mark.linux
def test_inputs_in_buffers_in_the_region_and_in_the_message_go_together(stack):
    caller = Caller(stack, inputs="xab")
    x, a = filled(4), filled(5)
    for b in (np.float32([6]), np.full(COUNT, 7, "f"), [8.0], filled(9)):
        for _ in range(2):
            seen = caller.send({"b": b, "x": x, "a": a})
            assert (is_shared(x, seen["x"]), is_shared(a, seen["a"])) == (True, True)
            b[0] += 1


@pytest.mark.linux
def test_more_buffers_than_a_lane_has_room_for_take_turns(stack):
    caller = Caller(stack, inputs="xab", buffers=2)
    buffers = [filled(value) for value in range(1, 6)]
    for picks in np.random.default_rng(0).integers(0, len(buffers), (40, 3)):
        inputs = {name: buffers[pick] for name, pick in zip("xab", picks, strict=True)}
        assert is_shared(inputs["x"], caller.send(inputs)["x"])


def test_a_daemon_that_takes_no_buffers_gets_a_copy(stack):
    array = filled(4)
    assert not is_shared(array, Caller(stack, buffers=0).send(array)["x"])


@pytest.mark.linux
def test_a_freed_buffer_is_let_go_and_its_address_may_be_used_again(stack):
    caller = Caller(stack)
    for value in range(1, 4):
        caller.send(filled(value))
    last = filled(4)
    mapping = weakref.ref(caller.send(last)["x"].base.base.obj)
    caller.send(np.float32([1]))
    caller.worker.inputs.clear()
    assert mapping() is not None
    del last
    caller.send(np.float32([1]))
    assert mapping() is None


def test_nonsense_about_buffers_is_refused_and_the_lane_goes_on(stack):
    end = Worker(stack).open_lane()
    for number in (None, -1, MAX_BUFFERS):
        end.share(number, None)
        assert end.socket.wait(PATIENCE)
        assert end.receive().header.error.code == "protocol_error"
    end.send(Request("predict"), tensors_of([4]), places={"x": (0, 0)})
    assert end.socket.wait(PATIENCE)
    assert end.receive().header.error.code == "protocol_error"
    assert ask(end, [4]) == [2]
