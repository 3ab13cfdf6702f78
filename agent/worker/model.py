"""A loaded model: tensors from the wire in, arrays out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from agent.engines import Engine
from agent.engines.batching import run_rows
from agent.errors import InvalidInput
from agent.wire.frames import Tensors
from model_contracts import acceptance
from model_contracts.build import Build
from model_contracts.errors import ContractError
from model_contracts.tensors import Tensor, TensorSpec

if TYPE_CHECKING:
    from model_contracts.tensors import Array

# The square of anything larger overflows float32, which is no fault of a model's.
_LARGEST_REASONABLE = np.float64(1e18)


class Model:
    def __init__(self, build: Build, engine: Engine, on_progress: Callable[[], None]) -> None:
        self.build = build
        self._engine = engine
        self._on_progress = on_progress
        self._inputs = {signature.name: signature.inputs for signature in build.signatures}

    def prepare(self, signature: str, tensors: Tensors) -> dict[str, Array]:
        """The graph's inputs, from tensors that the data plane has checked."""
        return {spec.name: self._array(spec, tensors[spec.name]) for spec in self._inputs[signature]}

    def run(self, signature: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        def run_piece(piece: Mapping[str, Array]) -> dict[str, Array]:
            outputs = self._engine.run(signature, piece)
            self._on_progress()
            return outputs

        return run_rows(run_piece, inputs, self.build.findings[signature])

    @staticmethod
    def is_finite(outputs: Mapping[str, Array]) -> bool:
        return all(map(acceptance.is_finite, outputs.values()))

    @staticmethod
    def is_reasonable(inputs: Mapping[str, Array]) -> bool:
        return all(a.size and (a.dtype.kind != "f" or np.abs(a).max() < _LARGEST_REASONABLE) for a in inputs.values())

    def _array(self, spec: TensorSpec, tensor: Tensor) -> Array:
        try:
            array = tensor.to_array()
        except (ContractError, ValueError):
            raise InvalidInput(f"The bytes of input {spec.name!r} do not make {list(tensor.shape)} strings.") from None
        if spec.image is None or tensor.dtype == spec.dtype:
            return array
        from agent.media import images

        return images.to_input(array, spec, self._on_progress)
