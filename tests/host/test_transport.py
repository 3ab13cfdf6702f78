"""What `agent.host.transport` and `agent.host.sockets` promise, on whichever system this is."""

import asyncio
import signal
import socket
import struct
import threading
import time
from contextlib import ExitStack, closing, suppress

import pytest

from agent.errors import FieldmodelError, ProtocolError
from agent.host import sockets, transport
from agent.host.threads import new_event_loop, start_thread
from agent.host.transport import READABLE, WRITABLE, MessageSocket, Poller

PATIENCE = 60
MAX_MESSAGE = 1 << 16
LARGE = bytes(range(251)) * 20_000


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def stream(stack):
    return [stack.enter_context(end) for end in transport.stream_pair()]


def open_lane(stack):
    """The caller's end and the worker's, which has been passed as a grant passes it."""
    ours, theirs = map(stack.enter_context, transport.message_pair())
    callers, workers = transport.lane_pair()
    with workers:
        transport.send_with_descriptors(ours, b"grant", [workers.fileno()])
    data, (passed,) = transport.receive_with_descriptors(theirs, 100)
    assert data == b"grant"
    return [stack.enter_context(closing(MessageSocket(each, MAX_MESSAGE))) for each in (callers.detach(), passed)]


def received(end):
    assert end.wait(PATIENCE)
    return end.buffer[: end.receive()]


def polled(poller):
    deadline = time.monotonic() + PATIENCE
    while not (events := poller.poll(1, 64)):
        assert time.monotonic() < deadline
    return events


def run(work):
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(asyncio.wait_for(work, PATIENCE))


def test_a_stream_carries_more_than_it_holds_and_then_its_end(stream):
    ours, theirs = stream

    def send():
        with ours:
            ours.sendall(LARGE)

    start_thread(send)
    with theirs.makefile("rb") as reader:
        assert reader.read() == LARGE
    with pytest.raises(BrokenPipeError):
        theirs.sendall(b"late")


def test_a_peer_that_neither_reads_nor_writes_runs_out_the_timeout(stream):
    ours, _ = stream
    ours.settimeout(0.02)
    with pytest.raises(TimeoutError):
        ours.recv(1)
    with pytest.raises(TimeoutError):
        ours.sendall(LARGE)


def test_a_peer_that_goes_in_mid_message_ends_the_write(stream):
    ours, theirs = stream
    sending = start_thread(ours.sendall, LARGE)
    assert theirs.recv(3) == LARGE[:3]
    theirs.close()
    with pytest.raises(ConnectionError):
        sending.result(PATIENCE)


def test_a_full_stream_pushes_back_and_loses_nothing(stream):
    ours, theirs = stream
    ours.setblocking(False)
    with pytest.raises(BlockingIOError):
        ours.recv(1)
    with closing(Poller()) as poller:
        poller.register(ours, READABLE | WRITABLE)
        sent = 0
        with suppress(BlockingIOError):
            while sent < len(LARGE):
                sent += ours.send(LARGE[sent:])
        assert sent < len(LARGE)
        assert poller.poll(0, 64) == []
        with theirs.makefile("rb") as reader:
            assert reader.read(sent) == LARGE[:sent]
        assert polled(poller) == [(ours.fileno(), WRITABLE)]


def test_ctrl_c_ends_a_wait(stack):
    caller, _ = open_lane(stack)
    # Linux interrupts only the thread that the signal is for, and Windows none.
    main = threading.get_ident()
    interrupt = getattr(signal, "pthread_kill", lambda _, number: signal.raise_signal(number))
    stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, interrupt, (main, signal.SIGINT)).start()
        caller.wait(PATIENCE)
    assert time.monotonic() - began < PATIENCE


def test_a_lane_keeps_messages_apart_and_outlives_one_that_is_too_long(stack):
    caller, worker = open_lane(stack)
    assert not worker.wait(0)
    with pytest.raises(BlockingIOError):
        worker.receive()
    for parts in ([b"a", b"b"], [bytes(MAX_MESSAGE + 1)], [b"c" * MAX_MESSAGE]):
        caller.send(parts)
    assert received(worker) == b"ab"
    with pytest.raises(ProtocolError, match="at most"):
        received(worker)
    assert received(worker) == b"c" * MAX_MESSAGE
    worker.send([b"last"])
    worker.close()
    assert received(caller) == b"last"
    with pytest.raises(ConnectionError):
        received(caller)


def test_each_end_of_a_lane_reads_the_latest_region_of_the_other(stack):
    caller, worker = open_lane(stack)
    for size in (100, 1 << 20, 5000):
        for sender, receiver, mark in ((caller, worker, b"c"), (worker, caller, b"w")):
            descriptor, view = sender.create_region(size)
            view[:] = mark * size
            sender.send([b"look"], descriptor)
            transport.close(descriptor)
            assert received(receiver) == b"look"
        assert (bytes(worker.peer_region), bytes(caller.peer_region)) == (b"c" * size, b"w" * size)
    assert worker.peer_region.readonly
    kept = worker.peer_region
    worker.close()
    caller.close()
    assert bytes(kept[-1:]) == b"c"


