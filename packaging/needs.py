"""What a bundle needs of the machine that runs it, read from its own files, since the tags of wheels can be wrong."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from wheels import is_elf

# The first GCC whose libstdc++ has each version of its symbols. Older ones are wherever systemd 247 is.
_GCC = {
    "GLIBCXX_3.4.29": 11,
    "GLIBCXX_3.4.30": 12,
    "GLIBCXX_3.4.31": 13,
    "GLIBCXX_3.4.32": 13.2,
    "GLIBCXX_3.4.33": 14,
    "GLIBCXX_3.4.34": 15,
    "CXXABI_1.3.13": 11,
    "CXXABI_1.3.14": 13,
    "CXXABI_1.3.15": 14,
}
_OLDEST_GCC = 10
# Besides the C and C++ libraries, what a bundle may leave to the system, and Debian's package of each.
_PACKAGES = {"libcrypt.so.1": "libcrypt1", "libexpat.so.1": "libexpat1", "libz.so.1": "zlib1g"}
# By the number in the header of an ELF file.
_MACHINES = {62: "x86_64", 183: "aarch64"}


@dataclass(frozen=True)
class Needs:
    machine: str
    glibc: str
    libstdcxx: str
    # Of `_PACKAGES`.
    libraries: tuple[str, ...]

    @property
    def debian_packages(self) -> list[str]:
        others = [_PACKAGES[name] for name in self.libraries]
        return [f"libc6 (>= {self.glibc})", f"libstdc++6 (>= {self.libstdcxx})", "libgcc-s1", *others]

    def __str__(self) -> str:
        versions = [f"glibc {self.glibc} or later", f"libstdc++ from GCC {self.libstdcxx} or later"]
        return ", ".join([f"Linux on {self.machine}", *versions, *self.libraries])


def _headers(*files: Path) -> str:
    command = ["readelf", "--wide", "--dynamic", "--version-info", *map(str, files)]
    return subprocess.check_output(command, env=os.environ | {"LC_ALL": "C"}, text=True)


def _named_in(headers: str) -> set[str]:
    return set(re.findall(r"\(NEEDED\).*\[(.+)\]", headers))


def of(bundle: Path) -> Needs:
    executable = bundle / "fieldmodel"
    libraries = list(bundle.rglob("*.so*"))
    headers = _headers(executable, *filter(is_elf, libraries))
    # A version that a file defines has no Flags after its name.
    versions = set(re.findall(r"Name: (\S+) +Flags:", headers))
    minors = [int(name.split(".")[1]) for name in versions if name.startswith("GLIBC_2.")]
    if "GLIBC_ABI_DT_RELR" in versions:
        minors.append(36)
    gcc = max(_GCC.get(name, _OLDEST_GCC) for name in versions)
    # The executable's own are loaded before the bundle's can be found.
    missing = (_named_in(headers) - {path.name for path in libraries}) | _named_in(_headers(executable))
    with executable.open("rb") as file:
        machine = _MACHINES[int.from_bytes(file.read(20)[18:], "little")]
    return Needs(machine, f"2.{max(minors)}", str(gcc), tuple(sorted(missing & _PACKAGES.keys())))
