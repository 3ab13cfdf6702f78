"""The kind of machine that a bundle is for: this one, arm64 under an emulator, or Windows under Wine.

Emulation is ten times slower, so only what must be is emulated: PyInstaller, and the finished executable.
"""

import argparse
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

REPO = Path(__file__).resolve().parent.parent
DEBIAN_NAMES = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True)
class Target:
    machine: str
    python: str = sys.executable
    # What the names of its compiler and binutils begin with.
    tool_prefix: str = ""
    pip_flags: tuple[str, ...] = ()
    # Where its programs run, if not on this machine.
    root: Path | None = None
    is_windows: bool = False

    def launcher(self, *folders: Path) -> list[object]:
        """What goes before one of its programs, which is to see the repository and `folders`."""
        if self.root is None:
            return []
        if self.is_windows:
            return [REPO / "packaging/windows/wine"]
        return [REPO / "packaging/arm64/emulate", self.root, REPO, *folders, "--"]

    def python_in(self, environment: Path) -> Path:
        return environment / ("Scripts/python.exe" if self.is_windows else "bin/python")


HOST = Target(platform.machine(), is_windows=sys.platform == "win32")
# No wheel may need a newer glibc than Ubuntu 22.04's.
_ARM_PLATFORMS = ("manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 36)))
EMULATED_ARM64 = Target(
    machine="aarch64",
    python="/usr/bin/python3.11",
    tool_prefix="aarch64-linux-gnu-",
    pip_flags=tuple(f"--platform={name}" for name in _ARM_PLATFORMS),
    root=REPO / ".tools/arm64/python-root",
)
WINDOWS_UNDER_WINE = Target(
    machine="AMD64",
    python=str((REPO / ".tools/windows/python/python.exe").resolve()),
    tool_prefix="x86_64-w64-mingw32-",
    pip_flags=("--platform=win_amd64",),
    root=REPO / ".tools/wine",
    is_windows=True,
)
_OTHERS = {"arm64": EMULATED_ARM64, "aarch64": EMULATED_ARM64, "windows": WINDOWS_UNDER_WINE}


def named(name: str) -> Target:
    """By Debian's name for the processor, or the kernel's; or "windows"."""
    if name in ("", HOST.machine, "windows" if HOST.is_windows else DEBIAN_NAMES.get(HOST.machine)):
        return HOST
    if name not in _OTHERS or HOST.is_windows:
        raise argparse.ArgumentTypeError(f"a bundle can be for this machine, arm64 or windows, but not for {name}")
    if sys.version_info[:2] != (3, 11):
        raise argparse.ArgumentTypeError(f"the bytecode for {name} must be Python 3.11's: make PYTHON=python3.11")
    return _OTHERS[name]
