"""Runs a module one statement at a time, so that it survives the absence of the data set that it loads at import.

A statement that fails for want of a file or a training library is skipped only if all that it does is give names their
values. Those names then have none, and whatever uses one fails with the first error. So the network is either built
just as in training, or refused for the real cause.
"""

import __future__

import ast
from pathlib import Path
from typing import Any

from agent.builder.sources.code import scripts
from agent.builder.sources.compat.python2_syntax import has_future
from agent.builder.sources.compat.stubs import MissingLibrary, Stub


def run(tree: ast.Module, file: Path, names: dict[str, Any], skipped: dict[str, Exception]) -> None:
    """`names` are the module's globals. `skipped` gains each name that was left without a value, and why."""
    flags = __future__.annotations.compiler_flag if has_future(tree, "annotations") else 0
    own: dict[str, Exception] = {}

    def missing_attribute(name: str) -> Any:
        raise own.get(name) or AttributeError(f"module {names['__name__']!r} has no attribute {name!r}")

    for statement in tree.body:
        misuses = len(Stub.misuses)
        takes_all = isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*"
        before = dict(names) if takes_all else {}
        try:
            exec(compile(ast.Module([statement], []), file, "exec", flags, dont_inherit=True), names)
        except (FileNotFoundError, MissingLibrary, NameError) as error:
            cause = first_cause(error, skipped)
            if isinstance(cause, NameError) or not _only_assigns(statement):
                raise
            del Stub.misuses[misuses:]
            for name in scripts.defined_names(statement):
                names.pop(name, None)
                own[name] = skipped[name] = cause
            names.setdefault("__getattr__", missing_attribute)
        # `import *` may have been meant to replace these.
        for name in before.keys() & skipped.keys():
            if names[name] is before[name]:
                del names[name]


def first_cause(error: Any, skipped: dict[str, Exception]) -> Any:
    """For the use of a name that was left without a value, the reason. Otherwise `error` itself."""
    return skipped.get(error.name or "", error) if isinstance(error, NameError) else error


def _only_assigns(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign(targets=targets):
            parts = (node for target in targets for node in ast.walk(target))
            return not any(isinstance(node, ast.Attribute | ast.Subscript) for node in parts)
        case ast.AugAssign(target=ast.Name()) | ast.Expr(value=ast.Call(func=ast.Name(id="print"))):
            return True
        case ast.With(body=body):
            return all(map(_only_assigns, body))
    return False
