"""Finds the `arg_scope` that a slim network was trained in.

It lies outside the network's own function, and sets padding, activations and batch norm. Much of that changes no
weight's shape, so a network that is built without it can restore perfectly and give wrong answers.
"""

import ast
import contextlib
import re
from dataclasses import dataclass, field
from typing import Any

from agent.builder.scaffold.calls import is_plain, parameters, serving_values
from agent.builder.scaffold.source import SourceDefinition, SourceIndex, Unknown, last_name

_FOR_TRAINING = re.compile("regularizer|initializer|collections|device|reuse|trainable|decay")


@dataclass(frozen=True)
class ArgScope:
    # As model.toml has them.
    function: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)


def likely_scopes(source: SourceIndex, definition: SourceDefinition) -> list[ArgScope]:
    """The likeliest first. One of them is no scope at all."""
    if not definition.path:
        return [ArgScope()]
    found = []
    for module, opened in _around(source, definition):
        # Either `with slim.arg_scope(net_arg_scope()):` or `with net_arg_scope():`.
        inner = opened.args[0] if last_name(opened.func) == "arg_scope" and opened.args else opened
        if isinstance(inner, ast.Call):
            found += _named(source, definition, last_name(inner.func), inner, module)
    is_called = any(module != definition.module for module, _ in source.calls_of(definition.name))
    if not found:
        # By slim's convention, the scope is defined beside the network.
        tree = source.trees[definition.module]
        targets = (node.targets[0] for node in tree.body if isinstance(node, ast.Assign))
        beside = [each.path for each in source.definitions if each.module == definition.module]
        entered = {name for each in source.reach(definition) for name in each.references}
        for name in (*beside, *map(last_name, targets)):
            # A script may keep the scope in a variable, and a factory calls neither it nor the network by name.
            calls = [each for each in source.calls_of(name) if each[0] != definition.module]
            if name.endswith("arg_scope") and name != "arg_scope" and name not in entered and (calls or not is_called):
                module, call = calls[0] if calls else (definition.module, None)
                found += _named(source, definition, name, call, module)
    return [*found[:2], ArgScope()]


def inline_scope(source: SourceIndex, definition: SourceDefinition) -> str | None:
    """The place where a script lists layers and their defaults around the call, which no key can name."""
    for module, opened in _around(source, definition):
        matters = not all(_FOR_TRAINING.search(each.arg or "") for each in opened.keywords)
        if opened.args and isinstance(opened.args[0], ast.List | ast.Tuple) and matters:
            return f"{module.replace('.', '/')}.py, line {opened.lineno}"
    return None


def _around(source: SourceIndex, definition: SourceDefinition) -> list[tuple[str, ast.Call]]:
    """The scopes that are opened around the definition's calls, with their modules."""
    return [
        (module, item.context_expr)
        for module, call in source.calls_of(definition.name)
        for block in ast.walk(source.trees[module])
        if isinstance(block, ast.With) and block.lineno <= call.lineno <= (block.end_lineno or 0)
        for item in block.items
        if isinstance(item.context_expr, ast.Call) and "arg_scope" in last_name(item.context_expr.func)
    ]


def _named(
    source: SourceIndex, network: SourceDefinition, name: str, call: ast.Call | None, module: str
) -> list[ArgScope]:
    # As in `resnet_arg_scope = resnet_utils.resnet_arg_scope`.
    aliases = (node for node in source.trees[network.module].body if isinstance(node, ast.Assign))
    value = next((node.value for node in aliases if last_name(node.targets[0]) == name), None)
    name = last_name(value) if value else name
    home = last_name(value.value) if isinstance(value, ast.Attribute) else network.module.rpartition(".")[2]
    functions = [each for each in source.definitions if each.path == name and each.function]
    if not functions:
        return []
    function = max(functions, key=lambda each: each.module.rpartition(".")[2] == home)
    declared = parameters(function.function)
    given: dict[Any, ast.expr] = {}
    if call:
        given = dict(zip(declared, call.args, strict=False)) | {each.arg: each.value for each in call.keywords}
    arguments = {}
    for key, default in declared.items():
        if serving_values(key):
            arguments[key] = serving_values(key)[0]
            continue
        if default is None and "decay" in key:
            arguments[key] = 0.0
        with contextlib.suppress(Unknown):
            if key in given and is_plain(source.value(given[key], module)):
                arguments[key] = source.value(given[key], module)
    return [ArgScope(function.entry, arguments)]
