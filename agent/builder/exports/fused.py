"""Finds the blocks of a LiteRT model that our fusing delegate can run. `agent/engines/fused/block.h` describes one.

The delegate checks each again, in `operators.c`. What is proposed here must pass there.
"""

from collections import Counter

from agent.builder.exports.layers import CONVOLUTION, DEPTHWISE, Graph, Layer

_FEWEST_CHANNELS = 16
# Narrower pictures fill too little of the registers.
_LEAST_SIDE = 3
_LEAST_SHARE = 0.5


def fused_blocks(graph: Graph) -> list[list[int]]:
    """The nodes of each. Empty if the model would gain little."""
    planner = _Planner(graph)
    separable = [planner.take_around(node) for node, layer in graph.layers.items() if layer.code == DEPTHWISE]
    if not graph.is_worth_a_trial([node for block in separable for node in block], _LEAST_SHARE):
        return []
    # Only the delegate has more than one thread, so it takes the other heavy layers too.
    alone = [planner.take_alone(node) for node, layer in graph.layers.items() if layer.code != DEPTHWISE]
    return sorted(block for block in separable + alone if block)


class _Planner:
    """Each `take_` method gives a block, or else no nodes. No node is given twice."""

    def __init__(self, graph: Graph) -> None:
        self._operators = graph.operators
        self._layers = graph.layers
        uses = Counter(graph.outputs + [tensor.id for each in graph.operators for tensor in each.inputs])
        readers = {tensor.id: node for node, each in enumerate(graph.operators) for tensor in each.inputs}
        suited = graph.sums | {node for node, layer in graph.layers.items() if _suits(layer)}
        outputs = {node: graph.operators[node].outputs[0].id for node in suited}
        # The delegate refuses a block whose output nothing wants.
        self._free = {node for node, output in outputs.items() if uses[output]}
        # By node: the one that reads its output, where nothing else wants that.
        self._next = {node: readers.get(output) for node, output in outputs.items() if uses[output] == 1}
        self._previous = {after: node for node, after in self._next.items()}
        self._sums = graph.sums

    def take_around(self, depthwise: int) -> list[int]:
        project = self._free_convolution(self._next.get(depthwise))
        if depthwise not in self._free or project is None:
            return []
        if self._layers[project].taps != 1 or self._layers[project].stride != 1:
            return []
        expand = self._free_convolution(self._previous.get(depthwise))
        return self._take([depthwise, project] if expand is None else [expand, depthwise, project])

    def take_alone(self, node: int) -> list[int]:
        return self._take([node]) if node in self._free else []

    def _take(self, nodes: list[int]) -> list[int]:
        residual = self._residual_of(nodes)
        block = nodes if residual is None else [*nodes, residual]
        self._free -= set(block)
        return block

    def _free_convolution(self, node: int | None) -> int | None:
        if node is None or node not in self._free or node not in self._layers:
            return None
        return node if self._layers[node].code == CONVOLUTION else None

    def _residual_of(self, nodes: list[int]) -> int | None:
        """The node that comes next, if it adds these layers' input to their output."""
        after = self._next.get(nodes[-1])
        if after is None or after not in self._free or after not in self._sums:
            return None
        layers = [self._layers[node] for node in nodes]
        keeps_shape = all(map(_keeps_size, layers)) and layers[0].channels_in == layers[-1].channels_out
        given = self._operators[nodes[0]].inputs[0]
        adds_the_input = any(term.id == given.id for term in self._operators[after].inputs)
        return after if keeps_shape and adds_the_input else None


def _suits(layer: Layer) -> bool:
    if layer.code == DEPTHWISE and (layer.taps not in (3, 5) or layer.stride > 2):
        return False
    return layer.channels_out >= _FEWEST_CHANNELS and all(side >= _LEAST_SIDE for side in layer.sides)


def _keeps_size(layer: Layer) -> bool:
    return layer.stride == 1 and (layer.is_padded or layer.taps == 1)
