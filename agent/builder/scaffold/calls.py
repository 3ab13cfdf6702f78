"""The ways in which a definition might be called: its arguments, and the types and shapes of its inputs."""

import ast
import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from agent.builder.blobs import Arrays
from agent.builder.scaffold.source import UNKNOWN, Placeholder, SourceDefinition, SourceIndex, Unknown, last_name
from agent.builder.scaffold.template import spec_of
from model_contracts.config import Dialect
from model_contracts.tensors import FREE, TensorSpec

# The keys that lead to a value inside `EntryCall.values`.
Place = tuple[str | int, ...]
Shapes = dict[str, tuple[int, ...]]
# For each call of a function in the folder, the module and expression of each argument, by parameter.
_Sites = list[dict[str, tuple[str, ast.expr]]]

_SETTINGS_NAME = re.compile(r"_?(\w*config|cfg|conf|args|opts?|options|h?params?|hps?|flags|settings)", re.IGNORECASE)
_SIZE_NAME = re.compile(
    r"^(n|num|nb)(_|$|[a-z]?$)|num|class|size|shape|dim|width|height|depth|channel|unit|hidden|layers|filter|rows|cols"
    r"|format|type|scope|name|rate|path|dir|reuse|weights$|mode|^(seq|max)\w*len",
    re.IGNORECASE,
)
_TENSOR_NAME = re.compile(r"^x\d?_?$|^x_|im(age|g)|input|feature|data|tensor|left|right|mask|frames|^z$", re.I)
_LABEL_NAME = re.compile(r"^(y_?|labels?|targets?|y_true|gt)$", re.IGNORECASE)
_SESSIONS = ("self", "cls", "sess", "session")
# Sizes to start from where nothing gives one. Each is different, so that a variable's shape shows which it came from.
_STAND_INS = (12, 14, 18, 20, 22, 26, 30, 34, 36, 38)
_PICTURE_SIDES = (64, 224)
_MOST_CALLS = 14


@dataclass(frozen=True)
class EntryCall:
    entry: str
    dialect: Dialect
    # "init" and "arguments" as in model.toml, and "shapes", a list for each input.
    values: dict[str, Any]
    # The inputs that are passed. Their shapes are in `values`.
    inputs: tuple[TensorSpec, ...] = ()
    # Values that nothing in the folder gave.
    invented: frozenset[Place] = frozenset()
    # The parameters' own defaults, which model.toml need not repeat.
    defaults: dict[Place, Any] = field(default_factory=dict)
    # Whether the inputs' shapes are the training script's.
    shapes_as_trained: bool = False
    # As in model.toml.
    arg_scope: str | None = None
    arg_scope_arguments: dict[str, Any] = field(default_factory=dict)

    def specs(self) -> list[TensorSpec]:
        pairs = zip(self.inputs, self.values["shapes"], strict=True)
        return [TensorSpec(spec.name, spec.dtype, tuple(shape)) for spec, shape in pairs]

    def keywords(self, key: str) -> dict[str, Any]:
        given = self.values[key].items()
        return {name: value for name, value in given if self.defaults.get((key, name), Unknown) != value}

    def changed(self, places: tuple[Place, ...], value: Any) -> "EntryCall":
        values = self.values
        for place in places:
            values = _with(values, place, value)
        return replace(self, values=values)


def _with(tree: Any, place: Place, value: Any) -> Any:
    if not place:
        return value
    copy = tree.copy()
    copy[place[0]] = _with(tree[place[0]], place[1:], value)
    return copy


