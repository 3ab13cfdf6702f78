"""Which wheels a bundle is made of, and each of them unpacked, trimmed and stripped, once."""

import fnmatch
import hashlib
import platform
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
REPO = HERE.parent
CACHE = REPO / "build/bundle"
PROJECT = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
PINS = (REPO / "constraints.txt", HERE / "constraints.txt", REPO / "tests/system/engines.txt")

# Only a builder needs these.
_FOR_BUILDING = {"tensorflow", "tf-keras", "tf-slim", "tf2onnx"}
# TensorFlow brings these in, and never imports them.
_UNUSED_WHEELS = {"libclang", "wheel"}
# AutoGraph reads the source of what a definition calls, except in TensorFlow, Keras and numpy.
_KEPT_AS_SOURCE = {"tf-slim"}
_UNUSED_FILES = (
    "tensorflow/include/*", "tensorflow/xla_aot_runtime_src/*", "tensorflow/compiler/mlir/stablehlo/*",
    "ai_edge_litert/libLiteRtWebGpuAccelerator.*", "ai_edge_litert/tools/*", "ai_edge_litert/vendors/*",
    # The Python module has the runtime in itself.
    "onnxruntime/capi/libonnxruntime.so*", "onnxruntime/capi/onnxruntime.dll",
    *(f"onnxruntime/{tools}/*" for tools in ("backend", "datasets", "quantization", "tools", "transformers")),
    "numpy/*/tests/*", "numpy/tests/*", "scipy/*/tests/*", "h5py/tests/*", "onnx/backend/test/*",
    "securesystemslib/_vendor/ed25519/test_data/*",
    # For PyPy.
    "zstandard/_cffi*",
    "*.pyi", "*.pyx", "*.pxd", "*.pxi", "*.a", "*.lib", "*.c", "*.cpp", "*.h",
)  # fmt: skip
# Of imagecodecs' 80 MB, what reads PNG and the usual compressions of TIFF. It loads each part only when that is used,
# and tifffile takes Deflate and LZMA from the standard library.
_CODECS = ("shared", "shared_cython", "imcd", "png", "jpeg8", "zstd", "lerc")
_CODEC_LIBRARIES = ("png16", "jpeg", "zstd", "Lerc")
_UNUSED_CODECS = (
    rf"imagecodecs/_(?!(?:{'|'.join(_CODECS)})\.).*\.(so|pyd)$",
    rf"imagecodecs\.libs/lib(?!(?:{'|'.join(_CODEC_LIBRARIES)})-)",
)
_UNUSED = re.compile("|".join([*map(fnmatch.translate, _UNUSED_FILES), *_UNUSED_CODECS]))


def run(*command: object, **options: Any) -> None:
    if subprocess.run(list(map(str, command)), **options).returncode:
        sys.exit(f"This failed: {' '.join(map(str, command))[:400]}")


def fingerprint(*parts: object) -> str:
    """For the name of a cached thing: it changes with whatever the thing was made from."""
    data = [part.read_bytes() if isinstance(part, Path) else part for part in parts]
    return hashlib.sha256(repr([sys.version, platform.machine(), data]).encode()).hexdigest()[:12]


