"""Prints what `store diff` has found."""

import json
from typing import Any

from agent.cli.terminal import say, say_pairs, size
from agent.fleet import formatting

_NAMES_SHOWN = 6


def show(found: dict[str, Any]) -> None:
    say(f"{found['name']}, from version {found['from']} to version {found['to']}:")
    lines: list[tuple[str, object]] = []
    for group in ("notes", "settings", "interface"):
        lines += ((key, f"{_value(old)} -> {_value(new)}") for key, (old, new) in found[group].items())
    lines += (("breaks callers", change) for change in found["breaking"])
    lines += ((group, _summary(found[group])) for group in ("weights", "files", "samples"))
    lines.append(("download", f"{size(found['update_bytes'])} for a device on version {found['from']}"))
    say_pairs([(formatting.one_line(key), formatting.one_line(text)) for key, text in lines])
    for path, difference in found["text"].items():
        say(f"\n{formatting.one_line(path)}:")
        for line in difference:
            say(f"  {line}")


def _value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _summary(compared: dict[str, Any]) -> str:
    parts = [
        f"{len(compared[how])} {how} ({formatting.some(compared[how], _NAMES_SHOWN)})"
        for how in ("changed", "added", "removed")
        if compared[how]
    ]
    if not parts:
        return "the same" if compared["same"] else "none"
    return "; ".join([*parts, f"{compared['same']} the same"] if compared["same"] else parts)
