"""The command that looks a device over."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from agent.cli.options import Json, with_settings
from agent.cli.terminal import print_json, say
from agent.errors import UsageError
from agent.settings import run as settings
from model_contracts.errors import suggest


@with_settings(settings.KINDS)
def doctor(
    topics: Annotated[list[str] | None, typer.Argument(metavar="[TOPIC]...", help="Examine only these.")] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: the installed service's.")] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Examine the configuration, daemon, store, trust, clock, disk, memory, confinement and engines.

    It takes the settings of `run`, changes nothing, and exits with 1 if anything failed.
    """
    from agent.doctor.examination import TOPICS, examine

    for topic in topics or ():
        if topic not in TOPICS:
            raise UsageError(f"{topic!r} is not a topic. {suggest(topic, TOPICS)}")
    findings = []
    for topic, finding in examine(flags, config, topics or TOPICS):
        findings.append({"topic": topic, **asdict(finding)})
        if not as_json:
            text = finding.text + (f"\nFix: {finding.fix}" if finding.fix else "")
            say(f"{finding.level:9}{topic:15}" + text.replace("\n", "\n" + " " * 24))
    ok = all(finding["level"] != "failed" for finding in findings)
    if as_json:
        print_json({"ok": ok, "findings": findings})
    raise typer.Exit(0 if ok else 1)
