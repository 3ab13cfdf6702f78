"""Files that hold several pictures: videos, Motion JPEG, animations and TIFFs with many pages.

A file is first surveyed for the number of its frames. They are then given one at a time, each as an image file of its
own that loses nothing, so a frame gets the same answer as that picture would. Libraries are imported only when a file
needs them, since most jobs have only still pictures.
"""

from __future__ import annotations

import io
import mmap
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from agent.errors import InvalidInput
from agent.host.files import release_pages

if TYPE_CHECKING:
    from model_contracts.tensors import Array

Opener = Callable[[], AbstractContextManager[BinaryIO]]

# As much of a file's start as `survey_image` needs.
HEAD_BYTES = 2048
JPEG_START = b"\xff\xd8\xff"
_TIFF = re.compile(rb"II[*+]\0|MM\0[*+]")
# The formats that may be animated, beside PNG. A WebP or an AVIF that begins otherwise is not.
_ANIMATION = re.compile(rb"GIF8|RIFF.{4}WEBPVP8X|.{4}ftypavis", re.DOTALL)
# Any marker of a JPEG but a restart. In picture data, 0xff is followed by zero.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
_FRAME_HEADERS = b"\xc0\xc1\xc2"
# What lies between the frames of a stream: padding, or a multipart boundary with its headers.
_BETWEEN_FRAMES = re.compile(rb"[\0\xff\s]*(?:--[\s -~]*)?")
# A photo that says so has its gain map, depth map or other eye's view behind it.
_COMPANIONS = re.compile(rb"MPF\0|ns\.google\.com/photos/")
# FFmpeg also reads playlists, which would have it open other files and URLs.
_CONTAINERS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,m4v,flv,ogg,asf,h264,hevc,ivf,yuv4mpegpipe",
    "protocol_whitelist": "none",
}


class Frames(NamedTuple):
    length: int
    # Raises InvalidInput at a frame past which the file cannot be read.
    read: Callable[[], Iterator[bytes]]


def survey_image(opener: Opener, head: bytes) -> Frames | None:
    """None for a still picture, and for a file so damaged that a worker had better say what is wrong with it."""
    is_animated_png = head.startswith(b"\x89PNG") and (b"acTL" in head or b"IDAT" not in head)
    try:
        if _TIFF.match(head):
            return _survey_tiff(opener)
        if is_animated_png or _ANIMATION.match(head):
            return _survey_animation(opener)
    except InvalidInput:
        return None
    return None


def _survey_animation(opener: Opener) -> Frames | None:
    from agent.media.files import count_frames

    with opener() as file:
        count = count_frames(file)
    return Frames(count, partial(_animation_frames, opener, count)) if count > 1 else None


def _animation_frames(opener: Opener, count: int) -> Iterator[bytes]:
    from agent.media.files import FrameReader

    with opener() as file:
        reader = FrameReader(file)
        for index in range(count):
            yield _png(reader.read(index))


def _survey_tiff(opener: Opener) -> Frames | None:
    import tifffile

    from agent.media.files import decoding

    with opener() as file, decoding("It"):
        # Overviews, thumbnails and masks are other forms of a picture that has a page already.
        pages = [
            index
            for index, page in enumerate(tifffile.TiffFile(file).pages)
            if not (index and (page.keyframe.is_reduced or page.keyframe.is_mask))
        ]
    return Frames(len(pages), partial(_tiff_pages, opener, pages)) if len(pages) > 1 else None


def _tiff_pages(opener: Opener, pages: list[int]) -> Iterator[bytes]:
    import tifffile

    from agent.media.files import FrameReader, decoding

    with opener() as file, opener() as for_pillow:
        tiff = tifffile.TiffFile(file)
        reader = FrameReader(for_pillow)
        for index in pages:
            with decoding(f"Page {index}"):
                page = tiff.pages[index].aspage()
                is_plain = page.photometric > tifffile.PHOTOMETRIC.RGB or page.bitspersample < 8
                raster = None if is_plain else _page_as_file(page)
            yield raster or _png(reader.read(index))


def _page_as_file(page: Any) -> bytes:
    """With all that `agent.media.rasters` reads of a page."""
    import tifffile

    file = io.BytesIO()
    tags = [tag.astuple() for name in ("Orientation", "GDAL_NODATA") if (tag := page.tags.get(name))]
    tifffile.imwrite(
        file,
        page.asarray(maxworkers=1),
        photometric=page.photometric,
        planarconfig=page.planarconfig if page.samplesperpixel > 1 else None,
        extrasamples=page.extrasamples or None,
        bitspersample=page.bitspersample,
        extratags=tags,
    )
    return file.getvalue()


