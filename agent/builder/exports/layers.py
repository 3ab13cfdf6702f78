"""The layers of a LiteRT model's main graph, as `winograd.py` and `fused.py` weigh them for our two delegates.

A delegate refuses the whole model if one layer that it is given does not suit it. And the file may be anyone's, with
shapes that LiteRT would correct as it runs. So a layer that is in any way unusual is left to LiteRT.
"""

import math
from typing import NamedTuple

from model_contracts import tflite
from model_contracts.tflite import FlatTable, Operator, TfliteTensor

# From LiteRT's schema: operators, the fields of their options, and those options' values.
ADD = 0
CONVOLUTION = 3
DEPTHWISE = 4
FULLY_CONNECTED = 9
_TRANSPOSED_CONVOLUTION = 67
_PADDING = 0
_STRIDES = (1, 2)
_ACTIVATION = {ADD: 0, FULLY_CONNECTED: 0, CONVOLUTION: 3, DEPTHWISE: 4}
_DILATIONS = {CONVOLUTION: (4, 5), DEPTHWISE: (5, 6)}
_WEIGHTS_FORMAT = 1
_SAME = 0
_RELU6 = 3

_WEIGHTS_RANK = {CONVOLUTION: 4, DEPTHWISE: 4, FULLY_CONNECTED: 2}
# Of a layer's input, weights, bias and output.
_TYPES = (("float32",) * 4, ("int8", "int8", "int32", "int8"))
_VALUE_BYTES: dict[str | None, int] = {"float32": 4, "int32": 4, "int8": 1}
# What a free height or width is taken to be.
_USUAL_SIDE = 64
# Below this, a device's trial of a delegate would be a waste of its time.
_LEAST_PRODUCTS = 2e6


class Layer(NamedTuple):
    """A convolution that is the same both ways, or a fully connected layer. It has constant weights and a bias."""

    code: int
    is_int8: bool
    channels_in: int
    channels_out: int
    # Of its output. A fully connected layer has none.
    sides: list[int]
    # The side of its kernel.
    taps: int = 1
    stride: int = 1
    is_padded: bool = False


class Graph:
    """A node is an operator's place among those of the main graph."""

    def __init__(self, model: memoryview) -> None:
        self.operators = [each for each in tflite.operators(model) if each.subgraph == 0]
        self.outputs = tflite.outputs(model)
        self.layers = {node: layer for node, each in enumerate(self.operators) if (layer := _layer(each))}
        self.sums = {node for node, each in enumerate(self.operators) if _is_sum(each)}

    def is_worth_a_trial(self, nodes: list[int], least_share: float) -> bool:
        """Whether these do enough of the model's multiplications."""
        theirs = sum(_products(self.operators[node]) for node in nodes)
        return theirs >= max(_LEAST_PRODUCTS, least_share * sum(map(_products, self.operators)))


def _layer(operator: Operator) -> Layer | None:
    code = operator.code
    options = operator.options
    if code not in _WEIGHTS_RANK or options is None or not _at_most_clamps(code, options):
        return None
    if not _has_usual_tensors(operator):
        return None
    _, weights, bias = operator.inputs
    layer = Layer(code, weights.dtype == "int8", weights.shape[-1], bias.shape[0], _sides(operator.outputs[0]))
    if code == FULLY_CONNECTED:
        is_shuffled = options.number(_WEIGHTS_FORMAT, "b")
        return None if is_shuffled else layer
    _, height, width, _ = weights.shape
    across, down = (options.number(field, "i") for field in _STRIDES)
    # A dilation of 1 is left out of the file, and so reads as 0.
    is_dilated = any(options.number(field, "i") > 1 for field in _DILATIONS[code])
    if height != width or across != down or is_dilated:
        return None
    return layer._replace(taps=height, stride=down, is_padded=options.number(_PADDING, "b") == _SAME)


def _is_sum(operator: Operator) -> bool:
    if operator.code != ADD or operator.options is None:
        return False
    return len(operator.outputs) == 1 and _at_most_clamps(ADD, operator.options)


def _at_most_clamps(code: int, options: FlatTable) -> bool:
    """Whether its activation is none, or a kind of ReLU."""
    return options.number(_ACTIVATION[code], "b") <= _RELU6


def _has_usual_tensors(operator: Operator) -> bool:
    tensors = operator.inputs + operator.outputs
    if len(operator.outputs) != 1 or tuple(tensor.dtype for tensor in tensors) not in _TYPES:
        return False
    given, weights, bias, got = tensors
    rank = _WEIGHTS_RANK[operator.code]
    return (
        [len(tensor.shape) for tensor in (given, weights, bias, got)] == [rank, rank, 1, rank]
        # They differ in a grouped convolution, and where a depthwise one multiplies its channels.
        and given.shape[-1] == weights.shape[-1]
        and _is_dense_constant(weights)
        and _is_dense_constant(bias)
    )


def _is_dense_constant(tensor: TfliteTensor) -> bool:
    """A sparse one holds fewer values than its shape has."""
    return len(tensor.value) == math.prod(tensor.shape) * _VALUE_BYTES[tensor.dtype] > 0


def _sides(pictures: TfliteTensor) -> list[int]:
    return [_USUAL_SIDE if side < 0 else side for side in pictures.shape[1:-1]]


def _products(operator: Operator) -> int:
    """About how many multiplications it needs for one row."""
    if operator.code in _WEIGHTS_RANK and len(operator.inputs) >= 2 and operator.outputs:
        pictures = operator.outputs[0]
    elif operator.code == _TRANSPOSED_CONVOLUTION and len(operator.inputs) >= 3:
        # It uses each weight once for each pixel of its input.
        pictures = operator.inputs[2]
    else:
        return 0
    weights = operator.inputs[1]
    return math.prod(_sides(pictures)) * abs(math.prod(weights.shape))
