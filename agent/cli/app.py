"""The commands, and how a failure becomes a message and an exit status."""

import io
import os
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from agent.cli import captures, device, feedback, fleet, predict, service, stores, training
from agent.cli.options import Command
from agent.cli.terminal import complain, say
from agent.errors import FieldmodelError, UsageError
from agent.host import conventions
from agent.store import urls
from model_contracts.errors import ContractError


class _Commands(TyperGroup):
    """The parser quotes a word that is out of place, and that may be a URL with a secret in it."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        ctx.meta["words"] = list(args)
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:
            error.message = urls.without_secrets_of(ctx.meta.get("words", ()), error.message)
            raise


app = typer.Typer(
    cls=_Commands,
    help="Keeps TensorFlow models fresh on devices in the field, and serves them to local programs.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"fieldmodel {version('fieldmodel')}")
        raise typer.Exit


@app.callback()
def _main(_: bool = typer.Option(False, "--version", callback=_show_version, help="Print the version.")) -> None:
    pass


for _command in (
    training.demo,
    training.scaffold,
    training.check,
    training.publish,
    fleet.promote,
    fleet.rollout,
    fleet.fleet,
    fleet.accept,
    device.run,
    predict.predict,
    feedback.feedback,
    device.status,
    device.update,
    device.rollback,
    device.pin,
    device.unpin,
    device.retry,
    device.reload,
    device.doctor,
):
    app.command(_command.__name__, cls=Command)(_command)
app.add_typer(stores.app, name="store")
app.add_typer(captures.app, name="captures")
app.add_typer(service.app, name="service")


def run() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A label may hold letters that a device's locale lacks.
            stream.reconfigure(encoding=conventions.OUTPUT_ENCODING, errors="backslashreplace")
    # typer would otherwise build every command's options first, and the daemon's start is timed in tenths of a second.
    if sys.argv[1:2] in (["run"], ["predict"]):
        app.registered_commands = [command for command in app.registered_commands if command.name == sys.argv[1]]
        app.registered_groups = []
    try:
        # `predict` expands its own patterns. typer would do so in every word, as in a note or `--window "* 2 * * *"`.
        app(prog_name="fieldmodel", windows_expand_args=False)
    except (FieldmodelError, ContractError) as error:
        complain(urls.without_secrets_of(sys.argv[1:], f"Error: {error}"))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        complain(f"Error: {error.strerror or error}" + (f": {error.filename}" if error.filename else ""))
        sys.exit(1)
