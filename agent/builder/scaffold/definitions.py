"""Searches a folder's source for the call that makes the variables which were saved.

Each likely entry is called in each likely way until one builds. If its variables then have other shapes than the saved
ones, its whole numbers are varied one at a time, and a change is kept if it brings the shapes closer. That finds the
number of classes or the size of a picture where only a data set or a command line ever stated it.
"""

import ast
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from agent.builder.blobs import Arrays
from agent.builder.context import OBJECT_GRAPH, BuildContext, Report, Weights
from agent.builder.faults import listed
from agent.builder.scaffold.arg_scopes import inline_scope, likely_scopes
from agent.builder.scaffold.calls import CallFinder, EntryCall, Place, leaves, serving_values
from agent.builder.scaffold.fitting import Fit, fit, network_shapes
from agent.builder.scaffold.project import Project
from agent.builder.scaffold.source import SourceDefinition, SourceIndex, last_name
from agent.builder.scaffold.template import Template, TemplateTable
from agent.builder.scaffold.trials import TrialFailed
from agent.builder.sources.objects import made_by_keras3
from model_contracts.config import Dialect, Graph, ModelConfig
from model_contracts.tensors import FREE, TensorSpec

_MOST_ENTRIES = 16
_MOST_TEMPLATES = 3
_MOST_CHANGES = 60
_USUAL_SIZES = (28, 32, 48, 64, 96, 128, 150, 160, 224, 227, 256, 299, 416, 512)
_LARGEST_SIZE = 2**16
_DEPTH_NAME = re.compile(r"layers|blocks|depth|levels|stages|repeat", re.IGNORECASE)
_FLOAT_SIZE = re.compile(r"TypeError.*float.*\b(int\d*|integer|__index__)\b|TypeError.*\bint.*float|Python 2")
_SIDE_NAME = re.compile(r"height|width|rows|cols", re.IGNORECASE)


@dataclass
class _Found:
    definition: SourceDefinition
    call: EntryCall
    fit: Fit


