"""What a ready file says of itself, and what each format's module provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from agent.builder.checks.subject import Provenance
from agent.builder.context import Weights
from agent.builder.folder import Folder
from agent.engines import Engine
from agent.engines.layout import Binding
from model_contracts.errors import ContractError
from model_contracts.tensors import Signature, State

# A smaller tensor would cost more as a line of the manifest than a delta could save.
PIECE_BYTES = 4096
# The name of the weight that holds all of a file but its large tensors.
REST = "(the rest)"
# The Object Detection API's names for a detector's outputs, in the order of TFLite_Detection_PostProcess's.
DETECTOR_OUTPUTS = ("detection_boxes", "detection_classes", "detection_scores", "num_detections")


class OwnLabels(NamedTuple):
    file: str
    text: bytes


@dataclass
class OutputFacts:
    provenance: Provenance = field(default_factory=Provenance)
    # Its values are picked or ordered by comparing scores, so a close call changes them outright.
    is_picked: bool = False
    # The difference between two neighbouring values that it can have. 0 if it is not quantised.
    step: float = 0


@dataclass
class ReadySignature:
    """Under the file's own names."""

    signature: Signature
    binding: Binding
    outputs: dict[str, OutputFacts]
    # Other names by which model.toml and the samples may mean an input or an output.
    aliases: dict[str, str] = field(default_factory=dict)
    random_nodes: list[str] = field(default_factory=list)
    # For each input that is a category, the values that the model knows.
    categories: dict[str, list[bytes] | list[int]] = field(default_factory=dict)

    @property
    def is_detector(self) -> bool:
        return bool(self.binding.count)


class LiftedState(NamedTuple):
    """State that was taken out of a file's variables, and its two tensors there."""

    state: State
    input: int
    output: int


@dataclass
class ReadyModel:
    # The default first.
    signatures: list[ReadySignature]
    # It computes with integers or in half precision, which processors round differently.
    is_quantized: bool
    # By the name of an output of the default signature.
    labels: dict[str, OwnLabels] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Of the default signature, which does not show it yet.
    lifted: list[LiftedState] = field(default_factory=list)
    # Of a detector's head, where they suit no output but only a result of detections.
    box_labels: OwnLabels | None = None
    # The file says that it is a detector, with no masks or keypoints that such a result would drop.
    gives_only_boxes: bool = False
    has_rotated_boxes: bool = False


class Format(NamedTuple):
    # A key of `EXPORTS`.
    export: str
    # Adds the named file of the folder to the weights, in pieces. Returns the files that it has read.
    split: Callable[[Folder, str, Weights], list[str]]
    # Writes the export's files from those weights, and describes the model. The name is for messages.
    join: Callable[[Weights, Path, str], ReadyModel]
    # Loads the export, once it has its bindings. If `plain`, on the runtime's simplest kernels, as a second opinion.
    load: Callable[[Path, Sequence[Signature], bool], Engine]
    # Gives the files that were compiled for accelerators their own bindings.
    bind_twins: Callable[[Path, dict[str, Binding]], None] = lambda folder, bindings: None


def damaged(name: str, kind: str, why: object) -> ContractError:
    return ContractError(f"{name} is cut short, damaged or not {kind} ({why}). Copy it again from where it was made.")
