"""The .onnx format: splits a file and its external data into weights, writes them out again, and reads its ends."""

import functools
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from agent.builder.blobs import Array
from agent.builder.checks.subject import Provenance
from agent.builder.context import Weights
from agent.builder.faults import is_device_fault
from agent.builder.folder import Folder
from agent.builder.ready import ultralytics
from agent.builder.ready.model import PIECE_BYTES, REST, Format, OutputFacts, ReadyModel, ReadySignature, damaged
from agent.engines import Engine
from agent.engines.layout import Binding, Port, onnx_file
from agent.engines.onnx import OnnxEngine
from agent.engines.ready import bound
from agent.host.conventions import UNICODE_LOCALE
from agent.host.usage import default_threads
from agent.protos import onnx_pb2
from model_contracts.build import Findings
from model_contracts.errors import ContractError
from model_contracts.tensors import DEFAULT_SIGNATURE, DTYPES, FREE, STRING, Quantization, Signature, TensorSpec

_EXTERNAL = 1
_STRING_ATTRIBUTE = 3
# None, and those that change case just as `UNICODE_LOCALE` does.
_PLAIN_LOCALE = re.compile(rb"|C\.UTF-?8|en[-_]US(\.UTF-?8)?", re.IGNORECASE)
_TYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 8: STRING, 9: "bool",
    10: "float16", 11: "float64", 12: "uint32", 13: "uint64",
}  # fmt: skip
_HALF = Quantization("float16", 1, 0)
_QUANTIZING = re.compile(r".*(QuantizeLinear|Integer|NBits).*|DequantizeLinear|QLinear.*|DynamicQuantize.*")
_MOVING = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Slice")
_CHOOSERS = {("ArgMax", 0), ("ArgMin", 0), ("TopK", 1)}
_PICKING = ("ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "NonZero")
_RANDOM = re.compile("Random.*|Multinomial|Bernoulli")
_LACKING = re.compile(
    r"([\w.:]+)\(-?\d+\) is not a registered|No Op registered for (\w+)|find an implementation for (\w+)"
)


def split(folder: Folder, name: str, weights: Weights) -> list[str]:
    """In what is left of the file, each large tensor names its weight as if that were a file of external data."""
    model = _parse(folder.find_model(name).read_bytes(), name)
    read = {name}
    # By size and order, so that each meets its counterpart in the next release, whatever the exporter has named it.
    seen = Counter[int]()
    for tensor in _tensors(model):
        if tensor.data_location == _EXTERNAL:
            file, values = _external(tensor, folder, name)
            read.add(file)
        else:
            values = np.frombuffer(tensor.raw_data or tensor.float_data, np.uint8)
            if values.size < PIECE_BYTES:
                continue
        for key in ("raw_data", "float_data", "external_data", "data_location"):
            tensor.ClearField(key)
        if values.size < PIECE_BYTES:
            tensor.raw_data = values.tobytes()
            continue
        seen[values.size] += 1
        piece = f"{values.size}/{seen[values.size]}"
        _refer(tensor, piece)
        dtype = _TYPES.get(tensor.data_type, "uint8")
        width = np.dtype(dtype).itemsize if dtype != STRING else 1
        array = values.view(f"<u{width}") if values.size % width == 0 else values
        weights.add(piece, array.shape, functools.partial(np.asarray, array))
    rest = np.frombuffer(model.SerializeToString(deterministic=True), np.uint8)
    weights.add(REST, rest.shape, lambda: rest)
    return sorted(read)


def _parse(data: bytes, name: str) -> Any:
    try:
        model = onnx_pb2.Model.FromString(data)
    except DecodeError:
        raise damaged(name, "an .onnx file", "it cannot be parsed") from None
    if not model.graph.output:
        raise damaged(name, "an .onnx file", "it holds no graph")
    return model


def _external(tensor: Any, folder: Folder, name: str) -> tuple[str, Array]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "").replace("\\", "/")
    file = posixpath.normpath(posixpath.join(posixpath.dirname(name), location))
    if folder.path.is_file():
        raise ContractError(f"{name} keeps its weights in {location}. Name the folder that holds both.")
    path = folder.find(file, f"{name}, for its weights,")
    try:
        start = int(entries.get("offset", 0))
        length = int(entries.get("length", path.stat().st_size - start))
        # Windows would call it a lack of memory.
        if start + length > path.stat().st_size:
            raise ValueError
        return file, np.memmap(path, np.uint8, "r", start, (length,)) if length else np.empty(0, np.uint8)
    except (ValueError, OverflowError):
        raise damaged(file, f"the weights of {name}", f"it does not hold {tensor.name!r}") from None