def test_a_region_is_shared_with_whoever_is_passed_it(stream):
    ours, theirs = stream
    descriptor, view = transport.create_region(100)
    transport.send_with_descriptors(ours, b"\0", [descriptor])
    transport.close(descriptor)
    _, (passed,) = transport.receive_with_descriptors(theirs, 1)
    transport.attach_region(passed, writable=True)[98:100] = b"hi"
    transport.close(passed)
    assert bytes(view[98:]) == b"hi"


def test_a_poller_reports_each_of_many_lanes_for_as_long_as_it_is_ready(stack):
    lanes = [open_lane(stack) for _ in range(70)]
    poller = stack.enter_context(closing(Poller()))
    for _, worker in lanes:
        poller.register(worker.fileno(), READABLE)
    assert poller.poll(0, 64) == []
    for caller, worker in (lanes[0], lanes[69], lanes[0]):
        caller.send([b"x"])
        assert polled(poller) == polled(poller) == [(worker.fileno(), READABLE)]
        worker.receive()
        assert poller.poll(0, 64) == []
    caller, worker = lanes[5]
    caller.close()
    assert [descriptor for descriptor, _ in polled(poller)] == [worker.fileno()]


def test_a_lane_is_watched_by_one_loop_after_another_of_any_kind(stack):
    caller, worker = open_lane(stack)

    async def exchange():
        loop = asyncio.get_running_loop()
        messages = asyncio.Queue()
        worker.send([b"early"])
        transport.watch(loop, caller, lambda: messages.put_nowait(caller.buffer[: caller.receive()]))
        loop.call_later(0.01, lambda: [worker.send([message]) for message in (b"1", b"2")])
        heard = [await asyncio.wait_for(messages.get(), PATIENCE) for _ in range(3)]
        transport.unwatch(loop, caller)
        return heard

    for factory in (new_event_loop, asyncio.SelectorEventLoop):
        with asyncio.Runner(loop_factory=factory) as runner:
            assert runner.run(exchange()) == [b"early", b"1", b"2"]


class Echo(asyncio.Protocol):
    def connection_made(self, connection):
        self.connection = connection

    def data_received(self, data):
        self.connection.write(data)


async def call(path):
    while True:
        with suppress(BlockingIOError):
            return transport.connect(str(path))
        await asyncio.sleep(0.01)


async def echoed(connection, data):
    loop = asyncio.get_running_loop()
    await transport.send_all(loop, connection, data)
    pieces = asyncio.Queue()
    transport.watch(loop, connection, lambda: pieces.put_nowait(connection.recv(1 << 20)))
    heard = bytearray()
    while len(heard) < len(data):
        heard += await pieces.get()
    transport.unwatch(loop, connection)
    return heard


def test_callers_are_served_however_early_many_and_rude(tmp_path, stack):
    path = tmp_path / "a folder/sök"

    async def main():
        with pytest.raises(FileNotFoundError):
            transport.connect(str(path))
        listener = sockets.listen(path)
        early = stack.enter_context(await call(path))
        with closing(await sockets.serve(listener, Echo)):
            for _ in range(40):
                (await call(path)).close()
            burst = [stack.enter_context(await call(path)) for _ in range(80)]
            assert await asyncio.gather(*(echoed(each, b"hello") for each in burst)) == [b"hello"] * 80
        assert await echoed(early, LARGE) == LARGE

    run(main())


def test_a_second_daemon_is_refused_but_a_client_of_the_last_keeps_none_out(tmp_path, stack):
    path = tmp_path / "sock"
    servers = []

    async def main():
        for _ in range(2):
            with closing(await sockets.serve(sockets.listen(path), lambda: servers.append(Echo()) or servers[-1])):
                assert await echoed(stack.enter_context(await call(path)), b"x") == b"x"
                assert sockets.is_operator(servers[-1].connection.get_extra_info("socket"))
                with pytest.raises(FieldmodelError, match="Another daemon is listening"):
                    sockets.listen(path)
            for each in servers:
                each.connection.close()

    run(main())


# A pipe on Windows simply ends.
@pytest.mark.linux
def test_only_its_reader_hears_that_a_stream_was_reset(stream):
    """An error that is kept for `wait_closed` may be logged with a traceback."""

    async def main():
        reader, writer = await sockets.open_stream(stream[0])
        writer.write(b"never read")
        await writer.drain()
        stream[1].close()
        with pytest.raises(ConnectionResetError):
            await reader.read()
        writer.close()
        await writer.wait_closed()

    run(main())


def test_a_port_goes_on_listening_after_callers_reset_their_connections():
    async def main():
        listener = socket.create_server(("127.0.0.1", 0))
        address = listener.getsockname()
        with closing(await sockets.serve(listener, Echo)):
            for _ in range(5):
                with socket.create_connection(address) as rude:
                    linger = "HH" if len(rude.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER, 8)) == 4 else "ii"
                    rude.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack(linger, 1, 0))
            reader, writer = await asyncio.open_connection(*address)
            with closing(writer):
                writer.write(b"x")
                assert await reader.read(1) == b"x"

    run(main())
