"""How the exports are laid out: the builder writes these files and the engines read them."""

import msgspec

from model_contracts.release import StoredTensor

GRAPH_FILE = "graph.pb"
PLAN_FILE = "plan.json"
VALUES_FOLDER = "values"
ASSETS_FOLDER = "assets"
# The most rows that a GPU engine is compiled for.
GPU_ROWS = 64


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


def litert_file(signature_index: int) -> str:
    """One file for each signature, whose inputs and outputs are in that signature's order."""
    return f"{signature_index}.tflite"


def onnx_file(signature_index: int) -> str:
    """Likewise. Its large weights are files beside it."""
    return f"{signature_index}.onnx"


def onnx_input(index: int) -> str:
    return f"fieldmodel_input_{index}"
