"""A build hook that compiles our LiteRT delegates. Without a C compiler, fieldmodel installs and works without them."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

REPO = Path(__file__).resolve().parent.parent
_WINOGRAD = "agent/engines/winograd"
_FUSED = "agent/engines/fused"
# By processor, and by the feature that /proc/cpuinfo must list.
_EDITIONS: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "avx2": ["-mavx2", "-mfma"],
        "avx_vnni": ["-mavx2", "-mfma", "-mavxvnni"],
        "avx512f": ["-mavx512f", "-mfma"],
        "avx512_vnni": ["-mavx512f", "-mfma", "-mavx512vnni"],
    },
    "aarch64": {"asimd": [], "asimddp": ["-march=armv8.2-a+dotprod"]},
}
# These add only products of int8, which Winograd's method has no use for. Windows does not tell of them.
_FOR_INT8 = ("avx_vnni", "avx512_vnni", "asimddp")
_FLAGS = ["-std=gnu11", "-O2", "-ffp-contract=fast", "-Wall", "-Wextra", "-shared", "-fPIC", "-fvisibility=hidden"]
_LINKED = ["-pthread", "-lm"]
# GCC does not align Windows' stack for AVX, and would fault on storing a register there.
_MINGW_FLAGS = ["-Wa,-muse-unaligned-vector-move", "-static", "-s"]


def compile_into(folder: Path, compiler: str, warn: Callable[[str], object] = print) -> list[Path]:
    """Those that this compiler can make, for the processor that it is for. `folder` stands for the repository."""
    try:
        target = subprocess.check_output([*shlex.split(compiler), "-dumpmachine"], text=True)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        warn(f"Our own convolutions are left out, since the compiler {compiler!r} does not run: {error}")
        return []
    if "linux" in target:
        suffix, common = ".so", _FLAGS
    elif "mingw" in target:
        suffix, common = ".dll", _FLAGS + _MINGW_FLAGS
    else:
        return []
    commands = {}
    for feature, flags in _EDITIONS.get(target.partition("-")[0], {}).items():
        for package in _packages_for(feature, target):
            library = folder / package / f"delegate-{feature}{suffix}"
            library.parent.mkdir(parents=True, exist_ok=True)
            sources = sorted((REPO / package).glob("*.c"))
            commands[library] = [*shlex.split(compiler), *common, *flags, *sources, *_LINKED, "-o", library]
    # Each takes some seconds.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        statuses = dict(zip(commands, pool.map(subprocess.call, commands.values()), strict=True))
    for library in commands:
        if statuses[library]:
            warn(f"{library.relative_to(folder)} is left out, since it did not compile.")
    return [library for library in commands if not statuses[library]]


def _packages_for(feature: str, target: str) -> tuple[str, ...]:
    if feature not in _FOR_INT8:
        return _WINOGRAD, _FUSED
    return (_FUSED,) if "linux" in target else ()


class Hook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        in_place = version == "editable"
        folder = REPO if in_place else Path(self._scratch.name)
        made = compile_into(folder, os.environ.get("CC") or "cc", self.app.display_warning)
        # The wheel is still for any platform: where no library suits, it runs without one.
        if not in_place:
            build_data["force_include"] |= {str(each): each.relative_to(folder).as_posix() for each in made}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
