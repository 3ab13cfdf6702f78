"""Which layers are fused. The delegate must take whatever is proposed, and give the same answers."""

import numpy as np
import pytest

from agent.builder.exports.fused import fused_blocks
from agent.engines import compiled, fused
from tests.support.blocks import Network, Runner


def inverted(network, given, channels=16, **depthwise):
    wide = network.convolve(given, 96, activation=3)
    return wide, network.convolve(network.convolve(wide, **{"taps": 3, "activation": 3} | depthwise), channels)


def mobile(network):
    first = network.convolve(network.convolve(network.convolve(network.input, 32, taps=3), taps=3), 16)
    second = network.add(first, inverted(network, first)[1])
    network.convolve(inverted(network, second, 24, stride=2)[1], 64)


def separable_throughout(network):
    got = network.convolve(network.input, 32, taps=3)
    for _ in range(2):
        got = network.convolve(network.convolve(got, taps=5), 32)


def with_a_branch(network):
    """As a detector's first head has."""
    wide, got = inverted(network, network.input)
    network.add(network.convolve(wide, 16), got)


def with_a_sum_from_further_back(network):
    first = inverted(network, network.input)[1]
    network.add(first, inverted(network, inverted(network, first)[1])[1])


def with_odd_layers(network):
    got = inverted(network, network.input, 64)[1]
    got = network.convolve(got, 8)
    inverted(network, got, dilation=2)


def mostly_full_convolutions(network):
    network.convolve(inverted(network, network.input)[1], 64, taps=3)


@pytest.mark.parametrize(
    ("make", "blocks"),
    [
        (mobile, [[0, 1, 2], [3, 4, 5, 6], [7, 8, 9], [10]]),
        (separable_throughout, [[0, 1, 2], [3, 4]]),
        (with_a_branch, [[0], [1, 2], [3]]),
        (with_a_sum_from_further_back, [[0, 1, 2], [3, 4, 5], [6, 7, 8]]),
        (with_odd_layers, [[0, 1, 2], [4], [6]]),
        (mostly_full_convolutions, []),
    ],
)
def test_the_blocks_of_a_network(make, blocks):
    for dtype in ("int8", "float32"):
        make(network := Network(3, dtype))
        assert fused_blocks(memoryview(network.file())) == blocks
    pictures = network.sample(2, 20, 23)
    for library in compiled.libraries(fused.FOLDER)[:1]:
        got = Runner(network.file(), library, fused.options_for(blocks, 2)["blocks"], 2)(pictures)
        np.testing.assert_allclose(got, Runner(network.file())(pictures), atol=1e-4)


def test_a_layer_that_the_model_gives_out_ends_a_block():
    network = Network(3)
    assert fused_blocks(memoryview(network.file(*inverted(network, network.input)))) == [[0], [1, 2]]
