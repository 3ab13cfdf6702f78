"""Turns a request into arrays. Pictures are decoded a few at a time, which bounds memory and lets sizes differ."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from msgspec.structs import replace

from agent.errors import InvalidInput, TooLarge
from agent.ipc.frames import Tensors
from agent.media import images
from agent.media.geometry import Picture
from agent.worker import strings
from model_contracts.tensors import STRING, ImageSpec, Tensor
from model_contracts.views import View, ViewInput

if TYPE_CHECKING:
    from model_contracts.tensors import Array

_PIECE_BYTES = 16 << 20

_Row = dict[str, tuple["Array", Picture]]


class Piece(NamedTuple):
    """Some rows of a request, or all of it."""

    # By the names that the graph, or `preprocess`, knows them by.
    inputs: dict[str, Array]
    # Those of the first image input, if that had to be decoded.
    pictures: list[Picture] | None
    # Which rows, and of how many, unless it is the whole request.
    part: tuple[slice, int] | None = None


def split(view: View, tensors: Tensors, may_split: bool) -> Iterator[Piece | None]:
    """None comes between two pictures: a chance to do something else."""
    first = view.picture_input if view.by_picture else None
    if first and first.shape and (first.shape[0] == 1 or not may_split):
        shape = tensors[first.name].shape
        if shape and shape[0] > 1:
            images.check_count(first.name, shape)
            return _one_by_one(view, tensors, shape[0])
    rows = strings.rows_to_cut(view, tensors) if may_split else None
    # Pictures are cut up as they are decoded, and a hook sees the whole request.
    if rows and not view.hooks and not any(each.image for each in view.inputs):
        return _few_strings_at_a_time(view, tensors, rows)
    return _split(view, tensors, may_split)


def _few_strings_at_a_time(view: View, tensors: Tensors, rows: int) -> Iterator[Piece]:
    for some, piece in strings.cut(view, tensors, rows):
        inputs = {each.to: strings.unpacked(each.name, piece[each.name], tensors[each.name]) for each in view.inputs}
        yield Piece(inputs, None, (some, rows))


def _one_by_one(view: View, tensors: Tensors, count: int) -> Iterator[Piece | None]:
    """For a graph that takes one picture, or may mix its rows up. An input with no row for each goes with all."""
    arrays = {name: strings.unpacked(name, tensor) for name, tensor in tensors.items() if tensor.shape[:1] == (count,)}
    for index in range(count):
        row = {name: Tensor.from_array(array[index : index + 1]) for name, array in arrays.items()}
        try:
            yield from _split(view, {**tensors, **row}, may_split=False)
        except InvalidInput as error:
            raise type(error)(str(error).replace("Image 0 ", f"Image {index} ", 1)) from None
        yield None


def _split(view: View, tensors: Tensors, may_split: bool) -> Iterator[Piece | None]:
    arrays: dict[str, Array] = {}
    image_inputs: dict[str, images.Pictures] = {}
    for each in view.inputs:
        tensor = tensors[each.name]
        if each.image is None or passes_as_it_is(each, tensor):
            arrays[each.to] = strings.unpacked(each.name, tensor)
        elif _needs_no_fitting(each, tensor) and _has_a_step_for_each_level(each):
            arrays[each.to] = (tensor.to_array() ^ np.uint8(128)).view(np.int8)
        elif _needs_no_fitting(each, tensor):
            arrays[each.to] = images.from_pixels(tensor.to_array(), each.decoded)
        else:
            images.check_count(each.name, tensor.shape)
            image_inputs[each.to] = images.Pictures(strings.unpacked(each.name, tensor), each.decoded)
    if not image_inputs:
        return iter([Piece(arrays, None)])
    counts = {pictures.count for pictures in image_inputs.values()}
    if len(counts) > 1:
        raise InvalidInput(f"The image inputs must hold as many images as each other, not {sorted(counts)}.")
    may_split = may_split and all(array.shape[:1] in ((), tuple(counts)) for array in arrays.values())
    return _Splitter(view, arrays, image_inputs, may_split).pieces(counts.pop())


def passes_as_it_is(each: ViewInput, tensor: Tensor) -> bool:
    """Whether it has the input's own type, or is a quantised input's integers. In another shape, those are pixels."""
    if tensor.dtype == each.dtype != "uint8":
        return True
    is_raw = each.quantization is not None and tensor.dtype == each.quantization.dtype
    return (is_raw or tensor.dtype == each.dtype) and each.decoded.fits(tensor.shape)


def _has_a_step_for_each_level(each: ViewInput) -> bool:
    """Whether an int8 input's integers are just the pixels less 128, which spares the way through floats."""
    image = each.image
    if image is None or each.quantization is None or each.quantization.dtype != "int8":
        return False
    return image.range == each.quantization.range and image.order == "rgb" and not (image.mean or image.std)


