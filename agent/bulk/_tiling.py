"""Cuts large pictures into the model's tiles, and stitches the answers into one row of outputs for each picture.

Each pixel of the result comes from exactly one tile, and nothing is blended. Neighbours meet in the middle of their
overlap. The last tile of a line is moved back to end at the edge, so that the model sees only real pixels. Only a
picture that is smaller than a tile is padded, with its mirror image.

A picture is read a band at a time, and its tiles are answered in reading order, so it is complete when its bottom
right tile comes back. If one tile fails, the picture fails. A large result is stitched in a mapped file.

Only outputs that are maps of the tile are stitched: those of its size, or of a whole multiple or fraction of it.
A smaller one is enlarged to the tile's size. Other outputs are left out.
"""

from __future__ import annotations

import io
import math
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from msgspec.structs import replace

from agent.bulk._readers import converted, wire_dtype
from agent.bulk._runner import BulkBatcher, pictures_of, sources_of
from agent.bulk._types import PNG_MAGIC, Arrays, BulkTask, Item, Options, Span
from agent.errors import FieldmodelError, InvalidInput, ModelFailure, UsageError
from agent.host import files, usage
from agent.media import images
from model_contracts.detections import detections_in
from model_contracts.errors import ContractError
from model_contracts.tensors import FREE, STRING, ImageSpec, layout_of

if TYPE_CHECKING:
    from model_contracts.tensors import Array

DEFAULT_SIDE = 512
# A larger stitched output is kept in a file.
_HELD_BYTES = 16 << 20
# Where a PNG file states its colour type, and the channels to read for the types that are not plain RGB.
_COLOUR_TYPE_AT = 25
_PNG_CHANNELS = {0: 1, 4: 4, 6: 4}


class Cut(NamedTuple):
    """Along one axis: where a tile starts, and the pixels for which its answer is kept."""

    start: int
    first: int
    end: int


