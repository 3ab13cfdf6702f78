"""Puts weights into a LiteRT model that was converted with inputs in their place.

The converter would have done three things with a constant, and they are done here: it moves one into the loop or branch
that reads it, works out operators that read only constants, and folds batch norm, biases and activations into the layer
before them. None changes what the model computes, so whatever does not fit is left as it is.

The weights never enter the FlatBuffer's builder. They are written after it, one at a time, and it is pointed at them.
"""

import copy
import math
import struct
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from agent.builder.blobs import Array

_Graph = Any
_Operator = Any

_Op = schema.BuiltinOperator
_Activation = schema.ActivationFunctionType
_DTYPES = {
    schema.TensorType.FLOAT32: "<f4",
    schema.TensorType.FLOAT16: "<f2",
    schema.TensorType.FLOAT64: "<f8",
    schema.TensorType.INT32: "<i4",
    schema.TensorType.INT64: "<i8",
    schema.TensorType.BOOL: "?",
}
# For each kind of layer: the axis of its weights that goes with its output's channels, and its bias's place.
_LAYERS = {_Op.CONV_2D: (0, 2), _Op.DEPTHWISE_CONV_2D: (3, 2), _Op.FULLY_CONNECTED: (0, 2), _Op.TRANSPOSE_CONV: (0, 3)}
_ACTIVATIONS = {_Op.RELU: _Activation.RELU, _Op.RELU6: _Activation.RELU6, _Op.RELU_N1_TO_1: _Activation.RELU_N1_TO_1}
# The first with `keep_num_dims`.
_FULLY_CONNECTED_VERSION = 5
# An operator that makes more than this of its constants, as a Tile does, is cheaper to run than to store.
_MOST_GROWTH = 2
_ALIGNMENT = 64
# Where a table's layout lists it. A buffer's says how much further on the length of its values lies, and then they do.
_FIRST_FIELD = 4
_LENGTH = struct.Struct("<I")
_LARGEST_FILE = (1 << 31) - 1


def write_with_weights(converted: bytes, weights: Sequence[Array], file: Path) -> None:
    """`weights` are the values of the model's last inputs."""
    model = _Model(converted)
    main = model.graphs[0]
    for index, value in zip(main.inputs[-len(weights) :], weights, strict=True):
        model.set_value(main.tensors[index], value)
    del main.inputs[-len(weights) :]
    _fold(model, main)
    model.write(file)


class _Model:
    """An unpacked model, some of whose constants are arrays outside it."""

    def __init__(self, data: bytes) -> None:
        self.unpacked = schema.ModelT.InitFromPackedBuf(data)
        self.graphs = self.unpacked.subgraphs
        # By the number of the buffer.
        self.outside: dict[int, Array] = {}
        for graph in self.graphs:
            graph.operators = graph.operators or []
            for each in (graph, *graph.operators):
                each.inputs = _listed(each.inputs)
                each.outputs = _listed(each.outputs)

    def kind(self, operator: _Operator) -> int:
        return int(self.unpacked.operatorCodes[operator.opcodeIndex].builtinCode)

    def add_kind(self, kind: int, version: int) -> int:
        codes = self.unpacked.operatorCodes
        for number, code in enumerate(codes):
            if (code.builtinCode, code.version) == (kind, version):
                return number
        codes.append(schema.OperatorCodeT(deprecatedBuiltinCode=kind, builtinCode=kind, version=version))
        return len(codes) - 1

    def is_outside(self, graph: _Graph, index: int) -> bool:
        return index >= 0 and graph.tensors[index].buffer in self.outside

    def value(self, graph: _Graph, index: int) -> Array | None:
        """None unless it is a constant."""
        tensor = graph.tensors[index]
        if tensor.buffer in self.outside:
            return self.outside[tensor.buffer]
        data = self.unpacked.buffers[tensor.buffer].data
        if data is None or not len(data) or tensor.type not in _DTYPES:
            return None
        return np.frombuffer(data, _DTYPES[tensor.type]).reshape(_listed(tensor.shape))

    def set_value(self, tensor: Any, value: Array) -> None:
        tensor.buffer = len(self.unpacked.buffers)
        tensor.shape = list(value.shape)
        tensor.shapeSignature = None
        self.unpacked.buffers.append(schema.BufferT())
        self.outside[tensor.buffer] = value

    def add_constant(self, graph: _Graph, value: Array) -> int:
        graph.tensors.append(schema.TensorT(type=schema.TensorType.FLOAT32, hasRank=True))
        self.set_value(graph.tensors[-1], value)
        return len(graph.tensors) - 1

    def drop_if_unread(self, graph: _Graph, indices: Sequence[int], readers: Counter[int]) -> None:
        for index in indices:
            if self.is_outside(graph, index) and not readers[index]:
                del self.outside[graph.tensors[index].buffer]

    def write(self, file: Path) -> None:
        shared = self._share_buffers()
        for number in shared:
            # Only so that the buffer has a pointer.
            self.unpacked.buffers[number].data = np.zeros(1, np.uint8)
        head = _packed(self.unpacked)
        packed = schema.Model.GetRootAs(head)
        with file.open("wb") as out:
            out.write(head)
            for number in shared:
                value = self.outside[number]
                out.write(bytes(-(out.tell() + _LENGTH.size) % _ALIGNMENT))
                if out.tell() + value.nbytes > _LARGEST_FILE:
                    raise ValueError("its weights are over 2 GB")
                buffer = packed.Buffers(number)._tab
                pointer = buffer.Pos + buffer.Offset(_FIRST_FIELD)
                _LENGTH.pack_into(head, pointer, out.tell() - pointer)
                out.write(_LENGTH.pack(value.nbytes))
                out.write(np.ascontiguousarray(value).data)
            out.seek(0)
            out.write(head)

    def _share_buffers(self) -> list[int]:
        """Gives one buffer to the tensors that are the same view of one array. Returns the buffers that are read."""
        first: dict[object, int] = {}
        for graph in self.graphs:
            for index in _readers(graph):
                if self.is_outside(graph, index):
                    tensor = graph.tensors[index]
                    value = self.outside[tensor.buffer]
                    tensor.buffer = first.setdefault((value.ctypes.data, value.shape, value.strides), tensor.buffer)
        return list(first.values())


