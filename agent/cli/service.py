"""The commands that set up and control the service."""

import typer

from agent.cli.terminal import say
from agent.host import conventions, service

app = typer.Typer(help="Set up and control the service.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def install() -> None:
    """On Windows, set up the service and start it. From a newer zip, this upgrades. On Linux, the package does both."""
    from agent.settings import template

    say(service.install(template.commented()))
    if not template.names_a_source(conventions.SERVICE_CONFIG):
        say(f"Name the store and its root file in {conventions.SERVICE_CONFIG}, then run `{conventions.RESTART}`.")


@app.command()
def start() -> None:
    """Start the service, and wait until it answers."""
    say(service.start())


@app.command()
def stop() -> None:
    """Stop the service, once running requests finish. It starts again at the next boot."""
    say(service.stop())


@app.command()
def restart() -> None:
    """Stop the service, and start it again."""
    service.stop()
    say(service.start())


@app.command()
def remove() -> None:
    """On Windows, remove the service and its program. The settings, state and logs stay."""
    say(service.remove())
