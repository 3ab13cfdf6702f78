"""A model as the checks see it, whatever its form: a TensorFlow graph, a .tflite file or an .onnx file.

Every subject can be run. The other methods tell what only a look inside the model can, and their defaults are for a
subject that cannot tell.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from agent.builder.blobs import Array, Arrays
from model_contracts.tensors import Signature


class Coupling(NamedTuple):
    """The node past which one row may reach another's answer."""

    op: str
    name: str
    # It is a batch norm in training mode.
    uses_batch_statistics: bool


class Provenance(NamedTuple):
    """What kind of operator an output comes from."""

    # One that chooses classes, such as argmax, so it holds their numbers.
    is_chosen: bool = False
    # A comparison or a one-hot, so it holds a yes or no for each class.
    is_marks: bool = False
    # One that picks a varying number of things, such as non-max suppression, decides the length of its first axis.
    is_selection: bool = False


class Subject(ABC):
    # What runs it, as the labels of cases name it.
    runtime: str
    # The default first.
    signatures: list[Signature]
    # Whether `coupling` has followed the rows through the model. Otherwise only the probes speak for them.
    follows_rows = False

    @abstractmethod
    def run(self, signature: str, inputs: Mapping[str, Array]) -> Arrays:
        """Raises InvalidInput or ModelFailure."""

    def has_logits(self, signature: str) -> bool:
        return False

    def run_with_logits(self, signature: str, inputs: Mapping[str, Array]) -> Arrays:
        """Also gives the tensors before a final softmax, argmax or threshold, if it `has_logits`."""
        return self.run(signature, inputs)

    def random_nodes(self, signature: str) -> list[str]:
        return []

    def coupling(self, signature: Signature, baked: int | None) -> Coupling | None:
        return None

    def batch_sizes(self, signature: str) -> list[int]:
        """Sizes among which a baked batch size would be."""
        return []

    def seed_text(self, signature: str, generator: np.random.Generator) -> bytes:
        """A string that it is likely to take."""
        return b"word%d" % generator.integers(100)

    def categories(self, signature: str) -> Mapping[str, Sequence[bytes | int]]:
        """For inputs that take only certain values, those values."""
        return {}

    def provenance(self, signature: str, output: str) -> Provenance:
        return Provenance()

    def as_saved(self, signature: str) -> Callable[[Arrays], Arrays] | None:
        """If its state was taken out of variables: calls a fresh copy of the model that still keeps it there."""
        return None

    def advice(self) -> list[str]:
        """What to try if its answers differ from the samples'."""
        return []
