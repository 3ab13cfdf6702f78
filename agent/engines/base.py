"""What every engine's module is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from model_contracts.build import CACHE_FOLDER, Build
from model_contracts.engines import ENGINES, Delegate, EngineKind

if TYPE_CHECKING:
    from model_contracts.tensors import Array


class Engine(Protocol):
    """It may also set `accelerated`, if large calls pay, and `fixed_shapes`, if each new shape is costly."""

    def run(self, signature: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run the graph once. Raises InvalidInput where the graph refuses these values or shapes."""


class Unusable(Exception):
    """The engine is installed, but does not work on this machine."""


class EngineSpec(NamedTuple):
    """The argument of each module's `load`."""

    # A key of `ENGINES`.
    name: str
    # The build's folder, as an absolute path.
    folder: Path
    build: Build
    threads: int
    delegate: Delegate | None = None

    @property
    def kind(self) -> EngineKind:
        return ENGINES[self.name]

    @property
    def export(self) -> Path:
        return self.folder / self.kind.export

    @property
    def cache(self) -> Path:
        return self.folder / CACHE_FOLDER / self.name
