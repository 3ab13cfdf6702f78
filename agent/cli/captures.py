"""The command `captures export`, and the replay of captures by `check --against`."""

import os
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agent.cli.options import Command, Json, ModelName, with_access
from agent.cli.reports import REPORTS_OPTION, ReportsCredentials, open_reports
from agent.cli.terminal import complain, print_json, progress, say
from agent.errors import FieldmodelError

if TYPE_CHECKING:
    from agent.fleet.captures import Gathered

app = typer.Typer(help="Work with the inputs that devices have captured.", no_args_is_help=True)


@app.command("export", cls=Command)
@with_access
def export(
    name: ModelName,
    output: Annotated[
        Path, typer.Argument(metavar="OUTPUT", help="A .npz file of samples, or a new folder for pictures by class.")
    ],
    reports: Annotated[str, REPORTS_OPTION],
    reports_credentials: ReportsCredentials = None,
    labelled: Annotated[bool, typer.Option("--labelled", help="Only the rows whose truth is known.")] = False,
    since: Annotated[
        datetime | None, typer.Option(metavar="DATE", help="Only captures from this date or time on, in UTC.")
    ] = None,
    version: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only what this version answered.")] = None,
    device: Annotated[list[str] | None, typer.Option(metavar="ID", help="Only this device's. Repeatable.")] = None,
    signature: Annotated[
        str | None, typer.Option(metavar="NAME", help="The signature to export. Default: the one with the most rows.")
    ] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Gather a model's captures, with their truth where it is known, for testing and retraining."""
    from agent.fleet import export as writing
    from agent.fleet.captures import Selection, gather, in_reports, keep_one_signature

    selection = Selection(f"{since:%Y%m%dT%H%M%S}" if since else "", version, tuple(device or ()))
    with progress("Gathering captures"):
        gathered = gather(in_reports(open_reports(reports, reports_credentials, flags), name, selection))
        _require_rows(gathered, "Check --since, --version and --device.")
        if labelled:
            gathered.rows = [row for row in gathered.rows if row.truth]
            _require_rows(gathered, "None has had feedback yet. Leave out --labelled.")
        keep_one_signature(gathered, signature)
        write = writing.write_samples if output.suffix.lower() == ".npz" else writing.write_pictures
        written = write(gathered, output)
    for remark in gathered.remarks:
        complain(f"Warning: {remark}")
    if as_json:
        listed = [{"path": str(each.path), "rows": each.rows, "with_truth": each.with_truth} for each in written]
        print_json({"captures": gathered.captures, "written": listed, "warnings": gathered.remarks})
        return
    for each in written:
        say(f"Wrote {each.path}: {each.rows:,} rows, {each.with_truth:,} with truth.")


def _require_rows(gathered: "Gathered", hint: str) -> None:
    if not gathered.rows:
        raise FieldmodelError(" ".join(["No capture was found.", *gathered.remarks, hint]))


def replay(folder: Path, against: str) -> dict[str, Any]:
    """`against` is a reports location, a folder of captures, one capture, or what `captures export` wrote."""
    from agent.bulk._local import open_pool
    from agent.bulk._replay import Replay
    from agent.fleet.captures import Selection, gather, in_reports, on_disk
    from agent.install.cache import Origin
    from agent.telemetry.capture_file import is_capture
    from agent.telemetry.spool import FOLDER

    place = Path(against)
    is_url = "://" in against
    if not is_url and not place.exists():
        raise FieldmodelError(f"There is no {against}. Name the reports location, or a file from `captures export`.")
    with ExitStack() as stack, progress("Replaying captures") as on_stage:
        name, predictor = open_pool(Origin(str(folder)), 1, stack, on_stage)
        if not is_url and place.is_file() and not is_capture(place):
            return Replay(predictor).of_export(place) | {"warnings": []}
        if is_url or (place / FOLDER).is_dir():
            credentials = os.environ.get("FIELDMODEL_REPORTS_CREDENTIALS")
            store = open_reports(against, Path(credentials) if credentials else None, {})
            gathered = gather(in_reports(store, name, Selection()))
        else:
            gathered = gather(on_disk(place))
            gathered.rows = [row for row in gathered.rows if row.about.model == name] or gathered.rows
        _require_rows(gathered, "Name the reports location, or a file from `captures export`.")
        return Replay(predictor).of_captures(gathered.rows) | {"warnings": gathered.remarks}


def show_replay(found: dict[str, Any]) -> None:
    for warning in found["warnings"]:
        complain(f"Warning: {warning}")
    versions = ", ".join(map(str, found["versions"]))
    old = f"version{'s' if len(found['versions']) > 1 else ''} {versions}"
    say(f"Replayed {found['rows']:,} captured rows, which {old} answered in the field.")
    if found["refused"]:
        say(f"  It refused {found['refused']:,}. The first: {found['refusal']}")
    if found["agreement"] is not None:
        say(f"  It agrees on {found['agreement']:.1%}.")
    truth = found["truth"]
    if truth is None:
        say("  None has truth, so neither can be called better.")
        return
    measure, shape = ("Accuracy", ".1%") if truth["measure"] == "accuracy" else ("Mean error", ".4g")
    verdict = "The difference may be chance."
    if truth["is_better"] or truth["is_worse"]:
        verdict = f"It is {'better' if truth['is_better'] else 'worse'} beyond chance."
    figures = f"{truth['new']:{shape}}, against {truth['old']:{shape}}"
    say(f"  {measure} on the {truth['rows']:,} with truth: {figures}. {verdict}")
