# PyInstaller's part of bundle.py. Definitions arrive after freezing, so no imports can be traced from them: this takes
# the whole standard library, and every module in the folders that are its arguments.
import os
import pkgutil
import runpy
import sys
import sysconfig
from pathlib import Path

from PyInstaller.depend.bindepend import resolve_library_path

LEFT_OUT = runpy.run_path(os.path.join(SPECPATH, "../model_contracts/model_code.py"))["LEFT_OUT"]
# The system's own. A GPU's driver may need newer ones than ours, and Debian's libexpat needs a newer glibc than Ubuntu
# 22.04 has.
SYSTEM_LIBRARIES = ("libstdc++.so", "libgcc_s.so", "libexpat.so")
WINDOWS = sys.platform == "win32"
if WINDOWS:
    # Windows 10 has these.
    SYSTEM_LIBRARIES = ("ucrtbase.dll", "api-ms-win-")
    EXTENSIONS = os.path.join(sys.base_prefix, "DLLs")
    # The wheels are laid in later, so PyInstaller does not see that they need the others. A bare Windows lacks them.
    ADDED_LIBRARIES = (
        "nghttp2.dll", "python3.dll",
        "msvcp140.dll", "msvcp140_1.dll", "vcruntime140_1.dll", "vcruntime140_threads.dll",
    )
else:
    EXTENSIONS = sysconfig.get_config_var("DESTSHARED")
    # It is loaded by its name.
    ADDED_LIBRARIES = ("libnghttp2.so.14",)


def library_path(name):
    return resolve_library_path(name, [sys.base_prefix]) or sys.exit(f"The bundle needs {name}, which is not here.")


def standard_modules(folder, prefix=""):
    for found in pkgutil.iter_modules([folder]):
        name = prefix + found.name
        if found.name not in ("test", "tests", "__main__") and name not in LEFT_OUT:
            if name.partition(".")[0] in sys.stdlib_module_names:
                yield name
                if found.ispkg:
                    yield from standard_modules(os.path.join(folder, found.name), f"{name}.")


def given_modules():
    found = {}
    for folder in map(Path, sys.argv[1:]):
        for file in sorted(folder.rglob("*.py")):
            parts = file.relative_to(folder).with_suffix("").parts
            for depth in range(1, len(parts)):
                # A namespace package, unless its __init__.py turns up.
                found.setdefault(".".join(parts[:depth]), "-")
            compiled = file.with_suffix(".pyc")
            found[".".join(parts).removesuffix(".__init__")] = str(compiled if compiled.exists() else file)
    return [(name, source, "PYMODULE") for name, source in found.items()]


standard = [name for folder in (sysconfig.get_config_var("LIBDEST"), EXTENSIONS) for name in standard_modules(folder)]
analysis = Analysis(
    [os.path.join(SPECPATH, "entry.py")],
    binaries=[(library_path(name), ".") for name in ADDED_LIBRARIES],
    hiddenimports=standard,
    excludes=[*LEFT_OUT, "setuptools", "pkg_resources", "_distutils_hack", "packaging"],
)
# As children.py sets them through variables, which a frozen interpreter ignores.
options = [(option, None, "OPTION") for option in ("X utf8", "hash_seed=0")]
# That hook would import multiprocessing into every worker, and our children start by subcommands.
scripts = [script for script in analysis.scripts if script[0] != "pyi_rth_multiprocessing"]
modules = PYZ(analysis.pure, given_modules())
executable = EXE(modules, scripts, options, exclude_binaries=True, name="fieldmodel")
binaries = [each for each in analysis.binaries if not each[0].lower().startswith(SYSTEM_LIBRARIES)]
COLLECT(executable, binaries, analysis.datas, strip=not WINDOWS, name="bundle")
with open(os.path.join(DISTPATH, "libraries.txt"), "w", encoding="utf-8") as origins:
    origins.writelines(f"{source}\n" for _, source, kind in binaries if kind == "BINARY")
