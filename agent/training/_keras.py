"""Writes a model folder for a Keras model that is in memory, whether of Keras 2 or Keras 3.

A model of Keras's own layers is saved as a .keras file. The builder then traces it for a CPU, whatever the training ran
on. A model with code of the user's is traced here into a SavedModel, since that code may exist only in a notebook.

Keras numbers the layers that have no name by how many it has made before. Callers must not see those numbers, or a
model that is trained again in the same process would have other inputs and outputs.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from agent.errors import UsageError
from model_contracts.model_toml import CONFIG_FILE, TRUTH

_SAMPLES_FILE = "samples.npz"
_REFERENCE_FILE = "reference.npz"
_LABELS_FILE = "labels.txt"
_LIBRARIES = ("keras", "tf_keras")
_UNNAMED_INPUT = re.compile(r"(input|input_layer|keras_tensor)(_\d+)*|.+_input")
_UNNAMED_MODEL = re.compile(r"(sequential|functional|model)(_\d+)*")


@dataclass(frozen=True)
class Description:
    """What model.toml and the files beside it would say."""

    # Default: the Keras model's own.
    name: str | None = None
    # An array; or for several inputs, a tuple or a dict of arrays. A dict's keys name the inputs.
    samples: Any = None
    truth: Any = None
    # Of the first output.
    labels: Sequence[object] | None = None
    # Of the first input: True, or the keys of model.toml's `image` table.
    image: bool | Mapping[str, Any] = False
    # Any other tables of model.toml.
    config: Mapping[str, Any] = field(default_factory=dict)
    # In the form of `samples`.
    reference_arrays: Any = None


def write_folder(model: Any, folder: Path, description: Description) -> Path | None:
    """Returns the file that holds the reference arrays, if there are any. Nothing names it, so it is not published."""
    library = _library_of(model)
    tables = {key: dict(value) if isinstance(value, Mapping) else value for key, value in description.config.items()}
    tables["name"] = description.name or tables.get("name") or _own_name(model)
    arrays, truth = _sample_arrays(description, len(getattr(model, "inputs", None) or ()))
    inputs = _input_names(model, tables, arrays)
    samples = _by_input(arrays, inputs, "samples")

    if _is_of_own_layers(model):
        model.save(folder / "model.keras")
        outputs = _output_names(model)
    else:
        from agent.training._tracing import write_saved_model

        keyed = isinstance(description.samples, Mapping)
        names = _output_names(model) if getattr(model, "outputs", None) else None
        outputs = write_saved_model(library, model, inputs, names, samples, folder / "saved_model", keyed=keyed)
    for group, names in (("inputs", inputs), ("outputs", outputs)):
        tables[group] = {name: dict(table) for name, table in (tables.get(group) or {}).items()}
        if group == "inputs" or not tables[group]:
            tables[group] = {name: tables[group].get(name, {}) for name in names}

    if description.image:
        tables["inputs"][inputs[0]]["image"] = description.image
    if description.labels is not None:
        (folder / _LABELS_FILE).write_text(_label_lines(description.labels), "utf-8")
        next(iter(tables["outputs"].values()))["labels"] = _LABELS_FILE
    if samples:
        np.savez(folder / _SAMPLES_FILE, allow_pickle=False, **samples, **({} if truth is None else {TRUTH: truth}))
        tables.setdefault("acceptance", {})["samples"] = _SAMPLES_FILE
    lines = (f"{_toml(key)} = {_toml(value)}\n" for key, value in tables.items() if value is not None)
    (folder / CONFIG_FILE).write_text("".join(lines), "utf-8")
    if description.reference_arrays is None:
        return None
    reference = _arrays(description.reference_arrays, len(inputs), "reference")
    np.savez(folder / _REFERENCE_FILE, allow_pickle=False, **_by_input(reference, inputs, "reference"))
    return folder / _REFERENCE_FILE


def _library_of(model: Any) -> Any:
    for kind in type(model).__mro__:
        package = kind.__module__.partition(".")[0]
        if package in _LIBRARIES and kind.__name__ == "Model":
            return import_module(package)
    raise UsageError(
        f"publish takes a path or a Keras model, not {type(model).__name__}. "
        "Save it as a SavedModel, a .tflite or an .onnx, and give the path."
    )


def _own_name(model: Any) -> str:
    by_class = type(model).__name__.lower() == re.sub(r"_\d+\Z|_", "", model.name)
    if by_class or _UNNAMED_MODEL.fullmatch(model.name):
        raise UsageError('Give the name by which programs will call the model, as in name="digits".')
    return str(model.name)


def _sample_arrays(description: Description, input_count: int) -> tuple[dict[Any, np.ndarray], np.ndarray | None]:
    given = description.samples
    truth = description.truth
    if given is None:
        if truth is not None:
            raise UsageError("truth= needs samples=, the inputs that it is for.")
        return {}, None
    if truth is None and isinstance(given, Mapping):
        truth = given.get(TRUTH)
    arrays = _arrays(given, input_count, "samples")
    if truth is None:
        return arrays, None
    truth = _plain_array(truth, TRUTH)
    if truth.dtype.kind in "SU" and description.labels is not None:
        truth = _class_numbers(truth, description.labels)
    rows = max(map(len, arrays.values()), default=0)
    if len(truth) != rows:
        raise UsageError(f"samples= has {rows} rows, but truth= has {len(truth)}. Give one for each.")
    return arrays, truth


def _arrays(given: Any, input_count: int, option: str) -> dict[Any, np.ndarray]:
    """Those that came without names are under their places."""
    if isinstance(given, Mapping):
        named = {key: value for key, value in given.items() if key != TRUTH}
    elif isinstance(given, tuple) or (isinstance(given, list) and len(given) == input_count > 1):
        named = dict(enumerate(given))
    else:
        named = {0: given}
    return {key: _plain_array(value, option) for key, value in named.items()}


def _by_input(arrays: Mapping[Any, np.ndarray], inputs: list[str], option: str) -> dict[str, np.ndarray]:
    if arrays and len(arrays) != len(inputs):
        raise UsageError(
            f"{option}= has {len(arrays)} arrays, and needs one for each of the model's {len(inputs)} inputs. "
            "The right answers go in truth=."
        )
    return dict(arrays) if arrays.keys() == set(inputs) else dict(zip(inputs, arrays.values(), strict=False))


def _plain_array(value: Any, option: str) -> np.ndarray:
    array = np.atleast_1d(np.asarray(value))
    if array.dtype == object:
        # As pandas and TensorFlow give text, and pandas a table of several types.
        array = np.array(array.tolist())
    if array.dtype == object:
        raise UsageError(f"{option}= takes arrays, not {type(value).__name__}. From a data set, take a few batches.")
    return array


def _class_numbers(truth: np.ndarray, labels: Iterable[object]) -> np.ndarray:
    numbers = {str(label): number for number, label in enumerate(labels)}
    texts = truth.astype(str) if truth.dtype.kind == "U" else np.char.decode(truth)
    if unknown := set(texts.ravel().tolist()) - numbers.keys():
        raise UsageError(f"truth= has {min(unknown)!r}, which is not among the labels.")
    return np.array([numbers[text] for text in texts.ravel()]).reshape(texts.shape)


def _input_names(model: Any, tables: Mapping[str, Any], arrays: Mapping[Any, np.ndarray]) -> list[str]:
    """In the order of the model's inputs."""
    own = [tensor.name.partition(":")[0] for tensor in getattr(model, "inputs", None) or ()]
    if not own and not arrays:
        raise UsageError("This model does not say what its inputs are. Give samples=, or start it with keras.Input.")
    count = len(own) or len(arrays)
    for chosen in (list(tables.get("inputs") or ()), [key for key in arrays if isinstance(key, str)]):
        if chosen and set(chosen) <= set(own):
            return own
        if chosen:
            return chosen
    if own and not any(map(_UNNAMED_INPUT.fullmatch, own)):
        return own
    return _numbered("input", count)


