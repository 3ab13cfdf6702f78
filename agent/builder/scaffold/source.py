"""Reads a folder's Python without running it: what may build the network, and the values that its scripts pass.

All of this goes by names and is often wrong. It only sets the order in which `definitions` tries things.
"""

import ast
import contextlib
import functools
import json
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.builder.graph.graphdef import reachable
from agent.builder.sources.code.entry import DEFAULT_NAME, parsed_modules
from model_contracts.tensors import DTYPES, FREE

_LAYER = re.compile(
    r"conv|dense|fully_conn|lstm|gru|rnn|embedding|variable$|matmul|^(repeat|sequential|model|placeholder)$"
    r"|resnet|mobilenet|inception|xception|vgg|efficientnet|nasnet",
    re.IGNORECASE,
)
_NETWORK_NAME = re.compile(r"infer|net|model|build|forward|predict|classif|create|cnn|generat|call", re.IGNORECASE)
_TRAINER_NAME = re.compile(r"train|loss|cost|optimi|main|save|plot|test|eval|solver|discrim|critic", re.IGNORECASE)
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: lambda left, right: left / right if left % right else left // right,
}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"len": len, "int": int, "float": float}
_SETTINGS_FILE = re.compile(r"(conf|cfg|param|setting|arg|opt|flag)[^/]*\.(json|ya?ml|ini|cfg)$", re.IGNORECASE)
_SETTING_LINE = re.compile(r"""["']?(\w+)["']? *[:=] *(\[[^]]*\]|[^,\n#{}]+)""")
_LONGEST_SETTINGS = 2**16
_LONGEST_LIST = 100
_MOST_NAMESAKES = 4
_LIBRARY = re.compile(r"tf|np|K|nn|slim|train|sess(ion)?|saver|os|path|plt|json|pickle")
# In the shape of a `Placeholder`, a size that the source does not give.
UNKNOWN = 0


class Unknown(Exception):
    """An expression's value cannot be read from the source."""


@dataclass(frozen=True)
class Placeholder:
    dtype: str
    shape: tuple[int, ...] | None


