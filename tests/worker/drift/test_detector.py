"""The promised rates, on a few seeded streams of real rows. `make bench-drift` measures them at length."""

import numpy as np
import pytest

from agent.worker.drift.detector import DriftDetector, distribution_of
from agent.worker.drift.meters import Measure
from tests.support.drift import Simulation, cells, digits


@pytest.mark.parametrize("subject", [digits, cells])
@pytest.mark.parametrize("reference", [50, 200])
def test_healthy_traffic_raises_no_alarm_however_it_is_correlated(subject, reference):
    simulation = Simulation(subject(), reference, seed=1)
    for traffic in ("independent", ("scenes", 50), ("batches", 200), ("cycle", 10_000)):
        assert simulation.false_alarms(traffic, 20_000) == [], traffic


@pytest.mark.parametrize(
    ("subject", "causes"),
    [
        (digits, {"darker": "brightness", "inverted": "brightness", "blurred": "sharpness", "moved": "pattern"}),
        (cells, {"one offset": "feature", "gain down": "feature", "missing": "missing", "swapped": "feature"}),
    ],
)
def test_a_shift_that_costs_15_points_is_flagged_within_500_requests(subject, causes):
    simulations = [Simulation(subject(), 200, seed) for seed in range(3)]
    waits = []
    for shift, cause in causes.items():
        rows = subject().shifted(shift)
        measured = [(each, each.measured(rows)) for each in simulations]
        found = [each.delay(values, "independent", healthy) for each, values in measured for healthy in (0, 1000) * 2]
        assert [each for _, each in found].count(cause) >= 10, shift
        waits += (wait for wait, _ in found)
    assert np.mean(np.array(waits) <= 500) >= 0.95


def test_a_short_disturbance_is_no_alarm():
    simulation = Simulation(digits(), 200, seed=3)
    dark = simulation.measured(digits().rows * np.float32(0.2))
    detector = simulation.detector()
    for block in range(40):
        values = dark if block % 10 == 9 else simulation.healthy
        with np.errstate(all="ignore"):
            detector.add(values[simulation.draw.integers(len(values), size=32)])
        assert not detector.has_alarm


@pytest.mark.parametrize(("in_the_field", "has_alarm"), [(7, False), (16, True)])
def test_a_class_that_is_scarce_in_the_reference_is_not_taken_to_vary_less(in_the_field, has_alarm):
    """It is 10 of the reference's 200, and so many of each 32 in the field."""
    measure = Measure("scores.class.4", "class mix", "more", None, 0.01, label="4")
    detector = DriftDetector([measure], [distribution_of(measure, np.float64(np.arange(200) % 20 == 0))])
    with np.errstate(all="ignore"):
        for count in [3] * 100 + [in_the_field] * 4:
            detector.add(np.float64(np.arange(32) < count)[:, None])
    assert detector.has_alarm == has_alarm
