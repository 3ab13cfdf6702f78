"""Reads TFLite metadata: how pictures are normalised, the rate of sound, and labels.

The metadata is a FlatBuffer inside the model's, whose tables keep each field under a number. The files that it names
are in a zip archive at the model's end. It only describes the model, so whatever cannot be read is left out.
"""

import io
import struct
import zipfile
import zlib
from typing import Any

from msgspec.structs import replace

from agent.builder.ready.model import OwnLabels, ReadyModel
from model_contracts import tflite
from model_contracts.tensors import ImageSpec, TensorSpec
from model_contracts.tflite import FlatTable

_NAME = b"TFLITE_METADATA"
_MODEL_SUBGRAPHS = 3
_SUBGRAPH_INPUTS = 2
_SUBGRAPH_OUTPUTS = 3
_TENSOR_CONTENT = 3
_TENSOR_PROCESS_UNITS = 4
_TENSOR_FILES = 6
# Content and a process unit each start with a union, which is a kind and then a table.
_KIND = 0
_TABLE = 1
_IMAGE = 2
_AUDIO = 4
_NORMALIZATION = 1
_AUDIO_RATE = 0
_MEAN = 0
_STD = 1
_FILE_NAME = 0
_FILE_KIND = 2
# Labels for the places along an axis, and for values.
_LABEL_KINDS = (2, 3)
_MOST_LABEL_BYTES = 64 << 20


def apply(data: bytes, model: Any, described: ReadyModel, inputs: list[int], outputs: list[int]) -> None:
    """Adds to the default signature. The metadata goes by the order of the main graph's `inputs` and `outputs`."""
    entries = map(model.Metadata, range(model.MetadataLength()))
    buffer = next((entry.Buffer() for entry in entries if entry.Name() == _NAME), None)
    if buffer is None:
        return
    default = described.signatures[0]
    ports = default.binding
    try:
        start, size = tflite.buffers(memoryview(data))[buffer]
        graph = tflite.root(memoryview(data)[start : start + size]).tables(_MODEL_SUBGRAPHS)[0]
        of_inputs: dict[int | str, FlatTable] = dict(zip(inputs, graph.tables(_SUBGRAPH_INPUTS), strict=False))
        of_outputs: dict[int | str, FlatTable] = dict(zip(outputs, graph.tables(_SUBGRAPH_OUTPUTS), strict=False))
        specs = [_input(spec, of_inputs.get(ports.inputs[spec.name].tensor)) for spec in default.signature.inputs]
        default.signature = replace(default.signature, inputs=tuple(specs))
        for name, port in ports.outputs.items():
            if port.tensor in of_outputs and (labels := _labels(data, of_outputs[port.tensor])):
                described.labels[name] = labels
    except (struct.error, IndexError, KeyError, ValueError, ZeroDivisionError, zipfile.BadZipFile, zlib.error) as error:
        described.warnings.append(f"The file's metadata is damaged ({error}). Give its labels and range in model.toml.")


def _input(spec: TensorSpec, about: FlatTable | None) -> TensorSpec:
    content = about.table(_TENSOR_CONTENT) if about else None
    properties = content.table(_TABLE) if content else None
    if about is None or content is None or properties is None:
        return spec
    kind = content.number(_KIND, "B")
    if kind == _AUDIO:
        return replace(spec, sample_rate=properties.number(_AUDIO_RATE, "I") or None)
    # An integer input with no scale takes the pixels themselves, whatever the model does with them next.
    if kind != _IMAGE or spec.dtype != "float32":
        return spec
    for unit in about.tables(_TENSOR_PROCESS_UNITS):
        options = unit.table(_TABLE)
        if options and unit.number(_KIND, "B") == _NORMALIZATION:
            return replace(spec, image=_image(options.numbers(_MEAN, "f"), options.numbers(_STD, "f")))
    return spec


def _image(mean: tuple[float, ...], std: tuple[float, ...]) -> ImageSpec:
    """The metadata's are of pixels from 0 to 255."""
    if len(set(mean)) == len(set(std)) == 1:
        return ImageSpec(range=((0 - mean[0]) / std[0], (255 - mean[0]) / std[0]))
    return ImageSpec(range=(0, 1), mean=tuple(each / 255 for each in mean), std=tuple(each / 255 for each in std))


def _labels(data: bytes, about: FlatTable) -> OwnLabels | None:
    """The first label file. Any others are its translations."""
    for file in about.tables(_TENSOR_FILES):
        if file.number(_FILE_KIND, "b") in _LABEL_KINDS:
            name = file.text(_FILE_NAME)
            with zipfile.ZipFile(io.BytesIO(data)) as archive, archive.open(name) as member:
                return OwnLabels(name, member.read(_MOST_LABEL_BYTES))
    return None
