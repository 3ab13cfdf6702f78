"""The `predict` command. It checks the flags and prints; agent.bulk reads the files and runs the job."""

from __future__ import annotations

import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agent.cli.options import Channel, Json, Socket, connect, with_settings
from agent.cli.terminal import complain, progress
from agent.errors import NotFound, Unavailable, UsageError
from agent.host.signals import raise_on_stop
from agent.host.spawning import start_early_worker
from agent.settings.run import ACCESS, gather, gather_access
from model_contracts.channel import DEFAULT_CHANNEL

if TYPE_CHECKING:
    from agent.bulk._job import BulkJob
    from agent.bulk._outputs import OutputPath
    from agent.bulk._types import Sink, Span

_NAME_HELP = "The model's name. With a slash in it, such as ./my_model, a model folder to run with no daemon."
_FILES_HELP = 'Images, videos, CSV, WAV, .npy, .npz, folders, or quoted patterns such as "scans/**/*.png".'
_COLUMNS_HELP = "The CSV columns for a model with one input, in order and with commas between."
_OUTPUT_HELP = (
    "Save to a .npy, .npz, .json, .jsonl, .csv or .png, or a folder of masks or of pictures with their boxes. "
    "With -, print JSON Lines."
)


def _count(text: str, least: int = 1) -> Any:
    return typer.Option(metavar="N", min=least, help=text, show_default=False)


@with_settings(["root", *ACCESS])
def predict(
    name: Annotated[str, typer.Argument(metavar="NAME", help=_NAME_HELP)],
    paths: Annotated[list[str], typer.Argument(metavar="FILE...", help=_FILES_HELP)],
    socket: Socket = None,
    as_json: Json = False,
    output: Annotated[str | None, typer.Option(metavar="FILE", help=_OUTPUT_HELP)] = None,
    signature: Annotated[str | None, typer.Option(metavar="NAME", help="The signature to call.")] = None,
    top: Annotated[int, typer.Option(metavar="K", min=1, help="How many labels to give for each row.")] = 3,
    batch: Annotated[int | None, _count("Send N rows at a time, even if they depend on one another.")] = None,
    columns: Annotated[str | None, typer.Option(metavar="NAMES", help=_COLUMNS_HELP)] = None,
    window: Annotated[
        int | None, _count("Samples of sound, or CSV lines, in each row, for a model that takes any number.")
    ] = None,
    tile: Annotated[bool, typer.Option("--tile", help="Cut each picture into tiles, and stitch one mask.")] = False,
    tile_size: Annotated[
        str | None, typer.Option(metavar="N|HxW", help="The tile size, for a model that takes any. Default: 512.")
    ] = None,
    overlap: Annotated[int, _count("Pixels that neighbouring tiles share.", 0)] = 0,
    workers: Annotated[int | None, _count("With no daemon, the most workers. Default: one for each core.")] = None,
    store: Annotated[
        str | None, typer.Option(metavar="STORE", help="Run NAME from this store, with no daemon.")
    ] = None,
    channel: Channel = DEFAULT_CHANNEL,
    version: Annotated[int | None, _count("With `--store`, this version in place of the stable one.")] = None,
    **flags: Any,
) -> None:
    """Predict on files: through the daemon, from a model folder, or from a store.

    A file that fails is named, the others go on, and the exit status is 1.
    """
    is_file = name.lower().endswith((".zip", ".tflite", ".onnx")) and Path(name).is_file()
    is_folder = "/" in name or os.sep in name or name in (".", "..") or is_file
    if (overlap or tile_size) and not tile:
        raise UsageError("--overlap and --tile-size go with --tile.")
    if tile:
        _refuse_size_as_file(paths)
    if store and is_folder:
        raise UsageError(f"With --store, NAME is a model's name, and not the path {name}.")
    if not store and (version or channel != DEFAULT_CHANNEL or flags.get("root")):
        raise UsageError(
            "--root, --channel and --version go with --store. "
            "Without that flag, predict asks the daemon, even if FIELDMODEL_STORE is set."
        )
    is_local = bool(store) or is_folder
    if workers and not is_local:
        raise UsageError("--workers is for a model folder or --store. The daemon chooses its own.")
    if as_json and output == "-":
        raise UsageError("Give either --json or --output -, since both print.")
    if is_local:
        # The worker imports its code while we import ours. If it is never used, it exits with us.
        start_early_worker()
    # This process does no heavy arithmetic, and numpy's threads would spin on the workers' cores at start-up.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from agent.bulk import _daemon
    from agent.bulk._inputs import FileFinder
    from agent.bulk._job import BulkJob
    from agent.bulk._outputs import OutputPath
    from agent.bulk._types import Options

    names = tuple(name.strip() for name in columns.split(",")) if columns else ()
    options = Options(signature, top, batch, tile, _parse_tile_size(tile_size), overlap, window, names)
    target = None if output is None or output == "-" else OutputPath.named(output)
    # So that workers are stopped and partial outputs removed.
    raise_on_stop()
    with ExitStack() as stack:
        finder = FileFinder(stack, target.path if target else None)
        items = finder.find(paths)
        spans = None
        if finder.remark:
            complain(finder.remark)
        if is_local:
            from agent.bulk._local import open_pool
            from agent.install.cache import Origin

            if all(item.problem for item in items):
                # No file can be read, so skip the build.
                for item in items:
                    complain(f"Error: {item.name}: {item.problem}")
                raise typer.Exit(1)
            origin = Origin(name)
            if store:
                origin = Origin(name, store, gather(flags).get("root"), channel, version, gather_access(flags))
            with progress("Preparing the model") as on_stage:
                job = BulkJob(*open_pool(origin, workers, stack, on_stage), items, options)
        else:
            try:
                client = stack.enter_context(connect(socket, 3600))
                job, spans = _daemon.start(client, name, items, options, stack)
            except (NotFound, Unavailable) as error:
                if not os.path.isfile(f"{name}/model.toml"):  # noqa: PTH113  Path.is_file raises on a long name.
                    raise
                hint = f"To run the model folder {name} with no daemon, write ./{name}."
                raise type(error)(f"{error} {hint}") from None
        for remark in job.remarks:
            complain(remark)
        _run(job, spans, target, _print_format(as_json, output), top)
    if job.wrote:
        complain(f"Wrote {output}.")
    elif target:
        complain(f"{output} was not written, since nothing got an answer.")
    if job.failures:
        if len(items) > 1 or job.rows > 1:
            failed = sum(len(failure.rows) or 1 for failure in job.failures)
            complain(f"{failed} failed; the errors are above.")
        raise typer.Exit(1)


