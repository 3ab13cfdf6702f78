"""Runs a model on ONNX Runtime: on the CPU, on CUDA, or through TensorRT."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from agent.engines.base import Engine, EngineSpec, Unusable
from agent.engines.batching import join_rows, select_rows
from agent.engines.guarded import guarded
from agent.engines.layout import GPU_ROWS, onnx_file, onnx_input, read_bindings
from agent.engines.ready import bound
from agent.errors import InvalidInput, ModelFailure
from model_contracts.build import CACHE_FOLDER, Build, Findings
from model_contracts.engines import ENGINES
from model_contracts.errors import ContractError
from model_contracts.tensors import FREE, Signature

if TYPE_CHECKING:
    from model_contracts.tensors import Array

Provider = tuple[str, dict[str, Any]]

_CPU: Provider = ("CPUExecutionProvider", {})
# TF32 would round float32 to ten bits. The arena takes what is asked for, since other programs share the GPU.
_CUDA: Provider = (
    "CUDAExecutionProvider",
    {
        "use_tf32": 0,
        "prefer_nhwc": 1,
        "cudnn_conv_algo_search": "HEURISTIC",
        "arena_extend_strategy": "kSameAsRequested",
    },
)
_SHORTAGES = ("bad_alloc", "bad allocation", "Failed to allocate memory", "out of memory")
_OWN_FAULTS = ("EPFail", "EngineError", "NotImplemented", "InvalidGraph", "ModelLoaded", "NoModel")
_GPU_FAULT = re.compile(r"\b(CU[A-Z_]+|NCCL) (failure|error)|cudaError|CU[A-Z]+_STATUS_|TensorRT EP")


def load(spec: EngineSpec) -> Engine:
    def open_programs(folder: Path, build: Build) -> Engine:
        return bound(folder, OnnxEngine(folder, build.signatures, build.findings, spec.threads, spec.name, spec.cache))

    return guarded(spec, open_programs)


class _Session(NamedTuple):
    session: Any
    # The file's name for each input.
    inputs: dict[str, str]
    outputs: list[str]
    # The file's names for those outputs. None if they are all that it has, in order.
    fetches: list[str] | None
    # The most rows in one run, if there is a limit.
    most_rows: int | None


class OnnxEngine:
    def __init__(
        self,
        folder: Path,
        signatures: Sequence[Signature],
        findings: Mapping[str, Findings],
        threads: int,
        engine: str = "onnx",
        cache: Path | None = None,
        *,
        optimized: bool = True,
    ) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        self.accelerated = self.fixed_shapes = bool(ENGINES[engine].gpu)
        if self.accelerated and hasattr(onnxruntime, "preload_dlls"):
            # Finds the CUDA libraries that pip installed.
            onnxruntime.preload_dlls()
        bindings = read_bindings(folder)
        self._sessions: dict[str, _Session] = {}
        for index, signature in enumerate(signatures):
            found = findings[signature.name]
            options = _options(onnxruntime, threads, optimized)
            wanted = providers(engine, signature, found, (cache or folder / CACHE_FOLDER) / str(index))
            session = _open(onnxruntime, folder / onnx_file(index), options, wanted)
            most = GPU_ROWS if "tensorrt" in engine and found.rows_independent and not found.baked_batch else None
            if binding := bindings.get(signature.name):
                inputs = {name: str(port.tensor) for name, port in binding.inputs.items()}
                fetches = [str(port.tensor) for port in binding.outputs.values()]
                self._sessions[signature.name] = _Session(session, inputs, list(binding.outputs), fetches, most)
            else:
                inputs = {spec.name: onnx_input(number) for number, spec in enumerate(signature.inputs)}
                outputs = [spec.name for spec in signature.outputs]
                self._sessions[signature.name] = _Session(session, inputs, outputs, None, most)

    def run(self, signature: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        session, names, outputs, fetches, most = self._sessions[signature]
        rows = max((len(array) for array in inputs.values() if array.ndim), default=0) if most else 0
        if most and rows > most:
            pieces = (select_rows(inputs, slice(start, start + most)) for start in range(0, rows, most))
            return join_rows([self.run(signature, piece) for piece in pieces])
        try:
            answers = session.run(fetches, {names[name]: _fed(inputs[name]) for name in names})
        except Exception as error:
            raise translated(error) from None
        return dict(zip(outputs, map(_fetched, answers), strict=True))


def _options(onnxruntime: Any, threads: int, optimized: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4
    # The pool spins within a call only, so that between calls the cores are the callers'.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Without VNNI, x86 would otherwise add up int8 products in 16 bits, which can overflow.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _fed(array: Array) -> Array:
    """ONNX Runtime's strings are text, and ours are bytes."""
    if array.dtype.hasobject:
        return np.fromiter((item.decode() for item in array.flat), object).reshape(array.shape)
    return np.require(array, None, ("C", "A"))


