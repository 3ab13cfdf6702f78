"""Parses a file of either Python, and says which of them it shows signs of.

Python 2's text is rewritten until Python 3 parses it, with every line where it was. That is about spelling only:
`python2` restores what the code meant. The tokens are cut here, since Python's own tokenizer refuses some of them from
3.12 on.
"""

import ast
import functools
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import decode_source

_TOKEN = re.compile(
    r"""
    (?P<string>[uUbB]?[rR]?(?:'''(?:\\.|[^\\])*?'''|\"\"\"(?:\\.|[^\\])*?\"\"\"
                             |'(?:\\.|[^\\'\n])*'|"(?:\\.|[^\\"\n])*"))
    |(?P<space>[ \t\f]+|\\\n)
    |(?P<comment>\#[^\n]*)
    |(?P<number>0[xXbBoO]\w+|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?[jJlL]?)
    |(?P<name>\w+)
    |(?P<other><>|>>|.)
    """,
    re.VERBOSE | re.DOTALL,
)
_OPENING = ("(", "[", "{")
_CLOSING = (")", "]", "}")
_COMPOUND = ("if", "elif", "else", "for", "while", "try", "except", "finally", "with", "def", "class")
_NOW_RESERVED = ("async", "await", "nonlocal")
_PRINT_FUNCTION = re.compile(r"^from +__future__ +import[^#\n]*?(\([^)]*|(.*\\\n)*.*)print_function", re.MULTILINE)

_OLD_NAMES = {"xrange", "unicode", "basestring", "unichr", "raw_input", "execfile"}
_OLD_METHODS = {"iteritems", "iterkeys", "itervalues"}
_OLD_MODULES = {"cPickle", "cStringIO", "StringIO", "ConfigParser", "Queue", "urllib2", "__builtin__"}
_NEW_MODULES = {"pathlib", "typing", "dataclasses", "urllib.request", "configparser", "queue"}
_NEW_SYNTAX = (ast.JoinedStr, ast.AnnAssign, ast.Nonlocal, ast.MatMult, ast.NamedExpr, ast.YieldFrom, ast.Await)

# Tokens. Each one ends with the spaces that followed it, and in brackets with the line ends too.
_Tokens = list[str]


@dataclass(frozen=True)
class ParsedFile:
    # Callers share it, and must not change it.
    tree: ast.Module
    # Only Python 2 could parse it.
    has_old_syntax: bool = False
    # "2" or "3", if it could have run only on that one.
    python: str | None = None


@functools.lru_cache(maxsize=1024)
def parse(data: bytes, filename: str) -> ParsedFile:
    with warnings.catch_warnings(action="ignore"):
        try:
            tree = ast.parse(data, filename)
        except SyntaxError as error:
            try:
                return ParsedFile(ast.parse(_to_python3(decode_source(data)), filename), True, "2")
            except SyntaxError as other:
                # The one that read further knows better what is wrong.
                raise (other if (other.lineno or 0) > (error.lineno or 0) else error) from None
            except UnicodeDecodeError:
                raise error from None
    nodes = list(_unconditional(tree))
    if _shows_python3(tree, nodes):
        return ParsedFile(tree, python="3")
    interpreter = re.match(rb"#![^\n]*python([23])", data)
    if interpreter:
        return ParsedFile(tree, python=interpreter[1].decode())
    return ParsedFile(tree, python="2" if _shows_python2(tree, nodes) else None)


