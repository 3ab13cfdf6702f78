"""Gathers the licence of everything in a bundle."""

import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from importlib.metadata import Distribution
from pathlib import Path

_NAMED = re.compile(r"licen[cs]e|copying|notice|authors", re.IGNORECASE)
_COMMON = Path("/usr/share/common-licenses")


def of_interpreter(tools: Path, libraries: Iterable[str], out: Path) -> None:
    """Python's, that of PyInstaller's loader, and those of the libraries that were taken from this machine."""
    for file in tools.rglob("pyinstaller-*.dist-info/**/COPYING.txt"):
        _copy(file, out / "pyinstaller" / file.name)
    if sys.platform == "win32":
        _of_windows_python(Path(sys.base_prefix), out)
        return
    _copy(Path(sysconfig.get_config_var("LIBDEST"), "LICENSE.txt"), out / "python/LICENSE.txt")
    for library in map(Path, libraries):
        if library.name.startswith("libpython"):
            continue
        if (package := _debian_package(library)) and (file := Path("/usr/share/doc", package, "copyright")).exists():
            _copy(file, out / package / "copyright")
            for name in re.findall(rf"{_COMMON}/([\w.-]*\w)", file.read_text(errors="replace")):
                if (_COMMON / name).is_file():
                    _copy(_COMMON / name, out / package / name)
        else:
            print(f"Warning: no licence was found for {library}. Add it to the bundle's licences before you ship it.")


def _of_windows_python(home: Path, out: Path) -> None:
    """python.org's one file covers the libraries that it comes with. Any others are in `licences` beside it."""
    for file in home.glob("LICENSE*.txt"):
        _copy(file, out / "python" / file.name)
    if (home / "licences").is_dir():
        shutil.copytree(home / "licences", out, dirs_exist_ok=True)
    if not (out / "nghttp2").exists():
        print(f"Warning: {home / 'licences/nghttp2'} is missing. Add that licence to the bundle before you ship it.")


def of_packages(packages: Path, out: Path) -> None:
    lines = []
    for info in sorted(packages.glob("*.dist-info"), key=lambda path: path.name.lower()):
        about = Distribution.at(info)
        if (name := about.metadata["Name"]) == "fieldmodel":
            continue
        texts = [
            f for f in about.files or () if _NAMED.search(f.name) and f.suffix not in (".py", ".pyc", ".so", ".pyd")
        ]
        texts = [file for file in texts if Path(file.locate()).is_file()]
        for file in texts:
            _copy(Path(file.locate()), out / name / "-".join(part for part in file.parts[1:] if part != "licenses"))
        terms = _terms(about)
        if not texts:
            # All that the wheel says, and the standard text where that is the one which it names.
            _copy(info / "METADATA", out / name / "METADATA")
            if "apache" in terms.lower() and (_COMMON / "Apache-2.0").exists():
                _copy(_COMMON / "Apache-2.0", out / name / "Apache-2.0")
        lines.append(f"{name} {about.version}: {terms}\n")
    heading = "The Python packages in this bundle. Their folders here hold the texts, beside the interpreter's.\n\n"
    (out / "README").write_text(heading + "".join(lines), "utf-8")


def _terms(about: Distribution) -> str:
    kinds = [c.rpartition(":: ")[2] for c in about.metadata.get_all("Classifier", []) if c.startswith("License ::")]
    fields = about.metadata.json
    stated = str(fields.get("license_expression") or ", ".join(kinds) or fields.get("license", ""))
    return stated.strip().partition("\n")[0] or "see its folder"


def _debian_package(library: Path) -> str | None:
    if shutil.which("dpkg-query"):
        real = str(library.resolve())
        for path in (real, real.removeprefix("/usr")):
            if found := subprocess.run(["dpkg-query", "--search", path], capture_output=True, text=True).stdout:
                return found.partition(":")[0]
    return None


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


# The bundle's own interpreter runs this, since the files are those of its machine.
if __name__ == "__main__":
    environment, listed, folder = map(Path, sys.argv[1:])
    of_interpreter(environment, listed.read_text("utf-8").splitlines(), folder)
