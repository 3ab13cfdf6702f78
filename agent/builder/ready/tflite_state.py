"""Takes state out of a .tflite file's resource variables, as `graph.lifting` does for a TensorFlow graph.

Operators run in the order in which they stand, so each read of a variable gives the tensor that was last assigned to
it, or else a new input. The last such tensor becomes a new output. No tensor changes its number, so the file's own
description holds for the result, and both files are run over a sequence to show that they answer alike.
"""

import copy
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from agent.builder.blobs import Array
from agent.builder.ready.model import LiftedState
from agent.builder.samples import STEPS
from model_contracts.errors import ContractError
from model_contracts.tensors import State

_CODES = schema.BuiltinOperator
# A variable's container and name.
_Variable = tuple[bytes, bytes]


def lift(data: bytes, subgraph: int, name: str) -> tuple[bytes, list[LiftedState]]:
    """The file with no assignment left in this subgraph, and its state. `name` is for messages."""
    try:
        editor = _Editor(data, subgraph)
        states = editor.lift()
        lifted = editor.packed()
        _require_same_answers(data, lifted, subgraph, editor.own_ends, states)
    except (RuntimeError, ValueError) as error:
        raise refusal(name, " ".join(str(error).split()).rstrip(".")) from None
    return lifted, states


def refusal(name: str, reason: str) -> ContractError:
    return ContractError(
        f"{name} keeps state in its own variables, and a stream cannot keep that instead: {reason}. Publish the "
        "Keras model or SavedModel, or convert it with its state as inputs and outputs."
    )


