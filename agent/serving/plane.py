"""The one data plane. Every front end is a thin adapter over it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from agent.errors import DeadlineExceeded, FieldmodelError, InvalidInput, NotFound, Unavailable
from agent.serving.inputs import check_inputs, find_signature
from agent.serving.version import Outputs, Retired, ServedVersion
from agent.wire.frames import Tensors
from model_contracts.errors import suggest

DEFAULT_TIMEOUT = 60.0
_MAX_TIMEOUT = 7 * 24 * 3600


class Answer(NamedTuple):
    version: int
    outputs: Outputs


@dataclass
class Slot:
    """Where a model's live version sits."""

    live: ServedVersion | None = None
    # Why there is none. None means that one is on its way, and that requests should wait for it.
    absence: str | None = None
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    def set(self, live: ServedVersion | None, absence: str | None = None) -> None:
        self.live, self.absence = live, absence
        self._changed.set()
        self._changed = asyncio.Event()

    async def lease(self) -> ServedVersion:
        while self.live is None:
            if self.absence:
                raise Unavailable(self.absence)
            await self._changed.wait()
        return self.live


class DataPlane:
    def __init__(self) -> None:
        self.slots: dict[str, Slot] = {}
        # Told the model, the outcome's code and the seconds of each prediction.
        self.observe: Callable[[str, str, float], None] = lambda *_: None

    async def lease(self, model: str, version: int | None = None) -> ServedVersion:
        """The live version. It answers what it is asked before a swap, so use it without waiting in between."""
        if (slot := self.slots.get(model)) is None:
            if not self.slots:
                raise Unavailable(
                    f"The device has no model {model[:100]!r}, nor any other yet. See `fieldmodel status`."
                )
            raise NotFound(f"The device has no model {model[:100]!r}. {suggest(model[:100], self.slots)}")
        live = await slot.lease()
        if version is not None and version != live.version:
            raise NotFound(f"Version {version} of {model!r} is not being served. The live version is {live.version}.")
        return live

    async def predict(
        self,
        model: str,
        tensors: Tensors,
        *,
        version: int | None = None,
        signature: str | None = None,
        timeout: float | None = None,
    ) -> Answer:
        started, code = time.perf_counter(), "abandoned"
        try:
            answer, code = await self._predict(model, tensors, version, signature, timeout), "ok"
            return answer
        except FieldmodelError as error:
            code = error.code
            raise
        finally:
            self.observe(model, code, time.perf_counter() - started)

    async def _predict(
        self, model: str, tensors: Tensors, version: int | None, signature: str | None, timeout: float | None
    ) -> Answer:
        timeout = DEFAULT_TIMEOUT if timeout is None else timeout
        if not timeout > 0:
            raise InvalidInput("The timeout must be a positive number of seconds.")
        try:
            async with asyncio.timeout(min(timeout, _MAX_TIMEOUT)):
                while True:
                    live = await self.lease(model, version)
                    chosen = find_signature(live.build.signatures, signature)
                    try:
                        return Answer(live.version, await live.run(chosen.name, check_inputs(chosen, tensors)))
                    except Retired:
                        await asyncio.sleep(0)
        except TimeoutError:
            raise DeadlineExceeded(f"{model!r} did not answer within {timeout:g} s.") from None
