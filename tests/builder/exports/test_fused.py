"""Which layers are fused. The delegate must take whatever is proposed, and give the same answers."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from agent.builder.exports.fused import fused_blocks
from agent.builder.exports.layers import Graph
from agent.engines import compiled, fused
from tests.support.blocks import Network, Runner


def blocks_of(file):
    return fused_blocks(Graph(memoryview(file)))


def assert_same_when_fused(file, blocks, pictures):
    for library in compiled.libraries(fused.FOLDER)[:1]:
        got = Runner(file, library, fused.options_for(blocks, 2)["blocks"], 2)(pictures)
        np.testing.assert_allclose(got, Runner(file)(pictures), atol=1e-4)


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
        assert blocks_of(network.file()) == blocks
    assert_same_when_fused(network.file(), blocks, network.sample(2, 20, 23))


def test_a_layer_that_the_model_gives_out_ends_a_block():
    network = Network(3)
    assert blocks_of(network.file(*inverted(network, network.input))) == [[0], [1, 2]]


def test_a_layer_whose_output_nothing_wants_is_left_to_litert():
    network = Network(3)
    got = inverted(network, network.input)[1]
    network.convolve(got, 16)
    assert blocks_of(network.file(got)) == [[0, 1, 2]]
    assert_same_when_fused(network.file(got), [[0, 1, 2]], network.sample(1, 8, 8))


@pytest.mark.parametrize(
    ("place", "shape"), [(-1, [1, 48, 48]), (-1, []), (2, [1, 16])], ids=["output", "no rank", "bias"]
)
def test_a_layer_with_an_odd_shape_that_litert_puts_up_with_is_left_to_it(place, shape):
    network = Network(3)
    got = inverted(network, network.input)[1]
    network.add(network.convolve(got, 16), got)
    network.tensor(3, place).shape = shape
    assert blocks_of(network.file()) == [[0, 1, 2]]
    assert_same_when_fused(network.file(), [[0, 1, 2]], network.sample(1, 8, 8))


def test_sparse_weights_are_left_to_litert():
    network = Network(16)
    network.convolve(network.input, 16, dense=True)
    assert list(Graph(memoryview(network.file())).layers) == [0]
    # Its values are now those of the left half of each row.
    weights = network.tensor(0, 1)
    weights.shape = [16, 32]
    network.tensor(0, 0).shape = [1, 32]
    rows = schema.DimensionMetadataT(schema.DimensionType.DENSE, denseSize=16)
    columns = schema.DimensionMetadataT(schema.DimensionType.SPARSE_CSR)
    columns.arraySegmentsType = columns.arrayIndicesType = schema.SparseIndexVector.Int32Vector
    columns.arraySegments = schema.Int32VectorT(list(range(0, 257, 16)))
    columns.arrayIndices = schema.Int32VectorT(list(range(16)) * 16)
    weights.sparsity = schema.SparsityParametersT(traversalOrder=[0, 1], dimMetadata=[rows, columns])
    assert Runner(network.file())(np.ones((1, 32), "f")).shape == (1, 16)
    assert Graph(memoryview(network.file())).layers == {}
