"""Turns encoded images and uint8 pixels into what an image input takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from agent.errors import InvalidInput, TooLarge
from agent.media.geometry import Picture, fit, place
from model_contracts.tensors import FREE, TensorSpec, layout_of

if TYPE_CHECKING:
    from model_contracts.tensors import Array

MAX_IMAGES = 65_536
MAX_TOTAL_PIXELS = 2_000_000_000
MAX_DECODED_BYTES = 1 << 30
# Pillow's filters keep a table as long as each side.
_MAX_SIDE = 1 << 20


class Pictures:
    """The pictures that a request gives one input. Each is decoded only when it is asked for."""

    def __init__(self, array: Array, spec: TensorSpec) -> None:
        """`array` holds a file for each picture, or is uint8 pixels."""
        assert spec.image is not None
        self._spec = spec
        self._image = spec.image
        self._layout = layout_of(spec)
        self._pixels = None if array.dtype == object else as_pictures(array, spec)
        self.count = array.size if self._pixels is None else len(self._pixels)
        if self._layout.rows not in (FREE, self.count) or not self.count:
            wanted = "at least one image" if self._layout.rows == FREE else f"exactly {self._layout.rows}"
            raise InvalidInput(f"Input {spec.name!r} holds {self.count} images, but takes {wanted}.")
        if self._pixels is None:
            self._open(array)
        elif not self._pixels.size:
            raise InvalidInput(f"The pictures of input {spec.name!r} have no pixels: its shape is {list(array.shape)}.")

    def _open(self, array: Array) -> None:
        from agent.media.files import ImageFile

        name = self._spec.name
        self._files = [
            ImageFile(data, self._image.feature, f"Image {index} of input {name!r}")
            for index, data in enumerate(array.flat)
        ]
        if sum(file.pixel_count for file in self._files) > MAX_TOTAL_PIXELS:
            raise TooLarge(
                f"The images of input {name!r} have more than {MAX_TOTAL_PIXELS} pixels. Send fewer at once."
            )
        self._settle_layout()

    def _settle_layout(self) -> None:
        """[n, 4, 6, 5] is taken to have its channels first, unless the files are 4 by 6 with 5 bands."""
        shape = self._spec.shape
        image = self._image
        if self._layout.axes != "nchw" or not shape or image.size or max(len(image.mean), len(image.std)) > 1:
            return
        if all(file.shape == shape[1:] for file in self._files):
            self._image = replace(image, size=(shape[1], shape[2]))
            self._spec = replace(self._spec, image=self._image)
            self._layout = layout_of(self._spec)

    def read(self, index: int) -> tuple[Array, Picture]:
        """One picture at the input's size, with values from 0 to 255."""
        layout = self._layout
        pixels = self._files[index].read(layout.channels) if self._pixels is None else self._pixels[index]
        picture = place(pixels.shape[0], pixels.shape[1], layout.height, layout.width, self._image)
        size = picture.input_height * picture.input_width * layout.channels * 4
        if size > MAX_DECODED_BYTES or max(pixels.shape) > _MAX_SIDE:
            raise TooLarge(f"Image {index} of input {self._spec.name!r} is too large for this model. Scale it down.")
        return fit(pixels, picture, self._image), picture

    def join(self, fitted: Sequence[Array]) -> Array:
        return arranged(normalised(np.stack(fitted), self._spec), self._spec)


def check_count(name: str, shape: Sequence[int]) -> None:
    """For a list of files, before it is unpacked."""
    if shape and shape[0] > MAX_IMAGES:
        raise TooLarge(f"Input {name!r} holds more than {MAX_IMAGES} images. Send fewer at once.")


def from_pixels(array: Array, spec: TensorSpec) -> Array:
    """For uint8 pixels that have the input's own shape."""
    return arranged(normalised(as_pictures(array, spec), spec), spec)


def unchanged_pictures(array: Array, spec: TensorSpec) -> list[Picture]:
    """For an array that has the input's own shape."""
    count, height, width, _ = as_pictures(array, spec).shape
    return [Picture.unchanged(height, width)] * count


def normalised(pixels: Array, spec: TensorSpec) -> Array:
    """From RGB values between 0 and 255, channels last, to the input's order, range and type."""
    image = spec.image
    dtype = np.dtype(spec.dtype)
    assert image is not None
    if image.order == "bgr" and pixels.shape[-1] >= 3:
        pixels = pixels[..., [2, 1, 0, *range(3, pixels.shape[-1])]]
    low, high = image.range or ((0, 1) if dtype.kind == "f" else (0, 255))
    values: Array = pixels.astype(np.float32)
    values /= np.float32(255 / (high - low))
    values += np.float32(low)
    if image.mean:
        values -= np.array(image.mean, np.float32)
    if image.std:
        values /= np.array(image.std, np.float32)
    if dtype.kind != "f":
        values = values.round().clip(np.iinfo(dtype.name).min, np.iinfo(dtype.name).max)
    return values.astype(dtype, copy=False)


def to_pixels(values: Array, spec: TensorSpec) -> Array:
    """Undoes `normalised`, as nearly as uint8 allows."""
    image = spec.image
    assert image is not None
    low, high = image.range or ((0, 1) if np.dtype(spec.dtype).kind == "f" else (0, 255))
    scaled = values.astype(np.float32) * np.array(image.std or 1, np.float32) + np.array(image.mean or 0, np.float32)
    pixels: Array = np.nan_to_num((scaled - low) * (255 / (high - low))).round().clip(0, 255).astype(np.uint8)
    if image.order == "bgr" and pixels.shape[-1] >= 3:
        return pixels[..., [2, 1, 0, *range(3, pixels.shape[-1])]]
    return pixels


def as_pictures(array: Array, spec: TensorSpec) -> Array:
    """[count, height, width, channels], from that or from the input's own arrangement."""
    layout = layout_of(spec)
    if layout.axes == "nchw" and spec.shape and spec.fits((spec.shape[0], *array.shape[1:])):
        return array.transpose(0, 2, 3, 1)
    if array.ndim == 4:
        return array
    if array.ndim == 3:
        return array[None] if layout.axes == "hwc" else array[..., None]
    if layout.axes != "flat":
        raise InvalidInput(f"Input {spec.name!r} takes pixels as [count, height, width, channels].")
    return array.reshape(len(array), layout.height, layout.width, layout.channels)


def arranged(pictures: Array, spec: TensorSpec) -> Array:
    """From [count, height, width, channels] to the input's own arrangement."""
    match layout_of(spec).axes:
        case "nchw":
            return np.ascontiguousarray(pictures.transpose(0, 3, 1, 2))
        case "nhw":
            return np.ascontiguousarray(pictures[..., 0])
        case "hwc":
            return np.ascontiguousarray(pictures[0])
        case "flat":
            return pictures.reshape(len(pictures), -1)
    return np.ascontiguousarray(pictures)
