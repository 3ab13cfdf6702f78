"""When a device reports and what it says, with a folder as the reports location."""

import asyncio
import json

import numpy as np
import pytest
from msgspec.structs import replace

from agent.feedback.outputs import ScoredOutputs
from agent.ipc.worker_status import RequestCounts
from agent.serving.observers import ObservedRequest
from agent.settings.run import Settings
from agent.telemetry import reports
from agent.telemetry.reporter import Reporter, change_key, make_report
from agent.telemetry.reports import Report, UpdateReport
from model_contracts.build import FORMAT, Build
from model_contracts.channel import Ref
from model_contracts.config import Acceptance
from model_contracts.tensors import Signature, Tensor, TensorSpec
from tests.support.fleets import running
from tests.support.processes import PATIENCE

REF = Ref(1, "1" * 64)
SIGNATURE = Signature("default", (TensorSpec("x", "float32", (-1, 2)),), (TensorSpec("y", "float32", (-1, 2)),))


class Served:
    """As much of a served version as telemetry uses."""

    name = "line"
    ledger = None
    build = Build(FORMAT, (SIGNATURE,), {}, (), (), Acceptance(), labels={"y": ["no", "yes"]})
    scored_outputs = ScoredOutputs(build)

    def __init__(self, version, codes=()):
        self.version = version
        self._counts = RequestCounts()
        for code in codes:
            self._counts.count(code, 0.002)

    def counts(self):
        return self._counts

    def subscribe(self, observer):
        self.observer = observer


def status(**changes):
    model = dict.fromkeys(("pinned", "update", "shadow", "doubt")) | {"drift": {"state": "ok", "since": None}}
    model |= {"state": "good", "version": 1, "release": REF.manifest, "engine": "litert", "offered": 1, "rejected": []}
    store = dict.fromkeys(("error", "channel_error", "last_good_poll", "signed"))
    return {"store": store, "models": {"line": model | changes}}


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "state/scratch").mkdir(parents=True)
    place = {"reports": str(tmp_path / "field"), "state": tmp_path / "state", "device_id": "gate", "poll": 0.01}
    return lambda **more: Settings(**place | more)


@pytest.fixture
def sent(tmp_path):
    path = tmp_path / "field" / reports.path_of("gate")
    return lambda: path.exists() and reports.decode_report(path.read_bytes(), "gate").models["line"]


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result


def test_a_new_version_is_reported_before_the_heartbeat_with_the_usage_of_the_last(settings, sent):
    async def scenario():
        now = status()
        reporter = Reporter(settings(), lambda: now)
        reporter.went_live(Served(1, ["ok", "ok", "invalid_input"]))
        reporter.start()
        assert (await until(sent)).version == 1
        now = status(version=2)
        reporter.went_live(Served(2))
        await until(lambda: sent().version == 2)
        reporter.stop()

    asyncio.run(scenario())
    assert [(usage.version, usage.requests, usage.errors) for usage in sent().usage] == [(2, 0, 0), (1, 3, 1)]


def test_a_location_that_fails_is_a_warning_until_it_is_mended(settings, sent, tmp_path):
    async def scenario():
        (tmp_path / "field").touch()
        reporter = Reporter(settings(), status)
        reporter.start()
        (warning,) = await until(reporter.warnings)
        assert warning == f"Reports cannot be sent. {reporter.describe()['error']}"
        (tmp_path / "field").unlink()
        await until(lambda: reporter.describe()["last_sent"])
        assert reporter.warnings() == []
        reporter.stop()

    asyncio.run(scenario())
    assert sent().state == "good"


def test_reports_inside_the_store_are_warned_of(settings, tmp_path):
    assert "inside the store" in Reporter(settings(store=str(tmp_path)), status).warnings()[0]
    assert Reporter(settings(store=str(tmp_path / "fie")), status).warnings() == []


def test_the_offered_versions_rejection_is_reported_however_many_came_after(settings):
    rejected = [{"version": version, "release": "f" * 64, "reason": "x" * 999} for version in range(1, 8)]
    update = {"version": 9, "step": "downloading", "problem": None}
    model = make_report(settings(), status(offered=2, rejected=rejected, update=update), lambda _: ()).models["line"]
    assert [each.version for each in model.rejected] == [2, 5, 6, 7]
    assert (len(model.rejected[0].reason), model.update) == (reports.MAX_TEXT, UpdateReport(9, "downloading"))


@pytest.mark.parametrize(
    ("before", "after", "is_news"),
    [
        ({"requests": 0}, {"requests": 1}, True),
        ({"requests": 100}, {"requests": 999}, False),
        ({"requests": 999}, {"requests": 1000}, True),
        ({"failures": 4}, {"failures": 7}, False),
        ({"failures": 7}, {"failures": 8}, True),
        ({"state": "probation"}, {"state": "good"}, True),
        ({"update": UpdateReport(2, "downloading")}, {"update": UpdateReport(2, "building")}, False),
        ({"update": UpdateReport(2, "building")}, {"update": UpdateReport(2, "building", "No room.")}, True),
    ],
)
def test_only_news_is_sent_early(before, after, is_news):
    old = Report(1, "gate", "default", 0, 60, models={"line": running(REF, **before)})
    new = replace(old, sent=30, models={"line": running(REF, **after)})
    assert (change_key(old) != change_key(new)) == is_news


def test_status_says_when_the_allowance_for_captures_is_spent(settings):
    reporter = Reporter(settings(capture=True, capture_limit=1000), status)
    spool = reporter._capture.spool
    spool._folder.parent.mkdir(exist_ok=True)
    assert spool.add("line", 1, bytes(1000))
    assert reporter.describe()["capture_paused"]


def test_unsure_and_disputed_inputs_are_uploaded_once_each(settings, tmp_path):
    def request(first):
        x = Tensor.from_array(np.array([[first, 1], [2, 3]], np.float32))
        y = Tensor.from_array(np.array([[0.99, 0.01], [0.45, 0.55]], np.float32))
        return ObservedRequest("default", {"x": x}, {"y": y}, 0.001)

    def uploaded():
        return list(tmp_path.glob("field/captures/gate/line/1/*.npz"))

    async def scenario():
        served = Served(1)
        reporter = Reporter(settings(capture=True), status)
        reporter.went_live(served)
        reporter.start()
        served.observer.observe(request(0))
        assert served.observer.share == 0
        for first in (5, 5, 6):
            reporter.disagreed(served, 2, request(first), request(first).outputs, [0])
        await until(lambda: len(uploaded()) >= 3 and served.observer.share > 0)
        assert (reporter.describe()["captured"], reporter.warnings()) == (3, [])
        assert not reporter.describe()["capture_paused"]
        reporter.stop()

    asyncio.run(scenario())
    found = sorted(
        (json.loads(file["about.json"])["reason"], file["inputs/x"].tolist()) for file in map(np.load, uploaded())
    )
    assert found == [("disagreement", [[5, 1]]), ("disagreement", [[6, 1]]), ("low confidence", [[2, 3]])]
