"""Which sure answers are captured all the same."""

from types import SimpleNamespace

from agent.serving.observers import ObservedRequest
from agent.telemetry import recent as recent_module
from agent.telemetry.recent import RecentRequests
from tests.support.fake_workers import in_event_loop, inputs, until


def watching(*, has_drifted=False):
    served = SimpleNamespace(has_drifted=has_drifted, ledger=None, subscribe=lambda _: None)
    return RecentRequests(served, 0.5, lambda: None)


def see(recent, count):
    for serial in range(count):
        recent.observe(ObservedRequest("s", inputs(), inputs(), 0, serial=serial))


def all_due(recent):
    return [(due.request.serial, due.reason, due.rows) for due in iter(recent.take_due, None)]


def test_those_with_truth_go_first_and_after_drift_all_are_due():
    recent = watching()
    see(recent, 25)
    recent.on_truth(3, {2: None})
    recent.on_truth(99, {0: None})
    assert all_due(recent) == [(3, "feedback", [2]), (19, "sample", [])]
    see(recent := watching(has_drifted=True), 2)
    assert all_due(recent) == [(1, "drift", []), (0, "drift", [])]


@in_event_loop
async def test_the_memory_and_the_rate_are_bounded(monkeypatch):
    monkeypatch.setattr(recent_module, "_MAX_HELD", 5)
    see(recent := watching(has_drifted=True), 7)
    assert (recent.share, [serial for serial, *_ in all_due(recent)]) == (0, [6, 5, 4, 3, 2])
    await until(lambda: recent.share == 0.5)
