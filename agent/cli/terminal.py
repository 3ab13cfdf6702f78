"""Terminal output and logging. Names, labels and reasons are untrusted, so control characters are escaped."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from agent.host import service
from model_contracts.text import size as size

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def say(text: object = "") -> None:
    print(plain(text), flush=True)


def complain(text: object) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None), flush=True)


def say_pairs(pairs: Sequence[tuple[str, object]]) -> None:
    width = max((len(key) for key, _ in pairs), default=0) + 2
    for key, value in pairs:
        say("  " + key.ljust(width) + str(value).replace("\n", "\n  " + " " * width))


@contextmanager
def progress(title: str) -> Iterator[Callable[[str], None]]:
    """A spinner, on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(plain(title))) as spinner:
        yield lambda doing: spinner.update(Text(plain(f"{title}: {doing}")))


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Indented, so that a reason from a model's code cannot pass for a line of our own.
        return plain(super().format(record)).replace("\n", "\n    ")


def start_logging(level: int) -> None:
    """Enables only our own loggers, because libraries log whole URLs, which can hold secrets."""
    timed = _Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handlers = service.log_handlers(_Formatter(), timed)
    logging.getLogger().addHandler(logging.NullHandler())
    for name, threshold in (("agent", level), ("asyncio", logging.ERROR)):
        for handler in handlers:
            logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).setLevel(threshold)
