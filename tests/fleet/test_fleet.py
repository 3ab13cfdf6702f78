"""Reading reports, which are anyone's text."""

import json
import os
import re

import pytest

from agent.fleet import page
from agent.fleet.overview import summarise
from agent.fleet.snapshot import take_snapshot
from agent.store.folder import FolderStore
from agent.telemetry import reports
from agent.telemetry.reports import ModelReport, ShadowReport, UpdateReport, UsageReport
from model_contracts.channel import Ref
from tests.support.fleets import rejecting, running, write_raw, write_report
from tests.support.processes import fieldmodel

OLD, NEW = Ref(1, "1" * 64), Ref(2, "2" * 64)
HOSTILE = "</script><img src=x onerror=alert(1)>\x1b[2J\x9b\u202e\r\n3 devices: forged"


def test_it_shows_who_runs_what_and_groups_reasons(tmp_path):
    for number, p50 in enumerate((1, 2, 9000)):
        write_report(tmp_path, f"new-{number}", {"line": running(NEW, usage=(UsageReport(2, 100, 1, 0, p50, 9),))})
    for number in range(2):
        write_report(tmp_path, f"slow-{number}", {"line": rejecting(OLD, NEW, f"It took {number}1.5 ms.")})
    write_report(tmp_path, "nan", {"line": rejecting(OLD, NEW)}, sent=0)
    write_report(tmp_path, "trying", {"line": running(OLD, offered=2, shadow=ShadowReport(2, "running", 40, 0, 0.95))})
    write_report(tmp_path, "gone", {"line": running(OLD)}, age=86400)

    found = json.loads(fieldmodel("fleet", "--reports", tmp_path, "--json").stdout)
    (line,) = found["models"]
    assert found["counts"] == {"devices": 8, "fresh": 7, "stale": 1, "broken": 0, "drifted": 0, "pending": None}
    assert [(v["version"], v["devices"], v["stale"], v["p50_ms"]) for v in line["versions"]] == [
        (2, 3, 0, 2),
        (1, 5, 1, 0.5),
    ]
    assert [group["devices"] for group in line["rejections"]] == [["slow-0", "slow-1"], ["nan"]]
    assert {k: n for k, n in line["rollout"]["stages"].items() if n} == {"good": 3, "shadow": 1, "rejected": 3}
    table = fieldmodel("fleet", "--reports", tmp_path).stdout
    assert "Rejected, version 2, on 2 devices: slow-0, slow-1" in table
    assert re.search(r"gone +default +24 h ago, stale +line 1", table)
    assert re.search(r"nan .*clock off by -\d+ days", table)


@pytest.mark.linux
def test_broken_reports_are_listed_and_hostile_ones_stay_text(tmp_path):
    write_report(tmp_path, "good", {"line": running(NEW)})
    good = (tmp_path / reports.path_of("good")).read_bytes()
    broken = {
        "empty": (b"", "empty"),
        "cut": (good[:50], "malformed"),
        "binary": (b'{"format":1,"device":"\xff\xfe"}', "malformed"),
        "huge": (b" " * 10_000_000 + good, "larger than"),
        "deep": (b'{"format":1,"x":' + b"[" * 60_000 + b"]" * 60_000 + b"}", "nested too deeply"),
        "forged": (good, "another device"),
        "newer": (b'{"format":2}', "Upgrade"),
        "endless": (good.replace(b'"good"', b'"endless"', 1).replace(b"0.5", b"1e999"), "malformed"),
        "negative": (good.replace(b'"good"', b'"negative"', 1).replace(b"1000", b"-1"), "malformed"),
        "named": (good.replace(b'"good"', b'"named"', 1).replace(b'"line"', b'"<b>"'), "name"),
    }
    for name, (data, _) in broken.items():
        write_raw(tmp_path, name, data)
    (odd := tmp_path / "reports" / os.fsdecode(b"\x1b[31m<i>\xff")).mkdir()
    (odd / reports.FILE).write_bytes(good)
    (pipe := tmp_path / "reports/pipe").mkdir()
    os.mkfifo(pipe / reports.FILE)
    model = ModelReport(
        HOSTILE, 1, engine=HOSTILE, update=UpdateReport(2, HOSTILE, HOSTILE), shadow=ShadowReport(2, HOSTILE)
    )
    models = {"line": model, "other": rejecting(OLD, NEW, HOSTILE * 1000)}
    write_report(tmp_path, f"../../{HOSTILE}", models, problem=HOSTILE, agent=HOSTILE)

    found = summarise(take_snapshot(FolderStore(tmp_path)), {})
    problems = {each["folder"]: each["problem"] for each in found["broken"]}
    assert (found["counts"]["devices"], len(problems)) == (2, len(broken) + 1)
    assert [name for name, (_, words) in broken.items() if words not in problems[name]] == []
    table = fieldmodel("fleet", "--reports", tmp_path, "--devices", "--html", tmp_path / "page.html").stdout
    assert not re.search("[\x1b\x9b\u202e\r]|^3 devices", table, re.MULTILINE)
    assert len(table) < 10_000
    html = (tmp_path / "page.html").read_text()
    assert ("<img" in html, html.count("</script>")) == (False, 2)


def test_an_empty_or_wrong_location_is_explained(tmp_path):
    assert "There is no folder" in fieldmodel("fleet", "--reports", tmp_path / "typo", expect=1).stderr
    assert "0</b>devices" in page.render(summarise(take_snapshot(FolderStore(tmp_path)), {}))
