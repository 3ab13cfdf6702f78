"""What a network is made from. A model folder and a release both come down to this, so they build alike."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from agent.builder.blobs import Array
from agent.builder.keras_versions import Emulation
from agent.ipc.jobs import Event, Stage, StageName
from model_contracts.config import ModelConfig

Report = Callable[[Event], None]

# The entry of an object checkpoint that says which attribute holds which tensor.
OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
# Starts the name of a tensor that was lifted out of a graph file.
CONSTANT = "constant:"


class Weights:
    """Tensors by name, read on demand. It notes which were read, since only those are published."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.used: set[str] = set()
        self._readers: dict[str, Callable[[], Array]] = {}

    def add(self, name: str, shape: tuple[int, ...], read: Callable[[], Array]) -> None:
        self.shapes[name] = shape
        self._readers[name] = read

    def read(self, name: str) -> Array:
        self.used.add(name)
        return self._readers[name]()

    def variables(self) -> list[str]:
        return sorted(name for name in self.shapes if name != OBJECT_GRAPH and not name.startswith(CONSTANT))


@dataclass
class BuildContext:
    config: ModelConfig
    # A writable copy of the model's files, in which graph and Keras files have had their tensors taken out.
    root: Path
    weights: Weights
    # For scratch files.
    work: Path
    report: Report
    warnings: list[str] = field(default_factory=list)
    # Which Keras the model's code is to find.
    emulation: Emulation = field(default_factory=Emulation)
    # What an agent must have in order to build the model as it was built here: see `release.FEATURES`.
    features: set[str] = field(default_factory=set)
    # A phrase for each way in which an old Keras made this model compute something else than today's would.
    old_behaviours: list[str] = field(default_factory=list)
    # The modules of the folder that a build has run.
    modules: set[str] = field(default_factory=set)
    # Read as Python 2, something like `1 / 255` in them came to 0.
    lost_fraction: bool = False

    def stage(self, name: StageName) -> None:
        self.report(Stage(name))