def leaves(tree: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(tree, dict | list):
        for key, each in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(each, (*place, key))
    else:
        yield place, tree


def serving_values(name: str) -> list[Any]:
    """What a setting with this name may have to be once training is over."""
    name = name.lower()
    if re.fullmatch(r"_?(b_?|is_?|in_?|for_?|phase_)?(train(ing)?|phase)(_?(phase|mode|flag))?(_pl|_ph)?", name):
        return [False]
    if re.fullmatch(r"(is_?)?(test(ing)?|infer(ence)?|eval|forward_only)", name):
        return [True]
    if re.search(r"keep_?(p|r)|^(drop\w*_)?keep$", name):
        return [1.0]
    # `dropout` is the share that is dropped in some code, and the share that is kept in other.
    is_share = "drop" in name and not re.search("^(use|with|is|do|apply)_?|lr|remainder|every|epoch", name)
    return [0.0, 1.0] if is_share else []


class CallFinder:
    def __init__(self, source: SourceIndex, samples: Arrays, saved: Shapes, trained: list[TensorSpec]) -> None:
        """`saved` has the shapes of the weights, and `trained` the inputs of the training graph, if there is one."""
        self._source = source
        self._samples = samples
        self._saved = saved
        self._trained = trained

    def calls(self, definition: SourceDefinition, dialects: tuple[Dialect, ...]) -> Iterator[EntryCall]:
        """The likeliest first. `dialects` are those that the weights could be from."""
        forms = (call for dialect in dialects for call in self._in_dialect(definition, dialect))
        seen: list[EntryCall] = []
        for call in forms:
            if call not in seen and len(seen) < _MOST_CALLS:
                seen.append(call)
                yield call

    def _in_dialect(self, definition: SourceDefinition, dialect: Dialect) -> Iterator[EntryCall]:
        is_keras = dialect.startswith("keras")
        methods = self._source.methods(definition.owner) if definition.owner else {}
        is_class = bool(definition.owner) and "." not in definition.path
        sites = own_sites = self._sites(definition.name, definition.function)
        # A Keras subclass is called through its class.
        if is_keras and definition.name in ("call", "__call__") and _required(definition.function):
            return
        if is_class and dialect != "tf1":
            forward = methods.get("call") or methods.get("__call__")
            tensors = _required(forward)[:1]
            if not (forward or is_keras):
                return
        else:
            tensors = [] if is_keras else self._tensors(definition, definition.function, sites)
        if dialect == "tf1" and definition.owner and not is_class and not tensors and "__init__" in methods:
            # As in `Net(images).build()`.
            sites = self._sites(definition.owner.name, methods["__init__"])
            tensors = self._tensors(definition, methods["__init__"], sites)
        if dialect == "tf2" and not tensors:
            return
        entries = self._keras_entries(definition) if is_keras and not tensors else [definition.entry]
        settings = list(self._settings(definition, is_class, tensors, own_sites, dialect))
        inputs = list(self._inputs(tensors, sites))
        pairs = itertools.product(range(len(settings)), range(len(inputs)))
        for entry, (first, second) in itertools.product(entries, sorted(pairs, key=sum)):
            given, fed = settings[first], inputs[second]
            values = given.values | fed.values
            invented = given.invented | fed.invented
            yield EntryCall(entry, dialect, values, fed.inputs, invented, given.defaults, fed.shapes_as_trained)

    def _keras_entries(self, definition: SourceDefinition) -> list[str]:
        """A script or a constructor does not return its model, but keeps it under some name."""
        if definition.function and definition.function.name != "__init__":
            return [definition.entry]
        names = []
        for node in (node for each in self._source.reach(definition) for node in each.nodes):
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
                target = node.targets[0]
                is_kept = isinstance(target, ast.Attribute) if definition.owner else node in definition.body
                if is_kept and re.search("model|net|sequential|build", ast.unparse(node).lower().partition("(")[0]):
                    names.append(last_name(target))
        return [f"{definition.entry}.{name}".replace(":.", ":") for name in dict.fromkeys(names) if name]

    def _sites(self, name: str, function: ast.FunctionDef | None) -> _Sites:
        names = [each for each in parameters(function) if each not in ("self", "cls")]
        sites = []
        for module, call in self._source.calls_of(name):
            given = dict(zip(names, call.args, strict=False)) | {each.arg: each.value for each in call.keywords}
            if len(call.args) <= len(names):
                sites.append({key: (module, value) for key, value in given.items() if key in names})
        return sites

    def _passed(self, name: str, sites: _Sites) -> Iterator[Any]:
        for site in sites:
            if name in site:
                with contextlib.suppress(Unknown):
                    yield self._source.value(site[name][1], site[name][0])

    def _tensors(self, definition: SourceDefinition, function: ast.FunctionDef | None, sites: _Sites) -> list[str]:
        """The parameters that take data."""
        calls = {call for each in self._source.reach(definition) for call in each.calls}
        names: list[str] = []
        for name in _required(function):
            passed = next(self._passed(name, sites), None)
            if serving_values(name) or _LABEL_NAME.fullmatch(name) or _SETTINGS_NAME.fullmatch(name):
                is_tensor = False
            elif isinstance(passed, Placeholder):
                is_tensor = passed.shape != ()
            elif name in self._samples or name in (spec.name for spec in self._trained):
                # The samples also hold outputs, such as `classes`.
                is_tensor = not (names and _SIZE_NAME.search(name))
            elif _SIZE_NAME.search(name) or (names and passed is not None):
                is_tensor = False
            else:
                is_tensor = bool(_TENSOR_NAME.search(name)) or not (
                    names or "placeholder" in calls or function is not definition.function
                )
            names += [name] if is_tensor else []
        return names

    def _settings(
        self,
        definition: SourceDefinition,
        is_class: bool,
        tensors: list[str],
        sites: _Sites,
        dialect: Dialect,
    ) -> Iterator[EntryCall]:
        """The first choice for every parameter, and then each other choice for one."""
        functions = {"init" if is_class else "arguments": (definition.function, sites)}
        if definition.owner and not is_class and not _is_static(definition.function):
            constructor = self._source.methods(definition.owner).get("__init__")
            functions["init"] = (constructor, self._sites(definition.owner.name, constructor))
        elif is_class and dialect == "tf2" and definition.owner:
            methods = self._source.methods(definition.owner)
            functions["arguments"] = (methods.get("call") or methods.get("__call__"), [])
        guesser = _Guesser(self._source, definition)
        choices: dict[Place, list[Any]] = {}
        defaults: dict[Place, Any] = {}
        for key, (function, own_sites) in functions.items():
            for name, default in parameters(function).items():
                if name in _SESSIONS or (name in tensors and (key == "arguments" or dialect == "tf1")):
                    continue
                place = (key, name)
                with contextlib.suppress(Unknown):
                    defaults |= {place: self._source.value(default, definition.module)} if default else {}
                passed = [each for each in self._passed(name, own_sites) if is_plain(each)]
                objects = [self._source.object_of(*site[name]) for site in own_sites if name in site]
                if default is None or (_SETTINGS_NAME.fullmatch(name) and any(objects)):
                    choices[place] = guesser.required(place, passed, list(filter(None, objects)), self._saved)
                else:
                    choices[place] = _optional(name, defaults.get(place), passed, dialect)
        first = {place: values[0] for place, values in choices.items() if values}
        others = [{place: value} for place, values in choices.items() for value in values[1:]]
        for change in ({}, *others):
            chosen = (first | change).items()
            values = {key: {at[1]: value for at, value in chosen if at[0] == key} for key in ("init", "arguments")}
            plain = (place for place, value in leaves(values) if ":" not in str(value))
            invented = frozenset(place for place in plain if guesser.invented & {place, place[:-1]})
            yield EntryCall("", dialect, values, invented=invented, defaults=defaults)

    def _inputs(self, names: list[str], sites: _Sites) -> Iterator[EntryCall]:
        def call(given: list[Any], as_trained: bool = False, guessed: bool = False) -> EntryCall:
            shapes = [[size or _PICTURE_SIDES[0] for size in each.shape] for each in given]
            sizes = leaves([list(each.shape) for each in given], ("shapes",))
            invented = frozenset(place for place, size in sizes if size == UNKNOWN or (guessed and size != FREE))
            specs = tuple(TensorSpec(name, each.dtype) for name, each in zip(names, given, strict=True))
            return EntryCall("", "tf1", {"shapes": shapes}, specs, invented, shapes_as_trained=as_trained)

        if not names:
            yield call([])
            return
        passed = [next((p for p in self._passed(name, sites) if isinstance(p, Placeholder)), None) for name in names]
        is_sure = all(each and each.shape and UNKNOWN not in each.shape for each in passed)
        sampled = (
            [self._samples[n] for n in names] if set(names) <= set(self._samples) else list(self._samples.values())
        )
        recorded = list(map(spec_of, sampled[: len(names)]))

        def fits_samples(given: list[Any]) -> bool:
            return all(TensorSpec("", shape=each.shape).fits(a.shape) for each, a in zip(given, sampled, strict=False))

        is_as_trained = len(self._trained) == len(names) and all(each.shape for each in self._trained)
        if is_as_trained and fits_samples(self._trained):
            yield call(self._trained, as_trained=True)
        if is_sure and fits_samples(passed):
            yield call(passed, as_trained=True)
        if len(recorded) == len(names):
            yield call(recorded)
        if all(each and each.shape for each in passed):
            yield call(passed, as_trained=is_sure)
        stated = [each for each in self._source.placeholders() if each.shape and len(each.shape) > 1]
        if len(stated) >= len(names):
            yield call(stated[: len(names)], guessed=True)
        for each in self._from_weights():
            yield call([each] * len(names), guessed=True)

    def _from_weights(self) -> Iterator[Placeholder]:
        """A first layer takes a width that no other layer gives."""
        kernels = [shape for shape in self._saved.values() if len(shape) > 1]
        given = {shape[-1] for shape in kernels}
        widths = sorted({shape[-2] for shape in kernels}, key=lambda width: (width in given and width > 4, width))
        tables = [shape for name, shape in self._saved.items() if re.search("embed|vector", name, re.I)]
        if tables:
            yield Placeholder("int32", (FREE, _STAND_INS[-1]))
        for rank in (4, 5, 3):
            channels = [width for width in widths if any(len(k) == rank and k[-2] == width for k in kernels)]
            named = _named_picture(self._source)
            channels.sort(key=lambda width: width not in (1, 3))
            all_sides = [*named, *((side,) * 2 for side in _PICTURE_SIDES)]
            for sides, width in itertools.product(all_sides, [] if tables else channels[:2]):
                yield Placeholder("float32", (FREE, *(sides[0], *sides)[5 - rank :], width))
        flat = [[width] for width in widths[:2]] + [[size] for size in (784, 3072)]
        steps = [[_STAND_INS[-1], width] for width in (widths[0] if widths else 1,)]
        is_recurrent = any(re.search("rnn|lstm|gru", name, re.IGNORECASE) for name in self._saved)
        for sizes in steps + flat if is_recurrent else flat + steps:
            yield Placeholder("float32", (FREE, *sizes))


def _named_picture(source: SourceIndex) -> list[tuple[int, int]]:
    """The height and width that the folder's constants give."""
    found = []
    for prefix in ("image_", "img_", "input_", "im_", ""):
        for names in (("height", "width"), ("h", "w"), ("rows", "cols"), ("size", "size"), ("shape",), ("size",)):
            with contextlib.suppress(Unknown, TypeError):
                values = [source.named(prefix + name) for name in names if prefix or len(name) > 4]
                sides = values if len(values) != 1 else values[0][:2]
                if len(sides) == 2 and all(type(side) is int and side > 4 for side in sides):
                    found.append((sides[0], sides[1]))
    return found[:1]


class _Guesser:
    """Values for the parameters that have no default."""

    def __init__(self, source: SourceIndex, definition: SourceDefinition) -> None:
        self._source = source
        self._definition = definition
        self._stand_ins = itertools.cycle(_STAND_INS)
        self.invented: set[Place] = set()

    def required(self, place: Place, passed: list[Any], objects: list[str], saved: Shapes) -> list[Any]:
        name = str(place[-1])
        if _LABEL_NAME.fullmatch(name):
            # Only the loss reads them, and that is cut off.
            widths = sorted({shape[-1] for shape in saved.values() if shape})[:2]
            return [[0], [[0.0]], *([[0.0] * width] for width in widths if width <= 100)]
        if name == "mode":
            return ["infer", "test", "eval"]
        if name == "reuse":
            return [False]
        if serving_values(name):
            return serving_values(name)
        if _SETTINGS_NAME.fullmatch(name):
            keys = self._keys(name)
            table = {key: self._by_name((*place, key))[0] for key in keys}
            kept = {key: 1.0 for key in keys if serving_values(key)[1:]}
            return [table, *([table | kept] if kept else []), *objects[:1]]
        stated = list(_distinct([*passed[:2], *objects[:1]]))
        if stated:
            return stated
        by_name = self._by_name(place)
        shared = self._source.global_of(name, self._definition.module)
        return [shared, *by_name] if shared and place in self.invented else by_name

    def _keys(self, parameter: str) -> list[str]:
        """The entries that the code reads from a collection of settings."""
        definition = self._definition
        constructors = [each for each in self._source.definitions if each.owner and each.owner is definition.owner][:1]
        nodes = [node for each in [definition, *constructors] for one in self._source.reach(each) for node in one.nodes]
        called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
        holders = {parameter}
        for node in nodes:
            if isinstance(node, ast.Assign) and last_name(node.value) == parameter:
                holders.add(last_name(node.targets[0]))
        read = (node for node in nodes if isinstance(node, ast.Attribute | ast.Subscript) and id(node) not in called)
        return sorted({last_name(node) for node in read if last_name(node.value) in holders} - {""})

    def _by_name(self, place: Place) -> list[Any]:
        name = str(place[-1]).lower()
        if serving_values(name):
            return serving_values(name)
        with contextlib.suppress(Unknown):
            value = self._source.named(name)
            if is_plain(value):
                return [value]
        self.invented.add(place)
        side = next(iter(_named_picture(self._source)), (_PICTURE_SIDES[0],) * 2)
        usual: dict[str, list[Any]] = {
            r"scope|name|path|dir|file": ["model"],
            r"rate|lambda|decay|^lr|reg|momentum|alpha|beta": [0.001],
            r"^(use|is|with|has)_|trainable": [True, False],
            r"batch": [1],
            r"shape|^(input|im(g|age))_?dims$": [[*side, 3], [next(self._stand_ins)], [_STAND_INS[-1], 10]],
            r"skip": [[]],
            r"layers|blocks": [2],
            r"channel|c_dim|^depth$|kernel_size|filter_size$": [3],
            r"height|rows": [side[0]],
            r"width|cols|(im(g|age)|input|patch|crop)_?size": [side[1]],
        }
        return next((values for words, values in usual.items() if re.search(words, name)), [next(self._stand_ins)])


def _optional(name: str, default: Any, passed: list[Any], dialect: Dialect) -> list[Any]:
    """A parameter with a default gets what a script passes, or else that default, which can then be varied."""
    if name == "reuse":
        return []
    if serving_values(name):
        # Keras turns its own dropout off.
        return [] if dialect.startswith("keras") and "drop" in name.lower() else serving_values(name)
    if default is None and not passed and re.fullmatch(r"n(um|b)?_?class(es)?", name):
        # Slim's networks leave out their last layer unless they are told its width.
        return [None, _STAND_INS[0]]
    # A weights file that the code would load is replaced by the model's own anyway.
    passed = [] if re.search("weight|pretrain|path", name) else passed
    return list(_distinct([*passed[:2], *([default] if is_plain(default) else [])]))


def _distinct(values: list[Any]) -> Iterator[Any]:
    return (value for index, value in enumerate(values) if value not in values[:index])


def is_plain(value: Any) -> bool:
    """Whether TOML can hold it."""
    keys = value if isinstance(value, dict) else ()
    kinds = (
        isinstance(each, int | str) or (isinstance(each, float) and math.isfinite(each)) for _, each in leaves(value)
    )
    return all(kinds) and all(isinstance(key, str) for key in keys)


def parameters(function: ast.FunctionDef | None) -> dict[str, ast.expr | None]:
    """With their defaults."""
    if function is None:
        return {}
    declared = function.args
    defaults = [None] * (len(declared.args) - len(declared.defaults)) + [*declared.defaults, *declared.kw_defaults]
    return {each.arg: default for each, default in zip([*declared.args, *declared.kwonlyargs], defaults, strict=True)}


def _required(function: ast.FunctionDef | None) -> list[str]:
    return [name for name, default in parameters(function).items() if default is None and name not in _SESSIONS]


def _is_static(function: ast.FunctionDef | None) -> bool:
    return function is not None and "staticmethod" in map(last_name, function.decorator_list)