def _listed(numbers: Any) -> list[int]:
    return [] if numbers is None else [int(each) for each in numbers]


def _packed(unpacked: Any) -> bytearray:
    builder = flatbuffers.Builder()
    builder.Finish(unpacked.Pack(builder), file_identifier=b"TFL3")
    return bytearray(builder.Output())


def _readers(graph: _Graph) -> Counter[int]:
    return Counter([*(index for operator in graph.operators for index in operator.inputs), *graph.outputs])


def _fold(model: _Model, graph: _Graph) -> None:
    readers = _readers(graph)
    kept = []
    # The layers whose weights are outside, by the tensor that each gives.
    layers: dict[int, _Operator] = {}
    for operator in graph.operators:
        kind = model.kind(operator)
        if kind in (_Op.WHILE, _Op.IF):
            _move_inside(model, graph, operator)
        elif _work_out(model, graph, operator):
            readers.subtract(operator.inputs)
            model.drop_if_unread(graph, list(set(operator.inputs)), readers)
            continue
        elif kind == _Op.BATCH_MATMUL:
            _make_fully_connected(model, graph, operator, readers)
        source = operator.inputs[0] if operator.inputs else -1
        if source in layers and readers[source] == 1 and _fuse(model, graph, layers[source], operator, readers):
            layers[operator.outputs[0]] = layers.pop(source)
            continue
        if model.kind(operator) in _LAYERS and model.is_outside(graph, operator.inputs[1]):
            layers[operator.outputs[0]] = operator
        kept.append(operator)
    graph.operators = kept


def _move_inside(model: _Model, graph: _Graph, operator: _Operator) -> None:
    """The converter gives each loop and each branch subgraphs of its own."""
    options = operator.builtinOptions
    is_loop = model.kind(operator) == _Op.WHILE
    if is_loop:
        inner = [model.graphs[options.condSubgraphIndex], model.graphs[options.bodySubgraphIndex]]
    else:
        inner = [model.graphs[options.thenSubgraphIndex], model.graphs[options.elseSubgraphIndex]]
    body = inner[1]
    # A branch's first input is its condition.
    skipped = 0 if is_loop else 1
    for place in reversed(range(len(body.inputs))):
        is_carried_along = not is_loop or body.outputs[place] == body.inputs[place]
        if not (is_carried_along and model.is_outside(graph, operator.inputs[skipped + place])):
            continue
        value = model.outside[graph.tensors[operator.inputs.pop(skipped + place)].buffer]
        for each in inner:
            model.set_value(each.tensors[each.inputs.pop(place)], value)
        if is_loop:
            del body.outputs[place]
            model.set_value(graph.tensors[operator.outputs.pop(place)], value)
    for each in inner:
        _fold(model, each)


def _work_out(model: _Model, graph: _Graph, operator: _Operator) -> bool:
    """If it reads a weight and nothing but constants, its outputs become constants."""
    if not any(model.is_outside(graph, index) for index in operator.inputs):
        return False
    values = [value for index in operator.inputs if index >= 0 and (value := model.value(graph, index)) is not None]
    outputs = [graph.tensors[index] for index in operator.outputs]
    if len(values) < sum(index >= 0 for index in operator.inputs) or any(each.type not in _DTYPES for each in outputs):
        return False
    if sum(math.prod(_listed(each.shape)) for each in outputs) > _MOST_GROWTH * sum(each.size for each in values):
        return False
    # ValueError and RuntimeError are how LiteRT refuses. The operator then stays, and the proof judges it.
    with suppress(ImportError, ValueError, RuntimeError):
        for tensor, result in zip(outputs, _results(model, graph, operator, values), strict=True):
            model.set_value(tensor, result)
        return True
    return False


