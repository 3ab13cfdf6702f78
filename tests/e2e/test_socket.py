"""The native socket and `Client`, with callers that are wrong, slow or rude."""

import asyncio
import json
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import islice

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.client import (
    AsyncClient,
    Client,
    DeadlineExceeded,
    FieldmodelError,
    InvalidInput,
    NotFound,
    TooLarge,
    Unavailable,
)
from agent.frontends.native import MAX_CONNECTIONS
from agent.host import transport
from agent.host.sockets import allow_descriptors
from agent.ipc.frames import Decoder, Reply, Request, encode
from model_contracts.tensors import Tensor
from tests.support.processes import PATIENCE, WINDOWS, fieldmodel, wait_for
from tests.support.releases import X, ask_line


@pytest.fixture
def device(field):
    return field(max_request="8MB")[1].start()


def connect(device):
    def attempt():
        with suppress(BlockingIOError):
            return transport.connect(str(device.socket))

    connection = wait_for(attempt)
    connection.settimeout(30)
    return connection


def frame(header, body=b""):
    """Written from docs/wire-format.md, not with our encoder."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return b"FMW\x01" + struct.pack("<IQ", len(text), len(body)) + text + body


def replies(connection):
    with connection.makefile("rb") as stream, suppress(ConnectionResetError):
        while prefix := stream.read(16):
            header, body = struct.unpack("<IQ", prefix[4:])
            yield json.loads(stream.read(header)), stream.read(body)


def predict_frame(data=None, **tensor):
    data = data or X.tobytes()
    described = {"name": "x", "dtype": "float32", "shape": [len(data) // 8, 2], "size": len(data)} | tensor
    return frame({"op": "predict", "model": "line", "tensors": [described]}, data)


def test_mistakes_say_what_was_expected(device):
    mistakes = [
        (("lin", X), {}, NotFound, "Did you mean 'line'"),
        (("line", {"z": X}), {}, InvalidInput, r"inputs 'x' \(float32 \[-1, 2\]\), but the request has 'z'"),
        (("line", X.astype(np.int64)), {}, InvalidInput, r"must be float32 \[-1, 2\], but is int64"),
        (("line", X[0]), {}, InvalidInput, "batch axis"),
        (("line", np.zeros((1, 3), np.float32)), {}, InvalidInput, r"\[-1, 2\], but is float32 \[1, 3\]"),
        (("line", X.astype(complex)), {}, InvalidInput, "not a supported dtype"),
        (("line", [[1.0], [2.0, 3.0]]), {}, InvalidInput, "cannot be sent"),
        (("line", [b"picture"]), {}, InvalidInput, "declare `image`"),
        (("line", X), {"version": 9}, NotFound, "live version is 1"),
        (("line", X), {"signature": "serve"}, NotFound, "serving_default"),
        (("line", np.zeros((2_000_000, 2), np.float32)), {}, TooLarge, "limit is 8000000"),
    ]
    for arguments, options, kind, words in mistakes:
        with pytest.raises(kind, match=words):
            device.client.predict(*arguments, **options)
    for fine in (X.astype(">f4"), np.arange(8, dtype=np.float32).reshape(2, 4).T, np.ones((900_000, 2), np.float32)):
        assert ask_line(device.client, fine) == 1
    assert device.client.predict("line", {"x": [[1.0, 2.0]]}, version=1).outputs["y"].flags.writeable


def test_a_malformed_frame_is_explained_and_harms_nobody(device):
    malformed = [
        (b"GET / HTTP/1.1\r\n\r\n", "protocol_error"),
        (b"FMW\x09" + bytes(12), "protocol_error"),
        (b"FMW\x01" + struct.pack("<IQ", 2, 1 << 60), "too_large"),
        (b"FMW\x01" + struct.pack("<IQ", 1 << 30, 0), "too_large"),
        (frame(b"{not json"), "protocol_error"),
        (frame(b'{"op":"status","x":' + b"[" * 100_000), "protocol_error"),
        (frame({"op": "dance"}), "invalid_input"),
        (predict_frame(size=4), "protocol_error"),
        (predict_frame(shape=[5, 2]), "invalid_input"),
        (predict_frame(shape=[-1, -2]), "invalid_input"),
        (predict_frame(dtype="object"), "invalid_input"),
    ]
    for data, code in malformed:
        with connect(device) as connection:
            connection.sendall(data)
            assert next(replies(connection))[0]["error"]["code"] == code
        assert ask_line(device.client) == 1
    assert device.model("line")["worker_restarts"] == 0


def test_frames_are_answered_in_order_even_after_a_half_close(device):
    with connect(device) as connection:
        connection.sendall(b"".join(predict_frame((X * n).tobytes()) for n in range(20)))
        # A pipe cannot be half closed.
        if not WINDOWS:
            connection.shutdown(socket.SHUT_WR)
        answers = list(islice(replies(connection), 20 if WINDOWS else None))
    assert [body for _, body in answers] == [(X * n).tobytes() for n in range(20)]
    described = {"name": "y", "dtype": "float32", "shape": [1, 2], "size": 8}
    assert answers[0][0].items() >= {"model": "line", "version": 1, "tensors": [described]}.items()


def test_stalled_and_deaf_clients_hold_up_nobody(device):
    allow_descriptors(MAX_CONNECTIONS + 500)
    with ExitStack() as stack:
        for _ in range(MAX_CONNECTIONS + 50):
            stack.enter_context(connect(device)).sendall(predict_frame()[:30])
        deaf = stack.enter_context(connect(device))
        deaf.settimeout(1)
        with pytest.raises(TimeoutError):
            deaf.sendall(predict_frame(bytes(400_000)) * 100)
        with Client(device.socket, timeout=10) as client, ThreadPoolExecutor(8) as pool:
            assert set(pool.map(lambda n: ask_line(client, X * n), range(200))) == {1}


def test_a_deadline_leaves_no_stale_answer(device):
    ask_line(device.client)
    worker = device.model("line")["worker_pid"]
    psutil.Process(worker).suspend()
    with pytest.raises(DeadlineExceeded):
        device.client.predict("line", X, timeout=0.2)
    psutil.Process(worker).resume()
    assert ask_line(device.client, X * 5) == 1


def test_requests_that_were_given_up_are_not_kept_for_the_worker(device):
    ask_line(device.client)
    worker, supervisor = device.model("line")["worker_pid"], psutil.Process(device.process.pid)
    psutil.Process(worker).suspend()
    before = supervisor.memory_info().rss
    for rows in [25_000, 500_000] * 20:
        tensor = {"dtype": "float32", "shape": [rows, 2], "size": 8 * rows}
        with connect(device) as connection:
            header = {"op": "predict", "model": "line", "timeout": 0.001, "tensors": [tensor]}
            connection.sendall(frame(header, bytes(8 * rows)))
            assert next(replies(connection))[0]["error"]["code"] == "deadline_exceeded"
    assert supervisor.memory_info().rss - before < 30 << 20
    psutil.Process(worker).resume()
    with connect(device) as connection:
        connection.sendall(predict_frame(data := np.ones(100_000, np.float32).tobytes()))
        assert next(replies(connection))[1] == data


def descriptors_open():
    if WINDOWS:
        from agent.host.windows.pipes import by_descriptor

        return len(by_descriptor)
    return psutil.Process().num_fds()


def test_the_async_client_is_a_twin(device, monkeypatch):
    # A busy machine may be slow to restart the daemon.
    monkeypatch.setattr("agent.client._connections._RESTART_SECONDS", PATIENCE)

    async def use():
        before = descriptors_open()
        async with AsyncClient(device.socket) as client:
            answers = await asyncio.gather(*(client.predict("line", X * n) for n in range(1500)))
            assert [answer.outputs["y"].tolist() for answer in answers] == [(X * n).tolist() for n in range(1500)]
            assert descriptors_open() - before <= 64
            with pytest.raises(TooLarge):
                await client.predict("line", np.zeros((2_000_000, 2), np.float32))
            worker = (await client.status())["models"]["line"]["worker_pid"]
            psutil.Process(worker).suspend()
            with pytest.raises(DeadlineExceeded):
                await client.predict("line", X, timeout=0.1)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.predict("line", X), 0.1)
            psutil.Process(worker).resume()
            assert (await client.predict("line", X * 7)).outputs["y"].tolist() == (X * 7).tolist()
            device.kill()
            answer, _ = await asyncio.gather(client.predict("line", X), asyncio.to_thread(device.start))
            assert answer.version == (await client.describe("line"))["version"] == 1

    asyncio.run(use())


def test_a_frozen_worker_is_replaced_and_the_request_answered(field):
    device = field(hang_timeout=1)[1].start()
    ask_line(device.client)
    psutil.Process(device.model("line")["worker_pid"]).suspend()
    assert ask_line(device.client) == 1
    assert device.model("line")["worker_restarts"] == 1


def test_a_second_daemon_is_refused(device, tmp_path):
    source = ("--store", device.settings["store"], "--root", device.settings["root"])
    same_state = fieldmodel("run", *source, "--state", device.state, "--socket", tmp_path / "other", expect=1)
    assert "Another daemon is using" in same_state.stderr
    same_socket = fieldmodel("run", *source, "--state", tmp_path / "other", "--socket", device.socket, expect=1)
    assert "Another daemon is listening" in same_socket.stderr
    assert ask_line(device.client) == 1


def test_a_socket_path_may_be_long(field, tmp_path):
    device = field(socket=tmp_path / ("deep" * 30) / "sock")[1].start()
    assert ask_line(device.client) == 1


def test_no_daemon_is_said_at_once(tmp_path):
    with pytest.raises(Unavailable, match="fieldmodel run"):
        Client(tmp_path / "none").status()
    assert "No daemon answers" in fieldmodel("status", "--socket", tmp_path / "none", expect=1).stderr


def test_the_client_needs_only_numpy_and_msgspec():
    script = "import sys, numpy, msgspec; before = {*sys.modules}; import agent.client; print(*{*sys.modules} - before)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"agent", "model_contracts"}


@given(st.lists(st.lists(st.binary(max_size=20), max_size=4), min_size=1, max_size=4), st.integers(1, 90))
def test_frames_survive_being_cut_anywhere(batches, step):
    tensors = [{"s": Tensor.from_array(np.fromiter(batch, object))} for batch in batches]
    stream, decoder = b"".join(part for each in tensors for part in encode(Reply(), each)), Decoder(Reply)
    frames = [found for at in range(0, len(stream), step) for found in decoder.feed(stream[at : at + step])]
    assert [found.tensors["s"].to_array().tolist() for found in frames] == batches
    assert decoder.pending == 0


@given(st.integers(0, len(predict_frame()) - 1), st.integers(0, 255))
def test_a_spoilt_frame_decodes_to_its_own_bytes_or_is_refused(at, byte):
    data = bytearray(predict_frame())
    data[at] = byte
    with suppress(FieldmodelError):
        for found in Decoder(Request, 1000).feed(bytes(data)):
            assert b"".join(tensor.data for tensor in found.tensors.values()) == data[-8:]
