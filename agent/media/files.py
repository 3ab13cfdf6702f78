"""Reads one image file, whether it comes bare, as base64, or inside a tf.train.Example."""

from __future__ import annotations

import functools
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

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
        if channels not in _MODES:
            raise InvalidInput(f"{self._title} cannot fill {channels} channels. Send an array.")
        with self._opened() as image:
            image.load()
            converted = _in_8_bits(image, self._title).convert(_MODES[channels])
            if (turn := _turn_of(image)) is not None:
                converted = converted.transpose(turn)
            return np.asarray(converted).reshape(converted.height, converted.width, channels)

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = MAX_PIXELS, _MAX_METADATA
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                warnings.simplefilter("error", Image.DecompressionBombWarning)
                with Image.open(io.BytesIO(self._data), formats=_FORMATS) as image:
                    yield image
        except (Image.DecompressionBombWarning, Image.DecompressionBombError):
            raise TooLarge(f"{self._title} has more than {MAX_PIXELS} pixels. Scale it down.") from None
        except MemoryError:
            raise TooLarge(f"{self._title} is too large for this device's memory. Scale it down.") from None
        except InvalidInput:
            raise
        except Exception:
            raise InvalidInput(f"{self._title} is damaged or cut short. {_REMEDY}") from None


def _in_8_bits(image: Image.Image, title: str) -> Image.Image:
    """Pillow's own conversion would clip 16-bit pixels to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    if (white := _white_of(image, values)) is None:
        raise InvalidInput(
            f"{title} has signed, 32-bit or floating pixels, and does not say which value is white. "
            "Save it with 8 or 16 unsigned bits, or send an array."
        )
    return Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))


def _white_of(image: Image.Image, values: Array) -> int | None:
    if image.mode == "F":
        # Resampling overshoots a little.
        return 1 if values.max() < 1.5 else 255 if values.max() < 1.5 * 255 else None
    if image.format != "TIFF":
        return 65535
    return None if image.mode == "I" else (1 << int(np.max(image.getexif()[ExifTags.Base.BitsPerSample]))) - 1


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
