"""What `fleet` makes of devices' readings of drift."""

import json
import time
from datetime import UTC, datetime

import msgspec
import pytest
from msgspec.structs import replace

from agent.fleet import page
from agent.fleet.overview import summarise
from agent.fleet.snapshot import take_snapshot
from agent.store.folder import FolderStore
from agent.telemetry import reports
from model_contracts import drift
from model_contracts.channel import Ref
from model_contracts.drift import DriftChart, DriftFinding, DriftReading
from tests.support.drift import readings
from tests.support.fleets import rejecting, running, write_raw, write_report
from tests.support.processes import fieldmodel

LIVE = Ref(1, "1" * 64)
DAY = 86400


def write_fleet(folder, since=None, **counts):
    for kind, count in counts.items():
        for number in range(count):
            reading = replace(readings()[kind], since=since)
            write_report(folder, f"{kind}-{number}", {"digits": running(LIVE, drift=reading)})


def drift_of(folder):
    return summarise(take_snapshot(FolderStore(folder)), {})["models"][0]["drift"]


def test_an_alarm_says_what_where_and_since_when(tmp_path):
    began = time.time() - 3 * DAY
    write_fleet(tmp_path, began, ok=184, darker=14, frozen=1)
    write_report(tmp_path, "older agent", {"digits": running(LIVE)})
    write_report(tmp_path, "gone", {"digits": running(LIVE, drift=readings()["inverted"])}, age=DAY)
    found = drift_of(tmp_path)
    weekday = f"{datetime.fromtimestamp(began, UTC):%A}"
    assert found["states"] == {"ok": 184, "drifted": 15, "unknown": 1}
    assert [(alarm["text"], alarm["scope"]) for alarm in found["alarms"]] == [
        (f"Images are much darker than the reference, on 14 of 200 devices, since {weekday}.", "group"),
        (f"Images are frozen: each is the same as the last, on 1 of 200 devices, since {weekday}.", "device"),
    ]
    chart = found["charts"][0]
    assert (chart["measure"], chart["ok"]["devices"], chart["drifted"]["devices"]) == ("images.brightness", 184, 15)
    assert (chart["reference"][0], chart["ok"]["shares"][0], chart["drifted"]["shares"][0] > 60) == (0, 0, True)


@pytest.mark.parametrize(
    ("counts", "scope"),
    [
        ({"ok": 9, "darker": 1}, "device"),
        ({"ok": 1, "darker": 2}, "fleet"),
        ({"darker": 1}, "unknown"),
        ({"frozen": 3}, "device"),
    ],
)
def test_one_bad_camera_is_told_from_a_change_in_the_world(tmp_path, counts, scope):
    write_fleet(tmp_path, **counts)
    assert [alarm["scope"] for alarm in drift_of(tmp_path)["alarms"]] == [scope]


def test_a_wrong_clock_does_not_move_the_start(tmp_path):
    reading = replace(readings()["darker"], since=1000)
    write_report(tmp_path, "gate", {"digits": running(LIVE, drift=reading)}, sent=1000 + 20 * DAY)
    since = datetime.fromisoformat(drift_of(tmp_path)["alarms"][0]["since"]).timestamp()
    assert since == pytest.approx(time.time() - 20 * DAY, abs=120)


def test_check_fails_only_on_an_alarm(tmp_path):
    write_fleet(tmp_path, ok=2)
    assert "Drift: 2 ok." in fieldmodel("fleet", "--reports", tmp_path, "--check").stdout
    write_fleet(tmp_path, inverted=1)
    shown = fieldmodel("fleet", "--reports", tmp_path, "--check", expect=1).stdout
    assert "Drifted: Images are much brighter than the reference, on 1 of 3 devices" in shown
    assert "inverted-0. The trouble is local" in shown
    assert json.loads(fieldmodel("fleet", "--reports", tmp_path, "--json").stdout)["counts"]["drifted"] == 1


def test_a_malformed_reading_breaks_only_its_own_report(tmp_path):
    write_fleet(tmp_path, ok=1)
    write_report(tmp_path, "bare", {"digits": running(LIVE, drift=DriftReading("drifted"))})
    data = (tmp_path / reports.path_of("ok-0")).read_bytes().replace(b"ok-0", b"odd")
    write_raw(tmp_path, "odd", data.replace(b'"field":[', b'"field":[1,', 1))
    overview = summarise(take_snapshot(FolderStore(tmp_path)), {})
    assert [each["folder"] for each in overview["broken"]] == ["odd"]
    assert "Its traffic is unlike the reference, on 1 of 2 devices" in page.render(overview)


def test_the_largest_report_of_one_model_is_under_16_kb():
    name, sentence = "n" * drift.MAX_NAME, "s" * drift.MAX_SENTENCE
    # A bin is named by a label, cut to 32 characters, or by a number.
    chart = DriftChart(name, ("b" * 32,) * 13, (100,) * 13, (100,) * 13)
    finding = DriftFinding("confidence", name, "higher", sentence)
    reading = DriftReading("drifted", sentence, (finding,) * drift.MAX_FINDINGS, (chart,) * drift.MAX_CHARTS)
    model = rejecting(LIVE, Ref(2, "2" * 64), "r" * reports.MAX_TEXT)
    model = replace(model, rejected=model.rejected * 4, doubt="d" * reports.MAX_TEXT, drift=reading)
    report = reports.Report(reports.FORMAT, "d" * 100, "default", 0, 0, models={"m" * 100: model})
    assert len(reports.encode_report(report)) < 12_000
    crowded = reports.encode_report(replace(report, models={f"m{number}": model for number in range(100)}))
    assert msgspec.json.decode(crowded, type=reports.Report).models["m0"].drift.findings == (finding,)
    assert len(crowded) < reports.MAX_BYTES
