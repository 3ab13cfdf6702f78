"""Judges an export of format 1 again, on a machine that cannot build the model.

The proof of format 1 replayed only the samples, and gave LiteRT whatever converted. Most such exports are right, and
an alarm about each would hide the few that are not. So this looks for the known causes of wrong answers, in two places.

The export shows its operators. Those that are known to compute as TensorFlow does are listed here, and any other is a
doubt. The list is closed, since no more exports of format 1 are made. NaN and infinity need no judging, because the
worker refuses them as inputs to such an export, unless that looks for them itself.

A dropped assertion, or a layer that was read with a later Keras's meaning, leaves no trace in the export. These are
looked for in the release's graph, source and Keras files, which are small, since the weights travel apart. That search
goes by names. It misses an assertion inside a library that the source calls, and finds one that only training uses.

Each doubt completes the sentence "It may answer wrongly, because ...".
"""

import mmap
import re
import struct
from collections.abc import Collection, Iterator
from enum import IntEnum
from pathlib import Path, PurePosixPath

from model_contracts import tflite
from model_contracts.build import CASES_FOLDER, Build
from model_contracts.engines import ENGINES, EXPORTS, base_engine
from model_contracts.folder import SAVED_MODEL_FILES
from model_contracts.release import Contents, File, StoredTensor
from model_contracts.tensors import FREE


class Plain(IntEnum):
    """LiteRT's operators that agree with TensorFlow on finite values, in all but a few uses."""

    ADD = 0
    AVERAGE_POOL_2D = 1
    CONCATENATION = 2
    CONV_2D = 3
    DEPTHWISE_CONV_2D = 4
    DEPTH_TO_SPACE = 5
    FLOOR = 8
    FULLY_CONNECTED = 9
    LOCAL_RESPONSE_NORMALIZATION = 13
    LOGISTIC = 14
    MAX_POOL_2D = 17
    MUL = 18
    RELU = 19
    RELU_N1_TO_1 = 20
    RELU6 = 21
    RESHAPE = 22
    RESIZE_BILINEAR = 23
    SOFTMAX = 25
    SPACE_TO_DEPTH = 26
    TANH = 28
    PAD = 34
    GATHER = 36
    BATCH_TO_SPACE_ND = 37
    SPACE_TO_BATCH_ND = 38
    TRANSPOSE = 39
    MEAN = 40
    SUB = 41
    DIV = 42
    SQUEEZE = 43
    STRIDED_SLICE = 45
    EXP = 47
    TOPK_V2 = 48
    SPLIT = 49
    LOG_SOFTMAX = 50
    CAST = 53
    PRELU = 54
    MAXIMUM = 55
    ARG_MAX = 56
    MINIMUM = 57
    LESS = 58
    NEG = 59
    PADV2 = 60
    GREATER = 61
    GREATER_EQUAL = 62
    LESS_EQUAL = 63
    SELECT = 64
    SLICE = 65
    TRANSPOSE_CONV = 67
    TILE = 69
    EXPAND_DIMS = 70
    EQUAL = 71
    NOT_EQUAL = 72
    SUM = 74
    SQRT = 75
    SHAPE = 77
    ARG_MIN = 79
    REDUCE_PROD = 81
    REDUCE_MAX = 82
    PACK = 83
    LOGICAL_OR = 84
    LOGICAL_AND = 86
    LOGICAL_NOT = 87
    UNPACK = 88
    REDUCE_MIN = 89
    FLOOR_DIV = 90
    REDUCE_ANY = 91
    SQUARE = 92
    ZEROS_LIKE = 93
    FILL = 94
    FLOOR_MOD = 95
    RANGE = 96
    RESIZE_NEAREST_NEIGHBOR = 97
    LEAKY_RELU = 98
    SQUARED_DIFFERENCE = 99
    MIRROR_PAD = 100
    ABS = 101
    SPLIT_V = 102
    CEIL = 104
    REVERSE_V2 = 105
    ADD_N = 106
    RANK = 110
    ELU = 111
    HARD_SWISH = 117
    IF = 118
    WHILE = 119
    SELECT_V2 = 123
    BATCH_MATMUL = 126
    BROADCAST_TO = 130
    REDUCE_ALL = 140
    BROADCAST_ARGS = 145
    GELU = 150
    RELU_0_TO_1 = 152


