"""What Python 2 computed, for source that was written for it.

A file's syntax tree is changed so that each thing that Python 3 does otherwise goes through a `Python2Semantics`: `/`,
some methods, and the order of a dict. Its built-in functions are Python 2's too. Text is always Python 3's `str`.
"""

import ast
import builtins
import copy
import decimal
import functools
import io
import itertools
import math
import numbers
import pickle
import string
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from agent.builder.sources.compat.patches import ModuleProxy
from agent.builder.sources.compat.python2_syntax import has_future, unpacked

# The name by which the changed code reaches its `Python2Semantics`.
_MEANINGS = "__python2__"
_VIEWS = ("keys", "values", "items")
_METHODS = (*_VIEWS, *(f"{kind}{view}" for kind in ("iter", "view") for view in _VIEWS), "has_key", "next", "decode")
_WORD = 2**64


def with_old_meanings(tree: ast.Module) -> ast.Module:
    changed: ast.Module = _Rewriter(has_future(tree, "division")).visit(copy.deepcopy(tree))
    return ast.fix_missing_locations(changed)


def _meaning(name: str, *arguments: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(_MEANINGS, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), arguments[0])


class _Rewriter(ast.NodeTransformer):
    def __init__(self, has_true_division: bool) -> None:
        self._has_true_division = has_true_division
        self._above: list[ast.AST] = []

    def generic_visit(self, node: Any) -> Any:
        self._above.append(node)
        super().generic_visit(node)
        return self._above.pop()

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if self._has_true_division or not isinstance(node.op, ast.Div):
            return node
        return _meaning("divide_literal" if isinstance(node.left, ast.Constant) else "divide", node.left, node.right)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        self.generic_visit(node)
        if self._has_true_division or not isinstance(node.op, ast.Div):
            return node
        current = copy.copy(node.target)
        current.ctx = ast.Load()
        return ast.copy_location(ast.Assign([node.target], _meaning("divide_in_place", current, node.value)), node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr in _METHODS:
            node.func = _meaning("method", node.func.value, ast.Constant(node.func.attr))
        match node:
            case ast.Call(func=ast.Name(id="list" | "tuple" | "iter" | "enumerate"), args=[first, *_]):
                node.args[0] = first if isinstance(first, ast.Starred) else _meaning("ordered", first)
        return node

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        return _meaning("literal", self.generic_visit(node))

    def visit_For(self, node: ast.For | ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = _meaning("ordered", node.iter)
        return node

    visit_comprehension = visit_For

    def visit_ListComp(self, node: ast.ListComp) -> ast.expr:
        """Its variable kept its last value afterwards."""
        self.generic_visit(node)
        kinds = ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp
        scopes = [each for each in self._above if isinstance(each, kinds | ast.GeneratorExp)]
        loop, *others = node.generators
        if not others and isinstance(loop.target, ast.Name) and (not scopes or isinstance(scopes[-1], ast.FunctionDef)):
            leak = ast.NamedExpr(loop.target, ast.Name("__element__", ast.Load()))
            loop.ifs.insert(0, ast.List([leak], ast.Load()))
            loop.target = ast.Name("__element__", ast.Store())
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        self.generic_visit(node)
        node.body[:0] = [ast.Assign([target], value) for target, value in _tuple_parameters(node)]
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        self.generic_visit(node)
        for target, value in _tuple_parameters(node):
            only = ast.ListComp(node.body, [ast.comprehension(target, ast.List([value], ast.Load()), [], 0)])
            node.body = ast.Subscript(only, ast.Constant(0), ast.Load())
        return node


def _tuple_parameters(function: ast.FunctionDef | ast.Lambda) -> list[tuple[ast.expr, ast.expr]]:
    """What each is unpacked into, and its value."""
    pairs: list[tuple[ast.expr, ast.expr]] = []
    for parameter in function.args.args:
        pattern = unpacked(parameter.arg)
        if pattern:
            assignment: Any = ast.parse("\n" * (function.lineno - 1) + f"{pattern} = {parameter.arg}").body[0]
            pairs.append((assignment.targets[0], assignment.value))
    return pairs


class Python2Semantics:
    """Python 2's operators and built-in functions, for one build."""

    def __init__(self) -> None:
        # Something like `1 / 255` came to 0, which is a sign that the code was not written for Python 2.
        self.lost_fraction = False
        # For each dict that was written out, by its id: the dict, so that the id stays its own, and its length then.
        self._literals: dict[int, tuple[dict[Any, Any], int]] = {}

    def divide(self, left: Any, right: Any) -> Any:
        return left // right if _rounds_down(left, right) else left / right

    def divide_in_place(self, left: Any, right: Any) -> Any:
        if _rounds_down(left, right):
            left //= right
        else:
            left /= right
        return left

    def divide_literal(self, left: Any, right: Any) -> Any:
        result = self.divide(left, right)
        if isinstance(result, numbers.Integral) and left and not result:
            self.lost_fraction = True
        return result

    def literal(self, table: dict[Any, Any]) -> dict[Any, Any]:
        self._literals[id(table)] = (table, len(table))
        return table

    def ordered(self, value: Any) -> Any:
        """What iterating over it gave."""
        if type(value) is not dict or not all(isinstance(key, str | int) for key in value):
            return value
        return _hash_order(value, self._literals.get(id(value), (value, 0))[1])

    def method(self, owner: Any, name: str) -> Any:
        view = name.removeprefix("iter").removeprefix("view")
        if isinstance(owner, dict) and view in _VIEWS and type(owner).__module__ in ("builtins", "collections"):
            keys = list(self.ordered(owner))
            members = {"keys": keys, "values": [owner[key] for key in keys]}
            members["items"] = list(zip(keys, members["values"], strict=True))
            return lambda: iter(members[view]) if name.startswith("iter") else members[view]
        if hasattr(owner, name):
            return getattr(owner, name)
        if name == "decode" and isinstance(owner, str):
            return lambda *_, **__: owner
        return getattr(owner, {"has_key": "__contains__", "next": "__next__"}.get(name, view))

    def builtins(self) -> dict[str, Any]:
        def listing(function: Callable[..., Iterable[Any]]) -> Callable[..., list[Any]]:
            return lambda *arguments: list(function(*map(self.ordered, arguments)))

        return {
            _MEANINGS: self,
            **{function.__name__: listing(function) for function in (range, zip, filter)},
            "map": listing(_map),
            "round": _round,
            "sorted": _sorted,
            "cmp": lambda one, other: (one > other) - (one < other),
            "reload": lambda module: module,
            "StandardError": Exception,
        }


def modules() -> dict[str, Any]:
    """The standard modules that have changed."""
    pickling = ModuleProxy(
        "pickle",
        pickle,
        load=lambda file: pickle.load(file.buffer if isinstance(file, io.TextIOWrapper) else file, encoding="latin1"),
        loads=functools.partial(pickle.loads, encoding="latin1"),
    )
    lazy = {"izip": zip, "imap": map, "ifilter": filter, "izip_longest": itertools.zip_longest}
    letters = {name: getattr(string, f"ascii_{name}") for name in ("letters", "lowercase", "uppercase")}
    return {
        "math": ModuleProxy("math", math, ceil=lambda x: float(math.ceil(x)), floor=lambda x: float(math.floor(x))),
        "sys": _System("sys", sys),
        "itertools": ModuleProxy("itertools", itertools, **lazy),
        "string": ModuleProxy("string", string, **letters),
        "pickle": pickling,
        "cPickle": pickling,
        "__builtin__": builtins,
    }


class _System(ModuleProxy):
    """Code sets attributes of this one, such as `sys.path`."""

    maxint = sys.maxsize

    def setdefaultencoding(self, name: str) -> None:
        pass

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(sys, name, value)


def _rounds_down(left: Any, right: Any) -> bool:
    # The other operand of a tensor is given that tensor's type.
    tensors = [each for each in (left, right) if tf.is_tensor(each)]
    if tensors:
        return bool(tensors[0].dtype.is_integer)
    wholes = numbers.Integral | np.bool_ | tf.compat.v1.Dimension
    arrays = [each for each in (left, right) if not isinstance(each, wholes)]
    return all(isinstance(each, np.ndarray | list | tuple) and np.asarray(each).dtype.kind in "biu" for each in arrays)


def _round(number: Any, ndigits: int = 0) -> float:
    """Halves went away from zero, and the result was always a float."""
    exact = decimal.Decimal(float(number))
    context = decimal.Context(decimal.MAX_PREC, decimal.ROUND_HALF_UP)
    return float(context.quantize(exact, decimal.Decimal(1).scaleb(-ndigits)) if exact.is_finite() else exact)


def _map(function: Any, *sequences: Iterable[Any]) -> Iterable[Any]:
    rows = itertools.zip_longest(*sequences)
    if function is None:
        return rows if len(sequences) > 1 else sequences[0]
    return itertools.starmap(function, rows)


def _sorted(values: Iterable[Any], cmp: Any = None, key: Any = None, reverse: bool = False) -> list[Any]:
    by_key = key or (lambda value: value)
    by_comparison = functools.cmp_to_key(cmp) if cmp else lambda value: value
    return sorted(values, key=lambda value: by_comparison(by_key(value)), reverse=reverse)


def _hash_order(keys: Iterable[str | int], expected: int) -> list[str | int]:
    """The keys as they lay in the hash table of 64-bit Python 2.7, which had room for `expected` from the start."""

    def table_for(count: int) -> list[Any]:
        return [None] * max(8, 2 ** count.bit_length())

    def insert(table: list[Any], key: str | int) -> None:
        place = perturbation = _hash(key)
        while table[place % len(table)] is not None:
            place = 5 * place + perturbation + 1
            perturbation >>= 5
        table[place % len(table)] = key

    table = table_for(expected)
    for count, key in enumerate(keys, 1):
        insert(table, key)
        if count * 3 >= len(table) * 2:
            held = [each for each in table if each is not None]
            table = table_for(count * (2 if count > 50000 else 4))
            for each in held:
                insert(table, each)
    return [key for key in table if key is not None]


def _hash(key: str | int) -> int:
    if isinstance(key, int):
        return hash(key) % _WORD
    data = key.encode(errors="surrogatepass")
    value = data[0] << 7 if data else 0
    for byte in data:
        value = (value * 1000003 ^ byte) % _WORD
    return value ^ len(data)