def _fetched(answer: Any) -> Array:
    if isinstance(answer, list):
        # A map from class to score for each row. Its classes are sorted, as scikit-learn has them.
        return np.array([list(row.values()) for row in answer], np.float32)
    if answer.dtype.hasobject:
        return np.fromiter((item.encode() for item in answer.flat), object).reshape(answer.shape)
    return np.asarray(answer)


def translated(error: Exception) -> Exception:
    """ONNX Runtime gives one class of error for a wrong shape and for a failed kernel, so its words must decide."""
    text = " ".join(str(error).split())
    cause = text.rpartition("Status Message: ")[2][:600]
    if isinstance(error, MemoryError) or any(words in text for words in _SHORTAGES):
        return MemoryError(text)
    if type(error).__name__ in _OWN_FAULTS or _GPU_FAULT.search(text):
        return ModelFailure(f"The engine failed: {cause}")
    return InvalidInput(f"The model refused this input: {cause}")


def providers(engine: str, signature: Signature, findings: Findings, cache: Path) -> list[Provider]:
    """The first does the work. What it cannot take goes to the next.

    TensorRT is given no profile of sizes: ONNX Runtime refuses one for a graph that it splits, unless the profile also
    covers the tensors between the parts. Without one, each part compiles again whenever a size is outside those that
    it has seen. The proof runs the largest and the smallest batch, so no request waits for that.
    """
    if "tensorrt" not in engine:
        return [_CUDA, _CPU] if ENGINES[engine].gpu else [_CPU]
    options: dict[str, Any] = {"trt_fp16_enable": ENGINES[engine].fp16}
    if cache.parent.is_dir():
        options |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(cache)}
        options |= {"trt_timing_cache_enable": True, "trt_timing_cache_path": str(cache)}
    if any(FREE in (spec.shape or ())[findings.rows_independent :] for spec in signature.inputs):
        raise ContractError("An input has a free size, and TensorRT would stop to compile for each new one.")
    return [("TensorrtExecutionProvider", options), _CUDA, _CPU]


def _open(onnxruntime: Any, file: Path, options: Any, wanted: list[Provider]) -> Any:
    first = wanted[0][0]
    if first not in onnxruntime.get_available_providers():
        raise Unusable(f"This build of ONNX Runtime has no {first}. Install onnxruntime-gpu in its place.")
    # It would map the files of weights, and whatever happened to them later would change the answers.
    weights = {path.name: path.read_bytes() for path in file.parent.glob(f"{file.stem}.[0-9]*")}
    if weights:
        sizes = [len(data) for data in weights.values()]
        options.add_external_initializers_from_files_in_memory(list(weights), list(weights.values()), sizes)
    try:
        session = onnxruntime.InferenceSession(str(file), options, wanted)
    except Exception as error:
        if any(words in str(error) for words in _SHORTAGES):
            raise MemoryError from None
        raise
    # It falls back on the CPU in silence, both now and when a call fails.
    session.disable_fallback()
    if session.get_providers()[0] != first:
        raise Unusable(f"{first} did not start. Run with --verbose to see which library or device it lacks.")
    return session
