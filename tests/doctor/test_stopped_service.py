"""systemd starts a stopped service as soon as anyone calls its socket."""

import select
import socket

import pytest

from agent.doctor import service
from agent.doctor.findings import CheckContext
from agent.host import conventions
from agent.settings.run import Settings

pytestmark = pytest.mark.linux


@pytest.mark.parametrize(("state", "is_called"), [("inactive", False), ("failed", False), ("active", True)])
def test_the_socket_of_a_stopped_service_is_not_called(tmp_path, monkeypatch, state, is_called):
    systemctl = tmp_path / "systemctl"
    systemctl.write_text(f"#!/bin/sh\necho {state}\n")
    systemctl.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(conventions, "SERVICE_SOCKET", tmp_path / "sock")
    monkeypatch.setattr(service, "_TIMEOUT_SECONDS", 0.05)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "sock"))
        listener.listen()
        (finding,) = service.daemon(CheckContext(Settings(socket=tmp_path / "sock"), is_service=True))
        assert bool(select.select([listener], [], [], 0)[0]) == is_called
    assert (finding.text == "The service is stopped.") != is_called