def cuts(length: int, tile: int, overlap: int) -> list[Cut]:
    """Neighbours meet in the middle of their overlap. The last tile is moved back, so that it sees only real pixels."""
    step = tile - overlap
    count = max(math.ceil((length - overlap) / step), 1)
    edges = [0, *(index * step + overlap // 2 for index in range(1, count)), length]
    return [Cut(max(min(index * step, length - tile), 0), *edges[index : index + 2]) for index in range(count)]


class _Picture(NamedTuple):
    height: int
    width: int
    # From one line up to another, as [lines, width, channels].
    band: Callable[[int, int], Array]


class _TileCall(NamedTuple):
    span: Span
    size: tuple[int, int] = (0, 0)
    places: list[tuple[Cut, Cut]] = []  # noqa: RUF012
    tiles: Array | None = None
    outputs: Arrays | None = None


class Tiler:
    def __init__(self, task: BulkTask, options: Options) -> None:
        if detections_in(task.signature):
            raise UsageError("--tile stitches masks, and the model gives boxes. Leave out --tile.")
        inputs = task.signature.inputs
        if len(inputs) != 1 or inputs[0].dtype == STRING:
            takes = ", ".join(f"{spec.name!r} ({spec})" for spec in inputs)
            raise UsageError(f"--tile needs one input that takes pixels, but the model has {takes}. See --signature.")
        self._task = task
        self._declared = inputs[0]
        self._overlap = options.overlap
        self._spec = replace(inputs[0], image=inputs[0].image or ImageSpec())
        try:
            layout = layout_of(self._spec)
        except ContractError as error:
            raise UsageError(f"--tile needs a model that takes pictures. {error}") from None
        self._layout = layout
        own = (layout.height, layout.width)
        wanted = options.tile_size
        if wanted and any(side not in (FREE, asked) for side, asked in zip(own, wanted, strict=True)):
            raise UsageError(f"The model's tiles are {own[0]}x{own[1]}. Leave out --tile-size.")
        tall, wide = wanted or (DEFAULT_SIDE if side == FREE else side for side in own)
        self._tile = tall, wide
        if not 0 <= self._overlap < min(self._tile):
            raise UsageError(f"--overlap must be less than the side of a tile, which is {min(self._tile)}.")
        if layout.rows not in (FREE, 1):
            raise UsageError(
                f"--tile cannot be used: the model takes {layout.rows} pictures that depend on each other."
            )

    def plan_item(self, item: Item) -> None:
        """Count the pictures in an array."""
        (source,) = sources_of(item, self._task.signature).values()
        item.rows = len(self._as_pictures(np.broadcast_to(np.uint8(0), source.shape)))
        if not self._are_pixels(source.dtype) and wire_dtype(source.dtype, self._declared) != self._spec.dtype:
            also = " or uint8 pixels" if self._declared.image else ""
            raise InvalidInput(f"Input {self._spec.name!r} takes {self._spec.dtype}{also}, not {source.dtype.name}.")

    def _are_pixels(self, dtype: np.dtype) -> bool:
        return self._declared.image is not None and dtype == np.uint8

    def _as_pictures(self, array: Array) -> Array:
        """A view of the array as [count, height, width, channels]."""
        channels = self._layout.channels
        shape = array.shape
        if array.ndim in (3, 4) and shape[-1] != channels == shape[-3] and self._layout.axes == "nchw":
            array = np.moveaxis(array, -3, -1)
        elif channels == 1 and (array.ndim == 2 or (array.ndim == 3 and shape[-1] not in (1, 3, 4))):
            array = array[..., None]
        if array.ndim not in (3, 4) or array.shape[-1] != channels or not all(array.shape[-3:]):
            raise InvalidInput(f"--tile takes an array shaped [height, width, {channels}], but this is {list(shape)}.")
        return array if array.ndim == 4 else array[None]

    def predict(
        self, items: Iterable[Item], batcher: BulkBatcher, folder: Path | None, on_part: Callable[[float], None]
    ) -> Iterator[Span]:
        """Large outputs wait in `folder`. `on_part` is told what share of the next picture is done."""
        stitcher = None
        failed = None
        answered = batcher.in_order(lambda call: self._answer(call, batcher), self._calls(items, batcher))
        for span, size, places, _, outputs in answered:
            picture = span.item, span.start
            if picture == failed:
                continue
            if outputs is None:
                stitcher = None
                failed = picture
                yield span
                continue
            stitcher = stitcher or Stitcher(size, self._tile, self._layout.axes == "nchw", folder)
            stitcher.add(outputs, places)
            down, across = places[-1]
            height, width = size
            lines_done = down.first + (down.end - down.first) * across.end / width
            on_part(lines_done / height)
            if (down.end, across.end) == size:
                yield span._replace(outputs=stitcher.finish())
                stitcher = None

    def _calls(self, items: Iterable[Item], batcher: BulkBatcher) -> Iterator[_TileCall]:
        for item in items:
            done = 0
            try:
                with ExitStack() as stack:
                    for picture in self._pictures(item, stack):
                        yield from self._cut(Span(item, done, 1), picture, batcher)
                        done += 1
                        # Or it would still be held while the next is decoded.
                        del picture
            except InvalidInput as error:
                yield _TileCall(Span(item, done, (item.rows or 0) - done, error=str(error)))

    def _pictures(self, item: Item, stack: ExitStack) -> Iterator[_Picture]:
        if item.problem:
            raise InvalidInput(item.problem)
        if item.is_array:
            (source,) = sources_of(item, self._task.signature).values()
            array, release_pages = source.whole(stack)
            for each in self._as_pictures(array):

                def band(top: int, bottom: int, each: Array = each) -> Array:
                    release_pages()
                    return each[top:bottom]

                yield _Picture(each.shape[0], each.shape[1], band)
            return
        from agent.media.files import LargePicture

        files = (nullcontext(io.BytesIO(frame)) for frame in pictures_of(item)) if item.frames else [item.opened()]
        for opened in files:
            with opened as file:
                large = LargePicture(file, self._layout.channels, usage.free_memory())
            yield _Picture(large.height, large.width, large.band)
            del large

    def _cut(self, span: Span, picture: _Picture, batcher: BulkBatcher) -> Iterator[_TileCall]:
        tall, wide = self._tile
        size = (picture.height, picture.width)
        acrosses = cuts(picture.width, wide, self._overlap)
        places = []
        tiles = []
        for down in cuts(picture.height, tall, self._overlap):
            band = picture.band(down.start, min(down.start + tall, picture.height))
            if len(band) < tall or picture.width < wide:
                band = np.pad(band, ((0, tall - len(band)), (0, max(wide - picture.width, 0)), (0, 0)), "symmetric")
            for across in acrosses:
                places.append((down, across))
                tiles.append(band[:, across.start : across.start + wide])
                if len(tiles) >= batcher.rows_per_call(tiles[0].nbytes):
                    yield _TileCall(span, size, places, np.stack(tiles))
                    places = []
                    tiles = []
        if tiles:
            yield _TileCall(span, size, places, np.stack(tiles))

    def _answer(self, call: _TileCall, batcher: BulkBatcher) -> _TileCall:
        if call.tiles is None:
            return call
        try:
            tiles = self._input(call.tiles, are_decoded=not call.span.item.is_array)
            outputs = batcher.predict({self._spec.name: tiles}, len(call.tiles))
        except (InvalidInput, ModelFailure) as error:
            down, across = call.places[0]
            where = f"At the tile {down.start} down and {across.start} across, or soon after"
            return _TileCall(call.span._replace(error=f"{where}: {error}"))
        return call._replace(tiles=None, outputs=self._task.with_batch_axis(outputs, of_one_row=len(call.tiles) == 1))

    def _input(self, tiles: Array, *, are_decoded: bool) -> Array:
        spec = self._spec
        assert spec.image and spec.dtype
        # A file with more than 8 bits gives pixels with fractions, which a worker would take for normalised values.
        if are_decoded and tiles.dtype != np.uint8:
            return images.arranged(images.normalised(tiles, spec), spec)
        if not self._are_pixels(tiles.dtype):
            return images.arranged(converted(tiles, spec.dtype, spec.name), spec)
        # The worker would crop these again, or take uint8 for values that need no normalising.
        if spec.image.crop != 1 or spec.dtype == "uint8":
            return images.arranged(images.normalised(tiles, spec), spec)
        return tiles


class _Canvas:
    """One output of one picture. A large one is kept in a file."""

    def __init__(self, tile: Array, size: tuple[int, int], scale: int, channels_first: bool, folder: Path | None):
        self._scale = scale
        self._channels_first = channels_first
        sides = (size[0] * scale, size[1] * scale)
        shape = (1, len(tile), *sides) if channels_first else (1, *sides, *tile.shape[2:])
        self._mapped: mmap.mmap | None = None
        length = math.prod(shape) * tile.itemsize
        if folder and length > _HELD_BYTES:
            with tempfile.TemporaryFile(dir=folder) as file:
                # A full disk is an error now, where later it would be a signal.
                files.reserve(file.fileno(), length)
                self._mapped = mmap.mmap(file.fileno(), length)
        self.array: Array = np.ndarray(shape, tile.dtype, self._mapped)

    def put(self, tile: Array, down: Cut, across: Cut) -> None:
        scale = self._scale
        lead = [slice(None)] if self._channels_first else []
        kept = [slice(cut.first * scale, cut.end * scale) for cut in (down, across)]
        own = [slice((cut.first - cut.start) * scale, (cut.end - cut.start) * scale) for cut in (down, across)]
        self.array[0][(*lead, *kept)] = tile[(*lead, *own)]

    def release_pages(self) -> None:
        if self._mapped:
            files.release_pages(self._mapped)


class Stitcher:
    """Joins the outputs of one picture's tiles."""

    def __init__(self, size: tuple[int, int], tile: tuple[int, int], channels_first: bool, folder: Path | None):
        self._size = size
        self._tile = tile
        self._channels_first = channels_first
        self._folder = folder
        self._canvases: dict[str, _Canvas] = {}
        self._png_outputs: set[str] = set()

    def add(self, outputs: Arrays, places: list[tuple[Cut, Cut]]) -> None:
        for name, array in outputs.items():
            if array.shape[:1] != (len(places),):
                continue
            if array.ndim == 1 and array.dtype == object and array[0].startswith(PNG_MAGIC):
                self._png_outputs.add(name)
                array = _decoded(array)
            self._add(name, array, places)
        if not self._canvases:
            shapes = ", ".join(f"{name} {list(array.shape[1:])}" for name, array in outputs.items())
            raise FieldmodelError(
                f"--tile needs an output with the shape of a {self._tile[0]}x{self._tile[1]} tile, or a whole "
                f"multiple or fraction of it, but the model gives {shapes}. Leave it out, or choose a --signature."
            )

    def _add(self, name: str, array: Array, places: list[tuple[Cut, Cut]]) -> None:
        if array.ndim not in (3, 4) or array.dtype == object or not array.size:
            return
        tall, wide = self._tile
        # A model that takes channels first may still give them last.
        orders = (True, False) if self._channels_first and array.ndim == 4 else (False,)
        for channels_first in orders:
            axis = 2 if channels_first else 1
            height, width = array.shape[axis : axis + 2]
            has_tiles_proportions = height * wide == width * tall
            is_whole_ratio = max(height, tall) % min(height, tall) == 0
            is_pooled = height == width == 1 and tall > 1
            if not has_tiles_proportions or not is_whole_ratio or is_pooled:
                continue
            if height < tall:
                array = array.repeat(tall // height, axis).repeat(tall // height, axis + 1)
            if name not in self._canvases:
                scale = max(height // tall, 1)
                self._canvases[name] = _Canvas(array[0], self._size, scale, channels_first, self._folder)
            for tile, (down, across) in zip(array, places, strict=True):
                self._canvases[name].put(tile, down, across)
            self._canvases[name].release_pages()
            return

    def finish(self) -> Arrays:
        return {
            name: _encoded(canvas.array[0]) if name in self._png_outputs else canvas.array
            for name, canvas in self._canvases.items()
        }


def _decoded(files: Array) -> Array:
    from agent.media.files import ImageFile

    channels = _PNG_CHANNELS.get(files[0][_COLOUR_TYPE_AT], 3)
    pixels = np.stack([ImageFile(file, None, "A tile's result").read(channels) for file in files])
    return pixels[..., 0] if channels == 1 else pixels


def _encoded(pixels: Array) -> Array:
    from agent.media.png import write_png

    file = io.BytesIO()
    write_png(file, pixels.shape[:2], iter(pixels[:, None]))
    return np.array([file.getvalue()], object)