@dataclass(frozen=True, eq=False)
class SourceDefinition:
    """A function, a method, a class, or a module's own statements."""

    module: str
    # As graph.entry has it after the colon.
    path: str
    body: tuple[ast.AST, ...]
    # None where there is nothing to call.
    function: ast.FunctionDef | None = None
    owner: ast.ClassDef | None = None

    @property
    def entry(self) -> str:
        return f"{self.module}:{self.path}"

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        return [node for statement in self.body for node in ast.walk(statement)]

    @functools.cached_property
    def calls(self) -> list[str]:
        return [last_name(node.func) for node in self.nodes if isinstance(node, ast.Call)]

    @functools.cached_property
    def references(self) -> list[str]:
        """The names in it that may be the folder's functions and classes. A parameter called `train` is not one."""
        local = {node.arg for node in self.nodes if isinstance(node, ast.arg)}
        local |= {node.id for node in self.nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        called = {id(node.func) for node in self.nodes if isinstance(node, ast.Call)}
        names = []
        for node in self.nodes:
            if isinstance(node, ast.Name) and node.id not in local:
                names.append(node.id)
            elif isinstance(node, ast.Attribute) and (id(node) in called or last_name(node.value) == "self"):
                names += [] if _LIBRARY.fullmatch(last_name(node.value)) else [node.attr]
        return list(dict.fromkeys(names))

    @functools.cached_property
    def words(self) -> set[str]:
        """Those of its short texts, such as the names of scopes."""
        texts = (node.value for node in self.nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
        return {word for text in texts if " " not in text for word in _words(text)}


def last_name(node: ast.AST) -> str:
    """`size`, for each of `size`, `args.size` and `config["size"]`."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
        return node.slice.value
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


class SourceIndex:
    def __init__(self, root: Path) -> None:
        trees = {module: tree for module, tree in parsed_modules(root) if isinstance(tree, ast.Module)}
        # What the training script says counts most.
        self.trees = dict(sorted(trees.items(), key=lambda item: not re.search("train|main", item[0])))
        self._classes = {
            node.name: (module, node)
            for module, tree in reversed(self.trees.items())
            for node in tree.body
            if isinstance(node, ast.ClassDef)
        }
        self.definitions = [each for module, tree in self.trees.items() for each in self._define(module, tree)]
        self._by_name = defaultdict[str, list[SourceDefinition]](list)
        for each in self.definitions:
            self._by_name[each.name].append(each)
        self._uses: dict[SourceDefinition, list[SourceDefinition]] = {}
        self._named: dict[tuple[str, str], Any] = {}
        # By name in lower case: the module and the expression of each assignment. Flags and settings files are first.
        self._assigned = defaultdict[str, list[tuple[str, ast.expr]]](list)
        self._calls = defaultdict[str, list[tuple[str, ast.Call]]](list)
        self._read_settings(root)
        self._read_assignments()

    def _define(self, module: str, tree: ast.Module) -> Iterator[SourceDefinition]:
        statements = []
        for node in tree.body:
            if isinstance(node, ast.FunctionDef):
                yield SourceDefinition(module, node.name, (node,), node)
            elif isinstance(node, ast.ClassDef):
                methods = self.methods(node)
                made_by = tuple(methods[name] for name in ("__init__", "build", "call") if name in methods)
                is_layer = "call" in methods
                yield SourceDefinition(
                    module, node.name, made_by if is_layer else made_by[:1], methods.get("__init__"), node
                )
                for name, method in methods.items():
                    if name != "__init__":
                        yield SourceDefinition(module, f"{node.name}.{name}", (method,), method, node)
            elif not (isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)):
                statements.append(node)
        yield SourceDefinition(module, "", tuple(statements))

    def methods(self, owner: ast.ClassDef) -> dict[str, ast.FunctionDef]:
        """With those that it inherits from the folder's other classes."""
        found = dict[str, ast.FunctionDef]()
        classes = [owner]
        for each in classes:
            found = {node.name: node for node in each.body if isinstance(node, ast.FunctionDef)} | found
            bases = (self._classes[name][1] for name in map(last_name, each.bases) if name in self._classes)
            classes += [base for base in bases if base not in classes]
        return found

    def _read_settings(self, root: Path) -> None:
        for path in sorted(root.rglob("*")):
            is_settings = _SETTINGS_FILE.search(path.relative_to(root).as_posix().replace("/", "_"))
            if is_settings and path.is_file() and path.stat().st_size < _LONGEST_SETTINGS:
                for name, text in _SETTING_LINE.findall(path.read_text("utf-8", errors="replace")):
                    self._assigned[name.lower()].append(("", ast.Constant(_parse_setting(text.strip()))))

    def _read_assignments(self) -> None:
        later = []
        for module, tree in self.trees.items():
            for node in ast.walk(tree):
                if isinstance(node, ast.Call):
                    self._calls[last_name(node.func)].append((module, node))
                    for name, value in _flags(node):
                        self._assigned[name.lower()].append((module, value))
                elif isinstance(node, ast.Assign):
                    later += [
                        (name, module, value) for target in node.targets for name, value in _pairs(target, node.value)
                    ]
                elif isinstance(node, ast.Dict):
                    keys = zip(node.keys, node.values, strict=True)
                    later += [(str(key.value), module, value) for key, value in keys if isinstance(key, ast.Constant)]
        for name, module, value in later:
            self._assigned[name.lower()].append((module, value))

    def uses(self, definition: SourceDefinition) -> list[SourceDefinition]:
        """What it calls or passes on. Of several with one name, that of its own class or module."""
        if definition not in self._uses:
            found = []
            for name in definition.references:
                named = [each for each in self._by_name.get(name, ()) if each is not definition]
                own = [each for each in named if each.owner and each.owner is definition.owner]
                near = own or [each for each in named if each.module == definition.module]
                found += near or (named if len(named) <= _MOST_NAMESAKES else [])
            self._uses[definition] = found
        return self._uses[definition]

    def reach(self, definition: SourceDefinition) -> list[SourceDefinition]:
        return sorted(reachable([definition], self.uses), key=lambda each: each.entry)

    def entries(self, saved_names: Iterable[str], weights_file: str) -> list[SourceDefinition]:
        """What may build the network whose weights have these names, the likeliest first."""
        words = {word for name in saved_names for word in _words(name.rpartition("/")[0] or name)}
        reach = {each: self.reach(each) for each in self.definitions}
        layers = {each: sum(map(self._is_layer, each.calls)) for each in self.definitions}
        trains = {each for each in self.definitions if _trains(each)}
        found = [each for each in self.definitions if any(map(layers.get, reach[each])) or each.name == DEFAULT_NAME]
        # A script is run without its training.
        found = [each for each in found if each not in trains or (not each.path and layers[each])]
        # A script with no layer of its own only shows how the network is called.
        callers = {each for each in found if not each.path and layers[each] == each.calls.count("placeholder")}
        builders = (each for each in found if not _TRAINER_NAME.search(each.path) and each not in callers)
        parts = callers | {part for each in builders for part in self.uses(each)}
        scripts = {each.module for each in trains if not each.path}

        def rank(definition: SourceDefinition) -> tuple[Any, ...]:
            spelt = words & set[str]().union(*(each.words for each in reach[definition]))
            return (
                not trains.intersection(reach[definition]),
                definition.module not in scripts,
                definition.name == DEFAULT_NAME,
                not _TRAINER_NAME.search(definition.path),
                round(4 * len(spelt) / max(len(words), 1)),
                definition not in parts,
                len(_words(definition.entry) & _words(weights_file) - {"model"}),
                bool(_NETWORK_NAME.search(definition.name)),
                sum(layers[each] for each in reach[definition]),
            )

        return sorted(found, key=rank, reverse=True)

    def _is_layer(self, call: str) -> bool:
        return bool(_LAYER.search(call)) and call not in self._classes

    def calls_of(self, name: str) -> list[tuple[str, ast.Call]]:
        return self._calls.get(name, [])

    def named(self, name: str, module: str = "") -> Any:
        """The value that the folder gives to this name, preferably in `module`."""
        key = (name.lower(), module)
        if key not in self._named:
            # Also what `x = x + 1` finds, while x is being looked for.
            self._named[key] = Unknown
            for home, expression in sorted(self._assigned.get(name.lower(), ()), key=lambda each: each[0] != module):
                with contextlib.suppress(Unknown):
                    self._named[key] = self.value(expression, home)
                    break
        if self._named[key] is Unknown:
            raise Unknown
        return self._named[key]

    def object_of(self, module: str, expression: ast.expr) -> str | None:
        """As model.toml names it, if the expression is a class of the folder, an instance of one, or a module."""
        name = last_name(expression)
        made = [value for home, value in self._assigned.get(name.lower(), ()) if home == module]
        for each in (expression, *made):
            called = last_name(each.func) if isinstance(each, ast.Call) and not each.args else ""
            if called in self._by_name and called:
                return f"{self._by_name[called][0].entry}()"
        if name in self._by_name and name:
            return self._by_name[name][0].entry
        return f"{name}:" if name in self.trees else None

    def global_of(self, name: str, module: str) -> str | None:
        """As model.toml names it, if the module keeps something under this name, such as a dict of variables."""
        targets = (node.targets[0] for node in self.trees[module].body if isinstance(node, ast.Assign))
        return f"{module}:{name}" if name in map(last_name, targets) else None

    def value(self, node: ast.expr, module: str) -> Any:
        try:
            return self._value(node, module)
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, RecursionError):
            raise Unknown from None

    def _value(self, node: ast.expr, module: str) -> Any:
        value = functools.partial(self.value, module=module)
        match node:
            case ast.Constant():
                return node.value
            case ast.Tuple() | ast.List():
                return [value(each) for each in node.elts]
            case ast.Dict():
                return {value(key): value(each) for key, each in zip(node.keys, node.values, strict=True) if key}
            case ast.UnaryOp(op=ast.USub()):
                return -value(node.operand)
            case ast.BinOp():
                left, right = value(node.left), value(node.right)
                repeats = [each for each in (left, right) if isinstance(each, int | float)]
                if isinstance(node.op, ast.Mult) and len(repeats) == 1 and repeats[0] > _LONGEST_LIST:
                    raise Unknown
                return _ARITHMETIC[type(node.op)](left, right)
            case ast.Name():
                return self.named(node.id, module)
            case ast.Attribute() | ast.Subscript() if last_name(node):
                return self.named(last_name(node))
            case ast.Subscript():
                return value(node.value)[value(node.slice)]
            case ast.Call() if last_name(node.func) == "placeholder":
                return self.placeholder(node, module)
            case ast.Call(args=[only]) if last_name(node.func) in _CONVERSIONS:
                return _CONVERSIONS[last_name(node.func)](value(only))
            case ast.Call() | ast.ListComp():
                # As in `list(map(int, FLAGS.sizes.split(",")))`.
                split = next((each for each in ast.walk(node) if last_name(each) == "split"), None)
                if isinstance(split, ast.Attribute):
                    return [int(each) for each in value(split.value).split(",")]
        raise Unknown

    def placeholder(self, call: ast.Call, module: str) -> Placeholder:
        given = dict(zip(("dtype", "shape"), call.args, strict=False)) | {
            each.arg: each.value for each in call.keywords
        }
        written = ast.unparse(given["dtype"]).strip("'\"").rpartition(".")[2] if "dtype" in given else ""
        dtype = written if written in DTYPES else "float32"
        shape = given.get("shape", ast.Constant(None))
        sizes: Any = None
        with contextlib.suppress(Unknown):
            if isinstance(shape, ast.Tuple | ast.List):
                sizes = [self._size(each, module) for each in shape.elts]
            else:
                sizes = self.value(shape, module)
        if not isinstance(sizes, list) or not all(each is None or isinstance(each, int) for each in sizes):
            return Placeholder(dtype, None)
        return Placeholder(dtype, tuple(FREE if size is None or not axis else size for axis, size in enumerate(sizes)))

    def _size(self, node: ast.expr, module: str) -> Any:
        with contextlib.suppress(Unknown):
            return self.value(node, module)
        return UNKNOWN

    def placeholders(self) -> list[Placeholder]:
        return [self.placeholder(call, module) for module, call in self.calls_of("placeholder")]

    def numbers(self) -> set[int]:
        nodes = (node for tree in self.trees.values() for node in ast.walk(tree) if isinstance(node, ast.Constant))
        return {node.value for node in nodes if type(node.value) is int}


def _words(text: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Za-z]{2,}(?:\d(?=/|$))?", text)}


def _trains(definition: SourceDefinition) -> bool:
    loops = (node for node in definition.nodes if isinstance(node, ast.For | ast.While))
    inside = {last_name(node.func) for loop in loops for node in ast.walk(loop) if isinstance(node, ast.Call)}
    # A script's `fit` is skipped when it is imported, so its model can be served.
    fits = bool(definition.path) and bool({"fit", "fit_generator"} & set(definition.calls))
    return fits or bool(inside & {"run", "eval", "train_on_batch"})


def _flags(call: ast.Call) -> Iterator[tuple[str, ast.expr]]:
    """The defaults of command-line options, and the keywords of a collection of settings."""
    function = last_name(call.func)
    texts = [each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    keywords = {each.arg: each.value for each in call.keywords if each.arg}
    if function.startswith("DEFINE_") and texts and (call.args[1:] or "default" in keywords):
        yield texts[0], keywords.get("default") or call.args[1]
    elif function in ("add_argument", "add_option") and texts:
        name = ast.unparse(keywords["dest"]).strip("'") if "dest" in keywords else max(texts, key=len)
        is_off = "store_true" in ast.unparse(call)
        if "default" in keywords or is_off:
            yield name.lstrip("-").replace("-", "_"), keywords.get("default", ast.Constant(False))
    elif function in ("HParams", "dict", "Namespace", "EasyDict", "edict"):
        yield from keywords.items()


def _pairs(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(target, ast.Tuple):
        for index, each in enumerate(target.elts):
            part = value.elts[index : index + 1] if isinstance(value, ast.Tuple) else []
            yield from _pairs(each, part[0] if part else ast.Subscript(value, ast.Constant(index)))
    elif last_name(target):
        yield last_name(target), value


def _parse_setting(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text.strip("'\"")
