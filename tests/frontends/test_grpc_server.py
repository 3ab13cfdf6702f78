"""gRPC's own rules and HTTP/2's, and that no client can hold up the server or fill its memory."""

import asyncio
import ctypes
import gzip
import logging
import random
import socket
import zlib
from contextlib import ExitStack, suppress
from unittest import mock

import grpc
import h2.events
import pytest
from h2.errors import ErrorCodes
from h2.settings import SettingCodes
from hyperframe import frame

from agent.errors import DeviceFault
from agent.frontends.grpc import connections, nghttp2
from agent.frontends.message_pieces import LONG_MESSAGE
from agent.host.libraries import load_nghttp2
from agent.host.threads import new_event_loop
from tests.frontends.http2_peer import MAX_REQUEST, Peer, Server, framed
from tests.support.processes import wait_for

OK, INVALID_ARGUMENT, DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED = 0, 3, 4, 8
UNIMPLEMENTED, INTERNAL, UNAVAILABLE = 12, 13, 14
GZIP = {"grpc-encoding": "gzip"}
LARGE = random.Random(0).randbytes(MAX_REQUEST)


@pytest.fixture
def server(request, monkeypatch, caplog):
    monkeypatch.setattr(connections, "SWEEP_SECONDS", 0.01)
    server = Server(getattr(request, "param", new_event_loop)())
    yield server
    server.close()
    assert (server.held, nghttp2._sessions) == (0, {})
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


@pytest.fixture
def connect(server):
    with ExitStack() as stack:

        def connect():
            peer = Peer(server.address)
            stack.enter_context(peer.socket)
            return peer

        yield connect


@pytest.fixture
def channel(server):
    options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel("{}:{}".format(*server.address), options) as opened:
        yield opened


on_both_loops = pytest.mark.parametrize("server", [new_event_loop, asyncio.new_event_loop], indirect=True)


@on_both_loops
@pytest.mark.parametrize("compression", grpc.Compression)
def test_messages_of_any_size_come_back_whole(channel, compression):
    sizes = [0, 1, 16_379, 16_380, 65_537, connections.WINDOW - 5, connections.WINDOW - 4, MAX_REQUEST]
    messages = [(LARGE[:999] * 4000)[:size] for size in sizes]
    for message in messages:
        reply, call = channel.unary_unary("/s/echo").with_call(message, timeout=60, compression=compression)
        assert reply == message
        assert dict(call.trailing_metadata()) == {"fieldmodel-version": "7", "fieldmodel-prediction-id": "an-id"}
    assert list(channel.stream_stream("/s/echo-stream")(iter(messages), 60, compression=compression)) == messages


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_messages_that_are_taken_and_given_in_pieces_come_back_whole(channel, compression):
    messages = [(LARGE[:999] * 4000)[:size] for size in (MAX_REQUEST, 1, LONG_MESSAGE + 1, LONG_MESSAGE)]
    assert channel.unary_unary("/s/late")(messages[0], timeout=60, compression=compression) == messages[0]
    assert list(channel.stream_stream("/s/late-stream")(iter(messages), 60, compression=compression)) == messages


def test_a_caller_that_stops_reading_late_parts_is_given_up(monkeypatch, server, connect):
    peer = connect()
    peer.opens_windows = False
    peer.send(stream := peer.open("late"), framed(LARGE), end=True)
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.1)
    assert peer.response(stream).reset == ErrorCodes.CANCEL
    wait_for(lambda: not server.held)


def test_many_calls_share_a_connection(channel):
    messages = [LARGE[size : size * 100] for size in range(300)]
    calls = [channel.unary_unary("/s/echo").future(message, timeout=60) for message in messages]
    assert [call.result() for call in calls] == messages


@pytest.mark.parametrize("piece", [1, 3, 7, 1000])
def test_messages_need_not_fall_in_with_frames(connect, piece):
    peer = connect()
    body = b"".join(framed(LARGE[:size]) for size in (0, 1, 40, 0, 2, 9))
    stream = peer.open("echo-stream")
    for at in range(0, len(body), piece):
        peer.h2.send_data(stream, body[at : at + piece], pad_length=at % 3 or None)
    peer.send(stream, b"", end=True)
    assert (peer.response(stream).status, peer.response(stream).body) == (OK, body)