_PADS_BOXES = "its non-max suppression pads the result with boxes that were not found"
_KNOWN_WRONG = {
    11: "its L2_NORMALIZATION ignores the epsilon",
    66: "its SIN fails on large values",
    73: "its LOG may be part of a softplus, which overflows above 89, or of a log1p, which loses small values",
    76: "its RSQRT gives NaN for 0",
    85: "its ONE_HOT differs from TensorFlow's on an unknown index",
    108: "its COS fails on large values",
    120: _PADS_BOXES,
    121: _PADS_BOXES,
}
# A convolution refuses an input that is smaller than its window, but a pool answers.
_POOLS = (Plain.AVERAGE_POOL_2D, Plain.MAX_POOL_2D)
_DIVISIONS = (Plain.FLOOR_DIV, Plain.FLOOR_MOD)
_REDUCTIONS = (
    Plain.MEAN,
    Plain.SUM,
    Plain.REDUCE_PROD,
    Plain.REDUCE_MAX,
    Plain.REDUCE_MIN,
    Plain.REDUCE_ANY,
    Plain.REDUCE_ALL,
)
# Fields of the options of a pool.
_PADDING = 0
_POOL_WIDTH = 3
_POOL_HEIGHT = 4
_VALID = 1

# Rounding stays far below this share of an output's largest value.
_ROUNDING = 0.01
_FLOATS = {"float16": "e", "float32": "f", "float64": "d"}

# As a node's `op` is encoded in a graph: the field's tag, the length and the name.
_ASSERTING_NODE = re.compile(rb"\x12(\x06Assert|\x0dCheckNumerics|\x0fCheckNumericsV2)")
_ASSERTING_CALL = re.compile(
    rb"^[^#\n]*\b(Assert|check_numerics|verify_tensor_all_finite|assert_(all_finite|(none_)?equal|near"
    rb"|(less|greater)(_equal)?|(non_)?(negative|positive)|shapes))\s*\(",
    re.MULTILINE,
)
_HDF5 = b"\x89HDF"
_KERAS_SINCE_2_4 = re.compile(rb"(?<![\d.])(2\.([4-9]|[1-9]\d)|[3-9]\.\d+)\.\d")
# In source, or in a saved configuration. agent/builder/keras_versions.py has the meanings that changed.
_CHANGED_IN_KERAS = re.compile(
    rb"theano|bilinear|hard_sigmoid|channels_first|Bidirectional|batch_dot|\bDot\b|image\.resize|running_std"
    rb"|\b(LSTM|GRU|ConvLSTM2D|Convolution[123]D)\s*\("
)


def doubts_in_export(folder: Path, build: Build) -> list[str]:
    """`folder` holds the build."""
    found = []
    graph = build.of_graph()
    for export in build.exports:
        if export.engine != "litert" and _may_serve(build, export.engine):
            found.append(f"nothing here can check its export to {EXPORTS[export.engine].title}")
    for index, signature in enumerate(graph.signatures if _may_serve(build, "litert") else ()):
        with (folder / "litert" / f"{index}.tflite").open("rb") as file:
            # Mapped, so that the weights are never read. It is unmapped when the last view of it goes.
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        found += _doubts_in_operators(list(tflite.operators(data)), graph.findings[signature.name].rows_independent)
    if _passed_by_the_floor(folder, build):
        found.append("its outputs are tiny, and differ from the samples by much of their size")
    for output in graph.cases[0].samples.outputs:
        if output.name in graph.labels and _seems_class_numbers(folder, output):
            found.append(f"output {output.name!r} seems to hold class numbers, but its labels treat them as scores")
    return list(dict.fromkeys(found))


def _may_serve(build: Build, export: str) -> bool:
    if build.choice:
        return ENGINES[build.choice.engine].export == export
    return any(each.engine == export for each in build.exports)


def _doubts_in_operators(operators: list[tflite.Operator], cuts_rows: bool) -> Iterator[str]:
    plain = set(Plain)
    exponentials = {each.outputs[0].id for each in operators if each.code == Plain.EXP}
    for operator in operators:
        if operator.code not in plain:
            unknown = f"it has LiteRT's operator {operator.code}, which is not known to compute as TensorFlow does"
            yield _KNOWN_WRONG.get(operator.code, unknown)
        elif operator.code in (Plain.ADD, Plain.SUB) and _subtracts_one(operator, exponentials):
            yield "its EXP is part of an expm1 or a SELU, which loses small values"
        elif operator.code in _DIVISIONS and not _is_integer_constant(operator.inputs[1]):
            yield "its FLOOR_DIV or FLOOR_MOD is known to be right only for a fixed, whole divisor"
        elif operator.code in _POOLS and _may_overhang(operator):
            yield "its VALID pooling makes up values for an input that is smaller than the window"
        elif operator.code in _REDUCTIONS and cuts_rows and _reduces_rows(operator):
            yield "it sums up over the rows of a request, which were taken to be independent"


