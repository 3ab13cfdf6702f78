"""The .tflite format: splits a file into weights, puts it together again, and reads what it takes and gives.

A file that was compiled for an accelerator runs only there, so no publisher and no other device could prove it. It is
published as the twin of the file that it was compiled from: that one gives the answers, and serves wherever the twin
does not work.
"""

import functools
import posixpath
import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from msgspec.structs import replace

from agent.builder.checks.subject import Provenance
from agent.builder.context import Weights
from agent.builder.exports.hints import write_hints
from agent.builder.faults import listed
from agent.builder.folder import Folder
from agent.builder.ready import tflite_metadata, tflite_state, ultralytics
from agent.builder.ready.model import (
    DETECTOR_OUTPUTS,
    PIECE_BYTES,
    REST,
    Format,
    LiftedState,
    OutputFacts,
    ReadyModel,
    ReadySignature,
    damaged,
)
from agent.engines import Engine
from agent.engines.layout import Binding, Port, litert_file, twin_folder, write_bindings
from agent.engines.litert import LiteRtEngine
from agent.engines.ready import bound
from agent.host.usage import default_threads
from model_contracts import tflite
from model_contracts.errors import ContractError
from model_contracts.folder import twins_of
from model_contracts.tensors import DEFAULT_SIGNATURE, DTYPES, FREE, Quantization, Signature, State, TensorSpec

