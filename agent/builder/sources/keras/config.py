"""Looks through a Keras file's configuration for the code and files that it needs, and mends what Keras cannot read."""

import ast
import sys
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import keras

from agent.builder.faults import listed
from agent.builder.sources.code.entry import parsed_modules
from agent.builder.sources.keras.lambdas import is_native, old_code
from model_contracts.errors import ContractError

_KINDS = ("layers", "models", "activations", "initializers", "regularizers", "constraints")
_LOOKUPS = ("StringLookup", "IntegerLookup", "TextVectorization")
_WITH_BYTECODE = ("Lambda", "Merge")
_NAMING_KEYS = ("class_name", "activation", "recurrent_activation")


def _tables(config: Any) -> Iterator[dict[str, Any]]:
    if isinstance(config, dict):
        yield config
        yield from _tables([value for key, value in config.items() if key != "compile_config"])
    elif isinstance(config, list):
        for each in config:
            yield from _tables(each)


def settings(config: Any, *classes: str) -> list[dict[str, Any]]:
    """The arguments of each object that is of one of these classes."""
    return [table["config"] for table in _tables(config) if table.get("class_name") in classes and "config" in table]


def vocabularies(config: Any) -> list[str]:
    """The paths of the files that lookup layers read."""
    return [layer["vocabulary"] for layer in settings(config, *_LOOKUPS) if isinstance(layer.get("vocabulary"), str)]


def refuse_lost_vocabularies(config: Any, file: str) -> None:
    """Outside a .keras file, Keras 3 keeps neither a vocabulary that it learnt nor, of late, the path of one."""
    layers = [layer.get("name", "") for layer in settings(config, *_LOOKUPS) if layer.get("vocabulary") is None]
    if layers:
        raise ContractError(
            f"{file} neither holds nor names the vocabulary of the layer {listed(layers)}. Save the model as a .keras "
            "file, or hand over its source as graph.entry, with the vocabulary's file in the folder."
        )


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
        # A registered object is saved as "package>name".
        name = saved.rpartition(">")[2]
        if name in defined:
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


def name_input_types(config: Any) -> None:
    """Keras 1 gave the type of its input to the first layer, whatever its class."""
    for table in _tables(config):
        layer = table.get("config")
        if isinstance(layer, dict) and "batch_input_shape" in layer and "input_dtype" in layer:
            dtype = layer.pop("input_dtype")
            if table.get("class_name") == "InputLayer":
                layer["dtype"] = dtype


def name_modules(config: Any, custom: Container[str] = ()) -> bool:
    """Say where Keras 3's own classes are, if it cannot read them back from an .h5 otherwise. Return whether any is.

    With no module, an operation such as `x / 2` is unknown, or is taken for the layer of its name. A layer loses an
    `axis` that is not a single number.
    """
    operations = {kind.__name__: kind for kind in _operations(keras.Operation)}
    named = False
    for table in _tables(config):
        name = table.get("class_name")
        layer = table.get("config")
        if not isinstance(name, str) or not isinstance(layer, dict) or "module" in table or name in custom:
            continue
        # Every layer's configuration has this key, and no operation's.
        if "inbound_nodes" in table and "trainable" not in layer and name in operations:
            table.update(module=operations[name].__module__, registered_name=name)
        elif hasattr(keras.layers, name) and not isinstance(layer.get("axis", 0), int):
            table.update(module="keras.layers", registered_name=None)
        named |= "module" in table
    return named


def _operations(base: Any) -> Iterator[type]:
    for kind in base.__subclasses__():
        if kind.__module__.startswith("keras.") and not issubclass(kind, keras.Layer):
            yield kind
            yield from _operations(kind)


def _choose(name: str, modules: list[str], saved_module: str | None) -> str:
    if saved_module in modules:
        return str(saved_module)
    if len(set(modules)) > 1:
        raise ContractError(f"The Keras file needs {name!r}, which {listed(modules)} all define. Keep one.")
    return modules[0]


def lambda_modules(config: Any) -> set[str]:
    """The modules whose globals the Lambda layers of a Keras 2 file use, if this Python compiled them."""
    layers = (table for table in _tables(config) if table.get("function_type") == "lambda" and table.get("module"))
    return {layer["module"] for layer in layers if any(map(is_native, _bytecodes(layer)))}


def has_old_lambdas(config: Any) -> bool:
    return any(old_code(each) for layer in settings(config, *_WITH_BYTECODE) for each in _bytecodes(layer))


def foreign_lambdas(config: Any) -> list[str]:
    """The Lambda layers whose bytecode can be neither run nor interpreted. Loading it could crash the process."""
    return [
        layer.get("name", "lambda")
        for layer in settings(config, *_WITH_BYTECODE)
        if not all(is_native(each) or old_code(each) for each in _bytecodes(layer))
    ]


def refuse_foreign_lambdas(config: Any, file: str, weights: str | None = None) -> None:
    layers = foreign_lambdas(config)
    if layers:
        raise ContractError(
            f"{file} holds Lambda bytecode from another Python (layer {listed(layers)}), which Python "
            f"{sys.version_info.major}.{sys.version_info.minor} cannot run. Put the source that builds it in the "
            f'folder, and under [graph] write entry = "module:function" and weights = "{weights or file}" '
            "in place of file."
        )


def _bytecodes(layer: dict[str, Any]) -> Iterator[str]:
    for key in ("function", "output_shape", "mask", "mode", "output_mask"):
        value = layer.get(key)
        if isinstance(value, dict) and value.get("class_name") == "__lambda__":
            value = value["config"].get("code") or value["config"]["value"]
        elif layer.get(f"{key}_type") != "lambda":
            continue
        if isinstance(value, dict):
            value = value["items"]
        yield value if isinstance(value, str) else (value or [""])[0]