def _refer(tensor: Any, location: str) -> None:
    tensor.ClearField("external_data")
    tensor.external_data.add(key="location", value=location)
    tensor.data_location = _EXTERNAL


def _nodes(model: Any) -> Iterator[Any]:
    """Also those in loops, branches and functions."""

    def within(nodes: Iterable[Any]) -> Iterator[Any]:
        for node in nodes:
            yield node
            for attribute in node.attribute:
                yield from within(attribute.g.node)

    yield from within(model.graph.node)
    for function in model.functions:
        yield from within(function.node)


def _tensors(model: Any) -> Iterator[Any]:
    yield from model.graph.initializer
    yield from _inner_tensors(model)


def _inner_tensors(model: Any) -> Iterator[Any]:
    for node in _nodes(model):
        for attribute in node.attribute:
            yield from attribute.g.initializer
            if attribute.HasField("t"):
                yield attribute.t


def join(weights: Weights, folder: Path, name: str) -> ReadyModel:
    """The main graph's large weights become files, since protobuf ends at 2 GB. The runtime takes no others so."""
    model = _parse(weights.read(REST).tobytes(), name)
    for number, tensor in enumerate(model.graph.initializer):
        if tensor.data_location == _EXTERNAL:
            weights.read(tensor.external_data[0].value).tofile(folder / f"0.{number}")
            _refer(tensor, f"0.{number}")
    for tensor in _inner_tensors(model):
        if tensor.data_location == _EXTERNAL:
            tensor.raw_data = weights.read(tensor.external_data[0].value).tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    for node in _nodes(model):
        if node.op_type == "StringNormalizer":
            _use_own_locale(node)
    (folder / onnx_file(0)).write_bytes(model.SerializeToString(deterministic=True))
    return _describe(model)


def _use_own_locale(node: Any) -> None:
    """Its default is en_US.UTF-8, which few devices have. Nor does Windows have Linux's, or Linux Windows'."""
    locale = next((each for each in node.attribute if each.name == "locale"), None)
    if locale is None:
        locale = node.attribute.add(name="locale", type=_STRING_ATTRIBUTE)
    if _PLAIN_LOCALE.fullmatch(locale.s):
        locale.s = UNICODE_LOCALE.encode()


def _describe(model: Any) -> ReadyModel:
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    # Early exporters list the weights among the inputs.
    inputs = tuple(_input(each, graph, constants) for each in graph.input if each.name not in constants)
    outputs = tuple(map(_output, graph.output))
    binding = Binding(
        {spec.name: Port(spec.name, spec.quantization) for spec in inputs},
        {spec.name: Port(spec.name, spec.quantization) for spec in outputs},
    )
    producers = {tensor: node for node in graph.node for tensor in node.output}
    picked: set[str] = set()
    # Nodes stand in an order in which they can run.
    for node in graph.node:
        if node.op_type in _PICKING or picked.intersection(node.input):
            picked.update(node.output)
    facts = {spec.name: _facts(spec, producers, constants, spec.name in picked) for spec in outputs}
    operators = {node.op_type for node in _nodes(model)}
    signature = ReadySignature(Signature(DEFAULT_SIGNATURE, inputs, outputs), binding, facts)
    signature.random_nodes = sorted(filter(_RANDOM.fullmatch, operators))
    is_half = any(_TYPES.get(tensor.data_type) == "float16" for tensor in _tensors(model))
    signature.categories = _categories(graph, producers)
    described = ReadyModel([signature], is_half or any(map(_QUANTIZING.fullmatch, operators)))
    ultralytics.apply({entry.key: entry.value for entry in model.metadata_props}, described)
    return described


