"""The processes of a shadow trial: a worker on the new version, and a child that compares. Callers reach neither.

Both run at idle priority, so that a trial costs callers nothing. On a device that is never idle the trial would then
never end, so once a step has been starved they start again at low priority, and rest between steps.
"""

import asyncio
import logging
import sys
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from agent.errors import DeviceFault, ModelFailure, ReleaseFault
from agent.frontends.offload import Offload
from agent.host.sandbox import Priority, Sandbox
from agent.ipc.frames import Frame, Reply, Tensors
from agent.pool.calls import WorkerCall
from agent.pool.pool import WorkerPool
from agent.pool.worker import Worker
from agent.serving.observers import ObservedRequest
from agent.shadow.plans import Comparison, ComparisonPlan
from model_contracts.tensors import Tensor

log = logging.getLogger(__name__)

# A step at idle priority that takes this long, and this many times the live version's time, is being starved.
_STARVED_SECONDS = 10
_STARVED_FACTOR = 20
# At low priority it then rests this many times as long as it worked.
_REST_FACTOR = 4
# In one run of a trial: this many crashes fail it, and more deaths than this of any kind interrupt it.
_MAX_DEATHS = 3
# The worker's memory is given back after this long with no request.
_IDLE_SECONDS = 600

_T = TypeVar("_T")


def compare_in_child(
    plan: ComparisonPlan, inputs: dict[str, Tensor], live: dict[str, Tensor], new: dict[str, Tensor]
) -> Comparison:
    # Only the child may import numpy.
    from agent.shadow import measures

    return measures.compare(plan, inputs, live, new)


class ShadowWorker:
    def __init__(self, start: Callable[[Priority], Awaitable[Worker]], sandbox: Sandbox, *, stop_first: bool) -> None:
        """`stop_first`: the live worker is stopped while this one runs, so callers are waiting and it should hurry.

        `start` raises ReleaseFault if another try cannot help. That interrupts the trial, and does not fail it.
        """
        self._sandbox = sandbox
        self._stop_first = stop_first
        self._priority: Priority = "idle"
        self._pool = WorkerPool(
            lambda: start("normal" if stop_first else self._priority), on_demand=True, idle_seconds=_IDLE_SECONDS
        )
        self._offload = Offload(replace(sandbox, priority=self._priority))
        self._deaths = 0
        self._crashes = 0

    async def answer(self, signature: str, request: ObservedRequest) -> Frame[Reply]:
        """Raises ReleaseFault if it keeps crashing, or DeviceFault if it cannot start or keeps being killed."""
        if self._stop_first:
            return await self._run(signature, request.inputs)
        return await self._unless_starved(lambda: self._run(signature, request.inputs), request.seconds)

    async def compare(self, plan: ComparisonPlan, request: ObservedRequest, outputs: Tensors) -> Comparison:
        tensors = dict(request.inputs), dict(request.outputs), dict(outputs)
        return await self._unless_starved(
            lambda: self._offload.run(sys.maxsize, compare_in_child, plan, *tensors), request.seconds
        )

    async def stop_worker(self) -> None:
        """Until the next request."""
        await self._pool.stop_workers()

    async def close(self) -> None:
        await asyncio.gather(self._pool.close(), self._offload.stop())

    async def _run(self, signature: str, inputs: Tensors) -> Frame[Reply]:
        call = WorkerCall(signature, inputs, alone=True)
        try:
            frame = await self._pool.run(call)
        except ModelFailure as failure:
            self._count_deaths(call)
            raise DeviceFault(f"Its shadow worker was lost {self._deaths} times. {failure}") from None
        self._count_deaths(call)
        if self._deaths > _MAX_DEATHS:
            raise DeviceFault(f"Its shadow worker was lost {self._deaths} times. {call.losses[-1]}")
        return frame

    def _count_deaths(self, call: WorkerCall) -> None:
        """Raises ReleaseFault if they show that the release is at fault."""
        crashes = [lost for lost in call.losses if lost.crashed]
        self._deaths += len(call.losses)
        self._crashes += len(crashes)
        spun = any(lost.spun for lost in crashes)
        if spun or len(crashes) > 1 or self._crashes >= _MAX_DEATHS:
            raise ReleaseFault(str(crashes[-1]))

    async def _unless_starved(self, step: Callable[[], Awaitable[_T]], live_seconds: float) -> _T:
        if self._priority == "idle":
            try:
                return await asyncio.wait_for(step(), _STARVED_SECONDS + _STARVED_FACTOR * live_seconds)
            except TimeoutError:
                await self._leave_idle_priority()
        started = time.perf_counter()
        result = await step()
        worked = time.perf_counter() - started
        await asyncio.sleep(min(_REST_FACTOR * worked, 1 + _REST_FACTOR * live_seconds))
        return result

    async def _leave_idle_priority(self) -> None:
        """Without privileges a process cannot leave the idle class, so both have to start again."""
        log.info("The device is too busy for an idle-priority shadow trial; going on at low priority")
        self._priority = "low"
        await asyncio.gather(self._pool.stop_workers(), self._offload.stop())
        self._offload = Offload(replace(self._sandbox, priority=self._priority))
