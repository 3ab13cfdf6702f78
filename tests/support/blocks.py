"""Holds the fusing delegate to plain arithmetic, inside real LiteRT. `python -m` runs it for the given libraries."""

import sys
from pathlib import Path
from typing import NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, load_delegate

from tests.support.convolutions import ACTIVATIONS

_KINDS = schema.BuiltinOperator
_TYPES = {"float32": schema.TensorType.FLOAT32, "int8": schema.TensorType.INT8, "int32": schema.TensorType.INT32}
# Of the pictures in the file, which may be resized.
_SIDE = 48


def takes_int8(library):
    return Path(library).stem.endswith(("vnni", "asimddp"))


class Pictures(NamedTuple):
    index: int
    channels: int
    scale: np.float32
    zero: int


class Network:
    """A .tflite file that is put together a layer at a time, and what it should answer."""

    def __init__(self, channels, dtype="float32", seed=0):
        self.dtype = dtype
        self._random = np.random.default_rng(seed)
        self._model = schema.ModelT(version=3, buffers=[schema.BufferT()], operatorCodes=[], subgraphs=[])
        self._graph = schema.SubGraphT(tensors=[], operators=[])
        self._model.subgraphs.append(self._graph)
        # By the index of a layer's output: how to work that out from those before it.
        self._steps = {}
        self.input = self._pictures(channels)

    def convolve(self, given, channels=None, taps=1, stride=1, same=True, activation=0, dilation=1, dense=False):
        """Depthwise, unless `channels` is given. A `dense` layer takes pictures of one pixel, without those axes."""
        is_depthwise = channels is None
        got = self._pictures(channels or given.channels)
        shape = (1 if is_depthwise else channels, taps, taps, given.channels)
        spread = (taps**2 * (1 if is_depthwise else given.channels)) ** -0.5
        weights = self._random.normal(0, spread, shape).astype("f")
        bias = self._random.normal(size=got.channels).astype("f")
        scales = None
        if self.dtype == "int8":
            # One for each channel, or one for all.
            scales = (spread / self._random.uniform(30, 50, self._random.choice([1, got.channels]))).astype("f")
            weights = self._random.normal(0, 40, shape).clip(-127, 127).astype(np.int8)
            bias = (bias / given.scale / scales).astype(np.int32)
        options = schema.DepthwiseConv2DOptionsT(depthMultiplier=1) if is_depthwise else schema.Conv2DOptionsT()
        options.padding = int(not same)
        options.fusedActivationFunction = activation
        options.strideH = options.strideW = stride
        options.dilationHFactor = options.dilationWFactor = dilation
        constants = [
            self._tensor(weights, scales, axis=3 if is_depthwise else 0),
            self._tensor(bias, None if scales is None else scales * given.scale),
        ]
        kind = "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D"
        if dense:
            kind, options = "FULLY_CONNECTED", schema.FullyConnectedOptionsT(activation)
            for index in (given.index, constants[0], got.index):
                self._graph.tensors[index].shape = self._graph.tensors[index].shape[::3]
        self._operator(kind, options, [given.index, *constants], got)

        def step(values):
            windows = _windows(values[given.index] - given.zero, taps, stride, same)
            with np.errstate(invalid="ignore"):
                sums = np.einsum("nhwiyx,oyxi->nhw" + "oi"[is_depthwise], windows, weights.astype("d")) + bias
            if scales is not None:
                sums = np.rint(sums.astype("f") * (given.scale * scales / got.scale))
            return self._activate(sums, got, activation)

        self._steps[got.index] = step
        return got

    def add(self, first, second, activation=0):
        got = self._pictures(first.channels)
        self._operator("ADD", schema.AddOptionsT(activation), [first.index, second.index], got)

        def step(values):
            if self.dtype == "float32":
                return self._activate(values[first.index] + values[second.index], got, activation)
            ratios = np.array([first.scale / got.scale, second.scale / got.scale], "d")
            unit = 2 ** (np.floor(np.log2(ratios.max())) - 20)
            factors = np.rint(ratios / unit) * unit
            total = (values[first.index] - first.zero) * factors[0] + (values[second.index] - second.zero) * factors[1]
            return self._activate(np.floor(total + 0.5), got, activation)

        self._steps[got.index] = step
        return got

    def file(self, *outputs):
        """By default it gives its last layer."""
        self._graph.inputs = [self.input.index]
        self._graph.outputs = [each.index for each in outputs] or [max(self._steps)]
        builder = flatbuffers.Builder()
        builder.Finish(self._model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def tensor(self, node, place):
        """An operator's input, or with -1 its output, for a test to alter."""
        operator = self._graph.operators[node]
        return self._graph.tensors[[*operator.inputs, *operator.outputs][place]]

    def plainly(self, pictures):
        values = {self.input.index: pictures.astype("d")}
        for index, step in self._steps.items():
            values[index] = step(values).astype("d")
        return values[max(values)]

    def sample(self, rows, height, width):
        shape = (rows, height, width, self.input.channels)
        if self.dtype == "int8":
            return self._random.integers(-128, 128, shape, np.int8)
        return self._random.normal(0, 2, shape).astype("f")

    def _activate(self, values, got, activation):
        bounds = np.array(ACTIVATIONS[activation], "f")
        if self.dtype == "float32":
            return values.clip(*bounds)
        return (values + got.zero).clip(*np.rint(bounds / got.scale + np.float32(got.zero)).clip(-128, 127))

    def _pictures(self, channels):
        scale, zero = np.float32(self._random.uniform(0.02, 0.06)), int(self._random.integers(-100, 30))
        is_int8 = self.dtype == "int8"
        index = self._tensor(np.empty((1, _SIDE, _SIDE, channels), self.dtype), [scale] if is_int8 else None, zero=zero)
        self._graph.tensors[index].buffer = 0
        self._model.buffers.pop()
        return Pictures(index, channels, scale, zero * is_int8)

    def _tensor(self, array, scales, axis=0, zero=0):
        tensor = schema.TensorT(shape=array.shape, type=_TYPES[array.dtype.name], buffer=len(self._model.buffers))
        if scales is not None:
            zeros = [zero] * len(scales)
            tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=zeros, quantizedDimension=axis)
        self._model.buffers.append(schema.BufferT(array.ravel().view(np.uint8)))
        self._graph.tensors.append(tensor)
        return len(self._graph.tensors) - 1

    def _operator(self, kind, options, inputs, got):
        code = getattr(_KINDS, kind)
        operator = schema.OperatorT(len(self._model.operatorCodes), inputs, [got.index], builtinOptions=options)
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self._model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
        self._graph.operators.append(operator)


