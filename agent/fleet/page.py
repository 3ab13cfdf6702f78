"""Draws an overview as one HTML page that loads nothing. Every string from a report passes through `_text`."""

import base64
import hashlib
import html
import json
from collections.abc import Iterable, Sequence
from typing import Any

from agent.fleet import formatting
from agent.fleet.page_assets import SCRIPT, STYLE

_MODELS = 50
_VERSIONS = 12
_REASONS = 25
_BROKEN = 200
_SERIES = {"reference": "the reference", "ok": "devices that are ok", "drifted": "drifted devices"}
_TILES = {"broken": "broken reports"}


def render(overview: dict[str, Any]) -> str:
    counts = overview["counts"]
    models = overview["models"]
    tiles = (
        f'<div class="tile {key if number else ""}"><b>{number:,}</b>{_TILES.get(key, key)}</div>'
        for key, number in counts.items()
        if number is not None
    )
    script = base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{script}'"
    troubles = _reasons("Cannot poll the store", overview["problems"])
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><title>Fleet</title><style>{STYLE}</style></head>
<body><header><div><h1>Fleet</h1><p class="soft">{_text(overview["location"])} at {_text(overview["taken"])}</p></div>
<div class="tiles">{"".join(tiles)}</div></header>
{"".join(map(_model, models[:_MODELS]))}{_more(models, _MODELS)}
{troubles and f"<section>{troubles}</section>"}{_devices(overview["devices"])}{_broken(overview["broken"])}
<script>{SCRIPT}</script></body></html>
"""


def _text(value: object) -> str:
    return html.escape(formatting.one_line(value))


def _more(items: Sequence[object], shown: int) -> str:
    return f'<p class="soft">And {len(items) - shown:,} more; --json has them all.</p>' if len(items) > shown else ""


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]], kind: str) -> str:
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    head = "".join(f'<th scope="col">{head}</th>' for head in heads)
    return f'<div class="wide"><table class="{kind}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _model(model: dict[str, Any]) -> str:
    shadows = "".join(
        f"<p><b>Version {each['version']}:</b> {_text(formatting.trials(each))}</p>" for each in model["shadow"][:3]
    )
    feedback = "".join(
        f"<p><b>Version {each['version']}:</b> {_text(formatting.feedback(each['feedback']))}</p>"
        for each in [version for version in model["versions"] if version["feedback"]][:_VERSIONS]
    )
    return f"""<section class="model"><h2>{_text(model["name"])}
