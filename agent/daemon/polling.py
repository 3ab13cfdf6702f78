"""Polls the source, one poll at a time, with jitter, whatever the wall clock does.

APScheduler keeps the timetable, and it follows the wall clock. `Timetable` copes with a leap forward. A step back
would stall it, so `_guard` watches the monotonic clock and fires a poll that is overdue.
"""

import asyncio
import importlib
import logging
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from enum import IntEnum
from typing import TYPE_CHECKING, Any, TypeVar

from agent.errors import FieldmodelError
from agent.host.threads import in_thread

if TYPE_CHECKING:
    from agent.daemon.timetable import Timetable

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_JITTER = 0.2
# A device with nothing to serve does not wait a whole interval, at first.
_EAGER_SECONDS = 10
_STARTING_SECONDS = 1


class _Urgency(IntEnum):
    """A poll cancels a less urgent one that is under way."""

    TIMETABLE = 0
    OPERATOR = 1
    STICK = 2


class SourcePoller:
    def __init__(
        self, poll: Callable[[str | None], Awaitable[None]], seconds: float, eager: Callable[[], bool]
    ) -> None:
        self._poll = poll
        self._seconds = seconds
        self._eager = eager
        self._one_at_a_time = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._under_way: asyncio.Task[str | None] | None = None
        self._urgency = _Urgency.TIMETABLE
        self._fired_at = time.monotonic()
        self._polls = 0
        self._timetable: Timetable | None = None
        self.error: str | None = None
        self.last_poll: float | None = None
        self.last_good_poll: float | None = None

    def start(self, *, at_once: bool) -> None:
        # Spread out, since a fleet that lost power together starts together.
        self._spawn(self._start_timetable(0 if at_once else random.uniform(0, self._seconds)))
        self._guarding = self._spawn(self._guard())

    async def _start_timetable(self, first: float) -> None:
        """APScheduler is loaded after the first answer, and off the event loop."""
        wait = min(first, _STARTING_SECONDS)
        await asyncio.sleep(wait)
        timetable = await in_thread(importlib.import_module, "agent.daemon.timetable")
        self._timetable = timetable.Timetable(self._fire, first - wait, self._delay)

    def set_interval(self, seconds: float) -> None:
        self._seconds = seconds
        self._guarding.cancel()
        self._guarding = self._spawn(self._guard())

    def poll_soon(self) -> None:
        if self._timetable:
            self._timetable.run_now()
        else:
            self._spawn(self._fire())

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Gives up a poll that is under way: it may be waiting on the very store that is being replaced."""
        if self._under_way:
            self._under_way.cancel()
        async with self._one_at_a_time:
            yield

    def stop(self) -> None:
        if self._timetable:
            self._timetable.stop()
        for task in self._tasks:
            task.cancel()

    async def poll_now(self, elsewhere: str | None = None) -> str | None:
        """For an operator, who need not wait for a poll that may be stalled. Returns what went wrong, if anything."""
        urgency = _Urgency.STICK if elsewhere else _Urgency.OPERATOR
        if self._under_way and self._urgency < urgency:
            self._under_way.cancel()
        return await self._take_turn(urgency, elsewhere)

    async def _take_turn(self, urgency: _Urgency, elsewhere: str | None = None) -> str | None:
        async with self._one_at_a_time:
            attempt = self._spawn(self._attempt(elsewhere))
            self._under_way = attempt
            self._urgency = urgency
            await asyncio.wait([attempt])
            if attempt.cancelled():
                return "The poll was cut short by a reload, or by `update --from`. Try again."
            error = attempt.result()
            if not elsewhere:
                self._record_result(error)
            return error

    async def _attempt(self, elsewhere: str | None) -> str | None:
        try:
            await self._poll(elsewhere)
        except FieldmodelError as error:
            return str(error)
        except OSError as error:
            return f"The state folder cannot be used: {error.strerror or error}."
        except Exception as error:
            log.exception("A poll failed")
            return f"The daemon failed: {error!r}."
        return None

    def _record_result(self, error: str | None) -> None:
        if error != self.error:
            log.log(logging.WARNING if error else logging.INFO, "%s", error or "Polling works again")
        self.error = error
        self.last_poll = time.time()
        self._polls += 1
        if not error:
            self.last_good_poll = self.last_poll

    def _delay(self) -> float:
        seconds = self._seconds
        if self._eager():
            # The wait doubles after every six polls.
            seconds = min(seconds, _EAGER_SECONDS * 2 ** min(self._polls // 6, 16))
        return seconds * random.uniform(1 - _JITTER, 1 + _JITTER)

    async def _fire(self) -> None:
        self._fired_at = time.monotonic()
        if not self._one_at_a_time.locked():
            self._spawn(self._take_turn(_Urgency.TIMETABLE))

    async def _guard(self) -> None:
        overdue = self._seconds * (1 + 2 * _JITTER)
        while True:
            await asyncio.sleep(max(self._fired_at + overdue - time.monotonic(), self._seconds * _JITTER))
            if time.monotonic() - self._fired_at >= overdue:
                self.poll_soon()

    def _spawn(self, work: Awaitable[_T]) -> asyncio.Task[_T]:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
