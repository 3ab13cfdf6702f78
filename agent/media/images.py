"""Turns encoded images and uint8 pixels into what an image input takes."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from agent.errors import InvalidInput, TooLarge
from model_contracts.tensors import FREE, TensorSpec

if TYPE_CHECKING:
    from model_contracts.tensors import Array

MAX_PIXELS = 100_000_000
MAX_DECODED_BYTES = 2 << 30
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def to_input(array: Array, spec: TensorSpec, on_progress: Callable[[], None]) -> Array:
    """`array` is uint8 pixels in the input's own shape, or one encoded image for each row."""
    assert spec.image is not None and spec.dtype is not None
    if array.dtype == object:
        array = _decode_all(list(array.flat), spec, on_progress)
    if spec.image.range is None and not spec.dtype.startswith("float"):
        return array.astype(spec.dtype)
    low, high = spec.image.range or (0, 1)
    return (array.astype(np.float32) / np.float32(255 / (high - low)) + np.float32(low)).astype(spec.dtype, copy=False)


def _decode_all(files: list[bytes], spec: TensorSpec, on_progress: Callable[[], None]) -> Array:
    shape = spec.shape or (FREE,) * 4
    height, width, channels = (*shape[1:], 1)[:3]
    pictures: list[Array] = []
    for index, data in enumerate(files):
        where = f"Image {index} of input {spec.name!r}"
        pictures.append(_resize(_decode(data, 3 if channels == FREE else channels, where), height, width))
        if pictures[-1].shape != pictures[0].shape:
            raise InvalidInput(f"{where} differs in size from image 0, and the model does not resize. Send it alone.")
        if pictures[0].size * 4 * len(files) > MAX_DECODED_BYTES:
            raise TooLarge(f"The images decode to more than {MAX_DECODED_BYTES} bytes. Send fewer at once.")
        on_progress()
    if not pictures:
        raise InvalidInput(f"Input {spec.name!r} holds no images.")
    return np.stack(pictures).reshape(len(pictures), *pictures[0].shape[:2], -1)[(..., 0) if len(shape) == 3 else ...]


def _decode(data: bytes, channels: int, where: str) -> Array:
    import imageio.v3 as iio
    from PIL import Image

    if channels not in _MODES:
        raise InvalidInput(f"{where}: an image file cannot fill {channels} channels. Send an array.")
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            file: Any
            with iio.imopen(data, "r", plugin="pillow") as file:
                if file.properties(index=0).dtype.itemsize == 1:
                    return np.asarray(file.read(index=0, mode=_MODES[channels], rotate=True))
                # Pillow's own conversion would clip 16-bit pixels to white.
                gray = (np.clip(file.read(index=0, rotate=True), 0, 65535) / 257).round().astype(np.uint8)
                return np.asarray(Image.fromarray(gray).convert(_MODES[channels]))
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error.__cause__ or error, Image.DecompressionBombWarning | Image.DecompressionBombError):
            raise TooLarge(f"{where} has more than {MAX_PIXELS} pixels.") from None
        raise InvalidInput(f"{where} is damaged, or is not an image. Send PNG or JPEG bytes.") from None


def _resize(pixels: Array, height: int, width: int) -> Array:
    from PIL import Image

    size = (pixels.shape[1] if width == FREE else width, pixels.shape[0] if height == FREE else height)
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))
