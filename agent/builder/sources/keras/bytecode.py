"""Runs the functions that other Pythons compiled, from 2.7 to 3.13, as a Keras file keeps those of its Lambda layers.

Today's Python can neither load nor run them. The source in the folder is no safe substitute, since it may have been
edited after the model was saved. So the bytecode itself is interpreted, for the instructions that such small functions
use: expressions, assignments, imports, `if`, `for` and comprehensions. A function with any other is not accepted.
"""

import inspect
import io
import operator
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CellType
from typing import Any

from agent.builder.sources.compat.python2 import Python2Semantics
from agent.builder.sources.keras import later_bytecode

_OLD = Python2Semantics()
_UNARY: dict[int, Callable[[Any], Any]] = {
    10: operator.pos, 11: operator.neg, 12: operator.not_, 15: operator.invert, 68: iter,
}  # fmt: skip
_BINARY: dict[int, Callable[[Any, Any], Any]] = {
    16: operator.matmul, 17: operator.imatmul, 19: operator.pow, 20: operator.mul, 21: _OLD.divide,
    22: operator.mod, 23: operator.add, 24: operator.sub, 25: operator.getitem, 26: operator.floordiv,
    27: operator.truediv, 28: operator.ifloordiv, 29: operator.itruediv, 55: operator.iadd, 56: operator.isub,
    57: operator.imul, 58: _OLD.divide_in_place, 59: operator.imod, 62: operator.lshift, 63: operator.rshift,
    64: operator.and_, 65: operator.xor, 66: operator.or_, 67: operator.ipow, 75: operator.ilshift,
    76: operator.irshift, 77: operator.iand, 78: operator.ixor, 79: operator.ior,
}  # fmt: skip
_COMPARISONS: tuple[Callable[[Any, Any], Any], ...] = (
    operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge, lambda a, b: a in b,
    lambda a, b: a not in b, operator.is_, operator.is_not,
)  # fmt: skip
# Instructions by their numbers, under the names that `dis` has for them.
_ALWAYS = {
    **dict.fromkeys(_UNARY, "UNARY"), **dict.fromkeys(_BINARY, "BINARY"), 1: "POP_TOP", 2: "ROT_TWO", 3: "ROT_THREE",
    4: "DUP_TOP", 9: "NOP", 60: "STORE_SUBSCR", 83: "RETURN_VALUE", 86: "YIELD_VALUE", 87: "NOP",
    92: "UNPACK_SEQUENCE", 93: "FOR_ITER", 100: "LOAD_CONST", 102: "BUILD_TUPLE", 103: "BUILD_LIST", 106: "LOAD_ATTR",
    107: "COMPARE_OP", 108: "IMPORT_NAME", 109: "IMPORT_FROM", 110: "JUMP", 111: "JUMP_IF_FALSE_OR_POP",
    112: "JUMP_IF_TRUE_OR_POP", 113: "JUMP", 114: "POP_JUMP_IF_FALSE", 115: "POP_JUMP_IF_TRUE", 116: "LOAD_GLOBAL",
    120: "NOP", 124: "LOAD_FAST", 125: "STORE_FAST", 130: "RAISE_VARARGS", 133: "BUILD_SLICE", 135: "LOAD_CLOSURE",
    136: "LOAD_DEREF", 137: "STORE_DEREF",
}  # fmt: skip
_BEFORE_3_6 = {**_ALWAYS, 131: "CALL_WITH_PAIRS", 132: "MAKE_WITH_DEFAULTS", 134: "MAKE_CLOSURE"}
_PYTHON_2 = {
    **_BEFORE_3_6, 30: "SLICE", 31: "SLICE", 32: "SLICE", 33: "SLICE", 71: "POP_TOP", 72: "NOP", 94: "LIST_APPEND",
}  # fmt: skip
_PYTHON_3_5 = {**_BEFORE_3_6, 145: "LIST_APPEND"}
_PYTHON_3_6 = {
    **_ALWAYS, 74: "LOAD_ASSERTION_ERROR", 82: "LIST_TO_TUPLE", 117: "IS_OP", 118: "CONTAINS_OP", 129: "NOP",
    131: "CALL_FUNCTION", 132: "MAKE_FUNCTION", 141: "CALL_FUNCTION_KW", 142: "CALL_FUNCTION_EX", 144: "EXTENDED_ARG",
    145: "LIST_APPEND", 160: "LOAD_ATTR", 161: "CALL_FUNCTION", 162: "LIST_EXTEND",
}  # fmt: skip
_FIRST_WITH_ARGUMENT = 90
_RELATIVE_JUMPS = (93, 110)
_ABSOLUTE_JUMPS = (111, 112, 113, 114, 115)
# From 3.11 on, the marks of a variable that inner functions use, and of one that an outer function owns.
_CELL = 0x40
_FREE = 0x80
# What Python 3.12 and later put beside a function that takes no `self`.
_NULL = object()


