"""Runs StableHLO through JAX's backend, on the CPU or on CUDA."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from agent.engines.base import Engine, EngineSpec, Unusable
from agent.engines.guarded import guarded
from agent.engines.layout import PLAN_FILE, Programs
from agent.errors import InvalidInput, ModelFailure
from agent.host import files
from agent.host.usage import cpu_features
from model_contracts.build import Build
from model_contracts.tensors import Signature

if TYPE_CHECKING:
    from model_contracts.tensors import Array


def load(spec: EngineSpec) -> Engine:
    on_gpu = bool(spec.kind.gpu)
    return guarded(spec, lambda folder, build: XlaEngine(folder, build, spec.threads, on_gpu, spec.cache))


class _Backend:
    def __init__(self, gpu: bool, cache: Path) -> None:
        # By default JAX takes three quarters of the GPU's memory, which the next version's worker needs too.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        import jax
        from jax.extend import backend

        platform = "cuda" if gpu else "cpu"
        jax.config.update("jax_platforms", platform)
        # Or 64-bit inputs would be narrowed.
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        try:
            self._client = backend.get_backend(platform)
        except (RuntimeError, AssertionError) as error:
            raise Unusable(f"JAX cannot use {platform}: {' '.join(str(error).split())[:300]}") from None
        self._device = self._client.local_devices()[0]
        self._cache = cache
        self._options = backend.get_compile_options(num_replicas=1, num_partitions=1)
        self._jax = jax
        self.error = jax.errors.JaxRuntimeError
        # A disk may be moved to a machine whose processor lacks instructions that the code uses.
        hardware = self._device.device_kind if gpu else cpu_features()
        self._made_for = f"{jax.__version__} {self._client.platform_version} {hardware}"

    def put(self, arrays: list[Array]) -> list[Any]:
        return list(self._jax.device_put(arrays, self._device))

    def compile(self, text: str) -> Any:
        file = self._cache / hashlib.sha256(f"{self._made_for}\n{text}".encode()).hexdigest()
        with suppress(OSError, self.error):
            data = file.read_bytes()
            if hashlib.sha256(data[32:]).digest() == data[:32]:
                return self._client.deserialize_executable(data[32:], [self._device], self._options)
        program = self._client.compile_and_load(text, [self._device], self._options)
        with suppress(OSError, self.error):
            data = self._client.serialize_executable(program)
            files.write(file, hashlib.sha256(data).digest() + data)
        return program


class _XlaRunner:
    """One signature. Its weights are put on the device once, and all its programs are compiled and warm."""

    def __init__(self, backend: _Backend, folder: Path, programs: Programs, signature: Signature, pads: bool) -> None:
        self._backend = backend
        self._signature = signature
        self._pads = pads
        self._weights = backend.put([np.fromfile(folder / w.name, w.dtype).reshape(w.shape) for w in programs.weights])
        self._programs = {
            rows: backend.compile((folder / name).read_text("utf-8")) for rows, name in programs.by_rows.items()
        }
        self._shapes = [spec.shape or () for spec in signature.inputs]
        for rows in self._programs if pads else ():
            shapes = [(rows, *shape[1:]) if rows and shape else shape for shape in self._shapes]
            self.run({s.name: np.zeros(shape, s.dtype) for s, shape in zip(signature.inputs, shapes, strict=True)})

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        arrays = [inputs[spec.name] for spec in self._signature.inputs]
        split = 0 not in self._programs
        if any(a.shape[split:] != shape[split:] for a, shape in zip(arrays, self._shapes, strict=True)):
            raise InvalidInput(f"The model refused this input: it takes {[list(shape) for shape in self._shapes]}.")
        # All are started before any is fetched, so that a GPU copies one piece while it computes another.
        started = [(self._start(piece, size), count) for piece, size, count in self._pieces(arrays)]
        answers = [[np.asarray(each)[:count] if split else np.asarray(each) for each in got] for got, count in started]
        joined = answers[0] if len(answers) == 1 else map(np.concatenate, zip(*answers, strict=True))
        return {spec.name: array for spec, array in zip(self._signature.outputs, joined, strict=True)}

    def _pieces(self, arrays: list[Array]) -> Iterator[tuple[list[Array], int, int]]:
        """Each with the size of its program, and how many of its rows are real."""
        if 0 in self._programs:
            yield arrays, 0, 0
            return
        sizes = sorted(self._programs)
        start = 0
        rows = next(len(array) for array in arrays if array.ndim)
        while start < rows:
            left = rows - start
            # On a GPU spare rows cost less than another launch. On a CPU it is the other way round.
            roomy = [size for size in sizes if size >= left] if self._pads or left < sizes[0] else []
            size = roomy[0] if roomy else max(size for size in sizes if size <= left)
            picks = slice(start, start + size) if size <= left else np.arange(start, start + size).clip(max=rows - 1)
            yield [array[picks] if array.ndim else array for array in arrays], size, min(size, left)
            start += size

    def _start(self, arrays: list[Array], size: int) -> list[Any]:
        outputs: list[Any] = self._programs[size].execute([*self._backend.put(arrays), *self._weights])
        for output in outputs:
            output.copy_to_host_async()
        return outputs


class XlaEngine:
    def __init__(self, folder: Path, build: Build, threads: int, gpu: bool, cache: Path) -> None:
        if not gpu:
            os.environ["PJRT_NPROC"] = str(threads)
        self.accelerated = gpu
        self._backend = _Backend(gpu, cache)
        plan = msgspec.json.decode((folder / PLAN_FILE).read_bytes(), type=dict[str, Programs])
        try:
            self._runners = {s.name: _XlaRunner(self._backend, folder, plan[s.name], s, gpu) for s in build.signatures}
        except self._backend.error as error:
            raise _translated(error) from None

    def run(self, signature: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        try:
            return self._runners[signature].run(inputs)
        except self._backend.error as error:
            raise _translated(error) from None


def _translated(error: Exception) -> Exception:
    text = " ".join(str(error).split())[:600]
    return MemoryError(text) if "RESOURCE_EXHAUSTED" in text else ModelFailure(f"The model failed: {text}")