<span class="soft">channel {_text(model["channel"])}, {formatting.count(model["devices"])}</span></h2>
{_progress(model)}{_versions(model["versions"], model["devices"])}{shadows and f"<h3>Shadow trials</h3>{shadows}"}
{feedback and f"<h3>Feedback</h3>{feedback}"}
{_drift(model["drift"])}{_reasons("Rejected", model["rejections"])}{_reasons("Held up", model["problems"])}
{_reasons("In doubt", model["doubts"])}</section>"""


def _progress(model: dict[str, Any]) -> str:
    rollout = model["rollout"]
    if not rollout:
        return ""
    stages = {stage: number for stage, number in rollout["stages"].items() if number}
    if rest := model["devices"] - rollout["offered"]:
        stages["not offered"] = rest
    parts = "".join(f'<i class="{stage}" style="flex:{number}"></i>' for stage, number in stages.items())
    legend = "".join(f'<li><i class="{stage}"></i>{number:,} {stage}</li>' for stage, number in stages.items())
    return f'<p>{formatting.goal(rollout)}.</p><div class="progress">{parts}</div><ul class="legend">{legend}</ul>'


def _versions(versions: list[dict[str, Any]], devices: int) -> str:
    shown = sorted(versions, key=lambda each: -each["devices"])[:_VERSIONS]
    slowest = max((each[key] or 0 for each in shown for key in ("p50_ms", "p99_ms")), default=0) or 1

    def bars(each: dict[str, Any]) -> str:
        widths = ((key, 100 * (each[f"{key}_ms"] or 0) / slowest) for key in ("p99", "p50"))
        marks = "".join(f'<i class="{key}" style="width:{width:.1f}%"></i>' for key, width in widths)
        return f'<div class="latency">{marks}</div>'

    rows = (
        (
            f"<b>{each['version'] or 'none'}</b>",
            f'{each["devices"]:,} <span class="soft">{each["devices"] / devices:.0%}</span>',
            f"{each['stale']:,}",
            f"{each['requests']:,}",
            formatting.rate(each["errors"], each["requests"]),
            formatting.milliseconds(each["p50_ms"]),
            formatting.milliseconds(each["p99_ms"]),
            bars(each),
            _text(", ".join(each["engines"])),
        )
        for each in versions
        if each in shown
    )
    heads = (
        "Version",
        "Devices",
        "Stale",
        "Requests",
        "Errors",
        "p50",
        "p99",
        "Latency of the median device",
        "Engines",
    )
    noted = (each for each in versions if each in shown and each["notes"])
    notes = "".join(f'<p class="soft"><b>Version {each["version"]}:</b> {_text(each["notes"])}</p>' for each in noted)
    return _table(heads, rows, "versions") + _more(versions, _VERSIONS) + notes


def _drift(drift: dict[str, Any]) -> str:
    alarms = "".join(
        f'<li><b class="count">{len(alarm["devices"]):,}</b><div><b>{_text(alarm["text"])}</b> {alarm["advice"]}<br>'
        f'<span class="soft">{_text(formatting.some(alarm["devices"], 6))}</span></div></li>'
        for alarm in drift["alarms"][:_REASONS]
    )
    legend = "".join(f'<li><i class="{kind}"></i>{title}</li>' for kind, title in _SERIES.items())
    charts = "".join(map(_chart, drift["charts"]))
    return (
        f"<h3>Drift</h3><p>{_text(formatting.drift(drift))}</p>"
        f'<ul class="reasons alarms">{alarms}</ul>{_more(drift["alarms"], _REASONS)}'
        f"""{charts and f'<ul class="legend">{legend}</ul><div class="charts">{charts}</div>'}"""
    )


def _chart(chart: dict[str, Any]) -> str:
    """A group of bars for each bin: the share of the reference that is in it, and the shares of the field."""
    series = {"reference": chart["reference"]} | {
        kind: chart[kind]["shares"] for kind in ("ok", "drifted") if chart[kind]
    }
    tallest = max((share for shares in series.values() for share in shares), default=0) or 1
    groups = []
    for place, name in enumerate(chart["bins"]):
        shares = {kind: each[place] for kind, each in series.items()}
        if name == "missing" and not any(shares.values()):
            continue
        bars = "".join(f'<i class="{kind}" style="height:{share / tallest:.1%}"></i>' for kind, share in shares.items())
        figures = ", ".join(f"{share:g}% of {_SERIES[kind]}" for kind, share in shares.items())
        groups.append(f'<li title="{_text(name)}: {figures}"><div>{bars}</div><span>{_text(name)}</span></li>')
    return (
        f'<figure><figcaption><b>{_text(chart["measure"])}</b> <span class="soft">version {chart["version"]}, '
        f"tallest bar {tallest:.0f}%</span></figcaption><ul>{''.join(groups)}</ul></figure>"
    )


def _reasons(title: str, groups: list[dict[str, Any]]) -> str:
    if not groups:
        return ""
    items = "".join(map(_reason, groups[:_REASONS]))
    return f'<h3>{title}</h3><ul class="reasons">{items}</ul>{_more(groups, _REASONS)}'


def _reason(group: dict[str, Any]) -> str:
    version = f"<b>Version {group['version']}:</b> " if group["version"] else ""
    devices = _text(formatting.some(group["devices"], 6))
    return (
        f'<li><b class="count">{len(group["devices"]):,}</b>'
        f'<div>{version}{_text(group["reason"])}<br><span class="soft">{devices}</span></div></li>'
    )


def _devices(devices: list[dict[str, Any]]) -> str:
    """As data, since a browser is slow to lay out ten thousand rows. Those that need a look come first."""
    rows = [
        [
            *map(formatting.one_line, (device["id"], device["channel"], formatting.running(device))),
            f"{formatting.span(device['age'])} ago" + (", stale" if device["stale"] else ""),
            formatting.one_line(formatting.notes(device)),
        ]
        for device in devices
    ]
    rows.sort(key=lambda row: (not row[3].endswith("stale"), not row[4]))
    data = json.dumps(rows, separators=(",", ":")).replace("<", "\\u003c")
    return f"""<section id="devices"><h2>Devices <span class="soft" id="matches" role="status"></span></h2>
<input id="filter" type="search" aria-label="Filter the devices"
 placeholder="Filter by id, version, reason, drifted or stale">
{_table(("Device", "Channel", "Runs", "Reported", "Notes"), (), "devices")}
<button id="more" type="button" hidden>Show more</button><noscript>This list needs JavaScript.</noscript>
<script type="application/json" id="rows">{data}</script></section>"""


def _broken(broken: list[dict[str, Any]]) -> str:
    rows = ((_text(each["folder"]), _text(each["problem"])) for each in broken[:_BROKEN])
    table = _table(("Folder", "Problem"), rows, "devices") + _more(broken, _BROKEN)
    return f'<section id="broken"><h2>Broken reports</h2>{table}</section>' if broken else ""
