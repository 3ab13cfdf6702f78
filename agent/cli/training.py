"""The training team's commands: demo, scaffold, check and publish."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from agent.cli.options import Channel, Json, Keys, ModelDir, Store, Verbose, percent_option, with_access
from agent.cli.stores import open_repository
from agent.cli.terminal import complain, print_json, progress, say
from agent.errors import FieldmodelError, UsageError
from model_contracts.channel import DEFAULT_CHANNEL
from model_contracts.engines import AUTO, ENGINE_SETTINGS, PREBUILDABLE, EngineOptions, excluded_by
from model_contracts.errors import ContractError

if TYPE_CHECKING:
    from agent.publisher.workflow import PublishResult


@contextmanager
def _workspace() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fieldmodel-") as work:
        yield Path(work)


def demo(
    folder: Annotated[Path | None, typer.Argument(metavar="[FOLDER]", help="A new folder for its files.")] = None,
) -> None:
    """Train, publish, serve, update under traffic, and refuse a broken release, all offline."""
    from agent.demo.script import run_demo

    _require_builder("demo")
    run_demo(folder, say)


def scaffold(
    folder: ModelDir,
    force: Annotated[bool, typer.Option("--force", help="Replace model.toml, and keep the old one as .bak.")] = False,
    verbose: Verbose = False,
) -> None:
    """Write a model.toml by trying what is in the folder, which runs its code. Guesses are marked CONFIRM."""
    from agent.publisher import checking

    if not folder.exists():
        raise FieldmodelError(f"There is no folder {folder}.")
    target = folder / "model.toml"
    if target.exists() and not force:
        raise FieldmodelError(f"{target} exists, and was left as it is. To write a new one, add --force.")
    with _workspace() as work, progress("Reading the folder") as on_stage:
        text = checking.scaffold(folder, work, on_stage)
    say(text)
    if not folder.is_dir():
        complain(f"{folder} was not changed. Save the above as model.toml, and put it in one folder with the model.")
        return
    if target.exists():
        backups = (folder / f"model.toml.bak{number or ''}" for number in range(10_000))
        target.rename(next(backup for backup in backups if not backup.exists()))
    target.write_text(text, "utf-8")
    confirm = "Look over the lines marked CONFIRM, then run" if "CONFIRM" in text else "Next, run"
    if text.startswith("# CONFIRM"):
        confirm = "It does not pass yet, and its first line says why. Mend that, then run"
    complain(f"Wrote {target}. {confirm} `fieldmodel check`.")


def check(
    folder: ModelDir,
    engine: Annotated[str, typer.Option(metavar="NAME", help="Try only this engine.")] = AUTO,
    threads: Annotated[int | None, typer.Option(metavar="N", min=1, max=1024, help="Threads for the engine.")] = None,
    fp16: Annotated[bool, typer.Option("--fp16", help="Also try engines in half precision.")] = False,
    winograd: Annotated[
        str, typer.Option(metavar="auto|off", help="With off, use only LiteRT's own convolutions.")
    ] = AUTO,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="CAPTURES",
            help="Also replay captures beside the devices' answers: a reports location, or a .npz from an export.",
        ),
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Build and prove a model folder exactly as a device would."""
    from agent.cli import captures, check_report
    from agent.install import runtimes
    from agent.publisher import checking

    if engine not in ENGINE_SETTINGS:
        raise UsageError(f"--engine must be one of {', '.join(ENGINE_SETTINGS)}, not {engine!r}.")
    if winograd not in (AUTO, "off"):
        raise UsageError(f"--winograd must be one of auto, off, not {winograd!r}.")
    options = EngineOptions(engine, threads, fp16, excluded=excluded_by(winograd=winograd))
    try:
        runtimes.require_builder_for(folder, "`fieldmodel check` of this model")
        with _workspace() as work, progress("Checking") as on_stage:
            packed = checking.pack(folder, work, check=True, on_stage=on_stage, options=options)
            report = check_report.gather(packed, work)
        if against:
            report["against"] = captures.replay(folder, against)
    except (FieldmodelError, ContractError) as error:
        if as_json:
            print_json({"ok": False, "error": str(error)})
        raise
    if as_json:
        print_json(report)
    else:
        check_report.show(report)
        if against:
            captures.show_replay(report["against"])


