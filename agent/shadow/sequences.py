"""Shadow trials of a model that carries state.

One version's state means nothing to another, and a stream may have begun long before the trial. So the steps that are
sampled are replayed on both versions, each from its own initial state, and it is those answers that are compared.
"""

from agent.ipc.frames import Tensors
from agent.serving.observers import ObservedRequest
from model_contracts.state import split_state

_MAX_STREAMS = 64


class ReplayedStates:
    """One version's state for each stream that is being replayed. Two that are given the same steps forget alike."""

    def __init__(self) -> None:
        self._states: dict[int, Tensors] = {}

    def inputs_of(self, request: ObservedRequest) -> Tensors:
        if request.sample is None:
            return request.inputs
        return {**request.inputs, **self._states.get(request.sample.stream, {})}

    def outputs_of(self, request: ObservedRequest, answer: Tensors) -> Tensors:
        """Keeps the state that is among them."""
        outputs, state = split_state(answer)
        if request.sample:
            earlier = self._states.pop(request.sample.stream, {})
            self._states[request.sample.stream] = state or earlier
            if len(self._states) > _MAX_STREAMS:
                del self._states[next(iter(self._states))]
        return outputs
