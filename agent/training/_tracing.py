"""Traces a Keras model into a SavedModel, which needs none of its Python code."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2

# TensorFlow ends each function's name with a count of all that the process has traced.
_COUNTED = re.compile(r"(.*_)\d+(_rewritten)?")
# Keras 2 pairs the CPU's and the GPU's function for a recurrent layer by a random id.
_RANDOM_TAG = re.compile(r'(?:(?<="lstm_)|(?<="gru_))[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}')


def write_saved_model(
    library: Any,
    model: Any,
    names: list[str],
    output_names: list[str] | None,
    samples: Mapping[str, np.ndarray],
    folder: Path,
    *,
    keyed: bool,
) -> list[str]:
    """Returns the names of its outputs. With `keyed`, a model that declares no inputs is called with a dict."""
    own = getattr(model, "inputs", None)
    if own:
        specs = [tf.TensorSpec(each.shape, each.dtype, name) for name, each in zip(names, own, strict=True)]
    else:
        specs = [_spec_of(samples[name], name) for name in names]
    layout = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))
    keys: list[str] = []

    def forward(*feeds: Any) -> dict[str, Any]:
        if own and layout is not None:
            given = tf.nest.pack_sequence_as(layout, feeds)
        elif keyed and len(feeds) > 1:
            given = dict(zip(names, feeds, strict=True))
        else:
            given = feeds[0] if len(feeds) == 1 else list(feeds)
        result = model(given, training=False)
        if not isinstance(result, Mapping):
            tensors = tf.nest.flatten(result)
            usual = ["output"] if len(tensors) == 1 else [f"output{number}" for number in range(len(tensors))]
            result = dict(zip(output_names or usual, tensors, strict=True))
        keys[:] = result
        return dict(result)

    if not model.built:
        forward(*(tf.cast(samples[spec.name][:1], spec.dtype) for spec in specs))
    archive = library.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serving_default", forward, input_signature=specs)
    # Keras 2 has no way to keep it from printing the temporary folder and each tensor.
    quietly = {"verbose": False} if library.__name__ == "keras" else {}
    archive.write_out(str(folder), **quietly)
    _renumber(folder / "saved_model.pb")
    return keys


def _spec_of(sample: np.ndarray, name: str) -> Any:
    """Keras takes float64 as float32, and uint8 samples are pixels for an input of floats."""
    is_float = sample.dtype.kind == "f" or (sample.dtype == np.uint8 and sample.ndim > 2)
    dtype = tf.string if sample.dtype.kind in "SU" else tf.float32 if is_float else tf.as_dtype(sample.dtype)
    return tf.TensorSpec((None, *sample.shape[1:]), dtype, name)


def _renumber(path: Path) -> None:
    """So that the same model gives the same file, and publishing it again makes no new version."""
    saved = saved_model_pb2.SavedModel.FromString(path.read_bytes())
    meta = saved.meta_graphs[0]
    # Only Python's loader reads it.
    meta.ClearField("object_graph_def")
    functions = sorted(meta.graph_def.library.function, key=lambda each: _count_in(each.signature.name))
    counts = {_count_in(each.signature.name): place for place, each in enumerate(functions)}
    graph = tf.compat.v1.GraphDef(node=meta.graph_def.node, versions=meta.graph_def.versions)
    graph.library.function.extend(functions)
    graph.library.gradient.extend(meta.graph_def.library.gradient)
    for function in graph.library.function:
        for argument in function.arg_attr.values():
            argument.attr.pop("_user_specified_name", None)
    stems = {found[1].lower() for each in functions if (found := _COUNTED.fullmatch(each.signature.name))}
    pattern = re.compile(f"({'|'.join(map(re.escape, sorted(stems)))})(\\d+)", re.IGNORECASE)
    text = pattern.sub(
        lambda found: f"{found[1]}{counts.get(int(found[2]), found[2])}", text_format.MessageToString(graph)
    )
    # A gradient's name also has the count of the function that it is for.
    text = re.sub(r"(__inference___backward_\w+?)_\d+(_\d+)\b", r"\1\2", text)
    tags = {tag: str(place) for place, tag in enumerate(dict.fromkeys(_RANDOM_TAG.findall(text)))}
    text = _RANDOM_TAG.sub(lambda found: tags[found[0]], text)
    meta.graph_def.CopyFrom(text_format.Parse(text, tf.compat.v1.GraphDef()))
    path.write_bytes(saved.SerializeToString(deterministic=True))


def _count_in(name: str) -> int:
    found = re.search(r"_(\d+)(_rewritten)?\Z", name)
    return int(found[1]) if found else -1
