"""Picks the convolutions of a LiteRT model that are worth running by Winograd's method."""

import math

from agent.builder.exports.layers import CONVOLUTION, Graph, Layer

_CHANNEL_GROUP = 16
# Smaller pictures fill too little of their 4x4 patches.
_LEAST_SIDE = 7
# By the kernel's side. The delegate keeps its weights, and one for each point of a window.
_BYTES_PER_CHANNEL_PAIR = {3: (9 + 36) * 4, 5: (25 + 64) * 4}
_MOST_BYTES = 32 << 20
_LEAST_SHARE = 0.25


def winograd_layers(graph: Graph) -> list[int]:
    """Their nodes. Empty if the model would gain little."""
    suited = {node: layer for node, layer in graph.layers.items() if _suits(layer)}
    chosen = []
    room = _MOST_BYTES
    # The more pixels, the more each byte of weights saves.
    for node in sorted(suited, key=lambda node: -math.prod(suited[node].sides)):
        layer = suited[node]
        size = layer.channels_in * layer.channels_out * _BYTES_PER_CHANNEL_PAIR[layer.taps]
        if size <= room:
            chosen.append(node)
            room -= size
    return sorted(chosen) if graph.is_worth_a_trial(chosen, _LEAST_SHARE) else []


def _suits(layer: Layer) -> bool:
    return (
        layer.code == CONVOLUTION
        and not layer.is_int8
        and layer.taps in _BYTES_PER_CHANNEL_PAIR
        and layer.stride == 1
        and layer.channels_in % _CHANNEL_GROUP == 0
        and layer.channels_out % _CHANNEL_GROUP == 0
        and min(layer.sides) >= _LEAST_SIDE
    )