def _results(model: _Model, graph: _Graph, operator: _Operator, values: list[Array]) -> list[Array]:
    # These two are the usual ones, and as views they take no memory.
    if model.kind(operator) == _Op.TRANSPOSE:
        return [values[0].transpose(values[1])]
    if model.kind(operator) == _Op.RESHAPE:
        return [values[0].reshape(values[1])]
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    ends = [index for index in (*operator.inputs, *operator.outputs) if index >= 0]
    alone = copy.copy(operator)
    alone.inputs = [ends.index(index) if index >= 0 else index for index in operator.inputs]
    alone.outputs = [ends.index(index) for index in operator.outputs]
    tensors = [schema.TensorT(graph.tensors[index].shape, graph.tensors[index].type) for index in ends]
    fed = dict(zip((index for index in alone.inputs if index >= 0), values, strict=True))
    part = schema.SubGraphT(tensors, list(fed), alone.outputs, [alone])
    whole = model.unpacked
    data = _packed(schema.ModelT(whole.version, whole.operatorCodes, [part], buffers=[schema.BufferT()]))
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=bytes(data), experimental_op_resolver_type=plain)
    interpreter.allocate_tensors()
    for index, value in fed.items():
        interpreter.set_tensor(index, value)
    interpreter.invoke()
    return [np.asarray(interpreter.get_tensor(index)) for index in alone.outputs]


def _make_fully_connected(model: _Model, graph: _Graph, product: _Operator, readers: Counter[int]) -> None:
    options = product.builtinOptions
    if options.adjX or not model.is_outside(graph, product.inputs[1]):
        return
    matrix = model.outside[graph.tensors[product.inputs[1]].buffer]
    if matrix.ndim != 2 or matrix.dtype != np.float32:
        return
    readers[product.inputs[1]] -= 1
    model.drop_if_unread(graph, product.inputs[1:], readers)
    product.inputs[1:] = [model.add_constant(graph, matrix if options.adjY else matrix.T), -1]
    readers[product.inputs[1]] += 1
    product.opcodeIndex = model.add_kind(_Op.FULLY_CONNECTED, _FULLY_CONNECTED_VERSION)
    product.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
    product.builtinOptions = schema.FullyConnectedOptionsT(keepNumDims=True)


def _fuse(model: _Model, graph: _Graph, layer: _Operator, following: _Operator, readers: Counter[int]) -> bool:
    """Has the layer do the work of the only operator that reads its output, if it can."""
    kind = model.kind(following)
    if layer.builtinOptions.fusedActivationFunction != _Activation.NONE:
        return False
    if kind in _ACTIVATIONS:
        activation = _ACTIVATIONS[kind]
    elif kind in (_Op.MUL, _Op.ADD, _Op.SUB) and _fuse_arithmetic(model, graph, layer, following, readers):
        activation = following.builtinOptions.fusedActivationFunction
    else:
        return False
    layer.builtinOptions.fusedActivationFunction = activation
    layer.outputs = following.outputs
    return True


def _fuse_arithmetic(
    model: _Model, graph: _Graph, layer: _Operator, following: _Operator, readers: Counter[int]
) -> bool:
    axis, place = _LAYERS[model.kind(layer)]
    weights = model.outside[graph.tensors[layer.inputs[1]].buffer]
    channels = weights.shape[axis]
    operand = model.value(graph, following.inputs[1])
    has_bias = place < len(layer.inputs) and layer.inputs[place] >= 0
    bias = model.value(graph, layer.inputs[place]) if has_bias else np.zeros(channels, np.float32)
    if operand is None or bias is None or weights.dtype != np.float32:
        return False
    is_by_channel = operand.size == 1 or (operand.size, operand.shape[-1]) == (channels, channels)
    rank = len(_listed(graph.tensors[layer.outputs[0]].shape))
    if not is_by_channel or operand.ndim > rank or not np.isfinite(operand).all():
        return False
    operand = operand.reshape(-1)
    if model.kind(following) == _Op.MUL:
        bias = bias * operand
        scales = operand.reshape(-1, *[1] * (weights.ndim - 1 - axis))
        scaled = model.add_constant(graph, np.multiply(weights, scales, order="C"))
        readers.subtract([layer.inputs[1]])
        model.drop_if_unread(graph, [layer.inputs[1]], readers)
        layer.inputs[1] = scaled
        readers[scaled] += 1
    else:
        bias = bias + operand if model.kind(following) == _Op.ADD else bias - operand
    layer.inputs[place:] = [model.add_constant(graph, bias)]
    return True
