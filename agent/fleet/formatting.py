"""Phrases that the table and the page share. What comes back is text, and still has to be escaped."""

import re
from collections.abc import Sequence
from typing import Any

from agent.feedback.tallies import score_in_words

# Besides control characters: those that reorder or hide text, or start a new line.
_UNSEEN = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff]")


def one_line(text: object) -> str:
    spaced = re.sub(r"[ \t\r\n]+", " ", str(text))
    return _UNSEEN.sub(lambda found: found[0].encode("unicode_escape").decode(), spaced)


def count(number: int, noun: str = "device") -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def some(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def span(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if abs(seconds) >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def milliseconds(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.3g} ms" if value < 999.5 else f"{value:,.0f} ms"


def rate(part: int, whole: int) -> str:
    return f"{part / whole:.2%}" if whole else "-"


def goal(rollout: dict[str, Any]) -> str:
    role = {True: f"the candidate for {rollout['percent'] or 0:g}%", False: "stable", None: "the newest"}
    return f"Version {rollout['version']} is {role[rollout['candidate']]}, offered to {count(rollout['offered'])}"


def feedback(score: dict[str, Any]) -> str:
    return f"{score_in_words(score)}, from {count(score['devices'])}."


def trials(shadow: dict[str, Any]) -> str:
    words = ", ".join(f"{number:,} {outcome}" for outcome, number in shadow["outcomes"].items())
    if shadow["agreement"] is not None:
        words += f". Median agreement {shadow['agreement']:.1%} over {count(shadow['requests'], 'request')}"
    if shadow["shadow_ms"] is not None:
        words += f"; {milliseconds(shadow['shadow_ms'])} against {milliseconds(shadow['live_ms'])} live"
    return words + (f"; {count(shadow['errors'], 'error')}." if shadow["errors"] else ".")


def drift(found: dict[str, Any]) -> str:
    states = ", ".join(f"{number:,} {state}" for state, number in found["states"].items() if number)
    return f"{states or 'no fresh reports'}. {found['unknown_because'] or ''}".strip()


def running(device: dict[str, Any]) -> str:
    words = []
    for name, model in list(device["models"].items())[:10]:
        about = [model["state"]]
        if model["engine"]:
            about.append(model["engine"])
        if model["pinned"]:
            about.append("pinned")
        if _has_drifted(model):
            about.append("drifted")
        words.append(f"{name} {model['version'] or 'none'} ({', '.join(word[:40] for word in about)})")
    return ", ".join(words) or "nothing"


def _has_drifted(model: dict[str, Any]) -> bool:
    return model["drift"] is not None and model["drift"]["state"] == "drifted"


def notes(device: dict[str, Any]) -> str:
    """What is out of the ordinary."""
    words = []
    if device["accepted"] is False:
        words.append("Pending: its key has not been accepted.")
    if device["clock_error"]:
        words.append(f"Its clock is off by {span(device['clock_error'])}.")
    if device["problem"]:
        words.append(device["problem"])
    for name, model in device["models"].items():
        if _has_drifted(model):
            words.append(f"{name}: {model['drift']['summary'] or 'It has drifted.'}")
        if model["doubt"]:
            words.append(f"{name} {model['version']}: {model['doubt']}")
        if update := model["update"]:
            words.append(f"{name} {update['version']}: {update['step']}. {update['problem'] or ''}".strip())
        words += (f"Rejected {name} {each['version']}: {each['reason']}" for each in model["rejected"][-1:])
    return " ".join(words[:4])
