"""Starts the daemon for `fieldmodel run`.

typer would take a fifth of the daemon's start, and stay in its memory for good. So a command line of nothing but
known flags is read here. Any other goes to typer, which gives the help and the errors.
"""

import gc
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from agent.cli.command import as_command
from agent.cli.terminal import start_logging
from agent.host import mapped_pages, service
from agent.settings import run as settings

_CONFIG = "config"


def run_if_plain(words: Sequence[str]) -> None:
    """Returns only if `words`, which follow `run`, are for typer to read."""
    flags = plain_flags(words)
    if flags is not None:
        config = flags.pop(_CONFIG, None)
        with as_command():
            run_daemon(flags, None if config is None else Path(config))


def plain_flags(words: Sequence[str]) -> dict[str, Any] | None:
    """The values that typer would give, by name."""
    names = {settings.flag_of(name): name for name in (_CONFIG, *settings.KINDS)} | {"-v": "verbose"}
    flags: dict[str, Any] = {}
    rest = iter(words)
    for word in rest:
        flag, equals, attached = word.partition("=")
        name = names.get(flag)
        if name is None:
            return None
        kind = settings.KINDS.get(name, settings.PATH)
        value = attached if equals or kind is settings.SWITCH else next(rest, None)
        is_url = name == _CONFIG and ":/" in (value or "")
        if value is None or is_url or (equals and kind is settings.SWITCH):
            return None
        if kind is settings.SWITCH:
            flags[name] = True
        elif name != _CONFIG and is_repeatable(name):
            flags.setdefault(name, []).append(value)
        else:
            flags[name] = value
    return flags


def is_repeatable(name: str) -> bool:
    """Whether a setting's flags are gathered in a list. So a second --model or --store is refused, and is not lost."""
    return bool(settings.KINDS[name].separator) or name in ("model", "store")


def run_daemon(flags: dict[str, Any], config: Path | None) -> NoReturn:
    from agent.daemon import daemon
    from agent.daemon.configuration import Configuration

    # `main` turned the collector off. No collection need spend a caller's time on what has been loaded.
    gc.freeze()
    gc.enable()
    mapped_pages.release_pages()
    configuration = Configuration(flags, config)
    start_logging(logging.DEBUG if configuration.settings.verbose else logging.INFO)
    daemon.run(configuration)
    # Everything is on disk by now, and a thread that is stuck on a dead link must not hold up the exit.
    logging.shutdown()
    service.report_stopped()
    os._exit(0)
