"""When a waiter spins, on a clock that the test keeps."""

import pytest

from agent.host import spinning
from agent.host.spinning import SPIN_SECONDS, Spinner

SHORT = SPIN_SECONDS / 4
GAP = 0.01


class Waiter:
    def __init__(self, patch):
        self.now = 100.0
        # How long each offer of the core lasts.
        self.away = 1e-5
        patch.setattr(spinning, "perf_counter", lambda: self.now)
        patch.setattr(spinning, "_way_to_offer", lambda: self._offer)
        self._spinner = Spinner(self._poll, GAP)

    def wait(self, seconds):
        """For a message that comes after so long. Gives how often it offered the core."""
        self._due = self.now + seconds
        self._offers = 0
        assert self._spinner.wait(60) == (seconds < 60)
        return self._offers

    def _offer(self):
        self._offers += 1
        self.now += self.away

    def _poll(self, seconds):
        self.now = max(self.now, min(self.now + seconds, self._due))
        return self.now >= self._due


@pytest.fixture
def waiter(monkeypatch):
    return Waiter(monkeypatch)


def test_it_spins_only_while_messages_come_back_to_back(waiter):
    waits = (SHORT, SHORT, SHORT, 0.03, 0.03, 0.03, SHORT, SHORT)
    assert [waiter.wait(seconds) > 0 for seconds in waits] == [False, True, True, True, False, False, False, True]
    waiter.now += 2 * GAP
    assert waiter.wait(SHORT) == 0


def test_going_idle_costs_one_spin(waiter):
    waiter.wait(SHORT)
    assert waiter.wait(3600) * waiter.away == pytest.approx(SPIN_SECONDS, rel=0.02)
    assert waiter.wait(3600) == 0


def test_it_sleeps_once_another_has_taken_the_core(waiter):
    waiter.wait(SHORT)
    waiter.away = SHORT / 3
    assert [waiter.wait(SHORT), waiter.wait(SHORT)] == [1, 1]


def test_a_stray_delay_does_not_stop_it(waiter):
    waiter.wait(SHORT)
    waiter.away = 5
    waiter.wait(SHORT)
    waiter.away = 1e-5
    assert [waiter.wait(SHORT) > 0 for _ in range(2)] == [False, True]


def test_beside_a_program_that_keeps_the_core_few_waits_are_delayed(waiter):
    waiter.away = 0.003
    delayed = sum(waiter.wait(SHORT) for _ in range(5000))
    assert 4 < delayed < 12
