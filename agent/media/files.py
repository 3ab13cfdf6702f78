"""Reads one image file, whether it comes bare, as base64, or inside a tf.train.Example."""

from __future__ import annotations

import functools
import io
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from agent.errors import InvalidInput, TooLarge
from agent.media import base64

if TYPE_CHECKING:
    from model_contracts.tensors import Array

MAX_PIXELS = 100_000_000
# Pillow reads many more, some of them by starting other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
_MAGIC = re.compile(rb"\xff\xd8|\x89PNG|BM|GIF8|P[1-6f]\s|RIFF|II[*+]\0|MM\0[*+]")
_REMEDY = "Send the bytes of a whole JPEG, PNG, WebP, GIF, BMP, TIFF or PNM file."
# Editors leave megabytes of history in a PNG, and Pillow refuses the file past one.
_MAX_METADATA = 32 << 20
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_USUAL_FEATURE = "image/encoded"
_LIMITS = threading.RLock()
# By EXIF orientation.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180, 4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE, 6: Image.Transpose.ROTATE_270, 7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}  # fmt: skip


class ImageFile:
    """Its header has been read, and its pixels have not."""

    def __init__(self, data: bytes, feature: str | None, title: str) -> None:
        """`title` starts a sentence that says which image it is."""
        self._title = title
        self._data = _unwrap(data, feature, title)
        if not _MAGIC.match(self._data):
            found = f"it starts with {data[:24]!r}" if data else "it is empty"
            raise InvalidInput(f"{title} is not an image that can be read: {found}. {_REMEDY}")
        with self._opened() as image:
            self.pixel_count = image.width * image.height

    def read(self, channels: int) -> Array:
        """uint8 [height, width, channels] of its first frame, upright."""
        mode = _mode_of(channels, self._title)
        with self._opened() as image:
            image.load()
            converted = _in_8_bits(image, _white_of(image, self._title)).convert(mode)
            if (turn := _turn_of(image)) is not None:
                converted = converted.transpose(turn)
            return np.asarray(converted).reshape(converted.height, converted.width, channels)

    def _opened(self) -> AbstractContextManager[Image.Image]:
        return _opened(io.BytesIO(self._data), self._title, MAX_PIXELS)


class LargePicture:
    """A picture to be cut up. It is held once, as Pillow decoded it, and converted a band at a time."""

    def __init__(self, file: BinaryIO, channels: int, max_pixels: int) -> None:
        self._mode = _mode_of(channels, "It")
        self._channels, self._max_pixels = channels, max_pixels
        if not _MAGIC.match(file.read(8)):
            raise InvalidInput(f"It is not an image that can be read. {_REMEDY}")
        with _opened(file, "It", max_pixels) as image:
            image.load()
            self._white, turn = _white_of(image, "It"), _turn_of(image)
            self._image = image if turn is None else image.transpose(turn)
        self.height, self.width = self._image.height, self._image.width

    def band(self, top: int, bottom: int) -> Array:
        """uint8 [lines, width, channels]."""
        with _limited(self._max_pixels):
            lines = self._image.crop((0, top, self.width, bottom))
        return np.asarray(_in_8_bits(lines, self._white).convert(self._mode)).reshape(-1, self.width, self._channels)


def _mode_of(channels: int, title: str) -> str:
    if channels not in _MODES:
        raise InvalidInput(f"{title} cannot fill {channels} channels. Send an array.")
    return _MODES[channels]


@contextmanager
def _limited(max_pixels: int) -> Iterator[None]:
    """Pillow's limits are the whole process's, which may be a caller's own."""
    with _LIMITS, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = max_pixels, _MAX_METADATA
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = before


@contextmanager
def _opened(file: BinaryIO, title: str, max_pixels: int) -> Iterator[Image.Image]:
    try:
        with _limited(max_pixels), Image.open(file, formats=_FORMATS) as image:
            yield image
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise TooLarge(f"{title} has more than {max_pixels} pixels. Scale it down.") from None
    except MemoryError:
        raise TooLarge(f"{title} is too large for this device's memory. Scale it down.") from None
    except InvalidInput:
        raise
    except Exception:
        raise InvalidInput(f"{title} is damaged or cut short. {_REMEDY}") from None


def _in_8_bits(image: Image.Image, white: int | None) -> Image.Image:
    """Pillow's own conversion would clip 16-bit pixels to white."""
    if white is None:
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    return Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))


def _white_of(image: Image.Image, title: str) -> int | None:
    """None if its pixels have 8 bits or fewer."""
    if not image.mode.startswith(("I", "F")):
        return None
    if image.mode == "F":
        # Resampling overshoots a little.
        if (brightest := np.nan_to_num(np.asarray(image)).max()) < 1.5 * 255:
            return 1 if brightest < 1.5 else 255
    elif image.format != "TIFF":
        return 65535
    elif image.mode != "I":
        return (1 << int(np.max(image.getexif()[ExifTags.Base.BitsPerSample]))) - 1
    raise InvalidInput(
        f"{title} has signed, 32-bit or floating pixels, and does not say which value is white. "
        "Save it with 8 or 16 unsigned bits, or send an array."
    )


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    # Cameras and editors write all sorts of broken EXIF beside good pixels.
    with suppress(Exception):
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _unwrap(data: bytes, feature: str | None, title: str) -> bytes:
    if not _MAGIC.match(data):
        data = base64.decode(data) or data
    # The tag of an Example's only field.
    if data.startswith(b"\n"):
        data = _from_example(data, feature, title)
    return data if _MAGIC.match(data) else base64.decode(data) or data


@functools.cache
def _example() -> Any:
    from agent.wire import protobuf

    return functools.partial(protobuf.parse, protobuf.define(protobuf.EXAMPLE).Example)


def _from_example(data: bytes, feature: str | None, title: str) -> bytes:
    try:
        features = _example()(data).features.feature
    except InvalidInput:
        return data
    held = {name: each.bytes_list.value for name, each in features.items() if each.bytes_list.value}
    if feature or _USUAL_FEATURE in held:
        files = list(held.get(feature or _USUAL_FEATURE, ()))
    else:
        files = [value for values in held.values() for value in values if _MAGIC.match(value)]
    if len(files) != 1:
        raise InvalidInput(
            f"{title} is an Example with the features {sorted(name[:100] for name in features)[:20]}. "
            f"It must hold one image file, in {feature or _USUAL_FEATURE!r}."
        )
    return bytes(files[0])
