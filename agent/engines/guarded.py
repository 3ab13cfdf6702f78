"""Gives out a light engine's answer only if the export's guards hold.

A request goes to its signature's usual program if its inputs are finite. If they are not, or that program cannot vouch
for its answer, the request goes to the fallback, which is loaded and proved when it is first needed. With no fallback
it is refused. `agent.builder.operators` makes both programs.
"""

from __future__ import annotations

import functools
import mmap
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from msgspec.structs import replace

from agent.engines.base import Engine, EngineSpec
from agent.engines.batching import run_rows
from agent.engines.layout import (
    GUARDS_FILE,
    MODERATE,
    VERDICTS,
    Guard,
    Guards,
    fallback_folder,
    litert_file,
    with_guards,
)
from agent.errors import InvalidInput, ModelFailure, Refused, Unvouched
from agent.host.files import tree_digest
from model_contracts import acceptance, tflite
from model_contracts.build import CASES_FOLDER, Build, read_tensor
from model_contracts.sequences import run_case
from model_contracts.tensors import Signature

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_LARGEST_SQUARES = MODERATE**2
_FEW_BYTES = 4096
_FLOAT32 = np.dtype("float32")
# Of a float32 that is NaN, or beyond 1e17 on either side.
_LARGE_HIGH_BYTE = re.compile(rb"[\x5c-\x7f\xdc-\xff]")
# LiteRT's SUB, EQUAL and NOT_EQUAL, of which its converter makes `is_finite` and `is_nan`.
_SELF_TESTS = (41, 71, 72)


def guarded(spec: EngineSpec, open_programs: Callable[[Path, Build], Engine]) -> Engine:
    """`open_programs` loads the programs in a folder, which is the export or one of its fallbacks."""
    return GuardedEngine(open_programs, spec.export, spec.build, spec.folder / CASES_FOLDER, fp16=spec.kind.fp16)


class GuardedEngine:
    def __init__(
        self, open_programs: Callable[[Path, Build], Engine], export: Path, build: Build, cases: Path, *, fp16: bool
    ) -> None:
        self._open = open_programs
        self._export = export
        self._build = build
        self._cases = cases
        self._fp16 = fp16
        self._guards = _read_guards(export, build)
        signatures = tuple(with_guards(each, self._guards[each.name]) for each in build.signatures)
        self._engine = open_programs(export, replace(build, signatures=signatures))
        self._fallbacks: dict[str, GuardedEngine | None] = {}
        # The build's seal is checked as a worker starts, and a fallback may be loaded months later.
        self._fallback_digests = [tree_digest(export / fallback_folder(index)) for index in range(len(signatures))]
        self.accelerated = getattr(self._engine, "accelerated", False)
        self.fixed_shapes = getattr(self._engine, "fixed_shapes", False)

    def run(self, signature: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        guards = self._guards[signature]
        for name in guards.screened:
            if not _is_moderate(inputs[name]):
                problem = f"Input {name!r} holds NaN, an infinity or a value beyond 1e18, which this model cannot take."
                return self._fall_back(signature, inputs, Unvouched(f"{problem} Send finite values."))
        try:
            outputs = self._engine.run(signature, inputs)
        except InvalidInput as error:
            # It may have failed on an empty tensor, or before a guard could say what was wrong.
            return self._fall_back(signature, inputs, error)
        if not guards.conditions:
            return outputs
        verdicts = outputs.pop(VERDICTS)
        # This is `verdicts.all()`, but quicker for so few.
        if b"\0" not in verdicts.tobytes():
            return outputs
        # Only the first failure is sure: what was computed after it may be wrong.
        guard = guards.conditions[verdicts.all(0).argmin()]
        if guard.unusual:
            return self._fall_back(signature, inputs, _refusal(guard))
        raise _refusal(guard)

    def _fall_back(self, signature: str, inputs: Mapping[str, Array], otherwise: InvalidInput) -> dict[str, Array]:
        if signature not in self._fallbacks:
            self._fallbacks[signature] = self._open_fallback(signature)
        fallback = self._fallbacks[signature]
        if fallback is None:
            raise otherwise
        return fallback.run(signature, inputs)

    def _open_fallback(self, name: str) -> GuardedEngine | None:
        index = [each.name for each in self._build.signatures].index(name)
        folder = self._export / fallback_folder(index)
        if not folder.is_dir() or tree_digest(folder) != self._fallback_digests[index]:
            return None
        alone = replace(self._build, signatures=(self._build.signatures[index],))
        try:
            fallback = GuardedEngine(self._open, folder, alone, self._cases, fp16=self._fp16)
            fallback._prove(name)
        except (MemoryError, OSError, ModelFailure):
            # A shortage or a GPU's fault may have passed by the next request.
            raise
        except Exception as error:
            # ONNX Runtime's errors have no base class of their own.
            print(f"The fallback for {name} is not used. {error}", file=sys.stderr)
            return None
        return fallback

    def _prove(self, signature: str) -> None:
        """On the signature's smallest case, since a caller is waiting."""
        answered = [each for each in self._build.cases if each.samples.signature == signature and each.is_ordinary]
        case = min(answered, key=lambda each: sum(tensor.blob.size for tensor in each.samples.inputs))
        inputs, expected = (
            {tensor.name: read_tensor(self._cases, tensor).to_array() for tensor in tensors}
            for tensors in (case.samples.inputs, case.samples.outputs)
        )
        run = functools.partial(
            run_rows, functools.partial(self.run, signature), findings=self._build.findings[signature]
        )
        got = run_case(run, next(each for each in self._build.signatures if each.name == signature), inputs)
        acceptance.judge(got, expected, self._build, case, fp16=self._fp16)


def _read_guards(export: Path, build: Build) -> dict[str, Guards]:
    if build.format == 1:
        return {
            each.name: Guards(screened=() if _masks_nan(export / litert_file(index)) else _float_inputs(each))
            for index, each in enumerate(build.signatures)
        }
    return msgspec.json.decode((export / GUARDS_FILE).read_bytes(), type=dict[str, Guards])


def _masks_nan(file: Path) -> bool:
    """An export of format 1 has no guards. One that compares a tensor with itself is meant to be given NaN."""
    if not file.exists():
        return False
    with file.open("rb") as opened:
        mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    pairs = (each for each in tflite.operators(memoryview(mapped)) if len(each.inputs) == 2)
    return any(each.code in _SELF_TESTS and each.inputs[0].id == each.inputs[1].id for each in pairs)


def _float_inputs(signature: Signature) -> tuple[str, ...]:
    return tuple(spec.name for spec in signature.inputs if "float" in str(spec.dtype))


def _is_moderate(array: Array) -> bool:
    """Every request pays for this, so two quick tests come before the exact one."""
    if array.nbytes <= _FEW_BYTES and array.dtype is _FLOAT32:
        if not _LARGE_HIGH_BYTE.search(array.tobytes()[3::4]):
            return True
    elif float(np.vdot(array, array)) <= _LARGEST_SQUARES:
        return True
    return largest_size(array) <= MODERATE


def largest_size(array: Array) -> float:
    """The largest absolute value, or NaN if there is one. Unlike `np.abs`, it takes no memory."""
    return max(float(array.max()), -float(array.min()))


def _refusal(guard: Guard) -> InvalidInput:
    message = f"The model refused this input: {guard.problem}."
    if guard.callers_fault:
        return Refused(message)
    return Unvouched(message) if guard.unusual else InvalidInput(message)