def has_future(tree: ast.Module, feature: str) -> bool:
    futures = (node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__")
    return any(alias.name == feature for node in futures for alias in node.names)


def _unconditional(node: ast.AST) -> Iterator[ast.AST]:
    """Leaves out the places where code copes with both Pythons."""
    pending = [node]
    while pending:
        node = pending.pop()
        asks_version = isinstance(node, ast.If) and re.search("version|py[23]", ast.unparse(node.test), re.IGNORECASE)
        if not isinstance(node, ast.Try) and not asks_version:
            yield node
            pending += ast.iter_child_nodes(node)


def _modules(nodes: list[ast.AST]) -> set[str | None]:
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return plain | {node.module for node in nodes if isinstance(node, ast.ImportFrom)}


def _shows_python3(tree: ast.Module, nodes: list[ast.AST]) -> bool:
    def shows(node: ast.AST) -> bool:
        match node:
            case ast.Call(func=ast.Name(id="super"), args=[]):
                return True
            case ast.Call(func=ast.Name(id="print"), keywords=[_, *_]):
                return not has_future(tree, "print_function")
            case ast.keyword(arg="exist_ok") | ast.arg(annotation=ast.expr()) | ast.arguments(kwonlyargs=[_, *_]):
                return True
            case ast.List(elts=elements) | ast.Tuple(elts=elements):
                return any(isinstance(each, ast.Starred) for each in elements)
        return isinstance(node, _NEW_SYNTAX)

    return any(map(shows, nodes)) or bool(_modules(nodes) & _NEW_MODULES)


def _shows_python2(tree: ast.Module, nodes: list[ast.AST]) -> bool:
    everything = list(ast.walk(tree))
    bound = {node.id for node in everything if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {node.asname or node.name for node in everything if isinstance(node, ast.alias)}
    names = {node.id for node in nodes if isinstance(node, ast.Name)} - bound
    # six has functions of these names, which take the dict.
    calls = (node.func for node in nodes if isinstance(node, ast.Call) and not node.args)
    methods = {function.attr for function in calls if isinstance(function, ast.Attribute)}
    return bool(names & _OLD_NAMES or methods & _OLD_METHODS or _modules(nodes) & _OLD_MODULES)


def _to_python3(source: str) -> str:
    has_print_statement = not _PRINT_FUNCTION.search(source)
    pieces = []
    for indent, tokens in _lines(source):
        pieces.append(indent.expandtabs(8))
        pieces += _line(_without_tuple_lambdas(tokens), has_print_statement)
        pieces.append("\n")
    return "".join(pieces)


def _lines(source: str) -> Iterator[tuple[str, _Tokens]]:
    """Each logical line, without its comments."""
    indent = ""
    tokens: _Tokens = []
    depth = 0
    in_backticks = False
    for match in _TOKEN.finditer(source + "\n"):
        text = match[0]
        if text == "\n" and depth <= 0:
            yield indent, tokens
            indent = ""
            tokens = []
        elif match.lastgroup == "space" or text == "\n":
            if tokens:
                tokens[-1] += text
            else:
                indent += text
        elif text == "`":
            tokens += [")"] if in_backticks else [" repr", "("]
            in_backticks = not in_backticks
        elif match.lastgroup != "comment":
            depth += (text in _OPENING) - (text in _CLOSING)
            tokens.append(_token(match.lastgroup, text))
    if tokens:
        yield indent, tokens


def _token(kind: str | None, text: str) -> str:
    if kind == "number":
        text = text.rstrip("lL")
        return f"0o{text}" if re.fullmatch(r"0\d+", text) else text
    if kind == "string":
        body = text.lstrip("uUbBrR")
        prefix = text.removesuffix(body).lower()
        if "r" in prefix:
            return text.lstrip("uU")
        # Outside a unicode string, as in "C:\Users", these were no escapes.
        return text if "u" in prefix else prefix + re.sub(r"\\(.)", _plain_escape, body, flags=re.DOTALL)
    if text in _NOW_RESERVED:
        return f"{text}_"
    return "!=" if text == "<>" else text


def _plain_escape(escape: re.Match[str]) -> str:
    return f"\\{escape[0]}" if escape[1] in "uUN" else escape[0]


def _outermost(tokens: _Tokens, wanted: str) -> list[int]:
    """The places of this token that are in no bracket, nor among a lambda's parameters."""
    places = []
    depth = 0
    lambdas = 0
    for place, token in enumerate(map(str.strip, map(_unbroken, tokens))):
        depth -= token in _CLOSING
        if depth == 0 and token == wanted and not lambdas:
            places.append(place)
        elif depth == 0:
            lambdas += (token == "lambda") - (token == ":" and lambdas > 0)
        depth += token in _OPENING
    return places


def _unbroken(token: str) -> str:
    return token.replace("\\\n", "")


def _word(tokens: _Tokens, place: int) -> str:
    return _unbroken(tokens[place]).strip() if place < len(tokens) else ""


def _line(tokens: _Tokens, has_print_statement: bool) -> _Tokens:
    colons = _outermost(tokens, ":")
    if _word(tokens, 0) in _COMPOUND and colons:
        return _header(tokens[: colons[0] + 1]) + _line(tokens[colons[0] + 1 :], has_print_statement)
    ends = _outermost(tokens, ";")
    if ends:
        first = _statement(tokens[: ends[0]], has_print_statement)
        return [*first, tokens[ends[0]], *_line(tokens[ends[0] + 1 :], has_print_statement)]
    return _statement(tokens, has_print_statement)


def _header(tokens: _Tokens) -> _Tokens:
    commas = _outermost(tokens, ",")
    if _word(tokens, 0) == "except" and commas:
        return [*tokens[: commas[0]], " as ", *tokens[commas[0] + 1 :]]
    if _word(tokens, 0) == "def":
        return [*tokens[:3], *_without_tuples(tokens[3:-2]), *tokens[-2:]]
    return tokens


def _statement(tokens: _Tokens, has_print_statement: bool) -> _Tokens:
    keyword = _word(tokens, 0)
    commas = _outermost(tokens, ",")
    # What a model prints is of no account, so `print (a, b)` and `print >>log, a` may both become print(...).
    if keyword == "print" and has_print_statement:
        return ["print(", *tokens[2 if _word(tokens, 1) == ">>" else 1 :], ")"]
    if keyword == "exec" and _word(tokens, 1) != "(":
        scopes = _outermost(tokens, "in")[:1]
        return ["exec(", *("," if place in scopes else tokens[place] for place in range(1, len(tokens))), ")"]
    if keyword == "raise" and commas:
        return [*tokens[: commas[0]], "(", *tokens[commas[0] + 1 :], ")"]
    return tokens


def _without_tuple_lambdas(tokens: _Tokens) -> _Tokens:
    for start in reversed([place + 1 for place in range(len(tokens)) if _word(tokens, place) == "lambda"]):
        for end in _outermost(tokens[start:], ":")[:1]:
            tokens = [*tokens[:start], *_without_tuples(tokens[start : start + end]), *tokens[start + end :]]
    return tokens


def _without_tuples(parameters: _Tokens) -> _Tokens:
    """A parameter such as `(height, width)` gets a name that spells it out, for `unpacked` to read."""
    commas = _outermost(parameters, ",")
    result: _Tokens = []
    for start, end in zip([0, *(place + 1 for place in commas)], [*commas, len(parameters)], strict=True):
        parameter = parameters[start:end]
        if _word(parameter, 0) == "(":
            length = [*_outermost(parameter, "="), len(parameter)][0]
            pattern = "".join(parameter[:length])
            parameter = [f" _tuple_{pattern.encode().hex()}" + "\\\n" * pattern.count("\n"), *parameter[length:]]
        result += [*parameter, *parameters[end : end + 1]]
    return result


def unpacked(parameter: str) -> str | None:
    """The tuple that a parameter stands for, if it does."""
    spelled = re.fullmatch(r"_tuple_(28(?:[0-9a-f]{2})+)", parameter)
    return spelled and bytes.fromhex(spelled[1]).decode().strip()
