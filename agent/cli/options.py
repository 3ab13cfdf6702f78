"""Options that several commands share, so that each is spelt, checked and explained in one way.

The help texts here and in the commands are also the manual's: `make docs` writes docs/commands.md from them.
"""

import inspect
import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from agent.cli.running import is_repeatable
from agent.cli.terminal import start_logging
from agent.client import Client
from agent.errors import UsageError
from agent.settings import run as settings
from model_contracts.config import NAME, NAME_RULE

_STARTING_SECONDS = 2.0
# A Path has lost one of the two slashes. A single letter would be a drive's.
_URL_AS_PATH = re.compile(r"[a-z][a-z0-9]+:/", re.IGNORECASE)
_Command = TypeVar("_Command", bound=Callable[..., None])


class Command(TyperCommand):
    """Refuses a URL in place of a file or folder. It would be taken for a relative path, and shown with its secrets."""

    def invoke(self, ctx: Any) -> Any:
        for param in self.params:
            value = ctx.params.get(param.name)
            if isinstance(value, Path) and _URL_AS_PATH.match(value.as_posix()):
                raise UsageError(f"{param.opts[0]} takes a path on this machine, not a URL.")
        return super().invoke(ctx)


def checked_channel(name: str | None) -> str | None:
    if name is not None and not NAME.fullmatch(name):
        raise UsageError(f"A channel's name must be {NAME_RULE}.")
    return name


def checked_percent(parameter: typer.CallbackParam, value: float | None) -> float | None:
    if value is not None and not 0 <= value <= 100:
        raise UsageError(f"{parameter.opts[0]} must be from 0 to 100.")
    return value


def percent_option(text: str) -> Any:
    return typer.Option(metavar="N", help=text, callback=checked_percent)


def _start_logging(verbose: bool) -> bool:
    start_logging(logging.DEBUG if verbose else logging.WARNING)
    return verbose


STORE_OPTION = typer.Option("--store", metavar="STORE", help="The store: a folder or a URL.", envvar="FIELDMODEL_STORE")

ModelDir = Annotated[Path, typer.Argument(metavar="MODEL_DIR", help="A model folder, or a .zip of one.")]
ModelName = Annotated[str, typer.Argument(metavar="NAME", help="The model's name.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show TensorFlow's own log.", callback=_start_logging)]
Socket = Annotated[Path | None, typer.Option(metavar="PATH", help="The daemon's socket.", envvar="FIELDMODEL_SOCKET")]
Store = Annotated[str, STORE_OPTION]
Keys = Annotated[Path, typer.Option(metavar="KEY_DIR", help="The folder of signing keys.", envvar="FIELDMODEL_KEYS")]
Root = Annotated[Path | None, typer.Option(metavar="FILE", help="Verify the store against this root.json.")]
RootInKeys = Annotated[Path | None, typer.Option(metavar="KEY_DIR", help="The same as `--root KEY_DIR/root.json`.")]
Channel = Annotated[str, typer.Option(metavar="NAME", help="The channel to use.", callback=checked_channel)]
AnyChannel = Annotated[str | None, typer.Option(metavar="NAME", help="Only this channel.", callback=checked_channel)]


def connect(socket: Path | None, timeout: float = 60) -> Client:
    """A client that waits briefly for a daemon that has only just been started."""
    client = Client(socket, timeout=timeout)
    client._pool.restart_wait = _STARTING_SECONDS
    return client


def with_settings(names: Iterable[str]) -> Callable[[_Command], _Command]:
    """Give a command that takes `**flags` an option for each of these settings."""

    def decorate(command: _Command) -> _Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        command.__signature__ = signature.replace(parameters=[*own, *map(_option, names)])  # type: ignore[attr-defined]
        return command

    return decorate


def shown_default(name: str) -> str | None:
    about = next(item for item in fields(settings.Settings) if item.name == name)
    return about.metadata["shown"] or (str(about.default) if about.default else None)


def _option(name: str) -> inspect.Parameter:
    about = next(item for item in fields(settings.Settings) if item.name == name)
    kind = settings.KINDS[name]
    text = about.metadata["help"]
    if default := shown_default(name):
        text += f" Default: {default}."
    flags = [settings.flag_of(name)]
    if name == "verbose":
        flags.append("-v")
    annotation: Any = str
    if kind is settings.SWITCH:
        annotation = bool
    elif is_repeatable(name):
        annotation = list[str]
    option = typer.Option(None, *flags, metavar=kind.metavar or None, help=text, show_default=False)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation | None)


with_access = with_settings(settings.ACCESS)
