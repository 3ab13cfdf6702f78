"""Picks the convolutions of a LiteRT model that are worth running by Winograd's method."""

import math
import mmap
from contextlib import suppress
from typing import Any, NamedTuple

_CHANNEL_GROUP = 16
# Smaller pictures fill too little of their 4x4 patches.
_LEAST_SIDE = 7
# What a free height or width is taken to be.
_USUAL_SIDE = 64
# By the kernel's side. The delegate keeps its weights, and one for each point of a window.
_BYTES_PER_CHANNEL_PAIR = {3: (9 + 36) * 4, 5: (25 + 64) * 4}
_MOST_BYTES = 32 << 20
# Below these, a device's trial would be a waste of its time.
_LEAST_PRODUCTS = 2e6
_LEAST_SHARE = 0.25


class _Layer(NamedTuple):
    node: int
    # Of its output.
    pixels: int
    weights: list[int]

    @property
    def products(self) -> int:
        return self.pixels * math.prod(self.weights)


def winograd_layers(model: bytes | mmap.mmap) -> list[int]:
    """Their places among the main graph's operators."""
    with suppress(ImportError):
        from ai_edge_litert import schema_py_generated as schema

        suited, all_products = _survey(schema, schema.Model.GetRootAs(model, 0))
        chosen = []
        room = _MOST_BYTES
        # The more pixels, the more each byte of weights saves.
        for layer in sorted(suited, key=lambda layer: -layer.pixels):
            size = layer.weights[0] * layer.weights[3] * _BYTES_PER_CHANNEL_PAIR[layer.weights[1]]
            if size <= room:
                chosen.append(layer)
                room -= size
        if sum(layer.products for layer in chosen) >= max(_LEAST_PRODUCTS, _LEAST_SHARE * all_products):
            return sorted(layer.node for layer in chosen)
    return []


def _survey(schema: Any, model: Any) -> tuple[list[_Layer], int]:
    """The layers that the delegate can take, and about how many products the whole model needs for one row."""
    kinds = schema.BuiltinOperator
    graph = model.Subgraphs(0)
    weighted = {kinds.CONV_2D, kinds.DEPTHWISE_CONV_2D, kinds.TRANSPOSE_CONV, kinds.FULLY_CONNECTED}
    suited = []
    products = 0
    for node in range(graph.OperatorsLength()):
        operator = graph.Operators(node)
        kind = model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode()
        if kind not in weighted:
            continue
        # A transposed convolution uses each weight once for each pixel of its input.
        sides = _shape(graph.Tensors(operator.Inputs(2) if kind == kinds.TRANSPOSE_CONV else operator.Outputs(0)))[1:-1]
        layer = _Layer(node, math.prod(sides), _shape(graph.Tensors(operator.Inputs(1))))
        products += layer.products
        if kind == kinds.CONV_2D and min(sides, default=0) >= _LEAST_SIDE and _suits(schema, model, operator):
            suited.append(layer)
    return suited, products


def _suits(schema: Any, model: Any, convolution: Any) -> bool:
    if convolution.InputsLength() != 3 or convolution.Inputs(2) < 0:
        return False
    tensors = [model.Subgraphs(0).Tensors(convolution.Inputs(at)) for at in range(3)]
    pictures, weights, bias = tensors
    options = schema.Conv2DOptions()
    table = convolution.BuiltinOptions()
    options.Init(table.Bytes, table.Pos)
    outputs, height, width, inputs = _shape(weights)
    return (
        height in _BYTES_PER_CHANNEL_PAIR
        and (width, inputs % _CHANNEL_GROUP, outputs % _CHANNEL_GROUP) == (height, 0, 0)
        # In a grouped convolution they differ.
        and _shape(pictures, free=0)[3:] == [inputs]
        and {options.StrideH(), options.StrideW(), options.DilationHFactor(), options.DilationWFactor()} == {1}
        and options.FusedActivationFunction() <= schema.ActivationFunctionType.RELU6
        and all(tensor.Type() == schema.TensorType.FLOAT32 for tensor in tensors)
        and all(model.Buffers(tensor.Buffer()).DataLength() for tensor in (weights, bias))
    )


def _shape(tensor: Any, free: int = _USUAL_SIDE) -> list[int]:
    size = tensor.ShapeSignature if tensor.ShapeSignatureLength() else tensor.Shape
    return [free if size(axis) < 0 else int(size(axis)) for axis in range(tensor.ShapeLength())]
