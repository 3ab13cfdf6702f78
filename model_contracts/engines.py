"""The table of engines, the options that narrow it, and the choice that a device records. See docs/engines.md.

An engine is one line of `ENGINES` and one module of `agent.engines`. The supervisor reads only this table, so it can
tell what is installed, weigh timings and set up a worker without importing a runtime.

An engine with `falls_back_to` only speeds another up, as a LiteRT delegate does. It runs the same export, is tried
only once the other has been proved, and whenever it fails the other serves instead. The `engine` setting cannot name
it, and users see it under the other's name.
"""

from functools import partial
from typing import Any, NamedTuple

import msgspec

AUTO = "auto"
WINOGRAD = "litert+winograd"
FUSED = "litert+fused"
DELEGATE = "litert+delegate"


class ExportKind(NamedTuple):
    """One form of a model. A build keeps it in the subfolder of that name."""

    title: str
    # The module that converts a TensorFlow graph to it, and the extra that brings that.
    converter: str
    extra: str | None = None


EXPORTS = {
    "litert": ExportKind("LiteRT", "tensorflow"),
    "onnx": ExportKind("ONNX", "tf2onnx", extra="onnx"),
    "xla": ExportKind("StableHLO", "tensorflow"),
    "xla-fp16": ExportKind("StableHLO in FP16", "tensorflow"),
    "tensorflow": ExportKind("TensorFlow", "tensorflow"),
}
PREBUILDABLE = [name for name in EXPORTS if name != "tensorflow"]


class EngineKind(NamedTuple):
    title: str
    # Memory and start-up time count against it: its time is multiplied by the handicap, and the toll is added.
    handicap: float
    toll: float
    # The module of `agent.engines` whose `load` makes it.
    module: str
    # A key of `EXPORTS`.
    export: str
    # The package that runs it, and the extra that brings that.
    runtime: str
    extra: str | None = None
    # On a GPU: a file of the runtime's GPU edition, as a pattern below the folder that packages are installed in.
    gpu: str | None = None
    fp16: bool = False
    # It compiles for the device, so it is given a cache folder.
    compiles: bool = False
    single_threaded: bool = False
    falls_back_to: str | None = None
    # A pattern in its module's folder, less the system's suffix: what is compiled when fieldmodel is installed.
    library: str | None = None
    # A pattern in the export: the builder's note that this model would gain. Without a match it is not tried.
    hint: str | None = None


_litert = partial(EngineKind, module="litert", export="litert", runtime="ai_edge_litert")
_delegate = partial(_litert, falls_back_to="litert")
_our_delegate = partial(_delegate, library="delegate-*")
_onnx = partial(EngineKind, module="onnx", export="onnx", runtime="onnxruntime")
_tensorrt = partial(_onnx, gpu="onnxruntime/capi/*onnxruntime_providers_tensorrt.*", compiles=True)
_xla = partial(EngineKind, module="xla", export="xla", runtime="jax", extra="xla", compiles=True)
_xla_fp16 = partial(_xla, export="xla-fp16", fp16=True)
_ORT_CUDA = "onnxruntime/capi/*onnxruntime_providers_cuda.*"
_JAX_CUDA = "jax_plugins/xla_cuda*"

# The lightest first.
ENGINES = {
    "litert": _litert("LiteRT", 1, 0),
    WINOGRAD: _our_delegate("Winograd's method", 1.1, 0, module="winograd", hint="*.winograd", single_threaded=True),
    # It wins a tie, since its threads leave the cores to callers between calls, which a timing does not show.
    FUSED: _our_delegate("Fusing of convolutions", 0.95, 0, module="fused", hint="*.fused"),
    DELEGATE: _delegate("LiteRT's delegate", 1.05, 0, module="delegate"),
    "onnx": _onnx("ONNX Runtime", 1.15, 5e-5),
    "xla": _xla("XLA", 1.4, 5e-4),
    "xla-fp16": _xla_fp16("XLA in FP16", 1.5, 5e-4),
    "onnx-cuda": _onnx("ONNX Runtime on CUDA", 1.2, 3e-4, gpu=_ORT_CUDA),
    "onnx-tensorrt": _tensorrt("TensorRT", 1.3, 3e-4),
    "onnx-tensorrt-fp16": _tensorrt("TensorRT in FP16", 1.4, 3e-4, fp16=True),
    "xla-cuda": _xla("XLA on CUDA", 1.3, 3e-4, gpu=_JAX_CUDA),
    "xla-cuda-fp16": _xla_fp16("XLA on CUDA in FP16", 1.4, 3e-4, gpu=_JAX_CUDA),
    "tensorflow": EngineKind("TensorFlow", 3, 2e-3, module="tensorflow", export="tensorflow", runtime="tensorflow"),
}