@with_access
def publish(
    folder: ModelDir,
    store: Store,
    keys: Keys,
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Run no model code, and ship every tensor. Devices still prove it.")
    ] = False,
    breaking: Annotated[
        bool,
        typer.Option(
            "--breaking", help="Allow dropping, renaming or narrowing an input or output, or changing existing labels."
        ),
    ] = False,
    prebuild: Annotated[bool, typer.Option("--prebuild", help="Add a LiteRT export, for slim devices.")] = False,
    prebuild_for: Annotated[
        list[str] | None, typer.Option(metavar="EXPORT", help=f"Add an export: {', '.join(PREBUILDABLE)}. Repeatable.")
    ] = None,
    reference: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="An .npz or a folder of pictures to judge drift against, in place of the samples. It is not uploaded.",
        ),
    ] = None,
    channel: Channel = DEFAULT_CHANNEL,
    percent: Annotated[
        float | None, percent_option("Make it the candidate for this share of devices, in place of any other.")
    ] = None,
    shadow: Annotated[
        bool | None, typer.Option(help="Ask for a shadow trial, or not. Default: as model.toml says.")
    ] = None,
    if_better: Annotated[
        bool, typer.Option("--if-better", help="Publish only if it beats the stable release. If not, exit with 0.")
    ] = False,
    allow_worse: Annotated[
        bool,
        typer.Option(
            "--allow-worse", help="Even if it is worse than the stable release, at chance, or always answers the same."
        ),
    ] = False,
    allow_older: Annotated[
        bool, typer.Option("--allow-older", help="Take the checkpoint that model.toml names, even if there are newer.")
    ] = False,
    again: Annotated[
        bool, typer.Option("--again", help="Make a new version, even of a release that is there or was withdrawn.")
    ] = False,
    note: Annotated[str | None, typer.Option(metavar="TEXT", help="What is new in it.")] = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="NAME=NUMBER", help="A figure from training, to record. Repeatable.")
    ] = None,
    run_id: Annotated[str | None, typer.Option(metavar="ID", help="The training run that made it.")] = None,
    git_commit: Annotated[
        str | None, typer.Option(metavar="HASH", help="Its source's commit. Default: as git says of MODEL_DIR.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
    **flags: Any,
) -> None:
    """Check a model folder, sign it and upload it as the model's next version. Needs the publishing key.

    Without `--percent`, it becomes the channel's stable release and any candidate is withdrawn. A release that is in
    the store already keeps its version. One that does worse on the samples than the stable release is refused.
    """
    from agent.publisher import workflow

    pairs = [text.rpartition("=") for text in metric or ()]
    if not all(name for name, _, _ in pairs):
        raise UsageError("Write --metric as NAME=NUMBER, such as val_accuracy=0.97.")
    request = workflow.PublishRequest(
        no_check=no_check,
        breaking=breaking,
        prebuild=prebuild,
        prebuild_for=prebuild_for or (),
        reference=reference,
        channel=channel,
        percent=percent,
        shadow=shadow,
        if_better=if_better,
        allow_worse=allow_worse,
        allow_older=allow_older,
        again=again,
        note=note,
        metrics={name: number for name, _, number in pairs},
        run_id=run_id,
        git_commit=git_commit,
    )
    repository = open_repository(store, keys, flags)
    lines: list[str] = []
    try:
        with progress("Publishing") as on_stage:
            result = workflow.publish(folder, repository, request, say=lines.append, on_stage=on_stage)
        for warning in result.warnings:
            complain(f"Warning: {warning}")
    finally:
        # Once the spinner has gone, and also before a refusal.
        for line in () if as_json else lines:
            say(line)
    if as_json:
        print_json(_published_fields(result))


def _published_fields(result: "PublishResult") -> dict[str, Any]:
    done = result.details
    prebuilt = done.prebuilt_sizes if done else {}
    return {
        "name": result.name,
        "version": result.version,
        "release": result.release,
        "channel": result.channel,
        "published": result.published,
        "outcome": result.outcome,
        "weights": result.weights,
        "score": msgspec.to_builtins(result.score),
        "stable_score": msgspec.to_builtins(result.stable_score),
        **(_sizes(done.full_size, done.update_size) if done else _sizes(None, None)),
        "prebuilt": {export: _sizes(whole, update) for export, (whole, update) in prebuilt.items()},
    }


def _sizes(whole: int | None, update: int | None) -> dict[str, int | None]:
    return {"download_bytes": whole, "update_bytes": update}


def _require_builder(command: str) -> None:
    from agent.install.runtimes import require_builder

    require_builder(f"`fieldmodel {command}`")
