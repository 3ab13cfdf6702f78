"""Requests to stop or reload, as signals."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

assert sys.platform == "linux"


def on_stop(loop: AbstractEventLoop, callback: Callable[[], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, callback)


def on_reload(loop: AbstractEventLoop, callback: Callable[[], object]) -> None:
    loop.add_signal_handler(signal.SIGHUP, callback)


def raise_on_stop() -> None:
    """A signal that we were told to ignore stays ignored."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
