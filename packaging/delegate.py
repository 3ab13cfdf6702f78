"""A build hook that compiles agent/engines/winograd. Without a C compiler, fieldmodel installs and works without it."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "agent/engines/winograd"
SOURCES = Path(__file__).resolve().parent.parent / PACKAGE
# By processor, and by the feature that /proc/cpuinfo must list.
_EDITIONS: dict[str, dict[str, list[str]]] = {
    "x86_64": {"avx2": ["-mavx2", "-mfma"], "avx512f": ["-mavx512f", "-mfma"]},
    "aarch64": {"asimd": []},
}
_FLAGS = ["-std=gnu11", "-O2", "-ffp-contract=fast", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden"]
# GCC does not align Windows' stack for AVX, and would fault on storing a register there.
_MINGW_FLAGS = ["-Wa,-muse-unaligned-vector-move", "-static", "-s"]


def compile_into(folder: Path, compiler: str, warn: Callable[[str], object] = print) -> list[Path]:
    """Those that this compiler can make, for the processor that it is for."""
    try:
        target = subprocess.check_output([*shlex.split(compiler), "-dumpmachine"], text=True)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        warn(f"Winograd convolutions are left out, since the compiler {compiler!r} does not run: {error}")
        return []
    if "linux" in target:
        suffix, common = ".so", _FLAGS
    elif "mingw" in target:
        suffix, common = ".dll", _FLAGS + _MINGW_FLAGS
    else:
        return []
    made = []
    for feature, flags in _EDITIONS.get(target.partition("-")[0], {}).items():
        library, sources = folder / f"delegate-{feature}{suffix}", sorted(SOURCES.glob("*.c"))
        if subprocess.run([*shlex.split(compiler), *common, *flags, *sources, "-o", library]).returncode:
            warn(f"Winograd convolutions for {feature} are left out, since they did not compile.")
        else:
            made.append(library)
    return made


class Hook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        in_place = version == "editable"
        folder = SOURCES if in_place else Path(self._scratch.name)
        made = compile_into(folder, os.environ.get("CC") or "cc", self.app.display_warning)
        # The wheel is still for any platform: where no library suits, it runs without one.
        if not in_place:
            build_data["force_include"] |= {str(library): f"{PACKAGE}/{library.name}" for library in made}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
