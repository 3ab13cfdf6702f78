"""Makes the bundles: dist/fieldmodel and dist/fieldmodel-slim, folders that run with no Python installed.

1. wheels.py downloads the pinned wheels, and splits each into its Python modules and its other files.
2. PyInstaller freezes those modules and the standard library into an executable, by fieldmodel.spec.
3. The other files, and our own code, are copied into `_internal` beside it.

The first two steps are slow, so they are kept in build/bundle until their inputs change. targets.py says how to run
programs for another kind of machine. package.py and zips.py then pack the bundles.
"""

import argparse
import ctypes.util
import hashlib
import importlib.util
import os
import shutil
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import licences
import targets
import wheels
from targets import HOST, Target
from wheels import CACHE, HERE, REPO, fingerprint, run

# The most bytes that each may hold, with no extras.
LIMITS = {"fieldmodel": 1050 * 10**6, "fieldmodel-slim": 250 * 10**6}
# TensorFlow is one library of 1.1 GB there, which cannot be stripped.
_WINDOWS_LIMITS = LIMITS | {"fieldmodel": 1500 * 10**6}
_CLEAN = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}


def require(package: str, *programs: str) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        sys.exit(f"This needs {' and '.join(missing)}. On Debian: apt install {package}")


def _require_on_windows() -> None:
    if not shutil.which("gcc"):
        sys.exit("This needs MinGW-w64's gcc in PATH.")
    if not Path(sys.base_prefix, "nghttp2.dll").exists():
        sys.exit(f"This needs nghttp2.dll in {sys.base_prefix}. docs/windows.md says how to make it.")


def _require_on_linux() -> None:
    if not ctypes.util.find_library("nghttp2"):
        sys.exit("This needs libnghttp2. On Debian: apt install libnghttp2-14")
    require("binutils", "strip", "objdump", "objcopy")
    require("libc-bin", "ldd")
    require("gcc libc6-dev", "cc")
    name = f"python{sysconfig.get_python_version()}"
    has_own_library = any(Path(sysconfig.get_config_var("LIBDIR")).glob(f"lib{name}.so*"))
    if not (has_own_library or ctypes.util.find_library(name)):
        sys.exit(f"{sys.executable} has no shared library. On Debian: apt install lib{name}")


def require_prerequisites(target: Target) -> None:
    """Before the downloads, which are long. Those for another kind of machine are installed."""
    if not importlib.util.find_spec("pip"):
        sys.exit(f"{sys.executable} has no pip. On Debian: apt install python3-pip")
    if target.root:
        run(HERE / ("windows/install" if target.is_windows else "arm64/install"))
    elif target.is_windows:
        _require_on_windows()
    else:
        _require_on_linux()


def tool_environment(target: Target) -> Path:
    """An environment that holds PyInstaller and no package of ours, so that it can freeze nothing by chance."""
    pinned = wheels.pins()
    folder = CACHE / f"tools-{fingerprint(HERE / 'constraints.txt', pinned['hatchling'], target.machine)}"
    if not (folder / "ready").exists():
        run(*target.launcher(CACHE), target.python, "-m", "venv", "--clear", "--without-pip", folder)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", *target.pip_flags]
        pip += ["--no-warn-conflicts", "--target", str(next(folder.rglob("site-packages")))]
        # pip reads markers as for this machine.
        needed = ["pyinstaller", "hatchling", *(["pefile", "pywin32-ctypes"] if target.is_windows else [])]
        run(*pip, "-c", wheels.PINS[0], "-c", wheels.PINS[1], *needed, env=_CLEAN)
        (folder / "ready").touch()
    return folder


def freeze(environment: Path, packages: Sequence[Path], target: Target) -> Path:
    """The executable, which holds the modules of the standard library and of `packages`, and the interpreter."""
    sources = ("fieldmodel.spec", "entry.py", "licences.py", "../model_contracts/model_code.py")
    recipe = fingerprint(environment.name, *(HERE / name for name in sources))
    folder = CACHE / f"frozen-{fingerprint(recipe, [package.name for package in packages])}"
    if not (folder / "ready").exists():
        shutil.rmtree(folder, ignore_errors=True)
        # Shared, so that the standard library is analysed once for all bundles.
        work = CACHE / f"work-{recipe}"
        python = [*target.launcher(CACHE), target.python_in(environment)]
        command = [*python, "-P", "-m", "PyInstaller", "--log-level", "ERROR"]
        command += ["--distpath", folder, "--workpath", work]
        variables = _CLEAN | {"PYINSTALLER_CONFIG_DIR": str(work), "PYTHONWARNINGS": "ignore"}
        # Old definitions import distutils, and setuptools would put its own in the standard one's place.
        variables["SETUPTOOLS_USE_DISTUTILS"] = "stdlib"
        run(*command, HERE / "fieldmodel.spec", "--", *(p / "modules" for p in packages), env=variables, cwd=CACHE)
        run(*python, HERE / "licences.py", environment, folder / "libraries.txt", folder / "bundle/licences")
        (folder / "ready").touch()
    return folder / "bundle"