class Unreadable(ValueError):
    """It is of a later Python, or damaged, or uses an instruction that is not interpreted."""


@dataclass(frozen=True)
class Instruction:
    name: str
    number: int
    # A jump's is the offset that it leads to.
    argument: int
    next: int


@dataclass(frozen=True)
class Code:
    is_python2: bool
    # By their offsets.
    instructions: dict[int, Instruction]
    constants: tuple[Any, ...]
    names: tuple[str, ...]
    variables: tuple[str, ...]
    cell_variables: tuple[str, ...]
    parameter_count: int
    flags: int
    filename: str
    name: str

    def global_names(self) -> set[str]:
        own = {self.names[each.argument] for each in self.instructions.values() if each.name == "LOAD_GLOBAL"}
        return own.union(*(each.global_names() for each in self.constants if isinstance(each, Code)))


def read_code(data: bytes) -> Code:
    """From what `marshal.dumps` gave."""
    try:
        code = _Reader(data).read()
    except (struct.error, LookupError, TypeError, ValueError, RecursionError) as error:
        raise Unreadable from error
    if not isinstance(code, Code):
        raise Unreadable
    return code


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._stream = io.BytesIO(data)
        # Python 3 marks the outermost object as one that others may refer to.
        self._is_python2 = data[:1] == b"c"
        # How many numbers a code object starts with: its bytecode's tag comes after them.
        self._counts = 4 if self._is_python2 else 5 if data[21] & 0x7F == ord("s") else 6
        self._referred: list[Any] = []

    def _unpack(self, layout: str) -> Any:
        return struct.unpack(f"<{layout}", self._stream.read(struct.calcsize(f"<{layout}")))[0]

    def read(self, as_bytes: bool = False) -> Any:
        tag = self._unpack("B")
        place = len(self._referred)
        is_referred = tag & 0x80 or (self._is_python2 and tag == ord("t"))
        if is_referred:
            self._referred.append(None)
        value = self._value(chr(tag & 0x7F))
        if is_referred:
            self._referred[place] = value
        return value.decode() if self._is_python2 and isinstance(value, bytes) and not as_bytes else value

    def _value(self, tag: str) -> Any:
        if tag in "NFT.":
            return {"N": None, "F": False, "T": True, ".": ...}[tag]
        if tag in "iIg":
            return self._unpack({"i": "i", "I": "q", "g": "d"}[tag])
        if tag == "l":
            count = self._unpack("i")
            return sum(self._unpack("H") << 15 * place for place in range(abs(count))) * (-1 if count < 0 else 1)
        if tag in "stuaAzZ":
            data = self._unpack(f"{self._unpack('B' if tag in 'zZ' else 'I')}s")
            return data if tag == "s" or self._is_python2 else data.decode()
        if tag in "()>":
            members = tuple(self.read() for _ in range(self._unpack("B" if tag == ")" else "I")))
            return frozenset(members) if tag == ">" else members
        if tag in "rR":
            return self._referred[self._unpack("I")]
        if tag == "c":
            return self._code()
        raise Unreadable

    def _code(self) -> Code:
        parameter_count, *others, flags = (self._unpack("i") for _ in range(self._counts))
        bytecode = self.read(as_bytes=True)
        constants, names, variables, free_variables = (self.read() for _ in range(4))
        # From 3.11 on, the number of variables is left out.
        has_keyword_only = not self._is_python2 and others[-2 if isinstance(free_variables, bytes) else -3]
        if has_keyword_only or not isinstance(bytecode, bytes):
            raise Unreadable
        # From 3.11 on, each variable's marks stand in the place of the free variables.
        if isinstance(free_variables, bytes):
            return self._later_code(bytecode, constants, names, variables, free_variables, parameter_count, flags)
        cells, filename, name = (self.read() for _ in range(3))
        self._unpack("i")
        lines = self.read(as_bytes=True)
        # Only the table of lines tells 3.10, whose jumps count instructions, from 3.9: it covers all the bytecode.
        jump_unit = 2 if self._counts == 6 and sum(lines[::2]) == len(bytecode) else 1
        instructions = dict(self._instructions(bytecode, jump_unit))
        return Code(
            self._is_python2, instructions, constants, names, variables, cells, parameter_count, flags, filename, name
        )

    def _later_code(
        self, bytecode: bytes, constants: Any, names: Any, variables: Any, marks: bytes, count: int, flags: int
    ) -> Code:
        filename, name, _ = (self.read() for _ in range(3))
        # The first line, and the tables of lines and of exceptions.
        self._unpack("i")
        self.read()
        self.read()
        shared = [index for index, mark in enumerate(marks) if mark & (_CELL | _FREE)]
        steps = later_bytecode.translate(bytecode, shared)
        instructions = {offset: Instruction(*step, end) for offset, step, end in steps}
        cells = tuple(variables[index] for index in shared if marks[index] & _CELL)
        return Code(False, instructions, constants, names, variables, cells, count, flags, filename, name)

    def _instructions(self, bytecode: bytes, jump_unit: int) -> Iterator[tuple[int, Instruction]]:
        # Before 3.6 the last instruction, a return, had no argument after it.
        is_wordcode = not self._is_python2 and _ALWAYS.get(bytecode[-1]) != "RETURN_VALUE"
        known = _PYTHON_2 if self._is_python2 else _PYTHON_3_6 if is_wordcode else _PYTHON_3_5
        offset = 0
        extension = 0
        while offset < len(bytecode):
            number = bytecode[offset]
            if number not in known:
                raise Unreadable
            end = offset + (2 if is_wordcode else 3 if number >= _FIRST_WITH_ARGUMENT else 1)
            argument = extension + int.from_bytes(bytecode[offset + 1 : end], "little")
            extension = argument << 8 if known[number] == "EXTENDED_ARG" else 0
            if number in _RELATIVE_JUMPS + _ABSOLUTE_JUMPS:
                argument = argument * jump_unit + (end if number in _RELATIVE_JUMPS else 0)
            yield offset, Instruction(known[number], number, argument, end)
            offset = end


