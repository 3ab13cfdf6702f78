import re
from datetime import datetime

import pytest

from agent.cli.terminal import plain
from agent.errors import UsageError
from agent.settings import run as settings
from agent.settings.window import UpdateWindows
from tests.support.processes import fieldmodel

SOURCE = {"store": "store", "root": "root.json"}


def test_a_flag_outranks_a_variable_which_outranks_the_file(tmp_path, monkeypatch):
    (tmp_path / "run.toml").write_text('poll = 1\nprobation = 2\nchannel = "beta"\nfollow = ["a", "b"]')
    monkeypatch.setenv("FIELDMODEL_POLL", "10")
    monkeypatch.setenv("FIELDMODEL_PROBATION", "20")
    chosen = settings.load(SOURCE | {"poll": "100"}, tmp_path / "run.toml")
    assert (chosen.poll, chosen.probation, chosen.channel, chosen.follow) == (100, 20, "beta", ("a", "b"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = 'store = "https://example.invalid/s"\r\nroot = "keys\\root.json"\r\nrate-limit = "1.5 MB"\r\n\r\n'
    (tmp_path / "run.toml").write_bytes(text.encode(encoding))
    chosen = settings.load({}, tmp_path / "run.toml")
    assert (chosen.root, chosen.rate_limit) == (tmp_path / "keys/root.json", 1_500_000)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("pol = 5", "'pol' is not a setting. Did you mean 'poll'?"),
        ("poll = -1", "poll must be a number of seconds"),
        ("poll = nan", "poll must be a number of seconds"),
        ('swap = "first"', "one of overlap, stop-first"),
        ('rate_limit = "fast"', "such as 500k"),
        ("format = 2", "Upgrade"),
        ("poll 5", "not valid TOML"),
        ("poll =\u00a05", "NO-BREAK SPACE"),
        ("poll = 5\n" + "threads = 1".encode("utf-16-le").decode(), "Add-Content"),
        ("channel = 1.10", "in quotes"),
        ("rate_limit = 5\nrate-limit = 6", "twice"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, line, words):
    (tmp_path / "run.toml").write_text(line, "utf-8")
    with pytest.raises(UsageError, match=re.escape(words)):
        settings.load(SOURCE, tmp_path / "run.toml")


@pytest.mark.parametrize("name", ["store", "reports", "proxy"])
def test_a_refusal_does_not_repeat_what_may_be_a_password(tmp_path, name):
    (tmp_path / "run.toml").write_text(f'{name} = ["https://me:hunter2@example.invalid"]')
    with pytest.raises(UsageError, match=f"{name} must be") as caught:
        settings.load(SOURCE, tmp_path / "run.toml")
    assert "hunter2" not in str(caught.value)


def test_wrong_usage_exits_with_2(tmp_path):
    assert "--store" in fieldmodel("run", expect=2).stderr
    assert "--root" in fieldmodel("run", "--store", tmp_path, expect=2).stderr
    assert "once" in fieldmodel("run", "--model", "a", "--model", "b", expect=2).stderr
    assert "--poll" in fieldmodel("run", "--model", tmp_path, "--poll", "often", expect=2).stderr


# 3 January 2027 is a Sunday.
@pytest.mark.parametrize(
    ("line", "opens"),
    [
        ("* * * * *", None),
        ("* 2-4 * * *", datetime(2027, 1, 4, 2)),
        ("* * * * 0", None),
        ("* * * * 7", None),
        ("* * * * sat-sun", None),
        ("* * * * 1-5", datetime(2027, 1, 4)),
        ("0 0 20 * tue", datetime(2027, 1, 5)),
    ],
)
def test_windows_read_like_cron(line, opens):
    assert UpdateWindows([line]).next_opening(datetime(2027, 1, 3, 12, 30, 15)) == opens


@pytest.mark.parametrize("line", ["2-4", "* 25 * * *", "* * * * someday", "* * 31 2 *"])
def test_a_wrong_window_is_refused(line):
    with pytest.raises(UsageError, match="crontab"):
        UpdateWindows([line])


def test_text_from_elsewhere_cannot_steer_the_terminal():
    assert plain("[bold]a\x1b[2J\u202eé") == r"[bold]a\x1b[2J\u202eé"
