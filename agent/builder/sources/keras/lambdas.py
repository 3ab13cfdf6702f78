"""The functions of Lambda layers, which a Keras file keeps as the bytecode of the Python that saved it."""

import ast
import base64
import binascii
import contextlib
import dis
import struct
from collections.abc import Iterator
from pathlib import PureWindowsPath
from types import CellType
from typing import Any

import tensorflow as tf
from keras.src.utils import python_utils
from tf_keras.src.utils import generic_utils

from agent.builder.context import BuildContext
from agent.builder.sources.code import scripts
from agent.builder.sources.code.entry import parsed_modules
from agent.builder.sources.code.imports import Importer
from agent.builder.sources.compat.patches import Patches
from agent.builder.sources.keras.bytecode import Code, Unreadable, make_function, read_code
from model_contracts.release import OLD_SOURCE

# How `marshal` starts a code object since Python 3.11: a tag, five counts, then the bytecode's tag and length.
_CODE_HEADER = struct.Struct("<B20xBI")
# What these names mean in any file, for a Lambda whose own file is not in the folder.
USUAL_IMPORTS = {
    "tf": "tensorflow", "K": "keras.backend", "backend": "keras.backend", "keras": "keras", "np": "numpy",
    "math": "math",
}  # fmt: skip


def is_native(encoded: str) -> bool:
    """Whether this Python compiled it. Loading any other could crash the process."""
    try:
        data = base64.decodebytes(encoded.encode("ascii"))
        _, tag, size = _CODE_HEADER.unpack_from(data)
    except (UnicodeEncodeError, binascii.Error, struct.error):
        return False
    code = data[_CODE_HEADER.size : _CODE_HEADER.size + size]
    if tag & 0x7F != ord("s") or len(code) != size or size % 2 or dis.opmap["RESUME"] not in code[:32:2]:
        return False
    # Python blanks the cache slots of the bytecode that it is given. Another version has its slots in other places.
    nothing = bytes([dis.opmap["NOP"], 0])
    padded = code + nothing * 32
    filled = b"".join(padded[at : at + 2] if padded[at] else nothing for at in range(0, len(padded), 2))
    return (lambda: None).__code__.replace(co_code=filled).co_code == padded


def old_code(encoded: str) -> Code | None:
    """None unless it is another Python's, and can be interpreted."""
    if is_native(encoded):
        return None
    try:
        # Before 2.1, Keras kept each byte as the character of that number.
        return read_code(encoded.encode("latin-1") if "\0" in encoded else base64.b64decode(encoded))
    except (Unreadable, IndexError, UnicodeEncodeError, binascii.Error):
        return None


@contextlib.contextmanager
def interpreting(importer: Importer, context: BuildContext) -> Iterator[None]:
    """Has Keras load the Lambda layers of another Python."""

    def func_load(original: Any, code: Any, defaults: Any = None, closure: Any = None, globs: Any = None) -> Any:
        if isinstance(code, list | tuple):
            code, defaults, closure = code
        old = old_code(code)
        if old is None:
            return original((code, defaults, closure), globs=globs)
        context.features.add(OLD_SOURCE)
        function = make_function(old, _globals(old, importer), defaults or (), [*map(CellType, closure or ())])
        return tf.autograph.experimental.do_not_convert(function)

    with Patches() as patches:
        patches.wrap(generic_utils, "func_load", func_load)
        patches.wrap(python_utils, "func_load", func_load)
        yield


def _globals(code: Code, importer: Importer) -> dict[str, Any]:
    """Keras saves none of them. They come from the file that the function was compiled from, which is not run."""
    names = importer.builtins | (importer.python2.builtins() if code.is_python2 else {})
    wanted = code.global_names()
    for name in wanted & USUAL_IMPORTS.keys():
        names[name] = importer.builtins["__import__"](USUAL_IMPORTS[name], fromlist=["*"])
    path = PureWindowsPath(code.filename).with_suffix("").parts if code.filename.endswith(".py") else ()
    trees = {module: tree for module, tree in parsed_modules(importer.root) if isinstance(tree, ast.Module)}
    homes = [module for module in trees if module.split(".")[-1:] == list(path[-1:])]
    if len(homes) > 1:
        homes = [module for module in homes if module.split(".") == list(path[-module.count(".") - 1 :])]
    for module in sorted(homes, key=len)[-1:]:
        has_star = any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(trees[module]))
        needed = (wanted & scripts.defined_names(trees[module])) | (wanted - names.keys() if has_star else set())
        if needed - USUAL_IMPORTS.keys():
            defined = vars(importer.load_part(module, needed))
            names |= {name: defined[name] for name in needed & defined.keys()}
    return names