def make_function(
    code: Code, names: Mapping[str, Any], defaults: Sequence[Any] = (), closure: Sequence[CellType] = ()
) -> Callable[..., Any]:
    """`names` holds its globals and the built-in functions."""
    # A comprehension's parameter is called ".0".
    declared = [name.replace(".", "_") for name in code.variables]
    values = [inspect.Parameter.empty] * (code.parameter_count - len(defaults)) + list(defaults)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind, default=value) for name, value in zip(declared, values, strict=False)]
    if code.flags & inspect.CO_VARARGS:
        parameters.append(inspect.Parameter(declared[len(parameters)], inspect.Parameter.VAR_POSITIONAL))
    if code.flags & inspect.CO_VARKEYWORDS:
        parameters.append(inspect.Parameter(declared[len(parameters)], inspect.Parameter.VAR_KEYWORD))
    signature = inspect.Signature(parameters)

    def function(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        variables = dict(zip(code.variables, bound.arguments.values(), strict=False))
        cells = [CellType(variables[name]) if name in variables else CellType() for name in code.cell_variables]
        return _Frame(code, names, variables, [*cells, *closure]).run()

    function.__name__ = code.name
    # Keras reads it to decide whether to pass a mask.
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


class _Frame:
    def __init__(self, code: Code, names: Mapping[str, Any], variables: dict[str, Any], cells: list[CellType]) -> None:
        self._code = code
        self._names = names
        self._variables = variables
        self._cells = cells
        self._stack: list[Any] = []
        # A generator is run to its end at once.
        self._yielded: list[Any] = []

    def run(self) -> Any:
        instruction = self._code.instructions[0]
        while instruction.name != "RETURN_VALUE":
            jumps = self._step(instruction)
            instruction = self._code.instructions[instruction.argument if jumps else instruction.next]
        return iter(self._yielded) if self._code.flags & inspect.CO_GENERATOR else self._stack.pop()

    def _pop(self, count: int) -> list[Any]:
        """In the order in which they were pushed."""
        return [self._stack.pop() for _ in range(count)][::-1]

    def _step(self, instruction: Instruction) -> bool:
        """Returns whether it jumps."""
        stack = self._stack
        argument = instruction.argument
        match instruction.name:
            case "JUMP":
                return True
            case "POP_JUMP_IF_TRUE" | "POP_JUMP_IF_FALSE":
                return bool(stack.pop()) == ("TRUE" in instruction.name)
            case "POP_JUMP_IF_NONE" | "POP_JUMP_IF_NOT_NONE":
                return (stack.pop() is None) != ("NOT" in instruction.name)
            case "SWAP":
                stack[-1], stack[-argument] = stack[-argument], stack[-1]
            case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
                if bool(stack[-1]) == ("TRUE" in instruction.name):
                    return True
                stack.pop()
            case "FOR_ITER":
                try:
                    stack.append(next(stack[-1]))
                except StopIteration:
                    stack.pop()
                    return True
            case "POP_TOP":
                stack.pop()
            case "ROT_TWO" | "ROT_THREE":
                *below, top = self._pop(instruction.number)
                stack += [top, *below]
            case "UNPACK_SEQUENCE":
                members = list(stack.pop())
                if len(members) != argument:
                    raise ValueError(f"{len(members)} values cannot be unpacked into {argument}")
                stack += reversed(members)
            case "STORE_FAST":
                self._variables[self._code.variables[argument]] = stack.pop()
            case "STORE_DEREF":
                self._cells[argument].cell_contents = stack.pop()
            case "STORE_SUBSCR":
                value, owner, key = self._pop(3)
                owner[key] = value
            case "LIST_APPEND" | "LIST_EXTEND":
                value = stack.pop()
                stack[-argument].extend([value] if instruction.name == "LIST_APPEND" else value)
            case "YIELD_VALUE":
                self._yielded.append(stack[-1])
            case "RAISE_VARARGS":
                raise self._pop(argument)[0]
            case "NOP" | "EXTENDED_ARG":
                pass
            case _:
                value = self._value(instruction)
                stack.append(value)
        return False

    def _value(self, instruction: Instruction) -> Any:
        """Of an instruction that pushes one."""
        code = self._code
        stack = self._stack
        argument = instruction.argument
        match instruction.name:
            case "DUP_TOP":
                return stack[-1]
            case "COPY":
                return stack[-argument]
            case "PUSH_NULL":
                return _NULL
            case "LOAD_FAST_AND_CLEAR":
                return self._variables.pop(code.variables[argument], _NULL)
            case "CALL" | "CALL_KW" | "CALL_EX":
                return self._later_call(instruction)
            case "LOAD_CONST":
                return code.constants[argument]
            case "LOAD_FAST":
                return self._variables[code.variables[argument]]
            case "LOAD_CLOSURE":
                return self._cells[argument]
            case "LOAD_DEREF":
                return self._cells[argument].cell_contents
            case "LOAD_GLOBAL":
                if code.names[argument] not in self._names:
                    raise NameError(
                        f"a Lambda layer uses {code.names[argument]!r}. Put {code.filename}, which defines it, in the "
                        "model folder"
                    )
                return self._names[code.names[argument]]
            case "LOAD_ASSERTION_ERROR":
                return AssertionError
            case "LOAD_ATTR":
                return getattr(stack.pop(), code.names[argument])
            case "IMPORT_NAME":
                _, members = self._pop(2)
                return self._names["__import__"](code.names[argument], fromlist=members)
            case "IMPORT_FROM":
                return getattr(stack[-1], code.names[argument])
            case "UNARY":
                return _UNARY[instruction.number](stack.pop())
            case "BINARY":
                return _BINARY[instruction.number](*self._pop(2))
            case "COMPARE_OP" | "CONTAINS_OP" | "IS_OP":
                first = {"COMPARE_OP": 0, "CONTAINS_OP": 6, "IS_OP": 8}[instruction.name]
                return _COMPARISONS[first + argument](*self._pop(2))
            case "SLICE":
                # Its number says which ends it has.
                stop = stack.pop() if instruction.number in (32, 33) else None
                start = stack.pop() if instruction.number in (31, 33) else None
                return stack.pop()[start:stop]
            case "BUILD_SLICE":
                return slice(*self._pop(argument))
            case "BUILD_TUPLE":
                return tuple(self._pop(argument))
            case "BUILD_LIST":
                return self._pop(argument)
            case "LIST_TO_TUPLE":
                return tuple(stack.pop())
            case "MAKE_FUNCTION" | "MAKE_WITH_DEFAULTS" | "MAKE_CLOSURE":
                return self._function(instruction)
        return self._call(instruction)

    def _function(self, instruction: Instruction) -> Any:
        code, *_ = self._pop(1 if self._code.is_python2 else 2)
        if instruction.name == "MAKE_FUNCTION":
            closure, _, _, defaults = (self._stack.pop() if instruction.argument & bit else () for bit in (8, 4, 2, 1))
        else:
            closure = self._stack.pop() if instruction.name == "MAKE_CLOSURE" else ()
            defaults = self._pop(instruction.argument)
        return make_function(code, self._names, defaults, closure)

    def _later_call(self, instruction: Instruction) -> Any:
        names = self._stack.pop() if instruction.name == "CALL_KW" else ()
        if instruction.name == "CALL_EX":
            keywords = self._stack.pop() if instruction.argument & 1 else {}
            arguments = self._stack.pop()
        else:
            keywords = dict(zip(names, self._pop(len(names)), strict=True))
            arguments = self._pop(instruction.argument - len(names))
        function, *first = (each for each in self._pop(2) if each is not _NULL)
        return function(*first, *arguments, **keywords)

    def _call(self, instruction: Instruction) -> Any:
        count = instruction.argument
        keywords: dict[str, Any] = {}
        if instruction.name == "CALL_FUNCTION_EX":
            keywords = self._stack.pop() if count & 1 else {}
            function, arguments = self._pop(2)
            return function(*arguments, **keywords)
        if instruction.name == "CALL_FUNCTION_KW":
            names = self._stack.pop()
            keywords = dict(zip(names, self._pop(len(names)), strict=True))
            count -= len(names)
        elif instruction.name == "CALL_WITH_PAIRS":
            named, count = divmod(count, 256)
            pairs = self._pop(2 * named)
            keywords = dict(zip(pairs[::2], pairs[1::2], strict=True))
        function, *arguments = self._pop(count + 1)
        return function(*arguments, **keywords)
