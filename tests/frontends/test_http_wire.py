"""HTTP itself: where requests begin and end, what is refused, and callers that are slow or gone."""

import asyncio
import gzip
import random
import socket
import zlib
from contextlib import asynccontextmanager, suppress

import psutil
import pytest

from agent.frontends.http import connections as http_connections
from agent.frontends.http import server as http_server
from agent.frontends.http.head import MAX_HEAD, MAX_HEADERS, MAX_LINE
from agent.frontends.routes import HttpResponse, HttpRoute
from agent.host.threads import new_event_loop
from tests.frontends.http_wire import LIMIT, chunked, converse, get, post, responses, toy_server

A = b"a?"
CHUNKS = b"2\r\nhe\r\n3;note=1\r\nllo\r\n0\r\n\r\n"
H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
GZIP = "Content-Encoding: gzip\r\n"
EXPECT = "Expect: 100-continue\r\n"
LONG = random.Random(0).randbytes(2_500_000)

# After each of these, the connection takes another request.
GOES_ON = {
    "pipelined": (post("/echo", b"one") + get() + post("/pieces", b"two"), [b"one", A, b"two"]),
    "a body that looks like a request": (post("/echo", get()), [get()]),
    "no body": (b"POST /echo HTTP/1.1\r\nHost: a\r\n\r\n", [b""]),
    "empty lines before": (b"\r\n\r\n\r\n" + post("/echo", b"one") + b"\r\n", [b"one"]),
    "zeros before the length": (post("/echo", b"one", length="0" * 5000 + "3 "), [b"one"]),
    "chunks": (chunked("/echo", CHUNKS) + chunked("/pieces", CHUNKS), [b"hello", b"hello"]),
    "empty lines in chunks": (chunked("/echo", b"6\r\n\r\n\r\n\r\n\r\n0\r\n\r\n"), [b"\r\n" * 3]),
    "trailers": (chunked("/echo", CHUNKS[:-2] + b"Sum: 1\r\nMore: 2\r\n\r\n"), [b"hello"]),
    "h2c": (get(more=H2C) + post("/echo", b"one", H2C) + chunked("/echo", CHUNKS, H2C), [A, b"one", b"hello"]),
    "websocket": (get(more="Connection: Upgrade\r\nUpgrade: websocket\r\n"), [A]),
    "gzip": (post("/echo", gzip.compress(b"one"), GZIP), [b"one"]),
    "deflate": (post("/pieces", zlib.compress(b"one"), "content-encoding: DEFLATE\r\n"), [b"one"]),
    "gzip in members": (post("/echo", b"".join(map(gzip.compress, (b"one", b"", b"two"))), GZIP), [b"onetwo"]),
    "bytes after the gzip": (post("/echo", gzip.compress(b"one") + b"GET /", GZIP), [b"one"]),
    "an encoding with no body": (get(more="Content-Encoding: br\r\n"), [A]),
    "an unknown encoding": (post("/echo", b"one", "Content-Encoding: br\r\n"), [400]),
    "an unread body": (post("/none", get()) + chunked("/none", CHUNKS), [404, 404]),
    "an unknown method": (b"DELETE /echo HTTP/1.1\r\nHost: a\r\n\r\nOPTIONS * HTTP/1.1\r\nHost: a\r\n\r\n", [404, 404]),
    "percent signs": (get("/n%61me/%C3%A9%20%zz+?x=%20#y"), ["é %zz+?x=%20".encode()]),
    "a whole URL": (get("http://localhost:80/name/a"), [A]),
    "HTTP/1.0 that asks to": (get(more="Connection: Keep-Alive\r\n", version="1.0"), [A]),
    "the most headers": (get(more="X: 1\r\n" * (MAX_HEADERS - 1)), [A]),
    "the longest header": (get(more=f"X: {'a' * MAX_LINE}\r\n"), [A]),
}
# After each of these, it is closed.
ENDS = {
    "close": (get(more="Connection: TE\r\nConnection: Close\r\n"), [A]),
    "HTTP/1.0": (b"GET /name/a HTTP/1.0\r\n\r\n", [A]),
    "HTTP/1.0 has no chunks": (get("/printed", "Connection: keep-alive\r\n", "1.0"), [b"<onetwo>"]),
    "HTTP/0.9": (b"GET /name/a\r\n\r\n", [400]),
    "HTTP/2": (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", [400]),
    "TLS": (b"\x16\x03\x01\x02\x00", [400]),
    "nonsense after a request": (get() + b"nonsense", [A, 400]),
    "bare line feeds": (b"GET /name/a HTTP/1.1\nHost: a\n\n", [400]),
    "no host": (b"GET /name/a HTTP/1.1\r\n\r\n", [400]),
    "two hosts": (get(more="Host: b\r\n"), [400]),
    "a folded header": (get(more="X: 1\r\n 2\r\n"), [400]),
    "a space before the colon": (get(more="Content-Length : 1\r\n"), [400]),
    "a zero byte": (get(more="X: \0\r\n"), [400]),
    "two lengths": (post("/echo", b"one", "Content-Length: 3\r\n"), [400]),
    "a signed length": (post("/echo", b"one", length="+3"), [400]),
    "a length past 64 bits": (post("/echo", b"", length=1 << 64), [400]),
    "a length, then chunks": (post("/echo", CHUNKS, "Transfer-Encoding: chunked\r\n"), [400]),
    "chunks, then a length": (chunked("/echo", CHUNKS, "Content-Length: 3\r\n"), [400]),
    "another transfer coding": (get(more="Transfer-Encoding: gzip\r\n"), [400]),
    "a bad chunk size": (chunked("/echo", b"x\r\n"), [400]),
    "a chunk longer than it says": (chunked("/echo", b"1\r\nab\r\n0\r\n\r\n"), [400]),
    "bad chunks, unread": (chunked("/none", b"x\r\n"), [404]),
    "endless trailers": (chunked("/echo", b"0\r\n" + b"X: 1\r\n" * (MAX_HEAD // 5)), [400]),
    "too many headers": (get(more="X: 1\r\n" * MAX_HEADERS), [400]),
    "too long a header": (get(more=f"X: {'a' * (MAX_LINE + 1)}\r\n"), [400]),
    "too long a URL": (get("/name/" + "a" * MAX_LINE), [400]),
    "too long a head": (get(more=f"X: {'a' * 8000}\r\n" * 9), [400]),
    "refused before its body": (post("/echo", b"", EXPECT, LIMIT + 1), [413]),
}


@pytest.mark.parametrize("name", GOES_ON | ENDS)
def test_a_request_is_read_alike_however_it_is_cut(name):
    data, expected = (GOES_ON | ENDS)[name]
    for size in (1, 2, 3, 7, 1 << 20) if len(data) < 1000 else (997, 1 << 20):
        sent, has_ended = asyncio.run(converse(data + get("/name/last"), size))
        assert (responses(sent), has_ended) == ((expected, True) if name in ENDS else ([*expected, b"last?"], False))


@pytest.mark.parametrize("name", ["TLS", "bare line feeds"])
def test_what_is_not_http_is_refused_without_waiting_for_its_end(name):
    assert responses(asyncio.run(converse(ENDS[name][0], 100))[0]) == [400]


def test_head_gets_the_length_and_no_body():
    sent, _ = asyncio.run(converse(get().replace(b"GET", b"HEAD"), 100))
    assert sent.endswith(b"Content-Length: 2\r\n\r\n")


def test_an_answer_that_fails_late_has_no_last_chunk():
    start = b"1\r\n<\r\n3\r\none\r\n3\r\ntwo\r\n"
    for query, body, ends in (("", start + b"1\r\n>\r\n0\r\n\r\n", False), ("?fail", start, True)):
        sent, has_ended = asyncio.run(converse(get("/printed" + query), 100))
        assert (responses(sent), has_ended) == ([body], ends)


class Port:
    """On a real socket. A POST to /wait is answered when `release` is set."""

    def __init__(self):
        self.release = asyncio.Event()
        self.events = asyncio.Queue()
        self.server = toy_server(HttpRoute("POST", "/wait", self._wait), HttpRoute("GET", "/long", self._long))
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = self.listener.getsockname()
        self.writers = []
        self.printed = 0

    async def _wait(self, gateway, request):
        if not request.query:
            await request.body.read()
        self.events.put_nowait("began")
        try:
            await self.release.wait()
        except asyncio.CancelledError:
            self.events.put_nowait("cancelled")
            raise
        return HttpResponse([b"done"])

    async def _long(self, gateway, request):
        async def text():
            try:
                while True:
                    self.printed += len(LONG)
                    yield LONG
            finally:
                self.events.put_nowait("given up")

        return HttpResponse([text()])

    async def call(self, data=b""):
        reader, writer = await asyncio.open_connection(*self.address)
        self.writers.append(writer)
        writer.write(data)
        return reader, writer

    async def begin(self, data=None):
        streams = await self.call(data or post("/wait", b""))
        assert await self.events.get() == "began"
        return streams


@asynccontextmanager
async def _opened():
    port = Port()
    await port.server.start(port.listener)
    try:
        async with asyncio.timeout(120):
            yield port
    finally:
        for writer in port.writers:
            writer.transport.abort()
        await port.server.stop(0)


@pytest.fixture(params=[new_event_loop, asyncio.new_event_loop], ids=["the daemon's loop", "asyncio's"])
def on_port(request, caplog):
    async def main(test):
        async with _opened() as port:
            await test(port)

    def run(test):
        with asyncio.Runner(loop_factory=request.param) as runner:
            runner.run(main(test))
        assert not caplog.records

    return run


async def answer(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    size = int(head.partition(b"Content-Length: ")[2].partition(b"\r")[0] or 0)
    return responses(head + await reader.readexactly(size))[0]


async def rest(reader):
    with suppress(ConnectionError):
        return await reader.read()
    return b""


def test_long_bodies_follow_each_other(on_port):
    async def test(port):
        in_one_chunk = chunked("/echo", b"%x\r\n%b\r\n0\r\n\r\n" % (len(LONG), LONG))
        reader, _ = await port.call(post("/echo", LONG) + post("/pieces", LONG) + in_one_chunk + post("/none", LONG))
        assert [await answer(reader) for _ in range(4)] == [LONG, LONG, LONG, 404]

    on_port(test)


def test_a_caller_that_expects_it_is_told_to_continue(on_port):
    async def test(port):
        reader, writer = await port.call()
        for path in ("/echo", "/pieces"):
            writer.write(post(path, b"", EXPECT, 3))
            assert await answer(reader) == 100
            writer.write(b"one")
            assert await answer(reader) == b"one"

    on_port(test)


@pytest.mark.parametrize(("more", "status"), [("", 413), ("Connection: close\r\n", 413), ("No colon\r\n", 400)])
def test_a_caller_that_sends_all_before_it_reads_learns_why_it_was_refused(on_port, more, status):
    def call(address):
        with socket.create_connection(address, 60) as connection:
            connection.sendall(post("/echo", bytes(3 * LIMIT), more))
            return responses(connection.recv(4096))

    async def test(port):
        assert await asyncio.to_thread(call, port.address) == [status]

    on_port(test)


def test_a_refused_caller_cannot_go_on_sending_for_ever(on_port, monkeypatch):
    monkeypatch.setattr(http_server, "LINGER_SECONDS", 0.02)

    async def test(port):
        reader, _ = await port.call(post("/echo", b"", length=1 << 50))
        assert responses(await rest(reader)) == [413]

    on_port(test)


@pytest.mark.parametrize("size", [0, 1 << 16, len(LONG)])
@pytest.mark.parametrize("how", ["close", "write_eof"])
def test_a_request_is_cancelled_when_its_caller_hangs_up(on_port, size, how):
    async def test(port):
        _, writer = await port.begin(post("/wait", LONG[:size]))
        getattr(writer, how)()
        assert await port.events.get() == "cancelled"

    on_port(test)


def test_silent_callers_are_given_up_and_one_that_waits_for_us_is_not(on_port, monkeypatch):
    monkeypatch.setattr(http_server, "STALL_SECONDS", 0.1)
    monkeypatch.setattr(http_server, "IDLE_SECONDS", 0.2)

    async def test(port):
        patient, _ = await port.begin()
        for data, expected in (
            (b"", []),
            (get(), [A]),
            (get()[:-1], [504]),
            (post("/echo", b"one", length=9), [504]),
            (chunked("/pieces", CHUNKS[:-1]), [504]),
        ):
            assert responses(await rest((await port.call(data))[0])) == expected
        port.release.set()
        assert await answer(patient) == b"done"

    on_port(test)


def test_an_answer_is_printed_no_faster_than_it_is_read(on_port, monkeypatch):
    monkeypatch.setattr(http_server, "STALL_SECONDS", 0.1)

    async def test(port):
        await port.call(get("/long"))
        assert await port.events.get() == "given up"
        assert port.printed < 40 << 20

    on_port(test)


def test_what_is_not_asked_for_is_left_in_the_socket(on_port):
    async def test(port):
        _, writer = await port.begin(post("/wait?unread", bytes(LIMIT)) + get() * 1_000_000)
        for _ in range(100):
            assert await answer((await port.call(get()))[0]) == A
        assert writer.transport.get_write_buffer_size() > 0
        assert max(len(connection.held) for connection in port.server._connections._open) <= 1 << 17

    on_port(test)


@pytest.mark.linux
def test_a_claimed_length_takes_no_memory(on_port):
    async def test(port):
        before = psutil.Process().memory_info().rss
        for _ in range(40):
            reader, _ = await port.call(post("/wait", b"", EXPECT, LIMIT))
            assert await answer(reader) == 100
        assert psutil.Process().memory_info().rss - before < 20 * LIMIT

    on_port(test)


def test_at_the_limit_the_idle_make_room_and_the_busy_do_not(on_port, monkeypatch):
    monkeypatch.setattr(http_connections, "MAX_CONNECTIONS", 2)

    async def test(port):
        first, _ = await port.begin()
        slow, _ = await port.call(post("/echo", b"", EXPECT, 3))
        assert await answer(slow) == 100
        second, _ = await port.begin()
        assert await rest(slow) == b""
        assert await answer((await port.call(post("/echo", LONG)))[0]) == 429
        port.release.set()
        assert [await answer(first), await answer(second)] == [b"done", b"done"]

    on_port(test)


def test_stopping_finishes_what_is_under_way(on_port):
    async def test(port):
        idle, _ = await port.call(get())
        assert await answer(idle) == A
        waiting, _ = await port.begin()
        sending, sender = await port.call(post("/echo", b"", EXPECT, 3))
        assert await answer(sending) == 100
        stopping = asyncio.create_task(port.server.stop(600))
        assert await rest(idle) == b""
        sender.write(b"one")
        assert responses(await rest(sending)) == [b"one"]
        assert not stopping.done()
        port.release.set()
        assert (await rest(waiting)).endswith(b"Connection: close\r\n\r\ndone")
        await stopping

    on_port(test)


def test_stopping_gives_up_when_its_time_is_over(on_port):
    async def test(port):
        reader, _ = await port.begin()
        await port.server.stop(0.01)
        assert (await port.events.get(), await rest(reader)) == ("cancelled", b"")

    on_port(test)
