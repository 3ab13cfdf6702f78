"""Timing a call on a device that has other work to do."""

import numpy as np
import pytest

from agent.engines import timing
from agent.engines.in_place import _can_be_read_in_place


# On Windows these calls are too short for the clock of CPU time.
@pytest.mark.linux
def test_a_slow_call_now_and_then_does_not_count():
    calls = iter(range(10**6))
    measured = timing.measure(lambda: next(calls) % 3 or sum(range(50_000)), 1)
    assert measured.seconds < measured.cpu_seconds / 10


def test_a_slow_start_does_not_count_over_several_spells():
    def seconds(spells):
        calls = iter(range(10**6))
        return timing.measure(lambda: next(calls) > 300 or sum(range(5_000)), 2, spells).seconds

    assert seconds(5) < seconds(1) / 10


@pytest.mark.parametrize("offset", [0, 4, 16, 48])
def test_inputs_are_timed_where_they_can_be_read_in_place(offset):
    samples = np.arange(100_000, dtype=np.uint8)[offset : offset + 80_000].reshape(2, 200, 200)
    placed = timing.as_on_a_lane(samples)
    assert _can_be_read_in_place(placed)
    np.testing.assert_array_equal(placed, samples, strict=True)
