"""Workers of our own, confined and proved as a device's are, for running without a daemon."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from agent.bulk._loop import LoopThread
from agent.bulk._types import CALL_BYTES, Arrays, Predict
from agent.errors import DeviceFault, InvalidInput
from agent.host import usage
from agent.install.building import open_build
from agent.install.cache import CachedBuild, start_first_worker
from agent.install.selector import start_worker
from agent.pool.calls import WorkerCall
from agent.pool.launch import WorkerOptions
from agent.pool.pool import NoWorker, WorkerPool
from agent.pool.worker import Worker
from agent.serving.inputs import check_inputs, find_signature
from model_contracts.errors import ContractError
from model_contracts.interface import describe
from model_contracts.state import split_state
from model_contracts.tensors import Tensor

if TYPE_CHECKING:
    from model_contracts.tensors import Array

# Nobody is waiting on one call, and a large one that cannot be cut has only one thread.
_HANG_SECONDS = 600
_GPU_CALL_BYTES = 64 << 20


class LocalPredictor:
    """Starts with one worker, and adds more only while calls are waiting."""

    def __init__(
        self, built: CachedBuild, loop: LoopThread, stack: ExitStack, workers: int | None, scratch: Path | None = None
    ) -> None:
        self._folder = built.folder
        self._loop = loop
        self.build = open_build(built.folder)
        self.description = describe(self.build, built.version)
        scratch = Path(
            stack.enter_context(
                tempfile.TemporaryDirectory(prefix="fieldmodel-", dir=scratch, ignore_cleanup_errors=True)
            )
        )
        self._worker_options = WorkerOptions(1, scratch, _HANG_SECONDS)
        self.choice, first = start_first_worker(self._folder, self._worker_options, loop.run)
        self.call_bytes = _GPU_CALL_BYTES if first.proof.accelerated else CALL_BYTES
        affordable = 1 + usage.free_memory() // (2 * first.proof.memory)
        size = 1 if first.proof.accelerated else workers or min(usage.cores(), affordable)
        self._pool = loop.run(self._open(first, size))
        stack.callback(lambda: loop.run(self._pool.close()))
        # One more, which is ready the moment that a worker is.
        self.concurrency = size + 1

    async def _open(self, first: Worker, size: int) -> WorkerPool:
        """A pool must be made in the loop's thread."""
        return WorkerPool(self._start, size=size, first=first, on_demand=True)

    async def _start(self) -> Worker:
        return await start_worker(self._folder, self.choice.engine, self._worker_options, thorough=False)

    def predict(self, signature: str, inputs: Mapping[str, Array]) -> Arrays:
        return self._predict(signature, inputs, None)

    def stream(self) -> Predict:
        return partial(self._predict, states={})

    def _predict(self, signature: str, inputs: Mapping[str, Array], states: dict[str, Tensor] | None) -> Arrays:
        """In a stream, `states` goes with the call, and is replaced by what comes back."""
        try:
            tensors = {name: Tensor.from_array(array) for name, array in inputs.items()}
        except ContractError as error:
            raise InvalidInput(str(error)) from None
        chosen = find_signature(self.description.signatures, signature)
        checked = check_inputs(chosen, tensors, in_stream=states is not None) | (states or {})
        try:
            reply, outputs = self._loop.run(self._pool.run(WorkerCall(signature, checked, alone=True)))
        except NoWorker as error:
            raise DeviceFault(f"No worker can be started. {error}") from None
        reply.raise_error()
        outputs, next_states = split_state(outputs)
        if states is not None:
            states.update(next_states)
        return {name: tensor.to_array() for name, tensor in outputs.items()}