def name_of(text: str) -> str:
    """The normal name in a requirement."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", text)[0]).lower()


def name_and_version(wheel: Path) -> tuple[str, str]:
    name, version = wheel.name.split("-")[:2]
    return name_of(name), version


def pins() -> dict[str, str]:
    lines = [line for file in PINS if file.exists() for line in file.read_text().splitlines() if "==" in line]
    pinned = {name_of(line): line.partition("==")[2].strip() for line in lines if not line.startswith("#")}
    return pinned | {"tensorflow-cpu": pinned["tensorflow"]}


def requirements(slim: bool, extras: Iterable[str], machine: str) -> list[str]:
    wanted = list(PROJECT["dependencies"])
    for extra in extras:
        if extra not in PROJECT["optional-dependencies"]:
            sys.exit(f"There is no extra {extra!r}. There are: {', '.join(PROJECT['optional-dependencies'])}.")
        wanted += PROJECT["optional-dependencies"][extra]
    if machine == "AMD64":
        # pip reads markers as for this machine, so on Linux it would take uvloop and miss these two.
        wanted = [each for each in wanted if "sys_platform != 'win32'" not in each] + ["colorama", "tzdata"]
    if slim:
        return [each for each in wanted if name_of(each) not in _FOR_BUILDING]
    # On x86_64 the plain wheel carries 700 MB of GPU kernels, and the builder uses no GPU.
    return [re.sub(r"^tensorflow\b(?!-)", "tensorflow-cpu", each) for each in wanted] if machine == "x86_64" else wanted


def download(wanted: Sequence[str], pip_flags: Sequence[str] = ()) -> list[Path]:
    """The wheels of these and of all that they need. Nothing that is installed here has a say."""
    pinned = pins()
    folder = CACHE / f"wheels-{fingerprint(wanted, pinned, pip_flags)}"
    if not folder.exists():
        shutil.rmtree(new := folder.with_suffix(".new"), ignore_errors=True)
        new.mkdir(parents=True)
        (constraints := new / "pins.txt").write_text("".join(f"{name}=={v}\n" for name, v in pinned.items()))
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", *pip_flags]
        pip += ["--dest", str(new), "--constraint", str(constraints)]
        # It needs nothing but `tensorflow`, which would overwrite `tensorflow-cpu`.
        alone = [each for each in wanted if name_of(each) == "tf-keras"]
        run(*pip, *(each for each in wanted if each not in alone))
        if alone:
            run(*pip, "--no-deps", *alone)
        for wheel in list(new.glob("*.whl")):
            if name_and_version(wheel)[0] in _UNUSED_WHEELS:
                wheel.unlink()
        if loose := [f"{n}=={v}" for n, v in map(name_and_version, new.glob("*.whl")) if pinned.get(n) != v]:
            sys.exit(f"A bundle takes only pinned packages. Add to packaging/constraints.txt: {' '.join(loose)}")
        new.rename(folder)
    return sorted(folder.glob("*.whl"))


def prepared(wheel: Path, strip: str = "strip") -> Path:
    """A folder with the wheel's `modules`, which are to be frozen, and its other `files`."""
    folder = CACHE / f"{wheel.stem}-{fingerprint(Path(__file__))}"
    if not folder.exists():
        shutil.rmtree(new := Path(f"{folder}.new"), ignore_errors=True)
        unpack(wheel, files := new / "files")
        # auditwheel has patched the libraries of a wheel that has such a folder, and `strip` breaks patched ones.
        if not any(files.glob("*.libs")) and (libraries := [path for path in files.rglob("*.so*") if is_elf(path)]):
            run(strip, "--strip-unneeded", *libraries)
        if name_and_version(wheel)[0] in _KEPT_AS_SOURCE:
            compile_in_place(files)
        else:
            _move_modules(files, new / "modules")
            _compile_beside(new / "modules")
        new.rename(folder)
    return folder


def compile_in_place(folder: Path) -> None:
    # Unchecked, since packing changes the times of files; and a device cannot write bytecode of its own.
    compile_all = [sys.executable, "-W", "ignore", "-m", "compileall", "-q", "--invalidation-mode", "unchecked-hash"]
    run(*compile_all, "-s", folder, folder)


def _compile_beside(folder: Path) -> None:
    """Otherwise PyInstaller does, for each bundle again, and perhaps under an emulator. It leaves out what fails."""
    compile_all = [sys.executable, "-W", "ignore", "-m", "compileall", "-qq", "-b", str(folder)]
    subprocess.run(compile_all, check=False)


def _move_modules(files: Path, modules: Path) -> None:
    compiled = {path.with_name(path.name.partition(".")[0]) for kind in ("*.so", "*.pyd") for path in files.rglob(kind)}
    for source in list(files.rglob("*.py")):
        name = source.relative_to(files)
        # A frozen module would hide its compiled twin.
        if source.with_suffix("") not in compiled and all(part.isidentifier() for part in name.with_suffix("").parts):
            (modules / name).parent.mkdir(parents=True, exist_ok=True)
            source.rename(modules / name)
    for folder in sorted(filter(Path.is_dir, files.rglob("*")), reverse=True):
        if not any(folder.iterdir()):
            folder.rmdir()


def unpack(wheel: Path, folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            member.filename = re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", member.filename)
            name = member.filename
            if name and not member.is_dir() and not _UNUSED.match(name) and not re.match(r"[^/]+\.data/", name):
                archive.extract(member, folder)


def is_elf(path: Path) -> bool:
    if not path.is_file() or path.is_symlink():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"
