"""Pictures that Pillow would not hand over whole: those with more than 8 bits, and TIFFs with bands beyond colour.

Pillow keeps at most four bands, cuts 16-bit colour to 8 bits, and drops a band that is not marked as alpha. So such
files are decoded by tifffile and imagecodecs, which are imported only when one arrives.

A raster holds the samples as the file has them. They are converted a few lines at a time, to the scale that every
picture has here: 0 is black and 255 is white. 8-bit samples stay uint8, and the others become float32, with fractions.
"""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from agent.errors import InvalidInput

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_WHITE_IS_ZERO = 0
_BLACK_IS_ZERO = 1
_RGB = 2
_ZSTD = 50000
_PREMULTIPLIED_ALPHA = 1
_PLAIN_ALPHA = 2
_PNG_DEPTH_AT = 24
# Its three numbers are the width, the height and the value of white. The group keeps the last.
_PNM_HEADER = re.compile(rb"P(?P<kind>[2356])(?:(?:\s|#[^\r\n]*[\r\n])+(?P<white>[0-9]+)){3}\s")
_MAX_PNM_HEADER = 1 << 16
# ITU-R 601, as in Pillow.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# Resampling overshoots a little.
_OVERSHOOT = 1.5
# By EXIF orientation: whether to swap the axes, and then the steps down and across.
_UPRIGHT = {
    2: (False, 1, -1), 3: (False, -1, -1), 4: (False, -1, 1),
    5: (True, 1, 1), 6: (True, 1, -1), 7: (True, -1, -1), 8: (True, -1, 1),
}  # fmt: skip

