"""Finds the function that defines the network, and sorts out what it returns."""

import ast
import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from msgspec.structs import replace

from agent.builder.faults import listed
from agent.builder.sources.code.imports import Importer
from agent.builder.sources.compat.python import EasyDict
from agent.builder.sources.compat.python2_syntax import ParsedFile, parse
from model_contracts.config import Graph
from model_contracts.errors import ContractError, suggest
from model_contracts.release import OLD_SOURCE

DEFAULT_NAME = "inference"

_OBJECT = re.compile(r"(\w+(?:\.\w+)*):(\w*)(\(\))?")
_SESSIONS = ("sess", "session")


def module_name(file: Path, root: Path) -> str:
    return ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def parsed_sources(root: Path) -> Iterator[tuple[str, ParsedFile | SyntaxError]]:
    """Each Python file by its module's name, without running it."""
    for file in sorted(root.rglob("*.py"), key=lambda file: file.parts):
        try:
            yield module_name(file, root), parse(file.read_bytes(), file.relative_to(root).as_posix())
        except SyntaxError as error:
            error.filename = error.filename or file.relative_to(root).as_posix()
            yield module_name(file, root), error


def parsed_modules(root: Path) -> Iterator[tuple[str, ast.Module | SyntaxError]]:
    return ((name, each.tree if isinstance(each, ParsedFile) else each) for name, each in parsed_sources(root))


def likely_python(root: Path) -> str:
    """Python 2, if some file could have run only on that, and none only on 3."""
    shown = {each.python for _, each in parsed_sources(root) if isinstance(each, ParsedFile)}
    return "2" if shown - {None} == {"2"} else "3"


def functions(root: Path) -> dict[str, ast.FunctionDef]:
    """Every function and method that could be an entry, by the text that would name it."""
    found = {}
    for module, tree in parsed_modules(root):
        for node in tree.body if isinstance(tree, ast.Module) else ():
            if isinstance(node, ast.FunctionDef):
                found[f"{module}:{node.name}"] = node
            elif isinstance(node, ast.ClassDef):
                found |= {f"{module}:{node.name}.{m.name}": m for m in node.body if isinstance(m, ast.FunctionDef)}
    return found


def default_entries(root: Path) -> list[str]:
    return [entry for entry, node in functions(root).items() if node.name == DEFAULT_NAME]


def find_entry(graph: Graph, root: Path) -> str:
    if graph.entry:
        return graph.entry
    found = default_entries(root)
    if len(found) == 1:
        return found[0]
    if found:
        raise ContractError(f"Several functions could define the network: {listed(found)}. Name one in graph.entry.")
    for _, error in parsed_modules(root):
        if isinstance(error, SyntaxError):
            raise ContractError(f"{error.filename}, line {error.lineno}: SyntaxError: {error.msg}.")
    raise ContractError(
        f"No file in the model folder defines {DEFAULT_NAME!r}. Name the function that builds the network, as "
        'entry = "module:function" under [graph], or name a saved graph in graph.file.'
    )


def is_script(entry: str) -> bool:
    """Whether it names a module alone, which builds the network as it is imported."""
    return entry.endswith(":")


def import_entry(importer: Importer, entry: str, key: str = "graph.entry") -> Any:
    name = entry.partition(":")[0]
    path = importer.root.joinpath(*name.split("."))
    if not (path.with_name(f"{path.name}.py").is_file() or (path / "__init__.py").is_file()):
        known = [module_name(file, importer.root) for file in sorted(importer.root.rglob("*.py"))]
        raise ContractError(f"{key} names the module {name!r}, which is not in the folder. {suggest(name, known)}")
    used = entry.partition(":")[2].partition(".")[0]
    return importer.load(name, [used] if used else [])


def with_objects(graph: Graph, importer: Importer) -> Graph:
    """Turns the values of `init` and `arguments` into the objects that code keeps its settings in.

    A table's entries are attributes too, as a parsed command line's are. "module:Name" is that object of the folder,
    and "module:Name()" is what calling it gives.
    """

    def convert(value: Any) -> Any:
        named = _OBJECT.fullmatch(value) if isinstance(value, str) else None
        if named and importer.root.joinpath(*named[1].split(".")).with_suffix(".py").is_file():
            importer.is_old = True
            module = importer.load(named[1])
            found: Any = _attribute(module, named[2], value) if named[2] else module
            return found() if named[3] else found
        return EasyDict(value) if isinstance(value, dict) else value

    init, arguments = ({key: convert(value) for key, value in each.items()} for each in (graph.init, graph.arguments))
    return replace(graph, init=init, arguments=arguments)


def arg_scope(graph: Graph, importer: Importer, features: set[str], warnings: list[str]) -> Any:
    """The context in which slim's layers have the defaults that the training script gave them."""
    if not graph.arg_scope:
        return contextlib.nullcontext()
    features.add(OLD_SOURCE)
    name = graph.arg_scope.partition(":")[2]
    function = _attribute(import_entry(importer, graph.arg_scope, "graph.arg_scope"), name, graph.arg_scope)
    warnings += training_defaults(function, graph.arg_scope_arguments, "arg_scope_arguments")
    defaults = call(function, (), graph.arg_scope_arguments, name, "graph.arg_scope_arguments", features)
    # Some such functions enter the scope themselves.
    if isinstance(defaults, contextlib.AbstractContextManager):
        return defaults
    if not isinstance(defaults, dict):
        raise ContractError(f"{name} returns {type(defaults).__name__}, not an arg_scope. Correct graph.arg_scope.")
    return importer.builtins["__import__"]("tensorflow").contrib.slim.arg_scope(defaults)


