"""Who may call, how much they may send, and that one caller cannot hold up another."""

import asyncio
import gzip
import json
import socket
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from agent.errors import PermissionDenied
from agent.frontends.gateway import MAX_CONNECTIONS, Gateway
from agent.frontends.http import server as http_server
from agent.frontends.offload import Offload
from agent.frontends.routes import HttpResponse, HttpRoute
from agent.frontends.values import MAX_JSON_DEPTH
from agent.host.sockets import allow_descriptors
from agent.serving.plane import DataPlane
from agent.settings.address import Address
from tests.frontends.callers import PREDICT, Grpc
from tests.frontends.conftest import MAX_REQUEST
from tests.support.processes import WINDOWS, fieldmodel, flags, wait_for


def ask(http):
    assert http.predict("line", inputs=[2]).json == {"outputs": [3]}


def head(length, more=""):
    return f"POST {PREDICT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n{more}\r\n".encode()


def metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").body.decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:80", "127.0.0.1:1", "[::1]:8501", "kiosk.example"])
def test_our_own_names_are_welcome(http, host):
    assert http.get("/healthz", Host=host, Origin=f"http://{host}").status == 200


@pytest.mark.parametrize("host", ["evil.example", "localhost.evil.example", "127.0.0.1.evil.example", "192.0.2.1", ""])
def test_a_foreign_host_header_is_refused(http, host):
    assert "Host header" in http.get("/metrics", Host=host).error(403)


@pytest.mark.parametrize("origin", ["https://evil.example", "null", "http://localhost:3000"])
def test_a_web_page_is_refused(http, origin):
    assert "Web pages" in http.post(PREDICT, {"instances": [1]}, Origin=origin).error(403)


def test_a_remote_listener_takes_any_address_but_still_no_foreign_name():
    rule = http_server.HostRule({"localhost"}, any_address=True)
    rule.check("192.0.2.1:8501", None)
    with pytest.raises(PermissionDenied):
        rule.check("evil.example:8501", None)


def test_a_client_that_stops_sending_or_reading_is_given_up(monkeypatch):
    monkeypatch.setattr(http_server, "STALL_SECONDS", 0.05)
    large = bytes(64 << 20)

    async def answer(gateway, call):
        await call.body.read()
        return HttpResponse([large])

    async def stall():
        gateway = Gateway(DataPlane(), Offload(None), (), MAX_REQUEST)
        server = http_server.HttpServer(gateway, [HttpRoute("POST", PREDICT, answer)], None)
        listener = socket.create_server(("127.0.0.1", 0))
        await server.start(listener)
        (reader, writer), (deaf, asker) = [await asyncio.open_connection(*listener.getsockname()) for _ in range(2)]
        writer.write(head(100) + b"{")
        assert b" 504 " in await reader.readline()
        writer.close()
        asker.write(head(0))
        assert b" 200 " in await deaf.readline()
        # It waits for replies under way, so it ends only when this one is abandoned.
        await asyncio.wait_for(server.stop(600), 60)
        assert len(await deaf.read()) < len(large)
        asker.close()

    asyncio.run(stall())


def test_a_body_that_claims_too_much_is_refused_before_it_is_sent(http):
    with http.connect() as connection:
        connection.sendall(head(MAX_REQUEST + 1, "Expect: 100-continue\r\n"))
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
    with http.connect() as connection:
        connection.sendall(head(10, "Expect: 100-continue\r\n"))
        assert connection.recv(4096).startswith(b"HTTP/1.1 100")


