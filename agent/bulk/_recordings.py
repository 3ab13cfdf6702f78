"""Reads a sound file a few windows at a time, at the rate, in the channels and on the scale that a model takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import soundfile
import soxr

from agent.bulk._types import Block, Item, window_of
from agent.errors import InvalidInput
from agent.media.columns import Example
from model_contracts.tensors import FREE, ITEM_SIZES, RATE_INPUTS, TensorSpec

if TYPE_CHECKING:
    from model_contracts.tensors import Array

# An input with more than this beside its time axis holds features, such as a spectrogram.
_MAX_CHANNELS = 8
_SAMPLES_AT_ONCE = 1 << 16


class Recording:
    is_windowed = True

    def __init__(self, item: Item, specs: Sequence[TensorSpec], window: int | None) -> None:
        """`window` is the number of samples for an input that takes any. Without it, that input gets all of them."""
        self._item = item
        self._rate_specs = [spec for spec in specs if _takes_rate(spec)]
        self._spec = _sound_input([spec for spec in specs if not _takes_rate(spec)])
        with self._opened() as sound:
            own_rate, own_channels, own_length = sound.samplerate, sound.channels, sound.frames
        self._rate: int = self._spec.sample_rate or own_rate
        self._example, self._channels = _example_of(self._spec, own_channels)
        self._length: int = round(own_length * self._rate / own_rate)
        self._window = window_of(self._example.lines, window, self._length)
        self.rows = -(-self._length // self._window)
        self.row_bytes = self._window * self._channels * 8
        unbatched = [spec.name for spec in self._rate_specs if not spec.shape]
        self.unbatched = frozenset(unbatched if self._example.has_batch_axis else [*unbatched, self._spec.name])
        self.remark: str | None = None
        if not self._spec.sample_rate and not self._rate_specs:
            self.remark = (
                f"The model states no sample rate, so sound at {own_rate} Hz goes to it as it is. "
                "If it was trained on another, set `sample_rate` in model.toml."
            )

    @contextmanager
    def _opened(self) -> Iterator[soundfile.SoundFile]:
        try:
            with self._item.opened() as file, soundfile.SoundFile(file) as sound:
                yield sound
        except soundfile.LibsndfileError as error:
            raise InvalidInput(f"It is not sound that can be read: {error.error_string} Save it as PCM WAV.") from None

    def blocks(self, most_rows: Callable[[], int]) -> Iterator[Block]:
        parts = self._samples()
        rest = np.empty((0, self._channels))
        done = 0
        while done < self.rows:
            count = min(most_rows(), self.rows - done)
            wanted = count * self._window
            held = [rest]
            length = len(rest)
            while length < wanted and (part := next(parts, None)) is not None:
                held.append(part)
                length += len(part)
            # A resampler may round the length the other way.
            if length < min(wanted, self._length - done * self._window) - 1:
                raise InvalidInput("It is cut short.")
            # The last window is filled up with silence.
            samples = np.concatenate([*held, np.zeros((max(wanted - length, 0), self._channels))])
            rest = samples[wanted:]
            inputs = {self._spec.name: self._example.stack(_scaled(samples[:wanted], self._spec.dtype), count)}
            for spec in self._rate_specs:
                inputs[spec.name] = np.full((count, *(spec.shape or ())[1:]), self._rate, spec.dtype)
            yield Block(count, inputs)
            done += count

    def _samples(self) -> Iterator[Array]:
        """Parts of [samples, channels], from -1 to 1. They are 64-bit, since 32-bit PCM must come through whole."""
        with self._opened() as sound:
            resampler = None
            if sound.samplerate != self._rate:
                resampler = soxr.ResampleStream(sound.samplerate, self._rate, self._channels, "float64")
            while True:
                part = sound.read(_SAMPLES_AT_ONCE, "float64", always_2d=True)
                is_last = not len(part)
                if sound.channels != self._channels:
                    part = np.repeat(part.mean(1, keepdims=True), self._channels, axis=1)
                yield resampler.resample_chunk(part, last=is_last) if resampler else part
                if is_last:
                    return


def _takes_rate(spec: TensorSpec) -> bool:
    return spec.name.lower() in RATE_INPUTS and spec.shape in ((), (1,), (FREE,))


def _sound_input(specs: list[TensorSpec]) -> TensorSpec:
    if len(specs) != 1:
        names = ", ".join(repr(spec.name) for spec in specs)
        raise InvalidInput(f"A sound file fills one input, but the model has {names}. Send an .npz with all of them.")
    spec = specs[0]
    if spec.image or spec.columns or spec.shape == () or spec.dtype not in ITEM_SIZES or spec.dtype == "bool":
        raise _takes_no_sound(spec)
    return spec


def _example_of(spec: TensorSpec, own_channels: int) -> tuple[Example, int]:
    """How a window fills the input, and its channels. Time runs along a free axis, or else the longest."""
    shape = spec.shape or (FREE, FREE)
    # [samples] and [samples, channels] have no batch axis.
    has_batch_axis = len(shape) > 2 or (len(shape) == 2 and (shape[0] == 1 or shape[1] not in (1, 2)))
    sizes = list(shape[1:] if has_batch_axis else shape)
    time = sizes.index(FREE if FREE in sizes else max(sizes))
    sizes = [own_channels if size == FREE and axis != time else size for axis, size in enumerate(sizes)]
    others = sizes[:time] + sizes[time + 1 :]
    channels = math.prod(others)
    if channels > _MAX_CHANNELS or channels != max(others, default=1):
        raise _takes_no_sound(spec)
    if channels != own_channels and 1 not in (channels, own_channels):
        raise InvalidInput(
            f"It has {own_channels} channels, but input {spec.name!r} takes {channels}. Mix it to those."
        )
    is_transposed = math.prod(sizes[:time]) > 1
    return Example(sizes[time], tuple(sizes), has_batch_axis, is_transposed), channels


def _takes_no_sound(spec: TensorSpec) -> InvalidInput:
    return InvalidInput(
        f"It is sound, but input {spec.name!r} is {spec}, which takes no samples. "
        "A preprocess hook can turn samples into the features that a model takes."
    )


def _scaled(samples: Array, dtype: str | None) -> Array:
    """Floats stay between -1 and 1. Integers span their type's range, as PCM does, and 64 bits take that of 32."""
    kind = np.dtype(dtype)
    if kind.kind == "f":
        return samples.astype(kind)
    half = 2.0 ** (8 * min(kind.itemsize, 4) - 1)
    whole: Array = np.floor(samples * half + 0.5).clip(-half, half - 1)
    return (whole + half if kind.kind == "u" else whole).astype(kind)