# The weight that has the offset of each piece in the file.
_PLACES = "(places)"
_TWIN = "twin {}: "
_DETECTION = "TFLite_Detection_PostProcess"
# LiteRT's own custom operators, and MediaPipe's that XNNPACK takes.
_CUSTOM = {
    _DETECTION, "AudioSpectrogram", "Mfcc", "NumericVerify",
    "Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D",
}  # fmt: skip
_ACCELERATORS = {"edgetpu-custom-op": "an Edge TPU", "ethos-u": "an Ethos-U"}
_OPERATORS = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {number: name.lower() for name, number in vars(schema.TensorType).items() if name.isupper()}
_QUANTIZED = ("int4", "int8", "uint8", "int16")
_MOVING = ("CAST", "DEQUANTIZE", "QUANTIZE", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE")
_CHOOSERS = {("ARG_MAX", 0), ("ARG_MIN", 0), ("TOPK_V2", 1), (_DETECTION, 1)}
_PICKING = re.compile(rf"ARG_M..|TOPK_V2|NON_MAX_SUPPRESSION_V\d|WHERE|{_DETECTION}")
_CELLS = ("SVDF", "RNN", "LSTM")
_RANDOM = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL", "RANDOM_UNIFORM_INT")
# For each operator that runs other subgraphs: its options, and their methods that give those.
_CALLS = {
    "IF": (schema.IfOptions, "ThenSubgraphIndex", "ElseSubgraphIndex"),
    "WHILE": (schema.WhileOptions, "CondSubgraphIndex", "BodySubgraphIndex"),
}
# With this note in a file, XNNPACK computes in half precision on processors that can, which then differ from the rest.
_HALF_PRECISION_NOTE = b"reduced_precision_support"


def split(folder: Folder, name: str, weights: Weights) -> list[str]:
    twins = twins_of(name, folder.files)
    _split_file(folder, name, "", weights)
    for number, twin in enumerate(twins):
        _split_file(folder, twin, _TWIN.format(number), weights)
    return [name, *twins]


def _split_file(folder: Folder, name: str, prefix: str, weights: Weights) -> None:
    data = folder.find_model(name).read_bytes()
    _verify(data, name)
    view = memoryview(data)
    widths = _widths(schema.Model.GetRootAs(data))
    rest = bytearray()
    places = []
    # By size and order, so that each meets its counterpart in the next release, whatever the converter has named it.
    seen = Counter[int]()
    done = 0
    for number, (start, size) in sorted(enumerate(tflite.buffers(view)), key=lambda each: each[1]):
        if size < PIECE_BYTES or start < done:
            continue
        seen[size] += 1
        width = widths.get(number, 1)
        _add(weights, f"{prefix}{size}/{seen[size]}", view[start : start + size], width if size % width == 0 else 1)
        places.append((start, size))
        rest += view[done:start]
        done = start + size
    rest += view[done:]
    _add(weights, prefix + REST, rest, 1)
    _add(weights, prefix + _PLACES, np.array(places, "<u8").tobytes(), 8)


def _add(weights: Weights, name: str, data: bytes | bytearray | memoryview, width: int) -> None:
    array = np.frombuffer(data, f"<u{width}")
    weights.add(name, array.shape, lambda: array)


def _widths(model: Any) -> dict[int, int]:
    """The bytes in each number of each buffer. Weights compress far better if that is known."""
    sizes = {"float16": 2, "bfloat16": 2, "int16": 2, "float32": 4, "int32": 4, "int64": 8, "float64": 8}
    return {tensor.Buffer(): sizes.get(_TYPES.get(tensor.Type(), ""), 1) for tensor in _all_tensors(model)}


def _verify(data: bytes, name: str) -> None:
    """LiteRT checks every offset in the file, so that what reads it afterwards need not."""
    if data[4:8] != b"TFL3":
        raise damaged(name, "a .tflite file", "it does not start as one")
    try:
        Interpreter(model_content=data)
    except ValueError as error:
        lacking = re.search(r"builtin opcode '(\w+)' version '(\d+)'", str(error))
        if lacking:
            raise ContractError(
                f"{name} needs version {lacking[2]} of the operator {lacking[1]}, which our LiteRT lacks. "
                "Convert the model with an earlier converter, or upgrade fieldmodel."
            ) from None
        raise damaged(name, "a .tflite file", " ".join(str(error).split())[:200]) from None


def join(weights: Weights, folder: Path, name: str) -> ReadyModel:
    data = _joined(weights, "")
    _verify(data, name)
    model = schema.Model.GetRootAs(data)
    _refuse_foreign_operators(model, name)
    described = _describe(data, model)
    default = _Subgraph(model, described.signatures[0].binding.subgraph)
    if "ASSIGN_VARIABLE" in default.run_at_each_call():
        data, described.lifted = tflite_state.lift(data, default.index, name)
        if "ASSIGN_VARIABLE" in _Subgraph(schema.Model.GetRootAs(data), default.index).run_at_each_call():
            raise tflite_state.refusal(name, "a loop or a branch assigns to one of them")
    described.lifted += _state_of_cells(default, len(described.lifted))
    if any(default.is_over_one_step(operator) for operator in default.operators):
        described.warnings.append(
            "A fused recurrent layer runs over one step, and starts each call from zero. If it is meant to carry on "
            "from call to call, convert it with stateful=True, or with its state as an input and an output."
        )
    (folder / litert_file(0)).write_bytes(_in_full_precision(data, model))
    write_hints(folder / litert_file(0))
    for number in range(len(weights.shapes)):
        if _TWIN.format(number) + REST in weights.shapes:
            (folder / twin_folder(number)).mkdir()
            (folder / twin_folder(number) / litert_file(0)).write_bytes(_joined(weights, _TWIN.format(number)))
    return described


def _state_of_cells(graph: "_Subgraph", first: int) -> list[LiftedState]:
    """A cell takes one step at each call. The engine can set and read its variable tensors as they are."""
    inputs = {index for operator in graph.operators if operator.name in _CELLS for index in operator.inputs}
    variables = [index for index in sorted(inputs) if index >= 0 and graph.tensor(index).IsVariable()]
    lifted = []
    for number, index in enumerate(variables, first):
        name = f"fieldmodel_state_{number}"
        spec = _spec(name, graph.tensor(index))
        dtype, zero = (spec.quantization.dtype, spec.quantization.zero_point) if spec.quantization else (spec.dtype, 0)
        lifted.append(
            LiftedState(State(name, f"{name}_next", initial=zero, shape=spec.shape, dtype=dtype), index, index)
        )
    return lifted


def _joined(weights: Weights, prefix: str) -> bytes:
    rest = weights.read(prefix + REST).data
    parts: list[memoryview] = []
    seen = Counter[int]()
    taken = 0
    done = 0
    for start, size in weights.read(prefix + _PLACES).reshape(-1, 2).tolist():
        seen[size] += 1
        parts += rest[taken : taken + start - done], weights.read(f"{prefix}{size}/{seen[size]}").data
        taken += start - done
        done = start + size
    return b"".join([*parts, rest[taken:]])


def _in_full_precision(data: bytes, model: Any) -> bytes:
    names = [model.Metadata(index).Name() for index in range(model.MetadataLength())]
    if _HALF_PRECISION_NOTE not in names:
        return data
    stored = struct.pack("<I", len(_HALF_PRECISION_NOTE)) + _HALF_PRECISION_NOTE
    return data.replace(stored, stored.replace(b"reduced", b"ignored"))


def _refuse_foreign_operators(model: Any, name: str) -> None:
    used = {operator.name for index in range(model.SubgraphsLength()) for operator in _Subgraph(model, index).operators}
    foreign = sorted(used - _CUSTOM - set(_OPERATORS.values()))
    for operator in foreign:
        if operator in _ACCELERATORS:
            stem = posixpath.basename(name).removesuffix(".tflite").removesuffix("_edgetpu").removesuffix("_vela")
            raise ContractError(
                f"{name} was compiled for {_ACCELERATORS[operator]} (its operator {operator} runs nowhere else), so "
                f"it cannot be proved alone. Put the file that it was compiled from beside it, as {stem}.tflite."
            )
    of_tensorflow = [operator.removeprefix("Flex") for operator in foreign if operator.startswith("Flex")]
    if of_tensorflow:
        raise ContractError(
            f"{name} needs operators of TensorFlow's that LiteRT lacks: {listed(of_tensorflow)}. "
            "Publish the SavedModel or Keras model that it was converted from instead."
        )
    if foreign:
        raise ContractError(
            f"{name} needs operators that LiteRT lacks: {listed(foreign)}. Convert the model without them."
        )


class _Operator:
    def __init__(self, model: Any, table: Any) -> None:
        code = model.OperatorCodes(table.OpcodeIndex())
        # Codes above 127 came later, in a wider field.
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        is_custom = number == schema.BuiltinOperator.CUSTOM
        self.name = _text(code.CustomCode()) if is_custom else _OPERATORS.get(number, f"number {number}")
        self.inputs: list[int] = [table.Inputs(at) for at in range(table.InputsLength())]
        self.outputs: list[int] = [table.Outputs(at) for at in range(table.OutputsLength())]
        self._table = table

    def called(self) -> list[int]:
        """The subgraphs that it runs at each call."""
        if self.name not in _CALLS:
            return []
        kind, *getters = _CALLS[self.name]
        options = kind()
        options.Init(self._table.BuiltinOptions().Bytes, self._table.BuiltinOptions().Pos)
        return [getattr(options, getter)() for getter in getters]


class _Subgraph:
    def __init__(self, model: Any, index: int) -> None:
        self.index = index
        self._model = model
        self._table = model.Subgraphs(index)
        self.inputs: list[int] = [self._table.Inputs(at) for at in range(self._table.InputsLength())]
        self.outputs: list[int] = [self._table.Outputs(at) for at in range(self._table.OutputsLength())]

    @functools.cached_property
    def operators(self) -> list[_Operator]:
        return [_Operator(self._model, self._table.Operators(at)) for at in range(self._table.OperatorsLength())]

    @functools.cached_property
    def producers(self) -> dict[int, _Operator]:
        return {tensor: operator for operator in self.operators for tensor in operator.outputs}

    def tensor(self, index: int) -> Any:
        return self._table.Tensors(index)

    def name_of(self, index: int) -> str:
        return _text(self.tensor(index).Name()) or f"tensor_{index}"

    def has_variable_tensors(self) -> bool:
        return any(self.tensor(index).IsVariable() for index in range(self._table.TensorsLength()))

    def is_over_one_step(self, operator: _Operator) -> bool:
        """Keras's layers become these whether or not they carry on, so the file does not say which is meant."""
        if not operator.name.startswith("UNIDIRECTIONAL_SEQUENCE_"):
            return False
        return list(self.tensor(operator.inputs[0]).ShapeAsNumpy()[:2]) == [1, 1]

    def run_at_each_call(self) -> set[str]:
        """The names of its operators, and of those in its loops and branches."""
        names = set()
        indices = [self.index]
        for index in indices:
            for operator in _Subgraph(self._model, index).operators:
                names.add(operator.name)
                indices += (each for each in operator.called() if each not in indices)
        return names

    def way_back(self, tensor: int) -> list[int]:
        """The tensor, and those that its values were only moved from."""
        way = [tensor]
        while way[-1] in self.producers and self.producers[way[-1]].name in _MOVING:
            way.append(self.producers[way[-1]].inputs[0])
        return way

    def picked_tensors(self) -> set[int]:
        """Operators stand in the order in which they run."""
        picked: set[int] = set()
        for operator in self.operators:
            if _PICKING.fullmatch(operator.name) or picked.intersection(operator.inputs):
                picked.update(operator.outputs)
        return picked


def _describe(data: bytes, model: Any) -> ReadyModel:
    is_quantized = any(_TYPES.get(tensor.Type()) in _QUANTIZED and _scale(tensor) for tensor in _all_tensors(model))
    described = ReadyModel([], is_quantized)
    keeps_state = False
    for key, graph, inputs, outputs in sorted(_signatures(model), key=_default_first):
        operators = graph.run_at_each_call()
        if "ASSIGN_VARIABLE" in operators and described.signatures:
            described.warnings.append(f"Signature {key!r} is left out, since it changes the model's variables.")
        elif "READ_VARIABLE" in operators and keeps_state:
            described.warnings.append(f"Signature {key!r} is left out, since it may read what streams keep as state.")
        else:
            keeps_state |= "ASSIGN_VARIABLE" in operators
            signature = _signature(key, graph, inputs, outputs)
            signature.random_nodes = sorted(operators.intersection(_RANDOM))
            described.signatures.append(signature)
    default = described.signatures[0]
    if default.binding.subgraph == 0:
        graph = _Subgraph(model, 0)
        tflite_metadata.apply(data, model, described, graph.inputs, graph.outputs)
    ultralytics.apply(ultralytics.archived_notes(data), described)
    return described


_Ends = dict[str, int]


def _default_first(signature: tuple[str, _Subgraph, _Ends, _Ends]) -> tuple[bool, bool]:
    """One with no inputs, such as `reset`, is no model."""
    key, _, inputs, _ = signature
    return key != DEFAULT_SIGNATURE, not inputs


def _signatures(model: Any) -> Iterator[tuple[str, _Subgraph, _Ends, _Ends]]:
    """A file from before signatures has one, whose inputs and outputs go by the names of their tensors."""
    if not model.SignatureDefsLength():
        graph = _Subgraph(model, 0)
        inputs = {graph.name_of(tensor): tensor for tensor in graph.inputs}
        yield DEFAULT_SIGNATURE, graph, inputs, {graph.name_of(tensor): tensor for tensor in graph.outputs}
    for index in range(model.SignatureDefsLength()):
        table = model.SignatureDefs(index)
        inputs = _ends(map(table.Inputs, range(table.InputsLength())))
        outputs = _ends(map(table.Outputs, range(table.OutputsLength())))
        yield _text(table.SignatureKey()), _Subgraph(model, table.SubgraphIndex()), inputs, outputs


def _ends(tables: Iterator[Any]) -> _Ends:
    return {_text(table.Name()): table.TensorIndex() for table in tables}


def _signature(key: str, graph: _Subgraph, inputs: _Ends, outputs: _Ends) -> ReadySignature:
    aliases = {graph.name_of(tensor): name for name, tensor in (inputs | outputs).items()}
    detector = next((each for each in graph.operators if each.name == _DETECTION), None)
    is_detector = detector is not None and set(detector.outputs) <= set(outputs.values())
    if detector and is_detector:
        # Converters give these four meaningless names, in more than one order.
        renamed = dict(zip(detector.outputs, DETECTOR_OUTPUTS, strict=True))
        others = {name: tensor for name, tensor in outputs.items() if tensor not in renamed}
        aliases |= {name: renamed[tensor] for name, tensor in outputs.items() if tensor in renamed}
        aliases |= {graph.name_of(tensor): name for tensor, name in renamed.items()}
        outputs = {name: tensor for tensor, name in renamed.items()} | others
    input_specs = tuple(_spec(name, graph.tensor(tensor)) for name, tensor in inputs.items())
    output_specs = tuple(_spec(name, graph.tensor(tensor)) for name, tensor in outputs.items())
    if is_detector:
        shapes = ((1, FREE, 4), (1, FREE), (1, FREE), (1,))
        detections = (
            replace(spec, shape=spec.shape or shapes[place], node=f"{_DETECTION}:{place}")
            for place, spec in enumerate(output_specs[: len(shapes)])
        )
        output_specs = (*detections, *output_specs[len(shapes) :])
    binding = Binding(
        {spec.name: Port(inputs[spec.name], spec.quantization) for spec in input_specs},
        {spec.name: Port(outputs[spec.name], spec.quantization) for spec in output_specs},
        subgraph=graph.index,
        resets=graph.has_variable_tensors(),
        count=DETECTOR_OUTPUTS[-1] if is_detector else None,
    )
    picked = graph.picked_tensors()
    facts = {name: _facts(graph, tensor, tensor in picked) for name, tensor in outputs.items()}
    return ReadySignature(Signature(key, input_specs, output_specs), binding, facts, aliases)


def _spec(name: str, tensor: Any) -> TensorSpec:
    dtype = _TYPES.get(tensor.Type(), "of an unknown type")
    if dtype not in DTYPES:
        raise ContractError(f"{name!r} is {dtype}, which cannot be served. Cast it to one of: {', '.join(DTYPES)}.")
    size = tensor.ShapeSignature if tensor.ShapeSignatureLength() else tensor.Shape
    shape = tuple(size(axis) for axis in range(tensor.ShapeSignatureLength() or tensor.ShapeLength()))
    if dtype not in _QUANTIZED or not _scale(tensor):
        return TensorSpec(name, dtype, shape)
    parameters = tensor.Quantization()
    if parameters.ScaleLength() > 1:
        raise ContractError(f"{name!r} has a scale for each channel. Convert the model with float inputs and outputs.")
    zero_point = parameters.ZeroPoint(0) if parameters.ZeroPointLength() else 0
    return TensorSpec(name, "float32", shape, quantization=Quantization(dtype, _scale(tensor), zero_point))


def _scale(tensor: Any) -> float:
    parameters = tensor.Quantization()
    return float(parameters.Scale(0)) if parameters and parameters.ScaleLength() else 0.0


def _facts(graph: _Subgraph, tensor: int, is_picked: bool) -> OutputFacts:
    way = graph.way_back(tensor)
    origin = graph.producers.get(way[-1])
    is_chosen = origin is not None and (origin.name, origin.outputs.index(way[-1])) in _CHOOSERS
    step = max(_scale(graph.tensor(each)) for each in way)
    if origin and origin.name == _DETECTION and way[-1] == origin.outputs[2]:
        step = max(_scale(graph.tensor(each)) for each in graph.way_back(origin.inputs[1]))
    return OutputFacts(Provenance(is_chosen=is_chosen), is_picked, step)


def _all_tensors(model: Any) -> Iterator[Any]:
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        yield from map(graph.Tensors, range(graph.TensorsLength()))


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def bind_twins(folder: Path, bindings: dict[str, Binding]) -> None:
    """A compiler numbers the tensors anew. It keeps the names of the inputs and outputs, or else their order."""
    plain = schema.Model.GetRootAs((folder / litert_file(0)).read_bytes())
    for twin in sorted(folder.glob(twin_folder("*"))):
        compiled = schema.Model.GetRootAs((twin / litert_file(0)).read_bytes())
        write_bindings(twin, {name: _twin_binding(each, plain, compiled) for name, each in bindings.items()})


def _twin_binding(binding: Binding, plain: Any, compiled: Any) -> Binding:
    ours = _Subgraph(plain, binding.subgraph)
    theirs = _Subgraph(compiled, min(binding.subgraph, compiled.SubgraphsLength() - 1))

    def moved(ports: dict[str, Port], before: list[int], after: list[int]) -> dict[str, Port]:
        if len(before) != len(after):
            raise ContractError("A compiled twin has other inputs or outputs than its model. Compile it again.")
        if any(port.tensor not in before for port in ports.values()):
            raise ContractError("A compiled twin cannot keep a stream's state. Convert it with the state as an input.")
        by_name = {theirs.name_of(tensor): tensor for tensor in after}
        if by_name.keys() == set(map(ours.name_of, before)):
            after = [by_name[ours.name_of(tensor)] for tensor in before]
        places: dict[int | str, int] = dict(zip(before, after, strict=True))
        return {name: replace(port, tensor=places[port.tensor]) for name, port in ports.items()}

    inputs = moved(binding.inputs, ours.inputs, theirs.inputs)
    outputs = moved(binding.outputs, ours.outputs, theirs.outputs)
    return replace(binding, inputs=inputs, outputs=outputs, subgraph=theirs.index)


def load(folder: Path, signatures: Sequence[Signature], plain: bool) -> Engine:
    return bound(folder, LiteRtEngine(folder, signatures, default_threads(), None if plain else lambda file: []))


FORMAT = Format("litert", split, join, load, bind_twins)