def build_our_code(environment: Path, scratch: Path, target: Target) -> Path:
    """From a wheel, so that a bundle holds what an installation does. Not frozen, so that a change costs little."""
    build = [HOST.python_in(environment), "-m", "hatchling", "build", "--target", "wheel", "--directory", scratch]
    compiler = {"CC": f"{target.tool_prefix}gcc"} if target.tool_prefix or target.is_windows else {}
    run(*build, cwd=REPO, env=_CLEAN | compiler)
    wheels.unpack(next(scratch.glob("fieldmodel-*.whl")), scratch / "ours")
    if not all(any(scratch.glob(f"ours/agent/engines/{name}/delegate-*")) for name in ("winograd", "fused")):
        sys.exit("Our LiteRT delegates did not compile. On Debian: apt install gcc libc6-dev")
    wheels.compile_in_place(scratch / "ours")
    return scratch / "ours"


def with_added(pinned: Sequence[Path], added: Sequence[Path], scratch: Path) -> list[Path]:
    """The packager's wheels, each in the place of one of the same name. GPU editions differ from board to board."""

    def place(wheel: Path) -> str:
        return wheels.name_and_version(wheel)[0].removesuffix("-gpu").removesuffix("-cpu")

    chosen = {place(wheel): wheel for wheel in pinned}
    for wheel in added:
        # The cache goes by names, and a wheel can be built again under the same one.
        with wheel.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:12]
        chosen[place(wheel)] = copy = scratch / f"{wheel.stem}-{digest}.whl"
        if not copy.exists():
            shutil.copyfile(wheel, copy)
    return list(chosen.values())


def alias_tensorflow(packages: Path) -> None:
    """A definition may ask importlib.metadata for the version of `tensorflow`, the name by which `check` has it."""
    for info in packages.glob("tensorflow_cpu-*.dist-info"):
        (alias := info.with_name(info.name.replace("_cpu", ""))).mkdir()
        version = info.stem.partition("-")[2]
        (alias / "METADATA").write_text(f"Metadata-Version: 2.1\nName: tensorflow\nVersion: {version}\n")


def size_of(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*"))


def assemble(bundle: Path, frozen: Path, unfrozen: Sequence[Path]) -> None:
    shutil.rmtree(bundle, ignore_errors=True)
    # Not linked, or whoever changed a bundle would change the cache.
    shutil.copytree(frozen, bundle, symlinks=True)
    for folder in unfrozen:
        shutil.copytree(folder, bundle / "_internal", symlinks=True, dirs_exist_ok=True)
    licences.of_packages(bundle / "_internal", bundle / "licences")
    alias_tensorflow(bundle / "_internal")


def check(bundle: Path, target: Target, *, has_additions: bool) -> None:
    """It must start, and be within its limit."""
    if target.is_windows:
        run(*target.launcher(bundle), bundle / "fieldmodel.exe", "--version", env=_CLEAN)
    else:
        run(*target.launcher(bundle), bundle / "fieldmodel", "--version", env={})
    size = size_of(bundle)
    print(f"{bundle}: {size / 1e6:.0f} MB", flush=True)
    limit = (_WINDOWS_LIMITS if target.is_windows else LIMITS)[bundle.name]
    if size > limit and not has_additions:
        sys.exit(f"That is over its limit of {limit / 1e6:.0f} MB. packaging/wheels.py can trim it.")


def make(names: Sequence[str], extras: Sequence[str], added: Sequence[Path], dist: Path, target: Target) -> None:
    require_prerequisites(target)
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool, tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        our_code = pool.submit(build_our_code, tool_environment(HOST), Path(scratch), target)
        environment = tool_environment(target)
        for name in names:
            requirements = wheels.requirements(name.endswith("-slim"), extras, target.machine)
            wanted = with_added(wheels.download(requirements, target.pip_flags), added, Path(scratch))
            # The largest takes longest, so it starts first.
            wanted.sort(key=lambda wheel: -wheel.stat().st_size)
            packages = list(pool.map(partial(wheels.prepared, strip=f"{target.tool_prefix}strip"), wanted))
            frozen = freeze(environment, packages, target)
            unfrozen = [package / "files" for package in packages] + [our_code.result()]
            assemble(dist / name, frozen, unfrozen)
            check(dist / name, target, has_additions=bool(extras or added))


def arguments(description: str | None) -> argparse.ArgumentParser:
    def bundle(name: str) -> str:
        if name not in LIMITS:
            raise argparse.ArgumentTypeError(f"choose from {', '.join(LIMITS)}")
        return name

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", type=bundle, default=list(LIMITS), metavar="BUNDLE")
    parser.add_argument("--dist", type=lambda text: Path(text).absolute(), default=REPO / "dist")
    return parser


def _wheel(text: str) -> Path:
    if not ((path := Path(text)).match("*-*-*.whl") and zipfile.is_zipfile(path)):
        raise argparse.ArgumentTypeError(f"{text} is not a wheel file")
    return path.absolute()


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--extras", default="", help="of pyproject.toml, with commas between")
    parser.add_argument("--wheel", action="append", default=[], type=_wheel, help="a file to take too; repeatable")
    parser.add_argument("--arch", type=targets.named, default=HOST, help="arm64, windows, or this machine's")
    given = parser.parse_args()
    os.umask(0o022)
    make(given.names, given.extras.replace(",", " ").split(), given.wheel, given.dist, given.arch)
