"""Summarises a snapshot of the fleet. `fleet --json` prints the result; the table and the page are drawn from it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from statistics import median, median_high, mode
from typing import Any

import msgspec

from agent.fleet import accuracy, drift
from agent.fleet.accepted import AcceptedDevices
from agent.fleet.snapshot import FleetDevice, FleetSnapshot
from agent.telemetry.reports import ModelReport, ShadowReport, UsageReport, clip
from model_contracts.channel import Channel, Entry

FORMAT = 1
STAGES = ("good", "probation", "shadow", "updating", "rejected", "stale")
_WORD = 40
# How long a cache may fairly keep a change from a device.
_CACHE_SECONDS = 3600
_FIGURE = re.compile(r"\b[0-9a-f]{12,}\b|\d+(?:[.,]\d+)*(?:e[-+]?\d+)?")

_Member = tuple[FleetDevice, ModelReport]


def summarise(
    snapshot: FleetSnapshot,
    channels: Mapping[str, Channel],
    only_model: str | None = None,
    only_channel: str | None = None,
    *,
    accepted: AcceptedDevices | None = None,
    store_signed: float = 0,
) -> dict[str, Any]:
    """`channels`, `accepted` and `store_signed` are the store's, if it was read.

    Without them, the goal is the newest version on offer, and the store is as new as most devices have seen it.
    """
    devices = [
        device
        for device in snapshot.devices
        if only_channel in (None, device.report.channel) and only_model in (None, *device.report.models)
    ]
    groups: defaultdict[tuple[str, str], list[_Member]] = defaultdict(list)
    for device in devices:
        for name, model in device.report.models.items():
            if only_model in (None, name):
                groups[name, device.report.channel].append((device, model))
    stale = sum(device.stale for device in devices)
    newest = store_signed or median_high([each.report.store_signed or 0 for each in snapshot.devices] or [0])
    shown = [_device(device, snapshot.taken, only_model, newest, accepted) for device in devices]
    troubles = ((None, each["problem"], device) for device, each in zip(devices, shown, strict=True) if each["problem"])
    return {
        "format": FORMAT,
        "location": snapshot.location,
        "taken": _iso_time(snapshot.taken),
        "counts": {
            "devices": len(devices),
            "fresh": len(devices) - stale,
            "stale": stale,
            "broken": len(snapshot.broken),
            "drifted": sum(not each["stale"] and _has_drifted(each) for each in shown),
            "pending": None if accepted is None else sum(not each["accepted"] for each in shown),
        },
        "models": [
            {"name": name, "channel": channel}
            | _model(members, channels.get(channel, Channel()).models.get(name))
            | {"drift": drift.summarise(members, snapshot.taken)}
            for (name, channel), members in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))
        ],
        "problems": _by_reason(troubles),
        "devices": shown,
        "broken": [{"folder": each.folder, "problem": each.problem} for each in snapshot.broken],
    }


def _has_drifted(device: dict[str, Any]) -> bool:
    return any(model["drift"] and model["drift"]["state"] == "drifted" for model in device["models"].values())


def _model(members: list[_Member], entry: Entry | None) -> dict[str, Any]:
    shadows: defaultdict[int, list[ShadowReport]] = defaultdict(list)
    for _, model in members:
        if model.shadow:
            shadows[model.shadow.version].append(model.shadow)
    stuck = ((m.update.version, m.update.problem, d) for d, m in members if m.update and m.update.problem)
    waiting = ((m.shadow.version, m.shadow.waiting, d) for d, m in members if m.shadow and m.shadow.waiting)
    return {
        "devices": len(members),
        "rollout": _rollout(members, entry),
        "versions": _versions(members),
        "shadow": [_trials(version, shadows[version]) for version in sorted(shadows, reverse=True)],
        "rejections": _by_reason((r.version, r.reason, device) for device, m in members for r in m.rejected),
        "problems": _by_reason([*stuck, *waiting]),
        "doubts": _by_reason((m.version, m.doubt, device) for device, m in members if m.doubt),
    }


def _rollout(members: list[_Member], entry: Entry | None) -> dict[str, Any] | None:
    """How far the newest version has come, among the devices that are offered it."""
    following = [(device, model) for device, model in members if not model.pinned]
    about: dict[str, Any]
    if entry and entry.releases():
        candidate = entry.candidate
        version = entry.releases()[0].version
        about = {"candidate": bool(candidate), "percent": candidate.percent if candidate else 100}
        offered = [
            (device, model) for device, model in following if not candidate or candidate.includes(device.report.device)
        ]
    else:
        # A stale report may still name a release that has been withdrawn since.
        recent = [(device, model) for device, model in following if not device.stale] or following
        version = max((model.offered or 0 for _, model in recent), default=0)
        about = {"candidate": None, "percent": None}
        offered = [(device, model) for device, model in following if model.offered == version]
    if not version:
        return None
    stages = Counter(_stage(device, model, version) for device, model in offered)
    return {"version": version, **about, "offered": len(offered), "stages": {stage: stages[stage] for stage in STAGES}}


def _stage(device: FleetDevice, model: ModelReport, version: int) -> str:
    if any(rejected.version == version for rejected in model.rejected):
        return "rejected"
    if device.stale:
        return "stale"
    if model.version == version and model.state in ("good", "probation"):
        return model.state
    trying = model.shadow and (model.shadow.version, model.shadow.outcome) == (version, "running")
    return "shadow" if trying else "updating"


def _versions(members: list[_Member]) -> list[dict[str, Any]]:
    running: defaultdict[int | None, list[_Member]] = defaultdict(list)
    used: defaultdict[int | None, list[UsageReport]] = defaultdict(list)
    for device, model in members:
        running[model.version].append((device, model))
        if not device.stale:
            for usage in model.usage:
                used[usage.version].append(usage)
    heard = [model for device, model in members if not device.stale and model.feedback]
    scored = {each.version for model in heard for each in model.feedback}
    return [
        {
            "version": version,
            "devices": len(running[version]),
            "stale": sum(device.stale for device, _ in running[version]),
            "engines": dict(Counter(clip(m.engine, _WORD) for _, m in running[version] if m.engine).most_common(5)),
            "notes": mode([clip(m.notes) for _, m in running[version] if m.notes] or [None]),
            "requests": sum(usage.requests for usage in used[version]),
            "errors": sum(usage.errors for usage in used[version]),
            "failures": sum(usage.failures for usage in used[version]),
            "p50_ms": _median(usage.p50_ms for usage in used[version]),
            "p99_ms": _median(usage.p99_ms for usage in used[version]),
            "feedback": accuracy.of_version(heard, version) if version in scored else None,
        }
        for version in sorted({*running, *used, *scored}, key=lambda version: -(version or 0))
    ]


def _trials(version: int, trials: list[ShadowReport]) -> dict[str, Any]:
    return {
        "version": version,
        "outcomes": dict(Counter(clip(trial.outcome, _WORD) for trial in trials).most_common(5)),
        "requests": sum(trial.requests for trial in trials),
        "errors": sum(trial.errors for trial in trials),
        "agreement": _median(trial.agreement for trial in trials),
        "live_ms": _median(trial.live_ms for trial in trials),
        "shadow_ms": _median(trial.shadow_ms for trial in trials),
    }


def _median(values: Iterable[float | None]) -> float | None:
    """Not the mean, which a few wild or forged reports could move."""
    known = [value for value in values if value is not None]
    return round(median(known), 4) if known else None


def _by_reason(complaints: Iterable[tuple[int | None, str, FleetDevice]]) -> list[dict[str, Any]]:
    """Group devices by version and reason, the largest group first. Reasons that differ only in figures are one."""
    groups: dict[tuple[int | None, str], dict[str, Any]] = {}
    for version, reason, device in complaints:
        text = clip(reason)
        key = version, _FIGURE.sub("#", text)
        group = groups.setdefault(key, {"version": version, "reason": text, "devices": []})
        group["devices"].append(_name(device))
    for group in groups.values():
        group["devices"] = list(dict.fromkeys(group["devices"]))
    return sorted(groups.values(), key=lambda group: (-len(group["devices"]), -(group["version"] or 0)))


def _frozen(device: FleetDevice, store_signed: float) -> str | None:
    """Says so if its polls succeed, but bring it an old copy of the store."""
    report = device.report
    if report.store_signed is None or report.polled is None or report.store_signed >= store_signed:
        return None
    if device.written - report.polled < store_signed + _CACHE_SECONDS:
        return None
    return (
        f"It sees the store as it was at {_iso_time(report.store_signed)}, which has changed since. "
        "A cache, a mirror or its network keeps updates from it."
    )


def _device(
    device: FleetDevice, now: float, only_model: str | None, store_signed: float, accepted: AcceptedDevices | None
) -> dict[str, Any]:
    report = device.report
    return {
        "id": _name(device),
        "channel": report.channel,
        "agent": clip(report.agent, _WORD),
        "stale": device.stale,
        "age": round(now - device.written),
        "clock_error": round(device.clock_error),
        "problem": clip(report.problem) if report.problem else _frozen(device, store_signed),
        "key": device.key,
        "accepted": None if accepted is None else device.is_accepted(accepted),
        "models": {name: _in_full(model) for name, model in report.models.items() if only_model in (None, name)},
    }


def _in_full(value: Any) -> Any:
    """With the fields that a report leaves out when they are empty, since scripts count on them.

    Charts of drift are given only for the fleet as a whole.
    """
    if isinstance(value, msgspec.Struct):
        return {key: _in_full(getattr(value, key)) for key in value.__struct_fields__ if key != "charts"}
    if isinstance(value, tuple):
        return [_in_full(item) for item in value]
    return clip(value) if isinstance(value, str) else value


def _name(device: FleetDevice) -> str:
    return clip(device.report.device, 200)


def _iso_time(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds")