@pytest.mark.parametrize(
    ("method", "headers", "body", "http", "status", "words"),
    [
        ("none", {}, framed(b""), 200, UNIMPLEMENTED, "'/s/none' is not served"),
        ("echo", {"content-type": "application/json"}, b"{}", 415, INTERNAL, "only gRPC"),
        ("echo", {"content-type": "application/grpc-web"}, framed(b""), 415, INTERNAL, "only gRPC"),
        ("echo", {":method": "PUT"}, framed(b""), 405, INTERNAL, "POST"),
        ("echo", {"grpc-timeout": "soon"}, framed(b""), 200, INVALID_ARGUMENT, "such as 500m"),
        ("echo", {"grpc-encoding": "snappy"}, framed(b"", True), 200, UNIMPLEMENTED, "Use gzip or deflate"),
        ("echo", {"large": "x" * 17_000}, framed(b""), 200, RESOURCE_EXHAUSTED, "metadata"),
        ("echo", {}, b"", 200, INVALID_ARGUMENT, "without a message"),
        ("echo", {}, b"\0\0", 200, INVALID_ARGUMENT, "middle of a message"),
        ("echo-stream", {}, framed(b"a") + framed(b"abc")[:-1], 200, INVALID_ARGUMENT, "middle of a message"),
        ("echo", {}, framed(b"a", True), 200, INTERNAL, "does not say how"),
        ("echo", GZIP, framed(b"plain", True), 200, INVALID_ARGUMENT, "not what its grpc-encoding says"),
        ("echo", GZIP, framed(gzip.compress(b"abc")[:-9], True), 200, INVALID_ARGUMENT, "cut short"),
        ("echo", GZIP, framed(gzip.compress(b"abc") * 2, True), 200, INVALID_ARGUMENT, "past its end"),
        ("echo", GZIP, framed(zlib.compress(bytes(MAX_REQUEST + 1)), True), 200, RESOURCE_EXHAUSTED, "decompresses"),
    ],
    ids=range(15),
)
def test_a_bad_call_is_explained_and_the_connection_goes_on(connect, method, headers, body, http, status, words):
    peer = connect()
    response = peer.call(method, body, headers)
    assert (int(response.headers[":status"]), response.status) == (http, status) and words in response.message
    assert peer.call("echo", framed(b"a"), {"content-type": "application/grpc+proto"}).body == framed(b"a")


def test_a_call_is_answered_whole_though_its_request_never_ends(connect):
    peer = connect()
    peer.send(stream := peer.open("zeros"), framed(b"1000000"))
    peer.until(lambda: peer.responses[stream].reset is not None)
    response = peer.responses[stream]
    assert (response.status, len(response.body), response.reset) == (OK, 1_000_005, ErrorCodes.NO_ERROR)


def test_replies_that_wait_for_their_windows_keep_their_own_ids(connect):
    peer = connect()
    peer.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 0})
    streams = {name: peer.open("name") for name in ("one", "another", "a,b")}
    for name, stream in streams.items():
        peer.send(stream, framed(name.encode()), end=True)
    peer.until(lambda: len(peer.saw(h2.events.ResponseReceived)) == len(streams))
    peer.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 100})
    ids = [peer.response(stream).headers["fieldmodel-prediction-id"] for stream in streams.values()]
    assert ids == ["one", "another", "b"]


def test_a_message_that_claims_too_much_is_refused_before_it_is_sent(connect):
    peer = connect()
    peer.send(stream := peer.open("echo"), b"\0" + (MAX_REQUEST + 1).to_bytes(4))
    peer.until(lambda: peer.responses[stream].reset is not None)
    assert (peer.responses[stream].status, peer.responses[stream].reset) == (RESOURCE_EXHAUSTED, ErrorCodes.NO_ERROR)


@pytest.mark.parametrize("text", ["100% of\r\n'é' and 猫 ", "😀" * 5000], ids=["odd", "long"])
def test_any_words_reach_the_caller(channel, text):
    with pytest.raises(grpc.RpcError) as error:
        channel.unary_unary("/s/fail")(text.encode(), timeout=60)
    assert error.value.code().name == "INVALID_ARGUMENT"
    assert text.startswith(error.value.details()) and error.value.details().startswith(text[:400].strip())


def test_a_failure_does_not_end_a_stream(connect):
    assert connect().call("fail-stream", framed(b"a") + framed(b"b")).body == framed(b"aa") + framed(b"bb")


def test_the_deadline_is_passed_on(connect):
    peer = connect()
    for timeout, seconds in {"2H": 7200, "10M": 600, "500S": 500, "400000m": 400, "99999999u": 100}.items():
        assert 0.5 < float(peer.call("timeout", framed(b""), {"grpc-timeout": timeout}).body[5:]) / seconds <= 1
    assert peer.call("timeout", framed(b"")).body == framed(b"None")