def _windows(pictures, taps, stride, same):
    lacking = [max((side - 1) // stride * stride + taps - side, 0) * same for side in pictures.shape[1:3]]
    padded = np.pad(pictures, [(0, 0), *[(each // 2, each - each // 2) for each in lacking], (0, 0)])
    return np.lib.stride_tricks.sliding_window_view(padded, (taps, taps), (1, 2))[:, ::stride, ::stride]


class Runner:
    """With no library, it is LiteRT alone."""

    def __init__(self, file, library=None, blocks="", threads=1):
        delegates = [load_delegate(str(library), {"threads": str(threads), "blocks": blocks})] if library else []
        self._interpreter = Interpreter(model_content=file, experimental_delegates=delegates)

    def __call__(self, pictures):
        interpreter = self._interpreter
        interpreter.resize_tensor_input(0, pictures.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, pictures)
        interpreter.invoke()
        return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def random_block(dtype, seed):
    """The network, its one block as the delegate's option, and the least side that it takes."""
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def channels():
        return int(pick(16, 24, 32, 48, random.integers(16, 100)))

    def geometry(*taps):
        return {"taps": pick(*taps), "stride": 1 if adds else pick(1, 2), "same": adds or pick(True, False)}

    adds = pick(True, False, False)
    kind = pick("expanding", "expanding", "separable", "alone")
    network = Network(channels() if adds or kind == "separable" else pick(1, 3, channels()), dtype, seed)
    got = network.input
    out = got.channels if adds else channels()
    if kind == "expanding":
        got = network.convolve(got, channels(), activation=pick(0, 1, 2, 3), **geometry(1, 1, 2, 3))
    if kind != "alone":
        got = network.convolve(got, activation=pick(0, 1, 2, 3), **geometry(3, 5))
    got = network.convolve(got, out, activation=pick(0, 0, 3), **(geometry(1, 3, 4) if kind == "alone" else {}))
    if adds:
        network.add(*pick((got, network.input), (network.input, got)), activation=pick(0, 1))
    nodes = {"expanding": 3, "separable": 2, "alone": 1}[kind] + adds
    return network, " ".join(map(str, range(nodes))) + ",", 1 if adds else 11


def _agrees(network, got, wanted):
    np.testing.assert_allclose(got, wanted, atol=0 if network.dtype == "int8" else 3e-5, rtol=0)


def _dtypes(library):
    return ("float32", "int8") if takes_int8(library) else ("float32",)


def check_shapes(library, count=50):
    """Neither the other pictures nor the number of threads changes an answer by a bit."""
    random = np.random.default_rng(1)
    for seed in range(count):
        for dtype in _dtypes(library):
            network, block, least = random_block(dtype, seed)
            alone, together = (Runner(network.file(), library, block, threads) for threads in (1, 2 + seed % 3))
            # Twice, since the sizes change from call to call.
            for _ in range(2):
                pictures = network.sample(random.integers(1, 4), *random.integers(least, least + 17, 2))
                got = together(pictures)
                _agrees(network, got, network.plainly(pictures))
                np.testing.assert_array_equal(got[-1:], alone(pictures[-1:]), strict=True)


def check_strips(library):
    """Pictures so large that they are cut up."""
    for dtype in _dtypes(library):
        for stride, taps in ((1, 3), (2, 5)):
            network = Network(3, dtype)
            got = network.convolve(network.convolve(network.input, 72, taps=3, activation=3), taps=taps, stride=stride)
            network.convolve(got, 24)
            pictures = network.sample(1, 61, 150)
            wanted = network.plainly(pictures)
            for threads in (1, 2):
                _agrees(network, Runner(network.file(), library, "0 1 2,", threads)(pictures), wanted)


def check_extreme_sides(library):
    """Sides of one pixel and of hundreds, strides that skip pixels, and more threads than rows or panels."""
    for dtype in _dtypes(library):
        for taps, stride, depthwise_taps in ((1, 1, 5), (1, 3, 3), (2, 5, 5), (7, 2, 3)):
            network = Network(3, dtype)
            expanded = network.convolve(network.input, 40, taps=taps, stride=stride)
            network.convolve(network.convolve(expanded, taps=depthwise_taps, stride=1 + taps % 2), 17)
            for sides in ((1, 1), (1, 700), (700, 1), (2, 3)):
                pictures = network.sample(2, *sides)
                wanted = network.plainly(pictures)
                for threads in (1, 5):
                    _agrees(network, Runner(network.file(), library, "0 1 2,", threads)(pictures), wanted)


def check_dense_layers(library):
    for dtype in _dtypes(library):
        for rows, channels_in, channels_out in ((1, 130, 1001), (3, 7, 16), (20, 64, 37), (9, 40, 40)):
            network = Network(channels_in, dtype)
            dense = network.convolve(network.input, channels_out, activation=rows % 2, dense=True)
            block = "0,"
            if channels_in == channels_out:
                network.add(dense, network.input)
                block = "0 1,"
            pictures = network.sample(rows, 1, 1)
            got = Runner(network.file(), library, block, 2)(pictures[:, 0, 0])
            _agrees(network, got, network.plainly(pictures)[:, 0, 0])


def check_outliers(library):
    """NaN reaches the outputs that depend on it, and no others."""
    for seed in range(12):
        network, block, least = random_block("float32", seed)
        pictures = network.sample(2, least + 9, least + 9)
        pictures[0, seed % 9, seed % 5, -1] = np.nan
        _agrees(network, Runner(network.file(), library, block, 2)(pictures), network.plainly(pictures))


CHECKS = [check_shapes, check_strips, check_extreme_sides, check_dense_layers, check_outliers]

if __name__ == "__main__":
    for each in sys.argv[1:]:
        for check in CHECKS:
            check(each)
        print(each, "is right")
