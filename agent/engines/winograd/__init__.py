"""LiteRT with our delegate for Winograd convolutions, compiled from the C files here. See docs/engines.md.

It is our own code because LiteRT has no such kernel. ncnn has one, but gains too little on small pictures to pay for
another runtime and converter.
"""

import json
from pathlib import Path
from typing import Any

from agent.engines import compiled, litert
from agent.engines.base import Engine, EngineSpec
from model_contracts.build import WINOGRAD_SUFFIX

FOLDER = Path(__file__).parent


def load(spec: EngineSpec) -> Engine:
    return litert.load(spec, delegates_for)


def delegates_for(model: Path) -> list[Any]:
    """For one interpreter. Empty if the builder found no layers in this file that would gain."""
    layers = model.with_suffix(WINOGRAD_SUFFIX)
    if not layers.exists():
        return []
    return [compiled.open_delegate(FOLDER, {"nodes": " ".join(map(str, json.loads(layers.read_bytes())))})]