def _needs_no_fitting(each: ViewInput, tensor: Tensor) -> bool:
    assert each.image is not None
    as_it_comes = each.image.size is None and each.image.crop == 1
    return tensor.dtype != STRING and as_it_comes and each.decoded.fits(tensor.shape)


class _Splitter:
    def __init__(self, view: View, arrays: dict[str, Array], image_inputs: dict[str, images.Pictures], may_split: bool):
        self._arrays = arrays
        self._image_inputs = image_inputs
        self._may_split = may_split
        self._first = next(each for each in view.inputs if each.image).to
        # A hook sees the whole request wherever it can, since its rows need not be independent.
        self._eager = may_split and not view.hooks

    def pieces(self, count: int) -> Iterator[Piece | None]:
        held: list[_Row] = []
        for index in range(count):
            if index:
                yield None
            row = {name: pictures.read(index) for name, pictures in self._image_inputs.items()}
            if held and self._must_cut(held, row, index):
                yield self._piece(held, (slice(index - len(held), index), count))
                held = []
            held.append(row)
        yield self._piece(held, None if len(held) == count else (slice(count - len(held), count), count))

    def _must_cut(self, held: list[_Row], row: _Row, index: int) -> bool:
        if any(pixels.shape != held[0][name][0].shape for name, (pixels, _) in row.items()):
            if not self._may_split:
                raise InvalidInput(
                    f"Image {index} differs in size from image 0. This model takes its rows together and does not "
                    "resize, so send images of one size."
                )
            return True
        size = (len(held) + 1) * sum(4 * pixels.size for pixels, _ in row.values())
        if size > images.MAX_DECODED_BYTES and not self._may_split:
            raise TooLarge(f"The images decode to more than {images.MAX_DECODED_BYTES} bytes. Send fewer at once.")
        return size > (_PIECE_BYTES if self._eager else images.MAX_DECODED_BYTES)

    def _piece(self, held: list[_Row], part: tuple[slice, int] | None) -> Piece:
        inputs = {name: array[part[0]] if part and array.ndim else array for name, array in self._arrays.items()}
        inputs |= {name: pictures.join([row[name][0] for row in held]) for name, pictures in self._image_inputs.items()}
        return Piece(inputs, [row[self._first][1] for row in held] if self._first in self._image_inputs else None, part)


def join(name: str, parts: list[Array], what: str = "images") -> Array:
    """One result, from its pieces."""
    if len(parts) == 1:
        return parts[0]
    if len({part.shape[1:] for part in parts}) > 1 or not parts[0].ndim:
        raise InvalidInput(
            f"The {what} differ in size, so output {name!r} would too, and an array cannot hold that. "
            "Send one size at a time."
        )
    return np.concatenate(parts)


def pictures_of(view: View, piece: Piece) -> list[Picture]:
    first = next((each for each in view.inputs if each.image), None)
    if piece.pictures or first is None:
        return piece.pictures or []
    return images.unchanged_pictures(piece.inputs[first.to], first.decoded)


def upright_pictures(view: View, piece: Piece) -> list[tuple[Picture, int]]:
    """Those that boxes are found in, each with the EXIF orientation that has yet to be applied to it."""
    first = view.picture_input
    assert first is not None
    array = piece.inputs[first.to]
    if first.image:
        return [(picture, 1) for picture in pictures_of(view, piece)]
    if array.dtype != object:
        return [(picture, 1) for picture in images.unchanged_pictures(array, replace(first.decoded, image=ImageSpec()))]
    from agent.media.files import ImageFile

    # The graph decodes them, as they are stored.
    files = [ImageFile(data, None, f"Image {index} of input {first.name!r}") for index, data in enumerate(array.flat)]
    return [(Picture.unchanged(*file.shape[:2]), file.orientation()) for file in files]


def sizes_of(name: str, tensor: Tensor, piece: Piece, rows: int) -> list[tuple[int, int]]:
    """The [height, width] that a request gives, once or for each row. Channels may follow, as in an image's shape."""
    total = piece.part[1] if piece.part else rows
    sizes = np.atleast_2d(tensor.to_array())
    if sizes.ndim != 2 or sizes.shape[1] not in (2, 3) or len(sizes) not in (1, total) or not sizes.size:
        raise InvalidInput(f"Input {name!r} must be [height, width], once or for each image, not {list(tensor.shape)}.")
    if sizes[:, :2].min() < 1:
        raise InvalidInput(f"The height and width in input {name!r} must be 1 or more.")
    chosen = np.broadcast_to(sizes[:, :2], (total, 2))[piece.part[0] if piece.part else slice(None)]
    return [(height, width) for height, width in chosen.tolist()]
