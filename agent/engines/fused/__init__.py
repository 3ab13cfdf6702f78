"""LiteRT with our delegate for fused convolutions, compiled from the C files here. Read `block.h` first.

It is our own code because LiteRT and ONNX Runtime both run one layer at a time.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

from agent.engines import compiled, litert
from agent.engines.base import Engine, EngineSpec
from model_contracts.build import FUSED_SUFFIX

FOLDER = Path(__file__).parent


def load(spec: EngineSpec) -> Engine:
    # The delegate has the threads. LiteRT's would spin on the same cores between the few layers that are left to it.
    return litert.load(spec._replace(threads=1), partial(delegates_for, threads=spec.threads))


def delegates_for(model: Path, threads: int) -> list[Any]:
    """For one interpreter. Empty if the builder found no blocks in this file that would gain."""
    blocks = model.with_suffix(FUSED_SUFFIX)
    if not blocks.exists():
        return []
    return [compiled.open_delegate(FOLDER, options_for(json.loads(blocks.read_bytes()), threads))]


def options_for(blocks: list[list[int]], threads: int) -> dict[str, str]:
    return {"threads": str(threads), "blocks": "".join(" ".join(map(str, nodes)) + "," for nodes in blocks)}
