"""Reads one image file, whether it comes bare, as base64, or inside a tf.train.Example."""

from __future__ import annotations

import io
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from PIL import Image, PngImagePlugin, UnidentifiedImageError

from agent.errors import InvalidInput, OutOfMemory, TooLarge
from agent.media import base64
from agent.media.rasters import Raster, RasterHeader, cannot_fill, header_of, orientation_of, tiff_header

if TYPE_CHECKING:
    from model_contracts.tensors import Array

MAX_PIXELS = 100_000_000
# As many pixels with four bands of 16 bits.
_MAX_RASTER_BYTES = 8 * MAX_PIXELS
# What Pillow holds of a pixel in colour.
_PIXEL_BYTES = 4
# Pillow reads many more, some of them by starting other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF")
_MAGIC = re.compile(rb"\xff\xd8|\x89PNG|BM|GIF8|P[1-6f]\s|RIFF|II[*+]\0|MM\0[*+]|\0\0\0(?s:.ftyp(?:.{4}){0,13})avi[fs]")
_MAGIC_BYTES = 64
_REMEDY = "Send the bytes of a whole JPEG, PNG, WebP, AVIF, GIF, BMP, TIFF or PNM file."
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
        with self._opened() as opened:
            if isinstance(opened, RasterHeader):
                self.shape = opened.shape
            else:
                self.shape = opened.height, opened.width, len(opened.getbands())
        self.pixel_count = self.shape[0] * self.shape[1]

    def read(self, channels: int) -> Array:
        """[height, width, channels] of its first frame, upright. From 0 to 255: uint8, or float32 if it is finer."""
        with self._opened() as opened:
            if isinstance(opened, RasterHeader):
                raster = opened.decode()
                return raster.lines(0, len(raster.samples), channels, self._title)
            mode = _mode_of(opened, channels, self._title)
            opened.load()
            converted = _upright(opened if opened.mode == mode else opened.convert(mode), opened)
            return np.asarray(converted).reshape(converted.height, converted.width, channels)

    def orientation(self) -> int:
        """EXIF's number for how `read` turns it. `shape` is from before that."""
        with self._opened() as opened:
            return 1 if isinstance(opened, RasterHeader) else orientation_of(opened)

    def _opened(self) -> AbstractContextManager[Image.Image | RasterHeader]:
        return _opened(io.BytesIO(self._data), self._title, MAX_PIXELS, _MAX_RASTER_BYTES)


class LargePicture:
    """A picture to be cut up. It is held once, as it was decoded, and converted a band of lines at a time."""

    def __init__(self, file: BinaryIO, channels: int, max_bytes: int) -> None:
        self._channels = channels
        self._max_pixels = max_bytes // _PIXEL_BYTES
        if not _MAGIC.match(file.read(_MAGIC_BYTES)):
            raise InvalidInput(f"It is not an image that can be read. {_REMEDY}")
        self._image: Image.Image | Raster
        with _opened(file, "It", self._max_pixels, max_bytes) as opened:
            if isinstance(opened, RasterHeader):
                self._image = opened.decode()
                self.height, self.width = self._image.samples.shape[:2]
                return
            self._mode = _mode_of(opened, channels, "It")
            opened.load()
            self._image = _upright(opened, opened)
            self.width, self.height = self._image.size

    def band(self, top: int, bottom: int) -> Array:
        """[lines, width, channels], as `ImageFile.read` gives them."""
        if isinstance(self._image, Raster):
            return self._image.lines(top, bottom, self._channels, "It")
        with _pillow_limits(self._max_pixels):
            lines = self._image.crop((0, top, self.width, bottom))
        return np.asarray(lines.convert(self._mode)).reshape(-1, self.width, self._channels)


def count_frames(file: BinaryIO) -> int:
    with decoding("It"):
        return int(getattr(Image.open(file, formats=_FORMATS), "n_frames", 1))


class FrameReader:
    """The frames of an animation, or the pages of a TIFF. It is quick only from first to last."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._image: Image.Image | None = None

    def read(self, index: int) -> Array:
        """uint8 [height, width] or [height, width, channels], upright, as it is shown over the frames before it."""
        with decoding(f"Frame {index}"):
            image = self._image = self._image or Image.open(self._file, formats=_FORMATS)
            image.seek(index)
            image.load()
            mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
            return np.asarray(_upright(image.convert(mode), image))


def _upright(pixels: Image.Image, opened: Image.Image) -> Image.Image:
    turn = _UPRIGHT.get(orientation_of(opened))
    return pixels if turn is None else pixels.transpose(turn)


def _mode_of(image: Image.Image, channels: int, title: str) -> str:
    if channels == 2 and image.mode == "LA":
        return image.mode
    if channels not in _MODES:
        raise cannot_fill(title, len(image.getbands()), channels)
    return _MODES[channels]


@contextmanager
def _pillow_limits(max_pixels: int) -> Iterator[None]:
    """Pillow's limits are the whole process's, which may be a caller's own."""
    with _LIMITS, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        Image.MAX_IMAGE_PIXELS = max_pixels
        PngImagePlugin.MAX_TEXT_CHUNK = _MAX_METADATA
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = before


@contextmanager
def _opened(file: BinaryIO, title: str, max_pixels: int, max_bytes: int) -> Iterator[Image.Image | RasterHeader]:
    """Pillow's image, or the header of a picture that Pillow would not read whole."""
    with decoding(title, max_pixels), ExitStack() as stack:
        try:
            image = stack.enter_context(Image.open(file, formats=_FORMATS))
            header = header_of(image, file, title)
        except UnidentifiedImageError:
            # Pillow knows few TIFFs with more than four bands. Any other file fails here too.
            header = tiff_header(file, title)
        if header and header.shape[0] * header.shape[1] > max_pixels:
            raise Image.DecompressionBombError
        if header and header.size > max_bytes:
            raise TooLarge(f"{title} decodes to more than {max_bytes} bytes. Scale it down.")
        yield header or image


@contextmanager
def decoding(title: str, max_pixels: int = MAX_PIXELS) -> Iterator[None]:
    """Holds Pillow to our limits, and explains whatever a decoder raises."""
    try:
        with _pillow_limits(max_pixels):
            yield
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise TooLarge(f"{title} has more than {max_pixels} pixels. Scale it down.") from None
    except MemoryError:
        raise _out_of_memory(title) from None
    except InvalidInput:
        raise
    except Exception as error:
        # Pillow's decoders report it as an OSError.
        if "out of memory" in str(error):
            raise _out_of_memory(title) from None
        raise InvalidInput(f"{title} is damaged or cut short. {_REMEDY}") from None


def _out_of_memory(title: str) -> OutOfMemory:
    return OutOfMemory(f"{title} is too large for this device's memory. Scale it down.")


def _unwrap(data: bytes, feature: str | None, title: str) -> bytes:
    if not _MAGIC.match(data):
        data = base64.decode(data) or data
    # The tag of an Example's only field.
    if data.startswith(b"\n"):
        data = _from_example(data, feature, title)
    return data if _MAGIC.match(data) else base64.decode(data) or data


def _from_example(data: bytes, feature: str | None, title: str) -> bytes:
    # Few workers ever see an Example, so the others do not load protobuf.
    from google.protobuf.message import DecodeError

    from agent.protos.example_pb2 import Example

    try:
        features = Example.FromString(data).features.feature
    except DecodeError:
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
