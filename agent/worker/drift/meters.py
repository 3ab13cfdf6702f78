"""Turns rows of a tensor into measures, such as a picture's brightness or a classifier's confidence.

A meter works in two steps. `sketch` copies a fixed number of one row's values, and is all that may come before an
answer. `measure` then does the arithmetic on many sketches at once.

What changes by a factor, such as brightness, is measured as a logarithm, so that the change moves it and keeps its
spread. A change to a measure's meaning needs a new `model_contracts.drift.FORMAT`.
"""

from __future__ import annotations

import math
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from msgspec.structs import replace

from agent.media import images
from agent.media.results import label_of
from agent.worker.drift import patterns
from model_contracts.detections import DEFAULT_THRESHOLD, DetectionNames
from model_contracts.drift import WatchedTensor
from model_contracts.tensors import ImageSpec, TensorSpec, layout_of

if TYPE_CHECKING:
    from model_contracts.tensors import Array

MAX_COLUMNS = 128
_MAX_CLASSES = 12
# A picture is sketched at this many points each way, and a signal at this many steps.
_GRID = 16
_STEPS = 256
# With fewer values, a row may well equal the one before it.
_LEAST_TO_FREEZE = 4
# On a scale from black at 0 to white at 1.
_BLACK = 0.06
_FLAT = 0.015
# The mean step between neighbours in white noise is 1.13 standard deviations, and in a real picture far less.
_NOISE_STEP = 1.0
_MAX_SHOWN_NAME = 32


class Measure(NamedTuple):
    name: str
    # As in `DriftFinding`.
    cause: str
    # What to say if it is higher or lower than in the reference, with a place for "much". None if that does no harm.
    higher: str | None
    lower: str | None = None
    # A smaller difference means nothing. 0 stands for a thousandth of the reference's range.
    resolution: float = 0
    # From a measured value to the one that people know.
    shown: Callable[[float], float] = float
    # What is missing or stuck, if this is a reading that can be.
    subject: str | None = None
    # Of the share of one class.
    label: str | None = None


class Meter(ABC):
    """Measures one tensor."""

    dtype = "float64"

    def __init__(self, watched: WatchedTensor, spec: TensorSpec, labels: Sequence[str], *, is_only: bool) -> None:
        """`is_only`: the model has no other input."""
        self.watched = watched
        self._spec = spec
        self._labels = labels
        self._is_only = is_only
        self._name = _short(watched.name)
        self._subject = f"{'Output' if watched.is_output else 'Input'} '{self._name}'"
        self._places: tuple[tuple[int, ...], Array] | None = None
        self._distance = patterns.Distance(watched.pattern) if watched.pattern else None
        # The values in a sketch.
        self.size = self._sketch_size()

    @abstractmethod
    def measures(self) -> list[Measure]: ...

    @abstractmethod
    def measure(self, sketches: Array) -> Array:
        """[rows, measures], with NaN for what is missing."""

    def learn(self, sketches: Array) -> Array:
        """Complete `watched` from the reference's sketches, and measure those."""
        return self.measure(sketches)

    def is_made_up(self, sketches: Array) -> bool:
        return False

    def sketch(self, tensors: Mapping[str, Array], row: int) -> Array:
        array = tensors[self.watched.name]
        if self.watched.has_rows:
            array = array[row % len(array), ...]
        if self._places is None or self._places[0] != array.shape:
            self._places = array.shape, self._places_in(array.shape)
        places = self._places[1]
        # `take` is quicker, but first copies all of an array that is not aligned, as the body of a frame may not be.
        values: Array = array.take(places) if array.flags.aligned else array.flat[places]
        quantization = self._spec.quantization
        return quantization.decode(values) if quantization and values.dtype == quantization.dtype else values

    @abstractmethod
    def _sketch_size(self) -> int: ...

    def _places_in(self, shape: tuple[int, ...]) -> Array:
        """Where a sketch's values are in a flattened row."""
        return _evenly(self.size, math.prod(shape))

    def _frozen(self, text: str) -> list[Measure]:
        return [Measure(f"{self._name}.frozen", "frozen", text)]