def _png(pixels: Array) -> bytes:
    """Not compressed, since it is decoded again at once. PNG is what a graph that decodes for itself can read too."""
    import imagecodecs

    return bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels), level=0, filter=imagecodecs.PNG.FILTER.NONE))


class _Jpeg(NamedTuple):
    start: int
    end: int
    pixels: int


def _jpegs(data: bytes | mmap.mmap) -> Iterator[_Jpeg]:
    """Segments are stepped over, since a thumbnail inside one is a JPEG too. A frame that is cut short ends early."""
    at = 0
    while (start := data.find(JPEG_START, at)) >= 0:
        at = start + 2
        pixels = 0
        while (marker := _MARKER.search(data, at)) and marker[0] not in (b"\xff\xd8", b"\xff\xd9"):
            segment = data[marker.end() : marker.end() + 7]
            if marker[0][1] in _FRAME_HEADERS:
                pixels = int.from_bytes(segment[3:5]) * int.from_bytes(segment[5:7])
            at = marker.end() + int.from_bytes(segment[:2])
        if marker is None:
            at = len(data)
        elif marker[0] == b"\xff\xd9":
            at = marker.end()
        else:
            at = marker.start()
        yield _Jpeg(start, at, pixels)


def is_motion_jpeg(data: bytes | mmap.mmap) -> bool:
    """Whether a JPEG is followed by further frames, and not merely by a preview or such of its own."""
    if data[:3] != JPEG_START or data.find(JPEG_START, 2) < 0:
        return False
    first, *others = islice(_jpegs(data), 2)
    if not others or others[0].pixels < first.pixels or _COMPANIONS.search(data, 0, first.end):
        return False
    return bool(_BETWEEN_FRAMES.fullmatch(data, first.end, others[0].start))


def survey_jpegs(opener: Opener, *, is_named_so: bool) -> Frames | None:
    """None for one photo. `is_named_so`: the file's name says that it is Motion JPEG, so each JPEG is a frame."""
    with _mapped(opener) as data:
        if not is_named_so and not is_motion_jpeg(data):
            return None
    count = sum(1 for _ in _jpeg_frames(opener))
    if not count:
        raise InvalidInput("It holds no JPEG frames.")
    return Frames(count, partial(_jpeg_frames, opener))


def _jpeg_frames(opener: Opener) -> Iterator[bytes]:
    with _mapped(opener) as data:
        for jpeg in _jpegs(data):
            yield data[jpeg.start : jpeg.end]
            if isinstance(data, mmap.mmap):
                release_pages(data)


@contextmanager
def _mapped(opener: Opener) -> Iterator[bytes | mmap.mmap]:
    with opener() as file:
        if isinstance(file, io.BytesIO) or not file.read(1):
            yield file.read()
        else:
            yield mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def survey_video(opener: Opener) -> Frames:
    """It is decoded once just to be counted, since many containers state no count, and others a wrong one."""
    try:
        import av
    except ImportError:
        raise InvalidInput("It is a video. To read those, run: pip install 'fieldmodel[video]'.") from None
    count = 0
    degrees = 0
    try:
        with opener() as file, av.open(file, "r", container_options=_CONTAINERS) as container:
            for frame in container.decode(video=0) if container.streams.video else ():
                # A phone stores what its sensor saw, and how it was held. imageio does not pass that on.
                degrees = frame.rotation
                count += 1
    except av.FFmpegError:
        # The frame that cannot be decoded is a row, so that its failure is reported.
        count += bool(count)
    if not count:
        raise InvalidInput("It is damaged, or holds no video that can be read.")
    return Frames(count, partial(_video_frames, opener, round(degrees / 90)))


def _video_frames(opener: Opener, quarter_turns: int) -> Iterator[bytes]:
    import av
    import imageio.v3 as iio
    from imageio.plugins.pyav import PyAVPlugin

    try:
        with opener() as file, iio.imopen(file, "r", plugin=PyAVPlugin, container_options=_CONTAINERS) as video:
            for pixels in video.iter():
                yield _png(np.rot90(pixels, quarter_turns))
    except av.FFmpegError:
        raise InvalidInput("The video is damaged or cut short here, so no later frame was read.") from None
