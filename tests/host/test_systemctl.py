"""`fieldmodel service` on Linux."""

import os

import pytest

from agent.errors import FieldmodelError
from agent.host import service

pytestmark = pytest.mark.linux


def test_installing_and_removing_are_left_to_the_package():
    with pytest.raises(FieldmodelError, match=r"Install the \.deb"):
        service.install("")
    with pytest.raises(FieldmodelError, match="install --remove"):
        service.remove()


def test_a_stop_takes_the_socket_too_and_each_lack_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FieldmodelError, match="needs systemd"):
        service.stop()
    systemctl = tmp_path / "systemctl"
    systemctl.write_text("#!/bin/sh\nexit 1")
    systemctl.chmod(0o755)
    with pytest.raises(FieldmodelError, match="not installed"):
        service.stop()
    systemctl.write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked')
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(FieldmodelError, match="sudo"):
        service.stop()
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    service.stop()
    assert (tmp_path / "asked").read_text() == "stop fieldmodel.socket fieldmodel.service\n"