def _refuse_size_as_file(paths: list[str]) -> None:
    for path in paths:
        if re.fullmatch(r"\d+(x\d+)?", path) and not Path(path).exists():
            raise UsageError(f"--tile takes no value. Write --tile --tile-size {path}.")


def _print_format(as_json: bool, output: str | None) -> str | None:
    if as_json:
        return "json"
    if output == "-":
        return "lines"
    if output is None:
        return "text"
    return None


def _parse_tile_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    found = re.fullmatch(r"([1-9]\d{0,4})(?:\s*[x,\u00d7]\s*([1-9]\d{0,4}))?", text.strip().lower())
    if not found:
        raise UsageError(
            f"--tile-size must be a side, such as 256, or a height and width, such as 256x512, not {text}."
        )
    return int(found[1]), int(found[2] or found[1])


def _run(job: BulkJob, spans: list[Span] | None, target: OutputPath | None, printed: str | None, top: int) -> None:
    from agent.bulk._text_writers import JsonLinesWriter, to_json
    from agent.cli.predict_output import TextSink, progress_bar, report_failure

    job.on_failure = lambda failure, span: report_failure(failure, span, target)
    with ExitStack() as stack:
        rows_scroll_by = printed in ("json", "lines") and sys.stdout.isatty()
        if spans is None and not rows_scroll_by:
            job.on_progress = stack.enter_context(progress_bar(job.rows))
        sinks: list[Sink] = []
        if printed == "json":
            sinks.append(stack.enter_context(to_json(sys.stdout.buffer, job.task, top)))
        elif printed == "lines":
            sinks.append(JsonLinesWriter(sys.stdout.buffer, job.task, top))
        elif printed == "text":
            sinks.append(TextSink(job.task, top))
        job.run(target, sinks, spans)
