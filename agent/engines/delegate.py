"""LiteRT with the delegate that the device's settings name, for an accelerator. See docs/engines.md."""

from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import Interpreter, load_delegate

from agent.engines import litert
from agent.engines.base import Engine, EngineSpec, Unusable
from agent.engines.layout import litert_file, twin_folder
from model_contracts.engines import Delegate


def load(spec: EngineSpec) -> Engine:
    """On the first of the model's compiled twins that the delegate takes, or else on the model itself."""
    delegate = spec.delegate
    if delegate is None:
        raise Unusable("The settings name no delegate.")

    for folder in (*sorted(spec.export.glob(twin_folder("*"))), spec.export):
        if _takes(delegate, folder / litert_file(0)):
            return litert.load(spec, lambda file: [_open(delegate)], folder)
    raise Unusable(
        f"{delegate.library} takes none of this model's operators. "
        "It may need the model to be quantised, or compiled for it."
    )


def _takes(delegate: Delegate, file: Path) -> bool:
    """Whether it takes a part of the model, and LiteRT has the rest."""
    try:
        interpreter = Interpreter(model_content=file.read_bytes(), experimental_delegates=[_open(delegate)])
        # LiteRT's own delegate comes only with the tensors.
        has_part = any(node["op_name"] == "DELEGATE" for node in interpreter._get_ops_details())
        interpreter.allocate_tensors()
    except RuntimeError:
        return False
    return has_part


def _open(delegate: Delegate) -> Any:
    try:
        return load_delegate(delegate.library, dict(delegate.options))
    except (OSError, AttributeError) as error:
        raise Unusable(f"{delegate.library} is no delegate that loads here ({error}). Check `delegate`.") from None
    except ValueError as error:
        said = str(error).partition("\n")[2].strip() or "it gave no reason"
        raise Unusable(
            f"{delegate.library} did not start ({said}). Check that `delegate_device` names its device files, "
            "and that no other process holds them."
        ) from None
