"""The shape of the Python that defines a network. Definitions need not import these; they are for type checkers."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class Definition(Protocol):
    """A module, or an instance of a class, in the `tf1` or `tf2` dialect."""

    def inference(self, *inputs: Any, **arguments: Any) -> Any | Sequence[Any] | Mapping[str, Any]:
        """Build the forward pass on one placeholder per input, in model.toml's order, and return its outputs."""


class KerasDefinition(Protocol):
    """The entry in a Keras dialect."""

    def __call__(self, **arguments: Any) -> Any:
        """Return the model, without weights."""
