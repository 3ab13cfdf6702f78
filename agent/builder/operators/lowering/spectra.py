"""Fourier transforms, arithmetic on complex numbers, and the fused spectrogram and MFCC of TensorFlow's audio tools.

LiteRT transforms only real signals whose length is a power of two, and can do nothing with the result but take it
apart. So a complex tensor is kept as its two parts, and any other transform is a product with a matrix.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from agent.builder.operators import bounds
from agent.builder.operators.lowering.building import copy, finite, require, sizes
from agent.builder.operators.site import Tensor, Unsupported

# The matrices of a real transform of this length take 17 MB.
_LONGEST_PRODUCT = 2048


@dataclass(frozen=True)
class Parts:
    real: Tensor
    imaginary: Tensor


def parts_of(x: Tensor | Parts) -> Parts:
    if isinstance(x, Parts):
        return x
    if not x.dtype.is_complex:
        real = tf.cast(x, tf.float32)
        return Parts(real, tf.zeros_like(real))
    value = tf.get_static_value(x)
    if value is None:
        return Parts(tf.math.real(x), tf.math.imag(x))
    return Parts(tf.constant(value.real), tf.constant(value.imag))


def _product(a: Parts, b: Parts) -> Parts:
    return Parts(a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real)


def _magnitude(x: Parts) -> Tensor:
    return tf.sqrt(finite(tf.square(x.real) + tf.square(x.imaginary)))


def _exponential(x: Parts) -> Parts:
    size = finite(tf.exp(finite(x.real)))
    return Parts(size * tf.cos(x.imaginary), size * tf.sin(x.imaginary))


_ARITHMETIC: dict[str, Callable[..., Tensor | Parts]] = {
    "Real": lambda x: x.real,
    "Imag": lambda x: x.imaginary,
    "ComplexAbs": _magnitude,
    "Angle": lambda x: tf.atan2(x.imaginary, x.real),
    "Conj": lambda x: Parts(x.real, -x.imaginary),
    "Exp": _exponential,
    "Mul": _product,
    "Add": lambda a, b: Parts(a.real + b.real, a.imaginary + b.imaginary),
    "AddV2": lambda a, b: Parts(a.real + b.real, a.imaginary + b.imaginary),
    "Sub": lambda a, b: Parts(a.real - b.real, a.imaginary - b.imaginary),
}


def of_complex(op: Any, *inputs: Any) -> list[Any] | None:
    """For any operation that takes or gives complex numbers. None keeps it, for LiteRT's own complex tensors."""
    if op.type == "Cast":
        x = parts_of(inputs[0])
        return [x if op.outputs[0].dtype.is_complex else tf.cast(x.real, op.outputs[0].dtype)]
    is_native = not any(isinstance(each, Parts) for each in inputs)
    if op.type in _ARITHMETIC and not (is_native and op.type in ("Real", "Imag", "ComplexAbs")):
        return [_ARITHMETIC[op.type](*map(parts_of, inputs))]
    if is_native:
        return None
    if not bounds.moves_values(op) or op.type == "OnesLike":
        raise Unsupported(f"is not known to compute {op.type} of complex numbers as TensorFlow does")
    given = [parts_of(new) if old.dtype.is_complex else new for old, new in zip(op.inputs, inputs, strict=True)]
    reals = copy(op, [each.real if isinstance(each, Parts) else each for each in given], as_real=True)
    imaginaries = copy(op, [each.imaginary if isinstance(each, Parts) else each for each in given], as_real=True)
    results = zip(op.outputs, reals, imaginaries, strict=True)
    return [Parts(real, imaginary) if old.dtype.is_complex else real for old, real, imaginary in results]


def join(op: Any, real: Tensor, imaginary: Tensor) -> Parts:
    if real.shape.is_fully_defined() and real.shape == imaginary.shape:
        return Parts(real, imaginary)
    shape = tf.broadcast_dynamic_shape(tf.shape(real), tf.shape(imaginary))
    return Parts(tf.broadcast_to(real, shape), tf.broadcast_to(imaginary, shape))


def _fixed_length(length: Any) -> int:
    if length is None or not 0 < length <= _LONGEST_PRODUCT:
        raise Unsupported(f"needs this Fourier transform to have a fixed length of up to {_LONGEST_PRODUCT}")
    return int(length)


