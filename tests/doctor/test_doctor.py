import json
import re
import time

import pytest

from agent.doctor.checks import run_checks
from agent.host import conventions
from agent.settings import run as settings
from agent.settings.template import commented
from tests.support.processes import fieldmodel
from tests.support.releases import Team

QUICK = ("configuration", "store", "trust", "clock", "disk", "memory")


def problems(flags, config=None):
    found = run_checks({name: str(value) for name, value in flags.items()}, config, QUICK)
    return {topic: f"{f.level}: {f.text} {f.fix}" for topic, f in found if f.level in ("warning", "failed")}


def test_a_sound_device_passes_and_is_left_as_it_was(field):
    team, device = field(1)
    # The daemon would mend this; we must not, since we may be another user.
    (device.state / "state.copy.json").unlink()
    before = {path: path.stat().st_mtime_ns for path in device.state.rglob("*")}
    flags = ("--store", team.store, "--root", team.root, "--state", device.state)
    report = json.loads(device.run("doctor", *QUICK, "daemon", "confinement", *flags, "--json").stdout)
    levels = {finding["topic"]: finding["level"] for finding in report["findings"]}
    assert report["ok"]
    assert [levels[topic] for topic in ("configuration", "store", "trust", "clock")] == ["ok"] * 4
    assert (levels["daemon"], len(levels)) == ("warning", 8)
    assert before == {path: path.stat().st_mtime_ns for path in device.state.rglob("*")}


@pytest.mark.parametrize(
    ("change", "topic", "words"),
    [
        ({"window": "at night"}, "configuration", "failed: The window .*Write minute, hour"),
        ({"store": "{tmp}/nowhere"}, "store", "failed: .*store's location"),
        ({"root": "{tmp}/lost.json"}, "trust", "failed: Cannot read the root file.*Put a readable copy"),
        ({"root": "{tmp}/other/keys/root.json"}, "trust", "failed: .*wrong signature.*belongs to this store"),
        ({"follow": "lien"}, "trust", "failed: .*no model 'lien'.*Correct `follow`"),
        ({"state": "{tmp}/other/keys/root.json/state"}, "disk", "failed: .*cannot be written to.*another `state`"),
        ({"build_memory": "100M"}, "memory", "warning: .*Raise `build_memory`"),
    ],
)
def test_each_fault_is_named_with_its_fix(team, tmp_path, change, topic, words):
    Team(tmp_path / "other").init()
    flags = {"store": team.store, "root": team.root, "state": tmp_path / "state"}
    assert re.match(words, problems(flags | {key: text.format(tmp=tmp_path) for key, text in change.items()})[topic])


@pytest.mark.parametrize(
    ("days", "topic", "words"), [(-400, "clock", conventions.SET_CLOCK), (25, "trust", "store refresh")]
)
def test_a_clock_that_is_behind_and_signatures_that_run_out(tmp_path, monkeypatch, days, topic, words):
    team = Team(tmp_path / "team").init(expires_days=30)
    moment = time.time() + days * 86400
    monkeypatch.setattr(time, "time", lambda: moment)
    assert words in problems({"store": team.store, "root": team.root, "state": tmp_path})[topic]


def test_a_failure_exits_with_1(tmp_path):
    (tmp_path / "run.toml").write_text(commented())
    shown = fieldmodel("doctor", "configuration", "--config", tmp_path / "run.toml", expect=1).stdout
    assert re.search(r"failed +configuration +.* names no store.\n +Fix: Set `store` and `root`", shown)


def test_a_file_with_no_root_is_told_so_in_its_own_terms(tmp_path):
    (tmp_path / "run.toml").write_text("store = 'store'")
    assert "names no root file. Set `root`" in problems({}, tmp_path / "run.toml")["configuration"]


def test_every_line_of_the_commented_configuration_can_be_uncommented(tmp_path):
    (tmp_path / "run.toml").write_text(re.sub(r"(?m)^#(?=\w)", "", commented()))
    assert settings.KINDS.keys() - settings.gather({}, tmp_path / "run.toml").keys() == {
        "state",
        "socket",
        "credentials",
        "reports_credentials",
    }
