"""A build hook that compiles agent/engines/winograd. Without a C compiler, fieldmodel installs and works without it."""

import os
import shlex
import subprocess
import tempfile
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


def compile_into(folder: Path, compiler: str) -> list[Path]:
    """For the processor that the compiler is for. Raises OSError or CalledProcessError."""
    command = shlex.split(compiler)
    target = subprocess.check_output([*command, "-dumpmachine"], text=True)
    made = []
    for feature, flags in _EDITIONS.get(target.partition("-")[0], {}).items() if "linux" in target else ():
        made.append(library := folder / f"delegate-{feature}.so")
        subprocess.run([*command, *_FLAGS, *flags, *sorted(SOURCES.glob("*.c")), "-o", library], check=True)
    return made


class Hook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        in_place = version == "editable"
        try:
            made = compile_into(SOURCES if in_place else Path(self._scratch.name), os.environ.get("CC") or "cc")
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"Winograd convolutions are left out, since they could not be compiled: {error}")
            return
        # The wheel is still for any platform: where no library suits, it runs without one.
        if not in_place:
            build_data["force_include"] |= {str(library): f"{PACKAGE}/{library.name}" for library in made}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