def test_chunked_and_compressed_bodies_are_held_to_the_limit(http):
    assert "is more than" in http.post(PREDICT, (bytes(MAX_REQUEST // 4) for _ in range(5))).error(413)
    bomb = gzip.compress(bytes(MAX_REQUEST + 1), 1)
    assert "decompresses to more than" in http.post(PREDICT, bomb, Content_Encoding="gzip").error(413)


@pytest.mark.parametrize(
    ("body", "encoding", "words"),
    [
        (b"{}", "gzip", "not what its Content-Encoding says"),
        (gzip.compress(b"{}" * 99)[:-9], "gzip", "cut short"),
        (b"{}", "br", "not supported"),
        (b"", "identity", "not valid JSON"),
        (b'{"a": "\xff"}', "identity", "not valid JSON"),
        (b"[]", "identity", "must be a JSON object"),
        (b'{"a":' + b"[" * MAX_JSON_DEPTH + b"]" * MAX_JSON_DEPTH + b"}", "identity", "levels deep"),
        (b"[" * 1_000_000, "identity", "levels deep"),
    ],
    ids=range(8),
)
def test_a_bad_body_is_explained(http, body, encoding, words):
    assert words in http.post(PREDICT, body, Content_Encoding=encoding).error(400)


def test_what_is_not_http_gets_400(http):
    with http.connect() as connection:
        connection.sendall(b"FMW\1 nonsense\r\n\r\n")
        assert b" 400 " in connection.recv(4096)


def test_idle_and_slow_clients_cannot_use_up_the_connections(http):
    allow_descriptors(2 * MAX_CONNECTIONS)
    with ExitStack() as stack:
        held = [stack.enter_context(http.connect()) for _ in range(MAX_CONNECTIONS + 20)]
        for connection in held[-100:]:
            connection.sendall(head(100) + b"{")
        ask(http)
        assert held[0].recv(1) == b""


def test_a_big_json_body_is_converted_in_another_process_while_others_are_answered(http, daemon):
    numbers = np.arange(300_000) / 8
    body = json.dumps({"signature_name": "float32", "inputs": numbers.tolist()}).encode()
    assert http.post(PREDICT, body).json == {"outputs": numbers.tolist()}
    offloads = daemon.children("_offload")
    assert offloads
    with ThreadPoolExecutor() as pool:
        for offload in offloads:
            offload.suspend()
        try:
            big = pool.submit(http.post, PREDICT, body)
            for _ in range(20):
                ask(http)
            assert not big.done()
        finally:
            for offload in offloads:
                offload.resume()
        assert big.result().status == 200
    for offload in offloads:
        # One that has been idle for long enough has ended by itself.
        with suppress(psutil.NoSuchProcess):
            offload.kill()
    assert http.post(PREDICT, body).status == 200


def test_too_many_large_requests_get_busy(http, daemon):
    """The worker is held still, so large requests pile up until the budget for them is spent."""
    size = MAX_REQUEST - 1000
    given = {"name": "a", "datatype": "FP32", "shape": [size // 8, 2], "parameters": {"binary_data_size": size}}
    text = json.dumps({"inputs": [given], "parameters": {"signature": "total"}}).encode()
    body, headers = text + bytes(size), {"Inference_Header_Content_Length": str(len(text))}
    worker = daemon.model("toolbox")["worker_pid"]
    with ThreadPoolExecutor() as pool:
        psutil.Process(worker).suspend()
        try:
            calls = [pool.submit(http.post, "/v2/models/toolbox/infer", body, **headers) for _ in range(3)]
            refused = wait_for(lambda: [call for call in calls if call.done()])
            assert "Try again" in refused[0].result().error(429)
            assert http.get("/healthz").status == 200
        finally:
            psutil.Process(worker).resume()
        assert {call.result().status for call in calls} == {200, 429}


def test_metrics_count_every_front_end(http, daemon):
    before = metrics(http)
    ask(http)
    daemon.client.predict("toolbox", np.float32([[1]]), signature="line")
    http.predict("line", inputs=[[1, 2]]).error(400)
    with suppress(LookupError):
        daemon.client.predict("made-up", np.float32([[1]]))
    after = metrics(http)
    for series, growth in {
        ("fieldmodel_requests_total", "ok", "toolbox"): 2,
        ("fieldmodel_requests_total", "invalid_input", "toolbox"): 1,
        ("fieldmodel_requests_total", "not_found", ""): 1,
        ("fieldmodel_request_seconds_count", "toolbox"): 2,
        ("fieldmodel_frontend_errors_total", "invalid_input", "http"): 1,
    }.items():
        assert after[series] - before.get(series, 0) == growth
    assert (after["fieldmodel_live_version", "toolbox"], after["fieldmodel_queued_requests", "toolbox"]) == (1, 0)
    daemon.run("update")
    assert abs(metrics(http)["fieldmodel_last_good_poll_timestamp_seconds",] - time.time()) < 60
    assert metrics(http)["fieldmodel_downloaded_bytes_total",] > 0


@pytest.mark.linux
def test_the_supervisor_loads_neither_tensorflow_nor_numpy(http, rpc, daemon):
    ask(http)
    loaded = Path(f"/proc/{daemon.process.pid}/maps").read_text()
    assert "libnghttp2" in loaded and "cygrpc" not in loaded
    assert "libtensorflow" not in loaded and "numpy" not in loaded


def test_the_libraries_are_not_imported_until_they_are_configured():
    program = "import sys, agent.daemon.daemon; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"httptools", "grpc", "google.protobuf"} & set(loaded)


@pytest.mark.linux
def test_unix_sockets_and_a_device_with_nothing_to_serve(team, devices, tmp_path):
    paths = {name: tmp_path / name for name in ("http", "grpc")}
    device = devices(team, **{name: f"unix:{path}" for name, path in paths.items()}).start()
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths.values()} == {0o660}
    for path, status in (("/healthz", b"200"), ("/readyz", b"503"), ("/v1/models/any", b"503")):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(paths["http"]))
            connection.sendall(f"GET {path} HTTP/1.1\r\nHost: anything\r\n\r\n".encode())
            assert connection.recv(4096).split()[1] == status
    rpc = Grpc(f"unix:{paths['grpc']}")
    assert rpc.call("/inference.GRPCInferenceService/ServerLive", b"") == b"\x08\x01"
    assert rpc.call("/inference.GRPCInferenceService/ServerReady", b"") == b""
    rpc.channel.close()
    device.stop()
    assert not any(path.exists() for path in paths.values())


@pytest.mark.parametrize("name", ["http", "grpc"])
def test_an_address_that_is_taken_or_public_is_explained(daemon, team, tmp_path, name):
    settings = {"store": team.store, "root": team.root, "state": tmp_path / "state", "socket": tmp_path / "sock"}
    taken = daemon.status()["listeners"][name]
    # Wine has no words for it.
    reason = "" if WINDOWS else "Address already in use"
    refusal = fieldmodel("run", *flags(**settings, **{name: taken}), expect=1).stderr
    assert f"Cannot listen at {taken}: {reason}" in refusal
    assert "--allow-remote" in fieldmodel("run", *flags(**settings, **{name: "0.0.0.0:0"}), expect=2).stderr


@pytest.mark.parametrize(
    ("text", "shown", "is_local"),
    [
        ("8501", "127.0.0.1:8501", True),
        ("localhost:1", "127.0.0.1:1", True),
        ("[::1]:1", "[::1]:1", True),
        ("unix:///run/a", f"unix:{Path('/run/a').absolute()}", True),
        ("[::]:1", "[::]:1", False),
        ("kiosk.example:1", "kiosk.example:1", False),
    ],
)
def test_addresses(text, shown, is_local):
    assert (str(Address.parse(text)), Address.parse(text).is_local) == (shown, is_local)


@pytest.mark.parametrize("text", ["localhost", "a:70000", "unix:", "http://a:1", "::1:80"])
def test_malformed_addresses(text):
    with pytest.raises(ValueError):
        Address.parse(text)


def test_a_reply_has_the_date(http):
    before = int(time.time())
    assert before <= parsedate_to_datetime(http.get("/healthz").headers["Date"]).timestamp() <= time.time()
