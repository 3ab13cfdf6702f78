"""LiteRT with the delegate that the device's settings name, for an accelerator. See docs/engines.md."""

from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import load_delegate

from agent.engines import litert
from agent.engines.base import Engine, EngineSpec, Unusable
from agent.engines.layout import twin_folder
from model_contracts.engines import Delegate


def load(spec: EngineSpec) -> Engine:
    """On the first of the model's compiled twins that the delegate takes, or else on the model itself."""
    delegate = spec.delegate
    if delegate is None:
        raise Unusable("The settings name no delegate.")

    def delegates(file: Path) -> list[Any]:
        return [_open(delegate)]

    for twin in sorted(spec.export.glob(twin_folder("*"))):
        if litert.can_prepare(twin, delegates):
            return litert.load(spec, delegates, twin)
    return litert.load(spec, delegates)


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
