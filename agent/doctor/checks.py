"""Runs the doctor's checks in order. Each yields findings about one topic."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from agent.doctor import machine, remote, service
from agent.doctor.findings import CheckContext, Finding
from agent.host import conventions

TOPICS = ("configuration", "daemon", "store", "trust", "clock", "disk", "memory", "confinement", "engines")
_MACHINE_CHECKS = {
    "disk": machine.disk,
    "memory": machine.memory,
    "confinement": machine.confinement,
    "engines": machine.engines,
}


def run_checks(flags: Mapping[str, Any], config: Path | None, topics: Collection[str]) -> Iterator[tuple[str, Finding]]:
    context, findings = service.configuration(flags, config)
    # A bad configuration is shown whatever was asked for, since the rest then means little.
    yield from (("configuration", f) for f in findings if "configuration" in topics or f.level == "failed")
    if "daemon" in topics:
        yield from (("daemon", finding) for finding in _run(service.daemon, context))
    if {"store", "trust", "clock"} & set(topics):
        # Each of these uses what the one before found out, so all three run.
        found = {"store": _run(remote.store, context)}
        reachable = all(finding.level == "ok" for finding in found["store"])
        found["trust"] = _run(lambda context: remote.trust(context, reachable=reachable), context)
        found["clock"] = _run(remote.clock, context)
        yield from ((topic, finding) for topic in found if topic in topics for finding in found[topic])
    for topic, check in _MACHINE_CHECKS.items():
        if topic in topics:
            yield from ((topic, finding) for finding in _run(check, context))


def _run(check: Callable[[CheckContext], Iterable[Finding]], context: CheckContext) -> list[Finding]:
    """The doctor is for broken machines, so an error in one check must not stop the others."""
    try:
        return list(check(context))
    except OSError as error:
        fix = (
            f"Try again {conventions.AS_ADMINISTRATOR}."
            if isinstance(error, PermissionError)
            else "Mend that, and try again."
        )
        return [Finding("failed", f"This could not be examined: {error}.", fix)]
