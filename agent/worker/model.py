"""A loaded model: tensors from the wire in, arrays out.

`prepare` works out whatever depends only on a request's names, types and shapes, and gives a `Task`. A task never runs
the engine: it says which run it needs next, and is given the outputs. So the queue, which does the runs, can merge them
with other requests' or do something else in between.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

import msgspec
import numpy as np

from agent.engines import Engine
from agent.engines.batching import Arrays, Batcher, Run, select_rows
from agent.engines.guarded import largest_size
from agent.engines.layout import MODERATE
from agent.errors import DeviceFault, FieldmodelError, InvalidInput, Refused
from agent.ipc.frames import Tensors, size_of
from agent.worker import preprocessing
from agent.worker.hooks import Hook, describe_cause, using_result_of
from agent.worker.postprocessing import Postprocessor, as_declared
from model_contracts import acceptance, sequences
from model_contracts.build import HOOKS_FOLDER, Build
from model_contracts.errors import ContractError
from model_contracts.state import as_called, split_state
from model_contracts.tensors import STRING, Tensor
from model_contracts.views import View, complete

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_FEW_BYTES = 4096
_MODEST_BYTES = 1 << 16
_MANY_ROWS = 64
_FLOAT32 = np.dtype("float32")


class Suspect(Exception):
    """The model failed on an input that looks reasonable."""

    def __init__(self, error: Exception) -> None:
        super().__init__(str(error))
        self.error = error

    @property
    def cause(self) -> str:
        """What was raised, and where. Not its message, which may repeat the input."""
        return describe_cause(self.error)


class ModelAnswer(msgspec.Struct, frozen=True):
    # Very many strings are packed already.
    outputs: Mapping[str, Array | Tensor]
    # The graph gave NaN or infinity for an input that looks reasonable.
    suspect: bool
    # Of its last run, for measuring drift.
    graph_inputs: Mapping[str, Array] | None = None
    graph_outputs: Mapping[str, Array] | None = None

    def tensors(self) -> dict[str, Tensor]:
        return {
            name: each if isinstance(each, Tensor) else Tensor.from_array(each) for name, each in self.outputs.items()
        }


# Yields a run and is sent its outputs, or yields None as a chance to do something else.
Steps = Generator[Run | None, Any, ModelAnswer]


class Task:
    """A prepared request. It holds views of its tensors, so it can be started again when their values have changed."""

    def __init__(
        self, view: View, tensors: Tensors, rows: int, whole: Run | None, new_steps: Callable[[], Steps]
    ) -> None:
        """`whole` is all of the inputs as one run, if they need only pass through the graph."""
        self.signature = view.name
        self.graph_signature = str(view.of)
        self.tensors = tensors
        self.size = size_of(tensors)
        # A few numbers that need only pass through the graph are spared the cost of a limit on memory.
        self.may_take_much = whole is None or self.size > _MODEST_BYTES
        # 1 if the request cannot be cut.
        self.rows = rows
        self._sources = [(result.name, str(result.of)) for result in view.results]
        self._whole = whole
        self._new_steps = new_steps
        # None while `_whole` is all that it needs.
        self._steps: Steps | None = None

    def start(self) -> Run | None:
        """The first run that it needs. None if it has other work to do first."""
        whole = self._whole
        if whole is not None and whole.rows <= (whole.padded_rows if whole.pace is None else whole.pace.rows):
            self._steps = None
            return whole
        self._steps = self._new_steps()
        return None

    def advance(self, outputs: Arrays | None) -> ModelAnswer | Run | None:
        """Given the outputs of the run that it asked for, if any, go on to its next run, a pause, or its answer."""
        if self._steps is not None:
            try:
                return self._steps.send(outputs)
            except StopIteration as end:
                return cast(ModelAnswer, end.value)
        assert outputs is not None and self._whole is not None
        results = {}
        for name, source in self._sources:
            results[name] = outputs[source]
        suspect = not is_finite(outputs) and _is_reasonable(self._whole.inputs)
        return ModelAnswer(results, suspect, self._whole.inputs, outputs)

    def fail(self, error: Exception) -> NoReturn:
        """The run that it asked for failed. Raises the error, as a Suspect if the model may be at fault."""
        if self._steps is not None:
            self._steps.throw(error)
        assert self._whole is not None
        raise _with_blame(error, self._whole.inputs) from None


class Model:
    def __init__(self, build: Build, folder: Path, engine: Engine, on_progress: Callable[[], None]) -> None:
        # With the graph's own signatures, which are the ones that `run` takes.
        self.build = build.of_graph()
        self.signatures = build.signatures
        self.declared = build.views
        self.batcher = Batcher(engine, self.build.findings)
        self._on_progress = on_progress
        self._graph = {signature.name: signature for signature in self.build.signatures}
        self._views = {view.name: view for view in build.views}
        for name in self._graph.keys() - self._views.keys():
            self._views[name] = complete(View(name), build.signatures, ())
        self._plain = {
            name
            for name, view in self._views.items()
            if _is_plain(view) and self._is_repeatable(view) and not self._graph[str(view.of)].state
        }
        hooks = folder.absolute() / HOOKS_FOLDER
        self._before = {v.name: Hook(hooks, v.preprocess, may_refuse=True) for v in build.views if v.preprocess}
        self._after = {v.name: Hook(hooks, v.postprocess, may_refuse=False) for v in build.views if v.postprocess}

    def prepare(self, signature: str, tensors: Tensors) -> Task:
        """For a signature as callers see it, and tensors that have passed `check_inputs`, with any state."""
        view = self._views[signature]
        graph_signature = str(view.of)
        rows = 1
        if self.build.findings[graph_signature].rows_independent:
            for tensor in tensors.values():
                if tensor.shape and tensor.shape[0] > rows:
                    rows = tensor.shape[0]
        return Task(view, tensors, rows, self._as_one_run(view, tensors), partial(self._steps, view, tensors))

    def answer(self, signature: str, tensors: Tensors) -> ModelAnswer:
        """One request from start to end, for a proof, which has no queue."""
        task = self.prepare(signature, tensors)
        step: ModelAnswer | Run | None = task.start()
        while not isinstance(step, ModelAnswer):
            self._on_progress()
            try:
                outputs = self.batcher.run(step) if step else None
            except Exception as error:
                task.fail(error)
            step = task.advance(outputs)
        return step

    def run(self, signature: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The graph alone."""
        return self.batcher.run_all(signature, inputs, self._on_progress)

    def run_case(self, signature: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Like `run`, but step by step if the signature has state."""
        return sequences.run_case(partial(self.run, signature), self._graph[signature], inputs)

    def _as_one_run(self, view: View, tensors: Tensors) -> Run | None:
        if view.name not in self._plain or not _has_declared_types(view, tensors):
            return None
        try:
            return self.batcher.whole(str(view.of), {each.to: tensors[each.name].to_array() for each in view.inputs})
        except Exception:
            # Its steps will meet the same error, and say whose fault it is.
            return None

    def _steps(self, view: View, tensors: Tensors) -> Steps:
        """For pictures to decode, hooks to call, rows to cut, state to carry, or results to make."""
        postprocessor = Postprocessor(view, tensors, self.build.labels, self._on_progress)
        graph = self._graph[str(view.of)]
        # A signature with state is never cut into pieces.
        state = {name: tensor.to_array() for name, tensor in split_state(tensors)[1].items()}
        suspect = False
        inputs = outputs = None
        is_by_rows = self.build.findings[str(view.of)].rows_independent
        for piece in preprocessing.split(view, tensors, is_by_rows):
            if piece is None:
                yield None
                continue
            postprocessor.check_sizes(piece)
            inputs = self._preprocess(view, piece)
            if not self._is_repeatable(view):
                # The graph may keep an input in a variable, and a lane uses its memory again.
                inputs = _copies(inputs)
            # The state comes of the caller's earlier inputs, so NaN in it is no more the model's fault than in these.
            judged = piece.inputs | {name: array for name, array in state.items() if array.size}
            if graph.state:
                with _as_invalid_input():
                    inputs = sequences.with_state(graph, inputs, state)
            try:
                with using_result_of(self._before.get(view.name)):
                    outputs = yield from self.batcher.cut(self.batcher.whole(str(view.of), inputs))
                suspect |= not is_finite(outputs) and _is_reasonable(judged)
                with _as_invalid_input():
                    state = sequences.next_state(graph, inputs, outputs)
                results = self._postprocess(view, outputs, piece)
                with using_result_of(self._after.get(view.name)):
                    postprocessor.add(results, outputs)
                if piece.part:
                    postprocessor.pack_strings()
            except Exception as error:
                raise _with_blame(error, judged) from None
        if is_by_rows and view.name in self._plain and inputs and outputs:
            inputs, outputs = _few_rows(inputs, outputs)
        return ModelAnswer(postprocessor.finish() | state, suspect, inputs, outputs)

    def _is_repeatable(self, view: View) -> bool:
        return self.build.findings[str(view.of)].repeatable

    def _preprocess(self, view: View, piece: preprocessing.Piece) -> dict[str, Array]:
        if (hook := self._before.get(view.name)) is None:
            return piece.inputs
        specs = as_called(self._graph[str(view.of)]).inputs
        try:
            given = hook(_copies(piece.inputs))
            with using_result_of(hook):
                if missing := [spec.name for spec in specs if spec.name not in given]:
                    raise ContractError(f"preprocess must return {missing[0]!r}, but it gave {list(given)}.")
                return {spec.name: as_declared(given[spec.name], spec, "preprocess") for spec in specs}
        except ContractError as error:
            raise _with_blame(error, piece.inputs) from None

    def _postprocess(self, view: View, outputs: dict[str, Array], piece: preprocessing.Piece) -> dict[str, Array]:
        if (hook := self._after.get(view.name)) is None:
            return outputs
        return outputs | hook(_copies(outputs), _copies(piece.inputs), preprocessing.pictures_of(view, piece))


def is_finite(outputs: Mapping[str, Array]) -> bool:
    for array in outputs.values():
        if array.dtype is _FLOAT32 and array.nbytes <= _FEW_BYTES:
            # Only NaN, infinity and numbers beyond 1e38 have these high bytes. This is several times quicker.
            high_bytes = array.tobytes()[3::4]
            if 0x7F not in high_bytes and 0xFF not in high_bytes:
                continue
        if not acceptance.is_finite(array):
            return False
    return True


def describe_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "The worker ran out of memory."
    explained = isinstance(error, FieldmodelError | ContractError)
    return (str(error) if explained else f"{type(error).__name__}: {error}")[:2000]


@contextmanager
def _as_invalid_input() -> Iterator[None]:
    try:
        yield
    except ContractError as error:
        raise InvalidInput(str(error)) from None


def _has_declared_types(view: View, tensors: Tensors) -> bool:
    return all(each.name in tensors and preprocessing.passes_as_it_is(each, tensors[each.name]) for each in view.inputs)


def _is_plain(view: View) -> bool:
    """Arrays of the declared types need only pass through the graph."""
    numbers = all(each.dtype != STRING for each in view.inputs)
    return numbers and not view.hooks and all(result.kind == "tensor" for result in view.results)


def _few_rows(inputs: Arrays, outputs: Arrays) -> tuple[Arrays, Arrays]:
    """Enough for measuring drift, so that converted pixels are not held while the answer is sent."""
    counts = {len(array) for array in (*inputs.values(), *outputs.values()) if array.ndim}
    if len(counts) != 1 or min(counts) <= _MANY_ROWS:
        return inputs, outputs
    rows = np.array(random.sample(range(min(counts)), _MANY_ROWS))
    return select_rows(inputs, rows), select_rows(outputs, rows)


def _copies(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """A hook may write to what it is given, and arrays from the wire are read-only."""
    return {name: array.copy() for name, array in arrays.items()}


def _with_blame(error: Exception, inputs: Mapping[str, Array]) -> Exception:
    excused = isinstance(error, MemoryError | DeviceFault | Refused) or not _is_reasonable(inputs)
    return error if excused else Suspect(error)


def _is_reasonable(inputs: Mapping[str, Array]) -> bool:
    """What overflows from larger values is no fault of a model's."""
    return all(a.size and (a.dtype.kind != "f" or largest_size(a) < MODERATE) for a in inputs.values())
