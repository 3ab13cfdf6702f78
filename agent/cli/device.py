"""The commands that run the daemon, operate it and examine the device."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from agent.cli.options import Json, ModelName, Socket, connect, with_settings
from agent.cli.running import run_daemon
from agent.cli.terminal import print_json, say, say_pairs, size
from agent.errors import FieldmodelError, UsageError
from agent.feedback.tallies import score_in_words
from agent.fleet.formatting import one_line
from agent.ipc.frames import Request
from agent.settings import run as settings
from model_contracts.errors import suggest
from model_contracts.notes import ReleaseNotes

Wait = Annotated[bool, typer.Option(help="Wait for the switch, and fail if it does not happen.")]
_LONGEST_WAIT_SECONDS = 24 * 3600


def _version_argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, min=1, max=2**53)


@with_settings(settings.KINDS)
def run(
    # Not checked here: a service that cannot read its file falls back to the last good copy.
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML file of settings.", readable=False)
    ] = None,
    **flags: Any,
) -> None:
    """Run the daemon: follow a store, or a model folder, and serve its models.

    Give `--store` with `--root`, or `--model`. SIGTERM stops it once running requests finish. SIGHUP is `reload`.
    A flag overrides its FIELDMODEL_* variable, which overrides the file.
    """
    run_daemon(flags, config)


def reload(socket: Socket = None) -> None:
    """Have the daemon read its configuration again. If the file is wrong, this fails and nothing changes."""
    with connect(socket) as client:
        outcome = client._call(Request("reload"), None, repeatable=False).header.result
    say(f"Reloaded. Changed: {', '.join(outcome['changed']) or 'nothing'}.")
    if outcome["needs_restart"]:
        say(f"Warning: Restart the daemon to apply: {', '.join(outcome['needs_restart'])}.")


def status(socket: Socket = None, as_json: Json = False) -> None:
    """Show what is live, what is being installed, and what was rejected and why."""
    with connect(socket) as client:
        report = client.status()
    if as_json:
        print_json(report)
        return
    for name, model in report["models"].items():
        _show_model(name, model, model["rejected"], in_full=True)
    if not report["models"]:
        say("No models yet.")
    _show_store(report["store"])
    if reports := report.get("reports"):
        captured = "" if reports["captured"] is None else f"; {reports['captured']} captures since the start"
        say(f"Reports: {reports['location']}, last sent {reports['last_sent'] or 'not yet'}{captured}")
        if reports.get("capture_paused"):
            say("  Capturing is paused until more of the day's allowance comes. It is spread over the UTC day.")
        if reports.get("key"):
            say(f"To accept this device: fieldmodel accept {shlex.quote(report['device_id'])}={reports['key']}")
    for warning in report["warnings"]:
        say(f"Warning: {warning}")


def _show_store(store: dict[str, Any]) -> None:
    channel = f", channel {store['channel']}" if store.get("channel") else ""
    say(f"Source: {store['location'] or 'none'}{channel}")
    lines = [("last good poll", store["last_good_poll"] or "none since the daemon started")]
    if store["bytes_downloaded"]:
        lines.append(("downloaded", size(store["bytes_downloaded"])))
    if store["error"]:
        lines.append(("problem", store["error"]))
    say_pairs(lines)


def _show_model(
    name: str, model: dict[str, Any], rejections: Sequence[dict[str, Any]], *, in_full: bool = False
) -> None:
    say(f"{name}: {_summary(model)}")
    details = {
        "notes": in_full and one_line(msgspec.convert(model, ReleaseNotes).line()),
        "pinned": model["pinned"],
        "previous": model["previous"],
        "engine": model["engine_reason"],
        "build": model.get("build_note"),
        "restarts": model["worker_restarts"],
    }
    lines = [(title, value) for title, value in details.items() if value]
    current_versions = [model["version"]]
    if update := model["update"]:
        current_versions.append(update["version"])
        lines.append(("update", f"version {update['version']}: {update['step']}. {update['problem'] or ''}".strip()))
    shadow = model.get("shadow")
    if shadow and shadow["version"] in current_versions:
        lines.append(("shadow", _shadow_summary(shadow)))
    for score in model.get("feedback", ()):
        lines.append(("feedback", f"version {score['version']}: {score_in_words(score)}"))
    drift = model.get("drift")
    # With no reference it would say the same for ever.
    if in_full and drift and (drift["reference_samples"] or drift["state"] == "drifted"):
        lines.append(("drift", _drift_summary(drift)))
    for rejection in rejections:
        lines.append(("rejected", f"version {rejection['version']}: {rejection['reason']}"))
    say_pairs(lines)


def _summary(model: dict[str, Any]) -> str:
    if model["version"] is None:
        return "starting" if model["state"] == "starting" else "no proved version"
    state = f"on probation for {model['probation_left']:.0f} s more" if model["probation_left"] else model["state"]
    return f"version {model['version']} on {model['engine']}, {state}"


def _drift_summary(drift: dict[str, Any]) -> str:
    if drift["state"] != "drifted":
        return f"{drift['state']}. {drift['summary']}"
    return " ".join([f"drifted since {drift['since']}.", *(f"{finding['text']}." for finding in drift["findings"])])


def _shadow_summary(shadow: dict[str, Any]) -> str:
    sentences = [f"version {shadow['version']}: {shadow['outcome']}."]
    if shadow["note"]:
        sentences.append(shadow["note"])
    if shadow["agreement"] is not None:
        sentences.append(f"It agrees with version {shadow['against']} on {shadow['agreement']:.1%} of inputs.")
    if shadow.get("waiting"):
        sentences.append(shadow["waiting"])
    elif shadow["outcome"] == "running":
        sentences.append(f"It needs traffic; to take it untried, pin version {shadow['version']}.")
    return " ".join(sentences)


def _control(socket: Path | None, request: Request) -> None:
    """Send a control request and show its outcome. If it waited, fail unless each model reached its version."""
    with connect(socket) as client:
        before = client.status()["models"]
        after = client._call(request, _LONGEST_WAIT_SECONDS, repeatable=False).header.result
    failed = []
    for name, model in after["models"].items():
        if request.model not in ("", name):
            continue
        wanted = _wanted_version(request, model)
        old_rejections = before.get(name, {}).get("rejected", [])
        relevant = [each for each in model["rejected"] if each not in old_rejections or each["version"] == wanted]
        _show_model(name, model, relevant)
        if request.wait and not _succeeded(request, model, old_rejections):
            failed.append(name)
    if not after["models"]:
        say("The channel has no models for this device.")
    for warning in after["warnings"]:
        say(f"Warning: {warning}")
    if request.wait and request.op == "update" and (absent := after["store"].get("channel_error")):
        raise FieldmodelError(absent)
    if failed:
        raise FieldmodelError(f"{', '.join(failed)} did not reach the wanted version; the reason is above.")


def _wanted_version(request: Request, model: dict[str, Any]) -> Any:
    if request.op == "pin":
        return request.version
    if request.op in ("update", "unpin"):
        return model["pinned"] or model["offered"]
    return None


def _succeeded(request: Request, model: dict[str, Any], old_rejections: Sequence[dict[str, Any]]) -> bool:
    if request.op == "rollback":
        return model["state"] in ("good", "probation")
    if request.op == "retry" and any(rejection not in old_rejections for rejection in model["rejected"]):
        return False
    return not model["update"] and _wanted_version(request, model) in (None, model["version"])


def update(
    socket: Socket = None,
    wait: Wait = False,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="FOLDER", help="Update from an exported store, and wait.")
    ] = None,
) -> None:
    """Poll the store now and install what is new, ignoring back-off and update windows.

    With `--wait`, it fails unless each model ends on its pin or the channel's first choice, and the channel exists.
    """
    if source:
        _control(socket, Request("update", wait=True, source=str(source.absolute())))
    else:
        _control(socket, Request("update", wait=wait))


def rollback(name: ModelName, socket: Socket = None, wait: Wait = True) -> None:
    """Reject the live version on this device, remove any pin on it, and go back to the previous version."""
    _control(socket, Request("rollback", name, wait=wait))


def pin(
    name: ModelName,
    version: Annotated[int, _version_argument("VERSION", "Any signed version.")],
    socket: Socket = None,
    wait: Wait = True,
) -> None:
    """Hold this device on one signed version, whatever the channel says."""
    _control(socket, Request("pin", name, version, wait=wait))


def unpin(name: ModelName, socket: Socket = None, wait: Wait = False) -> None:
    """Follow the channel again."""
    _control(socket, Request("unpin", name, wait=wait))


def retry(
    name: ModelName,
    version: Annotated[int | None, _version_argument("[VERSION]", "A rejected version.")] = None,
    socket: Socket = None,
    wait: Wait = True,
) -> None:
    """Forget that a version was rejected (by default, the last one), so that it can be installed again."""
    _control(socket, Request("retry", name, version, wait=wait))


@with_settings(settings.KINDS)
def doctor(
    topics: Annotated[list[str] | None, typer.Argument(metavar="[TOPIC]...", help="Examine only these.")] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML file of settings. Default: the installed service's.")
    ] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Examine this device, and give a fix for each fault.

    The topics are configuration, daemon, store, trust, clock, disk, memory, confinement and engines.
    It changes nothing, and exits with 1 if any check fails.
    """
    from agent.doctor.checks import TOPICS, run_checks

    for topic in topics or ():
        if topic not in TOPICS:
            raise UsageError(f"{topic!r} is not a topic. {suggest(topic, TOPICS)}")
    findings = []
    for topic, finding in run_checks(flags, config, topics or TOPICS):
        findings.append({"topic": topic, **asdict(finding)})
        if not as_json:
            text = finding.text + (f"\nFix: {finding.fix}" if finding.fix else "")
            say(f"{finding.level:9}{topic:15}" + text.replace("\n", "\n" + " " * 24))
    ok = all(finding["level"] != "failed" for finding in findings)
    if as_json:
        print_json({"ok": ok, "findings": findings})
    raise typer.Exit(0 if ok else 1)
