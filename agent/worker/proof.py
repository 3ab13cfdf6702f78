"""The proof: replays a build's cases through an engine, in the worker that is to serve. See docs/proof.md.

A worker takes no request until `prove` has returned, so the very process that answers has been proved, and is warm.

- A thorough proof replays every case, the stress cases included. A build gets one on each engine before that is
  chosen, and again when the software changes. Otherwise a few rows are replayed, to show that it still loads and runs.
- Cases go through the model, as requests do, so splitting and padding are proved too. An engine that has other code
  for each batch size is also called directly at each size.
- The cases of a signature with state are sequences. The engine is fed its own state from step to step, so an error that
  grows is seen. Its stress cases are single steps.
- An engine may refuse a stress case if it says what is wrong with the input. It may never answer one wrongly, nor
  answer one that TensorFlow refuses.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from agent.engines import Engine, timing
from agent.engines.batching import select_rows
from agent.errors import InvalidInput, Refused, Unvouched
from agent.host.usage import own_memory
from agent.ipc.workers import Proof, WorkerSpec
from agent.media import images
from agent.worker.model import Model, Suspect, is_finite
from model_contracts import acceptance, sequences
from model_contracts.build import CASES_FOLDER, Case, load_arrays, read_tensor
from model_contracts.engines import ENGINES, Timing
from model_contracts.errors import ContractError
from model_contracts.release import StoredTensor
from model_contracts.state import as_called
from model_contracts.tensors import FREE, STRING, Signature, Tensor
from model_contracts.views import View, ViewInput

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_QUICK_ROWS = 2
_MADE_UP_SIDE = 64
# An engine that compiles has other code for each of these. TensorRT compiles less often if the extremes come first.
_BATCHES = (64, 1, 2, 4, 8, 16, 32)
# A new pool of threads is often slow for some tenths of a second, and the verdict lasts as long as the version.
_POOL_SPELLS = 5


def prove(model: Model, engine: Engine, spec: WorkerSpec) -> Proof:
    """Raises ContractError at the first wrong answer."""
    prover = _Prover(model, engine, spec)
    kind = ENGINES[spec.engine]
    cases = [case for case in model.build.cases if not case.stress]
    answered = [case for case in cases if case.samples.outputs] or [cases[0]]
    if spec.thorough:
        results = [prover.replay(case, None) for case in cases]
        errors = [error for case, (error, _) in zip(cases, results, strict=True) if case.label.startswith("TensorFlow")]
        error = max(errors or [results[0][0]])
        accuracy = results[0][1]
        for case in model.build.cases:
            # Half precision is not meant for values far from the samples'.
            if case.stress and (case.refused or not kind.fp16):
                prover.stress(case)
        rehearse(model, Path(spec.folder))
    else:
        error = prover.replay(answered[0], _QUICK_ROWS)[0]
        accuracy = None
    if kind.gpu or (spec.thorough and (kind.compiles or model.build.prebuilt)):
        for case in {case.samples.signature: case for case in reversed(answered)}.values():
            prover.replay_batches(case, _BATCHES if kind.gpu or kind.compiles else (1, 2))
    timed = prover.time(cases[0]) if spec.thorough or spec.timed_rows else None
    return Proof(spec.engine, error, accuracy, timed, own_memory(), bool(kind.gpu))


class _Prover:
    def __init__(self, model: Model, engine: Engine, spec: WorkerSpec) -> None:
        self._model = model
        self._engine = engine
        self._spec = spec
        self._build = model.build
        self._blobs = Path(spec.folder, CASES_FOLDER)
        # Cases with the same inputs follow one another.
        self._last: tuple[object, dict[str, Array]] = None, {}

    def replay(self, case: Case, rows: int | None) -> tuple[float, float | None]:
        samples = case.samples
        terms = self._build.acceptance
        findings = self._build.findings[samples.signature]
        signature = _signature(self._model, samples.signature)
        # The first axis of a sequence is its steps, and the first few do not depend on the others.
        rows = rows if findings.rows_independent or signature.state else None
        key = (samples.signature, samples.inputs, rows)
        if self._last[0] != key:
            self._last = key, self._model.run_case(samples.signature, self._load(samples.inputs, rows))
        outputs = self._last[1]
        if findings.finite and not is_finite(outputs):
            raise ContractError(f"An output is NaN or infinite where it should match {case.label}.")
        error = self._compare(outputs, case, rows) if findings.repeatable else 0.0
        accuracy = None
        if samples.truth and not rows:
            first = outputs[as_called(signature).outputs[0].name]
            truth = read_tensor(self._blobs, samples.truth).to_array()
            graded = first[: len(truth)] if signature.state else first
            if terms.min_accuracy is None and acceptance.is_regression(graded, truth):
                return error, None
            try:
                accuracy = acceptance.require_accuracy(graded, truth, terms.min_accuracy)
            except ContractError:
                if terms.min_accuracy is not None:
                    raise
        return error, accuracy

    def stress(self, case: Case) -> None:
        try:
            outputs = self._model.run(case.samples.signature, self._load(case.samples.inputs))
        except InvalidInput as error:
            # Unlike a kernel's own failure, these say that the request is at fault, and how.
            if case.refused or isinstance(error, Refused | Unvouched):
                return
            raise ContractError(f"It refuses an input that {case.label.replace(' ', ' takes ', 1)}. {error}") from None
        if case.refused:
            raise ContractError(f"It answers an input that {case.label.replace(' ', ' refuses ', 1)}.")
        self._compare(outputs, case, None)

    def replay_batches(self, case: Case, sizes: Iterable[int]) -> None:
        """Straight on the engine, since the model would cut them into smaller pieces."""
        signature = case.samples.signature
        if not self._takes_any_rows(signature):
            return
        inputs = self._load(case.samples.inputs)
        expected = self._load(case.samples.outputs)
        for size in sizes:
            batch = timing.with_rows(inputs, size)
            picks = np.arange(next((len(array) for array in batch.values() if array.ndim), 0))
            # In the company of all rows, as in `_compare`.
            wanted = {name: np.concatenate([a.take(picks, 0, mode="wrap"), a]) for name, a in expected.items()}
            got = self._engine.run(signature, batch)
            got = {name: np.concatenate([got[name], array]) for name, array in expected.items()}
            self._judge(got, wanted, replace(case, label=f"{case.label} in a batch of {len(picks)}"))

    def time(self, case: Case) -> Timing:
        signature = case.samples.signature
        threads = self._spec.threads
        inputs = self._load(case.samples.inputs)
        graph = _signature(self._model, signature)
        if graph.state:
            inputs = sequences.with_state(graph, sequences.step_of(inputs, 0), {})
        if self._build.findings[signature].rows_independent:
            inputs = timing.with_rows(inputs, self._spec.timed_rows or 1)
        inputs = {name: timing.as_on_a_lane(array) for name, array in inputs.items()}
        whole = ENGINES[self._spec.engine].gpu and self._takes_any_rows(signature)
        run = self._engine.run if whole else self._model.run
        spells = _POOL_SPELLS if threads > 1 and self._spec.timed_rows else 1
        return timing.measure(lambda: run(signature, inputs), threads, spells)

    def _takes_any_rows(self, signature: str) -> bool:
        findings = self._build.findings[signature]
        return findings.rows_independent and not findings.baked_batch

    def _compare(self, outputs: Mapping[str, Array], case: Case, rows: int | None) -> float:
        expected = self._load(case.samples.outputs)
        if rows:
            # The default tolerance is relative to the largest value in all rows, so compare in their company.
            outputs = {name: _overlaid(array, outputs[name]) for name, array in expected.items()}
        return self._judge(outputs, expected, case)

    def _judge(self, got: Mapping[str, Array], expected: Mapping[str, Array], case: Case) -> float:
        return acceptance.judge(got, expected, self._build, case, fp16=ENGINES[self._spec.engine].fp16)

    def _load(self, tensors: Iterable[StoredTensor], rows: int | None = None) -> dict[str, Array]:
        return select_rows(load_arrays(self._blobs, tensors), slice(rows))


def _signature(model: Model, name: str) -> Signature:
    return next(signature for signature in model.build.signatures if signature.name == name)


def _overlaid(whole: Array, first_rows: Array) -> Array:
    return np.concatenate([first_rows, whole[len(first_rows) :].astype(first_rows.dtype)])


def rehearse(model: Model, folder: Path) -> None:
    """Call each declared signature once, so that a broken hook or result fails the proof and not a caller."""
    for view in model.declared:
        samples = _samples(model, folder, view)
        rows = next((len(array) for array in samples.values() if array.ndim), _QUICK_ROWS)
        arrays = {each.name: _input(each, samples, rows) for each in view.inputs}
        arrays |= {name: np.array([_MADE_UP_SIDE, _MADE_UP_SIDE], np.int32) for name in view.size_inputs}
        try:
            model.answer(view.name, {name: Tensor.from_array(array) for name, array in arrays.items()}).tensors()
        except (Suspect, InvalidInput, ContractError) as error:
            raise ContractError(f"Signature {view.name!r} fails on a trial request. {error}") from None


def _samples(model: Model, folder: Path, view: View) -> dict[str, Array]:
    stored = next((case.samples.inputs for case in model.build.cases if case.samples.signature == view.of), ())
    rows = _QUICK_ROWS if model.build.findings[str(view.of)].rows_independent else None
    arrays = load_arrays(folder / CASES_FOLDER, stored)
    if _signature(model, str(view.of)).state:
        return sequences.step_of(arrays, 0)
    return select_rows(arrays, slice(rows))


def _input(each: ViewInput, samples: dict[str, Array], rows: int) -> Array:
    """The graph's own sample where it suits, and otherwise a made-up one."""
    sample = samples.get(each.to)
    if sample is not None and Tensor.from_array(sample).dtype == each.dtype and each.decoded.fits(sample.shape):
        return sample
    declared = (FREE,) if each.shape is None else each.shape
    shape = [size if size != FREE else _MADE_UP_SIDE if axis else rows for axis, size in enumerate(declared)]
    if each.image and each.shape:
        return images.from_pixels(np.random.default_rng(0).integers(0, 256, shape, np.uint8), each.decoded)
    return np.full(shape, b"1", object) if each.dtype == STRING else np.ones(shape, each.dtype)