@pytest.mark.parametrize(("method", "body"), [("wait", framed(b"")), ("echo", b""), ("echo-stream", framed(b""))])
def test_a_call_ends_at_its_deadline_though_its_caller_waits_on(connect, method, body):
    peer = connect()
    peer.send(stream := peer.open(method, {"grpc-timeout": "20m"}), body)
    assert peer.response(stream).status == DEADLINE_EXCEEDED


@pytest.mark.parametrize("hangs_up", [False, True])
def test_work_is_cancelled_when_its_caller_leaves(server, connect, hangs_up):
    peer = connect()
    peer.send(stream := peer.open("wait"), framed(b"abc"), end=True)
    assert server.begun.wait(60)
    if hangs_up:
        peer.socket.close()
    else:
        peer.h2.reset_stream(stream, ErrorCodes.CANCEL)
        peer.flush()
    assert server.cancelled.wait(60) and server.held == 0


def test_a_stream_that_is_not_being_answered_holds_back_its_sender_and_no_other(server, connect):
    peer = connect()
    body = framed(LARGE[:99_995]) * 20
    peer.send(stream := peer.open("wait-stream"), body[: connections.WINDOW])
    assert peer.call("echo", framed(LARGE)).body == framed(LARGE)
    assert peer.h2.local_flow_control_window(stream) == 0
    server.release()
    peer.send(stream, body[connections.WINDOW :], end=True)
    assert peer.response(stream).body == body


def test_a_stream_whose_caller_does_not_read_is_not_answered_ahead(server, connect):
    peer = connect()
    peer.opens_windows = False
    peer.send(stream := peer.open("zeros-stream"), framed(b"100000") * 9, end=True)
    peer.until(lambda: len(peer.responses[stream].body) == 65_535)
    peer.round_trip()
    assert server.answered == 1
    peer.opens_windows = True
    peer.h2.acknowledge_received_data(65_535, stream)
    assert peer.response(stream).body == framed(bytes(100_000)) * 9


def test_large_messages_count_as_they_come_and_a_stream_goes_on_past_one_that_is_refused(server, connect):
    peer = connect()
    for _ in range(4):
        peer.send(peer.open("echo"), framed(LARGE)[:-1])
    peer.round_trip()
    assert server.held == 4 * (MAX_REQUEST + 4)
    peer.send(stream := peer.open("echo"), framed(LARGE)[: connections.WINDOW + 1])
    assert peer.response(stream).status == UNAVAILABLE
    body = peer.call("echo-stream", framed(LARGE) + framed(b"small")).body
    assert body[5:].startswith(LARGE[:4] + b"The daemon holds") and body.endswith(b"shortly." + framed(b"small"))


def test_a_caller_that_stops_sending_or_opens_no_window_is_given_up(monkeypatch, connect):
    peer = connect()
    peer.opens_windows = False
    resting, unsent, unread = peer.open("zeros-stream"), peer.open("echo"), peer.open("zeros")
    peer.send(resting, framed(b"100000"))
    peer.send(unsent, framed(b"abc")[:-1])
    peer.send(unread, framed(b"100000"), end=True)
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.05)
    assert (peer.response(unsent).status, peer.response(unread).reset) == (DEADLINE_EXCEEDED, ErrorCodes.CANCEL)
    peer.round_trip()
    assert peer.responses[resting].reset is None


@on_both_loops
def test_a_caller_that_never_reads_its_socket_is_given_up(monkeypatch, server, connect):
    peer = connect()
    peer.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 1 << 30})
    peer.h2.increment_flow_control_window(1 << 30)
    peer.send(peer.open("zeros-stream"), framed(b"1000000") * 200)
    wait_for(lambda: server.answered)
    assert connect().call("echo", framed(b"a")).status == OK
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.05)
    wait_for(lambda: len(nghttp2._sessions) == 1)
    assert server.answered < 50


def test_silent_and_idle_connections_are_closed_but_not_one_with_a_stream(monkeypatch, server, connect):
    busy, idle = connect(), connect()
    stream = busy.open("echo")
    busy.round_trip()
    monkeypatch.setattr(connections, "HANDSHAKE_SECONDS", 0.05)
    with socket.create_connection(server.address, timeout=60) as silent:
        while silent.recv(4096):
            pass
    idle.round_trip()
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.05)
    idle.until(lambda: idle.has_hung_up)
    assert idle.saw(h2.events.ConnectionTerminated)[0].error_code == ErrorCodes.NO_ERROR
    busy.send(stream, framed(b"a"), end=True)
    assert busy.response(stream).status == OK