def _output_names(model: Any) -> list[str]:
    layout = getattr(model, "_outputs_struct", getattr(model, "_nested_outputs", None))
    if isinstance(layout, Mapping):
        return list(layout)
    layers = [tensor._keras_history[0] for tensor in model.outputs]
    names = [layer.name for layer in layers]
    by_class = (type(each).__name__.lower() == re.sub(r"_\d+\Z|_", "", each.name) for each in layers)
    is_named = not any(by_class) and len(set(names)) == len(names) and all(map(str.isidentifier, names))
    return names if is_named else _numbered("output", len(names))


def _numbered(word: str, count: int) -> list[str]:
    return [word] if count == 1 else [f"{word}{number}" for number in range(count)]


def _is_of_own_layers(model: Any) -> bool:
    """Whether Keras alone can load it."""
    if not getattr(model, "inputs", None):
        return False
    # Keras 2 leaves the width free if a model starts with an adapted Normalization, and then cannot load that.
    if any(len(tensor.shape) == 2 and tensor.shape[1] is None for tensor in model.inputs):
        return False
    layers = list(model._flatten_layers())
    parts = [*map(type, layers), *(getattr(layer, "activation", None) for layer in layers)]
    if any(getattr(part, "__module__", "").partition(".")[0] not in _LIBRARIES for part in parts if part):
        return False
    try:
        config = json.loads(model.to_json())
    except (TypeError, ValueError, NotImplementedError):
        return False
    return not any(map(_is_users_code, _tables_in(config["config"])))


def _is_users_code(table: Mapping[str, Any]) -> bool:
    """A Lambda layer, or an initialiser or regulariser that is not Keras's."""
    if table.get("class_name") in ("Lambda", "__lambda__", "function"):
        return True
    return isinstance(table.get("module"), str) and table["module"].partition(".")[0] not in _LIBRARIES


def _tables_in(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, dict):
        yield value
    for member in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _tables_in(member)


def _label_lines(labels: Iterable[object]) -> str:
    """Numbered, so that a label which starts with a number stays whole."""
    return "".join(f"{number}: {' '.join(str(label).split())}\n" for number, label in enumerate(labels))


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        pairs = (f"{_toml(str(key))} = {_toml(member)}" for key, member in value.items() if member is not None)
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, np.ndarray | np.generic):
        return _toml(value.tolist())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    # JSON writes text, numbers and booleans as TOML does.
    return json.dumps(value, ensure_ascii=False, default=str)
