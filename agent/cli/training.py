"""The training team's commands: demo, scaffold, check and publish."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agent.cli.options import Channel, Json, Keys, ModelDir, Store, Verbose, percent_option, with_access
from agent.cli.stores import open_repository
from agent.cli.terminal import complain, print_json, progress, say, size
from agent.errors import FieldmodelError, UsageError
from model_contracts.channel import DEFAULT_CHANNEL
from model_contracts.drift import MIN_REFERENCE_ROWS
from model_contracts.engines import AUTO, ENGINE_SETTINGS, EXPORTS, EngineOptions, excluded_by
from model_contracts.errors import ContractError

if TYPE_CHECKING:
    from agent.install.installer import ProvedBuild
    from agent.publisher.publishing import Published

_PREBUILDABLE = [name for name in EXPORTS if name != "tensorflow"]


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
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Build and prove a model folder exactly as a device would."""
    from agent.cli import check_report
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
    except (FieldmodelError, ContractError) as error:
        if as_json:
            print_json({"ok": False, "error": str(error)})
        raise
    if as_json:
        print_json(report)
    else:
        check_report.show(report)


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
        list[str] | None, typer.Option(metavar="EXPORT", help=f"Add an export: {', '.join(_PREBUILDABLE)}. Repeatable.")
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
    as_json: Json = False,
    verbose: Verbose = False,
    **flags: Any,
) -> None:
    """Check a model folder, sign it and upload it as the model's next version. Needs the publishing key.

    Without `--percent`, it becomes the channel's stable release and any candidate is withdrawn.
    """
    from agent.install import runtimes
    from agent.publisher import checking, publishing
    from model_contracts.release import override_shadow

    exports = ["litert"] if prebuild else []
    for export in prebuild_for or ():
        if export not in _PREBUILDABLE:
            raise UsageError(f"--prebuild-for must be one of {', '.join(_PREBUILDABLE)}, not {export!r}.")
        if export not in exports:
            exports.append(export)
    if exports and no_check:
        raise UsageError("--prebuild has to build the model, and --no-check forbids that. Drop one of them.")
    if reference and no_check:
        raise UsageError("--reference has to run the model, and --no-check forbids that. Drop one of them.")
    runtimes.require_builder_for(folder, "`fieldmodel publish` of this model")
    repository = open_repository(store, keys, flags)
    publishing.preflight(repository)
    with _workspace() as work, progress("Publishing") as on_stage:
        packed = checking.pack(
            folder, work, check=not no_check, on_stage=on_stage, prebuild=exports, reference=reference
        )
        on_stage("uploading")
        terms = publishing.PublishOptions(channel, percent, breaking)
        done = publishing.publish(
            repository, override_shadow(packed.contents, shadow), packed.blobs, work, terms, packed.prebuilt
        )
    for warning in _publish_warnings(done, packed.proved):
        complain(f"Warning: {warning}")
    if as_json:
        print_json(_published_fields(done, channel))
    else:
        _show_published(done, packed.proved, channel, percent)


def _publish_warnings(done: "Published", proved: "ProvedBuild | None") -> Iterator[str]:
    if proved:
        yield from proved.build.warnings
    yield from done.warnings
    if done.dropped_exports:
        yield (
            f"Version {done.previous} was prebuilt for {', '.join(done.dropped_exports)}, and this is not. "
            "Slim devices that rely on that will reject it. See --prebuild."
        )


def _published_fields(done: "Published", channel: str) -> dict[str, Any]:
    return {
        "name": done.manifest.name,
        "version": done.manifest.version,
        "release": done.id,
        "channel": channel,
        **_sizes(done.full_size, done.update_size),
        "prebuilt": {export: _sizes(whole, update) for export, (whole, update) in done.prebuilt_sizes.items()},
    }


def _show_published(done: "Published", proved: "ProvedBuild | None", channel: str, percent: float | None) -> None:
    def downloads(whole: int, update: int | None) -> str:
        delta = "" if update is None else f"; one on version {done.previous}, {size(update)}"
        return f"new device downloads {size(whole)}{delta}."

    share = "" if percent is None else f", for {percent:g}% of devices"
    say(f"Published {done.manifest.name} version {done.manifest.version} on channel {channel}{share}.")
    if shadow := done.manifest.contents.config.shadow:
        say(f"Each device will first try it in shadow, on at least {shadow.min_count} requests.")
    if proved:
        say(f"Proved on {proved.engine}. {proved.note or ''}".strip())
        if profile := done.manifest.contents.profile:
            say(f"Devices will judge drift against a reference of {profile.rows:,} rows.")
        else:
            say(f"Devices cannot judge drift: that needs {MIN_REFERENCE_ROWS} real samples, or --reference.")
    else:
        say("Not checked: each device will judge it.")
    say(f"A {downloads(done.full_size, done.update_size)}")
    for export, (whole, update) in done.prebuilt_sizes.items():
        say(f"Prebuilt for {EXPORTS[export].title}: a {downloads(whole, update)}")


def _sizes(whole: int, update: int | None) -> dict[str, int | None]:
    return {"download_bytes": whole, "update_bytes": update}


def _require_builder(command: str) -> None:
    from agent.install.runtimes import require_builder

    require_builder(f"`fieldmodel {command}`")
