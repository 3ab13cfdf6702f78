"""Runs a model on LiteRT, which starts in a fraction of TensorFlow's time and memory."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from agent.engines.base import Engine, EngineSpec
from agent.engines.guarded import guarded
from agent.engines.in_place import ContextFinder, LentInput
from agent.engines.layout import Binding, litert_file, read_bindings
from agent.engines.ready import bound
from agent.errors import InvalidInput, Refused
from model_contracts.build import Build
from model_contracts.engines import DELEGATE
from model_contracts.tensors import Signature

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_LARGE_BYTES = 1 << 16
_HUGE_BYTES = 4 << 20
# LiteRT works out a node's sizes as it prepares it, or as it runs it if they are computed. Either comes before any
# guard can be read, so this may be all that is heard of an assertion about sizes.
_WRONG_SIZE = re.compile(
    r"failed to prepare|\((SLICE|PAD|PADV2|MIRROR_PAD|RESHAPE|RESIZE_\w+|SPLIT|SPLIT_V|TOPK_V2)\) failed to invoke"
)

# Gives new delegates for one interpreter of a .tflite file. What they do not take goes to LiteRT's own, XNNPACK.
Delegates = Callable[[Path], list[Any]]


def load(spec: EngineSpec, delegates: Delegates = lambda file: [], instead: Path | None = None) -> Engine:
    """`instead` is a folder whose files are run in the place of the export's."""

    def open_programs(folder: Path, build: Build) -> Engine:
        # A fallback is for odd values and empty tensors, which the built-in kernels treat alike on every processor.
        if folder != spec.export:
            return LiteRtEngine(folder, build.signatures, spec.threads, None, lends=True)
        folder = instead or folder
        # An accelerator's delegate may remember an input's address from one run to the next.
        lends = spec.name != DELEGATE
        return bound(folder, LiteRtEngine(folder, build.signatures, spec.threads, delegates, lends=lends))

    return guarded(spec, open_programs)


class _Program(NamedTuple):
    file: Path
    # LiteRT would map the file, and whatever happened to it later would change the answers.
    content: bytes
    # Without one, the inputs and outputs are in the signature's order.
    binding: Binding | None
    # The subgraphs of all the file's signatures that have a fused recurrent layer.
    recurrent: tuple[int, ...]
    # Whether large inputs may be read where they lie.
    lends: bool


