"""The C client against a daemon and a worker that say what each test likes, however wrong."""

import json
import os
import random
import socket
import struct
from contextlib import suppress

import msgspec
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from agent.host.transport import create_region
from agent.ipc.frames import Decoder, Request
from model_contracts.predictions import Issuer, ScoredOutput
from model_contracts.tensors import ITEM_SIZES, Tensor
from tests.c_client.driver import Driver, Failure
from tests.support.processes import PATIENCE

pytestmark = pytest.mark.linux

X = np.float32([[1, 2]])
BODY = X.tobytes()
Y = {"name": "y", "dtype": "float32", "shape": [1, 2], "size": 8}


def frame(header, body=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return b"FMW\1" + struct.pack("<IQ", len(text), len(body)) + text + body


def answer(body=BODY, **changes):
    return frame({"version": 1, "id": "the daemon's", "tensors": [Y | changes]}, body)


class Daemon:
    """It runs in the test's own thread, since the client has a process of its own."""

    def __init__(self, path):
        self.path = path
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        self._listener.settimeout(PATIENCE)
        self.connection = None

    def take(self):
        """The next request, on the connection that the client has or a new one."""
        while True:
            if self.connection is None:
                self.connection, _ = self._listener.accept()
                self.connection.settimeout(PATIENCE)
            with suppress(ConnectionResetError):
                if request := Decoder(Request).read(self.connection.recv):
                    return request.header
            self.hang_up()

    def take_past_lanes(self):
        while (request := self.take()).op == "lane":
            self.connection.sendall(frame({}))
        return request

    def reply(self, data):
        request = self.take_past_lanes()
        self.connection.sendall(data)
        return request

    def grant(self, issuer=None, serial=0):
        """Returns the worker's end, on which the request has come."""
        assert self.take().op == "lane"
        issuer = msgspec.to_builtins(issuer or Issuer("m", 1, 0, 0, {}))
        grant = {"lane": 7, "max_request": 1 << 20, "issuer": issuer, "serial": serial}
        workers, clients = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with clients:
            socket.send_fds(self.connection, [frame({"version": 1, "result": grant})], [clients.fileno()])
        assert workers.recv(1 << 16)
        return workers

    def hang_up(self):
        if self.connection:
            self.connection.close()
        self.connection = None

    def close(self):
        self.hang_up()
        self._listener.close()


@pytest.fixture
def daemon(tmp_path_factory):
    made = Daemon(tmp_path_factory.mktemp("c") / "sock")
    yield made
    made.close()


@pytest.fixture
def c(daemon):
    with Driver(daemon.path) as driver:
        yield driver


def descriptors(c):
    return len(os.listdir(f"/proc/{c.process.pid}/fd"))  # noqa: PTH208


def test_a_daemon_may_die_at_any_byte_of_its_answer(c, daemon):
    whole = answer()
    for size in range(len(whole)):
        c.begin_predict("m", X)
        daemon.reply(whole[:size])
        daemon.hang_up()
        daemon.reply(whole)
        np.testing.assert_array_equal(c.receive().answer().outputs["y"], X)
    assert descriptors(c) == 4


def test_a_daemon_that_stays_away_is_given_up_on(c, daemon):
    c.begin_predict("m", np.zeros(1 << 20, np.float32), timeout=1)
    daemon.take()
    # The client is left writing to a closed socket, which must raise no SIGPIPE.
    daemon.connection.sendall(frame({}))
    daemon.close()
    with pytest.raises(Failure, match=r"unavailable|deadline_exceeded"):
        c.receive()


def test_a_frame_that_never_ends_takes_neither_memory_nor_more_than_the_timeout(c, daemon):
    c.call("interrupt")
    c.begin_predict("m", X, timeout=1)
    daemon.reply(b"FMW\1" + struct.pack("<IQ", 2, 1 << 32) + b"{}")
    with pytest.raises(Failure, match="deadline_exceeded"):
        c.receive()


MALFORMED = [
    b"HTTP/1.1 400 Bad Request\r\n\r\n",
    b"FMW\2" + answer()[4:],
    b"FMW\1" + struct.pack("<IQ", 2**32 - 1, 0),
    b"FMW\1" + struct.pack("<IQ", 2, 2**64 - 18) + b"{}",
    answer() + b"more",
    *map(frame, [b"", b"[]", b"{", b'{"a"', b'{"a":"\\', b'{"a":1,}', b'{"a":' + b"[" * 20_000, b"{}{}", b"{}"]),
    frame({"version": 1, "tensors": [1, None]}),
    frame({"version": 1, "tensors": {"y": Y}}, X.tobytes()),
    answer(b"short"),
    answer(b"far too long"),
    answer(dtype="complex64"),
    answer(size=-8),
    answer(size=2**64 + 8),
    answer(shape=[1, 3]),
    answer(shape=[-1, -2]),
    answer(shape=[2**63 - 1, 2**63 - 1, 2]),
    answer(shape=[2] + [1] * 32),
    answer(b"", offset=0),
    answer(b"\xff" * 8, dtype="string", shape=[1]),
    answer(bytes(8), dtype="string", shape=[1]),
    answer(b"\2\0\0\0abcd", dtype="string", shape=[2]),
    answer(bytes(8), dtype="string", shape=[2**31]),
]


def test_a_malformed_reply_is_refused_and_the_next_call_is_answered(c, daemon):
    for bad in MALFORMED:
        c.begin_predict("m", X)
        daemon.reply(bad)
        with pytest.raises(Failure, match="protocol_error"):
            c.receive()
        c.begin_predict("m", X)
        daemon.reply(answer())
        assert c.receive().answer().id == "the daemon's"


def test_whatever_goes_wrong_on_a_lane_the_daemon_is_asked_and_told_which(c, daemon):
    sealed, _ = create_region(64)
    unsealed = os.memfd_create("unsealed")
    os.ftruncate(unsealed, 64)
    wrong = [(bad, []) for bad in [*MALFORMED, b"", answer() + bytes(100_000)]]
    wrong += [(frame({"error": {"code": "protocol_error", "message": "No descriptor is left."}}), [])]
    wrong += [(answer(b"", offset=offset), [sealed]) for offset in (57, -1, 2**64 - 4, 2**64)]
    wrong += [(answer(b"", offset=0), passed) for passed in ([unsealed], [unsealed] * 2, [sealed] * 5)]
    for message, passed in wrong:
        c.begin_predict("m", X)
        with daemon.grant() as worker:
            socket.send_fds(worker, [message], passed)
        assert daemon.reply(answer()).lane == 7
        assert c.receive().answer().id == "the daemon's"
    assert descriptors(c) == 4
    os.close(sealed)
    os.close(unsealed)


def test_it_takes_any_spelling_of_json_and_skips_what_it_does_not_know(c, daemon):
    name = 'é "猫" 🐈\n\\/'
    header = {"new": [{"tensors": [], "x": [-1.5e-3, True, "]}"]}], "error": None, "version": 3}
    header["tensors"] = [{"offset": None, "more": {}} | Y | {"name": name}]
    c.begin_predict("m", X)
    daemon.reply(frame(json.dumps(header, indent=2).replace('"size"', '"\\u0073ize"').encode(), X.tobytes()))
    assert list(c.receive().answer().outputs) == [name]
    c.begin_predict(name, X)
    assert daemon.reply(frame({"error": {"code": "of_the_future", "message": "100%s " + name}})).model == name
    with pytest.raises(Failure) as raised:
        c.receive()
    assert str(raised.value) == f"failed: 100%s {name}"


def test_damaged_headers_do_no_harm(c, daemon):
    spec = {"name": "y", "dtype": "uint8", "shape": [-1, 2], "image": {}}
    signatures = [{"name": name, "inputs": [spec], "outputs": [spec], "state": [{}]} for name in "ab"]
    labels = {"y": ["🐈", "b"]}
    described = {"version": 1, "stream": "s", "signatures": signatures, "labels": labels, "other_labels": {"b": labels}}
    texts = Y | {"dtype": "string", "shape": [1]}
    cases = [
        (lambda: c.begin_predict("m", X), {"version": 1, "id": "a", "tensors": [Y, texts]}, bytes(8) + b"\4\0\0\0abcd"),
        (lambda: c.send("describe", "m"), {"result": described}, b""),
        (lambda: c.send("stream", "m"), {"result": described}, b""),
        (lambda: c.send("label", "id", "cat"), {"result": [{"status": "recorded", "rows": 1, "error": 1.5e-7}]}, b""),
    ]
    pieces = [*(bytes([byte]) for byte in b'{}[]",:\\-09e. \0\xff'), b"", b"null", b"\\ud83d", b"9" * 20, b"[]", b"{}"]
    chance = random.Random(0)
    outcomes = set()
    # Otherwise a stream's connection would be taken for the client's own.
    held = []
    for _ in range(3000):
        begin, header, body = chance.choice(cases)
        text = bytearray(json.dumps(header).encode())
        for _ in range(chance.randint(1, 2)):
            at = chance.randrange(len(text))
            text[at : at + chance.choice([0, 1, 1, 3])] = chance.choice(pieces)
        begin()
        if daemon.reply(frame(bytes(text), body)).op == "stream":
            held = [*held[-1:], daemon.connection]
            daemon.connection = None
        try:
            c.receive()
            outcomes.add("ok")
        except Failure as failure:
            outcomes.add(failure.status)
    assert outcomes == {"ok", "protocol_error"}


@st.composite
def outputs(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 1, 1, 2, 5, 17, 300]), max_size=3).filter(lambda s: np.prod(s) < 6000))
    dtype = draw(st.sampled_from([*ITEM_SIZES, "string", "shares"]))
    if dtype == "string":
        return draw(arrays.arrays(object, shape, elements=st.binary(max_size=3), fill=st.just(b"a")))
    if dtype == "shares":
        weights = np.random.default_rng(draw(st.integers(0, 9))).random([*shape[:1], 7], np.float32)
        return weights / weights.sum(-1, keepdims=True)
    # A double, as which C compares them, cannot tell the largest integers apart.
    bounds = {"min_value": 0, "max_value": 2**53} if dtype.endswith("int64") else None
    return draw(arrays.arrays(dtype, shape, elements=bounds))


_CHECKS = st.integers(0, 2**32 - 1)
_READINGS = st.sampled_from(["scores", "logits", "classes", "ranking", "numbers", "numbers"])
_SCORED = st.builds(ScoredOutput, st.just("y"), _READINGS, st.booleans(), st.sampled_from([0, 10, 1000]), _CHECKS)


@settings(max_examples=400, suppress_health_check=list(HealthCheck))
@given(array=outputs(), scored=_SCORED, device=_CHECKS, serial=st.integers(0, 2**64 - 1), is_scored=st.integers(0, 20))
def test_a_lanes_ids_are_the_python_clients(c, daemon, array, scored, device, serial, is_scored):
    tensor = Tensor.from_array(array)
    issuer = Issuer("my-model.2", 1, device, 77, {"other": scored} if is_scored else {})
    described = {"name": "y", "dtype": tensor.dtype, "shape": array.shape, "size": len(tensor.data)}
    c.begin_predict("m", X, signature="other")
    with daemon.grant(issuer, serial) as worker:
        worker.send(frame({"tensors": [described]}, bytes(tensor.data)))
    assert c.receive().answer().id == issuer.id_of(serial + 1, issuer.scored.get("other"), tensor)
