"""Translates the instructions of Python 3.12 and 3.13 into those that `bytecode` interprets.

These Pythons fused some pairs of instructions, so one becomes at most two, which take its two bytes as their offsets.
They also call differently: below the arguments lie two values, the function and either a null or its first argument.
"""

from collections.abc import Iterator

# An instruction's name, its number in Python 3.10 where that tells it from its kin, and its argument.
Step = tuple[str, int, int]

_PYTHON_3_12 = {
    1: "POP_TOP", 2: "PUSH_NULL", 4: "END_FOR", 9: "NOP", 11: "UNARY_NEGATIVE", 12: "UNARY_NOT", 15: "UNARY_INVERT",
    25: "BINARY_SUBSCR", 26: "BINARY_SLICE", 60: "STORE_SUBSCR", 68: "GET_ITER", 74: "LOAD_ASSERTION_ERROR",
    75: "RETURN_GENERATOR", 83: "RETURN_VALUE", 92: "UNPACK_SEQUENCE", 93: "FOR_ITER", 99: "SWAP", 100: "LOAD_CONST",
    102: "BUILD_TUPLE", 103: "BUILD_LIST", 106: "LOAD_ATTR", 107: "COMPARE_OP", 108: "IMPORT_NAME", 109: "IMPORT_FROM",
    110: "JUMP_FORWARD", 114: "POP_JUMP_IF_FALSE", 115: "POP_JUMP_IF_TRUE", 116: "LOAD_GLOBAL", 117: "IS_OP",
    118: "CONTAINS_OP", 119: "RERAISE", 120: "COPY", 121: "RETURN_CONST", 122: "BINARY_OP", 124: "LOAD_FAST",
    125: "STORE_FAST", 127: "LOAD_FAST", 128: "POP_JUMP_IF_NOT_NONE", 129: "POP_JUMP_IF_NONE", 130: "RAISE_VARARGS",
    132: "MAKE_FUNCTION", 133: "BUILD_SLICE", 135: "MAKE_CELL", 136: "LOAD_FAST", 137: "LOAD_DEREF", 138: "STORE_DEREF",
    140: "JUMP_BACKWARD", 142: "CALL_FUNCTION_EX", 143: "LOAD_FAST_AND_CLEAR", 144: "EXTENDED_ARG", 145: "LIST_APPEND",
    149: "COPY_FREE_VARS", 150: "YIELD_VALUE", 151: "RESUME", 162: "LIST_EXTEND", 171: "CALL", 172: "KW_NAMES",
    173: "CALL_INTRINSIC_1",
}  # fmt: skip
_PYTHON_3_13 = {
    4: "BINARY_SLICE", 5: "BINARY_SUBSCR", 11: "END_FOR", 19: "GET_ITER", 23: "LOAD_ASSERTION_ERROR",
    26: "MAKE_FUNCTION", 30: "NOP", 32: "POP_TOP", 34: "PUSH_NULL", 35: "RETURN_GENERATOR", 36: "RETURN_VALUE",
    39: "STORE_SUBSCR", 40: "TO_BOOL", 41: "UNARY_INVERT", 42: "UNARY_NEGATIVE", 43: "UNARY_NOT", 45: "BINARY_OP",
    47: "BUILD_LIST", 50: "BUILD_SLICE", 52: "BUILD_TUPLE", 53: "CALL", 54: "CALL_FUNCTION_EX", 55: "CALL_INTRINSIC_1",
    57: "CALL_KW", 58: "COMPARE_OP", 59: "CONTAINS_OP", 61: "COPY", 62: "COPY_FREE_VARS", 71: "EXTENDED_ARG",
    72: "FOR_ITER", 74: "IMPORT_FROM", 75: "IMPORT_NAME", 76: "IS_OP", 77: "JUMP_BACKWARD", 79: "JUMP_FORWARD",
    80: "LIST_APPEND", 81: "LIST_EXTEND", 82: "LOAD_ATTR", 83: "LOAD_CONST", 84: "LOAD_DEREF", 85: "LOAD_FAST",
    86: "LOAD_FAST_AND_CLEAR", 87: "LOAD_FAST", 88: "LOAD_FAST_LOAD_FAST", 91: "LOAD_GLOBAL", 94: "MAKE_CELL",
    97: "POP_JUMP_IF_FALSE", 98: "POP_JUMP_IF_NONE", 99: "POP_JUMP_IF_NOT_NONE", 100: "POP_JUMP_IF_TRUE",
    101: "RAISE_VARARGS", 102: "RERAISE", 103: "RETURN_CONST", 106: "SET_FUNCTION_ATTRIBUTE", 109: "STORE_DEREF",
    110: "STORE_FAST", 111: "STORE_FAST_LOAD_FAST", 112: "STORE_FAST_STORE_FAST", 115: "SWAP", 117: "UNPACK_SEQUENCE",
    118: "YIELD_VALUE", 149: "RESUME",
}  # fmt: skip
# Cells exist before a function starts, whatever tests a value converts it, and no exception is caught.
_IDLE = (
    "COPY_FREE_VARS", "END_FOR", "EXTENDED_ARG", "MAKE_CELL", "RERAISE", "RESUME", "SET_FUNCTION_ATTRIBUTE", "TO_BOOL",
)  # fmt: skip
_UNARY = {"UNARY_NEGATIVE": 11, "UNARY_NOT": 12, "UNARY_INVERT": 15, "GET_ITER": 68}
# By the argument of BINARY_OP, the instruction that each operator once had.
_BINARY = (23, 64, 26, 62, 16, 20, 22, 66, 19, 63, 24, 27, 65, 55, 77, 28, 75, 17, 57, 59, 79, 67, 76, 56, 29, 78)
_SUBSCRIPT = ("BINARY", 25, 0)
_NULL = ("PUSH_NULL", 0, 0)
_INTRINSICS = {3: ("NOP", 0, 0), 5: ("UNARY", 10, 0), 6: ("LIST_TO_TUPLE", 0, 0)}


