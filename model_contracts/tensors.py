"""Tensors as bytes, and what a model says of the ones that it takes and gives."""

from __future__ import annotations

import functools
import io
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec

from model_contracts.errors import ContractError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
    _Held = bytes | bytearray | memoryview
else:
    # msgspec decodes no union of byte types.
    _Held = memoryview

Buffer = bytes | bytearray | memoryview

STRING = "string"
ITEM_SIZES = {
    "bool": 1, "int8": 1, "uint8": 1,
    "float16": 2, "int16": 2, "uint16": 2,
    "float32": 4, "int32": 4, "uint32": 4,
    "float64": 8, "int64": 8, "uint64": 8,
}  # fmt: skip
DTYPES = (*ITEM_SIZES, STRING)
FREE = -1
MAX_RANK = 32
DEFAULT_SIGNATURE = "serving_default"

_NAMES = {f"{'<' if size > 1 else '|'}{name[0]}{size}": name for name, size in ITEM_SIZES.items()}
_LENGTH = struct.Struct("<I")
_FEW_VALUES = 4096

Holds = Literal["scores", "classes"]
Fit = Literal["stretch", "crop", "letterbox"]
Resize = Literal[
    "pillow-bilinear", "pillow-bicubic", "pillow-lanczos", "pillow-box", "pillow-nearest",
    "tf2-bilinear", "tf2-nearest", "tf1-bilinear", "tf1-bilinear-aligned", "tf1-nearest",
]  # fmt: skip


_CHANNELS = (1, 3, 4)
# Beside those of a photograph: how many bands of a TIFF are likelier than so short a side.
_MAX_BANDS = 16
# n is the batch axis. In "flat", each row is one picture's values in a line.
Axes = Literal["nhwc", "nchw", "nhw", "hwc", "flat"]
# An input of one value with such a name is told the sample rate of sound.
RATE_INPUTS = ("sr", "rate", "sample_rate", "samplerate", "sampling_rate")


class ImageSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """Marks an input that also takes encoded images and uint8 pixels."""

    # What 0..255 maps to. Default: 0..1 for a float input, unchanged for an integer one.
    range: tuple[float, float] | None = None
    # docs/images.md describes the rest.
    size: tuple[int, int] | None = None
    resize: Resize = "pillow-bilinear"
    fit: Fit = "stretch"
    crop: float = 1.0
    fill: int = 0
    order: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    feature: str | None = None


class Quantization(msgspec.Struct, frozen=True):
    """How a model holds real numbers as integers: real = scale * (integer - zero_point). Or else as float16."""

    dtype: str
    scale: float
    zero_point: int

    @property
    def range(self) -> tuple[float, float]:
        """The least and the greatest real number that its integers stand for."""
        count = 1 << 8 * ITEM_SIZES[self.dtype]
        least = 0 if self.dtype.startswith("u") else -count // 2
        return self.scale * (least - self.zero_point), self.scale * (least + count - 1 - self.zero_point)

    def encode(self, real: Array) -> Array:
        """To the nearest, and clipped. Raises FloatingPointError for NaN, which no integer stands for."""
        import numpy as np

        if self.dtype == "float16":
            return real.astype(np.float16)
        limits = np.iinfo(self.dtype)
        with np.errstate(invalid="raise", over="ignore"):
            steps = np.divide(real, np.float32(self.scale), np.empty(real.shape, np.float32))
            np.rint(steps, steps)
            steps += self.zero_point
            return steps.clip(limits.min, limits.max, steps).astype(self.dtype)

    def decode(self, stored: Array) -> Array:
        if stored.ndim and stored.size <= _FEW_VALUES and stored.itemsize == 1:
            # Just after an engine has run, each call of numpy costs more than this many values do.
            return _decoded_bytes(self, stored.dtype).take(stored)
        return self._work_out(stored)

    def _work_out(self, stored: Array) -> Array:
        real = stored.astype("float32")
        real -= self.zero_point
        real *= self.scale
        return real


@functools.lru_cache(256)
def _decoded_bytes(quantization: Quantization, dtype: Any) -> Array:
    """Negative integers come last, which is where they index."""
    import numpy as np

    return quantization._work_out(np.arange(256, dtype=np.uint8).view(dtype))


class TensorSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """An input or output. None means not known, for a shape not even its rank."""

    name: str
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    image: ImageSpec | None = None
    # Its tensor's name in a SavedModel. It is only shown.
    node: str | None = None
    # Of an output that has labels or is ranked: a score for each class along its last axis, or class numbers.
    holds: Holds | None = None
    # Of an output: its first axis counts what was found, such as boxes, and is no batch axis.
    is_list: bool = False
    # Of an input: the headings of the table columns that fill it, in order.
    columns: tuple[str, ...] = ()
    # Of an input that takes sound: its samples per second.
    sample_rate: int | None = None
    # Callers see float32. An input also takes these integers, as they are.
    quantization: Quantization | None = None

    @property
    def holds_scores(self) -> bool:
        """As opposed to class numbers. Where the builder has not said, the type does."""
        if self.holds:
            return self.holds == "scores"
        # A byte cannot number so many classes, but can score each.
        is_quantized = self.dtype in ("uint8", "int8") and len(self.shape or ()) == 2 and max(self.shape or ()) > 127
        return is_quantized or not (self.dtype or "").startswith(("int", "uint", "bool"))

    def fits(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(w in (FREE, g) for w, g in zip(self.shape, shape, strict=True))

    def __str__(self) -> str:
        return f"{self.dtype or 'any type'} {'of any shape' if self.shape is None else list(self.shape)}"


class State(msgspec.Struct, frozen=True, omit_defaults=True):
    """A tensor that a stream keeps from one call to the next. See `model_contracts.state`."""

    # The graph's input that takes it.
    input: str
    # The graph's output that gives its next value.
    output: str | None = None
    # Instead of an output: callers send this input, and so many of its last values go before the next call's.
    context: int = 0
    axis: int = 1
    # What every element is at the start.
    initial: float = 0
    # A free size is the number of rows in a request. The builder fills these two in.
    shape: tuple[int, ...] | None = None
    dtype: str | None = None


class Signature(msgspec.Struct, frozen=True, omit_defaults=True):
    """One way to call a model. A model's first signature is its default."""

    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # A SavedModel's own `method_name`.
    method: str | None = None
    # With any, it can be called only in a stream.
    state: tuple[State, ...] = ()


class Tensor(msgspec.Struct, frozen=True, gc=False):
    """Little-endian, row-major values; each string is a 4-byte length and its bytes. Holding one needs no numpy."""

    dtype: str
    shape: tuple[int, ...]
    data: _Held

    @classmethod
    def from_array(cls, array: Array) -> Tensor:
        # `dtype.name` alone takes longer than all the rest.
        name = _NAMES.get(array.dtype.str)
        if name and array.flags.c_contiguous and array.size:
            return cls(name, array.shape, array.data.cast("B"))
        import numpy as np

        if array.dtype.kind in "OSU":
            return cls(STRING, array.shape, pack_strings(array.flat))
        if array.dtype.name not in ITEM_SIZES:
            raise ContractError(f"{array.dtype} is not a supported dtype. Use one of: {', '.join(DTYPES)}.")
        flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
        return cls(array.dtype.name, array.shape, flat.view(np.uint8).data)

    def to_array(self) -> Array:
        """A view of the data, or for strings an object array of bytes."""
        import numpy as np

        if self.dtype == STRING:
            return np.fromiter(unpack_strings(self.data), object).reshape(self.shape)
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def check(self) -> None:
        """Refuse a tensor from outside whose bytes do not match its type and shape."""
        if self.dtype not in DTYPES:
            raise ContractError(f"its dtype {self.dtype[:40]!r} is not one of: {', '.join(DTYPES)}")
        if len(self.shape) > MAX_RANK or min(self.shape, default=0) < 0 or _is_absurd(self.shape):
            raise ContractError(f"its shape must be at most {MAX_RANK} sizes, none negative or absurdly large")
        count = math.prod(self.shape)
        # Strings are only counted where they are unpacked, since that takes a step for each.
        if self.dtype == STRING:
            fits = len(self.data) >= count * _LENGTH.size
        else:
            fits = len(self.data) == count * ITEM_SIZES[self.dtype]
        if not fits:
            raise ContractError(f"its {len(self.data)} bytes do not make {self.dtype} {list(self.shape)}")


def _is_absurd(shape: tuple[int, ...]) -> bool:
    """An empty tensor can claim any other dimensions, and numpy refuses to shape the largest."""
    return math.prod(filter(None, shape)) >= 1 << 48


def as_array(value: object) -> Array:
    """Like `np.asarray`, but strings stay objects, since numpy's own string types drop the NULs at their end."""
    import numpy as np

    array = np.asarray(value)
    return np.array(value, object) if array.dtype.kind in "SU" else array


def ends_in_nul(array: Array) -> bool:
    """Whether it has a string that a .npy file would cut short."""
    return array.dtype.hasobject and any(item.endswith(b"\0") for item in array.flat)


def pack_strings(items: Iterable[object]) -> bytes:
    # `join` would take 200 bytes for each, however short.
    packed = io.BytesIO()
    write = packed.write
    for item in items:
        if not isinstance(item, str | bytes | bytearray | memoryview):
            raise ContractError(f"A string tensor holds str or bytes, not {type(item).__name__}.")
        data = item.encode() if isinstance(item, str) else bytes(item)
        write(_LENGTH.pack(len(data)))
        write(data)
    return packed.getvalue()


def unpack_strings(data: Buffer) -> Iterator[bytes]:
    view = memoryview(data)
    at = 0
    while at < len(view):
        start = at + _LENGTH.size
        length = _LENGTH.unpack_from(view, at)[0] if start <= len(view) else 0
        at = start + length
        if at > len(view):
            raise ContractError("A string's length runs past the end of its tensor.")
        yield bytes(view[start:at])


def bytes_of_first(dtype: str, count: int, data: memoryview) -> int:
    """How many of a tensor's bytes hold its first `count` values."""
    if dtype != STRING:
        return count * ITEM_SIZES[dtype]
    size = 0
    with suppress(struct.error):
        for _ in range(count):
            size += _LENGTH.size + _LENGTH.unpack_from(data, size)[0]
    return size


class Layout(NamedTuple):
    """A size may be FREE."""

    axes: Axes
    rows: int
    height: int
    width: int
    channels: int


def layout_of(spec: TensorSpec) -> Layout:
    assert spec.image is not None
    own = _own_layout(spec)
    height, width = spec.image.size or (own.height, own.width)
    if own.height not in (FREE, height) or own.width not in (FREE, width):
        raise ContractError(f"Input {spec.name!r} is {spec}, which image.size contradicts. Drop the size.")
    layout = own._replace(height=height, width=width, channels=3 if own.channels == FREE else own.channels)
    for key, given in (("mean", spec.image.mean), ("std", spec.image.std)):
        if given and len(given) not in (1, layout.channels):
            raise ContractError(f"Input {spec.name!r} has {layout.channels} channels. Give image.{key} one for each.")
    return layout


def _own_layout(spec: TensorSpec) -> Layout:
    assert spec.image is not None
    match spec.shape or (FREE,) * 4:
        case (rows, height, width, channels) if spec.image.size == (height, width) != (width, channels):
            return Layout("nhwc", rows, height, width, channels)
        case (rows, channels, height, width) if channels in _CHANNELS and (width > 4 or height == width == FREE):
            return Layout("nchw", rows, height, width, channels)
        case (rows, channels, height, width) if width not in _CHANNELS and _are_bands(channels, height, width):
            return Layout("nchw", rows, height, width, channels)
        case (rows, height, width, channels):
            return Layout("nhwc", rows, height, width, channels)
        case (height, width, channels) if channels in _CHANNELS or _are_bands(channels, height, width):
            return Layout("hwc", 1, height, width, channels)
        case (rows, height, width):
            return Layout("nhw", rows, height, width, 1)
        case (rows, count) if count > 0:
            for channels in _CHANNELS:
                height, width = spec.image.size or (math.isqrt(count // channels),) * 2
                if height * width * channels == count:
                    return Layout("flat", rows, height, width, channels)
    raise ContractError(
        f"Input {spec.name!r} is {spec}, which no picture is known to fill. "
        "For a flattened one, give image.size = [height, width]."
    )


def _are_bands(count: int, height: int, width: int) -> bool:
    if not 1 < count <= _MAX_BANDS:
        return False
    return height == width == FREE or count < height == width or min(height, width) > _MAX_BANDS
