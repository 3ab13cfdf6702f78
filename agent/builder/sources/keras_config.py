"""Looks through a Keras file's configuration for the code that it needs: custom objects and Lambda bytecode."""

import ast
import base64
import binascii
import dis
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agent.builder.code.entry import parsed_modules
from agent.builder.faults import listed
from model_contracts.errors import ContractError

_KINDS = ("layers", "models", "activations", "initializers", "regularizers", "constraints")
_NAMING_KEYS = ("class_name", "activation", "recurrent_activation")
# How `marshal` starts a code object since Python 3.11: a tag, five counts, then the bytecode's tag and length.
_CODE_HEADER = struct.Struct("<B20xBI")


def _tables(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict):
        yield config
        yield from _tables([value for key, value in config.items() if key != "compile_config"])
    elif isinstance(config, list):
        for each in config:
            yield from _tables(each)


def foreign_names(config: Any, library: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each class or function that is not Keras's own, and the table that names it."""
    for table in _tables(config):
        names = [table.get(key) for key in _NAMING_KEYS]
        if table.get("class_name") == "function":
            names = [table.get("config")]
        if table.get("function_type") == "function":
            names = [table.get("function")]
        elsewhere = not str(table.get("module") or "keras").startswith(("keras", "tf_keras", "builtins"))
        for name in (name for name in names if isinstance(name, str) and not name.startswith("__")):
            if elsewhere or not any(hasattr(getattr(library, kind), name) for kind in _KINDS):
                yield name, table


def custom_objects(config: Any, library: Any, root: Path) -> dict[str, tuple[str, str]]:
    """For each foreign name that the folder defines: its module, and its name there."""
    defined: dict[str, list[str]] = {}
    for module, tree in parsed_modules(root):
        for node in tree.body if isinstance(tree, ast.Module) else ():
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                defined.setdefault(node.name, []).append(module)
    found = {}
    for saved, table in foreign_names(config, library):
        if (name := saved.rpartition(">")[2]) in defined:
            found[saved] = (_choose(name, defined[name], table.get("module")), name)
            if table.get("registered_name") not in (None, "function"):
                found[table["registered_name"]] = found[saved]
    return found


def name_activations(config: Any) -> None:
    """Late releases of Keras 2 write a custom activation to .h5 in a form that they cannot read back."""
    for table in _tables(config):
        for key in _NAMING_KEYS[1:]:
            if isinstance(table.get(key), dict) and table[key].get("class_name") == "function":
                table[key] = table[key]["config"]


def _choose(name: str, modules: list[str], saved_module: str | None) -> str:
    if saved_module in modules:
        return str(saved_module)
    if len(set(modules)) > 1:
        raise ContractError(f"The Keras file needs {name!r}, which {listed(modules)} all define. Keep one.")
    return modules[0]


def lambda_modules(config: Any) -> set[str]:
    """The modules whose globals the Lambda layers of a Keras 2 file use."""
    return {
        table["module"] for table in _tables(config) if table.get("function_type") == "lambda" and table.get("module")
    }


def foreign_lambdas(config: Any) -> list[str]:
    """The Lambda layers whose bytecode this Python cannot run. Loading it could crash the process."""
    found = []
    for layer in _tables(config):
        if layer.get("class_name") == "Lambda" and not all(map(_is_native, _bytecodes(layer["config"]))):
            found.append(layer["config"].get("name", "lambda"))
    return found


def refuse_foreign_lambdas(config: Any, file: str, weights: str | None = None) -> None:
    if layers := foreign_lambdas(config):
        raise ContractError(
            f"{file} holds Lambda bytecode from another Python (layer {listed(layers)}), which Python "
            f"{sys.version_info.major}.{sys.version_info.minor} cannot run. Put the source that builds it in the "
            f'folder, and under [graph] write entry = "module:function" and weights = "{weights or file}" '
            "in place of file."
        )


def _bytecodes(layer: dict[str, Any]) -> Iterator[str]:
    for key in ("function", "output_shape"):
        value = layer.get(key)
        if isinstance(value, dict) and value.get("class_name") == "__lambda__":
            value = value["config"].get("code") or value["config"]["value"]
        elif layer.get(f"{key}_type") != "lambda":
            continue
        if isinstance(value, dict):
            value = value["items"]
        yield value if isinstance(value, str) else (value or [""])[0]


def _is_native(encoded: str) -> bool:
    try:
        data = base64.decodebytes(encoded.encode("ascii"))
        _, tag, size = _CODE_HEADER.unpack_from(data)
    except (UnicodeEncodeError, binascii.Error, struct.error):
        return False
    code = data[_CODE_HEADER.size : _CODE_HEADER.size + size]
    if tag & 0x7F != ord("s") or len(code) != size or size % 2 or dis.opmap["RESUME"] not in code[:32:2]:
        return False
    # Python blanks the cache slots of the bytecode that it is given. Another version has instructions in some of them.
    padded = code + bytes([dis.opmap["NOP"], 0]) * 32
    return (lambda: None).__code__.replace(co_code=padded).co_code == padded
