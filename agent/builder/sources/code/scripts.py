"""Takes from a training script the statements that define some names, so that its data and its training are not needed.

A statement is kept if it may give one of the names its value or change it, and then so is what that statement reads.
"""

import ast
import re
from collections.abc import Collection, Iterator

_TRAINING = ("fit", "fit_generator", "train_on_batch")
# Methods that use a model, and leave its network as it is.
_USING = re.compile(r"fit|fit_generator|train_on_batch|compile|summary|(evaluate|predict|save|load_weights|to_).*")
# Functions that change a library's settings.
_SETTING = re.compile(r"sys\.path\..*|(.*\.)?(set_(image|floatx|epsilon|learning)|DEFINE_|get_custom_objects).*")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def trains(tree: ast.AST) -> bool:
    """Whether importing it would train a model."""
    for node in _run_on_import(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _TRAINING:
            return True
        if isinstance(node, ast.For | ast.While):
            keywords = (each.arg for each in _run_on_import(node) if isinstance(each, ast.keyword))
            if "feed_dict" in keywords:
                return True
    return False


def without_training(tree: ast.Module) -> ast.Module:
    """All that comes before a script's training, and the tensors that it goes on to define."""
    has_trained = False
    dropped = set[str]()

    def keep(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
        nonlocal has_trained
        for statement in statements:
            if isinstance(statement, ast.With) and trains(statement):
                body = [*keep(statement.body), ast.copy_location(ast.Pass(), statement)]
                yield ast.copy_location(ast.With(statement.items, body), statement)
                continue
            has_trained |= trains(statement)
            is_tensor = isinstance(statement, ast.Assign) and _root(statement.value) == "tf"
            if not has_trained or (is_tensor and not _read(statement) & dropped):
                yield statement
            else:
                dropped.update(defined_names(statement))

    return ast.Module(list(keep(tree.body)), [])


def defined_names(tree: ast.AST) -> set[str]:
    names = set()
    for node in _run_on_import(tree):
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def part_for(tree: ast.Module, names: Collection[str]) -> ast.Module:
    imports = (node for node in _run_on_import(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    imported = {name for node in imports for name in defined_names(node)}
    changes = {statement: _changed(statement, tree, imported) for statement in tree.body}
    kept = set(filter(_sets_up, tree.body))
    # For each name, the last line at which its value matters. A script may go on to use the name for something else.
    wanted = dict.fromkeys(names, float("inf"))
    while True:
        for statement in kept:
            line = float("inf") if isinstance(statement, _DEFINITIONS) else statement.lineno
            wanted |= {name: max(line, wanted.get(name, 0)) for name in _read(statement)}
        more = {each for each in tree.body if any(wanted.get(name, 0) >= each.lineno for name in changes[each])}
        if more <= kept:
            return ast.Module([statement for statement in tree.body if statement in kept], [])
        kept |= more


def _run_on_import(node: ast.AST) -> Iterator[ast.AST]:
    pending = [node]
    while pending:
        node = pending.pop()
        yield node
        is_main = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
        if not is_main and not isinstance(node, (*_DEFINITIONS, ast.Lambda)):
            pending += ast.iter_child_nodes(node)


def _sets_up(statement: ast.stmt) -> bool:
    match statement:
        case ast.ImportFrom(module=module, names=[first, *_]):
            return module == "__future__" or first.name == "*"
    calls = (node for node in _run_on_import(statement) if isinstance(node, ast.Call))
    return any(_SETTING.fullmatch(ast.unparse(call.func)) for call in calls)


def _changed(statement: ast.stmt, tree: ast.Module, imported: set[str]) -> set[str]:
    names = defined_names(statement)
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    for node in _run_on_import(statement):
        match node:
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                names.add(_root(node))
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr=method) as called)) if not _USING.fullmatch(method):
                names |= {_root(called)} - imported
            case ast.Call(func=ast.Name(id=name), args=arguments) if name in functions:
                # It may change what it is given, as `add_block(model)` does, or the globals that it declares.
                inside = list(ast.walk(functions[name]))
                if not any(isinstance(each, ast.Attribute) and _USING.fullmatch(each.attr) for each in inside):
                    names |= set(map(_root, arguments))
                names |= {each for found in inside if isinstance(found, ast.Global) for each in found.names}
                called_on = {_root(each.value) for each in inside if isinstance(each, ast.Expr)}
                names |= called_on - _local(inside) - imported
    return names


def _root(node: ast.expr) -> str:
    """`a` for `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _local(nodes: list[ast.AST]) -> set[str]:
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    return (stored | {node.arg for node in nodes if isinstance(node, ast.arg)}) - declared


def _read(node: ast.AST) -> set[str]:
    """The globals that it uses."""
    if isinstance(node, ast.Name):
        return {node.id}
    names = {name for child in ast.iter_child_nodes(node) for name in _read(child)}
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        # A default is read outside, as in `def build(size=size)`.
        return (names - _local(list(ast.walk(node)))) | _read(node.args)
    return names