def translate(bytecode: bytes, cells: list[int]) -> Iterator[tuple[int, Step, int]]:
    """Each step with its offset and the next one's. Raises LookupError at an instruction that is not interpreted.

    `cells` has the numbers of the variables that are shared with other functions.
    """
    # A zero is room for the interpreter's own caches.
    offsets = [offset for offset in range(0, len(bytecode), 2) if bytecode[offset]]
    # Only Python 3.12 has this number, which it uses at the start of every function.
    is_3_12 = 151 in bytecode[::2]
    table = _PYTHON_3_12 if is_3_12 else _PYTHON_3_13
    names = [table[bytecode[offset]] for offset in offsets]
    argument = 0
    for index, (offset, end) in enumerate(zip(offsets, [*offsets[1:], len(bytecode)], strict=True)):
        name = names[index]
        previous = names[index - 1]
        argument = bytecode[offset + 1] + (argument << 8 if previous == "EXTENDED_ARG" else 0)
        if name == "CALL" and previous == "KW_NAMES":
            name = "CALL_KW"
        if name == "MAKE_FUNCTION" and not is_3_12:
            argument = 0
            while names[index + 1] == "SET_FUNCTION_ATTRIBUTE":
                index += 1
                argument |= bytecode[offsets[index] + 1]
        first, *second = _steps(name, argument, end, cells, is_3_12)
        yield offset, first, offset + 1 if second else end
        yield from ((offset + 1, step, end) for step in second)


def _steps(name: str, argument: int, end: int, cells: list[int], is_3_12: bool) -> list[Step]:
    def load(variable: int) -> Step:
        return ("LOAD_CLOSURE", 0, cells.index(variable)) if variable in cells else ("LOAD_FAST", 0, variable)

    def store(variable: int) -> Step:
        if variable in cells:
            raise LookupError("a function inside a comprehension uses its variable")
        return ("STORE_FAST", 0, variable)

    high, low = divmod(argument, 16)
    match name:
        case _ if name in _IDLE:
            return [("NOP", 0, 0)]
        case _ if name in _UNARY:
            return [("UNARY", _UNARY[name], 0)]
        case "BINARY_OP":
            return [("BINARY", _BINARY[argument], 0)]
        case "BINARY_SUBSCR":
            return [_SUBSCRIPT]
        case "BINARY_SLICE":
            return [("BUILD_SLICE", 0, 2), _SUBSCRIPT]
        case "COMPARE_OP":
            return [(name, 0, argument >> (4 if is_3_12 else 5))]
        case "CALL_INTRINSIC_1":
            return [_INTRINSICS[argument]]
        case "LOAD_GLOBAL" if is_3_12 and argument & 1:
            return [_NULL, (name, 0, argument >> 1)]
        case "LOAD_GLOBAL" | "LOAD_ATTR":
            return [(name, 0, argument >> 1), *([_NULL] if argument & 1 else [])]
        case "LOAD_FAST":
            return [load(argument)]
        case "STORE_FAST":
            return [store(argument)]
        case "LOAD_FAST_LOAD_FAST":
            return [load(high), load(low)]
        case "STORE_FAST_LOAD_FAST":
            return [store(high), load(low)]
        case "STORE_FAST_STORE_FAST":
            return [store(high), store(low)]
        case "LOAD_DEREF" | "STORE_DEREF":
            return [(name, 0, cells.index(argument))]
        case "KW_NAMES":
            return [("LOAD_CONST", 0, argument)]
        case "RETURN_CONST":
            return [("LOAD_CONST", 0, argument), ("RETURN_VALUE", 0, 0)]
        case "RETURN_GENERATOR":
            return [_NULL]
        case "MAKE_FUNCTION":
            # In the place of its name.
            return [_NULL, (name, 0, argument)]
        case "CALL_FUNCTION_EX":
            return [("CALL_EX", 0, argument)]
        case "JUMP_FORWARD" | "JUMP_BACKWARD":
            return [("JUMP", 0, end + 2 * (argument if name == "JUMP_FORWARD" else -argument))]
        case "FOR_ITER":
            # Python skips the instructions that end the loop.
            return [(name, 0, end + 2 * argument + (2 if is_3_12 else 4))]
        case _ if name.startswith("POP_JUMP"):
            return [(name, 0, end + 2 * argument)]
    return [(name, 0, argument)]
