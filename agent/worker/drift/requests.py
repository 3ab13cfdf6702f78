"""Answers the supervisor's requests about drift. The rest of the package is imported only when one comes.

watch     begin to watch the traffic. Its tensor is the state that an earlier worker left, or is empty
rehearse  load what `watch` needs, so that no caller waits for that at the switch
refer     add a request to the reference
profile   give the profile of what was added, or else of the samples
"""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from agent.errors import FieldmodelError, ModelFailure
from agent.host import usage
from agent.ipc.frames import Reply, Request, Tensors
from agent.ipc.workers import DRIFT_TICKET
from agent.worker.model import Model, describe_error
from agent.worker.queue import RequestQueue
from model_contracts.drift import DriftReading, Profile
from model_contracts.tensors import Buffer, Tensor

if TYPE_CHECKING:
    from agent.worker.drift.reference import ReferenceRecorder


class DriftRequests:
    OPS = ("watch", "rehearse", "refer", "profile")

    def __init__(self, model: Model, folder: Path, queue: RequestQueue, send: Callable[[Reply, Tensors], None]) -> None:
        self._model = model
        self._folder = folder
        self._queue = queue
        self._send = send
        self._recorder: ReferenceRecorder | None = None

    def answer(self, request: Request, tensors: Tensors) -> Reply:
        reply = Reply()
        try:
            if request.op == "watch":
                self._watch(tensors[""].data)
            elif request.op == "rehearse":
                self._rehearse()
            elif request.op == "refer":
                self._recording().add(tensors)
            else:
                reply.result = self._profile()
        except Exception as error:
            reply = Reply.of_error(error if isinstance(error, FieldmodelError) else ModelFailure(describe_error(error)))
        reply.ticket = request.ticket
        return reply

    def _watch(self, saved: Buffer) -> None:
        from agent.worker.drift import watcher

        try:
            profile = watcher.read_profile(self._folder)
            self._queue.watcher = watcher.DriftWatcher(self._model, profile, saved, self._send_reading)
        except Exception as error:
            self._send_reading(watcher.failed(error), b"")

    def _rehearse(self) -> None:
        from agent.worker.drift import watcher

        watcher.DriftWatcher(self._model, watcher.read_profile(self._folder), b"", lambda *_: None)

    def _send_reading(self, reading: DriftReading, state: Buffer) -> None:
        self._send(Reply(ticket=DRIFT_TICKET, result=reading), {"": Tensor("uint8", (len(state),), state)})

    def _recording(self) -> "ReferenceRecorder":
        from agent.worker.drift.reference import ReferenceRecorder

        self._recorder = self._recorder or ReferenceRecorder(self._model)
        return self._recorder

    def _profile(self) -> Profile | None:
        try:
            if self._recorder is None:
                self._recording().add_samples(self._folder)
            return self._recording().profile()
        finally:
            self._recorder = None
            usage.give_back_memory()
