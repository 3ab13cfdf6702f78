"""Builds loops and branches whose values may be lists.

LiteRT copies a loop's variables at every turn. A recurrent layer that carried all its outputs round would take time in
the square of the sequence's length. So such a loop becomes two: the inner one collects the outputs of a few steps, and
the outer one copies those into the list.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import cond_v2, while_v2

from agent.builder.operators.lowering import lists
from agent.builder.operators.lowering.building import after_assertions
from agent.builder.operators.lowering.lists import Blank, Deferred, ListRows, NotOnlyAppended
from agent.builder.operators.lowering.spectra import Parts
from agent.builder.operators.site import Tensor, Unsupported

# A tensor or a list.
Value = Any
_Test = Callable[..., Tensor]
_Body = Callable[..., Sequence[Value]]

_STEPS_AT_ONCE = 32


class _Widened(Exception):
    """The body gave something that the loop's variables, as they were taken to be, cannot hold."""


def repeat(test: _Test, body: _Body, first: Sequence[Value]) -> list[Value]:
    """A loop. It may trace the test and the body several times."""
    start = [tf.constant(each) if isinstance(each, int) else each for each in first]
    # A loop that only counts is a `map_fn` over the batch, whose turns are few and whose body may be huge.
    is_recurrent = any(tf.is_tensor(each) and each.dtype.is_floating and each.shape.rank != 0 for each in start)
    appended = {place for place, each in enumerate(start) if is_recurrent and _may_be_long(each)}
    while appended:
        try:
            return _in_chunks(test, body, start, sorted(appended))
        except NotOnlyAppended as error:
            if error.loop is not start:
                raise
            appended.remove(error.place)
    return _loop(test, body, start)


def _may_be_long(value: Value) -> bool:
    if not isinstance(value, Blank | ListRows) or value.grows:
        return False
    length = tf.get_static_value(value.length)
    return length is None or length > 2 * _STEPS_AT_ONCE


def _in_chunks(test: _Test, body: _Body, start: list[Value], appended: list[int]) -> list[Value]:
    # For each list, the place of the variable that counts its index.
    counters = {}

    def deferring(values: Sequence[Value]) -> list[Value]:
        return [Deferred(start, place) if place in appended else each for place, each in enumerate(values)]

    def step(count: Tensor, *values: Value) -> list[Value]:
        results = list(body(*deferring(values)))
        for place in appended:
            result = results[place]
            is_same_list = isinstance(result, Deferred) and result.loop is start and result.place == place
            if not is_same_list or result.write is None:
                raise NotOnlyAppended(start, place)
            index, element = result.write
            counting = [number for number, each in enumerate(values) if each is index]
            if not counting or not _is_one_more(results[counting[0]], index):
                raise NotOnlyAppended(start, place)
            counters[place] = counting[0]
            results[place] = lists.written(values[place], count, element)
        return [count + 1, *results]

    def chunk(*values: Value) -> list[Value]:
        blank = Blank(tf.constant(_STEPS_AT_ONCE), tf.TensorShape(None))
        count, *ends = _loop(
            lambda count, *inner: (count < _STEPS_AT_ONCE) & test(*deferring(inner)),
            step,
            [tf.constant(0), *(blank if place in appended else each for place, each in enumerate(values))],
        )
        for place in appended:
            ends[place] = lists.written_from(values[place], values[counters[place]], ends[place].rows[:count])
        return ends

    return _loop(lambda *values: test(*deferring(values)), chunk, start)


def _is_one_more(result: Tensor, index: Tensor) -> bool:
    if result.op.type not in ("Add", "AddV2"):
        return False
    first, second = result.op.inputs
    return first is index and bool(tf.get_static_value(second) == 1)


def _loop(test: _Test, body: _Body, first: Sequence[Value]) -> list[Value]:
    """Its variables are taken to keep their first shapes, and the body is traced again until that holds."""
    start = list(first)
    shapes = [_shapes(each) for each in start]
    results: list[Value] = []

    def traced_test(*tensors: Tensor) -> Tensor:
        return after_assertions([test(*_unflattened(tensors, start))])[0]

    def traced_body(*tensors: Tensor) -> list[Tensor]:
        results[:] = body(*_unflattened(tensors, start))
        if not all(map(_holds, start, shapes, results)):
            raise _Widened
        return after_assertions(_flattened(results))

    while True:
        invariants = [shape for each in shapes for shape in each]
        try:
            ends = while_v2.while_loop(traced_test, traced_body, _flattened(start), invariants, back_prop=False)
        except _Widened:
            for place, result in enumerate(results):
                start[place], shapes[place] = _widened(start[place], shapes[place], result)
        else:
            return _unflattened(tf.nest.flatten(ends), start)


def choose(predicate: Tensor, if_false: Callable[[], list[Value]], if_true: Callable[[], list[Value]]) -> list[Value]:
    sides: list[list[Value]] = []

    def traced(side: Callable[[], list[Value]]) -> list[Tensor]:
        sides.append(side())
        if any(isinstance(each, Blank) for each in sides[-1]):
            raise Unsupported("cannot pass an unwritten list through a branch")
        # The first is there for a branch that gives nothing, and only asserts.
        return after_assertions([tf.constant(0), *_flattened(sides[-1])])

    ends = tf.nest.flatten(cond_v2.cond_v2(predicate, lambda: traced(if_true), lambda: traced(if_false)))
    return _unflattened(ends[1:], list(map(_either, *sides)))


def _either(one: Value, other: Value) -> Value:
    if not isinstance(one, ListRows):
        return one
    return replace(one, element_shape=one.element_shape.most_specific_compatible_shape(other.element_shape))


def _holds(start: Value, shapes: list[Any], result: Value) -> bool:
    if isinstance(start, Blank):
        return isinstance(result, Blank)
    if isinstance(result, Blank):
        raise Unsupported("cannot start a list afresh in each turn of a loop")
    if isinstance(start, ListRows) and not result.element_shape.is_subtype_of(start.element_shape):
        return False
    return all(new.is_subtype_of(old) for old, new in zip(shapes, _shapes(result), strict=True))


def _widened(start: Value, shapes: list[Any], result: Value) -> tuple[Value, list[Any]]:
    if isinstance(start, Blank) and isinstance(result, ListRows):
        start = start.like(result.element_shape, result.rows.dtype)
        shapes = _shapes(start)
    wider = [old.most_specific_compatible_shape(new) for old, new in zip(shapes, _shapes(result), strict=True)]
    return _either(start, result), wider


def _shapes(value: Value) -> list[Any]:
    return [each.shape for each in _flattened([value])]


def _flattened(values: Sequence[Value]) -> list[Tensor]:
    tensors = []
    for each in values:
        if isinstance(each, Deferred):
            raise NotOnlyAppended(each.loop, each.place)
        if isinstance(each, Parts):
            raise Unsupported("cannot pass complex numbers through a loop or a branch")
        if isinstance(each, ListRows):
            tensors += [each.rows, each.is_shaped]
        elif not isinstance(each, Blank):
            tensors.append(each)
    return tensors


def _unflattened(tensors: Sequence[Tensor], like: Sequence[Value]) -> list[Value]:
    remaining = iter(tensors)
    values: list[Value] = []
    for each in like:
        if isinstance(each, ListRows):
            values.append(replace(each, rows=next(remaining), is_shaped=next(remaining)))
        else:
            values.append(each if isinstance(each, Blank) else next(remaining))
    return values
