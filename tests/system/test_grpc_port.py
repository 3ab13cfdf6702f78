"""The gRPC port of a whole daemon: given its socket by a service manager, called by curl, and without its library."""

import socket
import subprocess
import sys

import grpc

from tests.daemon.test_service import _ACTIVATE
from tests.frontends.callers import Grpc, Http
from tests.frontends.http2_peer import framed
from tests.support.processes import COMMAND, environment, flags, wait_for

LIVE = "/inference.GRPCInferenceService/ServerLive"
YES = b"\x08\x01"


def test_callers_wait_at_a_passed_socket_while_the_daemon_restarts(team, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        settings = flags(
            store=team.store, root=team.root, state=tmp_path / "state", socket=tmp_path / "s", grpc=address
        )
        command = [sys.executable, "-Sc", _ACTIVATE, str(listener.fileno()), *COMMAND, "run", *settings]
        with grpc.insecure_channel(address) as channel:
            for _ in range(2):
                call = channel.unary_unary(LIVE).future(b"", timeout=60)
                with subprocess.Popen(command, pass_fds=[listener.fileno()], env=environment({})) as daemon:
                    try:
                        assert call.result() == YES
                    finally:
                        daemon.terminate()
                assert daemon.returncode == 0


def test_curl_can_call(team, devices):
    address = devices(team, grpc="127.0.0.1:0").start().status()["listeners"]["grpc"]
    command = ["curl", "-sS", "--noproxy", "*", "--http2-prior-knowledge", "-H", "content-type: application/grpc"]
    command += ["--data-binary", "@-", "--dump-header", "/dev/stderr", f"http://{address}{LIVE}"]
    done = subprocess.run(command, input=framed(b""), capture_output=True, check=True)
    assert done.stdout == framed(YES) and b"grpc-status: 0" in done.stderr


def test_without_the_library_the_other_doors_are_open_until_it_comes(team, devices, tmp_path):
    damaged = tmp_path / "libnghttp2.so.14"
    damaged.touch()
    device = devices(team, http="127.0.0.1:0", grpc="127.0.0.1:0")
    device.wrapper = ["env", f"LD_LIBRARY_PATH={tmp_path}"]
    status = device.start().status()
    assert list(status["listeners"]) == ["http"] and "Install the package libnghttp2-14" in str(status["warnings"])
    assert Http(status["listeners"]["http"]).get("/healthz").status == 200
    damaged.unlink()
    caller = Grpc(wait_for(lambda: device.status()["listeners"].get("grpc")))
    with caller.channel:
        assert caller.call(LIVE, b"") == YES
