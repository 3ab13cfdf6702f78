"""LiteRT with our delegate for Winograd convolutions, compiled from the C files here. See docs/engines.md.

It is our own code because LiteRT has no such kernel. ncnn has one, but gains too little on small pictures to pay for
another runtime and converter. It is compiled against the layout of LiteRT's C structs, so LiteRT's version is pinned.
"""

import json
from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import load_delegate

from agent.engines import litert
from agent.engines.base import Engine, EngineSpec, Unusable
from agent.host.conventions import LIBRARY_SUFFIX
from agent.host.usage import cpu_features
from model_contracts.build import WINOGRAD_SUFFIX

# packaging/delegate.py makes a library for each. The fastest first.
FEATURES = ("avx512f", "avx2", "asimd")


def load(spec: EngineSpec) -> Engine:
    return litert.load(spec, delegates_for)


def libraries() -> list[Path]:
    """Those that are installed and that this processor can run."""
    present = cpu_features().split()
    files = (Path(__file__).with_name(f"delegate-{each}{LIBRARY_SUFFIX}") for each in FEATURES if each in present)
    return [file for file in files if file.exists()]


def delegates_for(model: Path) -> list[Any]:
    """For one interpreter. Empty if the builder found no layers in this file that would gain."""
    layers = model.with_suffix(WINOGRAD_SUFFIX)
    if not layers.exists():
        return []
    found = libraries()
    if not found:
        raise Unusable("It needs AVX2 or 64-bit Arm, and a C compiler (`cc`) at the time that fieldmodel is installed.")
    return [load_delegate(str(found[0]), {"nodes": " ".join(map(str, json.loads(layers.read_bytes())))})]