@on_both_loops
def test_the_longest_idle_connection_makes_room(monkeypatch, connect):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 3)
    busy, lately, idle = connect(), connect(), connect()
    busy.open("echo")
    busy.round_trip()
    lately.call("echo", framed(b""))
    assert connect().call("echo", framed(b"")).status == OK
    idle.until(lambda: idle.has_hung_up)
    assert idle.saw(h2.events.ConnectionTerminated)
    busy.round_trip()
    lately.round_trip()


@on_both_loops
def test_a_stop_finishes_the_calls_under_way_and_ends_idle_streams(server, channel):
    resting = channel.stream_stream("/s/echo-stream")(_then_wait(b"a", server.cancelled), timeout=60)
    assert next(resting) == b"a"
    call = channel.unary_unary("/s/wait").future(LARGE, timeout=60)
    assert server.begun.wait(60)
    stopped = server.run(server.server.stop(600))
    assert (resting.code().name, stopped.done()) == ("UNAVAILABLE", False)
    server.release()
    assert call.result() == LARGE
    stopped.result(60)
    server.cancelled.set()


def _then_wait(message, event):
    yield message
    event.wait(60)


def test_a_stop_cancels_what_outlasts_it(server, channel):
    call = channel.unary_unary("/s/wait").future(b"", timeout=60)
    assert server.begun.wait(60)
    server.run(server.server.stop(0.01)).result(60)
    assert call.code().name == "UNAVAILABLE" and server.cancelled.wait(60)


def _request(stream, flags=("END_HEADERS",)):
    """A POST to /s/wait."""
    block = b"\x83\x86\x01\x01a\x04\x07/s/wait\x0f\x10\x10application/grpc"
    return frame.HeadersFrame(stream, block, flags=flags).serialize()


def _resets():
    rest = lambda stream: (frame.DataFrame(stream, framed(b"")), frame.RstStreamFrame(stream, 8))  # noqa: E731
    return b"".join(_request(at) + b"".join(each.serialize() for each in rest(at)) for at in range(1, 6000, 2))


FLOODS = {
    "resets": _resets,
    "pings": lambda: frame.PingFrame().serialize() * 100_000,
    "settings": lambda: frame.SettingsFrame().serialize() * 100_000,
    "continuations": lambda: _request(1, ()) + frame.ContinuationFrame(1, b"\x90" * 16_000).serialize() * 100,
    "empty data": lambda: _request(1) + frame.DataFrame(1).serialize() * 30_000,
    "windows": lambda: frame.WindowUpdateFrame(0, 1).serialize() * 30_000,
    "not HTTP/2": lambda: LARGE[:100_000],
}


@pytest.mark.parametrize("name", FLOODS)
def test_a_flood_leaves_nothing_behind_and_others_are_answered(server, connect, name):
    flooder, other = connect(), connect()
    with suppress(ConnectionError):
        flooder.socket.sendall(FLOODS[name]())
    assert other.call("echo", framed(b"a")).status == OK
    flooder.socket.close()
    wait_for(lambda: len(nghttp2._sessions) == 1 and not server.held)


def test_one_read_cannot_take_long(monkeypatch, connect):
    monkeypatch.setattr(nghttp2, "MAX_STEPS", 100)
    peer = connect()
    peer.socket.sendall(frame.WindowUpdateFrame(0, 1).serialize() * 200)
    peer.until(lambda: peer.has_hung_up)
    assert connect().call("echo", framed(b"a")).status == OK


def test_headers_that_are_given_up_do_not_reach_the_next_call(connect):
    peer = connect()
    peer.h2.config.normalize_outbound_headers = False
    malformed = peer.open("echo", {"grpc-timeout": "soon", "connection": "close"})
    assert peer.call("echo", framed(b"a")).status == OK
    assert peer.response(malformed).reset == ErrorCodes.PROTOCOL_ERROR


@pytest.mark.parametrize("name", ["_FrameHeader", "_Frame"])
def test_an_exception_in_a_callback_is_logged_and_costs_only_its_connection(connect, caplog, name):
    peer = connect()
    peer.round_trip()
    with mock.patch.object(nghttp2, name, mock.Mock(**{"from_address.side_effect": MemoryError("in a callback")})):
        peer.send(peer.open("echo"), framed(b"a"), end=True)
        peer.until(lambda: peer.has_hung_up)
    assert "MemoryError: in a callback" in caplog.text
    caplog.clear()
    assert connect().call("echo", framed(b"a")).status == OK


def test_a_missing_library_names_its_package(monkeypatch):
    monkeypatch.setattr(ctypes, "PyDLL", lambda name: ctypes.CDLL(f"no-{name}"))
    with pytest.raises(DeviceFault, match=r"gRPC needs the library .* libnghttp2"):
        load_nghttp2()
