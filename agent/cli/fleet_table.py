"""Prints a fleet's overview. Text from reports is untrusted, so it is escaped and kept to one line."""

from collections.abc import Sequence
from typing import Any

from agent.cli.terminal import say
from agent.fleet import formatting

_MAX_MODELS = 50
_MAX_ROWS = 10
# A fleet this small is listed in full, even without --devices.
_FEW_DEVICES = 20


def show(overview: dict[str, Any], *, every_device: bool) -> None:
    counts = overview["counts"]
    devices = overview["devices"]
    broken = f" {formatting.count(counts['broken'], 'broken report')}." if counts["broken"] else ""
    _say(f"{formatting.count(counts['devices'])}: {counts['fresh']:,} fresh, {counts['stale']:,} stale.{broken}")
    if counts["pending"]:
        _say(f"{formatting.count(counts['pending'])} pending. Until you run `fieldmodel accept`, they move no rollout.")
    for model in overview["models"][:_MAX_MODELS]:
        _model(model)
    _say_omitted(overview["models"], _MAX_MODELS)
    if overview["problems"]:
        say()
        _reasons("Cannot poll the store", overview["problems"], "")
    if every_device or len(devices) <= _FEW_DEVICES:
        _devices("Device", devices, len(devices))
    else:
        _devices("Stale device", sorted((d for d in devices if d["stale"]), key=lambda d: d["age"]), _MAX_ROWS)
    if overview["broken"]:
        say()
        max_rows = len(overview["broken"]) if every_device else _MAX_ROWS
        _table(
            ("Broken report", "Problem"), [(each["folder"], each["problem"]) for each in overview["broken"]], max_rows
        )


def _model(model: dict[str, Any]) -> None:
    say()
    _say(f"{model['name']} on channel {model['channel']}")
    if rollout := model["rollout"]:
        stages = ", ".join(f"{number:,} {stage}" for stage, number in rollout["stages"].items() if number)
        _say(formatting.goal(rollout) + (f": {stages}." if stages else "."), "  ")
    rows = [_version_row(version) for version in model["versions"]]
    _table(("Version", "Devices", "Stale", "Requests", "Errors", "p50", "p99", "Engines"), rows, 3 * _MAX_ROWS, "  ")
    for version in [each for each in model["versions"] if each["feedback"]][:_MAX_ROWS]:
        _say(f"Feedback on version {version['version']}: {formatting.feedback(version['feedback'])}", "  ")
    for version in model["versions"][:_MAX_ROWS]:
        if version["notes"]:
            _say(f"Version {version['version']}: {version['notes']}", "  ")
    for shadow in model["shadow"][:3]:
        _say(f"Shadow trials of version {shadow['version']}: {formatting.trials(shadow)}", "  ")
    _drift(model["drift"])
    _reasons("Rejected", model["rejections"], "  ")
    _reasons("Held up", model["problems"], "  ")
    _reasons("In doubt", model["doubts"], "  ")


def _drift(drift: dict[str, Any]) -> None:
    _say(f"Drift: {formatting.drift(drift)}", "  ")
    for alarm in drift["alarms"][:_MAX_ROWS]:
        _say(f"Drifted: {alarm['text']}", "  ")
        _say(f"{formatting.some(alarm['devices'])}. {alarm['advice']}", "    | ")
    _say_omitted(drift["alarms"], _MAX_ROWS, "  ")


def _version_row(version: dict[str, Any]) -> list[str]:
    return [
        str(version["version"] or "none"),
        f"{version['devices']:,}",
        f"{version['stale']:,}",
        f"{version['requests']:,}",
        formatting.rate(version["errors"], version["requests"]),
        formatting.milliseconds(version["p50_ms"]),
        formatting.milliseconds(version["p99_ms"]),
        ", ".join(version["engines"]),
    ]


def _reasons(title: str, groups: list[dict[str, Any]], indent: str) -> None:
    for group in groups[:_MAX_ROWS]:
        version = f", version {group['version']}" if group["version"] else ""
        _say(
            f"{title}{version}, on {formatting.count(len(group['devices']))}: {formatting.some(group['devices'])}",
            indent,
        )
        _say(group["reason"], indent + "  | ")
    _say_omitted(groups, _MAX_ROWS, indent)


def _devices(title: str, devices: list[dict[str, Any]], max_rows: int) -> None:
    rows = []
    for device in devices:
        reported = f"{formatting.span(device['age'])} ago"
        if device["stale"]:
            reported += ", stale"
        if device["accepted"] is False:
            reported += ", pending"
        runs = formatting.running(device)
        if device["clock_error"]:
            runs += f"; clock off by {formatting.span(device['clock_error'])}"
        rows.append((device["id"], device["channel"], reported, runs))
    if rows:
        say()
        _table((title, "Channel", "Reported", "Runs"), rows, max_rows)


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]], max_rows: int, indent: str = "") -> None:
    lines = [list(map(formatting.one_line, row)) for row in (heads, *rows[:max_rows])]
    widths = [min(max(map(len, column)), 40) for column in zip(*lines, strict=True)]
    say("\n".join(indent + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))
    _say_omitted(rows, max_rows, indent)


def _say_omitted(items: Sequence[object], shown: int, indent: str = "") -> None:
    if len(items) > shown:
        say(f"{indent}And {len(items) - shown:,} more; --json has them all.")


def _say(text: str, indent: str = "") -> None:
    say(indent + formatting.one_line(text))
