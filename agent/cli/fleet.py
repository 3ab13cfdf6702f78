"""The commands that look after a fleet: promote, rollout, fleet and accept."""

import functools
import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agent.cli.options import (
    STORE_OPTION,
    AnyChannel,
    Channel,
    Json,
    Keys,
    ModelName,
    Root,
    RootInKeys,
    Store,
    checked_channel,
    percent_option,
    with_access,
)
from agent.cli.reports import REPORTS_OPTION, ReportsCredentials, open_reports
from agent.cli.stores import open_catalog, open_repository
from agent.cli.terminal import complain, print_json, say
from agent.errors import StoreError, UsageError
from model_contracts.channel import DEFAULT_CHANNEL, Entry

if TYPE_CHECKING:
    from agent.fleet.snapshot import FleetSnapshot
    from agent.publisher.auto_rollout import AutoRollout, RolloutStep
    from agent.publisher.rollouts import Moved


def _checked_seconds(parameter: typer.CallbackParam, value: float | None) -> float | None:
    if value is not None and not 0 < value < 1e9:
        raise UsageError(f"{parameter.opts[0]} must be a number of seconds above 0.")
    return value


def _seconds_option(text: str) -> Any:
    return typer.Option(metavar="SECONDS", help=text, callback=_checked_seconds)


Stale = Annotated[float | None, _seconds_option("A report this old is stale. Default: two heartbeats and 30 s.")]


def _snapshot(location: str, credentials: Path | None, stale: float | None, flags: dict[str, Any]) -> "FleetSnapshot":
    from agent.fleet.snapshot import take_snapshot

    return take_snapshot(open_reports(location, credentials, flags), stale)


def _show_entry(name: str, channel: str, entry: Entry, as_json: bool, **more_fields: Any) -> None:
    candidate = entry.candidate
    stable = entry.stable.version if entry.stable else None
    if as_json:
        fields = {
            "name": name,
            "channel": channel,
            "stable": stable,
            "candidate": candidate.release.version if candidate else None,
            "percent": candidate.percent if candidate else None,
        }
        print_json(fields | more_fields)
        return
    text = f"version {stable} is stable" if stable else "nothing is stable"
    if candidate:
        text = f"version {candidate.release.version} is the candidate for {candidate.percent:g}%, and {text}"
    say(f"{name} on channel {channel}: {text}.")


def _show_move(name: str, channel: str, moved: "Moved", as_json: bool) -> None:
    for warning in moved.warnings:
        complain(f"Warning: {warning}")
    _show_entry(name, channel, moved.after, as_json)


