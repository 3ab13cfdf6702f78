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
# By the number in the header of an ELF file.
_MACHINES = {62: "x86_64", 183: "aarch64"}


@dataclass(frozen=True)
class Needs:
    machine: str
    glibc: str
    libstdcxx: str
    # Those that its files name, and that it does not hold.
    libraries: frozenset[str]

    @property
    def debian_packages(self) -> list[str]:
        expat = ["libexpat1"] if "libexpat.so.1" in self.libraries else []
        return [f"libc6 (>= {self.glibc})", f"libstdc++6 (>= {self.libstdcxx})", "libgcc-s1", *expat]

    def __str__(self) -> str:
        expat = " libexpat," if "libexpat.so.1" in self.libraries else ""
        return f"Linux on {self.machine},{expat} glibc {self.glibc} and GCC {self.libstdcxx}'s libstdc++, or later ones"


def of(bundle: Path) -> Needs:
    executable = bundle / "fieldmodel"
    libraries = list(bundle.rglob("*.so*"))
    command = ["readelf", "--wide", "--dynamic", "--version-info", executable, *filter(is_elf, libraries)]
    headers = subprocess.check_output(command, env=os.environ | {"LC_ALL": "C"}, text=True)
    # A version that a file defines has no Flags after its name.
    versions = set(re.findall(r"Name: (\S+) +Flags:", headers))
    minors = [int(name.split(".")[1]) for name in versions if name.startswith("GLIBC_2.")]
    if "GLIBC_ABI_DT_RELR" in versions:
        minors.append(36)
    gcc = max(_GCC.get(name, _OLDEST_GCC) for name in versions)
    named = set(re.findall(r"\(NEEDED\).*\[(.+)\]", headers))
    with executable.open("rb") as file:
        machine = _MACHINES[int.from_bytes(file.read(20)[18:], "little")]
    return Needs(machine, f"2.{max(minors)}", str(gcc), frozenset(named - {path.name for path in libraries}))