def _is_integer_constant(tensor: tflite.TfliteTensor) -> bool:
    return tensor.dtype in ("int32", "int64") and bool(tensor.value)


def _subtracts_one(operator: tflite.Operator, exponentials: set[tuple[int, int]]) -> bool:
    one = struct.pack("<f", 1 if operator.code == Plain.SUB else -1)
    from_exponential = any(each.id in exponentials for each in operator.inputs)
    return from_exponential and any(each.value[:4] == one for each in operator.inputs)


def _may_overhang(operator: tflite.Operator) -> bool:
    options = operator.options
    if options is None or options.number(_PADDING, "b") != _VALID:
        return False
    window = options.number(_POOL_HEIGHT, "i"), options.number(_POOL_WIDTH, "i")
    # The converter leaves out a shape of which it knows nothing.
    sizes = operator.inputs[0].shape[1:3] or (FREE, FREE)
    return any(size == FREE and side != 1 for size, side in zip(sizes, window, strict=False))


def _reduces_rows(operator: tflite.Operator) -> bool:
    values, axes = operator.inputs
    if values.shape[:1] != (FREE,):
        return False
    return not axes.value or any(axis in (0, -len(values.shape)) for (axis,) in struct.iter_unpack("<i", axes.value))


def _passed_by_the_floor(folder: Path, build: Build) -> bool:
    """The default tolerance was never below 1e-4, however small the outputs."""
    if build.acceptance.tolerance is not None or build.choice is None or ENGINES[build.choice.engine].fp16:
        return False
    chosen = base_engine(build.choice.engine)
    error = max((each.error or 0 for each in build.choice.benchmarks if base_engine(each.engine) == chosen), default=0)
    outputs = [output for output in build.cases[0].samples.outputs if output.dtype in _FLOATS]
    values = (value for output in outputs for value in _values(folder, output))
    return error > 0 and all(_ROUNDING * abs(value) < error for value in values)


def _seems_class_numbers(folder: Path, output: StoredTensor) -> bool:
    if output.dtype not in _FLOATS or not all(value.is_integer() for value in _values(folder, output)):
        return False
    return any(value > 1 for value in _values(folder, output))


def _values(folder: Path, tensor: StoredTensor) -> Iterator[float]:
    data = (folder / CASES_FOLDER / tensor.blob.sha256).read_bytes()
    return (value for (value,) in struct.iter_unpack(f"<{_FLOATS[tensor.dtype]}", data))


def defining_files(contents: Contents) -> list[File]:
    """Those that `doubts_in_files` reads. The others are data, such as vocabularies."""
    graph = contents.config.graph
    return [
        file
        for file in contents.files
        if file.path in (graph.file, graph.weights)
        or PurePosixPath(file.path).name in SAVED_MODEL_FILES
        or file.path.endswith(".py")
    ]


def doubts_in_files(contents: Contents, blobs: Path) -> list[str]:
    found = []
    files = {file.path: (blobs / file.blob.sha256).read_bytes() for file in defining_files(contents)}
    for path, data in files.items():
        if (_ASSERTING_CALL if path.endswith(".py") else _ASSERTING_NODE).search(data):
            found.append(f"the assertions in {path} were dropped, so it answers inputs that TensorFlow refuses")
    if _may_be_old_keras(contents, files.values()) and any(map(_CHANGED_IN_KERAS.search, files.values())):
        found.append("its weights are from an old Keras, and its layers were read with a later one's meanings")
    return found


def _may_be_old_keras(contents: Contents, files: Collection[bytes]) -> bool:
    if contents.config.graph.dialect == "tf1":
        return any(b"keras" in data for data in files)
    # Keras 3's own layout records no version either, but it has no list of layer names.
    saved = [data for data in files if data.startswith(_HDF5) and b"layer_names" in data]
    return any(not _KERAS_SINCE_2_4.search(data) for data in saved)


def advice(doubts: list[str]) -> str:
    return (
        "Publish it again. Its export was made by an earlier fieldmodel, and cannot be made again without TensorFlow. "
        f"It may answer wrongly, because {'; and '.join(doubts)}."
    )
