"""Models that carry state from call to call, as their graphs have it and as their callers see it.

A graph is always stateless: it takes each state tensor as an input, and gives its next value as an output. Its
signature lists those pairs in `state`. Callers see the same signature without these inputs and outputs.

Between the supervisor and a worker, the state travels among a call's tensors, under names that begin with `PREFIX`. So
workers remember nothing, and a call can be run again after a crash. A call that has no state starts from the initial
one. The supervisor imports this module, so the arithmetic is in `sequences`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from model_contracts.config import Input, ModelConfig, Output
from model_contracts.errors import ContractError, suggest
from model_contracts.tensors import FREE, STRING, Signature, State, TensorSpec
from model_contracts.views import View

PREFIX = "fieldmodel/state/"

_Value = TypeVar("_Value")


def split_state(tensors: Mapping[str, _Value]) -> tuple[dict[str, _Value], dict[str, _Value]]:
    """The caller's own tensors, and the state."""
    own = {name: tensor for name, tensor in tensors.items() if not name.startswith(PREFIX)}
    state = {name: tensor for name, tensor in tensors.items() if name not in own}
    return own, state


def with_state_ends(config: ModelConfig) -> ModelConfig:
    """model.toml's inputs and outputs are those that callers see. Sources need the graph's."""
    outputs = list(config.outputs)
    for state in config.state:
        # With no outputs named, a source gives all of them.
        if state.output and outputs and all(each.name != state.output for each in outputs):
            outputs.append(Output(state.output))
    contexts = {state.input: state for state in config.state if state.context}
    inputs = [_with_context(each, contexts[each.name]) if each.name in contexts else each for each in config.inputs]
    return replace(config, inputs=tuple(inputs), outputs=tuple(outputs))


def _with_context(given: Input, state: State) -> Input:
    return replace(given, shape=_lengthened(given.shape, state, state.context))


def _lengthened(shape: tuple[int, ...] | None, state: State, by: int) -> tuple[int, ...] | None:
    if not shape:
        return shape
    axis = _time_axis(state, len(shape))
    return tuple(size + by if at == axis and size != FREE else size for at, size in enumerate(shape))


def _time_axis(state: State, rank: int) -> int:
    if rank == 1:
        return 0
    if not -rank <= state.axis < rank:
        _refuse(state, f"has axis = {state.axis}, but the input has {rank} axes, counted from 0.")
    return state.axis % rank


def paired(signature: Signature, declared: Sequence[State]) -> Signature:
    """The graph's signature, with the state that model.toml declares added to any that it has."""
    inputs = {spec.name: spec for spec in signature.inputs}
    outputs = {spec.name: spec for spec in signature.outputs}
    found = []
    for state in declared:
        if any(known.input == state.input for known in signature.state):
            continue
        if state.input not in inputs:
            _refuse(state, f"names no input of the model. {suggest(state.input, inputs)}")
        spec = inputs[state.input]
        if spec.dtype == STRING:
            _refuse(state, "is text, but a state must be numbers.")
        if state.context:
            found.append(_as_context(state, spec))
            continue
        if state.output not in outputs:
            _refuse(
                state, f"is paired with {state.output!r}, which is no output. {suggest(str(state.output), outputs)}"
            )
        found.append(_as_pair(state, spec, outputs[state.output]))
    result = replace(signature, state=(*signature.state, *found))
    if found and not as_called(result).inputs:
        raise ContractError("model.toml: [state] names every input, which leaves callers nothing to send.")
    return result


def _as_context(state: State, spec: TensorSpec) -> State:
    if not spec.shape:
        _refuse(state, f"has a context, so the input needs a shape with an axis of time, but it is {spec}.")
    axis = _time_axis(state, len(spec.shape))
    if FREE < spec.shape[axis] <= state.context:
        _refuse(state, f"has a context of {state.context}, which leaves no room in axis {axis} of {spec}.")
    return replace(state, axis=axis, dtype=spec.dtype)


def _as_pair(state: State, spec: TensorSpec, output: TensorSpec) -> State:
    if spec.dtype != output.dtype:
        _refuse(state, f"is {spec}, but the output {output.name!r} is {output}. Pair it with one of the same type.")
    shape = spec.shape if state.shape is None else state.shape
    if shape is None or shape.count(FREE) > 1:
        _refuse(
            state,
            f"is {spec}, which does not say how it starts. Give it a shape, with -1 for the rows of a request, such as "
            f'{state.input} = {{ output = "{output.name}", shape = [2, -1, 128] }}.',
        )
    if not spec.fits(shape):
        _refuse(state, f"has the shape {list(shape)}, but the input is {spec}.")
    return replace(state, shape=shape, dtype=spec.dtype)


def _refuse(state: State, problem: str) -> NoReturn:
    raise ContractError(f"model.toml: state.{state.input} {problem}")


def as_called(signature: Signature, views: Iterable[View] = ()) -> Signature:
    """A graph's signature as callers see it.

    An output that is fed back is hidden, unless one of the `views` makes a result of it, or there is no other.
    """
    if not signature.state:
        return signature
    states = {state.input: state for state in signature.state}
    inputs = []
    for spec in signature.inputs:
        state = states.get(spec.name)
        if state is None:
            inputs.append(spec)
        elif state.context:
            # Raw integers could not be joined to the real numbers that were kept.
            inputs.append(replace(spec, shape=_lengthened(spec.shape, state, -state.context), quantization=None))
    wanted = {result.of or result.name for view in views for result in view.results}
    hidden = {state.output for state in signature.state} - wanted
    outputs = [spec for spec in signature.outputs if spec.name not in hidden]
    return replace(signature, inputs=tuple(inputs), outputs=tuple(outputs or signature.outputs))
