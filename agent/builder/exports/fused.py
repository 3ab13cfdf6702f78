"""Finds the blocks of a LiteRT model that our fusing delegate can run. `agent/engines/fused/block.h` describes one."""

import math
from collections import Counter

from model_contracts import tflite
from model_contracts.tflite import Operator, TfliteTensor

# From LiteRT's schema: operators, the fields of their options, and those options' values.
_ADD = 0
_CONVOLUTION = 3
_DEPTHWISE = 4
_FULLY_CONNECTED = 9
_TRANSPOSED_CONVOLUTION = 67
_HEAVY = (_CONVOLUTION, _FULLY_CONNECTED)
_PADDING = 0
_STRIDES = (1, 2)
_ACTIVATION = {_ADD: 0, _FULLY_CONNECTED: 0, _CONVOLUTION: 3, _DEPTHWISE: 4}
_DILATIONS = {_CONVOLUTION: (4, 5), _DEPTHWISE: (5, 6)}
_WEIGHTS_FORMAT = 1
_SAME = 0
_RELU6 = 3
# Of a layer's input, weights, bias and output.
_TYPES = (("float32",) * 4, ("int8", "int8", "int32", "int8"))

_FEWEST_CHANNELS = 16
# Narrower pictures fill too little of the registers.
_LEAST_WIDTH = 3
# What a free height or width is taken to be.
_USUAL_SIDE = 64
# Below these, a device's trial would be a waste of its time.
_LEAST_PRODUCTS = 2e6
_LEAST_SHARE = 0.5


def fused_blocks(model: memoryview) -> list[list[int]]:
    """For each, its layers' places among the main graph's operators. Empty if the model would gain little."""
    operators = [each for each in tflite.operators(model) if each.subgraph == 0]
    graph = _Graph(operators, tflite.outputs(model))
    separable = [graph.take_around(node) for node, each in enumerate(operators) if each.code == _DEPTHWISE]
    products = sum(_products(operators[node]) for block in separable for node in block)
    if products < max(_LEAST_PRODUCTS, _LEAST_SHARE * sum(map(_products, operators))):
        return []
    # Only the delegate has more than one thread, so it takes the other heavy layers too.
    alone = [graph.take_alone(node) for node, each in enumerate(operators) if each.code in _HEAVY]
    return sorted(block for block in separable + alone if block)


class _Graph:
    def __init__(self, operators: list[Operator], outputs: list[tuple[int, int]]) -> None:
        self._operators = operators
        self._free = {node for node, each in enumerate(operators) if _suits(each)}
        uses = Counter(outputs + [tensor.id for each in operators for tensor in each.inputs])
        readers = {tensor.id: node for node, each in enumerate(operators) for tensor in each.inputs}
        # By node: the one that reads its output, where nothing else wants that.
        self._next = {
            node: readers.get(each.outputs[0].id)
            for node, each in enumerate(operators)
            if node in self._free and uses[each.outputs[0].id] == 1
        }
        self._previous = {after: node for node, after in self._next.items()}

    def take_around(self, depthwise: int) -> list[int]:
        project = self._free_as(self._next.get(depthwise), _CONVOLUTION)
        if depthwise not in self._free or project is None:
            return []
        if (_taps(self._operators[project]), _stride(self._operators[project])) != (1, 1):
            return []
        expand = self._free_as(self._previous.get(depthwise), _CONVOLUTION)
        return self._take([depthwise, project] if expand is None else [expand, depthwise, project])

    def take_alone(self, node: int) -> list[int]:
        if node not in self._free:
            return []
        return self._take([node]) if self._operators[node].code == _CONVOLUTION else [node]

    def _take(self, nodes: list[int]) -> list[int]:
        """These, and the sum of their input and output if that comes next."""
        layers = [self._operators[node] for node in nodes]
        given = layers[0].inputs[0]
        got = layers[-1].outputs[0]
        add = self._free_as(self._next.get(nodes[-1]), _ADD)
        keeps_shape = all(map(_keeps_size, layers)) and given.shape[3] == got.shape[3]
        if add is not None and keeps_shape and given.id in [term.id for term in self._operators[add].inputs]:
            nodes = [*nodes, add]
        self._free -= set(nodes)
        return nodes

    def _free_as(self, node: int | None, code: int) -> int | None:
        return node if node in self._free and self._operators[node].code == code else None


def _suits(operator: Operator) -> bool:
    if operator.code not in _ACTIVATION or operator.options is None or _option(operator, _ACTIVATION) > _RELU6:
        return False
    if operator.code == _ADD:
        return True
    if tuple(tensor.dtype for tensor in operator.inputs + operator.outputs) not in _TYPES:
        return False
    pictures, weights, bias = operator.inputs
    if not (weights.value and bias.value) or math.prod(bias.shape) < _FEWEST_CHANNELS:
        return False
    # They differ in a grouped convolution, and where a depthwise one multiplies its channels.
    if len(pictures.shape) != len(weights.shape) or pictures.shape[-1] != weights.shape[-1]:
        return False
    if operator.code == _FULLY_CONNECTED:
        return not operator.options.number(_WEIGHTS_FORMAT, "b")
    if operator.code == _DEPTHWISE and (_taps(operator) not in (3, 5) or _stride(operator) > 2):
        return False
    return (
        weights.shape[1] == weights.shape[2]
        and min(_sides(operator.outputs[0]), default=0) >= _LEAST_WIDTH
        and len({operator.options.number(field, "i") for field in _STRIDES}) == 1
        # A dilation of 1 is left out of the file.
        and all(operator.options.number(field, "i") <= 1 for field in _DILATIONS[operator.code])
    )


def _option(operator: Operator, fields: dict[int, int]) -> int:
    return operator.options.number(fields[operator.code], "b") if operator.options else 0


def _taps(layer: Operator) -> int:
    return layer.inputs[1].shape[1]


def _stride(layer: Operator) -> int:
    return layer.options.number(_STRIDES[0], "i") if layer.options else 0


def _keeps_size(layer: Operator) -> bool:
    is_padded = layer.options is not None and layer.options.number(_PADDING, "b") == _SAME
    return _stride(layer) == 1 and (is_padded or _taps(layer) == 1)


def _sides(pictures: TfliteTensor) -> list[int]:
    return [_USUAL_SIDE if side < 0 else side for side in pictures.shape[1:-1]]


def _products(operator: Operator) -> int:
    """About how many multiplications it needs for one row."""
    if operator.code not in (_CONVOLUTION, _DEPTHWISE, _FULLY_CONNECTED, _TRANSPOSED_CONVOLUTION):
        return 0
    # A transposed convolution uses each weight once for each pixel of its input.
    pictures = operator.inputs[2] if operator.code == _TRANSPOSED_CONVOLUTION else operator.outputs[0]
    return math.prod(_sides(pictures)) * abs(math.prod(operator.inputs[1].shape))