# What they would print of a file, the caller gets as an error.
for _library in ("PIL", "tifffile", "imagecodecs"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


@dataclass
class Raster:
    # [height, width, bands], upright.
    samples: Array
    white: float
    # The first three bands are red, green and blue.
    is_rgb: bool
    # Which band it is.
    alpha: int | None = None
    is_premultiplied: bool = False
    is_inverted: bool = False

    def lines(self, top: int, bottom: int, channels: int, title: str) -> Array:
        """[lines, width, channels]. A model with a channel for each band gets them all, in the file's order."""
        pixels = self._scaled(self.samples[top:bottom])
        count = pixels.shape[2]
        if channels == count:
            return pixels
        bands = pixels if self.alpha is None else np.delete(pixels, self.alpha, axis=2)
        if channels == bands.shape[2]:
            return bands
        is_photo = bands.shape[2] == (3 if self.is_rgb else 1)
        if channels == 1 and self.is_rgb:
            return _gray(bands[..., :3])
        if channels == 3 and (self.is_rgb or is_photo):
            return np.broadcast_to(bands[..., :3], (*bands.shape[:2], 3))
        if channels == 4 and is_photo:
            rgba = np.empty((*bands.shape[:2], 4), bands.dtype)
            rgba[..., :3] = bands
            rgba[..., 3] = 255 if self.alpha is None else pixels[..., self.alpha]
            return rgba
        raise cannot_fill(title, count, channels)

    def _scaled(self, samples: Array) -> Array:
        if samples.dtype == np.uint8 and self.white == 255 and not (self.is_inverted or self.is_premultiplied):
            return samples
        pixels = samples.astype(np.float32)
        pixels /= np.float32(self.white / 255)
        colours = pixels[..., : 3 if self.is_rgb else 1]
        if self.is_premultiplied:
            opacity = pixels[..., self.alpha, None] / 255
            np.divide(colours, opacity, out=colours, where=opacity > 0)
        if self.is_inverted:
            for band in set(range(pixels.shape[2])) - {self.alpha}:
                pixels[..., band] = 255 - pixels[..., band]
        return pixels


class RasterHeader(NamedTuple):
    """Of a raster that has not been decoded."""

    # Height, width and bands, as stored.
    shape: tuple[int, int, int]
    # Of its samples, once they are.
    size: int
    decode: Callable[[], Raster]


def cannot_fill(title: str, bands: int, channels: int) -> InvalidInput:
    return InvalidInput(
        f"{title} has {bands} band{'s' * (bands > 1)}, which cannot fill the model's {channels}. "
        "Send a TIFF with a band for each of its channels, or an array."
    )


def header_of(image: Image.Image, file: BinaryIO, title: str) -> RasterHeader | None:
    """None if Pillow, which has opened the file as `image`, reads all of it. Decode it while both are open."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return tiff_header(file, title) if _is_beyond_pillow(image) else None
    shape = image.height, image.width, len(image.getbands())
    size = 2 * math.prod(shape)
    if image.mode == "F":
        return RasterHeader(shape, 2 * size, lambda: _of_floats(np.array(image)[..., None], title))
    if image.format == "PNG" and _start(file, _PNG_DEPTH_AT + 1)[_PNG_DEPTH_AT] == 16:
        return RasterHeader(shape, size, lambda: _png(image, file))
    if image.format == "PPM":
        found = _PNM_HEADER.match(_start(file, _MAX_PNM_HEADER))
        if found and int(found["white"]) > 255:
            return RasterHeader(shape, size, lambda: _pnm(image, file, found))
    return None


def orientation_of(image: Image.Image) -> int:
    # Cameras and editors write all sorts of broken EXIF beside good pixels.
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def _start(file: BinaryIO, count: int) -> bytes:
    file.seek(0)
    return file.read(count)


def _upright(samples: Array, orientation: int) -> Array:
    swapped, down, across = _UPRIGHT.get(orientation, (False, 1, 1))
    return (samples.swapaxes(0, 1) if swapped else samples)[::down, ::across]


def _gray(rgb: Array) -> Array:
    gray: Array = np.asarray(Image.fromarray(rgb).convert("L")) if rgb.dtype == np.uint8 else rgb @ _LUMA
    return gray[..., None]


def _png(image: Image.Image, file: BinaryIO) -> Raster:
    import imagecodecs

    samples = np.atleast_3d(imagecodecs.png_decode(_start(file, -1)))
    bands = samples.shape[2]
    alpha = bands - 1 if bands in (2, 4) else None
    return Raster(_upright(samples, orientation_of(image)), white=65535, is_rgb=bands > 2, alpha=alpha)


def _pnm(image: Image.Image, file: BinaryIO, header: re.Match[bytes]) -> Raster:
    is_text = header["kind"] in b"23"
    is_rgb = header["kind"] in b"36"
    shape = image.height, image.width, 3 if is_rgb else 1
    count = math.prod(shape)
    file.seek(header.end())
    if is_text:
        samples = np.fromstring(re.sub(rb"#[^\r\n]*", b"", file.read()), np.uint16, sep=" ")[:count]
    else:
        samples = np.frombuffer(file.read(2 * count), ">u2")
    return Raster(samples.reshape(shape), int(header["white"]), is_rgb)


def _is_beyond_pillow(image: TiffImagePlugin.TiffImageFile) -> bool:
    tags = image.tag_v2
    photometric = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION, _BLACK_IS_ZERO)
    if photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        return False
    if max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) > 8:
        return True
    # Pillow for Windows is built without it.
    if tags.get(TiffImagePlugin.COMPRESSION) == _ZSTD:
        return True
    bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    if photometric != _RGB:
        return bool(bands > 1)
    is_chunky = tags.get(TiffImagePlugin.PLANAR_CONFIGURATION, 1) == 1
    return bands > 3 and not (bands == 4 and image.mode == "RGBA" and is_chunky)


def tiff_header(file: BinaryIO, title: str) -> RasterHeader:
    import tifffile

    file.seek(0)
    page = tifffile.TiffFile(file).pages.first
    # Some writers leave it out, and never mean a negative by that.
    photometric = page.photometric if "PhotometricInterpretation" in page.tags else _BLACK_IS_ZERO
    if photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
        raise InvalidInput(f"{title} is a TIFF whose kind of colour cannot be read. Save it as RGB, or as plain bands.")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise _unknown_compression(title)
    assert page.dtype is not None
    is_float = page.dtype.kind == "f"
    if not (is_float or page.dtype in (np.uint8, np.uint16)):
        raise _unknown_white(title)

    def decode() -> Raster:
        # The axes are planes, depth, height, width and the samples of a pixel. The first or the last has the bands.
        try:
            stored = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        except ImportError:
            # The bundles leave out the rare codecs.
            raise _unknown_compression(title) from None
        samples = stored[0] if len(stored) == 1 else np.moveaxis(stored[..., 0], 0, -1)
        samples = _upright(samples, page.tags.valueof("Orientation", 1))
        if is_float:
            raster = _of_floats(samples, title, page.nodata)
        else:
            raster = Raster(samples, (1 << page.bitspersample) - 1, is_rgb=False)
        raster.is_rgb = photometric == _RGB
        raster.is_inverted = photometric == _WHITE_IS_ZERO
        # With nothing said of it, a fourth band beside RGB is alpha, as it is to Pillow.
        extras = page.extrasamples or ((_PLAIN_ALPHA,) if raster.is_rgb and samples.shape[2] == 4 else ())
        for band, kind in enumerate(extras, samples.shape[2] - len(extras)):
            if kind in (_PREMULTIPLIED_ALPHA, _PLAIN_ALPHA) and raster.alpha is None:
                raster.alpha = band
                raster.is_premultiplied = kind == _PREMULTIPLIED_ALPHA
        return raster

    return RasterHeader((page.imagelength, page.imagewidth, page.samplesperpixel), page.nbytes, decode)


def _of_floats(samples: Array, title: str, no_data: float = 0) -> Raster:
    """A file does not say whether white is 1 or 255, so its largest value does. Pixels with no data are 0."""
    for line in samples:
        line[np.isnan(line) | (line == no_data)] = 0
    largest = max(samples.max(), -samples.min())
    for white in (1, 255):
        if largest < _OVERSHOOT * white:
            return Raster(samples, white, is_rgb=False)
    raise _unknown_white(title)


def _unknown_compression(title: str) -> InvalidInput:
    return InvalidInput(f"{title} is a TIFF whose compression cannot be read. Save it with LZW or Deflate.")


def _unknown_white(title: str) -> InvalidInput:
    return InvalidInput(
        f"{title} has signed, 32-bit or floating pixels, and does not say which value is white. "
        "Save it with 8 or 16 unsigned bits, or send an array."
    )
