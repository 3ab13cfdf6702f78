"""Which runtimes and converters this machine has, found without importing any of them."""

import functools
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from agent.errors import DeviceFault
from agent.host import conventions, gpu
from model_contracts.build import Build
from model_contracts.engines import AUTO, ENGINES, EXPORTS, EngineOptions

# How the names begin of those whose versions can change an answer.
_DISTRIBUTIONS = ("fieldmodel-", "tensorrt-", *(kind.runtime for kind in ENGINES.values()))
_ENGINE_MODULES = Path(__file__).parents[1] / "engines"


def is_installed(module: str) -> bool:
    # An uninstalled package may leave a folder behind, which has no origin.
    spec = find_spec(module)
    return spec is not None and spec.origin is not None


def can_build() -> bool:
    return is_installed("tensorflow")


def require_builder(doing: str) -> None:
    if not can_build():
        raise DeviceFault(
            f"{doing} needs TensorFlow, and this is a slim install, which has none. Use the full fieldmodel for that. "
            "A slim one takes .tflite and .onnx files, and releases that were published with --prebuild."
        )


def require_builder_for(folder: Path, doing: str) -> None:
    """Also refuses a mistake in model.toml, which should not have to wait for TensorFlow."""
    from model_contracts.folder import is_ready_file, read_config

    if not is_ready_file(read_config(folder).graph.file):
        require_builder(doing)


def how_to_add(extra: str) -> str:
    if getattr(sys, "frozen", False):
        return f"Install a package that was made with `make deb EXTRAS={extra}`."
    return f"Install the extra: pip install 'fieldmodel[{extra}]'."


def absence(engine: str) -> str | None:
    """Why this machine cannot run the engine, as far as can be told without trying."""
    kind = ENGINES[engine]
    if not is_installed(kind.runtime):
        fix = how_to_add(kind.extra) if kind.extra else "Install fieldmodel again."
        return f"{kind.runtime} is not installed. {fix}"
    if kind.library and not any((_ENGINE_MODULES / kind.module).glob(kind.library + conventions.LIBRARY_SUFFIX)):
        return "It needs a C compiler (`cc`) at the time that fieldmodel is installed."
    if kind.gpu and not gpu.is_present():
        return "No NVIDIA GPU is visible."
    if kind.gpu and not any(any(Path(entry).glob(kind.gpu)) for entry in sys.path):
        return f"This edition of {kind.runtime} has no GPU support. See docs/engines.md for the one that has."
    return None


def engines_for(options: EngineOptions) -> list[str]:
    """The lightest first."""
    return [engine for engine in ENGINES if options.admits(engine) and not absence(engine)]


def require_engine(options: EngineOptions) -> None:
    """Before a build, which would be wasted."""
    if options.engine != AUTO and not engines_for(options):
        raise DeviceFault(f"The setting engine = {options.engine} allows no other. {absence(options.engine)}")


def exports_for(options: EngineOptions) -> tuple[str, ...]:
    """Those to ask a builder for, if the build is for this machine. If the settings name one, it says what it lacks."""
    names = _light_exports(engines_for(options))
    return tuple(name for name in names if options.engine != AUTO or is_installed(EXPORTS[name].converter))


def candidates(options: EngineOptions, build: Build) -> list[str]:
    """The engines that could serve this build's model if it were built again now."""
    if build.prebuilt:
        return engines_for(options)
    own = {export.engine for export in build.exports}
    possible = own if is_of_ready_file(build) else {*exports_for(options), "tensorflow"}
    return [engine for engine in engines_for(options) if ENGINES[engine].export in possible]


def is_of_ready_file(build: Build) -> bool:
    """Whatever else a builder makes has TensorFlow's own export."""
    return not build.prebuilt and all(export.engine != "tensorflow" for export in build.exports)


def convertible() -> tuple[str, ...]:
    """Those to ask for if it is for others: the exports of all runtimes that are installed here, on any hardware."""
    options = EngineOptions()
    engines = [name for name, kind in ENGINES.items() if options.admits(name) and is_installed(kind.runtime)]
    return tuple(name for name in _light_exports(engines) if is_installed(EXPORTS[name].converter))


def _light_exports(engines: list[str]) -> tuple[str, ...]:
    """Every build has TensorFlow's own without asking."""
    needed = {ENGINES[engine].export for engine in engines}
    return tuple(name for name in EXPORTS if name in needed and name != "tensorflow")


@functools.cache
def software() -> str:
    """Changes when fieldmodel or an engine is upgraded. It goes by names, since importlib.metadata slows start-up."""
    found = set()
    for entry in sys.path:
        with suppress(OSError):
            names = os.listdir(entry)  # noqa: PTH208
            found |= {name for name in names if name.endswith(".dist-info") and name.startswith(_DISTRIBUTIONS)}
    if getattr(sys, "frozen", False):
        stamp = Path(sys.executable).stat()
        found.add(f"bundle-{stamp.st_size}-{stamp.st_mtime_ns}")
    return ", ".join(sorted(name.removesuffix(".dist-info") for name in found))
