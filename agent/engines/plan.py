"""How the exports are laid out: the builder writes these files and the engines read them."""

import msgspec

from model_contracts.release import StoredTensor

GRAPH_FILE = "graph.pb"
PLAN_FILE = "plan.json"
VALUES_FOLDER = "values"
ASSETS_FOLDER = "assets"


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


def litert_file(signature_index: int) -> str:
    """One file for each signature, whose inputs and outputs are in that signature's order."""
    return f"{signature_index}.tflite"