# What the `engine` setting may be.
ENGINE_SETTINGS = (AUTO, *(name for name, kind in ENGINES.items() if not kind.falls_back_to))


def base_engine(engine: str) -> str:
    """The engine that this one falls back to, or itself. A newer agent may have recorded one that we lack."""
    kind = ENGINES.get(engine)
    return kind.falls_back_to if kind and kind.falls_back_to else engine


def as_shown(engine: str) -> dict[str, str | bool]:
    """The documented fields by which `status --json` and `check --json` name an engine."""
    return {"engine": base_engine(engine), **speed_ups(engine)}


def speed_ups(engine: str | None) -> dict[str, bool]:
    return {"winograd": engine == WINOGRAD, "fused": engine == FUSED, "delegate": engine == DELEGATE}


def excluded_by(*, winograd: str | None) -> tuple[str, ...]:
    """The engines that this setting turns off."""
    return (WINOGRAD, FUSED) if winograd == "off" else ()


class Delegate(msgspec.Struct, frozen=True):
    """An accelerator's LiteRT delegate, as the settings name it."""

    library: str
    options: tuple[tuple[str, str], ...] = ()
    # What its worker may open for reading and writing. Each may be a pattern.
    devices: tuple[str, ...] = ()


class EngineOptions(msgspec.Struct, frozen=True):
    """What the settings say about the choice."""

    engine: str = AUTO
    threads: int | None = None
    fp16: bool = False
    gpu: bool = True
    # The size of the calls to be fast at, where rows are independent.
    rows: int = 1
    excluded: tuple[str, ...] = ()
    delegate: Delegate | None = None

    def admits(self, engine: str) -> bool:
        """A runtime's name, such as "onnx", also stands for its GPU and FP16 engines."""
        kind = ENGINES[engine]
        if engine in self.excluded or (engine == DELEGATE and self.delegate is None):
            return False
        if kind.falls_back_to:
            return self.admits(kind.falls_back_to)
        if engine == self.engine:
            return True
        if (kind.fp16 and not self.fp16) or (kind.gpu and not self.gpu):
            return False
        return self.engine in (AUTO, engine.partition("-")[0])


class Timing(msgspec.Struct, frozen=True, omit_defaults=True):
    """Of one call."""

    threads: int
    seconds: float
    cpu_seconds: float
    # It often had to wait for a CPU, so it may be faster than this.
    disturbed: bool = False


class EngineBenchmark(msgspec.Struct, frozen=True, omit_defaults=True):
    """How an engine did, or why it cannot serve."""

    engine: str
    timing: Timing | None = None
    problem: str | None = None
    # The largest difference from TensorFlow's answers.
    error: float | None = None
    memory: int | None = None


class EngineChoice(msgspec.Struct, frozen=True):
    engine: str
    threads: int
    benchmarks: tuple[EngineBenchmark, ...] = msgspec.field(default=(), name="trials")
    # The engines that were installed and allowed. If another comes, the choice is made again.
    among: tuple[str, ...] = ()
    threads_fixed: bool = False
    # Where more threads won: an engine that falls back to the winner, and beats it in a worker that has only one.
    for_one_thread: str | None = None
    # The one that was tried. If the settings name another, the choice is made again.
    delegate: Delegate | None = None

    def engine_for(self, threads: int) -> str:
        """The engine for a worker that has this many threads, which need not be as many as were chosen."""
        if threads == 1:
            return self.for_one_thread or self.engine
        return base_engine(self.engine) if ENGINES[self.engine].single_threaded else self.engine


def describe_benchmarks(choice: EngineChoice | None) -> list[dict[str, Any]]:
    """The field `engines` of `status --json` and `check --json`."""
    return [
        {
            **as_shown(each.engine),
            "threads": each.timing and each.timing.threads,
            "latency_ms": each.timing and round(each.timing.seconds * 1000, 3),
            "disturbed": bool(each.timing and each.timing.disturbed),
            "max_error": each.error,
            "memory_bytes": each.memory,
            "problem": each.problem,
        }
        for each in (choice.benchmarks if choice else ())
    ]
