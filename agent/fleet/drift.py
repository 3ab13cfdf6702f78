"""Sums up what a model's devices say of drift: which have drifted and in what, and the field beside the reference.

One device cannot tell a dirty lens from a change of season. The fleet can, by how many others say the same.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from statistics import median_low
from typing import Any, NamedTuple

from agent.fleet.formatting import count
from agent.fleet.snapshot import FleetDevice
from agent.telemetry.reports import ModelReport, clip
from model_contracts.drift import DEVICE_FAULTS, DriftChart, DriftFinding, DriftReading

STATES = ("ok", "drifted", "unknown")
_MAX_CHARTS = 8
# Of the devices that can judge: with no more than the first share it is their own trouble, and from the second it is
# the world's.
_FEW = 0.02
_MOST = 0.5
_ADVICE = {
    "device": "The trouble is local: look at the camera or sensor, and at what feeds the model there.",
    "group": "The others do not show it: look at what these have in common, such as a site or a make of sensor.",
    "fleet": "Most devices show it, so the world has changed, or something that they all share. "
    "The model may need training on recent data.",
    "unknown": "There is no other device to tell a local fault from a change in the world.",
}


class _Reporting(NamedTuple):
    device: FleetDevice
    version: int | None
    reading: DriftReading


def summarise(members: Sequence[tuple[FleetDevice, ModelReport]], now: float) -> dict[str, Any]:
    """Of one model on one channel. A stale report may tell of trouble that is long over, so it is left out."""
    fresh = [
        _Reporting(device, model.version, model.drift or DriftReading("unknown"))
        for device, model in members
        if not device.stale
    ]
    states: Counter[str] = Counter(each.reading.state for each in fresh)
    judging = states["ok"] + states["drifted"]
    groups = _by_cause([each for each in fresh if each.reading.state == "drifted"])
    reasons = Counter(each.reading.summary for each in fresh if each.reading.state == "unknown")
    return {
        "states": {state: states[state] for state in STATES},
        "alarms": [_alarm(group, judging, len(fresh), now) for group in groups],
        "unknown_because": next((reason for reason, _ in reasons.most_common(2) if reason), None),
        "charts": _charts(fresh, [group[0][0].measure for group in groups]),
    }


def _by_cause(drifted: list[_Reporting]) -> list[list[tuple[DriftFinding, _Reporting]]]:
    """Each device once, the largest group first.

    When many readings move together, chance decides which comes first on each device. So a device goes with the
    commonest of its findings that has the same cause as its first.
    """

    def key(finding: DriftFinding) -> tuple[str, str, str]:
        return finding.cause, finding.measure, finding.direction

    def alike(each: _Reporting) -> list[DriftFinding]:
        findings = each.reading.findings or (DriftFinding("", "", "", "Its traffic is unlike the reference"),)
        return [finding for finding in findings if finding.cause == findings[0].cause]

    counts = Counter(key(finding) for each in drifted for finding in alike(each))
    groups = defaultdict(list)
    for each in drifted:
        finding = max(alike(each), key=lambda finding: (counts[key(finding)], key(finding)))
        groups[key(finding)].append((finding, each))
    return sorted(groups.values(), key=lambda group: -len(group))


def _alarm(group: list[tuple[DriftFinding, _Reporting]], judging: int, fresh: int, now: float) -> dict[str, Any]:
    finding = group[0][0]
    text = Counter(each.text for each, _ in group).most_common(1)[0][0]
    # By the store's clock. The median, since a device's own may have been set meanwhile.
    since = median_low(_began(each, now) for _, each in group)
    scope = _scope(finding.cause, len(group), judging)
    return {
        "cause": finding.cause,
        "measure": finding.measure,
        "direction": finding.direction,
        "text": f"{text}, on {len(group):,} of {count(fresh)}, since {_when(since, now)}.",
        "scope": scope,
        "advice": _ADVICE[scope],
        "since": datetime.fromtimestamp(since, UTC).isoformat(timespec="seconds"),
        "devices": [clip(each.device.report.device, 200) for _, each in group],
    }


def _began(each: _Reporting, now: float) -> float:
    device = each.device
    began = device.written if each.reading.since is None else each.reading.since - device.clock_error
    return max(min(began, now), 0)


def _scope(cause: str, drifted: int, judging: int) -> str:
    if cause in DEVICE_FAULTS:
        return "device"
    if judging == 1:
        return "unknown"
    if drifted <= max(1, _FEW * judging):
        return "device"
    return "fleet" if drifted >= _MOST * judging else "group"


def _when(then: float, now: float) -> str:
    at = datetime.fromtimestamp(then, UTC)
    days = (datetime.fromtimestamp(now, UTC).date() - at.date()).days
    if days == 0:
        return f"{at:%H:%M} UTC today"
    return f"{at:%A}" if days < 7 else f"{at.day} {at:%B %Y}"


def _charts(fresh: list[_Reporting], alarmed: list[str]) -> list[dict[str, Any]]:
    """For each version and measure, the mean of the devices that are ok and of those that have drifted."""
    fields: defaultdict[tuple[int | None, DriftChart], dict[str, list[tuple[int, ...]]]]
    fields = defaultdict(lambda: {"ok": [], "drifted": []})
    for each in fresh:
        for chart in each.reading.charts if each.reading.state != "unknown" else ():
            reference = DriftChart(chart.measure, chart.bins, chart.reference, chart.reference)
            fields[each.version, reference][each.reading.state].append(chart.field)
    places = {measure: place for place, measure in reversed(list(enumerate(alarmed)))}

    def importance(key: tuple[int | None, DriftChart]) -> tuple[int, int]:
        place = places.get(key[1].measure) if fields[key]["drifted"] else None
        return len(alarmed) if place is None else place, -sum(map(len, fields[key].values()))

    return [
        {
            "version": version,
            "measure": chart.measure,
            "bins": list(chart.bins),
            "reference": list(chart.reference),
            **{state: _mean(rows) for state, rows in fields[version, chart].items()},
        }
        for version, chart in sorted(fields, key=importance)[:_MAX_CHARTS]
    ]


def _mean(rows: list[tuple[int, ...]]) -> dict[str, Any] | None:
    if not rows:
        return None
    return {"devices": len(rows), "shares": [round(sum(column) / len(rows), 1) for column in zip(*rows, strict=True)]}
