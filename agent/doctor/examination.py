"""The order of the examination."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from agent.doctor import machine, remote, setup
from agent.doctor.findings import Finding, Patient

TOPICS = ("configuration", "daemon", "store", "trust", "clock", "disk", "memory", "confinement", "engines")
_ON_THE_MACHINE = {
    "disk": machine.disk, "memory": machine.memory, "confinement": machine.confinement, "engines": machine.engines,
}  # fmt: skip


def examine(flags: Mapping[str, Any], config: Path | None, topics: Collection[str]) -> Iterator[tuple[str, Finding]]:
    patient, findings = setup.configuration(flags, config)
    # Whatever was asked for, since the rest means little if the configuration was not understood.
    yield from (("configuration", f) for f in findings if "configuration" in topics or f.level == "failed")
    if "daemon" in topics:
        yield from (("daemon", finding) for finding in _tried(setup.daemon, patient))
    if {"store", "trust", "clock"} & set(topics):
        found = {"store": _tried(remote.store, patient)}
        reachable = all(finding.level == "ok" for finding in found["store"])
        found["trust"] = _tried(lambda patient: remote.trust(patient, reachable=reachable), patient)
        found["clock"] = _tried(remote.clock, patient)
        yield from ((topic, finding) for topic in found if topic in topics for finding in found[topic])
    for topic, check in _ON_THE_MACHINE.items():
        if topic in topics:
            yield from ((topic, finding) for finding in _tried(check, patient))


def _tried(check: Callable[[Patient], Iterable[Finding]], patient: Patient) -> list[Finding]:
    """A sick machine is what this is for, so one failure must not end the examination."""
    try:
        return list(check(patient))
    except OSError as error:
        fix = "Run this with sudo." if isinstance(error, PermissionError) else "Mend that, and try again."
        return [Finding("failed", f"This could not be examined: {error}.", fix)]