def _categories(graph: Any, producers: dict[str, Any]) -> dict[str, list[bytes] | list[int]]:
    """scikit-learn's one-hot encoders refuse all other values."""
    found = {}
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name in ("cats_strings", "cats_int64s"):
                column = _source(node.input[0], producers, (*_MOVING, "Gather"))
                found[column] = list(attribute.strings or attribute.ints)
    return found


def _source(tensor: str, producers: dict[str, Any], moving: tuple[str, ...] = _MOVING) -> str:
    """The tensor that its values were only moved from."""
    while tensor in producers and producers[tensor].op_type in moving:
        tensor = producers[tensor].input[0]
    return tensor


def _input(value: Any, graph: Any, constants: dict[str, Any]) -> TensorSpec:
    """Exporters often leave a picture's channels free, though its first convolution takes only one count."""
    spec = _spec(value)
    if not spec.shape or len(spec.shape) < 3 or spec.shape[1] != FREE:
        return spec
    for node in graph.node:
        if node.op_type == "Conv" and node.input[0] == spec.name and node.input[1] in constants:
            groups = next((each.i for each in node.attribute if each.name == "group"), 1)
            shape = (spec.shape[0], constants[node.input[1]].dims[1] * groups, *spec.shape[2:])
            return TensorSpec(spec.name, spec.dtype, shape, quantization=spec.quantization)
    return spec


def _output(value: Any) -> TensorSpec:
    # scikit-learn's classifiers give a map of scores for each row, which the engine makes a table.
    if value.type.sequence_type.elem_type.HasField("map_type"):
        return TensorSpec(value.name, "float32", (FREE, FREE))
    return _spec(value)


def _spec(value: Any) -> TensorSpec:
    kind = value.type.tensor_type
    dtype = _TYPES.get(kind.elem_type)
    if dtype is None:
        raise ContractError(f"{value.name!r} cannot be served. Export it as a tensor of one of: {', '.join(DTYPES)}.")
    shape = tuple(size.dim_value if size.dim_value > 0 else FREE for size in kind.shape.dim)
    if dtype == _HALF.dtype:
        return TensorSpec(value.name, "float32", shape if kind.HasField("shape") else None, quantization=_HALF)
    return TensorSpec(value.name, dtype, shape if kind.HasField("shape") else None)


def _facts(spec: TensorSpec, producers: dict[str, Any], constants: dict[str, Any], is_picked: bool) -> OutputFacts:
    tensor = _source(spec.name, producers)
    origin = producers.get(tensor)
    if origin is None:
        return OutputFacts()
    is_chosen = (origin.op_type, list(origin.output).index(tensor)) in _CHOOSERS
    step = 0.0
    if origin.op_type == "DequantizeLinear" and origin.input[1] in constants:
        scale = constants[origin.input[1]]
        if _TYPES.get(scale.data_type) == "float32":
            step = float(np.frombuffer(scale.raw_data or scale.float_data, "<f4").max(initial=0))
    return OutputFacts(Provenance(is_chosen=is_chosen), is_picked, step)


def load(folder: Path, signatures: Sequence[Signature], plain: bool) -> Engine:
    findings = {signature.name: Findings() for signature in signatures}
    try:
        return bound(folder, OnnxEngine(folder, signatures, findings, default_threads(), optimized=not plain))
    except Exception as error:
        if is_device_fault(error):
            raise
        text = " ".join(str(error).split())
        if lacking := _LACKING.search(text):
            operator = next(filter(None, lacking.groups()))
            raise ContractError(
                f"The model needs the operator {operator}, which ONNX Runtime lacks for these types. "
                "Export the model without it."
            ) from None
        cause = re.sub(r"^.*? failed:|/\S+:\d+ .*?\)(?: const)? ", "", text)[:400].strip(" .")
        raise ContractError(
            f"ONNX Runtime cannot load the model: {cause}. Export it again, with an earlier opset if it is a new one."
        ) from None


FORMAT = Format("onnx", split, join, load)