@with_access
def promote(
    name: ModelName,
    store: Store,
    keys: Keys,
    source: Annotated[
        str,
        typer.Option("--from", metavar="CHANNEL", help="The channel that has the release.", callback=checked_channel),
    ],
    to: Annotated[
        str, typer.Option(metavar="CHANNEL", help="The channel that gets it.", callback=checked_channel)
    ] = DEFAULT_CHANNEL,
    version: Annotated[int | None, typer.Option(metavar="N", help="This version, in place of the stable one.")] = None,
    percent: Annotated[float | None, percent_option("Make it the candidate for this share of devices.")] = None,
    again: Annotated[bool, typer.Option("--again", help="Allow a release that was withdrawn from `--to`.")] = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Make one channel's stable release stable on another, with no upload. Needs only the rollout key.

    It refuses a release that is older than the other channel's, or that would break its callers.
    """
    from agent.publisher import rollouts

    if source == to:
        raise UsageError("--from and --to are the same channel. To make its candidate stable, run `rollout --finish`.")
    moved = rollouts.promote(open_repository(store, keys, flags), name, source, to, version, percent, again=again)
    _show_move(name, to, moved, as_json)


@with_access
def rollout(
    name: ModelName,
    store: Store,
    keys: Keys,
    channel: Channel = DEFAULT_CHANNEL,
    percent: Annotated[float | None, percent_option("Offer the candidate to this share of devices.")] = None,
    finish: Annotated[bool, typer.Option("--finish", help="Make the candidate the stable release.")] = False,
    auto: Annotated[
        bool, typer.Option("--auto", help="Widen, hold or roll back, as the reports say. The options below go with it.")
    ] = False,
    reports: Annotated[str | None, REPORTS_OPTION] = None,
    reports_credentials: ReportsCredentials = None,
    steps: Annotated[str, typer.Option(metavar="N,N,...", help="The shares to widen through.")] = "1,5,25,50,100",
    min_healthy: Annotated[float, percent_option("The percentage of devices that must be healthy to widen.")] = 80,
    min_devices: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="The devices that must be healthy to widen. Default: 3, or all if fewer."
        ),
    ] = None,
    min_requests: Annotated[
        int, typer.Option(metavar="N", min=0, help="The requests that a healthy device has answered.")
    ] = 100,
    max_failed: Annotated[float, percent_option("Roll back if over this percentage of devices fail.")] = 10,
    max_errors: Annotated[float, percent_option("The percentage of a device's requests that may fail.")] = 1,
    dwell: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="Stay at least this long at each step.")
    ] = 3600,
    stale: Stale = None,
    watch: Annotated[float | None, _seconds_option("Check again this often, until the rollout is over.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")] = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Show or change a candidate's share of devices. Needs only the rollout key."""
    from agent.fleet.health import RolloutPolicy
    from agent.publisher import rollouts
    from agent.publisher.auto_rollout import AutoRollout

    if (percent is not None) + finish + auto > 1:
        raise UsageError("Give only one of --percent, --finish and --auto.")
    if (watch or dry_run) and not auto:
        raise UsageError("--watch and --dry-run go with --auto. Nothing was changed.")
    if auto and not reports:
        raise UsageError("--auto needs --reports LOCATION: the place that devices have as --reports.")
    repository = open_repository(store, keys, flags)
    if auto and reports:
        shares = _parse_steps(steps)
        policy = RolloutPolicy(shares, min_devices, min_requests, min_healthy, max_failed, max_errors, dwell)
        snapshot = functools.partial(_snapshot, reports, reports_credentials, stale, flags)
        auto_rollout = AutoRollout(repository, channel, name, policy, snapshot, dry_run=dry_run)
        _run_auto_rollout(auto_rollout, None if dry_run else watch, as_json)
    elif percent is not None:
        _show_move(name, channel, rollouts.set_share(repository, channel, name, percent), as_json)
    elif finish:
        _show_move(name, channel, rollouts.finish(repository, channel, name), as_json)
    else:
        _show_entry(name, channel, rollouts.entry_of(repository.read(), channel, name), as_json)


def _run_auto_rollout(auto_rollout: "AutoRollout", watch: float | None, as_json: bool) -> None:
    last = None
    while True:
        try:
            step = auto_rollout.step()
        except StoreError as error:
            # Wait out an outage only after the store has answered once, so that a wrong flag fails at once.
            if last is None or not watch:
                raise
            complain(f"Warning: {error}")
        else:
            if step != last:
                _show_step(auto_rollout, step, as_json)
            if step.action == "roll back":
                raise typer.Exit(1)
            if not watch or step.entry.candidate is None:
                return
            last = step
        time.sleep(watch)


def _show_step(auto_rollout: "AutoRollout", step: "RolloutStep", as_json: bool) -> None:
    from agent.fleet.formatting import one_line

    counts = {health: step.counts[health] for health in ("healthy", "waiting", "silent", "failed")}
    if not as_json:
        heading = f"Would {step.action}" if auto_rollout.dry_run else step.action.capitalize()
        tally = ", ".join(f"{number} {health}" for health, number in counts.items() if number)
        if tally:
            heading += f" ({tally})"
        say(one_line(f"{heading}: {step.reason}"))
    # Scripts know those that are waiting by this name.
    devices = {"pending" if health == "waiting" else health: number for health, number in counts.items()}
    decision = {"action": step.action, "reason": step.reason, "devices": devices}
    _show_entry(auto_rollout.name, auto_rollout.channel, step.entry, as_json, **decision)


def _parse_steps(text: str) -> tuple[float, ...]:
    try:
        steps = sorted(float(step.strip().removesuffix("%")) for step in text.split(","))
    except ValueError:
        steps = [math.nan]
    if not all(0 < step <= 100 for step in steps):
        raise UsageError("--steps must be percentages above 0 and up to 100, such as 5,25,100.")
    return tuple(steps)


@with_access
def fleet(
    reports: Annotated[str, REPORTS_OPTION],
    reports_credentials: ReportsCredentials = None,
    store: Annotated[str | None, STORE_OPTION] = None,
    root: Root = None,
    keys: RootInKeys = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Only this model.")] = None,
    channel: AnyChannel = None,
    stale: Stale = None,
    devices: Annotated[bool, typer.Option("--devices", help="List every device, even if there are over 20.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a self-contained web page.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 if a model has drifted on any device.")] = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Show what each device runs, which are stale or have drifted, and what they rejected and why.

    With `--store`, it shows which are pending, and each rollout's version and share come from the store. Otherwise
    those are guessed from the reports.
    """
    from agent.cli import fleet_table
    from agent.fleet import page
    from agent.fleet.overview import summarise
    from agent.host import files

    if html and (html.is_dir() or not html.absolute().parent.is_dir()):
        raise UsageError(f"--html must name a file in a folder that exists, not {html}.")
    catalog = open_catalog(store, root, keys, flags) if store else None
    snapshot = _snapshot(reports, reports_credentials, stale, flags)
    if catalog:
        overview = summarise(
            snapshot, catalog.channels, model, channel, accepted=catalog.accepted(), store_signed=catalog.signed_at
        )
    else:
        overview = summarise(snapshot, {}, model, channel)
    if html:
        text = page.render(overview).encode(errors="replace")
        if html.is_file() or not html.exists():
            files.write(html.resolve(), text)
        else:
            # A pipe or a device, which cannot be replaced atomically.
            html.write_bytes(text)
    if as_json:
        print_json(overview)
    else:
        fleet_table.show(overview, every_device=devices)
    if not overview["devices"] and not snapshot.broken:
        hint = "Check --model and --channel." if snapshot.devices else "Devices write there when `run` has --reports."
        complain(f"No such reports are in {snapshot.location}. {hint}")
    if check and overview["counts"]["drifted"]:
        raise typer.Exit(1)


@with_access
def accept(
    store: Store,
    keys: Keys,
    devices: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DEVICE]...", help="An id, or ID=KEY with the key that the device's `status` shows."),
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Every device that reports, and is not known yet.")] = False,
    revoke: Annotated[bool, typer.Option("--revoke", help="Take these devices off the list.")] = False,
    reports: Annotated[str | None, REPORTS_OPTION] = None,
    reports_credentials: ReportsCredentials = None,
    **flags: Any,
) -> None:
    """Let these devices' reports move a rollout. Needs only the rollout key.

    A device that is named by its id alone is accepted with the key that signed its latest report.
    """
    from agent.fleet import formatting
    from agent.publisher import accepting

    def snapshot() -> "FleetSnapshot":
        if not reports:
            raise UsageError("Give --reports LOCATION, where the devices' keys are found, or name each as ID=KEY.")
        return _snapshot(reports, reports_credentials, None, flags)

    if every == bool(devices) or (every and revoke):
        raise UsageError("Name the devices, or accept all with --all. `fieldmodel fleet` shows those that are pending.")
    repository = open_repository(store, keys, flags)
    if not devices:
        reported = snapshot()
        changed = accepting.accept_all(repository, reported)
        if rekeyed := accepting.with_new_keys(repository, reported):
            advice = "If they were wiped, accept them by name. If not, someone else is writing their reports."
            complain(formatting.one_line(f"Warning: These have a new key: {formatting.some(rekeyed)}. {advice}"))
    elif revoke:
        changed = accepting.revoke(repository, devices)
    else:
        changed = accepting.accept(repository, devices, snapshot)
    names = f": {formatting.some(list(changed))}" if changed else ""
    say(formatting.one_line(f"{'Revoked' if revoke else 'Accepted'} {formatting.count(len(changed))}{names}."))
