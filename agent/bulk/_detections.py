"""What the writers share for detections: rows without their padding, and each row's picture with its boxes drawn."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from agent.bulk._runner import pictures_of
from agent.bulk._types import Arrays, BulkTask, Item, Span
from agent.errors import InvalidInput
from model_contracts.detections import detections_in
from model_contracts.tensors import ImageSpec, TensorSpec

if TYPE_CHECKING:
    from model_contracts.tensors import Array


def unpadded(span: Span, task: BulkTask) -> Iterator[Span]:
    """With detections, a span for each row. How far a row was padded depends on the others of its call."""
    detections = detections_in(task.signature)
    if not detections or not span.outputs:
        yield span
        return
    has_rows = task.rows_in(span)
    for row in range(span.rows):
        outputs = {name: a[row : row + 1] if has_rows.get(name) else a for name, a in span.outputs.items()}
        for names in detections:
            count = outputs[names.counts].item()
            outputs |= {name: outputs[name][:, :count] for name in names if name != names.counts}
        yield Span(span.item, span.start + row, 1, outputs, id_of=span.id_of)


class Painter:
    """Reads each item's pictures a second time, in step with its answers."""

    def __init__(self, task: BulkTask) -> None:
        self._task = task
        self._detections = detections_in(task.signature)
        self._item: Item | None = None
        self._pictures: Generator[bytes | Array, None, None] | None = None
        self._next_row = 0

    def with_drawings(self, span: Span) -> Arrays:
        """The outputs of a span of one row, with a PNG file in the place of the outputs of any detections."""
        outputs = span.outputs or {}
        if not self._detections or not outputs:
            return outputs
        from agent.media.drawing import drawn
        from agent.media.files import ImageFile

        picture = self._picture(span)
        pixels = ImageFile(picture, None, span.item.name).read(3) if isinstance(picture, bytes) else picture
        found = [each for names in self._detections for each in names.listed(outputs)[0]]
        others = {name: a for name, a in outputs.items() if not any(name in names for names in self._detections)}
        return others | {self._detections[0].boxes: np.array([drawn(pixels, found)], object)}

    def close(self) -> None:
        if self._pictures:
            self._pictures.close()

    def _picture(self, span: Span) -> bytes | Array:
        if self._pictures is None or span.item is not self._item:
            self.close()
            self._item = span.item
            self._pictures = self._read(span.item)
            self._next_row = 0
        # Rows that got no answer are passed over.
        picture = next(islice(self._pictures, span.start - self._next_row, None))
        self._next_row = span.start + 1
        return picture

    def _read(self, item: Item) -> Generator[bytes | Array, None, None]:
        if not item.is_array:
            yield from pictures_of(item)
            return
        from agent.media.images import as_pictures

        readers = item.readers or {}
        specs = [spec for spec in self._task.signature.inputs if spec.name in readers]
        spec = max(specs, key=lambda each: (each.image is not None, len(readers[each.name].shape)), default=None)
        if spec is None:
            raise InvalidInput(f"{item.name} holds no picture to draw boxes on. Use .jsonl or .csv.")
        reader = readers[spec.name]
        is_one_picture = item.rows == 1
        with reader.opened() as take:
            for _ in range(item.rows or 0):
                row = take(reader.shape[0] if is_one_picture else 1)
                if row.dtype.kind in "OS":
                    yield bytes(row.item())
                else:
                    yield _viewable(as_pictures(row, TensorSpec("", None, spec.shape, spec.image or ImageSpec()))[0])


def _viewable(values: Array) -> Array:
    """An array that was normalised for the model is stretched from black to white."""
    if values.dtype == np.uint8:
        return values
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    stretched: Array = (values - values.min()) * (255 / (np.ptp(values) or 1))
    return stretched