def _stated_length(length: Tensor) -> int | None:
    value = tf.get_static_value(length)
    return None if value is None else int(value[0])


def _angles(rows: int, columns: int, length: int) -> Any:
    return np.outer(range(rows), range(columns)) % length * (2 * math.pi / length)


def _times(x: Tensor, matrix: Any) -> Tensor:
    """Along the last axis, of which it takes as many entries as the matrix has rows."""
    *leading, size = sizes(x)
    count = len(matrix)
    require(tf.greater_equal(size, count), "it is too short for a Fourier transform")
    rows = tf.reshape(finite(x[..., :count]), [-1, count])
    return tf.reshape(rows @ np.float32(matrix), [*leading, matrix.shape[1]])


def real_transform(op: Any, x: Tensor, stated: Tensor) -> Parts | None:
    length = _stated_length(stated)
    if length is None or length.bit_count() == 1:
        return None
    angles = _angles(_fixed_length(length), length // 2 + 1, length)
    return Parts(_times(x, np.cos(angles)), _times(x, -np.sin(angles)))


def inverse_real_transform(op: Any, x: Tensor | Parts, stated: Tensor) -> Tensor:
    length = _fixed_length(_stated_length(stated))
    angles = _angles(length // 2 + 1, length, length)
    # Each frequency stands for its mirror image too, unless it is its own.
    counts = np.where(np.arange(len(angles)) * 2 % length, 2, 1)[:, None] / length
    x = parts_of(x)
    return _times(x.real, counts * np.cos(angles)) - _times(x.imaginary, counts * np.sin(angles))


def transform(op: Any, x: Tensor | Parts) -> Parts:
    """FFT and IFFT."""
    x = parts_of(x)
    length = _fixed_length(x.real.shape[-1])
    angles = _angles(length, length, length)
    factors = np.exp(-1j * angles) if op.type == "FFT" else np.exp(1j * angles) / length
    real = _times(x.real, factors.real) - _times(x.imaginary, factors.imag)
    return Parts(real, _times(x.real, factors.imag) + _times(x.imaginary, factors.real))


def spectrogram(op: Any, samples: Tensor) -> Tensor:
    """From [time, channels] to [channels, frames, frequencies]."""
    size = op.get_attr("window_size")
    stride = op.get_attr("stride")
    frames = tf.maximum((sizes(samples)[0] - size) // stride + 1, 0)
    places = tf.range(frames)[:, None] * stride + tf.range(size)
    hann = np.float32(0.5 - 0.5 * np.cos(2 * math.pi * np.arange(size) / size))
    windows = tf.gather(tf.transpose(samples), places, axis=1) * hann
    magnitudes = tf.abs(tf.signal.rfft(windows, [1 << (size - 1).bit_length()]))
    return finite(tf.square(magnitudes)) if op.get_attr("magnitude_squared") else magnitudes


def mfcc(op: Any, powers: Tensor, sample_rate: Tensor) -> Tensor:
    rate = tf.get_static_value(sample_rate)
    if rate is None or powers.shape[-1] is None:
        raise Unsupported("needs Mfcc to have a constant sample rate and a fixed number of frequencies")
    low = op.get_attr("lower_frequency_limit")
    high = op.get_attr("upper_frequency_limit")
    bands = op.get_attr("filterbank_channel_count")
    step = rate / 2 / (powers.shape[-1] - 1)
    first = int(low / step + 1.5)
    last = int(high / step)
    edges = np.linspace(math.log1p(low / 700), math.log1p(high / 700), bands + 2)
    mels = np.log1p(np.arange(first, last + 1) * step / 700)
    triangles = np.maximum(1 - np.abs(mels[:, None] - edges[1:-1]) / (edges[1] - edges[0]), 0)
    energies = _times(tf.sqrt(powers[..., first:]), triangles)
    cosines = np.cos(np.outer(np.arange(bands) + 0.5, range(op.get_attr("dct_coefficient_count"))) * math.pi / bands)
    return _times(tf.math.log(tf.maximum(energies, 1e-12)), cosines * math.sqrt(2 / bands))