class PictureMeter(Meter):
    dtype = "float32"

    def _sketch_size(self) -> int:
        return self.watched.width * 3 * _GRID**2

    def measures(self) -> list[Measure]:
        subject = "Images" if self._is_only else f"Images of '{self._name}'"

        def of(cause: str, higher: str, lower: str, shown: Callable[[float], float] = math.exp) -> Measure:
            words = (f"{subject} {each} than the reference" for each in (higher, lower))
            return Measure(f"{self._name}.{cause}", cause, next(words), next(words), 0.03, shown)

        found = [
            Measure(f"{self._name}.black", "black", f"{subject} are black"),
            Measure(f"{self._name}.blank", "blank", f"{subject} are blank, all in one shade"),
            *self._frozen(f"{subject} are frozen: each is the same as the last"),
            of("brightness", "are {much}brighter", "are {much}darker"),
            of("sharpness", "are {much}sharper or noisier", "are {much}blurrier"),
            of("contrast", "have {much}more contrast", "have {much}less contrast"),
        ]
        if self.watched.width == 3:
            colours = [
                of("red", "are {much}redder", "are {much}bluer", float),
                of("green", "are {much}greener", "are {much}more purple", float),
                of("saturation", "are {much}more colourful", "have {much}less colour", float),
            ]
            found += (each._replace(cause="colour") for each in colours)
        if self.watched.pattern:
            text = f"{subject} are laid out unlike the reference, as if the camera had moved or the scene had changed"
            found.append(Measure(f"{self._name}.pattern", "pattern", text, None, 0.03, math.exp))
        return found

    def measure(self, sketches: Array) -> Array:
        columns, thumbnails = self._measure(sketches)
        if self._distance:
            columns.append(self._distance.of(thumbnails))
        return np.stack(columns, 1, dtype=np.float64)

    def learn(self, sketches: Array) -> Array:
        finite = sketches[np.isfinite(sketches)]
        if self._spec.image is None and finite.size and finite.max() > min(finite.min(), 0):
            self.watched = replace(self.watched, span=(min(float(finite.min()), 0), float(finite.max())))
        columns, thumbnails = self._measure(sketches)
        pattern, distances = patterns.learn(thumbnails)
        self.watched = replace(self.watched, pattern=pattern)
        return np.stack([*columns, distances], 1, dtype=np.float64)

    def is_made_up(self, sketches: Array) -> bool:
        """Whether they are random numbers: no pixel tells anything of the next, in nearly every one of them."""
        own, right, below = self._pixels(sketches).mean(1).transpose(1, 0, 2)
        least_step = np.minimum(np.abs(own - right).mean(1), np.abs(own - below).mean(1))
        return bool(np.mean(least_step > _NOISE_STEP * own.std(1)) > 0.8)

    def _measure(self, sketches: Array) -> tuple[list[Array], Array]:
        pixels = self._pixels(sketches)
        greys = pixels.sum(1) / self.watched.width
        own = greys[:, 0]
        mean = own.mean(1)
        centred = own - mean[:, None]
        deviation = np.sqrt((centred * centred).mean(1))
        # Squared, since blur spreads an edge out but leaves the sum of its steps as it was.
        step = np.sqrt(np.square(greys[:, 1:] - own[:, None]).mean((1, 2)))
        # The small terms keep a black picture's measures finite.
        level = np.maximum(mean, 0) + 0.002
        is_flat = deviation < _FLAT
        columns = [
            is_flat & (mean < _BLACK),
            is_flat & (mean >= _BLACK),
            _repeats(sketches),
            np.log(level),
            np.log(step / (deviation + 1e-4) + 0.002),
            np.log(deviation / level + 0.002),
        ]
        if self.watched.width == 3:
            red, green, blue = pixels[:, :, 0].mean(2).T
            saturation = np.abs(pixels[:, :, 0] - own[:, None]).mean((1, 2))
            columns += ((red - blue) / level, (green - (red + blue) / 2) / level, saturation / level)
        grid = (centred / (deviation[:, None] + 1e-4)).reshape(-1, _GRID, _GRID)
        halved = grid[:, ::2] + grid[:, 1::2]
        return columns, (halved[:, :, ::2] + halved[:, :, 1::2]).reshape(len(grid), -1)

    def _pixels(self, sketches: Array) -> Array:
        """[rows, channels, 3, points], from 0 to 1. Each point has the pixels to its right and below it."""
        black, white = self._ends
        pixels: Array = sketches.reshape(len(sketches), self.watched.width, 3, -1) - black
        pixels /= white - black
        return pixels

    @cached_property
    def _ends(self) -> Array:
        """The values of black and of white in each channel."""
        if self._spec.image:
            ends = np.full((2, 1, 1, layout_of(self._spec).channels), 255, np.uint8)
            ends[0] = 0
            values = images.normalised(ends, self._spec).reshape(2, -1)[:, self._channels()]
        else:
            values = np.array(self.watched.span or (0, 1))
        return values.astype(np.float32).reshape(2, -1, 1, 1)

    def _channels(self) -> list[int]:
        """Where red, green and blue are."""
        is_reversed = self._spec.image is not None and self._spec.image.order == "bgr"
        return list(range(self.watched.width))[:: -1 if is_reversed else 1]

    def _places_in(self, shape: tuple[int, ...]) -> Array:
        layout = layout_of(replace(self._spec, image=self._spec.image or ImageSpec()))
        if layout.axes == "nchw":
            _, height, width = shape
            across, between_channels = 1, height * width
        else:
            height, width = (layout.height, layout.width) if layout.axes == "flat" else shape[:2]
            across, between_channels = math.prod(shape) // (height * width), 1
        # Each point lies elsewhere in its cell, since a regular grid can fall into step with stripes or blocks.
        points = np.arange(_GRID**2)
        y = ((points // _GRID + points * 0.7548776662 % 1) * height / _GRID).astype(np.intp)
        x = ((points % _GRID + points * 0.5698402910 % 1) * width / _GRID).astype(np.intp)
        right = np.where(x + 1 < width, x + 1, np.maximum(x - 1, 0))
        below = np.where(y + 1 < height, y + 1, np.maximum(y - 1, 0))
        pixels = np.concatenate([y * width + x, y * width + right, below * width + x]) * across
        return np.concatenate([pixels + channel * between_channels for channel in self._channels()])


class ColumnMeter(Meter):
    """Each value of a row is a reading of its own."""

    def _sketch_size(self) -> int:
        return min(self.watched.width, MAX_COLUMNS)

    @property
    def _may_freeze(self) -> bool:
        return self.size >= _LEAST_TO_FREEZE and not self.watched.is_output

    def measures(self) -> list[Measure]:
        found = self._frozen(f"{self._subject} is frozen: each row is the same as the last") * self._may_freeze
        headings = self._spec.columns if len(self._spec.columns) == self.watched.width else ()
        for column in _evenly(self.size, self.watched.width).tolist():
            if headings:
                name = f"{self._name}.{_short(headings[column])}"
                subject = f"'{_short(headings[column])}'"
            else:
                name = f"{self._name}[{column}]" if self.watched.width > 1 else self._name
                subject = self._subject.replace(f"'{self._name}'", f"'{name}'")
            higher, lower = (f"{subject} is {{much}}{word} than in the reference" for word in ("higher", "lower"))
            cause = "output" if self.watched.is_output else "feature"
            found.append(Measure(name, cause, higher, lower, subject=subject))
        if self.watched.pattern:
            text = f"The values of '{self._name}' no longer go together as they do in the reference"
            found.append(Measure(f"{self._name}.pattern", "pattern", text, None, 0.03, math.exp))
        return found

    def measure(self, sketches: Array) -> Array:
        return self._joined(sketches, self._distance.of(sketches) if self._distance else None)

    def learn(self, sketches: Array) -> Array:
        if self.watched.is_output or self.size < 2:
            return self.measure(sketches)
        pattern, distances = patterns.learn(sketches)
        self.watched = replace(self.watched, pattern=pattern)
        return self._joined(sketches, distances)

    def _joined(self, sketches: Array, distances: Array | None) -> Array:
        parts = [_repeats(sketches), sketches] if self._may_freeze else [sketches]
        return np.column_stack(parts if distances is None else [*parts, distances])


class SignalMeter(Meter):
    """A run of readings, such as sound, a window of motion or a mask. Its last axis may be of channels."""

    def _sketch_size(self) -> int:
        return self.watched.width * 2 * _STEPS

    def measures(self) -> list[Measure]:
        is_output = self.watched.is_output
        found = [] if is_output else self._frozen(f"{self._subject} is frozen: each request is the same as the last")
        traits: list[tuple[str, str, str, float, Callable[[float], float]]] = [
            ("level", "is {much}higher", "is {much}lower", 0, float),
            ("spread", "varies {much}more", "varies {much}less", 0.03, math.exp),
            ("roughness", "is {much}noisier", "is {much}smoother", 0.03, math.exp),
        ]
        for cause, higher, lower, resolution, shown in traits:
            for channel in range(self.watched.width):
                has_channels = self.watched.width > 1
                subject = f"Channel {channel} of '{self._name}'" if has_channels else self._subject
                name = f"{self._name}[{channel}].{cause}" if has_channels else f"{self._name}.{cause}"
                up, down = (f"{subject} {words} than in the reference" for words in (higher, lower))
                reading = subject if cause == "level" else None
                found.append(Measure(name, "output" if is_output else cause, up, down, resolution, shown, reading))
        return found

    def measure(self, sketches: Array) -> Array:
        own, following = sketches.reshape(len(sketches), 2, self.watched.width, _STEPS).transpose(1, 0, 2, 3)
        deviation = own.std(2) + 1e-9
        roughness = np.abs(following - own).mean(2) / deviation + 0.002
        parts = [own.mean(2), np.log(deviation), np.log(roughness)]
        return np.column_stack(parts if self.watched.is_output else [_repeats(sketches), *parts])

    def _places_in(self, shape: tuple[int, ...]) -> Array:
        channels = self.watched.width
        length = math.prod(shape) // channels
        steps = _evenly(_STEPS, length)
        pairs = np.stack([steps, np.minimum(steps + 1, length - 1)])
        return np.ravel(pairs[:, None] * channels + np.arange(channels)[:, None])


class TextMeter(Meter):
    """Text, or files that the graph decodes itself."""

    def _sketch_size(self) -> int:
        return 2

    def measures(self) -> list[Measure]:
        longer, shorter = (f"{self._subject} is {{much}}{word} than in the reference" for word in ("longer", "shorter"))
        return [
            *self._frozen(f"{self._subject} is frozen: each request is the same as the last"),
            Measure(f"{self._name}.length", "length", longer, shorter, 0.03, math.expm1),
        ]

    def sketch(self, tensors: Mapping[str, Array], row: int) -> Array:
        array = tensors[self.watched.name]
        items = array[row % len(array), ...] if self.watched.has_rows else array
        data = b"".join(item.encode() if isinstance(item, str) else item for item in items.flat)
        return np.array([len(data), zlib.crc32(data[-4096:])])

    def measure(self, sketches: Array) -> Array:
        return np.column_stack([_repeats(sketches), np.log1p(sketches[:, 0])])


class ClassMeter(Meter):
    """A class number for each row."""

    def _sketch_size(self) -> int:
        return 1

    def measures(self) -> list[Measure]:
        found = []
        for number in self.watched.classes:
            label = _short(label_of(number, self._labels))
            text = f"The model answers '{label}' {{much}}more often than in the reference"
            found.append(Measure(f"{self._name}.class.{label}", "class mix", text, None, 0.01, label=label))
        return found

    def measure(self, sketches: Array) -> Array:
        shares: Array = self._classes(sketches)[:, None] == np.array(self.watched.classes)
        return shares.astype(np.float64)

    def learn(self, sketches: Array) -> Array:
        if 1 < self.watched.width <= _MAX_CLASSES:
            classes = list(range(self.watched.width))
        else:
            counts = Counter(int(number) for number in self._classes(sketches) if number >= 0)
            classes = sorted(number for number, _ in counts.most_common(_MAX_CLASSES))
        self.watched = replace(self.watched, classes=tuple(classes))
        return self.measure(sketches)

    def _classes(self, sketches: Array) -> Array:
        return sketches[:, 0]

    def _confidence(self) -> Measure:
        text = "The model is {much}less sure of its answers than in the reference"
        return Measure(f"{self._name}.confidence", "confidence", None, text, 0.03, _probability)


class ScoreMeter(ClassMeter):
    """A score for each class."""

    dtype = "float32"

    def _sketch_size(self) -> int:
        return self.watched.width

    def measures(self) -> list[Measure]:
        return [self._confidence(), *super().measures()]

    def measure(self, sketches: Array) -> Array:
        best = sketches.max(1)
        if self.watched.logits:
            best = 1 / np.exp(sketches - best[:, None]).sum(1)
        elif self.watched.span:
            best = (best - self.watched.span[0]) / (self.watched.span[1] - self.watched.span[0])
        return np.column_stack([_sureness(best), super().measure(sketches)])

    def learn(self, sketches: Array) -> Array:
        are_shares = self.watched.span is not None or (sketches.min() >= -0.01 and sketches.max() <= 1.01)
        self.watched = replace(self.watched, logits=not are_shares)
        return super().learn(sketches)

    def _classes(self, sketches: Array) -> Array:
        return np.asarray(sketches.argmax(1))


class DetectionMeter(ClassMeter):
    """A picture's count of boxes, and the class and score of its best. The tensor is named after the result."""

    # What callers know the model's first detections by.
    _names = DetectionNames.with_prefix("")

    def _sketch_size(self) -> int:
        return 3

    def measures(self) -> list[Measure]:
        more, fewer = (f"The model finds {word} objects than in the reference" for word in ("more", "fewer"))
        return [Measure(f"{self._name}.count", "detections", more, fewer, 0.1), self._confidence(), *super().measures()]

    def sketch(self, tensors: Mapping[str, Array], row: int) -> Array:
        names = self._names
        row %= len(tensors[names.counts])
        if tensors[names.counts][row]:
            # Some graphs fill their list whatever they see.
            count = (tensors[names.scores][row] >= DEFAULT_THRESHOLD).sum()
            return np.array([tensors[names.classes][row, 0], count, tensors[names.scores][row, 0]])
        return np.array([-1, 0, np.nan])

    def measure(self, sketches: Array) -> Array:
        return np.column_stack([sketches[:, 1], _sureness(sketches[:, 2]), super().measure(sketches)])


METERS: dict[str, type[Meter]] = {
    "picture": PictureMeter,
    "columns": ColumnMeter,
    "signal": SignalMeter,
    "text": TextMeter,
    "classes": ClassMeter,
    "scores": ScoreMeter,
    "detections": DetectionMeter,
}


def _sureness(probability: Array) -> Array:
    """Spreads out the values near 1, where most are."""
    return np.asarray(-np.log(1.001 - probability.clip(0, 1).astype(np.float64)))


def _probability(sureness: float) -> float:
    return min(max(1.001 - math.exp(-sureness), 0), 1)


def _repeats(sketches: Array) -> Array:
    """Whether each is the same as the one before it, and the first the same as the last."""
    same = np.empty(len(sketches), bool)
    same[1:] = (sketches[1:] == sketches[:-1]).all(1)
    same[0] = (sketches[0] == sketches[-1]).all()
    return same


def _evenly(count: int, length: int) -> Array:
    return np.arange(count) * length // count


def _short(name: str) -> str:
    """Also without braces, since it goes into sentences that are formatted."""
    name = name.replace("{", "(").replace("}", ")")
    return name if len(name) <= _MAX_SHOWN_NAME else f"{name[: _MAX_SHOWN_NAME - 11]}...{name[-8:]}"