class Search:
    def __init__(self, project: Project, source: SourceIndex, file: str, weights: Weights) -> None:
        """`file` is the checkpoint or Keras file that `weights` has the shapes of."""
        self._project = project
        self._source = source
        self._file = file
        self._weights = weights
        self._samples = project.samples.arrays
        self._trials = project.trials
        # The modules that cannot be imported, and why.
        self._broken: dict[str, str] = {}
        # By entry, the first reason why a call failed.
        self._errors: dict[str, str] = {}

    def templates(self, keras_dialect: Dialect | None, trained: list[TensorSpec]) -> Iterator[Template]:
        """The best first. If no call builds, the likeliest is still written down, for its error to be shown."""
        saved = network_shapes(self._weights)
        dialects: tuple[Dialect, ...] = (keras_dialect or "tf1",)
        if OBJECT_GRAPH in self._weights.shapes:
            dialects = ("keras3" if made_by_keras3(self._weights) else "keras2", "tf2", "tf1")
        finder = CallFinder(self._source, self._samples, saved, trained)
        options = ((each, list(finder.calls(each, dialects))) for each in self._source.entries(saved, self._file))
        tried: list[_Found] = []
        rest = []
        for definition, calls in (option for option in options if option[1]):
            if len(tried) == _MOST_ENTRIES or (tried and self._trials.out_of_time):
                break
            found = self._best_call(definition, self._in_scopes(definition, calls))
            tried.append(found)
            if found.fit.restores and not found.fit.unused:
                yield self._template(found)
            else:
                rest.append(found)
        rest.sort(key=_quality, reverse=True)
        yield from map(self._template, rest[:_MOST_TEMPLATES])

    def _in_scopes(self, definition: SourceDefinition, calls: list[EntryCall]) -> list[EntryCall]:
        scopes = likely_scopes(self._source, definition)
        return [
            replace(call, arg_scope=scope.function, arg_scope_arguments=scope.arguments)
            for call in calls
            for scope in (scopes if call.dialect == "tf1" else scopes[-1:])
        ]

    def _best_call(self, definition: SourceDefinition, calls: list[EntryCall]) -> _Found:
        best = None
        for call in calls:
            if definition.module in self._broken or (best and self._trials.out_of_time):
                break
            first = self._try(definition, call)
            if first is None:
                continue
            found = self._tune(first)
            best = found if best is None or found.fit.distance < best.fit.distance else best
            # Other arguments may make a deeper network, but no input makes a helper into the whole.
            if not found.fit.distance or (found.fit.restores and not any(map(call.values.get, ("init", "arguments")))):
                break
        if best is None:
            template = Template.of_inputs(calls[0].specs())
            template.problem = self._errors.get(definition.entry) or self._broken.get(definition.module)
            return _Found(definition, calls[0], Fit(template, missing=1))
        return self._with_free_sides(best)

    def _try(self, definition: SourceDefinition, call: EntryCall, python: str | None = None) -> _Found | None:
        project = self._project
        keywords = call.keywords("arguments"), call.keywords("init")
        graph = Graph(
            call.entry,
            call.dialect,
            *keywords,
            weights=self._file,
            python_version=python,
            arg_scope=call.arg_scope,
            arg_scope_arguments=call.arg_scope_arguments,
        )
        context = functools.partial(
            BuildContext, ModelConfig(project.name, graph), project.root, self._weights, project.work
        )
        step = functools.partial(_fit, call, _returned_names(self._source, definition), self._samples, context)
        try:
            return _Found(definition, call, self._trials.run(step, Fit))
        except TrialFailed as failure:
            # Nothing may show that the source is Python 2, but for a size that `/` has made a float.
            if not python and _FLOAT_SIZE.search(str(failure)):
                return self._try(definition, call, "2")
            self._errors.setdefault(definition.entry, str(failure))
            if failure.stage == "import":
                self._broken[definition.module] = str(failure)
            return None

    def _tune(self, start: _Found) -> _Found:
        best = start
        tried = [start.call.values]
        improved = bool(best.fit.used)
        while improved and best.fit.distance and len(tried) < _MOST_CHANGES and not self._trials.out_of_time:
            improved = False
            for found in self._changes(best, tried):
                if found.fit.distance < best.fit.distance and found.fit.used >= best.fit.used:
                    best = found
                    improved = True
                    break
        # What the source states is overruled only by a change that makes everything fit.
        return best if best.fit.restores or start.call.invented else start

    def _changes(self, current: _Found, tried: list[dict[str, Any]]) -> Iterator[_Found]:
        def attempt(places: tuple[Place, ...], value: Any) -> _Found | None:
            call = current.call.changed(places, value)
            if call.values in tried or len(tried) >= _MOST_CHANGES or self._trials.out_of_time:
                return None
            tried.append(call.values)
            return self._try(current.definition, replace(call, invented=call.invented - set(places)))

        def exact(value: int) -> list[int]:
            return list(dict.fromkeys(theirs for ours, theirs in current.fit.misfits if ours == value))

        knobs = _knobs(current.call)
        changes = [(places, new) for places, value in knobs for new in _proportional(value, current.fit.misfits)]
        changes += [
            ((place,), new) for places, value in knobs if places[1:] for place in places for new in exact(value)
        ]
        changes.sort(key=lambda change: change[1] not in (theirs for _, theirs in current.fit.misfits))
        if current.fit.missing or current.fit.unused:
            for places, value in knobs:
                if _DEPTH_NAME.search(str(places[0][-1])):
                    changes += [(places, value + (1 if current.fit.unused else -1))]
            switches = [(place, value) for place, value in leaves(current.call.values) if isinstance(value, bool)]
            changes += [((place,), not value) for place, value in switches if not serving_values(str(place[-1]))]
        yield from filter(None, (attempt(places, value) for places, value in changes))
        for places, value in knobs if current.fit.misfits else ():
            yield from self._solve(current, places, value, attempt)

    def _solve(self, current: _Found, places: tuple[Place, ...], value: int, attempt: Any) -> Iterator[_Found]:
        """Narrows in on a size that a misfit grows with unevenly, as a flattened picture does with its side."""
        ours, wanted = max(current.fit.misfits, key=lambda pair: pair[1])
        known = {*_USUAL_SIZES, *self._source.numbers()}
        low, high = (value, _LARGEST_SIZE) if ours < wanted else (0, value)
        while high - low > 1:
            # No more than twice as large, since Keras makes room for the weights.
            middle = min((low + high) // 2, 2 * low or high // 2)
            near = [size for size in known if low < size < high and size <= 2 * middle]
            size = min(near, key=lambda size: abs(size - middle), default=middle)
            found = attempt(places, size)
            if found is None:
                # Too small a picture does not last through the network's pooling.
                if size > value:
                    return
                low = size
                continue
            sizes = [one for one, other in found.fit.misfits if other == wanted]
            if not sizes:
                # A range of sizes flattens to the same width, so this one is still a guess.
                yield replace(found, call=replace(found.call, invented=found.call.invented | set(places)))
            if not sizes or (ours in sizes and abs(size - value) * 3 > value):
                return
            low, high = (size, high) if sizes[0] < wanted else (low, size)

    def _with_free_sides(self, found: _Found) -> _Found:
        """A network of convolutions alone takes pictures of any size, whatever the size of the samples."""
        call = found.call
        sides = tuple(
            ("shapes", i, axis) for i, s in enumerate(call.values["shapes"]) if len(s) == 4 for axis in (1, 2)
        )
        if not sides or call.shapes_as_trained or not found.fit.restores:
            return found
        # The first kernel has confirmed the channels.
        invented = frozenset(place for place in call.invented if place[:2] not in {side[:2] for side in sides})
        free = self._try(found.definition, replace(call.changed(sides, FREE), invented=invented))
        shapes = [end.spec.shape or () for end in free.fit.template.outputs] if free else []
        is_dense = any(len(shape) > 2 and shape[1] == FREE for shape in shapes)
        if not free or free.fit.distance != found.fit.distance:
            return found
        if is_dense:
            return free
        # After global pooling any size fits. One that we made up would have every picture resized to it.
        is_made_up = set(sides) <= call.invented and not self._source.numbers() & set(call.values["shapes"][0][1:3])
        other = self._try(found.definition, call.changed(sides, _USUAL_SIZES[-1])) if is_made_up else None
        is_any = other and other.fit.distance == found.fit.distance
        return replace(free, call=replace(free.call, invented=call.invented)) if is_any else found

    def _template(self, found: _Found) -> Template:
        call = found.call
        template = found.fit.template
        # The entry's keys are written above those that fitting found.
        fitted = template.graph
        template.graph = TemplateTable()
        template.graph.set("entry", call.entry, _entry_doubt(found))
        template.graph.set("dialect", None if call.dialect == "tf1" else call.dialect)
        for key in ("init", "arguments"):
            keywords = call.keywords(key)
            guessed = {
                ".".join(p for p in place[1:] if isinstance(p, str)) for place in call.invented if place[0] == key
            }
            template.graph.set(key, keywords, _values_doubt(keywords, sorted(guessed)))
        template.graph.set("arg_scope", call.arg_scope, "did training call the entry inside this scope?")
        template.graph.set("arg_scope_arguments", call.arg_scope_arguments)
        inline = inline_scope(self._source, found.definition)
        if inline:
            template.problem = f"{inline} calls the entry inside an arg_scope, without which its answers may be wrong."
            # `check` refuses this value until it is replaced.
            template.graph.set("arg_scope", "MODULE:FUNCTION", "write a function that returns that scope, and name it")
        template.graph.values |= fitted.values
        template.graph.to_confirm |= fitted.to_confirm
        for index in sorted({int(place[1]) for place in call.invented if place[0] == "shapes"}):
            template.inputs[index].to_confirm["shape"] = "a guess that the weights allow; write the sizes in training"
        return template


def _quality(found: _Found) -> tuple[bool, bool, int]:
    is_critic = re.search("discrim|critic", found.definition.path, re.IGNORECASE)
    return found.fit.restores, not is_critic, found.fit.used - found.fit.missing - bool(found.fit.misfits)


def _knobs(call: EntryCall) -> list[tuple[tuple[Place, ...], int]]:
    """The whole numbers of a call, the invented ones first. A picture's equal sides are varied as one."""
    numbers = {place: value for place, value in leaves(call.values) if type(value) is int and value > 0}
    knobs: list[tuple[tuple[Place, ...], int]] = []
    for place, value in numbers.items():
        if knobs and knobs[-1][1] == value and _are_sides(knobs[-1][0][-1], place):
            knobs[-1] = ((*knobs[-1][0], place), value)
        elif not re.search("batch|epoch", str(place[-1])):
            knobs.append(((place,), value))
    return sorted(knobs, key=lambda knob: knob[0][0] not in call.invented)


def _are_sides(one: Place, other: Place) -> bool:
    if isinstance(other[-1], int):
        return one[:-1] == other[:-1] and bool(re.search("shape|size|dim", str(other)))
    return all(_SIDE_NAME.search(str(place[-1])) for place in (one, other))


def _proportional(value: int, misfits: list[tuple[int, int]]) -> list[int]:
    """What `value` should be, if a misfit is a multiple of it, or it with a little added."""
    found = [theirs * value // ours for ours, theirs in misfits if not ours % value and not theirs * value % ours]
    found += [theirs - (ours - value) for ours, theirs in misfits if 0 < ours - value <= 2 < theirs]
    return list(dict.fromkeys(found))[:3]


def _fit(
    call: EntryCall, returned: list[str], samples: Arrays, context: Callable[[Report], BuildContext], report: Report
) -> Fit:
    return fit(call, returned, samples, context(report))


def _returned_names(source: SourceIndex, definition: SourceDefinition) -> list[str]:
    """For `return boxes, scores`, those two. A name that says nothing is left empty."""
    function = definition.function
    if definition.owner and "." not in definition.path:
        methods = source.methods(definition.owner)
        function = methods.get("call") or methods.get("__call__")
    returns = [node for node in ast.walk(function) if isinstance(node, ast.Return) and node.value] if function else []
    value = max(returns, key=lambda node: node.lineno).value if returns else None
    names = map(last_name, value.elts if isinstance(value, ast.Tuple | ast.List) else [value] if value else [])
    return [name if name not in ("x", "h", "net") else "" for name in names]


def _entry_doubt(found: _Found) -> str | None:
    total = found.fit.used + found.fit.unused
    if not found.fit.restores:
        return "a guess: no call that was tried made just the variables that were saved"
    if found.fit.unused:
        return f"it uses only {found.fit.used} of the {total} saved tensors; is it the whole network?"
    return None


def _values_doubt(keywords: dict[str, Any], guessed: list[str]) -> str | None:
    if guessed:
        return f"the folder does not give {listed(guessed)}; write what training used"
    return "are these the values that training used?" if any(not serving_values(name) for name in keywords) else None
