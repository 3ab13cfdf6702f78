"""Engines run a build's export. Each imports its runtime only when it is loaded."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from model_contracts.build import CACHE_FOLDER, Build
from model_contracts.engines import ENGINES

if TYPE_CHECKING:
    from model_contracts.tensors import Array


class Engine(Protocol):
    """It may also set `accelerated`, if large calls pay, and `fixed_shapes`, if each new shape is costly."""

    def run(self, signature: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run the graph once. Raises InvalidInput where the graph refuses these values or shapes."""


class Unusable(Exception):
    """The engine is installed, but does not work on this machine."""


def load(engine: str, folder: Path, build: Build, threads: int, *, winograd: bool = False) -> Engine:
    """Load one of `ENGINES` on its export from the build in `folder`."""
    kind = ENGINES[engine]
    export, cache = folder.absolute() / kind.export, folder.absolute() / CACHE_FOLDER / engine
    if kind.runtime == "ai_edge_litert":
        from agent.engines.litert import LiteRtEngine

        return LiteRtEngine(export, build, threads, winograd)
    if kind.runtime == "onnxruntime":
        from agent.engines.onnx import OnnxEngine

        return OnnxEngine(export, build, threads, engine, cache)
    if kind.runtime == "jax":
        from agent.engines.xla import XlaEngine

        return XlaEngine(export, build, threads, bool(kind.gpu), cache)
    from agent.engines.tensorflow import TensorFlowEngine

    return TensorFlowEngine(export, build, threads)