def resolve(module: Any, entry: str, graph: Graph, features: set[str], inputs: Sequence[Any] = ()) -> tuple[Any, Any]:
    """The entry, and the instance or module that holds it. A class on the way gets `inputs` and `graph.init`."""
    first, _, method = entry.partition(":")[2].partition(".")
    target = _attribute(module, first, entry)
    if not method:
        return target, module
    if inspect.isclass(target) and not isinstance(inspect.getattr_static(target, method, None), staticmethod):
        if inputs:
            features.add(OLD_SOURCE)
        target = call(target, inputs, graph.init, first, "graph.init", features)
    return _attribute(target, method, entry), target


def leaves_inputs_to_class(module: Any, entry: str, graph: Graph) -> bool:
    """Whether the entry is a method with no parameter for the inputs, as in `Net(images).build()`."""
    first, _, name = entry.partition(":")[2].partition(".")
    owner = getattr(module, first, None)
    method = inspect.getattr_static(owner, name, None) if inspect.isclass(owner) else None
    return inspect.isfunction(method) and set(list(_parameters(method))[1:]) <= {*graph.arguments, *_SESSIONS}


def _attribute(owner: Any, name: str, entry: str) -> Any:
    if not hasattr(owner, name):
        known = [each for each in dir(owner) if not each.startswith("_")]
        raise ContractError(f"model.toml names {entry!r}, but there is no {name!r} there. {suggest(name, known)}")
    return getattr(owner, name)


def call(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    keywords: Mapping[str, Any],
    name: str,
    key: str,
    features: set[str],
) -> Any:
    """The inputs go, in order, to the parameters that `keywords` leaves. One that asks for a session is given one.

    `features` gains what an agent needs to make the same call.
    """
    inputs = list(inputs)
    keywords = dict(keywords)
    for place, parameter in enumerate(_parameters(function).values()):
        if parameter.name in _SESSIONS and parameter.default is parameter.empty and parameter.name not in keywords:
            keywords[parameter.name] = tf.compat.v1.Session()
            features.add(OLD_SOURCE)
        is_before_input = place < len(inputs) and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if is_before_input and parameter.name in keywords:
            inputs.insert(place, keywords.pop(parameter.name))
            features.add(OLD_SOURCE)
    require_fit(function, len(inputs), keywords, name, key)
    return function(*inputs, **keywords)


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def require_fit(function: Callable[..., Any], inputs: int, keywords: Mapping[str, Any], name: str, key: str) -> None:
    """Refuse a call that cannot work, since its TypeError would point at our line and not at model.toml."""
    if not callable(function):
        raise ContractError(f"{name} is not a function. Name one in graph.entry.")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        signature.bind(*range(inputs), **keywords)
    except TypeError as error:
        given = f"{inputs} input{'s' * (inputs != 1)} and " if inputs else ""
        raise ContractError(f"{name}{signature} cannot be called with {given}{key}: {error}. Correct {key}.") from None
    except ValueError:
        return


def training_defaults(function: Any, keywords: Mapping[str, Any], key: str = "arguments") -> list[str]:
    """A warning for each switch such as `is_training=True` that model.toml leaves as it is."""
    return [
        f"{name} is true by default, so the network is built as in training. "
        f"Unless that is meant, set {key} = {{ {name} = false }} under [graph]."
        for name, parameter in _parameters(function).items()
        if parameter.default is True and name not in keywords and re.search("train(?!able|ed)|phase", name, re.I)
    ]


def _from_tuple(result: Sequence[Any], names: Sequence[str]) -> list[Any]:
    """In order, unless the tuple gives the name to another tensor, as `logits, end_points` and a named tuple do."""
    named = dict(zip(getattr(result, "_fields", ()), result, strict=False))
    for each in result:
        named |= each if isinstance(each, Mapping) else {}
    rest = (each for each in result if not isinstance(each, Mapping))
    values = []
    for name in names:
        in_order = next(rest, None)
        if name not in named and in_order is None:
            if named:
                raise ContractError(f"The network returns no output {name!r}. {suggest(name, map(str, named))}")
            break
        values.append(named.get(name, in_order))
    return values


def pick_outputs(result: Any, names: Sequence[str]) -> dict[str, Any]:
    """From a dict by key, or from a tuple in order. The rest is dropped."""
    if isinstance(result, Mapping):
        for name in names:
            if name not in result:
                raise ContractError(f"The network returns no output {name!r}. {suggest(name, map(str, result))}")
        values = [result[name] for name in names]
    else:
        values = _from_tuple(result, names) if isinstance(result, list | tuple) else [result]
    if len(values) < len(names):
        raise ContractError(f"model.toml names {len(names)} outputs, but the network returns only {len(values)}.")
    for name, value in zip(names, values, strict=False):
        if not isinstance(value, tf.Tensor | tf.Variable):
            raise ContractError(
                f"For output {name!r} the network returns {type(value).__name__}, not a tensor. "
                "Return a tensor, a tuple of them or a dict of them."
            )
    return {name: tf.identity(value) for name, value in zip(names, values, strict=False)}
