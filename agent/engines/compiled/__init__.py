"""What our own LiteRT delegates share: two C headers, and the way to find a library that suits this processor.

They are compiled against the layout of LiteRT's C structs, so LiteRT's version is pinned.
"""

from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import load_delegate

from agent.engines.base import Unusable
from agent.host.conventions import LIBRARY_SUFFIX
from agent.host.usage import cpu_features

# packaging/delegate.py makes a library for each of these that a delegate uses. The fastest first.
FEATURES = ("avx512_vnni", "avx512f", "avx_vnni", "avx2", "asimddp", "asimd")


def libraries(folder: Path) -> list[Path]:
    """Those of the delegate in `folder` that are installed and that this processor can run."""
    present = cpu_features().split()
    files = (folder / f"delegate-{each}{LIBRARY_SUFFIX}" for each in FEATURES if each in present)
    return [file for file in files if file.exists()]


def open_delegate(folder: Path, options: dict[str, str]) -> Any:
    found = libraries(folder)
    if not found:
        raise Unusable("It needs AVX2 or 64-bit Arm, and a C compiler (`cc`) at the time that fieldmodel is installed.")
    return load_delegate(str(found[0]), options)
