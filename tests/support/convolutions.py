"""Holds the Winograd delegate to plain arithmetic, inside real LiteRT. `python -m` runs it for the given libraries."""

import itertools
import sys

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, load_delegate

SIDES = (3, 5)
# The most that is allowed for each, in outputs of up to about 12.
_ROUNDING = {3: 5e-5, 5: 1.5e-4}
# In the order of LiteRT's numbers for them.
ACTIVATIONS = [(-np.inf, np.inf), (0, np.inf), (-1, 1), (0, 6)]


class Convolution:
    def __init__(self, library, channels=(16, 16), same=True, activation=0, side=3, stride=1, node=0, scale=1):
        random, self._same, self._limits = np.random.default_rng(0), same, ACTIVATIONS[activation]
        self._weights = random.normal(
            0, (side**2 * channels[0]) ** -0.5, (channels[1], side, side, channels[0])
        ).astype("f")
        self._bias = random.normal(size=channels[1]).astype("f") * scale
        options = schema.Conv2DOptionsT()
        options.padding, options.fusedActivationFunction = int(not same), activation
        options.strideH = options.strideW = stride
        delegate = load_delegate(str(library), {"nodes": str(node)})
        self._interpreter = Interpreter(model_content=self._model(options), experimental_delegates=[delegate])

    def _model(self, options):
        model, graph, operator, code = schema.ModelT(), schema.SubGraphT(), schema.OperatorT(), schema.OperatorCodeT()
        model.version, model.subgraphs, model.operatorCodes, model.buffers = 3, [graph], [code], [schema.BufferT()]
        graph.tensors, graph.inputs, graph.outputs, graph.operators = [], [0], [3], [operator]
        for array in (None, self._weights, self._bias, None):
            graph.tensors.append(tensor := schema.TensorT())
            tensor.shape = [1, 8, 8, self._weights.shape[3]] if array is None else array.shape
            if array is not None:
                tensor.buffer = len(model.buffers)
                model.buffers.append(buffer := schema.BufferT())
                buffer.data = array.ravel().view(np.uint8)
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CONV_2D
        operator.inputs, operator.outputs = [0, 1, 2], [3]
        operator.builtinOptionsType, operator.builtinOptions = schema.BuiltinOptions.Conv2DOptions, options
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def __call__(self, pictures):
        self._interpreter.resize_tensor_input(0, pictures.shape)
        self._interpreter.allocate_tensors()
        self._interpreter.set_tensor(0, pictures)
        self._interpreter.invoke()
        return self._interpreter.get_tensor(3)

    def plainly(self, pictures):
        side = self._weights.shape[1]
        padded = np.pad(pictures.astype("d"), [(0, 0), *[(self._same * (side // 2),) * 2] * 2, (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (side, side), (1, 2))
        with np.errstate(invalid="ignore"):
            return (np.einsum("nhwiyx,oyxi->nhwo", windows, self._weights) + self._bias).clip(*self._limits)


def check_shapes(library, count=60):
    random = np.random.default_rng(1)
    for side in SIDES * (count // len(SIDES)):
        channels, same = 16 * random.integers(1, 4, 2), bool(random.integers(2))
        layer = Convolution(library, channels.tolist(), same, int(random.integers(len(ACTIVATIONS))), side)
        # Twice, since the sizes change from call to call.
        for _ in range(2):
            shape = (random.integers(1, 6), *random.integers(1 if same else side, 15, 2), channels[0])
            got = layer(pictures := random.normal(0, 3, shape).astype("f"))
            np.testing.assert_allclose(got, layer.plainly(pictures), atol=_ROUNDING[side], rtol=0, strict=False)
            np.testing.assert_array_equal(got[-1:], layer(pictures[-1:]), strict=True)


def check_outliers(library):
    """Each pixel is judged by its own size, whatever the scale, and not by the outlier's."""
    random = np.random.default_rng(2)
    outliers = (0, 50, 150, 600, -9999, 1e9, -1e34, np.inf, np.nan)
    for side, scale, outlier in itertools.product(SIDES, (1e-5, 1, 255), outliers):
        layer = Convolution(library, (16, 32), side=side, scale=scale)
        pictures = random.normal(0, scale, (12, 11, 13, 16)).astype("f")
        for row, picture in enumerate(pictures):
            picture[random.integers(11), random.integers(13), slice(None) if row % 2 else 5] = outlier * scale
        got, wanted = layer(pictures), layer.plainly(pictures)
        np.testing.assert_array_equal(np.isfinite(got), finite := np.isfinite(wanted))
        sizes = np.abs(np.where(finite, wanted, 1)).max(-1, keepdims=True)
        np.testing.assert_allclose((got / sizes)[finite], (wanted / sizes)[finite], atol=1e-4, rtol=0)


def check_stars(library):
    """With no bias, what is black stays exactly so. Most of these patches go the plain way."""
    random = np.random.default_rng(3)
    for side, same, activation in itertools.product(SIDES, (False, True), range(len(ACTIVATIONS))):
        layer = Convolution(library, (32, 48), same, activation, side, scale=0)
        pictures = (random.normal(size=(3, 13, 14, 32)) * (random.random((3, 13, 14, 1)) < 0.05)).astype("f")
        got, wanted = layer(pictures), layer.plainly(pictures)
        np.testing.assert_allclose(got, wanted, atol=1e-5, rtol=0)
        assert not got[~wanted.any(-1)].any()


CHECKS = [check_shapes, check_outliers, check_stars]

if __name__ == "__main__":
    for each in sys.argv[1:]:
        for check in CHECKS:
            check(each)
        print(each, "is right")