class _LiteRtRunner:
    """One signature's interpreter."""

    def __init__(self, program: _Program, signature: Signature, threads: int, delegates: Delegates | None) -> None:
        self._program = program
        self._subgraph = program.binding.subgraph if program.binding else 0
        self._resets = program.binding is not None and program.binding.resets
        self._signature = signature
        self._threads = threads
        self._delegates = delegates
        self._open()

    def _open(self) -> None:
        builtin = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        delegates = self._delegates(self._program.file) if self._delegates else []
        self._finder = ContextFinder() if self._program.lends else None
        self._interpreter: Any = Interpreter(
            model_content=self._program.content,
            num_threads=self._threads,
            experimental_delegates=[self._finder, *delegates] if self._finder else delegates,
            experimental_op_resolver_type=OpResolverType.AUTO if self._delegates else builtin,
        )
        self._inputs, self._outputs = self._ends()
        self._most_bytes = 0
        # What it has been prepared for.
        self._shapes: dict[str, tuple[int, ...] | None] = {name: None for name, _ in self._inputs}
        # Of each input that has ever been large: how it is lent, if it can be.
        self._lendable: dict[str, LentInput | None] = {}
        # Those that are lent at these shapes.
        self._lent: dict[str, LentInput] = {}
        native = self._interpreter._interpreter
        if self._resets:
            # LiteRT clears the state of every subgraph at once, and fails on one that has no memory yet.
            for subgraph in self._program.recurrent:
                native.AllocateTensors(subgraph)
        if not self._inputs:
            native.AllocateTensors(self._subgraph)

    def _close(self) -> None:
        self._interpreter = None
        self._lendable = {}
        self._lent = {}

    def _ends(self) -> tuple[list[tuple[str, Any]], list[tuple[str, Any]]]:
        """The name and tensor of each input, and of each output."""
        if binding := self._program.binding:
            inputs = [(name, port.tensor) for name, port in binding.inputs.items()]
            return inputs, [(name, port.tensor) for name, port in binding.outputs.items()]
        native = self._interpreter._interpreter
        inputs = [(spec.name, at) for spec, at in zip(self._signature.inputs, native.InputIndices(), strict=True)]
        outputs = [(spec.name, at) for spec, at in zip(self._signature.outputs, native.OutputIndices(), strict=True)]
        return inputs, outputs

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if self._interpreter is None:
            self._open()
        try:
            for name, shape in self._shapes.items():
                if inputs[name].shape != shape:
                    self._resize(inputs)
                    break
            # Its wrappers only see that no view of a tensor is still held, and cost a small model a tenth of its time.
            native = self._interpreter._interpreter
            subgraph = self._subgraph
            if self._resets:
                native.ResetVariableTensors()
            for name, index in self._inputs:
                array = inputs[name]
                if name in self._lent:
                    self._lent[name].point_at(array)
                elif array.nbytes < _LARGE_BYTES or array.dtype.hasobject:
                    native.SetTensor(index, array, subgraph)
                else:
                    # That would copy a read-only array twice.
                    np.copyto(native.tensor(native, index, subgraph), array, casting="no")
            native.Invoke(subgraph)
            outputs = {}
            try:
                for name, index in self._outputs:
                    outputs[name] = np.asarray(native.GetTensor(index, subgraph))
                return outputs
            except ValueError:
                return self._outputs_with_empty()
        except (RuntimeError, TypeError, ValueError) as error:
            # A failure can leave the interpreter half prepared, and nothing short of a new one mends that.
            # It is made at the next call, so that the two never hold memory at once.
            self._close()
            given = ", ".join(f"{name} {list(inputs[name].shape)}" for name, _ in self._inputs)
            reason = " ".join(str(error).split())
            # It says nothing when it cannot have the memory for its tensors.
            if isinstance(error, RuntimeError) and (not reason or "to allocate" in reason):
                raise MemoryError(reason) from None
            if _WRONG_SIZE.search(reason):
                raise Refused(
                    f"The model refused this input ({given}), whose size does not suit it: {reason}"
                ) from None
            raise InvalidInput(f"The model refused this input ({given}): {reason}") from None

    def _outputs_with_empty(self) -> dict[str, Array]:
        """LiteRT will not hand over a tensor with no values, such as the boxes of a picture with nothing in it."""
        native = self._interpreter._interpreter
        outputs = {}
        for name, index in self._outputs:
            shape = native.TensorSize(index, self._subgraph)
            if shape.all():
                outputs[name] = np.asarray(native.GetTensor(index, self._subgraph))
            else:
                dtype = native.TensorType(index, self._subgraph)
                outputs[name] = np.empty(shape, object if dtype is np.bytes_ else dtype)
        return outputs

    def _resize(self, inputs: Mapping[str, Array]) -> None:
        size = sum(array.nbytes for array in inputs.values())
        if self._most_bytes > max(_HUGE_BYTES, 4 * size):
            # An interpreter keeps the working memory of the largest input that it has had.
            self._close()
            self._open()
        self._most_bytes = max(self._most_bytes, size)
        native = self._interpreter._interpreter
        for name, index in self._inputs:
            self._choose_memory(name, index, inputs[name].nbytes >= _LARGE_BYTES)
            if shape := inputs[name].shape:
                native.ResizeInputTensor(index, np.array(shape, np.int32), False, self._subgraph)
        native.AllocateTensors(self._subgraph)
        self._shapes = {name: inputs[name].shape for name, _ in self._inputs}

    def _choose_memory(self, name: str, index: int, is_large: bool) -> None:
        if is_large and self._finder and name not in self._lendable:
            native = self._interpreter._interpreter
            self._lendable[name] = self._finder.lend(native, self._program.content, self._subgraph, index)
        lendable = self._lendable.get(name)
        if lendable is None:
            return
        lendable.set_lent(is_large)
        if is_large:
            self._lent[name] = lendable
        else:
            self._lent.pop(name, None)


class LiteRtEngine:
    """With `delegates` of None, only the built-in kernels are used."""

    def __init__(
        self,
        folder: Path,
        signatures: Sequence[Signature],
        threads: int,
        delegates: Delegates | None,
        *,
        lends: bool = False,
    ) -> None:
        bindings = read_bindings(folder)
        read = functools.cache(Path.read_bytes)
        recurrent = tuple(binding.subgraph for binding in bindings.values() if binding.resets)
        self._runners = {}
        for index, signature in enumerate(signatures):
            file = folder.absolute() / litert_file(0 if bindings else index)
            program = _Program(file, read(file), bindings.get(signature.name), recurrent, lends)
            self._runners[signature.name] = _LiteRtRunner(program, signature, threads, delegates)

    def run(self, signature: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._runners[signature].run(inputs)
