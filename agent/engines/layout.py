"""How the exports are laid out: the builder writes these files and the engines read them."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from model_contracts.release import StoredTensor
from model_contracts.tensors import STRING, Quantization, Signature, TensorSpec, as_array

if TYPE_CHECKING:
    from model_contracts.tensors import Array

GRAPH_FILE = "graph.pb"
PLAN_FILE = "plan.json"
VALUES_FOLDER = "values"
ASSETS_FOLDER = "assets"
# The most rows that a GPU engine is compiled for.
GPU_ROWS = 64
# In a light engine's export: `Guards`, by signature name.
GUARDS_FILE = "guards.json"
# In the export of a ready file, whose one file serves every signature: a `Binding` by each one's name.
BINDINGS_FILE = "bindings.json"
# The output that has a truth value for each guard.
VERDICTS = "fieldmodel/verdicts"
# The usual program of a signature vouches for values up to this size, whose squares still fit float32.
MODERATE = 1e18


class Route(msgspec.Struct, frozen=True):
    """The graph's tensor for each input and output of one signature."""

    inputs: dict[str, str]
    outputs: dict[str, str]


class Plan(msgspec.Struct, frozen=True):
    """How to start and call a TensorFlow graph."""

    # By signature name.
    routes: dict[str, Route]
    # Operations that copy `values` into variables and tables.
    fills: tuple[str, ...] = ()
    # Operations to run after those, such as table initialisers.
    setup: tuple[str, ...] = ()
    # For each constant that names a file, that file's path below the assets' folder.
    assets: dict[str, str] = {}
    # Each is named after the placeholder that takes it.
    values: tuple[StoredTensor, ...] = ()
    # For converters: the tensors that read the variables back.
    readers: tuple[str, ...] = ()


class Programs(msgspec.Struct, frozen=True):
    """One signature as StableHLO. A program takes the signature's inputs and then the weights."""

    # File names, by the number of rows that each takes; 0 if the inputs have their declared shapes.
    by_rows: dict[int, str]
    weights: tuple[StoredTensor, ...]


class Guard(msgspec.Struct, frozen=True, omit_defaults=True):
    """A condition that a program computes beside its outputs. If it fails, they are not to be given out."""

    # Completes "The model refused this input: ".
    problem: str
    # The model is not meant to take such a request, so its refusal says nothing against the release.
    callers_fault: bool = False
    # The fallback may still be able to answer.
    unusual: bool = False


class Guards(msgspec.Struct, frozen=True):
    """What has to hold for one program's outputs to be right."""

    conditions: tuple[Guard, ...] = ()
    # The inputs that it takes to be finite and moderate.
    screened: tuple[str, ...] = ()


class Port(msgspec.Struct, frozen=True, omit_defaults=True):
    """An input or output of a ready file."""

    # Its number in a .tflite file, or its name in an .onnx file.
    tensor: int | str
    quantization: Quantization | None = None
    # Of an input that callers do not send: its value, its type, and the shape that a single value is to fill.
    constant: Any = None
    dtype: str | None = None
    shape: tuple[int, ...] | None = None

    def constant_array(self) -> Array:
        """Raises ValueError or TypeError if the input's type cannot hold the constant."""
        import numpy as np

        given = as_array(self.constant)
        is_text = any(isinstance(each, str) for each in given.flat)
        if is_text != (self.dtype == STRING):
            raise TypeError("Text and numbers do not stand for each other.")
        if is_text:
            array = np.array([str.encode(text) for text in given.flat], object).reshape(given.shape)
        else:
            array = given.astype(self.dtype)
        if array.dtype.kind in "biu" and (array != given).any():
            raise ValueError("It would be cut off or wrapped round.")
        return array if self.shape is None else np.full(self.shape, array)


class Binding(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where one signature is in a ready file, by the names that callers know."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    subgraph: int = 0
    # A fused recurrent layer keeps its state from one run to the next, unless that is cleared.
    resets: bool = False
    # The output that says how many entries are filled in, in each output that comes before it.
    count: str | None = None


def read_bindings(folder: Path) -> dict[str, Binding]:
    """Empty for an export that a converter made."""
    if not (folder / BINDINGS_FILE).exists():
        return {}
    return msgspec.json.decode((folder / BINDINGS_FILE).read_bytes(), type=dict[str, Binding])


def write_bindings(folder: Path, bindings: dict[str, Binding]) -> None:
    (folder / BINDINGS_FILE).write_bytes(msgspec.json.encode(bindings))


def twin_folder(number: int | str) -> str:
    """Within the export of a ready file, and laid out as that is: the file as it was compiled for an accelerator."""
    return f"twin-{number}"


def with_guards(signature: Signature, guards: Guards) -> Signature:
    """The signature as its program has it. The verdicts have a row, since engines cut and join outputs by rows."""
    verdicts = [TensorSpec(VERDICTS, "bool", (1, len(guards.conditions)))] if guards.conditions else []
    return msgspec.structs.replace(signature, outputs=(*signature.outputs, *verdicts))


def fallback_folder(signature_index: int) -> str:
    """Within an export. It is laid out as an export of that one signature."""
    return f"fallback-{signature_index}"


def litert_file(signature_index: int) -> str:
    """One file for each signature, whose inputs and outputs are in that signature's order."""
    return f"{signature_index}.tflite"


def onnx_file(signature_index: int) -> str:
    """Likewise. Its large weights are files beside it."""
    return f"{signature_index}.onnx"


def onnx_input(index: int) -> str:
    return f"fieldmodel_input_{index}"
