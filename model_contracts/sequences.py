"""Runs a stateful signature step by step. The builder and the worker do it by the same rules; see `state`.

A *sequence* is a set of arrays by name, each with a first axis of steps. The samples of a stateful signature, and its
cases other than stress cases, are sequences that start from the initial state and hold only what callers see.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from model_contracts.errors import ContractError
from model_contracts.state import PREFIX, as_called
from model_contracts.tensors import FREE, Signature, State

if TYPE_CHECKING:
    from model_contracts.tensors import Array

Arrays = dict[str, "Array"]
# One call of the graph.
RunGraph = Callable[[Arrays], Arrays]

_SMALL_STATE = 1 << 14


def with_state(signature: Signature, inputs: Mapping[str, Array], kept: Mapping[str, Array]) -> Arrays:
    """The graph's inputs for one step. Raises ContractError if the caller's do not go with the state that was kept."""
    rows = next((len(inputs[spec.name]) for spec in signature.inputs if np.ndim(inputs.get(spec.name, 0)) > 1), 1)
    fed = dict(inputs)
    for state in signature.state:
        shape = _starting_shape(state, inputs, rows)
        value = kept.get(PREFIX + state.input)
        if value is None:
            value = np.full(shape, state.initial, state.dtype)
        elif not _goes_with(state, value.shape, shape):
            raise ContractError(
                f"This input needs the state {state.input!r} to be {list(shape)}, but the stream's earlier calls made "
                f"it {list(value.shape)}. Send as many rows in each call, or reset the stream."
            )
        fed[state.input] = np.concatenate([value, inputs[state.input]], state.axis) if state.context else value
    return {spec.name: fed[spec.name] for spec in signature.inputs}


def _starting_shape(state: State, inputs: Mapping[str, Array], rows: int) -> tuple[int, ...]:
    if state.context:
        sizes = enumerate(inputs[state.input].shape)
        return tuple(state.context if axis == state.axis else size for axis, size in sizes)
    return tuple(rows if size == FREE else size for size in state.shape or ())


def _goes_with(state: State, kept: tuple[int, ...], starting: tuple[int, ...]) -> bool:
    if state.context:
        return kept == starting
    # Only its rows are held to, since a cache may grow along another axis.
    rows = [axis for axis, size in enumerate(state.shape or ()) if size == FREE]
    return all(kept[axis : axis + 1] == starting[axis : axis + 1] for axis in rows)


def next_state(signature: Signature, fed: Mapping[str, Array], outputs: Mapping[str, Array]) -> Arrays:
    """What to keep after the graph gave `outputs` for `fed`. Raises ContractError if it could not be fed back."""
    kept = {}
    for state in signature.state:
        if state.output is None:
            kept[PREFIX + state.input] = fed[state.input].take(range(-state.context, 0), state.axis)
            continue
        value = outputs[state.output]
        spec = next(spec for spec in signature.inputs if spec.name == state.input)
        if not spec.fits(value.shape):
            raise ContractError(
                f"The state {state.input!r} is {spec}, but for this input its next value, {state.output!r}, is "
                f"{list(value.shape)}. Check the number of rows."
            )
        kept[PREFIX + state.input] = value
    return kept


def length_of(sequence: Mapping[str, Array]) -> int:
    return len(next(iter(sequence.values())))


def step_of(sequence: Mapping[str, Array], step: int) -> Arrays:
    return {name: array[step, ...] for name, array in sequence.items()}


def steps(run: RunGraph, signature: Signature, sequence: Mapping[str, Array]) -> Iterator[tuple[Arrays, Arrays]]:
    """The graph's inputs and outputs at each step."""
    kept: Arrays = {}
    for step in range(length_of(sequence)):
        fed = with_state(signature, step_of(sequence, step), kept)
        outputs = run(fed)
        kept = next_state(signature, fed, outputs)
        yield fed, outputs


def run_case(run: RunGraph, signature: Signature, inputs: Mapping[str, Array]) -> Arrays:
    """The answers to a case, which for a stateful signature is a sequence."""
    if not signature.state:
        return run(dict(inputs))
    shown = {spec.name for spec in as_called(signature).outputs}
    answers: dict[str, list[Array]] = {spec.name: [] for spec in signature.outputs}
    for _, outputs in steps(run, signature, inputs):
        for name, arrays in answers.items():
            # A large state at every step would fill the memory, and processors round a quantised one differently.
            if name in shown or (outputs[name].dtype.kind == "f" and outputs[name].nbytes <= _SMALL_STATE):
                arrays.append(outputs[name])
    return {name: np.stack(arrays) for name, arrays in answers.items() if _can_stack(arrays, length_of(inputs))}


def _can_stack(arrays: list[Array], count: int) -> bool:
    return len(arrays) == count and len({array.shape for array in arrays}) == 1
