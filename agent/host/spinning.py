"""Waits for a message without sleeping, while messages come back to back.

To wake a process on an idle core takes about 50 µs, twice in each call, which is much for a small model. So a waiter
whose last wait was short looks again and again before it sleeps. These hold:

- A spin lasts at most `SPIN_SECONDS`, and follows only a wait that was shorter. So an idle process spends nothing, and
  neither does one that is called at a camera's pace.
- It uses only a core that nobody wants. It offers the core at every turn, and ends once an offer has been taken.
- The taker may keep the core for milliseconds, where a sleeper would have been woken at once. If that keeps happening,
  spinning pauses, so that such delays take at most `_LOST_SHARE` of the time.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Generic, TypeVar

from agent.host import usage

SPIN_SECONDS = 0.001
# An offer that lasts longer than this was taken.
_TAKEN_SECONDS = 0.00005
_LOST_SHARE = 0.01
# This much may be lost before there is a pause, since any machine has stray delays. No one delay counts for more.
_SPARE_SECONDS = 0.01

_T = TypeVar("_T")


@functools.cache
def _way_to_offer() -> Callable[[], object] | None:
    """None where spinning does not pay, or is not known to."""
    if sys.platform == "win32" or usage.cores() == 1:
        return None
    # `os.sched_yield` keeps Python's lock, and so would stop the caller's other threads.
    return ctypes.CDLL(None).sched_yield


class Spinner(Generic[_T]):
    def __init__(self, poll: Callable[[float], _T], longest_gap: float) -> None:
        """`poll` waits for up to so many seconds, and gives something true if a message has come.

        A wait does not spin if it begins more than `longest_gap` seconds after the last one ended.
        """
        self._poll = poll
        self._longest_gap = longest_gap
        self._offer_core = _way_to_offer()
        # A wait spins if it begins between these two times.
        self._paused_until = 0.0
        self._brisk_until = 0.0

    def wait(self, seconds: float) -> _T:
        """As `poll`, but for up to one spin longer."""
        if self._offer_core is None:
            return self._poll(seconds)
        began = perf_counter()
        ready = self._spin(self._offer_core, began) if self._paused_until <= began < self._brisk_until else None
        ready = ready or self._poll(seconds)
        now = perf_counter()
        self._brisk_until = now + self._longest_gap if now - began < SPIN_SECONDS else 0
        return ready

    def _spin(self, offer_core: Callable[[], object], began: float) -> _T | None:
        now = began
        while now - began < SPIN_SECONDS:
            if ready := self._poll(0):
                return ready
            offered_at = perf_counter()
            offer_core()
            now = perf_counter()
            away = now - offered_at
            if away > SPIN_SECONDS:
                earliest = now - _SPARE_SECONDS / _LOST_SHARE
                self._paused_until = max(self._paused_until, earliest) + min(away, _SPARE_SECONDS) / _LOST_SHARE
            if away > _TAKEN_SECONDS:
                break
        return None
