"""Makes a signature's results from the outputs of one piece of a request."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from agent.errors import TooLarge
from agent.ipc.frames import Tensors
from agent.media import boxes, detections, results
from agent.media.geometry import Picture
from agent.media.results import Canvas
from agent.worker import preprocessing, strings
from model_contracts.detections import Detector
from model_contracts.errors import ContractError
from model_contracts.tensors import STRING, Tensor, TensorSpec, layout_of
from model_contracts.views import MODEL_SIZE, PICTURE_SIZE, RANKINGS, Result, View

if TYPE_CHECKING:
    from model_contracts.tensors import Array

MAX_MASK_PIXELS = 100_000_000
MAX_TOTAL_MASK_PIXELS = 400_000_000
_MAX_MASK_SIDE = 1 << 20
_MANY_STRINGS = 1000


class Postprocessor:
    """Serves one request."""

    def __init__(
        self, view: View, tensors: Tensors, labels: Mapping[str, list[str]], on_progress: Callable[[], None]
    ) -> None:
        self._view = view
        self._tensors = tensors
        self._labels = labels
        self._on_progress = on_progress
        self._canvases: dict[str, list[Canvas]] = {}
        self._pixels = 0
        self._parts: dict[str, list[Array]] = {result.name: [] for result in view.results if not result.detector}
        # Of a result with very many strings, those that came before its parts.
        self._packed: dict[str, strings.PackedRows] = {}
        # By result, each picture's detections.
        self._found: dict[str, list[boxes.Found]] = {name: [] for name in view.detections}
        # Of the piece in hand, with their EXIF orientations.
        self._pictures: list[tuple[Picture, int]] = []

    def check_sizes(self, piece: preprocessing.Piece) -> None:
        """Whatever is wrong with the sizes that are asked for shows here, before the model has run."""
        if self._found:
            self._pictures = preprocessing.upright_pictures(self._view, piece)
        for size in {result.size for result in self._view.results} - {MODEL_SIZE}:
            self._canvases[size] = canvases = self._canvases_for(size, piece)
            self._pixels += sum(c.height * c.width for c in canvases)
            if any(c.height * c.width > MAX_MASK_PIXELS or max(c[:2]) > _MAX_MASK_SIDE for c in canvases):
                raise TooLarge(
                    f"A mask may have {MAX_MASK_PIXELS} pixels, and {_MAX_MASK_SIDE} on a side. Ask for less."
                )
            if self._pixels > MAX_TOTAL_MASK_PIXELS:
                raise TooLarge(f"The masks would have more than {MAX_TOTAL_MASK_PIXELS} pixels. Send fewer at once.")

    def add(self, outputs: Mapping[str, Array], of_graph: Mapping[str, Array]) -> None:
        """`outputs` differ from the graph's own where `postprocess` has been at them."""
        for result in self._view.results:
            if result.detector:
                self._found[result.name] += self._detect(result.detector, outputs)
                continue
            if result.of not in outputs:
                raise ContractError(f"postprocess must return {result.of!r}, but it gave {list(outputs)}.")
            output = outputs[str(result.of)]
            original = of_graph.get(str(result.of))
            if result.kind in RANKINGS:
                rank = results.chosen if _holds_class_numbers(result, output, original) else results.best
                self._parts[result.name].append(rank(result, output, self._labels.get(str(result.of))))
                continue
            as_graph = original is not None and original.shape == output.shape
            self._parts[result.name] += self._shape(result, output, as_graph)

    def pack_strings(self) -> None:
        """Between the pieces of a request."""
        for name, parts in self._parts.items():
            if parts and parts[-1].dtype == object and sum(part.size for part in parts) > _MANY_STRINGS:
                joined = preprocessing.join(name, parts)
                self._packed.setdefault(name, strings.PackedRows()).add(joined)
                # With no rows, it still has the shape that the next must have.
                parts[:] = [joined[:0].copy()]

    def finish(self) -> dict[str, Array | Tensor]:
        outputs: dict[str, Array | Tensor] = {}
        for result in self._view.results:
            if result.detector:
                labels = self._labels.get(self._view.labels_key(result), ())
                outputs |= detections.as_outputs(self._view.detections[result.name], self._found[result.name], labels)
            else:
                outputs[result.name] = preprocessing.join(result.name, self._parts[result.name])
        for name, packed in self._packed.items():
            outputs[name] = packed.followed_by(preprocessing.join(name, self._parts[name]))
        strings.make_room_for(outputs)
        return outputs

    def _detect(self, detector: Detector, outputs: Mapping[str, Array]) -> Iterator[boxes.Found]:
        each_picture = detections.detect(detector, outputs, [picture for picture, _ in self._pictures])
        for found, (picture, orientation) in zip(each_picture, self._pictures, strict=True):
            yield found._replace(boxes=boxes.upright(found.boxes, picture, orientation))
            self._on_progress()

    def _canvases_for(self, size: str, piece: preprocessing.Piece) -> list[Canvas]:
        pictures = preprocessing.pictures_of(self._view, piece)
        if size == PICTURE_SIZE:
            return [Canvas(picture.height, picture.width, picture) for picture in pictures]
        rows = len(pictures) or max((len(array) for array in piece.inputs.values() if array.ndim), default=1)
        sizes = preprocessing.sizes_of(size, self._tensors[size], piece, rows)
        return [Canvas(*each, pictures[row] if pictures else None) for row, each in enumerate(sizes)]

    def _shape(self, result: Result, output: Array, as_graph: bool) -> list[Array]:
        """With `as_graph`, the output is laid out as the graph left it. A hook's own have their channels last."""
        if result.kind == "tensor":
            spec = TensorSpec(str(result.of), result.dtype, result.shape)
            return [as_declared(output, spec, "postprocess") if self._view.postprocess else output]
        output = self._channels_last(output) if as_graph else output
        if result.kind == "picture":
            return [results.pictures(result, output)]
        results.check_palette(result, output)
        masks = results.masks(result, output, self._canvases.get(result.size) or None)
        if result.kind == "png":
            return [results.coloured(result, masks, self._on_progress)]
        return [mask[None] for mask in masks] or [np.zeros((0, 0, 0), result.dtype)]

    def _channels_last(self, output: Array) -> Array:
        """A graph lays its pictures out as it takes them."""
        first = next((each for each in self._view.inputs if each.image), None)
        axes = layout_of(first.decoded).axes if first else None
        # A graph for one picture may or may not put a batch axis before it.
        if axes == "hwc" and (output.ndim == 2 or (output.ndim == 3 and len(output) > 1)):
            return output[None]
        return output.transpose(0, 2, 3, 1) if axes == "nchw" and output.ndim == 4 else output


def _holds_class_numbers(result: Result, output: Array, original: Array | None) -> bool:
    """Where nothing else is known of an output, asking for its best classes says that it holds scores."""
    if result.source_holds and original is not None and original.dtype.kind != output.dtype.kind:
        # `postprocess` has put something of another type in its place.
        return output.dtype.kind != "f"
    return result.source_holds == "classes"


def as_declared(array: Array, spec: TensorSpec, hook: str) -> Array:
    """numpy makes 64-bit numbers at every turn, so a hook's are narrowed to the declared type."""
    wanted = np.dtype(object if spec.dtype == STRING else spec.dtype)
    kinds = {"O": "O", "f": "fiub", "b": "b"}.get(wanted.kind, "iub")
    if (array.size and array.dtype.kind not in kinds) or not spec.fits(array.shape):
        raise ContractError(f"{hook} must give {spec.name!r} as {spec}, but it gave {array.dtype} {list(array.shape)}.")
    return array.astype(wanted, order="C", copy=False)
