"""The fleet page in a real browser."""

from msgspec.structs import replace

from agent.telemetry.reports import ModelReport, UpdateReport
from model_contracts.channel import Candidate, Entry, Ref
from model_contracts.drift import DriftChart, DriftFinding, DriftReading
from tests.support.drift import readings
from tests.support.fleets import rejecting, simulate, write_raw, write_report
from tests.support.processes import fieldmodel
from tests.system.browser import chromium

HOSTILE = "</script><!--<script><img src=x onerror=\"document.title='taken'\">"


def test_the_page_of_a_large_and_partly_hostile_fleet(tmp_path):
    entry = Entry(Candidate(Ref(2, "2" * 64), 25), Ref(1, "1" * 64))
    fleet = list(simulate(entry, 10_000))
    for number, (device, models, age) in enumerate(fleet):
        drift = readings()["darker" if number % 10 == 0 else "ok"]
        write_report(tmp_path, device, {"digits": replace(models["digits"], drift=drift)}, age=age)
    darker = sum(age < 7200 for _, _, age in fleet[::10])
    finding = DriftFinding(HOSTILE, HOSTILE, HOSTILE, HOSTILE)
    drift = DriftReading("drifted", HOSTILE, (finding,), (DriftChart(HOSTILE, (HOSTILE,), (100,), (100,)),))
    other = ModelReport(HOSTILE, 1, engine=HOSTILE, update=UpdateReport(2, HOSTILE, HOSTILE), drift=drift)
    write_report(
        tmp_path, HOSTILE, {"digits": rejecting(entry.stable, entry.candidate.release, HOSTILE), "other": other}
    )
    write_raw(tmp_path, "cut-short", b'{"format": 1, "dev')
    fieldmodel("fleet", "--reports", tmp_path, "--html", tmp_path / "fleet.html")
    good = sum(m["digits"].version == 2 and m["digits"].state == "good" and age < 7200 for _, m, age in fleet)

    with chromium(tmp_path / "browser") as browser:
        browser.resize(1200, 900)
        browser.open(tmp_path / "fleet.html")
        assert browser.texts(".tile b")[::3] == ["10,001", "1"]
        assert f"{good:,} good" in browser.texts(".legend li")
        share = browser.value("['.progress .good', '.progress'].map(s => document.querySelector(s).offsetWidth)")
        assert abs(share[0] / share[1] - good / 10_001) < 0.01
        new, old = browser.value("[...document.querySelectorAll('.latency .p50')].map(bar => bar.offsetWidth)")[:2]
        assert abs(new / old - 1.4 / 1.9) < 0.05
        assert "cut-short" in browser.texts("#broken td")

        assert f"much darker than the reference, on {darker:,} of " in browser.texts(".alarms li")[0]
        assert browser.texts(".charts figcaption b")[0] == "images.brightness"
        assert HOSTILE in browser.texts(".charts figcaption b")
        # The darkened devices fill the lowest bin, where there is nothing of the reference or of the others.
        bars = "document.querySelector('.charts figure').querySelectorAll('i.{}')"
        drifted, reference, ok = (
            browser.value(f"[...{bars.format(kind)}].map(bar => bar.offsetHeight)")
            for kind in ("drifted", "reference", "ok")
        )
        assert drifted[0] > 80 and reference[0] == ok[0] == 0 and min(max(reference), max(ok)) > 10
        assert browser.value("performance.getEntriesByType('navigation')[0].domComplete") < 10_000

        assert browser.texts("#matches") == ["25 of 10,001"]
        browser.act("#more", "click")
        assert len(browser.texts("#devices tbody tr")) == 225
        browser.act("#filter", "value", "onerror")
        assert browser.texts("#devices td:first-child") == [HOSTILE]
        assert any(HOSTILE in reason for reason in browser.texts(".reasons li"))

        assert browser.value("[document.title, document.images.length, document.scripts.length]") == ["Fleet", 0, 2]
        assert browser.value("performance.getEntriesByType('resource')") == []
        assert browser.send("/se/log", type="browser") == []
        browser.resize(390, 800)
        assert browser.value("document.documentElement.scrollWidth") <= 390
