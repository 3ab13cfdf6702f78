"""What the doctor says of an installed service, whose files are here in a folder of the test's own."""

import pytest

from agent.doctor import service
from agent.doctor.findings import CheckContext
from agent.host import users
from agent.settings import paths
from agent.settings.run import Settings

pytestmark = pytest.mark.linux


@pytest.fixture
def config(tmp_path, monkeypatch):
    path = tmp_path / "fieldmodel.toml"
    path.write_text("store = 'store'\nroot = 'root.json'")
    (tmp_path / "root.json").touch()
    for module in (service, paths):
        monkeypatch.setattr(module, "SERVICE_CONFIG", path)
    monkeypatch.setattr(paths, "SYSTEM_STATE", tmp_path / "state")
    monkeypatch.setattr(paths, "_HIDDEN_FROM_SERVICE", (str(tmp_path / "home"),))
    monkeypatch.setattr(users, "may", lambda *_: True)
    return path


def said(findings):
    return [f"{each.level}: {each.text} {each.fix}" for each in findings]


def configuration():
    return said(service.configuration({}, None)[1])


def test_with_no_flags_the_services_own_settings_are_checked(config):
    credentials = config.with_name("credentials")
    credentials.touch(0o600)
    context, (finding,) = service.configuration({}, None)
    assert (context.is_service, finding.level) == (True, "ok")
    assert (context.settings.state, context.settings.credentials) == (paths.SYSTEM_STATE, credentials)
    credentials.chmod(0o644)
    assert "chmod 600" in configuration()[0]


def test_a_lost_configuration_points_to_its_copy(config):
    config.rename(config.with_name(".enabled"))
    assert "last-good.toml" in configuration()[0]


def test_what_systemd_hides_or_refuses(config, tmp_path):
    config.write_text("store = 'home/store'\nroot = 'root.json'")
    paths.SYSTEM_STATE.symlink_to(tmp_path)
    link, hidden = configuration()
    assert "systemd refuses" in link
    assert f"cannot see {tmp_path}/home/store" in hidden


def test_the_fix_names_the_file_or_the_folder_that_keeps_the_service_out(config, tmp_path, monkeypatch):
    root = tmp_path / "root.json"
    closed = {root}
    monkeypatch.setattr(users, "may", lambda _user, _group, _test, path: path not in closed)
    assert f"chmod -R g+rX {root}`" in configuration()[0]
    closed.add(tmp_path)
    assert f"chmod a+x {tmp_path}`" in configuration()[0]


def test_a_daemon_that_is_down_is_a_failure_only_for_the_service(tmp_path):
    settings = Settings(socket=tmp_path / "none.sock")
    (by_hand,) = service.daemon(CheckContext(settings))
    (installed,) = service.daemon(CheckContext(settings, is_service=True))
    assert (by_hand.level, installed.level) == ("warning", "failed")
    assert "systemctl restart" in installed.fix


def status(error=None, warnings=(), **changes):
    model = {"state": "good", "version": 1, "offered": 2, "update": None, "rejected": []} | changes
    return {"models": {"line": model}, "store": {"location": "store", "error": error}, "warnings": warnings}


@pytest.mark.parametrize(("version", "level"), [(1, "warning"), (None, "failed")])
@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ({"update": {"version": 2, "problem": "No room."}}, "line version 2 is held up. No room."),
        ({"rejected": [{"version": 2, "reason": "NaN."}]}, "line version 2 was rejected. NaN."),
        ({"error": "No route."}, "Its last poll failed. No route."),
    ],
)
def test_trouble_is_a_failure_only_if_nothing_answers(version, level, trouble, words):
    _, found = said(service.status_findings(status(version=version, **trouble), is_service=False))
    assert found.startswith(f"{level}: {words}")


def test_a_rejection_that_is_past_and_an_update_under_way_are_no_trouble():
    past = status(rejected=[{"version": 0, "reason": "NaN."}], update={"version": 2, "problem": None})
    assert said(service.status_findings(past, is_service=False)) == ["ok: It answers, and serves line version 1. None"]


def test_reports_that_systemd_keeps_from_being_written():
    shut_out = status(warnings=["Reports cannot be sent. Read-only file system."])
    assert "ReadWritePaths" in said(service.status_findings(shut_out, is_service=True))[1]
    assert "ReadWritePaths" not in said(service.status_findings(shut_out, is_service=False))[1]