class _Editor:
    def __init__(self, data: bytes, subgraph: int) -> None:
        self._model = schema.ModelT.InitFromPackedBuf(data)
        self._subgraph = subgraph
        self._graph = self._model.subgraphs[subgraph]
        self._graph.inputs = list(self._graph.inputs)
        self._graph.outputs = list(self._graph.outputs)
        self.own_ends = list(self._graph.inputs), list(self._graph.outputs)
        # By the tensor that is its handle.
        self._variables: dict[int, _Variable] = {}
        for operator in self._operators(_CODES.VAR_HANDLE):
            options = operator.builtinOptions
            self._variables[operator.outputs[0]] = (options.container or b"", options.sharedName or b"")

    def packed(self) -> bytes:
        builder = flatbuffers.Builder()
        builder.Finish(self._model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def lift(self) -> list[LiftedState]:
        written = {self._variables.get(each.inputs[0]) for each in self._operators(_CODES.ASSIGN_VARIABLE)}
        starts = self._starting_values(written)
        operators = self._graph.operators
        self._graph.operators = []
        inputs = {variable: self._add_input(value) for variable, value in starts.items()}
        current = dict(inputs)
        ends = []
        if saved := [variable for variable, value in starts.items() if value.any()]:
            # Every state starts at zero. So one more says whether the stream has begun.
            true = np.ones(1, bool)
            has_begun = self._add_input(true)
            ends.append((has_begun, self._tensor(true, is_constant=True), true))
            for variable in saved:
                current[variable] = self._tensor(starts[variable])
                choices = [has_begun, inputs[variable], self._tensor(starts[variable], is_constant=True)]
                self._add_operator(_CODES.SELECT_V2, choices, current[variable])

        for operator in operators:
            given = [self._variables.get(tensor) for tensor in operator.inputs if tensor in self._variables]
            if not written.intersection(given):
                self._graph.operators.append(operator)
            elif self._code_of(operator) == _CODES.ASSIGN_VARIABLE:
                current[self._variables[operator.inputs[0]]] = operator.inputs[1]
            elif self._code_of(operator) == _CODES.READ_VARIABLE:
                variable = self._variables[operator.inputs[0]]
                source = current[variable]
                shape = starts[variable].shape if variable in starts else self._graph.tensors[source].shape
                self._copy(source, operator.outputs[0], shape)
            else:
                raise ValueError("a loop or a branch uses one of them")

        ends += ((inputs[variable], current[variable], value) for variable, value in starts.items())
        return [self._add_output(number, *each) for number, each in enumerate(ends)]

    def _starting_values(self, written: set[_Variable | None]) -> dict[_Variable, Array]:
        """Of the variables that are read before they are assigned. Only running the file's own set-up can tell."""
        first: dict[_Variable, Any] = {}
        for operator in self._operators(_CODES.READ_VARIABLE, _CODES.ASSIGN_VARIABLE):
            if operator.inputs[0] not in self._variables:
                raise ValueError("a variable's handle is computed")
            first.setdefault(self._variables[operator.inputs[0]], operator)
        reads = {
            variable: operator.outputs[0]
            for variable, operator in first.items()
            if variable in written and self._code_of(operator) == _CODES.READ_VARIABLE
        }
        # A program of nothing but the set-up and those reads.
        graph = copy.copy(self._graph)
        graph.operators = [*self._operators(_CODES.CALL_ONCE, _CODES.VAR_HANDLE), *map(first.get, reads)]
        graph.outputs = list(reads.values())
        self._model.subgraphs[self._subgraph] = graph
        interpreter = _Interpreter(self.packed(), self._subgraph)
        self._model.subgraphs[self._subgraph] = self._graph
        return dict(zip(reads, interpreter.run({}, graph.outputs), strict=True))

    def _code_of(self, operator: Any) -> int:
        code = self._model.operatorCodes[operator.opcodeIndex]
        return int(max(code.builtinCode, code.deprecatedBuiltinCode))

    def _operators(self, *codes: int) -> list[Any]:
        return [operator for operator in self._graph.operators if self._code_of(operator) in codes]

    def _tensor(self, like: Array, *, is_constant: bool = False) -> int:
        """A quantised state is kept as its bare integers, as a variable keeps it."""
        tensor = schema.TensorT()
        tensor.name = f"fieldmodel_{len(self._graph.tensors)}"
        tensor.shape = list(like.shape)
        tensor.type = getattr(schema.TensorType, like.dtype.name.upper())
        if is_constant:
            buffer = schema.BufferT()
            buffer.data = np.frombuffer(like.tobytes(), np.uint8)
            tensor.buffer = len(self._model.buffers)
            self._model.buffers.append(buffer)
        self._graph.tensors.append(tensor)
        return len(self._graph.tensors) - 1

    def _add_input(self, like: Array) -> int:
        self._graph.inputs.append(self._tensor(like))
        return int(self._graph.inputs[-1])

    def _add_output(self, number: int, fed: int, last: int, like: Array) -> LiftedState:
        output = self._tensor(like)
        self._copy(last, output, like.shape)
        self._graph.outputs.append(output)
        name = f"fieldmodel_state_{number}"
        return LiftedState(State(name, f"{name}_next", shape=like.shape, dtype=like.dtype.name), fed, output)

    def _copy(self, source: int, target: int, shape: Any) -> None:
        sizes = self._tensor(np.array(shape, np.int32), is_constant=True)
        self._add_operator(_CODES.RESHAPE, [source, sizes], target)

    def _add_operator(self, number: int, inputs: list[int], output: int) -> None:
        code = schema.OperatorCodeT()
        code.builtinCode = number
        code.deprecatedBuiltinCode = number
        operator = schema.OperatorT()
        operator.opcodeIndex = len(self._model.operatorCodes)
        operator.inputs = inputs
        operator.outputs = [output]
        self._model.operatorCodes.append(code)
        self._graph.operators.append(operator)


class _Interpreter:
    """One subgraph on the built-in kernels, which compute alike however the graph around them is laid out."""

    def __init__(self, data: bytes, subgraph: int) -> None:
        plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self._owner = Interpreter(model_content=data, experimental_op_resolver_type=plain)
        self._native: Any = self._owner._interpreter
        self._subgraph = subgraph
        self._native.AllocateTensors(subgraph)

    def seed(self, tensor: int, random: np.random.Generator) -> Array:
        shape = self._native.TensorSize(tensor, self._subgraph)
        dtype = np.dtype(self._native.TensorType(tensor, self._subgraph))
        # Wide integers are usually indices.
        return np.asarray(random.random(shape) * (127 if dtype.name in ("int8", "uint8", "int16") else 2), dtype)

    def run(self, inputs: dict[int, Array], outputs: list[int]) -> list[Array]:
        for tensor, array in inputs.items():
            self._native.SetTensor(tensor, array, self._subgraph)
        self._native.Invoke(self._subgraph)
        return [np.asarray(self._native.GetTensor(tensor, self._subgraph)) for tensor in outputs]


def _require_same_answers(
    data: bytes, lifted: bytes, subgraph: int, ends: tuple[list[int], list[int]], states: list[LiftedState]
) -> None:
    inputs, outputs = ends
    before = _Interpreter(data, subgraph)
    after = _Interpreter(lifted, subgraph)
    random = np.random.default_rng(0)
    kept = {each.input: np.zeros(each.state.shape or (), each.state.dtype) for each in states}
    for step in range(STEPS):
        fed = {tensor: before.seed(tensor, random) for tensor in inputs}
        answers = after.run(fed | kept, [*outputs, *(each.output for each in states)])
        kept = dict(zip(kept, answers[len(outputs) :], strict=True))
        for wanted, got in zip(before.run(fed, outputs), answers, strict=False):
            if wanted.tobytes() != got.tobytes():
                raise ValueError(f"its answer to call {step + 1} would not be the same")
