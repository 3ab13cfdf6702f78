"""Measures the drift detector on seeded streams of real rows: false alarms, delays, and cost. See docs/drift.md."""

import argparse
import time
import tracemalloc
from collections import Counter

import numpy as np

from tests.support.drift import Simulation, cells, digits

REQUESTS_A_DAY = 10_000
_DAYS_A_DEVICE = 10
_REFERENCES = (50, 200)
_TRAFFIC = {
    "independent": "independent",
    "one scene for 50 requests": ("scenes", 50),
    "one class for 200 requests": ("batches", 200),
    "a daily cycle": ("cycle", REQUESTS_A_DAY),
}
_SUBJECTS = {"pictures": digits, "rows": cells}


def false_alarms(days: int) -> None:
    print(
        f"False alarms in {days} device-days each, of {REQUESTS_A_DAY:,} requests. Each device has its own reference."
    )
    for name, subject in _SUBJECTS.items():
        for rows in _REFERENCES:
            found: dict[str, list[str]] = {title: [] for title in _TRAFFIC}
            for seed in range(days // _DAYS_A_DEVICE):
                simulation = Simulation(subject(), rows, seed)
                for title, traffic in _TRAFFIC.items():
                    found[title] += simulation.false_alarms(traffic, _DAYS_A_DEVICE * REQUESTS_A_DAY)
            for title, causes in found.items():
                print(f"  {name}, reference of {rows}, {title}: {len(causes)}", dict(Counter(causes)) or "", flush=True)


def delays(runs: int) -> None:
    print(f"Of {runs} runs, those flagged within 500 requests, the median delay, and the usual first cause.")
    for name, make in _SUBJECTS.items():
        subject = make()
        print(f"{name}: accuracy {subject.accuracy(subject.rows):.1%}")
        simulations = {rows: [Simulation(subject, rows, seed) for seed in range(runs // 5)] for rows in _REFERENCES}
        for shift in subject.shifts:
            shifted = subject.shifted(shift)
            if shifted is None:
                print(f"  {shift}: never costs 15 points")
                continue
            print(f"  {shift}, accuracy {subject.accuracy(shifted):.0%}")
            for rows, each in simulations.items():
                measured = [(simulation, simulation.measured(shifted)) for simulation in each]
                cells_of_row = []
                for title, traffic, healthy in (
                    ("later", "independent", 1000),
                    ("from the start", "independent", 0),
                    ("in scenes of 10", ("scenes", 10), 3000),
                ):
                    found = [s.delay(values, traffic, healthy) for s, values in measured for _ in range(5)]
                    waits = np.array([wait for wait, _ in found])
                    cause = Counter(cause for _, cause in found).most_common(1)[0][0]
                    cells_of_row.append(f"{title} {np.mean(waits <= 500):.0%}, {np.median(waits):.0f}, {cause}")
                print(f"    reference of {rows}: {'; '.join(cells_of_row)}", flush=True)


def cost(requests: int = 4000) -> None:
    """The worker's CPU time for a request, with and without a watcher, taken in turns."""
    for name, make in _SUBJECTS.items():
        subject = make()
        profile = subject.rig().profile(subject.rows[:200])
        tracemalloc.start()
        watched = subject.rig().watch(profile)
        watched.send(subject.rows)
        memory = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        plain = subject.rig()
        # For each request and rig: until the answer, and in all.
        spent = np.zeros((requests, 2, 2))
        for number, row in enumerate(np.random.default_rng(0).integers(len(subject.rows), size=requests)):
            for place, rig in [(0, watched), (1, plain)][:: 1 if number % 2 else -1]:
                started = time.thread_time()
                rig.call(subject.rows[row : row + 1])
                spent[number, place] = rig.answered_at - started, time.thread_time() - started
        median, plain_median = 1e6 * np.median(spent[:, :, 0], 0)
        mean, plain_mean = 1e6 * spent[:, :, 1].mean(0)
        print(
            f"{name}: a median of {median:.1f} µs of CPU until the answer, against {plain_median:.1f} unwatched; "
            f"{mean - plain_mean:.1f} µs more in all for each request; {memory / 1e6:.2f} MB at the peak"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=250, help="device-days for each kind of traffic, or 0")
    parser.add_argument("--runs", type=int, default=100, help="runs of each shift, or 0")
    options = parser.parse_args()
    cost()
    if options.runs:
        delays(options.runs)
    if options.days:
        false_alarms(options.days)


if __name__ == "__main__":
    main()
