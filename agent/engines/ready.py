"""Stands between callers and a ready file: feeds its constants, and turns real numbers into its integers and back."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from agent.engines.base import Engine
from agent.engines.layout import Binding, read_bindings
from agent.errors import Refused

if TYPE_CHECKING:
    from model_contracts.tensors import Array


def bound(folder: Path, engine: Engine) -> Engine:
    """The engine itself, unless `folder` is the export of a ready file."""
    bindings = read_bindings(folder)
    return _BoundEngine(engine, bindings) if bindings else engine


class _BoundEngine:
    def __init__(self, engine: Engine, bindings: Mapping[str, Binding]) -> None:
        self._engine = engine
        self._signatures = {name: _BoundSignature(binding) for name, binding in bindings.items()}
        self.accelerated = getattr(engine, "accelerated", False)
        self.fixed_shapes = getattr(engine, "fixed_shapes", False)

    def run(self, signature: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        ends = self._signatures[signature]
        fed = ends.constants | dict(inputs)
        for name, quantization in ends.quantized_inputs:
            if fed[name].dtype.char != "f":
                continue
            try:
                fed[name] = quantization.encode(fed[name])
            except FloatingPointError:
                raise Refused(f"Input {name!r} holds NaN, which a quantised model cannot take. Send numbers.") from None
        outputs = self._engine.run(signature, fed)
        for name, quantization in ends.quantized_outputs:
            outputs[name] = quantization.decode(outputs[name])
        if ends.count:
            # LiteRT leaves the entries past the count as they were, perhaps as an earlier caller's picture left them.
            count = int(outputs[ends.count].flat[0])
            for name in ends.counted:
                outputs[name][:, count:] = 0
        return outputs


class _BoundSignature:
    def __init__(self, binding: Binding) -> None:
        inputs = binding.inputs.items()
        outputs = binding.outputs.items()
        self.constants = {name: port.constant_array() for name, port in inputs if port.constant is not None}
        self.quantized_inputs = [(name, port.quantization) for name, port in inputs if port.quantization]
        self.quantized_outputs = [(name, port.quantization) for name, port in outputs if port.quantization]
        self.count = binding.count
        self.counted = list(takewhile(lambda name: name != binding.count, binding.outputs))
