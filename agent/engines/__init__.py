"""Engines run a build's export. Each imports its runtime only when it is loaded."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from model_contracts.build import Build

if TYPE_CHECKING:
    from model_contracts.tensors import Array


class Engine(Protocol):
    def run(self, signature: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run the graph once. Raises InvalidInput where the graph refuses these values or shapes."""


def load(engine: str, folder: Path, build: Build, threads: int) -> Engine:
    """Load the export for `engine` from the build in `folder`."""
    if engine == "litert":
        from agent.engines.litert import LiteRtEngine

        return LiteRtEngine(folder / engine, build, threads)
    from agent.engines.tensorflow import TensorFlowEngine

    return TensorFlowEngine(folder / engine, build, threads)
