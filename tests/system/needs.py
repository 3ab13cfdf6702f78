"""How new a system's C and C++ libraries must be: by a bundle's own files, and by the manual."""

import re
import subprocess

from tests.support.processes import REPO


def _numbers(version):
    return tuple(map(int, version.split(".")))


def binaries_in(bundle):
    def is_elf(path):
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"

    return [path for path in bundle.rglob("*") if path.is_file() and not path.is_symlink() and is_elf(path)]


def newest_symbols(bundle):
    """By other means than packaging/needs.py: every file is read, and by its symbols."""
    symbols = subprocess.check_output(["readelf", "--wide", "--dyn-syms", *binaries_in(bundle)], text=True)
    found = set(re.findall(r" UND \S+@(GLIBC|GLIBCXX)_([\d.]+)", symbols))
    return {kind: max(_numbers(version) for each, version in found if each == kind) for kind in ("GLIBC", "GLIBCXX")}


def documented_needs():
    manual = " ".join((REPO / "docs/install.md").read_text("utf-8").split())
    glibc, glibcxx = re.search(r"need glibc ([\d.]+\d).*?\(`GLIBCXX_([\d.]+)`\)", manual).groups()
    return {"GLIBC": _numbers(glibc), "GLIBCXX": _numbers(glibcxx)}
