"""The commands."""

import sys
from typing import Any

import typer
from typer.core import TyperGroup

from agent.cli import captures, device, feedback, fleet, predict, service, stores, training
from agent.cli.command import as_command
from agent.cli.options import Command
from agent.cli.terminal import say
from agent.store import urls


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
    # typer would otherwise build every command's options first, which a script that predicts would wait for each time.
    if sys.argv[1:2] == ["predict"]:
        app.registered_commands = [command for command in app.registered_commands if command.name == "predict"]
        app.registered_groups = []
    with as_command():
        # `predict` expands its own patterns. typer would do so in every word, as in a note or `--window "* 2 * * *"`.
        app(prog_name="fieldmodel", windows_expand_args=False)
