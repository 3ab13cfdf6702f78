"""The parts of the Windows service that need no service to be installed. tests/windows has the rest."""

import logging
import subprocess
import sys

import pytest

from agent.errors import FieldmodelError, PermissionDenied
from agent.host import service
from agent.host.windows import access, service_folder, service_log, users

pytestmark = pytest.mark.windows


@pytest.mark.parametrize("command", [service.start, service.stop, service.remove, lambda: service.install("")])
def test_without_elevation_each_command_says_how_to_get_it(command, monkeypatch):
    monkeypatch.setattr(users, "is_root", lambda: False)
    with pytest.raises(PermissionDenied, match="Run as administrator"):
        command()


def test_only_administrators_and_the_service_are_left_with_rights(tmp_path, monkeypatch):
    """Wine keeps no access lists, so this looks at what is asked for."""
    written = []
    monkeypatch.setattr(access, "write", lambda path, sddl: written.append((path, access.Security.parse(sddl))))
    folder = tmp_path / "fieldmodel"
    service_folder.prepare(folder, [folder / "state"])
    lists = {path: security for path, security in written if security.entries}
    for path, rights in ((folder, "FRFX"), (folder / "state", "FA")):
        assert (lists[path].owner, lists[path].is_protected) == ("BA", True)
        given = {entry.sid: entry.rights for entry in lists[path].entries}
        assert given == {"BA": "FA", "SY": "FA", users.service_sid("fieldmodel"): rights}


def test_what_another_user_put_there_beforehand_is_refused(tmp_path, monkeypatch):
    planted = tmp_path / "state/state.json"
    planted.parent.mkdir()
    planted.touch()
    read = access.read
    stranger = "S-1-5-21-1-2-3-1001"
    monkeypatch.setattr(access, "read", lambda path: read(path)._replace(owner=stranger if path == planted else "BA"))
    with pytest.raises(FieldmodelError, match=r"state\.json belongs to another user.*takeown"):
        service_folder.prepare(tmp_path, [planted.parent])


def test_the_log_is_rotated_even_while_someone_follows_it(tmp_path, monkeypatch):
    monkeypatch.setattr(service_log, "_LARGEST_FILE", 1)
    path = tmp_path / "fieldmodel.log"
    handler = service_log.FileHandler(path)
    with path.open("a") as stream, path.open():
        handler.setStream(stream)
        for number in range(7):
            handler.emit(logging.makeLogRecord({"msg": f"line {number}"}))
    kept = {each.name: each.read_text().strip() for each in tmp_path.iterdir()}
    assert kept == {"fieldmodel.log": "line 6"} | {f"fieldmodel.{age}.log": f"line {6 - age}" for age in range(1, 5)}


def test_a_service_that_hangs_is_ended_and_shows_where():
    hang = (
        "import time; from agent.host.windows import service\n"
        "service._handle, service._WATCHDOG_SECONDS = 0, 0.1\n"
        "def stuck(): time.sleep(600)\n"
        "service.report_alive(); stuck()"
    )
    done = subprocess.run([sys.executable, "-c", hang], capture_output=True, text=True)
    assert done.returncode == 1
    assert "in stuck" in done.stderr
