"""Judges a new version on real traffic, and rolls it back if it does worse than the previous one.

Three things roll a version back:

- It fails on a request, and the previous version answers that same request well.
- It is much slower than the previous version on the same request.
- Its worker crashes `MAX_DEATHS` times with no request to explain it. A kill from outside is no crash.

So a fault that both versions share counts for nothing, and neither does a busy device. Bad input never comes here,
because a worker marks a failure as suspect only when the input was reasonable. If the previous version cannot be
started or asked, the new one stays.

The previous version's worker runs only for these comparisons, which take turns. With `swap = "stop-first"` there is no
room for two workers, so the live one is paused meanwhile.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from agent.errors import FieldmodelError
from agent.install.installer import ProvedBuild
from agent.ipc.frames import Tensors, size_of
from agent.pool.calls import WorkerCall
from agent.pool.pool import WorkerPool
from agent.pool.worker import Worker
from agent.serving.inputs import check_inputs, find_signature
from agent.serving.observers import NOTICEABLE_SECONDS
from agent.serving.version import ServedVersion
from model_contracts.state import split_state
from model_contracts.tensors import Signature

MAX_DEATHS = 3
# Speeds are compared after this many slow requests, and then not again for a moment.
SLOW_REQUESTS = 3
_REST_SECONDS = 1.0
# A request is timed at least twice, and then until it has had this many runs or this much time.
_REPLAYS = 5
_REPLAY_SECONDS = 1.0
# The previous version's worker stays this long after a comparison, in case there is another.
_IDLE_SECONDS = 10


class ProbationMonitor:
    def __init__(
        self,
        served: ServedVersion,
        start_previous: Callable[[], Awaitable[ProvedBuild]],
        roll_back: Callable[[str], None],
        max_slowdown: float,
        *,
        stop_first: bool,
    ) -> None:
        """It hears nothing until it is given to `served.set_monitor`. `roll_back` is called at most once."""
        # Seconds per input byte that a comparison has shown to be acceptable.
        self.cleared_pace = 0.0
        self._served = served
        self._start_previous = start_previous
        self._on_roll_back = roll_back
        self._max_slowdown = served.build.acceptance.max_slowdown or max_slowdown
        self._stop_first = stop_first
        self._previous = WorkerPool(self._start_previous_worker, on_demand=True, idle_seconds=_IDLE_SECONDS)
        self._previous_signatures: tuple[Signature, ...] = ()
        self._comparing = asyncio.Lock()
        self._speed_check: asyncio.Task[None] | None = None
        self._deaths = 0
        self._slow_requests = 0
        self._over = False

    def report_death(self, reason: str) -> None:
        self._deaths += 1
        if self._deaths >= MAX_DEATHS:
            self._roll_back(f"On probation its worker was lost {self._deaths} times. {reason}")

    def report_slow(self, signature: str, inputs: Tensors) -> None:
        self._slow_requests += 1
        checking = self._speed_check is not None and not self._speed_check.done()
        if self._slow_requests >= SLOW_REQUESTS and not checking:
            self._speed_check = asyncio.create_task(self._check_speed(signature, inputs))

    async def report_failure(self, signature: str, inputs: Tensors, reason: str) -> bool:
        with suppress(FieldmodelError):
            async with self._previous_running():
                if await self._time_previous(signature, inputs) is not None:
                    self._roll_back(f"On probation it failed on a request that the previous version answers. {reason}")
                    return True
        return False

    async def end(self) -> None:
        self._over = True
        self._served.set_monitor(None)
        if self._speed_check:
            self._speed_check.cancel()
        await self._previous.close()

    def _roll_back(self, reason: str) -> None:
        if not self._over:
            self._over = True
            self._on_roll_back(reason)

    async def _check_speed(self, signature: str, inputs: Tensors) -> None:
        with suppress(FieldmodelError):
            await self._compare_speeds(signature, inputs)
        await asyncio.sleep(_REST_SECONDS)
        self._slow_requests = 0

    async def _compare_speeds(self, signature: str, inputs: Tensors) -> None:
        """New, old, then new again, each by its best time: a busy spell cannot make just one of them look slow."""
        new = await _best_time(self._time_live, signature, inputs)
        if new is None or new <= NOTICEABLE_SECONDS:
            return
        async with self._previous_running():
            old = await _best_time(self._time_previous, signature, inputs)
        if old is not None and self._is_much_slower(new, old):
            again = await _best_time(self._time_live, signature, inputs)
            new = min(new, again or 0)
            if self._is_much_slower(new, old):
                self._roll_back(
                    f"On probation it was much slower than the previous version: {new * 1000:.1f} ms against "
                    f"{old * 1000:.1f} ms on the same request. If that is expected, set "
                    "acceptance.max_slowdown in model.toml."
                )
        self.cleared_pace = max(self.cleared_pace, 2 * new / (size_of(inputs) or 1))

    def _is_much_slower(self, new: float, old: float) -> bool:
        return new > old * self._max_slowdown and new - old > NOTICEABLE_SECONDS

    async def _time_live(self, signature: str, inputs: Tensors) -> float:
        frame = await self._served.pool.run(WorkerCall(signature, inputs, alone=True))
        return frame.header.seconds

    async def _time_previous(self, signature: str, inputs: Tensors) -> float | None:
        """How long the previous version takes to answer well. None, or FieldmodelError, if it does not."""
        chosen = find_signature(self._previous_signatures, signature)
        own, state = split_state(inputs)
        tensors = check_inputs(chosen, own, in_stream=True)
        # A fault may lie in the state, and be the same in both. A state of another form can only start afresh.
        if chosen.state == find_signature(self._served.build.signatures, signature).state:
            tensors |= state
        frame = await self._previous.run(WorkerCall(chosen.name, tensors, alone=True))
        reply = frame.header
        return None if reply.error or reply.suspect else reply.seconds

    @asynccontextmanager
    async def _previous_running(self) -> AsyncIterator[None]:
        async with self._comparing, AsyncExitStack() as stack:
            if self._over:
                raise FieldmodelError("Probation is over.")
            if self._stop_first:
                await stack.enter_async_context(self._served.pool.paused())
                stack.push_async_callback(self._previous.stop_workers)
            await self._previous.fill()
            yield

    async def _start_previous_worker(self) -> Worker:
        proved = await self._start_previous()
        self._previous_signatures = proved.build.signatures
        return proved.worker


async def _best_time(
    measure: Callable[[str, Tensors], Awaitable[float | None]], signature: str, inputs: Tensors
) -> float | None:
    times: list[float] = []
    while len(times) < 2 or (len(times) < _REPLAYS and sum(times) < _REPLAY_SECONDS):
        seconds = await measure(signature, inputs)
        if seconds is None:
            return None
        times.append(seconds)
    return min(times)
